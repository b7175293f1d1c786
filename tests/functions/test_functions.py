"""jit, value_and_grad and scan: composition, nests, and when code is made again."""

import copy
import pickle
import subprocess
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cellfuse
from cellfuse import InputError, jit, nn, scan, value_and_grad
from cellfuse.runtime import targets
from tests.support.targets import TARGETS

X = np.array([1, -2, 3], np.float32)
Pair = namedtuple("Pair", "left right")


@pytest.fixture
def builds(monkeypatch):
    """A list that grows with every compilation."""
    made, build = [], targets.build
    monkeypatch.setattr(targets, "build", lambda *given, **more: made.append(1) or build(*given, **more))
    return made


def test_nests_come_back_as_they_were_given():
    def loss(tree, *, scale):
        return scale * (tree["b"].left * tree["a"][0]).sum() + tree["b"].right ** 2

    value, gradient = jit(value_and_grad(loss))({"b": Pair(X, 3.0), "a": [2 * X, None, (X,)]}, scale=2)
    assert (value, value.dtype) == (65, np.float32)
    assert list(gradient) == ["b", "a"] and type(gradient["b"]) is Pair and gradient["a"][1] is None
    assert_array_equal([gradient["b"].left, gradient["a"][0], gradient["a"][2][0]], [4 * X, 2 * X, 0 * X])
    assert gradient["b"].right == 6


def test_transforms_compose():
    def slope(x):
        return value_and_grad(jit(lambda y: (y**3 * x).sum()))(x)[1].sum()  # by y alone: 3 x^3

    for curvature in (value_and_grad(slope), jit(value_and_grad(jit(slope)))):
        assert_allclose(curvature(X)[1], 9 * X**2)
    descend = jit(
        lambda x: scan(lambda x, _: (x - 0.25 * value_and_grad(lambda x: x @ x)(x)[1], None), x, length=3)
    )
    assert_allclose(descend(X)[0], X / 8)


def test_argnums_and_aux():
    (loss, aux), (by_b, by_a) = value_and_grad(
        lambda a, b: ((a * a * b).sum(), {"twice": 2 * a}), (1, 0), True
    )(X, X)
    assert loss == 20
    assert_array_equal([aux["twice"], by_a, by_b], [2 * X, 2 * X * X, X * X])


def test_new_sizes_and_numbers_reuse_code():
    step = jit(value_and_grad(lambda w, x, rate, at: rate * (x @ w)[at].sum() / x.shape[0]))
    for rows in range(1, 30):
        x = np.ones((rows, 3), np.float32)
        assert_allclose(step(X, x, rows / 2, rows - 1)[1], [0.5] * 3, 1e-6)
    assert step.compilations == 2


def test_python_may_decide_on_sizes_numbers_and_static_arguments():
    def choose(x, times, mode, flag=False):
        for _ in range(times):
            x = x * 2 if x.shape[0] > 2 else x + 1
        return {"last": x[-1]} if flag else getattr(x, mode.left)()

    compiled = jit(choose, static_argnames="mode", target="numpy")
    for _ in range(2):
        for x, times, name, flag in [
            (X, 1, "sum", False),
            (X[:2], 1, "sum", False),
            (X, 2, "sum", False),
            (X, 2, "max", True),
            (X, 2, "max", False),
        ]:
            assert compiled(x, times, Pair(name, 0), flag) == choose(x, times, Pair(name, 0), flag)


def test_without_jit_what_a_function_closes_over_is_read_in_every_call(builds):
    def run(weights, squared, rate):
        return value_and_grad(lambda x: rate * (x * x * weights if squared else x * weights).sum())(
            weights * 0 + 1
        )[1]

    for size in [3, 3, 4, 5, 6, 3]:
        weights = np.arange(size, dtype=np.float32)
        for squared in (False, True):
            for _ in range(3):
                weights += 1
                rate = 1 / (2.5 + float(weights[0]))
                assert_allclose(run(weights, squared, rate), rate * weights * (1 + squared), 1e-6)
    assert len(builds) == 4


def test_without_jit_hidden_state_is_seen():
    class Settings:
        power = 2

    random, settings, table = np.random.default_rng(0), Settings(), {"scale": X.copy()}
    noisy = value_and_grad(lambda x: (x * random.random(3, np.float32)).sum())
    assert len({noisy(X)[1].tobytes() for _ in range(4)}) == 4
    raised, scaled = (
        value_and_grad(lambda x: (x**settings.power).sum()),
        value_and_grad(lambda x: x.sum() * table["scale"].max()),
    )
    for settings.power, table["scale"][0] in [(2, 1), (2, 1), (2, 1), (3, 7)]:
        assert_allclose(raised(X)[1], settings.power * X ** (settings.power - 1))
        assert scaled(X)[1][0] == table["scale"].max()


