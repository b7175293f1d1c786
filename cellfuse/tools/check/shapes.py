"""Finds shapes that a model takes, by importing it and mending the condition that each attempt fails on."""

from __future__ import annotations

import itertools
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
from cellfuse.tools.check.sizing import FIRST_SIZE, guards_on, opposite, read_at_fixed_positions, solve
from cellfuse.tools.check.survey import Survey, Uses

MAX_ELEMENTS = 1 << 26
MAX_ATTEMPTS = 16
TYPICAL_STEPS = 100
TIME_LABEL = re.compile(r"time|seq|len|frame|step|^[st]$", re.IGNORECASE)
_DOUBTED_DECISIONS = 3  # the last ones before a failure, each of which is tried the other way

Feed = dict[str, np.ndarray]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Attempt:
    """One choice of the inputs' shapes, and what importing the model at those shapes showed."""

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

    @property
    def imported(self) -> Imported:
        assert isinstance(self.outcome, Imported)
        return self.outcome

    @property
    def scan_lengths(self) -> list[Dim]:
        return [node.op.steps for node in self.imported.graph.nodes if isinstance(node.op, Scan)]

    def number(self, size: Dim) -> int:
        return int(evaluate(size, self.sizes)) if leaves(size).issubset(self.sizes) else bounds(size)[0]


