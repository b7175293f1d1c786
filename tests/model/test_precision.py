"""`precision=` on every way in: models, streams, functions, saved forms and the command line."""

import json
import pickle
import platform

import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16

import cellfuse
from cellfuse.base.options import PRECISIONS
from cellfuse.codegen import pipeline
from cellfuse.ir.narrow import Recode
from cellfuse.ir.passes.loops import Loop
from cellfuse.runtime.cpu import jit
from tests.support import commands, make_model, node, run_onnxruntime
from tests.support.c_programs import Calls, run_calls, tools_for
from tests.support.native import normal

ERRORS = {"float16": 1e-3, "bfloat16": 1e-2, "int8": 4e-2}
WIDTH, HIDDEN = 131, 129
every_precision = pytest.mark.parametrize("precision", PRECISIONS)


def error(result, expected):
    return np.linalg.norm(np.float64(result) - expected) / np.linalg.norm(expected)


def cell(kind="GRU"):
    gates = {"RNN": 1, "GRU": 3, "LSTM": 4}[kind] * HIDDEN
    inputs = {"x": (np.float32, ["time", "batch", WIDTH]), "h": (np.float32, [1, "batch", HIDDEN])}
    weights = {"w": normal(1, gates, WIDTH) / 16, "r": normal(1, gates, HIDDEN) / 16}
    only = node(kind, ["x", "w", "r", "", "", "h"], "y hn", hidden_size=HIDDEN, name="cell")
    return make_model([only], inputs, ["y", "hn"], weights)


def feed(steps=1, rows=1):
    return {"x": normal(steps, rows, WIDTH), "h": normal(1, rows, HIDDEN) / 2}


@every_precision
@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_every_cell_is_narrowed(kind, precision):
    model, given = cellfuse.compile(cell(kind), "cpu", precision=precision), feed(9)
    least = 1e-5 * (precision != "bfloat16" or jit.host().multiplies_pairs)
    assert least <= error(model(given)["y"], run_onnxruntime(cell(kind), given)["y"]) < ERRORS[precision]


def test_the_numpy_target_runs_wide():
    result = cellfuse.compile(cell("RNN"), "numpy", precision="int8")(feed(3))["y"]
    np.testing.assert_array_equal(result, cellfuse.compile(cell("RNN"), "numpy")(feed(3))["y"])


@pytest.mark.parametrize("precision", ["float32", "", 8, np.float16, ["int8"]])
def test_an_unknown_precision_is_refused(precision):
    for start, source in ((cellfuse.compile, cell()), (cellfuse.jit, abs)):
        with pytest.raises(cellfuse.InputError, match=r"there is no precision .* Fix: use one of 'float16'"):
            start(source, precision=precision)


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_the_streams_of_a_pool_share_nothing(precision):
    model, x, results = cellfuse.compile(cell(), "cpu", precision=precision), normal(1, 1, WIDTH), []
    for others in ([x, x], [x * np.nan, x * 1e30]):
        pool = model.pool(state={"hn": "h"})
        streams = [pool.open() for _ in range(3)]
        for _ in range(3):
            outputs = pool.step(streams, {"x": np.stack([x, *others])})
        results.append(outputs["y"][0])
    np.testing.assert_array_equal(*results)
    assert np.isnan(outputs["y"][1]).all()
    wide = cellfuse.compile(cell(), "numpy").stream(state={"hn": "h"})
    assert error(results[0], [wide.step({"x": x}) for _ in range(3)][-1]["y"]) < ERRORS[precision]


def test_the_padding_of_a_batch_sets_no_scale():
    nodes = [node("Log", "x", "a"), node("Conv", "a w", "b", pads=[1, 1]), node("Conv", "b v", "y")]
    weights = {"w": normal(64, 33, 3), "v": normal(40, 64, 1)}
    source = make_model(nodes, {"x": (np.float32, [1, 33, "time"])}, ["y"], weights)
    feeds = [{"x": np.exp(normal(1, 33, n) * n / 9)} for n in (9, 30, 17, 29)]
    results = cellfuse.compile(source, "cpu", precision="int8").run_batch(feeds)
    for result, given in zip(results, feeds, strict=True):
        assert error(result[0], run_onnxruntime(source, given)["y"]) < ERRORS["int8"]


def test_folders_and_pickles_keep_it(tmp_path):
    model = cellfuse.compile(cell(), "cpu", precision="int8")
    expected = model(feed())["y"]
    model.save(tmp_path / "narrow")
    (tmp_path / "narrow" / "compiled.bin").unlink()
    for copy in (cellfuse.load(tmp_path / "narrow"), pickle.loads(pickle.dumps(model))):
        assert copy.precision == "int8"
        np.testing.assert_array_equal(copy(feed())["y"], expected)
    cellfuse.compile(cell(), "numpy").save(tmp_path / "wide")
    manifests = [json.loads((tmp_path / x / "cellfuse.json").read_text()) for x in ("wide", "narrow")]
    assert [x["format_version"] for x in manifests] == [1, 2]


def loss(weights, xs):
    def step(h, x):
        h = np.tanh(x @ weights["w"] + h @ weights["r"])
        return h, h

    return (cellfuse.scan(step, np.zeros((xs.shape[1], 65), np.float32), xs)[1] ** 2).mean()


