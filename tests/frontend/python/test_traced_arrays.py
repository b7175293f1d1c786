"""A traced function gives what NumPy gives for the same function, in value, shape and type."""
# One line of NumPy is one case.
# ruff: noqa: E501

import numpy as np
import pytest

import cellfuse
from cellfuse import InputError, UnsupportedError
from cellfuse.frontend.python import trees
from tests.support.targets import COMPILED_TARGETS

PLAIN = np.arange(3, dtype=np.float32)

# x is float32 [a, b, 3], n is int32 of the same shape, and k is int64 [4] within -2..1.
ARITHMETIC = [
    "x + 1, 1 - x, x * x, 2 / (x + 9), -x, +x, abs(x), x ** 2, 2 ** x, abs(x) ** 0.5, (x + 9) ** -0.5, x ** -1",
    "x // 0.7, x % 0.7, x % -0.7, n // 3, n // -3, n % 3, n % -3, 7 % (abs(n) + 1), np.fmod(n, 3), n ** 2, n / 2",
    "x + n, x + PLAIN, PLAIN * x, x * np.float64(2), x + [1, 2, 3], n + 0.5, n + np.int8(1), n * True, x - k[0]",
    "x < 0, 0 <= x, x > n, n >= 1, n == 1, x != x, PLAIN < x, n.astype(np.uint8) == -1, (x > 0) < (n > 0)",
    "(x > 0) & (n > 0), ~(x > 0), n | 3, n ^ n, ~n, n << 2, n >> 1, (x > 0) + (n > 0), (x > 0) * 2.0",
    "np.exp(x), np.expm1(x), np.log(x + 9), np.log1p(x + 9), np.log2(x + 9), np.log10(x + 9), np.exp2(x)",
    "np.tanh(x), np.sin(x), np.cos(n), np.arctan(x), np.sqrt(abs(n)), np.square(x), np.logaddexp(x, 1)",
    "np.floor(x), np.ceil(x), np.rint(x), np.trunc(x), np.floor(n), np.sign(x), np.sign(n), x.round(), n.round()",
    "np.maximum(x, 0), np.minimum(n, x), np.clip(x, -1, 1), x.clip(max=0), np.where(n, x, 0), np.where(x > 0, 1, 2.5)",
    "np.isnan(x), np.isfinite(x), np.isinf(x), np.logical_and(x, n), np.logical_not(n), np.reciprocal(x + 9)",
    "x.astype(np.float16) * 2, x.astype(np.float16).sum(0), x.astype(int), n.astype(bool), x.copy()",
    "x / x.shape[0], x * x.size ** -0.5, x / np.sqrt(x.shape[1]), x + (x.shape[0] // 2), x + x.ndim",
]
REDUCTIONS = [
    "x.sum(), x.sum(0), x.sum(axis=(0, -1), keepdims=True), n.sum(1), (x > 0).sum(), x.sum(dtype=float), np.sum(x, ())",
    "x.mean(), np.mean(x, 1, keepdims=True), n.mean(-1), (x > 0).mean(), x.prod(2), x.var(0), x.std(-1, ddof=1)",
    "x.max(), np.min(x, 1), n.max(0, keepdims=True), (x > 0).any(1), np.all(n, 0), (x > 0).max(2)",
    "x.argmax(), x.argmin(1), np.argmax(x, keepdims=True), np.argsort(x), np.sort(x, 0), np.sort(x, None)",
    "x.cumsum(), np.cumsum(n, 1), x.cumprod(-1), np.diff(x), np.diff(x, 2, axis=2), np.linalg.norm(x)",
    "np.linalg.norm(x, axis=1, keepdims=True), np.linalg.norm(x[0, 0], 1), np.linalg.norm(x, np.inf, 2)",
    "x @ PLAIN, PLAIN @ x.mT, x @ x.mT, x[0] @ x[0].T, x.dot(PLAIN), np.dot(x, x.mT), np.dot(2, x), np.outer(k, x[0])",
    "np.einsum('abc,adc->bd', x, x), np.einsum('...c,c', x, PLAIN), np.tensordot(x, x, ([0, 2], [0, 2])), np.tensordot(x, PLAIN, 1)",
]
SHAPES = [
    "x.reshape(-1, 3), x.reshape((x.shape[1], -1)), np.reshape(x, -1), x.ravel(), x.flatten(), x.T, x.transpose(1, 0, 2)",
    "x.transpose((2, 0, -2)), x.swapaxes(0, 2), np.moveaxis(x, 0, -1), np.moveaxis(x, (0, 1), (2, 0)), x[:1].squeeze(0)",
    "np.expand_dims(x, (0, -1)), np.broadcast_to(x[0], x.shape), np.flip(x), np.flip(x, 1), np.roll(x, 2, 0), np.roll(x, -1)",
    "np.tile(x, 2), np.tile(k, (2, 1)), x.repeat(2, 1), np.repeat(k, 3), np.tril(x), np.triu(x, 1)",
    "np.pad(x, 1), np.pad(x[0], ((0, 2), (1, 0)), constant_values=3), np.pad(k, (1, 2), 'edge'), np.pad(k, 2, mode='reflect')",
    "np.concatenate([x, n], -1), np.concatenate((x[0, 0], PLAIN)), np.concatenate([x, x], None), np.stack([x, x], 1)",
    "np.hstack([k, k]), np.hstack([x, x]), np.vstack([k, k]), np.split(x, 3, -1), np.split(x, [1, 2]), np.unstack(x, axis=2)",
    "np.zeros_like(x), np.ones_like(n, float), np.full_like(x, 2), np.zeros_like(x, shape=(x.shape[0], 2))",
    "np.zeros(x.shape, like=x), np.full((x.shape[1],), 3, like=x), np.arange(x.shape[0], like=x), np.arange(9, 2, -3, like=x)",
    "np.array_split(x, 3), np.hsplit(x[0], 3), np.diag(x[0]), np.diag(k), np.inner(x, PLAIN), np.vdot(x, x), np.sum(x, out=None)",
    "x + round(x.shape[0] / 3), x + divmod(x.shape[1], 2)[1], x + len(f'{x.size:d}'), x.astype(np.result_type(x, n))",
    "x * np.ones(x.shape, np.float32), np.arange(x.shape[1]), [row.sum() for row in x], x / len(x)",
]
INDEXING = [
    "x[0], x[-1], x[1, -2], x[..., 0], x[:, None], x[None, ..., None], x[np.int64(1)], x[()], x[x.shape[0] - 1]",
    "x[1:], x[:-1], x[::2], x[::-1], x[-2:], x[5:1:-2], x[-99:99], x[-99::-1], x[3:1], x[:, : x.shape[1] // 2], x[:-99:-1]",
    "x[k], x[:, k], x[k, k], x[k, :, k], x[0, :, k], x[:, k, 0], x[..., k[:, None], k], x[k[0]], x[[1, 0]], x[k, None, k]",
    "x[..., PLAIN > 0], x[:, :, [True, False, True]], x[[]], x[k[0], 1:, k[1]], x[np.arange(2), [1, 0]]",
    "x[x > 0], x[x > 99], x[n[..., 0] > 0], x[:, n[0, :, 0] > 0, 1:], x[n > 0] * n[n > 0], x[n > 0].mean()",
    "np.take(x, k), x.take(k, 1), np.asarray(PLAIN, like=k)[k], np.take_along_axis(x, np.argsort(x), -1), np.take_along_axis(x, k[None, :, None], 1)",
]
EXPRESSIONS = [*ARITHMETIC, *REDUCTIONS, *SHAPES, *INDEXING]


