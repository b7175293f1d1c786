"""Writing arrays to .npz files, and describing them in a line."""

from __future__ import annotations

import io
import math
import zipfile
from collections.abc import Mapping
from typing import IO, Any

import numpy as np


class Spooled:
    """An array that grows along one axis, a piece at a time, and is kept in a file and not in memory."""

    def __init__(self, file: IO[bytes], axis: int, like: np.ndarray) -> None:
        self.file, self.axis, self.dtype = file, axis, like.dtype
        self.shape = [*like.shape[:axis], 0, *like.shape[axis + 1 :]]
        self._pieces: list[tuple[int, int]] = []  # where each starts in the file, and its bytes
        self._extremes = np.empty(0, like.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def append(self, piece: np.ndarray) -> None:
        self.shape[self.axis] += piece.shape[self.axis]
        if piece.size:
            self._pieces.append((self.file.tell(), self.file.write(_storable(piece).tobytes())))
            seen = np.append(self._extremes, [piece.min(), piece.max()])
            self._extremes = np.array([seen.min(), seen.max()])

    def min(self) -> Any:
        return self._extremes[0]

    def max(self) -> Any:
        return self._extremes[1]

    def save(self, member: IO[bytes]) -> None:
        """Writes an .npy file, in which each position before the axis has its part of every piece."""
        kind = np.lib.format.dtype_to_descr(_storable(self._extremes[:0].astype(self.dtype)).dtype)
        header = {"descr": kind, "fortran_order": False, "shape": tuple(self.shape)}
        np.lib.format.write_array_header_1_0(member, header)
        for row in range(rows := math.prod(self.shape[: self.axis])):
            for start, size in self._pieces:
                self.file.seek(start + size // rows * row)
                member.write(self.file.read(size // rows))

    def tolist(self) -> Any:
        self.save(whole := io.BytesIO())
        whole.seek(0)
        return np.load(whole).tolist()


def _storable(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def write_archive(arrays: Mapping[str, np.ndarray | Spooled], file: IO[bytes]) -> None:
    """Writes an .npz file, under any names, unlike `numpy.savez`. bfloat16 has no .npy form, so it widens."""
    with zipfile.ZipFile(file, "w") as zipped:
        for name, array in arrays.items():
            with zipped.open(f"{name}.npy", "w", force_zip64=True) as member:
                if isinstance(array, Spooled):
                    array.save(member)
                else:
                    np.save(member, _storable(array))


def describe_array(array: np.ndarray | Spooled) -> str:
    text = f"{array.dtype} {list(array.shape)}"
    if not array.size:
        return text
    low, high = (
        str(x) if array.dtype.kind in "iu" else f"{float(x):.6g}" for x in (array.min(), array.max())
    )
    return f"{text} = {low}" if array.size == 1 else f"{text} in {low}..{high}"


def describe_input(name: str, array: np.ndarray, reason: str | None) -> str:
    return f"{name!r}: {describe_array(array)}; {'given' if reason is None else f'guessed: {reason}'}"
