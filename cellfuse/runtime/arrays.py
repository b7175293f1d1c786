"""The kinds of array that a caller may hold: NumPy, CuPy and PyTorch, on the host or on a GPU."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from cellfuse.base.tensor_info import dtype_named, is_torch
from cellfuse.errors import InputError, UnsupportedError

# DLPack's device types.
_HOST_DEVICES = (1, 3)  # plain and pinned memory
_CUDA_DEVICES = (2, 13)  # plain and managed memory


def is_recorded(torch: Any) -> bool:
    """Whether PyTorch follows every operation. It would take a compiled call's results for constants."""
    native = torch._C
    return (
        native._is_tracing()
        or native._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or native._get_dispatch_mode(native._TorchDispatchModeKey.PROXY) is not None
        or native._dispatch_tls_is_dispatch_key_included(native.DispatchKey.PreDispatch)
    )


def unseen(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} comes from PyTorch's tracing, export, forward-mode autograd or torch.func, which cannot see "
        "into compiled code. Fix: call it eagerly and use backward(), or give those a PyTorch version."
    )


def check_detached(name: str, tensor: Any) -> None:
    """Refuses a tensor from which PyTorch expects to follow a model's results, since they do not join it."""
    torch = sys.modules["torch"]
    if is_recorded(torch):
        raise unseen(f"input {name!r}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(
            f"input {name!r} requires a gradient, but a model's results do not join PyTorch's autograd. "
            "Fix: give tensor.detach() or call under torch.no_grad(); model.grad computes gradients."
        )


def gpu_of(name: str, array: Any) -> int | None:
    """The number of the GPU that holds the array, or None for anything on the host."""
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack_device__"):
        return None
    kind, number = array.__dlpack_device__()
    if kind not in _HOST_DEVICES + _CUDA_DEVICES:
        raise InputError(
            f"input {name!r} is on a device that is neither the host nor a CUDA GPU. "
            "Fix: copy it to the host."
        )
    return int(number) if kind in _CUDA_DEVICES else None


def to_numpy(array: Any) -> np.ndarray:
    """Copies only what is on a GPU."""
    if is_torch(array):
        torch = sys.modules["torch"]
        if array.dtype is torch.bfloat16:
            return to_numpy(array.detach().view(torch.int16)).view(dtype_named("bfloat16"))
        return array.numpy(force=True)
    if (gpu := gpu_of("", array)) is None:
        return np.asarray(array)
    if not hasattr(array, "get"):
        return np.from_dlpack(array, device="cpu")
    from cellfuse.runtime.cuda.current import on_gpu

    with on_gpu(gpu):  # or CuPy, on its way back, makes a context on the thread's default GPU
        return np.asarray(array.get())


def to_torch(array: np.ndarray) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.kind == "V":  # bfloat16, whose name is slow to ask for
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
