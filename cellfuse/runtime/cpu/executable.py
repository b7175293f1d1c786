"""A graph as one native function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cellfuse.codegen.cpu import module
from cellfuse.codegen.cpu.machine import Machine
from cellfuse.codegen.lower import Policy, lower
from cellfuse.ir.graph import Graph
from cellfuse.ir.symbolic import Symbol, evaluate
from cellfuse.options import Options
from cellfuse.runtime.cpu import entry, jit, pages
from cellfuse.runtime.executable import BoundCall, Executable, ExpectedInput, Sizes, failed_check

_SHORT_CALL = 10_000  # cycles, below which other threads gain less than giving up the GIL costs


class CpuExecutable(Executable):
    def __init__(
        self, graph: Graph, symbols: Sequence[Symbol], options: Options, machine: Machine | None = None
    ) -> None:
        machine = machine or jit.host()
        self.program = lower(graph, symbols, Policy(channels_last=True))
        generated = module.generate(self.program, machine)
        self.source, self.arena_bytes = generated.source, generated.arena_bytes
        self.is_short = not symbols and generated.cycles < _SHORT_CALL
        self.constants = pages.allocate(generated.constants.size)
        self.constants[: generated.constants.size] = generated.constants
        self.library = jit.load(jit.object_code(self.source, machine), ["run"])
        self.arenas: list[np.ndarray] = []

    def sources(self) -> dict[str, str]:
        return {"model.ll": self.source}

    def run(self, arguments: Sequence[Any], sizes: Sizes) -> list[Any]:
        feed = {str(n): np.require(np.asarray(x), requirements=["C", "A"]) for n, x in enumerate(arguments)}
        expected = [ExpectedInput(name, x.dtype, x.shape, int(name), None) for name, x in feed.items()]
        results = self.bind(expected, sizes)(feed)
        assert results is not None
        return results

    def bind(self, expected: Sequence[ExpectedInput], sizes: Sizes) -> BoundCall:
        program, arena_bytes = self.program, evaluate(self.arena_bytes, sizes)

        def fail(*error_words: int) -> None:
            raise failed_check(self.program, error_words, sizes)  # and keeps `self` alive

        words = [0] * (module.FIRST_ARRAY + len(program.inputs) + len(program.outputs))
        words[module.CONSTANTS] = self.constants.ctypes.data
        call = entry.Call(
            run=self.library["run"],
            words=[*words, *(sizes[symbol] for symbol in program.symbols)],
            inputs=tuple(expected),
            outputs=list(zip((x.dtype for x in program.outputs), program.output_shapes(sizes), strict=True)),
            arena_bytes=arena_bytes,
            arenas=self.arenas,
            make_arena=lambda: pages.allocate(arena_bytes),
            fail=fail,
            releases_gil=not self.is_short,
        )
        return entry.bind(call)
