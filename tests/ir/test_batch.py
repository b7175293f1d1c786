"""A batched graph gives what the graph gives for each item, whichever operands are stacked."""

import itertools

import numpy as np
import pytest

from cellfuse.base.options import Options
from cellfuse.ir import closure, ops
from cellfuse.ir import primitives as p
from cellfuse.ir.batch import batch
from cellfuse.ir.graph import FLOAT32, INT64, Graph, TensorType
from cellfuse.ir.interpreter import interpret
from cellfuse.ir.scope import Scope
from cellfuse.runtime import targets
from tests.support import TARGETS, assert_matches


def cell(carries, xs):
    h = ops.tanh(carries[0] * 0.5 + xs[0])
    return [h], [h + 1]


def scanned(x, y, i, **options):
    finals, ys = closure.scan(cell, [y], [ops.stack([x, -x, x * x])], **options)
    return finals + ys


def halving(x, y, i):
    def step(state):
        return [ops.sum(ops.absolute(state[1])) > 1, state[1] * 0.5 + y * 0.001]

    return closure.while_loop(step, [ops.sum(x) > 0, x])


def checked_branch(x, y, i):
    """The index is out of range just where the branch is not taken."""
    first = ops.index_axis(i, 0, 0)
    return closure.cond(
        first < 2, lambda: [ops.gather(x, [ops.checked_index(first + 1, 3)])], lambda: [ops.sum(y, 0)]
    )


# Of x and y, [3, 4], and of i, three different indices below 4.
FUNCTIONS = {
    "products": lambda x, y, i: [x @ ops.transpose(y, (1, 0)), ops.sum(x * y, 1), ops.scale_gradient(x, 2)],
    "order": lambda x, y, i: [ops.cumulative("add", x, 0, True, True), ops.argsort(y, 0)],
    "moves": lambda x, y, i: [ops.concat([ops.flip(x, 1), y], 0), ops.pad(x, [(1, 0), (0, 2)], ops.sum(y))],
    "windows": lambda x, y, i: [
        ops.conv(ops.reshape(x, (2, 2, 3)), ops.reshape(y, (3, 2, 2)), [p.Window(2, before=1)]),
        ops.reduce_window("max", x, [p.Window(2)]),
    ],
    "gathers": lambda x, y, i: [ops.gather(x, [i], 1), ops.gather(y, [ops.iota(3), i])],
    "scatters": lambda x, y, i: [
        ops.scatter(x, [i], ops.slice_axis(y, 1, 0, 3), 1, function) for function in (None, "add")
    ],
    "scan": lambda x, y, i: scanned(x, y, i, reverse=True),
    "ragged scan": lambda x, y, i: scanned(x, y, i, reverse=True, lengths=i),
    "branch": lambda x, y, i: closure.cond(ops.sum(x) > 0, lambda: [ops.exp(y), x], lambda: [x * y, y]),
    "checked branch": checked_branch,
    "while": halving,
}
TYPES = [TensorType(FLOAT32, (3, 4)), TensorType(FLOAT32, (3, 4)), TensorType(INT64, (3,))]
EVERY_CHOICE = [flags for flags in itertools.product([True, False], repeat=3) if any(flags)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_item_gets_its_own_result(name, target):
    parameters, rng, count = [ops.parameter(type_) for type_ in TYPES], np.random.default_rng(0), 6
    graph = Graph(tuple(parameters), tuple(FUNCTIONS[name](*parameters)))
    arrays = [*rng.standard_normal((2, count, 3, 4), np.float32), rng.random((count, 4)).argsort()[:, :3]]
    for flags in EVERY_CHOICE if target == "numpy" else EVERY_CHOICE[:1]:
        symbol = Scope().symbol("count", count)
        types = [
            TensorType(x.dtype, (symbol.expr, *x.shape)) if flag else x
            for x, flag in zip(TYPES, flags, strict=True)
        ]
        arguments = [ops.parameter(type_) for type_ in types]
        batched = Graph(tuple(arguments), tuple(batch(graph, symbol.expr, arguments, flags)))
        given = [x if flag else x[0] for x, flag in zip(arrays, flags, strict=True)]
        items = [
            interpret(graph, [x[n * flag] for x, flag in zip(arrays, flags, strict=True)], {})
            for n in range(count)
        ]
        actual = targets.build(batched, [symbol], target, Options()).run(given, {symbol: count})
        assert_matches(actual, [np.stack(results) for results in zip(*items, strict=True)])
