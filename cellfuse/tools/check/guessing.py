"""Inputs that are valid and that exercise a model: all tokens, ragged rows, ignored labels, masked steps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cellfuse.base.options import Options
from cellfuse.dispatch.signature import Signature, unknown_name
from cellfuse.errors import InputError, as_flag
from cellfuse.frontend.onnx import OnnxModel
from cellfuse.frontend.probes import Imported
from cellfuse.ir.graph import is_float
from cellfuse.model import Model
from cellfuse.runtime.arrays import to_numpy
from cellfuse.tools.check.drawing import MAX_CHOICES, POSITIVE, SIGNED, Drawing, Span, switch_values
from cellfuse.tools.check.layouts import Feed, Layout, Layouts


@dataclass(frozen=True)
class Guess:
    """A whole feed, and for each input that was not given, what it was taken to be."""

    feed: Feed
    reasons: dict[str, str]
    layout: Layout | None = None  # None if every input was given
    span: Span = SIGNED


def finite_share(outputs: Mapping[str, np.ndarray]) -> float:
    shares = [np.isfinite(x).mean() for x in outputs.values() if x.size]
    return float(np.mean(shares)) if shares else 1


def without_fix(error: InputError) -> str:
    return str(error).partition(" Fix: ")[0]


class Guesser:
    def __init__(self, model: OnnxModel, signature: Signature, given: Mapping[str, Any], seed: int) -> None:
        given = signature.without_pinned(given)
        for name in given.keys() - signature.accepted.keys():
            raise unknown_name(name, signature.inputs, "input")
        self.given = {
            name: to_numpy(signature.convert(signature.accepted[name], x)) for name, x in given.items()
        }
        self.layouts, self.rng = Layouts(model, signature, self.given), np.random.default_rng(seed)
        self.missing = self.layouts.missing
        self.choices: dict[str, list[Any]] = {}  # for single numbers that the model compares with something

    def first(self) -> Guess:
        """The given inputs and guesses for the rest. The error names the flag for what cannot be guessed."""
        if not self.missing:
            return Guess(self.given, {})
        plain = self.layouts.find({})
        self._learn_choices(plain)
        # The likeliest value of every switch, or else the first that suits the shapes.
        rounds = range(max(map(len, self.choices.values()), default=0))
        tried = (self._with(plain, {name: x[n % len(x)] for name, x in self.choices.items()}) for n in rounds)
        layout = next((each for each in tried if each.is_valid), plain)
        if not isinstance(layout.outcome, Imported):
            raise self.refusal(layout, layout.outcome)
        self._learn_choices(layout)
        uses = layout.survey.uses(self.missing)
        for name in sorted(layout.outcome.read_inputs & self.missing.keys() - self.choices.keys()):
            if self.missing[name].dtype.kind in "iu" and not self.layouts.longest(layout, name, uses[name]):
                raise InputError(
                    f"cannot guess input {name!r}, which steers the model. "
                    f"Fix: pass {as_flag('-i', name, 'VALUE')}."
                )
        return self.draw(layout)

    def typical(self, guess: Guess) -> Guess:
        """At sizes like those of real calls, rather than those that test the most."""
        return self.draw(self.layouts.typical(guess.layout)) if guess.layout else guess

    def within_domain(self, model: Model, guess: Guess) -> Guess:
        """Without negative floats, if the model takes their logarithms or roots."""
        if guess.layout is None:
            return guess
        try:
            if (share := finite_share(model(guess.feed))) == 1:
                return guess
        except InputError as error:
            raise self.refusal(guess.layout, error) from None
        positive = self.draw(guess.layout, POSITIVE)
        if finite_share(model(positive.feed)) <= share:
            return guess
        reference = Model(self.layouts.model, "numpy", Options(float64=True), None, model.signature.constants)
        return positive if finite_share(reference(guess.feed)) < 1 else guess  # or the target is at fault

    def remarks(self, guess: Guess) -> list[str]:
        return list(self.layouts.remarks(guess.layout)) if guess.layout else []

    def refusal(self, layout: Layout, error: InputError) -> InputError:
        """The model's complaint about guessed inputs, with the flags that would replace the guesses."""
        flags = [
            as_flag("--shape", x.name, "SIZE,...")
            for x in self.missing.values()
            if layout.shapes[x.name] != x.shape
        ]
        flags += [
            as_flag("-i", x.name, "VALUE" if len(layout.shapes[x.name]) <= 1 else "FILE.npy")
            for x in self.missing.values()
            if not is_float(x.dtype) or (not flags and layout.is_valid)
        ]
        cause = without_fix(error)
        advice = f"cannot guess inputs that the model takes: {cause} Fix: pass {' '.join(flags)}."
        return InputError(advice) if flags else error

    def _with(self, layout: Layout, values: Mapping[str, Any]) -> Layout:
        chosen = {
            name: np.full(layout.shapes[name], x, self.missing[name].dtype) for name, x in values.items()
        }
        return self.layouts.find(layout.fixed | chosen)

    def _learn_choices(self, layout: Layout) -> None:
        for name, uses in layout.survey.uses(self.missing).items():
            info = self.missing[name]
            is_single = info.shape is not None and all(size == 1 for size in info.shape)
            if is_single and not (uses.ranges or self.layouts.longest(layout, name, uses)):
                known = dict.fromkeys([*self.choices.get(name, ()), *switch_values(info.dtype, uses)])
                self.choices |= {name: list(known)[:MAX_CHOICES]} if known else {}

    def switched(self, guess: Guess) -> Iterator[tuple[str, Guess]]:
        """For each other value of a single number that decides something: what changed, and a feed."""
        if (layout := guess.layout) is None:
            return
        uses = layout.survey.uses(self.missing)
        for name, info in self.missing.items():
            for value in self.choices.get(name, ()):
                if value != guess.feed[name].item() and (other := self._with(layout, {name: value})).is_valid:
                    yield f"{name!r} = {value}", self.draw(other, guess.span)
            if guess.feed[name].size == 1 and (longest := self.layouts.longest(layout, name, uses[name])):
                for length in sorted({1, (longest + 1) // 2} - {longest}):
                    short = np.full(layout.shapes[name], length, info.dtype)
                    shortened = replace(layout, fixed=layout.fixed | {name: short})
                    yield f"{name!r} = {length}", self.draw(shortened, guess.span)

    def draw(self, layout: Layout, span: Span = SIGNED) -> Guess:
        feed, reasons, uses = {}, {}, layout.survey.uses(self.missing)
        for name, info in self.missing.items():
            if name in layout.fixed:
                feed[name], reasons[name] = layout.fixed[name], "one of the values that steer the model"
            else:
                longest = self.layouts.longest(layout, name, uses[name])
                values, reasons[name] = Drawing(self.rng, layout, span).values(info, uses[name], longest)
                feed[name] = np.asarray(values).astype(info.dtype)
        return Guess(feed | self.given, reasons, layout, span)
