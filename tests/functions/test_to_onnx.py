"""Functions that `to_onnx` has written give in onnxruntime what they give in NumPy or under `jit`."""

import numpy as np
import onnx
import pytest

import cellfuse
from cellfuse import nn
from cellfuse.frontend.onnx.spellings import SPELLINGS
from cellfuse.frontend.python import trees
from cellfuse.ir import primitives
from cellfuse.ir.transforms.grad import RULES

onnxruntime = pytest.importorskip("onnxruntime")

RANDOM = np.random.default_rng(0)
W, R = RANDOM.standard_normal((2, 4, 4), np.float32) / 2
AXES = {"x": {0: "T", 1: "B"}}


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def run(proto, *arrays):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return session.run(None, {x.name: np.asarray(a) for x, a in zip(proto.graph.input, arrays, strict=True)})


def assert_written(f, *calls, axes=None, rtol=2e-5, atol=2e-5):
    proto = cellfuse.to_onnx(f, *calls[0], dynamic_axes=axes)
    onnx.checker.check_model(proto, full_check=True)
    reference, again = cellfuse.jit(f, target="numpy"), cellfuse.compile(proto, "numpy")
    for arrays in calls:
        expected = trees.flatten(reference(*arrays))[0]
        feed = {x.name: a for x, a in zip(proto.graph.input, arrays, strict=True)}
        for results in (run(proto, *arrays), again.run(None, feed)):
            for actual, wanted in zip(results, expected, strict=True):
                if actual.dtype.kind == "f":
                    np.testing.assert_allclose(actual, wanted, rtol, atol, strict=True)
                else:
                    np.testing.assert_array_equal(actual, wanted, strict=True)
    return proto


def recurrence(x, **options):
    last, ys = cellfuse.scan(lambda h, x: (np.tanh(x @ W + h @ R), h * x), x[0], x, **options)
    return ys + last


def row_lengths(x):
    return (x[:, :, 0] > 0).sum(0)


# Each takes and gives [T, B, 4].
LAYERS = [
    lambda x: x @ W,
    recurrence,
    lambda x: recurrence(x, reverse=True),
    lambda x: recurrence(x, lengths=row_lengths(x)),
    lambda x: recurrence(x, lengths=row_lengths(x), reverse=True),
    lambda x: cellfuse.scan(lambda h, _: (h @ R, h), x[0], length=x.shape[0])[1],
    lambda x: nn.softmax(x, 0) + nn.layer_norm(x) + nn.gelu(x) + nn.softplus(x),
    lambda x: x[::-1, :, ::-1] + np.roll(x, 1, 2) + x[-1],
    lambda x: np.concatenate([x[::2], x[1::2]]),
    lambda x: np.pad(x, [(2, 0), (0, 0), (1, 0)])[1:-1, :, :4],
    lambda x: np.cumsum(x, 0) / x.shape[0] + np.cumprod(np.tanh(x), 2),
    lambda x: np.sort(x, 0) - x.max(1, keepdims=True) + x.min(),
    lambda x: np.take_along_axis(x, np.argsort(-x, 2), 2),
    lambda x: x.at[:, :, np.array([0, 0, 3])].add(x[:, :, :3]).at[0].set(1.0),
    lambda x: np.einsum("tbi,sbi,sbj->tbj", np.tanh(x), np.tanh(x), x) / 16,
    lambda x: x.reshape(-1, 2).T.reshape(x.shape),
    lambda x: np.where((x > 0) ^ (x < -1), x, np.logaddexp(x, 1)),
    lambda x: nn.dropout(x, 0.5, seed=3),
]


def test_every_primitive_has_a_spelling():
    assert set(RULES) - set(SPELLINGS) == {primitives.Parameter, primitives.Const, primitives.Broadcast}


