"""Marks the products whose operands a GPU's tensor cores may round to float16."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from cellfuse.codegen.cpu.precision import bears
from cellfuse.codegen.cpu.words import Product
from cellfuse.codegen.cuda import large_products
from cellfuse.codegen.cuda.sizing import likely
from cellfuse.ir import primitives as p
from cellfuse.ir.control import Scan
from cellfuse.ir.graph import BFLOAT16, FLOAT32, HALVES, Graph, Node, Value
from cellfuse.ir.narrow import ROUNDABLE
from cellfuse.ir.passes.loops import Loop
from cellfuse.ir.passes.rewriting import Image, replace_nodes
from cellfuse.ir.passes.step_functions import cast_to_integers
from cellfuse.ir.walks import reached_from

_LEAST_WEIGHTS = 1 << 12  # of a product in a loop


@dataclass(frozen=True)
class MarkRoundable:
    """The pass. Without a precision, it takes only products that the model itself gives half precision."""

    precision: str | None

    def __call__(self, graph: Graph) -> Graph:
        return self._marked(graph, None, (), False)

    def _marked(
        self, graph: Graph, steady: Collection[Value] | None, halves: Collection[Value], ends_in_half: bool
    ) -> Graph:
        """For a loop's body, `steady` are the invariants, and `halves` the parameters that hold halves."""
        seen_wide = reached_from(graph.results, lambda x: () if x.dtype in HALVES else x.inputs)
        exact = cast_to_integers(graph)

        def permits(each: Product) -> bool:
            if self.precision:
                # bfloat16 has the same range as scaled float16.
                return each.result not in exact and bears(each.w, BFLOAT16)
            is_of_halves = each.result not in seen_wide and _is_half(each.x.value, halves)
            return (ends_in_half or is_of_halves) and _is_half(each.w.value, halves)

        def rebuilt(node: Node, image: Image) -> Mapping[Value, Value] | None:
            op, inputs = node.op, list(map(image, node.inputs))
            if isinstance(op, Scan):
                loop = Loop(node)
                given = [inner for inner, outer in (loop.consts | loop.xs).items() if _is_half(outer, halves)]
                body = self._marked(op.body, loop.invariants(), given, seen_wide.isdisjoint(node.outputs))
                if body is not op.body:
                    return dict(zip(node.outputs, Node(op.with_bodies([body]), inputs).outputs, strict=True))
            elif isinstance(op, p.Dot | p.Conv) and node.outputs[0].dtype == FLOAT32:
                left, right = (isinstance(x.op, p.Const) + (x in (steady or ())) for x in node.inputs)
                each = Product.of(node.outputs[0], left > right)
                if each and _is_large(each, steady) and permits(each):
                    return {each.result: each.over(ROUNDABLE, image(each.x.value), image(each.w.value))}
            return None

        return replace_nodes(graph, rebuilt)


def _is_large(each: Product, steady: Collection[Value] | None) -> bool:
    """Whether some kernel on tensor cores could take it."""
    if steady is None:
        return likely(each.result.size) * each.depth >= large_products.MIN_WORK
    w = each.w.value
    return (w in steady or isinstance(w.op, p.Const)) and likely(w.size) >= _LEAST_WEIGHTS


def _is_half(value: Value, halves: Collection[Value]) -> bool:
    """Whether this float32 value holds only numbers of float16 or bfloat16."""
    match value:
        case Value(p.Const(array)):
            with np.errstate(over="ignore"):
                return any((array.astype(dtype) == array).all() for dtype in HALVES)
        case Value(p.Cast(), [x]):
            return x.dtype in HALVES
        case Value(p.View() | p.Concat() | p.Pad(), operands):
            return all(_is_half(x, halves) for x in operands)
        case Value(p.Gather(), [table, *_]):
            return _is_half(table, halves)
    return value in halves
