"""PyTorch's tensors on their way into compiled code, and out of it."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from cellfuse.runtime.arrays import is_recorded, to_numpy, to_torch


def readable(tensor: Any) -> Any:
    """A tensor as compiled code takes it."""
    tensor = tensor if tensor.is_contiguous() else tensor.detach().contiguous()
    return to_numpy(tensor) if tensor.is_cpu else tensor.detach().resolve_neg()


def as_tensor(array: Any) -> Any:
    torch = sys.modules["torch"]
    if type(array) is np.ndarray:
        return to_torch(array)
    return array if isinstance(array, torch.Tensor) else torch.from_dlpack(array)


def host_views(tensors: dict[str, Any]) -> dict[str, np.ndarray] | None:
    """None unless all are tensors that need nothing more than this."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    views: dict[str, np.ndarray] = {}
    for name, tensor in tensors.items():
        if type(tensor) is not torch.Tensor or tensor.requires_grad or not tensor.is_cpu:
            return None
        if not views and is_recorded(torch):
            return None
        try:
            views[name] = tensor.numpy()
        except (RuntimeError, TypeError):  # bfloat16, or sparse
            return None
    return views
