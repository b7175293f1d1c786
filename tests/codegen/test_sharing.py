"""Views launch nothing and take no memory, and nothing is overwritten while it is still needed."""

import numpy as np
import pytest

import cellfuse
from cellfuse.base.options import Options
from cellfuse.codegen.kernels import all_steps
from cellfuse.dispatch.call import HostCopies
from cellfuse.ir import closure, ops
from cellfuse.ir.batch import batch
from cellfuse.ir.graph import Graph, TensorType
from cellfuse.ir.scope import Scope
from cellfuse.runtime.targets import build
from tests.support import COMPILED_TARGETS, TARGETS, assert_matches, make_model, node, run_onnxruntime
from tests.support.cuda_graphs import check_graph, graph_of, normal

BEFORE, AFTER = (12, 8, 16), (8, 6, 32)
VIEWS = [
    node("Flatten", "p", "flat"),
    node("Unsqueeze", "flat zero", "raised"),
    node("Identity", "raised", "same"),
    node("Reshape", "same shape", "reshaped"),
    node("Squeeze", "reshaped zero", "q"),
]
AXES = {"zero": np.int64([0]), "one": np.int64([1]), "shape": np.int64([1, *AFTER])}


def layer(kind, x, y, shape):
    """Nodes that keep the shape, and their weights."""
    _, channels, width = shape
    w, r = f"{y}_w", f"{y}_r"
    match kind:
        case "MatMul":
            return [node(kind, [x, w], y)], {w: normal(width, width) / 4}
        case "Conv":
            return [node(kind, [x, w], y, pads=[1, 1])], {w: normal(channels, channels, 3) / 4}
        case "CumSum":
            return [node(kind, [x, w], y)], {w: np.int64(1)}
        case "GRU":
            nodes = [node(kind, [x, w, r], f"{y}_all", hidden_size=width), node("Squeeze", f"{y}_all one", y)]
            return nodes, {name: normal(1, 3 * width, width, seed=n) / 8 for n, name in enumerate([w, r])}
    return [node(kind, x, y)], {}


def cost(executable, sizes=None):
    """The steps, and the bytes of all temporaries. The interpreter has no steps."""
    program = getattr(getattr(executable, "plan", executable), "program", None)
    return np.array(
        [
            len(list(all_steps(program.steps if program else ()))),
            executable.memory(sizes or {}).unplanned_bytes,
        ]
    )


def cost_of(target, nodes, weights, feed, output):
    proto = make_model(nodes, feed, [output], AXES | weights)
    model = cellfuse.compile(proto, target, threads=1)
    call = model.signature.check(feed)
    return cost(model.dispatcher.select(HostCopies(call), target).code.executable), model, proto


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("first", "second"), [("Conv", "GRU"), ("GRU", "Softmax"), ("Softmax", "CumSum"), ("CumSum", "Conv")]
)
def test_views_between_layers_and_before_an_output_cost_nothing(target, first, second):
    (early, early_weights), (late, late_weights) = (
        layer(first, "x", "p", BEFORE),
        layer(second, "q", "y", AFTER),
    )
    feed = {"x": normal(*BEFORE)}
    alone, _, _ = cost_of(target, early, early_weights, feed, "p")
    viewed, _, _ = cost_of(target, early + VIEWS, early_weights, feed, "q")
    assert (viewed == alone).all()
    following, _, _ = cost_of(target, late, late_weights, {"q": normal(*AFTER)}, "y")
    both, model, proto = cost_of(target, early + VIEWS + late, early_weights | late_weights, feed, "y")
    assert (both <= alone + following + [0, feed["x"].nbytes]).all()  # what passes between is stored once
    assert_matches(model(feed), run_onnxruntime(proto, feed))


def marked(x):
    """All that must cost nothing, with no two reshapes next to each other."""
    flat = ops.stop_gradient(ops.reshape(x, (x.size,)))
    raised = ops.scale_gradient(ops.unsqueeze(flat, 0), -1.0)
    return ops.reshape(ops.scale_gradient(ops.squeeze(raised, 0), 0.5), x.shape)


def network(mark):
    def function(x, h, weights):
        def step(state, xs):
            h = mark(ops.tanh(mark(xs[0]) + mark(mark(state[0]) @ mark(weights))))
            return [h], [mark(h)]

        _, (ys,) = closure.scan(step, [mark(h)], [mark(ops.tanh(mark(x) @ weights))])
        return mark(mark(ys) @ weights)

    return function


