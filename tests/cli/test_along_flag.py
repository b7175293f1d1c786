"""`--along` in run and export, and what inspect says of it."""

import json
import tracemalloc

import numpy as np
import onnx
import pytest

from cases.real_models import model_case
from cellfuse.cli import recording
from tests.support.c_programs import Steps, run_calls, tools_for
from tests.support.causal import WIDTH, Network, whole
from tests.support.commands import cellfuse


@pytest.fixture
def model(tmp_path):
    n = Network()
    y = n.op("Conv", n.conditioned("x"), n.normal(WIDTH, WIDTH, 5), strides=[2], pads=[2, 2])
    onnx.save(n.model(y, n.op("Gather", y, -1, axis=2)), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def run(model, length, *flags, code=0):
    random = np.random.default_rng(0)
    feed = {x: random.normal(size=(2, WIDTH, n)).astype("f") for x, n in (("x", length), ("speaker", 1))}
    for name, x in feed.items():
        np.save(model.parent / f"{name}.npy", x)
    inputs = [word for name in feed for word in ("-i", f"{name}={model.parent / name}.npy")]
    return feed, lambda: cellfuse("run", model, "--target", "numpy", *inputs, *flags, code=code)


@pytest.mark.parametrize("length", [1, 40, 43])
def test_run_gives_what_one_call_would(model, monkeypatch, length):
    monkeypatch.setattr(recording, "PIECE_FRAMES", 4)
    feed, command = run(model, length, "--along", "T", "-o", model.parent / "out.npz")
    assert f"[2, {WIDTH}, {(length + 1) // 2}] in -" in command().output
    printed = json.loads(run(model, length, "--along", "T", "--json")[1]().output)["outputs"]
    with np.load(model.parent / "out.npz") as saved:
        for name, expected in whole(onnx.load(model), feed).items():
            np.testing.assert_allclose(saved[name], expected, atol=1e-5, strict=True)
            np.testing.assert_allclose(printed[name]["values"], expected, atol=1e-5)


def test_run_holds_neither_the_recording_nor_its_outputs(model):
    run(model, 8, "--along", "T")[1]()
    feed, command = run(model, 500_000, "--along", "T", "-o", model.parent / "out.npz")
    tracemalloc.start()
    command()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < feed["x"].nbytes / 4


@pytest.mark.parametrize(
    "flags", [["--along", "S"], ["--along", "T", "--stream"], ["--along", "T", "--random"]]
)
def test_run_refuses_bad_flags(model, flags):
    assert "Fix: " in run(model, 4, *flags, code=2)[1]().output


def test_inspect_tells_the_hop_and_the_delays_or_why_there_are_none(model):
    assert "along 'T': streams with a hop of 2; delays: 'Conv_1_0' 1," in cellfuse("inspect", model).output
    n = Network()
    onnx.save(n.model(n.op("Softmax", "x")), model)
    along = json.loads(cellfuse("inspect", model, "--json").output)["along"]
    assert along["B"]["hop"] == 1
    assert along["T"]["refusal"].startswith("Softmax node 'Softmax_0_0' cannot be streamed along 'T'")


@pytest.mark.parametrize(
    ("flags", "why"),
    [(["--dim", "B=1"], "fixed shapes"), (["--dim", "B=1", "--dim", "T=3"], "multiple of the hop")],
)
def test_export_needs_a_block_of_whole_hops(model, flags, why):
    assert why in cellfuse("export", model, "-o", model.parent, "--along", "T", *flags, code=2).output


@pytest.mark.parametrize(
    ("architecture", "size"),
    [
        ("x86_64", 1),
        *(pytest.param(x, 4, marks=pytest.mark.thorough) for x in ("aarch64", "armv7", "wasm32")),
    ],
)
def test_a_program_streams_deepfilternet(tmp_path, architecture, size):
    tools_for(architecture)
    case = model_case("dfn3_enc")
    flags = "--along", "S", "--dim", f"S={size}", "--triple", architecture
    cellfuse("export", case.path, "-o", tmp_path, "--name", "m", *flags)

    def blocks(arrays):
        cuts = {name: np.split(x, 5, 2 if x.ndim == 4 else 1) for name, x in arrays.items()}
        return [{name: x[n] for name, x in cuts.items()} for n in range(5)]

    feed = {name: x[:, :, : 5 * size] for name, x in case.feed.items()}
    expected = blocks(whole(onnx.load(case.path), feed))
    status, results = run_calls(tmp_path, architecture, Steps("m", blocks(feed), expected))
    assert status == 0
    for result, wanted in zip(results, expected, strict=True):
        for name in wanted:
            np.testing.assert_allclose(result[name], wanted[name], rtol=1e-4, atol=1e-4, err_msg=name)


def test_an_exported_block_may_be_shorter_than_a_window(tmp_path):
    tools_for("x86_64")
    n = Network()
    source = n.model(n.op("Conv", "x", n.normal(WIDTH, WIDTH, 6), strides=[2]))
    onnx.save(source, tmp_path / "m.onnx")
    flags = "--along", "T", "--dim", "T=2", "--dim", "B=1", "--triple", "x86_64"
    cellfuse("export", tmp_path / "m.onnx", "-o", tmp_path, *flags)
    x = np.random.default_rng(0).normal(size=(1, WIDTH, 12)).astype("f")
    ((name, y),) = whole(source, {"x": x}).items()
    blocks = [{"x": part} for part in np.split(x, 6, 2)]
    status, results = run_calls(tmp_path, "x86_64", Steps("m", blocks, [{name: y[..., :1]}] * 6))
    assert status == 0
    np.testing.assert_allclose(np.concatenate([part[name] for part in results[2:]], 2), y, atol=1e-5)
