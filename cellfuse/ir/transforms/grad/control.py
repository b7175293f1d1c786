"""Gradients of branches, and the lack of one for a loop that is not counted."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from cellfuse.errors import UnsupportedError
from cellfuse.ir import closure, ops
from cellfuse.ir.control import Cond, While
from cellfuse.ir.graph import Graph, Node, Value, reachable
from cellfuse.ir.transforms.grad.backward import Contribution, gradients, node_rule
from cellfuse.ir.transforms.grad.cotangents import Cotangent, summing_type


@node_rule(Cond)
def cond(node: Node, gs: Sequence[Cotangent | None], wanted: Sequence[bool]) -> list[Contribution]:
    """Takes the same branch again, and goes back through it."""
    predicate, *operands = node.inputs

    def branch(body: Graph) -> list[Value]:
        wrt = [x for x, is_wanted in zip(body.parameters, wanted[1:], strict=True) if is_wanted]
        seeds = [
            (y, ops.parameter(g.dense.type), g.dense) for y, g in zip(body.results, gs, strict=True) if g
        ]
        found = gradients([(y, Cotangent(stand_in)) for y, stand_in, _ in seeds], wrt)
        results = [dense_or_zeros(g, x) for x, g in zip(wrt, found, strict=True)]
        given = dict(zip(body.parameters, operands, strict=True)) | {stand_in: g for _, stand_in, g in seeds}
        images = closure.rebuild(reachable(results), given)
        return [images[x] for x in results]

    results = iter(closure.cond(predicate, *(partial(branch, body) for body in node.op.bodies)))
    return [Cotangent(next(results)) if is_wanted else None for is_wanted in wanted]


def dense_or_zeros(g: Cotangent | None, x: Value) -> Value:
    return ops.full(x.shape, 0, summing_type(x)) if g is None else ops.reshape(g.dense, x.shape)


@node_rule(While)
def while_loop(node: Node, gs: Sequence[Cotangent | None], wanted: Sequence[bool]) -> list[Contribution]:
    """Going back needs memory for every step. The importer makes a scan where it can count them first."""
    raise UnsupportedError(
        f"no gradient passes through {node.origin or 'a loop'}, which stops on computed data inside "
        "another loop or a branch. Fix: give it a trip count and no condition, and hold its state with Where."
    )
