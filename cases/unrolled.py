"""Recurrent models as an exporter writes them when it unrolls their loop, and the same models with a Scan."""

import itertools

import numpy as np
from onnx import helper, numpy_helper

from cases.building import make_model, node

FEATURES, ZERO = 32, np.float32(0)


class Writer:
    """Collects nodes. `g.Add(a, b)` adds one and gives its result's name; an array operand is a Constant."""

    def __init__(self, batch, hidden):
        self.batch, self.hidden, self.nodes, self.weights = batch, hidden, [], {}
        self._numbers, self._random = itertools.count(), np.random.default_rng(0)

    def __getattr__(self, op_type):
        def add(*operands, results=1, **attributes):
            inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
            name = f"{op_type}_{next(self._numbers)}"
            outputs = [f"{name}.{n}" for n in range(results)]
            self.nodes.append(node(op_type, inputs, outputs, name=name, **attributes))
            return outputs[0] if results == 1 else outputs

        return add

    def constant(self, array):
        return self.Constant(value=numpy_helper.from_array(np.asarray(array)))

    def weight(self, name, *shape):
        if name not in self.weights:
            self.weights[name] = (self._random.standard_normal(shape) / np.sqrt(shape[-1])).astype(np.float32)
        return name

    def linear(self, name, x, inputs, outputs):
        return self.Gemm(
            x, self.weight(name, outputs, inputs), self.weight(f"{name}_bias", outputs), transB=1
        )

    def norm(self, name, x, size):
        return self.LayerNormalization(x, self.weight(name, size), self.weight(f"{name}_bias", size))

    def state(self, *shape, fill=ZERO):
        if isinstance(self.batch, int):
            return self.constant(np.full((self.batch, *shape), fill))
        sizes = self.Concat(self.Shape("x", start=1, end=2), np.array(shape, np.int64), axis=0)
        return self.ConstantOfShape(sizes, value=numpy_helper.from_array(np.full(1, fill)))

    def gates(self, sums, c, norm=lambda c: c):
        i, f, g, o = self.Split(sums, axis=1, results=4)
        c = norm(self.Add(self.Mul(self.Sigmoid(f), c), self.Mul(self.Sigmoid(i), self.Tanh(g))))
        return self.Mul(self.Sigmoid(o), self.Tanh(c)), c


# Each model gives its first state, its sequences, and its step: from the state and a row of each sequence
# to the next state and an output.


def lstm(g):
    def step(h, c, x):
        n = g.hidden
        h, c = g.gates(g.Add(g.linear("r", h, n, 4 * n), g.linear("w", x, FEATURES, 4 * n)), c)
        return [h, c], h

    return [g.state(g.hidden), g.state(g.hidden)], ["x"], step


def layer_norm_lstm(g):
    def step(h, c, x):
        n = g.hidden
        parts = g.linear("w", x, FEATURES, 4 * n), g.linear("r", h, n, 4 * n)
        sums = g.Add(g.norm("w_norm", parts[0], 4 * n), g.norm("r_norm", parts[1], 4 * n))
        h, c = g.gates(sums, c, lambda c: g.norm("c_norm", c, n))
        return [h, c], h

    return [g.state(g.hidden), g.state(g.hidden)], ["x"], step


def attention_decoder(g, words=50):
    """It attends to the first rows of the input, and feeds on the word that it picked."""
    n = g.hidden
    memory = g.Transpose(g.Slice("x", [0], [20]), perm=[1, 0, 2])
    keys = g.MatMul(memory, g.weight("keys", FEATURES, n))

    def step(h, c, word):
        query = g.Unsqueeze(g.linear("query", h, n, n), [1])
        focus = g.Softmax(g.MatMul(g.Tanh(g.Add(keys, query)), g.weight("score", n, 1)), axis=1)
        context = g.ReduceSum(g.Mul(focus, memory), [1], keepdims=0)
        x = g.Concat(g.Gather(g.weight("embedding", words, FEATURES), word), context, axis=1)
        h, c = g.gates(g.Add(g.linear("r", h, n, 4 * n), g.linear("w", x, 2 * FEATURES, 4 * n)), c)
        scores = g.linear("output", h, n, words)
        return [h, c, g.ArgMax(scores, axis=1, keepdims=0)], scores

    return [g.state(n), g.state(n), g.state(fill=np.int64(1))], [], step


