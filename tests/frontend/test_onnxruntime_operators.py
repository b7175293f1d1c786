"""GridSample, and the operators in files that onnxruntime has optimised or statically quantised."""

import numpy as np
import pytest

import cellfuse
from cases.comparing import assert_matches, run_onnxruntime
from cellfuse.codegen.cpu.quantised import byte_products
from cellfuse.ir.narrow import NarrowConv, NarrowDot
from tests.support import make_model, node
from tests.support.targets import COMPILED_TARGETS

F32, I8, U8 = np.float32, np.int8, np.uint8
STANDARD = (
    "GridSample",
    "LayerNormalization",
    "QLinearConv",
    "QLinearMatMul",
    "SimplifiedLayerNormalization",
)


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, F32)


def levels(dtype, *shape, most=128):
    return (np.random.default_rng(sum(shape)).integers(-most, most, shape) + 128 * (dtype == U8)).astype(
        dtype
    )


def one(op_type, x, *constants, result=None, version=16, outputs=("y",), **attributes):
    """A model of one node, and its feed. A constant that is None is left out."""
    names = ["" if value is None else f"c{n}" for n, value in enumerate(constants)]
    only = node(
        op_type, ["x", *names], outputs, domain="com.microsoft" * (op_type not in STANDARD), **attributes
    )
    given = {name: value for name, value in zip(names, constants, strict=True) if name}
    declared = {name: (result or x.dtype, None) for name in outputs if name}
    return make_model([only], {"x": x}, declared, given, version), {"x": x}


def on_floats():
    x, image, filters = normal(2, 5, 7), normal(2, 4, 5, 6), normal(6, 2, 3, 3)
    row = x[0, 0]
    yield from (one(name, x) for name in ("Gelu", "FastGelu", "QuickGelu"))
    yield from (one(name, x, row) for name in ("BiasGelu", "FastGelu", "SimplifiedLayerNormalization"))
    yield one("QuickGelu", x, alpha=1.0)
    yield one("LayerNormalization", x, row, -row, version=11)
    everything = ("y", "", "", "total")
    yield one("SkipLayerNormalization", x, x[1], row, None, row**2, outputs=everything)
    yield one("SkipLayerNormalization", x, x[::-1], row, -row, epsilon=0.5)
    yield one("SkipSimplifiedLayerNormalization", x, x[:1], row, -row, outputs=everything)
    for name, given in {
        "Tanh": None,
        "Clip": [-1.0, 2.0],
        "HardSigmoid": [0.1, 0.3],
        "LeakyRelu": [0.3],
    }.items():
        yield one("FusedConv", image, filters, row[:6], group=2, activation=name, activation_params=given)
    yield one("FusedConv", image, filters, None, normal(2, 6, 3, 4), group=2, activation="Relu")
    for name in ("Elu", "HardSigmoid", "LeakyRelu", "Selu", "Softplus", "Softsign", "ThresholdedRelu"):
        given = {"activation_alpha": 0.4, "activation_beta": 0.3, "activation_gamma": 2.0}
        yield one("FusedGemm", x[0], x[1], row, transA=1, alpha=0.5, beta=2.0, activation=name, **given)
    yield one("FusedMatMul", x, x[1], transB=1, alpha=0.5)
    yield one("FusedMatMul", x, normal(2, 5, 3), transBatchA=1, transA=1, transBatchB=1)
    yield one("FusedMatMul", row, x, transA=1, transB=1)
    w, scales = levels(I8, 7, 9, most=64), np.abs(normal(9)) / 99
    yield one("DynamicQuantizeMatMul", x, w, scales, np.zeros(9, I8), normal(9))
    yield one("DynamicQuantizeMatMul", x, levels(U8, 7, 9), scales[:1], U8([99]))
    yield one(
        "MatMulIntegerToFloat", levels(U8, 2, 5, 7), w, F32(0.1), scales, U8(9), None, scales, result=F32
    )
    yield one("MatMulIntegerToFloat", levels(U8, 5, 7), w, scales, F32(0.1), result=F32)
    yield one("QGemm", levels(U8, 5, 7), F32(0.1), U8(9), w, scales, np.zeros(9, I8), alpha=0.5, result=F32)
    yield one("DequantizeLinear", levels(np.int16, 5, 7), F32(0.1), np.int16(3), result=F32)


