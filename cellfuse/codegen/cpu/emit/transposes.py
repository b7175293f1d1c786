"""Strided vectors whose neighbours in a tile lie next to them in memory move as one block, by shuffles."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from cellfuse.codegen.cpu.emit.access import Access, Memory
from cellfuse.codegen.cpu.emit.builder import Val, zeros
from cellfuse.codegen.cpu.emit.indices import Affine, combined


def blocks(memory: Memory, accesses: Iterable[Access], nearest: int) -> list[list[Access]]:
    """Runs of two or more accesses that are one element apart, with lanes more than `nearest` apart."""
    starts: dict[Access, set[int]] = defaultdict(set)
    for access in accesses:
        stride = memory.indices.stride(access.offset)
        if stride and (stride.terms or abs(stride.constant) > nearest) and not access.conditions:
            starts[replace(access, offset=Affine(access.offset.terms, 0))].add(access.offset.constant)
    runs: list[list[Access]] = []
    for access, constants in starts.items():
        for start in sorted(constants):
            if start - 1 not in constants or len(runs[-1]) == access.lanes:
                runs.append([])
            runs[-1].append(replace(access, offset=access.offset.plus(start)))
    return [run for run in runs if len(run) > 1]


def _lines(memory: Memory, first: Access) -> tuple[Affine, Val]:
    stride = memory.indices.stride(first.offset)
    assert stride
    return stride, memory.indices.address(first.base, first.offset.uniform, first.element)


def load_block(memory: Memory, run: Sequence[Access]) -> list[Val]:
    f, first, size = memory.f, run[0], 1 << (len(run) - 1).bit_length()
    (stride, start), lanes, element = _lines(memory, first), first.lanes, first.element
    pointers = (memory.indices.address(start, combined((stride, n)), element) for n in range(first.count))
    vectors = [
        memory.run(pointer, element, size if first.has_slack else len(run), size) for pointer in pointers
    ]
    vectors += [zeros(element, size)] * (lanes - first.count)
    while vectors[0].lanes < lanes:
        vectors = [
            f.shuffle(a, range(2 * a.lanes), b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    for _ in range(size.bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [f.shuffle(a, range(odd, 2 * lanes, 2), b) for odd in (0, 1) for a, b in pairs]
    return vectors[: len(run)]


def store_block(memory: Memory, run: Sequence[Access], values: Sequence[Val]) -> None:
    f, first, size = memory.f, run[0], 1 << (len(run) - 1).bit_length()
    (stride, start), lanes, element = _lines(memory, first), first.lanes, first.element
    vectors = [f.splat(value, lanes) for value in (*values, *values)][:size]
    zipped = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
    for _ in range(size.bit_length() - 1):
        pairs = zip(vectors[: size // 2], vectors[size // 2 :], strict=True)
        vectors = [f.shuffle(a, half, b) for a, b in pairs for half in (zipped[:lanes], zipped[lanes:])]
    # Lines with no gaps between them go out a whole vector at a time.
    together = lanes // size if stride == Affine((), size) and len(run) == size else 1
    for line in range(0, first.count, together):
        number, lane = divmod(line * size, lanes)
        pointer = memory.indices.address(start, combined((stride, line)), element)
        memory.store_run(
            pointer, vectors[number], range(lane, lane + len(run) * min(together, first.count - line))
        )
