"""RNN, GRU and LSTM nodes drawn at random, and a plain float64 implementation to compare them with."""

from dataclasses import dataclass, field

import numpy as np

from cases.building import make_model, node
from cases.comparing import assert_matches, run_onnxruntime

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
OPERANDS = ["X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"]
DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
TOLERANCE = 1e-5

# Each function of (x, alpha, beta), and the defaults of the parameters that it has.
ACTIVATIONS = {
    "Relu": (lambda x: np.maximum(x, 0), ()),
    "Tanh": (np.tanh, ()),
    "Sigmoid": (lambda x: 0.5 + 0.5 * np.tanh(x / 2), ()),
    "Softsign": (lambda x: x / (1 + abs(x)), ()),
    "Softplus": (lambda x: np.logaddexp(x, 0), ()),
    "LeakyRelu": (lambda x, a: np.where(x < 0, a * x, x), (0.01,)),
    "Elu": (lambda x, a: np.where(x < 0, a * np.expm1(x), x), (1.0,)),
    "ThresholdedRelu": (lambda x, a: np.where(x <= a, 0, x), (1.0,)),
    "HardSigmoid": (lambda x, a, b: np.clip(a * x + b, 0, 1), (0.2, 0.5)),
    "Affine": (lambda x, a, b: a * x + b, (None, 0.0)),
    "ScaledTanh": (lambda x, a, b: a * np.tanh(b * x), (None, None)),
}


@dataclass
class CellCase:
    """One recurrent node. `operands` are by ONNX's names; those in `fed` are inputs, the rest weights."""

    cell: str
    operands: dict
    attributes: dict = field(default_factory=dict)
    fed: tuple = ("X", "sequence_lens", "initial_h", "initial_c")
    outputs: tuple = ("Y", "Y_h", "Y_c")

    @property
    def feed(self):
        return {name: self.operands[name] for name in OPERANDS if name in self.operands and name in self.fed}

    @property
    def model(self):
        """Batch and time are dynamic, so one model takes the feed of any case with the same weights."""
        batch_first = self.attributes.get("layout")
        state = {0 if batch_first else 1: "batch"}
        dynamic = {
            "X": dict(enumerate(["batch", "time"] if batch_first else ["time", "batch"])),
            "sequence_lens": {0: "batch"},
            "initial_h": state,
            "initial_c": state,
        }
        inputs = {
            name: (array.dtype, [dynamic.get(name, {}).get(axis, n) for axis, n in enumerate(array.shape)])
            for name, array in self.feed.items()
        }
        operands = [
            name if name in self.operands else "" for name in OPERANDS[: 6 + 2 * (self.cell == "LSTM")]
        ]
        results = [n if n in self.outputs else "" for n in ["Y", "Y_h", "Y_c"][: 2 + (self.cell == "LSTM")]]
        hidden = self.operands["R"].shape[-1]
        cell = node(self.cell, operands, results, name="cell", hidden_size=hidden, **self.attributes)
        weights = {name: array for name, array in self.operands.items() if name not in self.fed}
        outputs = {name: (self.operands["X"].dtype, None) for name in results if name}
        return make_model([cell], inputs, outputs, weights)

    @property
    def suits_onnxruntime(self):
        """It refuses batch-first layouts and float64, and aborts the process on some empty inputs."""
        x = self.operands["X"]
        return bool(x.size) and x.dtype != np.float64 and not self.attributes.get("layout")

    def exact(self):
        """The outputs in float64."""
        results = run_cell(self.cell, self.operands, self.attributes)
        return {name: array for name, array in results.items() if name in self.outputs}

    def check(self, actual, tolerance=TOLERANCE):
        """Compares outputs with the float64 implementation, and with onnxruntime wherever that runs."""
        dtype = self.operands["X"].dtype
        assert_matches(actual, {name: x.astype(dtype) for name, x in self.exact().items()}, tolerance)
        if self.suits_onnxruntime:
            assert_matches(actual, run_onnxruntime(self.model, self.feed), tolerance, self.exact)

    def resized(self, steps, batch, seed=0, lengths=None):
        """The same node, with new inputs of other sizes."""
        rng, old = np.random.default_rng(seed), self.operands
        if lengths is None and "sequence_lens" in old:
            lengths = rng.integers(0, steps + 1, batch)
            lengths[rng.integers(batch, size=min(batch, 1))] = steps
        drawn = {"X": rng.standard_normal((steps, batch, old["W"].shape[-1]))}
        for name in {"initial_h", "initial_c"} & old.keys():
            shape = (len(old["R"]), batch, old["R"].shape[-1])
            drawn[name] = np.random.default_rng([seed, OPERANDS.index(name)]).uniform(-1, 1, shape)
        if lengths is not None:
            drawn["X"][np.arange(steps)[:, None] >= np.asarray(lengths)] = np.nan
        if self.attributes.get("layout"):
            drawn = {name: array.swapaxes(0, 1) for name, array in drawn.items()}
        drawn = {name: np.ascontiguousarray(array, old["W"].dtype) for name, array in drawn.items()}
        if lengths is not None:
            drawn["sequence_lens"] = np.asarray(lengths, np.int32)
        return CellCase(self.cell, old | drawn, self.attributes, self.fed, self.outputs)


