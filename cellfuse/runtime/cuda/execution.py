"""Carries out a launch plan at one set of sizes: launch by launch at first, and as graphs when it recurs."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

from cellfuse.base.concurrency import Recent
from cellfuse.codegen.cuda.actions import Action, Choice, Gemm, Select, Steps, Until
from cellfuse.codegen.cuda.plan import LaunchPlan
from cellfuse.codegen.cuda.source import Launch, Module, frame_argument
from cellfuse.codegen.scalars import Buffer
from cellfuse.ir.symbolic import Dim, Symbol, evaluate
from cellfuse.runtime.capacity import OutOfMemoryError
from cellfuse.runtime.cuda.device import CudaDevice, Launcher, StridedMatrix

KEPT_SHAPES = 32  # the executions that each workspace keeps, with their graphs

Work: TypeAlias = "tuple[Launch, int] | Callable[[], None]"  # a launch and its step, or work for the host


@dataclass
class Loaded:
    """A module on the device, with the actions that use it."""

    module: Module
    actions: Sequence[Action]
    launchers: dict[Launch, Launcher]
    packed: tuple[Any, int] | None = None


class Region:
    """Device memory that grows on demand, and loses its contents when it does."""

    def __init__(self, device: CudaDevice) -> None:
        self.device, self.memory, self.address, self.size = device, None, 0, 0

    def resize(self, size: int) -> None:
        """Grows by at least a quarter if there is room, since freeing the old memory waits for the device."""
        ample = max(size, self.size * 5 // 4)
        self.memory, self.address, self.size = None, 0, 0  # first, so that both need not fit at once
        try:
            (self.memory, self.address), self.size = self.device.allocate(ample), ample
        except OutOfMemoryError:
            if ample == size:
                raise
            self.resize(size)


@dataclass
class Workspace:
    """The memory that the calls on one stream take turns to use."""

    device: CudaDevice
    plan: LaunchPlan
    constants: int
    arena: Region
    scratch: Region
    staging: Region  # for inputs and outputs that are on the host
    queue: Any = None  # the stream, kept so that CUDA gives its handle to no other
    last_call: Any = None  # a mark of its end, if one was made
    table: list[int] | None = None  # the inputs' and outputs' addresses, as the arena's table holds them
    executions: Recent[Execution] = field(default_factory=lambda: Recent(KEPT_SHAPES))
    retired: list[Any] = field(default_factory=list)  # scratch that the graphs of the call under way may use

    def forget_graphs(self) -> None:
        for execution in self.executions.values():
            execution.replays.clear()

    __del__ = forget_graphs  # replays form cycles, which would keep weights until the next collection

    def grow(self, region: Region, size: int) -> None:
        self.forget_graphs()  # they hold the old address
        if region is self.scratch:
            self.retired.append(region.memory)
        else:
            self.table = None
        region.resize(size)


class Execution:
    """A launch plan at one set of sizes, with the CUDA graphs that have been recorded for it."""

    def __init__(
        self, workspace: Workspace, sizes: Mapping[Symbol, int], choose: Callable[[Choice, Execution], Loaded]
    ) -> None:
        self._workspace = weakref.ref(workspace)  # it owns this, and its memory should go when it does
        memory = workspace.plan.memory
        layout = memory.arena.layout(sizes)
        self.device, self.choose = workspace.device, choose
        self.sizes = {**sizes, **dict(zip(memory.symbols, layout.offsets, strict=False))}
        self.loaded: dict[Module, Loaded] = {}
        self.replays: dict[Hashable, list[Callable[[], None]] | None] = {}
        self.arena_bytes = self.number(workspace.plan.addresses.header_bytes) + layout.size

    @property
    def workspace(self) -> Workspace:
        workspace = self._workspace()
        assert workspace is not None
        return workspace

    def number(self, value: Dim) -> int:
        return int(evaluate(value, self.sizes))

    def address(self, buffer: Buffer) -> int:
        workspace = self.workspace
        region, offset = workspace.plan.module.locate(buffer)
        if region == "table":
            assert workspace.table is not None
            return workspace.table[self.number(offset)]
        return (workspace.constants if region == "constants" else workspace.arena.address) + self.number(
            offset
        )

    def _own_addresses(self, module: Module) -> dict[Buffer, int]:
        packed = self.loaded[module].packed
        starts = {"packed": packed[1] if packed else 0, "scratch": self.workspace.scratch.address}
        return {
            buffer: starts[region] + self.number(offset) for buffer, (region, offset) in module.own.items()
        }

    def _is_set(self, flag: Buffer) -> bool:
        return any(self.device.read(self.address(flag), 1))

    def run(self, loaded: Loaded) -> None:
        self._repeatable(loaded.module, lambda: self._module_work(loaded))

    def run_once(self, loaded: Loaded, actions: Sequence[Action] | None = None) -> None:
        """Runs a module launch by launch, with no graph. `actions` take the place of its own."""
        self._perform(self._module_work(loaded, actions))

    def _perform(self, work: Iterable[Work]) -> None:
        for item in work:
            self._launch(*item) if isinstance(item, tuple) else item()

    def _repeatable(self, key: Hashable, work: Callable[[], Iterable[Work]]) -> None:
        if key not in self.replays:
            self._perform(work())
            self.replays[key] = None
            return
        for part in self.replays[key] or self._record(key, work):
            part()

    def _record(self, key: Hashable, listed: Callable[[], Iterable[Work]]) -> list[Callable[[], None]]:
        """Records the work as graphs. If a recording breaks, this call goes without, and the next retries."""
        work = list(listed())
        if key not in self.replays:  # the scratch region has moved since cuBLAS's operands were located
            work = list(listed())
        parts: list[Any] = []
        for are_launches, run in itertools.groupby(work, key=lambda item: isinstance(item, tuple)):
            items = list(run)
            parts += [self.device.capture(partial(self._perform, items))] if are_launches else items
        if None in parts:
            return [partial(self._perform, work)]
        self.replays[key] = parts
        return parts

    def _launch(self, launch: Launch, tick: int) -> None:
        workspace, loaded = self.workspace, self.loaded[launch.module]
        packed = loaded.packed[1] if loaded.packed else 0
        regions = (workspace.arena.address, workspace.constants, packed, workspace.scratch.address)
        if (blocks := self.number(launch.blocks)) > 0:
            loaded.launchers[launch](blocks, frame_argument(launch, regions, tick, self.sizes))

    def _module_work(self, loaded: Loaded, actions: Sequence[Action] | None = None) -> Iterator[Work]:
        module = loaded.module
        self.loaded[module] = loaded
        if (scratch_bytes := self.number(module.region_bytes["scratch"])) > self.workspace.scratch.size:
            self.workspace.grow(self.workspace.scratch, scratch_bytes)
        if module.on_load and loaded.packed is None:
            packed = self.device.allocate(self.number(module.region_bytes["packed"]))
            self.loaded[module] = replace(loaded, packed=packed)
            for launch in module.on_load:
                self._launch(launch, 0)
            self.device.finish()  # other streams will read it
            loaded.packed = packed  # last, so that a call that is interrupted leaves no half of it
        yield from self._work(loaded.actions if actions is None else actions)

    def _work(self, actions: Sequence[Action]) -> Iterator[Work]:
        """Yields the work of these actions. It is lazy, since a choice reads what earlier work wrote."""
        for action in actions:
            match action:
                case Launch():
                    yield action, 0
                case Choice():
                    yield from self._module_work(self.choose(action, self))
                case Gemm():
                    yield self._gemm(action)
                case Steps() if action.chunk > 1 and self.number(action.count) <= action.chunk:
                    yield from self._ticks(action, self.number(action.count))
                case _:
                    yield partial(self._control, action)

    def _ticks(self, steps: Steps, count: int) -> Iterator[Work]:
        for tick in range(count):
            yield from ((launch, tick) for launch in steps.body if isinstance(launch, Launch))
        yield steps.advance, count

    def _nested(self, actions: Sequence[Action]) -> None:
        self._repeatable(id(actions), lambda: self._work(actions))

    def _control(self, action: Steps | Select | Until) -> None:
        if isinstance(action, Select):
            self._nested(action.if_true if self._is_set(action.flag) else action.if_false)
        elif isinstance(action, Until):
            while self._is_set(action.flag):
                self._nested(action.body)
        elif action.chunk == 1:
            for _ in range(self.number(action.count)):
                self._repeatable(
                    action, lambda: itertools.chain(self._work(action.body), [(action.advance, 1)])
                )
        else:
            total = self.number(action.count)
            for done in range(0, total, action.chunk):
                count = min(action.chunk, total - done)
                self._repeatable((action, count), partial(self._ticks, action, count))

    def _gemm(self, gemm: Gemm) -> Callable[[], None]:
        batch, rows, columns, inner = map(self.number, (gemm.batch, gemm.rows, gemm.columns, gemm.inner))
        layouts = [
            (x.buffer, [self.number(n) for n in (x.offset, x.batch_stride, x.row_stride, x.column_stride)])
            for x in (gemm.left, gemm.right, gemm.result)
        ]
        own = (
            self._own_addresses(gemm.module) if gemm.module else {}
        )  # now, as the graphs around it take them

        def multiply() -> None:
            matrices = [
                StridedMatrix(
                    (own.get(x) or self.address(x)) + x.dtype.itemsize * start, apart, down, across, x.dtype
                )
                for x, (start, apart, down, across) in layouts
            ]
            self.device.gemm(matrices, batch, rows, columns, inner, gemm.factor, gemm.adds)

        return multiply