def on_levels(dtype):
    x, image, middle = levels(dtype, 2, 5, 32), levels(dtype, 2, 16, 5, 6), 128 * (dtype == U8)
    given, wanted = (F32(0.031), dtype(middle - 9)), (F32(0.057), dtype(middle + 4))
    shares = F32(1 / 256), dtype(middle - 128)
    w, filters, bias = levels(I8, 32, 6, most=64), levels(I8, 6, 16, 3, 3, most=64), np.int32(normal(6) * 999)
    for weights in (F32(0.004), I8(0)), (np.abs(normal(6)) / 300, np.zeros(6, I8)):
        yield one("QLinearMatMul", x, *given, w, *weights, *wanted)
        yield one("QGemm", x[0], *given, w.T, *weights, bias, *wanted, transB=1, alpha=0.7)
        yield one("QLinearConv", image, *given, filters, *weights, *wanted, bias, pads=[1, 0, 2, 1])
    yield one("QLinearConv", image, *given, filters[:, :8], *weights, *wanted, group=2, strides=[2, 1])
    yield from (one(name, x, *given, x[0, 0], *wanted, *given) for name in ("QLinearAdd", "QLinearMul"))
    yield one("QLinearSigmoid", x, *given, *shares)
    yield one("QLinearLeakyRelu", x, *given, *wanted, alpha=0.2)
    yield from (one("QLinearSoftmax", x, *given, *shares, axis=1, opset=n) for n in (11, 13))
    for last in range(2):
        windows = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "count_include_pad": last}
        yield one("QLinearAveragePool", image, *given, *wanted, channels_last=last, **windows)
        overhanging = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [0, 1, 0, 0], "ceil_mode": 1}
        yield one("QLinearAveragePool", image, *given, *wanted, count_include_pad=last, **overhanging)
        yield one("QLinearGlobalAveragePool", image, *given, F32(0.005), wanted[1], channels_last=last)
    yield one("QLinearWhere", normal(5, 1) > 0, x, *given, x[0], *wanted, *wanted, result=dtype)
    yield one("QLinearConcat", np.array(wanted[0]), wanted[1], x, *given, x, *wanted, axis=-1, result=dtype)


def sampling():
    for mode in ("nearest", "linear", "cubic"):
        for padding in ("zeros", "border", "reflection"):
            for corners, shape in [(0, (2, 3, 4, 5)), (1, (1, 2, 3, 6)), (0, (2, 2, 3, 1, 4))][
                : 3 - (mode == "cubic")
            ]:
                grid = 2 * normal(shape[0], *[4] * (len(shape) - 2), len(shape) - 2)
                settings = {"mode": mode, "padding_mode": padding, "align_corners": corners}
                yield one("GridSample", normal(*shape), grid, version=20, **settings)
    for domain in ("", "com.microsoft"):
        model, feed = one("GridSample", normal(1, 2, 4, 5), normal(1, 3, 3, 2), mode="bicubic")
        model.graph.node[0].domain = domain
        model.opset_import.add(domain="com.microsoft", version=1)
        yield model, feed


def named(case):
    return case[0].graph.node[0].op_type


def compare(case, target):
    model, feed = case
    actual, expected = cellfuse.compile(model, target)(feed), run_onnxruntime(model, feed)
    if (y := expected["y"]).dtype.kind == "f":
        assert_matches(actual, expected)
    else:  # a rare value is so near a tie that the last bit of float32 decides its level
        np.testing.assert_allclose(actual["y"].astype(int), y.astype(int), 0, 1, strict=True)
        assert actual["y"].dtype == y.dtype and (actual["y"] != y).mean() < 0.005 and len(np.unique(y)) > 9


CASES = [*on_floats(), *on_levels(U8), *on_levels(I8), *sampling()]


@pytest.mark.parametrize("case", CASES, ids=named)
def test_each_operator_matches_onnxruntime(case):
    compare(case, "numpy")


@pytest.mark.thorough
@pytest.mark.parametrize("target", COMPILED_TARGETS)
def test_compiled_code_matches_onnxruntime(target):
    for case in {named(case): case for case in CASES}.values():
        compare(case, target)


@pytest.mark.parametrize(
    "case", [x for x in on_levels(I8) if named(x) in ("QLinearMatMul", "QGemm", "QLinearConv")][:6], ids=named
)
def test_products_of_levels_multiply_bytes(case):
    graph = byte_products(range(256))(cellfuse.compile(case[0]).dispatcher.source.declared().graph)
    assert any(isinstance(x.op, NarrowDot | NarrowConv) for x in graph.nodes)


def test_a_fused_operator_gives_halves_for_halves():
    x = normal(3, 5).astype(np.float16)
    model, feed = one("BiasGelu", x, x[0])
    exact = run_onnxruntime(*one("BiasGelu", x.astype(F32), x[0].astype(F32)))["y"]
    assert_matches(cellfuse.compile(model)(feed)["y"], exact.astype(np.float16), 1e-3)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_a_grid_of_any_numbers_reads_only_inside_the_image(padding):
    grid = F32([[[[np.nan, 0], [np.inf, -np.inf], [3e38, 1e10], [0, 0]]]])
    image = np.ones((1, 1, 3, 3), F32)
    shapes = {"x": (F32, [1, 1, "h", "w"]), "grid": grid}
    sample = node("GridSample", "x grid", "y", mode="nearest", padding_mode=padding)
    (y,) = cellfuse.compile(make_model([sample], shapes, ["y"])).run(None, {"x": image, "grid": grid})
    assert y.ravel().tolist() == [padding != "zeros"] * 3 + [1]


def test_a_wrong_node_is_refused_although_it_has_no_schema():
    x = normal(3, 3)
    with pytest.raises(cellfuse.ModelError, match="activation is 'Swirl'"):
        cellfuse.compile(one("FusedGemm", x, x, activation="Swirl")[0])
    with pytest.raises(cellfuse.ModelError, match="input 1 is missing"):
        cellfuse.compile(one("FusedGemm", x, None, x)[0])
    with pytest.raises(cellfuse.ModelError, match="cannot quantise to float32"):
        cellfuse.compile(one("QLinearSigmoid", x, F32(1), U8(0), F32(1))[0])
    with pytest.raises(cellfuse.ModelError, match="floats of one type"):
        cellfuse.compile(one("BiasGelu", x, x[0].astype(float))[0])
