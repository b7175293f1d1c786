"""From an output that differs to the first node that does, by exposing the tensors of both sides."""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cellfuse.base.concurrency import cached_property
from cellfuse.base.options import Options
from cellfuse.errors import CellfuseError
from cellfuse.frontend.onnx import OnnxModel
from cellfuse.frontend.onnx.taps import (
    RECURRENT,
    Definitions,
    Nodes,
    Site,
    Tap,
    Tapped,
    sites,
    without_functions,
)
from cellfuse.ir.graph import BFLOAT16, Value, is_float
from cellfuse.ir.scope import Scope
from cellfuse.ir.symbolic import evaluate, leaves
from cellfuse.model import Model
from cellfuse.tools.check.matching import Matcher
from cellfuse.tools.check.oracle import Oracle
from cellfuse.tools.check.report import Comparison, Difference
from cellfuse.tools.check.shapes import TIME_LABEL
from cellfuse.tools.check.survey import Survey

_BATCH_LABEL = re.compile(r"batch|^[bn]$", re.IGNORECASE)
_SUSPICION = 100  # how much less a node may differ if the two files define it differently

Trace = dict[Tap, np.ndarray]


@dataclass(frozen=True)
class _Finding:
    tap: Tap
    comparison: Comparison
    wrong: np.ndarray | None  # which elements, if the shapes agree


@dataclass(frozen=True)
class _Exposed:
    """Our model, with some tensors as its outputs."""

    names: dict[Tap, str]
    matcher: Matcher

    def reference(self) -> Trace:
        return {tap: self.matcher.rounded[name] for tap, name in self.names.items()}

    def stricter(self) -> _Exposed:
        atol, rtol = self.matcher.atol / _SUSPICION, self.matcher.rtol / _SUSPICION
        return _Exposed(self.names, replace(self.matcher, atol=atol, rtol=rtol))

    def earliest(self, ours: Trace, theirs: Trace) -> _Finding | None:
        for _, group in itertools.groupby(ours, lambda tap: tap.site.path[0].position):
            if findings := [found for tap in group if (found := self._judge(tap, ours[tap], theirs[tap]))]:
                return min(findings, key=lambda found: _order(found.tap, _iterations(found)))
        return None

    def _judge(self, tap: Tap, ours: np.ndarray, theirs: np.ndarray) -> _Finding | None:
        if tap.site.loops and ours.shape[1:] == theirs.shape[1:] and len(ours) != len(theirs):
            common = min(len(ours), len(theirs))  # the loop's own results show that it ended elsewhere
            theirs = np.concatenate([theirs[:common], ours[common:]])
        comparison = self.matcher.compare(self.names[tap], ours, theirs)
        if comparison.verdict != "differs" or comparison.is_near_rounding:
            return None
        return _Finding(
            tap, comparison, None if comparison.index is None else ~self.matcher.agreeing(ours, theirs)
        )


