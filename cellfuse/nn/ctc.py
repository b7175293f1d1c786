"""Connectionist temporal classification: the loss of a sequence of labels, over all its alignments."""

from __future__ import annotations

import math
from typing import Any

from cellfuse.frontend.operators.indexing import checked_lengths
from cellfuse.frontend.operators.reductions import log_sum_exp
from cellfuse.frontend.python.array import widened
from cellfuse.frontend.python.trace import current
from cellfuse.ir import closure, ops, scope
from cellfuse.ir.closure import Values
from cellfuse.ir.graph import INT64, Value
from cellfuse.ir.primitives import require
from cellfuse.ir.symbolic import Dim
from cellfuse.nn.operation import Settings, floats, none_of, operation, whole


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

    labels = ops.pad(labels, [(0, 0), (0, 1)], blank)  # for the blank after the last label
    emissions = ops.take_along_axis(x, ops.broadcast(labels, (steps, *labels.shape)), 2)
    may_skip = ops.not_equal(labels, _shifted(labels, blank))
    in_blank, in_label = lattice(emissions, may_skip, lengths)
    ends = ops.gather(ops.stack([in_blank, _shifted(in_label, -math.inf)]), [ops.iota(rows), counts], 1)
    if zero_infinity:
        is_impossible = ops.equal(ops.max(ends, 0), -math.inf)
        loss = ops.where(is_impossible, 0, -log_sum_exp(ops.where(is_impossible, 0, ends), [0]))
    else:
        loss = -log_sum_exp(ends, [0])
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


def lattice(emissions: Value, may_skip: Value, lengths: Value | None) -> Values:
    """The log-probabilities of ending in the blank before each label, and in each label.

    Args:
        emissions: the log-probability of each label, `[time, rows, labels]`. The last is the blank's.
        may_skip: whether a label can follow the one before it with no blank between them.
    """

    def step(carries: Values, inputs: Values) -> tuple[Values, Values]:
        (in_blank, in_label, in_previous), (blank, emission) = carries, inputs
        before = _log_add(in_blank, in_previous)
        in_label = _log_add(in_label, ops.where(may_skip, before, in_blank)) + emission
        return [before + blank, in_label, _shifted(in_label, -math.inf)], []

    blanks = ops.slice_axis(emissions, 2, emissions.shape[2] - 1, 1)
    nowhere = ops.full(may_skip.shape, -math.inf, emissions.dtype)
    start = ops.where(ops.equal(ops.coordinates(may_skip.shape, 1), 0), 0, nowhere)
    return closure.scan(step, [start, nowhere, nowhere], [blanks, emissions], lengths=lengths)[0][:2]


def _shifted(x: Value, fill: float) -> Value:
    return ops.slice_axis(ops.pad(x, [(0, 0), (1, 0)], fill), 1, 0, x.shape[1])


def _log_add(a: Value, b: Value) -> Value:
    """`logaddexp`, with a gradient that keeps one float and is finite where both are minus infinity."""
    is_larger = a >= b
    high, low = ops.where(is_larger, a, b), ops.where(is_larger, b, a)
    return high + ops.log1p(ops.exp(low - ops.where(ops.equal(high, -math.inf), 0, high)))
