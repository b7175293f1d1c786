"""The gradient of a scan whose states would be large, which computes them again instead of storing them.

The steps are cut into chunks of about the square root of their number. Only the state before each chunk is
kept, as a checkpoint. Going back, each chunk is run again from its checkpoint, and differentiated as a short
scan. The steps that are left over come last, so they get the cotangents of the final carries.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from cellfuse.ir import closure, ops, scope
from cellfuse.ir import primitives as p
from cellfuse.ir.closure import Values
from cellfuse.ir.destination import is_for_gpu
from cellfuse.ir.graph import INT64, Graph, Node, Value
from cellfuse.ir.passes.hoisting import HUGE_STACK
from cellfuse.ir.passes.loops import Loop
from cellfuse.ir.symbolic import Dim, total
from cellfuse.ir.transforms.grad.backward import Contribution
from cellfuse.ir.transforms.grad.control import dense_or_zeros
from cellfuse.ir.transforms.grad.cotangents import Cotangent

# The bytes of all steps' states from which they are computed again. Pointwise steps then get quicker, since
# a chunk stays in the cache. Products with weights cost time, so those wait until memory matters.
MIN_BYTES, MIN_BYTES_WITH_WEIGHTS = 16 << 20, HUGE_STACK
MIN_BYTES_ON_GPU = 1 << 30  # where one long loop has schedules that a loop over chunks lacks
MIN_RATIO = 4  # of a state to what a step reads and gives
MIN_CHUNK = 4  # steps

Cotangents = Sequence["Cotangent | None"]
UsedSteps = Mapping[Value, Value]  # for some carries, a mask of the steps whose new carry is used


def _bytes(values: Collection[Value]) -> Dim:
    return total(x.size * x.dtype.itemsize for x in values)


def chunk_length(loop: Loop, ys: Collection[Value]) -> int | None:
    """The steps between checkpoints, or None to store every state. `ys` are those that have cotangents."""
    invariant, steps, state = loop.invariants(), loop.op.steps, _bytes(loop.carries)
    if scope.estimate(state) < MIN_RATIO * scope.estimate(_bytes([*loop.xs, *ys])):
        return None
    products = (node for node in loop.op.body.nodes if isinstance(node.op, p.Dot | p.Conv))
    has_weights = any(sum(x in invariant for x in node.inputs) == 1 for node in products)
    least = MIN_BYTES_ON_GPU if is_for_gpu.get() else MIN_BYTES_WITH_WEIGHTS if has_weights else MIN_BYTES
    if not scope.favours(steps * state, least) or not scope.favours(steps, MIN_CHUNK**2):
        return None
    length = MIN_CHUNK
    while scope.favours(steps, (2 * length) ** 2 + 1):
        length *= 2
    return length if scope.at_least(steps, length + 1) else None


class _Chunks:
    """A scan's steps, as `count` chunks of `length` and a rest of at least one step."""

    def __init__(self, loop: Loop, length: int) -> None:
        self.loop, self.length, op = loop, length, loop.op
        self.count, self.rest = (op.steps - 1) // length, (op.steps - 1) % length + 1
        self.start: Dim = self.rest if op.reverse else 0
        self.rest_start: Dim = 0 if op.reverse else self.count * length
        self.sequences = [ops.iota(self.count) * length + self.start, *map(self.chunks_of, loop.xs.values())]

    def chunks_of(self, x: Value) -> Value:
        steps = ops.slice_axis(x, 0, self.start, self.count * self.length)
        return ops.reshape(steps, (self.count, self.length, *x.shape[1:]))

    def rest_of(self, x: Value) -> Value:
        return ops.slice_axis(x, 0, self.rest_start, self.rest)

    def joined(self, chunks: Value, rest: Value) -> Value:
        pieces = [ops.reshape(chunks, (self.count * self.length, *rest.shape[1:])), rest]
        whole = ops.concat(pieces[::-1] if self.loop.op.reverse else pieces, 0)
        return ops.reshape(whole, (self.loop.op.steps, *rest.shape[1:]))

    def scan(self, steps: Dim, carries: Values, start: Value, *xs: Value, has_ys: bool = True) -> Node:
        """The loop over some of its steps."""
        loop, body = self.loop, self.loop.op.body
        lengths = [ops.clamp(loop.lengths - start, 0, steps)] if loop.lengths else []
        op = replace(
            loop.op, steps=steps, body=body if has_ys else Graph(body.parameters, (*loop.next.values(),))
        )
        return Node(op, [*loop.consts.values(), *carries, *xs, *lengths])

    def checkpoints(self) -> tuple[Values, Values]:
        """The carries before the rest, and those before each chunk."""

        def step(carries: Values, xs: Values) -> tuple[Values, Values]:
            return self.scan(self.length, carries, *xs, has_ys=False).outputs, carries

        carries = list(self.loop.carries.values())
        return closure.scan(step, carries, self.sequences, reverse=self.loop.op.reverse)


