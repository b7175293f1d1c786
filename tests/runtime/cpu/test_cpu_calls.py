"""The native entry, arenas and helper threads."""

import os
import pickle
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cellfuse.errors import BackendError
from cellfuse.ir import ops
from cellfuse.ir.folding import const
from cellfuse.runtime.cpu import entry
from cellfuse.runtime.executable import ExpectedInput
from tests.support.native import check, compiled, executable_of, normal, trace

X, RATE = normal(3, 400), np.array(16_000)


def centred(x):
    return x - ops.mean(ops.exp(x - ops.max(x)) * ops.sum(x, 0), 0)


@pytest.fixture(scope="module")
def bound():
    executable = executable_of(trace(lambda x, rate: centred(x), [X, RATE])[0])
    expected = [
        ExpectedInput("sr", RATE.dtype, (), 1, RATE.tobytes()),
        ExpectedInput("x", X.dtype, X.shape, 0, None),
    ]
    return executable.bind(expected, {})


@pytest.mark.parametrize(
    "feed",
    [
        None,
        {"x": X},
        {"y": X, "sr": RATE},
        {"x": X, "sr": RATE, "y": X},
        {"x": X, "sr": np.array(8000)},
        {"x": X.tolist(), "sr": RATE},
        {"x": X.view(np.int32), "sr": RATE},
        {"x": X.astype(">f4"), "sr": RATE},
        {"x": X.reshape(400, 3), "sr": RATE},
        {"x": X[None], "sr": RATE},
        {"x": np.asfortranarray(X), "sr": RATE},
        {"x": np.ma.array(X), "sr": RATE},
    ],
)
def test_a_bound_call_declines_any_other_feed(bound, feed):
    assert bound(feed) is None


def test_an_unpickled_dtype_is_the_same_dtype(bound):
    feed = {"x": X, "sr": RATE}
    np.testing.assert_array_equal(bound(pickle.loads(pickle.dumps(feed))), bound(feed))


def test_a_call_allocates_only_its_outputs_and_keeps_no_reference(bound):
    feed = {"x": X, "sr": RATE}
    bound(feed)
    counts = sys.getrefcount(X), sys.getrefcount(feed)
    tracemalloc.start()
    for _ in range(1000):
        bound(feed)
    left, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert left < 1000 and peak < X.nbytes + 1000
    assert counts == (sys.getrefcount(X), sys.getrefcount(feed))


@pytest.mark.parametrize("name", ["_TYPE", "_DATA", "_ND", "_DESCR", "_FLAGS", "_ARRAY_TYPE", "_KNOWN_ABI"])
def test_another_layout_of_arrays_is_an_error(name, monkeypatch):
    monkeypatch.setattr(entry, name, getattr(entry, name) - 1)
    with pytest.raises(BackendError, match="lays out its objects"):
        entry._definition.__wrapped__()


def test_a_call_makes_an_arena_if_another_thread_takes_the_last_first():
    class Contested(list):
        def pop(self):
            self.clear()
            return super().pop()

    executable = executable_of(trace(centred, [X])[0])
    executable.arenas.small = Contested()
    np.testing.assert_array_equal(executable.run([X], {}), executable.run([X], {}))


def test_strided_and_unaligned_arguments():
    run = compiled(centred, X)
    unaligned = np.frombuffer(b"\0" + X.tobytes(), X.dtype, offset=1).reshape(X.shape)
    for same in (np.asfortranarray(X), unaligned):
        np.testing.assert_array_equal(run(same), run(X))


def test_an_arena_that_cannot_be_had_is_an_error_and_the_model_still_works():
    def cubic(x):
        cube = ops.reshape(x, (x.size, 1, 1)) * ops.reshape(x, (x.size, 1)) * x
        return ops.sum(ops.cumulative("add", cube, 0))

    graph, scope = trace(cubic, [normal(3)], ["n"])
    executable, (n,) = executable_of(graph, scope.symbols), scope.symbols
    for size in (100_000, 3_000_000):  # the second overflows 64 bits
        with pytest.raises(BackendError, match="out of memory"):
            executable.run([np.zeros(size, np.float32)], {n: size})
    assert executable.run([np.ones(2, np.float32)], {n: 2})[0] == 12


def layers(x):
    for _ in range(3):
        x = ops.tanh(x @ const(normal(150, 150) / 12))
    return x


@pytest.fixture(scope="module")
def threaded():
    executable = check(layers, [normal(700, 150)], [normal(3, 150)], axes=["n."], threads=3)
    assert "cellfuse_share" in executable.sources()["model.ll"]
    return compiled(layers, normal(700, 150), threads=2)


def test_concurrent_calls_give_the_same_bits_whoever_gets_the_helpers(threaded):
    inputs = [normal(700, 150) + n for n in range(4)]
    expected = [threaded(x) for x in inputs]
    with ThreadPoolExecutor(4) as callers:
        np.testing.assert_array_equal(list(callers.map(threaded, inputs * 20)), expected * 20)


def test_helpers_sleep_between_calls(threaded):
    threaded(normal(700, 150))
    time.sleep(0.05)
    before = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - before < 0.05


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_starts_its_own_helpers(threaded):
    x = normal(700, 150)
    expected = threaded(x)
    if (child := os.fork()) == 0:
        os._exit(
            0 if np.array_equal(threaded(x), expected) and len(os.listdir("/proc/self/task")) == 2 else 1
        )
    assert os.waitpid(child, 0)[1] == 0
