"""Graphs whose results turn on a last bit, a denormal or an overflow."""

import numpy as np
import pytest
from onnx import helper

import cellfuse
from cellfuse import UnsupportedError, nn
from cellfuse.ir.graph import BFLOAT16
from cellfuse.ir.passes import denormals
from tests.support import TARGETS, make_model, node

F32 = np.float32
INTEGERS = [np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)]


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def chain(text, **attributes):
    """Nodes from lines such as "Add x c -> y". An attribute is given as `Op_name=value`."""
    nodes = []
    for line in text.split(";"):
        (op_type, *inputs), outputs = line.split("->")[0].split(), line.split("->")[1]
        own = {k.split("_", 1)[1]: v for k, v in attributes.items() if k.startswith(f"{op_type}_")}
        nodes.append(node(op_type, inputs, outputs, **own))
    return nodes


def body(text, inputs, outputs):
    return make_model(chain(text), dict.fromkeys(inputs.split()), outputs.split()).graph


def run(nodes, x, target, **constants):
    return cellfuse.compile(make_model(nodes, {"x": x}, ["y"], constants), target)(x=x)["y"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Softmax x -> p; Log p -> y", [[-90, 0], [0, -200]]),
        ("Softmax x -> p; Transpose p -> q; Log q -> y", [[-90, 0], [0, -200]]),
        ("Softmax x -> p; Gather p first -> q; Log q -> y", [-90, 0]),
        ("Sigmoid x -> p; Gather p both -> q; Log q -> y", [[-np.log(2), -200], [-90, -np.log(2)]]),
        ("Softmax x -> p; Cast p -> q; Log q -> y", [[-90, 0], [0, -200]]),
        ("Sub x hundred -> s; Abs s -> a; Neg a -> n; Exp n -> e; ReduceLogSum e -> y", [[np.log(2) - 100]]),
        ("Exp x -> p; Log p -> y", [[-90, 0], [0, -np.inf]]),
        ("Exp x -> e; ReduceSum e last -> s; Div e s -> p; Log p -> y", [[-90, 0], [0, -200]]),
    ],
)
def test_a_logarithm_undoes_an_exponential_that_underflows(text, expected, target):
    constants = {"first": np.int64(0), "both": np.int64([1, 0]), "last": np.int64([-1])}
    y = run(
        chain(text, Cast_to=code(float)), F32([[-90, 0], [0, -200]]), target, hundred=F32(100), **constants
    )
    np.testing.assert_allclose(y, expected, 1e-6, 1e-30)


DETOURS = [
    "Softmax x -> p; Mul p half -> q",
    "Softmax x -> p; ReduceMean p -> q",
    "Exp x -> p; ReduceMean p -> q",
    "Softmax x -> p; Concat p p -> q",
    "Softmax x -> p; Less x half -> low; Where low p half -> q",
    "Softmax x -> p; ReduceMin p -> q",
    "Softmax x -> p; Mul p onehot -> m; ReduceSum m -> q",
    "Softmax x -> p; MatMul p onehot -> q",
    "Softmax x -> p; Add p least -> q",
    "Softplus x -> q",
    "Sigmoid x -> p; Exp x -> e; Add p e -> s; Sqrt s -> q",
    "Exp x -> e; ReduceSum x -> s; Neg s -> n; Div e n -> q",
]


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize("text", DETOURS)
def test_a_denormal_exponential_reaches_a_logarithm_by_any_way(text, target):
    """The interpreter flushes nothing, so it is the reference."""
    nodes = chain(f"{text}; Log q -> y", ReduceMean_axes=[0], Concat_axis=0)
    constants = {"half": F32(0.5), "onehot": F32([1, 0]), "least": F32(1e-45)}
    actual, expected = (
        run(nodes, F32([[-90, 0], [-91, 0]]), each, **constants) for each in (target, "numpy")
    )
    assert -100 < expected.min() < -40
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize("target", TARGETS)
def test_a_denormal_exponential_reaches_a_logarithm_through_a_loop(target):
    def function(xs):
        total, sums = cellfuse.scan(lambda s, x: (s + np.exp(x),) * 2, xs[0] * 0, xs)
        return np.log(total), np.log(sums)

    total, sums = cellfuse.jit(function, target=target)(np.full((40, 3), -90, F32))
    np.testing.assert_allclose([*sums[:, 0], total[0]], np.log([*range(1, 41), 40]) - 90, 1e-6)


