"""State held twice. A call reads one side and writes the other. They trade places only if it succeeds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from cellfuse.dispatch.call import Call
from cellfuse.dispatch.dispatcher import Dispatcher
from cellfuse.runtime.arrays import Device, copy_of
from cellfuse.runtime.executable import BoundCall, never

State = dict[str, Any]  # by input
BoundPair = tuple[BoundCall, BoundCall]  # for when each side is the current one

UNBOUND: BoundPair = never, never


class Sides:
    """For a pool, the arrays have a first axis over streams, and `rows` picks some."""

    def __init__(self, place: Device, like: Mapping[str, Any], leading: Sequence[int] = ()) -> None:
        self.place, self.side = place, 0
        self._sides = [{name: place.aligned_like(x, leading) for name, x in like.items()} for _ in range(2)]
        self._follow = place.keeping_order(self._sides)

    def current(self, rows: Any = ...) -> State:
        self._follow()
        return {name: x[rows] for name, x in self._sides[self.side].items()}

    def following(self, rows: Any = ...) -> State:
        self._follow()
        return {name: x[rows] for name, x in self._sides[1 - self.side].items()}

    def write(self, state: State, rows: Any = ...) -> None:
        """To the following side."""
        self._follow()
        for name, x in self._sides[1 - self.side].items():
            self.place.put(x, rows, state[name])

    def bind(
        self,
        dispatcher: Dispatcher[Any],
        call: Call,
        results: Mapping[str, int],
        shown: Sequence[str] = (),
        rows: Any = ...,
    ) -> BoundPair:
        """For calls like one that has succeeded. `results` has the position of each state's next value.

        A bound call gives the other results or, if there are none, a copy of the states that are `shown`.
        """

        def bound(source: State, destination: State) -> BoundCall:
            ends = ([side[name][rows] for name in results] for side in (source, destination))
            step, copied = (
                dispatcher.bind_carrying(call, results, *ends),
                [destination[x][rows] for x in shown],
            )
            if not self.place.is_host:
                step = partial(_in_order, self._follow, step)
            return (
                (lambda feed: None if step(feed) is None else list(map(copy_of, copied))) if shown else step
            )

        return bound(*self._sides), bound(*reversed(self._sides))


def _in_order(follow: Callable[[], None], step: BoundCall, feed: Any) -> list[Any] | None:
    follow()
    return step(feed)
