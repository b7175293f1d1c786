"""Finds shapes that a model takes, by importing it and mending the condition that each attempt fails on."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from cellfuse.base.tensor_info import TensorInfo
from cellfuse.dispatch.signature import Signature
from cellfuse.errors import InputError, as_flag
from cellfuse.frontend.onnx import OnnxModel
from cellfuse.frontend.probes import Imported
from cellfuse.ir.control import Scan
from cellfuse.ir.graph import is_float
from cellfuse.ir.scope import Guard, Scope, forced_sizes
from cellfuse.ir.symbolic import Atom, Dim, Symbol, bounds, evaluate, leaves
from cellfuse.tools.check.sizing import FIRST_SIZE, guards_on, opposite, read_at_fixed_places, solve
from cellfuse.tools.check.survey import Survey, Uses

MAX_ELEMENTS = 1 << 26
MAX_ATTEMPTS = 16
TYPICAL_STEPS = 100
TIME_LABEL = re.compile(r"time|seq|len|frame|step|^[st]$", re.IGNORECASE)
_DOUBTED_DECISIONS = 3  # the last ones before a failure, each of which is tried the other way

Feed = dict[str, np.ndarray]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """One attempt: the inputs' shapes, and what the model does with inputs of those shapes."""

    sizes: dict[Symbol, int]  # with those computed from data, as the trial's data gave them
    shapes: dict[str, Shape]
    fixed: Feed  # the inputs that are not drawn at random
    demands: tuple[Guard, ...]  # what the sizes were chosen to meet
    decisions: tuple[Guard, ...]  # what the import found of them
    survey: Survey
    outcome: Imported | InputError

    @property
    def is_valid(self) -> bool:
        return isinstance(self.outcome, Imported)

    def number(self, size: Dim) -> int:
        return int(evaluate(size, self.sizes)) if leaves(size).issubset(self.sizes) else bounds(size)[0]


