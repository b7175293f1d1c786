"""A variant, its plans, and the way of one call through its segments."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from cellfuse.base.concurrency import Recent
from cellfuse.base.tensor_info import is_torch
from cellfuse.dispatch.call import Call
from cellfuse.dispatch.conditions import Conditions
from cellfuse.runtime.arrays import device_key, to_numpy
from cellfuse.runtime.arrays.torch import is_recorded, needs_gradient
from cellfuse.runtime.executable import BoundCall, ExpectedInput, Sizes, never
from cellfuse.runtime.notes import Address
from cellfuse.runtime.store import Code

if TYPE_CHECKING:
    from cellfuse.base.memory_report import MemoryReport
    from cellfuse.frontend.probes import Imported
    from cellfuse.frontend.segments import Segment


@dataclass(frozen=True)
class Record:
    """A variant as the store notes it. With it, a later process finds the code without tracing the source."""

    conditions: Conditions
    code: Address


@dataclass(eq=False)
class Variant:
    conditions: Conditions
    record: Record | None  # if it can be noted
    code: Code | None = None  # a noted variant's is loaded when a call first needs it
    imported: Imported | None = None  # if this process has traced it
    segment: Segment | None = None  # the last, which `code` computes, if sizes come from data
    earlier_codes: dict[Segment, Code] = field(default_factory=dict)
    last_used: int = 0
    is_dropped: bool = False


@dataclass(eq=False)
class Plan:
    """The code and sizes for all calls of one signature: their shapes, types, devices and deciding values.

    Where sizes come from data, it is the plan of one `segment`, for calls that have computed the same sizes.
    """

    code: Code
    sizes: Sizes
    variant: Variant | None = None
    segment: Segment | None = None
    bound: BoundCall = never
    followers: dict[Hashable, Any] = field(default_factory=dict)  # what calls after it need, as a gradient

    def run(self, arrays: dict[str, Any]) -> list[Any]:
        return self.bound(arrays) or self.code.executable.run(list(arrays.values()), self.sizes)

    def bind(self, call: Call, read: Collection[str] = ()) -> None:
        """Makes later calls like this one quick. They must have its values for the inputs in `read`."""
        if self.bound is never:
            self.bound = self.bound_to(call, read)

    def bound_to(self, call: Call, read: Collection[str]) -> BoundCall:
        bound = self.code.executable.bind(expected_inputs(call, read), self.sizes)
        return self.on_same_devices(bound, call, call.arrays)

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
                if is_recorded() or needs_gradient(feed[name]):
                    return None
            return bound(feed)

        return checked


def expected_inputs(call: Call, read: Collection[str]) -> list[ExpectedInput]:
    return [
        ExpectedInput(name, x.dtype, tuple(x.shape), n, x.tobytes() if name in read else None)
        for n, (name, x) in enumerate(call.arrays.items())
    ]


Crossing = tuple[Plan, bytes]  # a segment that has run, and the sizes that it computed


class Progress:
    """The segments that one call has run so far. `arrays` holds its inputs, and the values handed on.

    Variants that begin alike share their first segments, so a call can try one after another
    without computing anything twice.
    """

    __slots__ = ("arrays", "done")

    def __init__(self, inputs: Mapping[Any, Any]) -> None:
        self.arrays = dict(inputs)
        self.done: list[Crossing] = []

    def run(self, plan: Plan) -> list[Any]:
        """The results of a plan's segment, which must follow those that are done."""
        assert plan.segment
        arrays, feed = self.arrays, {}
        for name in plan.segment.takes:
            feed[name] = arrays[name]
        if results := plan.bound(feed):
            return results
        plan.bind(Call.of(feed))
        return plan.run(feed)

    def finish(self, plan: Plan, inputs: dict[str, Any]) -> list[Any]:
        """The call's results, given the plan of its last segment or of a variant that has no segments."""
        return self.run(plan) if plan.segment else plan.run(inputs)

    def memory(self, last: Plan) -> MemoryReport:
        """What the call needs, given the plan that would finish it."""
        report = last.code.executable.memory(last.sizes)
        for plan, _ in self.done:
            report = report.after(plan.code.executable.memory(plan.sizes))
        return report

    def cross(self, plan: Plan, results: list[Any]) -> Crossing:
        """Takes over the results of a segment that is not the last."""
        segment, arrays, numbers = plan.segment, self.arrays, results[0]
        assert segment
        if segment.makes:
            arrays.update(zip(segment.makes, results[1:], strict=True))
        for name in segment.drops:
            del arrays[name]
        crossing = plan, (numbers if type(numbers) is np.ndarray else to_numpy(numbers)).tobytes()
        self.done.append(crossing)
        return crossing

    def follow(self, plan: Plan | None, known: Recent[Plan]) -> Plan | None:
        """Runs segments while their plans are `known`. Gives the last segment's plan, if it gets there."""
        while plan and plan.segment and not plan.segment.is_last:
            plan = known.get(self.cross(plan, self.run(plan)))
        return plan

    def numbers(self, plan: Plan) -> np.ndarray:
        """The sizes that a plan's segment computes. It is run unless this call has just run the same."""
        assert plan.segment
        position = plan.segment.position
        if position >= len(self.done) or not _are_alike(self.done[position][0], plan):
            self.go_back(position)
            self.cross(plan, self.run(plan))
        return np.frombuffer(self.done[position][1], np.int64)

    def go_back(self, position: int) -> None:
        """Forgets the segments from this position on. What they have dropped has to be made again."""
        if position < len(self.done):
            again, self.done = self.done[:position], []
            for plan, numbers in again:
                self.cross(plan, self.run(plan))
                self.done[-1] = plan, numbers


def _are_alike(a: Plan, b: Plan) -> bool:
    assert a.segment and b.segment
    same_names = (a.segment.takes, a.segment.drops) == (b.segment.takes, b.segment.drops)
    return a.code is b.code and a.sizes == b.sizes and same_names
