"""RNN, GRU and LSTM: a cell of plain maths each, and one wrapper that makes a scan of any cell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeAlias

from cellfuse.errors import ModelError
from cellfuse.frontend.operators import pointwise
from cellfuse.frontend.operators.indexing import checked_lengths
from cellfuse.frontend.table import Flag, lowering
from cellfuse.ir import closure, ops, scope
from cellfuse.ir.graph import Value
from cellfuse.ir.primitives import require
from cellfuse.ir.symbolic import Dim

Activation: TypeAlias = Callable[[Value], Value]
Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
Values: TypeAlias = Sequence[Value]
Cell: TypeAlias = Callable[[Value, Values], Values]  # one step's input and the states -> the states, h first
Walk: TypeAlias = Callable[[int, Value, Values, "Value | None", bool], tuple[Values, Value]]

# Each function, and which of alpha and beta it takes: True where it has no default.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], dict[str, bool]]] = {
    "relu": (pointwise.relu, {}),
    "tanh": (ops.tanh, {}),
    "sigmoid": (ops.sigmoid, {}),
    "softsign": (pointwise.softsign, {}),
    "softplus": (pointwise.softplus, {}),
    "leakyrelu": (pointwise.leaky_relu, {"alpha": False}),
    "thresholdedrelu": (pointwise.thresholded_relu, {"alpha": False}),
    "elu": (pointwise.elu, {"alpha": False}),
    "hardsigmoid": (pointwise.hard_sigmoid, {"alpha": False, "beta": False}),
    "affine": (lambda x, alpha, beta=0.0: alpha * x + beta, {"alpha": True, "beta": False}),
    "scaledtanh": (lambda x, alpha, beta: alpha * ops.tanh(beta * x), {"alpha": True, "beta": True}),
}


@dataclass(frozen=True)
class Weights:
    """One direction's, with the gates side by side on the last axis."""

    input: Value
    recurrent: Value
    input_bias: Value | None
    recurrent_bias: Value | None
    # Where each of the cell's gates lies, if not in the cell's own order.
    order: Sequence[int] = field(default=(), kw_only=True)

    def gates(self, sums: Value, count: int) -> Values:
        parts = ops.split(sums, count, -1)
        return [parts[n] for n in self.order or range(count)]

    @property
    def bias(self) -> Value | None:
        return self.input_bias and _plus(self.input_bias, self.recurrent_bias)


