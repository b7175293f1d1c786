"""`scan` and `value_and_grad`, inside a function that is being traced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cellfuse.errors import InputError
from cellfuse.frontend.operators.indexing import checked_lengths
from cellfuse.frontend.operators.shapes import checked_shape
from cellfuse.frontend.python import calls, trees
from cellfuse.frontend.python.array import TracedArray, is_numeric, traced, value_of
from cellfuse.frontend.python.number import TracedNumber
from cellfuse.frontend.python.repeating import repeated
from cellfuse.frontend.python.sizes import to_size
from cellfuse.frontend.python.steps import TracedSteps
from cellfuse.frontend.python.storage import Extent
from cellfuse.frontend.python.trace import NeedsStep, current
from cellfuse.frontend.python.ufuncs import promoted
from cellfuse.ir import closure, ops, scope
from cellfuse.ir.graph import Value, is_float, reachable, watermark
from cellfuse.ir.primitives import Dot, require
from cellfuse.ir.transforms.grad import grad

Values = Sequence[Value]


class _Arrays:
    """The arrays of a tree, apart from its other leaves, such as None."""

    def __init__(self, tree: Any, name: str) -> None:
        lists = trees.mapped(lambda leaf: list(leaf) if isinstance(leaf, TracedSteps) else leaf, tree)
        self.leaves, self.structure = trees.flatten(lists)
        pairs = [x for x in zip(trees.paths(self.structure), self.leaves, strict=True) if is_numeric(x[1])]
        self.names = [trees.spelt(name, path) for path, _ in pairs]
        self.arrays = [_copied(traced(leaf)) for _, leaf in pairs]

    @property
    def values(self) -> list[Value]:
        return [x.value for x in self.arrays]

    def holding(self, values: Values, keeps_numbers: bool = False) -> Any:
        pairs = zip(self.arrays, values, strict=True)
        arrays = (
            TracedNumber(value) if keeps_numbers and x.weak else TracedArray(value) for x, value in pairs
        )
        leaves = [next(arrays) if is_numeric(leaf) else leaf for leaf in self.leaves]
        return trees.unflatten(self.structure, leaves)


class _WiderCarry(BaseException):
    """Restarts a scan, because a Python number in `init` has to take the type that a step gives it."""


def scan(
    function: Callable[..., Any],
    init: Any,
    xs: Any,
    length: Any,
    reverse: Any,
    lengths: Any,
    may_change: Callable[[], bool],
) -> Any:
    """Traces a scan. `may_change` tells after a run of `function` whether another might do something else."""
    carry, inputs = _Arrays(init, "init"), _Arrays(xs, "xs")
    require(inputs.arrays != [] or length is not None, "scan needs xs or length to tell the number of steps")
    for name, x in zip(inputs.names, inputs.values, strict=True):
        require(x.rank > 0, f"{name} is a scalar, but scan goes along its first axis")
    (steps,) = inputs.values[0].shape[:1] if length is None else checked_shape([to_size(length)])
    for name, x in zip(inputs.names, inputs.values, strict=True):
        require(scope.equal(x.shape[0], steps), f"{name} has {x.shape[0]} steps, but the scan has {steps}")
    checked = None if lengths is None else _row_lengths(value_of(lengths), carry, steps)
    ys, trace, counted = _Arrays(None, "y"), current(), False

    def run(states: Values, slices: Values) -> Values:
        nonlocal ys
        arguments = carry.holding(states, keeps_numbers=True), inputs.holding(slices)
        result = calls.call(function, arguments, {}, calls.arrays_in(arguments))
        require(
            isinstance(result, tuple | list) and len(result) == 2, "scan's function must return (carry, y)"
        )
        following, ys = _next_carry(carry, result[0]), _Arrays(result[1], "y")
        return [*following, *ys.values]

    def step(states: Values, slices: Values) -> tuple[Values, Values]:
        outer, trace.step_start = trace.step_start, watermark()
        trace.steps.append(slices[-1] if counted else None)
        try:
            results = repeated(lambda: run(states, slices[: len(inputs.arrays)]), may_change)
        finally:
            trace.step_start = outer
            trace.steps.pop()
        following, outputs = results[: len(states)], results[len(states) :]
        for name, y in zip(ys.names, outputs, strict=True) if checked else ():
            _require_rows(name, y, carry.values[0].shape[0])
        _fix_weight_sizes([*states, *slices], following)
        return following, outputs

    while True:
        sequences = [*inputs.values, *[ops.iota(steps)] * counted]
        try:
            finals, stacked = closure.scan(
                step, carry.values, sequences, steps=steps, reverse=bool(reverse), lengths=checked
            )
        except _WiderCarry:
            continue
        except NeedsStep:
            if counted:  # so it is an enclosing scan that has no numbers yet
                raise
            counted = True
            continue
        return carry.holding(finals, keeps_numbers=True), ys.holding(stacked)


def _require_rows(name: str, x: Value, rows: Any) -> None:
    fits = x.rank > 0 and scope.equal(x.shape[0], rows)
    require(fits, f"with lengths for {rows} rows, {name} needs them on its first axis, but is {x.type}")


def _row_lengths(lengths: Value, carry: _Arrays, steps: Any) -> Value | None:
    require(lengths.rank == 1 and carry.arrays != [], "scan's lengths need one number for each row of init")
    for name, x in zip(carry.names, carry.values, strict=True):
        _require_rows(name, x, lengths.shape[0])
    return checked_lengths(lengths, lengths.shape[0], steps, "scan's lengths")


def _next_carry(carry: _Arrays, tree: Any) -> list[Value]:
    leaves = trees.leaves_like(carry.structure, tree)
    if leaves is None or list(map(is_numeric, leaves)) != list(map(is_numeric, carry.leaves)):
        raise InputError(
            f"scan's function returns the carry {tree!r}, but was given {carry.holding(carry.values)!r}. "
            "Fix: return the same nest of arrays."
        )
    following, widened = [], False
    for n, (old, new) in enumerate(zip(carry.arrays, map(traced, filter(is_numeric, leaves)), strict=True)):
        before, after = promoted([old, new])
        if old.weak and (before.dtype != old.dtype or not new.weak):
            carry.arrays[n], widened = new.holding(before), True
        elif (after if new.weak else new).dtype != old.dtype or not scope.same_shape(
            after.shape, before.shape
        ):
            raise InputError(
                f"{carry.names[n]} is {old.value.type}, but a step of the scan makes it {new.value.type}. "
                "Fix: give init the shape and dtype of a step's result. NumPy's arrays and scalars are "
                "float64 unless told otherwise, and widen whatever they meet."
            )
        following.append(after)
    if widened:
        raise _WiderCarry
    return following


def _fix_weight_sizes(parameters: Values, results: Values) -> None:
    """Makes the sizes of a cell's weights numbers, since the weights are laid out for those sizes."""
    inside = closure.dependents(parameters, results)
    for node in sorted(inside, key=lambda node: node.serial):
        if isinstance(node.op, Dot) and all(x.rank == 2 for x in node.inputs):
            for size in (size for x in node.inputs if x.node not in inside for size in x.shape):
                scope.specialise(size)


