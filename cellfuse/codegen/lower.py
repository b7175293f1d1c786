"""From an optimised graph to a program of fused kernels, for any target.

`Fusion` handles what has an element-wise meaning. This adds the rest: loops, branches, scatters, running
sums and sorts. Each is planned in the fusion's backward walk, and built once every value has its place.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from cellfuse.codegen import axes, elements, layout, loops, scalars
from cellfuse.codegen.assembly import Assembler, Tables
from cellfuse.codegen.fusion import Block, Fusion, Group, Policy, Read, Recorder
from cellfuse.codegen.in_place import Updates, edited_operand, pinned, plan_updates
from cellfuse.codegen.kernels import Branch, Kernel, Loop, Prefix, Program, Repeat, Sort, Step, with_nested
from cellfuse.codegen.layout import Place
from cellfuse.codegen.scalars import Buffer
from cellfuse.errors import InternalError
from cellfuse.ir import closure, ops
from cellfuse.ir import primitives as p
from cellfuse.ir.control import Cond, Scan, While
from cellfuse.ir.graph import Graph, Node, Value, originating_from, reachable, watermark
from cellfuse.ir.passes.step_functions import feeding_steps
from cellfuse.ir.positions import Position, reshaped
from cellfuse.ir.symbolic import Dim, Symbol, Var, product


class _RowsMeetError(Exception):
    """The rows of this ragged scan's body could not be shown to be independent."""


def lower(graph: Graph, symbols: Sequence[Symbol], policy: Policy) -> Program:
    masked: set[Graph] = set()
    while True:
        try:
            return _Lowering(policy, masked).program(graph, symbols)
        except _RowsMeetError as error:
            masked.add(error.args[0])


