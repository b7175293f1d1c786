"""Runs a parsed graph on IR values: each step calls its lowering, or inlines its function."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cellfuse.errors import InternalError, ModelError, UnsupportedError
from cellfuse.frontend.body import REPAIR, Body, Operand, Step, naming, still_read
from cellfuse.frontend.budget import Budget, evident_probes
from cellfuse.frontend.probes import Prober
from cellfuse.frontend.table import Lowering
from cellfuse.ir import ops
from cellfuse.ir.folding import as_array, const
from cellfuse.ir.graph import FLOAT32, HALVES, Value, originating_from
from cellfuse.ir.transforms.reroll import rerolled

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
        self.importer.budget.count_trace(self.body)
        return self.importer.run(self.body, dict(zip(inputs, arguments, strict=True)), self.outer, wanted)


class Importer:
    def __init__(self, prober: Prober, observer: Observer | None = None, after: int = -1) -> None:
        """Nodes up to the watermark `after` are a calling function's, and stay as they are."""
        self.prober, self.observer, self._after = prober, observer, after
        self.budget = Budget()
        self._main_names: Names = {}  # any constant among them may be an unrolled loop's first state

    def run_model(self, body: Body, inputs: Mapping[str, Value]) -> list[Value]:
        self.budget.count_inputs(inputs)
        fed = [name for name, x in inputs.items() if x in self.prober.parameters]
        self.prober.expect(evident_probes(body, fed))
        results = self.run(body, inputs, {})
        for name, result in zip(body.outputs, results, strict=True):
            declared = body.declared[name].dtype if name in body.declared else result and result.dtype
            if not isinstance(result, Value) or result.dtype != declared:
                actual = result.dtype if isinstance(result, Value) else "no tensor"
                raise ModelError(f"the output {name!r} is declared as {declared}, but is {actual}. {REPAIR}")
        if self.prober.run and self.prober.costly_probes:  # only its segments run, and each is re-rolled
            known = [x for x in self._main_names.values() if type(x) is Value and as_array(x) is not None]
            self.prober.cutter = replace(self.prober.cutter, known=known)
            return results
        return self.rerolled(results)

    def rerolled(self, values: Sequence[Value]) -> list[Value]:
        return rerolled(values, max(self._after, self.prober.cutter.ended), self._main_names.values())

    def run(self, body: Body, inputs: Names, outer: Names, wanted: Sequence[str] | None = None) -> list[Any]:
        wanted = body.outputs if wanted is None else wanted
        steps, used = body.needed(wanted, inputs)
        local = {name: const(array) for name, array in body.initializers.items() if name in used} | {**inputs}
        self.budget.count_weights(body, body.initializers.values())
        # Weights must not be folded into what uses them before their gradients have been taken.
        local |= {name: ops.watched(x) for name in body.watched if isinstance(x := local.get(name), Value)}
        self._main_names = self._main_names or local
        self.prober.counts_every_loop |= bool(body.watched)
        names: Any = ChainMap(local, outer) if outer else local  # type: ignore[arg-type]
        with self.prober.holding(lambda: map(names.get, still_read(steps, local, wanted))):
            for step in steps:
                if step.watches:  # so that the gradient is a loop too, and shares the forward one
                    live = {
                        x: local[x] for x in still_read(steps, local, wanted) if type(local.get(x)) is Value
                    }
                    local.update(zip(live, self.rerolled(list(live.values())), strict=True))
                with originating_from(step.origin), naming(step.origin):
                    results = self._run_step(step, body, names)
                local.update(x for x in zip(step.outputs, results, strict=False) if x[0] not in inputs)
        return [names[name] if name else None for name in wanted]

    def _run_step(self, step: Step, graph: Body, names: Names) -> Sequence[Operand]:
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
        self.budget.count_step(step, operands, results)
        if self.observer:
            self.observer(step, [names[name] if name else None for name in step.inputs], results)
        return results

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
