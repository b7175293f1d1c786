"""Which axes are time, and the checks of a block's length."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from cellfuse.dispatch.signature import Signature, unknown_name
from cellfuse.errors import InputError
from cellfuse.ir.scope import equal, estimate
from cellfuse.ir.symbolic import Dim

Along: TypeAlias = "str | Mapping[str, int]"
Axes = dict[str, int]  # by input


def time_labels(signature: Signature) -> dict[str, list[int | str]]:
    """The labels of each input's axes, before any was pinned."""
    return {name: signature.unpinned[name].labels(len(x.shape or ())) for name, x in signature.fed.items()}


def time_axes(signature: Signature, along: Any) -> Axes:
    """The axis of each input that has time. Axes of one name are one axis, in whichever input."""
    labels = time_labels(signature)
    if isinstance(along, str):
        dynamic = dict.fromkeys(x for axes in labels.values() for x in axes if isinstance(x, str))
        if along not in dynamic:
            raise unknown_name(along, dynamic, "dynamic axis", "cannot stream along it: ")
        chosen = {along}
    elif isinstance(along, Mapping) and along:
        chosen = {_label(labels, name, axis) for name, axis in along.items()}
    else:
        raise InputError(
            f"along= is {along!r:.60}. Fix: give the name of a dynamic axis, or a dict from input to axis."
        )
    found = {name: [n for n, x in enumerate(axes) if x in chosen] for name, axes in labels.items()}
    for name, axes in found.items():
        if len(axes) > 1:
            raise InputError(
                f"the axes {axes} of input {name!r} would all be time. Fix: give them names of their own."
            )
    return {name: axes[0] for name, axes in found.items() if axes}


def _label(labels: Mapping[str, Sequence[int | str]], name: Any, axis: Any) -> str:
    if name not in labels:
        raise unknown_name(name, labels, "input", "cannot stream along it: ")
    own = labels[name]
    is_axis = (
        isinstance(axis, int | np.integer) and not isinstance(axis, bool) and -len(own) <= axis < len(own)
    )
    if not is_axis or not isinstance(label := own[axis], str):
        raise InputError(
            f"cannot stream along axis {axis!r:.60} of input {name!r}, which is {list(own)}. "
            "Fix: give the number of an axis that the file declares as dynamic."
        )
    return label


def block_length(shapes: Mapping[str, Sequence[Dim]], axes: Axes, hop: int = 1) -> Dim:
    """The steps in a block of these shapes."""
    (first, length), *others = ((name, shapes[name][axis]) for name, axis in axes.items())
    for name, own in others:
        if not equal(own, length, assume=True):
            raise InputError(
                f"input {name!r} has {estimate(own)} steps, but {first!r} has {estimate(length)}. "
                "Fix: give every input the same block of time."
            )
    if not equal(length % hop, 0, assume=True):
        raise InputError(
            f"input {first!r} has {estimate(length)} steps, which is no multiple of the hop, {hop}. "
            "Fix: keep the rest for the next block, or give the last block to flush."
        )
    return length