def test_gradients_in_bfloat16():
    weights, xs = {"w": normal(47, 65) / 8, "r": normal(65, 65) / 12}, normal(11, 7, 47)
    narrow = pickle.loads(pickle.dumps(cellfuse.jit(loss, precision="bfloat16")))
    least = 1e-4 * jit.host().multiplies_pairs
    assert narrow(weights, xs) == cellfuse.jit(loss, precision="bfloat16")(weights, xs)
    _, gradients = cellfuse.jit(cellfuse.value_and_grad(loss), precision="bfloat16")(weights, xs)
    _, expected = cellfuse.jit(cellfuse.value_and_grad(loss), target="numpy")(weights, xs)
    assert all(least <= error(gradients[x], expected[x]) < ERRORS["bfloat16"] for x in weights)


@pytest.mark.parametrize("rows", [7, 32])
def test_a_loop_rounds_its_weights_once(rows, monkeypatch):
    lowered, original = [], pipeline.for_cpu
    monkeypatch.setenv("CELLFUSE_CACHE", "")
    monkeypatch.setattr(pipeline, "for_cpu", lambda *given: lowered.append(original(*given)) or lowered[-1])
    cellfuse.jit(loss, precision="bfloat16")({"w": normal(47, 65), "r": normal(65, 65)}, normal(11, rows, 47))
    (loop,) = (Loop(x) for x in lowered[0].graph.nodes if x.op.bodies)
    assert loop.invariants().isdisjoint(x.outputs[0] for x in loop.op.body.nodes if isinstance(x.op, Recode))


def test_check_allows_small_results_the_error_of_large_ones_but_not_that_of_a_mask():
    x, w, mask = normal(40, 131), normal(131, 129), np.where(np.arange(129) % 3, 0, -1e5).astype(np.float32)
    nodes = [node("MatMul", "x w", "a"), node("Add", "a mask", "y")]
    source = make_model(nodes, {"x": x}, ["y"], {"w": w, "mask": mask})
    assert cellfuse.check(source, inputs={"x": x}, precision="int8")
    x[:, 0], w[0] = 1e4, 0  # which leaves the other features no levels
    source = make_model(nodes, {"x": x[:1]}, ["y"], {"w": w, "mask": mask})
    assert cellfuse.check(source, inputs={"x": x[:1]}, precision="int8").ok == (not jit.host().byte_levels)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_a_model_in_half_precision_keeps_its_weights_narrow(dtype):
    x, w = normal(1, 257).astype(dtype), normal(257, 512).astype(dtype)
    source = make_model([node("MatMul", "x w", "y")], {"x": x}, ["y"], {"w": w})
    model = cellfuse.compile(source, "cpu")
    assert error(model({"x": x})["y"], np.float64(x) @ np.float64(w)) < ERRORS[np.dtype(dtype).name]
    assert model.memory({"x": x}).weight_bytes < 1.2 * w.nbytes


def test_the_command_line(tmp_path):
    onnx.save(cell(), path := tmp_path / "cell.onnx")
    flags = ["--dim", "time=1", "--dim", "batch=1", "--precision", "int8"]
    checked = json.loads(commands.cellfuse("check", path, *flags, "--json").stdout)["models"][0]
    assert all(1e-4 < x["error"] < ERRORS["int8"] and "error" in x["summary"] for x in checked["outputs"])
    assert (
        "GRU node 'cell'"
        in commands.cellfuse(
            "check", path, *flags, "--atol=1e-5", "--rtol=0", "--save-inputs", tmp_path, code=1
        ).stdout
    )
    commands.cellfuse("compile", path, "-o", tmp_path / "saved", "--target", "cpu", *flags)
    found = json.loads(commands.cellfuse("inspect", tmp_path / "saved", "--json").stdout)
    assert found["narrowed"]["GRU node 'cell'"].startswith("int8")
    assert "no precision 'int4'" in commands.cellfuse("run", path, "--precision", "int4", code=2).output


@pytest.mark.parametrize(
    ("isa", "precision"),
    [
        ("avx2", "int8"),
        ("avx2", "float16"),
        ("avx512", "int8"),
        ("avx512bf16", "bfloat16"),
        ("sse2", "bfloat16"),
        ("neon", "float16"),
        ("neon", "int8"),
        ("dotprod", "int8"),
    ],
)
def test_an_export_keeps_a_folders_precision(tmp_path, isa, precision):
    architecture = "aarch64" if isa in ("neon", "dotprod") else "x86_64"
    tools_for(architecture)
    needs = "avx512vl" if isa == "avx512" else isa
    if architecture == platform.machine() and not jit.host().has(needs):
        pytest.skip(f"this processor has no {isa}")
    source, given = cell(), feed(3)
    cellfuse.compile(source, "numpy", shapes={"time": 3, "batch": 1}, precision=precision).save(
        tmp_path / "m"
    )
    commands.cellfuse("export", tmp_path / "m", "-o", tmp_path, "--triple", architecture, "--isa", isa)
    expected = run_onnxruntime(source, given)
    _, (result,) = run_calls(tmp_path, architecture, Calls("m", [given], [expected]))
    assert 1e-5 < error(result["y"], expected["y"]) < ERRORS[precision]
