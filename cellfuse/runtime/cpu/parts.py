"""Compiles a large module in parts, on a second thread, while the rest of it is still being written."""

from __future__ import annotations

import gc
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

from cellfuse.base.long_work import may_collect, report_stage
from cellfuse.codegen.cpu.machine import Machine
from cellfuse.runtime.cpu import jit


class Parts(AbstractContextManager["Parts"]):
    """LLVM works without the GIL. The thread starts only when there is a first part."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._pool = machine, ThreadPoolExecutor(1)
        self._parts: list[tuple[str, Future[bytes] | None]] = []

    def add(self, source: str) -> None:
        try:
            self._parts.append((source, self._pool.submit(jit.object_code, source, self._machine)))
        except RuntimeError:  # the system has no thread to spare, or Python is shutting down
            self._parts.append((source, None))

    def finish(self, rest: str) -> list[bytes]:
        """The object code of every part, and of the module that holds the rest."""
        if may_collect() and sum(1 for _, x in self._parts if x and not x.done()) > 1:
            gc.collect()  # which is due after so long a compilation, and costs nothing while it waits
        codes = []
        for number, (source, future) in enumerate([*self._parts, (rest, None)], 1):
            report_stage(f"making machine code, part {number} of {len(self._parts) + 1}")
            codes.append(future.result() if future else jit.object_code(source, self._machine))
        return codes

    def __exit__(self, *_: Any) -> None:
        self._pool.shutdown(cancel_futures=True)