class ShapeSearch:
    """Searches for shapes of the inputs that were not given."""

    def __init__(self, model: OnnxModel, signature: Signature, given: Feed) -> None:
        self.model, self.signature, self.given, self.scope = model, signature, given, Scope()
        self.missing = {name: info for name, info in signature.inputs.items() if name not in given}
        self.declared = {info.name: info.shape for info in model.inputs}
        self.shapes = self._symbolic_shapes()
        self.symbols = list(self.scope.symbols)
        self.traced: list[Symbol] = []  # dynamic in the file, but read only at fixed positions
        self.tied: dict[str, Dim] = {}  # the single integers that have to equal the size of an axis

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

    def find(self, chosen: Feed) -> Attempt:
        """Gives a valid attempt with these values of some inputs, or else the first attempt that failed."""
        self._reset({})
        fixed = self.given | chosen
        if self.symbols:
            # Without sizes, the import assumes whatever the model needs, up to its first real decision.
            with suppress(InputError):
                open_shapes = {name: shape for name, shape in self.shapes.items() if name not in fixed}
                self.model.to_graph(self.scope, open_shapes, self.signature.constants | fixed)
        pending, failed = [tuple(guards_on(self.symbols, self.scope.guards)), ()], list[Attempt]()
        while pending and len(failed) < MAX_ATTEMPTS:
            demands = pending.pop(0)
            sizes = solve(self.symbols, demands)
            if sizes is None or any(sizes.items() <= old.sizes.items() for old in failed):
                continue
            attempt = self._try(sizes, demands, fixed)
            if attempt.is_valid:
                return self._as_traced(self._with_several_steps(attempt))
            failed.append(attempt)
            doubted = [guard for guard in attempt.decisions if guard not in demands][-_DOUBTED_DECISIONS:]
            pending[:0] = [(*demands, opposite(guard)) for guard in reversed(doubted)]
        return failed[0]

    def tie(self, names: Sequence[str]) -> Attempt | None:
        """Looks for an axis that each of these single integers has to equal. Gives the attempt that shows it.

        An input equals an axis if the model takes that size for it, and takes no more or calls it a length.
        """
        found = []
        for sizes in itertools.islice(itertools.product(self._axes(), repeat=len(names)), MAX_ATTEMPTS):
            self.tied = dict(zip(names, sizes, strict=True))
            if (attempt := self.find({})).is_valid and all(self._is_bound(attempt, x) for x in names):
                found.append((attempt, self.tied))
        # With the wrong axis, the search can still succeed by making sizes equal, or 1.
        best, self.tied = min(found, key=lambda x: len(x[0].demands)) if found else (None, {})
        return best

    def _axes(self) -> list[Dim]:
        """The sizes of the inputs' axes, with those first that are likeliest to be time."""
        axes = [
            ((not TIME_LABEL.search(str(label)), isinstance(label, int), position == 0), size)
            for name, shape in self.shapes.items()
            for position, (label, size) in enumerate(
                zip(self.declared.get(name) or shape, shape, strict=True)
            )
        ]
        return list(dict.fromkeys(size for _, size in sorted(axes, key=lambda x: x[0]) if size not in (0, 1)))

    def _is_bound(self, attempt: Attempt, name: str) -> bool:
        info = self.missing[name]
        larger = np.full(attempt.shapes[name], attempt.number(self.tied[name]) + 1).astype(info.dtype)
        sizes = {x: attempt.sizes[x] for x in self.symbols}
        return _is_named_as_lengths(info) or not self._try(sizes, (), attempt.fixed | {name: larger}).is_valid

    def _with_several_steps(self, attempt: Attempt) -> Attempt:
        """Lengthens axes that strides or windows cut to so few steps that a cell would hide its weights."""
        short = [Guard(x - FIRST_SIZE, ">=") for x in attempt.scan_lengths if attempt.number(x) < FIRST_SIZE]
        wanted = [guard for guard in guards_on(self.symbols, short) if leaves(guard.value)]
        return self._improved(attempt, wanted) if wanted else attempt

    def _improved(self, attempt: Attempt, wishes: Sequence[Guard], least: Sequence[Symbol] = ()) -> Attempt:
        demands = (*attempt.demands, *wishes)
        sizes = solve(self.symbols, demands, least)
        better = sizes and self._try(sizes, demands, attempt.fixed)
        return better if better and better.is_valid else attempt

    def _as_traced(self, attempt: Attempt) -> Attempt:
        """Gives an axis that the exporter traced at one length that length."""
        self.traced = read_at_fixed_positions(attempt.imported.graph, self.symbols)
        bounds_on_them = [x for x in guards_on(self.traced, attempt.decisions) if x.relation == ">="]
        return self._shortest(attempt, bounds_on_them, self.traced) if self.traced else attempt

    def _shortest(self, attempt: Attempt, wishes: Sequence[Guard], axes: Sequence[Symbol]) -> Attempt:
        """Gives these axes the least sizes that meet the wishes, and holds them there in later attempts."""
        attempt = self._improved(attempt, wishes, axes)
        held = [Guard(x.expr - attempt.sizes[x], "==") for x in axes]
        return replace(attempt, demands=(*attempt.demands, *held))

    def neighbours(self, attempt: Attempt) -> Iterator[Attempt]:
        """Yields valid attempts in which one decision about sizes goes the other way."""
        tried = [attempt.sizes]
        for guard in attempt.decisions:
            demands = (*attempt.demands, opposite(guard))
            sizes = None if guard in attempt.demands else solve(self.symbols, demands)
            if sizes and len(tried) < MAX_ATTEMPTS and not any(sizes.items() <= x.items() for x in tried):
                tried.append(sizes)
                with suppress(InputError):
                    if (found := self._try(sizes, demands, attempt.fixed)).is_valid:
                        yield found

    def _try(self, sizes: Mapping[Symbol, int], demands: Sequence[Guard], fixed: Feed) -> Attempt:
        shapes = {name: tuple(int(evaluate(x, sizes)) for x in shape) for name, shape in self.shapes.items()}
        trial = {name: self._plain_value(info, shapes) for name, info in self.missing.items()}
        trial |= {x: np.full_like(trial[x], evaluate(size, sizes)) for x, size in self.tied.items()} | fixed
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
        return Attempt(self.scope.hints, shapes, fixed, tuple(demands), decisions, survey, outcome)

    def longest(self, attempt: Attempt, name: str, uses: Uses) -> int | None:
        """For an input that holds lengths, the size of the axis that they measure."""
        if name in self.tied:
            return attempt.number(self.tied[name])
        known = [attempt.number(size) for size in uses.measures if leaves(size).issubset(self.symbols)]
        if known or not (uses.leads_to_lengths or _is_named_as_lengths(self.missing[name])):
            return min(known, default=None)
        return self._time_axis(name, attempt.shapes)

    def typical(self, attempt: Attempt) -> Attempt:
        """Gives the time axis a hundred steps and any other axis the size 1, as far as the model allows."""
        steps = attempt.scan_lengths
        for symbol in self.symbols:
            if symbol in self.forced(attempt) or symbol in self.traced:
                continue
            lengths = [x for x in steps if leaves(x) == {symbol}]
            if lengths or TIME_LABEL.search(symbol.name):
                wishes = [Guard(x - TYPICAL_STEPS, ">=") for x in lengths or [symbol.expr]]
                attempt = self._shortest(attempt, wishes, [symbol])
            else:
                attempt = self._improved(attempt, [Guard(symbol.expr - 1, "==")])
        return attempt

    def forced(self, attempt: Attempt) -> dict[Atom, Dim]:
        return forced_sizes(attempt.demands, self.symbols)

    def remarks(self, attempt: Attempt) -> Iterator[str]:
        """Yields a note for each axis that needed an unusual size, unless the graph forces that size."""
        for symbol in self.symbols:
            size = attempt.sizes[symbol]
            if symbol not in self.forced(attempt) and not 0 <= size - FIRST_SIZE < len(self.symbols):
                name = next(name for name, shape in self.shapes.items() if symbol.expr in shape)
                yield (
                    f"axis {symbol.name!r} has the size {size} only because the graph takes that. "
                    f"For the size that you use, pass {as_flag('--shape', name, 'SIZE,...')}"
                )

    def _plain_value(self, info: TensorInfo, shapes: Mapping[str, Shape]) -> np.ndarray:
        """Makes a value that stands in for an input until its uses are known."""
        shape = shapes[info.name]
        if math.prod(shape) > MAX_ELEMENTS:
            raise InputError(
                f"input {info.name!r} would have the shape {list(shape)}, too large to fill at random. "
                f"Fix: pass {as_flag('-i', info.name, 'FILE.npy')}, or a smaller --shape."
            )
        longest = _is_named_as_lengths(info) and self._time_axis(info.name, shapes)
        return np.full(shape, 0.75 if is_float(info.dtype) else longest or 1).astype(info.dtype)

    def _time_axis(self, lengths: str, shapes: Mapping[str, Shape]) -> int | None:
        """Guesses the size of the axis that lengths measure, from an input that has a row for each length."""
        for name, shape in shapes.items():
            if len(shapes[lengths]) == 1 and len(shape) > 1 and shapes[lengths][0] in shape[:2]:
                rows = shape.index(shapes[lengths][0])
                declared = self.declared.get(name) or shape
                dynamic = [n for n, size in enumerate(declared) if n != rows and not isinstance(size, int)]
                return shape[dynamic[-1] if dynamic and 1 - rows not in dynamic else 1 - rows]
        return None


def _is_named_as_lengths(info: TensorInfo) -> bool:
    return info.dtype.kind in "iu" and "len" in info.name.lower()
