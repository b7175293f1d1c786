"""A record of all that a function can read besides its arguments, to tell that it has not changed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

MAX_BYTES = 4 << 20  # past which comparing costs about as much as tracing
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
    """Something that might change unseen, such as a random generator or an object of the user's."""


def snapshot(roots: Sequence[Any]) -> list[Any] | None:
    """Equal snapshots promise equal traces. None promises nothing."""
    record: list[Any] = []
    pending, seen, size = list(roots), dict[int, int](), 0
    try:
        while pending:
            item = pending.pop()
            if isinstance(item, _PLAIN):
                record.append((type(item), item))
            elif id(item) in seen:
                record.append(seen[id(item)])
            elif type(item) is np.ndarray or isinstance(item, np.generic):
                if (size := size + item.nbytes) > MAX_BYTES or item.dtype.hasobject:
                    return None
                seen[id(item)] = len(record)
                record.append((type(item), item.dtype, item.shape, item.tobytes()))
            else:
                seen[id(item)] = len(record)
                label, parts = _parts(item)
                record.append((label, len(parts)))
                pending += parts
            if len(record) + len(pending) > MAX_OBJECTS:
                return None
    except (_OpaqueError, ValueError):  # or a cell that is still empty
        return None
    return record


def is_small(arrays: Sequence[Any]) -> bool:
    return all(type(x) is np.ndarray for x in arrays) and sum(x.nbytes for x in arrays) <= MAX_BYTES


def _parts(item: Any) -> tuple[Any, list[Any]]:
    """What identifies the item, and what it holds."""
    if isinstance(item, list | tuple):
        return type(item), list(item)
    if type(item) is dict:
        return dict, [*item, *item.values()]
    if type(item) is partial:
        return partial, [item.func, *item.args, item.keywords]
    home = item.__name__ if isinstance(item, ModuleType) else getattr(item, "__module__", None)
    if isinstance(home, str) and home.partition(".")[0] in _LIBRARIES and "random" not in home:
        if callable(item) or isinstance(item, ModuleType):
            return item, []
    elif type(item) is FunctionType:
        names = _names(item.__code__)
        if "random" not in names:
            cells = [cell.cell_contents for cell in item.__closure__ or ()]
            reached = [item.__globals__[name] for name in names if name in item.__globals__]
            return item.__code__, [*cells, *reached, item.__defaults__, item.__kwdefaults__, item.__dict__]
    elif type(item).__module__.startswith("cellfuse") and hasattr(item, "__wrapped__"):
        return type(item), [item.__wrapped__]
    raise _OpaqueError


@lru_cache(1024)
def _names(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that the code, or a function inside it, mentions."""

    def mentioned(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from mentioned(constant)

    return tuple(dict.fromkeys(mentioned(code)))
