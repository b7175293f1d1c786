"""A model inside `jit`, `scan`, `value_and_grad` and `to_onnx`, and under PyTorch's autograd."""

import numpy as np
import onnx
import onnx.parser
import pytest

import cellfuse
from cellfuse import InputError, UnsupportedError, jit, scan, value_and_grad

X = np.array([[0.5, -1], [2, 0.25], [-0.5, 1]], np.float32)
W = np.array([[1, 2], [-1, 0.5]], np.float32)


def parsed(text, **options):
    header = '<ir_version: 8, opset_import: ["": 18]>'
    return cellfuse.compile(onnx.parser.parse_model(header + text), **{"target": "numpy"} | options)


def layer(**options):
    return parsed(
        "g (float[N, 2] x, float gain) => (float[N, 2] y) <float[2, 2] W = {1, 2, -1, 0.5}>"
        "{ p = MatMul(x, W) t = Tanh(p) y = Mul(t, gain) }",
        **options,
    )


def plain(x, w=W, gain=2):
    return np.tanh(x @ w) * gain


def nested(other="V"):
    """`W` is an initializer in a Scan in an If, and the other branch has a Constant node."""
    return parsed(
        f"""g (float[N, 2] x, bool flag) => (float[N, 2] y) {{
        y = If(flag) <
            then_branch = yes () => (float[N, 2] a) {{
                a = Scan(x) <num_scan_inputs = 1, body = step (float[2] row) => (float[2] out)
                    <float[2, 2] W = {{1, 2, -1, 0.5}}> {{ p = MatMul(row, W) out = Tanh(p) }}>
            }},
            else_branch = no () => (float[N, 2] b) {{
                {other} = Constant<value = float[2] {{3, 4}}>() b = Mul(x, {other})
            }}>
        }}"""
    )


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def gradients_of_plain(x, gain=2):
    return jit(value_and_grad(lambda x, w: plain(x, w, gain).sum(), (0, 1)), target="numpy")(x, W)[1]


def test_a_loop_around_a_model_is_traced_once_and_serves_other_sizes():
    model = layer(target="cpu")
    model(x=X, gain=2), model(x=X, gain=2)
    f = jit(lambda x, gain: scan(lambda x, _: (model.run(["y"], {"x": x, "gain": gain})[0], x), x, length=4))
    for x in (X, X[:2], np.tile(X, (2, 1))):
        close(f(x, 2)[0], plain(plain(plain(plain(x)))))
    assert (f.compilations, f.traced_because, model.compilations) == (2, None, 1)


def test_any_weight_can_be_fed_and_differentiated():
    model = layer(constants={"gain": 2})
    found = jit(value_and_grad(lambda x, w: model(x=x, W=w)["y"].sum(), (0, 1)), target="numpy")(X, W)[1]
    for actual, expected in zip(found, gradients_of_plain(X), strict=True):
        close(actual, expected)


@pytest.mark.parametrize("target", ["cpu", "cuda-emulated"])
def test_tensors_join_autograd(target):
    torch, model = pytest.importorskip("torch"), layer(target=target)
    for _ in range(3):
        x, w = (torch.tensor(a, requires_grad=True) for a in (X, W))
        model(x=x.detach(), gain=2.0)
        model(x=x, gain=2.0)["y"].sum().backward()
        model(x=X.tolist(), gain=2, W=w)["y"].sum().backward()
        for actual, expected in zip((x.grad, w.grad), gradients_of_plain(X), strict=True):
            close(actual, expected)
    with torch.no_grad():
        close(model(x=x, gain=2, W=w * 2)["y"], plain(X, W * 2))


def test_weights_inside_subgraphs_have_gradients():
    model = nested()
    trainer = model.grad("y", ["W", "V"])
    assert [x.name for x in trainer.get_overridable_initializers()] == ["W", "V"]
    taken, other = trainer(x=X, flag=True), trainer(x=X, flag=False, V=np.ones(2, np.float32))
    close(taken["W_grad"], gradients_of_plain(X, gain=1)[1])
    close(other["V_grad"], X.sum(0))
    close(other["y"], X)
    assert not taken["V_grad"].any() and not other["W_grad"].any()
    close(value_and_grad(lambda w: model(x=X, flag=True, W=w)["y"].sum())(W)[1], taken["W_grad"])
    with pytest.raises(InputError, match="2 graphs of the model each have a tensor named 'W'"):
        nested(other="W").grad("y", "W")