class Locator:
    """Finds the node at fault in one call. `other` is what onnxruntime ran, or None for saved outputs."""

    def __init__(self, matcher: Matcher, target: str, options: Options, oracle: Oracle, other: Any) -> None:
        self.matcher, self.target, self.options, self.oracle = matcher, target, options, oracle
        self.model, self.feed = matcher.model, matcher.feed
        self.is_same_file = other is self.model.proto
        self.other = other

    def locate(self, comparison: Comparison, ours: np.ndarray, theirs: np.ndarray) -> Difference:
        name = comparison.output
        self.difference = Difference(name, comparison.index, comparison.nearer)
        self.taps: list[Tap] = []
        why = "saved outputs tell nothing of the nodes before it"
        with suppress(CellfuseError, MemoryError):
            self._survey(name)
            if self.matcher.compare(name, ours, self.matcher.rounded[name]).verdict == "differs":
                why = "no node before it differs when it is computed apart"
                if found := self._in_compiled_code():
                    return self._describe(
                        found, f"the {self.target} code differs from cellfuse's own reference here"
                    )
            elif self.other is not None:
                why = "the nodes before it could not be compared"
                if found := self._between_engines():
                    return self._describe(found, *self._changes(found.tap))
                why = "no node differs once all are exposed, which points to " + (
                    "rounding that grows" if comparison.is_near_rounding else "onnxruntime's own rewrites"
                )
        makers = (tap for tap in self.taps if not tap.site.outer and _tensor(tap) == name)
        if (tap := next(makers, None)) is None:
            return self.difference
        wrong = ~self.matcher.agreeing(ours, theirs) if comparison.index is not None else None
        return self._describe(_Finding(tap, comparison, wrong), f"this node makes the output; {why}")

    def _survey(self, output: str) -> None:
        """Lists the tensors that lead to the output, depend on the inputs and keep one shape."""
        if self.model.proto.functions:
            self.model = OnnxModel(without_functions(self.model.proto))
            self.other = self.other and without_functions(self.other)
        survey, shapes = Survey(), {name: array.shape for name, array in self.feed.items()}
        scope = Scope()
        self.model.to_graph(scope, shapes, {}, self.feed, None, survey)
        self.from_data = {*self.feed}
        for site in sites(self.model.body, [output]):
            step, traces = site.step, survey.results.get(site.step, [])
            for position, values in enumerate(zip(*traces, strict=False)):
                is_named = position < len(step.outputs) and step.outputs[position]
                if not is_named and (position or step.op_type not in RECURRENT):
                    continue
                if not all(isinstance(x, Value) for x in values) or all(
                    x.node not in survey.from_data for x in values
                ):
                    continue
                self.from_data.add(step.outputs[position])
                if not all(leaves(size).issubset(scope.hints) for x in values for size in x.shape):
                    continue
                shapes_seen = {tuple(int(evaluate(size, scope.hints)) for size in x.shape) for x in values}
                if len(shapes_seen) == 1 and _is_worth_a_tap(site, values[0].dtype):
                    self.taps.append(Tap(site, position, values[0].dtype, shapes_seen.pop()))

    def _exposing(self, taps: Sequence[Tap]) -> _Exposed:
        tapped = Tapped(self.model.proto, keep_outputs=False)
        names = tapped.expose(taps)
        return _Exposed(names, replace(self.matcher, model=OnnxModel(tapped.proto)))

    def _between_engines(self) -> _Finding | None:
        try:
            return self._against_onnxruntime(self.taps)
        except CellfuseError:  # as when the other file's loop has tensors of other shapes
            return self._against_onnxruntime([tap for tap in self.taps if not tap.site.outer])

    def _against_onnxruntime(self, taps: Sequence[Tap]) -> _Finding | None:
        """Compares the taps with onnxruntime's. Our reference stands in for the target, as the two agree."""
        tapped = Tapped(self.other)
        if not (names := tapped.expose(taps)):
            raise CellfuseError("the two files name nothing alike")
        self.oracle.load(tapped.proto)
        results = self.oracle.run(self.feed)
        theirs, exposed = {tap: results[name] for tap, name in names.items()}, self._exposing(list(names))
        ours = exposed.reference()
        found = exposed.earliest(ours, theirs)
        if found and not self.is_same_file and not self._changes(found.tap):
            # A change too slight to show where it is made can grow on its way.
            suspects = {x: ours[x] for x in ours if _order(x) < _order(found.tap) and self._changes(x)}
            return exposed.stricter().earliest(suspects, theirs) or found
        return found

    def _in_compiled_code(self) -> _Finding | None:
        """Bisects by cutting the model short. Exposing every tensor would undo a fusion that is at fault."""
        reference = self._exposing(self.taps).reference()
        top = [tap for tap in self.taps if not tap.site.outer]
        last_use = {name: tap.site.position for tap in top for name in tap.site.step.uses}

        def first_among(taps: Sequence[Tap]) -> _Finding | None:
            exposed = self._exposing(taps)
            results = Model(exposed.matcher.model, self.target, self.options)(self.feed)
            return exposed.earliest({tap: results[name] for tap, name in exposed.names.items()}, reference)

        def frontier(end: int) -> list[Tap]:
            made = [tap for tap in top if tap.site.position <= end]
            return [tap for tap in made if tap.site.position == end or last_use.get(_tensor(tap), end) > end]

        ends = sorted({tap.site.position for tap in top})
        count = bisect.bisect_left(ends, True, key=lambda end: first_among(frontier(end)) is not None)
        if count == len(ends):
            return None
        inside = [tap for tap in self.taps if tap.site.path[0].position == ends[count]]
        return first_among(inside) or first_among(frontier(ends[count]))

    @cached_property
    def _definitions(self) -> tuple[Definitions, Definitions]:
        return Definitions(self.model.proto, self.from_data), Definitions(self.other, self.from_data)

    def _changes(self, tap: Tap) -> list[str]:
        return [] if self.is_same_file else self._definitions[0].changes(self._definitions[1], tap.site)

    def _describe(self, found: _Finding, *details: str) -> Difference:
        site = found.tap.site
        row, step = self._row_and_step(found)
        around = "".join(f", inside {outer.step.origin}" for outer in site.loops[::-1] or site.path[:-1][:1])
        at = ", ".join(f"{word} {n}" for word, n in (("row", row), ("step", step)) if n is not None)
        is_output = not site.outer and _tensor(found.tap) == self.difference.output
        return replace(
            self.difference,
            nearer=found.comparison.nearer or self.difference.nearer,
            node=Nodes(self.model.proto).node(site).name or next(filter(None, site.step.outputs)),
            op_type=site.step.op_type,
            where=f"{site.step.origin}{around}{', at ' * bool(at)}{at}",
            row=row,
            step=step,
            details=(*[f"its result: {found.comparison.summary}"] * (not is_output), *details),
        )

    def _row_and_step(self, found: _Finding) -> tuple[int | None, int | None]:
        if found.wrong is None:
            return None, None
        step, loops = found.tap.site.step, _iterations(found)
        wrong = found.wrong[loops]
        if step.op_type in RECURRENT and found.tap.output == 0:
            row, time = _first_in_time(wrong, step.attributes)
            return row, loops[0] if loops else time
        index = np.unravel_index(wrong.argmax(), wrong.shape)
        rows, steps = self._batch_and_time()
        time_axis = None if loops or steps not in wrong.shape or steps == 1 else wrong.shape.index(steps)
        if time_axis is not None:
            time = int(np.nonzero(wrong)[time_axis].min())
            index = next(tuple(x) for x in np.argwhere(wrong) if x[time_axis] == time)
        others = [axis for axis in range(wrong.ndim) if axis != time_axis]
        row_axes = (
            [axis for axis in others if wrong.shape[axis] == rows] if rows else others[: wrong.ndim > 1]
        )
        found_row = int(index[row_axes[0]]) if row_axes else None
        if loops:
            return found_row, loops[0]
        return found_row, None if time_axis is None else time

    def _batch_and_time(self) -> tuple[int | None, int | None]:
        """Gives the sizes by which the batch and time axes are known, from the axes' names or a cell."""
        labelled = [
            pair for x in self.model.inputs for pair in x.named_sizes(self.feed[x.name].shape).items()
        ]
        cells = [
            np.moveaxis(np.broadcast_to(0, tap.shape), *_to_time_first(tap.site.step.attributes)).shape
            for tap in self.taps
            if tap.site.step.op_type in RECURRENT and tap.output == 0
        ]
        rows = [size for label, size in labelled if _BATCH_LABEL.search(label)] + [x[2] for x in cells]
        steps = [size for label, size in labelled if TIME_LABEL.search(label)] + [x[0] for x in cells]
        return next(iter(rows), None), next(iter(steps), None)


