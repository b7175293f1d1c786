"""Seeded networks that look a fixed distance across time, and the rule by which they stream."""

import numpy as np
import onnxruntime

from cases.building import make_model, node

WIDTH = 3
END = 2**62


class Network:
    """Builds a model layer by layer. Each layer takes and gives a tensor [batch, WIDTH, time]."""

    def __init__(self, seed=0):
        self.random, self.nodes, self.weights = np.random.default_rng(seed), [], {}
        self.inputs, self.extra = {"x": (np.float32, ["B", WIDTH, "T"])}, []

    def op(self, op_type, *inputs, outputs=1, **attributes):
        names = [f"{op_type}_{len(self.nodes)}_{n}" for n in range(outputs)]
        self.nodes.append(node(op_type, list(map(self.name, inputs)), names, **attributes))
        self.nodes[-1].name = names[0]
        return names[0] if outputs == 1 else names

    def name(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        self.weights[name := f"w{len(self.weights)}"] = array.astype("f" if array.dtype.kind == "f" else "i8")
        return name

    def model(self, *outputs):
        declared = dict.fromkeys([*outputs, *self.extra], (np.float32, None))
        return make_model(self.nodes, self.inputs, declared, self.weights, 18)

    def normal(self, *shape):
        return self.random.normal(0, 0.5, shape)

    def number(self, low, high):
        return int(self.random.integers(low, high + 1))

    def cut(self, x, start, end=END, step=1):
        return self.op("Slice", x, [start], [end], [2], [step])

    def length(self, x):
        return self.op("Shape", x, start=2)

    # Layers that keep the length

    def pointwise(self, x):
        return self.op("Sigmoid", self.op("Add", x, self.normal(WIDTH, 1)))

    def same_conv(self, x):
        size, dilation = self.number(1, 4), self.number(1, 3)
        before = self.number(0, total := (size - 1) * dilation)
        weights = self.normal(WIDTH, WIDTH, size), self.normal(WIDTH)
        return self.op("Conv", x, *weights, dilations=[dilation], pads=[before, total - before])

    def chomped_conv(self, x):
        y = self.op("Conv", x, self.normal(WIDTH, WIDTH, 3), self.normal(WIDTH), pads=[2, 2])
        return self.cut(y, 0, -2)

    def padded_conv(self, x):
        before, mode = self.number(0, 3), self.random.choice(["constant", "edge", "reflect"])
        y = self.op("Pad", x, [0, 0, before, 0, 0, 3 - before], 0.7, mode=mode)
        return self.op("Conv", self.op("Tanh", y), self.normal(WIDTH, WIDTH, 4))

    def padded_once(self, x):
        y = self.op("Pad", x, [0, 0, 7, 0, 0, 0], 0.2)
        for dilation in (1, 4, 2):
            z = self.op("Conv", y, self.normal(WIDTH, WIDTH, 2), self.normal(WIDTH), dilations=[dilation])
            y = self.op("Add", self.op("Tanh", z), self.cut(y, dilation))
        return y

    def same_pool(self, x):
        before = self.number(0, 2)
        kind = {"count_include_pad": self.number(0, 1)} if self.number(0, 1) else {}
        return self.op(
            "AveragePool" if kind else "MaxPool", x, kernel_shape=[3], pads=[before, 2 - before], **kind
        )

    def shift(self, x):
        if self.number(0, 1):
            return self.op("Pad", self.cut(x, 1), [0, 0, 0, 0, 0, 1])
        return self.op("Concat", self.op("Mul", self.cut(x, 0, 1), 0.5), self.cut(x, 0, -1), axis=2)

    def cell(self, x):
        kind, gates = [("RNN", 1), ("GRU", 3), ("LSTM", 4)][self.number(0, 2)]
        weights = [self.normal(1, gates * WIDTH, WIDTH) for _ in range(2)] + [
            self.normal(1, 2 * gates * WIDTH)
        ]
        shape = self.op("Concat", [1], self.op("Shape", x, end=2), axis=0)
        start = ["", self.op("Expand", self.normal(WIDTH), shape)] * self.number(0, 1)
        y, last = self.op(
            kind, self.op("Transpose", x, perm=[2, 0, 1]), *weights, *start, hidden_size=WIDTH, outputs=2
        )
        self.extra += [last] * self.number(0, 1)
        return self.op("Transpose", self.op("Squeeze", y, [1]), perm=[1, 2, 0])

    def running_mean(self, x):
        counts = self.op("Range", 1, self.op("Add", self.op("Squeeze", self.length(x)), 1), 1)
        total = self.op("CumSum", x, 2, exclusive=self.number(0, 1))
        return self.op("Div", total, self.op("Cast", counts, to=1))

    def positions(self, x):
        return self.op("Add", x, self.op("Slice", self.normal(WIDTH, 5000), [0], self.length(x), [1]))

    def linear(self, x):
        order, back = [([0, 2, 1], [0, 2, 1]), ([2, 0, 1], [1, 2, 0])][self.number(0, 1)]
        rows = self.op("Reshape", moved := self.op("Transpose", x, perm=order), [-1, WIDTH])
        y = self.op("Softmax", self.op("Gemm", rows, self.normal(WIDTH, WIDTH), self.normal(WIDTH)))
        return self.op("Transpose", self.op("Reshape", y, self.op("Shape", moved)), perm=back)

    def across_channels(self, x):
        """A cell within each step, whose rows are the batch and time."""
        rows = self.op("Reshape", self.op("Transpose", x, perm=[1, 0, 2]), [WIDTH, -1, 1])
        y = self.op(
            "GRU", rows, self.normal(1, 3, 1), self.normal(1, 3, 1), hidden_size=1, direction="reverse"
        )
        shape = self.op("Concat", [WIDTH, -1], self.length(x), axis=0)
        return self.op("Transpose", self.op("Reshape", y, shape), perm=[1, 0, 2])

    def conditioned(self, x):
        self.inputs["speaker"] = (np.float32, ["B", WIDTH, 1])
        return self.op("Mul", x, "speaker")

    def branches(self, x):
        return self.op("Add", self.keeping(self.keeping(x)), self.keeping(x) if self.number(0, 1) else x)

    def down_and_up(self, x):
        y = self.keeping(self.op("Conv", x, self.normal(WIDTH, WIDTH, 3), strides=[2], pads=[1, 1]))
        y = self.op("ConvTranspose", y, self.normal(WIDTH, WIDTH, 4), strides=[2], pads=[1, 1])
        return self.op("Add", self.op("Slice", y, [0], self.length(x), [2]), x)

    # Layers that change it

    def conv(self, x):
        pads, weights = [self.number(0, 3), self.number(0, 3)], self.normal(WIDTH, WIDTH, self.number(1, 4))
        sizes = {"strides": [self.number(1, 3)], "dilations": [self.number(1, 2)]}
        return self.op("Conv", x, weights, self.normal(WIDTH), pads=pads, **sizes)

    def transposed(self, x):
        size, stride = self.number(2, 5), self.number(1, 3)
        sizes = {
            "pads": [self.number(0, 1), self.number(0, 1)],
            "output_padding": [self.number(0, stride - 1)],
        }
        return self.op(
            "ConvTranspose", x, self.normal(WIDTH, WIDTH, size), self.normal(WIDTH), strides=[stride], **sizes
        )

    def pool(self, x):
        sizes = {"strides": [self.number(1, 3)], "pads": [self.number(0, 1), self.number(0, 1)]}
        kind = self.random.choice(["MaxPool", "AveragePool"])
        return self.op(kind, x, kernel_shape=[self.number(2, 4)], ceil_mode=self.number(0, 1), **sizes)

    def sliced(self, x):
        return self.cut(x, self.number(0, 3), [END, -1, -3][self.number(0, 2)], self.number(1, 2))

    def padded(self, x):
        mode = self.random.choice(["constant", "edge", "reflect"])
        return self.op("Pad", x, [0, 0, self.number(0, 4), 0, 0, self.number(0, 4)], -0.3, mode=mode)

    def repeated(self, x):
        return self.op("Resize", x, "", [1.0, 1.0, self.number(2, 3)], mode="nearest")

    def spectrum(self, x):
        signal = self.op("Transpose", self.op("ReduceSum", x, [1]), perm=[0, 2, 1])
        bins = self.op("STFT", signal, self.number(1, 3), self.normal(4))
        return self.op("Transpose", self.op("ReduceSum", bins, [3], keepdims=0), perm=[0, 2, 1])

    def keeping(self, x):
        return self.random.choice(KEEPING)(self, x)


_LAYERS = list(vars(Network).values())
KEEPING = _LAYERS[_LAYERS.index(Network.pointwise) : _LAYERS.index(Network.conv)]
CHANGING = _LAYERS[_LAYERS.index(Network.conv) : _LAYERS.index(Network.keeping)]


def drawn(seed):
    """A network of a few layers, with one or two sequences as outputs, and at times a last step."""
    network, layers = Network(seed), ["x"]
    for _ in range(network.number(2, 5)):
        kinds = KEEPING if network.number(0, 1) else CHANGING
        layers.append(network.random.choice(kinds)(network, layers[-1]))
    if not network.number(0, 2):
        network.extra.append(network.op("Gather", layers[-1], -network.number(1, 2), axis=2))
    return network.model(layers[-1], layers[network.number(1, len(layers) - 1)])


def whole(model, feed):
    """onnxruntime's outputs for the whole input, by name."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip((y.name for y in session.get_outputs()), session.run(None, feed), strict=True))


def block(feed, start, end):
    return feed | {"x": feed["x"][:, :, start:end]}


def assert_rule(parts, delay, expected, axis=2):
    """`parts` are what the steps and then the flush gave. Outputs whose name ends in _1 are final states."""
    assert parts[-1].keys() == expected.keys()
    for name, wanted in expected.items():
        got = parts[-1][name]
        if got.ndim > axis and not name.endswith("_1"):
            late, got = np.split(np.concatenate([part[name] for part in parts], axis), [delay[name]], axis)
            assert not late.any()
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4, err_msg=name, strict=True)
