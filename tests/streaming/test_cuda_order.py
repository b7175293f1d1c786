"""A stream's or a pool's calls stay in order when the caller changes the CUDA stream or thread."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import cellfuse
from cellfuse.ir.scope import estimate
from cellfuse.runtime import targets
from tests.support.networks import F32
from tests.support.stateful import product


def changing_queues(cupy):
    return itertools.cycle([cupy.cuda.Stream(non_blocking=True) for _ in range(3)])


def test_a_stream_follows_the_current_cuda_stream(cupy):
    stream, queues = cellfuse.compile(product()).stream(), changing_queues(cupy)
    for number in range(12):
        with next(queues):
            if number < 6:
                stream.step({"x": cupy.asarray(np.full(1, 2, F32))})
            else:
                stream.run({"x": cupy.asarray(np.full((2, 1), 2, F32))})
    with next(queues):
        assert stream.state["h"] == 2**18


def test_a_pool_follows_the_current_cuda_stream(cupy):
    pool, queues = cellfuse.compile(product()).pool(), changing_queues(cupy)
    a, b = pool.open(), pool.open()
    for listed in [(a, b)] * 4 + [(b,), (a,), (b,)]:
        with next(queues):
            pool.step(listed, {"x": cupy.asarray(np.full((len(listed), 1), 2, F32))})
    with next(queues):
        c = pool.open()
    with next(queues):
        pool.step([c, a], {"x": cupy.asarray(np.full((2, 1), 2, F32))})
    with next(queues):
        assert [pool.state(x)["h"].item() for x in (a, b, c)] == [64, 64, 2]


def test_state_on_the_second_gpu_makes_no_context_on_the_first(stand_in):
    stand_in.cuda.Device(1).use()
    x = stand_in.asarray(np.full((1, 1), 2, F32))

    def work():
        model = cellfuse.compile(product())
        stream, pool = model.stream(), model.pool()
        stream.run({"x": x})
        pool.step([only := pool.open()], {"x": x})
        return stream.state["h"], pool.state(only)["h"]

    with ThreadPoolExecutor(1) as threads:
        assert threads.submit(work).result() == (2, 2)
    assert stand_in.machine.contexts == {1}


def test_a_large_pool_gets_code_for_its_size(cupy, monkeypatch):
    counts, build = [], targets.build

    def noting(graph, symbols, *rest):
        counts.extend(estimate(symbol.expr) for symbol in symbols)
        return build(graph, symbols, *rest)

    monkeypatch.setattr(targets, "build", noting)
    pool = cellfuse.compile(product(), "cuda").pool()
    pool.step([pool.open() for _ in range(700)], {"x": cupy.asarray(np.full((700, 1), 2, F32))})
    assert counts == [700]
