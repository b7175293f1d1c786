"""Random values for one input, of the kind that its uses call for."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cellfuse.base.tensor_info import TensorInfo
from cellfuse.errors import as_flag
from cellfuse.ir.graph import is_float
from cellfuse.tools.check.shapes import Attempt, Shape
from cellfuse.tools.check.survey import Uses

Span = tuple[float, float]
SIGNED, POSITIVE = (-1.0, 1.0), (0.0, 1.0)
OTHER_SPANS = (POSITIVE, (-1.0, 0.0), (-30.0, 30.0), (0.0, 30.0), (-30.0, 0.0), (-1e-3, 1e-3), (0.0, 0.0))
UNIFORM = "uniform"
MAX_CHOICES = 8  # of the values that one input is tested for
_SPECIAL_SHARE = 4  # one position in so many holds such a value


def describe_span(span: Span) -> str:
    return f"floats in {span[0]:g}..{span[1]:g}"


@dataclass(frozen=True)
class Drawing:
    rng: np.random.Generator
    attempt: Attempt
    span: Span

    def values(self, info: TensorInfo, uses: Uses, longest: int | None) -> tuple[np.ndarray, str]:
        """Gives values, and what the input was taken to be. `longest` is set if it holds lengths."""
        shape, dtype, number = self.attempt.shapes[info.name], info.dtype, self.attempt.number
        if dtype.kind == "b":
            return self._spread(shape, 0, 1), "flags"
        lowest, highest = _limits(dtype)
        if longest:
            return self._ragged(shape, min(longest, highest)), "lengths"
        if uses.ranges:
            low = max(0, *(number(low) for low, _ in uses.ranges))
            high = max(low, min(highest, *(number(high) for _, high in uses.ranges)))
            values, reason = self._spread(shape, low, high), f"indices across {low}..{high}"
        elif is_float(dtype):
            # A lone number is mostly a rate or a scale, which must not be near 0.
            start, end = (0.5, 1.0) if math.prod(shape) == 1 and self.span == SIGNED else self.span
            values, reason = self.rng.uniform(start, end, shape), UNIFORM
        elif dtype.itemsize <= 2 and not (uses.equals or uses.thresholds):
            return self._spread(shape, lowest, highest), "samples"
        else:
            near = [0, 1, *(int(x + d) for x in uses.thresholds for d in (-1, 1) if _holds(dtype, x + d))]
            values = self._spread(shape, min(near), max(near))
            reason = f"of unclear use; for other values, pass {as_flag('-i', info.name, 'FILE.npy')}"
        strict = [(number(low), number(high)) for low, high in uses.strict_ranges]
        allowed = (x for x in uses.equals if _holds(dtype, x) and all(a <= x <= b for a, b in strict))
        specials = list(dict.fromkeys(allowed))[:MAX_CHOICES]
        by_step = reason == UNIFORM and values.ndim > 2  # a mask on features looks at whole steps
        if (
            specials
            and values.size
            and self._sprinkle(values.reshape(-1, shape[-1] if by_step else 1), specials)
        ):
            reason += f", with some {'steps of ' * by_step}{' and '.join(f'{x:g}' for x in specials)}"
        return values, reason

    def _sprinkle(self, rows: np.ndarray, specials: list[Any]) -> bool:
        """Overwrites some rows, if there are several, but not those that hold the ends of the range."""
        if len(rows) < 2:
            return False
        spare = np.setdiff1d(np.arange(len(rows)), [rows[:, 0].argmin(), rows[:, 0].argmax()])
        count = max(len(rows) // _SPECIAL_SHARE, len(specials))
        picked = self.rng.permutation(spare if len(spare) else 1)[:count]
        rows[picked] = np.resize(specials, len(picked))[:, None]
        return True

    def _spread(self, shape: Shape, low: int, high: int) -> np.ndarray:
        """Draws whole numbers evenly over the range, with both its ends, in a random order."""
        count = math.prod(shape)
        if count < 2:
            return self.rng.integers(low, high, shape, endpoint=True)
        values = np.minimum(np.linspace(low, high + 1, count) // 1, high).astype(np.int64)
        return self.rng.permutation(values).reshape(shape)

    def _ragged(self, shape: Shape, longest: int) -> np.ndarray:
        """Draws lengths from the longest down to 1. The longest is first, as some models expect."""
        lengths = np.linspace(longest, 1, math.prod(shape)).round().astype(np.int64)
        self.rng.shuffle(lengths[1:])
        return lengths.reshape(shape)


def switch_values(dtype: np.dtype, uses: Uses) -> list[Any]:
    """Gives values for a switch: each that it is tested for, both sides of each threshold, and one other."""
    if dtype.kind == "b":
        return [True, False]
    values = [*uses.equals, *(x + d for x in uses.thresholds for d in (1, -1, 0))]
    if uses.equals:
        others = max(uses.equals) // 2, max(uses.equals) + 1  # half of a sample rate is likely to be one too
        values += [x for x in others if x not in uses.equals][:1]
    return [x for x in values if _holds(dtype, x)]


def _limits(dtype: np.dtype) -> tuple[int, int]:
    """Gives the least and the greatest whole number that is drawn for this type."""
    limits = np.iinfo(np.int32 if is_float(dtype) or dtype.itemsize > 4 else dtype)
    return 0 if dtype.kind == "u" else int(limits.min), int(limits.max)


def _holds(dtype: np.dtype, number: Any) -> bool:
    if is_float(dtype) or not math.isfinite(number):
        return math.isfinite(number)
    low, high = _limits(dtype)
    return bool(low <= number <= high and number == int(number))
