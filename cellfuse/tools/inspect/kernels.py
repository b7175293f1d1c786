"""A model's kernels as a target runs them, with their schedules and their times."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cellfuse.base.options import Options
from cellfuse.codegen import pipeline
from cellfuse.codegen.cuda.actions import H100, Action, Choice, Gemm, Select, Steps, Until
from cellfuse.codegen.cuda.plan import LaunchPlan
from cellfuse.codegen.cuda.source import Launch
from cellfuse.codegen.kernels import Loop, Step, all_steps
from cellfuse.ir.symbolic import evaluate
from cellfuse.model import Model
from cellfuse.runtime.cpu import jit
from cellfuse.runtime.cpu.executable import CpuExecutable
from cellfuse.runtime.cuda import CudaExecutable, open_device
from cellfuse.runtime.cuda.tuning import eligible, row_bucket
from cellfuse.runtime.executable import BoundCall, ExpectedInput

_LEAST_CALLS = 3


@dataclass(frozen=True)
class KernelRow:
    """One kernel, or a loop with those of its body."""

    nodes: tuple[str, ...]
    schedule: str
    is_loop: bool = False
    seconds: float | None = None


class Compilation:
    """A model at exactly one feed's shapes, as a first call compiles it. For "cuda" it needs no GPU."""

    def __init__(self, model: Model, feed: Mapping[str, np.ndarray], target: str) -> None:
        self.target, self.feed, self.arguments = target, dict(feed), list(feed.values())
        self.imported = model.dispatcher.source.at(feed)
        graph, scope, self.sizes = self.imported.graph, self.imported.scope, self.imported.scope.hints
        if target == "cpu":
            self.graph, self.program = pipeline.for_cpu(
                graph, scope.symbols, jit.host(), None, model.precision
            )
            self._cpu = CpuExecutable(self.program, Options(model.threads), profile=True)
            self.memory = self._cpu.memory(self.sizes)
            self.kernels = [_cpu_row(step, schedule) for step, schedule in self._cpu.module.timed]
        else:
            self.graph, self.program = pipeline.for_cuda(graph, scope.symbols, None, model.precision)
            plan = LaunchPlan(self.program, H100)
            self.memory = plan.memory_report(self.sizes)
            self.kernels = list(self._cuda_rows(plan.actions))

    def _cuda_rows(self, actions: Sequence[Action]) -> Iterator[KernelRow]:
        for action in actions:
            match action:
                case Select(_, if_true, if_false):
                    yield from self._cuda_rows([*if_true, *if_false])
                case Until(_, body):
                    yield from self._cuda_rows(body)
                case _:
                    yield self._cuda_row(action)

    def _cuda_row(self, action: Action) -> KernelRow:
        match action:
            case Launch():
                blocks = evaluate(action.blocks, self.sizes)
                return KernelRow(action.origins, f"{action.name}, {blocks} x {action.threads} threads")
            case Gemm():
                shape = " x ".join(
                    str(evaluate(n, self.sizes)) for n in (action.rows, action.columns, action.inner)
                )
                return KernelRow((action.result.buffer.origin,), f"cuBLAS {shape}")
            case Choice():
                first = eligible(action, row_bucket(action, evaluate(action.rows, self.sizes)))[0]
                return KernelRow(action.origins, first.label, action.is_loop)
        inside = list(self._cuda_rows(action.body if isinstance(action, Steps) else [action]))
        nodes = tuple(dict.fromkeys(node for row in inside for node in row.nodes))
        kind = "stepwise" if isinstance(action, Steps) else "decided on the host"
        return KernelRow(nodes, f"{kind}, {len(inside)} launches", isinstance(action, Steps))

    def timed(self, seconds: float) -> list[KernelRow]:
        """The kernels in order, each with its median time over about `seconds` of calls."""
        if self.target == "cpu":
            expected = [
                ExpectedInput(name, x.dtype, x.shape, n, None)
                for n, (name, x) in enumerate(self.feed.items())
            ]
            rows, sample = self.kernels, partial(self._time_on_cpu, self._cpu.bind(expected, self.sizes))
        else:
            executable = CudaExecutable(self.program, open_device(self.target))
            executable.run(self.arguments, self.sizes)  # which picks the schedules
            rows = [self._as_tuned(executable, action) for action in executable.plan.actions]
            sample = partial(executable.profile, self.arguments, self.sizes)
        samples, deadline = list[list[float]](), time.perf_counter() + seconds
        while len(samples) < _LEAST_CALLS or time.perf_counter() < deadline:
            samples.append(sample())
        return [replace(row, seconds=float(x)) for row, x in zip(rows, np.median(samples, 0), strict=True)]

    def _as_tuned(self, executable: CudaExecutable, action: Action) -> KernelRow:
        row = self._cuda_row(action)
        for tuner in (resident.tuner for resident in executable.residents.values()):
            for (choice, label), loaded in tuner.by_label.items():
                if choice is action and any(loaded is x for x in tuner.chosen.values()):
                    return replace(row, schedule=label)
        return row

    def _time_on_cpu(self, bound: BoundCall) -> list[float]:
        """The processor's counter has no stated rate, so it only divides up the time of the call."""
        start = time.perf_counter()
        if bound(self.feed) is None:
            self._cpu.run(self.arguments, self.sizes)
        elapsed, ticks = time.perf_counter() - start, [count for *_, count in self._cpu.profile()]
        rate = elapsed / max(sum(ticks), 1)
        return [rate * count for count in ticks]


def _cpu_row(step: Step, schedule: str) -> KernelRow:
    nodes = dict.fromkeys(origin for inner in all_steps([step]) for origin in getattr(inner, "origins", ()))
    return KernelRow(tuple(filter(None, nodes)), schedule, isinstance(step, Loop))
