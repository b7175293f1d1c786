"""The kernel IR as text. Equal programs print the same."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from cellfuse.codegen import scalars as s
from cellfuse.codegen.kernels import Branch, Kernel, Loop, Prefix, Program, Repeat, Sort, Step
from cellfuse.ir.symbolic import Dim, Var


def format_program(program: Program) -> str:
    printer = _Printer()
    for buffer in program.inputs + program.outputs:
        printer.name(buffer)
    return "".join(f"{line}\n" for line in printer.steps(program.steps))


def _ranges(axes: Sequence[Var]) -> str:
    return ", ".join(f"{axis} < {axis.extent}" for axis in axes)


class _Printer:
    def __init__(self) -> None:
        self.buffers: dict[s.Buffer, str] = {}
        self.values: dict[s.Scalar, str] = {}

    def name(self, buffer: s.Buffer) -> str:
        return self.buffers.setdefault(buffer, f"{buffer.kind}{len(self.buffers)}")

    def index(self, value: Dim) -> str:
        text = str(value)
        for scalar in s.lookups([value]):
            text = text.replace(f"lookup({scalar.serial})", self.values[scalar])
        return text

    def conditions(self, conditions: s.Conditions, lead: str = " if ") -> str:
        return lead + " and ".join(f"{self.index(c)} >= 0" for c in conditions) if conditions else ""

    def steps(self, steps: Sequence[Step], indent: str = "") -> Iterator[str]:
        for step in steps:
            yield from (indent + line for line in self.step(step))

    def step(self, step: Step) -> Iterator[str]:
        match step:
            case Kernel():
                serial = f" in order of {list(step.serial)}" if step.serial else ""
                yield f"kernel {_ranges(step.axes)}{serial}  # {list(step.origins)}"
                yield from self.body(step)
            case Prefix():
                kind = "exclusive " * step.exclusive + step.function
                yield f"prefix {kind} along {_ranges([step.along])} for {_ranges(step.axes)}"
                yield from self.body(step.kernel)
            case Sort():
                keys = "descending " * step.descending + self.name(step.keys)
                yield f"{self.name(step.order)} = sort {keys} [{step.rows}, {step.length}]"
            case Loop():
                lengths = f" lengths {self.name(step.lengths)}" if step.lengths else ""
                swaps = [(self.name(a), self.name(b)) for a, b in step.swaps]
                direction = " in reverse" if step.reverse else ""
                yield f"loop {step.steps} steps{direction}, {step.rows} rows{lengths} {swaps}"
                yield from self.steps(step.setup, "  ")
                yield "each step"
                yield from self.steps(step.body, "  ")
            case Branch():
                yield f"if {self.name(step.flag)}"
                yield from self.steps(step.if_true, "  ")
                yield "else"
                yield from self.steps(step.if_false, "  ")
            case Repeat():
                yield f"while {self.name(step.flag)}"
                yield from self.steps(step.body, "  ")

    def body(self, kernel: Kernel) -> Iterator[str]:
        for number, scalar in enumerate(kernel.scalars()):
            self.values[scalar] = str(scalar.value) if isinstance(scalar, s.Literal) else f"%{number}"
            if not isinstance(scalar, s.Literal):
                yield f"  %{number} = {self.scalar(scalar)}"
        for x in kernel.stores:
            target = f"{self.name(x.buffer)}[{self.index(x.offset)}]"
            yield f"  {target} = {self.values[x.value]}{self.conditions(x.when)}"

    def scalar(self, scalar: s.Scalar) -> str:
        operands = ", ".join(self.values[operand] for operand in scalar.operands)
        match scalar:
            case s.Load(buffer, offset, mask):
                return f"{self.name(buffer)}[{self.index(offset)}]{self.conditions(mask)}"
            case s.Apply(function, _, dtype):
                return f"{dtype if function == 'cast' else function}({operands})"
            case s.Fold(function, axes):
                return f"{function} of {operands} over {_ranges(axes)}"
            case s.Checked(_, low, high):
                return f"{operands} checked in {low}..{high}"
            case s.Holds(conditions):
                return self.conditions(conditions, "")
        return self.index(scalar.indices[0])