@pytest.mark.parametrize(
    "seed",
    [pytest.param(n, marks=[pytest.mark.thorough] * (n >= len(LAYERS))) for n in range(4 * len(LAYERS))],
)
def test_drawn_functions_and_their_gradients_serve_other_sizes(seed):
    random = np.random.default_rng(seed)
    layers = [LAYERS[seed % len(LAYERS)], *random.choice(LAYERS, seed // len(LAYERS))]

    def loss(x):
        for layer in layers:
            x = layer(x)
        return np.sin(x).mean(), x

    def f(x):
        return cellfuse.value_and_grad(loss, has_aux=True)(x)

    calls = ([random.standard_normal((*shape, 4), np.float32)] for shape in [(5, 3), (8, 2)])
    assert_written(f, *calls, axes=AXES, rtol=1e-4, atol=1e-4)


def test_functions_keep_their_precision_and_their_special_values():
    names = "log1p expm1 exp2 log2 log10 sqrt floor ceil rint arctan sinh abs isnan sort argsort max min"
    x = np.array([1e-10, -1e-6, 0.3, np.nan, -0.9, 2.5, 0.3, 30, np.inf, -np.inf, 0], np.float32)
    assert_written(lambda x: [getattr(np, name)(x) for name in names.split()] + [x % 0.7], [x], atol=0)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64"])
def test_integers_wrap_and_divide_as_they_do_under_jit(dtype):
    limits = np.iinfo(dtype)
    a = np.array([limits.min, limits.max, 7, -7, 100, 0, -3]).astype(dtype)
    b = np.array([-1, 3, 0, 2, 70, 5, -2]).astype(dtype)

    def f(a, b):
        return a * b, a // b, a % b, a << b, a >> b, ~a & b, a < b, np.maximum(a, b), np.sort(a), -a

    assert_written(f, [a, b])


@pytest.mark.parametrize("dtype", ["uint8", "int32", "uint32", "int64", "uint64"])
def test_sums_and_products_of_integers_are_exact(dtype):
    x = np.iinfo(dtype).max - np.arange(0, 24, 2, dtype).reshape(4, 3)

    def f(x):
        return x.sum(), x.sum(0, dtype), x.prod(1), x.prod(dtype=dtype), (x > 0).sum(0)

    assert_written(f, [x], [x[:1]], axes={"x": {0: "T"}})


def test_a_scan_is_a_scan_and_ports_have_the_functions_names():
    def f(x, state, rate):
        return {"y": recurrence(x) * rate, "next": [state["h"], None]}

    proto = cellfuse.to_onnx(f, normal(5, 2, 4), {"h": normal(2)}, 0.5, dynamic_axes={"x": {0: "T"}})
    assert [x.name for x in proto.graph.input] == ["x", "state['h']", "rate"]
    assert [x.name for x in proto.graph.output] == ["y", "next[0]"]
    assert [x.dim_param or x.dim_value for x in proto.graph.output[0].type.tensor_type.shape.dim] == [
        "T",
        2,
        4,
    ]
    assert [x.op_type for x in proto.graph.node].count("Scan") == 1
    assert {x.domain for x in proto.opset_import} == {""}


def test_tensors_that_it_closes_over_become_weights():
    torch = pytest.importorskip("torch")
    weight, x = torch.nn.Parameter(torch.tensor(W)), normal(3, 4)
    proto = cellfuse.to_onnx(lambda x: x @ weight * 0.3, torch.tensor(x))
    np.testing.assert_allclose(run(proto, x)[0], x @ W * 0.3, atol=1e-6)
    with pytest.raises(cellfuse.UnsupportedError, match="draws random numbers"):
        cellfuse.to_onnx(lambda x: x + torch.randn(4), torch.tensor(x))


def test_new_arrays_and_stacked_layers_follow_dynamic_axes():
    ws, bs = [[normal(4, 4) / 3 for _ in range(8)]] * 2, [[normal(4)] * 8] * 2

    def f(x):
        h = np.zeros_like(x, shape=(2, x.shape[1], 4))
        hy, cy, ys = nn.n_step_bilstm(1, h, h, ws, bs, x)
        return hy, cy, np.concatenate(ys), np.ones(x.shape, like=x)

    assert_written(f, [normal(5, 2, 4)], [normal(1, 3, 4)], axes=AXES)


def test_a_file_fails_where_the_trace_does_not_hold():
    proto = cellfuse.to_onnx(
        lambda x: x * 2 if x.shape[0] > 3 else x, normal(5), dynamic_axes={"x": {0: "T"}}
    )
    assert run(proto, np.ones(4, np.float32))[0].tolist() == [2] * 4
    with pytest.raises(Exception, match="out of"):
        run(proto, normal(3))
    proto = assert_written(lambda x, n: recurrence(x, lengths=n), [normal(3, 2, 4), np.array([3, 0])])
    for lengths in ([4, 0], [-1, 0]):
        with pytest.raises(Exception, match="out of"):
            run(proto, normal(3, 2, 4), lengths)


@pytest.mark.parametrize(
    ("f", "axes", "message"),
    [
        (lambda x: x / len(x), AXES, "only where the axis T is 5"),
        (lambda x: x[x > 0], None, "depends on the value"),
        (lambda x: nn.dropout(x, 0.5), None, "draws random numbers"),
        (lambda x: x + RANDOM.random(), None, "draws random numbers"),
        (lambda x: x + (type(x.shape[0]) is int), AXES, "write isinstance"),
        (lambda x: x + (type(x) is np.ndarray), None, "write isinstance"),
        (lambda x: {"x": x + 1}, None, "would be named 'x'"),
        (lambda x: None, None, "returns no array"),
        (lambda x: x, {"y": {0: "T"}}, "no input named 'y'"),
        (lambda x: x, {"x": {2: "T"}}, "position of an axis"),
        (lambda x: x, {"x": {0: "T", 1: "T"}}, "the same size"),
        (lambda x: x, {"x": [0]}, "write it like"),
    ],
)
def test_what_a_file_cannot_hold_is_refused(f, axes, message):
    with pytest.raises(cellfuse.CellfuseError, match=message):
        cellfuse.to_onnx(f, normal(5, 3), dynamic_axes=axes)


def test_axes_with_one_name_must_have_one_size():
    four, two = np.ones(4, np.float32), np.ones(2, np.float32)
    axes = {"a": {0: "A"}, "b": {0: "A"}}
    model = cellfuse.to_onnx(lambda a, b: a.sum() / b.shape[0], four, four, dynamic_axes=axes)
    assert run(model, two, two) == [1]
    with pytest.raises(Exception, match="out of data bounds"):
        run(model, four, two)
