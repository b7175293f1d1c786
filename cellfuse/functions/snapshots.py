"""A record of all that a function can read besides its arguments, to tell that it has not changed."""

from __future__ import annotations

import dis
from collections.abc import Sequence
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

MAX_BYTES = 16 << 20  # past which comparing costs about as much as tracing
MAX_OBJECTS = 4096

_LIBRARIES = (
    "builtins",
    "cellfuse",
    "functools",
    "itertools",
    "math",
    "numpy",
    "operator",
    "_operator",
    "scipy",
)
_PLAIN = (type(None), bool, int, float, str, bytes, range, slice, np.dtype, np.ufunc)


class _OpaqueError(Exception):
    """Something that might change unseen, such as a random generator, an iterator or a tensor."""


def snapshot(roots: Sequence[Any]) -> list[Any] | None:
    """Equal snapshots promise equal traces. None promises nothing."""
    try:
        return _Walk().record(list(roots))
    except (_OpaqueError, ValueError):  # or a cell that is still empty
        return None


def is_small(arrays: Sequence[Any]) -> bool:
    return all(type(x) is np.ndarray for x in arrays) and sum(x.nbytes for x in arrays) <= MAX_BYTES


class _Walk:
    def __init__(self) -> None:
        self.attributes = dict[str, None]()  # that some function mentions
        self.classes: list[dict[str, Any]] = []  # the members that are not recorded yet
        self.bytes = 0

    def record(self, pending: list[Any]) -> list[Any]:
        record: list[Any] = []
        seen: dict[int, tuple[int, Any]] = {}
        while pending:
            item = pending.pop()
            if isinstance(item, _PLAIN):
                record.append((type(item), item))
            elif id(item) in seen:
                record.append(seen[id(item)][0])
            else:
                seen[id(item)] = len(record), item
                label, parts = self._parts(item)
                record.append((label, len(parts)))
                pending += parts
            if len(record) + len(pending) > MAX_OBJECTS:
                raise _OpaqueError
            if not pending and self.classes:
                pending = self._class_members()
        return record

    def _class_members(self) -> list[Any]:
        """Syntax alone calls special methods, such as `__init__` and `__matmul__`."""
        return [
            members.pop(name)
            for members in self.classes
            for name, member in list(members.items())
            if name in self.attributes or (name.startswith("__") and type(member) is FunctionType)
        ]

    def _parts(self, item: Any) -> tuple[Any, list[Any]]:
        """What identifies the item, and what it holds."""
        kind = type(item)
        if kind is np.ndarray or isinstance(item, np.generic):
            self.bytes += item.nbytes
            if self.bytes > MAX_BYTES or item.dtype.hasobject:
                raise _OpaqueError
            return (kind, item.dtype, item.shape, item.tobytes()), []
        if isinstance(item, list | tuple):
            return kind, list(item)
        if kind is dict:
            return dict, [*item, *item.values()]
        if kind is partial:
            return partial, [item.func, *item.args, item.keywords]
        if kind is MethodType:
            return kind, [item.__func__, item.__self__]
        if kind in (staticmethod, classmethod, property):
            return kind, [item.fget if kind is property else item.__func__]
        if kind.__module__.startswith("cellfuse") and hasattr(item, "__wrapped__"):
            return kind, [item.__wrapped__]
        if _is_from_library(item):
            return item, []
        if kind is FunctionType:
            names, attributes = _mentioned(item.__code__)
            if "random" in attributes:
                raise _OpaqueError
            self.attributes |= dict.fromkeys(attributes)
            cells = [cell.cell_contents for cell in item.__closure__ or ()]
            reached = [item.__globals__[name] for name in names if name in item.__globals__]
            return item.__code__, [*cells, *reached, item.__defaults__, item.__kwdefaults__, item.__dict__]
        if _is_plain_class(item):
            self.classes += [dict(vars(base)) for base in item.__mro__[:-1]]
            return item, []
        if kind is SimpleNamespace or _is_plain_class(kind):
            return kind, [vars(item), *[kind] * (kind is not SimpleNamespace)]
        raise _OpaqueError


def _is_from_library(item: Any) -> bool:
    """A module, function or class that is trusted to have no state."""
    home = item.__name__ if isinstance(item, ModuleType) else getattr(item, "__module__", None)
    is_trusted = isinstance(home, str) and home.partition(".")[0] in _LIBRARIES and "random" not in home
    return is_trusted and (callable(item) or isinstance(item, ModuleType))


def _is_plain_class(kind: Any) -> bool:
    """One whose instances are nothing but their `__dict__`."""
    if type(kind) is not type or len(kind.__mro__) < 2:
        return False
    is_python = "__dict__" in vars(kind.__mro__[-2]) and kind.__new__ is object.__new__
    return is_python and not any("__slots__" in vars(base) for base in kind.__mro__)


@lru_cache(1024)
def _mentioned(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that the code, or a function inside it, loads; and all names that it uses."""
    instructions = list(dis.get_instructions(code))
    if any(x.opname == "IMPORT_NAME" and x.argval.partition(".")[0] not in _LIBRARIES for x in instructions):
        raise _OpaqueError
    names, attributes = (
        [x.argval for x in instructions if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")],
        [*code.co_names],
    )
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = _mentioned(constant)
            names += inner[0]
            attributes += inner[1]
    return tuple(dict.fromkeys(names)), tuple(dict.fromkeys(attributes))
