"""Compiles a graph for one of the targets. Each target is imported only when it is asked for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cellfuse.base.options import PRECISIONS, Options
from cellfuse.errors import InputError, compiling

if TYPE_CHECKING:
    from cellfuse.ir.graph import Graph
    from cellfuse.ir.symbolic import Symbol
    from cellfuse.runtime.executable import Executable
    from cellfuse.runtime.notes import Notes

TARGETS = ("cpu", "cuda", "cuda-emulated", "numpy")


def check_options(target: str, options: Options) -> None:
    if target not in (choices := ("auto", *TARGETS)):
        raise InputError(f"there is no target {target!r}. Fix: use one of {', '.join(choices)}.")
    if options.threads is not None and (type(options.threads) is not int or options.threads < 1):
        raise InputError(f"threads is {options.threads!r}. Fix: give a whole number from 1 up, or None.")
    if options.precision is not None and not (
        isinstance(options.precision, str) and options.precision in PRECISIONS
    ):
        names = ", ".join(map(repr, PRECISIONS))
        raise InputError(f"there is no precision {options.precision!r}. Fix: use one of {names}, or None.")
    if options.float64 and target != "numpy":
        raise InputError("only the numpy target computes in float64 on request. Fix: add target='numpy'.")


def machine_name(options: Options) -> str:
    """What CPU code depends on, besides its graph, the options and cellfuse."""
    from cellfuse.runtime.cpu import jit, threads

    return f"{jit.compiler_name(jit.host())} {threads.allowed(options.threads)}"


@compiling()
def build(
    graph: Graph, symbols: Sequence[Symbol], target: str, options: Options, notes: Notes | None = None
) -> Executable:
    """Compiles a frontend's graph, whose sizes are written in `symbols`, for one of `TARGETS`."""
    if target == "numpy":
        from cellfuse.runtime.reference import ReferenceExecutable

        return ReferenceExecutable(graph, options.float64)
    from cellfuse.codegen import pipeline

    executable: Executable
    if target == "cpu":
        from cellfuse.runtime.cpu import jit
        from cellfuse.runtime.cpu.executable import CpuExecutable

        executable = CpuExecutable(
            pipeline.for_cpu(graph, symbols, jit.host(), options.dump, options.precision).program, options
        )
    else:
        from cellfuse.runtime.cuda import CudaExecutable, open_device

        executable = CudaExecutable(
            pipeline.for_cuda(graph, symbols, options.dump, options.precision).program,
            open_device(target),
            notes,
        )
    if options.dump:
        for name, text in executable.sources().items():
            (options.dump / name).write_text(text, encoding="utf-8")
    return executable


@compiling()
def sources(graph: Graph, symbols: Sequence[Symbol], target: str, options: Options) -> dict[str, str]:
    """The generated source for "cpu" or "cuda", by file name. Needs no GPU."""
    if target == "cpu":
        return build(graph, symbols, target, options).sources()
    from cellfuse.codegen import pipeline
    from cellfuse.runtime import cuda

    return cuda.sources(pipeline.for_cuda(graph, symbols, options.dump, options.precision).program)