def test_the_usual_losses_stay_in_float32(monkeypatch):
    def losses(x, epsilon):
        peak, labels = x.max(1, keepdims=True), (x > 0).astype(F32)
        return (
            np.log(np.exp(x - peak).sum(1, keepdims=True)) + peak,
            np.log(nn.softmax(x)),
            np.log(nn.softmax(x) + 1e-9),
            np.log(np.maximum(nn.sigmoid(x), epsilon)),
            np.log(1 + np.exp(x)),
            nn.log_loss(nn.sigmoid(x), labels),
            nn.log_softmax(x),
        )

    find, widened = denormals._between_exp_and_log, []
    monkeypatch.setattr(denormals, "_between_exp_and_log", lambda x: widened.append(find(x)) or widened[-1])
    x = np.ones((3, 5), F32)
    cellfuse.jit(losses)(x, 1e-7)
    run(chain("ReduceLogSumExp x -> a; Softmax x -> p; Log p -> b; Add a b -> y"), x, "cpu")
    assert widened == [[], []]


def test_a_traced_logarithm_undoes_it_as_far_as_numpy_does():
    x = F32([[-90, 0], [0, -200]])
    for share in (np.exp, nn.softmax, lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)):
        y = cellfuse.jit(lambda x, share=share: np.log(share(x)))(x)
        np.testing.assert_allclose(y, [[-90, 0], [0, -np.inf]], 1e-6)


GUARDED = [
    "Add x c -> g; Log g -> y",
    "Add x c -> y",
    "Max x c -> y",
    "Clip x c -> g; Log g -> y",
    "Max x c -> g; Div x g -> y",
    "Add c x -> g; Sqrt g -> y",
    "Add x c -> g; Reciprocal g -> y",
    "Add x c -> g; Pow g half -> y",
    "Neg x -> n; Sub n c -> g; Neg g -> h; Log h -> y",
    "Mul x x -> s; ReduceMean s -> m; Add m c -> g; Sqrt g -> r; Div x r -> y",
    "Add x c -> g; ReduceMean g -> m; Log m -> y",
    "Add x c -> g; Transpose g -> t; Concat t t -> j; Log j -> y",
    "Add x c -> g; MatMul g scale -> m; Log m -> y",
    "Add x c -> g; CumSum g axis -> m; Log m -> y",
    "Less x c -> y",
    "GreaterOrEqual x c -> y",
    "Add x c -> g; Sign g -> y",
    "Less x half -> low; Where low c x -> g; Log g -> y",
    "Add x each -> g; Log g -> y",
    "Add x root -> r; Mul r r -> g; Log g -> y",
    "Add x normal -> r; Mul r half -> g; Log g -> y",
    "Mul x huge -> h; Add h huge -> k; Mul k c -> y",
    "Add x c -> g; Mul g ten -> t; Floor t -> y",
    "LayerNormalization x scale -> y",
    "Add x c -> g; Scan g -> y",
]


@pytest.mark.parametrize("target", TARGETS[1:])
def test_a_tiny_constant_is_never_flushed(target):
    """The interpreter flushes nothing, so it is the reference."""
    constants = {"c": 1e-38, "half": 0.5, "each": [1e-38, 1e-40], "root": 1e-20, "normal": 1.2e-38}
    constants |= {"huge": 1e30, "ten": 10, "scale": [1, 2]}
    attributes = {"ReduceMean_axes": [1], "Concat_axis": 0, "LayerNormalization_epsilon": 1e-38}
    attributes |= {"Scan_body": body("Log row -> out", "row", "out"), "Scan_num_scan_inputs": 1}
    nodes = []
    for n, text in enumerate(GUARDED):
        for each in chain(text, **attributes):
            for names in (each.input, each.output):
                names[:] = [name if name in ("x", "axis", *constants) else f"{name}{n}" for name in names]
            nodes.append(each)
    x = F32([[0, 0], [0, 0.7], [3, 1e-30]])
    outputs = [f"y{n}" for n in range(len(GUARDED))]
    model = make_model(
        nodes, {"x": x}, outputs, {name: F32(c) for name, c in constants.items()} | {"axis": np.int64(1)}
    )
    actual, expected = (cellfuse.compile(model, each).run(None, {"x": x}) for each in (target, "numpy"))
    assert expected[0][0, 0] == pytest.approx(-87.498, abs=1e-3)
    for text, ours, theirs in zip(GUARDED, actual, expected, strict=True):
        assert np.isfinite(theirs).all(), text
        np.testing.assert_allclose(ours, theirs, 1e-5, err_msg=text, strict=True)


