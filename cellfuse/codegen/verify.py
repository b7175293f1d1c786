"""The invariants of the kernel IR, checked before any target schedules a program."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cellfuse.codegen.kernels import Branch, Kernel, Loop, Prefix, Program, Repeat, Step, touched
from cellfuse.codegen.printer import format_program
from cellfuse.codegen.scalars import Buffer, Checked, Fold, Lookup, walk
from cellfuse.errors import InternalError
from cellfuse.ir.symbolic import Atom, bounds, leaves


def verify_program(program: Program) -> None:
    """Raises an `InternalError` that names the first fault, and shows the step that has it."""
    written: set[Buffer] = set()
    for step in program.steps:
        for fault in _faults([step], frozenset(program.symbols), written, program):
            raise InternalError(
                f"invalid kernel IR: {fault}\n{format_program(replace(program, steps=(step,)))}"
            )
    for number, buffer in enumerate(program.outputs):
        if buffer.size != 0 and buffer not in written:
            raise InternalError(f"invalid kernel IR: nothing writes output {number}")


def _faults(
    steps: Sequence[Step], bound: frozenset[Atom], written: set[Buffer], program: Program
) -> Iterator[str]:
    """Walks the steps in the order in which they run, adding to `written` what each may write."""
    for step in steps:
        reads, writes = touched([step], inner=False)
        if any(x.kind != "constant" and x not in written and x not in program.inputs for x in reads):
            yield "a buffer is read before anything writes it"
        if any(buffer.kind in ("input", "constant") for buffer in writes):
            yield "an input or a constant is written"
        match step:
            case Kernel():
                if any(axis.extent == 1 for axis in step.axes) or not set(step.serial) <= set(step.axes):
                    yield "an axis has the extent 1, or a serial axis is not the kernel's own"
                yield from _kernel_faults(step, bound, program)
            case Prefix():
                yield from _kernel_faults(step.kernel, bound, program)
            case Loop():
                inside = step.setup + step.body
                if step.row and not all(isinstance(x, Kernel) and x.axes[:1] == (step.row,) for x in inside):
                    yield "a loop over rows holds a step that does not start with the row axis"
                if any((a.dtype, a.size) != (b.dtype, b.size) for a, b in step.swaps):
                    yield "the two buffers of a carry differ in type or size"
                yield from _faults(step.setup, bound, written, program)
                yield from _faults(
                    step.body, bound | {step.step, step.time, step.remaining}, written, program
                )
            case Branch():
                before = set(written)
                yield from _faults(step.if_true, bound, written, program)
                yield from _faults(step.if_false, bound, before, program)
                written |= before
            case Repeat():
                yield from _faults(step.body, bound, written, program)
        written.update(writes)


def _kernel_faults(kernel: Kernel, bound: frozenset[Atom], program: Program) -> Iterator[str]:
    used = leaves(kernel.points).union(
        *(store.value.leaves for store in kernel.stores),
        *(leaves(index) for store in kernel.stores for index in (store.offset, *store.when)),
    )
    if unbound := [x for x in used.difference(bound, kernel.axes) if not isinstance(x, Lookup)]:
        yield f"nothing binds {min(unbound)}"
    if any(store.value.dtype != store.buffer.dtype for store in kernel.stores):
        yield "a value is stored in a buffer of another type"
    for x in kernel.scalars():
        if isinstance(x, Fold) and any(isinstance(inner, Fold) for inner in walk([x.body])):
            yield "a fold lies inside another"
        if isinstance(x, Checked) and x.check not in range(len(program.checks)):
            yield f"the program has no check {x.check}"
    for buffer, offset, conditions in kernel.accesses():
        low, high = bounds(offset)
        if not conditions and (high < 0 or low >= bounds(buffer.size)[1]):
            yield f"the offset {offset} lies outside a buffer of {buffer.size} elements"
