"""The reference meaning of a graph, on NumPy arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cellfuse.ir.control import Cond, Scan, While
from cellfuse.ir.graph import FLOAT64, Graph, Node, Op, is_float
from cellfuse.ir.primitives import Parameter, map_attributes
from cellfuse.ir.symbolic import Expr, Symbol, evaluate


def interpret(
    graph: Graph, arguments: Sequence[np.ndarray], sizes: Mapping[Symbol, int], *, float64: bool = False
) -> list[np.ndarray]:
    """The graph's results, which may share memory with its arguments and constants.

    With `float64`, every float is held in float64, whatever its type in the graph.
    """
    with np.errstate(all="ignore"):
        return _Interpreter(sizes, float64).run(graph, arguments)


class _Interpreter:
    def __init__(self, sizes: Mapping[Symbol, int], float64: bool) -> None:
        self.sizes, self.float64 = sizes, float64
        self.concrete_ops: dict[Node, Op] = {}

    def run(self, graph: Graph, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        arrays = {p: self.held(a, p.dtype) for p, a in zip(graph.parameters, arguments, strict=True)}
        last_use = {value: node for node in graph.nodes for value in node.inputs}
        for node in graph.nodes:
            if isinstance(node.op, Parameter):
                continue
            results = self.evaluate(node, [arrays[value] for value in node.inputs])
            arrays.update({v: self.held(r, v.dtype) for v, r in zip(node.outputs, results, strict=True)})
            for value in node.inputs:
                if last_use[value] is node and value not in graph.results:
                    arrays.pop(value, None)
        return [arrays[value] for value in graph.results]

    def held(self, array: Any, dtype: np.dtype) -> np.ndarray:
        return np.asarray(array, FLOAT64 if self.float64 and is_float(dtype) else dtype)

    def concrete(self, attribute: Any) -> Any:
        if isinstance(attribute, Expr):
            return int(evaluate(attribute, self.sizes))
        widens = self.float64 and isinstance(attribute, np.dtype) and is_float(attribute)
        return FLOAT64 if widens else attribute

    def evaluate(self, node: Node, operands: list[np.ndarray]) -> Sequence[np.ndarray]:
        if node not in self.concrete_ops:
            self.concrete_ops[node] = map_attributes(node.op, self.concrete)
        match op := self.concrete_ops[node]:
            case Scan():
                return self.scan(op, node, operands)
            case Cond():
                return self.run(op.if_true if operands[0] else op.if_false, operands[1:])
            case While():
                consts, carries = operands[: op.const_count], operands[op.const_count :]
                while carries[0]:
                    carries = self.run(op.body, consts + carries)
                return carries
        return [op.evaluate(*operands)]

    def scan(self, op: Scan, node: Node, operands: list[np.ndarray]) -> list[np.ndarray]:
        given = op.roles(operands)
        carries = list(given.carries)
        ys = [
            self.held(np.zeros(list(map(self.concrete, y.shape)), y.dtype), y.dtype)
            for y in node.outputs[len(carries) :]
        ]
        for time in range(self.concrete(op.steps))[:: -1 if op.reverse else 1]:
            results = self.run(op.body, [*given.consts, *carries, *(x[time] for x in given.xs)])
            if given.lengths is not None:
                active = time < given.lengths
                unchanged = [*carries, *(y[time] for y in ys)]
                results = [
                    np.where(active, new.T, old.T).T for new, old in zip(results, unchanged, strict=True)
                ]
            carries = results[: op.carry_count]
            for y, step in zip(ys, results[op.carry_count :], strict=True):
                y[time] = step
        return carries + ys
