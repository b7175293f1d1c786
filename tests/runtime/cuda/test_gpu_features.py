"""Streams, pools, batches, `jit` and gradients on the `cuda` target, from CuPy arrays and from the host."""

import numpy as np
import pytest

import cellfuse
from cases.by_hand import pick, tagger
from cases.n_step import stack
from cellfuse.frontend.python import trees
from cellfuse.runtime.arrays import to_numpy
from tests.support import assert_matches
from tests.support.cuda_graphs import normal


class Side:
    """Where the caller's arrays are. `back` checks that results are there too."""

    def __init__(self, cupy, on_gpu):
        self.kind, self.put = (cupy.ndarray, cupy.asarray) if on_gpu else (np.ndarray, np.asarray)
        self.target = "auto" if on_gpu else "cuda"

    def send(self, arrays):
        return trees.mapped(self.put, arrays)

    def back(self, results):
        assert all(isinstance(x, self.kind) for x in trees.flatten(results)[0])
        return trees.mapped(to_numpy, results)


@pytest.fixture(params=["cupy", "host"])
def side(request, cupy):
    return Side(cupy, request.param == "cupy")


def test_a_stream_steps_runs_and_is_restored(side):
    hand = tagger()
    frames, stream = hand.frames(10), cellfuse.compile(hand.source, side.target).stream()
    expected, state = hand.run(frames)
    steps = [stream.step(side.send(pick(frames, n))) for n in range(6)]
    assert_matches([side.back(x)["scores"] for x in steps], list(expected["scores"][:6]))
    saved = stream.state
    for _ in range(3):
        stream.state = saved
        assert_matches(
            side.back(stream.run(side.send(pick(frames, slice(6, 10))))), pick(expected, slice(6, 10))
        )
        assert_matches(stream.state, state)


def test_a_pool_steps_changing_company(side):
    hand = tagger()
    pool, states = cellfuse.compile(hand.source, side.target).pool(), {}
    for seed, positions in enumerate([(0, 1), (0, 1), (0, 1), (2, 0), (1, 3), (1, 3)]):
        while len(states) <= max(positions):
            states[pool.open()] = hand.zeros
        listed, frames = [list(states)[n] for n in positions], hand.frames(2, seed)
        results = side.back(pool.step(listed, side.send(frames)))
        for row, stream in enumerate(listed):
            expected, states[stream] = hand.step(pick(frames, row), states[stream])
            assert_matches(pick(results, row), expected)
    for stream, state in states.items():
        assert_matches(pool.state(stream), state)


def test_requests_share_a_call(side):
    hand = tagger()
    feeds = [pick(hand.frames(3), n) | {"memory": normal(1, 1, 9, seed=n)} for n in range(3)]
    results = cellfuse.compile(hand.source, side.target).run_batch(side.send(feeds))
    for feed, result in zip(feeds, side.back(results), strict=True):
        assert_matches(result, hand.session.run(None, feed))


def test_a_function_and_its_gradient(side):
    def loss(w, x):
        return (np.tanh(x @ w) ** 2).sum()

    w, both = normal(5, 4), cellfuse.jit(cellfuse.value_and_grad(loss), target=side.target)
    for seed, rows in enumerate([3, 3, 3, 6]):
        x = normal(rows, 5, seed=seed)
        value, gradient = side.back(both(*side.send((w, x))))
        y = np.tanh(x @ w)
        np.testing.assert_allclose(value, loss(w, x), rtol=1e-5)
        np.testing.assert_allclose(gradient, x.T @ (2 * y * (1 - y * y)), atol=1e-5)


def test_the_gradient_of_a_ragged_layer(side):
    case = stack("gru", [3, 2])

    def loss(arguments):
        return (case(*arguments)[0] ** 2).sum()

    actual = cellfuse.jit(cellfuse.value_and_grad(loss), target=side.target)(side.send(case.arguments))
    expected = cellfuse.jit(cellfuse.value_and_grad(loss), target="numpy")(case.arguments)
    assert_matches(trees.flatten(side.back(actual))[0], trees.flatten(expected)[0])