@pytest.mark.parametrize("target", TARGETS[1:])
def test_a_tiny_constant_survives_carries_and_gradients(target):
    def function(xs):
        last, ys = cellfuse.scan(lambda h, x: (np.maximum(x, 1e-38), np.log(h)), xs[0] + 1e-38, xs)
        _, gradient = cellfuse.value_and_grad(lambda x: np.sqrt(x * x + 1e-38).sum())(xs)
        return np.log(last), ys, gradient

    last, ys, gradient = cellfuse.jit(function, target=target)(np.zeros((5, 3), F32))
    np.testing.assert_allclose([last, *ys], np.log(1e-38), 1e-6)
    assert not gradient.any()


@pytest.mark.parametrize("target", TARGETS[1:])
def test_a_tiny_constant_leaves_a_branch(target):
    sides = {"If_then_branch": body("Add x c -> a", "", "a"), "If_else_branch": body("Abs x -> b", "", "b")}
    nodes = chain("ReduceSum x -> s; Less s one -> low; If low -> g; Log g -> y", **sides)
    np.testing.assert_allclose(run(nodes, F32([0]), target, c=F32(1e-38), one=F32(1)), np.log(1e-38), 1e-6)


def test_a_tiny_constant_in_other_types():
    nodes = chain("Add x c -> g; Log g -> y")
    assert run(nodes, np.zeros(1, BFLOAT16), "cpu", c=np.array(1e-38, BFLOAT16)) == -87.5
    with pytest.raises(UnsupportedError, match=r"1e-310, a float64 denormal.*Fix: make it at least"):
        run(nodes, np.zeros(1), "cpu", c=np.float64(1e-310))


@pytest.mark.parametrize("target", TARGETS)
def test_the_mean_of_many_integers(target):
    x = np.full(48_000, 100_000, np.int32)
    assert run(chain("ReduceMean x -> y"), x, target) == 100_000


