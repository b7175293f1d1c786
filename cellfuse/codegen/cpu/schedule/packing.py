"""Lays weights out in the order in which a tile reads them.

Constants are rearranged while compiling. Other operands are copied by a kernel of their own.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from cellfuse.base.concurrency import cached_property
from cellfuse.codegen.axes import row_major
from cellfuse.codegen.cpu.machine import Machine
from cellfuse.codegen.cpu.schedule.nest import Nest, lanes_for
from cellfuse.codegen.kernels import Kernel, Store, tabulate
from cellfuse.codegen.scalars import Buffer, Load, Scalar, Substitution, cast
from cellfuse.ir.graph import BFLOAT16, FLOAT16, FLOAT32, INT32
from cellfuse.ir.symbolic import Var, ceildiv, volume

_LARGE_TABLE = 1 << 16  # elements


class Panels(Buffer):
    """Weights in panels, which a large table writes straight to their last place without a copy between.

    Each view is [*outer, *inner, lane], and `shape` is [*outer, panel, *inner, view, width].
    """

    def __init__(self, views: Sequence[np.ndarray], shape: tuple[int, ...], outer: int) -> None:
        self.kind, self.dtype, self.size = "constant", views[0].dtype, math.prod(shape)
        self.views, self.shape, self.outer = views, shape, outer

    @property
    def key(self) -> Hashable:
        """Equal for two tables that arrange the same memory alike."""
        return self.shape, self.outer, *((x.ctypes.data, x.dtype, x.shape, x.strides) for x in self.views)

    @cached_property
    def data(self) -> np.ndarray:  # type: ignore[override]
        self.write(table := np.empty(math.prod(self.shape), self.dtype))
        return table

    def write(self, memory: np.ndarray) -> None:
        table = np.moveaxis(memory.view(self.dtype).reshape(self.shape), self.outer, -3)
        for n, values in enumerate(self.views):
            width = self.shape[-1]
            whole, rest = divmod(values.shape[-1], width)
            table[..., :whole, n, :] = values[..., : whole * width].reshape(*values.shape[:-1], whole, width)
            if rest:
                table[..., whole, n, :rest] = values[..., -rest:]
                table[..., whole, n, rest:] = values[..., -1:]


def pack(nest: Nest, machine: Machine) -> tuple[Nest, list[Kernel]]:
    """The nest with its operands moved, and the copies that must run before it."""
    if not nest.to_pack:
        return nest, []
    kernel, panel = nest.kernel, Var("panel", nest.lane.extent if nest.lane else 1)
    folded = list(dict.fromkeys(axis for fold in kernel.folds() for axis in fold.axes))
    groups: dict[tuple[tuple[Var, ...], np.dtype, bool], list[Load]] = defaultdict(list)
    for load in nest.to_pack:
        axes = tuple(axis for axis in (*nest.blocks, *folded) if axis in load.leaves)
        fixed = load.leaves == set(axes) and all(isinstance(axis.extent, int) for axis in axes)
        groups[axes, load.dtype, fixed and load.buffer.data is not None].append(load)
    moved: dict[Scalar, Scalar] = {}
    copies = []
    rows = math.prod(sizes[0] for axis, sizes in nest.blocks.items() if axis is not nest.lane)
    is_streamed = rows == 1 and nest.weight_bytes > machine.l1_bytes
    for (axes, dtype, is_constant), loads in groups.items():
        lane = nest.lane or axes[-1]
        outer = [axis for axis in axes if axis is not lane and axis not in folded]
        inner = [axis for axis in axes if axis is not lane and axis in folded]
        lanes = nest.lanes if nest.lane else lanes_for(lane.extent, dtype, machine)
        if not is_constant:
            copies.append(_staged(loads, outer + inner, lane, lanes, moved))
        elif nest.lane:
            moved |= _panels(
                loads, outer, inner, lane, nest.blocks[lane][0], panel, machine if is_streamed else None
            )
        else:
            moved |= _panels(
                loads, outer + inner, [], lane, -(-_extent(lane) // lanes) * lanes, Var("panel", 1), None
            )
    return replace(nest, kernel=kernel.rewritten(Substitution({}, moved)), panel=panel), copies


def _extent(axis: Var) -> int:
    assert isinstance(axis.extent, int)
    return axis.extent


def _panels(
    loads: Sequence[Load],
    outer: Sequence[Var],
    inner: Sequence[Var],
    lane: Var,
    width: int,
    panel: Var,
    narrow_for: Machine | None,
) -> dict[Scalar, Scalar]:
    """One table of [*outer, panel, *inner, load, width], so that a fold reads a single stream."""
    shape = [*map(_extent, outer), -(-_extent(lane) // width), *map(_extent, inner), width]
    views = [tabulate(load, [*outer, *inner, lane]) for load in loads]
    buffer: Buffer = Panels(views, (*shape[:-1], len(loads), width), len(outer))
    if (narrow_for and inner) or math.prod(shape) * len(loads) < _LARGE_TABLE:
        assert buffer.data is not None
        table = _narrowest(buffer.data, narrow_for) if narrow_for and inner else buffer.data
        buffer = Buffer("constant", table.dtype, table.size, table)
    depth = math.prod(map(_extent, inner)) * len(loads)
    start = (row_major(outer) * shape[len(outer)] * width + panel.expr) * depth + lane.expr - panel.expr
    return {
        x: cast(Load(buffer, start + (row_major(inner) * len(loads) + n) * width, ()), x.dtype)
        for n, x in enumerate(loads)
    }


def _narrowest(table: np.ndarray, machine: Machine) -> np.ndarray:
    """The same numbers in fewer bytes, if they fit exactly, as those of a quantised model do."""
    halves = (BFLOAT16, FLOAT16) if machine.widens_float16 else (BFLOAT16,)
    for dtype in {FLOAT32: (np.int8, np.int16, *halves), INT32: (np.int8, np.int16)}.get(table.dtype, ()):
        with np.errstate(all="ignore"):
            if all(np.array_equal(part.astype(dtype), part) for part in (table.flat[:256], table)):
                return table.astype(dtype)
    return table


def _staged(
    loads: Sequence[Load], axes: Sequence[Var], lane: Var, lanes: int, moved: dict[Scalar, Scalar]
) -> Kernel:
    width = ceildiv(lane.extent, lanes) * lanes
    row = width * len(loads)
    if isinstance(row, int) and row % 256 == 0:
        row += lanes  # or all rows would compete for a few sets of the cache
    buffer = Buffer("temporary", loads[0].dtype, volume(axes) * row)
    stores = [Store(buffer, row_major(axes) * row + n * width + lane.expr, x) for n, x in enumerate(loads)]
    moved |= {store.value: Load(buffer, store.offset, ()) for store in stores}
    return Kernel((*axes, lane), tuple(stores))
