"""Writing arrays to .npz files, and describing them in a line."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from typing import IO

import numpy as np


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
