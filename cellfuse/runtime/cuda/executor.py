"""A compiled program on a GPU or its emulator."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from cellfuse.base.concurrency import Recent, fork_safe_lock
from cellfuse.base.memory_report import MemoryReport
from cellfuse.codegen.cuda.actions import H100, Limits
from cellfuse.codegen.cuda.plan import LaunchPlan, choices
from cellfuse.codegen.cuda.source import CAP, ERROR_BYTES, NO_CAP
from cellfuse.codegen.kernels import Program
from cellfuse.errors import BackendError, InternalError
from cellfuse.ir.scope import estimate
from cellfuse.ir.symbolic import evaluate
from cellfuse.runtime.capacity import OutOfMemoryError, explained
from cellfuse.runtime.cuda.device import CudaDevice, OutputType, Transfer, UnfitError
from cellfuse.runtime.cuda.execution import KEPT_SHAPES, Execution, Loaded, Region, Workspace
from cellfuse.runtime.cuda.tuning import Tuner, eligible, row_bucket
from cellfuse.runtime.executable import Executable, Into, Sizes
from cellfuse.runtime.notes import Notes

MAX_ELEMENTS = 2**31 - 2**24  # in one tensor: kernels index with 32 bits, and may step a little past the end
KEPT_STREAMS = 8  # with their arenas

Perform = Callable[[Execution, Loaded], None]


def sources(program: Program) -> dict[str, str]:
    """Gives the source of the model's kernels, and of each loop's likeliest schedule. Needs no GPU."""
    return _sources(LaunchPlan(program, H100))


def _sources(plan: LaunchPlan) -> dict[str, str]:
    texts = {"model.cu": plan.module.text()}
    numbers = {"loop": itertools.count(), "product": itertools.count()}
    for choice in choices(plan.actions):
        kind = "loop" if choice.is_loop else "product"
        first = eligible(choice, row_bucket(choice, estimate(choice.rows)))[0]
        texts[f"{kind}{next(numbers[kind])}.cu"] = f"// Schedule: {first.label}\n{first.build(0)[0].text()}"
    return texts


class _Resident:
    """A model's kernels, constants and workspaces on one GPU."""

    def __init__(self, plan: LaunchPlan, device: CudaDevice, notes: Notes) -> None:
        self.plan, self.device, self.tuner = plan, device, Tuner(device, notes)
        try:
            self.loaded = Loaded(plan.module, plan.actions, device.load(plan.module))
        except UnfitError as error:
            raise InternalError(f"the device cannot hold a kernel that should fit any: {error}") from error
        addresses = plan.addresses
        block = np.zeros(int(evaluate(addresses.constant_bytes, {})), np.uint8)
        for buffer, offset in addresses.constants.items():
            assert buffer.data is not None and isinstance(offset, int)
            block[offset : offset + buffer.data.nbytes] = buffer.data.view(np.uint8)
        self.constants, self.constants_address = device.upload(block)
        self.workspaces: dict[Hashable, Workspace] = {}
        self.is_crowded = False  # more streams have come than are kept, so each call marks its end

    def _workspace_for(self, transfer: Transfer) -> Workspace:
        """Makes a workspace for a new CUDA stream. Past the limit it takes over the oldest one, if it can.

        Freeing the oldest would wait for the GPU, and its stream may have been destroyed since.
        """
        workspace = None
        if len(self.workspaces) >= KEPT_STREAMS:
            workspace, self.is_crowded = self.workspaces.pop(next(iter(self.workspaces))), True
        if workspace and workspace.last_call is not None:
            transfer.wait_until(workspace.last_call)
        else:
            regions = (Region(self.device), Region(self.device), Region(self.device))
            workspace = Workspace(self.device, self.plan, self.constants_address, *regions)
        workspace.queue, self.workspaces[transfer.stream] = transfer.queue, workspace
        return workspace

    def run(self, transfer: Transfer, sizes: Sizes, key: tuple[int, ...], perform: Perform) -> list[Any]:
        device, plan = self.device, self.plan
        workspace = self.workspaces.get(transfer.stream) or self._workspace_for(transfer)
        workspace.last_call = None
        execution = workspace.executions.get(key) or workspace.executions.put(
            key, Execution(workspace, {**sizes, CAP: NO_CAP}, self.tuner.choose)
        )
        if execution.arena_bytes > workspace.arena.size:
            workspace.grow(workspace.arena, execution.arena_bytes)
        if transfer.staged_bytes:
            if transfer.staged_bytes > workspace.staging.size:
                workspace.staging.resize(transfer.staged_bytes)
            transfer.stage(workspace.staging.address)
        if workspace.table != transfer.addresses:
            workspace.table = None
            for entry in plan.addresses.entries(workspace.arena.address, transfer.addresses):
                self.loaded.launchers[plan.entry](1, entry)
            workspace.table = transfer.addresses
        try:
            perform(execution, self.loaded)
            if plan.program.checks:
                number, value = struct.unpack("qq", device.read(workspace.arena.address, ERROR_BYTES))
                if number:  # of the check that failed, from 1
                    check = plan.program.checks[number - 1]
                    raise check.error(value, evaluate(check.low, sizes), evaluate(check.high, sizes))
            if self.is_crowded:
                workspace.last_call = transfer.mark()
            return transfer.results()
        except BaseException:
            workspace.table = None  # so that the next call clears the error words
            raise
        finally:
            workspace.retired.clear()


