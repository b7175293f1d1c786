"""`model.grad` and ONNX's Gradient operator."""

import pickle
import re
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.backend.test.loader import load_model_tests

import cellfuse
from cases.cells import GATES, random_cell_case
from cellfuse import backend
from tests.support import (
    COMPILED_TARGETS,
    EXPORTS,
    TARGETS,
    assert_matches,
    export_case,
    make_model,
    node,
    run_onnxruntime,
)
from tests.support.examples import EXAMPLES, TAGGER

TRAINING = "ai.onnx.preview.training"


def floats(arrays):
    return {name: x for name, x in arrays.items() if x.dtype.kind == "f"}


def weights_of(proto):
    return floats({x.name: onnx.numpy_helper.to_array(x) for x in proto.graph.initializer})


def with_loss(proto, names):
    """Adds "total", in which each element of these outputs counts by its own value."""
    for name in names:
        proto.graph.node.extend(
            [
                node("Sin", [name], [f"{name}:sin"]),
                node("ReduceSum", [f"{name}:sin"], [f"{name}:sum"], keepdims=0),
            ]
        )
    proto.graph.node.append(node("Sum", [f"{name}:sum" for name in names], ["total"]))
    proto.graph.output.append(helper.make_tensor_value_info("total", onnx.TensorProto.FLOAT, []))
    return proto


def checked_gradients(proto, feed, wrt):
    """The gradients of "total" in float64, once they have matched its differences in a random direction."""
    model = cellfuse.compile(proto, "numpy", float64=True).grad("total", wrt)
    given = {name: x.astype(float) for name, x in (weights_of(proto) | feed).items() if name in wrt}
    results, rng = model(feed | given), np.random.default_rng(0)
    way = {name: rng.standard_normal(x.shape) for name, x in given.items()}
    high, low = (model(feed | {n: x + h * way[n] for n, x in given.items()})["total"] for h in (1e-7, -1e-7))
    slope = sum(np.sum(results[f"{name}_grad"] * way[name]) for name in wrt)
    np.testing.assert_allclose(slope, (high - low) / 2e-7, 1e-5, 1e-6, equal_nan=False)
    return {name: x.astype(np.float32) if x.dtype.kind == "f" else x for name, x in results.items()}


@pytest.mark.parametrize(
    ("target", "seed"),
    [("numpy", seed) for seed in range(45)]
    + [("cpu", seed) for seed in range(45, 54)]
    + [("cuda-emulated", seed) for seed in range(60, 62)]
    + [pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(45, 75)],
)
def test_cells_with_random_attributes_and_nan_in_their_padding(target, seed):
    case = random_cell_case(seed)
    proto, wrt = with_loss(case.model, list(case.exact())), list(floats(case.operands))
    expected = checked_gradients(proto, case.feed, wrt)
    feed = case.operands if seed % 2 else case.feed
    assert_matches(cellfuse.compile(proto, target).grad("total", wrt)(feed), expected)


