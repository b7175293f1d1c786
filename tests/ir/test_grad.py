"""The gradient transform, against float64 finite differences and across the targets."""

import numpy as np
import pytest

from cellfuse.base.options import Options
from cellfuse.errors import UnsupportedError
from cellfuse.ir import closure, control, ops
from cellfuse.ir import primitives as p
from cellfuse.ir.folding import const
from cellfuse.ir.functions import FUNCTIONS
from cellfuse.ir.graph import BOOL, FLOAT16, FLOAT32, FLOAT64, Op
from cellfuse.ir.interpreter import interpret
from cellfuse.ir.passes import optimise
from cellfuse.ir.primitives import Window
from cellfuse.ir.transforms.grad import RULES, grad
from cellfuse.ir.transforms.grad.pointwise import PARTIALS
from cellfuse.runtime.targets import build
from tests.support import COMPILED_TARGETS, assert_matches
from tests.support.graphs import census
from tests.support.native import trace


def run(function, *arrays, axes=(), target="numpy"):
    graph, scope = trace(function, arrays, axes)
    return build(graph, scope.symbols, target, Options(threads=1)).run(list(arrays), scope.hints)


def loss_of(function):
    """A scalar in which every element of every result counts differently."""

    def loss(*xs):
        results = function(*xs)
        total = ops.scalar(0, xs[0].dtype)
        for n, y in enumerate(results if isinstance(results, list | tuple) else [results]):
            numbers = ops.cast(ops.reshape(ops.iota(y.size), y.shape), y.dtype)
            total = total + ops.sum(y * ops.elementwise("sin", numbers + (n + 1)))
        return total

    return loss


def gradient_of(function):
    return lambda *xs: grad(loss_of(function)(*xs), xs)


def assert_right(function, arrays, axes=()):
    """Each gradient, along a random direction."""
    graph, scope = trace(loss_of(function), arrays, axes)
    rng = np.random.default_rng(1)
    for n, gradient in enumerate(run(gradient_of(function), *arrays, axes=axes)):
        direction = rng.standard_normal(arrays[n].shape)
        high, low = (
            interpret(
                graph, [x + step * direction if k == n else x for k, x in enumerate(arrays)], scope.hints
            )[0]
            for step in (1e-6, -1e-6)
        )
        assert gradient.shape == arrays[n].shape
        np.testing.assert_allclose(
            np.sum(gradient * direction), (high - low) / 2e-6, 1e-6, 1e-7, equal_nan=False
        )


def randoms(*shapes, seed=0, dtype=FLOAT64):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.standard_normal(shape), dtype) for shape in shapes]


def test_every_primitive_has_a_gradient_or_a_stated_lack_of_one():
    kinds = {x for module in (p, control) for x in vars(module).values() if isinstance(x, type)}
    assert {x for x in kinds if issubclass(x, Op)} - {Op, p.View, control.LoopOp} == set(RULES)
    lacking = {x for x, rule in RULES.items() if rule is None}
    assert lacking == {p.Parameter, p.Const, p.Sizes, p.Iota, p.Bounded, p.ArgSort}
    of_floats = {name for name, f in FUNCTIONS.items() if "f" in f.kinds and not f.compares}
    assert of_floats == {*PARTIALS, "add", "sub", "neg", "where"}
    assert all(len(partials) == FUNCTIONS[name].arity for name, partials in PARTIALS.items())


@pytest.mark.parametrize("name", [*PARTIALS, "add", "sub", "neg"])
def test_scalar_functions_to_second_order(name):
    of_positives = ("log", "log2", "log10", "sqrt", "pow", "div", "rem")
    low = 1.1 if name == "acosh" else 0.1 if name in of_positives else -0.9
    arrays = list(np.random.default_rng(0).uniform(low, low + 1.8, (FUNCTIONS[name].arity, 9)))

    def function(*xs):
        return ops.elementwise(name, *xs)

    assert_right(function, arrays)
    assert_right(gradient_of(lambda *xs: ops.tanh(function(*xs))), arrays)


