"""Inputs that are valid and that exercise a model: all tokens, ragged rows, ignored labels, masked steps."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cellfuse.arrays import to_numpy
from cellfuse.checking.layouts import Feed, Layout, Layouts, Shape
from cellfuse.checking.survey import Uses
from cellfuse.errors import InputError, as_flag
from cellfuse.frontend import Imported, OnnxModel, TensorInfo
from cellfuse.ir.graph import is_float
from cellfuse.model import Model
from cellfuse.options import Options
from cellfuse.signature import Signature, unknown_name

Span = tuple[float, float]
SIGNED, POSITIVE = (-1.0, 1.0), (0.0, 1.0)
OTHER_SPANS = (POSITIVE, (-1.0, 0.0), (-30.0, 30.0), (0.0, 30.0), (-30.0, 0.0), (-1e-3, 1e-3), (0.0, 0.0))
MAX_CHOICES = 8  # values of one switch
_SPECIAL_SHARE = 4  # one position in so many holds a value that the model tests for


@dataclass(frozen=True)
class Guess:
    """A whole feed, and for each input that was not given, what it was taken to be."""

    feed: Feed
    reasons: dict[str, str]
    layout: Layout | None = None  # None if every input was given
    span: Span = SIGNED


def describe_span(span: Span) -> str:
    return f"floats in {span[0]:g}..{span[1]:g}"


def finite_share(outputs: Mapping[str, np.ndarray]) -> float:
    shares = [np.isfinite(x).mean() for x in outputs.values() if x.size]
    return float(np.mean(shares)) if shares else 1


class Guesser:
    def __init__(self, model: OnnxModel, signature: Signature, given: Mapping[str, Any], seed: int) -> None:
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
        usual = {name: values[0] for name, values in self.choices.items()}
        layout = self._with(plain, usual) if usual else plain
        if not layout.is_valid:
            layout = plain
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
        cause = str(error).split(" Fix: ")[0]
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
            if info.shape is None or any(size != 1 for size in info.shape):
                continue
            if info.dtype.kind == "b":
                self.choices[name] = [True, False]
            elif not (uses.ranges or self.layouts.longest(layout, name, uses)):
                # Half of a sample rate is a likelier one than its neighbour.
                values = [*uses.equals, *(x + d for x in uses.thresholds for d in (1, -1, 0))]
                values += (
                    [max(uses.equals) // 2, max(uses.equals) + 1][: len(uses.equals) + 1]
                    if uses.equals
                    else []
                )
                known = dict.fromkeys([*self.choices.get(name, ()), *values])
                if values := [x for x in known if _holds(info.dtype, x)]:
                    self.choices[name] = _one_untested(values, uses)[:MAX_CHOICES]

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
                    yield (
                        f"{name!r} = {length}",
                        self.draw(replace(layout, fixed=layout.fixed | {name: short}), guess.span),
                    )

    def draw(self, layout: Layout, span: Span = SIGNED) -> Guess:
        feed, reasons, uses = {}, {}, layout.survey.uses(self.missing)
        for name, info in self.missing.items():
            if name in layout.fixed:
                feed[name], reasons[name] = layout.fixed[name], "a switch"
            else:
                values, reasons[name] = self._values(layout, info, uses[name], span)
                feed[name] = np.asarray(values).astype(info.dtype)
        return Guess(feed | self.given, reasons, layout, span)

    def _values(self, layout: Layout, info: TensorInfo, uses: Uses, span: Span) -> tuple[Any, str]:
        shape, dtype = layout.shapes[info.name], info.dtype
        if dtype.kind == "b":
            return self._spread(shape, 0, 1), "flags"
        if longest := self.layouts.longest(layout, info.name, uses):
            return self._ragged(
                shape, longest if is_float(dtype) else min(longest, np.iinfo(dtype).max)
            ), "lengths"
        if uses.ranges:
            low = max(0, *(layout.number(low) for low, _ in uses.ranges))
            high = min(layout.number(high) for _, high in uses.ranges)
            high = max(low, high if is_float(dtype) else min(high, np.iinfo(dtype).max))
            values, reason = self._spread(shape, low, high), f"indices across {low}..{high}"
        elif is_float(dtype):
            # A lone number is mostly a rate or a scale, which must not be near 0.
            start, end = (0.5, 1.0) if math.prod(shape) == 1 and span == SIGNED else span
            values, reason = self.rng.uniform(start, end, shape), "uniform"
        elif dtype.itemsize <= 2 and not (uses.equals or uses.thresholds):
            return self._spread(shape, np.iinfo(dtype).min, np.iinfo(dtype).max), "samples"
        else:
            near = [x + d for x in uses.thresholds for d in (-1, 1) if _holds(dtype, x + d)]
            values, reason = (
                self._spread(shape, int(min(0, 0, *near)), int(max(1, 1, *near))),
                f"of unclear use; for other values, pass {as_flag('-i', info.name, 'FILE.npy')}",
            )
        strict = [(layout.number(low), layout.number(high)) for low, high in uses.strict_ranges]
        allowed = [x for x in uses.equals if _holds(dtype, x) and all(a <= x <= b for a, b in strict)]
        return self._sprinkled(
            np.asarray(values),
            reason,
            list(dict.fromkeys(allowed))[:MAX_CHOICES],
            not uses.ranges and is_float(dtype),
        )

    def _sprinkled(
        self, values: np.ndarray, reason: str, specials: list[Any], by_step: bool
    ) -> tuple[Any, str]:
        """Puts in the values that the model tests for. A mask on features looks at whole steps."""
        places = values.reshape(-1, values.shape[-1] if by_step and values.ndim > 2 and values.size else 1)
        if not specials or len(places) < 2:
            return values, reason
        spare = np.setdiff1d(np.arange(len(places)), [places[:, 0].argmin(), places[:, 0].argmax()])
        picked = self.rng.permutation(spare if len(spare) else 1)[
            : max(len(places) // _SPECIAL_SHARE, len(specials))
        ]
        places[picked] = np.resize(specials, len(picked))[:, None]
        return (
            values,
            f"{reason}, with some {'steps of ' * by_step}{' and '.join(f'{x:g}' for x in specials)}",
        )

    def _spread(self, shape: Shape, low: int, high: int) -> np.ndarray:
        """Evenly over the range, with both its ends, in a random order."""
        count = math.prod(shape)
        if count < 2:
            return self.rng.integers(low, high, shape, endpoint=True)
        values = np.minimum(np.linspace(low, high + 1, count) // 1, high).astype(np.int64)
        return self.rng.permutation(values).reshape(shape)

    def _ragged(self, shape: Shape, longest: int) -> np.ndarray:
        """The full length first, since some models take it for the longest, and 1 among the others."""
        lengths = np.linspace(longest, 1, math.prod(shape)).round().astype(np.int64)
        self.rng.shuffle(lengths[1:])
        return lengths.reshape(shape)


def _holds(dtype: np.dtype, number: Any) -> bool:
    if is_float(dtype):
        return math.isfinite(number)
    return bool(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max and number == int(number))


def _one_untested(values: list[Any], uses: Uses) -> list[Any]:
    """Of the values that equal nothing that is tested for, one is as good as another."""
    untested = [] if uses.thresholds else [x for x in values if x not in uses.equals]
    return [x for x in values if x not in untested[1:]]
