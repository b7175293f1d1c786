"""PyTorch's tensors. Nothing here imports PyTorch: whoever has a tensor has done so."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, lru_cache
from operator import methodcaller
from typing import Any

import numpy as np

from cellfuse.base.tensor_info import is_torch
from cellfuse.errors import UnsupportedError
from cellfuse.runtime.arrays.device import Device
from cellfuse.runtime.arrays.numpy import to_numpy


class TorchDevice(Device):
    """Memory comes from PyTorch's allocator, which knows the stream that the work is on."""

    contiguous, number_of, address_of = map(methodcaller, ("contiguous", "get_device", "data_ptr"))

    @property
    def _name(self) -> int | str:
        return self.gpu if self.gpu >= 0 else "cpu"

    def _context(self) -> AbstractContextManager[Any]:
        # A tensor that is made in inference mode would be read-only outside it.
        return sys.modules["torch"].inference_mode(False)

    def take(self, array: Any) -> Any:
        if is_torch(array) and array.get_device() == self.gpu:
            return array
        with self.entered():
            return to_torch(np.array(to_numpy(array))).to(self._name)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype, function: str = "empty") -> Any:
        torch = sys.modules["torch"]
        return getattr(torch, function)(shape, dtype=_torch_dtype(torch, dtype), device=self._name)

    def current_stream(self) -> Any:
        # What PyTorch's own compiler calls; `torch.cuda.current_stream` takes microseconds.
        return _cupy_stream(sys.modules["torch"]._C._cuda_getCurrentRawStream(self.gpu))

    def adopt(self, array: Any) -> Any:
        torch = sys.modules["torch"]
        if isinstance(array, torch.Tensor):
            return array
        if isinstance(array, np.ndarray):
            return torch.tensor(array.copy(), device=self.gpu)
        return torch.from_dlpack(array)


@cache
def _torch_dtype(torch: Any, dtype: np.dtype) -> Any:
    return getattr(torch, dtype.name)


@lru_cache(256)
def _cupy_stream(pointer: int) -> Any:
    from cellfuse.runtime.arrays.current import borrowed_stream

    return borrowed_stream(pointer)


@cache
def _recording_test() -> Callable[[], bool]:
    """Looks PyTorch's names up once, since that takes as long as calling them."""
    torch = sys.modules["torch"]
    native, forward_ad = torch._C, torch.autograd.forward_ad
    is_tracing, in_functorch = native._is_tracing, native._are_functorch_transforms_active
    mode_count = native._len_torch_dispatch_stack  # which is quicker to ask for than one mode
    mode, proxy = native._get_dispatch_mode, native._TorchDispatchModeKey.PROXY
    has_key, pre_dispatch = native._dispatch_tls_is_dispatch_key_included, native.DispatchKey.PreDispatch
    return lambda: (
        is_tracing()
        or in_functorch()
        or forward_ad._current_level >= 0
        or (mode_count() > 0 and mode(proxy) is not None)
        or has_key(pre_dispatch)
    )


def is_recorded() -> bool:
    """Whether PyTorch records every operation, and would take a compiled call's results for constants."""
    return _recording_test()()


def may_have_saving_hooks() -> bool:
    """Whether `saved_tensors_hooks` may be in force. An old PyTorch does not tell."""
    hooks = getattr(sys.modules["torch"]._C._autograd, "_top_saved_tensors_default_hooks", None)
    return hooks is None or hooks(True) is not None


def unseen(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} comes from PyTorch's tracing, export, forward-mode autograd or torch.func, which cannot see "
        "into compiled code. Fix: call it eagerly and use backward(), or give those a PyTorch version."
    )


def needs_gradient(tensor: Any) -> bool:
    return bool(tensor.requires_grad and sys.modules["torch"].is_grad_enabled())


def check_detached(name: str, tensor: Any) -> None:
    """Refuses a tensor that PyTorch is tracking, where the results would not be tracked."""
    if is_recorded():
        raise unseen(f"input {name!r}")
    if needs_gradient(tensor):
        raise UnsupportedError(
            f"input {name!r} requires a gradient, but only a plain call of a model joins autograd. "
            "Fix: give tensor.detach(), call under torch.no_grad(), or call model(feed)."
        )


def to_torch(array: np.ndarray) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.kind == "V":  # bfloat16, whose name is slow to ask for
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def readable(tensor: Any) -> Any:
    """Gives a tensor as compiled code takes it: contiguous, and as NumPy's array if it is on the host."""
    if not tensor.is_contiguous():
        tensor = tensor.detach().contiguous()
    if not tensor.is_cpu:
        return tensor.detach().resolve_neg()
    try:
        return (tensor.detach() if tensor.requires_grad else tensor).numpy()  # twice as quick as `force=True`
    except (RuntimeError, TypeError):
        return to_numpy(tensor)


def as_tensor(array: Any) -> Any:
    if type(array) is np.ndarray:
        return to_torch(array)
    return array if is_torch(array) else sys.modules["torch"].from_dlpack(array)


def host_views(tensors: dict[str, Any]) -> dict[str, np.ndarray] | None:
    """Views plain host tensors as NumPy's arrays. Gives None if any needs a check or a conversion."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    views: dict[str, np.ndarray] = {}
    for name, tensor in tensors.items():
        if type(tensor) is not torch.Tensor or tensor.requires_grad or not tensor.is_cpu:
            return None
        if not views and is_recorded():
            return None
        try:
            views[name] = tensor.numpy()
        except (RuntimeError, TypeError):  # bfloat16, or sparse
            return None
    return views
