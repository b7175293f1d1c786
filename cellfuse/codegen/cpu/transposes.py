"""Strided vectors whose neighbours in a tile lie next to them in memory move as one block, by shuffles."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from cellfuse.codegen.cpu.access import Memory, Place
from cellfuse.codegen.cpu.builder import Val, zeros
from cellfuse.codegen.cpu.indices import Affine, combined


def blocks(memory: Memory, places: Iterable[Place], nearest: int) -> list[list[Place]]:
    """Runs of two or more places that are one element apart, with lanes more than `nearest` apart."""
    starts: dict[Place, set[int]] = defaultdict(set)
    for place in places:
        stride = memory.indices.stride(place.offset)
        if stride and (stride.terms or abs(stride.constant) > nearest) and not place.conditions:
            starts[replace(place, offset=Affine(place.offset.terms, 0))].add(place.offset.constant)
    runs: list[list[Place]] = []
    for place, constants in starts.items():
        for start in sorted(constants):
            if start - 1 not in constants or len(runs[-1]) == place.lanes:
                runs.append([])
            runs[-1].append(replace(place, offset=place.offset.plus(start)))
    return [run for run in runs if len(run) > 1]


def _lines(memory: Memory, first: Place) -> tuple[Affine, Val]:
    stride = memory.indices.stride(first.offset)
    assert stride
    return stride, memory.indices.address(first.base, first.offset.uniform, first.element)


def load_block(memory: Memory, run: Sequence[Place]) -> list[Val]:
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


def store_block(memory: Memory, run: Sequence[Place], values: Sequence[Val]) -> None:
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