def test_sizes_and_steps_that_come_from_data_pass_a_gradient():
    model = parsed(
        """g (float[N] x) => (float[M] y) <float zero = {0}, float top = {20}, bool yes = {1}> {
        kept = Greater(x, zero) positive = Compress(x, kept)
        y = Loop("", yes, positive) <body = b (int64 n, bool on, float[M] a) => (bool more, float[M] twice) {
            twice = Add(a, a) total = ReduceSum<keepdims = 0>(twice) more = Less(total, top) }> }"""
    )
    step = jit(value_and_grad(lambda x: model(x=x)["y"].sum()), target="numpy")
    assert step(np.array([1, -1, 2], np.float32))[1].tolist() == [8, 0, 8]
    assert step(np.array([-1, -1, 6], np.float32))[1].tolist() == [0, 0, 4]


def test_a_random_model_draws_anew_in_each_call_and_step():
    text = "g (float[4] x) => (float[4] y) { noise = RandomUniformLike(x) y = Add(x, noise) }"
    model, x = parsed(text), np.zeros(4, np.float32)
    f = jit(lambda x: scan(lambda x, _: (x, model(x=x)["y"]), x, length=3)[1], target="numpy")
    assert len(np.unique([f(x), f(x), f(x)])) == 36
    seeded = parsed(text, seed=1)
    with pytest.raises(UnsupportedError, match="seed="):
        jit(lambda x: seeded(x=x))(x)


def test_a_model_with_branches_loops_and_windows_can_be_written_again():
    onnxruntime = pytest.importorskip("onnxruntime")
    model = parsed(
        """g (float[1, 1, T] x) => (float[1, 1, U] y, float[1, 1, T] z)
        <float[1, 1, 3] K = {1, -2, 3}, float zero = {0}, float top = {50}, bool yes = {1}> {
        c = Conv<pads = [2, 0], strides = [2]>(x, K) t = ConvTranspose<strides = [2], pads = [3, 1]>(c, K)
        m = MaxPool<kernel_shape = [2], pads = [1, 0]>(t)
        pooled = AveragePool<kernel_shape = [2], strides = [2]>(m)
        s = ReduceSum<keepdims = 0>(x) up = Greater(s, zero)
        y = If(up) <then_branch = p () => (float[1, 1, U] a) { a = Sin(pooled) },
                    else_branch = q () => (float[1, 1, U] b) { b = Neg(pooled) }>
        z = Loop("", yes, x) <body = r (int64 n, bool on, float[1, 1, T] v) => (bool more, float[1, 1, T] w) {
            w = Add(v, v) size = ReduceL1<keepdims = 0>(w) more = Less(size, top) }> }"""
    )
    first, second = (np.random.default_rng(n).random((1, 1, n), np.float32) for n in (9, 14))
    proto = cellfuse.to_onnx(lambda x: model(x=x), first, dynamic_axes={"x": {2: "T"}})
    onnx.checker.check_model(proto, full_check=True)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    for x in (first, -second):
        for actual, expected in zip(
            session.run(["y", "z"], {"x": x}), model.run(None, {"x": x}), strict=True
        ):
            np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        (lambda x: {"x": x}, "lacks 'gain'"),
        (lambda x: {"x": x, "gain": 1, "U": x}, "no input named 'U'"),
        (lambda x: {"x": x.astype(float), "gain": 1}, "'x' is float64"),
        (lambda x: {"x": x.T, "gain": 1}, "give axis 1 the size 2"),
        (lambda x: {"x": x, "gain": 1, "W": x}, "input 'W' has the shape"),
    ],
)
def test_a_traced_feed_is_checked_as_any_other(feed, message):
    model = layer()
    with pytest.raises(InputError, match=message):
        jit(lambda x: model(feed(x)))(X)
