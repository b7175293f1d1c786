"""The commands pair state as a stream does, and start it from the file's default."""

import json

import pytest

from tests.support import node
from tests.support.commands import cellfuse
from tests.support.networks import F32, saved, weights
from tests.support.stateful import build, gru, lstm, needing_a_call, product, rows, steps

WITH_DEFAULT = build([lstm("h", "c", "y hn cn")], steps("x h c"), "y hn cn", {"c": weights(1, 1, 4)})
WITHOUT_PORTS = build([gru("x", "", "y")], {"x": (F32, ["time", 1, 4])}, "y")


def as_json(*arguments):
    return json.loads(cellfuse(*arguments, "--json").stdout)


def test_run_starts_from_the_default(tmp_path):
    found = as_json("run", saved(product(), tmp_path), "--stream", "-i", "x=[[2],[3]]", "--target", "numpy")
    assert found["outputs"]["h_out"]["values"] == [[2], [6]]


def test_run_takes_a_first_state_whose_pair_needs_a_call(tmp_path):
    path = saved(needing_a_call([gru("x", "a", "y 17")], steps("x a"), "y 17"), tmp_path)
    flags = "-i", f"raw={weights(2, 1, 1, 4).tolist()}", "-i", "axis=2", "--target", "numpy"
    ys = [
        as_json("run", path, "--stream", *flags, *start)["outputs"]["y"]["values"]
        for start in ([], ["-i", "a=[[[0,0,0,0]]]"], ["-i", "a=[[[1,1,1,1]]]"])
    ]
    assert ys[0] == ys[1] != ys[2]


def test_check_feeds_back_state_that_has_a_default(tmp_path):
    assert "4 frames with the state fed back" in cellfuse("check", saved(product(), tmp_path)).stdout


def test_bench_starts_both_sides_from_the_default(tmp_path):
    found = as_json("bench", saved(WITH_DEFAULT, tmp_path), "--streams", 2, "--seconds", 0.01)
    assert found["checked"]


def test_inspect_pairs_state_that_has_a_default(tmp_path):
    found = as_json("inspect", saved(WITH_DEFAULT, tmp_path))
    assert found["state"] == {"hn": "h", "cn": "c"} and found["traps"] == []


@pytest.mark.parametrize(
    ("command", "code"), [(["check"], 0), (["inspect"], 0), (["bench", "--streams", 2, "--seconds", 0.01], 2)]
)
def test_no_command_pairs_by_shape_alone(command, code, tmp_path):
    path = saved(build([node("Sub", "mic far", "clean")], rows("mic far"), "clean"), tmp_path)
    assert "cannot tell" in cellfuse(command[0], path, *command[1:], code=code).output


def test_inspect_and_export_report_a_cell_that_is_pinned_to_one_step(tmp_path):
    path, warning = saved(WITHOUT_PORTS, tmp_path), "takes one step from a constant state"
    assert warning in as_json("inspect", path, "--dim", "time=1")["traps"][0]
    unpinned = as_json("inspect", path)
    assert unpinned["traps"] == [] and "needs whole sequences" in unpinned["notes"][0]
    export = "export", path, "-o", tmp_path, "--name", "cell"
    assert warning in cellfuse(*export, "--dim", "time=1").stderr
    assert warning in (tmp_path / "cell.h").read_text()
    assert as_json(*export, "--dim", "time=9")["warnings"] == []
