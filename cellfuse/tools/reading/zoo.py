"""Test data as the ONNX model zoo ships it: folders named test_data_set_N, of input_N.pb and output_N.pb."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cellfuse.base.file_kinds import kind_of
from cellfuse.errors import CellfuseError, InputError

if TYPE_CHECKING:
    from cellfuse.frontend.onnx import OnnxModel
    from cellfuse.model.file import OnnxFile

_TENSOR_FILE = r"(?:in|out)put_(\d+)\.pb"


def _numbered(folder: Path, pattern: str) -> list[tuple[int, Path]]:
    found = ((re.fullmatch(pattern, path.name, re.IGNORECASE), path) for path in folder.glob("*"))
    return sorted((int(match[1]), path) for match, path in found if match)


def data_sets(folder: Path) -> list[Path]:
    """The folder itself if it holds tensors, or else the data sets in it."""
    if _numbered(folder, _TENSOR_FILE):
        return [folder]
    return [path for _, path in _numbered(folder, r"test_data_set_(\d+)") if path.is_dir()]


def read_tensor(path: Path) -> tuple[str, np.ndarray]:
    """The tensor's name, which may be empty, and its values."""
    from cellfuse.frontend.tensors import from_bytes

    data = path.read_bytes()
    try:
        return from_bytes(data)
    except CellfuseError as error:
        cause = f"is {kind[0]}" if (kind := kind_of(data)) else f"holds no tensor of numbers ({error})"
        raise InputError(f"{path.name} {cause}. Fix: give an ONNX TensorProto, or an .npy file.") from None


def is_tensor(path: Path) -> bool:
    """Whether the file holds a tensor, or is named as the zoo names one."""
    try:
        read_tensor(path)
    except (InputError, OSError):
        return bool(re.fullmatch(_TENSOR_FILE, path.name, re.IGNORECASE))
    return True


def read_data_set(
    folder: Path, model: OnnxModel | OnnxFile
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    if len(sets := data_sets(folder)) != 1:
        found = f"{len(sets)} data sets" if sets else "no input_0.pb or output_0.pb"
        raise InputError(f"it holds {found}. Fix: give one folder of such files, such as test_data_set_0.")
    inputs, outputs = ([x.name for x in ports] for ports in (model.inputs, model.outputs))
    optional = [x.name for x in model.overridable]
    return _side(sets[0], "input", inputs, optional), _side(sets[0], "output", outputs, [])


def _side(folder: Path, side: str, ports: Sequence[str], optional: Sequence[str]) -> dict[str, np.ndarray]:
    """A tensor belongs to the port that it names. If it names none, its file's number decides."""
    found: dict[str, np.ndarray] = {}
    for number, path in _numbered(folder, rf"{side}_(\d+)\.pb"):
        name, array = read_tensor(path)
        if name not in ports and name not in optional:
            if number >= len(ports):
                raise InputError(
                    f"it has {path.name}, but the model's {side}s are numbered up to {len(ports) - 1}. "
                    "Fix: give the data of this model, numbered from 0."
                )
            name = ports[number]
        if name in found:
            raise InputError(
                f"{path.name} is the second file for the {side} {name!r}. "
                "Fix: give each tensor the name of its port, or leave all the names empty."
            )
        found[name] = array
    return found
