"""`cellfuse inspect`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Option

from cellfuse.base.memory_report import format_bytes
from cellfuse.cli import flags, output
from cellfuse.cli.tables import kernel_columns, table
from cellfuse.errors import InputError

if TYPE_CHECKING:
    from cellfuse.tools.inspect.description import Cell, Description

LISTED_KERNELS = 20


def inspect_command(
    model: flags.ModelPath,
    ir: Annotated[bool, Option("--ir", help="Adds the optimised tensor IR and the kernel IR.")] = False,
    memory: Annotated[bool, Option("--memory", help="Adds the largest buffers, by node.")] = False,
    kernels: Annotated[bool, Option("--kernels", help="Lists every kernel, however many.")] = False,
    values: flags.InputFlags = None,
    archive: flags.InputsFile = None,
    target: Annotated[str, Option(metavar="T", help="cpu, or cuda, which needs no GPU here.")] = "cpu",
    threads: flags.Threads = None,
    precision: flags.Precision = None,
    shape: flags.ShapeFlags = None,
    dim: flags.DimFlags = None,
    seed: flags.Seed = 0,
    as_json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Shows a model's inputs, state, cells, kernels and memory, and what its exporter got wrong."""
    with output.reporting_errors(as_json, debug):
        from cellfuse.model import compile
        from cellfuse.tools.inspect.description import describe

        compiled_for = {"auto": "cpu", "cpu": "cpu", "cuda": "cuda", "cuda-emulated": "cuda"}.get(target)
        if compiled_for is None:
            raise InputError(f"the target {target!r} has no kernels to inspect. Fix: use 'cpu' or 'cuda'.")
        opened = compile(model, "cpu", threads, flags.parse_shapes(shape, dim), precision=precision)
        given = flags.parse_inputs(opened.file, values, archive)
        found = describe(opened, compiled_for, given, seed, ir, strict=ir or memory or kernels)
        if as_json:
            output.say_json({"ok": True, "model": str(model), **asdict(found)})
        else:
            output.say("\n".join(_lines(found, memory, kernels)))


def _lines(found: "Description", memory: bool, every_kernel: bool) -> Iterator[str]:
    for title, args in (("inputs", found.inputs), ("outputs", found.outputs)):
        yield title
        yield from table([[repr(x.name), x.type, str(x.shape).replace("None", "?")] for x in args])
    yield "state" if found.state else "state: none is fed back"
    yield from table([[repr(y), "->", repr(x)] for y, x in found.state.items()])
    for axis, along in found.along.items():
        delays = ", ".join(f"{name!r} {delay}" for name, delay in along.delay.items())
        yield f"along {axis!r}: " + (along.refusal or f"streams with a hop of {along.hop}; delays: {delays}")
    if found.memory:
        shapes = ", ".join(f"{name!r} {list(shape)}" for name, shape in found.shapes.items())
        yield f"\ncompiled for {found.target} at {shapes}"
        yield "cells" if found.cells else "cells: no loop; a cell written as plain nodes is among the kernels"
        for cell in found.cells:
            yield f"  {cell.node}: {_cell(cell)}"
            yield from (f"    schedule: {schedule}" for schedule in cell.schedules)
        if found.narrowed or found.precision:
            yield "narrowed" if found.narrowed else f"narrowed: nothing would gain from {found.precision}"
            yield from table([[node, operands] for node, operands in found.narrowed.items()])
        yield f"kernels: {len(found.kernels)}"
        listed = found.kernels if every_kernel else found.kernels[:LISTED_KERNELS]
        yield from table([kernel_columns(x.schedule, x.nodes) for x in listed])
        if unlisted := len(found.kernels) - len(listed):
            yield f"  and {unlisted} more: pass --kernels"
        sizes = map(
            format_bytes, (found.memory.arena_bytes, found.memory.weight_bytes, found.memory.output_bytes)
        )
        yield "memory" if memory else "memory: arena {}, weights {}, outputs {}".format(*sizes)
        yield from (f"  {line}".rstrip() for line in str(found.memory).splitlines() if memory)
    yield "\ntraps" if found.traps else "\ntraps: none found"
    yield from (f"  {trap}" for trap in found.traps)
    yield from (f"note: {note}" for note in found.notes)
    for level, text in (found.ir or {}).items():
        yield f"\n{level} IR\n{text.rstrip()}"


def _cell(cell: "Cell") -> str:
    steps = "steps that data decides" if cell.steps is None else f"{cell.steps} step{'s' * (cell.steps != 1)}"
    state = " and ".join(str(list(shape)) for shape in cell.state) or "none"
    return f"{steps}, {' and '.join(cell.directions)}{', ragged' * cell.ragged}, state {state}"
