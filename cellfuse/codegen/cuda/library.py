"""Which products go to cuBLAS: the large plain ones."""

from __future__ import annotations

import itertools

from cellfuse.codegen.cuda.actions import Gemm, Matrix
from cellfuse.codegen.cuda.sizing import likely
from cellfuse.codegen.kernels import Kernel, Store
from cellfuse.codegen.scalars import Buffer, Fold, Load
from cellfuse.ir.graph import FLOAT32, Value
from cellfuse.ir.primitives import Dot
from cellfuse.ir.symbolic import Dim, Symbol, Var, leaves, nonnegative, product, stride, substitute, volume

# cuBLAS cannot join a graph or take an epilogue, and a call costs the host about 40 us.
MIN_WORK = 1 << 29
MIN_SIDE = 16


def is_large_product(value: Value) -> bool:
    if not isinstance(op := value.op, Dot) or value.dtype != FLOAT32:
        return False
    sizes = op.sizes(value.inputs[0].shape, value.inputs[1].shape)
    inner = likely(product(sizes[label] for label in op.contracted))
    return inner >= MIN_SIDE and likely(value.size) * inner >= MIN_WORK


def _matrix(buffer: Buffer, offset: Dim, batch: Var | None, rows: Var, columns: Var) -> Matrix | None:
    axes = [axis for axis in (batch, rows, columns) if axis]
    steps = [step for axis in axes if (step := stride(offset, axis)) is not None]
    start = substitute(offset, dict.fromkeys(axes, 0))
    if len(steps) < len(axes) or not all(isinstance(x, Symbol) for n in (start, *steps) for x in leaves(n)):
        return None
    *between, down, across = steps
    by_rows = across == 1 and nonnegative(down - columns.extent)
    by_columns = down == 1 and nonnegative(across - rows.extent)
    if not (by_rows or by_columns) or not all(map(nonnegative, between)):
        return None
    return Matrix(buffer, start, between[0] if between else 0, down, across)


def as_gemm(kernel: Kernel) -> Gemm | None:
    """The kernel as a call of cuBLAS, if it only stores a large product of two plain matrices."""
    match kernel.stores:
        case [
            Store(target, offset, Fold(axes=[inner], factors=(Load(mask=()) as a, Load(mask=()) as b)), ())
        ]:
            is_large = likely(kernel.points * inner.extent) >= MIN_WORK
        case _:
            return None
    if a.dtype != FLOAT32 or len(kernel.axes) not in (2, 3) or not is_large:
        return None
    found = []
    for rows, columns, *others in itertools.permutations(kernel.axes):
        batch = others[0] if others else None
        sizes = volume(others), rows.extent, columns.extent, inner.extent
        result = _matrix(target, offset, batch, rows, columns)
        for x, y in ((a, b), (b, a)):
            left = _matrix(x.buffer, x.offset, batch, rows, inner)
            right = _matrix(y.buffer, y.offset, batch, inner, columns)
            if left and right and result and result.column_stride == 1:
                found.append(Gemm(left, right, result, *sizes))
    return min(found, key=lambda gemm: likely(gemm.batch), default=None)