class Layouts:
    def __init__(self, model: OnnxModel, signature: Signature, given: Feed) -> None:
        self.model, self.signature, self.given, self.scope = model, signature, given, Scope()
        self.missing = {name: info for name, info in signature.inputs.items() if name not in given}
        self.declared = {info.name: info.shape for info in model.inputs}
        self.shapes = self._symbolic_shapes()
        self.symbols = list(self.scope.symbols)
        self.traced: list[Symbol] = []  # dynamic in the file, but read only at fixed places

    def _symbolic_shapes(self) -> dict[str, list[Dim]]:
        axes: dict[str, Dim] = {}
        for name, array in self.given.items():
            axes |= self.signature.accepted[name].named_sizes(array.shape)
        shapes: dict[str, list[Dim]] = {name: list(array.shape) for name, array in self.given.items()}
        for name, info in self.missing.items():
            if info.shape is None:
                raise InputError(
                    f"the file gives no rank for input {name!r}. "
                    f"Fix: pass {as_flag('--shape', name, '1,576')}."
                )
            for label in (labels := info.labels()):
                if isinstance(label, str) and label not in axes:
                    axes[label] = self.scope.symbol(label).expr
            shapes[name] = [axes[x] if isinstance(x, str) else x for x in labels]
        return shapes

    def _reset(self, sizes: Mapping[Symbol, int]) -> None:
        self.scope.symbols, self.scope.hints, self.scope.guards = [*self.symbols], {**sizes}, []

    def find(self, chosen: Feed) -> Layout:
        """A valid layout for these values of some inputs, or else the first attempt that failed."""
        self._reset({})
        fixed = self.given | chosen
        if self.symbols:
            # Without sizes, the import assumes whatever the model needs, up to its first real decision.
            with suppress(InputError):
                open_shapes = {name: shape for name, shape in self.shapes.items() if name not in fixed}
                self.model.to_graph(self.scope, open_shapes, self.signature.constants | fixed)
        pending, failed = [tuple(guards_on(self.symbols, self.scope.guards)), ()], list[Layout]()
        while pending and len(failed) < MAX_ATTEMPTS:
            demands = pending.pop(0)
            sizes = solve(self.symbols, demands)
            if sizes is None or any(sizes.items() <= old.sizes.items() for old in failed):
                continue
            layout = self._attempt(sizes, demands, fixed)
            if layout.is_valid:
                return self._as_traced(self._with_several_steps(layout))
            failed.append(layout)
            doubted = [guard for guard in layout.decisions if guard not in demands][-_DOUBTED_DECISIONS:]
            pending[:0] = [(*demands, opposite(guard)) for guard in reversed(doubted)]
        return failed[0]

    def _with_several_steps(self, layout: Layout) -> Layout:
        """Strides and windows before a recurrence may leave it one step, which hides its weights."""
        assert isinstance(layout.outcome, Imported)
        scans = [node.op for node in layout.outcome.graph.nodes if isinstance(node.op, Scan)]
        short = [Guard(x.steps - FIRST_SIZE, ">=") for x in scans if layout.number(x.steps) < FIRST_SIZE]
        wanted = [guard for guard in guards_on(self.symbols, short) if leaves(guard.value)]
        return self._improved(layout, wanted) if wanted else layout

    def _improved(self, layout: Layout, wishes: Sequence[Guard], least: Sequence[Symbol] = ()) -> Layout:
        demands = (*layout.demands, *wishes)
        sizes = solve(self.symbols, demands, least)
        better = sizes and self._attempt(sizes, demands, layout.fixed)
        return better if better and better.is_valid else layout

    def _as_traced(self, layout: Layout) -> Layout:
        """An axis that was traced at one length gets that length."""
        assert isinstance(layout.outcome, Imported)
        self.traced = read_at_fixed_places(layout.outcome.graph, self.symbols)
        bounds_on_them = [x for x in guards_on(self.traced, layout.decisions) if x.relation == ">="]
        return (
            self._settled(self._improved(layout, bounds_on_them, self.traced), self.traced)
            if self.traced
            else layout
        )

    def _settled(self, layout: Layout, symbols: Sequence[Symbol]) -> Layout:
        """So that later changes leave these sizes alone."""
        return replace(
            layout, demands=(*layout.demands, *(Guard(x.expr - layout.sizes[x], "==") for x in symbols))
        )

    def neighbours(self, layout: Layout) -> Iterator[Layout]:
        """Valid layouts in which one decision about sizes goes the other way."""
        tried = [layout.sizes]
        for guard in layout.decisions:
            demands = (*layout.demands, opposite(guard))
            sizes = None if guard in layout.demands else solve(self.symbols, demands)
            if sizes and len(tried) < MAX_ATTEMPTS and not any(sizes.items() <= x.items() for x in tried):
                tried.append(sizes)
                with suppress(InputError):
                    if (found := self._attempt(sizes, demands, layout.fixed)).is_valid:
                        yield found

    def _attempt(self, sizes: Mapping[Symbol, int], demands: Sequence[Guard], fixed: Feed) -> Layout:
        shapes = {name: tuple(int(evaluate(x, sizes)) for x in shape) for name, shape in self.shapes.items()}
        trial = {name: self._plain_value(info, shapes) for name, info in self.missing.items()} | fixed
        self._reset(sizes)
        survey = Survey()
        outcome: Imported | InputError
        try:
            outcome = self.model.to_graph(
                self.scope, self.shapes, self.signature.constants, trial, None, survey
            )
        except InputError as error:
            outcome = error
        decisions = tuple(guards_on(self.symbols, self.scope.guards))
        return Layout(self.scope.hints, shapes, fixed, tuple(demands), decisions, survey, outcome)

    def longest(self, layout: Layout, name: str, uses: Uses) -> int | None:
        """For an input that holds lengths, the size of the axis that they measure."""
        known = [layout.number(size) for size in uses.measures if leaves(size).issubset(self.symbols)]
        if known or not (uses.leads_to_lengths or _is_named_as_lengths(self.missing[name])):
            return min(known, default=None)
        return self._time_axis(name, layout.shapes)

    def typical(self, layout: Layout) -> Layout:
        """A hundred steps, and 1 for any other axis, as far as the model takes that."""
        assert isinstance(layout.outcome, Imported)
        steps = [node.op.steps for node in layout.outcome.graph.nodes if isinstance(node.op, Scan)]
        for symbol in self.symbols:
            if symbol in self.forced(layout) or symbol in self.traced:
                continue
            lengths = [x for x in steps if leaves(x) == {symbol}] or [symbol.expr] * bool(
                TIME_LABEL.search(symbol.name)
            )
            if lengths:
                layout = self._improved(layout, [Guard(x - TYPICAL_STEPS, ">=") for x in lengths], [symbol])
                layout = self._settled(layout, [symbol])
            else:
                layout = self._improved(layout, [Guard(symbol.expr - 1, "==")])
        return layout

    def forced(self, layout: Layout) -> dict[Atom, Dim]:
        return forced_sizes(layout.demands, self.symbols)

    def remarks(self, layout: Layout) -> Iterator[str]:
        """On the axes that could not have a small size of their own, unless the graph forces theirs."""
        for symbol in self.symbols:
            size = layout.sizes[symbol]
            if symbol not in self.forced(layout) and not 0 <= size - FIRST_SIZE < len(self.symbols):
                name = next(name for name, shape in self.shapes.items() if symbol.expr in shape)
                yield (
                    f"axis {symbol.name!r} has the size {size} only because the graph takes that. "
                    f"For the size that you use, pass {as_flag('--shape', name, 'SIZE,...')}"
                )

    def _plain_value(self, info: TensorInfo, shapes: Mapping[str, Shape]) -> np.ndarray:
        """Stands in for an input until its uses are known."""
        shape = shapes[info.name]
        if math.prod(shape) > MAX_ELEMENTS:
            raise InputError(
                f"input {info.name!r} would have the shape {list(shape)}, too large to fill at random. "
                f"Fix: pass {as_flag('-i', info.name, 'FILE.npy')}, or a smaller --shape."
            )
        longest = _is_named_as_lengths(info) and self._time_axis(info.name, shapes)
        return np.full(shape, 0.75 if is_float(info.dtype) else longest or 1).astype(info.dtype)

    def _time_axis(self, lengths: str, shapes: Mapping[str, Shape]) -> int | None:
        """In an input with as many rows as there are lengths: the axis beside them, or a dynamic one."""
        for name, shape in shapes.items():
            if len(shapes[lengths]) == 1 and len(shape) > 1 and shapes[lengths][0] in shape[:2]:
                rows = shape.index(shapes[lengths][0])
                declared = self.declared.get(name) or shape
                dynamic = [n for n, size in enumerate(declared) if n != rows and not isinstance(size, int)]
                return shape[dynamic[-1] if dynamic and 1 - rows not in dynamic else 1 - rows]
        return None


def _is_named_as_lengths(info: TensorInfo) -> bool:
    return info.dtype.kind in "iu" and "len" in info.name.lower()
