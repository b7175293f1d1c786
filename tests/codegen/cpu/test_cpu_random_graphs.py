"""Seeded chains of operators at random sizes, and the real models on narrower vectors and more threads."""

import numpy as np
import pytest

import cellfuse
from cellfuse.ir import closure, ops
from cellfuse.ir.folding import const
from cellfuse.ir.graph import FLOAT32, FLOAT64, INT64
from cellfuse.ir.primitives import Window
from cellfuse.runtime.cpu import jit
from tests.support import MODELS, assert_matches, model_case, run_onnxruntime
from tests.support.native import FOUR_LANES, HOST, MACHINES, SMALL_CACHES, check, normal

SIZES = [1, 2, 3, 4, 5, 8, 13, 16, 17, 33, 48, 70]


def random_step(x, rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    axis, size = pick(1, 2), pick(*SIZES)
    length, channels = x.shape[axis], x.shape[1]
    match rng.integers(17):
        case 0 | 1:
            return ops.transpose(x, (0, 2, 1))
        case 2:
            return ops.tanh(x @ const(normal(x.shape[2], size) / 8) + const(normal(channels, 1)))
        case 3:
            groups = pick(*(n for n in (1, 1, 2, channels) if channels % n == 0))
            window = Window(
                pick(1, 2, 3, 5), pick(1, 1, 2), pick(1, 1, 4), pick(0, 1, 2), 16, pick(1, 1, 2, 3)
            )
            kernel = normal(groups * pick(1, 3, size // groups + 1), channels // groups, window.size)
            return ops.conv(x, const(kernel / 8), [window], groups)
        case 4:
            step = pick(1, 2, 3, 7)
            return ops.slice_axis(ops.flip(x, pick(0, 1, 2)), axis, 0, (length - 1) // step + 1, step)
        case 5:
            return ops.concat([ops.sigmoid(x), x], axis)
        case 6:
            return x - ops.reduce(pick("max", "add"), x, pick(0, 1, 2, (1, 2)), keepdims=True) / 50
        case 7:
            return ops.reshape(x, (x.shape[0], x.shape[2], channels)) * 0.5
        case 8:
            return ops.pad(x, [(0, 0), (pick(0, 1), 0), (pick(0, 3), pick(0, 19))], pick(0.0, 0.5))
        case 9:
            return ops.tanh(x @ ops.transpose(x, (0, 2, 1)) / 64)
        case 10:
            picks = ops.cast(ops.absolute(ops.index_axis(ops.index_axis(x, 0, 0), 2 - axis, 0)) > 0.3, INT64)
            return ops.gather(x, [ops.checked_index(picks * (length - 1), length)], axis)
        case 11:
            return ops.cumulative("add", x / 8, pick(0, 1, 2), pick(False, True), pick(False, True))
        case 12:
            windows = [Window(pick(2, 3), pick(1, 2), 1, pick(0, 1), 2) for _ in range(2)]
            return ops.reduce_window("add", x, windows) / 3
        case 13:
            padded = ops.pad(x, [(0, 16 * (n == axis)) for n in range(3)], 0.25)
            return sum(ops.slice_axis(padded, axis, pick(0, 1, 4, 8, 16), length) for _ in range(3)) / 2
        case 14:
            wide = ops.cast(x, pick(FLOAT64, FLOAT32))
            return ops.cast(ops.where(x > 9, -wide, ops.sigmoid(wide)), FLOAT32)
        case 15:
            recurrent = const(normal(x.shape[2], x.shape[2]) / np.float32(x.shape[2] + 1))

            def step(carries, xs):
                return ([ops.tanh((xs[0] @ recurrent) * 2 + carries[0] @ recurrent)],) * 2

            xs = ops.transpose(x, (1, 0, 2))
            _, (ys,) = closure.scan(step, [ops.index_axis(xs, 0, 0)], [xs], reverse=pick(False, True))
            return ops.transpose(ys, (1, 0, 2))
    pieces = [x, ops.absolute(x), -x][: pick(2, 3)]
    return ops.reshape(ops.stack(pieces, 3), (*x.shape[:2], x.shape[2] * len(pieces)))


def check_random_graph(seed):
    rng = np.random.default_rng(seed)
    shape = [int(size) for size in rng.choice(SIZES, 3)]

    def chain(x):
        values = [x]
        while len(values) < 6 and np.prod(values[-1].shape[1:]) < 20_000:
            values.append(random_step(values[-1], rng))
        return [values[-1], values[rng.integers(len(values))]]

    machines = [HOST, SMALL_CACHES, FOUR_LANES, MACHINES[HOST.has("avx2")].values[0]]
    calls = [[normal(batch, *shape[1:])] for batch in (shape[0], 1, 19)[: 1 + seed % 3]]
    axes = ["b.."] if len(calls) > 1 else ()
    check(chain, *calls, axes=axes, machine=machines[seed % 4], threads=1 + seed % 5 // 2, tolerance=1e-4)


@pytest.mark.parametrize("seed", range(60))
def test_random_graph(seed):
    check_random_graph(seed)


@pytest.mark.parametrize("machine", MACHINES[1:])
@pytest.mark.parametrize("name", MODELS)
def test_real_models_on_avx2_and_three_threads(name, machine, monkeypatch):
    monkeypatch.setattr(jit, "host", lambda: machine)
    case = model_case(name)
    actual = cellfuse.compile(case.path, "cpu", threads=3)(case.feed)
    assert_matches(actual, run_onnxruntime(case.path, case.feed))
