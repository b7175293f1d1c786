"""The one fusion pass: decides which values are stored, where, and by which kernel.

It walks a graph from its results backwards, so that every use of a value is known when its turn comes.
A value is computed inside the kernels that read it if that repeats no work. Otherwise it is stored: by
its first reader if that visits each element once, or else by a kernel of its own. The place in which a
value is wanted (an output, a piece of a concat, a step of a scan's result) is handed back through
reshapes and transposes to the kernel that computes it, so none of those copies anything.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from cellfuse.codegen import elements, layout
from cellfuse.codegen.elements import FOLDS
from cellfuse.codegen.kernels import Step
from cellfuse.codegen.layout import Place
from cellfuse.codegen.scalars import Buffer, Conditions, Load, Scalar
from cellfuse.codegen.tangles import Tangles
from cellfuse.ir import ops
from cellfuse.ir import primitives as p
from cellfuse.ir.graph import Node, Shape, Value, reachable
from cellfuse.ir.positions import Position, any_position, is_tangled, reshaped, source_position
from cellfuse.ir.scope import estimate
from cellfuse.ir.symbolic import Binary, Dim, Var, atoms_of, bounds, flatten, product

MAX_FOLDS = 8  # in one kernel: each needs its own accumulators
MAX_DEPTH = 48  # of one scalar expression
MAX_PLACES = 16  # that a concat hands back to each of its pieces
MAX_MOVES = 64  # views and concats that a place is handed back through
LARGE_SIZE = 10_000  # stands in for symbolic sizes when amounts of work are compared

FREE = (p.Const, p.Iota, p.Sizes)  # known from the position alone
ONE_TO_ONE = (p.Elementwise, p.Cast, p.Bounded, p.Reshape, p.Transpose)


@dataclass(frozen=True)
class Policy:
    """What a target asks of the fusion."""

    channels_last: bool = False
    stands_alone: Callable[[Value], bool] = lambda value: False  # outside loops: for a library to compute


@dataclass(eq=False)
class Block:
    """The top level of a program, or the inside of a loop or branch."""

    nodes: set[Node] = field(default_factory=set)
    in_loop: bool = False
    steps: list[Group | Callable[[], Step]] = field(default_factory=list)  # last first
    buffers: list[Buffer] = field(default_factory=list)


@dataclass(eq=False)
class Group:
    """The makings of one kernel: values to store, each at a position written in `axes`."""

    block: Block
    axes: tuple[Var, ...]
    number: int  # higher numbers run earlier
    stores: list[tuple[Value, Position, Sequence[Place]]] = field(default_factory=list)
    fold_axes: dict[tuple[Dim, ...], tuple[Var, ...]] = field(default_factory=dict)
    folds: int = 0

    @property
    def position(self) -> Position:
        return tuple(axis.expr for axis in self.axes)

    def axes_for(self, extents: tuple[Dim, ...]) -> tuple[Var, ...]:
        """Folds of equal extents share their axes, and so can share a loop."""
        if extents not in self.fold_axes:
            self.fold_axes[extents] = tuple(Var(f"k{n}", extent) for n, extent in enumerate(extents))
        return self.fold_axes[extents]


@dataclass(frozen=True)
class Read:
    group: Group
    at: Position
    count: Dim  # how often it happens in one run of the kernel
    depth: int = 0
    one_to_one: bool = False  # the kernel's points and the value's elements pair off
    in_fold: bool = False  # or at a position that data picks: no place for a fold either
    from_memory: bool = False  # it is masked


class Fusion:
    def __init__(self, policy: Policy, lower_other: Callable[[Node, Block], None]) -> None:
        self.policy, self.lower_other = policy, lower_other
        self.reads: dict[Value, dict[tuple[Group, Position, bool], Read]] = defaultdict(dict)
        self.wanted_in: dict[Value, list[Place]] = defaultdict(list)
        self.source: dict[Value, Place] = {}  # where other kernels load a stored value
        self.home: dict[Value, Group] = {}  # the kernel that stores it
        self.channel_axis: dict[Value, int] = {}
        self.users: Counter[Value] = Counter()
        self.stand_ins: dict[Value, Buffer] = {}
        self.pinned: dict[Value, Place] = {}  # made by editing the version that is in that place already
        self.stored_early: set[Value] = set()  # never put off, as what they read is then overwritten
        self.read_back: set[Value] = set()  # scatters that a gather reads just where they wrote
        self.tangles = Tangles()
        self.step_count = 0

    def fill(
        self,
        block: Block,
        results: Sequence[tuple[Value, Sequence[Place]]],
        after: int = -1,
        order: Sequence[Node] | None = None,
    ) -> None:
        """Plans the steps that put the results in their places. Nodes up to `after` lie outside."""
        nodes = order or reachable([value for value, _ in results], after)
        block.nodes.update(nodes)
        self.tangles.add(nodes)
        self.users.update(x for node in nodes for x in set(node.inputs))
        self.read_back.update(node.inputs[0] for node in nodes if _reads_back(node))
        if self.policy.channels_last:
            self.channel_axis |= layout.channel_axes(nodes)
        for value, places in results:
            self.store(value, places, block)
        for node in reversed(nodes):
            if not any(self.reads[x] or self.wanted_in[x] or x in self.pinned for x in node.outputs):
                continue
            if isinstance(node.op, p.Concat):
                self._concat(node.op, node.outputs[0], block)
            elif isinstance(node.op, p.View):
                self._copy(node.outputs[0], block)
            elif isinstance(node.op, (p.Elementwise, p.Cast, p.Bounded, p.Gather, p.Pad, *FOLDS)):
                self._compute(node.outputs[0], block)
            else:
                self.lower_other(node, block)

    def store(self, value: Value, places: Sequence[Place], block: Block) -> None:
        """Asks for `value` to be written to `places`: by its own kernel if possible, or else by a copy."""
        if value.size == 0 or not places:
            return
        root, moved = value, list(places)
        while isinstance(root.op, p.Reshape | p.Transpose) and self.tangles.sees_through(root):
            moved = [place.through(_into_view(root)) for place in moved]
            (root,) = root.inputs
        if root.node in block.nodes and not isinstance(root.op, (p.View, p.Parameter, *FREE)):
            self.wanted_in[root] += moved
        else:
            group = self.new_group(value.shape, block)
            group.stores.append((value, group.position, places))
            self.note(value, Read(group, group.position, value.size))

    def new_group(self, shape: Shape, block: Block, listed: bool = True) -> Group:
        self.step_count += 1
        group = Group(block, tuple(Var(f"i{n}", size) for n, size in enumerate(shape)), self.step_count)
        if listed:
            block.steps.append(group)
        return group

    def temporary(self, value: Value, block: Block, innermost: int | None = None) -> Place:
        block.buffers.append(Buffer("temporary", value.dtype, value.size, origin=value.node.origin))
        return layout.dense(block.buffers[-1], value.shape, innermost)

    def places_of(self, value: Value, block: Block, readable: bool = False) -> list[Place]:
        """Everywhere that a stored value must go, with a place to load it from if anything reads it."""
        places = self.wanted_in[value]
        if readable or any(read.group is not self.home.get(value) for read in self.reads[value].values()):
            axis = self.channel_axis.get(value, layout.last_axis(value.shape))
            good = (x for x in places if x.readable and x.is_contiguous(value.shape, axis))
            if (source := next(good, None)) is None:
                source = self.temporary(value, block, axis)
                places.insert(0, source)
            self.source[value] = source
        return places

    def note(self, value: Value, read: Read) -> None:
        """Records a read, of the value behind any views."""
        while value.size != 0 and self.tangles.sees_through(value):
            at, one_to_one = source_position(value, read.at), isinstance(value.op, ONE_TO_ONE)
            (value,), read = value.inputs, replace(read, at=at, one_to_one=read.one_to_one and one_to_one)
        if value.size != 0 and not isinstance(value.op, (p.Parameter, *FREE)):
            key = (read.group, read.at, read.from_memory)
            known = self.reads[value].get(key)
            if known is None or read.in_fold or (read.depth > known.depth and not known.in_fold):
                self.reads[value][key] = read

    def _concat(self, op: p.Concat, value: Value, block: Block) -> None:
        places, is_read = self.places_of(value, block), bool(self.reads[value])
        if len(places) > MAX_PLACES or any(_is_far(place, value.shape) for place in places):
            whole, is_read = self.temporary(value, block), True
            self.store(self.view_of(whole, value), places, block)
            places = [whole]
        if is_read:
            places = [replace(place, needed_by=self.step_count) for place in places]
        for piece, start in op.starts(value.inputs):
            self.store(piece, [place.through(_shifted(op.axis, start)) for place in places], block)

    def view_of(self, place: Place, like: Value) -> Value:
        """A value that is whatever `place` holds."""
        value = ops.parameter(like.type)
        self.source[value] = place
        return value

    def _copy(self, view: Value, block: Block) -> None:
        group = self.home[view] = self.new_group(view.shape, block)
        group.stores.append((view, group.position, self.places_of(view, block)))
        self.note(view.inputs[0], Read(group, source_position(view, group.position), view.size))

    def _compute(self, value: Value, block: Block) -> None:
        reads = list(self.reads[value].values())
        alone = value in self.stored_early or (not block.in_loop and self.policy.stands_alone(value))
        if alone or self.wanted_in[value] or not self._can_inline(value, reads, block):
            host = None if alone else self._host(value, reads, block)
            if host is None:
                group = self.new_group(value.shape, block)
                host = Read(group, group.position, value.size, one_to_one=True)
            self.home[value] = host.group
            host.group.stores.append((value, host.at, self.places_of(value, block)))
            reads = [host]
        for read in reads:
            read.group.folds += isinstance(value.op, FOLDS)
            elements.element(value, read.at, Recorder(self, read, value))

    def _fits(self, value: Value, read: Read, block: Block, copies: int = 1) -> bool:
        """Whether the kernel of `read` could compute the value right there."""
        if read.group.block is not block or read.from_memory or read.depth > MAX_DEPTH:
            return False
        if is_tangled(read.at):
            return False
        if not isinstance(value.op, FOLDS):
            return True
        # A crop of a reshape divides in a way that no split of the axes removes, and leaves no tile.
        uneven = not read.one_to_one and any(isinstance(x, Binary) for i in read.at for x in atoms_of(i))
        return not read.in_fold and not uneven and read.group.folds + copies <= MAX_FOLDS

    def _can_inline(self, value: Value, reads: Sequence[Read], block: Block) -> bool:
        copies = Counter(read.group for read in reads)
        if not all(self._fits(value, read, block, copies[read.group]) for read in reads):
            return False
        if len(copies) > 1 and _splits_rows(value, reads):
            return False
        # One cheap step from a value that is stored anyway, as in x - mean(x), is better repeated.
        cheap = value.op in (p.Elementwise("add"), p.Elementwise("sub"), p.Elementwise("mul")) and all(
            isinstance(x.op, p.Broadcast) or self.users[x] > 1 for x in value.inputs
        )
        repeats = 2 if cheap and len(copies) > 1 else 1
        return sum(amount(read.count) for read in reads) <= repeats * amount(value.size)

    def _host(self, value: Value, reads: Sequence[Read], block: Block) -> Read | None:
        """A point in an existing kernel at which the value can be computed and stored as well."""
        first = max((read.group for read in reads), key=lambda group: group.number, default=None)
        if first is None and block.in_loop and block.steps and isinstance(block.steps[-1], Group):
            sibling = block.steps[-1]
            alike = tuple(axis.extent for axis in sibling.axes) == value.shape
            candidates = [Read(sibling, sibling.position, value.size, one_to_one=True)] if alike else []
        else:
            candidates = [read for read in reads if read.group is first]
        if (
            len(candidates) != 1
            or not candidates[0].one_to_one
            or not self._fits(value, candidates[0], block)
        ):
            return None
        in_time = all(candidates[0].group.number > place.needed_by for place in self.wanted_in[value])
        return candidates[0] if in_time else None


class Recorder:
    """Stands in for a kernel while an element is described, and notes what it reads."""

    def __init__(self, fusion: Fusion, at: Read, value: Value) -> None:
        self.fusion, self.value = fusion, value
        self.context = replace(
            at, depth=at.depth + 1, one_to_one=at.one_to_one and isinstance(value.op, ONE_TO_ONE)
        )

    def read(self, value: Value, at: Position, mask: Conditions = ()) -> Scalar:
        op = self.value.op
        picked = isinstance(op, p.Gather) and not op.distinct and value is self.value.inputs[0]
        scattered = self.context.in_fold or picked
        self.fusion.note(value, replace(self.context, at=at, in_fold=scattered, from_memory=bool(mask)))
        stand_in = self.fusion.stand_ins.setdefault(value, Buffer("temporary", value.dtype, value.size))
        return Load(stand_in, flatten(at, value.shape), ())

    def fold_axes(self, extents: tuple[Dim, ...]) -> tuple[Var, ...]:
        self.context = replace(self.context, count=self.context.count * product(extents), in_fold=True)
        return self.context.group.axes_for(extents)

    def check_number(self, check: p.Bounded) -> int:
        return 0


def _splits_rows(value: Value, reads: Sequence[Read]) -> bool:
    """Whether the reads take different rows of a product, for each of which all weights would be fetched."""
    match value:
        case Value(p.Dot(_, right, result), [_, Value(p.Const())]):
            rows = [axis for axis, label in enumerate(result) if label not in right]
            return len({tuple(bounds(read.at[axis]) for axis in rows) for read in reads}) > 1
    return False


def _reads_back(node: Node) -> bool:
    match node.op, node.inputs:
        case p.Gather(axis), [Value(p.Scatter(written_axis, None), [_, _, *written]), *picked]:
            return (axis, picked) == (written_axis, written)
    return False


def _is_far(place: Place, shape: Shape) -> bool:
    return place.moves > MAX_MOVES or (place.moves > 4 and is_tangled([place.offset(any_position(shape))]))


def amount(count: Dim) -> int:
    """A count of elements with every symbol large, so that fusion does not depend on the call at hand."""
    return estimate(count, LARGE_SIZE, LARGE_SIZE)


def _into_view(view: Value) -> Callable[[Position], Position]:
    """From a position in the operand of a reshape or transpose to the same element of its result."""
    op = view.op
    if isinstance(op, p.Transpose):
        return lambda at: tuple(at[axis] for axis in op.order)
    return lambda at: reshaped(at, view.inputs[0].shape, view.shape)


def _shifted(axis: int, start: Dim) -> Callable[[Position], Position]:
    return lambda at: (*at[:axis], at[axis] + start, *at[axis + 1 :])
