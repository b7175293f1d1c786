"""The results of a compiled function, as its caller expects them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from cellfuse.dispatch.plans import Plan
from cellfuse.functions.arguments import Arguments
from cellfuse.functions.backward import Backward
from cellfuse.functions.tracing import Traced
from cellfuse.runtime.arrays.torch import as_tensor
from cellfuse.runtime.store import Store


def with_backward(traced: Traced, arguments: Arguments) -> Traced:
    """The trace, made ready for autograd if any tensor needs a gradient."""
    if not arguments.needing_gradients:
        return traced
    backward = Backward(traced.graph, traced.scope, arguments.needing_gradients)
    return replace(traced, graph=backward.forward, backward=backward)


def returned(traced: Traced, results: Sequence[Any], arguments: Arguments, plan: Plan, store: Store) -> Any:
    if backward := traced.backward:
        from cellfuse.functions.autograd import with_history

        results = with_history(backward, partial(backward.run, store, plan), arguments, list(results))
    elif arguments.tensors:
        results = list(map(as_tensor, results))
    return traced.nested(results, arguments)
