"""A graph with other sizes in place of some of its symbols."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from cellfuse.ir.folding import apply, sizes
from cellfuse.ir.graph import Graph, Value, originating_from
from cellfuse.ir.primitives import Sizes, map_attributes
from cellfuse.ir.symbolic import Atom, Dim, Expr, substitute


def with_sizes(graph: Graph, known: Mapping[Atom, Dim]) -> Graph:
    """What becomes constant is folded, as if the graph had been built with those sizes."""

    def substituted(item: Any) -> Any:
        if isinstance(item, Graph):
            return with_sizes(item, known)
        return substitute(item, known) if isinstance(item, Expr) else item

    images: dict[Value, Value] = {}
    for node in dict.fromkeys([*(x.node for x in graph.parameters), *graph.nodes]):
        op = map_attributes(node.op, substituted)
        with originating_from(node.origin):
            if isinstance(op, Sizes):
                results: Any = [sizes(np.array(op.values, object).reshape(op.shape), op.dtype)]
            else:
                results = apply(op, [images[x] for x in node.inputs])
        images.update(zip(node.outputs, results, strict=True))
    return Graph(tuple(images[x] for x in graph.parameters), tuple(images[x] for x in graph.results))
