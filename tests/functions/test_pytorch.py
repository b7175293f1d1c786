"""Tensors come back as tensors, and join autograd."""

import copy

import numpy as np
import onnx.parser
import pytest

import cellfuse
from cases.n_step import stack
from cellfuse import InputError, UnsupportedError, jit, nn, scan, value_and_grad
from cellfuse.frontend.python import trees
from tests.support.targets import TARGETS

torch = pytest.importorskip("torch")


HALVES, TENSORS = (torch.float16, torch.bfloat16), (torch.Tensor,)


def recur(w, r, xs):
    def cell(h, x):
        h = np.tanh(x @ w + h @ r)
        return h, h

    last, ys = scan(cell, np.zeros_like(xs[0], shape=(xs.shape[1], r.shape[0])), xs)
    return ys, last, ys.argmax(-1)


@pytest.mark.parametrize("target", TARGETS)
def test_a_cell_trains_as_a_layer_between_others(target):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(2, 3), torch.nn.RNN(3, 4, bias=False), torch.nn.Linear(4, 1)]
    device = "cuda" if target == "cuda" else "cpu"
    before, rnn, after = model = torch.nn.ModuleList(layers).to(device)
    layer = jit(recur, target=target)
    for steps in (5, 2):
        x = torch.randn(steps, 3, 2, device=device)
        ys, last, best = layer(rnn.weight_ih_l0.T, rnn.weight_hh_l0.T, before(x))
        ours = torch.autograd.grad(after(ys).square().sum() + last.sum(), list(model.parameters()))
        assert not best.requires_grad
        with torch.backends.cudnn.flags(enabled=False):
            ys, last = rnn(before(x))
        torch.testing.assert_close(
            ours, torch.autograd.grad(after(ys).square().sum() + last.sum(), list(model.parameters()))
        )


class Decay(torch.nn.Module):
    """Closes over its parameter, and over what PyTorch computes from it."""

    def __init__(self, wrap):
        super().__init__()
        self.rate, self.run = torch.nn.Parameter(torch.tensor([0.5, -1.0])), wrap(self.sums)

    def sums(self, xs):
        return scan(lambda h, x: (self.rate.sigmoid() * h + x * self.rate, h), torch.ones(2), xs)[0]

    def eager(self, xs):
        h = torch.ones(2)
        for x in xs:
            h = self.rate.sigmoid() * h + x * self.rate
        return h


@pytest.mark.parametrize("wrap", [jit, lambda function: function])
def test_parameters_that_a_function_closes_over_are_trained(wrap):
    module, xs = Decay(wrap), torch.arange(8.0).reshape(4, 2)
    with torch.no_grad():
        assert not module.run(xs).requires_grad
    twin = copy.deepcopy(module)
    for model, run in [(module, module.run), (twin, twin.eager)]:
        optimiser = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(3):
            optimiser.zero_grad()
            run(xs).sum().backward()
            optimiser.step()
    torch.testing.assert_close(module.rate, twin.rate)
    assert module.rate[0] < 0.4


def test_losses_pass_pytorchs_own_check():
    x, labels = torch.randn(4, 3, dtype=torch.float64, requires_grad=True), np.array([0, 2, -100, 1])
    assert torch.autograd.gradcheck(lambda x: nn.softmax_cross_entropy(x, labels), x)
    assert torch.autograd.gradcheck(lambda x: value_and_grad(lambda y: np.tanh(y).sum())(x)[1], x)


def test_a_second_derivative_is_never_silently_lost():
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(UnsupportedError, match="create_graph"):
        torch.autograd.grad(nn.sigmoid(x).sum(), x, create_graph=True)


def test_what_changes_before_the_backward_pass_cannot_spoil_it():
    x, plain = torch.ones(3, requires_grad=True), np.full(3, 2, np.float32)
    product, tensor = jit(lambda a, b: a * b), torch.tensor(plain)
    by_plain, by_tensor = product(x, plain), product(x, tensor)
    plain += 1
    tensor += 1
    assert torch.autograd.grad(by_plain.mul_(2).sum(), x)[0].tolist() == [4, 4, 4]
    with pytest.raises(RuntimeError, match="inplace"):
        by_tensor.sum().backward()


