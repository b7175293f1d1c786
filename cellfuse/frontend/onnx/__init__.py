"""Reads and checks ONNX files."""

from cellfuse.frontend.onnx.model import OnnxModel, load

__all__ = ["OnnxModel", "load"]
