"""`inspect` and `bench`."""

import json
import xml.etree.ElementTree as xml

import numpy as np
import onnx
import pytest

from cases.cells import cell_case
from tests.support import COMPILED_TARGETS, export_case, make_model, node
from tests.support.commands import cellfuse
from tests.support.examples import TAGGER
from tests.support.networks import F32, looping, named, saved, stepping, weights

BRIEFLY = ("--seconds", "0.01")


def as_json(*arguments, code=0):
    return json.loads(cellfuse(*arguments, "--json", code=code).stdout)


@pytest.mark.parametrize(("target", "schedule"), [("cpu", "9 steps of"), ("cuda", "block")])
def test_inspect_shows_cells_with_their_schedules_and_needs_no_gpu(target, schedule):
    found = as_json("inspect", TAGGER, "--target", target, "--dim", "batch=3", "--dim", "time=9")
    assert [x["name"] for x in found["inputs"]] == ["tokens", "lengths", "labels"]
    (cell,) = found["cells"]
    assert schedule in cell.pop("schedules")[0]
    directions = ["forward", "reverse"]
    assert cell == {
        "node": "GRU node 'encoder'",
        "steps": 9,
        "directions": directions,
        "ragged": True,
        "state": [[3, 20]],
    }
    assert any("MatMul node 'head'" in kernel["nodes"] for kernel in found["kernels"])
    assert 0 < found["memory"]["arena_bytes"] <= found["memory"]["unplanned_bytes"]
    assert found["traps"] == [] and found["state"] == {}


def test_inspect_prints_state_memory_and_both_irs(tmp_path):
    text = cellfuse("inspect", saved(stepping(), tmp_path), "--memory", "--ir").stdout
    for part in ("'h_out'  ->  'h'", "without planning", "largest buffers", "tensor IR\ngraph(", "kernel IR"):
        assert part in text


def test_inspect_shows_what_it_can_of_a_model_whose_inputs_it_cannot_guess(tmp_path):
    model = make_model([node("CumSum", "x axis", "y")], {"x": (F32, [3, 4]), "axis": np.int64(0)}, ["y"])
    path = saved(model, tmp_path)
    assert "-i axis=VALUE" in cellfuse("inspect", path).stdout
    assert "-i axis=VALUE" in cellfuse("inspect", path, "--memory", code=2).stderr
    assert as_json("inspect", path, "-i", "axis=1")["kernels"]


_STEPS = [node("Gather", f"x at{t}", f"x{t}") for t in range(3)] + [node("Sum", "x0 x1 x2", "y")]
_ANY_LENGTH = {"x": (F32, ["time", 4])}
TRAPS = {
    "traced at the fixed length 3": make_model(
        _STEPS, _ANY_LENGTH, ["y"], {f"at{t}": np.int64(t) for t in range(3)}
    ),
    "takes only the fixed size 3": make_model(
        [node("Reshape", "x to", "y")], _ANY_LENGTH, ["y"], {"to": np.int64([12])}
    ),
    "is declared as [7, 4], but is ['time', 4]": make_model(
        [node("Neg", "x", "y")], _ANY_LENGTH, {"y": (F32, [7, 4])}
    ),
    "'n' reaches no output": make_model([node("Neg", "x", "y")], _ANY_LENGTH | {"n": np.int64([1])}, ["y"]),
    "forgets every earlier call": make_model(
        [node("RNN", "x W R", "y", hidden_size=3)],
        {"x": (F32, [1, 1, 2])},
        ["y"],
        {"W": weights(1, 3, 2), "R": weights(1, 3, 3)},
    ),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_inspect_finds_the_trap(trap, tmp_path):
    (found,) = as_json("inspect", saved(TRAPS[trap], tmp_path))["traps"]
    assert trap in found


def test_a_traced_loop_is_a_trap_at_any_pinned_length_and_a_real_one_is_not(tmp_path):
    traced = as_json("inspect", export_case("torch_grucell_loop_ts").path, "--dim", "time=20")
    assert "'time' is declared dynamic, but was traced at the fixed length 7" in traced["traps"][0]
    assert as_json("inspect", saved(looping("Loop"), tmp_path))["traps"] == []


@pytest.mark.parametrize("target", COMPILED_TARGETS)
def test_bench_times_both_engines_and_each_kernel(target, tmp_path):
    found = as_json(
        "bench", saved(looping("Scan"), tmp_path), "--target", target, "--dim", "time=4", *BRIEFLY
    )
    assert found["checked"] and found["inputs"]["x"]["shape"] == [4, 1, 8]
    for times in (found["cellfuse"], found["onnxruntime"]):
        assert 0 < times["p50"] <= times["p99"] <= times["max"] and times["compile"] > 0
    assert found["speedup"] == found["onnxruntime"]["p50"] / found["cellfuse"]["p50"]
    assert any("Scan node 'cell'" in row["nodes"] and row["seconds"] > 0 for row in found["kernels"])


def test_bench_times_a_pool_and_plots_names_as_text(tmp_path):
    model, plot = stepping(), tmp_path / "times.svg"
    named(model, "h_recurrence").name = "$\\bad{<&\x1b[2J\n"
    result = cellfuse("bench", saved(model, tmp_path), "--streams", 9, "--plot", plot, *BRIEFLY)
    assert "one step of 9 streams" in result.stdout and "\x1b" not in result.stdout
    assert "\x1b" not in cellfuse("inspect", tmp_path / "copy.onnx", "--ir", "--memory").stdout
    assert xml.parse(plot).getroot().tag.endswith("svg")


def test_bench_times_nothing_that_it_has_not_checked(tmp_path):
    model = make_model([node("Sigmoid", "x", "p"), node("Log", "p", "y")], {"x": (F32, [2])}, ["y"])
    text = cellfuse("bench", saved(model, tmp_path), "-i", "x=[1,-200]", code=1).stdout  # onnxruntime: -inf
    assert "DIFFERS" in text and "p50" not in text
    onnx.save(cell_case("GRU", layout=1).model, path := tmp_path / "refused.onnx")
    assert "--against none" in cellfuse("bench", path, code=5).stderr
    alone = as_json("bench", path, "--against", "none", *BRIEFLY)
    assert not alone["checked"] and "onnxruntime" not in alone


@pytest.mark.parametrize("flags", [["--plot", "a.txt"], ["--seconds", "0"], ["--against", "x"]])
def test_bench_refuses_bad_flags(flags):
    assert flags[1] in cellfuse("bench", TAGGER, *flags, code=2).stderr
