"""ONNX to IR. `load` reads and checks a file once; `OnnxModel.to_graph` then makes each variant of it."""

from cellfuse.frontend.model import OnnxModel, load
from cellfuse.frontend.probes import Imported, NeedsCallError, Probe, RunGraph
from cellfuse.tensor_info import TensorInfo

__all__ = ["Imported", "NeedsCallError", "OnnxModel", "Probe", "RunGraph", "TensorInfo", "load"]
