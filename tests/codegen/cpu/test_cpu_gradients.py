"""The schedules that gradients need: products that skip padding, and long sums in pieces."""

import numpy as np
import pytest

from cellfuse.ir import closure, ops
from cellfuse.ir.transforms.grad import grad
from tests.support.native import FOUR_LANES, HOST, SMALL_CACHES, check, normal


def two_directions(x, lengths, w, r):
    lengths = ops.bounded(lengths, 0, x.shape[0], "a length", "mend it")

    def step(carries, xs):
        h = ops.tanh(0.1 * (xs[0] @ w + carries[0] @ r))
        return [h], [h]

    zeros = ops.full((x.shape[1], r.shape[0]), 0, x.dtype)
    first, second = (
        closure.scan(step, [zeros], [x], reverse=way, lengths=lengths)[1][0] for way in (False, True)
    )
    return grad(first * second + first, [x, w, r])


def ragged(steps, lengths):
    x = normal(steps, len(lengths), 37)
    x[np.arange(steps)[:, None] >= lengths] = np.nan
    return [x, np.int64(lengths), normal(37, 35), normal(35, 35)]


@pytest.mark.parametrize(("machine", "threads"), [(HOST, 1), (SMALL_CACHES, 2), (FOUR_LANES, 1)])
@pytest.mark.parametrize("axes", [(), ("tb.", "b", "..", "..")])
def test_gradients_of_a_ragged_layer(machine, threads, axes):
    calls = [ragged(90, lengths) for lengths in ([90, 3, 0, 61, 88], [0] * 5, [64, 0, 64, 0, 0], [90] * 5)]
    calls += [ragged(1, [1]), ragged(400, range(0, 400, 23))] if axes else []
    check(two_directions, *calls, machine=machine, axes=axes, threads=threads, tolerance=1e-4)


@pytest.mark.parametrize("threads", [1, 2])
def test_long_sums_with_and_without_an_epilogue(threads):
    def products(a, b, c):
        first, second, third = (ops.dot(x, [0, 1], y, [0, 2], [1, 2]) for x, y in ((a, b), (a, c), (b, c)))
        return [ops.tanh(0.01 * first) * second, ops.transpose(third, (1, 0)), third]

    calls = [
        [normal(rows, n) / 8 for n in (70, 50)] + [normal(rows, 50)[::-1] / 8] for rows in (300, 1, 128, 3001)
    ]
    check(products, *calls, axes=("k.", "k.", "k."), threads=threads)


@pytest.mark.parametrize("axes", [(), ("tb.", "bt.")])
@pytest.mark.parametrize("sizes", [[(500, 3), (2, 1), (3, 200)], [(130, 140), (1, 1)]])
def test_a_long_sum_over_two_axes_in_different_orders(axes, sizes):
    calls = [[normal(t, b, 70) / 30, normal(b, t, 50)] for t, b in sizes[: None if axes else 1]]
    check(lambda a, b: ops.dot(a, [0, 1, 2], b, [1, 0, 3], [2, 3]), *calls, axes=axes)


def test_a_product_whose_rows_are_selected_by_any_mask():
    def selected(x, w, keep):
        return ops.where(ops.unsqueeze(keep, 2), ops.tanh(0.1 * (x @ w)), 0)

    check(
        selected,
        *([normal(3, n, 40), normal(40, 33), normal(3, n) > 0] for n in (9, 1)),
        axes=(".n.", "..", ".n"),
    )


@pytest.mark.parametrize(("axes", "threads"), [((), 1), (("k.", "k.", ".."), 2)])
def test_products_whose_rows_crowd_the_cache(axes, threads):
    def products(a, b, w):
        return [ops.dot(a, [0, 1], b, [0, 2], [1, 2]), a @ w]

    lengths = (1000, 3, 129)[: None if axes else 1]
    calls = [[normal(rows, 256) / 8, normal(rows, 512) / 8, normal(256, 512)] for rows in lengths]
    check(products, *calls, axes=axes, threads=threads)
