"""The results of a compiled function, as its caller expects them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from cellfuse import runtime
from cellfuse.base.options import Options
from cellfuse.functions.arguments import Arguments
from cellfuse.functions.backward import Backward
from cellfuse.functions.tracing import Traced
from cellfuse.runtime.arrays.torch import as_tensor
from cellfuse.runtime.executable import Sizes


def with_backward(traced: Traced, arguments: Arguments) -> Traced:
    """The trace, made ready for autograd if any tensor needs a gradient."""
    if not arguments.needing_gradients:
        return traced
    backward = Backward(traced.graph, arguments.needing_gradients)
    return replace(traced, graph=backward.forward, backward=backward)


def returned(
    traced: Traced, results: Sequence[Any], arguments: Arguments, sizes: Sizes, target: str, options: Options
) -> Any:
    if arguments.tensors:
        results = list(map(as_tensor, results))
    if backward := traced.backward:
        from cellfuse.functions.autograd import joined

        build = partial(runtime.build, symbols=traced.scope.symbols, target=target, options=options)
        results = joined(backward, partial(backward.run, build, sizes), arguments, list(results))
    return traced.nested(results)
