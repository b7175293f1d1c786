"""One function under construction, and what the program's buffers and variables are in it."""

from __future__ import annotations

from cellfuse.codegen.cpu.emit.access import Memory
from cellfuse.codegen.cpu.emit.builder import Function, Val
from cellfuse.codegen.cpu.emit.indices import Affine, Indices
from cellfuse.codegen.cpu.machine import Machine
from cellfuse.codegen.scalars import Buffer
from cellfuse.ir.graph import INT64
from cellfuse.ir.symbolic import Atom, Dim

ARGUMENTS = Val("%arguments", "ptr")
ERRORS = Buffer("errors", INT64, 2)  # see `Checked`


class Frame:
    """Whatever a function needs from its caller becomes a word of its one argument.

    Its text thus names no buffer, and layers of one shape share their code.
    """

    def __init__(self, machine: Machine, declarations: dict[str, str]) -> None:
        self.machine = machine
        self.f = Function(declarations, machine)
        self.indices = Indices(self.f)
        self.memory = Memory(self.indices, machine)
        self.pointers: dict[Buffer, Val] = {}
        self.atoms: dict[Atom, Affine] = {}
        self.captured: list[Buffer | Atom] = []

    def argument(self, position: int, element: str) -> Val:
        slot = self.f.pure(f"getelementptr i64, {ARGUMENTS}, i64 {position}", "ptr", 1)
        return self.f.pure(f"load {element}, {slot}", element, 1)

    def _capture(self, item: Buffer | Atom, element: str) -> Val:
        self.captured.append(item)
        return self.argument(len(self.captured) - 1, element)

    def pointer(self, buffer: Buffer) -> Val:
        if buffer not in self.pointers:
            self.pointers[buffer] = self._capture(buffer, "ptr")
        return self.pointers[buffer]

    def leaf(self, atom: Atom) -> Affine:
        if atom not in self.atoms:
            value = self._capture(atom, "i64")
            self.atoms[atom] = self.indices.of(value, atom.low, atom.high)
        return self.atoms[atom]

    def word_for(self, item: Buffer | Atom) -> Val:
        """What to pass to a function that has captured the item."""
        return self.pointer(item) if isinstance(item, Buffer) else self.indices.value(self.leaf(item))

    def index(self, value: Dim) -> Affine:
        return self.indices.evaluate(value, self.leaf)
