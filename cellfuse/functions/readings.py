"""What a function closes over, read afresh in every call.

That takes a trace, unless all that the function can reach is as it was in an earlier call.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cellfuse.concurrency import Recent
from cellfuse.functions.arguments import Arguments, Static, is_static
from cellfuse.functions.snapshots import is_small, snapshot
from cellfuse.functions.tracing import Arrangement, Invocation, Reading, parameter_names_of
from cellfuse.signature import Call

MAX_READINGS = 32


@dataclass
class _Known:
    """What was read while the function was in one state."""

    state: list[Any]
    guess: Reading
    # With each, the contents of the arguments that the function decided on.
    by_shapes: Recent[tuple[Reading, dict[int, bytes]]] = field(default_factory=lambda: Recent(MAX_READINGS))


class Reader:
    def __init__(self) -> None:
        self._by_kinds = Recent[_Known](MAX_READINGS)

    def read(self, arguments: Arguments, arrangement: Arrangement) -> Reading:
        arrays = arguments.arrays
        kinds, shapes = (arguments.structure, arrangement, *arguments.roles), tuple([x.shape for x in arrays])
        state = snapshot([arguments.function, *_static_leaves(arguments)])
        known = self._by_kinds.get(kinds)
        if known and known.state == state:
            reading, contents = known.by_shapes.get(shapes) or (None, {})
            if reading and all(arrays[n].tobytes() == x for n, x in contents.items()):
                return reading
            if not known.guess.is_refuted:
                return known.guess
        else:
            known = None
        feed = dict(zip(parameter_names_of(arguments, arrangement), arrays, strict=True))
        traced, captures = Invocation(Call(feed, (), False), arguments, arrangement, None).discover()
        reading = Reading(traced.identity, captures)
        decisive = [n for n, name in enumerate(feed) if name in traced.read_inputs]
        if state is not None and is_small(captures) and all(type(arrays[n]) is np.ndarray for n in decisive):
            known = known or self._by_kinds.put(
                kinds, _Known(state, Reading(object(), captures, is_guess=True))
            )
            if not traced.depends_on_data:
                known.by_shapes.put(shapes, (reading, {n: arrays[n].tobytes() for n in decisive}))
        return reading


def _static_leaves(arguments: Arguments) -> Sequence[Any]:
    pairs = zip(arguments.leaves, arguments.roles, strict=False)
    return [leaf.value if isinstance(leaf, Static) else leaf for leaf, role in pairs if is_static(role)]
