"""Losses, and the running sum."""

from __future__ import annotations

import operator
from typing import Any

from cellfuse.frontend.operators import losses
from cellfuse.frontend.python.array import widened
from cellfuse.frontend.python.reducing import running
from cellfuse.ir import ops, scope
from cellfuse.ir.graph import BOOL, INT32, INT64, Value
from cellfuse.ir.primitives import require
from cellfuse.nn.operation import Settings, floats, none_of, number, operation

_FEW_CLASSES = 8  # below which code for many would leave its vectors nearly empty
_ROUNDING = 0.01  # of a soft label: a little more than bfloat16's at 1


def sigmoid_cross_entropy_with_logits(
    x: Any, label: Any, ignore_index: int = -100, normalize: bool = False, pos_weight: Any = None
) -> Any:
    """The binary cross entropy of each logit, for labels from 0 to 1. Nothing is summed.

    Args:
        ignore_index: where the label equals it, the loss and its gradient are 0.
        normalize: divides by the number of labels that are not ignored.
        pos_weight: multiplies the positive term, as in PyTorch. It broadcasts against `x`.
    """
    if pos_weight is None:
        return _sigmoid_cross_entropy_with_logits((ignore_index, normalize), x=x, label=label)
    return _sigmoid_cross_entropy_with_logits(
        (ignore_index, normalize), x=x, label=label, pos_weight=pos_weight
    )


@operation
def _sigmoid_cross_entropy_with_logits(
    settings: Settings, x: Value, label: Value, pos_weight: Value | None = None
) -> Value:
    ignore_index, normalize = settings
    logit = widened(floats(x, "x"))
    y = _labels_like(label, logit, "x")
    kept = ops.not_equal(y, number(ignore_index, "ignore_index", y))
    y = _without_classes(y, kept, "give labels from 0 to 1, or set ignore_index to that number")
    tail = ops.log1p(ops.exp(-ops.absolute(logit)))
    if pos_weight is None:
        loss = ops.maximum(logit, 0) - logit * y + tail
    else:
        pairs = zip(pos_weight.shape[::-1], x.shape[::-1], strict=False)
        fits = pos_weight.rank <= x.rank and all(
            a == 1 or scope.equal(a, b) or scope.equal(a, 1) for a, b in pairs
        )
        require(fits, f"pos_weight is {pos_weight.type}, which does not broadcast to x, {x.type}")
        weighted = ops.cast(pos_weight, y.dtype) * y
        loss = (1 - y) * ops.maximum(logit, 0) + weighted * ops.maximum(-logit, 0) + (1 - y + weighted) * tail
    loss = ops.where(kept, loss, 0)
    if normalize:
        loss = loss / ops.cast(ops.maximum(ops.sum(ops.cast(kept, INT64)), 1), loss.dtype)
    return ops.cast(loss, x.dtype)


def _labels_like(label: Value, x: Value, name: str) -> Value:
    """Labels never broadcast: [N] against [N, 1] would give N times N losses."""
    require(
        scope.same_shape(label.shape, x.shape), f"label is {list(label.shape)}, but {name} is {list(x.shape)}"
    )
    return ops.cast(label, x.dtype)


def _without_classes(label: Value, kept: Value | bool, fix: str) -> Value:
    """Fails the call at a label such as -1 or 2. A soft one may have been rounded to just outside 0..1."""
    wrong = ops.sum(ops.cast(((label < -_ROUNDING) | (label > 1 + _ROUNDING)) & kept, INT32))
    return label + ops.cast(none_of(wrong, "values in label that lie outside 0..1", fix), label.dtype)


def log_loss(p: Any, label: Any, epsilon: float = 1e-4) -> Any:
    """`-label * log(p + epsilon) - (1 - label) * log(1 - p + epsilon)` for each probability."""
    return _log_loss((epsilon,), p=p, label=label)