def tanh_cell(x, h, w, lengths=None, reverse=False, inside=lambda h: h):
    def step(carries, xs):
        new = ops.tanh(inside(carries[0]) @ w + xs[0] @ w)
        return [new], [new * xs[0], carries[0]]

    finals, ys = closure.scan(step, [h], [x], reverse=reverse, lengths=lengths)
    return [*finals, *ys]


def nested(x, h, w, lengths=None):
    def step(carries, xs):
        inner = tanh_cell(ops.stack([xs[0], carries[0], xs[0] * 2]), carries[0], w)[0]
        return [inner], [inner]

    finals, ys = closure.scan(step, [h], [x], lengths=lengths)
    return [*finals, *ys]


def odd_roles(x, a, b):
    """Carries that swap, are replaced by an input or a constant, or count; ys that need no recurrence."""

    def step(carries, xs):
        first, second, last, fixed, count = carries
        mixed = ops.tanh(second * last + fixed) * ops.cast(count, x.dtype)
        return [mixed, first, xs[0], b, count + 1], [ops.exp(xs[0]), b, mixed]

    finals, ys = closure.scan(step, [a, b, a, a, const(1)], [x])
    return [*finals[:4], *ys]


def branching(x, h, w):
    def step(carries, xs):
        new = closure.cond(
            ops.sum(xs[0] + carries[0]) > 0, lambda: [carries[0] @ w], lambda: [ops.tanh(xs[0])]
        )
        return new, new

    return closure.scan(step, [h], [x])[1]


def looked_up(table, h):
    def step(carries, xs):
        (state,) = carries
        word = ops.gather(table, [ops.index_axis(ops.argsort(state), 1, 0)])
        return [ops.tanh(state + word * ops.gather(table, [xs[0]]))], []

    return closure.scan(step, [h], [const([[0, 1], [1, 1], [3, 0]])])[0]


def scattering(function):
    return lambda x, u: ops.scatter(x, [const([2, 0, 2, 3])], u, 1, function)


def running(function, exclusive, reverse):
    return lambda x: ops.cumulative(function, x, 1, exclusive, reverse)


