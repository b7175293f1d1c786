"""What one import has used of the stated limits."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from cellfuse import limits
from cellfuse.frontend.body import Body, Step
from cellfuse.ir.graph import Value
from cellfuse.ir.primitives import Const
from cellfuse.ir.symbolic import Dim

_COPIES_OF_WEIGHTS = 8
_SIZED_BY_DATA = {"NonZero": 0, "Unique": 0, "Compress": 1}  # the input whose values decide


def evident_probes(body: Body, inputs: Collection[str]) -> int:
    """The sizes that these inputs' values decide. Reaching each would cost a compilation."""
    data, deciding = set(inputs), set()
    for step in body.needed(body.outputs)[0]:
        if step.op_type in _SIZED_BY_DATA:
            deciding.update(data.intersection(step.inputs[_SIZED_BY_DATA[step.op_type] :][:1]))
        if step.op_type not in ("Shape", "Size") and not data.isdisjoint(step.uses):
            data.update(step.outputs)
    return len(deciding)


class Budget:
    def __init__(self) -> None:
        self.step_count = 0
        self.spare_bytes = limits.MAX_FOLDED_BYTES
        self.given_elements = 0  # in the inputs and the weights
        self._traces: Counter[Body] = Counter()
        self._repeats = 1  # the fixed counts of the loops that are being traced, multiplied
        self._seen: set[Body | Step] = set()

    def count_inputs(self, inputs: Mapping[str, Value]) -> None:
        self.given_elements += sum(_fixed_size(x) for x in inputs.values())
        for name, value in inputs.items():
            self._check_size(value, f"the input {name!r} of type")

    def count_step(self, step: Step, operands: Sequence[Any], results: Sequence[Any]) -> None:
        self.step_count += 1
        self.expect(0)
        self._count_constants(step, operands, results)
        for result in results:
            if isinstance(result, Value):
                self._check_size(result, "its result")

    def expect(self, more_nodes: int) -> None:
        """Refuses as soon as it is known that there would be too many."""
        if self.step_count + more_nodes > limits.MAX_UNROLLED_NODES:
            fix = "run shorter sequences, or export its loops with states of fixed shape"
            raise limits.exceeded(
                "with its loops unrolled, the model", f"{limits.MAX_UNROLLED_NODES:,} nodes", fix
            )

    def count_trace(self, body: Body) -> None:
        self._traces[body] += 1
        if self._traces[body] > limits.MAX_TRACES:
            fix = "nest fewer loops, or give them fixed counts and states of fixed shape"
            raise limits.exceeded("the number of times that its body must be read", limits.MAX_TRACES, fix)

    @contextmanager
    def repeating(self, steps: Dim) -> Iterator[None]:
        """Counts a loop's steps against the limit while its body is traced."""
        outer = self._repeats
        repeats = outer * steps if isinstance(steps, int) else outer
        if repeats > max(limits.MAX_LOOP_STEPS, self.given_elements):
            what = f"its count of {repeats:,} steps" + ", with those of the loops around it," * (outer > 1)
            raise limits.exceeded(what, limits.MAX_LOOP_STEPS, "check the trip count")
        self._repeats = repeats
        try:
            yield
        finally:
            self._repeats = outer

    def count_weights(self, owner: Body | Step, arrays: Iterable[np.ndarray]) -> None:
        """Adds the weights to the model's size, only once however often a loop is traced."""
        if owner not in self._seen:
            self._seen.add(owner)
            for array in arrays:
                self.spare_bytes += _COPIES_OF_WEIGHTS * array.nbytes
                self.given_elements += array.size

    def _count_constants(self, step: Step, operands: Sequence[Any], results: Sequence[Any]) -> None:
        """Counts the bytes of the constants that a node computes. Views of constants are free."""
        given = [x.op.array for x in operands if isinstance(x, Value) and isinstance(x.op, Const)]
        for result in results:
            if isinstance(result, Value) and isinstance(result.op, Const):
                array = result.op.array
                if not step.inputs:
                    self.count_weights(step, [array])
                elif not any(np.may_share_memory(array, source) for source in given):
                    self.spare_bytes -= array.nbytes
        if self.spare_bytes < 0:
            raise limits.exceeded(
                "the size of the constants that the model computes",
                f"{limits.MAX_FOLDED_BYTES >> 20} MiB",
                "store them in the file as weights",
            )

    def _check_size(self, result: Value, subject: str) -> None:
        size = _fixed_size(result)
        if size <= limits.LARGE_SIZE and result.rank <= limits.MAX_RANK:
            return
        what = f"{subject} {result.type}"
        if result.rank > limits.MAX_RANK:
            raise limits.exceeded(what, f"{limits.MAX_RANK} axes", "merge some of them")
        if size > limits.MAX_SIZE:
            raise limits.exceeded(what, f"{limits.MAX_SIZE:,} elements", "use smaller sizes")
        if size > (most := max(limits.LARGE_SIZE, limits.MAX_GROWTH * self.given_elements)):
            limit = f"{most:,} elements for a model with {self.given_elements:,} in its inputs and weights"
            raise limits.exceeded(what, limit, "check the sizes in the file")


def _fixed_size(value: Value) -> int:
    return math.prod(size for size in value.shape if isinstance(size, int) and size)
