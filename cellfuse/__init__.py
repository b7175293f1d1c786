"""cellfuse: a compiler for recurrent ONNX models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cellfuse.errors import (
    BackendError,
    CellfuseError,
    InputError,
    InternalError,
    ModelError,
    UnsupportedError,
)

if TYPE_CHECKING:
    import cellfuse.backend as backend
    import cellfuse.nn as nn
    import cellfuse.ort as ort
    import cellfuse.torch as torch  # noqa: F401 (not in __all__, where it would hide PyTorch itself)
    from cellfuse.base.memory_report import MemoryReport
    from cellfuse.functions import jit, scan, value_and_grad
    from cellfuse.functions.writing import to_onnx
    from cellfuse.model import Model, compile, load
    from cellfuse.streaming import Pool, Stream
    from cellfuse.tools.check import Report, check

__all__ = [
    "BackendError",
    "CellfuseError",
    "InputError",
    "InternalError",
    "MemoryReport",
    "Model",
    "ModelError",
    "Pool",
    "Report",
    "Stream",
    "UnsupportedError",
    "backend",
    "check",
    "compile",
    "jit",
    "load",
    "nn",
    "ort",
    "scan",
    "to_onnx",
    "value_and_grad",
]

# Loaded on first use, so that `import cellfuse` waits for neither NumPy nor onnx.
_HOMES = {
    "MemoryReport": "base.memory_report",
    "Model": "model",
    "compile": "model",
    "load": "model",
    "Pool": "streaming",
    "Stream": "streaming",
    "Report": "tools.check",
    "check": "tools.check",
    "jit": "functions",
    "scan": "functions",
    "value_and_grad": "functions",
    "to_onnx": "functions.writing",
}


def __getattr__(name: str) -> Any:
    if name in ("backend", "nn", "ort", "torch"):
        return import_module(f"cellfuse.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version("cellfuse")
    if name not in _HOMES:
        raise AttributeError(f"module 'cellfuse' has no attribute {name!r}")
    return globals().setdefault(name, getattr(import_module(f"cellfuse.{_HOMES[name]}"), name))


def __dir__() -> list[str]:
    return __all__
