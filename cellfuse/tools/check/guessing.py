"""Inputs that are valid and that exercise a model: all tokens, ragged rows, ignored labels, masked steps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cellfuse.base.options import Options
from cellfuse.base.seeds import SEED, Seeds
from cellfuse.dispatch.signature import Signature, unknown_name
from cellfuse.errors import InputError, as_flag
from cellfuse.frontend.onnx import OnnxModel
from cellfuse.frontend.probes import Imported
from cellfuse.ir.graph import is_float
from cellfuse.model import Model
from cellfuse.runtime.arrays import to_numpy
from cellfuse.tools.check.drawing import MAX_CHOICES, POSITIVE, SIGNED, Drawing, Span, switch_values
from cellfuse.tools.check.shapes import Attempt, Feed, ShapeSearch


@dataclass(frozen=True)
class Guess:
    """A whole feed, and for each input that was not given, what it was taken to be."""

    feed: Feed
    reasons: dict[str, str]
    attempt: Attempt | None = None  # None if every input was given
    span: Span = SIGNED

    @property
    def inputs(self) -> Feed:
        """The feed as a user gives it, without the seed of a model that draws."""
        return {name: x for name, x in self.feed.items() if name != SEED}


def finite_share(outputs: Mapping[str, np.ndarray]) -> float:
    shares = [np.isfinite(x).mean() for x in outputs.values() if x.size]
    return float(np.mean(shares)) if shares else 1


def without_fix(error: InputError | str) -> str:
    return str(error).partition(" Fix: ")[0]


class Guesser:
    def __init__(self, model: OnnxModel, signature: Signature, given: Mapping[str, Any], seed: int) -> None:
        given = signature.without_pinned(given)
        for name in given.keys() - signature.accepted.keys():
            raise unknown_name(name, signature.fed, "input")
        if signature.is_random:
            given = {SEED: Seeds(seed).take(from_torch=False)} | given
        self.given = {
            name: to_numpy(signature.convert(signature.accepted[name], x)) for name, x in given.items()
        }
        self.search, self.rng = ShapeSearch(model, signature, self.given), np.random.default_rng(seed)
        self.missing = self.search.missing
        self.choices: dict[str, list[Any]] = {}  # for single numbers that the model compares with something

    def first(self) -> Guess:
        """Gives the given inputs and guesses for the rest. An error names the flag for what has no guess."""
        if not self.missing:
            return Guess(self.given, {})
        plain = self.search.find({})
        self._learn_choices(plain)
        if (names := self._unexplained(plain)) and (tied := self.search.tie(names)):
            plain = tied
        # The likeliest value of every switch, or else the first that suits the shapes.
        rounds = range(max(map(len, self.choices.values()), default=0))
        tried = (self._with(plain, {name: x[n % len(x)] for name, x in self.choices.items()}) for n in rounds)
        attempt = next((each for each in tried if each.is_valid), plain)
        if not isinstance(attempt.outcome, Imported):
            raise self.refusal(attempt, attempt.outcome)
        self._learn_choices(attempt)
        uses = attempt.survey.uses(self.missing)
        for name in sorted(attempt.outcome.read_inputs & self.missing.keys() - self.choices.keys()):
            if self.missing[name].dtype.kind in "iu" and not self.search.longest(attempt, name, uses[name]):
                raise InputError(
                    f"cannot guess input {name!r}, which steers the model. "
                    f"Fix: pass {as_flag('-i', name, 'VALUE')}."
                )
        return self.draw(attempt)

    def typical(self, guess: Guess) -> Guess:
        """Draws the guess again at sizes like those of real calls, rather than those that test the most."""
        return self.draw(self.search.typical(guess.attempt)) if guess.attempt else guess

    def within_domain(self, model: Model, guess: Guess) -> Guess:
        """Draws the guess again without negative floats, if the model takes their logarithms or roots."""
        if guess.attempt is None:
            return guess
        try:
            if (share := finite_share(model(guess.feed))) == 1:
                return guess
        except InputError as error:
            raise self.refusal(guess.attempt, error) from None
        positive = self.draw(guess.attempt, POSITIVE)
        if finite_share(model(positive.feed)) <= share:
            return guess
        reference = Model(self.search.model, "numpy", Options(float64=True), None, model.signature.constants)
        return positive if finite_share(reference(guess.feed)) < 1 else guess  # or the target is at fault

    def remarks(self, guess: Guess) -> list[str]:
        return list(self.search.remarks(guess.attempt)) if guess.attempt else []

    def refusal(self, attempt: Attempt, error: InputError) -> InputError:
        """Turns the model's complaint about guessed inputs into an error that names the flags to pass."""
        flags = [
            as_flag("--shape", x.name, "SIZE,...")
            for x in self.missing.values()
            if attempt.shapes[x.name] != x.shape
        ]
        flags += [
            as_flag("-i", x.name, "VALUE" if len(attempt.shapes[x.name]) <= 1 else "FILE.npy")
            for x in self.missing.values()
            if not is_float(x.dtype) or (not flags and attempt.is_valid)
        ]
        cause = without_fix(error)
        advice = f"cannot guess inputs that the model takes: {cause} Fix: pass {' '.join(flags)}."
        return InputError(advice) if flags else error

    def _with(self, attempt: Attempt, values: Mapping[str, Any]) -> Attempt:
        chosen = {
            name: np.full(attempt.shapes[name], x, self.missing[name].dtype) for name, x in values.items()
        }
        return self.search.find(attempt.fixed | chosen)

    def _unexplained(self, attempt: Attempt) -> list[str]:
        """The single integers that may decide a size, and for which the attempt shows no value that suits."""
        uses = attempt.survey.uses(self.missing)
        read = attempt.imported.read_inputs if attempt.is_valid else self.missing
        return [
            name
            for name, info in self.missing.items()
            if info.dtype.kind in "iu" and all(size == 1 for size in attempt.shapes[name]) and name in read
            if name not in self.choices
            and not (attempt.is_valid and self.search.longest(attempt, name, uses[name]))
        ]

    def _learn_choices(self, attempt: Attempt) -> None:
        for name, uses in attempt.survey.uses(self.missing).items():
            info = self.missing[name]
            is_single = info.shape is not None and all(size == 1 for size in info.shape)
            if is_single and not (uses.ranges or self.search.longest(attempt, name, uses)):
                known = dict.fromkeys([*self.choices.get(name, ()), *switch_values(info.dtype, uses)])
                self.choices |= {name: list(known)[:MAX_CHOICES]} if known else {}

    def switched(self, guess: Guess) -> Iterator[tuple[str, Guess]]:
        """Yields a description and a feed for each other value of a single number that decides something."""
        if (attempt := guess.attempt) is None:
            return
        uses = attempt.survey.uses(self.missing)
        for name, info in self.missing.items():
            for value in self.choices.get(name, ()):
                if (
                    value != guess.feed[name].item()
                    and (other := self._with(attempt, {name: value})).is_valid
                ):
                    yield f"{name!r} = {value}", self.draw(other, guess.span)
            if name in self.search.tied:
                continue
            if guess.feed[name].size == 1 and (longest := self.search.longest(attempt, name, uses[name])):
                for length in sorted({1, (longest + 1) // 2} - {longest}):
                    short = np.full(attempt.shapes[name], length, info.dtype)
                    shortened = replace(attempt, fixed=attempt.fixed | {name: short})
                    yield f"{name!r} = {length}", self.draw(shortened, guess.span)

    def draw(self, attempt: Attempt, span: Span = SIGNED) -> Guess:
        feed, reasons, uses = {}, {}, attempt.survey.uses(self.missing)
        for name, info in self.missing.items():
            if name in attempt.fixed:
                feed[name], reasons[name] = attempt.fixed[name], "one of the values that steer the model"
            else:
                longest = self.search.longest(attempt, name, uses[name])
                values, reasons[name] = Drawing(self.rng, attempt, span).values(info, uses[name], longest)
                feed[name] = np.asarray(values).astype(info.dtype)
        return Guess(feed | self.given, reasons, attempt, span)
