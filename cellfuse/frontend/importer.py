"""Runs a parsed graph on IR values: each step calls its lowering, or inlines its function."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cellfuse import limits
from cellfuse.errors import InternalError, ModelError, UnsupportedError
from cellfuse.frontend.body import REPAIR, Body, Operand, Step, naming
from cellfuse.frontend.probes import Prober
from cellfuse.frontend.table import Lowering
from cellfuse.ir import ops
from cellfuse.ir.folding import const
from cellfuse.ir.graph import FLOAT32, HALVES, Value, originating_from
from cellfuse.ir.primitives import Const

_COPIES_OF_WEIGHTS = 8

Names = Mapping[str, Any]  # an operand, or None for an input that a function's caller omitted
Observer = Callable[[Step, Sequence[Any], Sequence[Any]], None]  # sees each node's operands and results


@dataclass(frozen=True)
class Subgraph:
    """The body of an If, Loop or Scan, with the names around it."""

    body: Body
    outer: Names
    importer: Importer

    def __call__(self, arguments: Sequence[Operand | None], wanted: Sequence[str] | None = None) -> list[Any]:
        """Traces it anew, as far as its outputs or the `wanted` names need."""
        inputs = self.body.inputs
        if len(arguments) != len(inputs):
            raise ModelError(f"its subgraph has {len(inputs)} inputs where {len(arguments)} are expected")
        return self.importer.run(self.body, dict(zip(inputs, arguments, strict=True)), self.outer, wanted)


class Importer:
    def __init__(self, prober: Prober, observer: Observer | None = None) -> None:
        self.prober, self.observer = prober, observer
        self.step_count = 0
        self.spare_bytes = limits.MAX_FOLDED_BYTES
        self.given_elements = 0  # in the inputs and the weights
        self._seen: set[Body | Step] = set()

    def run_model(self, body: Body, inputs: Mapping[str, Value]) -> list[Value]:
        self.given_elements += sum(_fixed_size(x) for x in inputs.values())
        for name, value in inputs.items():
            self._check_size(value, f"the input {name!r} of type")
        results = self.run(body, inputs, {})
        for name, result in zip(body.outputs, results, strict=True):
            declared = body.declared[name].dtype if name in body.declared else result and result.dtype
            if not isinstance(result, Value) or result.dtype != declared:
                actual = result.dtype if isinstance(result, Value) else "no tensor"
                raise ModelError(f"the output {name!r} is declared as {declared}, but is {actual}. {REPAIR}")
        return results

    def run(self, body: Body, inputs: Names, outer: Names, wanted: Sequence[str] | None = None) -> list[Any]:
        wanted = body.outputs if wanted is None else wanted
        steps, used = body.needed(wanted, inputs)
        local = {name: const(array) for name, array in body.initializers.items() if name in used} | {**inputs}
        self._count_weights(body, body.initializers.values())
        # Weights must not be folded into what uses them before their gradients have been taken.
        local |= {name: ops.watched(x) for name in body.watched if isinstance(x := local.get(name), Value)}
        self.prober.counts_every_loop |= bool(body.watched)
        names: Any = ChainMap(local, outer) if outer else local  # type: ignore[arg-type]
        for step in steps:
            with originating_from(step.origin), naming(step.origin):
                results = self._run_step(step, body, names)
            local.update(pair for pair in zip(step.outputs, results, strict=False) if pair[0] not in inputs)
        return [names[name] if name else None for name in wanted]

    def expect(self, more_nodes: int) -> None:
        """Refuses as soon as it is known that there would be too many."""
        if self.step_count + more_nodes > limits.MAX_UNROLLED_NODES:
            fix = "run shorter sequences, or export its loops with states of fixed shape"
            raise limits.exceeded(
                "with its loops unrolled, the model", f"{limits.MAX_UNROLLED_NODES:,} nodes", fix
            )

    def _count_weights(self, owner: Body | Step, arrays: Iterable[np.ndarray]) -> None:
        """Each counts once, however often a loop is traced."""
        if owner not in self._seen:
            self._seen.add(owner)
            for array in arrays:
                self.spare_bytes += _COPIES_OF_WEIGHTS * array.nbytes
                self.given_elements += array.size

    def _run_step(self, step: Step, graph: Body, names: Names) -> Sequence[Operand]:
        self.step_count += 1
        self.expect(0)
        operands = [names[name] if name else None for name in step.inputs]
        types = step.schema.bind_types(operands) if step.schema else {}
        if widened := step.widens(types):
            operands = [
                ops.cast(x, FLOAT32) if isinstance(x, Value) and x.dtype in HALVES else x for x in operands
            ]
        if step.expansion:
            body = step.expansion(operands)
            results = self.run(
                body, dict.fromkeys(body.inputs) | dict(zip(body.inputs, operands, strict=False)), {}
            )
        else:
            assert step.lowering
            results = self._lower(step, step.lowering, operands, Subgraph(graph, names, self))
        if widened and step.schema:
            for position, variable in enumerate(step.schema.output_variables[: len(results)]):
                if variable in types and types[variable] in HALVES and results[position] is not None:
                    results[position] = ops.cast(results[position], types[variable])
        if any(step.outputs[len(results) :]):
            raise UnsupportedError(f"only the first {len(results)} of its outputs can be computed")
        self._count_constants(step, operands, results)
        for result in results:
            if isinstance(result, Value):
                self._check_size(result, "its result")
        if self.observer:
            self.observer(step, [names[name] if name else None for name in step.inputs], results)
        return results

    def _count_constants(self, step: Step, operands: Sequence[Any], results: Sequence[Any]) -> None:
        """Views of constants are free."""
        given = [x.op.array for x in operands if isinstance(x, Value) and isinstance(x.op, Const)]
        for result in results:
            if isinstance(result, Value) and isinstance(result.op, Const):
                array = result.op.array
                if not step.inputs:
                    self._count_weights(step, [array])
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

    def _lower(self, step: Step, lowering: Lowering, operands: list[Any], graph: Subgraph) -> list[Any]:
        while operands and operands[-1] is None:
            operands.pop()
        for position, operand in enumerate(operands):
            if operand is not None and position in lowering.input_conversions:
                operands[position] = lowering.input_conversions[position].convert(self.prober, operand)
        keywords = {
            name: Subgraph(value, graph.outer, self) if isinstance(value, Body) else value
            for name, value in step.attributes.items()
        }
        offered = {"outputs": len(step.outputs), "prober": self.prober, "graph": graph}
        keywords |= {name: value for name, value in offered.items() if name in lowering.signature.parameters}
        try:
            results = lowering.function(*operands, **keywords)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InternalError(
                f"cellfuse failed on this node ({error!r}). If onnxruntime runs the model, please report it."
            ) from error
        return list(results) if isinstance(results, list | tuple) else [results]


def _fixed_size(value: Value) -> int:
    return math.prod(size for size in value.shape if isinstance(size, int) and size)
