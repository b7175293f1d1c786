"""For each node that meets time: what it reads, how late it is, and how a block computes it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from cellfuse.ir import closure, ops
from cellfuse.ir import primitives as p
from cellfuse.ir.closure import Values
from cellfuse.ir.control import Scan, While
from cellfuse.ir.folding import apply, as_scalar
from cellfuse.ir.functions import identity
from cellfuse.ir.graph import Node, Value, all_nodes
from cellfuse.ir.scope import Guard
from cellfuse.ir.spacing import spacing_of
from cellfuse.ir.symbolic import Dim, product
from cellfuse.ir.transforms.along.block import ANY_TIME, Block, Read, Span, Timing, on_axis, with_size
from cellfuse.ir.transforms.along.framewise import is_framewise, resized
from cellfuse.ir.transforms.along.lengths import Lengths, NotStreamableError

_REASONS = {
    p.Reduce: "it reduces over time, so its result depends on the whole future",
    p.Dot: "it sums over time, so its result depends on the whole future",
    p.ArgSort: "it sorts over time, so its result depends on the whole future",
    p.Sizes: "it computes with the length of the input, which is not known until the end",
    While: "it is a loop over whole sequences that data stops",
}
_OTHERWISE = "it looks across time in a way that no history of a fixed length can serve"


@dataclass(frozen=True)
class Moment:
    """When a value without an axis of time is known: after `ready` hops, and once all `ends` have passed."""

    ready: int = 1
    ends: frozenset[Timing] = frozenset()


@dataclass(frozen=True)
class Rule:
    """`build` gives a node's results for a span of `timing`, from what its `reads` give."""

    timing: Timing
    reads: Sequence[Read]
    build: Callable[[Span, Values], Values]
    moment: Moment = field(default_factory=Moment)  # of the results that have no axis of time


