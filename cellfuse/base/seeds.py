"""The numbers from which compiled code makes its random draws. They are arguments, so no code holds one."""

from __future__ import annotations

import random
import sys
from typing import Any

import numpy as np

from cellfuse.base.concurrency import fork_safe_lock
from cellfuse.base.tensor_info import TensorInfo
from cellfuse.errors import InputError

SEED = "the random seed"  # the name of its parameter

# The last input of a model with random nodes, which its callers neither see nor feed. The first number
# serves the nodes that have no seed of their own. The second counts the calls, and serves the others.
SEED_INPUT = TensorInfo(SEED, np.dtype(np.uint64), (2,))

_BITS = 62
_system = random.SystemRandom()  # which a fork does not repeat


def fresh_seed(from_torch: bool) -> int:
    """A new seed. A call with tensors takes it from PyTorch's generator, as checkpoints need."""
    if from_torch:
        return int(sys.modules["torch"].randint(1 << _BITS, (), device="cpu"))
    return _system.getrandbits(_BITS)


class Seeds:
    """The value of `SEED_INPUT` for each call of one model. A frame or a request counts as a call."""

    def __init__(self, seed: Any = None) -> None:
        if seed is not None and (isinstance(seed, bool) or not isinstance(seed, int | np.integer)):
            raise InputError(f"the seed is {seed!r:.60}. Fix: give a whole number, or None.")
        self.seed, self.calls, self._lock = None if seed is None else int(seed), 0, fork_safe_lock()
        # Far apart for seeds that are near, or one seed's second call would be another's first.
        self._start = None if seed is None else random.Random(str(self.seed)).getrandbits(_BITS)

    def take(self, from_torch: bool, count: int | None = None) -> np.ndarray:
        """The value for the next call, or those for the next `count` calls, stacked."""
        with self._lock:
            first = self.calls
            self.calls += 1 if count is None else count
        own = fresh_seed(from_torch) if self._start is None else self._start + first
        value = np.array([own, first], np.uint64)
        return value if count is None else value + np.arange(count, dtype=np.uint64)[:, None]