def cell_case(
    cell,
    *,
    hidden=17,
    inputs=5,
    steps=6,
    batch=4,
    lengths=None,
    optional=("B", "initial_h", "initial_c"),
    feed_weights=False,
    outputs=("Y", "Y_h", "Y_c"),
    dtype=np.float32,
    seed=0,
    **attributes,
):
    """`lengths` is a list, or True to draw them. `optional` names operands to include. Padding is NaN."""
    rng = np.random.default_rng(seed)
    directions, rows = 1 + (attributes.get("direction") == "bidirectional"), GATES[cell] * hidden
    shapes = {"W": (rows, inputs), "R": (rows, hidden), "B": (2 * rows,), "P": (3 * hidden,)}
    present = {"W", "R", *optional} - (set() if cell == "LSTM" else {"P", "initial_c"})
    operands = {
        name: (rng.uniform(-1, 1, (directions, *shape)) / np.sqrt(max(hidden, inputs, 4))).astype(dtype)
        for name, shape in shapes.items()
        if name in present
    }
    operands |= dict.fromkeys(present - shapes.keys()) | ({"sequence_lens": None} if lengths is True else {})
    case = CellCase(cell, operands, attributes, tuple(OPERANDS) if feed_weights else CellCase.fed, outputs)
    if lengths is None or lengths is True:
        return case.resized(steps, batch, seed)
    return case.resized(steps, len(lengths), seed, lengths)


def random_cell_case(seed, **fixed):
    """Draws a cell, its attributes and awkward sizes. Keywords of `cell_case` override what is drawn."""
    rng = np.random.default_rng([seed, 1])

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    cell = fixed.pop("cell", list(GATES)[seed % 3])
    drawn = {
        "hidden": pick(1, 3, 7, 13, 17, 21, 33, 47, 70),
        "inputs": pick(1, 2, 5, 11, 19),
        "steps": pick(1, 2, 5, 6, 7, 9, 12),
        "batch": pick(1, 2, 4, 5, 6, 7, 8),
        "lengths": pick(None, True, True),
        "optional": [name for name in ("B", "initial_h", "initial_c", "P") if rng.random() < 0.65],
        "feed_weights": rng.random() < 0.2,
        "outputs": pick(("Y", "Y_h", "Y_c"), ("Y", "Y_h", "Y_c"), ("Y",), ("Y_h",), ("Y_h", "Y_c")),
        "direction": pick("forward", "reverse", "bidirectional"),
        "layout": pick(0, 0, 0, 1),
    } | {"GRU": {"linear_before_reset": pick(0, 1)}, "LSTM": {"input_forget": pick(0, 0, 1)}}.get(cell, {})
    if rng.random() < 0.3:
        drawn["clip"] = pick(0.3, 1.5)
    drawn |= fixed
    if rng.random() < 0.4:
        count = len(DEFAULT_ACTIVATIONS[cell]) * (1 + (drawn["direction"] == "bidirectional"))
        drawn = activation_attributes([pick(*ACTIVATIONS) for _ in range(count)], rng) | drawn
    case = cell_case(cell, seed=seed, **drawn)
    if "activations" in drawn and not all(abs(x).max(initial=0) < 10 for x in case.exact().values()):
        return cell_case(cell, seed=seed, **drawn | {"clip": 0.3})  # unbounded gates make the state explode
    return case