@pytest.mark.parametrize("target", TARGETS)
def test_gradient_only_ops_cost_nothing(target):
    arrays = normal(9, 3, 8), normal(3, 8), normal(8, 8) / 3
    plain, with_marks = (
        build(graph_of(network(mark), *arrays), [], target, Options(threads=1))
        for mark in (lambda x: x, marked)
    )
    assert (cost(with_marks) == cost(plain)).all()
    assert_matches(with_marks.run(arrays, {}), plain.run(arrays, {}), 1e-6)


def batched(graph, count, target):
    """Compiled for stacks of the first two arguments."""
    scope = Scope()
    size = count or scope.symbol("count", 5).expr
    stacked = [n < 2 for n in range(len(graph.parameters))]
    parameters = [
        ops.parameter(TensorType(x.dtype, (*[size] * flag, *x.shape)))
        for x, flag in zip(graph.parameters, stacked, strict=True)
    ]
    whole = Graph(tuple(parameters), tuple(batch(graph, size, parameters, stacked)))
    return build(whole, scope.symbols, target, Options(threads=1)), scope.hints


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("count", [5, None], ids=["fixed", "symbolic"])
def test_they_cost_nothing_in_a_batched_graph_either(target, count):
    arrays = normal(5, 9, 3, 8), normal(5, 3, 8), normal(8, 8) / 3
    one = arrays[0][0], arrays[1][0], arrays[2]
    (plain, sizes), (with_marks, same_sizes) = (
        batched(graph_of(network(mark), *one), count, target) for mark in (lambda x: x, marked)
    )
    assert (cost(with_marks, same_sizes) == cost(plain, sizes)).all()
    assert_matches(with_marks.run(arrays, same_sizes), plain.run(arrays, sizes), 1e-6)


@pytest.mark.parametrize("target", COMPILED_TARGETS)
@pytest.mark.parametrize("count", [5, None], ids=["fixed", "symbolic"])
def test_reshapes_that_no_pass_can_cancel_launch_nothing_in_a_batched_graph(target, count):
    def products(x, y, weights):
        first = ops.reshape(ops.tanh(x @ weights), (1, 24, 4))
        second = ops.unsqueeze(ops.reshape(ops.tanh(first @ y), (3, 16)), 0)
        return ops.reshape(ops.stop_gradient(second) @ weights, (48,))

    executable, sizes = batched(
        graph_of(products, normal(6, 16), normal(4, 2), normal(16, 16)), count, target
    )
    steps, _ = cost(executable, sizes)
    assert steps == 3


@pytest.mark.parametrize("target", TARGETS)
def test_a_view_of_an_input_or_of_another_output_is_returned_as_a_copy(target):
    x = normal(*BEFORE)
    nodes = [node("Identity", "x", "p"), *VIEWS, node("Relu", "x", "r"), node("Flatten", "r", "s")]
    results = cellfuse.compile(make_model(nodes, {"x": x}, list("pqrs"), AXES), target).run(None, {"x": x})
    arrays = [x, *results]
    assert not any(np.shares_memory(a, b) for n, a in enumerate(arrays) for b in arrays[:n])
    assert_matches(results, [x, x.reshape(AFTER), x.clip(0), x.clip(0).reshape(12, -1)], 0)


def updated(x):
    flat = ops.reshape(x, (x.size,))
    return ops.reshape(ops.scatter(flat, [ops.const(np.int64([5, 0, 2]))], ops.const(normal(3))), x.shape)


def carried(x):
    return closure.scan(
        lambda state, xs: ([ops.tanh(state[0]) + xs[0]], []), [x], [ops.const(normal(5, 4, 6))]
    )[0][0]


def carried_and_read_elsewhere(x):
    def step(state, xs):
        return [ops.flip(state[0], 1) * 0.5 + xs[0], state[0] + state[1]], []

    return ops.elementwise("add", *closure.scan(step, [x, x], [ops.const(normal(5, 4, 6))])[0])


def repeated(x):
    def step(state):
        _, count, value = state
        return [count < 3, count + 1, ops.flip(value, 0) * 2]

    return closure.while_loop(step, [ops.const(np.array(True)), ops.const(np.array(0)), x])[2]


@pytest.mark.parametrize("target", COMPILED_TARGETS)
@pytest.mark.parametrize("overwrite", [updated, carried, carried_and_read_elsewhere, repeated])
def test_what_is_updated_in_place_is_whole_for_later_readers(target, overwrite):
    def function(x, weights):
        shared = ops.tanh(x @ weights)
        later = overwrite(shared) @ weights
        return overwrite(x), overwrite(later), (later + marked(shared)) @ weights, shared

    arrays = [normal(4, 6), normal(6, 6) / 3]
    given = [array.copy() for array in arrays]
    check_graph(graph_of(function, *arrays), given, target)
    assert_matches(given, arrays, 0)
