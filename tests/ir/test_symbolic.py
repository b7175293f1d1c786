"""The integer algebra against plain integers, on random expressions."""

import itertools
import operator
import random

import numpy as np
import pytest

from cellfuse.ir import scope, symbolic
from cellfuse.ir.symbolic import Var, bounds, evaluate, flatten, nonnegative, stride, substitute, unflatten

FUNCTIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (symbolic.floordiv, operator.floordiv),
    (symbolic.mod, operator.mod),
    (symbolic.ceildiv, lambda a, b: -(-a // b)),
    (symbolic.minimum, min),
    (symbolic.maximum, max),
]
DIVISIONS = (symbolic.floordiv, symbolic.mod, symbolic.ceildiv)


class World:
    """Two sizes and three loop indices, with points at which to evaluate expressions of them."""

    def __init__(self, seed):
        self.random, self.scope = random.Random(seed), scope.Scope()
        self.n, self.m = self.scope.symbol("n"), self.scope.symbol("m")
        self.variables = [Var("i", self.n.expr), Var("j", 4), Var("k", 2 * self.m.expr)]
        self.points = [self.point() for _ in range(25)]

    def point(self):
        values = {symbol: self.random.choice([1, 1, 2, 3, 5, 8, 101]) for symbol in (self.n, self.m)}
        for variable in self.variables:
            last = evaluate(variable.extent, values) - 1
            values[variable] = self.random.choice([0, last, self.random.randint(0, last)])
        return values

    def expression(self, depth):
        """An expression, and its values at the points by plain arithmetic."""
        if depth == 0:
            leaf = self.random.choice([self.n, self.m, *self.variables, None, None])
            number = self.random.choice([-3, -1, 0, 1, 2, 4, 6, 12])
            return leaf.expr if leaf else number, [point.get(leaf, number) for point in self.points]
        ours, plain = self.random.choice(FUNCTIONS)
        left, lefts = self.expression(depth - 1)
        right, rights = self.divisor() if ours in DIVISIONS else self.expression(self.random.randrange(depth))
        return ours(left, right), list(map(plain, lefts, rights))

    def divisor(self):
        n, m = self.n.expr, self.m.expr
        divisor = self.random.choice([1, 2, 3, 4, 8, n, m, 2 * m, n * m, n + 1, 4 * n, n + m])
        return divisor, [evaluate(divisor, point) for point in self.points]


@pytest.fixture(params=range(8))
def world(request):
    return World(request.param)


def test_simplification_keeps_values_and_proves_only_what_is_true(world):
    for _ in range(150):
        value, expected = world.expression(world.random.randint(1, 4))
        for form in (value, symbolic.recombine(value)):
            assert [evaluate(form, point) for point in world.points] == expected, value
        low, high = bounds(value)
        assert low <= min(expected) and max(expected) <= high, value
        assert not nonnegative(value) or min(expected) >= 0, value
        assert not nonnegative(-value) or max(expected) <= 0, value


def test_substitution_and_arrays_agree_with_evaluation(world):
    columns = {leaf: np.array([point[leaf] for point in world.points]) for leaf in world.points[0]}
    for _ in range(60):
        value, expected = world.expression(3)
        assert [substitute(value, point) for point in world.points[:5]] == expected[:5], value
        assert np.all(evaluate(value, columns) == np.array(expected)), value


def test_a_stride_is_the_distance_between_neighbours(world):
    j = world.variables[1]
    for _ in range(100):
        value, _ = world.expression(3)
        if (distance := stride(value, j)) is not None:
            for point in world.points:
                moved = evaluate(value, point | {j: 3}) - evaluate(value, point | {j: 2})
                assert moved == evaluate(distance, point), value


def test_reshaping_an_index_agrees_with_numpy(world):
    index, shape = zip(*((variable.expr, variable.extent) for variable in world.variables), strict=True)
    n, m = world.n.expr, world.m.expr
    assert unflatten(flatten(index, shape), shape) == index
    for factors in itertools.permutations([2 * n, 1, 4, m]):
        moved = unflatten(flatten(index, shape), factors)
        for point in world.points[:6]:
            old_index, old, new_index, new = (
                tuple(evaluate(x, point) for x in xs) for xs in (index, shape, moved, factors)
            )
            assert new_index == np.unravel_index(np.ravel_multi_index(old_index, old), new)


def test_a_decision_holds_wherever_its_guards_do(world):
    n, m = world.n.expr, world.m.expr
    sizes = [1, 3, n, m, 2 * m, n + 2, n * m, (n + 1) // 2, symbolic.minimum(n, m), n % 3]
    world.scope.hints = {symbol: world.points[0][symbol] for symbol in (world.n, world.m)}
    for a, b in itertools.product(sizes, repeat=2):
        for decide, plain in ((scope.equal, operator.eq), (scope.at_least, operator.ge)):
            world.scope.guards.clear()
            outcome = decide(a, b)
            valid = [point for point in world.points if all(g.holds(point) for g in world.scope.guards)]
            assert valid[0] is world.points[0]
            assert all(plain(evaluate(a, point), evaluate(b, point)) == outcome for point in valid), (a, b)


def test_a_failing_proof_over_many_variables_ends():
    variables = [Var("i", 3) for _ in range(40)]
    assert not nonnegative(79 - sum(x.expr for x in variables))
