"""State that the first frame expands, and caches that grow to a cap."""

import pickle

import numpy as np
import onnx
import onnx.parser
import pytest

import cellfuse
from tests.support.causal import END, Network, whole
from tests.support.commands import cellfuse as command
from tests.support.targets import TARGETS

WIDTH = 4


def named(network, **outputs):
    for name, value in outputs.items():
        network.op("Identity", value)
        network.nodes[-1].output[0] = name
    return network.model(*outputs)


def matting(reads_ratio):
    """Its state is at half the frame's size, although the file gives their axes the same names."""
    n = Network()
    n.inputs = {
        "src": ("f", ["batch", 3, "height", "width"]),
        "r1i": ("f", ["batch", "c", "height", "width"]),
    }
    scales = [1.0, 1.0, 1.0, 1.0]
    if reads_ratio:
        n.inputs["ratio"] = ("f", [1])
        scales = n.op("Concat", [1.0, 1.0], "ratio", "ratio", axis=0)
    x = n.op("Conv", n.op("Resize", "src", "", scales), n.normal(5, 3, 2, 2), strides=[2, 2])
    both = n.op("Concat", x, n.op("Expand", "r1i", n.op("Shape", x)), axis=1)
    h = n.op("Tanh", n.op("Conv", both, n.normal(5, 10, 3, 3), pads=[1] * 4))
    return named(n, alpha=n.op("ReduceMean", h, [1]), r1o=h)


def attention(cap):
    n = Network()
    n.inputs = {"x": ("f", ["batch", 1, WIDTH]), "past_keys": ("f", ["batch", "past", WIDTH])}
    keys = n.op("Concat", "past_keys", n.op("MatMul", "x", n.normal(WIDTH, WIDTH)), axis=1)
    weights = n.op("Softmax", n.op("MatMul", "x", n.op("Transpose", keys, perm=[0, 2, 1])))
    kept = n.op("Slice", keys, [-cap], [END], [1]) if cap else keys
    return named(n, y=n.op("MatMul", weights, keys), present_keys=kept)


def by_hand(model, frames, pair, first):
    state, outputs = np.zeros(first, "f"), []
    for frame in frames:
        results = whole(model, frame | {pair[1]: state})
        state = results.pop(pair[0])
        outputs += results.values()
    return np.stack(outputs)


def case(kind, seed=0, count=9):
    random = np.random.default_rng(seed)
    if kind.startswith("cap"):
        model, frames = attention(int(kind[3:])), {"x": random.normal(size=(count, 2, 1, WIDTH)).astype("f")}
        pair, first = ("present_keys", "past_keys"), (2, 0, WIDTH)
    else:
        model, frames = (
            matting(kind == "ratio"),
            {"src": random.normal(size=(count, 2, 3, 12, 8)).astype("f")},
        )
        frames |= {"ratio": np.full((count, 1), 0.5, "f")} if kind == "ratio" else {}
        pair, first = ("r1o", "r1i"), (1, 1, 1, 1)
    return model, frames, by_hand(model, [item(frames, n) for n in range(count)], pair, first)


def item(frames, at):
    return {name: x[at] for name, x in frames.items()}


def assert_close(outputs, expected):
    (got,) = outputs.values()
    np.testing.assert_allclose(got, expected, atol=1e-5, strict=True)


KINDS = ["matting", "ratio", "cap3", f"cap{WIDTH}"]  # a cap that is one of the frame's sizes starts empty too
CASES = [
    *(("numpy", kind) for kind in KINDS),
    ("cpu", "cap3"),
    *(
        pytest.param(target, kind, marks=pytest.mark.thorough)
        for target in TARGETS[1:3]
        for kind in KINDS[1::2]
    ),
]


@pytest.mark.parametrize(("target", "kind"), CASES)
def test_a_stream_matches_a_loop_by_hand(target, kind):
    model, frames, expected = case(kind)
    stream = cellfuse.compile(model, target).stream()
    stream.state = stream.state
    for n in range(9):
        assert_close(stream.step(item(frames, n)), expected[n])
        if n == 1:
            stream = pickle.loads(pickle.dumps(stream))
    stream.reset()
    for part in (slice(2), slice(2, 7), slice(7, 9)):
        assert_close(stream.run(item(frames, part)), expected[part])


@pytest.mark.parametrize(("target", "kind"), CASES)
def test_streams_of_different_ages_share_a_pool(target, kind):
    cases = [case(kind, seed) for seed in range(3)]
    pool = cellfuse.compile(cases[0][0], target).pool()
    streams, ages = [pool.open() for _ in cases], [0, 0, 0]
    for turn, rows in enumerate([[0], [2, 0, 1], [0, 1, 2], [1, 2], [0, 1], [2, 1, 0], [0, 1, 2], [1, 0]]):
        frames = {name: np.stack([cases[n][1][name][ages[n]] for n in rows]) for name in cases[0][1]}
        expected = np.stack([cases[n][2][ages[n]] for n in rows])
        assert_close(pool.step([streams[n] for n in rows], frames), expected)
        ages = [age + (n in rows) for n, age in enumerate(ages)]
        if turn == 1:
            streams[0] = pool.open(pool.state(streams[0]))
        if turn == 5:
            pool.reset(streams[1])
            ages[1] = 0


def test_a_cache_without_a_cap_is_refused():
    with pytest.raises(cellfuse.InputError, match="grow to a cap"):
        cellfuse.compile(attention(None), "numpy").stream().step({"x": np.ones((1, 1, WIDTH), "f")})


def test_a_growing_cache_is_not_exported(tmp_path):
    onnx.save(attention(3), tmp_path / "m.onnx")
    result = command("export", tmp_path / "m.onnx", "-o", tmp_path, "--stream", "--dim", "batch=1", code=2)
    assert "cache grows" in result.output


@pytest.mark.parametrize(
    ("shape", "node"),
    [("1, 1, N", "AveragePool<kernel_shape = [2], strides = [2]>(far)"), ("1, 1, 1", "Mul(far, x)")],
)
def test_names_do_not_pair_an_input_that_cannot_grow_into_the_output(shape, node):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        echo (float[1, 1, T] x, float[{shape}] far, float[1] h) => (float[1, 1, M] far_out, float[1] h_out) {{
            far_out = {node}
            h_out = Cos(h)
        }}
    """)
    stream = cellfuse.compile(model, "numpy").stream()
    assert stream.pairs == {"h_out": "h"}
    feed = {"x": np.ones((1, 1, 4), "f"), "far": np.full((1, 1, 8 if "N" in shape else 1), 3, "f")}
    assert stream.step(feed)["far_out"].tolist() == [[[3] * 4]]
