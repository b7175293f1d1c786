"""Which elements of a graph's values are mere copies of which others.

Every element that is computed, or is an input, has a number of its own. A copy has the number of its
original, so two values with equal numbers are the same whatever views and joins lie between them.
"""

from __future__ import annotations

import math

import numpy as np

from cellfuse.errors import InputError
from cellfuse.ir import ops
from cellfuse.ir import primitives as p
from cellfuse.ir.control import Scan
from cellfuse.ir.folding import as_scalar
from cellfuse.ir.graph import INT64, Graph, Node, TensorType, Value, following, reachable
from cellfuse.ir.interpreter import interpret
from cellfuse.ir.scope import Scope
from cellfuse.ir.symbolic import Dim, Symbol, evaluate, leaves

_TRIAL_SIZES = (2, 3, *(1 << n for n in range(2, 17)))
_ROUNDING = (
    "QuantizeLinear ",
    "DequantizeLinear ",
    "DynamicQuantizeLinear ",
    "QLinearConcat ",
    "MatMulInteger ",
)


def only_rounds(value: Value) -> bool:
    """Whether the value is a stage of taking its data to a quantised model's levels, or back."""
    return isinstance(value.op, p.Elementwise | p.Cast) and value.node.origin.startswith(_ROUNDING)


def copied(value: Value) -> tuple[Value, ...]:
    """The operands whose elements the value only selects, rearranges, joins or quantises."""
    match value.op:
        case p.View() | p.Concat() | p.Pad() | p.Cast() | p.ScaleGradient():
            return value.inputs
        case p.Gather() if is_constant(*_indices(value)) or value.type == value.inputs[0].type:
            return value.inputs[:1]
        case p.Scatter(function=None) if is_constant(*_indices(value)):
            return value.inputs[:2]
        case p.Elementwise("where") if _is_end_of_ragged_loop(value):
            return value.inputs[1:2]
        case p.Elementwise(function) if only_rounds(value):
            return value.inputs[1:2] if function == "where" else value.inputs[:1]
    return ()


def unrounded(value: Value) -> Value:
    """The value before it was reshaped or quantised."""
    while only_rounds(value := ops.behind_reshapes(value)):
        (value,) = copied(value)
    return value


def originals(value: Value) -> list[Value]:
    """The inputs, constants and computed values of which this one is made."""
    return [x for x in following([value], copied) if not copied(x)]


def is_copy_of_inputs(value: Value) -> bool:
    return all(isinstance(x.op, p.Parameter) for x in originals(value))


def is_constant(*values: Value) -> bool:
    """Whether the values follow from constants and shapes alone."""
    return not any(isinstance(x.op, p.Parameter) for x in reachable(values))


def _indices(value: Value) -> tuple[Value, ...]:
    return value.inputs[1 + isinstance(value.op, p.Scatter) :]


def _is_end_of_ragged_loop(value: Value) -> bool:
    """Whether the value is a ragged loop's final state, in which ONNX puts zeros for rows without steps."""
    _, final, otherwise = value.inputs
    return isinstance(final.op, Scan) and final.op.ragged and as_scalar(otherwise) == 0


class Numbering:
    """Numbers the elements of values, with each dynamic axis at a small size that the model takes."""

    def __init__(self, scope: Scope) -> None:
        self._sizes = {x: scope.hints.get(x, _trial_size(scope, x)) for x in scope.symbols}
        self._numbers: dict[Value, np.ndarray] = {}
        self._count = 0

    def size(self, size: Dim) -> int:
        return int(evaluate(size, self._sizes))

    def __getitem__(self, value: Value) -> np.ndarray:
        for x in following([value], lambda x: () if x in self._numbers else copied(x)):
            if x not in self._numbers:
                self._numbers[x] = self._copy(x) if copied(x) else self._original(x)
        return self._numbers[value]

    def _original(self, value: Value) -> np.ndarray:
        shape = [max(self.size(size), 0) for size in value.shape]
        start, self._count = self._count, self._count + math.prod(shape)
        numbers = np.arange(start, self._count).reshape(shape)
        op = value.op
        if isinstance(op, Scan) and value.index >= op.carry_count and not op.ragged and numbers.size:
            results = [ops.behind_reshapes(x) for x in op.body.results]
            if (slot := results.index(results[value.index])) < op.carry_count:  # a record of this carry
                numbers[0 if op.reverse else -1] = self[value.node.outputs[slot]].reshape(shape[1:])
        return numbers

    def _copy(self, value: Value) -> np.ndarray:
        arrays = [self._numbers[x] for x in copied(value)]
        is_indexed = isinstance(value.op, p.Gather | p.Scatter)
        # A gather by data that keeps the shape sorts rows by length, or puts them back.
        if isinstance(value.op, p.Cast | p.Elementwise) or (is_indexed and not is_constant(*_indices(value))):
            return arrays[0]
        operands = tuple(ops.parameter(TensorType(INT64, x.shape)) for x in copied(value))
        node = Node(value.op, [*operands, *(_indices(value) if is_indexed else ())])
        try:
            return interpret(Graph(operands, node.outputs), arrays, self._sizes)[0]
        except (ValueError, IndexError, InputError):  # the trial sizes break a guard that ties several axes
            return self._original(value)


def _trial_size(scope: Scope, symbol: Symbol) -> int:
    guards = [x for x in scope.guards if leaves(x.value) == {symbol}]
    return next((n for n in _TRIAL_SIZES if all(x.holds({symbol: n}) for x in guards)), 1)
