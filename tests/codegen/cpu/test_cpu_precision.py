"""Products with rounded operands: near the wide result, exact in what they promise, and row by row."""

from dataclasses import replace

import numpy as np
import pytest

from cellfuse.base.options import PRECISIONS, Options
from cellfuse.codegen import pipeline
from cellfuse.codegen.cpu.machine import AVX2, NEON
from cellfuse.ir import closure, ops
from cellfuse.ir.folding import const
from cellfuse.ir.graph import BFLOAT16, FLOAT32, all_nodes
from cellfuse.ir.interpreter import interpret
from cellfuse.ir.narrow import NarrowConv, NarrowDot
from cellfuse.ir.primitives import Window
from cellfuse.runtime.cpu.executable import CpuExecutable
from tests.support.native import FOUR_LANES, HOST, fenced, normal, trace

ERRORS = {"float16": 1e-3, "bfloat16": 8e-3, "int8": 4e-2}
MACHINES = [HOST, replace(AVX2, triple=HOST.triple) if HOST.has("avx2") else HOST, HOST, FOUR_LANES]
EVERYTHING = replace(AVX2, features=AVX2.features + ",+avx512vl,+avx512vnni,+avx512bf16")
DOT_PRODUCTS = replace(NEON, features="+neon,+dotprod")


def error(result, expected):
    return np.linalg.norm(np.float64(result) - expected) / np.linalg.norm(np.float64(expected))


def narrowed(graph):
    return {x.op.operands.name for x in all_nodes(graph) if isinstance(x.op, NarrowDot | NarrowConv)}


def chosen(function, arrays, precision, machine=EVERYTHING):
    return narrowed(pipeline.for_cpu(trace(function, arrays)[0], [], machine, None, precision).graph)


