"""Old opsets, dynamic axes and combinations of attributes that ONNX's node tests leave out."""

import itertools

import numpy as np
import pytest

import cellfuse
from tests.support import assert_matches, make_model, node, run_onnxruntime
from tests.support.differential import F32, SIZES, check_model, draw, floats, one_node, weights

HOSTS = ["numpy", "cpu"]
X = floats("b", 4, "t")
END = np.iinfo(np.int64).max


def integers(dtype, low, high, *shape):
    """`high` may name a dynamic axis."""
    return dtype, list(shape), lambda rng, shape, sizes: rng.integers(low, sizes.get(high, high), shape)


def case(op_type, *operands, **options):
    return pytest.param(op_type, operands, options, id=f"{op_type}-{options.get('opset', 17)}")


CASES = [
    *(case(op, X, opset=opset) for op in ("Softmax", "LogSoftmax", "Hardmax") for opset in (7, 13)),
    case("Softmax", X, opset=11, axis=-1),
    case("Clip", X, opset=7, min=-0.5),
    case("Clip", X, None, F32(0.25), opset=11),
    case("Squeeze", floats("b", 1, "t"), opset=11, axes=[-2]),
    case("Unsqueeze", X, opset=7, axes=[3, 0]),
    case("Slice", X, opset=9, starts=[1, -3], ends=[3, 1000], axes=[1, 2]),
    case("Split", X, opset=11, outputs=2, axis=1, split=[1, 3]),
    case("Split", X, opset=18, outputs=2, axis=2, num_outputs=2),
    case("Pad", X, opset=7, pads=[0, 1, 2, 0, 0, -1], value=1.5),
    *(case("Pad", X, [0, 1, 3, 0, 2, 4], opset=19, mode=mode) for mode in ("reflect", "edge", "wrap")),
    case("Pad", X, [-1, 13], None, [2], opset=19, mode="edge"),
    case("TopK", X, opset=7, outputs=2, k=3),
    case("TopK", integers(np.int64, 0, 4, "b", "t"), [5], outputs=2, largest=0),
    *(
        case(op, integers(np.int32, 0, 3, "b", "t"), axis=1, select_last_index=1)
        for op in ("ArgMax", "ArgMin")
    ),
    *(
        case(f"Reduce{name}", X, opset=11, axes=[0, -1], keepdims=0)
        for name in ("Mean", "L2", "LogSumExp", "Min")
    ),
    *(case(f"Reduce{name}", integers(np.int32, -9, 9, "b", "t"), axes=[1]) for name in ("Mean", "L1", "Max")),
    case("ReduceSumSquare", X, opset=18, noop_with_empty_axes=1),
    case("Flatten", X, axis=2),
    case("Reshape", X, [0, 2, -1]),
    case("Tile", X, [2, 1, 3]),
    case("Expand", floats("b", 1, "t"), [2, 1, 3, 1]),
    case("Trilu", X, np.int64(2), upper=0),
    case("OneHot", integers(np.int64, -7, 7, "b", "t"), np.int64(5), F32([-1, 2]), axis=1),
    case("Gather", X, [[3, 2], [1, 0]], axis=1),
    case("Gather", X, [-1, 0, -3], axis=2),
    case("Gather", X, np.int64(-1), axis=2),
    case("Gather", X, integers(np.int32, -4, "t", "b", 2), axis=2),
    case("GatherElements", X, integers(np.int64, -4, "t", "b", 3, 5), axis=2),
    case("GatherND", X, integers(np.int64, -4, 4, "b", 3, 2), batch_dims=1),
    case(
        "ScatterElements", X, integers(np.int64, 0, 4, "b", 6, 3), floats("b", 6, 3), axis=1, reduction="add"
    ),
    case("ScatterND", floats(5, 4, "t"), [[[1, 1], [1, 2]], [[2, 1], [2, 2]]], floats(2, 2, "t")),
    case("ScatterND", floats(5, 4, "t"), [[3], [0]], floats(2, 4, "t")),
    case("Scatter", floats(3, "t"), [[2, 0, 1]], floats(1, 3), opset=9),
    case("ReverseSequence", floats("b", "t", 3), integers(np.int64, 0, "t", "b"), batch_axis=0, time_axis=1),
    case("CumSum", X, np.int32(-1), exclusive=1, reverse=1),
    case("MatMul", floats("b", 1, "t", 4), weights(3, 4, 5)),
    case("MatMul", floats("t"), floats("b", "t", 2)),
    case("Gemm", floats(4, "t"), weights(5, 4), weights(5), opset=7, transA=1, transB=1, alpha=0.5, beta=2.0),
    case("Einsum", X, weights(4, 3), floats("b", "t"), equation="bft,fg,bt->gb"),
    case("Einsum", floats("b", 3, 3, "t"), equation="...iij"),
    case("Einsum", floats("b", 1, 4), floats(1, "t", 4), equation="...k,...k->..."),
    case("BatchNormalization", X, *[weights(4)] * 3, F32([1, 2, 3, 4]), opset=7),
    case("InstanceNormalization", X, weights(4), weights(4, seed=1)),
    case("LayerNormalization", floats("b", "t", 3, 4), weights(4), weights(3, 4), outputs=3, axis=2),
    case("GroupNormalization", X, weights(4), weights(4, seed=1), opset=21, num_groups=2),
    case("RMSNormalization", floats("b", "t", 4), weights(4), opset=23),
    case("LpNormalization", X, axis=1, p=1),
    case("MeanVarianceNormalization", X, axes=[0, 2]),
    case("PRelu", X, weights(4, 1), opset=9),
    *(case(op, X) for op in ("Celu", "HardSwish", "Shrink", "Sign", "Selu", "GlobalMaxPool", "GlobalLpPool")),
    case("Pow", integers(np.int64, -5, 6, "b", "t"), integers(np.int64, 0, 12, "t")),
    case("Div", integers(np.int32, -20, 20, "b", "t"), np.int32(-3)),
    case("Mod", integers(np.int64, -20, 20, "b", "t"), np.int64(-3)),
    case("Cast", X, to=9),
    case("Dropout", X, opset=7, ratio=0.3),
    case("Upsample", floats("b", 2, 3, "t"), opset=7, scales=[1.0, 1.0, 2.0, 3.0]),
    case("Upsample", floats("b", 2, 3, "t"), F32([1, 1, 2, 1.5]), opset=9, mode="linear"),
    case("Resize", floats("b", 2, 5, "t"), F32([1, 1, 0.5, 0.75]), opset=10),
    case(
        "Resize",
        floats("b", 5),
        None,
        F32([1, 1.5]),
        coordinate_transformation_mode="half_pixel_symmetric",
        nearest_mode="floor",
        opset=19,
    ),
    *(
        case(
            "Resize",
            floats("b", 2, 5, "t"),
            None,
            F32([1, 1, 3, 2]),
            coordinate_transformation_mode=a,
            nearest_mode=b,
        )
        for a in ("half_pixel", "pytorch_half_pixel", "asymmetric")
        for b in ("floor", "round_prefer_floor", "round_prefer_ceil")
    ),
    case("Resize", floats("b", 2, 5, "t"), None, F32([1, 1, 0.6, 1.7]), mode="linear"),
    case("DFT", floats("b", "t", 1), onesided=1),
    case("DFT", floats("b", 3, "t", 2), np.int64(12), axis=2, inverse=1),
    case("STFT", floats("b", "t", 1), np.int64(3), weights(8)),
    case("DynamicQuantizeLinear", X, outputs=3),
    case("DynamicQuantizeLinear", (F32, ["t"], lambda rng, shape, sizes: np.zeros(shape)), outputs=3),
    case("QuantizeLinear", X, F32([0.01, 0.1, 0.02, 1]), np.int8([0, -5, 100, 7])),
    case(
        "MatMulInteger",
        integers(np.uint8, 0, 256, "b", "t", 3),
        np.uint8([[1, 99], [7, 2], [9, 0]]),
        np.uint8(7),
        np.uint8([3, 4]),
    ),
    case(
        "SoftmaxCrossEntropyLoss", X, integers(np.int64, -1, 4, "b", "t"), F32([1, 2, 3, 4]), ignore_index=-1
    ),
]