def conv_lstm(g):
    n = g.hidden // 4

    def step(h, c, x):
        filters, bias = g.weight("w", 4 * n, n + 2, 3, 3), g.weight("w_bias", 4 * n)
        h, c = g.gates(g.Conv(g.Concat(x, h, axis=1), g.Mul(filters, np.float32(0.2)), bias, pads=[1] * 4), c)
        return [h, c], h

    return [g.state(n, 4, 4), g.state(n, 4, 4)], [g.Reshape("x", [0, 0, 2, 4, 4])], step


def mamba(g, order=16):
    n = g.hidden
    u, b, c = (
        g.MatMul("x", g.weight(name, FEATURES, k)) for name, k in [("w", n), ("b", order), ("c", order)]
    )
    delta = g.Unsqueeze(g.Softplus(g.MatMul(u, g.weight("delta", n, n))), [3])
    decay = g.Exp(g.Mul(delta, g.Neg(g.Exp(g.weight("a", n, order)))))
    drive = g.Mul(g.Mul(delta, g.Unsqueeze(b, [2])), g.Unsqueeze(u, [3]))

    def step(h, decay, drive, c):
        h = g.Add(g.Mul(decay, h), drive)
        return [h], g.Einsum(h, c, equation="bdn,bn->bd")

    return [g.state(n, order)], [decay, drive, c], step


MODELS = {x.__name__: x for x in (lstm, layer_norm_lstm, attention_decoder, conv_lstm, mamba)}


def _finished(g, steps, outputs):
    g.nodes += [node("Identity", [value], [name]) for name, value in outputs.items()]
    inputs = {"x": (np.float32, [steps, g.batch, FEATURES])}
    return make_model(g.nodes, inputs, dict.fromkeys(outputs, (np.float32, None)), g.weights)


def unrolled(name, steps, batch=1, hidden=64, reverse=False):
    """The model from `x` [steps, batch, FEATURES] to `y`, every step's output, and `h`, the last state."""
    g = Writer(batch, hidden)
    state, sequences, step = MODELS[name](g)
    ys = {}
    for time in range(steps)[:: -1 if reverse else 1]:
        state, ys[time] = step(*state, *(g.Gather(x, np.int64(time)) for x in sequences))
    y = g.Concat(*(g.Unsqueeze(ys[time], [0]) for time in range(steps)), axis=0)
    return _finished(g, steps, {"y": y, "h": state[0]})


def rolled(name, steps, batch=1, hidden=64, reverse=False):
    g = Writer(batch, hidden)
    state, sequences, step = MODELS[name](g)
    outer, g.nodes = g.nodes, []
    xs = sequences or ["x"]  # a Scan needs one, to count its steps
    inputs = [f"step.{n}" for n in range(len(state) + len(xs))]
    following, y = step(*inputs[: len(state) + len(sequences)])
    results = [g.Identity(x) for x in (*following, y)]
    declared = ([helper.make_empty_tensor_value_info(x) for x in names] for names in (inputs, results))
    body, g.nodes = helper.make_graph(g.nodes, "step", *declared), outer
    directions = {"scan_input_directions": [int(reverse)] * len(xs), "scan_output_directions": [int(reverse)]}
    h, *_, y = g.Scan(*state, *xs, body=body, num_scan_inputs=len(xs), results=len(results), **directions)
    return _finished(g, steps, {"y": y, "h": h})


def feed(steps, batch=1):
    return {"x": np.random.default_rng(1).standard_normal((steps, batch, FEATURES)).astype(np.float32)}