def check_rows(function, x, others, precision, seed):
    """Compares with the wide result, and then spoils every other row. Odd seeds make general code."""
    general, machine = seed % 2, MACHINES[seed // 2 % 4]
    axes = ["n" + "." * (x.ndim - 1), *("." * y.ndim for y in others)] if general else ()
    graph, scope = trace(function, [x, *others], axes)
    lowered = pipeline.for_cpu(graph, scope.symbols, machine, None, precision)
    executable = CpuExecutable(lowered.program, Options(1 + seed % 3 // 2), machine)

    def run(x):
        return executable.run([fenced(x), *others], dict.fromkeys(scope.symbols, len(x)))[0]

    result, sizes = run(x), dict.fromkeys(scope.symbols, len(x))
    (expected,) = interpret(graph, [x, *others], sizes)
    assert error(result, expected) < ERRORS[precision]
    for other in (EVERYTHING, DOT_PRODUCTS):
        rounded = pipeline.for_cpu(graph, scope.symbols, other, None, precision).graph
        assert error(interpret(rounded, [x, *others], sizes)[0], expected) < ERRORS[precision]
    for poison in (np.nan, np.int32(-1).view(np.float32), np.inf, 1e30):
        spoilt = x.copy()
        spoilt[1::2, 0] = poison
        after = run(spoilt)
        np.testing.assert_array_equal(after[::2], result[::2])
        assert not np.isnan(poison) or all(np.isnan(row).any() for row in after[1::2])
    if general:
        assert error(run(x[:1]), expected[:1]) < ERRORS[precision] * 1.5
    return executable


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("seed", range(8))
def test_products(precision, seed):
    rng = np.random.default_rng([seed, len(precision)])
    rows = 2 if precision == "float16" else int(rng.choice([2, 3, 37]))
    depth, width = int(rng.choice([129, 130, 259])), int(rng.choice([101, 131]))
    x = normal(rows, depth) * np.float32(10) ** rng.integers(-3, 4, (rows, 1)).astype(np.float32)
    w = normal(depth, width) * rng.uniform(0.01, 10, width).astype(np.float32)

    def product(x, *given):
        return (ops.maximum(x, 0) if seed % 3 else x) @ (given[0] if given else const(w))

    check_rows(product, x, [w] * (rows > 32), precision, seed)
    assert chosen(product, [x], precision) == {precision + " weights" * (precision == "float16")}


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
@pytest.mark.parametrize("seed", range(8))
def test_convolutions(precision, seed):
    rng = np.random.default_rng([seed, len(precision)])
    windows = [
        Window(*map(int, (rng.choice([1, 2, 3]), *rng.integers(1, 3, 2), *rng.integers(0, 3, 2))))
        for _ in range(1 + seed % 3 // 2)
    ]
    windows = [Window(1)] * (seed % 3 == 0) + windows
    channels, filters = int(rng.choice([17, 22, 35])), int(rng.choice([131, 150]))
    x, w = (
        normal(3, channels, *(7, 11)[-len(windows) :]),
        normal(filters, channels, *(x.size for x in windows)),
    )

    def convolve(x):
        return ops.conv(ops.maximum(x, 0) if seed % 4 == 1 else x, const(w), windows)

    check_rows(convolve, x, [], precision, seed)
    assert chosen(convolve, [x], precision, DOT_PRODUCTS if precision == "int8" else EVERYTHING) == {
        precision
    }


@pytest.mark.parametrize("seed", [0, 1, 4, 5])
def test_few_channels_and_a_long_window(seed):
    rng = np.random.default_rng(seed)
    windows = [
        Window(int(n), *map(int, [*rng.integers(1, 3, 2), *rng.integers(0, 4, 2)]))
        for n in rng.permutation([2, 7 + seed])
    ]
    x, w = normal(3, 1 + seed % 3, 25, 27), normal(21, 1 + seed % 3, *(x.size for x in windows))
    check_rows(lambda x: ops.conv(x, const(w), windows), x, [], "bfloat16", seed)
    assert chosen(lambda x: ops.conv(x, const(w), windows), [x], "int8") == {"bfloat16"}


@pytest.mark.parametrize("seed", [0, 1, 5])
def test_winograd_in_bfloat16(seed):
    x, w = normal(2, 21, 27, 36 + 4 * seed), const(normal(47, 36 + 4 * seed, 3, 3))

    def convolve(x):
        return ops.move_axis(
            ops.conv(ops.move_axis(x, 3, 1), w, [Window(3, 1, 1, 1, seed % 2 + 1)] * 2), 1, 3
        )

    source = check_rows(convolve, x, [], "bfloat16", seed).sources()["model.ll"]
    assert ("dpbf16ps" in source) == HOST.multiplies_pairs


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
@pytest.mark.parametrize("seed", range(4))
def test_cells_whose_weights_are_inputs(precision, seed):
    def cell(x, w):
        def step(state, now):
            h = ops.tanh(now[0] + state[0] @ w)
            return [h], [h]

        _, (ys,) = closure.scan(step, [ops.index_axis(x, 1, 0)], [ops.move_axis(x, 1, 0)])
        return ops.move_axis(ys, 0, 1)

    x, w = normal(3, 40, 67), normal(67, 67) / 16
    check_rows(cell, x, [w], precision, seed)
    graph = pipeline.for_cpu(trace(cell, [x, w])[0], [], EVERYTHING, None, precision).graph
    (body,) = (body for node in graph.nodes for body in node.op.bodies)
    (product,) = (node for node in body.nodes if isinstance(node.op, NarrowDot))
    assert product.inputs[1] in body.parameters


def test_a_sum_of_varying_length_with_the_weights_on_the_left():
    def product(a, b):
        return ops.dot(a, [0, 1], b, [0, 2], [1, 2]), const(normal(40, 33)) @ ops.transpose(a, (1, 0))

    graph, scope = trace(product, [normal(51, 33), normal(51, 35)], ["n.", "n."])
    lowered = pipeline.for_cpu(graph, scope.symbols, HOST, None, "bfloat16")
    executable = CpuExecutable(lowered.program, Options(1))
    for n in (51, 1, 2, 300):
        arrays, sizes = [fenced(normal(n, 33)), fenced(normal(n, 35))], {scope.symbols[0]: n}
        assert all(guard.holds(sizes) for guard in scope.guards)
        for result, expected in zip(
            executable.run(arrays, sizes), interpret(graph, arrays, sizes), strict=True
        ):
            assert error(result, expected) < ERRORS["bfloat16"]


W = normal(256, 128)
WAVES = np.cos(np.outer(np.arange(256), np.arange(128)) * np.pi / 128) * np.hanning(256)[:, None]
LEFT_WIDE = {
    "too large for float16": ("float16", np.where(W > 3, 1e5, W)),
    "too small for float16": ("float16", W * np.where(np.arange(128) == 5, 1e-9, 1)),
    "too large for bfloat16": ("bfloat16", np.where(W > 3, np.finfo(np.float32).max, W)),
    "not finite": ("int8", np.where(W > 3, np.inf, W)),
    "a Fourier basis": ("bfloat16", WAVES),
    "mel filters": ("int8", np.maximum(3 - abs(np.arange(256)[:, None] - 2 * np.arange(128)), 0)),
    "tiny": ("int8", W[:, :8]),
}


@pytest.mark.parametrize("name", LEFT_WIDE)
def test_what_is_left_wide(name):
    precision, weights = LEFT_WIDE[name]
    assert chosen(lambda x: x @ const(W), [normal(1, 256)], precision)
    instead = {"bfloat16"} if name == "mel filters" else set()
    assert chosen(lambda x: x @ const(weights, FLOAT32), [normal(1, 256)], precision) == instead


def test_a_product_that_is_cast_to_integers_is_left_wide():
    assert chosen(lambda x: x @ const(W), [normal(1, 256)], "int8")
    assert not chosen(lambda x: ops.cast(x @ const(W), np.dtype(np.int64)), [normal(1, 256)], "int8")


def test_without_a_precision_only_bfloat16_operands_are_multiplied_as_such():
    x, w = normal(9, 256), W.astype(BFLOAT16).astype(FLOAT32)
    assert chosen(lambda x: ops.cast(x, FLOAT32) @ const(w), [x.astype(BFLOAT16)], None) == {"bfloat16"}
    assert not chosen(lambda x: ops.cast(x, FLOAT32) @ const(W), [x.astype(BFLOAT16)], None)
    assert not chosen(lambda x: x @ const(w), [x], None)


@pytest.mark.parametrize("size", [0, 1e-37, 1e-20, 1e35])
def test_rows_of_any_size_in_bytes(size):
    graph, _ = trace(lambda x: x @ const(W), [x := normal(3, 256) * np.float32(size)])
    (result,) = CpuExecutable(pipeline.for_cpu(graph, [], HOST, None, "int8").program, Options(1)).run(
        [x], {}
    )
    np.testing.assert_allclose(result, x @ W, atol=max(size, 1e-34))
