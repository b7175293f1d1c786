"""Tensors come back as tensors, and join autograd."""

import copy

import numpy as np
import pytest

from cellfuse import InputError, UnsupportedError, jit, nn, scan, value_and_grad
from tests.support.targets import TARGETS

torch = pytest.importorskip("torch")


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


class OnGpu:
    """As much of another library's array as is looked at before a kernel runs."""

    dtype, shape, ndim = np.dtype(np.float32), (2, 2), 2

    def __init__(self, number=0):
        self.device = number

    def __dlpack__(self):
        raise NotImplementedError

    def __dlpack_device__(self):
        return 2, self.device


def test_mixed_devices_are_named():
    with pytest.raises(InputError, match="'x' on GPU 0; 'label' on the host"):
        nn.sigmoid_cross_entropy_with_logits(OnGpu(), torch.zeros(2, 2))
    with pytest.raises(InputError, match=r"ws\[0\]' on GPU 0; 'ws\[1\]' on GPU 1"):
        jit(lambda ws: ws)([OnGpu(), OnGpu(1)])
    with pytest.raises(InputError, match="'x' is on a GPU"):
        jit(lambda x: x, target="cpu")(OnGpu())
    with pytest.raises(InputError, match=r"x is a .* on meta"):
        nn.relu(torch.zeros(2, device="meta"))


@pytest.mark.gpu
def test_cupy_arrays_stay_on_the_gpu():
    import cupy

    from cellfuse.frontend.python import trees
    from tests.support.n_step import stack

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
