"""From a checked call to its results. Each signature gets a plan, and a plan that is used again is bound."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from cellfuse.base.concurrency import Recent
from cellfuse.dispatch.call import Call, HostCopies, are_short, fingerprint
from cellfuse.dispatch.plans import Plan, Progress, expected_inputs
from cellfuse.dispatch.source import Source
from cellfuse.dispatch.variants import Variants
from cellfuse.errors import InputError
from cellfuse.runtime.arrays import device_key
from cellfuse.runtime.executable import BoundCall, Carried, never
from cellfuse.runtime.store import Store

if TYPE_CHECKING:
    from cellfuse.base.memory_report import MemoryReport

S = TypeVar("S", bound=Source, covariant=True)
T = TypeVar("T")

MAX_PLANS = 512  # a few kilobytes each, and enough for the lengths of sentences
MAX_DROPPED_BYTES = 32 << 20  # of weights and arenas, in variants that only plans still hold


class Dispatcher(Generic[S]):
    """Runs the calls of one source. `repeat(feed)` serves a feed just like the last, or gives None."""

    def __init__(self, source: S, store: Store, target: str) -> None:
        self.source, self.store, self.target = source, store, target
        self.variants = Variants(source, store)
        self.repeat: BoundCall = never
        self.repeated: Plan | None = None  # the plan that it is bound to
        self._shared: dict[Hashable, Any] = {}
        self._plans, self._made = Recent[Plan](MAX_PLANS), 0

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """What is built on this source once and then shared, such as the code of its streams."""
        return self._shared.get(key) or self._shared.setdefault(key, make())

    def dispatch(self, call: Call) -> list[Any]:
        progress = Progress(call.arrays)
        return progress.finish(self.plan(HostCopies(call), progress), call.arrays)

    def plan(self, inputs: HostCopies, progress: Progress | None = None) -> Plan:
        """The plan of a call. If it has segments, all but the last are run, and this is the last one's."""
        call, read = inputs.call, self.variants.read_inputs
        target, progress = target_for(self.target, call), progress or Progress(call.arrays)
        if (plan := self._plans.get(_signature(inputs, read))) is None:
            return self._new_plan(inputs, target, progress, read)
        if read.isdisjoint(call.on_gpu) and are_short(inputs, read):  # a bound call compares with a copy
            if not plan.segment:
                plan.bind(call, read)
                self.repeat, self.repeated = plan.bound, plan
            elif type(inputs) is HostCopies:  # anything more could not be had from a feed
                if Dispatcher not in plan.followers:
                    plan.followers[Dispatcher] = self._in_segments(plan, call, read)
                self.repeat, self.repeated = plan.followers[Dispatcher], None
        return progress.follow(plan, self._plans) or self._new_plan(inputs, target, progress, read)

    def _in_segments(self, first: Plan, call: Call, read: frozenset[str]) -> BoundCall:
        """The bound call of a plan's segment and all that follow it. It holds neither it nor this object."""
        bound, names, target = first.bound_to(call, read), list(call.arrays), first.code.target
        owner, start = weakref.ref(self), weakref.ref(first)

        def repeat(feed: Any) -> list[Any] | None:
            dispatcher, plan = owner(), start()
            if dispatcher is None or plan is None or (results := bound(feed)) is None:
                return None
            progress, known = Progress(feed), dispatcher._plans
            if not (last := progress.follow(known.get(progress.cross(plan, results)), known)):
                inputs = HostCopies(Call.of({name: feed[name] for name in names}))
                last = dispatcher._new_plan(inputs, target, progress, read)
            return progress.run(last)

        return repeat

    def _new_plan(self, inputs: HostCopies, target: str, progress: Progress, read: frozenset[str]) -> Plan:
        """Chooses a plan and remembers it. Each segment's is remembered by the sizes computed before it."""
        last = self.select(inputs, target, progress)
        if self._made != self.variants.made:
            self._made = self.variants.made
            self._release_dropped()
        now_read = self.variants.read_inputs
        key = _signature(inputs, now_read)
        for plan, numbers in progress.done:
            if now_read != read:  # calls that reach the old plan may differ in what is now read
                plan = replace(plan, followers={})
            plan.variant = plan.variant or last.variant
            if self._plans.get(key) is not plan:
                self._plans.put(key, plan)
            key = plan, numbers
        return self._plans.put(key, last)

    def select(self, inputs: HostCopies, target: str, progress: Progress | None = None) -> Plan:
        """A new plan, which is not remembered."""
        progress = progress or Progress(inputs.call.arrays)
        variant, sizes = self.variants.select(inputs, target, progress)
        assert variant.code
        progress.go_back(variant.segment.position if variant.segment else 0)
        return Plan(variant.code, sizes, variant, variant.segment)

    def _release_dropped(self) -> None:
        """Lets go of the older dropped variants, since each has a copy of the weights."""
        dropped = {x.variant: x for x in self._plans.values() if x.variant and x.variant.is_dropped}
        room = MAX_DROPPED_BYTES
        for variant, plan in reversed(list(dropped.items())):
            report = plan.code.executable.memory(plan.sizes)
            if (room := room - report.weight_bytes - report.arena_bytes) < 0:
                break
            del dropped[variant]
        self._plans.discard(lambda plan: plan.variant in dropped)

    def bind_carrying(
        self, call: Call, state: Mapping[str, int], source: list[Any], destination: list[Any]
    ) -> BoundCall:
        """Binds a call like an earlier one, which reads its state from `source` and writes `destination`.

        `state` has each of the state's inputs, with the position of the result that follows it.
        """
        read, inputs = self.variants.read_inputs, HostCopies(call)
        if not read.isdisjoint([*call.on_gpu, *state]) or not are_short(inputs, read):
            return never
        if (plan := self._plans.get(_signature(inputs, read))) is None or plan.segment:
            return never
        fed = {x.name: x for x in expected_inputs(call, read)}
        carried = Carried([fed.pop(name) for name in state], list(state.values()), source, destination)
        bound = plan.code.executable.bind_carrying(list(fed.values()), plan.sizes, carried)
        return plan.on_same_devices(bound, call, fed)

    def memory(self, call: Call, target: str | None = None) -> MemoryReport:
        progress = Progress(call.arrays)
        last = self.select(HostCopies(call), target or target_for(self.target, call), progress)
        return progress.memory(last)


def target_for(target: str, call: Call) -> str:
    """Where a call runs, given the target that the user chose."""
    if target == "auto":
        return "cuda" if call.on_gpu else "cpu"
    if call.on_gpu and target != "cuda":
        raise InputError(
            f"input {call.on_gpu[0]!r} is on a GPU, but the model was compiled for {target!r}. "
            "Fix: copy it to the host, or compile with target='cuda' or 'auto'."
        )
    return target


def _signature(inputs: HostCopies, read: frozenset[str]) -> Hashable:
    """Calls with equal signatures have the same variant and sizes."""
    return tuple(
        (
            name,
            array.shape,
            array.dtype,
            device_key(array),
            fingerprint(inputs[name]) if name in read else None,
        )
        for name, array in inputs.call.arrays.items()
    )
