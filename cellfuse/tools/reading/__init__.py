"""Reads inputs and expected outputs from .npy, .npz, JSON and .pb files. Nothing is ever unpickled."""

from __future__ import annotations

import io
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import TYPE_CHECKING, Any

import numpy as np

from cellfuse.base.file_kinds import START_BYTES, kind_of
from cellfuse.base.tensor_info import TensorInfo
from cellfuse.errors import InputError
from cellfuse.ir.graph import BFLOAT16, FLOAT32
from cellfuse.tools.reading import json_text, zoo

if TYPE_CHECKING:
    from cellfuse.frontend.onnx import OnnxModel
    from cellfuse.model.file import OnnxFile

Arrays = dict[str, np.ndarray]
Place = str | os.PathLike[str]

_OF_NUMPY = (".npy", ".npz")
_DAMAGE = ValueError, EOFError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error


def holds_arrays(path: Place) -> bool:
    """Whether this is one of the things that are read here, as opposed to a model."""
    path = Path(path)
    if path.suffix.lower() == ".pb":  # ONNX models have been named so too
        return zoo.is_tensor(path)
    return path.suffix.lower() in (*_OF_NUMPY, ".json") or bool(zoo.data_sets(path))


def read_array(path: Place, info: TensorInfo | None = None, mapped: bool = False) -> np.ndarray:
    """Reads one array. JSON takes its type from `info`. With `mapped`, an .npy file is read as it is used."""
    with _reading(path):
        suffix = Path(path).suffix.lower()
        if suffix == ".json":
            return json_text.as_array(json_text.parsed(Path(path).read_bytes()), info)
        array = zoo.read_tensor(Path(path))[1] if suffix == ".pb" else _from_numpy(path, mapped)
        if isinstance(array, dict):
            raise InputError("it is an archive, not one array. Fix: pass it with --inputs.")
        return _in_bfloat16(array, info)


def read_arrays(path: Place, model: OnnxModel | OnnxFile) -> tuple[Arrays, Arrays]:
    """Reads inputs and outputs by name, from an .npz or JSON file or a folder of .pb files."""
    ports = {
        "in": {info.name: info for info in (*model.inputs, *model.overridable)},
        "out": {info.name: info for info in model.outputs},
    }
    found: dict[str, Arrays] = {"in": {}, "out": {}}
    with _reading(path):
        if os.path.isdir(path):
            return zoo.read_data_set(Path(path), model)
        suffix = Path(path).suffix.lower()
        if suffix == ".json":
            named: Any = json_text.by_name(Path(path).read_bytes(), ports["in"].keys() | ports["out"].keys())
        elif suffix == ".pb" or not isinstance(named := _from_numpy(path), dict):
            raise InputError("it is one array, not an archive. Fix: pass it with -i NAME=FILE.")
        for key, value in named.items():
            side, colon, name = key.partition(":")
            if key in ports["in"] or key in ports["out"] or not colon or side not in found:
                side, name = "out" if key in ports["out"] and key not in ports["in"] else "in", key
            if name in found[side]:
                raise InputError(f"it gives {name!r} twice. Fix: keep one.")
            convert = json_text.as_array if suffix == ".json" else _in_bfloat16
            found[side][name] = convert(value, ports[side].get(name))
    return found["in"], found["out"]


def read_expected(path: Place, model: OnnxModel) -> tuple[Arrays, Arrays]:
    """As `read_arrays`, but the file may also be one array: the only output, or that which its name gives."""
    path, outputs = Path(path), {info.name: info for info in model.outputs}
    if path.is_dir() or not _holds_one_array(path, model):
        return read_arrays(path, model)
    numbered = {f"output_{n}": name for n, name in enumerate(outputs)}
    name = path.stem if path.stem in outputs else numbered.get(path.stem)
    if name is None and len(outputs) > 1:
        raise InputError(
            f"{str(path)!r} is one array, and the model has the outputs {', '.join(map(repr, outputs))}. "
            f"Fix: name the file after one of them or its position, as in output_0{path.suffix}."
        )
    name = name or next(iter(outputs))
    return {}, {name: read_array(path, outputs[name])}


def _holds_one_array(path: Path, model: OnnxModel) -> bool:
    if path.suffix.lower() != ".json":
        return path.suffix.lower() in (".npy", ".pb")
    with _reading(path):
        ports = {info.name for info in (*model.inputs, *model.overridable, *model.outputs)}
        return json_text.is_one_array(json_text.parsed(path.read_bytes()), ports)


def _in_bfloat16(array: np.ndarray, info: TensorInfo | None) -> np.ndarray:
    """NumPy's files have no bfloat16, so float32 stands for it where that changes no value."""
    if info and (info.dtype, array.dtype) == (BFLOAT16, FLOAT32):
        narrow = array.astype(BFLOAT16)
        return narrow if np.array_equal(narrow.astype(FLOAT32), array, equal_nan=True) else array
    return array


@contextmanager
def _reading(path: Place) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {os.fspath(path)!r}: {error.strerror}. Fix: check the path.") from None
    except InputError as error:
        raise InputError(f"cannot read {os.fspath(path)!r}: {error}") from None


def _from_numpy(path: Place, mapped: bool = False) -> np.ndarray | Arrays:
    with open(path, "rb") as file:
        start = file.peek(START_BYTES)
        try:
            if mapped and file.seekable():
                loaded = np.load(path, "r", allow_pickle=False)
            else:
                loaded = np.load(file if file.seekable() else io.BytesIO(file.read()), allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            if all(name.endswith(".npy") for name in loaded.zip.namelist()):
                return dict(loaded)
        except _DAMAGE:
            pass
    kind = kind_of(start, os.fspath(path))
    if (kind and "NumPy" in kind[0]) or (not kind and Path(path).suffix.lower() in _OF_NUMPY):
        raise InputError(
            "it is damaged, or holds something other than plain NumPy arrays. "
            "Fix: write it with numpy.save or numpy.savez, without Python objects."
        )
    raise InputError(
        f"it is {kind[0] if kind else 'of a kind that cellfuse does not read'}. "
        "Fix: give arrays in a file that ends in .npy, .npz, .json or .pb; numpy.save writes the first."
    )
