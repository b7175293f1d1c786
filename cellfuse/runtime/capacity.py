"""Running out of memory: an error with a report, and never a killed process.

Linux grants memory that it does not have, and kills the process that then touches it. So a large request
is compared beforehand with what the machine, and the container, have free.
"""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol
from weakref import WeakSet

from cellfuse.base.concurrency import fork_safe_lock
from cellfuse.base.memory_report import MemoryReport, format_bytes
from cellfuse.errors import BackendError

LARGE = 32 << 20  # bytes. From this size on, asking the system costs little beside using the memory

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# For each version of cgroups: the files of the limit and of the use, and what can be reclaimed.
_MEMORY_FILES = [
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
]
_QUOTA_FILES = [("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")]


class OutOfMemoryError(BackendError):
    def __init__(self, cause: str, report: MemoryReport | None = None) -> None:
        super().__init__(cause, report)
        self.cause, self.report = cause, report

    def __str__(self) -> str:
        table = f"\n\n{self.report}" if self.report else ""
        fix = "use a smaller batch or shorter sequences, or make fewer large calls at once"
        return f"out of memory: {self.cause}. Fix: {fix}.{table}"


class MemoryCache(Protocol):
    def release_idle_memory(self) -> None: ...


class _Ledger:
    """The memory that the large calls in flight have reserved, which looks free until they touch it.

    What they have touched must not count twice. So reservations are taken from a budget: the memory that
    would be free without those calls. That is at least what is free, and at most that plus the reservations.
    """

    def __init__(self) -> None:
        self.lock = fork_safe_lock()  # held for the arithmetic only, and never during a call
        self.caches: WeakSet[MemoryCache] = WeakSet()
        self.reserved: dict[object, int] = {}
        self.budget = 0

    def reserve(self, owner: object, size: int) -> None:
        with self.lock:
            reserved, free = sum(self.reserved.copy().values()), available_bytes()
            self.budget = min(max(self.budget, free), free + reserved)
            if size + reserved > self.budget:
                for cache in self.caches:
                    cache.release_idle_memory()
                self.budget += available_bytes() - free
            if size + reserved > self.budget:
                room = format_bytes(max(self.budget - reserved, 0))
                others = f" beside the {format_bytes(reserved)} that calls in flight need" * bool(reserved)
                raise OutOfMemoryError(f"the call needs {format_bytes(size)}, and {room} is free{others}")
            self.reserved[owner] = size


_ledger = _Ledger()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_ledger.reserved.clear)


def register(cache: MemoryCache) -> None:
    """Has the cache give up its idle memory before any request is refused."""
    with _ledger.lock:
        _ledger.caches.add(cache)


@contextmanager
def room_for(size: int, report: Callable[[], MemoryReport] | None = None) -> Iterator[None]:
    """Reserves `size` bytes of host memory for the work inside, or raises `OutOfMemoryError` at once."""
    owner = object()
    with reporting(report):
        try:
            if size >= LARGE:
                _ledger.reserve(owner, size)
            yield
        finally:
            _ledger.reserved.pop(owner, None)


@contextmanager
def reporting(report: Callable[[], MemoryReport] | None) -> Iterator[None]:
    """Turns any failure to allocate into an `OutOfMemoryError` with the report."""
    try:
        yield
    except Exception as error:
        # CuPy's and PyTorch's errors have the name of ours.
        if not isinstance(error, MemoryError) and type(error).__name__ != "OutOfMemoryError":
            raise
        raise explained(error, report) from None


def explained(error: Exception, report: Callable[[], MemoryReport] | None) -> OutOfMemoryError:
    if not isinstance(error, OutOfMemoryError):
        error = OutOfMemoryError(str(error) or "the system refused an allocation")
    return error if error.report or not report else OutOfMemoryError(error.cause, report())


def available_bytes() -> int:
    """What the process could still touch. Other systems than Linux refuse allocations themselves."""
    try:
        machine = _numbers(PROC / "meminfo")
        free = (machine["MemAvailable:"] + machine["SwapFree:"]) << 10
    except (OSError, KeyError):
        return sys.maxsize
    return max(min([free, *_room_in_cgroups()]), 0)


def cores_in_quota() -> int:
    """The whole cores that the tightest CPU quota on this process pays for, and at least one."""
    cores = sys.maxsize
    for folder, names in itertools.product(_cgroups("cpu"), _QUOTA_FILES):
        with suppress(OSError, ValueError):  # hidden by the container, or no quota
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            if quota > 0:
                cores = min(cores, max(quota // period, 1))
    return cores


def _room_in_cgroups() -> Iterator[int]:
    for folder, (limit, used, reclaimable) in itertools.product(_cgroups("memory"), _MEMORY_FILES):
        with suppress(OSError, ValueError, KeyError):  # hidden by the container, or no limit
            room = int((folder / limit).read_text()) - int((folder / used).read_text())
            if room < sys.maxsize // 2:
                yield room + sum(map(_numbers(folder / "memory.stat").__getitem__, reclaimable))


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of the groups around it, whose limits all apply."""
    with suppress(OSError):
        for line in (PROC / "self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            own = Path(path.lstrip("/"))
            # Version 2 names no controllers. Version 1 mounts them under their joint name or each one's.
            for mount in {controllers, controllers and controller}:
                yield from (CGROUPS / mount / group for group in (own, *own.parents))


def _numbers(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number, *_ in map(str.split, path.read_text().splitlines())}