class Rules:
    """Finds the rule of each node, operands first.

    The values in `exact` must be right once the stream has ended. `continued` are the final values of the
    carries that the model's own ports bring back.
    """

    def __init__(
        self, block: Block, exact: Collection[Value], continued: Collection[Value], shares_scales: bool
    ) -> None:
        self.shares_scales = shares_scales
        self.block, self.exact, self.continued = block, exact, continued
        self.lengths: Lengths = block.lengths
        self.timings: dict[Value, Timing] = {}
        self.moments: dict[Value, Moment] = {}

    def add(self, node: Node) -> Rule | None:
        """The node's rule, or None if it has nothing to do with time."""
        axes = [self.lengths.axis(x) for x in node.outputs]
        is_timed = self.lengths.varies(node.op) or any(x in self.timings for x in node.inputs)
        rule, moment = self._rule(node) if is_timed else None, self._moment(node.inputs)
        if rule and moment.ends and not isinstance(node.op, p.Concat):
            raise NotStreamableError("it needs a last step or a final state, which comes only at the end")
        for x, axis in zip(node.outputs, axes, strict=True):
            if rule and axis is not None:
                self.timings[x] = replace(rule.timing, axis=axis)
            else:
                self.moments[x] = rule.moment if rule else moment
        return rule

    def settled(self, timing: Timing) -> int:
        """The least delay at which no step comes before it is sure that the sequence has it."""
        return max(timing.delay, self.lengths.shortfall(timing.length))

    def plain(self, x: Value) -> Timing:
        """The timing of a sequence whose axis has to be time alone."""
        if ((timing := self.timings[x]).outer, timing.inner) != (1, 1):
            raise NotStreamableError("it works along an axis in which time has been merged with another")
        return timing

    def _moment(self, values: Iterable[Value]) -> Moment:
        moments = [self.moments[x] for x in values if x in self.moments]
        ready = max((x.ready for x in moments), default=1)
        return Moment(ready, frozenset().union(*(x.ends for x in moments)))

    def _timing(self, node: Node, reads: Sequence[Read], size: Dim | None = None) -> Timing:
        """The timing of a node whose axis is time alone: as late as the latest of its reads."""
        axis = self.lengths.axis(node.outputs[0]) or 0
        length = node.outputs[0].shape[axis] if size is None else size
        rate, delay, ready = self.lengths.growth(length), ANY_TIME, self._moment(node.inputs).ready
        if not isinstance(rate, int) or rate < 1:
            raise NotStreamableError(f"its {length} steps do not come at a fixed rate")
        for read in reads:
            own = self.timings[read.value]
            if own.rate * read.window.spread != rate * read.window.stride:
                raise NotStreamableError("its operands do not come at the rate of its result")
            delay = max(delay, read.delay(self.settled(own) if read.passes_the_end else own.delay))
            ready = max(ready, 1 if own.is_steady else own.ready)
        return Timing(axis, length, rate, delay, ready)

    def _rule(self, node: Node) -> Rule:
        op, x = node.op, node.inputs[0] if node.inputs else None
        if is_framewise(node, self.lengths):
            return self._framewise(node)
        match op:
            case p.Iota():
                return Rule(self._timing(node, []), [], lambda span, _: [self.block.steps(span)])
            case Scan() if self.lengths.varies(op.steps):
                return self._scan(node, op)
            case p.Concat(axis):
                return self._concat(node, axis)
            case p.Slice() if x not in self.timings:
                return self._table(node, op)
            case _ if x not in self.timings:
                pass
            case p.Reshape():
                return self._reshape(node)
            case p.Slice():
                return self._slice(node, op)
            case p.Pad():
                return self._pad(node, op)
            case p.Conv() | p.ReduceWindow() if all(w not in self.timings for w in node.inputs[1:]):
                return self._window(node, op)
            case p.Cumulative():
                return self._cumulative(node, op)
            case p.Gather():
                return self._gather(node, op)
        raise NotStreamableError(_REASONS.get(type(op), _OTHERWISE))

    def _is_repeated(self, x: Value) -> bool:
        """Whether a sequence is the same at every step. It then suits any way of laying out time."""
        return isinstance(x.op, p.Broadcast) and x.inputs[0] not in self.timings

    def _framewise(self, node: Node) -> Rule:
        block, lengths = self.block, self.lengths
        timed = [x for x in node.inputs if x in self.timings]
        reads = [Read(x) for x in timed if not self._is_repeated(x)]
        size = next(n for x in node.outputs + node.inputs for n in x.shape if lengths.varies(n))
        layouts = {(t.outer, t.inner) for t in (self.timings[read.value] for read in reads)}
        if len(layouts) > 1:
            raise NotStreamableError("its operands merge time with other axes in different ways")
        growth = lengths.growth(size)
        outer, inner = layouts.pop() if layouts else (1, 1 if isinstance(growth, int) else growth)
        length = self.timings[reads[0].value].length if reads and outer * inner != 1 else size // inner
        timing = self._timing(node, reads, length if reads or inner == 1 else lengths.time.expr)
        ready = max([timing.ready, *(self.timings[x].ready for x in timed if self._is_repeated(x))])
        timing = replace(timing, ready=ready, outer=outer, inner=inner)

        def build(span: Span, parts: Values) -> Values:
            count, given = outer * block.count(span) * inner, iter(parts)
            operands = [
                block.images[x]
                if x not in self.timings
                else ops.broadcast(block.images[x.inputs[0]], resized(x.shape, lengths, count))
                if self._is_repeated(x)
                else next(given)
                for x in node.inputs
            ]
            if isinstance(node.op, p.Bounded) and (inside := block.inside(span, timing.length)):
                operands = [block.masked(operands[0], timing, inside, node.op.low)]
            if isinstance(node.op, p.Gather) and node.inputs[1] in self.timings:
                operands[1:] = _in_range(operands[0], operands[1:], node.op.axis)
            return apply(resized(node.op, lengths, count), operands)

        return Rule(timing, reads, build, self._moment(node.inputs))

    def _reshape(self, node: Node) -> Rule:
        """Steps may be split or grouped, and may share an axis with what lies before or after them."""
        (x,), (y,), block = node.inputs, node.outputs, self.block
        old, axis = self.timings[x], self.lengths.axis(y)
        if axis is None:
            raise NotStreamableError(_OTHERWISE)
        before = product(x.shape[: old.axis]) * old.outer
        outer = _quotient(before, product(y.shape[:axis]))
        rate = _quotient(self.lengths.growth(y.shape[axis]), outer)
        inner = 1 if isinstance(rate, int) else _quotient(rate, old.rate)
        rate = rate if isinstance(rate, int) else old.rate
        stride, spread = (n // math.gcd(old.rate, rate) for n in (old.rate, rate))
        read = Read(x, p.Window(stride, stride, spread=spread))
        timing = self._timing(node, [read], _quotient(y.shape[axis], outer * inner))
        unit = _quotient(inner * product(y.shape[axis + 1 :]), stride)

        def build(span: Span, parts: Values) -> Values:
            count, (part,) = block.count(span), parts
            part = ops.reshape(part, (before, block.count(read.span(span)) * spread * unit))
            part = ops.slice_axis(part, 1, read.offset(span) * unit, count * stride * unit)
            return [ops.reshape(part, with_size(y.shape, axis, outer * count * inner))]

        return Rule(replace(timing, outer=outer, inner=inner), [read], build)

    def _window(self, node: Node, op: p.Conv | p.ReduceWindow) -> Rule:
        x, block = node.inputs[0], self.block
        at = self.plain(x).axis - (x.rank - len(op.windows))
        others = op.windows[:at] + op.windows[at + 1 :]
        if at < 0 or self.lengths.varies(others):
            raise NotStreamableError(_OTHERWISE)
        window = replace(op.windows[at], before=self.lengths.fixed(op.windows[at].before))
        read = Read(
            x, window, 0 if isinstance(op, p.Conv) else identity(op.function, x.dtype), self.shares_scales
        )

        def build(span: Span, parts: Values) -> Values:
            given = (block.count(read.span(span)) - 1) * window.spread + 1 - read.offset(span)
            needed = (block.count(span) - 1) * window.stride + window.reach
            own = replace(window, before=-read.offset(span), after=needed - given)
            windows = (*others[:at], own, *others[at:])
            return apply(replace(op, windows=windows), [*parts, *(block.images[w] for w in node.inputs[1:])])

        return Rule(self._timing(node, [read]), [read], build)

    def _pad(self, node: Node, op: p.Pad) -> Rule:
        x, fill = node.inputs
        axis = self.plain(x).axis
        before, after = op.padding[axis]
        others = (*op.padding[:axis], (0, 0), *op.padding[axis + 1 :])
        read = Read(x, p.Window(1, before=self.lengths.fixed(before), after=after), fill)
        timing = self._timing(node, [read])
        return Rule(timing, [read], lambda _, parts: [ops.pad(parts[0], others, self.block.images[fill])])

    def _concat(self, node: Node, axis: int) -> Rule:
        """One sequence, with a fixed number of steps before and after it."""
        block, timed = self.block, [n for n, x in enumerate(node.inputs) if x in self.timings]
        if len(timed) > 1:
            raise NotStreamableError("it puts one sequence after another, whose end is not known yet")
        front, x, back = node.inputs[: timed[0]], node.inputs[timed[0]], node.inputs[timed[0] + 1 :]
        own, ends = self.plain(x), self._moment(back).ends
        if self._moment(front).ends or any(self.lengths.varies(end.length - own.length) for end in ends):
            raise NotStreamableError("it needs a last step or a final state, which comes only at the end")
        before = self.lengths.fixed(sum(piece.shape[axis] for piece in front))
        read = Read(x, p.Window(1, before=before))
        timing = self._timing(node, [read])
        if back:
            awaited = (end.delay + self.lengths.fixed(end.length - own.length) for end in ends)
            timing = replace(timing, delay=max([self.settled(own), *awaited]) - before)

        def build(span: Span, parts: Values) -> Values:
            steps, (y,) = block.steps(span), parts
            beyond = steps - before - block.whole(own.length)
            for pieces, index, is_own in ((front, steps, steps >= before), (back, beyond, beyond < 0)):
                if pieces:
                    edge = ops.concat([block.images[piece] for piece in pieces], axis)
                    other = ops.gather(edge, _in_range(edge, [index], axis), axis)
                    number = as_scalar(pieces[0]) if len(pieces) == 1 else None
                    y = block.masked(y, timing, is_own, other if number is None else number)
            return [y]

        return Rule(timing, [read], build)

    def _table(self, node: Node, op: p.Slice) -> Rule:
        """A slice of a table by the length of the input, as of positions."""
        timing, (x,) = self._timing(node, []), node.inputs
        if self.lengths.varies(op.starts):
            raise NotStreamableError("it counts from the end of the input, which is not known yet")

        def build(span: Span, _: Values) -> Values:
            index = self.block.steps(span) * op.steps[timing.axis] + op.starts[timing.axis]
            table = _across(op, self.block.images[x], timing.axis)
            return [ops.gather(table, _in_range(table, [index], timing.axis), timing.axis)]

        return Rule(timing, [], build)

    def _slice(self, node: Node, op: p.Slice) -> Rule:
        (x,), lengths = node.inputs, self.lengths
        axis = self.plain(x).axis
        start, step, size = op.starts[axis], op.steps[axis], op.shape[axis]
        if lengths.varies((with_size(op.starts, axis, 0), with_size(op.shape, axis, 0))):
            raise NotStreamableError(_OTHERWISE)
        if not lengths.varies(size):
            return self._some_steps(x, op, axis, lengths.fixed(size))
        if lengths.growth(size) == 0:
            raise NotStreamableError("the number of steps that it takes depends on the whole length")
        if step < 0:
            raise NotStreamableError("it reverses time, so its first step is the input's last")
        read = Read(x, p.Window(1, step, before=-lengths.fixed(start)))

        def build(span: Span, parts: Values) -> Values:
            return [ops.slice_axis(_across(op, parts[0], axis), axis, 0, self.block.count(span), step)]

        return Rule(self._timing(node, [read]), [read], build)

    def _some_steps(self, x: Value, op: p.Slice, axis: int, size: int) -> Rule:
        """A few steps at the start of a sequence, or the latest few. They are kept as state."""
        block, own, start, step = self.block, self.timings[x], op.starts[axis], op.steps[axis]
        is_latest, extent = self.lengths.growth(start) != 0, (size - 1) * step
        if is_latest:
            first = self.lengths.fixed(start - own.length)
            needed = -first - min(extent, 0)
            timing = replace(
                own, delay=max(self.settled(own), own.steady_delay if own.ready > 1 else ANY_TIME)
            )
            read, moment = Read(x, p.Window(needed, before=needed - 1), 0), Moment(ends=frozenset([timing]))
        else:
            first = self.lengths.fixed(start)
            needed = first + max(extent, 0) + 1
            timing = replace(own, delay=own.steady_delay)
            read, moment = Read(x), Moment((needed - 1 + timing.delay) // own.rate + 1)
        self.lengths.guards.append(Guard(own.length - needed, ">="))

        def build(span: Span, parts: Values) -> Values:
            part, begin = _across(op, parts[0], axis), block.first(span)
            index = ops.iota(size) * step + first - block.first(read.span(span))
            if is_latest:
                seen = ops.minimum(block.whole(own.length), begin + block.count(span))
                index, is_new = index + seen, (seen > 0) & ((seen > begin) | ops.equal(block.position, 0))
            else:
                is_new = on_axis((index >= 0) & (index < block.count(span)), axis, x.rank)
            found = ops.gather(part, _in_range(part, [index], axis), axis)
            kept = block.state(found.type)
            block.following[kept] = ops.where(is_new, found, kept)
            return [block.following[kept]]

        return Rule(timing, [read], build, moment)

    def _gather(self, node: Node, op: p.Gather) -> Rule:
        """Evenly spaced steps or frames, such as those of a short-time Fourier transform."""
        (x, *indices), block = node.inputs, self.block
        at = self.plain(x).axis - op.axis
        spacing, along = spacing_of(indices[at]), self.lengths.axis(indices[at])
        if spacing is None or along is None:
            raise NotStreamableError("it picks steps by an index that does not move evenly with time")
        steps, shape = list(map(self.lengths.fixed, spacing.steps)), indices[at].shape
        if steps[along] < 1:
            raise NotStreamableError("it picks steps by an index that does not move forward with time")
        extents = [n and n * (self.lengths.fixed(shape[a]) - 1) for a, n in enumerate(steps) if a != along]
        low, high = sum(min(n, 0) for n in extents), sum(max(n, 0) for n in extents)
        window = p.Window(high - low + 1, steps[along], before=-self.lengths.fixed(spacing.start) - low)
        reads = [Read(x, window), *(Read(index) for index in indices[:at] + indices[at + 1 :])]
        for read in reads:
            self.plain(read.value)

        def build(span: Span, parts: Values) -> Values:
            own, (part, *others) = with_size(shape, along, block.count(span)), parts
            index = sum(
                (ops.coordinates(own, a) * n for a, n in enumerate(steps) if n),
                ops.scalar(-low, indices[at].dtype),
            )
            safe = _in_range(part, [*others[:at], index, *others[at:]], op.axis)
            return [ops.gather(part, [*safe[:at], index, *safe[at + 1 :]], op.axis)]

        return Rule(self._timing(node, reads), reads, build)

    def _cumulative(self, node: Node, op: p.Cumulative) -> Rule:
        (x,), block = node.inputs, self.block
        if op.reverse:
            raise NotStreamableError("it runs backwards in time, so it starts from the input's last step")
        timing = replace(self.plain(x), delay=self.timings[x].steady_delay)
        neutral = identity(op.function, x.dtype)

        def build(span: Span, parts: Values) -> Values:
            (part,), count = parts, block.count(span)
            if inside := block.inside(span, timing.length, ends=False):
                part = block.masked(part, timing, inside, neutral)
            kept, so_far = block.resumed(ops.full(with_size(x.shape, op.axis, 1), neutral, x.dtype), span)
            running = ops.cumulative(op.function, ops.concat([so_far, part], op.axis), op.axis)
            block.following[kept] = ops.slice_axis(running, op.axis, count, 1)
            return [ops.slice_axis(running, op.axis, 0 if op.exclusive else 1, count)]

        return Rule(timing, [Read(x)], build)

    def _scan(self, node: Node, op: Scan) -> Rule:
        block, given, finals = self.block, op.roles(node.inputs), node.outputs[: op.carry_count]
        if op.reverse:
            raise NotStreamableError("it runs backwards in time, so it starts from the input's last step")
        if op.ragged:
            raise NotStreamableError("it takes the lengths of whole sequences, which a stream does not have")
        if self.lengths.varies(op.body) or any(x in self.timings for x in given.consts + given.carries):
            raise NotStreamableError("each of its steps looks at the whole sequence, or at its length")
        reads = [Read(x) for x in given.xs if self.plain(x)]
        timing = self._timing(node, reads, op.steps)
        is_exact = any(x in self.exact for x in finals)
        timing = replace(timing, delay=max(timing.steady_delay, self.settled(timing) if is_exact else 0))
        may_fail = any(isinstance(x.op, p.Bounded | While | p.Gather | p.Scatter) for x in all_nodes(op.body))

        def build(span: Span, parts: Values) -> Values:
            inside = block.inside(span, timing.length, ends=is_exact or may_fail)
            consts, initial = ([block.images[x] for x in role] for role in (given.consts, given.carries))
            states = [
                (None, x) if y in self.continued else block.resumed(x, span)
                for x, y in zip(initial, finals, strict=True)
            ]

            def step(now: Values, at: Values) -> tuple[Values, Values]:
                arguments = [*consts, *now, *at[: len(parts)]]
                if inside and may_fail:
                    idle = [*now, *(ops.full(y.shape, 0, y.dtype) for y in op.body.results[len(now) :])]
                    results = closure.cond(at[-1], lambda: closure.call(op.body, arguments), lambda: idle)
                else:
                    results = closure.call(op.body, arguments)
                    if inside:
                        results[: len(now)] = (ops.where(at[-1], *x) for x in zip(results, now, strict=False))
                return results[: len(now)], results[len(now) :]

            xs = [*parts, inside] if inside else parts
            last, ys = closure.scan(step, [now for _, now in states], xs, steps=block.count(span))
            block.following |= {kept: x for (kept, _), x in zip(states, last, strict=True) if kept}
            return [*last, *ys]

        return Rule(timing, reads, build, Moment(ends=frozenset([timing])))


def _quotient(whole: Dim, part: Dim) -> Dim:
    if part == 0 or (quotient := whole // part) * part != whole:
        raise NotStreamableError(
            "it reshapes time into several axes, so its steps depend on the whole length"
        )
    return quotient


def _across(op: p.Slice, x: Value, axis: int) -> Value:
    """The slice of every axis but one."""
    for other, (start, size, step) in enumerate(zip(op.starts, op.shape, op.steps, strict=True)):
        x = x if other == axis else ops.slice_axis(x, other, start, size, step)
    return x


def _in_range(x: Value, indices: Values, axis: int) -> list[Value]:
    """Indices that are safe at the steps outside a sequence too."""
    return [ops.clamp(index, 0, size - 1) for index, size in zip(indices, x.shape[axis:], strict=False)]
