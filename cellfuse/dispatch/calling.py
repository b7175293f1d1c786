"""From a checked call to its results. What a signature settles is remembered, and the last one is bound."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cellfuse import runtime
from cellfuse.base.concurrency import Recent
from cellfuse.base.options import Options
from cellfuse.base.tensor_info import is_torch
from cellfuse.dispatch.signature import Call
from cellfuse.dispatch.variants import HostCopies, Variant, VariantTable, are_short, fingerprint
from cellfuse.errors import InputError
from cellfuse.runtime.arrays import device_key
from cellfuse.runtime.arrays.torch import check_detached
from cellfuse.runtime.executable import BoundCall, Carried, ExpectedInput, Sizes

if TYPE_CHECKING:
    from cellfuse.base.memory_report import MemoryReport

TARGETS = ("auto", *runtime.TARGETS)
MAX_PLANS = 512  # a few kilobytes each, and enough for the lengths of sentences
MAX_DROPPED_BYTES = 32 << 20  # of weights and arenas, in variants that only plans still hold


@dataclass(eq=False)
class Plan:
    """What is settled for calls of one signature."""

    variant: Variant
    sizes: Sizes
    bound: BoundCall | None = None

    def run(self, call: Call) -> list[Any]:
        results = self.bound and self.bound(call.arrays)
        return results or self.variant.executable.run(list(call.arrays.values()), self.sizes)


def never(feed: Any) -> None:
    """The bound call that no feed suits."""
    return None


class Caller:
    """`repeat(feed)` serves a feed that is just like the last, and gives None for any other."""

    def __init__(self, variants: VariantTable, target: str) -> None:
        self.variants, self.target = variants, target
        self.repeat: BoundCall = never
        self.repeated: Plan | None = None  # the plan that it is bound to
        self._plans, self._compilations = Recent[Plan](MAX_PLANS), 0

    def dispatch(self, call: Call) -> list[Any]:
        return self.plan(call, HostCopies(call)).run(call)

    def plan(self, call: Call, values: HostCopies) -> Plan:
        target, read = self.target_for(call), self.variants.read_inputs
        plan = self._plans.get(_key(call, values, read))
        if plan is None:
            plan = Plan(*self.variants.select(call, values, target))
            if self._compilations != self.variants.compilations:
                self._compilations = self.variants.compilations
                self._release_dropped()
            if not plan.variant.depends_on_data:
                self._plans.put(_key(call, values, self.variants.read_inputs), plan)
        elif read.isdisjoint(call.on_gpu) and are_short(values, read):  # a bound call compares with a copy
            if plan.bound is None:
                bound = plan.variant.executable.bind(_expected(plan, call, read), plan.sizes)
                plan.bound = _from_same_places(bound, call, call.arrays, target)
            self.repeat, self.repeated = plan.bound, plan
        return plan

    def _release_dropped(self) -> None:
        """Lets go of the older dropped variants, since each has a copy of the weights."""
        dropped = {x.variant: x.sizes for x in self._plans.values() if x.variant.is_dropped}
        room = MAX_DROPPED_BYTES
        while dropped and room >= 0:
            variant, sizes = next(reversed(dropped.items()))
            report = variant.executable.memory(sizes)
            if (room := room - report.weight_bytes - report.arena_bytes) >= 0:
                del dropped[variant]
        self._plans.discard(lambda plan: plan.variant in dropped)

    def bind_carrying(
        self, call: Call, state: Mapping[str, int], source: list[Any], destination: list[Any]
    ) -> BoundCall:
        """For calls like an earlier one. `state` has the result that follows each of the state's inputs."""
        read, values = self.variants.read_inputs, HostCopies(call)
        if not read.isdisjoint([*call.on_gpu, *state]) or not are_short(values, read):
            return never
        if (plan := self._plans.get(_key(call, values, read))) is None:
            return never
        fed = {x.name: x for x in _expected(plan, call, read)}
        carried = Carried([fed.pop(name) for name in state], list(state.values()), source, destination)
        bound = plan.variant.executable.bind_carrying(list(fed.values()), plan.sizes, carried)
        return _from_same_places(bound, call, fed, self.target_for(call))

    def memory(self, call: Call) -> MemoryReport:
        variant, sizes = self.variants.select(call, HostCopies(call), self.target_for(call))
        return variant.executable.memory(sizes)

    def target_for(self, call: Call) -> str:
        if self.target == "auto":
            return "cuda" if call.on_gpu else "cpu"
        if call.on_gpu and self.target != "cuda":
            raise InputError(
                f"input {call.on_gpu[0]!r} is on a GPU, but the model was compiled for {self.target!r}. "
                "Fix: copy it to the host, or compile with target='cuda' or 'auto'."
            )
        return self.target


def check_options(target: str, options: Options) -> None:
    if target not in TARGETS:
        raise InputError(f"there is no target {target!r}. Fix: use one of {', '.join(TARGETS)}.")
    if options.threads is not None and (type(options.threads) is not int or options.threads < 1):
        raise InputError(f"threads is {options.threads!r}. Fix: give a whole number from 1 up, or None.")
    if options.float64 and target != "numpy":
        raise InputError("only the numpy target computes in float64 on request. Fix: add target='numpy'.")


def _key(call: Call, values: HostCopies, read: frozenset[str]) -> tuple[Any, ...]:
    """Calls with equal keys have the same variant and sizes."""
    return tuple(
        (
            name,
            array.shape,
            array.dtype,
            device_key(array),
            fingerprint(values[name]) if name in read else None,
        )
        for name, array in call.arrays.items()
    )


def _expected(plan: Plan, call: Call, read: frozenset[str]) -> list[ExpectedInput]:
    # A GPU array is compared with its own library's dtype.
    dtypes = [array.dtype for array in call.arrays.values()] if call.on_gpu else plan.variant.dtypes
    return [
        ExpectedInput(name, dtypes[n], tuple(array.shape), n, array.tobytes() if name in read else None)
        for n, (name, array) in enumerate(call.arrays.items())
    ]


def _from_same_places(bound: BoundCall, call: Call, names: Collection[str], target: str) -> BoundCall:
    """CUDA code takes arrays from anywhere, but where they are decides the target, and what is an error."""
    if target != "cuda":
        return bound
    places = [(name, device_key(call.arrays[name])) for name in names]
    tensors = [name for name in names if is_torch(call.arrays[name])]

    def checked(feed: Any) -> list[Any] | None:
        if type(feed) is not dict:
            return None
        for name, place in places:
            if device_key(feed.get(name)) != place:
                return None
        for name in tensors:
            check_detached(name, feed[name])
        return bound(feed)

    return checked