def test_without_jit_new_shapes_reuse_code_unless_arrays_are_made_from_them(builds):
    for size in range(1, 30):
        assert_allclose(value_and_grad(lambda x: (x * X[2] * 0.1).sum())(np.ones(size))[1], 0.3)
    assert len(builds) == 2
    for size in [2, 3, 2, 3, 3]:
        ramp = value_and_grad(lambda x: (x * np.float32(len(x)) * np.arange(len(x))[-1]).sum())(
            np.ones(size)
        )[1]
        assert_array_equal(ramp, size * (size - 1))


def test_endless_compiling_is_reported():
    halved = jit(lambda x: x / len(x), target="numpy")
    with pytest.warns(RuntimeWarning, match="keeps compiling"):
        assert [halved(np.ones(n))[0] for n in range(1, 19)] == [1 / n for n in range(1, 19)]


def test_without_jit_other_arguments_can_be_looked_into():
    step = value_and_grad(lambda x, mask, ids: x[mask].sum() * float(X[ids].sum()) * np.median(ids))
    assert_array_equal(step(X, X > 0, np.array([2]))[1], [6, 0, 6])
    assert_array_equal(step(X, X < 0, np.array([1]))[1], [0, -2, 0])


def cell(state, x):
    h = np.tanh(x["x"] + state["h"] @ np.eye(2, k=1, dtype=np.float32))
    return {"count": state["count"] + 1, "h": h}, (h.sum(-1), None)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("reverse", [False, True])
def test_ragged_scan_matches_a_python_loop_over_each_row(target, reverse):
    xs, lengths = np.random.default_rng(0).standard_normal((4, 3, 2), np.float32), np.array([2, 4, 0])
    xs[np.arange(4)[:, None] >= lengths] = np.nan
    init = {"h": np.ones((3, 2), np.float32), "count": np.zeros(3, int)}

    def loss(xs, lengths):
        last, (ys, _) = scan(cell, init, {"x": xs}, reverse=reverse, lengths=lengths)
        return ys.sum(), (last, ys)

    (_, (last, ys)), gradient = jit(value_and_grad(loss, has_aux=True), target=target)(xs, lengths)
    assert_array_equal(gradient != 0, ~np.isnan(xs))
    assert_array_equal(last["count"], lengths)
    for row, length in enumerate(lengths):
        state, expected = {"h": init["h"][row], "count": 0}, np.zeros(4)
        for time in range(length)[:: -1 if reverse else 1]:
            state, (expected[time], _) = cell(state, {"x": xs[time, row]})
        assert_allclose([*ys[:, row], *last["h"][row]], [*expected, *state["h"]], atol=1e-6)


def test_a_number_as_carry_takes_the_type_of_the_steps(builds):
    for steps in range(8):
        xs = np.arange(steps, dtype=np.float32)
        (total, count), sums = scan(lambda c, x: ((c[0] + x, c[1] + 1), c[0]), (0.0, 0), xs)
        assert_array_equal(sums, np.cumsum(xs) - xs, strict=True)
        assert (total, count, total.dtype) == (xs.sum(), steps, np.float32)
    assert len(builds) == 3  # for no step, for one, and for more


