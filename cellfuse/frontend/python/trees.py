"""Nests of lists, tuples and dicts, as a flat list of leaves and a structure that can be a key."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import FunctionType
from typing import Any, TypeAlias

from cellfuse.errors import InputError

Structure: TypeAlias = (
    "tuple[type, tuple[Hashable, ...] | None, tuple[Structure, ...]] | None"  # None: a leaf
)
Path: TypeAlias = tuple[Any, ...]  # the index or key at each level

_CONTAINERS = (list, tuple, dict)
_ACCESSORS = ("__getitem__", "__iter__", "get")


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _walk(tree, leaves)


def _walk(tree: Any, leaves: list[Any]) -> Structure:
    if not isinstance(tree, _CONTAINERS):
        leaves.append(tree)
        return None
    keys, items = (tuple(tree), tree.values()) if isinstance(tree, dict) else (None, tree)
    keep: Callable[[Any], Any] = leaves.append
    children = [_walk(x, leaves) if isinstance(x, _CONTAINERS) else keep(x) for x in items]
    return type(tree), keys, tuple(children)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _build(structure, iter(leaves))


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    return _container(kind, keys, [next(leaves) if x is None else _build(x, leaves) for x in children])


def _container(kind: Any, keys: Iterable[Hashable] | None, items: list[Any]) -> Any:
    if kind is list:
        return items
    if kind is not tuple and any(isinstance(getattr(kind, name, None), FunctionType) for name in _ACCESSORS):
        raise InputError(
            f"a {kind.__name__} has its own way to give its items, which a traced function would not follow. "
            "Fix: use a plain list, tuple or dict."
        )
    if keys is not None:
        return (OrderedDict if kind is OrderedDict else dict)(zip(keys, items, strict=True))
    if hasattr(kind, "_fields"):
        return kind(*items)
    return tuple(items) if issubclass(kind, tuple) else items


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))


def paths(structure: Structure) -> list[Path]:
    """Where each leaf is."""
    if structure is None:
        return [()]
    _, keys, children = structure
    pairs = zip(keys or range(len(children)), children, strict=True)
    return [(key, *rest) for key, child in pairs for rest in paths(child)]


def spelt(name: str, path: Path) -> str:
    """As Python would write it: `ws[0][3]`."""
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
    _, keys, children = structure
    if keys is not None:
        tree = [tree[key] for key in keys] if isinstance(tree, dict) and tree.keys() == set(keys) else None
    if not isinstance(tree, list | tuple) or len(tree) != len(children):
        return None
    parts = list(map(leaves_like, children, tree))
    return None if None in parts else [leaf for part in parts for leaf in part or ()]
