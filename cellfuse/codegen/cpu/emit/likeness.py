"""Tells which steps would get the same function, so that each of those is written only once."""

from __future__ import annotations

from dataclasses import is_dataclass
from typing import Any

from cellfuse.codegen.cpu.schedule.loops import PART, PARTS
from cellfuse.codegen.cpu.schedule.program import Schedule
from cellfuse.codegen.kernels import Kernel, Step
from cellfuse.codegen.scalars import Buffer, Lookup, Scalar
from cellfuse.ir.scope import estimate
from cellfuse.ir.symbolic import Binary, Expr, Symbol, Var


class Likeness:
    """A step and its schedule, with numbers in place of its buffers, variables and symbols.

    Steps with equal keys differ only in those, and `items` lists them in the same order for each.
    It reads every field and every table of the schedule, so that a new one cannot be overlooked.
    """

    def __init__(self, step: Step, schedule: Schedule) -> None:
        self._tables = [x for x in vars(schedule).values() if isinstance(x, dict | set)]
        self.numbers: dict[Any, int] = {}
        self._tokens: list[Any] = []
        self._add(step)
        self.key, self.items = tuple(self._tokens), list(self.numbers)

    def _add(self, item: Any) -> None:
        tokens, kind = self._tokens, type(item)
        tokens.append(kind)
        if kind is Expr:
            tokens.append(len(item.terms))
            for atoms, factor in item.terms:
                tokens += len(atoms), factor
                for atom in atoms:
                    self._add(atom)
        elif kind is tuple or kind is dict:
            tokens.append(len(item))
            for part in item.items() if kind is dict else item:
                self._add(part)
        elif kind is Binary:
            self._add((item.function, item.left, item.right))
        elif kind is Lookup:
            self._add((item.scalar, item.high))
        elif item is PART or item is PARTS or not (kind is Var or kind is Symbol or is_dataclass(item)):
            tokens.append(item)
        elif not isinstance(item, Scalar | Buffer | Var | Symbol | Step):
            self._add(_fields(item))
        elif item in self.numbers:
            tokens.append(self.numbers[item])
        else:
            self.numbers[item] = len(self.numbers)
            if isinstance(item, Kernel):
                self._add(tuple(item.scalars()))  # operands first, which keeps the recursion shallow
            self._add(_fields(item))
            for number, table in enumerate(() if isinstance(item, Scalar) else self._tables):
                if item in table:
                    self._add((number, table[item] if isinstance(table, dict) else None))
            tokens.append(None)


def _fields(item: Any) -> tuple[Any, ...]:
    """All that can matter to the code. Names and contents do not."""
    if isinstance(item, Buffer):
        return item.kind, item.dtype, estimate(item.size)
    if isinstance(item, Var | Symbol):
        return item.low, item.high, getattr(item, "extent", None)
    return tuple(getattr(item, name) for name in item.__dataclass_fields__ if name != "origins")
