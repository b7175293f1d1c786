"""A model of one node for each operator, and for each of its uses that takes different code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from benchmarks.engines import Feed
from cases.building import make_model, node

OPSET = 21
F32, I8, I32, I64, U8 = np.float32, np.int8, np.int32, np.int64, np.uint8


@dataclass(frozen=True)
class Size:
    rows: int
    columns: int
    channels: int
    side: int  # of an image


SMALL, LARGE = Size(4, 64, 8, 8), Size(256, 1024, 64, 56)


@dataclass(frozen=True)
class Case:
    name: str  # the operator, and then any words that tell its cases apart
    model: ModelProto
    feed: Feed
    tolerance: float = 1e-4
    levels: float = 0  # by which its results may differ, being rounded to levels or drawn at random


def cases(size: Size) -> Iterator[Case]:
    standard = _pointwise, _reductions, _products, _images, _moves, _indexing, _quantised, _composite
    for family in (*standard, _random, _fused, _qlinear):
        yield from family(size)


def _single(
    name: str,
    inputs: Sequence[np.ndarray],
    *constants: Any,
    outputs: int = 1,
    opset: int = OPSET,
    **attributes: Any,
) -> Case:
    """The operands are the inputs, and then the constants. A constant that is None is left out."""
    attributes = {name.rstrip("_"): x for name, x in attributes.items()}  # since one is called opset
    feed = {f"x{n}": array for n, array in enumerate(inputs)}
    names = ["" if value is None else f"c{n}" for n, value in enumerate(constants)]
    results = [f"y{n}" for n in range(outputs)]
    only = node(name.split()[0], [*feed, *names], results, **attributes)
    initializers = {name: value for name, value in zip(names, constants, strict=True) if name}
    return Case(name, make_model([only], feed, results, initializers, opset), feed)


def _graph(name: str, nodes: list[NodeProto], feed: Feed, **constants: Any) -> Case:
    return Case(name, make_model(nodes, feed, ["y"], constants, OPSET), feed)


def _normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, F32)


def _weights(*shape: int) -> np.ndarray:
    return _normal(*shape, seed=1) * F32(np.prod(shape[1:]) ** -0.5)


def _integers(low: int, high: int, *shape: int, dtype: Any = I64) -> np.ndarray:
    return np.random.default_rng(high).integers(low, high, shape).astype(dtype)


def _pointwise(size: Size) -> Iterator[Case]:
    shape = size.rows, size.columns
    x, y = _normal(*shape), _normal(*shape, seed=1)
    positive, unit = np.abs(y) + F32(0.1), np.tanh(x) * F32(0.99)
    whole, divisors = _integers(-1000, 1000, *shape, dtype=I32), _integers(1, 30, *shape, dtype=I32)
    for names, inputs in (
        ("Abs Asinh Atan Ceil Cos Cosh Dropout Elu Erf Exp Expm1 Floor Gelu HardSigmoid Identity", [x]),
        ("IsInf IsNaN LeakyRelu Neg Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Tan Tanh", [x]),
        ("ThresholdedRelu", [x]),
        ("Log Log1p Reciprocal Sqrt", [positive]),
        ("Acos Asin Atanh", [unit]),
        ("Acosh", [positive + 1]),
        ("Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul PRelu Sub Sum", [x, y]),
        ("Pow", [positive, x]),
        ("And Or Xor", [x > 0, y > 0]),
        ("Not", [x > 0]),
        ("BitwiseAnd BitwiseOr BitwiseXor", [whole, divisors]),
        ("BitwiseNot", [whole]),
        ("Where", [x > 0, x, y]),
        ("CastLike", [x, whole]),
    ):
        for name in names.split():
            yield _single(name, inputs, opset=29 if name in ("Expm1", "Log1p") else OPSET)
    yield _single("Add row", [x, y[0]])
    yield _single("Gelu tanh", [x], approximate="tanh")
    yield _single("Clip", [x], F32(-1), F32(1))
    yield _single("BitShift", [whole.astype(np.uint32), divisors.astype(np.uint32)], direction="LEFT")
    yield _single("Mod float32", [x * 10, positive], fmod=1)
    for exponent in (2, 0.5, 0.3):
        yield _single(f"Pow {exponent}", [positive], F32(exponent))
    for dtype in (I32, I64):
        for name in ("Add", "Div", "Mod"):
            yield _single(f"{name} {dtype.__name__}", [whole.astype(dtype), divisors.astype(dtype)])
    for name in ("Exp", "Sigmoid", "Sin", "Tanh"):
        yield _single(f"{name} float64", [x.astype(np.float64)])
    yield _single("Cast to int64", [x], to=TensorProto.INT64)
    yield _single("Cast to float16", [x], to=TensorProto.FLOAT16)
    yield _single("Cast from float16", [x.astype(np.float16)], to=TensorProto.FLOAT)


def _reductions(size: Size) -> Iterator[Case]:
    x = _normal(size.rows, size.columns)
    long, near_one = x.reshape(4, -1), 1 + x / 100
    for name in ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]:
        yield _single(f"Reduce{name}", [near_one], [1])
    for name in ("Max", "Sum"):
        yield _single(f"Reduce{name} columns", [near_one], [0])
        yield _single(f"Reduce{name} all", [near_one])
    for name in ("ArgMax", "ArgMin", "Hardmax", "LogSoftmax", "Softmax", "LpNormalization"):
        yield _single(name, [x], axis=1)
    for name in ("ArgMax", "LogSoftmax", "Softmax"):
        yield _single(f"{name} long", [long], axis=1)
        yield _single(f"{name} short", [x.reshape(-1, 8)], axis=1)
        yield _single(f"{name} columns", [x], axis=0)
    yield _single("CumSum", [x], 1)
    yield _single("CumSum columns", [x], 0)
    yield _single("CumProd", [near_one], 1, opset=26)
    for k in (1, 5, 50):
        yield _single(f"TopK {k}", [x], [k], outputs=2)
    yield _single("TopK long", [long], [10], outputs=2)
    yield _single("TopK all", [x[:16]], [size.columns], outputs=2)
    yield _single("TopK columns", [x], [3], outputs=2, axis=0)
    yield _single("LayerNormalization", [x], x[0], x[1])
    yield _single("RMSNormalization", [x], x[0], opset=23)
    labels = _integers(0, size.columns, size.rows)
    yield _single("NegativeLogLikelihoodLoss", [x, labels])
    yield _single("SoftmaxCrossEntropyLoss", [x, labels])


def _products(size: Size) -> Iterator[Case]:
    rows, width = size.rows, size.channels * 4
    x, w, heads = _normal(rows, width), _weights(width, width), _normal(8, rows // 2, size.channels)
    yield _single("MatMul", [x], w)
    yield _single("MatMul of inputs", [x, w])
    yield _single("MatMul one row", [x[:1]], w)
    yield _single("Gemm", [x], w, w[0], transB=1)
    yield _single("Einsum", [heads, heads], equation="bik,bjk->bij")
    steps = _normal(size.side, 4, width // 2)
    for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        w = _weights(gates * width // 2, width // 2)[None]
        yield _single(name, [steps], w, w, hidden_size=width // 2)
    signal, frame = _normal(1, rows * size.columns // 8, 1), size.columns // 2
    yield replace(_single("DFT", [signal.reshape(-1, frame, 1)], onesided=1), tolerance=1e-3)
    yield replace(_single("STFT", [signal], frame // 2, np.hanning(frame).astype(F32)), tolerance=1e-3)


def _images(size: Size) -> Iterator[Case]:
    c = size.channels
    x, each = _normal(1, c, size.side, size.side), np.abs(_normal(c)) + 1
    line = x.reshape(1, c, -1)
    for k in (1, 3):
        yield _single(f"Conv {k}x{k}", [x], _weights(c, c, k, k), each, pads=[k // 2] * 4)
    for k in (3, 5, 7):
        yield _single(f"Conv depthwise {k}x{k}", [x], _weights(c, 1, k, k), each, pads=[k // 2] * 4, group=c)
    yield _single("Conv depthwise strided", [x], _weights(c, 1, 3, 3), pads=[1] * 4, group=c, strides=[2, 2])
    yield _single("Conv depthwise 1-D", [line], _weights(c, 1, 15), pads=[7, 7], group=c)
    yield _single("Conv 1-D", [line], _weights(c, c, 5), pads=[2, 2])
    yield _single("Conv strided", [x], _weights(c, c, 3, 3), pads=[1] * 4, strides=[2, 2])
    yield _single("Conv grouped", [x], _weights(c, c // 4, 3, 3), pads=[1] * 4, group=4)
    yield _single("ConvTranspose", [x], _weights(c, c, 4, 4), pads=[1] * 4, strides=[2, 2])
    for name in ("AveragePool", "LpPool", "MaxPool"):
        yield _single(f"{name} 2x2", [x], kernel_shape=[2, 2], strides=[2, 2])
        yield _single(f"{name} 3x3", [x], kernel_shape=[3, 3], pads=[1] * 4)
    for name in ("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool"):
        yield _single(name, [x])
    yield _single("BatchNormalization", [x], each, each, each, each)
    yield _single("GroupNormalization", [x], each, each, num_groups=4)
    yield _single("InstanceNormalization", [x], each, each)
    yield _single("LRN", [x], size=5)
    for mode in ("nearest", "linear", "cubic"):
        yield _single(f"Resize {mode}", [x], None, F32([1, 1, 2, 2]), mode=mode)
    grid = np.tanh(_normal(1, size.side, size.side, 2)) * F32(1.1)
    for mode, padding in (("nearest", "border"), ("linear", "zeros"), ("cubic", "reflection")):
        yield _single(f"GridSample {mode}", [x, grid], mode=mode, padding_mode=padding)
    yield _single("Upsample", [x], F32([1, 1, 2, 2]), opset=9)
    yield _single("DepthToSpace", [x], blocksize=2)
    yield _single("SpaceToDepth", [x], blocksize=2)
    yield _single("Transpose channels", [x], perm=[0, 2, 3, 1])
    for mode in ("constant", "reflect", "edge"):
        yield _single(f"Pad {mode}", [x], [0, 0, 1, 1, 0, 0, 1, 1], mode=mode)


def _moves(size: Size) -> Iterator[Case]:
    x = _normal(size.rows, size.columns)
    for name in ("EyeLike", "Flatten", "Shape", "Size", "Transpose", "Trilu"):
        yield _single(name, [x])
    yield _single("Concat", [x, x], axis=1)
    yield _single("Constant", [], value=numpy_helper.from_array(x))
    yield _single("ConstantOfShape", [np.array(x.shape)])
    yield _single("Range", [np.array(0), np.array(x.size), np.array(1)])
    yield _single("Expand", [x[:1]], x.shape)
    yield _single("Reshape", [x], [-1, 8])
    yield _single("Slice", [x], [1], [-1], [1])
    yield _single("Slice strided", [x], [0], [size.columns], [1], [2])
    yield _single("Split", [x], outputs=2, axis=1, num_outputs=2)
    yield _single("Squeeze", [x[None]], [0])
    yield _single("Unsqueeze", [x], [0])
    yield _single("Tile", [x], [1, 2])


def _indexing(size: Size) -> Iterator[Case]:
    rows, columns = size.rows, size.columns
    x, some_rows = _normal(rows, columns), np.arange(rows)[::-2].copy()
    orders = np.argsort(x, axis=1)
    yield _single("Gather", [x, some_rows])
    yield _single("Gather columns", [x, orders[0]], axis=1)
    yield _single("GatherElements", [x, orders], axis=1)
    yield _single("GatherND", [x, some_rows[:, None]])
    yield _single("Scatter", [x, orders, x], axis=1, opset=10)
    yield _single("ScatterElements", [x, orders, x], axis=1)
    yield _single("ScatterND", [x, some_rows[:, None], x[::2].copy()])
    yield _single("Compress", [x, x[:, 0] > 0], axis=0)
    yield _single("NonZero", [x > 0])
    yield _single("OneHot", [_integers(0, columns, rows)], columns, F32([0, 1]))
    yield _single("ReverseSequence", [x.reshape(rows, 4, -1), _integers(1, rows + 1, 4)])


def _quantised(size: Size) -> Iterator[Case]:
    x, c, width = _normal(size.rows, size.columns), size.channels, size.channels * 4
    yield _single("QuantizeLinear", [x], F32(1 / 32), U8(128))
    yield _single("DequantizeLinear", [_integers(0, 256, *x.shape, dtype=U8)], F32(1 / 32), U8(128))
    yield _single("DynamicQuantizeLinear", [x], outputs=3)
    w = _integers(-64, 64, width, width, dtype=np.int8)
    yield _single("MatMulInteger", [_integers(0, 256, size.rows, width, dtype=U8)], w, U8(128))
    image = _integers(0, 256, 1, c, size.side, size.side, dtype=U8)
    yield _single("ConvInteger", [image], _integers(0, 128, c, c, 3, 3, dtype=U8), U8(128), pads=[1] * 4)
    w, scale, zero = _integers(-64, 64, 1, width, 4 * width, dtype=np.int8), F32([1e-3]), np.int8([0])
    operands = (w, w, None, None, None, None, None, scale, zero, scale, zero)
    steps = _normal(size.side, 1, width)
    cell = _microsoft("DynamicQuantizeLSTM", F32, [steps], *operands, hidden_size=width)
    yield replace(cell, tolerance=1e-2)


def _typed(case: Case, dtype: Any) -> Case:
    """Declares the result, which ONNX cannot infer for onnxruntime's own operators."""
    case.model.graph.output[0].type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return case


