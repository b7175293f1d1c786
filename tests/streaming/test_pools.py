"""Streams that share a pool stay apart."""

import numpy as np
import pytest

import cellfuse
from cases.by_hand import compiled_tagger, pick, real, stacked, switched, tagger
from cellfuse.batching import stacker
from cellfuse.runtime.arrays import device_of
from cellfuse.streaming.roster import Roster
from tests.support import TARGETS, assert_matches


def follow(pool, hand, states, listed, frames):
    expected = []
    for number, stream in enumerate(listed):
        results, states[stream] = hand.step(pick(frames, number), states[stream])
        expected.append(results)
    assert_matches(pool.step(listed, frames), stacked(expected))


@pytest.mark.parametrize("call_bytes", [stacker.HOST_BYTES, 600])
@pytest.mark.parametrize("seed", range(3))
def test_any_schedule_with_failures_in_it(seed, call_bytes, monkeypatch):
    monkeypatch.setattr(stacker, "HOST_BYTES", call_bytes)  # so that a step takes several calls
    hand, rng = tagger(), np.random.default_rng(seed)
    pool, states, listed = cellfuse.compile(hand.source).pool(), {}, []
    for number in range(400):
        some = rng.permutation(list(states)).tolist()
        match rng.integers(10) if len(states) > 2 else 0:
            case 0:
                states[pool.open()] = hand.zeros
            case 1:
                states[pool.open(pool.state(some[0]))] = states[some[0]]
            case 2:
                pool.close(some[0])
                del states[some[0]]
                listed = [stream for stream in listed if stream in states]
            case 3:
                pool.reset(some[0])
                states[some[0]] = hand.zeros
            case 4:
                listed = some[: rng.integers(1, len(some) + 1)]
            case 5 if listed:
                bad = hand.frames(len(listed), number)
                bad["tokens"][-1] = 11
                with pytest.raises(cellfuse.InputError, match="an index is 11"):
                    pool.step(listed, bad)
            case _ if listed:
                follow(pool, hand, states, listed, hand.frames(len(listed), number))
    for stream, state in states.items():
        assert_matches(pool.state(stream), state)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["dtln_1", "torch_lstmcell_step_ts"])
def test_a_nan_reaches_no_other_stream(name, target):
    hand = real(name)
    pool = cellfuse.compile(hand.source, target).pool()
    streams, frames = [pool.open() for _ in range(3)], hand.frames(3)
    clean = pool.step(streams, frames)
    for stream in streams:
        pool.reset(stream)
    next(iter(frames.values()))[1] = np.nan
    for key, values in pool.step(streams, frames).items():
        assert np.isnan(values[1]).all()
        np.testing.assert_array_equal(values[::2], clean[key][::2])
    pool.close(streams[1])
    frames = pick(frames, [0, 2, 0])
    for key, values in pool.step([*streams[::2], pool.open()], frames).items():
        assert np.isfinite(values).all()
        np.testing.assert_array_equal(values[2], clean[key][0])


@pytest.mark.parametrize("target", TARGETS)
def test_streams_may_differ_in_a_value_that_decides_the_code(target):
    hand = switched()
    pool = cellfuse.compile(hand.source, target).pool()
    states = {pool.open(): hand.zeros for _ in range(4)}
    for seed, modes in enumerate([[0, 1, 1, 0], [1, 1, 1, 1], 0, 0, 0, 1, [1, 0, 1, 0]]):
        follow(pool, hand, states, list(states), hand.frames(4, seed) | {"mode": np.array(modes)})
    for stream, state in states.items():
        assert_matches(pool.state(stream), state)


def test_mistakes_with_streams_are_named():
    model, frames = compiled_tagger("cpu"), tagger().frames(2)
    pool, foreign = model.pool(), model.pool().open()
    a, b, closed = (pool.open() for _ in range(3))
    for _ in range(3):
        pool.step([a, closed], frames)
    pool.close(closed)
    for streams, message in [
        ([a, closed], f"stream {closed} is not open"),
        ([a, foreign], f"stream {foreign} is not open"),
        ([a, a], f"stream {a} is listed twice"),
        (a, "is no list of streams"),
        ([a, "b"], "is no list of streams"),
        ([b], r"'tokens' has 2 streams on its first axis, but 1 are listed"),
    ]:
        with pytest.raises(cellfuse.InputError, match=message):
            pool.step(streams, frames)
    for method in (pool.close, pool.reset, pool.state):
        with pytest.raises(cellfuse.InputError, match="is not open"):
            method(closed)
    with pytest.raises(cellfuse.InputError, match=r"must be int64 \['streams', 'time', 'batch'\]"):
        pool.step([a, b], {"tokens": frames["tokens"][:, 0]})
    with pytest.raises(cellfuse.InputError, match=r"this pool's streams have \[1, 1, 9\]"):
        pool.open({"memory": np.zeros((1, 2, 9), np.float32)})
    assert len(pool) == 2


def test_a_refused_first_frame_does_not_fix_the_shape_of_the_state():
    pool = compiled_tagger("cpu").pool()
    only = pool.open()
    with pytest.raises(cellfuse.InputError, match="an index is 11"):
        pool.step([only], {"tokens": np.full((1, 1, 2), 11)})
    assert pool.step([only], {"tokens": np.ones((1, 1, 3), np.int64)})["scores"].shape == (1, 1, 1, 3, 3)


def test_a_step_of_no_streams_gives_empty_results():
    assert compiled_tagger("cpu").pool().step([], tagger().frames(0))["scores"].shape == (0, 1, 1, 1, 3)
    assert compiled_tagger("cpu").pool().step([], {}) == {}


def test_tensors_made_in_inference_mode_can_be_written_outside_it():
    """A tensor on the host stands in for one on a GPU."""
    torch, roster = pytest.importorskip("torch"), Roster()
    stream = roster.open({"h": np.ones(3, np.float32)})
    with torch.inference_mode():
        roster.prepare(device_of(torch.zeros(1)), dict)
        buffer = roster.stage((stream,))
        buffer.write({"h": buffer.current()["h"] * 2})
        roster.advance()
    assert roster.read(stream)["h"].tolist() == [2, 2, 2]
    roster.reset(stream)
    assert not roster.read(stream)["h"].any()
