"""Stacked recurrent layers: the core of the `n_step` functions and of `cellfuse.torch`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from cellfuse.frontend.operators import pointwise, recurrent
from cellfuse.frontend.operators.recurrent import Cell, Values, Weights
from cellfuse.ir import ops
from cellfuse.ir.graph import Value
from cellfuse.nn.ragged import Ragged

LSTM_FUNCTIONS = (ops.sigmoid, ops.tanh, ops.tanh)
ACTIVATIONS = {"tanh": ops.tanh, "relu": pointwise.relu}
# Where PyTorch and ChainerX keep each of ONNX's gates.
GATE_ORDERS = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn": (0,)}


def cell_of(kind: str, w: Weights, activation: str, projection: Value | None = None) -> Cell:
    """The cell for weights in PyTorch's order of gates. An LSTM's h is multiplied by `projection`."""
    w = replace(w, order=GATE_ORDERS[kind])
    if kind == "gru":
        return partial(recurrent.gru_cell, w=w, f=ops.sigmoid, g=ops.tanh, linear_before_reset=True)
    if kind == "rnn":
        return partial(recurrent.rnn_cell, w=w, f=ACTIVATIONS[activation])

    def lstm(x: Value, states: Values) -> Values:
        h, c = recurrent.lstm_cell(x, states, w, None, LSTM_FUNCTIONS, input_forget=False)
        return [h if projection is None else h @ projection, c]

    return lstm


def run_stack(
    cells: Sequence[Cell],
    directions: int,
    x: Value,
    initial: Values,
    drop: Callable[[Value, int], Value],
    ragged: Ragged | None,
) -> tuple[Value, Values]:
    """Gives the last layer's outputs, and the final states, stacked as `initial` is.

    Args:
        cells: one for each layer and direction, as on the first axis of each of `initial`.
        x: `[steps, rows, features]`, or with `ragged` the rows of all steps, joined. So are the outputs.
        drop: applied to the input of each layer but the first.
    """
    lengths, finals = ragged.lengths if ragged else None, []
    if ragged:
        x, initial = ragged.padded(x), [state + ops.cast(ragged.zero, state.dtype) for state in initial]
    for first in range(0, len(cells), directions):
        x, ys = drop(x, first) if first else x, []
        for index in range(first, first + directions):
            states = [ops.index_axis(state, 0, index) for state in initial]
            final, y = recurrent.run_cell(cells[index], x, states, lengths, index > first)
            finals.append(final)
            ys.append(y)
        x = ops.concat(ys, 2)
    return ragged.joined(x) if ragged else x, [ops.stack(state) for state in zip(*finals, strict=True)]
