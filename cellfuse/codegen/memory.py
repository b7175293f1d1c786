"""Finds when each of a call's temporaries is live, and so where it lies in the arena."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from cellfuse.codegen.arena import Arena, Block
from cellfuse.codegen.kernels import Branch, Loop, Step, all_steps, touched
from cellfuse.codegen.scalars import Buffer
from cellfuse.ir.scope import Scope
from cellfuse.ir.symbolic import Dim, Symbol

_MAX_BYTES = 2**62

T = TypeVar("T")


@dataclass(frozen=True)
class MemoryPlan:
    """Where the temporaries lie. If a size is symbolic, the offsets are `symbols`, set from a layout."""

    arena: Arena
    offsets: dict[Buffer, Dim]  # in bytes
    symbols: tuple[Symbol, ...]


def in_turn(steps: Sequence[Step], group: Callable[[Sequence[Step]], Sequence[T]]) -> Iterator[T | Branch]:
    """What runs as one, by the target's `group`. The sides of a branch count as if both ran."""
    for unit in group(steps):
        if isinstance(unit, Branch):
            yield Branch(unit.flag, (), ())
            yield from in_turn(unit.if_true, group)
            yield from in_turn(unit.if_false, group)
        else:
            yield unit


def buffers_of(step: Step) -> dict[Buffer, str]:
    """Every buffer that must exist while the step runs, and the node to name for it."""
    reads, writes = touched([step])
    state = [buffer for inner in all_steps([step]) if isinstance(inner, Loop) for buffer in inner.state]
    node = next((x.origins[-1] for x in all_steps([step]) if hasattr(x, "origins") and x.origins), "")
    return {buffer: buffer.origin or node for buffer in (*reads, *writes, *state)}


def plan_memory(uses: Sequence[Mapping[Buffer, str]], alignment: int = 64) -> MemoryPlan:
    """Gives each temporary an offset in the arena. `uses` holds the buffers of each step, in order."""
    blocks: dict[Buffer, Block] = {}
    for time, buffers in enumerate(uses):
        for buffer, node in buffers.items():
            if buffer in blocks:
                blocks[buffer] = replace(blocks[buffer], last=time)
            elif buffer.kind in ("temporary", "output"):
                blocks[buffer] = Block(
                    buffer.size * buffer.dtype.itemsize, time, time, node, buffer.dtype.name
                )
    placed = {buffer: block for buffer, block in blocks.items() if buffer.kind == "temporary"}
    outputs = tuple(block for buffer, block in blocks.items() if buffer.kind == "output")
    arena = Arena(tuple(placed.values()), outputs, alignment)
    if all(isinstance(buffer.size, int) for buffer in placed):
        return MemoryPlan(arena, dict(zip(placed, arena.layout({}).offsets, strict=True)), ())
    scope = Scope()
    offsets = {buffer: scope.symbol("offset", low=0, high=_MAX_BYTES).expr for buffer in placed}
    return MemoryPlan(arena, offsets, tuple(scope.symbols))
