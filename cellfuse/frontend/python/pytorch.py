"""Where PyTorch reads a method, an index or an operator differently from NumPy.

A function that is given tensors may have been written for either library. So a call with two meanings is
refused, and an operator gives the type that it gives on tensors.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from cellfuse.base.tensor_info import dtype_named
from cellfuse.errors import InputError
from cellfuse.frontend.python.frames import has_instruction, named_objects


def _refuse(call: str, difference: str, fix: str) -> NoReturn:
    raise InputError(
        f"{call} has two meanings in a function that is given PyTorch's tensors: {difference}. Fix: {fix}."
    )


def check_method(name: str, rank: int, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
    """Refuses `x.name(*arguments, **keywords)` if both libraries accept it, and they disagree."""
    axis = arguments[0] if arguments else keywords.get("axis")
    if name == "transpose" and len(arguments) == 2 and (rank != 2 or arguments[0] in (0, -2)):
        fix = "write x.swapaxes(a, b), or np.transpose(x, order)"
        _refuse("x.transpose(a, b)", "PyTorch swaps those axes, and NumPy puts them in that order", fix)
    if name in ("max", "min") and axis is not None:
        _refuse(f"x.{name}(axis)", "PyTorch also gives the positions", f"write np.{name}(x, axis)")
    if name in ("var", "std") and "ddof" not in keywords:
        fix = "add ddof=1 for PyTorch's, or ddof=0 for NumPy's"
        _refuse(f"x.{name}()", "PyTorch divides by n - 1, and NumPy by n", fix)
    if name == "argsort" and len(arguments) > 1:
        _refuse("x.argsort(axis, True)", "PyTorch sorts downwards", "write np.argsort(-x, axis)")
    if name in ("sum", "mean", "prod") and len(arguments) > 1 and isinstance(arguments[1], bool):
        _refuse(f"x.{name}(axis, True)", "NumPy takes a dtype there", "write keepdims=True")
    if name == "repeat" and "axis" not in keywords:
        fix = "write np.tile(x, counts) for PyTorch's, or np.repeat(x, count, axis) for NumPy's"
        _refuse("x.repeat()", "PyTorch repeats the whole array, and NumPy each element", fix)
    if name in ("sum", "mean", "var", "std") and isinstance(axis, list | tuple) and not axis:
        _refuse(f"x.{name}(())", "PyTorch reduces every axis, and NumPy none", f"write np.{name}(x, axes)")


def check_class(frame: FrameType) -> None:
    """Refuses code that may ask whether a stand-in is a tensor. If it said yes, PyTorch would crash on it."""
    tensor, code = sys.modules["torch"].Tensor, frame.f_code
    if ("isinstance" in code.co_names or has_instruction(code, "MATCH_CLASS")) and any(
        issubclass(type(x), type) and issubclass(x, tensor) for x in named_objects(frame)
    ):
        raise InputError(
            "a traced array cannot tell whether it is a PyTorch tensor. "
            "Fix: ask outside the function; inside, it has NumPy's interface."
        )


def dtype_for(frame: FrameType, dtype: np.dtype) -> Any:
    """PyTorch's equivalent of `dtype` if the frame's code names one of PyTorch's dtypes, or else `dtype`."""
    torch = sys.modules["torch"]
    return getattr(torch, dtype.name) if torch.dtype in map(type, named_objects(frame)) else dtype


def check_index(index: Any) -> None:
    items = index if isinstance(index, tuple) else (index,)
    if any(getattr(item, "dtype", None) in (np.uint8, sys.modules["torch"].uint8) for item in items):
        _refuse("an index of uint8", "PyTorch takes it for a mask", "convert it to bool or to int64")
    if isinstance(index, list) and any(map(_is_array_index, index)):
        fix = "write a tuple of indices, or one array"
        _refuse("a list of lists as an index", "PyTorch takes one for each axis", fix)
    places = [n for n, item in enumerate(items) if not (item is None or item is ... or type(item) is slice)]
    arrays = [n for n in places if _is_array_index(items[n])]
    # NumPy counts an integer among the arrays when it decides whether they stand side by side.
    if arrays and arrays != places and places[-1] - places[0] >= len(places):
        fix = "index in two steps, as in x[0][:, ids]"
        _refuse("an index such as x[0, :, ids]", "the axes come in another order", fix)


def _is_array_index(item: Any) -> bool:
    return isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0


def promoted_type(name: str, operands: Sequence[tuple[np.dtype, int] | float]) -> np.dtype | None:
    """The type in which PyTorch applies a binary ufunc to numbers, and to tensors of a dtype and rank."""
    torch = sys.modules["torch"]
    if any(isinstance(x, tuple) and x[0].kind == "u" and x[0].itemsize > 1 for x in operands):
        return None  # PyTorch promotes none of these
    examples = [
        torch.empty([1] * min(x[1], 1), dtype=getattr(torch, x[0].name)) if isinstance(x, tuple) else x
        for x in operands
    ]
    dtype = torch.result_type(*examples)
    if name == "divide" and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    return dtype_named(str(dtype).removeprefix("torch."))
