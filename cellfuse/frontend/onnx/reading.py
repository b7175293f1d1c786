"""From a path, bytes or a ModelProto to a self-contained ModelProto, or to the reason why not."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from cellfuse.base.file_kinds import kind_of
from cellfuse.errors import InputError, ModelError

_EXPORT = "export it to ONNX first (torch.onnx.export, or model.export(format='onnx') in Keras)"


def read_model(
    source: str | os.PathLike[str] | bytes | onnx.ModelProto, data: bytes | None = None
) -> onnx.ModelProto:
    """`data` is what the file holds, if `source` is a path that has been read already."""
    folder = None
    if isinstance(source, onnx.ModelProto):
        subject, model = "the model", onnx.ModelProto()
        model.CopyFrom(source)
    elif isinstance(source, bytes | bytearray | memoryview):
        subject = "the data given as the model"
        model = _decode(bytes(source), subject)
    elif isinstance(source, str | os.PathLike):
        subject, folder = repr(os.fspath(source)), Path(source).parent
        try:
            model = _decode(Path(source).read_bytes() if data is None else data, subject, os.fspath(source))
        except OSError as error:
            raise ModelError(
                f"cannot read {subject}: {error.strerror}. Fix: give the path of an .onnx file."
            ) from None
    else:
        raise InputError(
            f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}. "
            f"Fix: if it is a framework's model, {_EXPORT}."
        )
    if not model.graph.output:
        raise ModelError(
            f"{subject} holds no graph with outputs: it is truncated, or is no ONNX model. "
            "Fix: download or export it again."
        )
    if not model.opset_import:
        raise ModelError(f"{subject} names no opset: it may be truncated. Fix: download or export it again.")
    for tensor in _tensors(model):
        if external_data_helper.uses_external_data(tensor):
            _load_external(tensor, folder)
    return model


def _decode(data: bytes, subject: str, name: str = "") -> onnx.ModelProto:
    if not data:
        raise ModelError(f"{subject} is empty. Fix: download or export it again.")
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        model = None
    if not (model and model.graph.output) and (kind := kind_of(data, name)):
        raise ModelError(f"{subject} is {kind[0]}. Fix: {kind[1]}.")
    if model is None:
        raise ModelError(
            f"{subject} is truncated or damaged, or is no ONNX model. Fix: download or export it again."
        )
    return model


def graphs(graph: Any) -> Iterator[Any]:
    """A graph or function, and all those inside it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from graphs(attribute.g)


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every tensor of the model, wherever it stands."""
    for graph in [graph for part in (model.graph, *model.functions) for graph in graphs(part)]:
        attributes = [x for node in graph.node for x in node.attribute]
        sparse = [x.sparse_tensor for x in attributes if x.type == x.SPARSE_TENSOR]
        yield from getattr(graph, "initializer", ())
        yield from (x.t for x in attributes if x.type == x.TENSOR)
        for tensor in (*getattr(graph, "sparse_initializer", ()), *sparse):
            yield from (tensor.values, tensor.indices)


def _load_external(tensor: onnx.TensorProto, folder: Path | None) -> None:
    location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
    subject = f"the tensor {tensor.name!r} keeps its external data in {location!r}"
    if folder is None:
        raise ModelError(f"{subject}, and there is no folder to find that in. Fix: pass the model's path.")
    try:
        path = (folder / location).resolve()
        if not path.is_relative_to(folder.resolve()):
            raise ModelError(
                f"{subject}, outside the model's folder. Fix: if you trust the model, put the data file "
                "itself (not a link) beside it, and save the model with that location."
            )
        if not path.is_file():
            raise ModelError(f"{subject}, which is missing. Fix: copy that file into {str(folder)!r}.")
        external_data_helper.load_external_data_for_tensor(tensor, str(folder))
    except (OSError, TypeError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(f"{subject}, which cannot be read ({error}). Fix: copy the file again.") from None
