"""Calls the user's function on traced arrays. It may update its arguments, but never the caller's arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cellfuse.errors import InputError
from cellfuse.frontend.python import trees
from cellfuse.frontend.python.array import TracedArray
from cellfuse.frontend.python.steps import TracedSteps
from cellfuse.ir.graph import Value, reachable, watermark


def copied(tree: Any) -> Any:
    """The nest, with traced arrays that can be updated without changing the given ones."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, TracedSteps):
            return TracedSteps(leaf.rows, leaf.counts)
        return leaf.holding(leaf.value) if isinstance(leaf, TracedArray) else leaf

    return trees.mapped(copy, tree) if _arrays(tree) else tree


def call_on_copies(function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return call(function, list(map(copied, arguments)), {name: copied(x) for name, x in keywords.items()})


def call(function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Refuses an update of an argument that no result shows, since it can only be meant for the caller."""
    given, start = _arrays([arguments, keywords]), watermark()
    result = function(*arguments, **keywords)
    updates = [value for x in given for value in x.extent.storage.updates]
    updates += [x.last_value for x in _arrays([arguments, keywords])]
    if updates := [x for x in updates if x.node.serial > start and x.size != 0]:
        used = set(reachable(_values(result), after=start))
        if not all(x.node in used for x in updates):
            raise InputError(
                "the function updates an argument and does not return it, but the caller's arrays are never "
                "written. Fix: return the updated arrays, and assign them."
            )
    return result


def _arrays(tree: Any) -> list[TracedArray]:
    leaves = (x.whole if isinstance(x, TracedSteps) else x for x in trees.flatten(tree)[0])
    return [x for x in leaves if isinstance(x, TracedArray)]


def _values(tree: Any) -> list[Value]:
    return [x.value for x in _arrays(tree)]
