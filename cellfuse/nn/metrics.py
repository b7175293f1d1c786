"""The area under the ROC or precision-recall curve, from a histogram of scores for each class."""

from __future__ import annotations

import numbers
import operator
from collections import deque
from typing import Any

import numpy as np

from cellfuse.errors import InputError
from cellfuse.frontend.python.trace import running
from cellfuse.ir import ops, scope
from cellfuse.ir.graph import FLOAT64, INT64, Value
from cellfuse.ir.primitives import require
from cellfuse.nn.operation import Settings, named, none_of, operation
from cellfuse.runtime.arrays import device_key

MAX_THRESHOLDS = 1 << 24  # float32 cannot tell more apart


def auc(scores: Any, labels: Any, num_thresholds: int = 4095, curve: str = "ROC") -> Any:
    """The area as a float64. It is 0 if a class that the curve needs is absent.

    Args:
        scores: from 0 to 1, as `[N]`, `[N, 1]`, or `[N, 2]` with the positive class last.
        labels: `[N]` or `[N, 1]`. Above 0 is positive, 0 is negative, and below 0 is skipped.
        num_thresholds: scores that agree in `floor(score * num_thresholds)` are ties.
        curve: "ROC", or "PR" for the average precision.
    """
    return _scalar(_auc((num_thresholds, curve), scores=scores, labels=labels))


class Auc:
    """`auc` over many batches: all of them, or the last `slide_steps` if that is not 0."""

    def __init__(self, num_thresholds: int = 4095, curve: str = "ROC", slide_steps: int = 0) -> None:
        with named("Auc"):
            _check(num_thresholds, curve)
            require(
                isinstance(slide_steps, numbers.Integral) and slide_steps >= 0,
                f"slide_steps is {slide_steps!r}, not a whole number from 0 up",
            )
        self.num_thresholds, self.curve, self.slide_steps = num_thresholds, curve, slide_steps
        self.reset()

    def reset(self) -> None:
        self._total: Any = None
        self._window: deque[Any] = deque()

    def update(self, scores: Any, labels: Any) -> Any:
        """Counts a batch, and gives the area so far. A batch that raises an error is not counted."""
        if running.get() is not None:
            raise InputError(
                "a traced function cannot update an Auc. Fix: return the scores, and update outside."
            )
        counts = _Auc((self.num_thresholds,), scores=scores, labels=labels)
        if self._total is not None and device_key(counts) != device_key(self._total):
            raise InputError(
                "Auc: scores is another kind of array, or on another device, than before. Fix: keep to one."
            )
        self._total = counts if self._total is None else self._total + counts
        if self.slide_steps:
            self._window.append(counts)
            if len(self._window) > self.slide_steps:
                self._total = self._total - self._window.popleft()
        return self.compute()

    __call__ = update

    def compute(self) -> Any:
        """The area so far."""
        return np.float64(0) if self._total is None else _scalar(_area_of((self.curve,), counts=self._total))


def _scalar(area: Any) -> Any:
    return area[()] if type(area) is np.ndarray else area


def _check(thresholds: Any, curve: Any) -> None:
    fits = hasattr(thresholds, "__index__") and 1 <= operator.index(thresholds) <= MAX_THRESHOLDS
    require(fits, f"num_thresholds is {thresholds!r}, not a whole number from 1 to {MAX_THRESHOLDS}")
    require(curve in ("ROC", "PR"), f"curve is {curve!r}, not 'ROC' or 'PR'")


def _histogram(scores: Value, labels: Value, thresholds: int) -> Value:
    """The counts of negatives and of positives in each bucket."""
    paired = scores.rank == 2 and (scope.equal(scores.shape[1], 1) or scope.equal(scores.shape[1], 2))
    require(scores.rank == 1 or paired, f"scores is {list(scores.shape)}, not [N], [N, 1] or [N, 2]")
    count = scores.shape[0]
    fits = labels.rank in (1, 2) and scope.same_shape(labels.shape, [count, 1][: labels.rank])
    require(fits, f"labels is {list(labels.shape)}, but there are {count} scores")
    chance = ops.cast(
        ops.stop_gradient(ops.index_axis(scores, 1, scores.shape[1] - 1) if paired else scores), FLOAT64
    )
    label = ops.reshape(ops.cast(labels, INT64 if labels.dtype.kind in "biu" else FLOAT64), [count])
    buckets, valid = thresholds + 1, (chance >= 0) & (chance <= 1)
    bucket = ops.cast(ops.where(valid, chance, 0) * thresholds, INT64)
    # Three more slots count what is skipped or wrong, so that one pass does everything.
    skipped, bad_score, bad_label = range(2 * buckets, 2 * buckets + 3)
    slot = ops.where(valid, ops.where(label > 0, bucket + buckets, bucket), bad_score)
    slot = ops.where(label >= 0, slot, ops.where(label < 0, skipped, bad_label))
    counts = ops.scatter(ops.full([bad_label + 1], 0, INT64), [slot], ops.full([count], 1, INT64), 0, "add")
    zero = none_of(
        ops.index_axis(counts, 0, bad_score), "scores that lie outside 0..1", "give probabilities, not logits"
    )
    zero += none_of(ops.index_axis(counts, 0, bad_label), "labels that are NaN", "give -1 to skip a score")
    return ops.reshape(ops.slice_axis(counts, 0, 0, skipped) + zero, [2, buckets])


def _area(counts: Value, curve: str) -> Value:
    negatives, positives = (ops.cast(ops.index_axis(counts, 0, row), FLOAT64) for row in (0, 1))
    found = ops.cumulative("add", positives, 0, reverse=True)
    if curve == "ROC":
        return ops.sum(negatives * (found - positives / 2)) / ops.maximum(
            ops.sum(positives) * ops.sum(negatives), 1
        )
    precision = found / ops.maximum(found + ops.cumulative("add", negatives, 0, reverse=True), 1)
    return ops.sum(positives * precision) / ops.maximum(ops.sum(positives), 1)


@operation
def _auc(settings: Settings, scores: Value, labels: Value) -> Value:
    thresholds, curve = settings
    _check(thresholds, curve)
    return _area(_histogram(scores, labels, operator.index(thresholds)), curve)


@operation
def _Auc(settings: Settings, scores: Value, labels: Value) -> Value:
    return _histogram(scores, labels, operator.index(settings[0]))


@operation
def _area_of(settings: Settings, counts: Value) -> Value:
    return _area(counts, settings[0])
