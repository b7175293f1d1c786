"""Products of bytes, which must be exact whichever instructions compute them."""

from dataclasses import replace

import numpy as np
import pytest

import cellfuse
from cellfuse.codegen import pipeline
from cellfuse.codegen.cpu.machine import AVX2, NEON
from cellfuse.frontend.operators.quantised import integer_matmul
from cellfuse.ir import ops
from cellfuse.ir.folding import const
from cellfuse.ir.graph import FLOAT32, INT32
from cellfuse.ir.interpreter import interpret
from cellfuse.ir.primitives import Window
from tests.support import assert_matches, make_model, node
from tests.support.native import HOST, check, trace

AVX_VNNI = replace(AVX2, triple=HOST.triple, features=AVX2.features + ",+avxvnni")
MACHINES = [HOST, AVX_VNNI] if HOST.has("avxvnni") else [HOST]


def drawn(rng, dtype, *shape):
    """Half are the extremes, at which other instructions saturate."""
    limits = np.iinfo(dtype)
    return rng.integers(limits.min - 128, limits.max + 128, shape).clip(limits.min, limits.max).astype(dtype)


def uses_bytes(executable):
    return "vpdpbusd" in executable.sources()["model.ll"]


@pytest.mark.parametrize("seed", range(24))
def test_any_sizes_signs_and_zero_points(seed):
    rng, machine = np.random.default_rng(seed), MACHINES[seed % len(MACHINES)]
    left, right = (rng.choice([np.uint8, np.int8]) for _ in range(2))
    depth, width = int(rng.choice([16, 17, 30, 67, 256])), int(rng.choice([1, 2, 3, 8, 21, 100]))
    weights = drawn(rng, right, depth, width)
    weight_zero = [None, drawn(rng, right), drawn(rng, right, width)][seed % 3]
    has_zero, is_turned = seed % 4 > 0, seed % 5 == 0

    def product(x, zero):
        x = ops.transpose(x, (1, 0, 2)) if is_turned else x
        zeros = zero if has_zero else None, None if weight_zero is None else const(weight_zero)
        return integer_matmul(x, const(weights), *zeros)

    calls = [[drawn(rng, left, 2, rows, depth), np.asarray(drawn(rng, left))] for rows in (7, 1, 50)]
    general = seed % 8 < 4
    executable = check(product, *calls[: 3 if general else 1], axes=[".n.", ""] * general, machine=machine)
    assert uses_bytes(executable) == machine.multiplies_bytes
    graph, _ = trace(product, calls[0])
    assert_matches(
        interpret(pipeline.for_cpu(graph, [], AVX_VNNI).graph, calls[0], {}), interpret(graph, calls[0], {})
    )


RNG = np.random.default_rng(0)
X, WHOLE = drawn(RNG, np.uint8, 5, 40), drawn(RNG, np.int8, 40, 9).astype(np.float32)
OTHERS = {
    "whole floats": (True, lambda x: (ops.cast(x, FLOAT32) - 7) @ const(WHOLE + 100)),
    "fractions": (False, lambda x: ops.cast(x, FLOAT32) @ const(WHOLE + 0.5)),
    "a fractional zero": (False, lambda x: (ops.cast(x, FLOAT32) - 0.5) @ const(WHOLE)),
    "nine bits": (False, lambda x: ops.cast(x, FLOAT32) @ const(WHOLE + np.sign(WHOLE))),
    "NaN": (False, lambda x: ops.cast(x, FLOAT32) @ const(np.where(WHOLE == 127, np.nan, WHOLE))),
    "a zero for each term": (
        False,
        lambda x: integer_matmul(x, const(WHOLE.astype(np.int8)), ops.slice_axis(x, 0, 0, 1)),
    ),
    "wider levels": (False, lambda x: (ops.cast(x, INT32) * 2) @ const(WHOLE.astype(INT32))),
}


@pytest.mark.parametrize("name", OTHERS)
def test_only_what_fits_a_byte_is_taken_for_one(name):
    fits, function = OTHERS[name]
    assert uses_bytes(check(function, [X], tolerance=0)) == (fits and HOST.multiplies_bytes)


@pytest.mark.parametrize("seed", range(8))
def test_convolutions_with_any_padding_signs_and_zero_points(seed):
    rng, machine = np.random.default_rng(seed), MACHINES[seed % len(MACHINES)]
    left, right = (rng.choice([np.uint8, np.int8]) for _ in range(2))
    channels, filters = int(rng.choice([16, 19, 34])), int(rng.choice([1, 5, 21]))
    weights = const(drawn(rng, right, filters, channels, 3, 1 + seed % 2))
    weight_zero = const(drawn(rng, right, filters)) if seed % 3 else None
    windows = [
        Window(n, *map(int, [*rng.integers(1, 3, 2), *rng.integers(0, 3, 2)])) for n in weights.shape[2:]
    ]

    def convolve(x, zero):
        centred = ops.cast(weights, INT32)
        if weight_zero:
            centred = centred - ops.reshape(ops.cast(weight_zero, INT32), (filters, 1, 1, 1))
        return ops.conv(ops.cast(x, INT32) - ops.cast(zero, INT32), centred, windows)

    call = [drawn(rng, left, 2, channels, 7, 9), np.asarray(drawn(rng, left))]
    assert uses_bytes(check(convolve, call, machine=machine)) == machine.multiplies_bytes
    graph, _ = trace(convolve, call)
    on_arm = pipeline.for_cpu(graph, [], replace(NEON, features="+neon,+dotprod")).graph
    assert_matches(interpret(on_arm, call, {}), interpret(graph, call, {}))


@pytest.mark.parametrize("seed", range(8))
def test_operands_from_dequantize_linear(seed):
    rng, is_conv, by_channel = np.random.default_rng(seed), seed % 2, seed % 4 > 1
    left, right = (rng.choice([np.uint8, np.int8]) for _ in range(2))
    each = [21] * by_channel
    weights = {
        "w": drawn(rng, right, *((21, 35, 3) if is_conv else (131, 21))),
        "ws": np.asarray(rng.uniform(0.001, 0.01, each), np.float32),
        "wz": np.asarray(rng.integers(0, 100, each) * (right == np.uint8), right),
        "xs": np.float32(0.03),
        "xz": np.asarray(drawn(rng, left)),
    }
    nodes = [
        node("DequantizeLinear", "x xs xz", "a"),
        node("DequantizeLinear", "w ws wz", "b", axis=1 - is_conv),
        node("Conv", "a b", "y", pads=[2, 1]) if is_conv else node("MatMul", "a b", "y"),
    ]
    feed = {"x": drawn(rng, left, 2, 35, 131)}
    source = make_model(nodes, feed, ["y"], weights)
    model = cellfuse.compile(source, "cpu")
    assert_matches(model(feed), cellfuse.compile(source, "numpy")(feed))
    assert ("vpdpbusd" in model.sources("cpu")["model.ll"]) == HOST.has_vnni


def test_a_zero_point_that_is_no_level_does_not_become_padding():
    weights = const(drawn(RNG, np.int8, 5, 20, 3).astype(INT32))
    x = drawn(RNG, np.uint8, 1, 20, 9)
    check(lambda x: ops.conv(ops.cast(x, INT32) - -5, weights, [Window(3, before=1)]), [x])
