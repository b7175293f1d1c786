"""Every way to stream the real models equals onnxruntime driven by hand, with no pairs given."""

import numpy as np
import pytest

import cellfuse
from cases.by_hand import STREAMING, pick, real, stacked
from cases.comparing import open_onnxruntime
from tests.support import TARGETS, assert_matches, export_case, model_case


@pytest.mark.thorough
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", STREAMING)
def test_steps_and_runs_in_any_chunking(name, target):
    hand, rng = real(name), np.random.default_rng(1)
    frames = hand.frames(150 if target in ("cpu", "cuda") else 9)
    expected, state = hand.run(frames)
    stream, done, parts = cellfuse.compile(hand.source, target).stream(), 0, []
    while left := len(next(iter(expected.values()))) - done:
        count = int(rng.integers(1, left // 2 + 2))
        if len(parts) % 2:
            parts.append(stream.run(pick(frames, slice(done, done + count))))
        else:
            parts.append(stacked([stream.step(pick(frames, done + n)) for n in range(count)]))
        done += count
    assert stream.pairs == hand.pairs
    assert_matches(stacked(parts, np.concatenate), expected)
    assert_matches(stream.state, state)


@pytest.mark.thorough
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", STREAMING)
def test_a_pool_under_a_random_schedule(name, target):
    hand, rng = real(name), np.random.default_rng(2)
    pool, states, listed = cellfuse.compile(hand.source, target).pool(), {}, []
    rounds, opened = (24, 9) if target in ("cpu", "cuda") else (3, 3)
    for seed in range(rounds):
        if not listed or rng.random() < 0.6:
            for stream in [x for x in states if rng.random() < 0.15]:
                pool.close(stream)
                del states[stream]
            states |= {pool.open(): hand.zeros for _ in range(rng.integers(2, opened))}
            listed = rng.permutation(list(states))[: max(len(states) * 2 // 3, 1)].tolist()
        if rng.random() < 0.2:
            pool.reset(listed[0])
            states[listed[0]] = hand.zeros
        frames, expected = hand.frames(len(listed), seed), []
        for number, stream in enumerate(listed):
            results, states[stream] = hand.step(pick(frames, number), states[stream])
            expected.append(results)
        assert_matches(pool.step(listed, frames), stacked(expected))
    assert len(pool) == len(states)
    for stream, state in states.items():
        assert_matches(pool.state(stream), state)


def nnsplit(rng, length):
    return {"input": rng.integers(0, 256, (1, length), np.uint8)}


def tashkeel(rng, length):
    drawn = {"char_inputs": rng.integers(1, 40, (1, length)), "diac_inputs": rng.integers(0, 10, (1, length))}
    return drawn | {"input_lengths": np.array([length])}


def tagger(rng, length):
    drawn = {"tokens": rng.integers(1, 9, (1, length)), "labels": rng.integers(0, 9, (1, length))}
    return drawn | {"lengths": rng.integers(1, length + 1, 1)}


def features(batch_first):
    return lambda rng, n: {"x": rng.standard_normal((1, n, 16) if batch_first else (n, 2, 16), np.float32)}


REQUESTS = {
    "nnsplit": nnsplit,
    "tashkeel": tashkeel,
    "torch_tagger_packed_ts": tagger,
    "keras_bilstm_masking_export": features(True),
    "keras_gru_reset_before_tf2onnx": features(True),
    "torch_lnlstm_script": features(False),
    "torch_rnn_relu_ts": features(False),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", REQUESTS)
def test_requests_of_different_lengths(name):
    path = (export_case if "_" in name else model_case)(name).path
    rng, session = np.random.default_rng(3), open_onnxruntime(path)
    feeds = [REQUESTS[name](rng, length) for length in (17, 3, 40, 17, 1, 8, 29)]
    results = cellfuse.compile(path).run_batch(feeds)
    for feed, actual in zip(feeds, results, strict=True):
        assert_matches(actual, session.run(None, feed))
