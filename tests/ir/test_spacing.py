"""The detector of evenly spaced indices, against the elements that the interpreter gives."""

import numpy as np
import pytest

from cellfuse.ir import ops
from cellfuse.ir.folding import const
from cellfuse.ir.graph import INT32, Graph
from cellfuse.ir.interpreter import interpret
from cellfuse.ir.scope import Scope
from cellfuse.ir.spacing import as_box, as_run, spacing_of
from cellfuse.ir.symbolic import evaluate


def changed(x, rng):
    axis, number = int(rng.integers(x.rank)), int(rng.integers(-3, 4))
    return rng.choice(
        [
            lambda: x * number + 1,
            lambda: x * x,
            lambda: ops.coordinates(x.shape, axis) - x,
            lambda: ops.flip(x, axis),
            lambda: ops.move_axis(x, axis, 0),
            lambda: ops.reshape(x, x.shape[::-1]),
            lambda: ops.reshape(x, [x.size]),
            lambda: ops.broadcast(x, (2, *x.shape)),
            lambda: ops.slice_axis(x, axis, 0, (x.shape[axis] + 1) // 2, 2),
            lambda: ops.cast(ops.cast(x * 50, np.dtype(np.int8)), x.dtype),
        ]
    )()


@pytest.mark.parametrize("is_symbolic", [False, True])
def test_whatever_is_found_is_right(is_symbolic):
    found = 0
    for seed in range(150):
        rng, scope = np.random.default_rng(seed), Scope()
        rows = scope.symbol("n", 4).expr if is_symbolic else 4
        x = ops.reshape(ops.iota(rows * 3), (rows, 3))
        for _ in range(3):
            x = changed(x, rng)
        (array,) = interpret(Graph((), (x,)), [], scope.hints)
        if spacing := spacing_of(x):
            found += 1
            assert all(evaluate(spacing.at(at), scope.hints) == n for at, n in np.ndenumerate(array))
        if run := as_run(x):
            assert (array.ravel() == evaluate(run[0], scope.hints) + run[1] * np.arange(array.size)).all()
    assert 40 < found < 150


def test_an_index_that_may_wrap_is_not_evenly_spaced():
    index = ops.cast(ops.iota(Scope().symbol("n", 4).expr), INT32)
    assert as_run(index) == (0, 1)
    assert as_run(index * 2) is None
    assert spacing_of(const(np.int8([100, -56]))) is None


def test_a_box_is_found_in_row_major_order_only():
    n = Scope().symbol("n", 4).expr
    down, across = (ops.coordinates((n, 3), axis) for axis in (0, 1))
    assert as_box([down + 2, ops.full((n, 3), 7, down.dtype), across]) == [(2, n), (7, 1), (0, 3)]
    assert as_box([across, down]) is as_box([down * 2, across]) is as_box([down, down]) is None
    assert as_box([const([1, 1, 2, 2]), const([5, 6, 5, 6])]) == [(1, 2), (5, 2)]
    assert as_box([const([1, 2, 1, 2]), const([5, 5, 6, 6])]) is None
