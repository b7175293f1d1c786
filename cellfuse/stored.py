"""What the disk cache knows of a model. With all of it, a call needs neither onnx nor the compiler."""

from __future__ import annotations

import importlib.util
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cellfuse.runtime import cache as disk
from cellfuse.runtime.executable import Executable, Sizes
from cellfuse.signature import Call, Signature
from cellfuse.tensor_info import TensorInfo, dtype_named

if TYPE_CHECKING:
    from cellfuse.frontend import OnnxModel

_EXTERNAL_DATA = b"\n\x08location"  # as a file spells the key. Such a model is more than its bytes


class StoredModel:
    """A model's interface, and its key in the cache if it has one. `onnx` is read when it is needed."""

    def __init__(self, interface: Sequence[Sequence[Any]], key: str | None, data: bytes = b"") -> None:
        self.key, self._data = key, data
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

    @cached_property
    def onnx(self) -> OnnxModel:
        from cellfuse.frontend import load

        return load(self._data)


def open_model(source: Any) -> StoredModel:
    data = _bytes_of(source) if disk.folder() else None
    key = None if data is None or _EXTERNAL_DATA in data else disk.key_of(_software(), data)
    if data and key and (record := disk.read(key)):
        return StoredModel(json.loads(record), key, data)
    from cellfuse.frontend import load

    model = load(source)
    was_rewritten = key and isinstance(source, str | os.PathLike) and _bytes_of(source) != data
    return StoredModel.of(model, None if was_rewritten else key)


def _bytes_of(source: Any) -> bytes | None:
    """None where the frontend will have more to say, and for a pipe, which can be read only once."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    with suppress(Exception):  # protobuf has its own errors for what is too large
        if isinstance(source, str | os.PathLike):
            return Path(source).read_bytes() if Path(source).is_file() else None
        return source.SerializeToString() if type(source).__name__ == "ModelProto" else None
    return None


@cache
def _software() -> str:
    """Changes with cellfuse's own code, and with the libraries that take part in importing a model."""
    code = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    spec = importlib.util.find_spec("onnx")  # its version is known only by importing it
    installed = os.stat(spec.origin).st_mtime_ns if spec and spec.origin else None
    return disk.key_of(*code, np.__version__, f"{spec and spec.origin} {installed}")


class StoredCode:
    """A pinned model's entries: that it is valid, and its CPU code for the shapes of a first call."""

    def __init__(self, model_key: str, signature: Signature, threads: int | None) -> None:
        constants = [
            part for name, x in signature.constants.items() for part in (name, str(x.shape), x.tobytes())
        ]
        self.key, self.threads = disk.key_of(model_key, repr(signature.accepted), *constants), threads

    def is_valid(self) -> bool:
        return disk.read(self.key) is not None

    def note_valid(self) -> None:
        disk.write(self.key, b"")

    def _shapes_key(self, call: Call) -> str:
        from cellfuse.runtime.cpu import jit, threads

        shapes = [(name, array.shape) for name, array in call.arrays.items()]
        return disk.key_of(
            self.key, jit.compiler_name(jit.host()), repr((threads.allowed(self.threads), shapes))
        )

    def _values_key(self, call: Call, values: Mapping[str, np.ndarray], read: list[str]) -> str:
        return disk.key_of(self._shapes_key(call), repr(read), *(values[name].tobytes() for name in read))

    def find(self, call: Call, values: Mapping[str, np.ndarray]) -> tuple[Executable, list[str]] | None:
        """The code, and the inputs whose values in this call it is made for."""
        from cellfuse.runtime.cpu.native import FrozenExecutable

        read = json.loads(disk.read(self._shapes_key(call)) or b"[]")
        frozen = disk.read(self._values_key(call, values, read))
        return (FrozenExecutable(frozen), read) if frozen else None

    def keep(
        self, call: Call, values: Mapping[str, np.ndarray], read: list[str], code: Executable, sizes: Sizes
    ) -> None:
        from cellfuse.runtime.cpu.native import NativeExecutable

        assert isinstance(code, NativeExecutable)
        disk.write(self._values_key(call, values, read), code.frozen(sizes))
        disk.write(self._shapes_key(call), json.dumps(read).encode())
