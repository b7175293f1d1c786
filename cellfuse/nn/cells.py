"""Stacked recurrent layers over ragged batches, in ChainerX's layouts, and Chainer's LSTM step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from sys import modules
from typing import Any

from cellfuse.base.options import Options
from cellfuse.frontend.operators import recurrent
from cellfuse.frontend.operators.recurrent import Weights
from cellfuse.frontend.python.array import TracedArray, value_of, widened
from cellfuse.frontend.python.steps import TracedSteps, as_steps
from cellfuse.frontend.python.trace import running
from cellfuse.functions.arguments import Static
from cellfuse.functions.programs import Programs
from cellfuse.ir import ops, scope
from cellfuse.ir.graph import Value
from cellfuse.ir.primitives import require
from cellfuse.ir.symbolic import Dim
from cellfuse.nn.dropping import as_argument, dropping
from cellfuse.nn.operation import floats, named, operation, whole
from cellfuse.nn.ragged import Ragged
from cellfuse.nn.stacks import ACTIVATIONS, GATE_ORDERS, LSTM_FUNCTIONS, cell_of, run_stack
from cellfuse.runtime.arrays.dynamo import DYNAMO, is_watched, unwatched

Nested = Sequence[Sequence[Any]]


@dataclass(frozen=True)
class _Kind:
    name: str
    cell: str  # a key of GATE_ORDERS
    directions: int
    activation: str = "tanh"


_LSTM, _BILSTM = _Kind("n_step_lstm", "lstm", 1), _Kind("n_step_bilstm", "lstm", 2)
_GRU, _BIGRU = _Kind("n_step_gru", "gru", 1), _Kind("n_step_bigru", "gru", 2)


def n_step_lstm(
    n_layers: int,
    hx: Any,
    cx: Any,
    ws: Nested,
    bs: Nested,
    xs: Sequence[Any],
    *,
    dropout_ratio: float = 0,
    seed: int | None = None,
) -> tuple[Any, Any, Any]:
    """Stacked LSTM layers. Gives `(hy, cy, ys)`: each row's last state, and the last layer's outputs.

    Args:
        hx, cx: `[n_layers, B, H]`.
        ws: for each layer 8 matrices: `[H, in]` for the input, forget, candidate and output gates,
            then `[H, H]` for the same.
        bs: for each layer 8 vectors `[H]`, in the same order.
        xs: a list over time of `[B_t, I]`, where `B_0` is `B` and no `B_t` is above the one before.
        dropout_ratio: the share of inputs that is dropped in each layer but the first.
        seed: fixes what is dropped. By default it is new in each call.
    """
    return _call(_LSTM, n_layers, hx, cx, ws, bs, xs, dropout_ratio, seed)


def n_step_bilstm(
    n_layers: int,
    hx: Any,
    cx: Any,
    ws: Nested,
    bs: Nested,
    xs: Sequence[Any],
    *,
    dropout_ratio: float = 0,
    seed: int | None = None,
) -> tuple[Any, Any, Any]:
    """`n_step_lstm` in both directions. States and weights are indexed by `2 * layer + direction`."""
    return _call(_BILSTM, n_layers, hx, cx, ws, bs, xs, dropout_ratio, seed)


def n_step_gru(
    n_layers: int,
    hx: Any,
    ws: Nested,
    bs: Nested,
    xs: Sequence[Any],
    *,
    dropout_ratio: float = 0,
    seed: int | None = None,
) -> tuple[Any, Any]:
    """As `n_step_lstm`, with 6 matrices a layer: reset, update and candidate, twice. Gives `(hy, ys)`."""
    return _call(_GRU, n_layers, hx, None, ws, bs, xs, dropout_ratio, seed)


def n_step_bigru(
    n_layers: int,
    hx: Any,
    ws: Nested,
    bs: Nested,
    xs: Sequence[Any],
    *,
    dropout_ratio: float = 0,
    seed: int | None = None,
) -> tuple[Any, Any]:
    """`n_step_gru` in both directions. States and weights are indexed by `2 * layer + direction`."""
    return _call(_BIGRU, n_layers, hx, None, ws, bs, xs, dropout_ratio, seed)


def n_step_rnn(
    n_layers: int,
    hx: Any,
    ws: Nested,
    bs: Nested,
    xs: Sequence[Any],
    activation: str = "tanh",
    *,
    dropout_ratio: float = 0,
    seed: int | None = None,
) -> tuple[Any, Any]:
    """As `n_step_lstm`, with 2 matrices a layer, and "tanh" or "relu". Gives `(hy, ys)`."""
    return _call(
        _Kind("n_step_rnn", "rnn", 1, activation), n_layers, hx, None, ws, bs, xs, dropout_ratio, seed
    )


def n_step_birnn(
    n_layers: int,
    hx: Any,
    ws: Nested,
    bs: Nested,
    xs: Sequence[Any],
    activation: str = "tanh",
    *,
    dropout_ratio: float = 0,
    seed: int | None = None,
) -> tuple[Any, Any]:
    """`n_step_rnn` in both directions. States and weights are indexed by `2 * layer + direction`."""
    return _call(
        _Kind("n_step_birnn", "rnn", 2, activation), n_layers, hx, None, ws, bs, xs, dropout_ratio, seed
    )


_programs = Programs("auto", Options(), "library", joined=[(0, 6)])  # the position of xs


def _call(
    kind: _Kind, n_layers: Any, hx: Any, cx: Any, ws: Any, bs: Any, xs: Any, ratio: Any, seed: Any
) -> Any:
    if DYNAMO in modules and is_watched():
        return unwatched(_call, kind, n_layers, hx, cx, ws, bs, xs, ratio, seed)
    if running.get() is not None:
        return _n_step(kind, n_layers, hx, cx, ws, bs, xs, ratio, seed)
    return _programs.call(
        _n_step, (Static(kind), Static(n_layers), hx, cx, ws, bs, xs, Static(ratio), as_argument(seed)), {}
    )


def _n_step(
    kind: _Kind, n_layers: Any, hx: Any, cx: Any, ws: Any, bs: Any, xs: Any, dropout_ratio: Any, seed: Any
) -> tuple[Any, ...]:
    with named(kind.name):
        require(kind.activation in ACTIVATIONS, f"activation is {kind.activation!r}, not 'tanh' or 'relu'")
        count, steps = whole(n_layers, "n_layers", 1) * kind.directions, as_steps(xs, "xs")
        require(steps.rows.rank == 2, f"each of xs must be [rows, features], not of rank {steps.rows.rank}")
        dtype = floats(steps.rows, "xs").dtype
        given = {"hx": hx, "cx": cx} if kind.cell == "lstm" else {"hx": hx}
        rows, hidden = _state_sizes(hx)
        initial = [
            _checked(x, name, (count, rows, hidden), dtype, "[layers * directions, rows, units]")
            for name, x in given.items()
        ]
        for name, nest in (("ws", ws), ("bs", bs)):
            require(
                _length(nest) == count,
                f"{name} must be a list of {count} lists, one for each layer and direction",
            )
        drop = dropping(dropout_ratio, "dropout_ratio", seed, count > kind.directions)
        layout = Ragged(steps.counts, steps.rows.shape[0], rows)
        cells = []
        for index in range(count):
            features = steps.rows.shape[1] if index < kind.directions else kind.directions * hidden
            weights = _weights(kind, ws, bs, index, scope.specialise(features), hidden, dtype)
            cells.append(cell_of(kind.cell, weights, kind.activation))
        y, finals = run_stack(cells, kind.directions, widened(steps.rows), initial, drop, layout)
        last = [TracedArray(ops.cast(state, dtype)) for state in finals]
        return *last, TracedSteps(ops.cast(y, dtype), steps.counts)


def _state_sizes(hx: Any) -> tuple[Dim, int]:
    shape = () if hx is None else value_of(hx).shape
    require(
        len(shape) == 3,
        f"hx is {list(shape) if shape else hx}, but must be [layers * directions, rows, units]",
    )
    return shape[1], scope.specialise(shape[2])


def _length(items: Any) -> int | None:
    return len(items) if isinstance(items, Sequence) or getattr(items, "ndim", 0) > 0 else None


def _checked(array: Any, name: str, shape: Sequence[Dim], dtype: Any, meaning: str) -> Value:
    require(array is not None, f"{name} is None, but must be {meaning}")
    x = value_of(array)
    require(
        scope.same_shape(x.shape, shape), f"{name} is {list(x.shape)}, but must be {list(shape)}: {meaning}"
    )
    require(x.dtype == dtype, f"{name} is {x.dtype}, but xs is {dtype}")
    return widened(x)


def _weights(kind: _Kind, ws: Any, bs: Any, index: int, features: int, hidden: int, dtype: Any) -> Weights:
    gates = len(GATE_ORDERS[kind.cell])

    def side(name: str, arrays: Any, first: int, shape: Sequence[int], meaning: str) -> Value:
        require(_length(arrays) == 2 * gates, f"{name}[{index}] must be a list of {2 * gates} arrays")
        parts = [
            _checked(arrays[n], f"{name}[{index}][{n}]", shape, dtype, meaning)
            for n in range(first, first + gates)
        ]
        return ops.move_axis(ops.concat(parts, 0), 0, -1)

    return Weights(
        side("ws", ws[index], 0, (hidden, features), "[units of hx, the layer's inputs]"),
        side("ws", ws[index], gates, (hidden, hidden), "[units of hx, units of hx]"),
        side("bs", bs[index], 0, (hidden,), "[units of hx]"),
        side("bs", bs[index], gates, (hidden,), "[units of hx]"),
    )


def lstm(c_prev: Any, x: Any) -> tuple[Any, Any]:
    """One LSTM step from the sums of its gates. Gives `(c, h)`.

    Args:
        c_prev: `[B, H, ...]`.
        x: `[B', 4 * H, ...]`. Columns `4j` to `4j + 3` are unit `j`'s candidate, input, forget and output.
            If `B'` is below `B`, the other rows of `c` are those of `c_prev`, and `h` has `B'` rows.
    """
    return _lstm((), c_prev=c_prev, x=x)


@operation
def _lstm(settings: tuple[()], c_prev: Value, x: Value) -> tuple[Value, Value]:
    dtype = floats(x, "x").dtype
    require(c_prev.dtype == dtype, f"c_prev is {c_prev.dtype}, but x is {dtype}")
    fits = c_prev.rank >= 2 and scope.same_shape(x.shape[1:], (4 * c_prev.shape[1], *c_prev.shape[2:]))
    fits = fits and scope.at_least(c_prev.shape[0], x.shape[0])
    require(
        fits,
        f"x is {list(x.shape)}, but c_prev {list(c_prev.shape)} needs 4 columns a unit, and no more rows",
    )
    rows, state = x.shape[0], widened(c_prev)
    gates = ops.reshape(widened(x), (rows, state.shape[1], 4, *state.shape[2:]))
    sums = [ops.index_axis(gates, 2, gate) for gate in (1, 3, 2, 0)]
    h, c = recurrent.lstm_gates(sums, ops.slice_axis(state, 0, 0, rows), None, LSTM_FUNCTIONS, False)
    return ops.cast(ops.replace_slice(state, 0, 0, c), dtype), ops.cast(h, dtype)
