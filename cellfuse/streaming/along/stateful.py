"""What the streams and pools along one axis have in common, with the flush that ends each stream."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cellfuse.batching.forms import Pairs
from cellfuse.dispatch.call import Call, HostCopies
from cellfuse.dispatch.dispatcher import Dispatcher
from cellfuse.errors import InputError
from cellfuse.ir.scope import estimate
from cellfuse.runtime.arrays import HOST
from cellfuse.streaming import finding
from cellfuse.streaming.along.axes import Along, block_length, time_axes
from cellfuse.streaming.along.parts import ENDING, POSITION, SIZES, kept_name
from cellfuse.streaming.along.source import AlongSource
from cellfuse.streaming.double_buffer import State
from cellfuse.streaming.stateful import Recipient, Stateful


class StatefulAlong(Stateful):
    """`pairs` has only the model's own. The rest of the state is what the transform added."""

    source: AlongSource

    def __init__(self, model: finding.Model, source: AlongSource) -> None:
        super().__init__(Dispatcher(source, model.store, model.target), source.pairs)
        found = source.outline
        self.pairs, self.along, self.hop, self.delay = found.pairs, found.axes, found.hop, found.delay
        self._grows = False
        weights = model.source.signature.optional.keys() - self.state.keys()
        for signature in (self.frame, self.frames, self.streams):
            signature.unfeedable = weights

    @classmethod
    def along_time(cls, model: finding.Model, along: Along, state: Any, keeps_pins: bool) -> StatefulAlong:
        """There is one for each axis and `state`, so that a model's streams share their code."""
        axes = time_axes(model.source.signature, along)
        pairs: Pairs | None = None if state is None else finding.given_pairs(model.source, state)
        return model.shared(
            repr([axes, pairs, keeps_pins]), lambda: cls(model, AlongSource(model, axes, pairs, keeps_pins))
        )

    def shapes(self, frame: Call | None) -> dict[str, Sequence[int]]:
        if frame is None:
            return super().shapes(None)
        given = {name: x.shape for name, x in frame.arrays.items()}
        return dict(self._remembered("state", frame, lambda: (self._shapes(given), ())))

    def checked(self, state: Any) -> State | None:
        """A state with only the model's own ports starts a stream from those."""
        if isinstance(state, Mapping) and state and set(state) <= set(self.pairs.values()):
            ports = {x: self.signature.convert(self.signature.accepted[x], state[x]) for x in state}
            shapes = self._shapes({name: x.shape for name, x in ports.items()})
            added = (x for x in self.state if x not in self.pairs.values())
            state = {name: np.zeros(shapes[name], self.dtype(name)) for name in added} | ports
        if (checked := super().checked(state)) and checked[POSITION]:
            for name in self.pairs.values():
                if (kept := kept_name(name)) in checked and checked[name].tobytes() != checked[
                    kept
                ].tobytes():
                    raise InputError(
                        f"the state {name!r} has been changed, but this stream reads it only at its start. "
                        f"Fix: to start anew from it, give a state with only {list(self.pairs.values())}."
                    )
        return checked

    def flush(self, state: State | None, last: Any, recipient: Recipient) -> dict[str, Any]:
        """Runs zeros after `last`, which the graph knows to lie past the end, and drops the surplus."""
        if last is None:
            frame = self.frame.check(self._empty_block(state or self.initial(None, HOST)), is_run=False)
        else:
            frame = self.frame.check(last)
            recipient = Recipient(frame.device, frame.from_torch)
        block, axes = dict(HostCopies(frame)), self.source.outline.axes
        shapes = {name: x.shape for name, x in block.items()}
        steps, state = estimate(block_length(shapes, axes)), state or self.initial(frame, HOST)
        done = int(state[POSITION].item())
        length = done * self.hop + steps
        shapes |= {name: x.shape for name, x in state.items()}
        hops, left = self.source.traced(shapes).ending(shapes, done, length)
        for name, axis in axes.items():
            padding = [(0, (hops * self.hop - steps) * (n == axis)) for n in range(block[name].ndim)]
            block[name] = np.pad(block[name], padding)
        arrays = self.call(Call(block), state | {ENDING: np.array(length + 1, np.int64)}).arrays
        call = Call.of({name: recipient.device.take(x) for name, x in arrays.items()})
        results = dict(zip(self.shown, self.model.dispatch(call), strict=False))
        for name, axis in self.source.outline.output_axes.items():
            results[name] = results[name][(slice(None),) * axis + (slice(left[name]),)]
        given = Call(call.arrays, call.on_gpu, recipient.from_torch).for_caller(list(results.values()))
        return dict(zip(results, given, strict=True))

    def _shapes(self, given: Mapping[str, Sequence[int]]) -> dict[str, list[int]]:
        return self.source.traced(given).state_shapes(given)

    def _empty_block(self, state: State) -> dict[str, np.ndarray]:
        """A block of no steps, which is otherwise like the last."""
        sizes, block = iter(state[SIZES].tolist() if SIZES in state else ()), {}
        # Before the first block, only the shapes of the state tell of its sizes.
        is_new = SIZES in state and not state[SIZES].any()
        shapes = self.source.block_shapes({name: x.shape for name, x in state.items()}) if is_new else {}
        for name, info in self.frame.fed.items():
            if (axis := self.source.outline.axes.get(name)) is None:
                block[name] = state[kept_name(name)]
            else:
                labels = enumerate(info.labels())
                shape = [0 if n == axis else x if isinstance(x, int) else next(sizes) or 1 for n, x in labels]
                block[name] = np.zeros(shapes.get(name, shape), info.dtype)
        return block


def stateful_of(
    model: finding.Model, state: Mapping[str, str] | None, along: Along | None, keeps_pins: bool = False
) -> Stateful:
    return (
        Stateful.of(model, state)
        if along is None
        else StatefulAlong.along_time(model, along, state, keeps_pins)
    )
