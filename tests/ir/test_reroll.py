"""Re-rolling, on graphs that Python loops build. The interpreter says what they compute."""

import random

import numpy as np
import pytest

from cellfuse.ir import closure, ops
from cellfuse.ir import primitives as p
from cellfuse.ir.control import Scan
from cellfuse.ir.folding import const
from cellfuse.ir.graph import FLOAT32, Graph, all_nodes
from cellfuse.ir.interpreter import interpret
from cellfuse.ir.transforms.reroll import rerolled
from cellfuse.ir.verify import Verifier
from tests.support.native import trace

STEPS, ROWS, WIDTH = 20, 2, 3


def normal(*shape, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) / 2).astype(np.float32)


def weight(seed, shape=(WIDTH, WIDTH)):
    """A new constant each time, as an exporter would write it."""
    return const(normal(*shape, seed=seed))


def reroll(function, *arrays, axes=()):
    """The re-rolled graph, once it is seen to compute what the unrolled one does."""
    arrays = arrays or (normal(STEPS, ROWS, WIDTH), normal(ROWS, WIDTH, seed=1))
    before, scope = trace(function, arrays, axes)
    guards = list(scope.guards)
    after = Graph(before.parameters, tuple(rerolled(before.results)))
    Verifier().check(after, "re-rolling", like=before)
    assert scope.guards == guards
    for ours, theirs in zip(*(interpret(x, arrays, scope.hints) for x in (after, before)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6, strict=True)
    return after


def loops(graph):
    return [node.op.steps for node in all_nodes(graph) if isinstance(node.op, Scan)]


def row(x, time):
    return ops.index_axis(x, 0, time)


def cell(x, h, seed=0):
    return ops.tanh(x @ weight(seed) + h @ weight(seed + 1) + weight(seed + 2, [WIDTH]))


def layer(xs, h, seed=0):
    return [h := cell(x, h, seed) for x in xs]


def rows(x):
    return [row(x, time) for time in range(x.shape[0])]


def written(ys, times):
    whole = ops.full((ROWS, len(ys) + 1, WIDTH), 7, FLOAT32)
    for time, y in zip(times, ys, strict=True):
        whole = ops.replace_slice(whole, 1, time, ops.unsqueeze(y, 1))
    return whole


def appended(x, h):
    ys = ops.unsqueeze(h, 0)
    for y in layer(rows(x), h):
        ys = ops.concat([ys, ops.unsqueeze(y, 0)], 0)
    return ys


def read_back(x, h):
    ys = ops.full(x.shape, 0, FLOAT32)
    for time in range(STEPS):
        ys = ops.replace_slice(
            ys, 0, time, ops.unsqueeze(cell(row(x, time), row(ys, time - 1) if time else h), 0)
        )
    return ys


def both_ways(xs, h, seed):
    backwards = layer(xs[::-1], h, seed + 3)[::-1]
    return [a * b for a, b in zip(layer(xs, h, seed), backwards, strict=True)]


def two_steps_back(x, h):
    hs = [h, -h]
    for each in rows(x):
        hs.append(cell(each, hs[-1]) * hs[-2])
    return hs[-1]


def twice_a_step(x, h):
    for each in rows(x):
        h = h + cell(each, h + cell(each, h))
    return h


def one_step_scans(x, h):
    """As a decoder is exported that calls an LSTM module in each step."""

    def step(state, at):
        return [cell(at[0], state[0]) * state[1], state[0]], [cell(at[0], state[1])]

    state, ys = ops.stack([h, h]), []
    for time in range(STEPS):
        finals, (y,) = closure.scan(step, rows(state), [ops.slice_axis(x, 0, time, 1)])
        state = ops.stack(finals)
        ys.append(y)
    return ops.concat(ys, 0)


def summed(x, h):
    total = ops.sum(h)
    for y, target in zip(layer(rows(x), h), rows(x), strict=True):
        total = total + ops.sum((y @ weight(9) - target) * y)
    return total


def against_the_last(x, h):
    hs = layer(rows(x), h)
    return ops.stack([(y * hs[-1]) @ weight(9) for y in hs])


def windows(width, stride):
    def function(x, h):
        starts = range(0, STEPS - width + 1, stride)
        return layer(
            [ops.sum(ops.slice_axis(x, 0, at, width) * weight(8, [width, 1, 1]), 0) for at in starts], h
        )[-1]

    return function


ZEROS = const(np.zeros((ROWS, WIDTH), np.float32))
FORMS = {
    "last state": (lambda x, h: layer(rows(x), h)[-1], [STEPS]),
    "stacked": (lambda x, h: ops.stack(layer(rows(x), h), 1), [STEPS]),
    "joined": (lambda x, h: ops.concat(layer(rows(x), h), 1), [STEPS]),
    "backwards": (lambda x, h: ops.stack(layer(rows(x)[::-1], h)[::-1]), [STEPS]),
    "stacked backwards": (lambda x, h: ops.stack(layer(rows(x), h)[::-1]), [STEPS]),
    "folded first step": (lambda x, h: ops.stack(layer(rows(x), ZEROS)), [STEPS]),
    "folded first step, last state": (lambda x, h: layer(rows(x), ZEROS)[-1], [STEPS]),
    "written": (lambda x, h: written(layer(rows(x), h), range(STEPS)), [STEPS]),
    "written backwards": (lambda x, h: written(layer(rows(x)[::-1], h), range(STEPS, 0, -1)), [STEPS]),
    "appended": (appended, [STEPS]),
    "read back": (read_back, [STEPS]),
    "two layers": (lambda x, h: ops.stack(layer(layer(rows(x), ZEROS), h, 3)), [STEPS]),
    "two layers both ways": (lambda x, h: ops.stack(both_ways(both_ways(rows(x), h, 0), h, 6)), [STEPS] * 4),
    "two steps back": (two_steps_back, [STEPS]),
    "twice a step": (twice_a_step, [STEPS]),
    "one-step scans": (one_step_scans, [STEPS, 1]),
    "summed": (summed, [STEPS]),
    "against the last": (against_the_last, [STEPS]),
    "constant for each step": (lambda x, h: layer([x * t for t, x in enumerate(rows(x))], h)[-1], [STEPS]),
    "chunks": (windows(2, 2), [STEPS // 2]),
    "overlapping windows": (windows(3, 1), [STEPS - 2]),
}


@pytest.mark.parametrize("name", FORMS)
def test_steps_become_loops(name):
    function, expected = FORMS[name]
    graph = reroll(function)
    assert loops(graph) == expected
    assert len(graph.nodes) < STEPS * len(expected)


def test_loops_within_loops_are_both_found():
    def function(x, h):
        for each in rows(x):
            h = layer([each] * 9, h * h)[-1]
        return h

    assert loops(reroll(function)) == [STEPS, 9]


def test_steps_in_a_branch_are_found_but_a_few_in_a_loops_body_stay():
    def branching(x, h):
        return closure.cond(ops.sum(h) < 100, lambda: layer(rows(x), h)[-1:], lambda: [h])

    def looping(x, h):
        return closure.scan(lambda state, at: (layer([*at] * 9, state[0])[-1:], []), [h], [x])[0]

    assert loops(reroll(branching)) == loops(reroll(looping)) == [STEPS]


def test_one_step_that_differs_leaves_a_loop_on_either_side():
    def function(x, h):
        return ops.stack([h := cell(each, h, 5 * (time == 9)) for time, each in enumerate(rows(x))])

    assert loops(reroll(function)) == [9, 10]


def layers(x, h, *weights):
    for n in range(STEPS):
        h = ops.tanh(h @ (weights[n] if weights else weight(n)) + weight(0, [WIDTH]))
    return h


def polynomial(x, h):
    y = h
    for n in range(STEPS):
        y = y * h + n
    return y


@pytest.mark.parametrize(
    "function",
    [
        layers,
        lambda x, h: layers(
            x, h, *(ops.reshape(ops.pad(w, [(0, 1), (0, 0)]), (WIDTH, WIDTH)) for w in rows(x))
        ),
        polynomial,
        lambda x, h: layer(rows(x)[:4], h)[-1],
        lambda x, h: ops.stack([each @ weight(0) for each in rows(x)]),
    ],
    ids=["own weights", "own weights as inputs", "pointwise", "short", "no recurrence"],
)
def test_graphs_that_would_not_gain_stay_as_they_are(function):
    graph, _ = trace(function, [normal(STEPS, ROWS, WIDTH), normal(ROWS, WIDTH)])
    assert tuple(rerolled(graph.results)) == graph.results


@pytest.mark.parametrize(("width", "stride", "expected"), [(4, 4, [70]), (4, 1, []), (5000, 5000, [])])
def test_a_long_pointwise_chain_is_a_loop_unless_that_would_add_passes_over_memory(width, stride, expected):
    def function(x, h):
        for time in range(70):
            h = h * 0.5 + ops.slice_axis(x, 0, time * stride, width)
        return h

    assert loops(reroll(function, normal(70 * width), normal(width))) == expected


def test_a_head_on_some_steps_is_not_computed_for_the_others():
    graph = reroll(lambda x, h: ops.stack([y @ weight(9, [WIDTH, 50]) for y in layer(rows(x), h)[-9:]]))
    assert loops(graph) == [STEPS - 9, 9]


def test_values_to_differentiate_by_stay_apart():
    def function(x, h):
        a, b = ops.watched(weight(0)), ops.watched(weight(0))
        return [ops.stack([h := ops.tanh(h @ a + each @ b) for each in rows(x)]), a, b]

    graph = reroll(function)
    assert loops(graph) == [STEPS]
    assert graph.results[1] is not graph.results[2]
    assert all(isinstance(x.op, p.ScaleGradient) for x in graph.results[1:])


class RandomCell:
    """A random step of a few ops. Each choice can be changed for one step."""

    def __init__(self, choose, carries):
        self.lines = [[choose.randrange(1000) for _ in range(4)] for _ in range(choose.randint(3, 8))]
        self.lines[0][:3] = 0, 0, 0  # a product of the first carry
        self.lines[1][:3] = 1, carries, carries + 1  # and its sum with the input
        self.following = [-1, *(choose.randrange(1000) for _ in range(carries - 1))]

    def __call__(self, values, time, change):
        values = list(values)
        for n, line in enumerate(self.lines):
            kind, left, right, setting = (x + (change == 4 * n + k) for k, x in enumerate(line))
            a, b = (
                values[left % len(values)],
                values[-1] if n > 1 and kind % 2 else values[right % len(values)],
            )
            build = [
                lambda a, b, n: a @ weight(n),
                lambda a, b, n: a + b,
                lambda a, b, n: ops.tanh(a) * (n % 3 - 0.5),
                lambda a, b, n: ops.sigmoid(a) * ops.tanh(b),
                lambda a, b, n: a - ops.mean(b, n % 2, keepdims=True),
                lambda a, b, n: ops.maximum(ops.flip(a, n % 2), b),
                lambda a, b, n: a + time / 50,
                lambda a, b, n: ops.slice_axis(ops.concat([a, b], 1), 1, n % WIDTH, WIDTH),
            ][kind % 8]
            values.append(build(a, b, setting))
        values.append(ops.tanh(values[-1] + values[len(self.following) + 2]))
        return [values[n % len(values)] for n in self.following], values


def random_program(seed, steps):
    """Layers of random cells, with a few steps that differ and a few inner values among the results."""
    choose = random.Random(seed)

    def function(x, h):
        xs, results = rows(x), []
        for _ in range(choose.choice([1, 1, 2, 3])):
            firsts = [h, ops.full(h.shape, 0, FLOAT32), ops.full(h.shape, 0.5, FLOAT32)]
            carries = choose.choices(firsts, k=choose.randint(1, 3))
            step, ys, seen = RandomCell(choose, len(carries)), {}, [h]
            changed = {
                choose.choice([0, 1, steps - 2, steps - 1, *range(steps)]) for _ in range(choose.randrange(3))
            }
            head = choose.choice([-1, -1, choose.randrange(-5, 0)])
            for time in range(steps)[:: choose.choice([1, -1])]:
                operands, change = [*carries, xs[time]], None
                if time in changed and choose.random() < 0.4:  # another index, or other wiring
                    operands[choose.randrange(len(operands))] = choose.choice(choose.choice([xs, seen]))
                elif time in changed:
                    change = choose.randrange(4 * len(step.lines))
                carries, values = step(operands, time, change)
                ys[time] = values[head]
                seen += values
            xs = [ys[time] for time in range(steps)]
            results += choose.sample(seen, choose.randrange(3)) + carries[: choose.randrange(3)]
            if choose.random() < 0.3:
                shared = choose.choice(seen)
                xs = [y - shared for y in xs]
            if choose.random() < 0.3:
                xs = rows(ops.stack(xs))
        whole = ops.full(x.shape, 3, FLOAT32)
        for time in [*range(steps), choose.randrange(steps)][choose.randrange(3) :]:
            whole = ops.replace_slice(whole, 0, time, ops.unsqueeze(xs[time], 0))
        forms = [whole, ops.stack(xs, 1), ops.concat(xs[::-1], 1), sum(xs[1:], xs[0]), xs[-1], xs[0]]
        return [*choose.sample(forms, choose.randint(1, 2)), *results]

    return function


def check_random_programs(seeds):
    found = 0
    for seed in seeds:
        steps, axes = 12 + seed % 13, [".b.", "b."] if seed % 4 == 0 else ()
        arrays = normal(steps, ROWS, WIDTH), normal(ROWS, WIDTH, seed=1)
        try:
            found += bool(loops(reroll(random_program(seed, steps), *arrays, axes=axes)))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert found > len(seeds) * 0.6


def test_random_steps_with_some_that_differ_give_the_same_results():
    check_random_programs(range(20))


@pytest.mark.thorough
def test_many_random_steps_with_some_that_differ_give_the_same_results():
    check_random_programs(range(20, 150))
