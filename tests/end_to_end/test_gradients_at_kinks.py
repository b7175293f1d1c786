"""Gradients at zeros, ties and kinks, and through what nothing uses, against PyTorch's."""

import io
import warnings

import numpy as np
import pytest

import cellfuse
from cellfuse import nn
from tests.support import TARGETS, make_model, node

torch = pytest.importorskip("torch")
F = torch.nn.functional
F32 = np.float32
KINKS = F32([[0, 0, 0], [1, 1, 1], [-3, 0, 3], [2, 2, -1], [6, 0.5, -0.5]])


def gradient_in_torch(function, *arrays):
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    total = function(*tensors).sum() + sum(0 * x.sum() for x in tensors)
    return [g.numpy() for g in torch.autograd.grad(total, tensors)]


def gradient_of(function, *arrays, target="numpy"):
    both = cellfuse.value_and_grad(lambda *xs: function(*xs).sum(), tuple(range(len(arrays))))
    return cellfuse.jit(both, target=target)(*arrays)[1]


def assert_as_in_torch(actual, expected, name=""):
    """Wherever PyTorch's gradient is finite."""
    for ours, theirs in zip(actual, expected, strict=True):
        finite = np.isfinite(theirs)
        np.testing.assert_allclose(ours[finite], theirs[finite], 2e-4, 2e-5, err_msg=name)


def rowwise(ours, theirs):
    """A reduction of each row, added back so that the shape stays."""
    return lambda x: ours(x, axis=1, keepdims=True) + x, lambda x: theirs(x, dim=1, keepdim=True) + x


def alike(function):
    return function, function


UNARY = {
    "abs": alike(abs),
    "neg": alike(lambda x: -x),
    "square": alike(lambda x: x**2),
    "zeroth": alike(lambda x: x**0),
    "remainder": alike(lambda x: x % 3),
    "negative remainder": alike(lambda x: x % -2),
    "fmod": (lambda x: np.fmod(x, 2), lambda x: torch.fmod(x, 2)),
    "root": alike(lambda x: abs(x) ** 0.5),
    "floor": (np.floor, torch.floor),
    "sign": (np.sign, torch.sign),
    "relu": (nn.relu, F.relu),
    "leaky_relu": (lambda x: nn.leaky_relu(x, 0.25), lambda x: F.leaky_relu(x, 0.25)),
    "elu": (lambda x: nn.elu(x, 0.5), lambda x: F.elu(x, 0.5)),
    "norm": rowwise(np.linalg.norm, torch.linalg.vector_norm),
    "norm 1": rowwise(lambda x, **k: np.linalg.norm(x, 1, **k), lambda x, **k: x.norm(1, **k)),
    "norm inf": rowwise(lambda x, **k: np.linalg.norm(x, np.inf, **k), lambda x, **k: x.norm(np.inf, **k)),
    "std": rowwise(lambda x, **k: x.std(ddof=1, **k), torch.std),
    "max": rowwise(np.max, torch.amax),
    "min": rowwise(np.min, torch.amin),
    "prod": rowwise(np.prod, torch.prod),
    "cumprod": alike(lambda x: x.cumprod(1)),
    "sort": (np.sort, lambda x: x.sort(stable=True)[0]),
}
SMOOTH = {  # their results are rounded, so a kink after them could be missed by a bit
    "gelu": (nn.gelu, F.gelu),
    "softplus": (nn.softplus, F.softplus),
    "log_softmax": (nn.log_softmax, lambda x: x.log_softmax(1)),
    "layer_norm": (nn.layer_norm, lambda x: F.layer_norm(x, [3])),
    "logaddexp": (lambda x: np.logaddexp(x, x[:, :1]), lambda x: torch.logaddexp(x, x[:, :1])),
}
BINARY = {
    "add": alike(lambda a, b: a + b),
    "sub": alike(lambda a, b: a - b),
    "mul": alike(lambda a, b: a * b),
    "remainder": alike(lambda a, b: a % (abs(b) + 1)),
    "power": alike(lambda a, b: abs(a) ** abs(b)),
    "maximum": (np.maximum, torch.maximum),
    "minimum": (np.minimum, torch.minimum),
    "where": (lambda a, b: np.where(a > b, a, -b), lambda a, b: torch.where(a > b, a, -b)),
}
WEIGHTS = F32([1, -2, 4])