def _plus(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + bias


def rnn_cell(x: Value, states: Values, w: Weights, f: Activation) -> Values:
    return [f(_plus(x @ w.input, w.bias) + states[0] @ w.recurrent)]


def gru_cell(
    x: Value, states: Values, w: Weights, f: Activation, g: Activation, linear_before_reset: bool
) -> Values:
    """One step of a GRU, whose gates are in the order update, reset, candidate."""
    (h,) = states
    if linear_before_reset:
        x_z, x_r, x_n = w.gates(_plus(x @ w.input, w.input_bias), 3)
        h_z, h_r, h_n = w.gates(_plus(h @ w.recurrent, w.recurrent_bias), 3)
        memory = f(x_r + h_r) * h_n
    else:
        x_z, x_r, x_n = ops.split(_plus(x @ w.input, w.bias), 3, -1)
        gates, candidate = ops.split(w.recurrent, [2 * h.shape[-1], h.shape[-1]], -1)
        h_z, h_r = ops.split(h @ gates, 2, -1)
        memory = (f(x_r + h_r) * h) @ candidate
    update = f(x_z + h_z)
    return [(1 - update) * g(x_n + memory) + update * h]


def lstm_cell(
    x: Value,
    states: Values,
    w: Weights,
    peepholes: Value | None,
    functions: Sequence[Activation],
    input_forget: bool,
) -> Values:
    h, c = states
    sums = w.gates(_plus(x @ w.input, w.bias) + h @ w.recurrent, 4)
    return lstm_gates(sums, c, peepholes, functions, input_forget)


def lstm_gates(
    sums: Values, c: Value, peepholes: Value | None, functions: Sequence[Activation], input_forget: bool
) -> Values:
    """An LSTM's new h and c. Gates come as input, output, forget, candidate; peepholes likewise."""
    f, g, h = functions
    a_i, a_o, a_f, a_c = sums
    p_i, p_o, p_f = (None, None, None) if peepholes is None else ops.split(peepholes, 3, -1)
    admit = f(_plus(a_i, p_i and p_i * c))
    forget = 1 - admit if input_forget else f(_plus(a_f, p_f and p_f * c))
    c = forget * c + admit * g(a_c)
    return [f(_plus(a_o, p_o and p_o * c)) * h(c), c]


class Layer:
    """What the recurrent operators share: shapes, directions, activations, lengths and layout."""

    def __init__(
        self,
        x: Value,
        w: Value,
        r: Value,
        bias: Value | None,
        gates: int,
        defaults: Sequence[str],
        layout: int,
        *,
        activations: Sequence[str] | None = None,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        clip: float | None = None,
        direction: Direction = "forward",
        hidden_size: int | None = None,
    ) -> None:
        require(x.rank == r.rank == 3, f"X and R need rank 3, but are {x.type} and {r.type}")
        self.x, self.w, self.r, self.bias, self.layout = ops.move_axis(x, layout, 0), w, r, bias, layout
        self.reversed = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
        self.hidden: Dim = r.shape[2] if hidden_size is None else hidden_size
        self.steps, self.rows, features = self.x.shape
        count, width = len(self.reversed), gates * self.hidden
        self.expect("R", r, (count, width, self.hidden))
        if w.rank == 3:
            fits = scope.equal(w.shape[2], features, assume=True)
            require(fits, f"X has {features} features per step, but W expects {w.shape[2]}")
        self.expect("W", w, (count, width, features))
        self.expect("B", bias, (count, 2 * width))
        self.functions = _activations(activations, defaults, count, activation_alpha, activation_beta, clip)

    def expect(self, name: str, value: Value | None, shape: Sequence[Dim]) -> None:
        if value is not None:
            context = (
                f"{len(self.reversed)} direction(s), batch size {self.rows} and hidden size {self.hidden}"
            )
            require(
                scope.same_shape(value.shape, shape),
                f"{name} is {list(value.shape)}, but with {context} it must be {list(shape)}",
            )

    def weights(self, direction: int) -> Weights:
        w, r = (ops.transpose(ops.index_axis(x, 0, direction), (1, 0)) for x in (self.w, self.r))
        if self.bias is None:
            return Weights(w, r, None, None)
        return Weights(w, r, *ops.split(ops.index_axis(self.bias, 0, direction), 2, 0))

    def run(self, walk: Walk, lengths: Value | None, **initial: Value | None) -> list[Value]:
        """Gives Y and each final state. `walk(direction, x, states, lengths, reverse)` runs one direction."""
        shape = [self.rows, self.hidden]
        shape.insert(self.layout, len(self.reversed))
        for name, state in initial.items():
            self.expect(name, state, shape)
        lengths = lengths and checked_lengths(lengths, self.rows, self.steps)
        zeros = ops.full((self.rows, self.hidden), 0, self.x.dtype)
        finals, ys = [], []
        for direction, reverse in enumerate(self.reversed):
            states: Values = [
                zeros if x is None or self.steps == 0 else ops.index_axis(x, self.layout, direction)
                for x in initial.values()
            ]
            states, y = walk(direction, self.x, states, lengths, reverse)
            if lengths is not None:
                # A row without steps ends in zeros, not in its initial state, as in onnxruntime.
                started = ops.unsqueeze(lengths, 1) > 0
                states = [
                    s if x is None else ops.where(started, s, 0)
                    for s, x in zip(states, initial.values(), strict=True)
                ]
            finals.append(states)
            ys.append(ops.move_axis(y, 0, self.layout))
        return [
            ops.stack(ys, 1 + self.layout),
            *(ops.stack(x, self.layout) for x in zip(*finals, strict=True)),
        ]


def _activations(
    names: Sequence[str] | None,
    defaults: Sequence[str],
    directions: int,
    alphas: Sequence[float],
    betas: Sequence[float],
    clip: float | None,
) -> list[list[Activation]]:
    """Each direction's functions. `clip` limits the input of all but the third, which reads LSTM's c."""
    if clip is not None and not clip > 0:
        raise ModelError(f"clip is {clip}, but must be positive")
    needed = len(defaults) * directions
    names = names or [*defaults] * directions
    if len(names) != needed and (needed, len(names)) != (1, 2):
        raise ModelError(f"it lists {len(names)} activations, but needs {needed}")
    queues = {"alpha": list(alphas), "beta": list(betas)}
    functions = [_activation(name, queues) for name in names[:needed]]
    if clip is not None:
        functions = [
            f if n % len(defaults) == 2 else partial(_clipped, f, clip) for n, f in enumerate(functions)
        ]
    return [functions[start : start + len(defaults)] for start in range(0, needed, len(defaults))]


def _clipped(function: Activation, limit: float, x: Value) -> Value:
    return function(ops.clamp(x, -limit, limit))


def _activation(name: str, queues: dict[str, list[float]]) -> Activation:
    if name.lower() not in _ACTIVATIONS:
        raise ModelError(f"the activation {name!r} is none of {', '.join(_ACTIVATIONS)}")
    function, parameters = _ACTIVATIONS[name.lower()]
    arguments: dict[str, Any] = {}
    for parameter, required in parameters.items():
        if queues[parameter]:
            arguments[parameter] = queues[parameter].pop(0)
        elif required:
            raise ModelError(
                f"the activation {name} has no default {parameter}. Fix: set activation_{parameter}."
            )
    return partial(function, **arguments)


def run_cell(
    cell: Cell, x: Value, states: Values, lengths: Value | None, reverse: bool
) -> tuple[Values, Value]:
    """Runs a cell over time. Gives the last states, and h at every step."""

    def step(states: Values, inputs: Values) -> tuple[Values, Values]:
        states = cell(inputs[0], states)
        return states, states[:1]

    states, (y,) = closure.scan(step, states, [x], reverse=reverse, lengths=lengths)
    return states, y


def scanning(cells: Callable[[int], Cell]) -> Walk:
    """Runs each direction's cell."""
    return lambda direction, *operands: run_cell(cells(direction), *operands)


@lowering("RNN", passes_to=Layer.__init__)
def rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    layout: Flag = 0,
    output_sequence: int = 0,  # says only whether Y may be left out
    **attributes: Any,
) -> list[Value]:
    layer = Layer(x, w, r, bias, 1, ["Tanh"], layout, **attributes)
    walk = scanning(lambda d: partial(rnn_cell, w=layer.weights(d), f=layer.functions[d][0]))
    return layer.run(walk, lengths, initial_h=initial_h)


