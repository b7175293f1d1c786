"""Gradients of branches, and the lack of one for a loop that is not counted."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial, reduce

from cellfuse.errors import UnsupportedError
from cellfuse.ir import closure, ops
from cellfuse.ir.control import Cond, While
from cellfuse.ir.graph import BOOL, Graph, Node, Value, reachable
from cellfuse.ir.transforms.grad.backward import Contribution, gradients, node_rule
from cellfuse.ir.transforms.grad.cotangents import Cotangent, summing_type


@node_rule(Cond)
def cond(node: Node, gs: Sequence[Cotangent | None], wanted: Sequence[bool]) -> list[Contribution]:
    """The gradient of a branch, which takes the same side again and goes back through it."""
    predicate, *operands = node.inputs

    def branch(body: Graph) -> list[Value]:
        """Gives each wanted operand's cotangent, and then whether this branch gave it one."""
        wrt = [x for x, is_wanted in zip(body.parameters, wanted[1:], strict=True) if is_wanted]
        seeds = [(y, g) for y, g in zip(body.results, gs, strict=True) if g]
        stand_ins = {x: ops.parameter(x.type) for _, g in seeds for x in (g.dense, *g.switches)}
        inner = [
            (y, Cotangent(stand_ins[g.dense], tuple(stand_ins[x] for x in g.switches), True))
            for y, g in seeds
        ]
        found = gradients(inner, wrt)
        results = [*(dense_or_zeros(g, x) for x, g in zip(wrt, found, strict=True)), *map(presence, found)]
        given = dict(zip(body.parameters, operands, strict=True)) | {new: x for x, new in stand_ins.items()}
        images = closure.rebuild(reachable(results), given)
        return [images[x] for x in results]

    results = closure.cond(predicate, *(partial(branch, body) for body in node.op.bodies))
    half = len(results) // 2
    found = map(switched, results[:half], results[half:])
    return [next(found) if is_wanted else None for is_wanted in wanted]


def presence(g: Cotangent | None) -> Value:
    """A bool scalar: whether there is a cotangent at all, as opposed to one of zeros."""
    flags = [ops.reshape(x, ()) for x in g.switches] if g else []
    return reduce(operator.and_, flags, ops.scalar(g is not None, BOOL))


def switched(dense: Value, is_present: Value) -> Cotangent:
    """A cotangent that passes nothing back, not even a NaN, unless the flag holds."""
    return Cotangent(dense, (ops.unsqueeze(is_present, range(is_present.rank, dense.rank)),), True)


def dense_or_zeros(g: Cotangent | None, x: Value) -> Value:
    return ops.full(x.shape, 0, summing_type(x)) if g is None else ops.reshape(g.dense, x.shape)


@node_rule(While)
def while_loop(node: Node, gs: Sequence[Cotangent | None], wanted: Sequence[bool]) -> list[Contribution]:
    """Refuses: going back needs memory for every step. The importer makes a scan if it can count them."""
    raise UnsupportedError(
        f"no gradient passes through {node.origin or 'a loop'}, which stops on computed data inside "
        "another loop or a branch. Fix: give it a trip count and no condition, and hold its state with Where."
    )
