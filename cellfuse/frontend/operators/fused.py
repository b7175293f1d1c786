"""The fused operators that onnxruntime writes when it saves an optimised model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Literal, TypeAlias

from cellfuse.errors import ModelError
from cellfuse.frontend.operators import pointwise
from cellfuse.frontend.operators.norms import layer_norm, rms_norm
from cellfuse.frontend.operators.products import gemm, scaled
from cellfuse.frontend.operators.windows import Numbers, conv, sliding_windows
from cellfuse.frontend.table import MICROSOFT, F, Flag, lowering
from cellfuse.ir import ops
from cellfuse.ir.graph import FLOAT32, HALVES, Value, is_float
from cellfuse.ir.primitives import require

# Each activation's function, and the names of its parameters in the order in which a node gives them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], str]] = {
    "": (lambda x: x, ""),
    "Clip": (pointwise.clip_by_attributes, "min max"),
    "Elu": (pointwise.elu, "alpha"),
    "HardSigmoid": (pointwise.hard_sigmoid, "alpha beta"),
    "HardSwish": (lambda x: x * pointwise.hard_sigmoid(x, alpha=1 / 6), ""),
    "LeakyRelu": (pointwise.leaky_relu, "alpha"),
    "Relu": (pointwise.relu, ""),
    "Selu": (pointwise.selu, "alpha gamma"),
    "Sigmoid": (ops.sigmoid, ""),
    "Softplus": (ops.softplus, ""),
    "Softsign": (pointwise.softsign, ""),
    "Tanh": (ops.tanh, ""),
    "ThresholdedRelu": (pointwise.thresholded_relu, "alpha"),
}
Activation: TypeAlias = Literal[tuple(_ACTIVATIONS)]  # type: ignore[valid-type]


def _fused(*op_types: str, **fields: Any) -> Callable[[F], F]:
    """Registers operators on floats. They have no schema to say that the results have the operands' type."""

    def register(function: F) -> F:
        @wraps(function)
        def rounding(x: Value, *others: Value | None, **attributes: Any) -> list[Value]:
            fits = is_float(x.dtype) and all(y is None or y.dtype == x.dtype for y in others)
            require(fits, "its inputs must be floats of one type")
            wide = FLOAT32 if x.dtype in HALVES else x.dtype
            results = function(*(y and ops.cast(y, wide) for y in (x, *others)), **attributes)
            return [ops.cast(y, x.dtype) for y in (results if isinstance(results, list) else [results])]

        lowering(*op_types, domain=MICROSOFT, keeps_halves=True, **fields)(rounding)
        return function

    return register


def _plus(x: Value, other: Value | None) -> Value:
    return x if other is None else x + ops.broadcast(other, x.shape)


@_fused("FusedConv", passes_to=sliding_windows)
def fused_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    addend: Value | None = None,
    *,
    activation: Activation = "",
    activation_params: Sequence[float] = (),
    group: int = 1,
    kernel_shape: Numbers = (),
    **attributes: Any,
) -> Value:
    function, names = _ACTIVATIONS[activation]
    if len(activation_params) < len(names.split()):
        raise ModelError(f"activation_params must give {activation} its {names.replace(' ', ' and ')}")
    y = _plus(conv(x, w, bias, group=group, kernel_shape=kernel_shape, **attributes), addend)
    return function(y, **dict(zip(names.split(), activation_params, strict=False)))


@_fused("FusedGemm", passes_to=gemm)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: Activation = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Value:
    function, names = _ACTIVATIONS[activation]
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    parameters = {name: x for name, x in given.items() if x is not None and name in names.split()}
    return function(gemm(a, b, c, **attributes), **parameters)


@_fused("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
    transBatchA: Flag = 0,
    transBatchB: Flag = 0,
) -> Value:
    def arranged(x: Value, is_transposed: int, has_rows_first: int) -> Value:
        x = ops.move_axis(x, 0, -2) if has_rows_first else x
        return ops.move_axis(x, -1, -2) if is_transposed and x.rank > 1 else x

    return scaled(arranged(a, transA, transBatchA) @ arranged(b, transB, transBatchB), alpha)


@_fused("Gelu", "BiasGelu")
def exact_gelu(x: Value, bias: Value | None = None) -> Value:
    return pointwise.gelu(_plus(x, bias))


@_fused("FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return pointwise.gelu(_plus(x, bias), approximate="tanh")


@_fused("QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return x * ops.sigmoid(scaled(x, alpha))


@_fused("SkipLayerNormalization")
def skip_layer_norm(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = _plus(_plus(x, skip), bias)
    return [*layer_norm(total, scale, shift, epsilon=epsilon), total]


@_fused("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = _plus(_plus(x, skip), bias)
    factor = 1 / ops.sqrt(ops.mean(total * total, -1, keepdims=True) + epsilon)
    return [rms_norm(total, scale, epsilon=epsilon), ops.full(factor.shape, 0, x.dtype), factor, total]


lowering("SimplifiedLayerNormalization")(rms_norm)
