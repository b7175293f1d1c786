"""Lays a call's temporaries out in one arena, from their lifetimes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cellfuse.codegen.kernels import Loop, Step, all_steps, touched
from cellfuse.codegen.scalars import Buffer
from cellfuse.ir.scope import estimate
from cellfuse.ir.symbolic import Dim, ceildiv, nonnegative


@dataclass(frozen=True)
class MemoryPlan:
    offsets: dict[Buffer, Dim]  # in bytes
    size: Dim


def buffers_of(step: Step) -> list[Buffer]:
    """Every buffer that must exist while the step runs."""
    reads, writes = touched([step])
    state = [buffer for inner in all_steps([step]) if isinstance(inner, Loop) for buffer in inner.state]
    return list(dict.fromkeys([*reads, *writes, *state]))


def plan_memory(uses: Sequence[Iterable[Buffer]], alignment: int = 64) -> MemoryPlan:
    """`uses` holds the buffers of each top-level step, in order. Only temporaries are placed."""
    lifetimes: dict[Buffer, range] = {}
    for time, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer.kind == "temporary":
                lifetimes[buffer] = range(lifetimes.get(buffer, range(time, time)).start, time + 1)

    def byte_size(buffer: Buffer) -> Dim:
        return buffer.size * buffer.dtype.itemsize

    def overlap(a: Buffer, b: Buffer) -> bool:
        return lifetimes[a].start < lifetimes[b].stop and lifetimes[b].start < lifetimes[a].stop

    # Largest first, each in the lowest gap that is provably wide enough for every size.
    spans: dict[Buffer, tuple[Dim, Dim]] = {}
    top: Dim = 0
    for buffer in sorted(lifetimes, key=lambda b: (isinstance(b.size, int), -estimate(byte_size(b)))):
        size = ceildiv(byte_size(buffer), alignment) * alignment
        taken = [span for other, span in spans.items() if overlap(buffer, other)]
        likely, width = [(estimate(below), estimate(above)) for below, above in taken], estimate(size)
        for start in sorted(dict.fromkeys([0, *(end for _, end in taken), top]), key=estimate):
            at = estimate(start)
            if any(below < at + width and at < above for below, above in likely):
                continue  # it collides at the likely sizes, so no proof is tried
            end = start + size
            if all(nonnegative(start - above) or nonnegative(below - end) for below, above in taken) and (
                nonnegative(top - end) or nonnegative(end - top)
            ):
                break
        else:
            start, end = top, top + size
        spans[buffer] = start, end
        top = top if nonnegative(top - end) else end
    return MemoryPlan({buffer: start for buffer, (start, _) in spans.items()}, top)
