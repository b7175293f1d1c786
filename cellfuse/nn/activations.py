"""The functions that a cell is made of, and that NumPy lacks."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from cellfuse.frontend.operators import norms, pointwise, reductions
from cellfuse.frontend.python.array import widened
from cellfuse.ir import ops
from cellfuse.ir.graph import Value
from cellfuse.nn.operation import Settings, floats, number, operation


def _of_floats(name: str, function: Callable[..., Value]) -> Callable[..., Any]:
    def build(settings: Settings, x: Value) -> Value:
        return ops.cast(function(widened(floats(x, "x")), *settings), x.dtype)

    build.__name__ = name
    return operation(build)


_sigmoid, _tanh = _of_floats("sigmoid", ops.sigmoid), _of_floats("tanh", ops.tanh)
_relu, _softplus = _of_floats("relu", pointwise.relu), _of_floats("softplus", pointwise.softplus)
_gelu = _of_floats("gelu", pointwise.gelu)
_elu = _of_floats("elu", lambda x, alpha: pointwise.elu(x, alpha=number(alpha, "alpha", x)))
_leaky_relu = _of_floats(
    "leaky_relu", lambda x, slope: pointwise.leaky_relu(x, alpha=number(slope, "slope", x))
)
_softmax = _of_floats("softmax", lambda x, axis: reductions.softmax(x, axis=operator.index(axis)))
_log_softmax = _of_floats("log_softmax", lambda x, axis: reductions.log_softmax(x, axis=operator.index(axis)))


def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`, with no overflow in it or its gradient."""
    return _sigmoid((), x=x)


def tanh(x: Any) -> Any:
    return _tanh((), x=x)


def relu(x: Any) -> Any:
    return _relu((), x=x)


def leaky_relu(x: Any, slope: float = 0.01) -> Any:
    return _leaky_relu((slope,), x=x)


def elu(x: Any, alpha: float = 1.0) -> Any:
    return _elu((alpha,), x=x)


def gelu(x: Any) -> Any:
    """The exact form, with erf."""
    return _gelu((), x=x)


def softplus(x: Any) -> Any:
    """`log(1 + exp(x))`, with no overflow."""
    return _softplus((), x=x)


def softmax(x: Any, axis: int = -1) -> Any:
    return _softmax((axis,), x=x)


def log_softmax(x: Any, axis: int = -1) -> Any:
    return _log_softmax((axis,), x=x)


def logsumexp(x: Any, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Any:
    """`log(sum(exp(x)))` along `axis`, or over all of `x`, with no overflow."""
    return _logsumexp((tuple(axis) if isinstance(axis, list) else axis, keepdims), x=x)


def _summed_in_logs(x: Value, axis: Any, keepdims: Any) -> Value:
    listed = axis if axis is None else [*map(operator.index, axis if isinstance(axis, tuple) else [axis])]
    axes = ops.axis_indices(listed, x.rank)
    total = reductions.log_sum_exp(x, axes)
    return ops.unsqueeze(total, axes) if keepdims else total


_logsumexp = _of_floats("logsumexp", _summed_in_logs)


def layer_norm(x: Any, scale: Any = None, bias: Any = None, epsilon: float = 1e-5) -> Any:
    """Standardises along the last axis, then multiplies by `scale` and adds `bias`."""
    return _layer_norm((epsilon,), x=x, scale=scale, bias=bias)


@operation
def _layer_norm(settings: Settings, x: Value, scale: Value | None = None, bias: Value | None = None) -> Value:
    y = widened(floats(x, "x"))
    y = norms.standardise(y, [-1], number(settings[0], "epsilon", y))[0]
    for function, operand in (("mul", scale), ("add", bias)):
        if operand is not None:
            y = ops.elementwise(function, y, ops.broadcast(ops.cast(operand, y.dtype), y.shape))
    return ops.cast(y, x.dtype)
