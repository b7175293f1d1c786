"""The arenas that one executable keeps between calls."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from cellfuse.runtime import capacity

LINGERING = 2.0  # seconds from one large call to the next, within which they count as a series


class IdleArenas:
    """Small arenas are kept for good. A large one is kept only during a series of calls that need it."""

    def __init__(self) -> None:
        self.small: list[np.ndarray] = []
        self.large: list[np.ndarray] = []
        self._expiry: threading.Timer | None = None
        capacity.register(self)

    def suiting(self, size: int) -> list[np.ndarray]:
        """The list that a call takes its arena from, and returns it to."""
        return self.small if size < capacity.LARGE else self.large

    def release_idle_memory(self) -> None:
        self.small.clear()
        self.large.clear()

    @contextmanager
    def lending(self, size: int) -> Iterator[None]:
        """Encloses a call, and afterwards drops a large arena unless the call is one of a series."""
        in_series = self._expiry is not None and self._expiry.is_alive()
        try:
            yield
        finally:
            if size >= capacity.LARGE and not (self._restart_expiry() and in_series):
                self.large.clear()

    def _restart_expiry(self) -> bool:
        """Restarts the timer that drops the large arenas, and returns whether that was possible."""
        owner = weakref.ref(self)  # so that the arenas go as soon as the model does

        def expire() -> None:
            if arenas := owner():
                arenas.large.clear()

        timer = threading.Timer(LINGERING, expire)
        timer.daemon = True
        try:
            timer.start()
        except RuntimeError:  # the system has no thread to spare, or Python is shutting down
            return False
        earlier, self._expiry = self._expiry, timer
        if earlier and earlier.is_alive():
            earlier.cancel()
        return True