LENGTHS = const([5, 0, 2])
CELL, CELL_AXES = [(5, 3, 3), (3, 3), (3, 3)], ["t..", "..", ".."]
POOL = [Window(3, 2, 1, 1, 1), Window(2, 1, 2, 0, 1)]
CASES = {
    "broadcast": (lambda a, b: a * b + ops.mean(b), [(2, 3, 4), (3, 1)], ["ab.", "b."]),
    "views": (lambda x: ops.reshape(ops.transpose(x, (2, 0, 1)), (4, -(-x.size // 4))), [(2, 3, 4)], ["a.."]),
    "slices": (
        lambda x: [
            *ops.split(x, 3, 1),
            ops.slice_axis(x, 1, 5, 3, -2),
            ops.index_axis(x, 0, 1),
            x,
            ops.flip(x, 0),
        ],
        [(4, 6)],
        ["a."],
    ),
    "overlaps": (lambda x: [ops.slice_axis(x, 0, n, x.shape[0] - 2) for n in range(3)], [(6, 2)], ["a."]),
    "joins": (
        lambda a, b, c: ops.pad(ops.concat([a, b, a], 0), [(1, 0), (0, 2)], c),
        [(2, 3), (1, 3), ()],
        ["a.", "..", ""],
    ),
    **{
        f"reduce {f}": (lambda x, f=f: ops.reduce(f, x, (0, 2)), [(2, 3, 4)], ["a.."])
        for f in ("add", "mul", "max", "min")
    },
    **{
        f"running {f} {e} {r}": (running(f, e, r), [(2, 5)], [".a"])
        for f in ("add", "mul")
        for e, r in ((False, False), (True, False), (False, True), (True, True))
    },
    "matmul": (lambda a, b: a @ b, [(2, 1, 3, 4), (5, 4, 2)], ["a...", "..."]),
    "einsum": (lambda a, b: ops.dot(a, [0, 0, 1, 3], b, [1, 2], [2, 0]), [(3, 3, 4, 2), (4, 5)], []),
    "gather": (lambda x: ops.gather(x, [const([[0, 2], [2, 2]]), const([1, 1])], 1), [(2, 3, 4)], ["a.."]),
    "distinct": (
        lambda x, u: ops.gather(
            ops.scatter(x, [const([3, 0])], u, distinct=True), [const([2, 3, 0])], distinct=True
        ),
        [(5, 3), (2, 3)],
        [".a", ".a"],
    ),
    "pick": (lambda x: ops.take_along_axis(x, ops.slice_axis(ops.argsort(x), 1, 1, 1), 1), [(4, 3)], ["a."]),
    "sort": (lambda x: ops.take_along_axis(x, ops.argsort(x), 1), [(4, 3)], ["a."]),
    **{f"scatter {f}": (scattering(f), [(2, 5), (2, 4)], []) for f in (None, "add", "mul", "max", "min")},
    "conv": (lambda x, w: ops.conv(x, w, POOL, 2), [(2, 4, 8, 5), (6, 2, 3, 2)], ["a.b.", "...."]),
    "transposed conv": (
        lambda x, w: ops.conv(x, w, [Window(4, 1, 1, 2, -1, 3)]),
        [(2, 3, 5), (2, 3, 4)],
        ["..a", "..."],
    ),
    **{
        f"pool {f}": (lambda x, f=f: ops.reduce_window(f, x, POOL), [(2, 8, 5)], [".a."])
        for f in ("add", "mul", "max", "min")
    },
    "pool apart": (
        lambda x: ops.reduce_window("max", x, [Window(2, 2, 1, 1, 0), Window(2, 3)]),
        [(2, 8, 7)],
        [".a."],
    ),
    "cond": (
        lambda a, b: closure.cond(ops.sum(a) > 0, lambda: [a * b, b], lambda: [ops.exp(a), a]),
        [(3,), (3,)],
        [],
    ),
    "scan": (tanh_cell, CELL, ["tb.", "b.", ".."]),
    "reverse scan": (lambda *xs: tanh_cell(*xs, reverse=True), CELL, CELL_AXES),
    "one step": (tanh_cell, [(1, 3, 3), *CELL[1:]], CELL_AXES),
    "ragged scan": (lambda *xs: tanh_cell(*xs, LENGTHS), CELL, CELL_AXES),
    "ragged reverse scan": (lambda *xs: tanh_cell(*xs, LENGTHS, True), CELL, CELL_AXES),
    "rows last": (
        lambda *xs: tanh_cell(
            *xs, LENGTHS, True, lambda h: ops.transpose(ops.exp(ops.transpose(h, (1, 0))), (1, 0))
        ),
        CELL,
        CELL_AXES,
    ),
    "nested scans": (nested, CELL, CELL_AXES),
    "ragged nested scans": (lambda *xs: nested(*xs, LENGTHS), CELL, CELL_AXES),
    "odd roles": (odd_roles, [(4, 3), (3,), (3,)], ["t.", ".", "."]),
    "cond in a scan": (branching, CELL, CELL_AXES),
    "gather in a scan": (looked_up, [(4, 3), (2, 3)], []),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_finite_differences_to_second_order(name):
    function, shapes, axes = CASES[name]
    for seed in range(2):
        assert_right(function, randoms(*shapes, seed=seed), axes if seed else ())
    assert_right(gradient_of(lambda *xs: function(*map(ops.tanh, xs))), randoms(*shapes), axes)


@pytest.mark.parametrize("target", COMPILED_TARGETS)
@pytest.mark.parametrize("part", range(3))
def test_compiled_gradients_match_the_interpreter(target, part):
    """Many cases make one program, since each build takes the emulator a second."""
    cases = list(CASES.values())[part::3]
    arrays = [randoms(*shapes, dtype=FLOAT32) for _, shapes, _ in cases]
    axes = [
        "".join(x if x == "." else chr(ord(x) + 256 * n) for x in letters)
        for n, (_, shapes, given) in enumerate(cases)
        for letters in given or ["." * len(shape) for shape in shapes]
    ]

    def all_gradients(*xs):
        rest = iter(xs)
        return [g for f, shapes, _ in cases for g in gradient_of(f)(*(next(rest) for _ in shapes))]

    flat = [x for own in arrays for x in own]
    assert_matches(run(all_gradients, *flat, axes=axes, target=target), run(all_gradients, *flat, axes=axes))


def random_scan(seed):
    """A body of random ops on two states, two sequences and two weights, in any roles."""

    def function(x, u, h, c, w, bias):
        rng = np.random.default_rng(seed)

        def step(carries, xs):
            pool = [*carries, *xs, ops.broadcast(bias, h.shape)]
            for _ in range(rng.integers(2, 9)):
                a, b = (pool[n] for n in rng.integers(len(pool), size=2))
                pool.append(ops.tanh(BODY_OPS[rng.integers(len(BODY_OPS))](a, b, w)))
            picked = [pool[-1], *(pool[-n] for n in rng.integers(1, len(pool) + 1, size=3))]
            return picked[:2], picked[2:]

        lengths = LENGTHS if seed % 2 else None
        finals, ys = closure.scan(step, [h, c], [x, u], reverse=seed % 4 > 1, lengths=lengths)
        return [y for y in (*finals, *ys) if rng.random() < 0.7] or ys

    return function


BODY_OPS = [
    lambda a, b, w: a * b,
    lambda a, b, w: a @ w - b,
    lambda a, b, w: ops.concat([a, b], 1) @ ops.concat([w, w * w], 0),
    lambda a, b, w: a / (2 + ops.mean(b * b, 1, keepdims=True)),
    lambda a, b, w: ops.where(ops.slice_axis(b, 1, 0, 1) > 0.1, a, b),
    lambda a, b, w: ops.cumulative("add", a, 1) + ops.flip(b, 1),
    lambda a, b, w: ops.take_along_axis(a, ops.argsort(b), 1),
    lambda a, b, w: ops.pad(ops.slice_axis(a, 1, 0, 2), [(0, 0), (1, 0)], ops.sum(w)),
    lambda a, b, w: ops.scatter(a, [const([2, 2, 0])], b, 1, "add"),
]


@pytest.mark.parametrize("seed", [*range(24), 59, 87, 193])
def test_random_scans(seed):
    arrays = randoms((5, 3, 3), (5, 3, 3), (3, 3), (3, 3), (3, 3), (3,), seed=seed)
    if seed % 2:
        for x in arrays[:2]:
            x[np.arange(5)[:, None] >= LENGTHS.op.array] = np.nan
    axes = ["t..", "t..", "..", "..", "..", "."]
    assert_right(random_scan(seed), arrays, axes)
    if seed % 15 == 0:
        gradients = gradient_of(random_scan(seed))
        assert_matches(run(gradients, *arrays, axes=axes, target="cpu"), run(gradients, *arrays), 1e-9)


@pytest.mark.parametrize("seed", range(40))
def test_random_windows(seed):
    rng = np.random.default_rng(seed)
    size, stride, dilation, spread, groups = (int(n) for n in rng.integers(1, 4, 5))
    before, after = (int(n) for n in rng.integers(-1, 4, 2))
    windows = [Window(size, stride, dilation, before, after, spread)]
    arrays = randoms((2, 2 * groups, int(rng.integers(9, 13))), (3 * groups, 2, size), seed=seed)

    def function(x, w):
        pooled = ops.maximum(ops.reduce_window("max", x, windows), -9)
        return [ops.conv(x, w, windows, groups), ops.reduce_window("add", x, windows), pooled]

    assert_right(function, arrays, ["..t", "..."] if seed % 2 else ())


@pytest.mark.parametrize(
    "name", ["reduce mul", "running mul False False", "running mul True True", "scatter mul"]
)
def test_products_with_zeros(name):
    function, shapes, _ = CASES[name]
    arrays = randoms(*shapes)
    arrays[-1].flat[[0, 4, 6]] = 0
    assert_right(function, arrays)


def test_kinks():
    x = np.array([-1.0, 0.0, 2.0, 2.0])

    def gradients(x):
        functions = [
            ops.absolute,
            ops.max,
            lambda x: ops.maximum(x, 0),
            lambda x: ops.reduce_window("max", x, [Window(4)]),
        ]
        return [*(grad(f(x), [x])[0] for f in functions), *grad(grad(ops.softplus(x), [x])[0], [x])]

    *kinked, curvature = run(gradients, x)
    np.testing.assert_array_equal(kinked, [[-1, 0, 1, 1], [0, 0, 0.5, 0.5], [0, 0.5, 1, 1], [0, 0, 1, 0]])
    assert curvature[1] == 0.25


def test_what_a_select_leaves_out_gets_no_nan():
    x = np.array([[-1.0, 4.0], [np.nan, np.inf]])

    def gradients(x, w):
        kept = ops.iota(2) < 1
        rows = ops.where(
            ops.unsqueeze(kept, 1), ops.tanh(ops.maximum(x @ w, -9) + ops.index_axis(w, 0, 0)), 0
        )
        return [*grad(ops.where(x > 0, ops.sqrt(x), 0), [x]), *grad(rows, [x, w])]

    of_root, *of_rows = run(gradients, x, np.eye(2))
    np.testing.assert_array_equal(of_root, [[0, 0.25], [0, 0]])
    assert_matches(of_rows, run(gradients, np.array([[-1.0, 4.0], [0, 0]]), np.eye(2))[1:], 0)


@pytest.mark.parametrize("name", ["ragged scan", "ragged reverse scan", "rows last"])
def test_nan_in_padding_reaches_no_gradient_of_the_layers_before(name):
    def function(x, h, w):
        return CASES[name][0](ops.sigmoid(x @ w + ops.index_axis(w, 0, 1)), h, w)

    x, h, w = randoms(*CELL)
    padded = np.where((np.arange(5)[:, None] < LENGTHS.op.array)[..., None], x, np.nan)
    assert_matches(run(gradient_of(function), padded, h, w), run(gradient_of(function), x, h, w), 0)


def test_gradient_only_ops_scale_going_back_and_vanish_going_forward():
    def function(x):
        return ops.scale_gradient(x, -3) + ops.stop_gradient(ops.sqrt(x))

    np.testing.assert_array_equal(run(lambda x: grad(function(x), [x]), np.array([0.0, -1.0]))[0], [-3, -3])
    assert census(optimise(trace(function, [np.zeros(2)])[0])) == {"sqrt": 1, "add": 1}


def test_half_precision_gradients_are_summed_in_float32():
    def function(x):
        return grad(ops.cast(ops.broadcast(x, (4096,)), FLOAT32), [x])

    assert_matches(run(function, np.ones(1, FLOAT16)), [np.array([4096], FLOAT16)], 0)


def test_a_scan_and_its_gradient_are_two_loops_with_one_product_each():
    def function(*xs):
        loss = loss_of(lambda *xs: tanh_cell(*xs, LENGTHS))(*xs)
        return [loss, *grad(loss, xs)]

    graph = optimise(trace(function, randoms(*CELL))[0])
    loops = [node.op for node in graph.nodes if isinstance(node.op, control.Scan)]
    assert [(x.reverse, x.ragged, census(x.body)["dot"]) for x in loops] == [
        (False, True, 1),
        (True, True, 1),
    ]
    assert census(graph)["dot"] == 4  # of the inputs, their gradient, and the weights' two


def test_many_slices_make_one_concat():
    graph, _ = trace(gradient_of(lambda x: ops.split(x, 50, 0)), randoms((100, 2)))
    assert census(graph)["concat"] <= 1 and "pad" not in census(graph)


def test_a_loop_that_is_not_counted_says_so():
    def function(x):
        return closure.while_loop(lambda c: [c[1] < 9, c[1] * 2], [ops.scalar(True, BOOL), x])[1]

    with pytest.raises(UnsupportedError, match="stops on computed data"):
        trace(gradient_of(function), randoms(()))
