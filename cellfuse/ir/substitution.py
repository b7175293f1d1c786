"""A graph with other sizes in place of some of its symbols."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from cellfuse.ir.folding import apply, sizes
from cellfuse.ir.graph import Graph, Op, TensorType, Value, originating_from
from cellfuse.ir.primitives import Sizes, Window
from cellfuse.ir.symbolic import Atom, Dim, Expr, substitute


def with_sizes(graph: Graph, known: Mapping[Atom, Dim]) -> Graph:
    """What becomes constant is folded, as if the graph had been built with those sizes."""
    images: dict[Value, Value] = {}
    for node in dict.fromkeys([*(x.node for x in graph.parameters), *graph.nodes]):
        op = _substituted(node.op, known)
        with originating_from(node.origin):
            if isinstance(op, Sizes):
                results: Any = [sizes(np.array(op.values, object).reshape(op.shape), op.dtype)]
            else:
                results = apply(op, [images[x] for x in node.inputs])
        images.update(zip(node.outputs, results, strict=True))
    return Graph(tuple(images[x] for x in graph.parameters), tuple(images[x] for x in graph.results))


def _substituted(item: Any, known: Mapping[Atom, Dim]) -> Any:
    if isinstance(item, Expr):
        return substitute(item, known)
    if isinstance(item, Graph):
        return with_sizes(item, known)
    if isinstance(item, tuple):
        return tuple(_substituted(part, known) for part in item)
    if isinstance(item, Op | Window | TensorType):
        record: Any = item
        return replace(
            record, **{x.name: _substituted(getattr(record, x.name), known) for x in fields(record)}
        )
    return item
