"""A loop that edits a few elements of its carry does work in proportion to its steps."""

import numpy as np
import pytest

import cellfuse
from cellfuse.codegen import lower
from cellfuse.codegen.kernels import Kernel, all_steps, nested
from cellfuse.ir import closure, ops
from cellfuse.ir.symbolic import evaluate, leaves
from tests.support import COMPILED_TARGETS, assert_matches, make_model, node, run_onnxruntime
from tests.support.cuda_graphs import check_graph, graph_of
from tests.support.native import normal

STEPS = 70


@pytest.fixture
def programs(monkeypatch):
    """Every program that is lowered."""
    monkeypatch.setenv("CELLFUSE_CACHE", "")
    seen, original = [], lower._Lowering.program
    monkeypatch.setattr(lower._Lowering, "program", lambda *given: seen.append(original(*given)) or seen[-1])
    return seen


def assert_steps_are_small(programs):
    """No kernel in a loop, and no buffer that one writes, grows faster than it must with the steps."""

    def number(size):
        return evaluate(size, {symbol: symbol.scope.hints[symbol] for symbol in leaves(size)})

    loops = [x for program in programs for x in all_steps(program.steps) if hasattr(x, "body")]
    kernels = [x for loop in loops for x in all_steps(nested(loop)) if isinstance(x, Kernel)]
    assert max(number(kernel.points) for kernel in kernels) < STEPS // 4
    assert max(number(store.buffer.size) for kernel in kernels for store in kernel.stores) < STEPS**2


class Plain(np.ndarray):
    """Gives NumPy's arrays an `at`, by assignment to a copy."""

    @property
    def at(self):
        return Assigner(self)


class Assigner:
    def __init__(self, array, index=()):
        self.array, self.index = array, index

    def __getitem__(self, index):
        return Assigner(self.array.copy(), index)

    def set(self, values):
        self.array[self.index] = values
        return self.array

    def add(self, values):
        np.add.at(self.array, self.index, values)
        return self.array


def plain_scan(step, carry, xs):
    ys = []
    for x in xs:
        carry, y = step(carry.view(Plain), x)
        ys.append(y)
    return np.asarray(carry), np.stack(ys)


def reads_both_versions(scan, x, c, t):
    new = c.at[t].set(x[t] + c[t - 1] / 2)
    return new.at[t - 2].add(new[t] * c[t]), new[t - 1] - c[0] + c[t + 1 - x.shape[0]]


def in_an_inner_loop(scan, x, c, t):
    return scan(
        lambda c, j: (c.at[t, j].set(x[t, j] + c[t - 1, j] / 3 + c[t, j - 1] / 3), j), c, np.arange(3)
    )[0], c[t]


