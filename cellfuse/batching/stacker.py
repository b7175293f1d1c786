"""Runs many items in one call, and says how many one call should take."""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from cellfuse.base.concurrency import Recent
from cellfuse.batching.forms import LENGTHS, Form, UnstackableError
from cellfuse.dispatch.call import Call, HostCopies
from cellfuse.dispatch.conditions import Free
from cellfuse.dispatch.dispatcher import Dispatcher, target_for
from cellfuse.dispatch.source import ModelSource, Shapes, Source
from cellfuse.ir.scope import Scope
from cellfuse.runtime.notes import Address

if TYPE_CHECKING:
    from cellfuse.frontend.probes import Imported

T = TypeVar("T")

# What one call may take beside its weights. More gains nothing on a CPU, where it leaves the last cache.
HOST_BYTES, GPU_BYTES = 16 << 20, 512 << 20
SAMPLE = 64  # items in the call whose memory is taken as typical
MAX_REFUSALS = 256


class StackedSource(Source):
    """One form of a model. The count of items and the padded length are symbolic from the first call on."""

    def __init__(self, model: ModelSource, form: Form) -> None:
        self.model, self.form = model, form
        self.key = repr([model.key, sorted(form.shared), form.state, form.in_turn, sorted(form.padded)])

    def axes(self, name: str, shape: tuple[int, ...], exact: bool) -> tuple[int | Free, ...]:
        if name in self.form.unstacked:
            return self.model.axes(name, shape, exact)
        own = () if name == LENGTHS else self.model.axes(name, shape[1:], exact)
        padded = (
            Free("padded length", shape[n + 1]) if (name, n) in self.form.padded else x
            for n, x in enumerate(own)
        )
        return Free("stacked items", shape[0]), *padded

    def trace(self, scope: Scope, shapes: Shapes, inputs: Any, run: Any = None) -> Imported:
        from cellfuse.batching.stacking import stacked_graph

        return stacked_graph(self.model, self.form, scope, shapes, inputs)


class Stacked:
    """Runs one form of a model. Its code is kept in the model's own store."""

    def __init__(self, model: Dispatcher[ModelSource], form: Form) -> None:
        self.dispatcher = Dispatcher(StackedSource(model.source, form), model.store, model.target)
        self.unstacked = form.unstacked
        self._costs: dict[tuple[str, int], tuple[float, int]] = {}

    def __call__(self, call: Call) -> list[Any]:
        repeat = self.dispatcher.repeat
        return repeat(call.arrays) or repeat(call.contiguous()) or self.dispatcher.dispatch(call)

    def fill(self, call: Call, into: Mapping[int, Any]) -> list[Any]:
        """Runs the call, and writes the results at the positions in `into` to those arrays."""
        plan = self.dispatcher.plan(HostCopies(call))
        return plan.code.executable.run(list(call.arrays.values()), plan.sizes, into)

    def most_items(self, item: Call, count: int = SAMPLE) -> int:
        """How many such items a call should take: enough to share the weights, few enough for the cache."""
        each, room = self.bytes_for(item, count)
        return max(int(room / each), 1)

    def bytes_for(self, item: Call, count: int = SAMPLE) -> tuple[float, int]:
        """The bytes that such an item adds to a call, and the most that a call may take.

        This is what first compiles the code. A GPU's tiles are chosen for `count` items, if those are many.
        """
        target = target_for(self.dispatcher.target, item)
        size = max(sum(x.nbytes for name, x in item.arrays.items() if name not in self.unstacked), 1)
        key = target, size.bit_length()
        if key not in self._costs:
            sample = max(min(count, GPU_BYTES // size), SAMPLE) if target == "cuda" else SAMPLE
            arrays = dict(HostCopies(item))
            arrays |= {
                name: np.broadcast_to(x, (sample, *x.shape))
                for name, x in arrays.items()
                if name not in self.unstacked
            }
            report = self.dispatcher.memory(Call(arrays), target)
            room = GPU_BYTES if target == "cuda" else max(HOST_BYTES, report.weight_bytes)
            self._costs[key] = 1 + (report.arena_bytes + report.output_bytes) / sample / size, room
        growth, room = self._costs[key]
        return growth * size, room


class Stacker:
    """Keeps the forms of a model that have been needed, and learns which items can share a call."""

    def __init__(self, model: Dispatcher[ModelSource], purpose: str) -> None:
        self.model, self._note = model, Address(model.source.note_key(f"items of {purpose} agree in"))
        # The items of a call must agree in these inputs.
        self.reads: frozenset[str] = frozenset(json.loads(model.store.read_own(self._note) or b"[]"))
        self._refused, self._has_refused = Recent[bool](MAX_REFUSALS), False
        self._forms: dict[Form, Stacked] = {}

    def __getitem__(self, form: Form) -> Stacked:
        return self._forms.get(form) or self._forms.setdefault(form, Stacked(self.model, form))

    def attempt(
        self,
        stacked: Callable[[], T],
        otherwise: Callable[[], T],
        kind: Callable[[frozenset[str]], Hashable],
        state: Iterable[str] = (),
    ) -> T:
        """Gives `stacked()`, or `otherwise()` if the items turn out unable to share a call.

        `stacked` starts again whenever `reads` grows, so it must change nothing that lasts.
        A refusal holds only for items of the same `kind(reads)`, since others may take other branches.
        """
        while not (self._has_refused and self._refused.get(kind(self.reads))):
            try:
                return stacked()
            except UnstackableError as refusal:
                self.reads |= refusal.reads.difference(state)
                self.model.store.write_own(self._note, json.dumps(sorted(self.reads)).encode())
                if refusal.is_final or not refusal.reads.isdisjoint(state):
                    self._has_refused = self._refused.put(kind(self.reads), True)
                    break
        return otherwise()
