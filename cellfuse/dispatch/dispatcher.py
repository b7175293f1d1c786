"""From a checked call to its results. Each signature gets a plan, and a plan that is used again is bound."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from cellfuse.base.concurrency import Recent
from cellfuse.base.tensor_info import is_torch
from cellfuse.dispatch.call import Call, HostCopies, are_short, fingerprint
from cellfuse.dispatch.source import Source
from cellfuse.dispatch.variants import Variant, Variants
from cellfuse.errors import InputError
from cellfuse.runtime.arrays import device_key
from cellfuse.runtime.arrays.torch import check_detached
from cellfuse.runtime.executable import BoundCall, Carried, ExpectedInput, Sizes, never
from cellfuse.runtime.store import Code, Store

if TYPE_CHECKING:
    from cellfuse.base.memory_report import MemoryReport

S = TypeVar("S", bound=Source, covariant=True)
T = TypeVar("T")

MAX_PLANS = 512  # a few kilobytes each, and enough for the lengths of sentences
MAX_DROPPED_BYTES = 32 << 20  # of weights and arenas, in variants that only plans still hold


@dataclass(eq=False)
class Plan:
    """The code and sizes for all calls of one signature: their shapes, types, devices and deciding values."""

    code: Code
    sizes: Sizes
    variant: Variant | None = None
    bound: BoundCall = never
    followers: dict[Hashable, Plan] = field(
        default_factory=dict
    )  # of calls that come after it, such as its gradient

    def run(self, arrays: dict[str, Any]) -> list[Any]:
        return self.bound(arrays) or self.code.executable.run(list(arrays.values()), self.sizes)

    def bind(self, call: Call, read: Collection[str] = ()) -> None:
        """Makes later calls like this one quick. They must have its values for the inputs in `read`."""
        if self.bound is never:
            bound = self.code.executable.bind(_expected(call, read), self.sizes)
            self.bound = self.on_same_devices(bound, call, call.arrays)

    def on_same_devices(self, bound: BoundCall, call: Call, names: Collection[str]) -> BoundCall:
        """CUDA code takes arrays from anywhere, but their devices decide the target and the errors."""
        if self.code.target != "cuda":
            return bound
        devices = [(name, device_key(call.arrays[name])) for name in names]
        tensors = [name for name in names if is_torch(call.arrays[name])]

        def checked(feed: Any) -> list[Any] | None:
            if type(feed) is not dict:
                return None
            for name, device in devices:
                if device_key(feed.get(name)) != device:
                    return None
            for name in tensors:
                check_detached(name, feed[name])
            return bound(feed)

        return checked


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
        return self.plan(HostCopies(call)).run(call.arrays)

    def plan(self, inputs: HostCopies) -> Plan:
        call, read = inputs.call, self.variants.read_inputs
        target = target_for(self.target, call)
        if (plan := self._plans.get(_signature(inputs, read))) is None:
            plan = self.select(inputs, target)
            if self._made != self.variants.made:
                self._made = self.variants.made
                self._release_dropped()
            if plan.variant and not plan.variant.conditions.depends_on_data:
                self._plans.put(_signature(inputs, self.variants.read_inputs), plan)
        elif read.isdisjoint(call.on_gpu) and are_short(inputs, read):  # a bound call compares with a copy
            plan.bind(call, read)
            self.repeat, self.repeated = plan.bound, plan
        return plan

    def select(self, inputs: HostCopies, target: str) -> Plan:
        """A new plan, which is not remembered."""
        variant, sizes = self.variants.select(inputs, target)
        assert variant.code
        return Plan(variant.code, sizes, variant)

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
        if (plan := self._plans.get(_signature(inputs, read))) is None:
            return never
        fed = {x.name: x for x in _expected(call, read)}
        carried = Carried([fed.pop(name) for name in state], list(state.values()), source, destination)
        bound = plan.code.executable.bind_carrying(list(fed.values()), plan.sizes, carried)
        return plan.on_same_devices(bound, call, fed)

    def memory(self, call: Call, target: str | None = None) -> MemoryReport:
        plan = self.select(HostCopies(call), target or target_for(self.target, call))
        return plan.code.executable.memory(plan.sizes)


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


def _expected(call: Call, read: Collection[str]) -> list[ExpectedInput]:
    return [
        ExpectedInput(name, x.dtype, tuple(x.shape), n, x.tobytes() if name in read else None)
        for n, (name, x) in enumerate(call.arrays.items())
    ]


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
