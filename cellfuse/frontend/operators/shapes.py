"""Constants, shapes, and the operators that only rearrange."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Literal

import numpy as np

from cellfuse import limits
from cellfuse.errors import ModelError
from cellfuse.frontend.operators.pointwise import as_one_number
from cellfuse.frontend.probes import Prober
from cellfuse.frontend.table import Dims, DType, Ints, lowering
from cellfuse.ir import ops, scope
from cellfuse.ir.folding import as_sizes, const, sizes
from cellfuse.ir.graph import FLOAT32, FLOAT64, INT64, Value
from cellfuse.ir.primitives import require
from cellfuse.ir.symbolic import MAX_SIZE, Dim, ceildiv, product


def positive_or_zero(size: Dim) -> Dim:
    """`max(size, 0)`, by a guard: a symbolic axis is never empty."""
    return size if scope.at_least(size, 1, assume=True) else 0


def checked_shape(shape: Sequence[Dim]) -> list[Dim]:
    require(all(scope.at_least(size, 0, assume=True) for size in shape), f"{list(shape)} has a negative size")
    if any(isinstance(size, int) and size > MAX_SIZE for size in shape):
        raise limits.exceeded(f"the shape {list(shape)}", f"{MAX_SIZE:,} elements", "use smaller sizes")
    return [positive_or_zero(size) for size in shape]


@lowering("Constant", keeps_halves=True)
def constant(
    *,
    value: np.ndarray | None = None,
    sparse_value: np.ndarray | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
) -> Value:
    forms = [(value, None), (sparse_value, None), (value_int, INT64), (value_ints, INT64)]
    forms += [(value_float, FLOAT32), (value_floats, FLOAT32)]  # type: ignore[list-item]
    given = [form for form in forms if form[0] is not None]
    if len(given) != 1:
        raise ModelError(f"it has {len(given)} values, but needs exactly one")
    return const(*given[0])


@lowering("ConstantOfShape")
def constant_of_shape(shape: Dims, *, value: np.ndarray | None = None) -> Value:
    fill = const(0, FLOAT32) if value is None else as_one_number(const(value), "value")
    return ops.broadcast(fill, checked_shape(shape))


@lowering("Shape", keeps_halves=True)
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return sizes(list(x.shape[start:end]))


@lowering("Size", keeps_halves=True)
def size_of(x: Value) -> Value:
    return sizes(x.size)


@lowering("Range")
def value_range(
    start: Value, limit: Value, delta: Value, *, stash_type: DType = FLOAT32, prober: Prober
) -> Value:
    start, limit, delta = (as_one_number(x, "each input") for x in (start, limit, delta))
    dtype = start.dtype
    if dtype.kind == "f" and any(as_sizes(x) is None for x in (start, limit, delta)):
        span = ops.cast(limit - start, FLOAT64) / ops.cast(delta, FLOAT64)
        (count,) = prober.dims(ops.cast(ops.elementwise("ceil", span), INT64))
        wide = np.promote_types(dtype, stash_type)
        steps = ops.cast(ops.iota(positive_or_zero(count)), wide)
        return ops.cast(ops.cast(start, wide) + steps * ops.cast(delta, wide), dtype)
    (distance,), (step,) = prober.dims(limit - start), prober.ints(delta)
    require(step != 0, "delta is 0")
    positions = ops.iota(positive_or_zero(ceildiv(distance if step > 0 else -distance, abs(step))))
    positions = ops.cast(positions if step == 1 else positions * step, dtype)
    return positions if as_sizes(start) == 0 else positions + start


@lowering("EyeLike", keeps_halves=True)
def eye_like(x: Value, *, dtype: DType | None = None, k: int = 0) -> Value:
    require(x.rank == 2, f"{x.type} is not a matrix")
    return ops.cast(ops.equal(ops.coordinates(x.shape, 0) + k, ops.coordinates(x.shape, 1)), dtype or x.dtype)


@lowering("Reshape", keeps_halves=True)
def reshape(x: Value, shape: Dims, *, allowzero: int = 0) -> Value:
    wanted = [size if scope.at_least(size, 1, assume=True) else scope.specialise(size) for size in shape]
    problem = f"cannot reshape {list(x.shape)} to {wanted}"
    require(
        wanted.count(-1) <= 1 and all(scope.at_least(size, -1) for size in wanted if isinstance(size, int)),
        problem,
    )
    if not allowzero:
        require(0 not in wanted[x.rank :], problem)
        wanted = [x.shape[axis] if size == 0 else size for axis, size in enumerate(wanted)]
    if -1 in wanted:
        # Sizes on both sides cancel first, empty ones too: [0, 0, -1] keeps the features of an empty batch.
        given, taken = Counter(x.shape), Counter(size for size in wanted if size != -1)
        have, others = product((given - taken).elements()), product((taken - given).elements())
        require(others != 0 and scope.equal(have % others, 0, assume=True), problem)
        wanted[wanted.index(-1)] = have // others
    return ops.reshape(x, wanted)


@lowering("Flatten", keeps_halves=True)
def flatten(x: Value, *, axis: int = 1) -> Value:
    require(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for rank {x.rank}")
    return ops.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@lowering("Squeeze", keeps_halves=True)
def squeeze(x: Value, axes: Ints = ()) -> Value:
    return ops.squeeze(x, axes or [axis for axis, size in enumerate(x.shape) if scope.equal(size, 1)])


@lowering("Unsqueeze", keeps_halves=True)
def unsqueeze(x: Value, axes: Ints) -> Value:
    return ops.unsqueeze(x, axes)


@lowering("Transpose", keeps_halves=True)
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return ops.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@lowering("Expand", keeps_halves=True)
def expand(x: Value, shape: Dims) -> Value:
    return ops.broadcast(x, ops.broadcast_shapes(x.shape, checked_shape(shape)))


@lowering("Tile", since=6, keeps_halves=True)
def tile(x: Value, repeats: Dims) -> Value:
    require(len(repeats) == x.rank, f"{len(repeats)} repeats do not fit {x.type}")
    pairs = list(zip(checked_shape(repeats), x.shape, strict=True))
    spaced = ops.reshape(x, [size for pair in pairs for size in (1, pair[1])])
    repeated = ops.broadcast(spaced, [size for pair in pairs for size in pair])
    return ops.reshape(repeated, [count * size for count, size in pairs])


@lowering("Concat", since=4, keeps_halves=True)
def concat(*pieces: Value, axis: int) -> Value:
    # onnxruntime lets an empty piece have any sizes.
    filled = [piece for piece in pieces if piece.size != 0 or piece.rank != pieces[0].rank]
    return ops.concat(filled or pieces, axis)


def _image_shape(x: Value, blocksize: int) -> tuple[Dim, ...]:
    require(x.rank == 4 and blocksize > 0, f"cannot move blocks of {blocksize} in {x.type}")
    return x.shape


@lowering("DepthToSpace", keeps_halves=True)
def depth_to_space(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    batch, channels, height, width = _image_shape(x, blocksize)
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    split, order = ((*block, depth), (3, 4, 1, 5, 2)) if mode == "DCR" else ((depth, *block), (1, 4, 2, 5, 3))
    moved = ops.transpose(ops.reshape(x, (batch, *split, height, width)), (0, *order))
    return ops.reshape(moved, (batch, depth, height * blocksize, width * blocksize))


@lowering("SpaceToDepth", keeps_halves=True)
def space_to_depth(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    batch, channels, height, width = _image_shape(x, blocksize)
    rows, columns = height // blocksize, width // blocksize
    blocks = ops.reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    moved = ops.transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return ops.reshape(moved, (batch, channels * blocksize**2, rows, columns))
