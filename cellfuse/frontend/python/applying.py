"""Applies operators, methods and NumPy's functions to traced arrays, and tracks which results are views."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from types import FrameType
from typing import Any

from cellfuse.base.tensor_info import is_torch
from cellfuse.errors import UnsupportedError
from cellfuse.frontend.python import pytorch, trees
from cellfuse.frontend.python.array import (
    NUMPY,
    TracedArray,
    implements,
    is_numeric,
    is_weak,
    traced,
    value_of,
    widened,
)
from cellfuse.frontend.python.number import python_operator
from cellfuse.frontend.python.trace import current
from cellfuse.ir import ops
from cellfuse.ir.graph import FLOAT32, HALVES, INT64


@implements("operator")
def apply_operator(name: str, operands: Sequence[Any], caller: FrameType | None) -> Any:
    """Applies the operator whose ufunc is `name`. `caller` is None where cellfuse itself wrote it."""
    if all(map(is_weak, operands)):
        return python_operator(name, operands, caller)
    takes_lists = any(isinstance(x, TracedArray) and not x.weak for x in operands)  # or [0] * n repeats
    if not all(is_numeric(x) or (takes_lists and isinstance(x, list | tuple)) for x in operands):
        return NotImplemented
    if caller and len(operands) == 2 and name != "matmul" and any(map(_is_tensor, operands)):
        return _apply_to_tensors(name, [x if is_weak(x) else traced(x) for x in operands])
    return apply_function(name, operands, {})


def _apply_to_tensors(name: str, operands: Sequence[Any]) -> Any:
    """Applies a binary operator in PyTorch's types, if the operands are tensors and scalars."""

    def kind(x: Any) -> Any:
        if not isinstance(x, TracedArray):
            return x
        return (x.dtype, x.ndim) if x.is_tensor else x.dtype.type().item()

    has_numpy_array = any(not is_weak(x) and x.ndim and not x.is_tensor for x in operands)
    if has_numpy_array or (dtype := pytorch.promoted_type(name, list(map(kind, operands)))) is None:
        return apply_function(name, operands, {})
    if dtype in HALVES and name in ("multiply", "divide", "floor_divide"):  # which keep a scalar in float32
        values = [
            value_of(x, FLOAT32) if is_weak(x) or not x.ndim else widened(value_of(x, dtype))
            for x in operands
        ]
        return TracedArray(ops.cast(NUMPY[name](*map(TracedArray, values)).value, dtype), is_tensor=True)
    promoted = [x if is_weak(x) else TracedArray(value_of(x, dtype), is_tensor=True) for x in operands]
    return apply_function(name, promoted, {})


@implements("method")
def apply_method(
    name: str, x: TracedArray, arguments: Sequence[Any], keywords: dict[str, Any], caller: FrameType | None
) -> Any:
    if caller and current().has_tensors:
        pytorch.check_method(name, x.ndim, arguments, keywords)
    if caller and x.is_tensor and x.dtype.kind == "u" and name in ("sum", "prod", "cumsum", "cumprod"):
        x = x.astype(INT64)  # as PyTorch does, where NumPy would give uint64
    if name in ("reshape", "transpose") and len(arguments) > 1:
        arguments = (arguments,)
    return apply_function(name, (x, *arguments), keywords)


@implements("function")
def apply_function(
    name: str, arguments: Sequence[Any], keywords: dict[str, Any], keeps_tensors: bool = True
) -> Any:
    """Applies one of NumPy's functions. Its results share storage with an operand only where NumPy's may."""
    if name not in NUMPY:
        raise UnsupportedError(
            f"np.{name} cannot take a traced array. "
            "Fix: write it with the functions that docs/training.md lists."
        )
    base = _viewed(name, arguments, keywords)
    is_tensor = keeps_tensors and any(map(_is_tensor, arguments))
    if base is not None:
        arguments = [TracedArray(base.last_value) if x is base else x for x in arguments]
    try:
        results = NUMPY[name](*arguments, **keywords)
    except TypeError:
        _check_parameters(name, arguments, keywords)
        raise

    def finished(x: Any) -> Any:
        if not isinstance(x, TracedArray) or name in ("shape", "size"):
            return x
        if base is not None and (x.ndim or is_tensor):
            return TracedArray(x.value, is_tensor=is_tensor, extent=base.extent.for_view())
        if base is not None:
            base.extent.for_view().check_current(x.value)
        return TracedArray(x.value, is_tensor=is_tensor)

    return trees.mapped(finished, results)


_VIEWS = {
    *("reshape", "ravel", "transpose", "swapaxes", "moveaxis", "squeeze", "expand_dims", "broadcast_to"),
    *("flip", "split", "array_split", "hsplit", "unstack", "asarray", "diag"),
}


def _viewed(name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> TracedArray | None:
    """The array whose elements the function's results may share."""
    x = arguments[-1 if name == "einsum" else 0] if arguments else None
    if not isinstance(x, TracedArray) or x.weak:
        return None
    if name == "getitem":
        items = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:]
        copies = any(isinstance(i, list | tuple | range) or getattr(i, "ndim", 0) for i in items)
        return None if copies else x
    is_view = name in _VIEWS or (name == "einsum" and len(arguments) == 2) or keywords.get("copy") is False
    return x if is_view or (name == "flatten" and x.is_tensor) else None


def _check_parameters(name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
    try:
        inspect.signature(NUMPY[name]).bind(*arguments, **keywords)
    except TypeError as error:
        raise UnsupportedError(
            f"{name} of a traced array cannot be called like this: {error}. "
            "Fix: give only its usual arguments, under NumPy's names."
        ) from None


def _is_tensor(x: Any) -> bool:
    return x.is_tensor if isinstance(x, TracedArray) else is_torch(x)