def _microsoft(
    name: str, dtype: Any, inputs: Sequence[np.ndarray], *constants: Any, **attributes: Any
) -> Case:
    return _typed(_single(name, inputs, *constants, domain="com.microsoft", **attributes), dtype)


def _random(size: Size) -> Iterator[Case]:
    x = _normal(size.rows, size.columns)
    for case in (
        *(_single(name, [], shape=x.shape) for name in ("RandomNormal", "RandomUniform")),
        *(_single(name, [x]) for name in ("RandomNormalLike", "RandomUniformLike", "Multinomial")),
        _single("Multinomial many", [x[:4]], sample_size=size.columns),
        _single("Bernoulli", [np.abs(np.tanh(x))]),
        _single("Dropout training", [x], F32(0.25), True),
    ):
        yield replace(case, levels=1e9)


def _fused(size: Size) -> Iterator[Case]:
    x, c, width = _normal(size.rows, size.columns), size.channels, size.channels * 4
    for name in ("Gelu", "QuickGelu"):
        yield _microsoft(f"{name} fused", F32, [x])
    for name in ("BiasGelu", "FastGelu"):
        yield _microsoft(name, F32, [x], x[0])
    yield _microsoft("SkipLayerNormalization", F32, [x[None], x[None] ** 2], x[0], x[1], x[2])
    yield _microsoft("SkipSimplifiedLayerNormalization", F32, [x[None], x[None] ** 2], x[0])
    yield _typed(_single("SimplifiedLayerNormalization", [x], x[0]), F32)
    image, filters = _normal(1, c, size.side, size.side), _weights(c, c, 3, 3)
    clip = {"activation": "Clip", "activation_params": [0.0, 1.0]}
    yield _microsoft("FusedConv", F32, [image], filters, _normal(c), pads=[1] * 4, **clip)
    x, w, heads = _normal(size.rows, width), _weights(width, width), _normal(8, size.rows // 2, c)
    yield _microsoft("FusedGemm", F32, [x], w, w[0], transB=1, activation="LeakyRelu", activation_alpha=0.2)
    for name in ("FusedMatMul", "TransposeMatMul"):
        yield _microsoft(name, F32, [heads, heads], transB=1, alpha=0.125)


def _qlinear(size: Size) -> Iterator[Case]:
    c, width = size.channels, size.channels * 4
    x, rows = (_integers(0, 256, size.rows, n, dtype=U8) for n in (size.columns, width))
    image, w = (
        _integers(0, 256, 1, c, size.side, size.side, dtype=U8),
        _integers(-64, 64, width, width, dtype=I8),
    )
    given, wanted, weights = (F32(0.031), U8(120)), (F32(0.057), U8(131)), (F32(0.2 / width), I8(0))
    shares, bias = (F32(1 / 256), U8(0)), _integers(-999, 999, width, dtype=I32)
    yield _microsoft("DynamicQuantizeMatMul", F32, [_normal(*rows.shape)], w, *weights, _normal(width))
    yield _microsoft("MatMulIntegerToFloat", F32, [rows], w, given[0], weights[0], given[1], weights[1])
    filters, each = _integers(-64, 64, c, c, 3, 3, dtype=I8), (*weights, *wanted, bias[:c])
    for case in (
        _single("QLinearMatMul", [rows], *given, w, *weights, *wanted),
        _single("QLinearConv", [image], *given, filters, *each, pads=[1] * 4),
        _single("QLinearConv 1x1", [image], *given, filters[..., :1, :1], *each),
        _single("QLinearConv depthwise", [image], *given, filters[:, :1], *each, pads=[1] * 4, group=c),
        _microsoft("QGemm", U8, [rows], *given, w, *weights, bias, *wanted, transB=1),
        *(
            _microsoft(f"QLinear{name}", U8, [x], *given, x[::-1], *wanted, *wanted)
            for name in ("Add", "Mul")
        ),
        _microsoft("QLinearSigmoid", U8, [x], *given, *shares),
        _microsoft("QLinearSoftmax", U8, [x], *given, *shares, opset_=13),
        _microsoft("QLinearLeakyRelu", U8, [x], *given, *wanted, alpha=0.2),
        _microsoft("QLinearWhere", U8, [x > 99, x], *given, x[::-1], *wanted, *wanted),
        _microsoft("QLinearAveragePool", U8, [image], *given, *wanted, kernel_shape=[2, 2], strides=[2, 2]),
        _microsoft("QLinearGlobalAveragePool", U8, [image], *given, *wanted),
    ):
        yield replace(case, levels=1)
    joining = node("QLinearConcat", "s z x s z x t z", "y", axis=1, domain="com.microsoft")
    yield _typed(_graph("QLinearConcat", [joining], {"x": x}, s=given[0], z=given[1], t=wanted[0]), U8)


def _composite(size: Size) -> Iterator[Case]:
    """Control flow, which needs a body, and sequences, which must end in a tensor."""
    x = _normal(size.rows, size.columns)

    def body(nodes: list[NodeProto], inputs: dict[str, Any], outputs: dict[str, Any]) -> Any:
        return make_model(nodes, inputs, outputs).graph

    sides = [body([node(name, "x", name)], {}, {name: x}) for name in ("Abs", "Neg")]
    flag, count = np.array(True), np.array(size.rows)
    choice = node("If", "flag", "y", then_branch=sides[0], else_branch=sides[1])
    yield _graph("If", [choice], {"flag": flag, "x": x})
    step = body([node("Add", "total row", "next")], {"total": x[0], "row": x[0]}, {"next": x[0]})
    yield _graph("Scan", [node("Scan", "s x", "y", body=step, num_scan_inputs=1)], {"s": x[0], "x": x})
    nodes = [node("Identity", "go", "again"), node("Add", "total s", "next")]
    step = body(nodes, {"n": count, "go": flag, "total": x[0]}, {"again": flag, "next": x[0]})
    yield _graph("Loop", [node("Loop", "count go0 s", "y", body=step)], {"s": x[0]}, count=count, go0=flag)
    gradient = node("Gradient", "x", "y", xs=["x"], y="z", domain="ai.onnx.preview.training")
    yield _graph("Gradient", [node("Tanh", "x", "z"), gradient], {"x": x})
    split, join = node("SplitToSequence", "x part", "s"), node("ConcatFromSequence", "t", "y", axis=1)
    empty = helper.make_node("SequenceEmpty", [], ["s"])
    for name, nodes in {
        "SequenceAt": [split, node("SequenceAt", "s one", "y")],
        "SequenceLength": [split, node("SequenceLength", "s", "y")],
        "SequenceErase": [split, node("SequenceErase", "s one", "t"), join],
        "SequenceConstruct": [node("SequenceConstruct", "x x", "t"), join],
        "SequenceInsert": [empty, node("SequenceInsert", "s x", "t"), join],
    }.items():
        yield _graph(name, nodes, {"x": x}, part=size.rows // 4, one=1)
