"""ONNX files and Python functions to IR. Both use the operators of `frontend.operators`.

`load` reads and checks a file once; `OnnxModel.to_graph` then makes each variant of it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cellfuse.frontend.probes import Imported, NeedsCallError, Probe, RunGraph
from cellfuse.tensor_info import TensorInfo

if TYPE_CHECKING:
    from cellfuse.frontend.model import OnnxModel, load

__all__ = ["Imported", "NeedsCallError", "OnnxModel", "Probe", "RunGraph", "TensorInfo", "load"]


def __getattr__(name: str) -> Any:
    """Loads onnx on first use: Python functions do without it."""
    if name not in ("OnnxModel", "load"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("cellfuse.frontend.model"), name)