class _Lowering:
    def __init__(self, policy: Policy, masked: set[Graph]) -> None:
        self.fusion, self.tables, self.masked = Fusion(policy, self.plan), Tables(), masked

    def program(self, graph: Graph, symbols: Sequence[Symbol]) -> Program:
        inputs = tuple(Buffer("input", x.dtype, x.size) for x in graph.parameters)
        outputs = tuple(Buffer("output", x.dtype, x.size) for x in graph.results)
        for value, buffer in zip(graph.parameters, inputs, strict=True):
            self.fusion.source[value] = layout.dense(buffer, value.shape)
        self.tables.feeding_steps = {x.op for x in feeding_steps(graph) if isinstance(x.op, p.Const)}
        block = Block()
        pairs = zip(graph.results, outputs, strict=True)
        self.fusion.fill(block, [(value, [layout.dense(buffer, value.shape)]) for value, buffer in pairs])
        steps = _normalised(self.steps(block))
        types = tuple(value.type for value in graph.results)
        return Program(inputs, outputs, types, tuple(symbols), steps, tuple(self.tables.checks))

    def steps(self, block: Block) -> tuple[Step, ...]:
        built = [self.assembler(x).kernel() if isinstance(x, Group) else x() for x in reversed(block.steps)]
        return tuple(step for step in built if not isinstance(step, Kernel) or step.stores)

    def assembler(self, group: Group) -> Assembler:
        return Assembler(self.fusion, self.tables, group)

    def plan(self, node: Node, block: Block) -> None:
        with originating_from(node.origin):
            match op := node.op:
                case Scan():
                    self.scan(op, node, block)
                case Cond():
                    self.branch(op, node, block)
                case While():
                    self.repeat(op, node, block)
                case p.Scatter():
                    self.scatter(op, node.outputs[0], block)
                case p.Cumulative():
                    self.prefix(op, node.outputs[0], block)
                case p.ArgSort():
                    self.sort(op, node.outputs[0], block)
                case _:
                    raise InternalError(f"{type(op).__name__} has no lowering")

    def add_step(self, block: Block, build: Callable[[], Step]) -> None:
        self.fusion.step_count += 1
        block.steps.append(build)

    def fill_private(self, value: Value, place: Place, block: Block) -> None:
        """Stores `value` for the step just added, which may overwrite it."""
        self.fusion.store(value, [replace(place, readable=False, needed_by=self.fusion.step_count)], block)

    def fill_initial(self, result: Value, initial: Value | None, place: Place, block: Block) -> None:
        """Stores what the step just added turns into `result`, unless that is in its place already."""
        place.buffer.overwritten = True
        if initial and result not in self.fusion.pinned:
            self.fill_private(initial, place, block)

    def fill_body(
        self,
        body: Block,
        updates: Updates,
        wanted: Mapping[int, Sequence[Place]],
        replaced: Mapping[int, Place],
        start: int,
    ) -> None:
        """Plans a body. Each result goes where it is `wanted`, or in the place of a `replaced` version."""
        fusion, places = self.fusion, dict(wanted)
        copied = {n: updates.results[n] for n in replaced if n not in updates.links}
        following = {n: fusion.temporary(value, body) for n, value in copied.items()}
        for n, value in copied.items():
            fusion.store(fusion.view_of(following[n], value), [replaced[n]], body)
        places |= {n: [replace(place, needed_by=fusion.step_count)] for n, place in following.items()}
        for n, history in updates.links.items():
            fusion.pinned |= pinned(history, replaced[n])
        fusion.stored_early |= updates.readers
        fusion.tangles.copied.update(x for x in updates.readers if isinstance(x.op, p.View))
        fusion.fill(
            body, [(x, places.get(n, [])) for n, x in enumerate(updates.results)], start, updates.order
        )

    def sole_place(self, value: Value, block: Block, whole: bool = False) -> Place:
        """One readable place for a step to write. Copies serve whatever else wants the value."""
        if value in self.fusion.pinned:
            places, place = self.fusion.wanted_in[value], self.fusion.pinned[value]
        elif whole:
            places, place = self.fusion.wanted_in[value], self.fusion.temporary(value, block)
        else:
            places, place = self.fusion.places_of(value, block, readable=True), self.fusion.source[value]
        self.fusion.source[value] = place
        self.fusion.store(self.fusion.view_of(place, value), [x for x in places if x is not place], block)
        return place

    def scatter(self, op: p.Scatter, value: Value, block: Block) -> None:
        (x, updates, *indices), is_wanted = value.inputs, bool(self.fusion.wanted_in[value])
        place = self.sole_place(value, block)
        group = self.fusion.new_group(updates.shape, block, listed=False)
        at = group.position

        def build() -> Step:
            reader = self.assembler(group)
            target, new = elements.indexed_position(x, op.axis, indices, at, reader), reader.read(updates, at)
            if op.function:
                new = scalars.apply(op.function, scalars.load(place.buffer, place.offset(target)), new)
            # An index that is one of the kernel's own axes cannot collide along it.
            picking = group.axes[op.axis : op.axis + indices[0].rank]
            serial = [axis for axis in picking if axis.expr not in target and not op.distinct]
            return reader.kernel(reader.stores(new, target, [place]), serial)

        if updates.size != 0:
            self.add_step(block, build)
            # Rows that must go in order make no tiles, so a product gets a kernel of its own.
            recorder = Recorder(self.fusion, Read(group, at, updates.size, in_fold=True), value)
            elements.indexed_position(x, op.axis, indices, at, recorder)
            recorder.read(updates, at)
        fusion = self.fusion
        # A gradient finds the last writer of each index in such a table, whose other elements nothing reads.
        is_sparse = value in fusion.read_back and fusion.users[value] == 1 and not is_wanted
        self.fill_initial(value, None if is_sparse else x, place, block)

    def prefix(self, op: p.Cumulative, value: Value, block: Block) -> None:
        place = self.sole_place(value, block)
        group = self.fusion.new_group(value.shape, block, listed=False)
        along = group.axes[op.axis]
        at = tuple(a.extent - 1 - a.expr if a is along and op.reverse else a.expr for a in group.axes)

        def build() -> Step:
            reader = self.assembler(group)
            (store,) = reader.stores(reader.read(value.inputs[0], at), at, [place])
            others = tuple(axis for axis in group.axes if axis is not along and axis.extent != 1)
            return Prefix(others, along, store, op.function, op.exclusive, (value.node.origin,))

        self.add_step(block, build)
        self.fusion.note(value.inputs[0], Read(group, at, value.size, in_fold=True))

    def sort(self, op: p.ArgSort, value: Value, block: Block) -> None:
        order, keys = self.sole_place(value, block, whole=True), self.fusion.temporary(value.inputs[0], block)
        rows, length = product(value.shape[:-1]), value.shape[-1]
        step = Sort(keys.buffer, order.buffer, rows, length, op.descending, (value.node.origin,))
        self.add_step(block, lambda: step)
        self.fill_private(value.inputs[0], keys, block)

    def result_places(self, values: Mapping[int, Value], block: Block) -> dict[int, list[Place]]:
        """Where a nested block must write each result. Its own kernels read none of them."""
        places = {n: self.fusion.places_of(value, block) for n, value in values.items()}
        return {n: [replace(x, readable=False) for x in each] for n, each in places.items()}

    def branch(self, op: Cond, node: Node, block: Block) -> None:
        fusion, outputs, operands = self.fusion, dict(enumerate(node.outputs)), list(node.inputs)
        replaced = {n: self.sole_place(x, block) for n, x in outputs.items() if x in fusion.pinned}
        places = self.result_places({n: x for n, x in outputs.items() if n not in replaced}, block)
        flag, olds = fusion.temporary(node.inputs[0], block), {}
        for n, place in replaced.items():
            position = edited_operand(outputs[n])
            assert position
            old = operands[position]
            as_old = place.through(partial(reshaped, old=old.shape, new=outputs[n].shape))
            olds[n] = operands[position] = fusion.view_of(as_old, old)
        sides = Block(in_loop=block.in_loop), Block(in_loop=block.in_loop)
        for side, body in zip(sides, op.bodies, strict=True):
            start = watermark()
            self.fill_body(
                side, plan_updates(closure.call(body, operands[1:]), olds, start), places, replaced, start
            )
        self.add_step(block, lambda: Branch(flag.buffer, self.steps(sides[0]), self.steps(sides[1])))
        self.fill_private(node.inputs[0], flag, block)

    def repeat(self, op: While, node: Node, block: Block) -> None:
        consts, initial = node.inputs[: op.const_count], node.inputs[op.const_count :]
        current = [self.sole_place(value, block, whole=True) for value in node.outputs]
        olds = list(map(self.fusion.view_of, current, initial))
        body, start = Block(in_loop=True), watermark()
        updates = plan_updates(closure.call(op.body, [*consts, *olds]), dict(enumerate(olds)), start)
        self.fill_body(body, updates, {}, dict(enumerate(current)), start)
        self.add_step(block, lambda: Repeat(current[0].buffer, self.steps(body)))
        for result, value, place in zip(node.outputs, initial, current, strict=True):
            self.fill_initial(result, value, place, block)

    def scan(self, op: Scan, node: Node, block: Block) -> None:
        fusion, given, outputs = self.fusion, op.roles(node.inputs), dict(enumerate(node.outputs))
        step, time, remaining = (Var(name, op.steps) for name in ("step", "time", "remaining"))
        by_masking = op.body in self.masked
        carries = [ops.parameter(value.type) for value in given.carries]
        setup, body, start = Block(), Block(in_loop=True), watermark()
        results = closure.call(
            op.body, [*given.consts, *carries, *(ops.index_axis(x, 0, time.expr) for x in given.xs)]
        )
        if by_masking and given.lengths is not None:
            results = closure.masked_step(results, carries, given.lengths > time.expr)
        updates = plan_updates(results, dict(enumerate(carries)), start)
        if updates.links and given.lengths is not None and not by_masking:
            raise _RowsMeetError(op.body)
        # A carry that is edited lies outside the loop's own state, in the place of its final value.
        kept = [n for n in range(op.carry_count) if n in updates.links or outputs[n] in fusion.pinned]
        replaced = {n: self.sole_place(outputs[n], block) for n in kept}
        places = self.result_places({n: x for n, x in outputs.items() if n not in replaced}, block)
        stacked = {n: ys for n, ys in places.items() if n >= op.carry_count}
        lengths = None if given.lengths is None or by_masking else fusion.temporary(given.lengths, block)

        def length_at(row: Position) -> Dim:
            if lengths is None:
                return op.steps
            return scalars.as_index(scalars.load(lengths.buffer, row[0]), op.steps + 1)

        swapped = {n: value for n, value in enumerate(given.carries) if n not in replaced}
        channels = layout.channel_axes(reachable(results, start)) if fusion.policy.channels_last else {}
        current, following = (
            {
                n: fusion.temporary(value, body, channels.get(results[n]) or None)
                for n, value in swapped.items()
            }
            for _ in range(2)
        )
        fusion.source |= {carries[n]: place for n, place in (current | replaced).items()}
        wanted = {
            n: [place, *(replace(x, when=lambda at: (-remaining.expr,)) for x in places[n])]
            for n, place in following.items()
        } | {n: [place.through(lambda at: (time.expr, *at)) for place in ys] for n, ys in stacked.items()}
        self.fill_body(body, updates, wanted, replaced, start)
        for n, value in swapped.items():
            unmoved = [replace(x, when=lambda at: (-length_at(at),)) for x in places[n]]
            fusion.store(value, [current[n], *unmoved], setup)

        def build() -> Step:
            swaps = tuple((current[n].buffer, following[n].buffer) for n in swapped)
            loop = Loop(
                step,
                time,
                remaining,
                op.reverse,
                setup=self.steps(setup),
                body=self.steps(body),
                state=tuple(body.buffers),
                swaps=swaps,
                row=None,
                lengths=lengths.buffer if lengths else None,
                origins=(node.origin,),
            )
            rows = _row_count(given.carries) if lengths is None else lengths.buffer.size
            by_row = None if replaced else loop if rows == 1 else loops.with_rows(loop, rows)
            only_kernels = all(isinstance(x, Kernel) for x in loop.body)  # only they can sit a step out
            if lengths is not None and (by_row is None or not only_kernels):
                raise _RowsMeetError(op.body)
            return loops.update_in_place(by_row or loop)

        self.add_step(block, build)
        for n, place in replaced.items():
            self.fill_initial(outputs[n], given.carries[n], place, block)
        if lengths is not None and given.lengths is not None:
            for n, ys in stacked.items():
                past_the_end = [replace(x, when=lambda at: (at[0] - length_at(at[1:]),)) for x in ys]
                fusion.store(ops.full(outputs[n].shape, 0, outputs[n].dtype), past_the_end, block)
            self.fill_private(given.lengths, lengths, block)


def _row_count(carries: Sequence[Value]) -> Dim:
    """The likeliest batch of a dense scan: the first axis of its state that is neither 1 nor the last."""
    return next((size for carry in carries for size in carry.shape[:-1] if size != 1), 1)


def _normalised(steps: Sequence[Step], row: Var | None = None) -> tuple[Step, ...]:
    def one(step: Step) -> Step:
        if isinstance(step, Loop):
            return replace(
                step, setup=_normalised(step.setup, step.row), body=_normalised(step.body, step.row)
            )
        return axes.normalise(step, [row]) if isinstance(step, Kernel) else with_nested(step, _normalised)

    return tuple(map(one, steps))
