"""The second half of a call that joins PyTorch's autograd: its graph, and the code that is made of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cellfuse.base.concurrency import fork_safe_lock
from cellfuse.dispatch.call import Call
from cellfuse.dispatch.plans import Plan
from cellfuse.ir import closure, ops
from cellfuse.ir.folding import as_array
from cellfuse.ir.graph import Graph, Value, is_float
from cellfuse.ir.scope import Scope
from cellfuse.ir.transforms.grad import influenced, vjp
from cellfuse.ir.transforms.grad.absent import without_cotangents
from cellfuse.runtime.store import Code, Store


def _emptied(graph: Graph) -> set[Value]:
    """The results that an empty argument may have made constants. Autograd expects zero gradients of them."""
    if all(x.size != 0 for x in graph.parameters):
        return set()
    return {y for y in graph.results if is_float(y.dtype) and (y.size == 0 or as_array(y) is not None)}


class Backward:
    """The gradients of the parameters at `positions`.

    `forward` is the graph with further results: whatever the gradients need that no cotangent has a part in.
    `saved` are the positions of those values among its parameters followed by its results.
    """

    def __init__(self, graph: Graph, scope: Scope, positions: Sequence[int]) -> None:
        self._scope = scope
        wrt = [graph.parameters[position] for position in positions]
        varying = influenced(graph.nodes, wrt)
        self.outputs = len(graph.results)  # the function's own
        emptied = _emptied(graph)
        self.differentiable = [n for n, y in enumerate(graph.results) if y in varying or y in emptied]
        chosen = [graph.results[n] for n in self.differentiable]
        cotangents = [ops.parameter(y.type) for y in chosen]
        needed, self._graph = closure.closed_over(cotangents, vjp(chosen, cotangents, wrt))
        self.forward = Graph(
            graph.parameters, (*graph.results, *(x for x in needed if x not in graph.parameters))
        )
        places = {value: n for n, value in enumerate((*graph.parameters, *self.forward.results))}
        places |= {value: n for n, value in enumerate(graph.parameters)}
        self.saved = [places[x] for x in needed]
        used = set(chosen)
        for node in reversed(graph.nodes):
            if not used.isdisjoint(node.outputs):
                used.update(varying.intersection(node.inputs))  # a stopped value is not among those
        self._unused = [x not in used and not emptied for x in wrt]
        self._code: dict[tuple[bool, ...], tuple[Code, list[bool]]] = {}
        self._lock = fork_safe_lock()

    def run(self, store: Store, forward: Plan, saved: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        """None is the cotangent of an unused output, and the gradient that no cotangent reaches."""
        absent = tuple([g is None for g in cotangents])
        code, unreached = self._code.get(absent) or self._compile(store, forward.code.target, absent)
        feed = {str(n): array for n, array in enumerate([*saved, *(g for g in cotangents if g is not None)])}
        if (plan := forward.followers.get(absent)) is None:
            plan = forward.followers[absent] = Plan(code, code.sizes(list(forward.sizes.values())))
            plan.bind(Call.of(feed))
        gradients = plan.run(feed)
        return [None if is_unreached else g for g, is_unreached in zip(gradients, unreached, strict=True)]

    def _compile(self, store: Store, target: str, absent: tuple[bool, ...]) -> tuple[Code, list[bool]]:
        with self._lock:
            if absent not in self._code:
                cotangents = self._graph.parameters[len(self.saved) :]
                missing = {g for g, is_absent in zip(cotangents, absent, strict=True) if is_absent}
                graph, unreached = without_cotangents(self._graph, cotangents, missing)
                unreached = [a or b for a, b in zip(unreached, self._unused, strict=True)]
                self._code[absent] = store.code(graph, self._scope, target), unreached
            return self._code[absent]
