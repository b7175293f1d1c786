"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from cellfuse.errors import ModelError
from cellfuse.frontend.table import DType, lowering
from cellfuse.ir import ops, scope
from cellfuse.ir.graph import FLOAT32, Operand, Value
from cellfuse.ir.primitives import Window, require


def per_channel(values: Value, x: Value) -> Value:
    """One value for each channel of `x`, shaped to broadcast against it."""
    fits = x.rank >= 2 and scope.same_shape(values.shape, x.shape[1:2])
    require(fits, f"{values.type} is not one value for each channel of {x.type}")
    return ops.reshape(values, (x.shape[1], *[1] * (x.rank - 2)))


def standardise(x: Value, axes: Sequence[int], epsilon: Operand) -> tuple[Value, Value, Value]:
    """Gives the result, the mean and the reciprocal of the deviation."""
    mean = ops.mean(x, axes, keepdims=True)
    centred = x - mean
    factor = 1 / ops.sqrt(ops.mean(centred * centred, axes, keepdims=True) + epsilon)
    return centred * factor, mean, factor


def _trailing_axes(x: Value, axis: int) -> range:
    return range(ops.axis_index(axis, x.rank), x.rank)


@lowering("BatchNormalization", since=7, note="at inference")
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
) -> Value:
    """`momentum` concerns training only."""
    wide = ops.unsqueeze(x, 1) if x.rank == 1 else x
    scale, bias, mean, variance = (
        ops.cast(per_channel(v, wide) if spatial else v, x.dtype) for v in (scale, bias, mean, variance)
    )
    return ops.reshape((wide - mean) * (scale / ops.sqrt(variance + epsilon)) + bias, x.shape)


@lowering("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return standardise(x, range(2, x.rank), epsilon)[0] * per_channel(scale, x) + per_channel(bias, x)


@lowering("LayerNormalization", note="statistics are computed in at least float32")
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType = FLOAT32,
) -> list[Value]:
    y, mean, factor = standardise(x, _trailing_axes(x, axis), epsilon)
    y = y * ops.broadcast(scale, x.shape)
    y = y if bias is None else y + ops.broadcast(bias, x.shape)
    return [y, ops.cast(mean, stash_type), ops.cast(factor, stash_type)]


@lowering("RMSNormalization")
def rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: DType = FLOAT32
) -> Value:
    x = ops.cast(x, np.promote_types(x.dtype, stash_type))
    y = x * (1 / ops.sqrt(ops.mean(x * x, _trailing_axes(x, axis), keepdims=True) + epsilon))
    return ops.cast(y, scale.dtype) * ops.broadcast(scale, x.shape)


def _grouped(x: Value, groups: int) -> Value:
    require(x.rank >= 2 and groups > 0, f"cannot split the channels of {x.type} into {groups} groups")
    return ops.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


@lowering("GroupNormalization", since=21)
def group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: DType = FLOAT32,
) -> Value:
    groups = _grouped(ops.cast(x, np.promote_types(x.dtype, stash_type)), num_groups)
    y = ops.reshape(standardise(groups, range(2, groups.rank), epsilon)[0], x.shape)
    return ops.cast(y, x.dtype) * per_channel(scale, x) + per_channel(bias, x)


@lowering("GroupNormalization", since=18)
def group_norm_scaled_by_group(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    return ops.reshape(instance_norm(_grouped(x, num_groups), scale, bias, epsilon=epsilon), x.shape)


@lowering("LpNormalization")
def lp_norm(x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    total = ops.sum(ops.absolute(x) if p == 1 else x * x, axis, keepdims=True)
    return ops.where(ops.equal(total, 0), 0, x / (total if p == 1 else ops.sqrt(total)))


@lowering("LRN")
def local_response_norm(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    if size < 1:
        raise ModelError(f"size is {size}, but must be positive")
    windows = [Window(size, before=(size - 1) // 2, after=size // 2), *[Window(1)] * (x.rank - 2)]
    return x / ops.elementwise("pow", bias + alpha / size * ops.reduce_window("add", x * x, windows), beta)
