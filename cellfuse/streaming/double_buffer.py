"""State in two buffers. A call reads one and writes the other, and they swap only if the call succeeds."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from cellfuse.base.concurrency import Recent
from cellfuse.dispatch.call import Call
from cellfuse.dispatch.dispatcher import MAX_PLANS, Dispatcher
from cellfuse.runtime.arrays import Device, copy_of
from cellfuse.runtime.executable import BoundCall

State = dict[str, Any]  # by input


class DoubleBuffer:
    """For a pool, the arrays have a first axis over streams, and `rows` picks some of them.

    `bound` has the bound calls that work on these buffers, one for when each buffer is the `front` one.
    """

    def __init__(self, device: Device, like: Mapping[str, Any], leading: Sequence[int] = ()) -> None:
        self.device, self.front, self.bound = device, 0, Recent[list[BoundCall]](MAX_PLANS)
        self._buffers = [
            {name: device.aligned_like(x, leading) for name, x in like.items()} for _ in range(2)
        ]
        self._follow = device.keeping_order(self._buffers)

    def current(self, rows: Any = ...) -> State:
        self._follow()
        return {name: x[rows] for name, x in self._buffers[self.front].items()}

    def following(self, rows: Any = ...) -> State:
        self._follow()
        return {name: x[rows] for name, x in self._buffers[1 - self.front].items()}

    def write(self, state: State, rows: Any = ...) -> None:
        """Writes the state that follows the current one."""
        self._follow()
        for name, x in self._buffers[1 - self.front].items():
            self.device.put(x, rows, state[name])

    def swap(self) -> None:
        self.front ^= 1

    def repeat(self, key: Hashable, feed: Any) -> list[Any] | None:
        """Runs the call that is bound under `key`, and swaps. Gives None if the feed does not suit one."""
        if (calls := self.bound.get(key)) is None or (results := calls[self.front](feed)) is None:
            return None
        self.front ^= 1
        return results

    def bind(
        self,
        key: Hashable,
        dispatcher: Dispatcher[Any],
        call: Call,
        results: Mapping[str, int],
        shown: Sequence[str] = (),
        rows: Any = ...,
    ) -> None:
        """Binds a call that has succeeded. `results` has the position of each state's next value.

        A bound call gives the other results or, if there are none, a copy of the states that are `shown`.
        """

        def bound(source: State, destination: State) -> BoundCall:
            ends = ([buffer[name][rows] for name in results] for buffer in (source, destination))
            step, follow = dispatcher.bind_carrying(call, results, *ends), self._follow
            copied = [destination[name][rows] for name in shown]

            def in_order(feed: Any) -> list[Any] | None:
                follow()
                outputs = step(feed)
                return list(map(copy_of, copied)) if copied and outputs is not None else outputs

            return step if self.device.is_host and not shown else in_order

        self.bound.put(key, [bound(*self._buffers), bound(*reversed(self._buffers))])