@pytest.mark.parametrize("target", HOSTS)
@pytest.mark.parametrize(("op_type", "operands", "options"), CASES)
def test_one_variant_serves_every_size(target, op_type, operands, options):
    check_model(*one_node(op_type, operands, **options), target)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_clamp_as_in_onnxruntime(step):
    bounds = [0, 2, 7, -1, -4, -9, END, -END]
    for start, end in itertools.product(bounds, bounds):
        if step > 0 or end != END:  # onnxruntime alone reads that as "to the start"
            model, inputs = one_node("Slice", [floats("t"), [start], [end], [0], [step]])
            check_model(model, inputs, "numpy", [{"t": t} for t in (5, 12, 1, 3, 0, 8, 2, 9)], variants=6)


def window_attributes(rng, rank, op_type):
    def numbers(low, high, count=rank):
        return rng.integers(low, high, count).tolist()

    kernel = numbers(1, 4)
    attributes = {"kernel_shape": kernel, "strides": numbers(1, 4)}
    if rng.random() < 0.3:
        # onnxruntime's pools get SAME wrong if the stride exceeds the window, or with dilation.
        attributes["strides"] = np.minimum(attributes["strides"], kernel).tolist()
        return attributes | {"auto_pad": str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))}
    attributes["pads"] = [int(rng.integers(size)) for size in kernel * 2]
    if op_type == "AveragePool" and rng.random() < 0.5:
        attributes["count_include_pad"] = 1
    else:
        attributes["dilations"] = numbers(1, 3)
    return attributes | ({"ceil_mode": int(rng.integers(2))} if "Pool" in op_type else {})


