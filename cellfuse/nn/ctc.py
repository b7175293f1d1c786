"""Connectionist temporal classification: the loss of a sequence of labels, over all its alignments."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from cellfuse.frontend.operators.indexing import checked_lengths
from cellfuse.frontend.python.array import widened
from cellfuse.frontend.python.trace import current
from cellfuse.ir import closure, ops, scope
from cellfuse.ir.closure import Values
from cellfuse.ir.graph import INT64, Value
from cellfuse.ir.primitives import require
from cellfuse.ir.symbolic import Dim
from cellfuse.nn.operation import Settings, floats, none_of, operation, whole

_NEGLIGIBLE = 1e-14  # beside a sum of at least 1, but large enough that no denormal term can matter


def ctc_loss(
    log_probs: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Any:
    """PyTorch's `ctc_loss`: minus the logarithm of the probability of each target.

    Args:
        log_probs: `[T, N, C]`, or `[T, C]` for one sequence.
        targets: class numbers other than `blank`, as `[N, S]` with any padding, or all joined in one vector.
        input_lengths, target_lengths: one for each sequence.
        reduction: "none", "sum", or "mean", which first divides each loss by the length of its target.
        zero_infinity: a target that its input cannot spell has a loss and gradient of 0, not inf and NaN.
    """
    return _ctc_loss(
        (blank, reduction, zero_infinity),
        log_probs=log_probs,
        targets=targets,
        input_lengths=input_lengths,
        target_lengths=target_lengths,
    )


@operation
def _ctc_loss(
    settings: Settings, log_probs: Value, targets: Value, input_lengths: Value, target_lengths: Value
) -> Value:
    blank, reduction, zero_infinity = settings
    require(reduction in ("none", "sum", "mean"), f"reduction is {reduction!r}, not 'none', 'sum' or 'mean'")
    x = widened(floats(log_probs, "log_probs"))
    require(
        x.rank in (2, 3) and 0 not in x.shape,
        f"log_probs is {list(x.shape)}, but must be [T, N, C] or [T, C], and not empty",
    )
    x = x if x.rank == 3 else ops.unsqueeze(x, 1)
    (steps, rows, classes), blank = x.shape, whole(blank, "blank", 0)
    require(scope.at_least(classes, blank + 1), f"blank is {blank}, but log_probs has {classes} classes")
    input_lengths, target_lengths = (
        n if n.rank else ops.unsqueeze(n, 0) for n in (input_lengths, target_lengths)
    )
    lengths = checked_lengths(input_lengths, rows, steps, "input_lengths")
    labels, counts = _labels(targets, target_lengths, rows, classes, blank)

    # The states are the labels, with a blank before, between and after them.
    blanks = ops.full(labels.shape, blank, INT64)
    states = ops.reshape(ops.stack([blanks, labels], 2), (rows, 2 * labels.shape[1]))
    states = ops.pad(states, [(0, 0), (0, 1)], blank)
    may_skip = ops.not_equal(states, _shifted(states, 2, blank))
    emissions = ops.gather(x, [ops.coordinates(states.shape, 0), states], 1)
    alpha = lattice(emissions, may_skip, lengths)

    ends = [ops.gather(alpha, [ops.iota(rows), ops.maximum(2 * counts - back, 0)]) for back in (0, 1)]
    ends[1] = ops.where(counts > 0, ends[1], -math.inf)
    loss = -_log_of_sum(ends, _NEGLIGIBLE if zero_infinity else 0)
    if zero_infinity:
        loss = ops.where(ops.equal(loss, math.inf), 0, loss)
    if reduction == "mean":
        loss = ops.mean(loss / ops.cast(ops.maximum(counts, 1), loss.dtype))
    elif reduction == "sum" or log_probs.rank == 2:
        loss = ops.sum(loss)
    return ops.cast(loss, log_probs.dtype)


def _labels(targets: Value, lengths: Value, rows: Dim, classes: Dim, blank: int) -> tuple[Value, Value]:
    """Each row's checked labels, padded with blanks, and how many it has."""
    require(
        targets.dtype.kind in "iu" or targets.size == 0,
        f"targets must hold class numbers as integers, not {targets.dtype}",
    )
    require(
        targets.rank == 1 or (targets.rank == 2 and scope.equal(targets.shape[0], rows, assume=True)),
        f"targets is {list(targets.shape)}, but must be a vector, or have {rows} row(s) as log_probs has",
    )
    require(
        scope.same_shape(lengths.shape, [rows]),
        f"target_lengths is {lengths.type}, but there are {rows} rows in the batch",
    )
    targets, room = ops.cast(targets, INT64), targets.shape[-1]
    fix = "give the number of each row's labels in targets"
    counts = ops.bounded(lengths, 0, room, "a length in target_lengths", fix)
    if room == 0:
        return ops.full((rows, 1), blank, INT64), counts
    if targets.rank == 1 and rows != 1:
        (width,) = current().prober.dims(ops.unsqueeze(ops.maximum(ops.max(counts), 1), 0))
        total = ops.bounded(ops.sum(counts), room, room, "the sum of target_lengths", fix)
        starts = ops.cumulative("add", counts, 0, exclusive=True)
        targets = ops.gather(targets, [ops.minimum(ops.unsqueeze(starts, 1) + ops.iota(width), total - 1)])
    is_label = ops.iota(targets.shape[-1]) < ops.unsqueeze(counts, 1)
    wrong = ops.sum(ops.cast(is_label & ops.equal(targets, blank), INT64))
    zero = none_of(wrong, "labels in targets that equal blank", "give the blank a class of its own")
    labels = ops.where(is_label, targets, blank) + zero
    fix = "give class numbers below the size of the last axis of log_probs"
    return ops.bounded(labels, 0, classes - 1, "a label in targets", fix), counts


def lattice(emissions: Value, may_skip: Value, lengths: Value | None) -> Value:
    """The log-probability of ending in each state, from those of its emissions, `[time, rows, states]`.

    A path stays in its state, moves on by one, or moves on by two into a state that `may_skip`.
    """

    def step(carries: Values, inputs: Values) -> tuple[Values, Values]:
        (alpha,), (emission,) = carries, inputs
        skipping = ops.where(may_skip, _shifted(alpha, 2, -math.inf), -math.inf)
        return [_log_of_sum([alpha, _shifted(alpha, 1, -math.inf), skipping], _NEGLIGIBLE) + emission], []

    is_first = ops.equal(ops.coordinates(emissions.shape[1:], 1), 0)
    start = ops.where(is_first, ops.scalar(0, emissions.dtype), -math.inf)
    return closure.scan(step, [start], [emissions], lengths=lengths)[0][0]


def _shifted(x: Value, by: int, fill: float) -> Value:
    return ops.slice_axis(ops.pad(x, [(0, 0), (by, 0)], fill), 1, 0, x.shape[1])


def _log_of_sum(logarithms: Sequence[Value], floor: float) -> Value:
    """Where all are minus infinity, so is the result. Its gradient is then 0 with a `floor`, or else NaN."""
    peak = ops.stop_gradient(reduce(ops.maximum, logarithms))
    shift = ops.maximum(peak, float(np.finfo(peak.dtype).min))
    return peak + ops.log(reduce(operator.add, (ops.exp(x - shift) for x in logarithms)) + floor)
