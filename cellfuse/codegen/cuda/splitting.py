"""Splits work with few points and long sums into stages that fill the GPU."""

from __future__ import annotations

import math
from dataclasses import replace

from cellfuse.codegen import scalars as s
from cellfuse.codegen.axes import row_major
from cellfuse.codegen.cuda.sizing import likely
from cellfuse.codegen.cuda.source import Module
from cellfuse.codegen.cuda.sweep import fold_size, memory_order
from cellfuse.codegen.kernels import Kernel, Prefix, Step, Store
from cellfuse.ir.functions import identity
from cellfuse.ir.symbolic import Var, ceildiv, minimum, unflatten, volume

CHUNK = 8192  # elements that one block takes of a long fold or running sum
FEW_BLOCKS = 128
SHORTEST_PART = 64  # of a product's sum
PARTIAL_SUMS = 1 << 20  # enough to give every multiprocessor a few large tiles


def _chunked(
    value: s.Scalar, function: str, axes: tuple[Var, ...]
) -> tuple[Var, Var, s.Substitution, s.Scalar]:
    """Recasts `axes` as chunks: gives the two new axes, the change to them, and the padded value."""
    size = volume(axes)
    chunk, within = Var("chunk", ceildiv(size, CHUNK)), Var("within", CHUNK)
    position = chunk.expr * CHUNK + within.expr
    old = unflatten(minimum(position, size - 1), [axis.extent for axis in axes])
    change = s.Substitution(dict(zip(axes, old, strict=True)))
    nothing = s.literal(identity(function, value.dtype), value.dtype)
    return chunk, within, change, s.apply("where", s.holds([size - 1 - position]), change(value), nothing)


def _partials(axes: tuple[Var, ...], fold: s.Scalar, origins: tuple[str, ...]) -> tuple[Kernel, s.Scalar]:
    """A kernel that stores the fold at every point, and the load of it."""
    buffer = s.Buffer("temporary", fold.dtype, volume(axes))
    return Kernel(axes, (Store(buffer, row_major(axes), fold),), origins), s.load(buffer, row_major(axes))


def spread_out(step: Step) -> list[Step]:
    """Splits a very long reduction or running sum into stages. Their temporaries go in the arena."""
    if isinstance(step, Kernel) and not step.serial and likely(step.points) < FEW_BLOCKS:
        stages: list[Step] = []
        totals: dict[s.Scalar, s.Scalar] = {}
        for fold in step.folds():
            if likely(volume(fold.axes)) >= 4 * CHUNK:
                chunk, within, _, body = _chunked(fold.body, fold.function, fold.axes)
                first, part = _partials(
                    (*step.axes, chunk), s.Fold(fold.function, (within,), body), step.origins
                )
                totals[fold] = s.Fold(fold.function, (chunk,), part)
                stages.append(first)
        return [*stages, step.rewritten(s.Substitution({}, totals))] if stages else [step]
    if not isinstance(step, Prefix) or likely(step.along.extent) < 4 * CHUNK:
        return [step]
    if likely(volume(step.axes)) >= FEW_BLOCKS:
        return [step]
    chunk, within, change, body = _chunked(step.store.value, step.function, (step.along,))
    axes = (*step.axes, chunk)
    sums, part = _partials(axes, s.Fold(step.function, (within,), body), step.origins)
    before = s.Buffer("temporary", body.dtype, sums.points)
    running = Prefix(
        step.axes, chunk, Store(before, row_major(axes), part), step.function, True, step.origins
    )
    inside = step.along.extent - 1 - chunk.expr * CHUNK - within.expr
    store = Store(step.store.buffer, change.index(step.store.offset), body, (inside,))
    return [
        sums,
        running,
        replace(step, axes=axes, along=within, store=store, start=s.load(before, row_major(axes))),
    ]


def split_products(module: Module, kernel: Kernel) -> tuple[Kernel, Kernel] | None:
    """Products that share their axes, as partial sums in scratch memory and a kernel that finishes them."""
    folds = kernel.folds()
    longest = max(folds[0].axes, key=lambda axis: likely(axis.extent))
    wanted = min(fold_size(kernel) // SHORTEST_PART, PARTIAL_SUMS // (likely(kernel.points) * len(folds)), 16)
    if wanted < 4 or not isinstance(longest.extent, int):
        return None
    count = math.gcd(longest.extent, 1 << wanted.bit_length() - 1)
    if count < 4 or count == longest.extent:
        return None
    part, within = Var("part", count), Var("within", longest.extent // count)
    change = s.Substitution({longest: part.expr * within.extent + within.expr})
    summed = tuple(within if axis is longest else axis for axis in folds[0].axes)
    axes = (part, *memory_order(kernel.axes, kernel.stores[0].offset))
    stores, totals = [], {}
    module.reuse_scratch()
    for fold in folds:
        buffer = module.buffer("scratch", fold.dtype, kernel.points * count)
        stores.append(Store(buffer, row_major(axes), s.Fold("add", summed, change(fold.body))))
        totals[fold] = s.Fold("add", (part,), s.load(buffer, row_major(axes)))
    return Kernel(axes, tuple(stores), kernel.origins), kernel.rewritten(s.Substitution({}, totals))