def activation_attributes(names, rng):
    """Every alpha and beta is given, since onnxruntime's defaults are not all the specification's."""
    lists = {"activations": list(names)}
    for position, key in enumerate(["activation_alpha", "activation_beta"]):
        lists[key] = [rng.uniform(0.1, 0.6) for name in names if len(ACTIVATIONS[name][1]) > position]
    return {key: values for key, values in lists.items() if values}


def _activations(cell, attributes, directions):
    queues = [iter(np.float32(attributes.get(key, []))) for key in ("activation_alpha", "activation_beta")]
    functions = []
    for name in attributes.get("activations", DEFAULT_ACTIVATIONS[cell] * directions):
        function, defaults = ACTIVATIONS[name]
        given = [next(queue, default) for queue, default in zip(queues, defaults, strict=False)]
        functions.append(lambda x, function=function, given=given: function(x, *given))
    count = len(DEFAULT_ACTIVATIONS[cell])
    return [functions[count * d : count * (d + 1)] for d in range(directions)]


def _step(cell, attributes, functions, x, h, c, w, r, bias, peepholes):
    """One step of one row."""
    limit = np.float32(attributes.get("clip", np.inf))
    f, g, squash = (*functions, None, None)[:3]

    def clip(a):
        return np.clip(a, -limit, limit)

    w_bias, r_bias = np.split(bias, 2)
    from_x, from_h = np.split(w @ x + w_bias, GATES[cell]), np.split(r @ h + r_bias, GATES[cell])
    sums = [a + b for a, b in zip(from_x, from_h, strict=True)]
    if cell == "RNN":
        return f(clip(sums[0])), c
    if cell == "GRU":
        update, reset = f(clip(sums[0])), f(clip(sums[1]))
        if attributes.get("linear_before_reset"):
            memory = reset * from_h[2]
        else:
            memory = np.split(r, 3)[2] @ (reset * h) + np.split(r_bias, 3)[2]
        return (1 - update) * g(clip(from_x[2] + memory)) + update * h, c
    peep_in, peep_out, peep_forget = np.split(peepholes, 3)
    admit = f(clip(sums[0] + peep_in * c))
    keep = 1 - admit if attributes.get("input_forget") else f(clip(sums[2] + peep_forget * c))
    c = keep * c + admit * g(clip(sums[3]))
    return f(clip(sums[1] + peep_out * c)) * squash(c), c


def run_cell(cell, operands, attributes):
    """Y, Y_h and, for an LSTM, Y_c: row by row and step by step, in float64."""
    given = {name: np.asarray(array, np.float64) for name, array in operands.items()}
    if attributes.get("layout"):
        given |= {name: given[name].swapaxes(0, 1) for name in {"X", "initial_h", "initial_c"} & given.keys()}
    (steps, batch, _), (directions, rows, hidden) = given["X"].shape, given["R"].shape
    y = np.zeros((steps, directions, batch, hidden))
    y_h, y_c, no_state = np.zeros((3, directions, batch, hidden))
    bias = given.get("B", np.zeros((directions, 2 * rows)))
    peepholes = given.get("P", np.zeros((directions, 3 * hidden)))
    for d, functions in enumerate(_activations(cell, attributes, directions)):
        weights = given["W"][d], given["R"][d], bias[d], peepholes[d]
        backwards = d == 1 or attributes.get("direction") == "reverse"
        for row, length in enumerate(operands.get("sequence_lens", [steps] * batch)):
            h, c = (given.get(name, no_state)[d, row] for name in ("initial_h", "initial_c"))
            for t in range(length)[:: -1 if backwards else 1]:
                h, c = _step(cell, attributes, functions, given["X"][t, row], h, c, *weights)
                y[t, d, row], y_h[d, row], y_c[d, row] = h, h, c
    if attributes.get("layout"):
        y, y_h, y_c = y.transpose(2, 0, 1, 3), y_h.swapaxes(0, 1), y_c.swapaxes(0, 1)
    return {"Y": y, "Y_h": y_h} | ({"Y_c": y_c} if cell == "LSTM" else {})
