"""Counted loops. The body is traced with its step number as a size, so that `x[step]` needs no range check
and becomes a per-step input of the scan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from cellfuse.ir import closure, ops, scope
from cellfuse.ir.closure import Values
from cellfuse.ir.folding import as_sizes, sizes
from cellfuse.ir.graph import Node, Value, behind, originating_from, reachable, watermark
from cellfuse.ir.primitives import Elementwise, Gather, Scatter, Sizes, View
from cellfuse.ir.symbolic import Atom, Binary, Dim, Var, leaves, maximum, minimum, stride, substitute, terms


def counted_scan(
    step: Callable[[Dim, Values], tuple[Values, Values]], carries: Values, steps: Dim
) -> tuple[list[Value], list[Value]]:
    """Builds a `Scan` of `step(number, carries) -> (carries, ys)`. There must be at least one step.

    Raises `VaryingError` if a shape depends on the step number.
    """
    counter = Var("step", steps)
    start = watermark()
    parameters = [ops.parameter(carry.type) for carry in carries]
    new_carries, ys = step(counter.expr, parameters)
    uses = Counter(
        [*new_carries, *ys, *(x for node in reachable([*new_carries, *ys], after=start) for x in node.inputs)]
    )
    fills = {
        k: fill
        for k, (old, new) in enumerate(zip(parameters, new_carries, strict=True))
        if uses[old] == uses[new] == 1 and (fill := _as_fill(old, new, counter))
    }
    kept = [k for k in range(len(carries)) if k not in fills]
    results = [*(new_carries[k] for k in kept), *(fill.part for fill in fills.values()), *ys]
    states, stacked = _scan(
        counter, start, [parameters[k] for k in kept], [carries[k] for k in kept], results
    )
    finals = dict(zip(kept, states, strict=True))
    finals |= {k: fill.applied(carries[k], y) for (k, fill), y in zip(fills.items(), stacked, strict=False)}
    return [finals[k] for k in range(len(carries))], stacked[len(fills) :]


class _Fill(NamedTuple):
    """`buffer[first + step * direction] = part` on one axis. As a carry, it would be copied at every step."""

    axis: int
    first: Dim
    direction: int
    part: Value

    def applied(self, buffer: Value, parts: Value) -> Value:
        steps, axis = parts.shape[0], self.axis
        parts = ops.move_axis(
            ops.reshape(parts, (steps, *buffer.shape[:axis], *buffer.shape[axis + 1 :])), 0, axis
        )
        if self.direction > 0:
            return ops.replace_slice(buffer, axis, self.first, parts)
        return ops.replace_slice(buffer, axis, self.first - steps + 1, ops.flip(parts, axis))


def _as_fill(old: Value, new: Value, counter: Var) -> _Fill | None:
    match new:
        case Value(Scatter(axis, None), [buffer, part, index]) if buffer is old:
            if (line := _as_line(index, counter)) and abs(line[1]) == 1 and not scope.counters(line[0]):
                return _Fill(axis, *line, part)
    return None


def _as_line(index: Value, counter: Var) -> tuple[Dim, int] | None:
    """The `first` and `distance` of an index that is `first + step * distance`, or None."""
    if isinstance(index.op, Sizes) and index.size == 1:
        (position,) = index.op.values
        if isinstance(distance := stride(position, counter), int) and distance:
            return substitute(position, {counter: 0}), distance
    return None


def _scan(
    counter: Var, start: int, parameters: Values, carries: Values, results: Values
) -> tuple[list[Value], list[Value]]:
    """Turns a trace, which began at the watermark `start`, into a scan that is free of the counter."""
    nodes = reachable(results, after=start)
    counted = [node.outputs[0] for node in nodes if _counts(node.outputs[0], counter)]
    moving = closure.dependents([*parameters, *counted], results)
    sequences = {node.outputs[0]: x for node in nodes if (x := _walked(node, counter, moving)) is not None}
    # What a step number is still needed for, after those, gets it as data.
    replaced = {*sequences, *counted}
    rest = [node for node in nodes if node in moving and node.outputs[0] not in replaced]
    needed = {*results, *(value for node in rest for value in node.inputs)}
    sequences |= {value: _tabulate(value, counter) for value in counted if value in needed}

    def replay(states: Values, inputs: Values) -> tuple[Values, Values]:
        mapping = closure.rebuild(rest, dict(zip([*parameters, *sequences], [*states, *inputs], strict=True)))
        images = [mapping.get(value, value) for value in results]
        return images[: len(carries)], images[len(carries) :]

    return (
        closure.scan(replay, carries, list(sequences.values()), steps=counter.extent) if results else ([], [])
    )


def _counts(value: Value, counter: Var) -> bool:
    return isinstance(value.op, Sizes) and any(counter in leaves(size) for size in value.op.values)


def _walked(node: Node, counter: Var, moving: set[Node]) -> Value | None:
    """A view of the node's value at every step, if it is `x[first + step * distance]` of a fixed `x`."""
    match node:
        case Node(Gather(axis), [x, index]) if x.node not in moving and (line := _as_line(index, counter)):
            with originating_from(node.origin):
                walked = ops.slice_axis(x, axis, line[0], counter.extent, line[1])
                return ops.reshape(ops.move_axis(walked, axis, 0), (counter.extent, *node.outputs[0].shape))
    return None


