"""One model's check: which calls to make, and what their results amount to."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

import cellfuse.streaming  # noqa: F401 (before its modules, or threads that import at once can deadlock)
from cellfuse.base.options import Options
from cellfuse.errors import BackendError, InputError
from cellfuse.frontend.onnx import OnnxModel, load
from cellfuse.frontend.onnx.fixed_noise import with_fixed_noise
from cellfuse.ir.graph import is_float
from cellfuse.model import Model
from cellfuse.streaming import find_state
from cellfuse.tools.check.branches import Coverage
from cellfuse.tools.check.drawing import OTHER_SPANS, UNIFORM, describe_span
from cellfuse.tools.check.guessing import Guess, Guesser, finite_share, without_fix
from cellfuse.tools.check.locating import Locator
from cellfuse.tools.check.matching import (
    MAX_FOREIGN_RATIO,
    MAX_ROUNDING_RATIO,
    Matcher,
    default_tolerance,
    with_error,
)
from cellfuse.tools.check.oracle import Oracle
from cellfuse.tools.check.other_side import ONNXRUNTIME, Against, OtherSide, holds_outputs
from cellfuse.tools.check.report import Comparison, Difference, Report
from cellfuse.tools.check.second_opinion import reconsidered
from cellfuse.tools.reading import zoo

FRAMES = 4  # for a model with state: one from a random state, and the others from the state that it leaves
_LISTED = 3
_FLAT = "empty, NaN, infinite or within the tolerance of zero"


@dataclass(frozen=True)
class Settings:
    against: Against = ONNXRUNTIME
    seed: int = 0
    atol: float | None = None
    rtol: float | None = None
    state: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.against, str | os.PathLike) and not callable(self.against):
            raise InputError(
                f"against is a {type(self.against).__name__}. "
                "Fix: give 'onnxruntime', a function, or the path of an .onnx file or of saved outputs."
            )
        if not isinstance(self.seed, int | np.integer) or self.seed < 0:
            raise InputError(f"the seed is {self.seed!r}. Fix: give a whole number from 0 up.")
        for name, x in (("atol", self.atol), ("rtol", self.rtol)):
            if x is not None and not (isinstance(x, Real) and 0 <= x < math.inf):
                raise InputError(f"the tolerance {name} is {x!r}. Fix: give a finite number from 0 up.")

    def tolerances(self, model: OnnxModel, precision: str | None = None) -> list[float]:
        return [default_tolerance(model, precision) if x is None else x for x in (self.atol, self.rtol)]


@dataclass(frozen=True)
class _Outcome:
    """One call of both sides, and how their outputs compare."""

    guess: Guess
    matcher: Matcher
    ours: dict[str, np.ndarray]
    theirs: dict[str, np.ndarray]
    comparisons: list[Comparison]
    frame: int | None

    @property
    def difference(self) -> Comparison | None:
        return next((x for x in self.comparisons if x.verdict == "differs"), None)

    @property
    def is_telling(self) -> bool:
        """Whether a wrong result would have shown. If some outputs are floats, only those count."""
        floats = [
            x for x in self.comparisons if x.output in self.ours and is_float(self.ours[x.output].dtype)
        ]
        return any(x.telling for x in floats or self.comparisons)


def _with_fixed_noise(model: Model, seed: int) -> Model:
    source, pins = load(with_fixed_noise(model.file.onnx.proto, seed)), model.signature
    return Model(source, model.target, model.dispatcher.store.options, pins.shapes, pins.constants)


def checked(model: Model, inputs: Mapping[str, Any], oracle: Oracle, settings: Settings) -> Report:
    """One check, or one for each data set in a folder up to the first that differs."""
    sets = [] if callable(settings.against) else zoo.data_sets(Path(settings.against))
    if len(sets) < 2 or settings.against == ONNXRUNTIME:
        return Checker(model, inputs, oracle, settings).run()
    reports = []
    for folder in sets:
        reports.append(Checker(model, inputs, oracle, replace(settings, against=folder)).run())
        if not reports[-1].ok:
            return reports[-1]
    worst = _worst(x for report in reports for x in report.comparisons)
    calls = tuple(folder.name for folder in sets)
    return replace(reports[0], against=str(settings.against), comparisons=tuple(worst.values()), calls=calls)


def _worst(comparisons: Iterable[Comparison]) -> dict[str, Comparison]:
    worst: dict[str, Comparison] = {}
    for comparison in comparisons:
        rivals = comparison, worst.get(comparison.output, comparison)
        worst[comparison.output] = max(rivals, key=lambda x: x.largest_difference or 0)
    return worst


class Checker:
    def __init__(self, model: Model, inputs: Mapping[str, Any], oracle: Oracle, settings: Settings) -> None:
        self.notes: list[str] = []
        if model.signature.is_random and callable(settings.against):
            self.notes.append("the model draws noise, which the function does not share")
        elif model.signature.is_random and holds_outputs(settings.against):
            self.notes.append(
                "the model draws noise, which saved outputs share only if cellfuse run made them"
            )
        elif model.signature.is_random:
            self.notes.append("the model draws noise, so both sides read theirs from one table")
            model = _with_fixed_noise(model, settings.seed)
        source = model.file.onnx
        other = OtherSide(settings.against, source, oracle, settings.seed)
        self.source, self.model, self.other, self.state = source, model, other, settings.state
        self.target = "cpu" if model.target == "auto" else model.target
        self.atol, self.rtol = settings.tolerances(source, model.precision)
        self.guesser = Guesser(source, model.signature, other.given(model.signature, inputs), settings.seed)
        self.calls: list[_Outcome] = []
        self.labels: list[str] = []

    def run(self) -> Report:
        first = self.guesser.within_domain(self.model, self.guesser.first())
        self.notes += self.guesser.remarks(first)
        if self.state is not None:
            # Now, so that a wrong pair is not put down to a guess.
            find_state(self.model.dispatcher, self.state, first.feed).sure_pairs()
        if attempt := first.attempt:
            traced = [(axis.name, attempt.sizes[axis]) for axis in self.guesser.search.traced]
            self.notes += [f"axis {name!r} is declared dynamic, but was traced at {n}" for name, n in traced]
        for label, guess in self._guesses(first):
            count = len(self.calls)
            try:
                if guess.span == first.span or self._is_in_domain(guess):
                    self._run_frames(guess)
            except InputError as error:
                if guess is first:
                    raise self.guesser.refusal(guess.attempt, error) if guess.attempt else error from None
                self.notes.append(f"not compared with {label}: {without_fix(error)}")
            if (frames := len(self.calls) - count) > 0:
                self.labels.append(label + f", {frames} frames with the state fed back" * (frames > 1))
            if self.calls[-1].difference:
                return self._report(self.calls[-1], self._locate(self.calls[-1]))
        self._require_a_verdict()
        return self._report(self.calls[0], None)

    def _is_in_domain(self, guess: Guess) -> bool:
        """Whether the outputs are as finite as at first. Engines treat NaN differently, through no fault."""
        usual = finite_share(self.calls[0].ours)
        return (
            finite_share(self.model(guess.feed)) >= usual or finite_share(self._matcher(guess).exact) >= usual
        )

    def _guesses(self, first: Guess) -> Iterator[tuple[str, Guess]]:
        """Yields each feed with its description. It is lazy, since each depends on the calls before it."""
        yield "the given inputs" if first.attempt is None else "the first guess", first
        if first.attempt is None:
            return
        coverage = Coverage(self.source, self.model.signature.constants)
        coverage.add(first)
        switched = list(self.guesser.switched(first))
        for label, guess in switched:
            coverage.add(guess)
            yield label, guess
        for guess in [first, *(guess for _, guess in switched)]:
            yield from coverage.further(self.guesser, guess)
        for span in OTHER_SPANS if any(x.startswith(UNIFORM) for x in first.reasons.values()) else ():
            # A change in another file may show only where the gates saturate, or only where they do not.
            is_foreign = self.other.proto is not self.source.proto
            diverges = any(x.diverges for call in self.calls for x in call.comparisons)  # as it would again
            is_flat = not any(call.is_telling for call in self.calls)
            if span != first.span and not diverges and (is_foreign or is_flat):
                yield describe_span(span), self.guesser.draw(first.attempt, span)
        for step, branch in coverage.missed(on_data=True)[:_LISTED]:
            self.notes.append(
                f"no guess takes the {branch} of {step.origin}. To compare it, pass inputs that do, "
                "with -i, --inputs or --shape"
            )

    def _pairs(self, guess: Guess) -> dict[str, str]:
        if guess.attempt is None:
            return {}
        found = find_state(self.model.dispatcher, self.state, guess.feed)
        inputs, given = self.model.signature.accepted, self.guesser.given
        # Lengths that go in and come out are alike in type too.
        pairs = {y: x for y, x in found.pairs.items() if self.state or is_float(inputs[x].dtype)}
        if found.doubt and pairs:
            cause = without_fix(found.doubt)
            note = f"no state was fed back: {cause} To feed it back, pass --state OUTPUT=INPUT for each pair"
            self.notes += [note] * (note not in self.notes)
            return {}
        return {y: x for y, x in pairs.items() if x not in given and y in self.other.outputs}

    def _run_frames(self, guess: Guess) -> None:
        """Runs a guess, over several frames if the model has state.

        Both sides start each frame from one state, so that one call's inputs reproduce a difference.
        """
        pairs = self._pairs(guess)
        for frame in range(FRAMES if pairs else 1):
            call = self._call(guess, frame if pairs else None)
            is_extra = self.calls and guess.span != self.calls[0].guess.span
            if is_extra and not call.difference and not all(x.ok for x in call.comparisons):
                return  # floats that we chose to be extreme need not be well conditioned
            self.calls.append(call)
            if call.difference or not pairs or guess.attempt is None:
                return
            fresh = self.guesser.draw(guess.attempt, guess.span)
            results = call.ours | call.theirs  # a function may give only some
            state = {name: results[output] for output, name in pairs.items()}
            reasons = {name: f"state, fed back from {output!r}" for output, name in pairs.items()}
            guess = replace(fresh, feed=fresh.feed | state, reasons=fresh.reasons | reasons)

    def _matcher(self, guess: Guess) -> Matcher:
        ratio = MAX_ROUNDING_RATIO if self.other.proto is self.source.proto else MAX_FOREIGN_RATIO
        feed = guess.feed | self.model.signature.constants
        return Matcher(self.source, feed, self.atol, self.rtol, ratio, bool(self.model.precision))

    def _call(self, guess: Guess, frame: int | None) -> _Outcome:
        matcher = self._matcher(guess)
        ours, theirs = self.model(guess.feed), self.other.run(matcher.feed)
        comparisons = [matcher.compare(name, ours[name], theirs[name]) for name in ours if name in theirs]
        if self.other.proto is not None:
            comparisons = reconsidered(comparisons, matcher, ours, theirs, self.other.oracle.threads)
        if self.model.precision:
            comparisons = [with_error(x, ours[x.output], theirs[x.output]) for x in comparisons]
        comparisons += [
            Comparison(name, "differs", "is expected, but the model has no such output")
            for name in theirs
            if name not in ours
        ]
        return _Outcome(guess, matcher, ours, theirs, comparisons, frame)

    def _locate(self, call: _Outcome) -> Difference:
        comparison = call.difference
        assert comparison is not None
        if (name := comparison.output) not in call.ours:
            return Difference(name, None, None)
        options = Options(self.other.oracle.threads, precision=self.model.precision)
        locator = Locator(call.matcher, self.target, options, self.other.oracle, self.other.proto)
        found = locator.locate(comparison, call.ours[name], call.theirs[name])
        in_frame = f", in frame {call.frame}" * bool(found.where and call.frame is not None)
        return replace(found, frame=call.frame, where=found.where + in_frame)

    def _require_a_verdict(self) -> None:
        comparisons = [x for call in self.calls for x in call.comparisons]
        is_telling = any(call.is_telling for call in self.calls)
        unclear = [x for x in comparisons if x.diverges and not (x.ok and is_telling)]
        if unclear:
            raise BackendError(
                f"nothing meaningful can be said of output {unclear[0]}. Rounding grows along a sequence. "
                "Fix: check a shorter one, with --dim or --shape."
            )
        if not is_telling:
            raise BackendError(
                f"nothing meaningful was compared: the outputs are {_FLAT}. Fix: pass inputs that suit "
                "the model, with -i NAME=FILE.npy or --inputs FILE.npz, or a smaller --atol."
            )

    def _report(self, shown: _Outcome, difference: Difference | None) -> Report:
        worst = _worst(x for call in ([shown] if difference else self.calls) for x in call.comparisons)
        if skipped := [repr(name) for name in shown.ours if name not in worst]:
            self.notes.append(f"not compared, since {self.other.name} lacks them: {', '.join(skipped)}")
        telling = {x.output for call in self.calls for x in call.comparisons if x.telling or x.diverges}
        if not difference and (flat := [repr(name) for name in worst if name not in telling]):
            self.notes.append(f"these outputs prove nothing, being {_FLAT}: {', '.join(flat)}")
        return Report(
            self.target,
            self.other.name,
            self.atol,
            self.rtol,
            tuple(worst.values()),
            shown.guess.inputs,
            shown.guess.reasons,
            tuple(self.labels),
            tuple(self.notes),
            difference,
        )