def _is_worth_a_tap(site: Site, dtype: np.dtype) -> bool:
    """Rules out quantised integers, which flip at any rounding, and buffers that a loop would copy."""
    op_type = site.step.op_type
    is_quantised = not is_float(dtype) and (
        "Quantize" in op_type or "Integer" in op_type or op_type.startswith(("QLinear", "QGemm"))
    )
    return dtype != BFLOAT16 and not is_quantised and not (site.loops and op_type.startswith("Scatter"))


def _tensor(tap: Tap) -> str:
    return tap.site.step.outputs[tap.output]


def _order(tap: Tap, iterations: Iterable[int] = ()) -> list[float]:
    """A key that sorts taps as the model runs: by step within a loop, and a node after those inside it."""
    steps, key = iter(iterations), list[float]()
    for site in tap.site.path[:-1]:
        key += [site.position, 0 if site.step.op_type == "If" else next(steps, 0)]
    return [*key, tap.site.position, np.inf, tap.output]


def _iterations(found: _Finding) -> tuple[int, ...]:
    """Gives, for each loop around the tensor, the first step at which the tensor differs."""
    if found.wrong is None:
        return ()
    first = np.unravel_index(found.wrong.argmax(), found.wrong.shape)
    return tuple(map(int, first[: len(found.tap.site.loops)]))


def _to_time_first(attributes: Mapping[str, Any]) -> tuple[int, int]:
    """The move that gives a cell's Y the axes time, direction, row and unit."""
    return 0, 2 if attributes.get("layout") else 0


def _first_in_time(wrong: np.ndarray, attributes: Mapping[str, Any]) -> tuple[int, int]:
    """Gives the row and step where a cell first goes wrong. A reverse direction starts at the last step."""
    by_direction = np.moveaxis(wrong, *_to_time_first(attributes)).max(3).swapaxes(0, 1)
    direction = int(by_direction.any((1, 2)).argmax())
    steps = np.flatnonzero(by_direction[direction].any(1))
    step = int(steps[-1 if direction or attributes.get("direction") == "reverse" else 0])
    return int(by_direction[direction, step].argmax()), step
