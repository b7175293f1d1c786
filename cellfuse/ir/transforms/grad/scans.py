"""The gradient of a scan: a scan the other way for what is sequential, and whole-sequence ops for the rest.

A value of the body is *parallel* if it follows from constants and per-step inputs, and *sequential* if
not. The backward scan visits only sequential nodes. Where one of them has a parallel operand, as the
product of the state with the weights does, the scan stacks that node's cotangent. The node is then
differentiated for all steps at once, which makes each weight gradient one product.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from cellfuse.ir import closure, ops
from cellfuse.ir import primitives as p
from cellfuse.ir.batch import batch_nodes, runs_at_once
from cellfuse.ir.closure import Values
from cellfuse.ir.control import Scan
from cellfuse.ir.folding import apply, as_scalar
from cellfuse.ir.graph import BOOL, Graph, Node, TensorType, Value, behind, reachable
from cellfuse.ir.passes.hoisting import independent
from cellfuse.ir.passes.loops import Loop, inline_single_step
from cellfuse.ir.passes.rewriting import rewrite
from cellfuse.ir.transforms.grad.backward import RULES, Contribution, gradients, influenced, pull_back
from cellfuse.ir.transforms.grad.checkpoints import UsedSteps, chunk_length, from_checkpoints
from cellfuse.ir.transforms.grad.control import dense_or_zeros, presence, switched
from cellfuse.ir.transforms.grad.cotangents import Cotangent, summing_type
from cellfuse.ir.transforms.grad.unused import partly_unused
from cellfuse.ir.walks import reached_from

_CHEAP = {p.Elementwise(f) for f in ["add", "sub", "mul", "neg", "lt", "le", "eq", "ne", "not", "where"]}


def scan(
    node: Node, gs: Sequence[Cotangent | None], wanted: Sequence[bool], is_used: UsedSteps | None = None
) -> Sequence[Contribution]:
    """With `is_used`, the scan is a chunk of a longer one, which alone can tell those masks."""
    assert isinstance(node.op, Scan)
    if any(inner.op.bodies for inner in node.op.body.nodes):
        # Exporters put a one-step LSTM node inside a loop.
        node = Node(node.op.with_bodies([rewrite(inline_single_step)(node.op.body)]), node.inputs)
    backward = _Backward(Loop(node), gs, wanted)
    if backward.op.ragged and not all(map(backward.keeps_rows_first, backward.sequential_nodes)):
        return _by_masking(node, gs, wanted)
    if is_used is not None:
        found = backward.cotangents(is_used)
    elif length := chunk_length(backward.loop, [y for y, _ in backward.y_cotangents]):
        found = from_checkpoints(backward.loop, length, gs, backward.active, backward.used_steps(), scan)
    else:
        found = backward.cotangents(backward.used_steps())
    if all(g.switches for g in gs if g):  # as when only a branch reads the results
        flag = reduce(operator.or_, map(presence, filter(None, gs)))
        found = {x: g and switched(ops.where(flag, g.dense, 0), flag) for x, g in found.items()}
    return [*map(found.get, backward.op.body.parameters), *[None] * backward.op.ragged]


RULES[Scan] = scan


def _by_masking(node: Node, gs: Sequence[Cotangent | None], wanted: Sequence[bool]) -> list[Contribution]:
    """The gradient of a ragged scan as that of a masked dense one, if values do not stack by row."""
    operands = [ops.watched(x) if is_wanted else x for x, is_wanted in zip(node.inputs, wanted, strict=True)]
    results = Loop(node, operands).masked()
    wrt = [x for x, is_wanted in zip(operands, wanted, strict=True) if is_wanted]
    found = iter(gradients([(y, g) for y, g in zip(results, gs, strict=True) if g], wrt))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _mixes_rows(node: Node, by_row: Sequence[bool]) -> bool:
    match node.op:
        case p.Slice():
            return node.op.steps[0] != 1
        case p.Pad(padding):
            return padding[0] != (0, 0)
        case p.Concat() | p.Cumulative():
            return node.op.axis == 0
        case p.Scatter():
            return node.op.axis == 0 or any(by_row[2:])
        case p.ArgSort():
            return node.outputs[0].rank == 1
        case p.ReduceWindow(_, windows):
            return windows[0] != p.Window(1)
        case p.Conv():
            return by_row[1]
    return False


class _Backward:
    def __init__(self, loop: Loop, gs: Sequence[Cotangent | None], wanted: Sequence[bool]) -> None:
        self.loop, self.op, body = loop, loop.op, loop.op.body
        self.final_cotangents = dict(zip(loop.carries, gs, strict=False))
        self.y_cotangents = [(y, g) for y, g in zip(loop.ys, gs[self.op.carry_count :], strict=True) if g]
        self.invariant = loop.invariants()
        self.parallel = self.invariant | independent(loop, loop.xs, set(body.nodes)) | set(loop.xs)
        self.sequential_nodes = [n for n in body.nodes if n.inputs and n.outputs[0] not in self.parallel]
        self.active = self._active({x for x, w in zip(body.parameters, wanted, strict=False) if w})
        self.carries = [x for x in loop.carries if x in self.active]
        self.results = [*(loop.next[x] for x in self.carries), *(y for y, _ in self.y_cotangents)]
        # These parallel values get their cotangents inside the loop all the same.
        operands = (x for node in self.sequential_nodes if not self._can_wait(node) for x in node.inputs)
        self.direct = dict.fromkeys(
            x for x in (*self.results, *operands) if x in self.parallel and x in self.active
        )

    def _active(self, sources: set[Value]) -> set[Value]:
        """The values that lie between the wanted operands and the cotangents, over any number of steps."""
        loop, nodes = self.loop, self.op.body.nodes
        while True:
            varied = influenced(nodes, sources)
            if not (more := {x for x in loop.carries if loop.next[x] in varied} - sources):
                break
            sources |= more
        seeds = [*(y for y, _ in self.y_cotangents), *(x for x, g in self.final_cotangents.items() if g)]

        def operands(x: Value) -> Values:
            return () if x not in varied else [loop.next[x]] if x in loop.carries else x.inputs

        return varied & reached_from(seeds, operands)

    def keeps_rows_first(self, node: Node) -> bool:
        """Whether each row of the result is on the first axis, and follows from that row's state alone."""
        assert self.loop.lengths
        x, result = node.inputs[0], node.outputs[0]
        by_row = [value not in self.parallel for value in node.inputs]
        if result.shape[:1] != self.loop.lengths.shape:
            return False
        match node.op:
            case p.Transpose(order):
                return order[0] == 0
            case p.Broadcast():
                return x.rank == result.rank
            case p.Reduce(_, axes):
                return 0 not in axes
            case p.Dot(left, right, labels):
                return all(
                    own[0] == labels[0] for own, rows in zip((left, right), by_row, strict=True) if rows
                )
            case p.Gather(axis):
                return not any(by_row[1:]) if axis > 0 else not by_row[0]
        return not _mixes_rows(node, by_row) and self._can_wait(node)

    def _can_wait(self, node: Node) -> bool:
        """Whether it can be differentiated after the loop. A scatter would need its whole result stacked."""
        if node.op.bodies or isinstance(node.op, p.Scatter):
            return False
        return runs_at_once(node, set(node.inputs) - self.invariant)

    def cotangents(self, is_used: UsedSteps) -> dict[Value, Cotangent | None]:
        """The cotangents of the scan's operands, keyed by the body's parameters."""
        loop, op, count = self.loop, self.op, len(self.carries)
        incoming = list(map(_parameter_like, self.results))
        flags = {x: ops.parameter(TensorType(BOOL, steps.shape[1:])) for x, steps in is_used.items()}
        masks = {g: (flags[x],) for x, g in zip(self.carries, incoming, strict=False) if x in flags}
        seeds = [
            (y, Cotangent(g, masks.get(g, ()), True)) for y, g in zip(self.results, incoming, strict=True)
        ]
        found = pull_back(seeds, self.sequential_nodes, (self.active - self.parallel).union(self.direct))
        summed = [x for x in self.direct if x in found and x in self.invariant and not op.ragged]
        after = _Afterwards(self, found, summed)

        totals = list(map(_parameter_like, summed))
        following = [dense_or_zeros(found.get(x), x) for x in self.carries]
        following += [total + found[x].dense for total, x in zip(totals, summed, strict=True)]
        forward = {x for node in op.body.nodes for x in node.outputs}
        emitted = list(map(self._unbroadcast, after.emitted))
        needed = [x for x in Loop.frontier([*following, *emitted], forward)[1] if x in forward]
        stacks = self._stacks(self._residuals([*needed, *after.needed]))
        sequences = stacks | {
            x: g.dense for x, (_, g) in zip(incoming[count:], self.y_cotangents, strict=True)
        }
        sequences |= {flags[x]: steps for x, steps in is_used.items()}
        initial = [dense_or_zeros(self.final_cotangents.get(x), x) for x in (*self.carries, *summed)]
        state = dict(zip([*incoming[:count], *totals], initial, strict=True))
        finals, ys = loop.alike(loop.consts, state, sequences, [*following, *emitted], not op.reverse)
        ys = [ops.broadcast(y, (op.steps, *x.shape)) for x, y in zip(after.emitted, ys, strict=True)]

        residuals = batch_nodes(Loop.frontier(after.needed, stacks)[0], op.steps, loop.consts, stacks)
        at_start = {
            x: Cotangent(g) for x, g in zip(self.carries, finals, strict=False) if self._starts(x, found)
        }
        return {**at_start, **after.cotangents(residuals, ys, finals[count:])}

    def _unbroadcast(self, x: Value) -> Value:
        """The least that must be stacked of a value. The cotangent of a sum's terms is mostly repeats."""
        match x:
            case Value(p.Broadcast(), [source]) if source.rank == x.rank and source.shape[:1] == x.shape[:1]:
                return source
        return x

    def _starts(self, carry: Value, found: Mapping[Value, Cotangent]) -> bool:
        """Whether its initial value gets a cotangent. A row without steps passes on the final one."""
        return carry in found or (self.op.ragged and self.final_cotangents[carry] is not None)

    def used_steps(self) -> dict[Value, Value]:
        """For each carry that some step makes in vain, a mask of the other steps."""
        finals = [x for x in self.carries if self.final_cotangents[x]]
        masks = {}
        for x, usage in partly_unused(
            self.loop, finals, [y for y, _ in self.y_cotangents], self.active
        ).items():
            time, length = self.clock(x.rank + 1)
            later = length - 1 - time
            masks[x] = usage.at(ops.broadcast(time, later.shape) if self.op.reverse else later)
        return masks

    def _residuals(self, needed: Iterable[Value]) -> list[Value]:
        """The values to keep for every step. The others that are needed follow cheaply from them."""
        kept: list[Value] = []
        known = set(self.invariant)
        for value in sorted(map(_behind_views, needed), key=lambda x: (x.node.serial, x.index)):
            is_cheap = value.op in _CHEAP and known.issuperset(map(_behind_views, value.inputs))
            if value not in known and not is_cheap:
                kept.append(value)
            known.add(value)
        return kept

    def _stacks(self, values: Sequence[Value]) -> dict[Value, Value]:
        """The values at every step. Sequential ones come from a twin scan, which `merge_twins` removes."""
        loop, op = self.loop, self.op
        parallel = [x for x in values if x in self.parallel]
        stacks = batch_nodes(reachable(parallel), op.steps, loop.consts, loop.xs)
        sequential = [x for x in values if x not in self.parallel]
        ys = list(dict.fromkeys(loop.next.get(x, x) for x in sequential))
        twin = replace(op, body=Graph(op.body.parameters, (*loop.next.values(), *ys)))
        operands = [
            *loop.consts.values(),
            *loop.carries.values(),
            *loop.xs.values(),
            *filter(None, [loop.lengths]),
        ]
        stored = dict(zip(ys, apply(twin, operands)[op.carry_count :], strict=True))
        return {x: stacks[x] for x in parallel} | {
            x: self._before_each_step(x, stored[loop.next[x]]) if x in loop.carries else stored[x]
            for x in sequential
        }

    def _before_each_step(self, carry: Value, after: Value) -> Value:
        op, initial = self.op, self.loop.carries[carry]
        rest = ops.slice_axis(after, 0, int(op.reverse), op.steps - 1)
        shifted = ops.pad(rest, [(0, 1) if op.reverse else (1, 0), *[(0, 0)] * carry.rank])
        if as_scalar(initial) == 0:
            return shifted
        time, length = self.clock(after.rank)
        return ops.where(ops.equal(time, length - 1 if op.reverse else 0), initial, shifted)

    def clock(self, rank: int) -> tuple[Value, Value]:
        """The time and the row's length, shaped to broadcast against a stack."""
        lengths, time = self.loop.lengths, ops.unsqueeze(ops.iota(self.op.steps), range(1, rank))
        if lengths is None:
            return time, ops.scalar(self.op.steps, time.dtype)
        return time, ops.unsqueeze(lengths, range(1, rank - 1))


