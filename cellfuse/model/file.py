"""An ONNX file, which is parsed only when needed if the disk cache knows its inputs and outputs."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cellfuse.base.concurrency import cached_property
from cellfuse.base.long_work import long_work
from cellfuse.base.tensor_info import TensorInfo, dtype_named
from cellfuse.errors import UnsupportedError, compiling
from cellfuse.runtime import cache as disk
from cellfuse.runtime.cache import digest

if TYPE_CHECKING:
    from cellfuse.frontend.onnx import OnnxModel

_EXTERNAL_DATA = b"\n\x08location"  # as a file spells the key. Such a model is more than its bytes


class OnnxFile:
    """A model's interface, and its key in the cache if it has one. `onnx` is read when it is needed."""

    def __init__(self, interface: Sequence[Sequence[Any]], key: str | None, data: bytes = b"") -> None:
        self.interface, self.key, self._data = interface, key, data
        self.inputs, self.overridable, self.outputs = (
            [
                TensorInfo(name, dtype_named(dtype), None if shape is None else tuple(shape))
                for name, dtype, shape in infos
            ]
            for infos in interface
        )

    @classmethod
    def of(cls, model: OnnxModel, key: str | None = None) -> OnnxFile:
        groups = model.inputs, model.overridable, model.outputs
        interface = [[(x.name, x.dtype.name, x.shape) for x in infos] for infos in groups]
        if key:
            disk.write(key, json.dumps(interface).encode())
        file = cls(interface, key)
        file.onnx = model
        return file

    @classmethod
    def known(cls, interface: Sequence[Sequence[Any]], data: bytes, checksum: str) -> OnnxFile:
        """A self-contained file that has been read before."""
        return cls(interface, disk.key_of(disk.software(), checksum) if disk.folder() else None, data)

    def contents(self) -> bytes:
        """The model as one .onnx file."""
        if data := self._data or _bytes_of(self.onnx.proto):
            return data
        raise UnsupportedError("a model of over 2 GiB cannot be saved. Fix: keep its .onnx and data files.")

    @cached_property
    def onnx(self) -> OnnxModel:
        from cellfuse.frontend.onnx import load

        return load(self._data).with_weights_once()


def open_file(source: Any) -> OnnxFile:
    data = _bytes_of(source) if disk.folder() else None
    key = None if data is None or _EXTERNAL_DATA in data else disk.key_of(disk.software(), digest(data))
    if data and key and (record := disk.read(key)):
        return OnnxFile(json.loads(record), key, data)
    from cellfuse.frontend.onnx import OnnxModel
    from cellfuse.frontend.onnx.reading import read_model

    with long_work("reading the file"), compiling():
        proto = read_model(source, data)
        del data  # so that no more than two copies of the weights exist at once
        return OnnxFile.of(OnnxModel(proto).with_weights_once(), key)


def _bytes_of(source: Any) -> bytes | None:
    """None where the frontend will have more to say, and for a pipe, which can be read only once."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str | os.PathLike):
        with suppress(OSError, ValueError):
            return Path(source).read_bytes() if Path(source).is_file() else None
    elif type(source).__name__ == "ModelProto":
        from google.protobuf.message import EncodeError

        with suppress(EncodeError, ValueError):  # protobuf's two ways to say that it is too large
            return bytes(source.SerializeToString())
    return None
