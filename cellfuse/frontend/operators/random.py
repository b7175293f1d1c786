"""Random operators. `frontend/onnx/seeding.py` gives each node one more input, which has its `seeds`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cellfuse.errors import ModelError, UnsupportedError
from cellfuse.frontend.operators.pointwise import as_one_number
from cellfuse.frontend.table import OWN_DOMAIN, DType, Int, lowering
from cellfuse.ir import ops, random
from cellfuse.ir.folding import as_scalar, const
from cellfuse.ir.graph import BOOL, FLOAT32, FLOAT64, HALVES, INT32, INT64, Operand, Value, is_float
from cellfuse.ir.primitives import require
from cellfuse.ir.random import UINT64


@lowering("SeedsOfStep", domain=OWN_DOMAIN, keeps_halves=True)
def seeds_of_step(seeds: Value, number: Value) -> Value:
    return random.derived(seeds, ops.cast(as_one_number(number, "the step"), UINT64))


@lowering("SeedsOfNode", domain=OWN_DOMAIN, keeps_halves=True)
def seeds_of_node(seeds: Value, *, number: int) -> Value:
    """Changes only the first seed. So nodes whose own seeds are equal draw alike, as in onnxruntime."""
    return ops.where(const([True, False], BOOL), random.derived(seeds, number), seeds)


def _seed(seeds: Value | None, own: float | None) -> Value:
    if seeds is None:
        raise UnsupportedError(
            "it draws random numbers inside a SequenceMap, a Scan of opset 8 or a function's attribute. "
            "Fix: export that part as a Loop"
        )
    if own is None:
        return ops.index_axis(seeds, 0, 0)
    word = own % 2**64 if isinstance(own, int) else int(np.float64(own).view(UINT64))
    return random.derived(ops.index_axis(seeds, 0, 1), word)


def _computed_in(dtype: np.dtype) -> np.dtype:
    if not is_float(dtype):
        raise ModelError(f"it cannot draw numbers of type {dtype}")
    return FLOAT32 if dtype in HALVES else dtype


def _shape(shape: Sequence[Any]) -> tuple[Any, ...]:
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise ModelError(f"its shape {list(shape)} has a negative size")
    return tuple(shape)


@lowering("RandomNormal", keeps_halves=True)
def random_normal(
    seeds: Value | None = None,
    *,
    shape: Sequence[Any],
    dtype: DType = FLOAT32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    draws = random.normal(_shape(shape), _computed_in(dtype), _seed(seeds, seed))
    return ops.cast(draws * scale + mean, dtype)


@lowering("RandomUniform", keeps_halves=True)
def random_uniform(
    seeds: Value | None = None,
    *,
    shape: Sequence[Any],
    dtype: DType = FLOAT32,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    if not -math.inf < low <= high < math.inf:
        raise ModelError(f"it cannot draw from {low} up to {high}")
    wide = _computed_in(dtype)
    draws = random.uniform(_shape(shape), wide, _seed(seeds, seed))
    half = draws * (high / 2 - low / 2)  # since the whole range may overflow
    last = np.nextafter(np.array(high, dtype), np.array(low, dtype))  # rounding must not reach `high`
    return ops.cast(ops.minimum(half + low + half, float(last)), dtype)


@lowering("RandomNormalLike", keeps_halves=True, passes_to=random_normal)
def random_normal_like(x: Value, seeds: Value | None = None, **attributes: Any) -> Value:
    return random_normal(seeds, shape=x.shape, **{"dtype": x.dtype, **attributes})


@lowering("RandomUniformLike", keeps_halves=True, passes_to=random_uniform)
def random_uniform_like(x: Value, seeds: Value | None = None, **attributes: Any) -> Value:
    return random_uniform(seeds, shape=x.shape, **{"dtype": x.dtype, **attributes})


@lowering("Bernoulli", keeps_halves=True)
def bernoulli(
    p: Value, seeds: Value | None = None, *, dtype: DType | None = None, seed: float | None = None
) -> Value:
    draws = ops.cast(random.bits(p.shape, _seed(seeds, seed)), FLOAT64)
    return ops.cast(draws < ops.cast(p, FLOAT64) * float(2**32), dtype or p.dtype)


@lowering("Multinomial", keeps_halves=True)
def multinomial(
    logits: Value,
    seeds: Value | None = None,
    *,
    dtype: DType = INT32,
    sample_size: int = 1,
    seed: float | None = None,
) -> Value:
    """Sums in float64, so that the rounding of a target does not decide which class is drawn."""
    if dtype not in (INT32, INT64) or sample_size < 1:
        raise ModelError(f"it cannot draw {sample_size} classes of type {dtype}")
    require(logits.rank == 2 and logits.shape[1] != 0, f"{logits.type} is not rows of one or more classes")
    logits, (rows, classes) = ops.stop_gradient(ops.cast(logits, FLOAT64)), logits.shape
    ends = ops.cumulative("add", ops.exp(logits - ops.max(logits, 1, keepdims=True)), 1)
    total = ops.slice_axis(ends, 1, classes - 1, 1)
    points = random.uniform((rows, sample_size), FLOAT64, _seed(seeds, seed)) * total
    passed = ops.unsqueeze(ops.slice_axis(ends, 1, 0, classes - 1), 1) <= ops.unsqueeze(points, 2)
    return ops.sum(ops.cast(passed, dtype), 2)


@lowering("Dropout", keeps_halves=True)
def dropout(
    x: Value,
    ratio: Operand | None = None,
    training_mode: Int | None = None,
    seeds: Value | None = None,
    *,
    seed: int | None = None,
) -> Sequence[Value]:
    if not training_mode or (isinstance(ratio, Value) and as_scalar(ratio) == 0):
        return [x, ops.full(x.shape, True, BOOL)]
    ratio = as_one_number(
        ops.cast(ops.scalar(0.5 if ratio is None else ratio, FLOAT64), FLOAT64), "the ratio"
    )
    whole = ops.cast(ops.where(ops.absolute(ratio) < 1e9, ops.floor(ratio), 1e9), INT64)
    zero = ops.bounded(whole, 0, 0, "the whole part of the ratio", "give a ratio from 0 to under 1")
    ratio = ops.stop_gradient(ratio) + ops.cast(zero, FLOAT64)
    draws = random.bits(x.shape, _seed(seeds, seed))
    y, kept = random.dropped(ops.cast(x, _computed_in(x.dtype)), ratio, draws)
    return [ops.cast(y, x.dtype), kept]