@operation
def _log_loss(settings: Settings, p: Value, label: Value) -> Value:
    chance = widened(floats(p, "p"))
    y, epsilon = _labels_like(label, chance, "p"), number(settings[0], "epsilon", chance)
    yes, no = chance + epsilon, 1 - chance + epsilon
    outside = ops.sum(ops.cast((yes < 0) | (no < 0), INT32))
    zero = none_of(outside, "scores in p that lie outside 0..1", "give probabilities, not logits")
    y = _without_classes(y, True, "give labels from 0 to 1") + ops.cast(zero, y.dtype)
    return ops.cast(-y * ops.log(yes) - (1 - y) * ops.log(no), p.dtype)


def softmax_cross_entropy(
    x: Any, label: Any, weight: Any = None, ignore_index: int | None = -100, reduction: str = "mean"
) -> Any:
    """The cross entropy of scores `[N, C, ...]` for class numbers `[N, ...]`.

    Args:
        weight: one for each class.
        ignore_index: where the label equals it, the loss and its gradient are 0.
        reduction: "none", "sum", or "mean", which divides by the weights of the labels that are kept.
    """
    if weight is None:
        return _softmax_cross_entropy((ignore_index, reduction), x=x, label=label)
    return _softmax_cross_entropy((ignore_index, reduction), x=x, label=label, weight=weight)


def nll_loss(
    x: Any, label: Any, weight: Any = None, ignore_index: int | None = -100, reduction: str = "mean"
) -> Any:
    """As `softmax_cross_entropy`, where `x` holds log-probabilities."""
    if weight is None:
        return _nll_loss((ignore_index, reduction), x=x, label=label)
    return _nll_loss((ignore_index, reduction), x=x, label=label, weight=weight)


def _class_loss(
    settings: Settings, x: Value, label: Value, weight: Value | None
) -> tuple[list[Any], dict[str, Any]]:
    ignore_index, reduction = settings
    scores = widened(floats(x, "x"))
    require(reduction in ("none", "sum", "mean"), f"reduction is {reduction!r}, not 'none', 'sum' or 'mean'")
    require(label.dtype.kind in "iu", f"label must hold class numbers as integers, not {label.dtype}")
    fits = x.rank >= 2 and scope.same_shape(label.shape, (x.shape[0], *x.shape[2:]))
    require(
        fits, f"label is {list(label.shape)}, but must have the shape of x, {list(x.shape)}, without axis 1"
    )
    if weight is not None:
        require(
            scope.same_shape(weight.shape, x.shape[1:2]),
            f"weight is {list(weight.shape)}, but x has {x.shape[1]} classes",
        )
    if not scope.at_least(x.shape[1], _FEW_CLASSES):
        scope.specialise(x.shape[1])
    ignored = None if ignore_index is None else operator.index(ignore_index)
    return [scores, label, weight and ops.cast(weight, scores.dtype)], {
        "ignore_index": ignored,
        "reduction": reduction,
    }


@operation
def _softmax_cross_entropy(settings: Settings, x: Value, label: Value, weight: Value | None = None) -> Value:
    operands, attributes = _class_loss(settings, x, label, weight)
    return ops.cast(losses.softmax_cross_entropy(*operands, **attributes)[0], x.dtype)


@operation
def _nll_loss(settings: Settings, x: Value, label: Value, weight: Value | None = None) -> Value:
    operands, attributes = _class_loss(settings, x, label, weight)
    return ops.cast(losses.negative_log_likelihood(*operands, **attributes), x.dtype)


def cumsum(x: Any, axis: int | None = None, exclusive: bool = False, reverse: bool = False) -> Any:
    """The running sum along `axis`, or along the flattened array, in the type of `x`.

    `exclusive` leaves out each element's own part, and `reverse` sums from the end.
    """
    return _cumsum((axis, exclusive, reverse), x=x)


@operation
def _cumsum(settings: Settings, x: Value) -> Value:
    axis, exclusive, reverse = settings
    return running("add", x, axis, INT64 if x.dtype == BOOL else x.dtype, bool(exclusive), bool(reverse))
