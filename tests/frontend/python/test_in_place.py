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
    scope = {"np": np, "copy": copy, "nn": nn}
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
        ("a = nn.stop_gradient(x); a += 1; return a, x", "view of the same"),
        ("x -= 1", "never written"),
        ("loss = x.sum(); x -= 1; return loss", "never written"),
        ("n = x.astype(int); n += 0.5; return n", "cannot store float64"),
        ("a = x[0] * 1; a += x; return a", r"cannot store float32\[3, 4\]"),
    ],
)
def test_what_cannot_be_followed_is_refused(lines, message):
    with pytest.raises(InputError, match=message):
        jit(function_of(lines), target="numpy")(np.ones((3, 4), np.float32))


@pytest.mark.parametrize(
    "lines",
    [
        "x['h'] = x['h'] + 1",
        "x['h'] = x['h'] + 1; return x['h'] * 2",
        "return x['h'] * x.pop('scale')",
        "x['past'].append(x['h'] * 2); return x['h']",
        "x['scale'] += 1; return x['h'].sum()",
    ],
)
@pytest.mark.parametrize("wrap", [jit, lambda f: lambda x: value_and_grad(lambda w, x: f(x))(1.0, x)])
def test_a_changed_container_must_be_returned(lines, wrap):
    with pytest.raises(InputError, match=r"never written|float scalar"):
        wrap(function_of(lines))({"h": np.ones(()), "scale": 2.0, "past": []})


def test_a_changed_container_may_be_returned():
    for returned in ("x", "dict(x)"):
        function = jit(function_of(f"x['h'] = x['h'] + x.pop('by'); return {returned}"), target="numpy")
        assert function({"h": 1.0, "by": 2.0}) == {"h": 3}
    advance = jit(function_of("x['h'] = x['h'] + 1; return x['h'] * 2"))
    assert jit(lambda state: (advance(state), state["h"]), target="numpy")({"h": 1.0}) == (4, 2)


def test_a_nested_function_changes_its_arguments_as_in_python():
    def advance(w, state, x):
        state["h"] = state["h"] + w * x
        x *= 2
        return (state["h"] * w).sum()

    def outer(w, x):
        state, x = {"h": x}, x * 1
        jit(advance)(w, state, x)
        return value_and_grad(advance)(w, state, x)[1], state["h"], x

    assert [x.tolist() for x in jit(outer, target="numpy")(np.full(1, 3.0), np.ones(1))] == [[16], [10], [4]]


def test_differentiated_arguments_and_carries_are_copies():
    def doubled(x):
        x *= 2
        return x.sum()

    def step(h, x):
        h += x
        return h, None

    results = jit(lambda x: (value_and_grad(doubled)(x)[1], scan(step, x, x)[0], x))(np.ones(2))
    assert [x.tolist() for x in results] == [[2, 2], [3, 3], [1, 1]]


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_tied_arguments_are_not_updated_apart(library):
    flat, update = pytest.importorskip(library).ones(6), jit(descend, target="numpy")
    grads = [flat[4:], flat[4:]]
    for _ in range(3):
        assert [x.tolist() for x in update([flat[:4:2], flat[1:4:2]], grads)] == [[0.5, 0.5]] * 2
    for params in ([flat[:2]] * 2, [flat[:2], flat[1:3]], [flat[:2], flat[4:]]):
        with pytest.raises(InputError, match="share their elements"):
            update(params, grads)
    with pytest.raises(InputError, match="view of the same"):
        jit(lambda w: value_and_grad(lambda ws: sum(descend(ws, [1, 1])).sum())([w, w]))(flat)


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