class CudaExecutable(Executable):
    def __init__(self, program: Program, device: CudaDevice, notes: Notes | None = None) -> None:
        self.notes = notes or Notes()
        self.symbols, self.device = program.symbols, device
        self.plan = LaunchPlan(program, H100)  # until a call shows which device it is for
        self.residents: dict[CudaDevice, _Resident] = {}
        self.output_types = Recent[list[OutputType]](KEPT_SHAPES)
        self.lock = fork_safe_lock()  # held while a call's work is queued; the stream orders the rest

    def accepts(self, array: Any) -> bool:
        return self.device.accepts(array)

    def sources(self) -> dict[str, str]:
        return _sources(self.plan)

    def memory(self, sizes: Sizes) -> MemoryReport:
        return self.plan.memory_report(sizes)

    def profile(self, arguments: Sequence[Any], sizes: Sizes) -> list[float]:
        """The seconds that each of the plan's actions takes, launched on its own rather than in a graph."""
        times: list[float] = []

        def one_by_one(run: Execution, loaded: Loaded) -> None:
            times.extend(run.device.seconds(partial(run.run_once, loaded, [x])) for x in loaded.actions)

        self._run(arguments, sizes, None, one_by_one)
        return times

    def run(self, arguments: Sequence[Any], sizes: Sizes, into: Into = None) -> list[Any]:
        try:
            return self._run(arguments, sizes, into)
        except (MemoryError, OutOfMemoryError) as error:
            raise explained(error, partial(self.memory, sizes)) from None

    def _run(
        self, arguments: Sequence[Any], sizes: Sizes, into: Into, perform: Perform = Execution.run
    ) -> list[Any]:
        key = tuple([sizes[symbol] for symbol in self.symbols])
        with self.lock:
            outputs = self.output_types.get(key) or self.output_types.put(key, self._outputs(sizes))
            if into:
                outputs = [into.get(position, type_) for position, type_ in enumerate(outputs)]
            with self.device.transfer(arguments, outputs) as transfer:
                device = transfer.device
                if device not in self.residents:
                    self.residents[device] = _Resident(self._plan_for(device.limits), device, self.notes)
                return self.residents[device].run(transfer, sizes, key, perform)

    def _plan_for(self, limits: Limits) -> LaunchPlan:
        if not self.residents:
            self.plan.limits = limits
        return self.plan if limits == self.plan.limits else LaunchPlan(self.plan.program, limits)

    def _outputs(self, sizes: Sizes) -> list[OutputType]:
        for buffer in self.plan.buffers:
            if (count := evaluate(buffer.size, sizes)) > MAX_ELEMENTS:
                raise BackendError(
                    f"{buffer.origin or 'The model'} needs a tensor of {count:,} elements; the limit on "
                    f"CUDA is {MAX_ELEMENTS:,}. Fix: use a smaller batch or shorter sequences."
                    f"\n\n{self.memory(sizes)}"
                )
        return [(tuple(evaluate(n, sizes) for n in x.shape), x.dtype) for x in self.plan.program.output_types]
