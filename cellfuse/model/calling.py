"""Tells the calls in which a model acts as a Python function: inside a trace, or under PyTorch's autograd."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from cellfuse.base.tensor_info import is_torch
from cellfuse.dispatch.signature import Signature
from cellfuse.runtime.arrays.torch import needs_gradient


def is_tracing() -> bool:
    trace = sys.modules.get("cellfuse.frontend.python.trace")  # which a model alone never waits for
    return getattr(trace, "running", None) is not None and trace.running.get() is not None  # type: ignore[union-attr]


def acts_as_function(feed: Any, signature: Signature) -> bool:
    """A tensor for a weight counts without a gradient too, so that training code runs under `no_grad`."""
    for name, x in feed.items() if isinstance(feed, Mapping) else ():
        if type(x) is np.ndarray:
            continue
        if is_torch(x) and (needs_gradient(x) or name not in signature.accepted):
            return True
        if is_tracing():
            from cellfuse.frontend.python.calls import arrays_in

            if arrays_in(x):
                return True
    return False
