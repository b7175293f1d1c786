"""Remembering a result where many threads may ask for it at once."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

__all__ = ["Recent", "cached_property", "once"]


def once(function: Callable[P, T]) -> Callable[P, T]:
    """`functools.cache` for what a process must have one of. That lets each early caller make its own."""
    cached: Any = functools.cache(function)
    lock = threading.RLock()

    @functools.wraps(function)
    def only(*arguments: P.args, **keywords: P.kwargs) -> Any:
        with lock:
            return cached(*arguments, **keywords)

    return only


class Recent(Generic[T]):
    """A table that forgets its oldest entries."""

    def __init__(self, limit: int) -> None:
        self._entries: dict[Hashable, T] = {}
        self._limit, self._lock, self.get = limit, threading.Lock(), self._entries.get

    def values(self) -> list[T]:
        return list(self._entries.values())

    def put(self, key: Hashable, value: T) -> T:
        with self._lock:
            self._entries[key] = value
            if len(self._entries) > self._limit:
                del self._entries[next(iter(self._entries))]
        return value


if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property:
        """Takes no lock. Python 3.11's has one for all instances, and two that use each other deadlock."""

        def __init__(self, function: Callable[[Any], Any]) -> None:
            self.function, self.__doc__ = function, function.__doc__

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return instance.__dict__.setdefault(self.function.__name__, self.function(instance))