def test_a_cell_of_another_width_gets_code_of_its_own():
    run = jit(lambda w, xs: scan(lambda h, x: (h @ w + x, None), xs[0], xs)[0], target="numpy")
    for width in (2, 3):
        for steps in range(2, 6):
            assert run(np.eye(width), np.ones((steps, steps, width))).max() == steps + 1
    assert run.compilations == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: value_and_grad(lambda x: x)(X), "only a float scalar"),
        (lambda: value_and_grad(lambda x: x[0].sum())([X, np.arange(3)]), r"argument 0\[1\] is int64"),
        (lambda: value_and_grad(np.sum, 1)(X), "argnums is 1"),
        (lambda: value_and_grad(np.sum, "x"), "argnums is 'x'"),
        (lambda: value_and_grad(np.sum, has_aux=True)(X), "has_aux"),
        (lambda: jit(lambda x, config: x)(X, {"a": object()}), r"config\['a'\] is a object"),
        (lambda: jit(lambda x: x, static_argnums=0)([]), "x is a list"),
        (lambda: jit(lambda x: x)(X.astype(complex)), "x is complex128"),
        (lambda: jit(lambda x: x)(np.ma.masked_less(X, 0)), "x has masked"),
        (lambda: jit(np.sum, target="gpu"), "no target 'gpu'"),
        (lambda: jit(X), "give it a function"),
        (
            lambda: scan(lambda c, x: (c + np.ones(3), None), X, X),
            r"init is float32\[3\], but .* float64\[3\]",
        ),
        (lambda: scan(lambda c, x: ([c], None), X, X), "same nest"),
        (lambda: scan(lambda c, x: c, X, X), r"\(carry, y\)"),
        (lambda: scan(lambda c, x: (c, x), X, [X, X[:2]]), r"xs\[1\] has 2 steps"),
        (lambda: scan(lambda c, x: (c, x), X), "xs or length"),
        (lambda: scan(lambda c, x: (c, c), X, X, lengths=np.array([1, 4, 1])), "lengths is 4, outside 0..3"),
        (lambda: scan(lambda c, x: (c, x), X, X, lengths=np.ones(3, int)), "y needs them on its first axis"),
        (lambda: scan(lambda c, x: (c + 1 if c < 2 else c, x), 0, X), "np.where"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_traced_array_cannot_escape():
    kept = []
    jit(lambda x: kept.append(x) or x, target="numpy")(X)
    for use in (lambda: kept[0] * 2, lambda: jit(lambda x: x + kept[0])(X), lambda: nn.relu(kept[0])):
        with pytest.raises(InputError, match="outside the function"):
            use()


def test_results_are_the_callers_and_any_layout_is_read():
    both = jit(lambda x: (x, x, X, 3))
    for given in (X, X, X, np.repeat(X, 2)[::2], X.astype(">f4"), np.ma.array(X)):
        *arrays, number = both(given)
        assert_array_equal(arrays, [X] * 3)
        assert number == 3 and not any(
            np.shares_memory(x, other) for x in arrays[1:] for other in (X, arrays[0])
        )


@jit
def doubled(x):
    return 2 * x


def test_functions_can_be_copied_and_called_from_many_threads():
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    step = copy.deepcopy(jit(value_and_grad(np.mean)))
    with ThreadPoolExecutor(4) as pool:
        gradients = list(pool.map(lambda n: step(np.ones(n))[1], [*range(1, 9)] * 20))
    assert_allclose([x.sum() for x in gradients], 1)


def test_neither_onnx_nor_torch_is_imported():
    script = "import sys, cellfuse as c; c.nn.cumsum([1]); assert not {'onnx', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert {"jit", "nn", "scan", "value_and_grad"} <= set(dir(cellfuse))


@pytest.mark.parametrize("target", TARGETS)
def test_a_mask_selects_by_each_calls_own_data(target):
    step = jit(value_and_grad(lambda x: (x[x > 0] ** 2).sum()), target=target)
    for x in (X, -X, abs(X), -abs(X), X):
        value, gradient = step(x)
        assert value == (x[x > 0] ** 2).sum()
        assert_array_equal(gradient, 2 * np.maximum(x, 0))
    assert step.compilations == 2  # for some, and for none


def test_without_jit_python_may_branch_on_data():
    up, down = X * 5, X * 7
    step = value_and_grad(lambda x: (x * up).sum() if x.sum() > 0 else (x * x * down).sum())
    for x in (X, -X, 2 * X, -2 * X):
        assert_array_equal(step(x)[1], up if x.sum() > 0 else 2 * x * down)


def test_python_may_branch_on_a_number_that_has_a_gradient():
    step = jit(value_and_grad(lambda x: x * x if x > 0 else -x))
    assert [step(3.0), step(-2.0)] == [(9, 6), (2, -1)]


def test_what_special_methods_read_is_read_afresh():
    factors = [2]

    class Scale:
        def __init__(self):
            self.factor = factors[0]

    step = value_and_grad(lambda x: x.sum() * Scale().factor)
    for factors[0] in (2, 2, 3):
        assert step(X)[1][0] == factors[0]


ACROSS_ROWS = [
    lambda h: h[::-1],
    lambda h: np.roll(h, 1, 0),
    lambda h: h.cumsum(0),
    lambda h: np.pad(h, ((1, 0), (0, 0)))[:-1],
    lambda h: h - h.mean(0),
    lambda h: np.sort(h, 0),
    lambda h: h.cumsum(1),
]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("lengths", [[3, 1, 2], [2]])
def test_a_ragged_cell_may_look_across_rows_and_hold_any_op(target, lengths):
    xs, lengths = np.random.default_rng(0).standard_normal((3, len(lengths), 2)), np.array(lengths)

    def ragged(mix, xs):
        return scan(lambda h, x: (np.tanh(mix(h) + x), None), xs[0], xs, lengths=lengths)[0].sum()

    def unrolled(mix, xs):
        h = xs[0]
        for time, x in enumerate(xs):
            h = np.where(time < lengths[:, None], np.tanh(mix(h) + x), h)
        return h.sum()

    def each(loss):
        return lambda xs: [value_and_grad(loss, 1)(mix, xs)[1] for mix in ACROSS_ROWS]

    assert_allclose(jit(each(ragged), target=target)(xs), jit(each(unrolled), target="numpy")(xs), atol=1e-12)