def test_bfloat16_and_metrics_come_back_as_tensors():
    x = torch.tensor([1.0, 2.0], dtype=torch.bfloat16, requires_grad=True)
    nn.cumsum(x).sum().backward()
    torch.testing.assert_close(x.grad, torch.tensor([2.0, 1.0], dtype=torch.bfloat16))
    scores, labels = torch.tensor([0.2, 0.9], requires_grad=True), torch.tensor([0, 1])
    torch.testing.assert_close(
        [nn.auc(scores, labels), nn.Auc()(scores, labels)], [torch.tensor(1.0).double()] * 2
    )


def test_mixed_devices_are_named(stand_in):
    def on_gpu(number=0):
        with stand_in.cuda.Device(number):
            return stand_in.zeros((2, 2), np.float32)

    with pytest.raises(InputError, match="'x' on GPU 0; 'label' on the host"):
        nn.sigmoid_cross_entropy_with_logits(on_gpu(), torch.zeros(2, 2))
    with pytest.raises(InputError, match=r"ws\[0\]' on GPU 0; 'ws\[1\]' on GPU 1"):
        jit(lambda ws: ws)([on_gpu(), on_gpu(1)])
    with pytest.raises(InputError, match="'x' is on a GPU"):
        jit(lambda x: x, target="cpu")(on_gpu())
    with pytest.raises(InputError, match=r"x is a .* on meta"):
        nn.relu(torch.zeros(2, device="meta"))


def test_cupy_arrays_stay_on_the_gpu(cupy):
    case = stack("gru", [3, 2])
    results = trees.flatten(case(*trees.mapped(cupy.asarray, case.arguments)))[0]
    for ours, expected in zip(results, trees.flatten(case())[0], strict=True):
        np.testing.assert_allclose(ours.get(), expected, atol=1e-5)


def test_repeated_calls_on_tensors_still_heed_each_tensor():
    x = torch.arange(6.0)
    for given in [x, x, x + 1, x.numpy(), x, x.repeat(2)[::2], x.bfloat16(), x.clone().requires_grad_(), x]:
        result = nn.cumsum(given)
        torch.testing.assert_close(result, given.cumsum(0))
        assert getattr(result, "requires_grad", None) == getattr(given, "requires_grad", None)


def test_what_has_no_gradient_keeps_no_graph():
    assert not nn.auc(torch.tensor([0.2, 0.9], requires_grad=True), torch.tensor([0, 1])).requires_grad


