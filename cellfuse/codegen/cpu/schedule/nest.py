"""What a kernel's schedule is, and the sizes that choosing one goes by."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cellfuse.codegen import scalars as s
from cellfuse.codegen.cpu.machine import Machine
from cellfuse.codegen.kernels import Kernel, Prefix
from cellfuse.ir.symbolic import Atom, Dim, Var, bounds, stride

_LONG_LINE = 64  # of a running sum


@dataclass(frozen=True)
class Surroundings:
    """The loop that a kernel runs in."""

    repeats: int = 1
    written: frozenset[s.Buffer] = frozenset()
    clock: frozenset[Atom] = frozenset()
    code_price: float = 0  # cycles that each instruction costs, for the time that compiling it takes

    def is_steady(self, load: s.Load) -> bool:
        return load.buffer not in self.written and self.clock.isdisjoint(load.leaves)


@dataclass(frozen=True)
class Slide:
    """A window that the rows of a tile overlap in, so that one load serves several of them."""

    row: Var
    tap: Var  # the fold's axis along the rows
    step: int  # taps from one row to the next
    taps: int  # that are written out together


@dataclass(frozen=True)
class Nest:
    """A kernel and its loops, outermost first, each with the sizes of its blocks."""

    kernel: Kernel
    blocks: dict[Var, tuple[int, ...]]
    lane: Var | None = None
    lanes: int = 1
    across: bool = False  # vectors lie along the last axis of each fold instead
    to_pack: tuple[s.Load, ...] = ()  # loads that expect to be laid out for this tile
    turned: tuple[s.Load, ...] = ()  # strided loads that are adjacent for the tile's rows
    panel: Var | None = None  # in packed offsets: where the current block of `lane` starts
    slide: Slide | None = None
    cycles: float = 0
    weight_bytes: int = 0
    has_cold_weights: bool = False  # they come from beyond the second cache

    def __str__(self) -> str:
        """Extents over block sizes, with v on the vector axis, as in "100/6 x 256/64v, folds 3*32"."""
        axes = [
            f"{axis.extent}{f'/{size}' * (size > 1)}{'v' * (axis is self.lane)}"
            for axis, (size, *_) in self.blocks.items()
        ]
        depths = [
            "*".join(str(axis.extent) for axis in x.axes) + "v" * self.across for x in self.kernel.folds()
        ]
        return (" x ".join(axes) or "1") + f", folds {' '.join(depths)}" * bool(depths)


def lanes_for(extent: Dim, dtype: np.dtype, machine: Machine) -> int:
    native = machine.vector_bytes // max(dtype.itemsize, 4)
    return min(native, 1 << (extent - 1).bit_length()) if isinstance(extent, int) else native


def is_crowded(x: s.Scalar, along: Var, uses: int) -> bool:
    """Whether a load's steps compete for a few sets of the cache, and its `uses` would pay for a copy."""
    step = stride(x.offset, along) if isinstance(x, s.Load) else None
    return uses >= 128 and isinstance(step, int) and step > 0 and step * x.dtype.itemsize % 1024 == 0


def has_long_lines(prefix: Prefix) -> bool:
    """Whether each line is a long run of memory. Vectors across such lines would fight over the cache."""
    return bounds(prefix.along.extent)[1] >= _LONG_LINE and stride(prefix.store.offset, prefix.along) in (
        1,
        -1,
    )
