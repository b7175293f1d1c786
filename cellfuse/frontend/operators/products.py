"""Matrix products and Einsum."""

from __future__ import annotations

import re
from collections.abc import Sequence

from cellfuse.errors import ModelError
from cellfuse.frontend.operators.pointwise import in_floats
from cellfuse.frontend.table import lowering
from cellfuse.ir import ops, scope
from cellfuse.ir.graph import Value
from cellfuse.ir.primitives import require
from cellfuse.ir.symbolic import Dim

Labels = list[int]  # a letter's code, or a negative number for an axis of the ellipsis

lowering("MatMul")(lambda a, b: a @ b)


def scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else in_floats(lambda x: x * factor, x)


@lowering("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    require(a.rank >= 1 and b.rank == 2, f"A needs an axis and B must be a matrix, not {a.type} and {b.type}")
    *rows, inner, columns = range(a.rank + 1)
    left = [*rows[:-1], inner, *rows[-1:]] if transA else [*rows, inner]
    y = scaled(ops.dot(a, left, b, [columns, inner] if transB else [inner, columns], [*rows, columns]), alpha)
    return y if c is None or beta == 0 else y + ops.broadcast(scaled(c, beta), y.shape)


def _labels(term: str, rank: int) -> Labels:
    before, ellipsis, after = term.partition("...")
    hidden = rank - len(before + after)
    require(hidden >= 0 if ellipsis else hidden == 0, f"the term {term!r} does not fit rank {rank}")
    return [*map(ord, before), *range(-hidden, 0), *map(ord, after)]


def _parse(equation: str, operands: Sequence[Value]) -> tuple[list[Labels], Labels]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    wellformed = all(re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", term) for term in (*terms, right))
    if not wellformed or len(terms) != len(operands):
        raise ModelError(f"{equation!r} is no equation for {len(operands)} operands")
    inputs = [_labels(term, x.rank) for term, x in zip(terms, operands, strict=True)]
    seen = [label for labels in inputs for label in labels]
    if not arrow:
        return inputs, sorted({label for label in seen if label < 0 or seen.count(label) == 1})
    hidden = len({label for label in seen if label < 0}) if "..." in right else 0
    result = _labels(right, len(right.replace(".", "")) + hidden)
    if len(set(result)) < len(result) or not set(result) <= set(seen):
        raise ModelError(f"the result of {equation!r} repeats a label, or has one that no operand has")
    return inputs, result


def _diagonals(x: Value, labels: Labels) -> tuple[Value, Labels]:
    """Leaves each label once. A diagonal is a strided slice of its two axes merged."""
    for second, label in enumerate(labels):
        if (first := labels.index(label)) < second:
            size = x.shape[first]
            require(scope.equal(size, x.shape[second], assume=True), f"{x.type} has no diagonal there")
            others = [axis for axis in range(x.rank) if axis not in (first, second)]
            merged = ops.reshape(
                ops.transpose(x, [*others, first, second]), [*(x.shape[a] for a in others), size * size]
            )
            diagonal = ops.slice_axis(merged, -1, 0, size, scope.specialise(size) + 1)
            return _diagonals(diagonal, [*(labels[axis] for axis in others), label])
    return x, labels


def _keeping(x: Value, labels: Labels, kept: Sequence[int]) -> tuple[Value, Labels]:
    summed = [axis for axis, label in enumerate(labels) if label not in kept]
    return ops.sum(x, summed), [label for label in labels if label in kept]


@lowering("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    inputs, result = _parse(equation, operands)
    terms = [_diagonals(x, labels) for x, labels in zip(operands, inputs, strict=True)]
    sizes: dict[int, Dim] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            (sizes[label],) = ops.broadcast_shapes([sizes.get(label, 1)], [size])
    terms = [(ops.broadcast(x, [sizes[label] for label in labels]), labels) for x, labels in terms]
    x, labels = terms.pop(0)
    while terms:
        y, others = terms.pop(0)
        later = [*result, *(label for _, pending in terms for label in pending)]
        left, right = _keeping(x, labels, later + others), _keeping(y, others, later + labels)
        labels = [label for label in dict.fromkeys(later) if label in labels + others]
        x = ops.dot(*left, *right, labels)
    x, labels = _keeping(x, labels, result)
    return ops.transpose(x, [labels.index(label) for label in result])
