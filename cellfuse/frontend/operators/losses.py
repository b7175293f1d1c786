"""The classification losses."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

from cellfuse.frontend.operators.reductions import log_softmax
from cellfuse.frontend.table import lowering
from cellfuse.ir import ops, scope
from cellfuse.ir.graph import BOOL, INT64, Value
from cellfuse.ir.primitives import require

Reduction: TypeAlias = Literal["none", "sum", "mean"]


@lowering("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> Value:
    fits = scores.rank >= 2 and scope.same_shape(labels.shape, (scores.shape[0], *scores.shape[2:]))
    require(fits, f"the labels {labels.type} need the shape of the scores {scores.type} without axis 1")
    classes, labels = scores.shape[1], ops.cast(labels, INT64)
    require(classes != 0, "the scores have no classes")
    kept = ops.full(labels.shape, True, BOOL)
    if ignore_index is not None:
        kept = ops.not_equal(labels, ignore_index)
        labels = ops.where(kept, labels, 0)
    ignored = "" if ignore_index is None else f", or {ignore_index} to ignore an element"
    labels = ops.bounded(labels, 0, classes - 1, "a label", f"give each label as a class number{ignored}")
    losses = -ops.squeeze(ops.take_along_axis(scores, ops.unsqueeze(labels, 1), 1), 1)
    counts = ops.full(labels.shape, 1, scores.dtype)
    if weights is not None:
        require(
            scope.same_shape(weights.shape, [classes]), f"{weights.type} is not one weight for each class"
        )
        counts = ops.gather(weights, [labels])
        losses = losses * counts
    if ignore_index is not None:
        losses, counts = ops.where(kept, losses, 0), ops.where(kept, counts, 0)
    if reduction == "mean":
        plain = weights is None and ignore_index is None
        return ops.mean(losses) if plain else ops.sum(losses) / ops.sum(counts)
    return ops.sum(losses) if reduction == "sum" else losses


@lowering("SoftmaxCrossEntropyLoss", passes_to=negative_log_likelihood)
def softmax_cross_entropy(
    scores: Value, labels: Value, weights: Value | None = None, **attributes: Any
) -> list[Value]:
    logs = log_softmax(scores, axis=1)
    return [negative_log_likelihood(logs, labels, weights, **attributes), logs]
