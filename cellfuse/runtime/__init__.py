"""Executors: one for each target, loaded only when it is asked for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cellfuse.errors import compiling

if TYPE_CHECKING:
    from cellfuse.base.options import Options
    from cellfuse.ir.graph import Graph
    from cellfuse.ir.symbolic import Symbol
    from cellfuse.runtime.executable import Executable

TARGETS = ("cpu", "cuda", "cuda-emulated", "numpy")


@compiling()
def build(graph: Graph, symbols: Sequence[Symbol], target: str, options: Options) -> Executable:
    """Compiles a frontend's graph, whose sizes are written in `symbols`, for one of `TARGETS`."""
    if target == "numpy":
        from cellfuse.runtime.reference import ReferenceExecutable

        return ReferenceExecutable(graph, options.float64)
    from cellfuse.codegen import pipeline

    executable: Executable
    if target == "cpu":
        from cellfuse.runtime.cpu import CpuExecutable, jit

        executable = CpuExecutable(
            pipeline.for_cpu(graph, symbols, jit.host(), options.dump).program, options
        )
    else:
        from cellfuse.runtime.cuda import CudaExecutable, open_device

        executable = CudaExecutable(
            pipeline.for_cuda(graph, symbols, options.dump).program, open_device(target)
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

    return cuda.sources(pipeline.for_cuda(graph, symbols, options.dump).program)
