"""Files as people really have them: each loads, or gives a message with the cause and the way out."""

import io
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import cellfuse
from cellfuse import InputError, ModelError, UnsupportedError
from cellfuse.frontend.onnx import load
from tests.support import assert_matches, make_model, node
from tests.support.differential import F32, check_model, draw, floats, one_node, weights
from tests.support.loops import INPUTS, keras_loop

X = {"x": floats("b", 8)}
W = weights(8, 8)
FEED = {"x": weights(2, 8)}


def linear(nodes=None):
    return make_model(nodes or [node("MatMul", "x w", "y")], X, {"y": floats("b", 8)}, {"w": W})


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (linear().SerializeToString()[:150], "truncated"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
            "Git LFS pointer.*git lfs pull",
        ),
        (zipped(), "PyTorch checkpoint.*torch.onnx.export"),
        (pickle.dumps({"weight": 1}, 2), "PyTorch checkpoint.*torch.onnx.export"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"weights: 1, 2, 3", "no ONNX model"),
    ],
    ids=["empty", "truncated", "lfs", "zip", "pickle", "html", "text"],
)
def test_a_file_that_is_no_model(tmp_path, contents, message):
    (path := tmp_path / "model.onnx").write_bytes(contents)
    for source in (path, contents):
        with pytest.raises(ModelError, match=message) as raised:
            load(source)
        assert "Fix:" in str(raised.value)


def test_every_truncation_is_reported():
    whole = linear().SerializeToString()
    for length in range(len(whole)):
        with pytest.raises(ModelError, match=r"empty|truncated"):
            load(whole[:length])


def test_a_missing_file_or_a_wrong_kind_of_source(tmp_path):
    for path in (tmp_path / "absent.onnx", tmp_path):
        with pytest.raises(ModelError, match="cannot read"):
            load(path)
    with pytest.raises(InputError, match="not dict"):
        load({})


@pytest.fixture
def external(tmp_path):
    """A model whose weights are in weights.bin beside it."""
    (folder := tmp_path / "model").mkdir()
    onnx.save(
        linear(), folder / "m.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0
    )
    return folder / "m.onnx"


def test_external_data_is_read_once(external):
    model = cellfuse.compile(external, "numpy")
    external.with_name("weights.bin").unlink()
    assert_matches(model(FEED)["y"], FEED["x"] @ W)


def test_external_data_that_is_missing_or_short(external):
    with pytest.raises(ModelError, match="pass the model's path"):
        load(external.read_bytes())
    external.with_name("weights.bin").write_bytes(b"short")
    with pytest.raises(ModelError, match=r"'weights\.bin', which cannot be read"):
        load(external)
    external.with_name("weights.bin").unlink()
    with pytest.raises(ModelError, match=r"'weights\.bin', which is missing\. Fix: copy"):
        load(external)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder(external, way):
    outside = external.with_name("weights.bin").rename(external.parent.parent / "weights.bin")
    if way == "link":
        external.with_name("weights.bin").symlink_to(outside)
    else:
        model = onnx.load(external, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = (
            "../weights.bin" if way == "relative" else str(outside)
        )
        external.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        load(external)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Add", "x b", "a", name="first"), node("Relu", "a", "b"), node("Neg", "b", "y")], "cycle"),
        ([node("Add", "x ghost", "y", name="sum")], "Add node 'sum' uses the undefined name 'ghost'"),
        ([node("Relu", "x", "z")], "undefined name 'y'"),
        ([node("Relu", "x", "y"), node("Neg", "x", "y")], "'y' is defined twice"),
        ([node("Relu", "x", "y", alpha=1.0)], "defines no attribute 'alpha'"),
        ([node("Elu", "x", "y", alpha=1)], "'alpha' must be of type float"),
        ([node("Concat", "x x", "y")], "'axis' is missing"),
        ([node("Add", "x", "y")], "the input 'B' is missing"),
        ([node("Relu", "x x", "y")], "cannot have 2 inputs"),
        ([node("Shape", "x", "s"), node("Add", "x s", "y")], r"'B' is tensor\(int64\), unlike the float32"),
        ([node("Gather", "x w", "y")], r"'indices' is tensor\(float\), but opset 17 takes"),
        ([node("Softmax", "x", "y", axis=2)], "axis 2 is out of range for rank 2"),
        ([node("Concat", "x x", "z", axis=1), node("MatMul", "z w", "y")], "cannot multiply"),
        ([node("Gelu", "x", "y")], "opset 17 does not define"),
    ],
)
def test_an_invalid_graph(nodes, message):
    with pytest.raises(ModelError, match=message) as raised:
        cellfuse.compile(linear(nodes))
    assert "Fix:" in str(raised.value)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"direction": "sideways"}, "direction is 'sideways', but must be one of 'forward'"),
        ({"input_forget": 2}, "input_forget is 2"),
        ({"clip": 0.0}, "clip is 0.0, but must be positive"),
        ({"hidden_size": 3}, r"R is \[1, 8, 2\], but .* hidden size 3"),
        ({"activations": ["Tanh"]}, "lists 1 activations, but needs 3"),
        ({"activations": ["Swish", "Tanh", "Tanh"]}, "'Swish' is none of"),
        ({"activations": ["Affine", "Tanh", "Tanh"]}, "no default alpha"),
    ],
)
def test_an_invalid_cell(attributes, message):
    model, _ = one_node("LSTM", [floats("t", "b", 3), weights(1, 8, 3), weights(1, 8, 2)], **attributes)
    with pytest.raises(ModelError, match=f"LSTM node 'only': .*{message}"):
        cellfuse.compile(model)


