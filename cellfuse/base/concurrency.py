"""Locks that survive a fork, and remembering a result where many threads may ask for it at once.

A forked child has only the thread that forked. It frees the locks that the other threads held. The fork
waits for work that a child could not begin again: an import by cellfuse, and a call into a native library.
"""

from __future__ import annotations

import _imp
import functools
import logging  # noqa: F401 (so that a fork takes logging's lock after it has waited for imports, which need it)
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack
from types import FrameType
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar
from weakref import WeakSet

P = ParamSpec("P")
T = TypeVar("T")

__all__ = ["Recent", "cached_property", "fork_safe_lock", "hold_during_forks", "once"]

_LONGEST_IMPORT = 60  # seconds that a fork waits, since an import might in turn wait for the forking thread

_locks: WeakSet[Any] = WeakSet()
_native_locks: list[AbstractContextManager[Any]] = []
_forking = threading.local()


def fork_safe_lock() -> threading.RLock:
    """A reentrant lock that is free in a forked child, unless the thread that forked holds it.

    A child may find the guarded work stopped at any line, so that work must publish its result last.
    """
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def hold_during_forks(lock: AbstractContextManager[Any]) -> None:
    """Makes every fork wait for a lock that guards a native library's state."""
    _native_locks.append(lock)


def _is_importing(frame: FrameType | None) -> bool:
    """Whether the thread with this innermost frame is importing a part of cellfuse, or anything for it."""
    importing = False
    while frame:
        module = str(frame.f_globals.get("__name__"))
        importing |= frame.f_code.co_name == "<module>" or "<frozen importlib" in frame.f_code.co_filename
        if importing and module.partition(".")[0] == "cellfuse":
            return True
        frame = frame.f_back
    return False


def _before_fork() -> None:
    _forking.held = held = ExitStack()
    me, deadline = threading.get_ident(), time.monotonic() + _LONGEST_IMPORT
    while True:
        _imp.acquire_lock()  # no import can begin without it
        held.callback(_imp.release_lock)
        others = (frame for thread, frame in sys._current_frames().items() if thread != me)
        if not any(map(_is_importing, others)) or time.monotonic() > deadline:
            break
        held.close()
        time.sleep(0.002)
    for lock in _native_locks:
        held.enter_context(lock)


def _after_fork() -> None:
    vars(_forking).pop("held", ExitStack()).close()


def _in_child() -> None:
    for lock in _locks:
        if not lock._is_owned():
            lock._at_fork_reinit()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


def once(function: Callable[P, T]) -> Callable[P, T]:
    """Like `functools.cache`, but calls the function once even if several threads ask at the same time."""
    cached: Any = functools.cache(function)
    lock = fork_safe_lock()

    @functools.wraps(function)
    def only(*arguments: P.args, **keywords: P.kwargs) -> Any:
        with lock:
            return cached(*arguments, **keywords)

    return only


class Recent(Generic[T]):
    """A table that forgets its oldest entries."""

    def __init__(self, limit: int) -> None:
        self._entries: dict[Hashable, T] = {}
        self._limit, self._lock, self.get = limit, fork_safe_lock(), self._entries.get

    def values(self) -> list[T]:
        return list(self._entries.values())

    def discard(self, is_unwanted: Callable[[T], bool]) -> None:
        with self._lock:
            for key in [key for key, value in self._entries.items() if is_unwanted(value)]:
                del self._entries[key]

    def drop(self, key: Hashable) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def put(self, key: Hashable, value: T) -> T:
        with self._lock:
            self._entries[key] = value
            while len(self._entries) > self._limit:
                del self._entries[next(iter(self._entries))]
        return value


if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property:
        """A cached property with no lock. Python 3.11's has one for all instances, which can deadlock."""

        def __init__(self, function: Callable[[Any], Any]) -> None:
            self.function, self.__doc__ = function, function.__doc__

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return instance.__dict__.setdefault(self.function.__name__, self.function(instance))