@lowering("GRU", passes_to=Layer.__init__)
def gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    layout: Flag = 0,
    linear_before_reset: int = 0,
    output_sequence: int = 0,
    **attributes: Any,
) -> list[Value]:
    layer = Layer(x, w, r, bias, 3, ["Sigmoid", "Tanh"], layout, **attributes)

    def cell(d: int) -> Cell:
        f, g = layer.functions[d]
        return partial(gru_cell, w=layer.weights(d), f=f, g=g, linear_before_reset=bool(linear_before_reset))

    return layer.run(scanning(cell), lengths, initial_h=initial_h)


LSTM_ACTIVATIONS = ("Sigmoid", "Tanh", "Tanh")


@lowering("LSTM", passes_to=Layer.__init__)
def lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: Flag = 0,
    layout: Flag = 0,
    output_sequence: int = 0,
    **attributes: Any,
) -> list[Value]:
    layer = Layer(x, w, r, bias, 4, LSTM_ACTIVATIONS, layout, **attributes)
    layer.expect("P", peepholes, (len(layer.reversed), 3 * layer.hidden))

    def cell(d: int) -> Cell:
        w, p, fs = layer.weights(d), peepholes and ops.index_axis(peepholes, 0, d), layer.functions[d]
        return partial(lstm_cell, w=w, peepholes=p, functions=fs, input_forget=bool(input_forget))

    return layer.run(scanning(cell), lengths, initial_h=initial_h, initial_c=initial_c)
