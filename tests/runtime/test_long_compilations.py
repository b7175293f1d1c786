"""What only a large model meets: a line on the terminal, code in parts, and weights that are kept once."""

import gc
import io
import pickle
import sys
import threading

import numpy as np
import pytest

import cellfuse
from cellfuse.base import long_work
from cellfuse.codegen.cpu.emit import steps
from cellfuse.runtime import cache
from tests.support import assert_matches, make_model, node, run_onnxruntime
from tests.support.differential import weights


class Terminal(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.written = lambda: is_terminal, threading.Event()

    def flush(self):
        self.written.set()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compilation_shows_its_stage_on_a_terminal_only(is_terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal(is_terminal))
    monkeypatch.setattr(long_work, "QUIET_SECONDS", 0)
    with long_work.long_work("tracing"):
        assert terminal.written.wait(60 if is_terminal else 0.05) == is_terminal
    if is_terminal:
        *_, last, erased, end = terminal.getvalue().split("\r")
        assert last.startswith("cellfuse: compiling for") and last.endswith("tracing")
        assert (erased, end) == (" " * len(last), "")


def test_a_short_compilation_shows_nothing_and_leaves_the_collector_as_it_was(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal(True))
    monkeypatch.setattr(long_work, "QUIET_SECONDS", 600)
    before = gc.get_threshold(), threading.active_count()
    with pytest.raises(KeyError), long_work.long_work("tracing"), long_work.long_work("optimising"):
        raise KeyError
    assert (gc.get_threshold(), threading.active_count()) == before and not terminal.getvalue()


def layers():
    nodes = [node("MatMul", "x a", "p"), node("Softmax", "p", "q"), node("MatMul", "q b", "y")]
    constants = {"a": weights(400, 350), "b": weights(350, 390)}
    return make_model(nodes, {"x": (np.float32, ["rows", 400])}, ["y"], constants)


def test_code_in_parts_runs_and_is_saved(monkeypatch):
    monkeypatch.setenv("CELLFUSE_CACHE", "")
    monkeypatch.setattr("cellfuse.codegen.cpu.emit.module._PART_CHARACTERS", 0)
    model, feed = cellfuse.compile(layers(), "cpu"), {"x": weights(13, 400)}
    assert_matches(model(feed), run_onnxruntime(layers(), feed), 1e-4)
    assert sys.platform == "win32" or len(model.dispatcher.variants.of("cpu")[0].code.executable.code) > 2
    copy = pickle.loads(pickle.dumps(model))
    assert_matches(copy(feed), model(feed), 0)
    assert copy.compilations == 0


def test_weights_leave_the_proto_until_it_is_needed():
    onnx_model = cellfuse.compile(layers(), "numpy").file.onnx
    assert "proto" not in vars(onnx_model)
    assert onnx_model.proto == layers()


def test_layers_that_are_alike_are_written_once_and_keep_their_own_arrays(monkeypatch):
    monkeypatch.setenv("CELLFUSE_CACHE", "")
    written, emit = [], steps.emit_kernel
    monkeypatch.setattr(steps, "emit_kernel", lambda *given: written.append(given) or emit(*given))
    dilations = [1, 1, 2, 1, 2, 1, 1, 2]
    nodes = [
        node("Conv", f"x{n} w{n}", f"x{n + 1}", pads=[2 * d, 2 * d], dilations=[d])
        for n, d in enumerate(dilations)
    ]
    constants = {f"w{n}": np.roll(weights(8, 8, 5), n) / 3 for n in range(8)}
    proto = make_model(nodes, {"x0": (np.float32, [1, 8, 30])}, ["x8"], constants)
    feed = {"x0": weights(1, 8, 30)}
    assert_matches(cellfuse.compile(proto, "cpu", 1)(feed), run_onnxruntime(proto, feed), 1e-4)
    assert len(written) <= 4  # the first, the last, and one for each dilation between them


def test_a_long_program_gets_less_code_and_the_same_results(monkeypatch):
    feed = {"x": weights(13, 400)}
    usual = cellfuse.compile(layers(), "cpu", 1)
    expected = usual(feed)
    monkeypatch.setenv("CELLFUSE_CACHE", "")
    for name, value in {"_MANY_KERNELS": 0, "_MANY_CYCLES": 0, "_SHARE_AN_INSTRUCTION": 0.1}.items():
        monkeypatch.setattr(f"cellfuse.codegen.cpu.schedule.program.{name}", value)
    thrifty = cellfuse.compile(layers(), "cpu", 1)
    assert_matches(thrifty(feed), expected, 1e-5)
    sizes = [sum(map(len, x.dispatcher.variants.of("cpu")[0].code.executable.code)) for x in (thrifty, usual)]
    assert sizes[0] < sizes[1]


def test_an_entry_that_is_still_being_written_is_found(tmp_path, monkeypatch):
    monkeypatch.setenv("CELLFUSE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_SLOW_BYTES", 1 << 20)
    cache.write("a" * 64, b"head", memoryview(tail := bytes(range(256)) * 40_000))
    assert cache.read("a" * 64) == b"head" + tail


def test_a_program_keeps_its_own_settings_of_the_collector(monkeypatch):
    before, collections = gc.get_threshold(), []
    monkeypatch.setattr(gc, "collect", lambda *given: collections.append(given))
    try:
        with long_work.long_work("tracing"):
            gc.set_threshold(0, 5, 6)
            long_work.note_array(1 << 30)
        assert gc.get_threshold()[:2] == (0, 5) and not collections
    finally:
        gc.set_threshold(*before)


def test_layers_that_share_quantised_weights_share_their_copies():
    """The last layer has another zero point, so it shares nothing."""
    rng = np.random.default_rng(0)
    nodes = [node("MatMulInteger", f"x{n} w zero {zero}", f"y{n}") for n, zero in enumerate("aab")]
    constants = {"w": rng.integers(0, 256, (70, 33), np.uint8)}
    constants |= {"zero": np.uint8(3), "a": np.uint8(128), "b": np.uint8(9)}
    inputs = {f"x{n}": (np.uint8, [5, 70]) for n in range(3)}
    model = cellfuse.compile(make_model(nodes, inputs, ["y0", "y1", "y2"], constants), "cpu")
    feed = {name: rng.integers(0, 256, (5, 70), np.uint8) for name in inputs}
    for y, x, zero in zip(model.run(None, feed), feed.values(), (128, 128, 9), strict=True):
        np.testing.assert_array_equal(y, (x.astype(int) - 3) @ (constants["w"].astype(int) - zero))
    first, second, third = (y.inputs[1].op.array for y in model.dispatcher.source.declared().graph.results)
    assert first is second and first is not third
