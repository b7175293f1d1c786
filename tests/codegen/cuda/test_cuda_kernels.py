"""The kernels around the loops: each graph must get the expected schedule, and the right values."""

import numpy as np
import pytest

from cellfuse.codegen.cuda.actions import Choice, Gemm
from cellfuse.ir import ops
from cellfuse.ir.primitives import Window
from tests.support.cuda_graphs import CUDA_TARGETS, check_graph, graph_of, normal, plan_of

pytestmark = pytest.mark.parametrize("target", CUDA_TARGETS)


@pytest.fixture(autouse=True)
def without_tensor_cores(monkeypatch):
    monkeypatch.setenv("CELLFUSE_SCHEDULE", "float32")


def check(target, kinds, function, *arrays, tolerance=2e-5):
    graph = graph_of(function, *arrays)
    actions = plan_of(graph).actions
    plain = [y for x in actions for y in (x.plain.build(0)[1] if isinstance(x, Choice) else [x])]
    assert ["gemm" if isinstance(x, Gemm) else x.name.split("_")[0] for x in plain] == kinds.split()
    check_graph(graph, arrays, target, tolerance)


def softmax(x):
    weights = ops.exp(x - ops.max(x, -1, keepdims=True))
    return weights / ops.sum(weights, -1, keepdims=True)


@pytest.mark.parametrize(
    "rows, inner, columns", [(67, 130, 91), (700, 9, 203), (59, 1001, 70), (1700, 11, 1801)]
)
def test_product_with_an_epilogue(target, rows, inner, columns):
    arrays = normal(rows, inner), normal(inner, columns) / 30, normal(columns)
    check(target, "tiled", lambda x, w, b: ops.tanh(x @ w + b), *arrays)


@pytest.mark.parametrize("rows, inner, columns", [(3, 1001, 250), (7, 900, 90), (2000, 100, 5)])
def test_thin_product_keeps_its_rows_in_registers(target, rows, inner, columns):
    check(target, "sweep", lambda x, w: ops.tanh(x @ w), normal(rows, inner), normal(inner, columns) / 30)


def test_long_product_with_few_points_is_split(target):
    check(target, "tiled sweep", lambda x, w: ops.tanh(x @ w), normal(21, 520), normal(520, 90) / 30)


def test_batched_product_into_a_transposed_result(target):
    arrays = normal(3, 70, 40), normal(3, 40, 75) / 6
    check(target, "tiled", lambda x, w: ops.transpose(x @ w, (2, 0, 1)), *arrays)


@pytest.mark.parametrize("window", [Window(3, 2, 2, 1, 3), Window(4, before=2, after=2, spread=2)])
def test_grouped_convolution(target, window):
    arrays = normal(2, 24, 490), normal(36, 12, window.size) / 6
    check(target, "tiled", lambda x, w: ops.conv(x, w, [window], groups=2), *arrays)


@pytest.mark.parametrize("weights_first", [False, True])
def test_matrix_times_vector(target, weights_first):
    x, w = normal(700), normal(700, 700) / 26
    check(target, "sweep", lambda x, w: w @ x if weights_first else x @ w, x, w)


@pytest.mark.parametrize("transposed", [(), (0,), (1,), (0, 1)])
def test_large_plain_product_goes_to_the_library(target, transposed):
    shapes = [(1330, 350), (350, 1210)]
    arrays = [normal(*shape[:: -1 if n in transposed else 1]) / 4 for n, shape in enumerate(shapes)]

    def product(*operands):
        x, w = (ops.transpose(a, (1, 0)) if n in transposed else a for n, a in enumerate(operands))
        return x @ w

    check(target, "gemm", product, *arrays)


def test_batch_first_input_goes_to_the_library_without_a_copy(target):
    arrays = normal(3, 520, 330), normal(330, 1110) / 18
    check(target, "gemm", lambda x, w: ops.transpose(x, (1, 0, 2)) @ w, *arrays)


@pytest.mark.parametrize("shape", [(1, 5), (1300, 7), (37, 1500), (3, 40, 33)])
def test_softmax_is_one_kernel(target, shape):
    check(target, "rows", softmax, normal(*shape))


def test_cross_entropy_is_one_kernel(target):
    def losses(scores, labels):
        shifted = scores - ops.max(scores, -1, keepdims=True)
        picked = ops.gather(shifted, [ops.iota(300), ops.checked_index(labels, 211)])
        return ops.log(ops.sum(ops.exp(shifted), -1)) - picked

    check(target, "rows", losses, normal(300, 211), np.arange(300) % 211)


@pytest.mark.parametrize("function", ["add", "max"])
def test_long_reduction_is_spread_over_blocks(target, function):
    check(target, "sweep sweep", lambda x: ops.reduce(function, x * x, 1), normal(2, 70_001))


@pytest.mark.parametrize("exclusive, reverse", [(False, False), (True, True)])
@pytest.mark.parametrize(
    "shape, axis, kinds",
    [((3, 700), 1, "prefix"), ((20, 2100), 0, "prefix"), ((2, 40_001), 1, "sweep prefix prefix")],
)
def test_running_sum(target, shape, axis, kinds, exclusive, reverse):
    numbers = np.random.default_rng(0).integers(-99, 99, shape)
    check(target, kinds, lambda x: ops.cumulative("add", x, axis, exclusive, reverse), numbers)


@pytest.mark.parametrize("descending", [False, True])
def test_sort_is_stable_and_puts_nan_with_the_largest(target, descending):
    keys = np.round(normal(2, 333), 1)
    keys[:, ::17] = np.nan
    check(target, "sweep sort sweep", lambda x: ops.argsort(x, descending=descending), keys)
