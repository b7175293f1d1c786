"""The `numpy` target: the interpreter, on the graph just as the frontend made it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cellfuse.ir.graph import Graph
from cellfuse.ir.interpreter import interpret
from cellfuse.runtime.executable import Executable, Sizes


class ReferenceExecutable(Executable):
    def __init__(self, graph: Graph, float64: bool) -> None:
        self.graph, self.float64 = graph, float64

    def run(self, arguments: Sequence[Any], sizes: Sizes) -> list[Any]:
        results = interpret(self.graph, arguments, sizes, float64=self.float64)
        return [np.array(result, order="C") for result in results]