def test_everything_unsupported_is_listed_at_once():
    branch = helper.make_graph(
        [node("Det", "w", "d", name="inner")], "branch", [], [helper.make_empty_tensor_value_info("d")]
    )
    nodes = [
        node("Fancy", "x", "a", name="custom", domain="org.example"),
        node("Unique", "a", "b", name="distinct"),
        node("Cast", "b", "c", name="text", to=TensorProto.STRING),
        node("BatchNormalization", "x w w w w", "e", name="norm", training_mode=1),
        node("If", "c", "y", then_branch=branch, else_branch=branch),
    ]
    with pytest.raises(UnsupportedError) as raised:
        load(linear(nodes))
    for part in (
        "'custom'",
        "org.example",
        "'distinct'",
        "string: Cast node 'text'",
        "training_mode=1",
        "'inner'",
        "Fix:",
    ):
        assert part in str(raised.value)


def test_an_opset_from_the_future():
    model = linear()
    model.opset_import[0].version = 999
    with pytest.raises(UnsupportedError, match=r"opset 999.*upgrade onnx"):
        load(model)


def test_unsorted_nodes_and_the_callers_proto():
    model = linear([node("Relu", "z", "y"), node("MatMul", "x w", "z")])
    before = model.SerializeToString()
    check_model(model, X, "numpy")
    assert model.SerializeToString() == before


def test_an_initializer_that_is_also_an_input_may_be_fed():
    model = cellfuse.compile(make_model([node("MatMul", "x w", "y")], X | {"w": W}, ["y"], {"w": W}), "numpy")
    assert [arg.name for arg in model.get_inputs()] == ["x"]
    for extra, scale in [({}, 1), ({"w": 2 * W}, 2), ({}, 1)]:
        assert_matches(model(FEED | extra)["y"], FEED["x"] @ W * scale)


def test_a_sparse_initializer():
    model = make_model([node("Add", "x s", "y")], X, {"y": floats("b", 8)})
    values, indices = (
        onnx.numpy_helper.from_array(F32([5, 7]), "s"),
        onnx.numpy_helper.from_array(np.int64([1, 6])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [8]))
    assert_matches(cellfuse.compile(model, "numpy")(FEED)["y"], FEED["x"] + F32([0, 5, 0, 0, 0, 0, 7, 0]))


def with_functions(calls, *functions):
    model = linear(calls)
    model.ir_version = 10
    model.functions.extend(functions)
    return model


def function(name, inputs, nodes, **options):
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs.split(), ["out"], nodes, opsets, **options)


def test_a_models_own_functions():
    leaky = node("LeakyRelu", "clipped", "out")
    leaky.attribute.append(
        helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT, ref_attr_name="slope")
    )
    inner = function(
        "Inner",
        "a low",
        [node("Clip", "a low", "clipped"), leaky],
        attribute_protos=[helper.make_attribute("slope", 0.5)],
    )
    outer = function(
        "Outer",
        "a",
        [node("Inner", "a", "b", domain="local"), node("Inner", "b", "out", domain="local", slope=0.1)],
    )
    model = with_functions([node("Outer", "x", "y", domain="local")], inner, outer)
    x = FEED["x"]
    assert_matches(cellfuse.compile(model, "numpy")(FEED)["y"], np.where(x < 0, x * F32(0.05), x))


def test_an_output_of_another_type_than_it_is_declared():
    with pytest.raises(ModelError, match="'y' is declared as float32, but is int64"):
        cellfuse.compile(linear([node("ArgMax", "x", "y")]))


def test_damaged_files_give_a_result_or_a_clear_error():
    whole, rng = keras_loop("steps").SerializeToString(), np.random.default_rng(0)
    feed, outcomes = draw(INPUTS, {"b": 2, "t": 3}), set()
    for _ in range(1500):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] = rng.integers(256)
        try:
            outcomes.add(type(cellfuse.compile(bytes(damaged), "numpy")(feed)))
        except (InputError, ModelError, UnsupportedError) as error:
            outcomes.add(type(error))
    assert outcomes == {dict, InputError, ModelError, UnsupportedError}
