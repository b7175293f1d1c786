"""Streaming models, and onnxruntime driven by hand."""

from dataclasses import dataclass
from functools import cache

import numpy as np

import cellfuse
from cases.building import make_model, node
from cases.comparing import open_onnxruntime
from cases.real_models import export_case, model_case

STREAMING_MODELS = ["silero_vad_v62", "silero_vad_v63", "dtln_1", "dtln_2", "gtcrn", "b2w_policy"]
STREAMING_EXPORTS = [
    "keras_lstm_state_io_export",
    "torch_denoiser_ts",
    "torch_grucell_step_dynamo",
    "torch_lstmcell_step_ts",
]
STREAMING = STREAMING_MODELS + STREAMING_EXPORTS


@dataclass
class ByHand:
    """`frame` and `zeros` are a feed in two parts. `pairs` maps each state output to its input."""

    source: object
    frame: dict
    zeros: dict
    pairs: dict

    def __post_init__(self):
        self.session = open_onnxruntime(self.source)
        self.outputs = [output.name for output in self.session.get_outputs()]
        self.shown = [name for name in self.outputs if name not in self.pairs] or self.outputs

    def frames(self, count, seed=0):
        """Stacked. Floats are drawn with the scale and signs of the example, and scalars are shared."""
        rng = np.random.default_rng(seed)

        def drawn(x):
            if x.dtype.kind == "f":
                values = rng.standard_normal((count, *x.shape)) * (x.std() or 1)
                return (values if x.min() < 0 else np.abs(values)).astype(x.dtype)
            return rng.integers(0, x.max(), (count, *x.shape), x.dtype, endpoint=True)

        return {name: drawn(x) if x.ndim else x for name, x in self.frame.items()}

    def step(self, frame, state):
        results = dict(zip(self.outputs, self.session.run(None, frame | state), strict=True))
        return {name: results[name] for name in self.shown}, {x: results[y] for y, x in self.pairs.items()}

    def run(self, frames, state=None):
        state, steps = state or self.zeros, []
        for number in range(count_of(frames)):
            results, state = self.step(pick(frames, number), state)
            steps.append(results)
        return stacked(steps), state


def count_of(frames):
    return next(len(x) for x in frames.values() if x.ndim)


def pick(frames, which):
    return {name: x[which, ...] if x.ndim else x for name, x in frames.items()}


def stacked(dicts, join=np.stack):
    return {name: join([each[name] for each in dicts]) for name in dicts[0]}


@cache
def real(name):
    case = model_case(name) if name in STREAMING_MODELS else export_case(name)
    frame = {key: x for key, x in case.feed.items() if key not in case.state.values()}
    return ByHand(
        case.path, frame, {key: np.zeros_like(case.feed[key]) for key in case.state.values()}, case.state
    )


@cache
def tagger():
    """Token ids through an embedding and a GRU, with the state as an input and an output."""
    rng = np.random.default_rng(0)
    shapes = {"table": (11, 5), "w": (1, 27, 5), "r": (1, 27, 9), "head": (9, 3)}
    model = make_model(
        [
            node("Gather", "table tokens", "x"),
            node("GRU", "x w r", "all last", hidden_size=9),
            node("MatMul", "all head", "scores"),
        ],
        {"tokens": (np.int64, ["time", "batch"]), "memory": (np.float32, [1, "batch", 9])},
        {"scores": (np.float32, None), "last": (np.float32, None)},
        {name: rng.uniform(-0.5, 0.5, shape).astype(np.float32) for name, shape in shapes.items()},
    )
    model.graph.node[1].input.extend(["", "", "memory"])
    return ByHand(
        model,
        {"tokens": np.full((1, 1), 10)},
        {"memory": np.zeros((1, 1, 9), np.float32)},
        {"last": "memory"},
    )


@cache
def compiled_tagger(target):
    return cellfuse.compile(tagger().source, target)


@cache
def switched():
    """An integer input picks the axis of a running sum, so the code depends on its value."""
    square = (np.float32, [3, 3])
    nodes = [node("CumSum", "x mode", "y"), node("Add", "y total", "total_out")]
    model = make_model(nodes, {"x": square, "mode": (np.int64, []), "total": square}, ["y", "total_out"])
    frame = {"x": np.eye(3, dtype=np.float32), "mode": np.array(0)}
    return ByHand(model, frame, {"total": np.zeros((3, 3), np.float32)}, {"total_out": "total"})