@pytest.mark.parametrize("dtype", [x for x in INTEGERS if x.itemsize >= 4], ids=str)
def test_the_mean_of_integers_truncates_and_never_overflows(dtype):
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    x = random.choice(
        np.array([limits.min, limits.max, limits.max - 1, 0, 1, 5, limits.min // 2], dtype), (200, 3)
    )
    totals = [sum(row) for row in x.tolist()]
    y = run(chain("ReduceMean x -> y", ReduceMean_axes=[1]), x, "cpu")
    assert y.ravel().tolist() == [n // 3 if n > 0 else -(-n // 3) for n in totals]


STEPS = {
    "Floor q -> y": lambda q: np.floor(q),
    "Neg q -> n; Ceil n -> y": lambda q: np.ceil(-q),
    "Mul q half -> h; Round h -> y": lambda q: np.rint(q / 2),
    "Cast q -> y": lambda q: q.astype(np.int32),
    "GreaterOrEqual q one -> y": lambda q: q >= 1,
    "Equal q one -> y": lambda q: q == 1,
    "Less q one -> low; Where low q half -> y": lambda q: np.where(q < 1, q, 0.5),
    "Mod q one -> y": lambda q: q % 1,
    "Sub q one -> d; Sign d -> y": lambda q: np.sign(q - 1),
    "Div x divisor -> r; Concat q r -> j; ArgMax j -> y": lambda q: np.zeros(q.shape),
    "QuantizeLinear q two -> y": lambda q: np.rint(q / 2),
    "Scan q -> y": lambda q: np.floor(q),
    "MatMul q w2 -> r; Floor r -> y": lambda q: np.floor(q),
}


@pytest.mark.parametrize("text", STEPS)
def test_what_feeds_a_step_function_is_rounded_as_written(text):
    attributes = {"Cast_to": code(np.int32), "Mod_fmod": 1, "Concat_axis": 1, "ArgMax_axis": 1}
    attributes |= {"Scan_body": body("Floor row -> out", "row", "out"), "Scan_num_scan_inputs": 1}
    nodes = chain(f"MatMul x w -> m; Div m divisor -> q; {text}", **attributes)
    constants = {"w": [[1]], "w2": [[1, 1]], "divisor": 41, "half": 0.5, "one": 1, "two": 2}
    x = 41 * np.arange(1, 40, dtype=F32)[:, None]
    y = run(nodes, x, "cpu", **{name: F32(c) for name, c in constants.items()})
    np.testing.assert_array_equal(y[:, :1], STEPS[text](x / 41))


@pytest.mark.parametrize("target", TARGETS)
def test_a_step_function_may_be_a_loop_or_a_step_away(target):
    def function(xs):
        w = np.ones((1, 1), F32)
        last, ys = cellfuse.scan(lambda h, x: ((x + h * 0) @ w / 41, np.floor(h)), xs[0] * 0, xs)
        return ys[1:], np.floor(cellfuse.scan(lambda h, x: ((x + h * 0) @ (2 * w) / 82,) * 2, last, xs)[1])

    xs = F32([41, 82, 123, 164]).reshape(4, 1, 1)
    early, late = cellfuse.jit(function, target=target)(xs)
    assert (early.ravel().tolist(), late.ravel().tolist()) == ([1, 2, 3], [1, 2, 3, 4])


def size_program(dtype, random):
    """Random arithmetic on a size, as nodes, constants and outputs."""
    largest = 2**24 if dtype.kind == "f" else np.iinfo(dtype).max
    numbers = [1, 2, 7, 20, 100, largest // 2 + 1, largest // 9, largest - 3]
    constants = {f"c{n}": np.array([x], dtype) for n, x in enumerate(numbers)}
    nodes, values = chain("Shape x -> size; Cast size -> v", Cast_to=code(dtype)), ["v"]
    operators = ["Mul", "Mul", "Add", "Sub", "Sub", "Div", "Max", "Min"]
    operators += ["Mod"] * (dtype.kind != "f") + ["Neg", "Abs"] * (dtype.kind != "u")
    for n in range(14):
        op_type = random.choice(operators)
        operands = random.permutation([random.choice(values), random.choice([*constants, *values[-2:]])])
        nodes.append(node(op_type, [values[-1]] if op_type in ("Neg", "Abs") else list(operands), [f"v{n}"]))
        values.append(f"v{n}")
    for name in values:
        nodes += chain(f"Cast {name} -> {name}_wide; Less {name} c4 -> {name}_low", Cast_to=code(float))
    return nodes, constants, [name + suffix for name in values for suffix in ("", "_wide", "_low")]


@pytest.mark.parametrize("dtype", [*INTEGERS, np.dtype(F32)], ids=str)
def test_arithmetic_on_sizes_gives_one_result_in_exact_and_general_code(dtype):
    for seed in range(4):
        nodes, constants, outputs = size_program(dtype, np.random.default_rng(seed))
        model = make_model(nodes, {"x": (F32, ["n"])}, outputs, constants)
        general = cellfuse.compile(model, "cpu" if seed == 0 else "numpy")
        general(x=np.zeros(5, F32))
        for length in (1, 9, 300):
            feed = {"x": np.zeros(length, F32)}
            np.testing.assert_equal(
                general(feed), cellfuse.compile(model, "numpy")(feed), f"{seed=} {length=}"
            )


@pytest.mark.parametrize("target", TARGETS)
def test_a_hash_of_a_size_wraps_whatever_the_order_of_calls(target):
    nodes = chain("Shape x -> s; Cast s -> n; Mul n a -> h; Div h b -> y", Cast_to=code(np.int32))
    constants = {"a": np.int32(1103515245), "b": np.int32(65536)}
    model = cellfuse.compile(make_model(nodes, {"x": (F32, ["n"])}, ["y"], constants), target)
    for length in (3, 1, 9, 2):
        assert model(x=np.zeros(length, F32))["y"] == int((np.int32([length]) * constants["a"])[0] / 65536)


def test_a_hash_of_a_loop_counter_wraps():
    nodes = chain("Cast i -> n; Mul n a -> h; Div h b -> out; Identity go -> on", Cast_to=code(np.int32))
    step = make_model(nodes, {"i": (np.int64, []), "go": (bool, [])}, ["on", "out"]).graph
    constants = {"a": np.int32(1103515245), "b": np.int32(65536), "steps": np.int64(9), "yes": np.True_}
    y = run(chain("Loop steps yes -> y", Loop_body=step), F32([0]), "cpu", **constants)
    np.testing.assert_array_equal(y, np.trunc(np.arange(9, dtype=np.int32) * constants["a"] / 65536))


@pytest.mark.parametrize(("last", "is_fused"), [("Floor", False), ("Tanh", True)])
def test_cuda_fuses_no_multiply_add_before_a_step_function(last, is_fused):
    nodes = chain(f"Mul x a -> m; Add m a -> s; {last} s -> y")
    model = cellfuse.compile(make_model(nodes, {"x": (F32, [4])}, ["y"], {"a": F32(0.1)}), "cuda-emulated")
    assert ("__fmul_rn" not in "".join(model.sources("cuda").values())) == is_fused
    np.testing.assert_allclose(model(x=F32([9] * 4))["y"], getattr(np, last.lower())(1), 1e-6)
