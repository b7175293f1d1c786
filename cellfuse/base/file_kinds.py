"""Telling which other kind of file was given, so that a valid one is never called damaged."""

from __future__ import annotations

import re
from pathlib import PurePath

_EXPORT = "export the model to ONNX first (torch.onnx.export, or model.export(format='onnx') in Keras)"
_NUMPY = "pass it as an input, and give an .onnx file as the model"
# How each kind begins, what it is, and how to get a model in its place.
_BY_START = {
    rb"\s*version https://git-lfs": ("a Git LFS pointer, not the file itself", "run `git lfs pull`"),
    rb"\s*<(!doctype|!DOCTYPE|html)": ("a web page, not the file itself", "download the raw file"),
    rb"\x1f\x8b": ("compressed with gzip", "unpack it first"),
    rb"....ORTM": ("a model in onnxruntime's .ort format", "give the .onnx file that it was made from"),
    rb"....TFL3": ("a TensorFlow Lite model", "convert it to ONNX with tf2onnx"),
    rb"....ET\d\d": ("an ExecuTorch program", _EXPORT),
    rb"PK\x03\x04.{26}[^\0]*?\.npy": ("a NumPy archive", _NUMPY),
    rb"PK\x03\x04.{26}[^\0]*?/(data\.pkl|data/|\.data/|code/)": ("a PyTorch checkpoint or program", _EXPORT),
    rb"PK\x03\x04": ("a zip archive, such as a PyTorch checkpoint or a .keras file", _EXPORT),
    rb"\x80[\x02-\x05]": ("a Python pickle, such as a PyTorch checkpoint", _EXPORT),
    rb"\x89HDF": ("an HDF5 file, such as a Keras model", _EXPORT),
    rb"\x93NUMPY": ("a NumPy array", _NUMPY),
    rb".{4}\0{4}\{\s*\"": ("a safetensors file, which holds weights without a graph", _EXPORT),
    rb"GGUF": ("a GGUF model", _EXPORT),
    rb"ftrt": ("a TensorRT engine", "give the .onnx file that it was made from"),
    rb"RIFF....WAVE": ("a WAV recording", _NUMPY),
    rb"MATLAB ": ("a MATLAB file", _NUMPY),
    rb"\s*<(\?xml|net )": ("an XML file, such as an OpenVINO model", _EXPORT),
    rb"(\xef\xbb\xbf)?\s*(\{\s*\"|\[\s*[-\d\[{])": (
        "JSON text",
        "give the model in binary form, from onnx.save",
    ),
}
# These have no mark of their own.
_BY_SUFFIX = {
    ".pb": ("a protocol buffer that is no ONNX model, such as a tensor or a TensorFlow graph", _EXPORT),
    ".mlmodel": ("a Core ML model", _EXPORT),
    ".csv": ("a CSV table", _NUMPY),
    **dict.fromkeys(
        [".txt", ".pbtxt", ".prototxt", ".textproto", ".txtpb", ".onnxtxt", ".onnxtext"],
        ("text", "give the model in binary form, from onnx.save"),
    ),
}
START_BYTES = 256


def kind_of(start: bytes, name: str = "") -> tuple[str, str] | None:
    """What a file is if not ONNX, and the fix if a model was wanted. `start` are its first bytes."""
    known = (x for pattern, x in _BY_START.items() if re.match(pattern, start[:START_BYTES], re.DOTALL))
    return next(known, _BY_SUFFIX.get(PurePath(name).suffix.lower()))
