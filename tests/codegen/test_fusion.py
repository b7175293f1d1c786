"""What the fusion puts in one kernel, and where results are written. Each case also runs on every target."""

import numpy as np
import pytest

from cellfuse.codegen.fusion import Policy
from cellfuse.codegen.kernels import Kernel, Loop
from cellfuse.codegen.lower import lower
from cellfuse.codegen.memory import buffers_of, plan_memory
from cellfuse.codegen.printer import format_program
from cellfuse.ir import closure, ops
from cellfuse.ir.folding import const
from tests.support import COMPILED_TARGETS
from tests.support.cuda_graphs import check_graph, graph_of, normal

pytestmark = pytest.mark.parametrize("target", COMPILED_TARGETS)


def lowered(target, function, *arrays):
    graph = graph_of(function, *arrays)
    check_graph(graph, arrays, target)
    return lower(graph, [], Policy())


def test_an_lstm_step_is_one_kernel_and_the_directions_write_into_the_output(target):
    def layer(x, weights, h):
        def step(state, xs):
            i, o, f, g = ops.split(xs[0] + state[0] @ weights, 4, -1)
            c = ops.sigmoid(f) * state[1] + ops.sigmoid(i) * ops.tanh(g)
            h = ops.sigmoid(o) * ops.tanh(c)
            return [h, c], [h]

        return ops.stack([closure.scan(step, [h, h], [x], reverse=back)[1][0] for back in (False, True)], 1)

    program = lowered(target, layer, normal(9, 3, 20), normal(5, 20), normal(3, 5))
    assert [type(step) for step in program.steps] == [Loop, Loop]
    for loop in program.steps:
        (kernel,) = loop.body
        assert len(kernel.folds()) == 4
        assert program.outputs[0] in [store.buffer for store in kernel.stores]
        assert len(loop.swaps) == 1  # c is updated in place
    assert "loop 9 steps in reverse, 3 rows" in format_program(program)


def test_a_value_that_is_read_many_times_is_computed_once(target):
    program = lowered(target, lambda x, w: ops.tanh(x) @ w, normal(4, 6), normal(6, 7))
    assert [len(kernel.folds()) for kernel in program.steps] == [0, 1]


def test_the_rows_of_a_product_share_its_weights_though_different_kernels_read_them(target):
    def unrolled(x, h):
        inputs = x @ const(normal(6, 5))
        for t in range(3):
            h = ops.tanh(ops.slice_axis(inputs, 0, t, 1) + h @ const(normal(5, 5)))
        return h

    program = lowered(target, unrolled, normal(3, 6), normal(1, 5))
    assert [len(kernel.folds()) for kernel in program.steps] == [1, 1, 1, 1]


def test_a_scatter_leaves_its_operand_as_other_readers_expect_it(target):
    def both(x, where, updates):
        before = ops.tanh(x)
        return ops.scatter(before, [ops.checked_index(where, 5)], updates, function="add"), before * 2

    program = lowered(target, both, normal(5, 3), np.array([4, 1, 4]), normal(3, 3))
    assert [len(step.serial) for step in program.steps if isinstance(step, Kernel) and step.serial] == [1]


def test_a_long_chain_of_scrambling_reshapes_is_cut(target):
    def scrambled(x):
        for _ in range(30):
            x = ops.tanh(ops.reshape(ops.transpose(x, (1, 0)), x.shape)) * 2
        return x

    assert 1 < len(lowered(target, scrambled, normal(5, 7)).steps) < 30


def test_temporaries_that_are_not_live_together_share_memory(target):
    def layers(x, w):
        for _ in range(6):
            x = ops.tanh(x @ w)
        return x

    program = lowered(target, layers, normal(8, 16), normal(16, 16) / 4)
    assert plan_memory([buffers_of(step) for step in program.steps]).arena.layout({}).size == 2 * 8 * 16 * 4
