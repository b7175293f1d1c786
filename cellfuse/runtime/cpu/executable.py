"""A graph as one native function."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from cellfuse.codegen.cpu import module
from cellfuse.codegen.cpu.machine import Machine
from cellfuse.codegen.cpu.plan import CYCLE, THREADED_CALL
from cellfuse.codegen.kernels import Step
from cellfuse.codegen.lower import Policy, lower
from cellfuse.ir.graph import Graph
from cellfuse.ir.symbolic import Symbol, evaluate
from cellfuse.options import Options
from cellfuse.runtime.cpu import entry, jit, pages, threads
from cellfuse.runtime.executable import BoundCall, Executable, ExpectedInput, Sizes, failed_check

_SHORT_CALL = 10_000 * CYCLE  # below which other threads gain less than giving up the GIL costs


class CpuExecutable(Executable):
    def __init__(
        self,
        graph: Graph,
        symbols: Sequence[Symbol],
        options: Options,
        machine: Machine | None = None,
        profile: bool = False,
    ) -> None:
        machine = machine or jit.host()
        self.threads = threads.allowed(options.threads)
        self.program = lower(graph, symbols, Policy(channels_last=True))
        generated = module.generate(self.program, machine, self.threads, profile)
        self.source, self.arena_bytes = generated.source, generated.arena_bytes
        self.work = generated.work
        self.constants = pages.allocate(generated.constants.size)
        self.constants[: generated.constants.size] = generated.constants
        self.library = jit.load(
            jit.object_code(self.source, machine),
            ["run", "ticks"][: 1 + profile],
            threads.functions() if generated.is_threaded else None,
        )
        self.timed = generated.timed
        self.arenas: list[np.ndarray] = []

    def sources(self) -> dict[str, str]:
        return {"model.ll": self.source}

    def profile(self) -> list[tuple[Step, str, int]]:
        """If compiled to profile: each step, its schedule, and the clock ticks in it since the last look."""
        ticks = (ctypes.c_int64 * len(self.timed)).from_address(self.library["ticks"])
        rows = [(*timed, count) for timed, count in zip(self.timed, ticks, strict=True)]
        ctypes.memset(ticks, 0, ctypes.sizeof(ticks))
        return rows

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
        work = evaluate(self.work, sizes)
        words[module.THREAD_COUNT] = self.threads if work >= THREADED_CALL else 1
        call = entry.Call(
            run=self.library["run"],
            words=[*words, *(sizes[symbol] for symbol in program.symbols)],
            inputs=tuple(expected),
            outputs=list(zip((x.dtype for x in program.outputs), program.output_shapes(sizes), strict=True)),
            arena_bytes=min(arena_bytes, sys.maxsize),
            arenas=self.arenas,
            make_arena=lambda: pages.allocate(arena_bytes),
            fail=fail,
            releases_gil=work >= _SHORT_CALL,
        )
        return entry.bind(call)
