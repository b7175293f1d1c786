"""`x += y` in a traced function does what NumPy does, or is refused."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cases.n_step import stack
from cellfuse import InputError, jit, nn, scan, value_and_grad


def descend(params, grads):
    for p, g in zip(params, grads, strict=True):
        p -= 0.5 * g
    return params


def test_parameters_are_updated_in_the_results_alone():
    params, grads = [np.ones(2, np.float32), np.array(3.0)], [np.full(2, 2.0), np.array(2.0)]
    updated = jit(descend)(params, grads)
    assert_array_equal(updated[0], np.zeros(2, np.float32), strict=True)
    assert updated[1] == 2
    assert (params[0].tolist(), params[1]) == ([1, 1], 3)


def function_of(lines):
    scope = {"np": np, "copy": copy}
    exec("def f(x):\n    " + lines.replace("; ", "\n    "), scope)
    return scope["f"]


@pytest.mark.parametrize(
    "lines",
    [
        "a = x; a += 1; return a + x",
        "a = x.copy(); a += 1; return a, x",
        "a = copy.deepcopy([x]); a[0] *= 2; return a, x",
        "a = x.flatten(); a += 1; return a, x",
        "a = x[[1, 0]]; a += 1; return a, x",
        "a = x.astype(np.float32); a += 1; return a, x",
        "a = x.sum(); b = a; b += 1; return a, b",
        "a = x[0, 0]; x += 1; return a, x",
        "a = x[0]; a += x[1]; a += x[2]; return a",
        "x *= np.full(4, 0.5); x **= 2; x //= 2; return x",
        "g = x * 2; i, f = np.split(g, 2, 1); f += 1; return i * f",
        "g = x * 2; f = g[:, 2:]; f += 1; return g[:, :2] * f",
        "m = x > 2; m &= x < 9; m |= x == 0; return m",
        "x += 1; y = x.T; return y, x[::2]",
    ],
)
def test_updates_follow_numpy(lines):
    function = function_of(lines)
    compiled = jit(function, target="numpy")
    for rows in (3, 4, 5):
        x = np.arange(rows * 4, dtype=np.float32).reshape(rows, 4)
        for ours, theirs in zip(compiled(x), function(x.copy()), strict=True):
            assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("row = x[0]; row += 1; return x", "view of the same"),
        ("row = x[0]; x += 1; return x, row", "view of the same"),
        ("flat = x.reshape(-1); flat *= 2; return flat, x.T", "view of the same"),
        ("row = x[0]; row += 1; return row, x[0, 1]", "view of the same"),
        ("a, b = x[:2], x[-2:]; a += 1; return a, b", "view of the same"),
        ("for row in x: row -= 1; return x", "view of the same"),
        ("x -= 1", "never written"),
        ("loss = x.sum(); x -= 1; return loss", "never written"),
        ("n = x.astype(int); n += 0.5; return n", "cannot store float64"),
        ("a = x[0] * 1; a += x; return a", r"cannot store float32\[3, 4\]"),
    ],
)
def test_what_cannot_be_followed_is_refused(lines, message):
    with pytest.raises(InputError, match=message):
        jit(function_of(lines), target="numpy")(np.ones((3, 4), np.float32))


def test_an_update_of_a_nest_must_be_returned():
    def update(weights):
        weights["w"] = weights["w"] - 1

    for function in (update, lambda weights: (jit(update)(weights), weights)):
        with pytest.raises(InputError, match="never written"):
            jit(function)({"w": np.ones(2)})


def test_a_transform_inside_a_function_leaves_its_callers_arrays_alone():
    def doubled(x):
        x *= 2
        return x.sum()

    def step(h, x):
        h += x
        return h, None

    results = jit(lambda x: (jit(doubled)(x), value_and_grad(doubled)(x)[1], scan(step, x, x)[0], x))(
        np.ones(2)
    )
    assert [x.tolist() for x in results] == [4, [2, 2], [3, 3], [1, 1]]


def test_a_scan_cannot_update_what_lies_outside_it():
    def count(xs):
        total = xs * 0

        def step(carry, x):
            part = total
            part += 1
            return carry, x

        return scan(step, 0, xs)[1], total

    with pytest.raises(InputError, match="carry"):
        jit(count)(np.ones(3))


def test_an_update_of_a_step_is_not_lost():
    case = stack("gru", [2, 1])

    def shifted(*arguments):
        ys = nn.n_step_gru(1, *arguments)[1]
        for y in ys:
            y += 1
        return ys

    with pytest.raises(InputError, match="view of the same"):
        jit(shifted, target="numpy")(*case.arguments)
