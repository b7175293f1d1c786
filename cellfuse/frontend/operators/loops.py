"""Loop and Scan.

A Loop becomes a `scan` if its steps can be counted beforehand, and a `while` if not. A `while` writes its
stacked outputs to tables. If it fills them, another with larger tables goes on from there.
If a shape or a sequence changes from step to step, steps are unrolled until that stops, or to the end.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cellfuse import limits
from cellfuse.errors import ModelError, UnsupportedError
from cellfuse.frontend.body import Body, Operand, Step, TensorList
from cellfuse.frontend.importer import Subgraph
from cellfuse.frontend.operators.branches import tensors
from cellfuse.frontend.operators.pointwise import as_one_number
from cellfuse.frontend.operators.sequences import extend, join_items
from cellfuse.frontend.operators.shapes import concat
from cellfuse.frontend.probes import Prober
from cellfuse.frontend.table import lowering, only
from cellfuse.ir import closure, ops, scope
from cellfuse.ir.closure import Values
from cellfuse.ir.counting import counted_scan, steps_while
from cellfuse.ir.folding import as_array, as_uniform_size, const, sizes
from cellfuse.ir.graph import BOOL, INT64, ShapeError, TensorType, Value
from cellfuse.ir.primitives import Cast, View, require
from cellfuse.ir.scope import VaryingError
from cellfuse.ir.symbolic import MAX_SIZE, Dim, Var, product, total

_ROLLING_ATTEMPTS = 2  # a state often takes its lasting shape in the first step, by broadcasting
_FIRST_ROWS, _FIRST_BYTES = range(16, 4097), 256 << 10  # of a while's tables, which every call has to clear
_GROWTH, _MOST_BYTES = 8, 256 << 20  # past that, counting first spares the memory if the loop never stops


def _limit_unrolling(steps: int) -> None:
    if steps > limits.MAX_UNROLLED_STEPS:
        raise limits.exceeded(
            "a shape changes from step to step, and the number of steps to unroll",
            limits.MAX_UNROLLED_STEPS,
            "run shorter sequences, or export the loop with a state of fixed shape",
        )


def _unchanged_types(results: list[Operand], states: Values) -> list[Value]:
    values = tensors(results)
    for value, state in zip(values, states, strict=True):
        require(value.dtype == state.dtype, f"a state of type {state.dtype} leaves a step as {value.dtype}")
        if not scope.same_shape(value.shape, state.shape):
            raise VaryingError
    return values


def _maker(body: Body, name: str) -> tuple[str, Step | None]:
    """The name behind any Identity nodes, and the step that makes it."""
    while (step := body.producers.get(name)) and step.op_type == "Identity":
        name = step.inputs[0]
    return name, step


class _Loop:
    """One Loop node, from its present state onwards. Carried values are sorted by how they change."""

    def __init__(
        self, subgraph: Subgraph, limit: Value | None, going: Value, carried: Sequence[Any], prober: Prober
    ) -> None:
        self.subgraph, self.body, self.prober = subgraph, subgraph.body, prober
        self.limit, self.going, self.carried, self.done = limit, going, list(carried), 0
        self.emitted = self.body.outputs[1 + len(carried) :]
        self.chunks: list[list[Value]] = [[] for _ in self.emitted]  # each stacks some steps of a scan output
        self.increments: dict[int, Value] = {}  # counters
        self.collectors: dict[int, Step] = {}  # those that are only appended to
        self.states: list[int] = []  # the rest, except for those passed on unchanged
        uses = Counter([*self.body.outputs, *(name for step in self.body.steps for name in step.uses)])
        for k, (name, result) in enumerate(zip(self.body.inputs[2:], self.body.outputs[1:], strict=False)):
            source, step = _maker(self.body, result)
            if step and step.op_type == "Add" and (increment := self._increment(step, name, carried[k])):
                self.increments[k] = increment
            elif step and _appends(step, name) and uses[name] == uses[source] == uses[result] == 1:
                self.collectors[k] = step
            elif source != name:
                self.states.append(k)

    def _increment(self, addition: Step, name: str, start: Operand) -> Value | None:
        others = [x for x in addition.inputs if _maker(self.body, x)[0] != name]
        if len(others) != 1 or not isinstance(start, Value) or start.dtype.kind != "i" or start.size != 1:
            return None
        if not self.body.needed(others)[1].isdisjoint(self.body.inputs):
            return None
        (increment,) = self.subgraph([None] * len(self.body.inputs), others)
        return increment if increment.size == 1 and increment.rank <= start.rank else None

    def _carried_after(self, steps: Value, states: Values) -> list[Any]:
        carried = dict(enumerate(self.carried)) | dict(zip(self.states, states, strict=True))
        for k, increment in self.increments.items():
            carried[k] = carried[k] + ops.cast(steps, increment.dtype) * increment
        return list(carried.values())

    def _trace(self, number: Value, states: Values, wanted: Sequence[str]) -> list[Any]:
        return self._call(number + self.done, self._carried_after(number, states), wanted)

    def _call(self, number: Value, carried: Sequence[Any], wanted: Sequence[str] | None = None) -> list[Any]:
        """The step number and the condition are scalars, unless the body declares them as vectors."""
        declared = [self.body.declared.get(name) for name in self.body.inputs[:2]]
        given = zip([number, const(True)], declared, strict=True)
        leading = [ops.unsqueeze(x, 0) if type_ and type_.shape else x for x, type_ in given]
        return self.subgraph([*leading, *carried], wanted)

    @property
    def _state_names(self) -> list[str]:
        return [self.body.outputs[1 + k] for k in self.states]

    @property
    def _initial_states(self) -> list[Value]:
        return tensors([self.carried[k] for k in self.states])

    @property
    def _stacked_names(self) -> list[str]:
        return [*(step.inputs[1] for step in self.collectors.values()), *self.emitted]

    def _held(self) -> list[Any]:
        return [self.going, *self.carried, *(x for chunks in self.chunks for x in chunks)]

    def run(self) -> list[Operand]:
        with self.prober.holding(self._held):
            while not (self.done < _ROLLING_ATTEMPTS and self._attempt(self._roll)) and self._goes_on():
                self._unroll_one_step()
        if not all(self.chunks):
            self.chunks = [[ops.full((0, *x.shape), 0, x.dtype)] for x in self._sample_outputs()]
        return [*self.carried, *(ops.concat(chunks, 0) for chunks in self.chunks)]

    def _attempt(self, action: Callable[[], None]) -> bool:
        """Whether the action could be traced. If not, it leaves nothing behind."""
        restore = self.prober.checkpoint()
        before = self.going, list(self.carried), self.done, list(map(list, self.chunks))
        try:
            action()
        except VaryingError:
            restore()
            self.going, self.carried, self.done, self.chunks = before
            return False
        return True

    def _sample_outputs(self) -> list[Any]:
        """Values with the types of one step's scan outputs, for a loop that takes no step."""
        try:
            return tensors(self._call(const(0, INT64), self.carried, self.emitted))
        except (ShapeError, VaryingError):
            if not all(name in self.body.declared for name in self.emitted):
                raise
            return [self.body.declared[name] for name in self.emitted]

    def _goes_on(self) -> bool:
        if self.limit is not None and not scope.at_least(only(self.prober.dims(self.limit)), self.done + 1):
            return False
        return bool(only(self.prober.ints(self.going)))

    def _unroll_one_step(self) -> None:
        _limit_unrolling(self.done + 1)
        budget = self.subgraph.importer.budget
        probes, nodes = self.prober.costly_probes, budget.step_count
        going, *results = self._call(const(self.done, INT64), self.carried)
        self.going, self.done = as_one_number(going, "the condition"), self.done + 1
        # The first steps may probe what later ones reuse. After them, every step is like this one.
        if self.done > _ROLLING_ATTEMPTS and self.limit is not None and as_array(self.going):
            left = scope.estimate(only(self.prober.dims(self.limit))) - self.done
            self.prober.expect(left * (self.prober.costly_probes - probes))
            if _maker(self.body, self.body.outputs[0])[0] == self.body.inputs[1]:  # it cannot stop early
                _limit_unrolling(self.done + left)
                budget.expect(left * (budget.step_count - nodes))
        self.carried, ys = results[: len(self.carried)], results[len(self.carried) :]
        for chunks, y in zip(self.chunks, ys, strict=True):
            require(isinstance(y, Value), "a scan output is a sequence")
            chunks.append(ops.unsqueeze(y, 0))

    def _roll(self) -> None:
        """Takes all the remaining steps as one node."""
        steps = self._count()
        if steps is not None:
            self._scan(steps)
        elif self.prober.counts_every_loop or not self._stacked_names or not self._attempt(self._fill_tables):
            self._count_first()

    def _count_first(self) -> None:
        """Runs a `while` for the states and the count alone, and then a `scan` if more is needed."""
        _, counted, states, _ = self._while()
        if self._stacked_names or (self.prober.counts_every_loop and self.prober.can_probe(counted)):
            self._scan(only(self.prober.dims(counted)))
        else:
            self.carried = self._carried_after(counted, states)

    def _fill_tables(self) -> None:
        """Takes the steps of a loop that stops on data, each only once."""
        parameters = [ops.parameter(state.type) for state in self._initial_states]
        number = ops.parameter(TensorType(INT64, ()))
        row = [x.type for x in tensors(self._trace(number, parameters, self._stacked_names))]
        size = total(product(x.shape) * x.dtype.itemsize for x in row)
        row_bytes = max(scope.estimate(size), 1)
        rows = min(max(_FIRST_BYTES // row_bytes, _FIRST_ROWS[0]), _FIRST_ROWS[-1])
        if rows > _FIRST_ROWS[0]:  # so that a call with far larger rows gets a variant with fewer of them
            scope.at_least(_GROWTH**2 * _FIRST_BYTES, rows * size, assume=True)
        known = None if self.limit is None else as_array(self.limit)
        limit = None if known is None else int(known)
        while limit is None or self.done < limit:
            if rows * row_bytes > _MOST_BYTES or self.done + rows >= limits.MAX_LOOP_STEPS:
                return self._count_first()
            rows = rows if limit is None else min(rows, limit - self.done)
            going, counted, states, tables = self._while(rows, row)
            with self.prober.holding(partial(list, [going, *states, *tables])):
                steps = only(self.prober.dims(counted))
            is_last = self.done + rows == limit or not scope.at_least(steps, rows)
            if scope.at_least(steps, 1):
                self._take(
                    steps, states, [ops.slice_axis(x, 0, 0, steps if is_last else rows) for x in tables]
                )
            if is_last:
                break
            self.going, self.done, rows = going, self.done + rows, rows * _GROWTH

    def _count(self) -> Dim | None:
        restore = self.prober.checkpoint()
        try:
            if not self.prober.is_switch(self.going):
                return None
            if not only(self.prober.ints(self.going)):
                return 0
            limit = MAX_SIZE if self.limit is None else only(self.prober.dims(self.limit)) - self.done
            if not scope.at_least(limit, 1, assume=True):
                return 0
            counter = Var("step", min(limit, MAX_SIZE) if isinstance(limit, int) else limit)
            states = [ops.parameter(state.type) for state in self._initial_states]
            (going,) = self._trace(sizes(counter.expr), states, self.body.outputs[:1])
            steps = steps_while(as_one_number(going, "the condition"), counter, self._as_size)
        except VaryingError:
            steps = None
        if steps is None or scope.counters(steps):
            restore()
            return None
        if steps == MAX_SIZE:
            raise limits.exceeded("it never stops, or its count of steps", MAX_SIZE, "check its condition")
        return steps

    def _as_size(self, value: Value) -> Dim | None:
        """The integer as a size, even behind the casts to float that Keras puts around comparisons."""
        if (size := as_uniform_size(value)) is not None:
            return size
        while isinstance(value.op, View) or (
            isinstance(value.op, Cast) and value.dtype.kind == "f" and value.dtype.itemsize >= 4
        ):
            (value,) = value.inputs
        return only(self.prober.dims(value)) if value.dtype.kind in "iu" else None

    def _while(
        self, rows: int | None = None, row: Sequence[TensorType] = ()
    ) -> tuple[Value, Value, list[Value], list[Value]]:
        """Gives the last condition, the number of steps taken, the final states, and the tables.

        With `rows` it takes at most that many steps. Each writes a `row` of what the loop stacks.
        """
        count, most = len(self.states), limits.MAX_LOOP_STEPS - self.done

        def within_limit(going: Value, number: Value) -> Value:
            going = as_one_number(going, "the condition")
            require(going.dtype == BOOL, f"the condition is {going.dtype}, not bool")
            return going if self.limit is None else going & (number + self.done < self.limit)

        def step(carries: Values) -> Values:
            _, number, *rest = carries
            states, tables = rest[:count], rest[count + 1 :]
            wanted = [self.body.outputs[0], *self._state_names, *(self._stacked_names if rows else ())]
            going, *results = self._trace(number, states, wanted)
            going, states = within_limit(going, number + 1), _unchanged_types(results[:count], states)
            if rows:
                ys, at = tensors(results[count:]), [ops.minimum(number, rows - 1)]
                tables = [ops.scatter(table, at, y) for table, y in zip(tables, ys, strict=True)]
                return [going & (number + 1 < rows), number + 1, *states, going, *tables]
            fix = "check the loop's condition, which may never become false (see docs/limits.md)"
            taken = ops.bounded(number + 1 + self.done, 0, limits.MAX_LOOP_STEPS, "the number of steps", fix)
            return [going & (number < most), taken - self.done, *states]

        zero = const(0, INT64)
        going = within_limit(self.going, zero)
        tables = [going, *(ops.full((rows, *x.shape), 0, x.dtype) for x in row)] if rows else []
        going, taken, *rest = closure.while_loop(step, [going, zero, *self._initial_states, *tables])
        return rest[count] if rows else going, taken, rest[:count], rest[count + 1 :]

    def _scan(self, steps: Dim) -> None:
        def step(number: Dim, states: Values) -> tuple[Values, Values]:
            results = self._trace(sizes(number), states, [*self._state_names, *self._stacked_names])
            return _unchanged_types(results[: len(states)], states), tensors(results[len(states) :])

        if scope.at_least(steps, 1, assume=True):
            with self.subgraph.importer.budget.repeating(steps):
                states, ys = counted_scan(step, self._initial_states, steps)
            self._take(steps, states, ys)

    def _take(self, steps: Dim, states: Values, ys: Values) -> None:
        """Moves on by some steps, given the states after them and what they stacked."""
        self.carried = self._carried_after(sizes(steps), states)
        for (k, collector), y in zip(self.collectors.items(), ys, strict=False):
            if isinstance(self.carried[k], TensorList):
                self.carried[k] = extend(self.carried[k], y)
            else:
                axis = collector.attributes["axis"]
                self.carried[k] = concat(self.carried[k], join_items(y, axis), axis=axis)
        for chunks, y in zip(self.chunks, ys[len(self.collectors) :], strict=True):
            chunks.append(y)


def _appends(step: Step, name: str) -> bool:
    given = [x for x in step.inputs if x]
    return step.op_type in ("SequenceInsert", "Concat") and len(given) == 2 and given[0] == name


@lowering("Loop", keeps_halves=True, note="unrolled if a shape changes from step to step")
def loop(
    limit: Value | None = None,
    condition: Value | None = None,
    *carried: Operand,
    body: Subgraph,
    outputs: int,
    prober: Prober,
) -> list[Operand]:
    counts = len(body.body.inputs) - 2, len(body.body.outputs) - 1
    if not len(carried) == counts[0] <= counts[1] or outputs > counts[1]:
        raise ModelError(f"its {len(carried)} carried values and {outputs} outputs do not match its body")
    going = const(True) if condition is None else as_one_number(condition, "the condition")
    return _Loop(body, limit and as_one_number(limit, "the trip count"), going, carried, prober).run()


def _scan_or_unroll(body: Subgraph, states: Values, xs: Values, prober: Prober) -> tuple[Values, Values]:
    steps = xs[0].shape[0]
    for x in xs:
        require(
            scope.equal(x.shape[0], steps, assume=True), f"its inputs have {steps} and {x.shape[0]} steps"
        )

    def step(carries: Values, inputs: Values) -> tuple[Values, Values]:
        results = body([*carries, *inputs])
        return _unchanged_types(results[: len(carries)], carries), tensors(results[len(carries) :])

    restore = prober.checkpoint()
    try:
        return closure.scan(step, states, xs)
    except VaryingError:
        restore()
    _limit_unrolling(count := scope.specialise(steps))
    require(count > 0, "without any step, the shapes of its outputs are unknown")
    rows: list[Values] = []
    for time in range(count):
        probes = prober.costly_probes
        with prober.holding(lambda: [y for row in rows for y in row]):
            results = body([*states, *(ops.index_axis(x, 0, time) for x in xs)])
        prober.expect((count - 1 - time) * (prober.costly_probes - probes) if time else 0)
        states = results[: len(states)]
        rows.append(results[len(states) :])
    return states, [ops.stack(column) for column in zip(*rows, strict=True)]


def _each(name: str, given: Sequence[int], count: int) -> Sequence[int]:
    if given and len(given) != count:
        raise ModelError(f"{name} has {len(given)} entries, but needs {count}")
    return given or [0] * count


def _directed(values: Values, backwards: Sequence[int]) -> list[Value]:
    return [ops.flip(x, 0) if flag else x for x, flag in zip(values, backwards, strict=True)]


def _split_operands(operands: Values, sequences: int, body: Subgraph) -> tuple[Values, Values]:
    if not 0 < sequences <= len(operands) or len(body.body.outputs) < len(operands) - sequences:
        raise ModelError(f"its {len(operands)} inputs, {sequences} of them scanned, do not match its body")
    return operands[:-sequences], operands[-sequences:]


@lowering("Scan", since=9, keeps_halves=True)
def scan(
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    prober: Prober,
) -> list[Value]:
    states, xs = _split_operands(operands, num_scan_inputs, body)
    xs = [
        ops.move_axis(x, axis, 0)
        for x, axis in zip(xs, _each("scan_input_axes", scan_input_axes, len(xs)), strict=True)
    ]
    xs = _directed(xs, _each("scan_input_directions", scan_input_directions, len(xs)))
    states, ys = _scan_or_unroll(body, states, xs, prober)
    ys = _directed(ys, _each("scan_output_directions", scan_output_directions, len(ys)))
    axes = _each("scan_output_axes", scan_output_axes, len(ys))
    return [*states, *(ops.move_axis(y, 0, axis) for y, axis in zip(ys, axes, strict=True))]


@lowering("Scan", since=8, keeps_halves=True, note="without sequence_lens at opset 8")
def batched_scan(
    lengths: Value | None,
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    prober: Prober,
) -> list[Value]:
    """The Scan of opset 8, in which every operand has a batch axis in front."""
    if lengths is not None:
        raise UnsupportedError("it has sequence_lens. Fix: export at opset 9 or later")
    _split_operands(operands, num_scan_inputs, body)
    require(all(x.rank for x in operands), "every input needs a batch axis")

    def row(_: Values, inputs: Values) -> tuple[Values, Values]:
        return [], scan(
            *inputs,
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
            prober=prober,
        )

    return closure.scan(row, [], operands)[1]