def arguments(*shape):
    random = np.random.default_rng(0)
    return (
        random.standard_normal((*shape, 3), np.float32),
        random.integers(-5, 6, (*shape, 3), np.int32),
        np.array([1, -2, 0, 1]),
    )


def function_of(expression):
    return eval(f"lambda x, n, k: ({expression})")


def assert_alike(actual, expected):
    (actual, structure), (expected, wanted) = trees.flatten(actual), trees.flatten(expected)
    assert structure == wanted
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        tolerance = 2e-3 if ours.dtype == np.float16 else 1e-5
        np.testing.assert_allclose(
            ours, theirs, tolerance, tolerance, strict=True, err_msg=f"result {position}"
        )


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_fixed_and_symbolic_shapes_follow_numpy(expression):
    function = function_of(expression)
    compiled = cellfuse.jit(function, target="numpy")
    for shape in [(4, 2), (5, 6), (2, 3), (7, 7)]:
        assert_alike(compiled(*arguments(*shape)), function(*arguments(*shape)))


@pytest.mark.parametrize("target", COMPILED_TARGETS)
def test_compiled_code_follows_numpy(target):
    function = function_of(", ".join([*ARITHMETIC[1:5], *REDUCTIONS[:2], *INDEXING[:3]]))
    assert_alike(cellfuse.jit(function, target=target)(*arguments(4, 5)), function(*arguments(4, 5)))


def test_at_gives_a_changed_copy():
    x, _, k = arguments(4, 2)
    assigned, added = x.copy(), x.copy()
    assigned[1:, 0] = PLAIN
    np.add.at(added, k, 1)
    assert_alike(cellfuse.jit(lambda x, k: (x.at[1:, 0].set(PLAIN), x.at[k].add(1)))(x, k), (assigned, added))


def _assigning(x, n, k):
    x[0] = 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("x + k", r"do not broadcast.* x float32\[4, 2, 3\]"),
        ("x[4]", "index 4 is outside an axis of 4"),
        ("x[k * 9]", "an index is"),
        (lambda x, n, k: cellfuse.scan(lambda c, row: (c, row[row > 0]), 0, x), "np.where"),
        ("x[k > 0, k > 0]", "mask of"),
        ("x[0, 0, 0, 0]", "too many"),
        ("x[0.5]", "0.5 is no index"),
        ("x[PLAIN > 0]", "mask of"),
        ("x & 1", "bitwise_and does not take"),
        ("x if x.sum() > 0 else n", "np.where"),
        ("float(x.sum())", "no contents"),
        ("range(k[0])", "no contents"),
        ("np.array([x, x])", "np.stack"),
        ("PLAIN[k]", "like=ids"),
        ("np.add(PLAIN, x[0, 0], out=PLAIN)", "a = a \\+ b"),
        ("object()", "returns a object"),
        (_assigning, r"\.at\["),
    ],
)
def test_what_cannot_be_traced_says_what_to_write(function, message):
    with pytest.raises(InputError, match=message):
        cellfuse.jit(function if callable(function) else function_of(function), target="numpy")(
            *arguments(4, 2)
        )


def test_an_unknown_numpy_function_is_named():
    with pytest.raises(UnsupportedError, match=r"np\.median"):
        cellfuse.jit(np.median)(PLAIN)
