"""Object code and its weights, loaded and callable. Needs nothing of the compiler."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cellfuse.base.concurrency import Recent
from cellfuse.base.memory_report import MemoryReport
from cellfuse.base.tensor_info import dtype_named
from cellfuse.codegen.arena import Arena
from cellfuse.codegen.cpu.emit import convention
from cellfuse.ir.symbolic import Dim, Symbol, evaluate
from cellfuse.runtime import capacity
from cellfuse.runtime.cpu import entry, jit, pages, threads
from cellfuse.runtime.cpu.arenas import IdleArenas
from cellfuse.runtime.executable import BoundCall, Carried, Executable, ExpectedInput, Into, Sizes

KEPT_SETTINGS = 256


@dataclass(frozen=True)
class Setting:
    """An `Outline` at one call's sizes, in plain numbers and names."""

    outputs: Sequence[tuple[str, Sequence[int]]]  # dtypes and shapes
    symbols: Sequence[int]  # their values, then any offsets in the arena
    arena_bytes: int
    threads: int
    releases_gil: bool

    @property
    def call_bytes(self) -> int:
        outputs = (math.prod(shape) * dtype_named(dtype).itemsize for dtype, shape in self.outputs)
        return self.arena_bytes + sum(outputs)


@dataclass(frozen=True)
class Outline:
    """What a call must know of the machine code, with its sizes still symbolic."""

    inputs: int
    outputs: Sequence[tuple[str, Sequence[Dim]]]
    symbols: Sequence[Symbol]
    checks: Sequence[tuple[Dim, Dim, str, str]]  # the fields of each `Bounded`
    arena: Arena
    takes_offsets: bool
    threads: int
    is_threaded: bool
    worth_threads: Dim  # where it is not negative
    worth_releasing_gil: Dim


class NativeExecutable(Executable):
    def __init__(
        self, code: Sequence[bytes], constants: np.ndarray, outline: Outline, exports: Sequence[str] = ()
    ) -> None:
        """`code` holds object files, and `constants` come from `pages.allocate`."""
        self.code, self.constants, self.outline = code, constants, outline
        self.library = jit.load(code, ["run", *exports], threads.functions() if outline.is_threaded else None)
        self.arenas = IdleArenas()
        self._settings = Recent[Setting](KEPT_SETTINGS)

    def setting(self, sizes: Sizes) -> Setting:
        key = tuple([sizes[symbol] for symbol in self.outline.symbols])
        return self._settings.get(key) or self._settings.put(key, self._new_setting(sizes))

    def _new_setting(self, sizes: Sizes) -> Setting:
        outline = self.outline
        layout = outline.arena.layout(sizes)
        offsets = layout.offsets if outline.takes_offsets else ()
        return Setting(
            outputs=[(dtype, [evaluate(size, sizes) for size in shape]) for dtype, shape in outline.outputs],
            symbols=[*(sizes[symbol] for symbol in outline.symbols), *offsets],
            arena_bytes=layout.size + convention.SLACK,
            threads=outline.threads if evaluate(outline.worth_threads, sizes) >= 0 else 1,
            releases_gil=evaluate(outline.worth_releasing_gil, sizes) >= 0,
        )

    def memory(self, sizes: Sizes) -> MemoryReport:
        arena = self.outline.arena
        return arena.report(sizes, arena.layout(sizes).size, len(self.constants) - convention.SLACK)

    def run(self, arguments: Sequence[Any], sizes: Sizes, into: Into = None) -> list[Any]:
        setting, arrays = self.setting(sizes), [np.asarray(x) for x in arguments]
        copied = sum(x.nbytes for x in arrays if not (x.flags.c_contiguous and x.flags.aligned))
        with capacity.room_for(setting.call_bytes + copied, partial(self.memory, sizes)):
            feed = {str(n): np.require(x, requirements=["C", "A"]) for n, x in enumerate(arrays)}
            expected = [ExpectedInput(name, x.dtype, x.shape, int(name), None) for name, x in feed.items()]
            held = {self.outline.inputs + position: array for position, array in (into or {}).items()}
            with self.arenas.lending(setting.arena_bytes):
                results = self._bind(expected, setting, sizes, held)(feed)
        assert results is not None
        for position, array in sorted((into or {}).items()):
            results.insert(position, array)
        return results

    def bind(self, expected: Sequence[ExpectedInput], sizes: Sizes) -> BoundCall:
        setting = self.setting(sizes)
        if setting.call_bytes >= capacity.LARGE:
            return super().bind(expected, sizes)  # so that every call asks for room
        return self._bind(expected, setting, sizes)

    def bind_carrying(self, expected: Sequence[ExpectedInput], sizes: Sizes, carried: Carried) -> BoundCall:
        setting = self.setting(sizes)
        if setting.call_bytes >= capacity.LARGE:
            return super().bind_carrying(expected, sizes, carried)
        slots = [*(x.parameter for x in carried.inputs), *(self.outline.inputs + n for n in carried.results)]
        held = dict(zip(slots, [*carried.source, *carried.destination], strict=True))
        return self._bind(expected, setting, sizes, held)

    def _bind(
        self,
        expected: Sequence[ExpectedInput],
        setting: Setting,
        sizes: Sizes,
        held: Mapping[int, np.ndarray] | None = None,
    ) -> BoundCall:
        """Makes a bound call. `held` has the arrays of every call, by input and then output position."""
        held, first_output = held or {}, self.outline.inputs

        def make_arena() -> np.ndarray:
            with capacity.reporting(partial(self.memory, sizes)):
                return pages.allocate(setting.arena_bytes)

        def fail(check: int, value: int) -> None:
            if check == entry.NO_MEMORY:
                raise capacity.OutOfMemoryError("the system refused room for the outputs", self.memory(sizes))
            from cellfuse.ir.primitives import Bounded

            low, high, subject, fix = self.outline.checks[check - 1]
            raise Bounded(low, high, subject, fix).error(value, evaluate(low, sizes), evaluate(high, sizes))

        words = [0] * (convention.FIRST_ARRAY + first_output + len(setting.outputs))
        words[convention.CONSTANTS] = self.constants.ctypes.data
        words[convention.THREAD_COUNT] = setting.threads
        for position, array in held.items():
            words[convention.FIRST_ARRAY + position] = array.ctypes.data
        binding = entry.Binding(
            owner=(self, held),
            run=self.library["run"],
            words=[*words, *setting.symbols],
            inputs=tuple(expected),
            outputs=[
                (convention.FIRST_ARRAY + position, dtype_named(dtype), tuple(shape))
                for position, (dtype, shape) in enumerate(setting.outputs, first_output)
                if position not in held
            ],
            arena_bytes=setting.arena_bytes,
            arenas=self.arenas.suiting(setting.arena_bytes),
            make_arena=make_arena,
            fail=fail,
            releases_gil=setting.releases_gil,
        )
        return entry.bind(binding)