def value_and_grad(
    function: Callable[..., Any],
    argnums: Sequence[int],
    has_aux: bool,
    arguments: Sequence[Any],
    keywords: dict[str, Any],
) -> tuple[Any, tuple[Any, ...]]:
    """Gives the function's result, and a tree of gradients for each of `argnums`."""
    # Fresh parameters keep an argument apart from other uses of the same array, and from being folded.
    actual: dict[Value, Value] = {}
    extents: dict[int, Extent] = {}  # so that an array that is given twice is not updated as two

    def stand_in(name: str, leaf: Any) -> Any:
        if not is_numeric(leaf) and not isinstance(leaf, TracedSteps):
            return leaf
        x = TracedArray(leaf.rows) if isinstance(leaf, TracedSteps) else traced(leaf)
        if not is_float(x.dtype):
            raise InputError(
                f"{name} is {x.dtype}, and has no gradient. Fix: leave it out of argnums, or make it a float."
            )
        actual[parameter := ops.parameter(x.value.type)] = x.value
        if isinstance(leaf, TracedSteps):
            return TracedSteps(parameter, leaf.counts)
        twin = x.holding(parameter)
        twin.extent = extents.setdefault(id(leaf), twin.extent).for_view()
        return twin

    start, arguments = watermark(), list(arguments)
    with current().differentiating(actual):
        for position in dict.fromkeys(argnums):
            leaves, structure = trees.flatten(arguments[position])
            names = [trees.spelt(f"argument {position}", path) for path in trees.paths(structure)]
            arguments[position] = trees.unflatten(structure, map(stand_in, names, leaves))
        copies = tuple(arguments[position] for position in argnums)
        gradients = trees.mapped(_copied, copies)
        called = watermark()
        result = calls.call(function, arguments, keywords, copies)
    require(
        not has_aux or (isinstance(result, tuple | list) and len(result) == 2),
        "with has_aux, the function must return (loss, aux)",
    )
    loss = result[0] if has_aux else result
    if not is_numeric(loss) or traced(loss).ndim or not is_float(traced(loss).dtype):
        raise InputError(
            f"the function returns {loss!r}, but only a float scalar has a gradient. "
            "Fix: take its .sum() or .mean(), and return anything else with has_aux=True."
        )
    _reroll(calls.arrays_in((result, arguments, keywords)), called)
    by_stand_in = dict(zip(actual, grad(value_of(loss), list(actual)), strict=True))
    for x in calls.arrays_in(gradients):
        x.last_value, x.source = by_stand_in[x.last_value], None
    # The arrays are changed in place, since the function may have stored some in its other arguments.
    arrays = calls.arrays_in((result, gradients, arguments, keywords))
    updates = [value for x in arrays for value in x.extent.storage.updates]
    images = closure.rebuild(reachable([*(x.last_value for x in arrays), *updates], after=start), actual)
    for x in {id(x): x for x in arrays}.values():
        if x.last_value in images:
            x.last_value = current().heeding_no_grad(images[x.last_value])
        x.extent.storage.updates = [images.get(value, value) for value in x.extent.storage.updates]
    for leaf in trees.flatten((result, arguments, keywords))[0]:
        if isinstance(leaf, TracedSteps):
            vars(leaf).pop("pieces", None)
    return result, gradients


def _reroll(arrays: Sequence[TracedArray], called: int) -> None:
    """Gives a gradient one step of each Python loop to go back through."""
    if any(x.extent.storage.updates and x.extent.storage.born < called for x in arrays):
        return  # the callers have yet to see that each update of their arrays is used
    for x, value in zip(arrays, current().rerolled([x.last_value for x in arrays], called), strict=True):
        x.last_value = value


def _copied(leaf: Any) -> Any:
    """A leaf that can be updated without changing the given one."""
    if isinstance(leaf, TracedSteps):
        return TracedSteps(leaf.rows, leaf.counts)
    return leaf.holding(leaf.value) if isinstance(leaf, TracedArray) else leaf