SMALL_STEPS = {
    "rows": lambda scan, x, c, t: (c.at[t].set(x[t] + c[t - 1]), t),
    "elements": lambda scan, x, c, t: (c.at[t, 1].set(x[t, 0] + c[t - 1, 1]), c[t, 1]),
    "a row from itself": lambda scan, x, c, t: (c.at[t].set(c[t, ::-1]).at[t].add(c[0]), c[0]),
    "repeated indices": lambda scan, x, c, t: (c.at[np.stack([t, t // 2, t])].add(x[t]), c[t // 2]),
    "fixed places": lambda scan, x, c, t: (c.at[1].set(x[t] + c[0]).at[t].add(c[1]).at[0, 0].add(1), c[1]),
    "a condition": lambda scan, x, c, t: (np.where(x[t, 0] > 0, c.at[t].set(c[t - 1]).at[0].add(1), c), t),
    "a product of the new row": lambda scan, x, c, t: (new := c.at[t].add(c[t - 1]), new[t] @ x[:3]),
    "transposed": lambda scan, x, c, t: (c.T.at[:, t].set(x[t] + c[t - 1]).T, c.T[0, t]),
    "both ways": lambda scan, x, c, t: (
        (u := c.at[t].add(1).T).at[0, t].add(u[1, t - 1]).at[:, 0].add(1).T,
        t,
    ),
    "transposed twice": lambda scan, x, c, t: (c.T.reshape(-1).at[t].add(c[t, 1]).reshape(3, -1).T, t),
    "both versions": reads_both_versions,
    "an inner loop": in_an_inner_loop,
}
LARGE_STEPS = {
    "the old one as y": lambda scan, x, c, t: (c.at[t].set(x[t] + 1), c),
    "the old one reversed": lambda scan, x, c, t: (c.at[t].set(x[t] + 1), c[::-1]),
    "their difference": lambda scan, x, c, t: (new := c.at[t].add(x[t]), (new - c).sum(0)),
    "a sum of the old one": lambda scan, x, c, t: (c.at[t].set(c.mean(0)), c.max(0)),
    "transposed once": lambda scan, x, c, t: (c.T.at[:, t].set(x[t]).reshape(c.shape), c[t]),
    "an unused edit": lambda scan, x, c, t: (c.at[t].set(x[t] + 1), c.at[t - 1].set(5).sum(0)),
}


@pytest.mark.parametrize("target", COMPILED_TARGETS)
@pytest.mark.parametrize("name", [*SMALL_STEPS, *LARGE_STEPS])
def test_a_scan_edits_its_carry(name, target, programs):
    step = (SMALL_STEPS | LARGE_STEPS)[name]

    def function(x, times, scan=cellfuse.scan):
        return scan(lambda c, t: step(scan, x, c, t), x / 2, times)

    compiled = cellfuse.jit(function, target=target)
    for steps in (STEPS, STEPS + 1, 5)[: 3 if target == "cpu" else 1]:
        arguments = normal(steps, 3) / 2, np.arange(steps)
        assert_matches(list(compiled(*arguments)), list(function(*arguments, plain_scan)))
    if name in SMALL_STEPS:
        assert_steps_are_small(programs)


@pytest.mark.parametrize("dtype", [np.float16, np.bool_, np.int8])
def test_a_carry_of_a_narrow_type(dtype, programs):
    def function(x, times, scan=cellfuse.scan):
        return scan(lambda c, t: (c.at[t].set(x[t]).at[t].add(c[t - 1]), t), x[::-1], times)

    arguments = np.round(normal(STEPS)).astype(dtype), np.arange(STEPS)
    np.testing.assert_array_equal(cellfuse.jit(function)(*arguments)[0], function(*arguments, plain_scan)[0])
    assert_steps_are_small(programs)


def test_rows_that_have_ended_are_not_edited(programs):
    def function(x, lengths):
        step = lambda c, t: (c.at[:, t].set(x[:, t] + c[:, t - 1]), None)  # noqa: E731
        return cellfuse.scan(step, np.zeros_like(x), np.arange(STEPS), lengths=lengths)[0]

    x, lengths = normal(3, STEPS), np.array([STEPS, 0, 9])
    expected = np.where(np.arange(STEPS) < lengths[:, None], x.cumsum(1), 0)
    assert_matches(cellfuse.jit(function)(x, lengths), expected)
    assert_steps_are_small(programs)


@pytest.mark.parametrize(
    ("shape", "name"), [((STEPS,), "rows"), ((STEPS, 3), "rows"), ((STEPS, 3), "transposed")]
)
def test_so_does_the_gradient(shape, name, programs):
    def loss(x, weights):
        step = lambda c, t: (SMALL_STEPS[name](None, x, c, t)[0], None)  # noqa: E731
        return (cellfuse.scan(step, np.zeros_like(x), np.arange(STEPS))[0] * weights).sum()

    weights = normal(*shape)
    _, gradient = cellfuse.value_and_grad(loss)(weights + 1, weights)
    assert_matches(gradient, weights[::-1].cumsum(0)[::-1])
    assert_steps_are_small(programs)


def test_so_does_the_gradient_through_repeated_indices(programs):
    def loss(x):
        def step(c, t):
            return c.at[np.stack([t, t // 2])].set(np.stack([x[t], 2 * x[t]]) + c[t]), None

        return cellfuse.scan(step, np.zeros_like(x), np.arange(STEPS))[0].sum()

    times = np.arange(STEPS)
    expected = (times >= STEPS // 2) + 2 * (times % 2)
    assert_matches(cellfuse.value_and_grad(loss)(normal(STEPS))[1], expected.astype(np.float32))
    assert_steps_are_small(programs)


def test_so_does_the_gradient_of_edits_that_do_not_read_the_carry(programs):
    def loss(x):
        step = lambda c, t: (c.at[t].set(x[t] ** 2), None)  # noqa: E731
        return cellfuse.scan(step, np.zeros_like(x), np.arange(STEPS))[0].sum()

    assert_matches(cellfuse.value_and_grad(loss)(normal(STEPS, 3))[1], 2 * normal(STEPS, 3))
    assert_steps_are_small(programs)


def subgraph(nodes, inputs, outputs):
    return make_model(nodes, inputs, outputs).graph


def onnx_loop(edit, kind, dtype):
    """Each step adds the row of `c` before its own to that of `x`, and has `edit` store the sum."""
    reading = [
        node("Sub", "t one", "before"),
        node("Gather", "c before", "old"),
        node("Gather", "x t", "own"),
        node("Add", "old own", "row"),
        node("Reshape", "t one_by_one", "at"),
        node("Unsqueeze", "row first", "rows"),
        *edit,
    ]
    step, flag, carry = (np.int64, []), (np.bool_, []), (dtype, ["steps", 3])
    if kind == "Scan":
        body = subgraph(reading, {"c": carry, "t": step}, {"new": carry})
        loop = [
            node("Range", "zero steps one", "ts"),
            node("Scan", "x ts", "y", body=body, num_scan_inputs=1),
        ]
    else:
        going = [node("ReduceMax", "row", "top", keepdims=0), node("Less", "top far", "again")]
        going = going if kind == "While" else [node("Identity", "going", "again")]
        body = subgraph(
            reading + going, {"t": step, "going": flag, "c": carry}, {"again": flag, "new": carry}
        )
        loop = [node("Loop", "steps yes x", "y", body=body)]
    constants = {"zero": 0, "one": 1, "first": [0], "one_by_one": [1, 1], "row_shape": [1, 3], "yes": True}
    constants |= {"far": dtype(1000), "nought": dtype(0), "corner": [[1]], "three": 3}
    counting = [node("Shape", "x", "shape"), node("Gather", "shape zero", "steps")]
    return make_model(counting + loop, {"x": carry}, ["y"], constants, opset=18)


def only_if_positive():
    branches = {
        "then_branch": subgraph([node("ScatterND", "c at rows", "edited")], {}, ["edited"]),
        "else_branch": subgraph([node("Identity", "c", "same")], {}, ["same"]),
    }
    test = [node("ReduceSum", "own", "total", keepdims=0), node("Greater", "total nought", "positive")]
    return [*test, node("If", "positive", "new", **branches)]


EDITS = {
    "ScatterND": [node("ScatterND", "c at rows", "new")],
    "added": [node("ScatterND", "c at rows", "new", reduction="add")],
    "ScatterElements": [node("Expand", "at row_shape", "all"), node("ScatterElements", "c all rows", "new")],
    "in a fixed row": [
        node("Mod", "at three", "column"),
        node("Concat", "corner column", "place", axis=1),
        node("ReduceMax", "row", "most"),
        node("ScatterND", "c place most", "new"),
    ],
    "transposed": [
        node("Transpose", "c", "columns"),
        node("Transpose", "rows", "column"),
        node("Expand", "at row_shape", "all"),
        node("Transpose", "all", "places"),
        node("ScatterElements", "columns places column", "edited", axis=1),
        node("Transpose", "edited", "new"),
    ],
    "If": only_if_positive(),
}


@pytest.mark.parametrize(
    ("edit", "kind", "dtype"),
    [
        *((edit, kind, np.float32) for edit in EDITS for kind in ("Scan", "Loop", "While")),
        ("ScatterND", "Loop", np.float16),
    ],
)
def test_an_onnx_loop_edits_its_carry(edit, kind, dtype, programs):
    proto = onnx_loop(EDITS[edit], kind, dtype)
    model = cellfuse.compile(proto, "cpu")
    for steps in (STEPS, STEPS + 1):
        feed = {"x": np.round(normal(steps, 3)).astype(dtype)}
        assert_matches(model(feed), run_onnxruntime(proto, feed))
    assert_steps_are_small(programs)


class Draws:
    """A seeded generator whose state a scan can see, as it cannot see that of NumPy's."""

    def __init__(self, seed):
        self.state = seed

    def random(self):
        self.state = (self.state * 6364136223846793005 + 1442695040888963407) % 2**64
        return self.state / 2**64

    def integers(self, low, high=None):
        return int(self.random() * low) if high is None else low + self.integers(high - low)


def random_step(seed, x, carries, t):
    """Edits two carries in turn, with rows that are read from any of their versions."""
    rng, versions, rows = Draws(seed), [[c] for c in carries], [x[t]]

    def pick(items):
        return items[rng.integers(len(items))]

    def position():
        return pick([t, t - 1, t // 2, 0, -1, 3])

    def edited(c, depth=0):
        at, row, kind = position(), pick(rows), rng.integers(7 - 2 * depth)
        if kind == 5:
            return np.where(pick([row[0], row]) > 0, edited(edited(c, 1), 1), c)
        if kind == 6:
            other = pick(pick(versions))
            inner = lambda c, j: (c.at[at, j].add(c[t - 1, j - 1] / 4 + other[t, j] / 4), None)  # noqa: E731
            return cellfuse.scan(inner, c, np.arange(3))[0]
        index = [at, at, (at, slice(1, None)), np.stack([t, t // 3]), slice(2, 4)][kind]
        if kind < 2 and seed % 2:
            return pick([c.T.at[:, at].set, c.T.at[:, at].add])(row).T
        return pick([c.at[index].set, c.at[index].add])(row[1:] if kind == 2 else row)

    for _ in range(rng.integers(2, 9)):
        if rng.random() < 0.5:
            history = pick(versions)
            history.append(edited(history[-1]))
        else:
            c = pick(pick(versions))
            read = [c[position()], c[position(), ::-1], (c * 2)[t], c.T[:, t], c.mean(0), c[::-1][t]]
            rows.append(np.tanh(pick(read) + pick(rows)) if rng.random() < 0.6 else pick(read))
    return [history[-1] for history in versions], rows[1:]


@pytest.mark.parametrize("seed", range(8))
def test_random_edits(seed):
    def function(x, times):
        step = lambda carries, t: random_step(seed, x, carries, t)  # noqa: E731
        finals, ys = cellfuse.scan(step, [x, -x], times, reverse=seed % 3 == 0)
        return [*finals, *ys]

    def with_gradient(x, times):
        loss = lambda x: sum(np.sin(y).sum() for y in function(x, times))  # noqa: E731
        return [cellfuse.value_and_grad(loss)(x)[1]]

    chosen = with_gradient if seed % 4 == 3 else function
    compiled = cellfuse.jit(chosen, target="cuda-emulated" if seed % 8 == 5 else "cpu")
    for steps in (40, 41):
        arguments = normal(steps, 3) / 4, np.arange(steps)
        assert_matches(compiled(*arguments), cellfuse.jit(chosen, target="numpy")(*arguments), 1e-3)


@pytest.mark.parametrize("target", COMPILED_TARGETS)
def test_a_loop_that_only_overwrites_another_loops_result_runs_after_it(target):
    def two_loops(xs, start, positions):
        def overwrite(carries, inputs):
            index = ops.checked_index(inputs[0], 64)
            return [ops.scatter(carries[0], [index], ops.full([1], 9, start.dtype))], []

        finals, _ = closure.scan(lambda carries, x: ([ops.tanh(carries[0] + x[0])], []), [start], [xs])
        return closure.scan(overwrite, finals, [positions])[0]

    arrays = [normal(5, 64), normal(64), np.arange(5)[:, None] * 3]
    check_graph(graph_of(two_loops, *arrays), arrays, target)
