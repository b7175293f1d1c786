"""What surrounds a compilation: a line on the terminal if it takes long, and fewer garbage collections."""

from __future__ import annotations

import gc
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from cellfuse.base.concurrency import fork_safe_lock

QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.2
_RARE_COLLECTIONS = 100_000  # new objects between two collections of the young ones
_MOST_NEW_BYTES = 32 << 20
_RARE_SWEEPS = 100  # such collections between two that visit the whole graph


class _Line(threading.Thread):
    """Shows the latest stage on standard error, and erases it at the end."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.stage, self.stream, self.has_ended = "", sys.stderr, threading.Event()

    def run(self) -> None:
        start, width, wait = time.monotonic(), 0, QUIET_SECONDS
        with suppress(OSError, ValueError):  # the terminal has gone
            while not self.has_ended.wait(wait):
                text = f"cellfuse: compiling for {time.monotonic() - start:.0f} s: {self.stage}"
                width, wait = max(width, len(text)), _REDRAW_SECONDS
                print(f"\r{text:{width}}", end="", file=self.stream, flush=True)
            if width:
                print(f"\r{'':{width}}\r", end="", file=self.stream, flush=True)


class _Collector:
    """Raises the collector's thresholds while any thread is compiling."""

    def __init__(self) -> None:
        self.lock, self.threads, self.usual = fork_safe_lock(), set[int](), gc.get_threshold()
        self.raised, self.new_bytes = self.usual, 0

    def enter(self) -> None:
        with self.lock:
            if not self.threads:
                self.usual = first, second, third = gc.get_threshold()
                gc.set_threshold(first and max(first, _RARE_COLLECTIONS), max(second, _RARE_SWEEPS), third)
                self.raised = gc.get_threshold()
            self.threads.add(threading.get_ident())

    def leave(self, threads: set[int]) -> None:
        with self.lock:
            # Thresholds that the program has set in the meantime stay.
            if self.threads and self.threads <= threads and gc.get_threshold() == self.raised:
                gc.set_threshold(*self.usual)
            self.threads -= threads


_line: ContextVar[_Line | None] = ContextVar("line", default=None)
_collector = _Collector()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _collector.leave(set(_collector.threads)))


def may_collect() -> bool:
    """Whether the program allows collections. A first threshold of 0 also turns them off."""
    return gc.isenabled() and gc.get_threshold()[0] > 0


def note_array(size: int) -> None:
    """Counts the bytes of a new constant. Nodes form cycles, so only a collection frees unused ones."""
    _collector.new_bytes += size
    if _collector.new_bytes > _MOST_NEW_BYTES and may_collect():
        _collector.new_bytes = 0
        gc.collect(0)


def report_stage(stage: str) -> None:
    """Says what the compilation is doing now. The text must not come from a model."""
    if line := _line.get():
        line.stage = stage


@contextmanager
def long_work(stage: str) -> Iterator[None]:
    """Encloses a compilation, or a part of one."""
    if outer := _line.get():
        before, outer.stage = outer.stage, stage
        try:
            yield
        finally:
            outer.stage = before
        return
    token = _line.set(line := _Line())
    line.stage = stage
    _collector.enter()
    try:
        with suppress(
            AttributeError, RuntimeError, ValueError
        ):  # no stream, no spare thread, or it is closed
            if line.stream.isatty():
                line.start()
        yield
    finally:
        _collector.leave({threading.get_ident()})
        _line.reset(token)
        line.has_ended.set()
        if line.is_alive():
            line.join()