def from_checkpoints(
    loop: Loop,
    length: int,
    gs: Cotangents,
    active: Collection[Value],
    is_used: UsedSteps,
    storing: Callable[[Node, Cotangents, Sequence[bool], UsedSteps], Sequence[Contribution]],
) -> dict[Value, Cotangent | None]:
    """The cotangents of the `active` parameters' operands. `storing` is the rule for a chunk."""
    op, chunks, parameters = loop.op, _Chunks(loop, length), loop.op.body.parameters
    wanted = [*(x in active for x in parameters), *[False] * op.ragged]
    incoming = [*(g.dense for g in gs[op.carry_count :] if g), *is_used.values()]

    def going_back(node: Node, finals: Cotangents, own_incoming: Values) -> dict[Value, Cotangent]:
        given = iter(own_incoming)
        ys = [g and Cotangent(next(given)) for g in gs[op.carry_count :]]
        found = storing(node, [*finals, *ys], wanted, dict(zip(is_used, given, strict=True)))
        return {x: g for x, g in zip(parameters, found, strict=False) if isinstance(g, Cotangent)}

    before_rest, checkpoints = chunks.checkpoints()
    rest_start = ops.scalar(chunks.rest_start, INT64)
    rest = chunks.scan(chunks.rest, before_rest, rest_start, *map(chunks.rest_of, loop.xs.values()))
    in_rest = going_back(rest, gs[: op.carry_count], list(map(chunks.rest_of, incoming)))
    carried = [x for x in (*loop.carries, *loop.consts) if x in active]
    in_chunk: dict[Value, Cotangent] = {}
    stacked: dict[Value, list[Value]] = {}  # each sequence's cotangent, and then its masks

    def step(carries: Values, xs: Values) -> tuple[Values, Values]:
        now, end = dict(zip(carried, carries, strict=True)), len(xs) - len(incoming)
        chunk = chunks.scan(length, xs[: op.carry_count], *xs[op.carry_count : end])
        in_chunk.update(
            going_back(chunk, [Cotangent(now[x]) if x in now else None for x in loop.carries], xs[end:])
        )
        stacked.update({x: _parts(in_chunk.get(x), x, length) for x in loop.xs if x in active})
        own = {x: dense_or_zeros(in_chunk.get(x), x) for x in carried}
        following = [own[x] + now[x] if x in loop.consts else own[x] for x in carried]
        return following, [part for parts in stacked.values() for part in parts]

    initial = [dense_or_zeros(in_rest.get(x), x) for x in carried]
    sequences = [*checkpoints, *chunks.sequences, *map(chunks.chunks_of, incoming)]
    finals, stacks = closure.scan(step, initial, sequences, reverse=not op.reverse)
    found = dict(zip(carried, map(Cotangent, finals), strict=True))
    for x, parts in stacked.items():
        pairs = zip(stacks[: len(parts)], _parts(in_rest.get(x), x, chunks.rest), strict=False)
        dense, *masks = (chunks.joined(a, b) for a, b in pairs if a.shape[2:] == b.shape[1:])
        found[x], stacks = Cotangent(dense, tuple(masks), True), stacks[len(parts) :]
    return {x: g for x, g in found.items() if x in in_chunk or x in in_rest}


def _parts(g: Cotangent | None, x: Value, steps: Dim) -> list[Value]:
    """The cotangent of some steps of a sequence, and the masks that keep padding out of earlier layers."""
    dense = (
        ops.reshape(g.dense, (steps, *x.shape))
        if g
        else ops.broadcast(dense_or_zeros(g, x), (steps, *x.shape))
    )
    return [dense, *(ops.broadcast(mask, (steps, *mask.shape[1:])) for mask in (g.line_masks if g else ()))]