@pytest.mark.parametrize(("target", "count"), [("numpy", 60), ("cpu", 8)])
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"])
def test_random_windows(target, count, op_type):
    for seed in range(count):
        rng = np.random.default_rng(seed)
        rank, groups = 1 + seed % 3, int(rng.choice([1, 2, 4]))
        attributes = window_attributes(rng, rank, op_type)
        operands = [floats("b", 4, *[6, 7][: rank - 1], "t")]
        if op_type == "Conv":
            operands += [weights(8, 4 // groups, *attributes["kernel_shape"]), weights(8)]
        elif op_type == "ConvTranspose":
            operands += [weights(4, 3, *attributes["kernel_shape"]), weights(3 * groups)]
            attributes["output_padding"] = [int(rng.integers(stride)) for stride in attributes["strides"]]
        attributes |= {"group": groups} if "Conv" in op_type else {}
        outputs = 1 + (op_type == "MaxPool" and seed % 2)
        check_model(*one_node(op_type, operands, 19, outputs, **attributes), target)


@pytest.mark.parametrize("transform", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize(
    "mode", ["linear", "cubic", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
)
def test_resize(transform, mode):
    attributes = {"mode": mode} if mode in ("linear", "cubic") else {"nearest_mode": mode}
    for scales, shape in [(F32([1, 1, 2, 0.5]), None), (F32([1, 1, 0.7, 1.3]), None), (None, [2, 2, 1, 16])]:
        operands = [floats(2, 2, 5, "t"), None, scales, shape]
        check_model(
            *one_node("Resize", operands, coordinate_transformation_mode=transform, **attributes), "numpy"
        )


@pytest.mark.parametrize("target", HOSTS)
@pytest.mark.parametrize(("given", "length"), [(360, 360), (400, 512), (300, 131), (20000, 20000)])
def test_long_transforms_match_numpy(target, given, length):
    """onnxruntime is off by 1e-3 at lengths that are no power of two."""
    x = draw({"x": floats(2, given, 2)}, {})["x"]
    signal = x[..., 0].astype(float) + 1j * x[..., 1]
    for operand, expected, attributes in [
        (x, np.fft.fft(signal, length), {}),
        (x[..., :1], np.fft.rfft(signal.real, length), {"onesided": 1}),
        (x, np.fft.irfft(signal, length), {"onesided": 1, "inverse": 1}),
    ]:
        model, _ = one_node("DFT", [floats(*operand.shape), np.int64(length)], opset=20, **attributes)
        (actual,) = cellfuse.compile(model, target).run(None, {"in0": operand})
        parts = [expected.real, expected.imag] if np.iscomplexobj(expected) else [expected]
        assert_matches(actual, np.stack(parts, -1).astype(F32), 1e-6)


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_pads_longer_than_the_axis(mode):
    model, inputs = one_node("Pad", [floats("t"), [7, 12]], opset=19, mode=mode)
    compiled = cellfuse.compile(model, "cpu")
    for length in (3, 5, 1, 2, 30):
        feed = draw(inputs, {"t": length})
        assert_matches(compiled.run(None, feed)[0], np.pad(feed["in0"], (7, 12), mode), 0)


@pytest.mark.parametrize("target", HOSTS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 2e-3), (np.float64, 1e-12)])
def test_other_precisions(target, dtype, tolerance):
    nodes = [
        node("MatMul", "x w", "a"),
        node("Tanh", "a", "b"),
        node("Softmax", "b", "c"),
        node("Transpose", "c", "y"),
    ]
    inputs = {"x": (dtype, ["b", "t", 6])}
    check_model(
        make_model(nodes, inputs, ["y"], {"w": weights(6, 5).astype(dtype)}),
        inputs,
        target,
        tolerance=tolerance,
    )


@pytest.mark.parametrize("target", HOSTS)
def test_half_precision_sums_in_float32(target):
    ones = np.ones(5000, np.float16)
    model, _ = one_node("CumSum", [(np.float16, [5000]), np.int64(0)])
    assert cellfuse.compile(model, target).run(None, {"in0": ones})[0][-1] == 5000


@pytest.mark.parametrize("target", HOSTS)
def test_a_size_computed_from_data_is_a_symbol(target):
    nodes = [
        node("ReduceMax", "lengths", "longest"),
        node("Slice", "x zero longest one", "kept"),
        node("Greater", "kept limit", "mask"),
        node("NonZero", "mask", "where"),
    ]
    inputs = {"x": floats("b", "t"), "lengths": integers(np.int64, 4, "t", "b")}
    model = make_model(
        nodes,
        {k: v[:2] for k, v in inputs.items()},
        ["kept", "where"],
        {"zero": [0], "one": [1], "limit": F32(-1)},
    )
    check_model(model, inputs, target, SIZES * 3)


@pytest.mark.parametrize("target", HOSTS)
def test_an_assignment_to_a_slice_that_may_be_empty(target):
    """`x[1:] = -x[:-1]`."""
    nodes = [
        node("Shape", "x", "shape", end=1),
        node("Squeeze", "shape", "steps"),
        node("Range", "one steps one", "times"),
        node("Unsqueeze", "times second", "where"),
        node("Slice", "x first last", "earlier"),
        node("Neg", "earlier", "updates"),
        node("ScatterND", "x where updates", "y"),
    ]
    inputs, constants = (
        {"x": floats("t", "b")},
        {"one": np.int64(1), "first": [0], "second": [1], "last": [-1]},
    )
    check_model(
        make_model(nodes, inputs, ["y"], constants), inputs, target, [*SIZES, {"t": 1, "b": 2}], variants=3
    )


@pytest.mark.parametrize("rounding", ["Floor", "Ceil", "Identity"])
@pytest.mark.parametrize("divisor", [3, -2])
def test_a_size_rounded_in_floats_needs_no_call(rounding, divisor):
    nodes = [
        node("Shape", "x", "shape"),
        node("Cast", "shape", "length", to=1),
        node("Div", "length divisor", "part"),
        node(rounding, "part", "rounded"),
        node("Cast", "rounded", "end", to=7),
        node("Slice", "x start end", "y"),
    ]
    inputs = {"x": floats("t")}
    model = make_model(nodes, inputs, ["y"], {"divisor": F32(divisor), "start": [0]})
    assert check_model(model, inputs, "cpu").sources("cpu")


def test_an_axis_given_as_an_input_may_change_between_calls():
    model, _ = one_node("CumSum", [floats(2, 3), (np.int64, [])])
    compiled, x = cellfuse.compile(model, "cpu"), weights(2, 3)
    for axis in (0, 1, 0, -1):
        feed = {"in0": x, "in1": np.array(axis)}
        assert_matches(compiled(feed), run_onnxruntime(model, feed))
    with pytest.raises(cellfuse.InputError, match="CumSum node 'only': axis 2 is out of range"):
        compiled(in0=x, in1=2)
