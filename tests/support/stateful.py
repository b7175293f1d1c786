"""Builders of tiny models whose inputs and outputs may be state."""

import numpy as np

from tests.support import make_model, node
from tests.support.networks import F32, weights

ROW, STEP = (F32, [4]), (F32, [1, 1, 4])
CONSTANTS = {
    "half": F32(0.5),
    "w3": weights(1, 12, 4),
    "r3": weights(1, 12, 4, seed=1),
    "w4": weights(1, 16, 4),
    "r4": weights(1, 16, 4, seed=1),
    "square": weights(4, 4),
    "kernel": weights(1, 1, 3),
    **{f"at{n}": np.int64([n]) for n in (-4, -2, 0, 1, 2)},
    "end": np.int64([2**63 - 1]),
}


def build(nodes, inputs, outputs, defaults=None):
    used = {name for each in nodes for name in each.input}
    constants = {name: x for name, x in CONSTANTS.items() if name in used}
    return make_model(nodes, inputs, outputs.split(), constants | (defaults or {}))


def gru(x, h, outputs):
    return node("GRU", [x, "w3", "r3", "", "", h], outputs, hidden_size=4)


def lstm(h, c, outputs):
    return node("LSTM", ["x", "w4", "r4", "", "", h, c], outputs, hidden_size=4)


def steps(names):
    return dict.fromkeys(names.split(), STEP)


def rows(names):
    return dict.fromkeys(names.split(), ROW)


def needing_a_call(nodes, inputs, outputs, defaults=None):
    """The axis of a running sum is an input, so the graph is known only in a call."""
    nodes = [node("CumSum", "raw axis", "x"), *nodes]
    inputs = {"raw": inputs.pop("x"), "axis": (np.int64, []), **inputs}
    return build(nodes, inputs, outputs, defaults)


def product(shape=(1,), default=(1,)):
    inputs = dict.fromkeys("xh", (F32, list(shape)))
    return build([node("Mul", "h x", "h_out")], inputs, "h_out", {"h": np.array(default, F32)})
