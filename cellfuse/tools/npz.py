"""Arrays in .npy and .npz files. Nothing is ever unpickled."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Collection, Mapping
from typing import IO

import numpy as np

from cellfuse.errors import InputError


def _read(path: str | os.PathLike[str], mapped: bool = False) -> np.ndarray | dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file:
            loaded = np.load(path, "r", False) if mapped else np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else {k: np.asarray(x) for k, x in loaded.items()}
    except OSError as error:
        raise InputError(f"cannot read {os.fspath(path)!r}: {error.strerror}. Fix: check the path.") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(
            f"{os.fspath(path)!r} is damaged, or holds something other than plain NumPy arrays. "
            "Fix: write it with numpy.save or numpy.savez, without Python objects."
        ) from None


def read_array(path: str | os.PathLike[str], mapped: bool = False) -> np.ndarray:
    """Reads an .npy file. With `mapped`, only the parts that are used are read from the disk."""
    array = _read(path, mapped)
    if isinstance(array, dict):
        raise InputError(f"{os.fspath(path)!r} is an archive, not one array. Fix: pass it with --inputs.")
    return array


def read_arrays(
    path: str | os.PathLike[str], outputs: Collection[str] = ()
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Reads inputs and outputs. Keys are "in:NAME", "out:NAME", or a name: an input unless in `outputs`."""
    arrays = _read(path)
    if not isinstance(arrays, dict):
        raise InputError(f"{os.fspath(path)!r} is one array, not an archive. Fix: pass it with -i NAME=FILE.")
    found: dict[str, dict[str, np.ndarray]] = {"in": {}, "out": {}}
    for key, array in arrays.items():
        side, colon, name = key.partition(":")
        if key in outputs or not colon or side not in found:
            side, name = "out" if key in outputs else "in", key
        found[side][name] = array
    return found["in"], found["out"]


def write_archive(arrays: Mapping[str, np.ndarray], file: IO[bytes]) -> None:
    """Writes an .npz file, under any names, unlike `numpy.savez`. bfloat16 has no .npy form, so it widens."""
    with zipfile.ZipFile(file, "w") as zipped:
        for name, array in arrays.items():
            with zipped.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(np.float32) if array.dtype.name == "bfloat16" else array)


def describe_array(array: np.ndarray) -> str:
    text = f"{array.dtype} {list(array.shape)}"
    if not array.size:
        return text
    low, high = (
        str(x) if array.dtype.kind in "iu" else f"{float(x):.6g}" for x in (array.min(), array.max())
    )
    return f"{text} = {low}" if array.size == 1 else f"{text} in {low}..{high}"


def describe_input(name: str, array: np.ndarray, reason: str | None) -> str:
    return f"{name!r}: {describe_array(array)}; {'given' if reason is None else f'guessed: {reason}'}"
