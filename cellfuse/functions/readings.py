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


@dataclass(frozen=True)
class _Record:
    state: list[Any]
    reading: Reading
    contents: dict[int, bytes] = field(default_factory=dict)  # of the arguments that the function decided on


class Reader:
    def __init__(self) -> None:
        self._by_shapes, self._by_kinds = Recent[_Record](MAX_READINGS), Recent[_Record](MAX_READINGS)

    def read(self, arguments: Arguments, arrangement: Arrangement) -> Reading:
        arrays = arguments.arrays
        kinds = arguments.structure, arrangement, *arguments.roles
        shapes = kinds, *[array.shape for array in arrays]
        state = snapshot([arguments.function, *_static_leaves(arguments)])
        exact, general = self._by_shapes.get(shapes), self._by_kinds.get(kinds)
        if (
            exact
            and exact.state == state
            and all(arrays[n].tobytes() == x for n, x in exact.contents.items())
        ):
            return exact.reading
        is_known = general is not None and general.state == state
        if general and is_known and not general.reading.is_refuted:
            return general.reading
        feed = dict(zip(parameter_names_of(arguments, arrangement), arrays, strict=True))
        invocation = Invocation(Call(feed, (), False), arguments, arrangement, None)
        traced, captures = invocation.discover()
        reading = Reading(traced.identity, captures)
        decisive = [n for n, name in enumerate(feed) if name in traced.read_inputs]
        if state is not None and is_small(captures) and all(type(arrays[n]) is np.ndarray for n in decisive):
            self._by_shapes.put(shapes, _Record(state, reading, {n: arrays[n].tobytes() for n in decisive}))
            if not is_known:
                self._by_kinds.put(kinds, _Record(state, Reading(object(), captures, is_guess=True)))
        return reading


def _static_leaves(arguments: Arguments) -> Sequence[Any]:
    pairs = zip(arguments.leaves, arguments.roles, strict=False)
    return [leaf.value if isinstance(leaf, Static) else leaf for leaf, role in pairs if is_static(role)]
