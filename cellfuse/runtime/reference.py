"""The `numpy` target: the interpreter, on the graph just as the frontend made it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cellfuse.base.memory_report import MemoryReport
from cellfuse.codegen.arena import Arena, Block
from cellfuse.ir.graph import FLOAT64, Graph, Value, all_nodes, is_float
from cellfuse.ir.interpreter import interpret
from cellfuse.ir.primitives import Const, Parameter, ScaleGradient, View
from cellfuse.runtime.capacity import room_for
from cellfuse.runtime.executable import Executable, Into, Sizes


class ReferenceExecutable(Executable):
    """It has no arena. What it reports as one is the most that its arrays hold at once."""

    def __init__(self, graph: Graph, float64: bool) -> None:
        self.graph, self.float64 = graph, float64
        results = tuple(self._block(value, 0) for value in graph.results)
        self.arrays = Arena(tuple(self._blocks(graph)), results, 1)

    def run(self, arguments: Sequence[Any], sizes: Sizes, into: Into = None) -> list[Any]:
        needed = self.arrays.most_live(sizes) + self.arrays.output_bytes(sizes)
        with room_for(needed, partial(self.memory, sizes)):
            results = interpret(self.graph, arguments, sizes, float64=self.float64)
            for position, array in (into or {}).items():
                array[...] = results[position]
            return [into[n] if into and n in into else np.array(x, order="C") for n, x in enumerate(results)]

    def memory(self, sizes: Sizes) -> MemoryReport:
        weights = {node.op for node in all_nodes(self.graph) if isinstance(node.op, Const)}
        return self.arrays.report(sizes, self.arrays.most_live(sizes), sum(x.array.nbytes for x in weights))

    def _block(self, value: Value, time: int) -> Block:
        dtype = FLOAT64 if self.float64 and is_float(value.dtype) else value.dtype
        return Block(value.size * dtype.itemsize, time, time, value.node.origin, dtype.name)

    def _blocks(self, graph: Graph) -> list[Block]:
        """All the arrays of a body count as live while its node runs."""
        owners: dict[Value, Value] = {}
        blocks: dict[Value, Block] = {}
        inner: list[Block] = []
        for time, node in enumerate(graph.nodes):
            if isinstance(node.op, View | ScaleGradient):
                owners[node.outputs[0]] = owners.get(node.inputs[0], node.inputs[0])
            elif not isinstance(node.op, Parameter | Const):
                blocks |= {value: self._block(value, time) for value in node.outputs}
            inner += [
                replace(x, first=time, last=time) for body in node.op.bodies for x in self._blocks(body)
            ]
        for time, used in enumerate([*(node.inputs for node in graph.nodes), graph.results]):
            for owner in {owners.get(value, value) for value in used} & blocks.keys():
                blocks[owner] = replace(blocks[owner], last=time)
        return [*blocks.values(), *inner]
