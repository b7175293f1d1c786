"""Builds a product over words, for rounded operands and for those that were bytes all along."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cellfuse.ir import ops
from cellfuse.ir import primitives as p
from cellfuse.ir.folding import apply, as_array, const
from cellfuse.ir.graph import INT32, Operand, Value
from cellfuse.ir.narrow import BYTES, SIGNED_BYTES, NarrowConv, NarrowDot, Operands, Recode
from cellfuse.ir.scope import estimate
from cellfuse.ir.symbolic import ceildiv, nonnegative, product

MAX_BYTE_DEPTH = 2**31 // 255**2  # terms that cannot overflow int32


class ByteWeights(NamedTuple):
    words: Value
    sums: Value  # of each column


@dataclass(frozen=True)
class Side:
    """One operand of a product."""

    value: Value
    summed: tuple[int, ...]  # the axes that one result reads along. Words are made along the first
    kept: dict[int, int]  # for each other axis, its place in the result

    @property
    def rows(self) -> int:
        return estimate(product(self.value.shape[axis] for axis in self.kept))

    def aligned(self, each: Value, rank: int) -> Value:
        """Makes a value with a number for each row broadcast against the result."""
        order = sorted(self.kept, key=self.kept.__getitem__)
        sizes = {place: each.shape[axis] for axis, place in self.kept.items()}
        return ops.reshape(
            ops.transpose(each, [*order, *self.summed]), [sizes.get(n, 1) for n in range(rank)]
        )

    def parts(self, x: Value, count: int) -> list[Value]:
        """Cuts `x` into the parts whose elements share a word. Each is one run, to load as vectors."""
        axis = self.summed[0]
        size = ceildiv(x.shape[axis], count)
        x = ops.pad(x, [(0, size * count - n if a == axis else 0) for a, n in enumerate(x.shape)])
        return [ops.slice_axis(x, axis, n * size, size) for n in range(count)]

    def as_bytes(self, w: Value) -> ByteWeights:
        """Packs weights in -128..127."""
        parts = self.parts(ops.cast(w, np.dtype(np.uint8)), 4) if isinstance(w.op, p.Const) else ()
        arrays = [array for x in parts if (array := as_array(x)) is not None]
        if len(arrays) == 4:  # far quicker than folding the shifts
            words = const(np.ascontiguousarray(np.stack(arrays, -1)).view("<i4")[..., 0], INT32)
        else:
            words = byte_words(self.parts(w & 255, 4))
        return ByteWeights(words, ops.sum(w, self.summed, True))


@dataclass(frozen=True)
class Product:
    """A matrix product or a convolution, seen alike."""

    result: Value
    op: p.Dot | p.Conv
    x: Side
    w: Side

    @classmethod
    def of(cls, result: Value, swapped: bool = False) -> Product | None:
        """With `swapped`, a matrix product's left operand is taken for the weights."""
        op, (x, w) = result.op, result.inputs
        if type(op) is p.Conv and op.groups == 1:
            sliding = [n for n, window in enumerate(op.windows, 2) if window != p.Window(1)]
            kept = {n: n for n in range(x.rank) if n not in (1, *sliding)}
            return cls(result, op, Side(x, (1, *sliding), kept), Side(w, (*range(1, w.rank),), {0: 1}))
        if type(op) is not p.Dot or not op.contracted:
            return None
        if any(len(set(x)) < len(x) or not set(x) >= set(op.contracted) for x in (op.left, op.right)):
            return None
        if swapped:
            op, x, w = p.Dot(op.right, op.left, op.result), w, x
        sizes, places = op.sizes(x.shape, w.shape), op.result
        summed = sorted(op.contracted, key=lambda label: -estimate(sizes[label]))

        def side(value: Value, labels: Sequence[int]) -> Side:
            kept = {n: places.index(label) for n, label in enumerate(labels) if label in places}
            return Side(value, tuple(map(labels.index, summed)), kept)

        return cls(result, op, side(x, op.left), side(w, op.right))

    @property
    def depth(self) -> int:
        """The terms of one sum."""
        return estimate(product(self.w.value.shape[axis] for axis in self.w.summed))

    @property
    def takes_bytes(self) -> bool:
        """Whether its sums fit in int32, and any padding can be stored."""
        windows = self.op.windows if isinstance(self.op, p.Conv) else ()
        return (
            all(isinstance(self.w.value.shape[axis], int) for axis in self.w.summed)
            and self.depth <= MAX_BYTE_DEPTH
            and all(x.spread == 1 and nonnegative(x.before) and nonnegative(x.after) for x in windows)
        )

    def over(self, operands: Operands, x: Value, w: Value) -> Value:
        op = self.op
        if isinstance(op, p.Conv):
            return apply(NarrowConv(op.windows, op.groups, operands), [x, w])[0]
        return apply(NarrowDot(op.left, op.right, op.result, operands), [x, w])[0]

    def per_column(self, each: Value) -> Value:
        return self.w.aligned(each, self.result.rank)

    def of_bytes(self, operands: Operands, x: Value, zero: Operand, w: ByteWeights) -> Value:
        """The product of `x - zero` with `w`, in int32. `x` holds words."""
        if isinstance(zero, int) and zero == 0:
            return self.over(operands, x, w.words)
        padded = self
        if isinstance(self.op, p.Conv):  # whose own padding would not be at the zero point
            windows = self.op.windows
            fill = (ops.scalar(zero, INT32) & 255) * 0x01010101
            x = ops.pad(x, [(0, 0), (0, 0), *((each.before, each.after) for each in windows)], fill)
            padded = replace(self, op=p.Conv(tuple(replace(each, before=0, after=0) for each in windows), 1))
        return padded.over(operands, x, w.words) - self.per_column(w.sums) * zero


def bytes_for(levels: range) -> Operands:
    return SIGNED_BYTES if levels.start < 0 else BYTES


def recoded(function: str, *operands: Value) -> Value:
    return apply(Recode(function), operands)[0]


def byte_words(parts: Sequence[Value]) -> Value:
    """Words of the lowest bytes of four int32 values, whose two middle bytes must be zero."""
    words = parts[0] & 255
    for n, part in enumerate(parts[1:], 1):
        words = words | ops.elementwise("shl", part, 8 * n)
    return words