@pytest.mark.parametrize("target", TARGETS)
def test_each_function_at_its_kinks(target):
    pairs = UNARY | SMOOTH

    def every(xs):
        return sum(pairs[name][0](x) * WEIGHTS for name, x in xs.items())

    (actual,) = gradient_of(every, dict.fromkeys(pairs, KINKS), target=target)
    for name, (_, theirs) in pairs.items():
        expected = gradient_in_torch(lambda x, f=theirs: f(x) * torch.tensor(WEIGHTS), KINKS)
        assert_as_in_torch([actual[name]], expected, name)


def random_expression(random, depth, exact=False):
    """Gives its text, and a function of `x`, `y` and the library: 0 for cellfuse, and 1 for PyTorch."""
    if depth == 0:
        position = random.integers(2)
        return "xy"[position], lambda x, y, side: (x, y)[position]
    table = BINARY if random.random() < 0.4 else UNARY if exact else UNARY | SMOOTH
    rounded = ("root", "norm", "std", "elu", "power") if exact else ()
    name = random.choice([name for name in table if name not in rounded])
    operands = [random_expression(random, depth - 1, True) for _ in range(1 + (table is BINARY))]
    text = f"{name}({', '.join(text for text, _ in operands)})"
    return text, lambda x, y, side: table[name][side](*(f(x, y, side) for _, f in operands))


@pytest.mark.parametrize("seed", range(4))
def test_random_expressions(seed):
    random = np.random.default_rng(seed)
    for _ in range(25):
        text, f = random_expression(random, 3)
        arrays = [random.choice(F32([0, 0, 0, 1, 1, -1, 2, 0.5]), (8, 3)) for _ in "xy"]
        arrays[0][0] = arrays[1][0] = 0
        expected = gradient_in_torch(lambda x, y, f=f: f(x, y, 1) * torch.tensor(WEIGHTS), *arrays)
        assert_as_in_torch(gradient_of(lambda x, y, f=f: f(x, y, 0) * WEIGHTS, *arrays), expected, text)


EXPORTED = {
    "cosine_similarity": lambda x: F.cosine_similarity(x, x + torch.tensor([0.6, 0, 0.8])),
    "cosine_similarity of zeros": lambda x: F.cosine_similarity(x, 2 * x),
    "normalize": F.normalize,
    "norm": lambda x: x.norm(dim=1),
    "norm 3": lambda x: torch.linalg.vector_norm(x, 3, dim=1),
    "std": lambda x: x.std(1),
    "pairwise_distance": lambda x: F.pairwise_distance(x, 2 * x, eps=0),
    "remainder": lambda x: x % 3,
    "leaky_relu": F.leaky_relu,
    "prelu": lambda x: F.prelu(x, torch.tensor([0.25])),
    "elu": lambda x: F.elu(x, 0.5),
    "selu": F.selu,
    "celu": lambda x: F.celu(x, 0.5),
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "softsign": F.softsign,
    "softshrink": F.softshrink,
    "mish": F.mish,
    "logsumexp": lambda x: x.logsumexp(1),
    "amax": lambda x: x.amax(1),
}


@pytest.mark.parametrize("name", EXPORTED)
def test_exported_models(name):
    class Module(torch.nn.Module):
        def forward(self, x):
            return EXPORTED[name](x)

    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Module(), torch.tensor(KINKS), file, input_names=["x"], output_names=["y"], dynamo=False
        )
    actual = cellfuse.compile(file.getvalue(), "numpy").grad("y", ["x"])(x=KINKS)["x_grad"]
    (expected,) = gradient_in_torch(EXPORTED[name], KINKS)
    np.testing.assert_allclose(actual, expected, 1e-4, 1e-5, equal_nan=False)


