"""Calls the user's function on stand-ins for the caller's arrays, and refuses updates that would be lost."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cellfuse.errors import InputError
from cellfuse.frontend.python import trees
from cellfuse.frontend.python.array import TracedArray
from cellfuse.frontend.python.steps import TracedSteps
from cellfuse.ir.graph import reachable, watermark


def call(
    function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any], copies: Any
) -> Any:
    """Calls `function`. `copies` is the nest of arguments whose changes the caller cannot see.

    An array among them that is updated has to take part in the result, and whatever is stored in a list or
    dict has to be returned. Otherwise the change can only be meant for the caller.
    """
    given, start = arrays_in(copies), watermark()
    before = [(x, _contents(x)) for x in trees.containers(copies)]
    result = function(*arguments, **keywords)
    if not all(_is_shown(x, old, result) for x, old in before):
        raise _lost(
            "changes a list or dict among its arguments", "return that list or dict, or change a copy"
        )
    updates = [value for x in given for value in x.extent.storage.updates]
    if updates := [x for x in updates if x.node.serial > start and x.size != 0]:
        used = set(reachable([x.value for x in arrays_in(result)], after=start))
        if not all(x.node in used for x in updates):
            raise _lost("updates an array argument", "return the updated arrays, and assign them")
    return result


def arrays_in(tree: Any) -> list[TracedArray]:
    leaves = (x.whole if isinstance(x, TracedSteps) else x for x in trees.flatten(tree)[0])
    return [x for x in leaves if isinstance(x, TracedArray)]


def _contents(container: Any) -> dict[Any, Any]:
    return dict(container.items() if isinstance(container, dict) else enumerate(container))


def _is_shown(container: Any, old: dict[Any, Any], result: Any) -> bool:
    """Whether the result shows all that has happened to a container since it held `old`."""
    new = _contents(container)
    stored = [x for key, x in new.items() if key not in old or x is not old[key]]
    if old.keys() - new.keys():  # only the container itself, or a copy, shows what was removed
        identities = list(map(id, new.values()))
        return any(list(map(id, _contents(x).values())) == identities for x in trees.containers(result))
    return not stored or {*map(id, stored)} <= {*map(id, trees.flatten(result)[0] + trees.containers(result))}


def _lost(change: str, fix: str) -> InputError:
    return InputError(
        f"the function {change} and does not return it, but the caller's arguments are never written. "
        f"Fix: {fix}."
    )