def _tabulate(value: Value, counter: Var) -> Value:
    """A tensor of sizes at every step."""
    assert isinstance(value.op, Sizes)
    steps = ops.iota(counter.extent)
    columns = [ops.broadcast(as_data(size, counter, steps), [counter.extent]) for size in value.op.values]
    return ops.cast(ops.reshape(ops.stack(columns, 1), (counter.extent, *value.shape)), value.dtype)


def as_data(size: Dim, variable: Atom, values: Value) -> Value:
    """The size for each of a variable's `values`, in int64."""

    def atom_as_data(atom: Atom) -> Value:
        if atom == variable:
            return values
        if not isinstance(atom, Binary) or variable not in atom.leaves:
            return sizes(atom.expr)
        left, right = as_data(atom.left, variable, values), as_data(atom.right, variable, values)
        if atom.function in ("min", "max"):
            return ops.elementwise(atom.function, left, right)
        rest = ops.elementwise("rem", ops.elementwise("rem", left, right) + right, right)
        return rest if atom.function == "mod" else (left - rest) / right

    total = sizes(0)
    for atoms, factor in terms(size):
        term = sizes(factor)
        for atom in atoms:
            term = term * atom_as_data(atom)
        total = total + term
    return total


def steps_while(condition: Value, counter: Var, as_size: Callable[[Value], Dim | None]) -> Dim | None:
    """How many steps a loop takes if, after each, it goes on while `condition` holds.

    None unless the condition only compares linear functions of the counter with sizes that `as_size` gives.
    """

    def count(value: Value, wanted: bool) -> Dim | None:
        value = behind(value, View)
        if (known := as_sizes(value)) is not None:
            return counter.extent if known.flat[0] == wanted else 1
        match value:
            case Value(Elementwise("not"), [operand]):
                return count(operand, not wanted)
            case Value(Elementwise(function), operands) if function == ("and" if wanted else "or"):
                first, second = (count(operand, wanted) for operand in operands)
                return None if first is None or second is None else minimum(first, second)
            case Value(Elementwise("lt" | "le" as function), operands):
                low, high = map(as_size, operands)
                if low is None or high is None:
                    return None
                margin = high - low - (function == "lt")
                margin = margin if wanted else -margin - 1  # at least 0 while the loop goes on
                slope = stride(margin, counter)
                if isinstance(slope, int) and slope < 0:
                    return _capped(
                        maximum(substitute(margin, {counter: 0}) // -slope + 1, 0) + 1, counter.extent
                    )
        return None

    return count(condition, True)


def _capped(steps: Dim, limit: Dim) -> Dim:
    """The smaller count, chosen by a guard and not by `min`, as it must equal some input's length."""
    return steps if scope.at_least(limit, steps, assume=True) else limit