def test_a_limit_shields_the_gradient_from_what_it_leaves_out():
    (actual,) = gradient_of(lambda x: np.maximum(np.log(x), -5), F32([0, 2]))
    assert actual.tolist() == [0, 0.5]


# Each step gives `(a, b), y`. Some root is taken at 0, where nothing uses it.
STEPS = {
    "the last carry": (lambda a, b, x: (((a * x) ** 0.5, b), a), False, [1, 2, 3, 0]),
    "the last two": (lambda a, b, x: ((b, (a * x) ** 0.5), a), False, [1, 2, 0, 0]),
    "all but the last": (lambda a, b, x: ((x**0.5, b), None), True, [0, 0, 0, 4]),
    "every other": (lambda a, b, x: ((b, (a * x) ** 0.5), None), True, [1, 0, 2, 0]),
    "a whole carry": (lambda a, b, x: ((a + x, (b * x) ** 0.5), a), True, [0, 1, 0, 2]),
}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_a_carry_that_nothing_uses_has_no_cotangent(name, ragged, reverse):
    step, uses_final, numbers = STEPS[name]
    xs, start = np.tile(F32(numbers[:: -1 if reverse else 1])[:, None, None], (2, 3)), np.ones((2, 3), F32)

    def scanned(xs, start):
        padded = np.concatenate([xs, xs * np.nan]) if ragged else xs
        lengths = np.array([4, 4]) if ragged else None
        (a, _), ys = cellfuse.scan(
            lambda c, x: step(*c, x), (start, start), padded, reverse=reverse, lengths=lengths
        )
        return (a.sum() if uses_final else 0) + (0 if ys is None else ys.sum())

    def looped(xs, start):
        carry, total = (start, start), 0
        for time in range(4)[:: -1 if reverse else 1]:
            carry, y = step(*carry, xs[time])
            total = total + (0 if y is None else y.sum())
        return total + (carry[0].sum() if uses_final else 0)

    expected = gradient_in_torch(looped, xs, start)
    assert all(np.isfinite(g).all() for g in expected)
    assert_as_in_torch(gradient_of(scanned, xs, start, target="cpu"), expected)


@pytest.mark.parametrize("target", TARGETS)
def test_an_initial_carry_that_no_step_reads_has_no_cotangent(target):
    def function(xs, start):
        return cellfuse.scan(lambda h, x: (np.sqrt(x), None), np.sqrt(start), xs)[0]

    by_steps, by_start = gradient_of(function, F32([0, 0, 0, 4]), F32(0), target=target)
    assert (by_steps.tolist(), by_start) == ([0, 0, 0, 0.25], 0)


def graph(nodes, inputs, outputs):
    return make_model(nodes, dict.fromkeys(inputs), outputs).graph


ROOTS = {
    "a node": node("Sqrt", "x", "root"),
    "a loop": node("Scan", "x", "root", body=graph([node("Sqrt", "a", "b")], "a", "b"), num_scan_inputs=1),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("source", ROOTS)
def test_what_only_the_other_branch_reads_has_no_cotangent(source, target):
    sides = {
        "then_branch": graph([node("Neg", "root", "p")], "", "p"),
        "else_branch": graph([node("Add", "x x", "q")], "", "q"),
    }
    nodes = [ROOTS[source], node("ReduceMin", "x", "least"), node("Greater", "least zero", "positive")]
    proto = make_model(
        [*nodes, node("If", "positive", "y", **sides)], {"x": (F32, [3])}, "y", {"zero": F32(0)}
    )
    model = cellfuse.compile(proto, target).grad("y", ["x"])
    assert model(x=F32([0, -1, 4]))["x_grad"].tolist() == [2, 2, 2]
    assert model(x=F32([1, 1, 4]))["x_grad"].tolist() == [-0.5, -0.5, -0.25]
