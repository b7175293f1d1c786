"""Each rule does what it is for, and no pass changes what a graph computes."""

import numpy as np
import pytest

from cellfuse.errors import InternalError
from cellfuse.ir import closure, ops
from cellfuse.ir import primitives as p
from cellfuse.ir.control import Scan
from cellfuse.ir.folding import const
from cellfuse.ir.graph import FLOAT16, FLOAT32, FLOAT64, INT32, INT64, Graph, TensorType
from cellfuse.ir.interpreter import interpret
from cellfuse.ir.passes import PASSES, optimise
from cellfuse.ir.passes.rewriting import rewrite, rule
from cellfuse.ir.printer import format_graph
from cellfuse.ir.scope import Scope
from cellfuse.ir.verify import Verifier
from tests.support import assert_matches
from tests.support.graphs import census, only_scan


def noise(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def weights(*shape):
    return const(noise(*shape))


def zeros(*shape):
    return ops.full(shape, 0, FLOAT32)


def optimised(function, *arrays, symbolic=False):
    """Traces and optimises `function`, and compares results. `symbolic` frees every first axis."""
    scope = Scope()
    first = scope.symbol("n", len(arrays[0])).expr if symbolic else None
    shapes = [(first, *array.shape[1:]) if symbolic else array.shape for array in arrays]
    parameters = tuple(ops.parameter(TensorType(a.dtype, s)) for a, s in zip(arrays, shapes, strict=True))
    results = function(*parameters)
    graph = Graph(parameters, tuple(results) if isinstance(results, list | tuple) else (results,))
    better = optimise(graph)
    assert_matches(interpret(better, arrays, scope.hints), interpret(graph, arrays, scope.hints), 1e-5)
    return better


def recurrence(x, project=lambda x: x @ weights(4, 6), head=lambda h: h, **options):
    def step(state, inputs):
        h = ops.tanh(project(inputs[0]) + weights(6) + state[0] @ weights(6, 6))
        return [h], [head(h)]

    (final,), (ys,) = closure.scan(step, [zeros(x.shape[1], 6)], [x], **options)
    return final, ys


def rows(x, start, size, step=1):
    return ops.slice_axis(x, 0, start, size, step)


def grid(*axes):
    return [const(index.ravel()) for index in np.meshgrid(*axes, indexing="ij")]


SPECIAL = np.float32([[np.nan, np.inf, -np.inf, -0.0], [0, -2, 0.3, 1e30]] * 3)
LOCAL = {
    "duplicates": (lambda x: ops.exp(x) + ops.exp(x), {"exp": 1, "add": 1}),
    "neutral": (lambda x: (0 + x * 1 - 0) / 1, {}),
    "times_zero_stays": (lambda x: x * 0, {"mul": 1}),
    "zero_minus_stays": (lambda x: 0 - x, {"sub": 1}),
    "square": (lambda x: ops.elementwise("pow", x, 2), {"mul": 1}),
    "divide_by_four": (lambda x: x / 4, {"mul": 1}),
    "divide_by_three_stays": (lambda x: x / 3, {"div": 1}),
    "wide_cast": (lambda x: ops.cast(ops.cast(x, FLOAT64), FLOAT32), {}),
    "narrow_cast_stays": (lambda x: ops.cast(ops.cast(x, FLOAT16), FLOAT32), {"cast": 2}),
    "slice_of_concat": (lambda x: rows(ops.concat([ops.exp(x), -x], 0), 7, 3), {"neg": 1}),
    "concat_of_slices": (lambda x: ops.concat(ops.split(x, 3, 0), 0), {}),
    "restacked": (lambda x: ops.stack([ops.index_axis(x, 0, t) for t in range(6)]), {}),
    "regular_gather": (lambda x: ops.gather(x, [const([5, 3, 1])]), {}),
    "reflection": (lambda x: ops.gather(x, [const([2, 1, 0, 1, 2, 3, 4, 5, 4, 3])]), {"concat": 1}),
    "irregular_gather_stays": (lambda x: ops.gather(x, [const([0, 0, 3, 3, 1, 1])]), {"gather": 1}),
    "box_scatter": (
        lambda x: ops.scatter(x, grid([2, 3], [0, 1, 2, 3]), ops.reshape(-rows(x, 0, 2), [8])),
        {"neg": 1, "concat": 1},
    ),
    "shuffled_scatter_stays": (lambda x: ops.scatter(x, [const([3, 2])], rows(x, 0, 2)), {"scatter": 1}),
}


@pytest.mark.parametrize("name", LOCAL)
def test_local_rule_keeps_nan_and_infinity(name):
    function, expected = LOCAL[name]
    assert census(optimised(function, SPECIAL)) == expected


def test_a_root_keeps_the_special_values_of_pow():
    x = ops.parameter(TensorType(FLOAT32, (4,)))
    graph = optimise(Graph((x,), (ops.elementwise("pow", x, 0.5),)))
    assert census(graph) == {"sqrt": 1, "eq": 1, "where": 1}
    actual = interpret(graph, [np.float32([9, -1, np.nan, -np.inf])], {})
    assert_matches(actual[0], np.float32([3, np.nan, np.nan, np.inf]))


def test_pointwise_work_is_done_before_a_broadcast():
    graph = optimised(lambda x: ops.exp(ops.broadcast(x, (50, 4))), noise(4))
    assert [node.outputs[0].shape for node in graph.nodes if isinstance(node.op, p.Elementwise)] == [(4,)]


@pytest.mark.parametrize(("fill", "products"), [(1, 0), (np.inf, 1)])
def test_a_zero_state_is_not_multiplied_by_finite_weights(fill, products):
    w = const(np.float32([[fill, 2], [3, 4]]))
    graph = optimised(lambda x: x + zeros(x.shape[0], 2) @ w, noise(3, 2), symbolic=True)
    assert census(graph)["dot"] == products


def test_a_gather_by_a_counter_is_a_slice():
    def backwards(x):
        index = ops.cast(x.shape[0] - 1 - ops.iota(x.shape[0]), INT32)
        return ops.gather(x, [ops.checked_index(index, x.shape[0])])

    assert census(optimised(backwards, noise(5, 2), symbolic=True)) == {}


def test_a_counter_that_runs_past_the_end_is_still_checked():
    x = ops.parameter(TensorType(FLOAT32, (Scope().symbol("n", 4).expr,)))
    shifted = ops.gather(x, [ops.checked_index(ops.iota(x.shape[0]) + 1, x.shape[0])])
    assert census(optimise(Graph((x,), (shifted,))))["bounded"] == 1


def test_padding_and_batch_norm_fold_into_a_convolution():
    def block(x):
        y = ops.conv(ops.pad(x, [(0, 0), (0, 0), (2, 1)]), weights(5, 3, 3), [p.Window(3, stride=2)])
        y = ops.transpose(y + weights(5, 1), (0, 2, 1))
        return (y - weights(5)) / (weights(5) + 2) * weights(1, 5) + weights(1, 1, 5)

    assert census(optimised(block, noise(2, 3, 9))) == {"conv": 1, "add": 1}


def test_a_scale_that_would_overflow_the_weights_stays():
    graph = optimised(lambda x: (x @ const(noise(4, 3) * 1e30)) * 1e30, noise(2, 4) * 1e-30)
    assert census(graph) == {"dot": 1, "mul": 1}


def test_log_of_a_sigmoid_stays_finite():
    x = ops.parameter(TensorType(FLOAT32, (3,)))
    graph = optimise(Graph((x,), (ops.log(ops.sigmoid(x)), ops.log(1 - ops.sigmoid(x)))))
    actual = interpret(graph, [np.float32([-200, np.nan, 200])], {})
    assert_matches(actual, list(np.float32([[-200, np.nan, 0], [0, np.nan, -200]])))


@pytest.mark.parametrize("symbolic", [False, True])
def test_the_input_product_leaves_the_loop_and_its_bias_stays(symbolic):
    graph = optimised(recurrence, noise(5, 3, 4), symbolic=symbolic)
    assert census(graph) == {"dot": 1, "scan": 1}
    assert census(only_scan(graph).body) == {"dot": 1, "add": 2, "tanh": 1}


PER_STEP = {
    "layer_norm": lambda x: (x - ops.mean(x, -1, keepdims=True)) @ weights(4, 6),
    "convolution": lambda x: ops.reshape(
        ops.conv(ops.unsqueeze(x, 1), weights(2, 1, 2), [p.Window(2)]), (3, 6)
    ),
    "embedding": lambda x: ops.gather(weights(2, 6), [ops.cast(ops.index_axis(x, 1, 0) > 0, INT64)]),
    "sorted": lambda x: ops.gather(x, [ops.coordinates(x.shape, 0), ops.argsort(x)]) @ weights(4, 6),
    "picked": lambda x: ops.gather(x, [const([0, 0, 3, 3, 1, 1])], 1),
    "joined": lambda x: ops.cumulative("add", ops.concat([x, weights(3, 2)], 1), 1),
    "pooled": lambda x: ops.reduce_window("max", ops.pad(x, [(0, 0), (1, 2)], 0.5), [p.Window(2)]),
    "squared": lambda x: x @ ops.transpose(x, (1, 0)) @ weights(3, 6),
}


@pytest.mark.parametrize("name", PER_STEP)
def test_whatever_needs_no_state_is_hoisted(name):
    graph = optimised(lambda x: recurrence(x, PER_STEP[name]), noise(5, 3, 4), symbolic=True)
    assert census(only_scan(graph).body) == {"dot": 1, "add": 2, "tanh": 1}


def test_a_one_step_scan_inside_a_loop_does_not_hide_its_input_product():
    def step(state, inputs):
        (h,), _ = closure.scan(
            lambda h, x: ([ops.tanh(x[0] @ weights(4, 6) + h[0])], []), state, [ops.unsqueeze(inputs[0], 0)]
        )
        return [h], []

    graph = optimised(lambda x: closure.scan(step, [zeros(3, 6)], [x])[0], noise(5, 3, 4))
    assert census(only_scan(graph).body) == {"add": 1, "tanh": 1}


def test_a_sorted_order_needs_no_range_check():
    def sort(x):
        return ops.gather(x, [ops.checked_index(ops.argsort(x), x.shape[0])])

    assert census(optimised(sort, noise(5), symbolic=True)) == {"argsort": 1, "gather": 1}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("symbolic", [False, True])
def test_a_selective_scan_stores_nothing_of_its_states_size_for_each_step(reverse, symbolic):
    def function(delta, b):
        """Both have the batch first, and time second."""
        wide = ops.unsqueeze(delta, 3)
        xs = [ops.exp(wide * weights(6, 8)), wide * ops.unsqueeze(b, 2), b]

        def step(state, at):
            h = at[0] * state[0] + at[1]
            return [h], [ops.dot(h, [0, 1, 2], at[2], [0, 2], [0, 1])]

        xs = [ops.move_axis(x, 1, 0) for x in xs]
        return closure.scan(step, [zeros(delta.shape[0], 6, 8)], xs, reverse=reverse)[1]

    graph = optimised(function, noise(3, 5, 6), noise(3, 5, 8), symbolic=symbolic)
    assert census(graph) == {"scan": 1}


def test_a_sequence_that_is_stored_anyway_is_not_made_again_in_the_loop():
    def function(x):
        decay = ops.exp(ops.unsqueeze(x, 2) * weights(6, 8))
        return [decay, *closure.scan(lambda h, at: ([h[0] * at[0] + 1], []), [zeros(6, 8)], [decay])[0]]

    assert "exp" not in census(only_scan(optimised(function, noise(5, 6))).body)


def test_a_check_is_not_hoisted_onto_the_padding():
    def embed(tokens, lengths):
        lookup = lambda token: ops.gather(weights(9, 6), [ops.checked_index(token, 9)])  # noqa: E731
        return recurrence(tokens, lookup, lengths=lengths)

    graph = optimised(embed, np.arange(8).reshape(4, 2), np.int64([4, 1]))
    assert census(graph) == {"scan": 1}


def test_an_output_layer_is_done_after_the_loop():
    graph = optimised(lambda x: recurrence(x, head=lambda h: ops.exp(h @ weights(6, 2))), noise(5, 3, 4))
    assert census(graph) == {"dot": 2, "scan": 1, "exp": 1}


def test_the_gates_share_one_input_product():
    graph = optimised(
        lambda x: recurrence(x, lambda x: ops.sigmoid(x @ weights(4, 6)) * (x @ -weights(4, 6))),
        noise(5, 3, 4),
    )
    assert census(graph) == {"dot": 1, "scan": 1}


def test_an_unrolled_loop_shares_one_input_product():
    def unrolled(x):
        w, h = weights(4, 6), zeros(3, 6)
        for t in range(5):
            h = ops.tanh(ops.index_axis(x, 1, t) @ w + h)
        return h

    assert census(optimised(unrolled, noise(3, 5, 4)))["dot"] == 1


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("steps", [1, 2])
def test_short_ragged_scans_are_unrolled(steps, reverse):
    x, lengths = noise(steps, 3, 4), np.int64([steps, 0, 1])
    x[np.arange(steps)[:, None] >= lengths] = np.nan
    graph = optimised(lambda x, lengths: recurrence(x, lengths=lengths, reverse=reverse), x, lengths)
    assert census(graph)["scan"] == 0


@pytest.mark.parametrize(("reverse", "results"), [(False, 1), (True, 2)])
def test_the_last_step_comes_from_the_state(reverse, results):
    def last(x):
        ys = ops.transpose(recurrence(x, reverse=reverse)[1] @ weights(6, 2), (1, 0, 2))
        return ops.index_axis(ys, 1, x.shape[0] - 1)

    assert len(only_scan(optimised(last, noise(5, 3, 4), symbolic=True)).body.results) == results


def test_unused_and_steady_state_is_dropped():
    def loop(x):
        def step(state, inputs):
            total, unused, scale = state
            return [total * ops.exp(scale) + inputs[0], unused + inputs[1], scale], [unused]

        finals, _ = closure.scan(step, [zeros(3), zeros(3), ops.index_axis(x, 0, 0)], [x, -x])
        return finals[0], finals[2]

    graph = optimised(loop, noise(5, 3))
    scan = only_scan(graph)
    assert (scan.carry_count, len(scan.body.parameters), len(scan.body.results)) == (1, 3, 1)
    assert census(graph) == {"exp": 1, "scan": 1}


def test_passes_enter_branches():
    def branch(x):
        return closure.cond(ops.sum(x) > 0, lambda: [x * 1, ops.exp(x)], lambda: [-(-x), x])[0]  # noqa: B002

    cond = optimised(branch, noise(4)).results[0].op
    assert [census(body) for body in cond.bodies] == [{}, {}]


def random_layer(rng, x, others):
    axis = int(rng.integers(x.rank))
    size = x.shape[axis]
    start = int(rng.integers(size))
    alike = [y for y in others if y.shape == x.shape]
    other = alike[rng.integers(len(alike))]
    channels = const(rng.uniform(0.5, 2, [size] + [1] * (x.rank - axis - 1)), FLOAT32)
    layers = [
        lambda: ops.transpose(x, rng.permutation(x.rank).tolist()),
        lambda: ops.reshape(x, rng.permutation(x.shape).tolist()),
        lambda: ops.squeeze(x, axis) if size == 1 < x.rank else ops.unsqueeze(x, axis),
        lambda: ops.broadcast(ops.slice_axis(x, axis, start, 1), x.shape),
        lambda: ops.slice_axis(x, axis, start, int(rng.integers(1, size - start + 1))),
        lambda: ops.slice_axis(x, axis, start, start // 2 + 1, -2),
        lambda: ops.slice_axis(x, axis, 0, (size + 1) // 2, 2),
        lambda: ops.concat([x, other, x][: rng.integers(2, 4)], axis),
        lambda: ops.gather(x, [const(rng.integers(size, size=rng.integers(1, 5)))], axis),
        lambda: ops.scatter(x, [const([start])], ops.slice_axis(other, axis, 0, 1), axis, "add"),
        lambda: ops.scatter(x, [ops.iota(start + 1)], ops.slice_axis(other, axis, 0, start + 1), axis),
        lambda: ops.elementwise(rng.choice(["add", "sub", "mul", "div"]), x, channels),
        lambda: ops.tanh(x) + other,
        lambda: x @ weights(x.shape[-1], 3) if x.rank > 1 else x,
    ]
    return layers[rng.integers(len(layers))]()


@pytest.mark.parametrize("seed", range(10))
def test_random_graphs_keep_their_values(seed):
    rng = np.random.default_rng(seed)

    def network(x):
        values = [x]
        for _ in range(12):
            values.append(random_layer(rng, values[-1 if rng.random() < 0.8 else len(values) // 2], values))
        return values[-2:]

    for _ in range(30):
        optimised(network, noise(3, 4, 2))


def test_every_pass_is_dumped(tmp_path):
    x = ops.parameter(TensorType(FLOAT32, (5, 3, 4)))
    graph = optimise(Graph((x,), recurrence(x)), tmp_path)
    files = sorted(tmp_path.iterdir())
    assert [file.stem.split("-", 1)[1] for file in files] == ["import", *(name for name, _ in PASSES)]
    changed = [text for file in files if "changed nothing" not in (text := file.read_text())]
    assert changed[-1].endswith(" ms\n" + format_graph(graph))


def test_the_verifier_names_the_stage_and_shows_the_line():
    x, stranger = (ops.parameter(TensorType(FLOAT32, (2,))) for _ in range(2))
    with pytest.raises(InternalError, match=r"(?s)after hoist: .*not closed.*> .*add>\(%0, <undefined>\)"):
        Verifier().check(Graph((x,), (x + stranger,)), "hoist")


def test_a_very_long_chain_is_no_error():
    def chain(x):
        for _ in range(1500):
            x = ops.tanh(x)
        return rows(x, 1, 2)

    assert census(optimised(chain, noise(4))) == {"tanh": 1500}


def test_a_rule_that_never_stops_firing_is_named():
    @rule(p.Elementwise)
    def restless(value, uses):
        return value.inputs[0] + (value.inputs[1].op.array + 1).item()

    x = ops.parameter(TensorType(FLOAT32, ()))
    with pytest.raises(InternalError, match="restless"):
        rewrite(restless)(Graph((x,), (x + 1,)))


def scans(graph):
    return [node.op for node in graph.nodes if isinstance(node.op, Scan)]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("feedback", [False, True])
def test_layers_with_packed_state_get_a_loop_each_unless_they_feed_back(feedback, reverse):
    def step(state, inputs):
        first, second = (ops.index_axis(state[0], 2, n) for n in range(2))
        first = ops.tanh(inputs[0] @ weights(4, 6) + (second if feedback else first) @ weights(6, 6))
        second = ops.tanh(first @ (weights(6, 6) * 2) + second @ (weights(6, 6) * 3))
        return [ops.transpose(ops.stack([first, second]), (1, 2, 0))], [second, first]

    def network(x, state):
        (final,), ys = closure.scan(step, [state], [x], reverse=reverse)
        return final, *ys

    loops = scans(optimised(network, noise(5, 3, 4), noise(3, 6, 2)))
    assert [census(loop.body)["dot"] for loop in loops] == ([3] if feedback else [1, 1])
    assert not any(census(loop.body)["concat"] for loop in loops)


def test_a_sliding_window_stays_one_carry():
    def step(state, inputs):
        window = ops.concat([rows(state[0], 1, 3), ops.tanh(inputs[0])], 0)
        return [window], [ops.sum(window, 0)]

    graph = optimised(lambda x, state: closure.scan(step, [state], [x])[1], noise(5, 1, 2), noise(4, 2))
    assert only_scan(graph).carry_count == 1


def test_a_kink_is_no_step_function_so_the_scale_before_it_is_folded():
    def leaky(x):
        y = x @ weights(4, 6) / 41
        return ops.where(y <= 0, y * 0.1, y)

    assert "div" not in census(optimised(leaky, noise(3, 4)))
    assert "div" in census(optimised(lambda x: ops.floor(leaky(x)), noise(3, 4)))


def test_a_denormal_among_weights_widens_no_product():
    window = const(np.float32([1e-40, 0.5, 1, 0.5]))
    bias = const(np.float32([1e-40, -1, 1, 2, 3, 4]))
    graph = optimised(lambda x: ops.log(ops.absolute((x * window) @ weights(4, 6) + bias)), noise(3, 4))
    assert [
        node.op
        for node in graph.nodes
        if node.outputs[0].dtype == FLOAT64 and not isinstance(node.op, p.View | p.Const | p.Cast)
    ] == [p.Elementwise("mul")]
