"""How a model declares an input or output."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class TensorInfo:
    """An input or output as the file declares it. The shape of an output is only a hint."""

    name: str
    dtype: np.dtype
    shape: tuple[int | str | None, ...] | None  # a size, a dynamic axis's name, or neither; None: any rank

    @property
    def type(self) -> str:
        return type_string(self.dtype)

    def labels(self, rank: int = 0) -> list[int | str]:
        """Each axis's fixed size, or its name, which is like "x[1]" if the file gives none.

        `rank` is the number of axes if the file declares no shape.
        """
        declared = (None,) * rank if self.shape is None else self.shape
        return [x if isinstance(x, int) else x or f"{self.name}[{axis}]" for axis, x in enumerate(declared)]

    def named_sizes(self, shape: Sequence[Any]) -> dict[str, Any]:
        """The sizes that an array of this shape gives to the axes that the file names."""
        return {x: size for x, size in zip(self.shape or (), shape, strict=False) if isinstance(x, str)}


def type_string(dtype: np.dtype) -> str:
    """The spelling of ONNX and onnxruntime, as in "tensor(float)"."""
    name = {"float32": "float", "float64": "double"}.get(dtype.name, dtype.name)
    return f"tensor({name})"


def dtype_named(name: str) -> np.dtype:
    """Gives the dtype of this name. Only bfloat16 imports ml_dtypes, which is slow to load."""
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def dtype_name(array: Any) -> str:
    """NumPy's name for the element type, which PyTorch shares."""
    dtype = array.dtype
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def dtype_of(array: Any) -> np.dtype:
    return array.dtype if isinstance(array.dtype, np.dtype) else dtype_named(dtype_name(array))


def is_torch(array: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)
