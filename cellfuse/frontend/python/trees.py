"""Nests of lists, tuples and dicts, as a flat list of leaves and a structure that can be a key."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import FunctionType
from typing import Any, TypeAlias

from cellfuse.errors import InputError

# None for a leaf. Otherwise the container's class, a dict's keys, the children, and the text of keys that are
# not strings, since 1, 1.0 and True are equal.
Structure: TypeAlias = "tuple[type, tuple[Hashable, ...] | None, tuple[Structure, ...], str] | None"
Path: TypeAlias = tuple[Any, ...]  # the index or key at each level

_CONTAINERS = (list, tuple, dict)
_PLAIN = {*_CONTAINERS, OrderedDict, defaultdict}
_ACCESSORS = ("__getitem__", "__iter__", "get")


def flatten(tree: Any, others: list[Any] | None = None) -> tuple[list[Any], Structure]:
    """The leaves and the structure. `others` gets the containers' own classes, and keys that are objects."""
    if not isinstance(tree, _CONTAINERS):
        return [tree], None
    leaves: list[Any] = []
    return leaves, _walk(tree, leaves, [] if others is None else others)


def _walk(tree: Any, leaves: list[Any], others: list[Any]) -> Structure:
    """Every compiled call runs this, so it has plain loops, which are quicker than comprehensions."""
    kind, keys, text = type(tree), None, ""
    if kind not in _PLAIN and kind.__module__.partition(".")[0] not in ("collections", "numpy", "torch"):
        if getattr(kind, "__slots__", ()) or (kind.__dictoffset__ and vars(tree)):
            raise _unfollowed(kind, "attributes of its own")
        others.append(kind)
    if kind is not tuple and isinstance(tree, dict):
        keys, tree = tuple(tree), tree.values()
        for key in keys:
            if type(key) is not str:
                text = text or repr(keys)
                if type(key) not in (int, float, bool, tuple):
                    others.append(key)
    children: list[Structure] = []
    for x in tree:
        if isinstance(x, _CONTAINERS):
            children.append(_walk(x, leaves, others))
        else:
            children.append(None)
            leaves.append(x)
    return kind, keys, tuple(children), text


def _unfollowed(kind: type, what: str) -> InputError:
    return InputError(
        f"a {kind.__name__} has {what}, which a traced function would not follow. "
        "Fix: use a plain list, tuple or dict."
    )


def containers(tree: Any) -> list[Any]:
    """Every list, tuple and dict of a nest."""
    if not isinstance(tree, _CONTAINERS):
        return []
    return [
        tree,
        *(x for item in (tree.values() if isinstance(tree, dict) else tree) for x in containers(item)),
    ]


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _build(structure, iter(leaves))


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children, _ = structure
    return _container(kind, keys, [next(leaves) if x is None else _build(x, leaves) for x in children])


def _container(kind: Any, keys: Iterable[Hashable] | None, items: list[Any]) -> Any:
    """Makes a container of the class `kind`. A subclass's constructor has run on the items already."""
    if kind is list or kind is tuple:
        return kind(items)
    if kind is dict or kind is defaultdict:
        return dict(zip(keys or (), items, strict=True))
    if any(isinstance(getattr(kind, name, None), FunctionType) for name in _ACCESSORS):
        raise _unfollowed(kind, "its own way to give its items")
    if issubclass(kind, tuple):
        try:
            return tuple.__new__(kind, items)
        except TypeError:  # a native class, such as torch.Size
            return tuple(items)
    base: Any = next(x for x in (OrderedDict, dict, list) if issubclass(kind, x))
    made = base.__new__(kind)
    if keys is None:
        base.extend(made, items)
    for key, item in zip(keys or (), items, strict=False):
        base.__setitem__(made, key, item)
    return made


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))


def paths(structure: Structure) -> list[Path]:
    """The path to each leaf."""
    if structure is None:
        return [()]
    _, keys, children, _ = structure
    pairs = zip(keys or range(len(children)), children, strict=True)
    return [(key, *rest) for key, child in pairs for rest in paths(child)]


def spelt(name: str, path: Path) -> str:
    """A path as Python would write it, such as `ws[0][3]`."""
    return name + "".join(f"[{key!r}]" for key in path)


def replaced(tree: Any, path: Path, function: Callable[[Any], Any]) -> Any:
    """The tree, with `function` applied to what lies at `path`, if anything does."""
    if not path:
        return function(tree)
    key = path[0]
    if isinstance(tree, dict) and key in tree:
        return _container(
            type(tree), tree, [*(tree | {key: replaced(tree[key], path[1:], function)}).values()]
        )
    if isinstance(tree, list | tuple) and type(key) is int and 0 <= key < len(tree):
        return _container(
            type(tree), None, [*tree[:key], replaced(tree[key], path[1:], function), *tree[key + 1 :]]
        )
    return tree


def leaves_like(structure: Structure, tree: Any) -> list[Any] | None:
    """The tree's leaves in the order of `structure`, or None if it has another. Lists pass for tuples."""
    if structure is None:
        return None if isinstance(tree, _CONTAINERS) else [tree]
    _, keys, children, _ = structure
    if keys is not None:
        tree = [tree[key] for key in keys] if isinstance(tree, dict) and tree.keys() == set(keys) else None
    if not isinstance(tree, list | tuple) or len(tree) != len(children):
        return None
    parts = list(map(leaves_like, children, tree))
    return None if None in parts else [leaf for part in parts for leaf in part or ()]