def stacked_layers(cell, layers, hidden=9, inputs=5):
    """A bidirectional PyTorch module, and the ONNX nodes and weights that it exports as."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = getattr(torch.nn, cell)(inputs, hidden, layers, bidirectional=True)
    order = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 3, 1, 2]}[cell]

    def as_onnx(read):
        def both(kind, layer):
            sides = [read(getattr(module, f"{kind}_l{layer}{side}")) for side in ("", "_reverse")]
            return np.stack([x.reshape(GATES[cell], hidden, -1)[order].reshape(x.shape) for x in sides])

        arrays = {}
        for n in range(layers):
            biases = np.concatenate([both("bias_ih", n), both("bias_hh", n)], 1)
            arrays |= {f"W{n}": both("weight_ih", n), f"R{n}": both("weight_hh", n), f"B{n}": biases}
        return arrays

    nodes, more = [], {"linear_before_reset": 1} if cell == "GRU" else {}
    for n in range(layers):
        operands = f"x{n} W{n} R{n} B{n} lengths"
        nodes += [
            node(cell, operands, f"y{n} h{n}", hidden_size=hidden, direction="bidirectional", **more),
            node("Transpose", f"y{n}", f"t{n}", perm=[0, 2, 1, 3]),
            node("Reshape", f"t{n} joined", f"x{n + 1}"),
        ]
    declared = {"x0": (np.float32, ["time", "batch", inputs]), "lengths": (np.int32, ["batch"])}
    weights = as_onnx(lambda w: w.detach().numpy()) | {"joined": np.int64([0, 0, -1])}
    proto = make_model(nodes, declared, {}, weights)
    return module, with_loss(proto, [f"x{layers}", *(f"h{n}" for n in range(layers))]), as_onnx


@pytest.mark.thorough
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("cell", GATES)
def test_stacked_bidirectional_ragged_layers_match_pytorch(target, cell):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    module, proto, as_onnx = stacked_layers(cell, 2)
    model = cellfuse.compile(proto, target).grad("total", ["x0", *weights_of(proto)])
    for lengths in [[7, 1, 4, 7, 2], [3, 9]][: 1 + (target != "cuda-emulated" and cell == "GRU")]:
        x = rng.standard_normal((max(lengths), len(lengths), 5), np.float32)
        x[np.arange(len(x))[:, None] >= lengths] = np.nan
        module.zero_grad()
        tensor = torch.tensor(x, requires_grad=True)
        y, state = module(torch.nn.utils.rnn.pack_padded_sequence(tensor, lengths, enforce_sorted=False))
        total = y.data.sin().sum() + (state[0] if cell == "LSTM" else state).sin().sum()
        total.backward()
        gradients = as_onnx(lambda w: w.grad.numpy()) | {"x0": tensor.grad.numpy()}
        expected = {"total": total.detach().numpy()} | {f"{name}_grad": g for name, g in gradients.items()}
        assert_matches(model(x0=x, lengths=lengths, **weights_of(proto)), expected)


@pytest.mark.parametrize("name", EXPORTS)
def test_exports(name):
    case = export_case(name)
    proto = onnx.load(case.path)
    proto = with_loss(proto, [x.name for x in proto.graph.output if x.type.tensor_type.elem_type == 1])
    # Keras finds its padding by comparing the input with 0, so the loss jumps where that moves.
    wrt = [
        *({} if "masking" in name else floats(case.feed)),
        *(n for n, x in weights_of(proto).items() if x.any()),
    ]
    expected = checked_gradients(proto, case.feed, wrt)
    if EXPORTS.index(name) % 4 == 1:
        assert_matches(cellfuse.compile(proto, "cpu").grad("total", wrt)(case.feed), expected)


def bce_nodes(exporter, pos_weight, weight):
    if exporter == "torchscript":
        first = ["Mul y log_s first", "Mul pos_weight first scaled"][: 1 + pos_weight]
        lines = ["Sub one s t", "Log t log_t", "Sub one y not_y", "Mul not_y log_t second", *first]
        lines += [f"Add {first[-1].split()[-1]} second both", "Neg both plain"]
    else:
        factor = ["Sub pos_weight one extra", "Mul extra y some", "Add some one f", "Mul log_s f scaled"]
        lines = ["Sub one y not_y", "Mul not_y x linear", *factor * pos_weight]
        lines += [f"Sub linear {'scaled' if pos_weight else 'log_s'} plain"]
    lines = [
        "Sigmoid x s",
        "Log s log_s",
        *lines,
        "Mul plain weight loss" if weight else "Identity plain loss",
    ]
    return [node(op_type, names[:-1], names[-1:]) for op_type, *names in map(str.split, lines)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("weighted", [False, True])
def test_exported_bce_with_logits_does_not_overflow(target, exporter, weighted):
    x, y = np.float32([-100, -20, 0, 20, 100, 15, -100, 100]), np.float32([1, 1, 1, 0, 0, 0.3, 0, 1])
    pos_weight, weight = np.float32([3, 0.5] if weighted else [1, 1])
    constants = {"one": np.float32(1), "pos_weight": pos_weight, "weight": weight}
    proto = make_model(bce_nodes(exporter, weighted, weighted), {"x": x, "y": y}, {"loss": x}, constants)
    results = cellfuse.compile(proto, target).grad("loss", ["x"])(x=x, y=y)
    loss = weight * (pos_weight * y * np.logaddexp(0, -x) + (1 - y) * np.logaddexp(0, x))
    slope = weight * (1 - y - (1 - y + pos_weight * y) * (0.5 - 0.5 * np.tanh(x / 2)))
    assert_matches(results, {"loss": loss, "x_grad": slope}, 2e-6)
    if not weighted:
        np.testing.assert_allclose(results["loss"][:5], [100, 20, 0.69315, 20, 100], rtol=0, atol=2e-5)


@pytest.mark.parametrize("target", TARGETS)
def test_onnx_s_own_gradient_tests(target):
    cases = [case for case in load_model_tests(kind="simple") if "gradient" in case.name]
    assert len(cases) == 2
    for case in cases:
        folder = Path(case.model_dir)
        inputs, outputs = (
            [
                onnx.numpy_helper.to_array(onnx.load_tensor(path))
                for path in sorted(folder.glob(f"*/{side}_*.pb"))
            ]
            for side in ("input", "output")
        )
        results = backend.prepare(onnx.load(folder / "model.onnx"), target=target).run(inputs)
        assert_matches(list(results), outputs, 1e-6)


def gradient(inputs, outputs, **attributes):
    return node("Gradient", inputs, outputs, domain=TRAINING, **attributes)


def cubic(*more, outputs):
    """y = h * b, where h = a ** 3."""
    nodes = [node("Mul", "a a", "square"), node("Mul", "square a", "h"), node("Mul", "h b", "y"), *more]
    number = np.float32(0)
    return make_model(nodes, dict.fromkeys("abc", number), dict.fromkeys(outputs.split(), number))


def test_gradient_at_other_values_by_intermediates_and_of_higher_order():
    proto = cubic(
        gradient("a b", "da", y="y", xs=["a"], zs=["b"]),
        gradient("a b", "daa dab", y="da", xs=["a", "b"]),
        gradient("c c", ["", "at_c"], y="y", xs=["b", "a"]),
        gradient("h b", "dh db", y="y", xs=["h", "b"]),
        gradient("c b", "second_at_c", y="da", xs=["a"], zs=["b"]),
        gradient("a h b", "cut", y="y", xs=["a"], zs=["h", "b"]),
        outputs="da daa dab at_c dh db second_at_c cut",
    )
    assert cellfuse.compile(proto).run(None, {"a": 2, "b": 5, "c": 3}) == [60, 60, 12, 81, 5, 8, 90, 0]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (gradient("a", "g", y="y", xs=["a"], zs=["b"]), "1 inputs and 1 outputs do not match"),
        (gradient("a", "g", y="nothing", xs=["a"]), "undefined name 'nothing'"),
        (gradient("a", "g", y="g", xs=["a"]), "has a cycle"),
        (gradient("whole", "g", y="y", xs=["whole"]), "'whole' is int64"),
    ],
)
def test_an_invalid_gradient_node_is_named(bad, message):
    with pytest.raises(cellfuse.ModelError, match=f"Gradient node.*{message}|{message}.*Gradient node"):
        cellfuse.compile(cubic(node("Cast", "a", "whole", to=onnx.TensorProto.INT64), bad, outputs="g"))


@pytest.mark.parametrize("target", TARGETS)
def test_a_loop_that_stops_on_data(target):
    number, flag = np.float32(0), np.array(True)
    steps = [node("Mul", "old w", "new"), node("Less", "new limit", "again")]
    body = make_model(steps, {"n": np.int64(0), "go": flag, "old": number}, {"again": flag, "new": number})
    loop = node("Loop", ["", "start", "x"], "y", body=body.graph)
    proto = make_model(
        [loop], {"x": number}, {"y": number}, {"w": np.float32(2), "limit": np.float32(9), "start": flag}
    )
    model = cellfuse.compile(proto, target).grad("y", ["x", "w"])
    assert model(x=1) == {"y": 16, "x_grad": 16, "w_grad": 32}
    assert model(x=3) == {"y": 12, "x_grad": 4, "w_grad": 12}


@pytest.mark.parametrize("target", COMPILED_TARGETS)
def test_new_weights_are_fed_without_compiling_and_pins_stay(target):
    model = cellfuse.compile(cubic(outputs="y"), target, constants={"b": 5}).grad("y", ["a", "b"])
    assert [x.name for x in model.get_inputs()] == ["a", "c"]
    assert [x.name for x in model.get_outputs()] == ["y", "a_grad", "b_grad"]
    assert model.run(None, {"a": 2, "c": 0}) == [40, 60, 8]

    proto = make_model(
        [node("Mul", "x w", "y")], {"x": np.ones(2)}, {"y": np.ones(2)}, {"w": np.full(2, 3.0)}
    )
    model = cellfuse.compile(proto, target).grad("y", "w")
    assert [x.name for x in model.get_overridable_initializers()] == ["w"]
    assert [model(x=[1, 2], w=[n, n])["y"].tolist() for n in range(3)] == [[0, 0], [1, 2], [2, 4]]
    assert model.compilations == 1
    assert_matches(model(x=[1, 2]), {"y": np.array([3.0, 6]), "w_grad": np.array([1.0, 2])})


def test_a_gradient_model_is_saved_and_pickled_with_its_pins(tmp_path):
    model = cellfuse.compile(TAGGER, shapes={"batch": 1, "tokens": (None, 2)}).grad("loss", ["head_bias"])
    feed = {"tokens": [[1, 2]], "lengths": [2], "labels": [[0, 1]], "head_bias": np.zeros(7, np.float32)}
    expected = model(feed)
    model.save(tmp_path / "saved")
    for copy in (cellfuse.load(tmp_path / "saved"), pickle.loads(pickle.dumps(model))):
        assert copy.get_inputs()[0].shape == [1, 2]
        assert_matches(copy(feed), expected, 0)


def test_a_gradient_model_has_gradients():
    model = cellfuse.compile(cubic(outputs="y")).grad("y", "a").grad("a_grad", "a", suffix="_second")
    assert model(a=2, b=5, c=0) == {"y": 40, "a_grad": 60, "a_second": 60}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"of": "los", "wrt": ["W"]}, "no output named 'los'.*'loss' is the nearest"),
        ({"of": "loss", "wrt": ["w"]}, "no input or initializer named 'w'.*'embedding', 'W'"),
        ({"of": "loss", "wrt": ["states"]}, "no input or initializer named 'states'"),
        ({"of": "loss", "wrt": None}, "named None"),
        ({"of": "loss", "wrt": []}, "wrt is empty"),
        ({"of": "loss", "wrt": ["tokens"]}, "'tokens' is int64"),
        (
            {"of": "loss", "wrt": ["head"], "suffix": "_bias"},
            "'head' with the suffix '_bias' is not a new name",
        ),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(cellfuse.InputError, match=message):
        cellfuse.compile(TAGGER).grad(**arguments)


def test_the_fine_tuned_tagger_has_the_same_lower_loss_in_onnxruntime(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("sys.argv", ["finetune_tagger.py", str(tmp_path / "tuned.onnx")])
    script = runpy.run_path(str(EXAMPLES / "finetune_tagger.py"), run_name="__main__")
    before, after = map(float, re.findall(r"loss \w+: (\S+)", capsys.readouterr().out))
    assert after < before / 10
    for path, loss in ((TAGGER, before), (tmp_path / "tuned.onnx", after)):
        assert run_onnxruntime(path, script["held_out_batch"]())["loss"] == pytest.approx(loss, abs=1e-5)
