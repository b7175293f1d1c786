"""Whatever was compiled is stored: in saved folders, in pickles and in the disk cache."""

import pickle
import subprocess
import sys
from dataclasses import dataclass, fields

import numpy as np
import onnx.parser
import pytest
from numpy.testing import assert_array_equal

import cellfuse
from cellfuse import nn
from cellfuse.base.options import Options
from cellfuse.runtime import targets
from cellfuse.runtime.store import Store
from tests.support.examples import TAGGER, tagger_feed


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> model {text}')


SMOOTHER = parsed("""(float[n, 4] x, float[1, 4] level) => (float[n, 4] y, float[1, 4] level_out) {
    y = Add(x, level)
    level_out = ReduceMean<axes = [0]>(y)
}""")
POSITIVE = parsed("""(float[n] x) => (float[m] y) {
    zero = Constant<value = float {0}>()
    kept = Greater(x, zero)
    y = Compress(x, kept)
}""")

SERVE = """
import numpy as np

def serve(model):
    frames = np.arange(60, dtype=np.float32).reshape(5, 3, 4)
    feeds = [{"x": frames[0, :n], "level": frames[1, :1]} for n in (2, 3, 1, 3)]
    stream, pool = model.stream(), model.pool()
    results = [model.run(None, feed)[0] for feed in feeds[:2]]
    results += [stream.step({"x": frames[0]})["y"], stream.run({"x": frames})["y"]]
    results += [pool.step([pool.open() for _ in frames], {"x": frames})["y"]]
    return results + [outputs[0] for outputs in model.run_batch(feeds)]
"""
exec(SERVE, scope := {})
serve = scope["serve"]


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.setenv("CELLFUSE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def forbid_compiling(monkeypatch):
    return lambda: monkeypatch.setattr(targets, "build", None)


def saved_copy(model, folder):
    model.save(folder)
    return cellfuse.load(folder)


COPIES = [saved_copy, lambda model, folder: pickle.loads(pickle.dumps(model))]


def test_a_new_process_serves_everything_without_onnx_or_the_compiler(tmp_path):
    model = cellfuse.compile(SMOOTHER)
    np.savez(tmp_path / "expected.npz", *serve(model))
    assert model.compilations == 5  # exact, general, and one each for run, the pool and the batch
    model.save(tmp_path / "saved")
    script = f"""{SERVE}
import sys, cellfuse
model = cellfuse.load("saved")
assert all(map(np.array_equal, serve(model), np.load("expected.npz").values()))
assert model.compilations == 0 and not {{"onnx", "cellfuse.codegen.lower"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("copy", COPIES)
def test_a_copy_of_a_copy_keeps_the_code_that_it_has_not_used(copy, tmp_path, forbid_compiling):
    model = cellfuse.compile(SMOOTHER)
    expected = serve(model)
    once = copy(model, tmp_path / "first")
    once.stream().step({"x": np.ones((3, 4), np.float32)})
    twice = copy(once, tmp_path / "second")
    forbid_compiling()
    assert all(map(np.array_equal, serve(twice), expected))


def test_the_disk_cache_holds_every_variant(disk, forbid_compiling):
    expected = serve(cellfuse.compile(SMOOTHER))
    forbid_compiling()
    assert all(map(np.array_equal, serve(cellfuse.compile(SMOOTHER)), expected))


def test_the_disk_gives_a_first_call_its_exact_code(disk):
    warm = cellfuse.compile(TAGGER)
    for lengths in ([3], [5, 2]):
        warm(tagger_feed(lengths))
    model = cellfuse.compile(TAGGER)
    model(tagger_feed([5, 2]))
    assert model.compilations == 1 and not model.dispatcher.variants.of("cpu")[0].conditions.symbols


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("repeats", [1, 50])
def test_code_with_sizes_from_data_is_found_by_its_graph(copy, repeats, tmp_path, forbid_compiling):
    model, xs = cellfuse.compile(POSITIVE), np.tile(np.float32([[1, -1, 2, 3], [-1, 5, 6, -2]]), repeats)
    model(x=xs[0])
    other = copy(model, tmp_path)
    forbid_compiling()
    for x in xs[::-1]:
        assert_array_equal(other(x=x)["y"], x[x > 0])


@pytest.mark.parametrize("wrap", [cellfuse.jit, lambda function: function])
def test_a_function_that_is_traced_again_finds_its_code_by_its_graph(wrap, disk, monkeypatch):
    def gradients(scale):
        step = wrap(cellfuse.value_and_grad(lambda x: (nn.tanh(x) * np.float32([scale] * 9)[:, None]).sum()))
        cellfuse.functions._unjitted.cache_clear()
        return [step(np.zeros((9, n), np.float32))[1][0, 0] for n in (2, 3, 4)]

    assert gradients(2) == [2] * 3
    with monkeypatch.context() as patch:
        patch.setattr(targets, "build", None)
        assert gradients(2) == [2] * 3
    assert gradients(3) == [3] * 3


def test_a_new_option_reaches_every_key_and_the_saved_settings():
    @dataclass(frozen=True)
    class More(Options):
        precision: str | None = None

    assert len({Store(x).key("cpu", "graph") for x in (More(), More(precision="int8"), More(threads=1))}) == 3
    assert More().settings().keys() == {x.name for x in fields(More)} - {"dump"}


def test_tuned_schedules_travel_with_a_model(stand_in, monkeypatch, tmp_path):
    from cellfuse.runtime.cuda import gpu, tuning

    monkeypatch.setattr(gpu.Gpu, "tunes", True)
    monkeypatch.setattr(tuning, "TRIED", 1)
    model, feed = cellfuse.compile(TAGGER, "cuda"), tagger_feed([3])
    expected = model(feed)["scores"]
    monkeypatch.setattr(tuning.Tuner, "_trial", None)
    assert_array_equal(saved_copy(model, tmp_path)(feed)["scores"], expected)


def test_sizes_that_the_file_gives_one_name_are_told_apart():
    sums = parsed("""(float[n] x, float[n] y, float[n] z) => (float a, float b, float c) {
        a = ReduceSum<keepdims = 0>(x)
        b = ReduceSum<keepdims = 0>(y)
        c = ReduceSum<keepdims = 0>(z)
    }""")
    model = cellfuse.compile(sums)
    for sizes in [(2, 2, 2), (3, 5, 3), (3, 5, 5), (5, 5, 3)]:
        assert model.run(
            None, {name: np.ones(n, np.float32) for name, n in zip("xyz", sizes, strict=True)}
        ) == [*sizes]


def test_general_code_with_sizes_from_data_serves_a_first_call(forbid_compiling):
    model = cellfuse.compile(POSITIVE)
    for size in (300, 500):
        model(x=np.ones(size, np.float32))
    other = pickle.loads(pickle.dumps(model))
    forbid_compiling()
    assert [len(other(x=np.ones(size, np.float32))["y"]) for size in (900, 300)] == [900, 300]


def test_the_data_of_a_call_is_stored_nowhere(disk, tmp_path):
    model, x = cellfuse.compile(POSITIVE), np.float32([1.2345678, 8.7654321, -3])
    model(x=x)
    stored = b"".join([pickle.dumps(model), *(path.read_bytes() for path in (tmp_path / "cache").iterdir())])
    assert x.tobytes() not in stored and x.tobytes().hex().encode() not in stored


def test_a_pool_whose_streams_agree_in_a_value_starts_without_a_trace(monkeypatch):
    source = parsed("""(float[2, 2] x, int64[1] axis, float[1] h) => (float[2] y, float[1] h_out) {
        y = ReduceSum<keepdims = 0>(x, axis)
        h_out = Neg(h)
    }""")

    def step(model):
        pool = model.pool({"h_out": "h"})
        return pool.step(
            [pool.open(), pool.open()], {"x": np.ones((2, 2, 2), np.float32), "axis": [[0], [0]]}
        )["y"]

    step(model := cellfuse.compile(source))
    other = pickle.loads(pickle.dumps(model))
    monkeypatch.setattr("cellfuse.model.source.FileSource.trace", None)
    assert_array_equal(step(other), np.full((2, 2), 2))
