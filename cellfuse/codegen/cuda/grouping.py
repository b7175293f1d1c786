"""Decides which steps of a program share a launch. Memory is planned on the result."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from cellfuse.codegen.cuda.rows import MAX_KERNELS, RowRun, longest_run
from cellfuse.codegen.cuda.scan.cell import Cell
from cellfuse.codegen.cuda.scan.recurrence import Recurrence
from cellfuse.codegen.cuda.splitting import spread_out
from cellfuse.codegen.kernels import Kernel, Loop, Step, must_follow, with_nested

MAX_GROUPED_LOOPS = 2
MAX_WAITING = 16  # steps between two loops that are still paired


@dataclass(frozen=True)
class LoopGroup:
    """Loops of one shape that do not depend on each other, such as the directions of a layer."""

    cells: tuple[Cell, ...]


Unit: TypeAlias = Step | RowRun | LoopGroup | Recurrence


def steps_of(unit: Unit) -> Sequence[Step]:
    if isinstance(unit, LoopGroup):
        return [cell.loop for cell in unit.cells]
    if isinstance(unit, Recurrence):
        return [unit.loop]
    return unit.kernels if isinstance(unit, RowRun) else [unit]


def _with_loop_groups(steps: Sequence[Step]) -> list[Unit]:
    """Holds each loop back, with whatever must follow it, until the next loop shows if it is a partner."""
    units: list[Unit] = []
    held: list[Cell] = []
    waiting: list[Unit] = []

    def release() -> None:
        units.extend([LoopGroup(tuple(held)), *waiting] if held else [])
        held.clear()
        waiting.clear()

    for step in steps:
        cell = Cell.of(step) if isinstance(step, Loop) else None
        recurrence = Recurrence.of(step, cell) if isinstance(step, Loop) else None
        earlier = [*(c.loop for c in held), *(x for unit in waiting for x in steps_of(unit))]
        depends = bool(held) and must_follow([step], earlier)
        if recurrence or cell is None:
            (waiting if depends else units).append(recurrence or step)
        else:
            if depends or (held and cell.outline != held[0].outline):
                release()
            held.append(cell)
        if len(held) == MAX_GROUPED_LOOPS or len(waiting) == MAX_WAITING:
            release()
    release()
    return units


def group(steps: Sequence[Step]) -> list[Unit]:
    units: list[Unit] = []
    for _, run in itertools.groupby(_with_loop_groups(steps), key=type):
        pending = list(run)
        kernels = [step for step in pending if isinstance(step, Kernel)]
        if not kernels:
            units += pending
        while kernels:
            joined = longest_run(kernels[:MAX_KERNELS])
            units.append(joined if len(joined.kernels) > 1 else kernels[0])
            del kernels[: len(joined.kernels)]
    return units


def spread(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Splits the very long folds and running sums outside loops."""
    return tuple(part for step in steps for part in spread_out(with_nested(step, spread)))
