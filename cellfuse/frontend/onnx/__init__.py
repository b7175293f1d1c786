"""Reads and checks ONNX files. Only this package imports onnx."""

from cellfuse.frontend.onnx.model import OnnxModel, load

__all__ = ["OnnxModel", "load"]
