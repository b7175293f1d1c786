"""One block of a stream: which steps of each sequence it holds, and the state that it hands on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from cellfuse.ir import ops
from cellfuse.ir.counting import as_data
from cellfuse.ir.folding import as_scalar
from cellfuse.ir.graph import INT64, Operand, Shape, TensorType, Value
from cellfuse.ir.primitives import Window
from cellfuse.ir.symbolic import Dim
from cellfuse.ir.transforms.along.lengths import Lengths

ANY_TIME = -(1 << 48)  # the delay of what is known in advance, such as positions
_ENDLESS = 1 << 44  # the length of a stream that has not ended


class Span(NamedTuple):
    """Steps of a sequence, from `start` after a block's first to `end` after its last. Both may be negative.

    A block has the steps that its hops would make if nothing were late: `rate` for each.
    """

    rate: int
    start: int
    end: int

    def union(self, other: Span) -> Span:
        return Span(self.rate, min(self.start, other.start), max(self.end, other.end))


@dataclass(frozen=True)
class Timing:
    """When the steps of a sequence can be computed. Its axis has `outer * length * inner` elements.

    After `k` hops, the steps before `k * rate - delay` can, provided that `k` is at least `ready`.
    """

    axis: int
    length: Dim
    rate: int
    delay: int = ANY_TIME
    ready: int = 1
    outer: Dim = 1
    inner: Dim = 1

    @property
    def steady_delay(self) -> int:
        """The least delay at which every step comes in a block, and none is due before the stream starts."""
        return max(self.delay, (self.ready - 1) * self.rate)

    @property
    def is_steady(self) -> bool:
        """Whether each step comes in a block, so that a history which starts from zeros serves."""
        return self.delay == self.steady_delay

    @property
    def newest(self) -> Span:
        return Span(self.rate, -self.delay, -self.delay)


@dataclass(frozen=True)
class Read:
    """How a node's steps read a sequence. With a `fill`, the window's padding holds that."""

    value: Value
    window: Window = Window(1)  # noqa: RUF009 (it is frozen)
    fill: Operand | None = None
    is_strict: bool = False  # whether the fill also replaces steps outside that no result needs

    @property
    def passes_the_end(self) -> bool:
        return self.fill is not None and self.window.after != 0

    @property
    def before(self) -> int:
        assert isinstance(self.window.before, int)
        return self.window.before

    def delay(self, own: int) -> int:
        """The reader's least delay, given that of the sequence."""
        w = self.window
        if own == ANY_TIME:
            return own
        return (own * w.spread + w.reach - 1 - self.before) // w.stride

    def span(self, reader: Span) -> Span:
        w = self.window
        last = ((reader.end - 1) * w.stride + w.reach - 1 - self.before) // w.spread
        start = (reader.start * w.stride - self.before) // w.spread
        return Span(reader.rate * w.stride // w.spread, start, last + 1)

    def offset(self, reader: Span) -> int:
        """Where the reader's first window starts in what it is given, with the holes of `spread` counted."""
        return (reader.start * self.window.stride - self.before) % self.window.spread


class Block:
    """Builds the graph of one block, which has `hops` hops. All state starts from zeros.

    `position` counts the hops before it. `ending` is 0, until a flush makes it the whole length plus 1.
    """

    def __init__(self, lengths: Lengths) -> None:
        self.lengths, self.hops = lengths, lengths.time.scope.symbol("hops")
        self.size, self.is_opening = self.hops.expr, False
        self.position, self.ending = (ops.parameter(TensorType(INT64, ())) for _ in range(2))
        self.total = ops.where(self.ending > 0, self.ending - 1, _ENDLESS)
        self.images: dict[Value, Value] = {}
        self.held: dict[Value, tuple[Timing, Span]] = {}  # the steps that a sequence's image has
        self.following: dict[Value, Value] = {}  # the next value of each state

    @contextmanager
    def opening(self) -> Iterator[None]:
        """What is built inside belongs to a block of one hop before the first, and is then forgotten."""
        own = dict(vars(self))
        self.size, self.position, self.total = 1, ops.scalar(-1, INT64), ops.scalar(_ENDLESS, INT64)
        self.images, self.held, self.is_opening = dict(self.images), {}, True
        yield
        vars(self).update(own)

    def zeros(self, value: Value, timing: Timing, count: Dim) -> Value:
        """That many steps of zeros, like those of a sequence."""
        return ops.full(
            with_size(value.shape, timing.axis, timing.outer * count * timing.inner), 0, value.dtype
        )

    def count(self, span: Span) -> Dim:
        return self.size * span.rate + span.end - span.start

    def first(self, span: Span) -> Value:
        """The number of the span's first step in the whole sequence."""
        return self.position * span.rate + span.start

    def steps(self, span: Span) -> Value:
        return ops.iota(self.count(span)) + self.first(span)

    def whole(self, length: Dim) -> Value:
        """A sequence's length, which is beyond every step until the stream ends."""
        return as_data(length, self.lengths.time, self.total)

    def state(self, type_: TensorType) -> Value:
        """A new state. The caller sets its `following`."""
        return ops.parameter(type_)

    def latched(self, x: Value) -> Value:
        """What `x` was in the first block."""
        kept = self.state(x.type)
        self.following[kept] = ops.where(ops.equal(self.position, 0), x, kept)
        return self.following[kept]

    def resumed(self, initial: Value, span: Span) -> tuple[Value, Value]:
        """A new state, and its value in this block, which is `initial` until step 0 has passed."""
        kept = self.state(initial.type)
        return kept, kept if is_zero(initial) else ops.where(self.first(span) > 0, kept, initial)

    def hold(
        self,
        value: Value,
        image: Value,
        timing: Timing,
        span: Span,
        wanted: Span,
        opened: Sequence[Value] | None = None,
    ) -> None:
        """Records the steps of a sequence in `span`. A history adds the earlier ones that are `wanted`.

        If that does not start from zeros, `opened` has its state and its value in this block.
        """
        if (past := span.start - wanted.start) > 0:
            kept, history = opened or [self.state(self.zeros(value, timing, past).type)] * 2
            count, axis = self.count(span), _axis(timing)
            joined = ops.concat([_unfolded(history, timing, past), _unfolded(image, timing, count)], axis)
            self.following[kept] = _folded(ops.slice_axis(joined, axis, count, past), timing)
            image, span = _folded(joined, timing), span._replace(start=wanted.start)
        self.images[value], self.held[value] = image, (timing, span)

    def read(self, read: Read, reader: Span) -> Value:
        (timing, held), span = self.held[read.value], read.span(reader)
        x = _unfolded(self.images[read.value], timing, self.count(held))
        x = _folded(ops.slice_axis(x, _axis(timing), span.start - held.start, self.count(span)), timing)
        if read.fill is None:
            return x
        fill = ops.scalar(self.images[read.fill] if isinstance(read.fill, Value) else read.fill, x.dtype)
        # Without a delay, all that lies before step 0 is the history's first zeros.
        is_clean = timing.is_steady and timing.delay == 0 and is_zero(fill)
        starts = (read.before > 0 or read.is_strict) and not is_clean
        inside = self.inside(span, timing.length, starts, read.passes_the_end or read.is_strict)
        return x if inside is None else self.masked(x, timing, inside, fill)

    def inside(self, span: Span, length: Dim, starts: bool = True, ends: bool = True) -> Value | None:
        """Which steps lie in the sequence, as far as its start or its end is of concern."""
        steps = self.steps(span)
        begun = steps >= 0 if starts and (span.start < 0 or self.is_opening) else None
        if not ends:
            return begun
        return steps < self.whole(length) if begun is None else begun & (steps < self.whole(length))

    def masked(self, x: Value, timing: Timing, kept: Value, other: Operand) -> Value:
        """`x` at the steps that are `kept`, and `other` at the rest."""
        x = _unfolded(x, timing, kept.shape[0])
        return _folded(ops.where(on_axis(kept, _axis(timing), x.rank), x, other), timing)


def is_zero(x: Value) -> bool:
    return (number := as_scalar(x)) is not None and not any(number.tobytes())


def with_size(shape: Sequence[Dim], axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def on_axis(line: Value, axis: int, rank: int) -> Value:
    return ops.reshape(line, with_size([1] * rank, axis, line.shape[0]))


def _axis(timing: Timing) -> int:
    """The axis of time alone, in an unfolded value."""
    return timing.axis + ((timing.outer, timing.inner) != (1, 1))


def _unfolded(x: Value, timing: Timing, count: Dim) -> Value:
    """Gives time an axis of its own, if it shares one."""
    if _axis(timing) == (axis := timing.axis):
        return x
    return ops.reshape(x, (*x.shape[:axis], timing.outer, count, timing.inner, *x.shape[axis + 1 :]))


def _folded(x: Value, timing: Timing) -> Value:
    if _axis(timing) == (axis := timing.axis):
        return x
    outer, count, inner = x.shape[axis : axis + 3]
    return ops.reshape(x, (*x.shape[:axis], outer * count * inner, *x.shape[axis + 3 :]))
