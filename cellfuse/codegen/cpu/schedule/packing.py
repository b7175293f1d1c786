"""Lays weights out in the order in which a tile reads them.

Constants are rearranged while compiling. Other operands are copied by a kernel of their own.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cellfuse.codegen.axes import row_major
from cellfuse.codegen.cpu.machine import Machine
from cellfuse.codegen.cpu.schedule.nest import Nest, lanes_for
from cellfuse.codegen.kernels import Kernel, Store, tabulate
from cellfuse.codegen.scalars import Buffer, Load, Scalar, Substitution, cast
from cellfuse.ir.graph import BFLOAT16, FLOAT16, FLOAT32, INT32
from cellfuse.ir.symbolic import Var, ceildiv, volume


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
    table = np.empty([*shape[:-1], len(loads), width], loads[0].dtype)
    for n, load in enumerate(loads):
        values = tabulate(load, [*outer, *inner, lane])
        if spare := -_extent(lane) % width:
            values = np.pad(values, [*[(0, 0)] * (values.ndim - 1), (0, spare)], "edge")
        table[..., n, :] = np.moveaxis(values.reshape(*values.shape[:-1], -1, width), -2, len(outer))
    table = _narrowest(table, narrow_for) if narrow_for and inner else table
    buffer = Buffer("constant", table.dtype, table.size, table.ravel())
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
