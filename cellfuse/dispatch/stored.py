"""What the disk cache knows of a model. With all of it, a call needs neither onnx nor the compiler."""

from __future__ import annotations

import copy
import importlib.util
import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cellfuse.base.concurrency import cached_property
from cellfuse.base.tensor_info import TensorInfo, dtype_named
from cellfuse.dispatch.signature import Call, Signature
from cellfuse.errors import UnsupportedError
from cellfuse.runtime import cache as disk
from cellfuse.runtime.cache import digest

if TYPE_CHECKING:
    from cellfuse.frontend.onnx import OnnxModel

_EXTERNAL_DATA = b"\n\x08location"  # as a file spells the key. Such a model is more than its bytes


class StoredModel:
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
    def of(cls, model: OnnxModel, key: str | None = None) -> StoredModel:
        groups = model.inputs, model.overridable, model.outputs
        interface = [[(x.name, x.dtype.name, x.shape) for x in infos] for infos in groups]
        if key:
            disk.write(key, json.dumps(interface).encode())
        stored = cls(interface, key)
        stored.onnx = model
        return stored

    @classmethod
    def known(cls, interface: Sequence[Sequence[Any]], data: bytes, checksum: str) -> StoredModel:
        """A self-contained file that has been read before."""
        return cls(interface, disk.key_of(_software(), checksum) if disk.folder() else None, data)

    def file(self) -> bytes:
        """The model as one .onnx file."""
        if data := self._data or _bytes_of(self.onnx.proto):
            return data
        raise UnsupportedError("a model of over 2 GiB cannot be saved. Fix: keep its .onnx and data files.")

    @cached_property
    def onnx(self) -> OnnxModel:
        from cellfuse.frontend.onnx import load

        return load(self._data)


def open_model(source: Any) -> StoredModel:
    data = _bytes_of(source) if disk.folder() else None
    key = None if data is None or _EXTERNAL_DATA in data else disk.key_of(_software(), digest(data))
    if data and key and (record := disk.read(key)):
        return StoredModel(json.loads(record), key, data)
    from cellfuse.frontend.onnx import load

    model = load(source)
    was_rewritten = key and isinstance(source, str | os.PathLike) and _bytes_of(source) != data
    return StoredModel.of(model, None if was_rewritten else key)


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


@cache
def own_code() -> str:
    """Changes with cellfuse's source."""
    return disk.key_of(*(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))))


@cache
def _software() -> str:
    """Changes also with the libraries that take part in importing a model."""
    spec = importlib.util.find_spec("onnx")  # its version is known only by importing it
    installed = os.stat(spec.origin).st_mtime_ns if spec and spec.origin else None
    return disk.key_of(own_code(), np.__version__, f"{spec and spec.origin} {installed}")


def machine_name(thread_limit: int | None) -> str:
    """What CPU code depends on, besides the model and cellfuse."""
    from cellfuse.runtime.cpu import jit, threads

    return f"{jit.compiler_name(jit.host())} {threads.allowed(thread_limit)}"


class StoredCode:
    """A pinned model's entries: that it is valid, and its CPU code for the shapes of a first call."""

    def __init__(self, model_key: str, signature: Signature, threads: int | None) -> None:
        constants = [
            part for name, x in signature.constants.items() for part in (name, str(x.shape), x.tobytes())
        ]
        self.key, self.threads = disk.key_of(model_key, repr(signature.accepted), *constants), threads
        self.free_axes: Collection[tuple[str, int]] = ()

    def derived(self, label: str, free_axes: Collection[tuple[str, int]]) -> StoredCode:
        """For a transform of the model. One entry serves all sizes of `free_axes`, each an input's axis."""
        other = copy.copy(self)
        other.key, other.free_axes = disk.key_of(self.key, "derived", label), free_axes
        return other

    def is_valid(self) -> bool:
        return disk.read(self.key) is not None

    def note_valid(self) -> None:
        disk.write(self.key, b"")

    def remembered(self, label: str, compute: Callable[[], Any]) -> Any:
        key = disk.key_of(self.key, "fact", label)
        if record := disk.read(key):
            return json.loads(record)
        fact = compute()
        disk.write(key, json.dumps(fact).encode())
        return fact

    def _shapes_key(self, call: Call) -> str:
        shapes = [
            (name, [size for axis, size in enumerate(x.shape) if (name, axis) not in self.free_axes])
            for name, x in call.arrays.items()
        ]
        return disk.key_of(self.key, machine_name(self.threads), repr(shapes))

    def _values_key(self, call: Call, values: Mapping[str, np.ndarray], read: list[str]) -> str:
        return disk.key_of(self._shapes_key(call), repr(read), *(values[name].tobytes() for name in read))

    def find(self, call: Call, values: Mapping[str, np.ndarray]) -> bytes | None:
        """The frozen variant for this call."""
        read = json.loads(disk.read(self._shapes_key(call)) or b"[]")
        return disk.read(self._values_key(call, values, read))

    def keep(self, call: Call, values: Mapping[str, np.ndarray], read: list[str], frozen: bytes) -> None:
        """`read` are the inputs for whose values in this call the code was made."""
        disk.write(self._values_key(call, values, read), frozen)
        disk.write(self._shapes_key(call), json.dumps(read).encode())
