"""A loop that steps several layers, as a one-frame export does, becomes a loop for each layer.

Each then has only its own recurrent weights to keep close, and the next layer's input product can be hoisted.
"""

from __future__ import annotations

from collections.abc import Sequence

from cellfuse.ir import closure, ops
from cellfuse.ir import primitives as p
from cellfuse.ir.closure import Values
from cellfuse.ir.control import Scan
from cellfuse.ir.graph import Value, reachable
from cellfuse.ir.passes.hoisting import independent, is_chunked
from cellfuse.ir.passes.loops import Loop
from cellfuse.ir.passes.rewriting import Replacement, Uses, rule
from cellfuse.ir.passes.views import like_view
from cellfuse.ir.walks import reached_from

MAX_JOINING_OPS = 200  # in one carry's layout

_REARRANGING = p.Reshape | p.Transpose


def _parts(state: Value) -> list[Value]:
    """The values that concats, reshapes and transposes put together, in order, or else the state alone.

    A sliding window stays whole: its parts are old state that has only moved.
    """
    parts, pending = [], [state]
    for _ in range(MAX_JOINING_OPS):
        value = pending.pop()
        if isinstance(value.op, _REARRANGING | p.Concat):
            pending += reversed(value.inputs)
        else:
            parts.append(value)
        if not pending:
            is_joined = len(parts) > 1 and not any(isinstance(x.op, p.View | p.Parameter) for x in parts)
            return parts if is_joined else [state]
    return [state]


def _split(layout: Value, like: Value) -> list[Value]:
    """The parts of a value that is laid out as `layout` is."""
    match layout.op:
        case p.Concat(axis):
            pieces = ops.split(like, [x.shape[axis] for x in layout.inputs], axis)
            return [part for x, piece in zip(layout.inputs, pieces, strict=True) for part in _split(x, piece)]
        case p.Reshape():
            return _split(layout.inputs[0], ops.reshape(like, layout.inputs[0].shape))
        case p.Transpose(order):
            return _split(
                layout.inputs[0], ops.transpose(like, sorted(range(like.rank), key=order.__getitem__))
            )
    return [like]


def _join(layout: Value, parts: list[Value]) -> Value:
    """The inverse of `_split`. Takes what it needs from the front of `parts`."""
    if isinstance(layout.op, p.Concat):
        return ops.concat([_join(x, parts) for x in layout.inputs], layout.op.axis)
    if isinstance(layout.op, _REARRANGING):
        return like_view(layout, _join(layout.inputs[0], parts), layout.shape)
    return parts.pop(0)


@rule(Scan)
def split_state(value: Value, uses: Uses) -> Replacement:
    """A carry that is joined from parts after every step becomes a carry for each part."""
    loop = Loop(value.node)
    layouts = {old: new for old, new in loop.next.items() if len(_parts(new)) > 1}
    if loop.op.ragged or not layouts:
        return None

    def in_parts(states: Sequence[Value]) -> list[Value]:
        pairs = zip(loop.carries, states, strict=True)
        return [part for old, x in pairs for part in (_split(layouts[old], x) if old in layouts else [x])]

    def joined(parts: Sequence[Value]) -> list[Value]:
        rest = list(parts)
        return [_join(layouts[old], rest) if old in layouts else rest.pop(0) for old in loop.carries]

    def step(now: Values, at: Values) -> tuple[Values, Values]:
        given = dict(zip(loop.op.body.parameters, [*loop.consts.values(), *joined(now), *at], strict=True))
        images = closure.rebuild(loop.op.body.nodes, given)
        parts = [x for new in loop.next.values() for x in _parts(new)]
        return [images[x] for x in parts], [images[y] for y in loop.ys]

    initial, xs = in_parts(list(loop.carries.values())), list(loop.xs.values())
    finals, ys = closure.scan(step, initial, xs, steps=loop.op.steps, reverse=loop.op.reverse)
    return [*joined(finals), *ys]


@rule(Scan)
def split_layers(value: Value, uses: Uses) -> Replacement:
    """Splits a loop in two, first the carries that need no others, if a product can then be hoisted."""
    loop = Loop(value.node)
    if loop.op.steps == 1 or loop.op.ragged:
        return None
    reads = {old: loop.carries.keys() & loop.frontier([new], ())[1] for old, new in loop.next.items()}
    for first in sorted((reached_from([carry], reads.__getitem__) for carry in loop.carries), key=len):
        rest = {old: x for old, x in loop.carries.items() if old not in first}
        early = {x for node in reachable(loop.next[old] for old in first) for x in node.outputs} | first
        early -= loop.invariants()
        later, _ = loop.frontier([loop.next[old] for old in rest], early)
        if any(isinstance(x.op, p.Dot | p.Conv) for x in independent(loop, {*early, *loop.xs}, later)):
            _, read = loop.frontier([*(loop.next[old] for old in rest), *loop.ys], early)
            passed = [x for x in read if x in early and x not in loop.xs]
            if is_chunked(loop, passed):
                continue
            finals, stacked = loop.rebuilt(
                carries={x: loop.carries[x] for x in loop.carries if x in first}, ys=passed
            )
            others, ys = loop.rebuilt(carries=rest, xs=loop.xs | dict(zip(passed, stacked, strict=True)))
            return [*((finals | others)[old] for old in loop.carries), *ys]
    return None