def _with_tangent(function, x):
    with torch.autograd.forward_ad.dual_level():
        return function(torch.autograd.forward_ad.make_dual(x, x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("transform", [torch.jit.trace, lambda f, x: torch.vmap(f)(x), _with_tangent])
def test_pytorch_never_takes_a_result_for_a_constant(transform):
    x = torch.ones(2, 2)
    for _ in range(3):
        nn.tanh(x)
    with pytest.raises(UnsupportedError, match="cannot see into"):
        transform(nn.tanh, x)


@pytest.mark.parametrize(
    "expression",
    [
        "w.transpose(0, 1)",
        "w.transpose(-2, -1)",
        "w.max(1)[0]",
        "w.min(axis=0)",
        "w.var()",
        "(w * 2).std(0)",
        "w.repeat(2, 1)",
        "w.sum(())",
        "w.sum(0, True)",
        "w.argsort(0, True)",
        "w[None][0, :, [1, 0]]",
        "w[[[0, 1], [1, 0]]]",
        "w[(w[0] > 0).astype(np.uint8)]",
    ],
)
def test_a_call_that_the_libraries_read_differently_is_refused(expression):
    with pytest.raises(InputError, match="two meanings"):
        jit(eval(f"lambda w: {expression}"))(torch.ones(2, 2))


@pytest.mark.parametrize(
    "expression",
    [
        "w.transpose(1, 0)",
        "w.transpose(-1, -2)",
        "w.T.max()",
        "w[:, [1, 0]][0]",
        "w[0, [1, 0]]",
        "n / 2",
        "n * 0.5",
        "w * n",
        "w / n.sum()",
        "w * np.sqrt(2)",
        "(n > 1).sum() / n.shape[0]",
        "w + np.ones(2)",
        "w * (w.dtype == torch.float32) + (n.dtype is torch.int64) + (w.dtype in HALVES)",
        "w * isinstance(w, np.ndarray)",
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_other_calls_give_what_they_give_on_tensors(expression):
    function, given = eval(f"lambda w, n: {expression}"), (torch.rand(2, 2), torch.tensor([1, 3]))
    torch.testing.assert_close(jit(function, target="numpy")(*given), function(*given))


@pytest.mark.parametrize(
    "question",
    [
        "torch.is_tensor(x)",
        "isinstance(x, TENSORS)",
        "hasattr(x, 'detach')",
        "getattr(x, 'requires_grad', 0)",
    ],
)
def test_a_traced_array_never_denies_being_a_tensor(question):
    with pytest.raises(InputError, match=r"[Tt]ensor"):
        jit(eval(f"lambda x: x * 2 if {question} else x"))(torch.ones(2))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "expression", ["x / 100000", "x * 65536.0", "1e5 * x", "x * s", "x.sum() / s", "x + 0.3"]
)
def test_a_scalar_keeps_its_range_beside_half_precision(expression, dtype):
    function, x = eval(f"lambda x, s: {expression}"), torch.tensor([0.005, 0.5], dtype=dtype)
    torch.testing.assert_close(jit(function, target="numpy")(x, 1e5), function(x, 1e5), rtol=0.01, atol=0)


def test_types_are_pytorchs_own():
    small = torch.tensor([200, 100], dtype=torch.uint8)
    for function in (lambda x: x.sum(), lambda x: x.cumsum(0), lambda x: x.prod()):
        torch.testing.assert_close(jit(function, target="numpy")(small), function(small))
    halved = jit(lambda x: x / 2, target="numpy")
    assert halved(small).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert halved(small).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_no_grad_inside_a_function_is_heeded():
    teacher = torch.full([3], 2.0, requires_grad=True)

    def loss(x):
        rounded = x * 3
        with torch.no_grad():
            target = x * teacher
            rounded //= 2
        return (x * target + rounded).sum()

    x = torch.arange(3.0, requires_grad=True)
    jit(loss, target="numpy")(x).backward()
    assert (x.grad.tolist(), teacher.grad) == ([3, 5, 7], None)
    with torch.no_grad():
        value, gradient = value_and_grad(loss)(x)
        with pytest.raises(InputError, match="turns gradients on"):
            jit(torch.enable_grad()(loss))(x)
    assert (value, gradient.tolist()) == (14, [3, 5, 7])


def test_a_scan_cannot_draw_from_pytorchs_generator():
    with pytest.raises(InputError, match="generator"):
        scan(lambda h, x: (h + x if torch.rand(1).item() < 2 else h, None), 0.0, np.ones(3))
    weight = torch.ones(50)
    assert len(set(scan(lambda h, _: (h, nn.dropout(weight, 0.5)), 0, length=2)[1].sum(0).tolist())) == 3


def test_dropout_follows_pytorchs_generator_before_the_first_tensor():
    weight, masks = torch.ones(64), []
    dropped = jit(lambda x: nn.dropout(x, 0.5) * weight, target="numpy")
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        masks.append(dropped(np.ones(64, np.float32)).tolist())
    assert masks[0] == masks[1] != masks[2]


@pytest.mark.parametrize("target", TARGETS)
def test_an_unused_output_has_no_cotangent(target):
    def both(x, y):
        total, roots = scan(lambda h, x: (h + 2 * x, np.sqrt(h)), x[0] * 0, x)
        return (2 * x).sum(), total, roots, np.sqrt(x) * y

    compiled = jit(both, target=target)
    for chosen in (0, 1):
        x, y = (torch.arange(3.0, requires_grad=True) for _ in range(2))
        compiled(x, y)[chosen].backward()
        assert x.grad.tolist() == [2, 2, 2] and y.grad is None
    x = torch.tensor([1.0, 4, 16], requires_grad=True)
    compiled(x, y)[3].sum().backward()
    assert (x.grad.tolist(), y.grad.tolist()) == ([0, 0.25, 0.25], [1, 2, 4])


def test_dropout_follows_pytorchs_generator():
    from torch.utils.checkpoint import checkpoint

    case = stack("gru", [3, 2], layers=2)
    hx, ws, bs, xs = trees.mapped(lambda x: torch.tensor(x, requires_grad=True), case.arguments)

    def loss(hx):
        return nn.dropout(nn.n_step_gru(2, hx, ws, bs, xs, dropout_ratio=0.5)[0], 0.25).sum()

    def gradient(run, seed):
        torch.manual_seed(seed)
        return torch.autograd.grad(run(hx), hx)[0]

    plain = gradient(loss, 0)
    torch.testing.assert_close(gradient(lambda hx: checkpoint(loss, hx, use_reentrant=False), 0), plain)
    assert not torch.equal(gradient(loss, 1), plain)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_scan_runs_in_either_half_type(dtype):
    def last(w, xs):
        return scan(lambda h, x: (0.5 * np.tanh(h @ w + x) + h / 2, None), xs[0], xs)[0]

    w, xs = torch.eye(2, dtype=dtype, requires_grad=True), torch.ones(3, 1, 2, dtype=dtype)
    result = jit(last)(w, xs)
    torch.testing.assert_close(result, jit(last)(w.float(), xs.float()).to(dtype))
    assert torch.autograd.grad(result.sum(), w)[0].dtype == dtype


def summing_model():
    return cellfuse.compile(
        onnx.parser.parse_model("""
            <ir_version: 8, opset_import: ["": 17]>
            sums (float[2] x, float[2] h) => (float[2] y, float[2] h_out) {
                y = Add(x, x)
                h_out = Add(h, x)
            }
        """)
    )


def model_calls():
    """Each way to call a model, as a function that doubles a tensor."""
    model, h = summing_model(), torch.zeros(2)
    stream, pool = model.stream(), model.pool()
    member = pool.open()
    return [
        lambda x: model.run(None, {"x": x, "h": h})[0],
        lambda x: model(x=x, h=h)["y"],
        lambda x: model.run_batch([{"x": x, "h": h}] * 2)[1][0],
        lambda x: stream.step({"x": x})["y"],
        lambda x: stream.run({"x": x[None]})["y"][0],
        lambda x: pool.step([member], {"x": x[None]})["y"][0],
    ]


def test_a_model_never_cuts_a_gradient_silently():
    for position, call in enumerate(model_calls()):
        for _ in range(3):
            with torch.no_grad():
                assert call(torch.ones(2, requires_grad=True)).tolist() == [2, 2]
        if position < 2:  # the plain calls
            call(x := torch.ones(2, requires_grad=True)).sum().backward()
            assert x.grad.tolist() == [2, 2]
            continue
        with pytest.raises(UnsupportedError, match="requires a gradient"):
            call(torch.ones(2, requires_grad=True))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("pre_dispatch", [None, False, True])
def test_no_recording_takes_a_result_for_a_constant(pre_dispatch):
    from torch.fx.experimental.proxy_tensor import make_fx

    def record(call, x):
        if pre_dispatch is None:
            return torch.jit.trace(call, x)
        return make_fx(lambda x: call(x), pre_dispatch=pre_dispatch)(x)

    for call in [*model_calls(), jit(lambda x: 2 * x), nn.relu]:
        for _ in range(3):
            call(torch.ones(2))
        with pytest.raises(UnsupportedError, match="cannot see into"):
            record(call, torch.ones(2))


@pytest.mark.thorough
def test_torch_compile_gives_the_eager_result():
    functions = [
        *model_calls(),
        jit(lambda x: scan(lambda h, x: (h, 2 * x), 0, x)[1]),
        lambda x: scan(lambda h, x: (h, 2 * x), 0, x)[1],
        lambda x: value_and_grad(lambda x: (x * x).sum())(x)[1],
        lambda x: 2 * nn.relu(nn.dropout(x, 0.0)),
    ]
    for position, function in enumerate(functions):
        torch.compiler.reset()
        compiled = torch.compile(lambda x, f=function: f(x + 1) + 1, backend="aot_eager")
        for value in (1.0, 2.0, 3.0):
            x = torch.full([2], value, requires_grad=position >= 6)
            assert (y := compiled(x)).tolist() == [2 * value + 3] * 2
            assert not x.requires_grad or torch.autograd.grad(y.sum(), x)[0].tolist() == [2, 2]
