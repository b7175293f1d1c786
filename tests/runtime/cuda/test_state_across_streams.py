"""Streams and pools keep their state right when the caller changes the current CUDA stream between calls."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cellfuse
from cases.by_hand import ByHand, pick
from tests.support import assert_matches, make_model, node

ROW = (np.float32, [4])


@pytest.fixture
def hand():
    """It checks no data, so no call waits for the GPU."""
    nodes = [node("Add", "x h", "sum"), node("Tanh", "sum", "h_out"), node("Mul", "sum x", "y")]
    model = make_model(nodes, {"x": ROW, "h": ROW}, {"y": ROW, "h_out": ROW})
    return ByHand(model, {"x": np.float32([-1, 0, 1, 2])}, {"h": np.zeros(4, np.float32)}, {"h_out": "h"})


def switches(cupy, seed):
    """Makes one of three CUDA streams current at each turn. Each also reuses what its pool has free."""
    rng, queues = np.random.default_rng(seed), [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
    while True:
        queue = queues[rng.integers(3)].use()
        if rng.random() < 0.3:
            [cupy.full(4, np.nan, np.float32) for _ in range(8)]
            queue.synchronize()
        yield queue


def check(calls):
    """The last call first, since waiting for the earlier ones would put them in order."""
    for queue, results, expected in reversed(calls):
        with queue:  # whose end makes the null stream current again
            assert_matches({name: x.get() for name, x in results.items()}, expected)


@pytest.mark.parametrize("seed", range(3))
def test_a_stream(cupy, hand, seed):
    stream, state, calls = cellfuse.compile(hand.source).stream(), hand.zeros, []
    turns = switches(cupy, seed)
    for turn, queue in zip(range(30), turns, strict=False):
        frames = hand.frames(3, turn)
        if turn % 11 == 10:
            stream.reset()
            state = hand.zeros
        elif turn % 4 == 3:
            expected, state = hand.run(frames, state)
            calls.append((queue, stream.run({"x": cupy.asarray(frames["x"])}), expected))
        else:
            expected, state = hand.step(pick(frames, 0), state)
            calls.append((queue, stream.step({"x": cupy.asarray(frames["x"][0])}), expected))
    next(turns)
    assert_matches(stream.state, state)
    check(calls)


@pytest.mark.parametrize("seed", range(3))
def test_a_pool(cupy, hand, seed):
    pool, calls = cellfuse.compile(hand.source).pool(state=hand.pairs), []
    states, turns = {pool.open(): hand.zeros}, switches(cupy, seed)
    for turn, queue in zip(range(40), turns, strict=False):
        listed = list(states)[-2:] if turn % 8 < 5 else list(states)[:3]
        if turn % 7 == 2:
            states[pool.open()] = hand.zeros
        elif turn % 13 == 12:
            pool.reset(listed[0])
            states[listed[0]] = hand.zeros
        else:
            frames, rows = hand.frames(len(listed), turn), []
            for row, stream in enumerate(listed):
                expected, states[stream] = hand.step(pick(frames, row), states[stream])
                rows.append(expected["y"])
            calls.append((queue, pool.step(listed, {"x": cupy.asarray(frames["x"])}), {"y": np.stack(rows)}))
    for (stream, state), _ in zip(states.items(), turns, strict=False):
        assert_matches(pool.state(stream), state)
    check(calls)


def test_steps_on_one_cuda_stream_record_no_event_and_never_wait(stand_in, hand):
    stream, frame = cellfuse.compile(hand.source).stream(), {"x": stand_in.asarray(hand.frame["x"])}
    for _ in range(4):
        stream.step(frame)
    stand_in.machine.counts.clear()
    stream.step(frame)
    assert set(stand_in.machine.counts) <= {"graph", "launch", "malloc"}


def test_a_stream_on_the_second_gpu_gets_no_context_on_the_first(stand_in, hand):
    stand_in.cuda.Device(1).use()
    frame = {"x": stand_in.asarray(hand.frame["x"])}
    stream = cellfuse.compile(hand.source).stream()
    results = [stream.step(frame)]
    with ThreadPoolExecutor(1) as threads:  # whose current GPU is the first
        results += threads.map(stream.step, [frame] * 4)
    expected, _ = hand.run({"x": np.stack([hand.frame["x"]] * 5)})
    assert_matches({"y": np.stack([x["y"].get() for x in results])}, expected)
    assert stand_in.machine.contexts == {1}