class _Afterwards:
    """The gradients of constants and per-step inputs. They are traced on stand-ins, to see what they need."""

    def __init__(self, backward: _Backward, found: Mapping[Value, Cotangent], summed: Values) -> None:
        """`found` has the cotangents of one step. The loop adds up those of `summed`, and stacks others."""
        loop, steps = backward.loop, backward.op.steps
        self.backward, self.stand_ins = backward, dict[Value, Value]()
        self.parameters = {x: ops.parameter(outer.type) for x, outer in (loop.consts | loop.xs).items()}
        late = (backward.active & backward.parallel).difference(backward.direct)
        waiting = [
            n for n in backward.sequential_nodes if n.outputs[0] in found and not late.isdisjoint(n.inputs)
        ]
        sources = [*backward.direct, *(node.outputs[0] for node in waiting)]
        stacked = {x: found[x] for x in sources if x in found and x not in summed}
        operands = [x for node in waiting for x in node.inputs]
        nodes = reachable(x for x in (*operands, *stacked, *summed) if x in backward.parallel)
        stacks = batch_nodes(nodes, steps, self.parameters, {x: self.parameters[x] for x in loop.xs})
        residuals = {x: self._stand_in(x) for x in operands if x not in backward.parallel}
        # These have had their cotangents from the waiting nodes already, inside the loop.
        served = {x: ops.watched(stacks[x]) for x in operands if x in backward.direct}
        for node in waiting:
            images = {x: residuals.get(x) or served.get(x) or stacks[x] for x in node.inputs}
            varying = {x: image for x, image in images.items() if x not in backward.invariant}
            stacks[node.outputs[0]] = batch_nodes([node], steps, images, varying)[node.outputs[0]]
        self.totals = [_parameter_like(x) for x in summed]
        self.real_steps: dict[int, Value] = {}  # stand-ins, by rank
        seeds = [(stacks[x], Cotangent(total)) for x, total in zip(summed, self.totals, strict=True)]
        for x, g in stacked.items():
            whole = ops.broadcast(stacks[x], (steps, *x.shape))
            seeds.append((whole, self._stacked_cotangent(g)))
        wrt = [x for x in self.parameters if x in backward.active]
        results = gradients(seeds, [self.parameters[x] for x in wrt], held=served.values())
        self.found = dict(zip(wrt, results, strict=True))
        self.nodes = reachable(x for g in self.found.values() if g for x in (g.value, *g.masks))
        used = {node.outputs[0] for node in self.nodes}
        self.needed = [x for x, stand_in in residuals.items() if stand_in in used]
        parts = (part for g in stacked.values() for part in (g.dense, *self._masks(g)))
        self.emitted = [x for x in dict.fromkeys(parts) if self.stand_ins[x] in used]

    def _stand_in(self, step: Value) -> Value:
        """A parameter that stands for one step's value, stacked over all steps."""
        stack = TensorType(step.dtype, (self.backward.op.steps, *step.shape))
        return self.stand_ins.setdefault(step, ops.parameter(stack))

    def _masks(self, g: Cotangent) -> list[Value]:
        lengths = self.backward.loop.lengths
        return [mask for mask in g.line_masks if lengths is None or mask.shape[:1] == lengths.shape]

    def _is_real(self, rank: int) -> Value:
        time, length = self.backward.clock(rank)
        return time < length

    def _stacked_cotangent(self, g: Cotangent) -> Cotangent:
        whole, masks = self._stand_in(g.dense), list(map(self._stand_in, self._masks(g)))
        if self.backward.op.ragged:
            masks.append(
                self.real_steps.setdefault(whole.rank, ops.parameter(self._is_real(whole.rank).type))
            )
        return Cotangent(whole, tuple(masks), True)

    def cotangents(
        self, residuals: Mapping[Value, Value], emitted: Values, totals: Values
    ) -> dict[Value, Cotangent]:
        loop = self.backward.loop
        stacks = {x: residuals[x] for x in self.needed} | dict(zip(self.emitted, emitted, strict=True))
        given = {self.stand_ins[x]: stack for x, stack in stacks.items()}
        given |= {self.parameters[x]: outer for x, outer in (loop.consts | loop.xs).items()}
        given |= {stand_in: self._is_real(rank) for rank, stand_in in self.real_steps.items()}
        images = closure.rebuild(self.nodes, given | dict(zip(self.totals, totals, strict=True)))
        return {
            x: Cotangent(images[g.value], tuple(images[mask] for mask in g.masks), g.is_selected)
            for x, g in self.found.items()
            if g
        }


def _parameter_like(x: Value) -> Value:
    return ops.parameter(TensorType(summing_type(x), x.shape))


def _behind_views(x: Value) -> Value:
    return behind(x, p.Broadcast, p.Reshape, p.Transpose, p.ScaleGradient)
