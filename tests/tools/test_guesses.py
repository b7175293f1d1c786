"""The inputs that `check` makes up follow from their uses."""

import numpy as np
import onnx
import pytest

import cellfuse
from cellfuse.dispatch.signature import Signature
from cellfuse.frontend.onnx import load
from cellfuse.tools.check.guessing import Guesser
from tests.support import make_model, model_case, node, single_node_model
from tests.support.examples import TAGGER
from tests.support.networks import F32, branching, named, saved, stepping, weights


def guessed(model, seed=0):
    source = load(model)
    return Guesser(source, Signature(source), {}, seed).first().feed


@pytest.mark.parametrize("seed", range(3))
def test_tokens_lengths_and_labels_are_known_by_their_uses_not_their_names(seed):
    model = onnx.load(TAGGER)
    names = {"tokens": "a", "lengths": "b", "labels": "c"}
    for value in model.graph.input:
        value.name = names[value.name]
    for each in model.graph.node:
        each.input[:] = [names.get(name, name) for name in each.input]
    tokens, lengths, labels = guessed(model, seed).values()
    assert min(tokens.shape) > 1 and len(set(tokens.shape)) == 2
    assert (tokens.min(), tokens.max()) == (0, 49) and len(np.unique(tokens)) >= 25
    assert (lengths.min(), lengths.max()) == (1, tokens.shape[1]) and len(np.unique(lengths)) > 2
    assert set(labels.flat) >= {-100, 0, 6} and labels.max() == 6 and (labels == -100).mean() < 0.5


def test_ids_that_are_floats_or_shifted_stay_within_the_table():
    nodes = [
        node("Cast", "x", "ids", to=7),
        node("Sub", "ids one", "rows"),
        node("Gather", "table rows", "y"),
    ]
    tensors = {"one": np.int64(1), "table": weights(300, 2)}
    x = guessed(make_model(nodes, {"x": (F32, ["n", "t"])}, ["y"], tensors))["x"]
    assert x.max() == 300 and x.min() <= 1 and (x == x.round()).all()


@pytest.mark.parametrize("time", ["time", 9])
def test_what_makes_a_mask_is_lengths(time):
    nodes = [
        node("Shape", "x", "shape"),
        node("Gather", "shape one", "steps"),
        node("Range", "zero steps one", "clock"),
        node("Unsqueeze", "n axes", "column"),
        node("Less", "clock column", "mask"),
        node("Where", "mask x nought", "y"),
    ]
    tensors = {"one": np.int64(1), "zero": np.int64(0), "axes": np.int64([1]), "nought": F32(0)}
    feed = guessed(make_model(nodes, {"x": (F32, ["b", time]), "n": (np.int64, ["b"])}, ["y"], tensors))
    assert (feed["n"].min(), feed["n"].max()) == (1, feed["x"].shape[1])


def test_lengths_are_followed_through_a_stride_to_the_axis_that_they_measure():
    nodes = [
        node("Conv", "x w", "frames", strides=[2]),
        node("Transpose", "frames", "by_time", perm=[2, 0, 1]),
        node("Add", "n one", "padded"),
        node("Div", "padded two", "halved"),
        node("RNN", ["by_time", "W", "R", "", "halved"], "y", hidden_size=3),
    ]
    tensors = {"w": weights(2, 80, 1), "W": weights(1, 3, 2), "R": weights(1, 3, 3)}
    tensors |= {"one": np.int32(1), "two": np.int32(2)}
    model = make_model(nodes, {"x": (F32, ["b", 80, "t"]), "n": (np.int32, ["b"])}, ["y", "halved"], tensors)
    report = cellfuse.check(model, target="numpy")
    assert (report.inputs["n"].min(), report.inputs["n"].max()) == (1, report.inputs["x"].shape[2])
    assert report.ok and "fed back" not in str(report)


def test_a_value_that_masks_fills_whole_steps():
    nodes = [node("Equal", "x pad", "masked"), node("Where", "masked one x", "y")]
    x = guessed(make_model(nodes, {"x": (F32, ["b", "t", 3])}, ["y"], {"pad": F32(-9), "one": F32(1)}))["x"]
    assert 0 < (x == -9).all(-1).sum() == (x == -9).any(-1).sum() < x[..., 0].size


def test_a_recurrence_behind_a_stride_still_takes_several_steps():
    nodes = [
        node("Conv", "x w", "frames", strides=[160]),
        node("Transpose", "frames", "by_time", perm=[2, 0, 1]),
        node("RNN", "by_time W R", "y", hidden_size=3),
    ]
    tensors = {"w": weights(2, 1, 100), "W": weights(1, 3, 2), "R": weights(1, 3, 3)}
    model = make_model(nodes, {"x": (F32, ["n", "c", "t"])}, ["y"], tensors)
    assert len(cellfuse.compile(model, "numpy")(guessed(model))["y"]) >= 5


def test_a_single_row_is_tried_at_several_lengths(tmp_path):
    inputs = {"x": (F32, ["t", 1, 2]), "n": (np.int32, [1])}
    tensors = {"W": weights(1, 3, 2), "R": weights(1, 3, 3)}
    model, copy = (
        make_model([node("RNN", ["x", "W", "R", "", n], "y", hidden_size=3)], inputs, ["y"], tensors)
        for n in ("n", "")
    )
    assert cellfuse.check(model, saved(copy, tmp_path), target="numpy").inputs["n"] == 1


_SUM = node("ReduceSum", "x", "sum", keepdims=0)
CONDITIONS = {
    "a flag": ([], {"go": (bool, [])}, {}),
    "a rate": ([node("Equal", "rate k", "go")], {"rate": (np.int64, [])}, {"k": np.int64(16000)}),
    "a threshold": ([node("Greater", "level k", "go")], {"level": (F32, [1])}, {"k": F32(40)}),
    "the data": ([_SUM, node("Less", "sum k", "go")], {}, {"k": F32(-100)}),
    "a size": (
        [node("Shape", "x", "rows", end=1), node("Equal", "rows k", "go")], {}, {"k": np.int64([1])}
    ),
}  # fmt: skip


@pytest.mark.parametrize("side", ["then", "else"])
@pytest.mark.parametrize("condition", CONDITIONS)
def test_both_sides_of_an_if_are_compared(condition, side, tmp_path):
    model, copy = (branching(*CONDITIONS[condition]) for _ in range(2))
    named(copy, side).op_type = "Softsign"
    difference = cellfuse.check(model, saved(copy, tmp_path), target="numpy").first_difference
    assert difference.node == side and "inside If node 'choice'" in difference.where


def test_a_side_that_no_guess_takes_is_named():
    report = cellfuse.check(
        branching([_SUM, node("Greater", "sum k", "go")], {}, {"k": F32(1e9)}), target="numpy"
    )
    assert report.ok and "then_branch of If node 'choice'" in report.notes[0]


def test_a_guess_that_the_model_refuses_is_not_passed_over_in_silence():
    nodes = [node("Where", "flag far near", "at"), node("Gather", "x at", "y")]
    tensors = {"far": np.int64(1), "near": np.int64(9)}
    report = cellfuse.check(make_model(nodes, {"x": (F32, [3, 4]), "flag": (bool, [])}, ["y"], tensors))
    assert report.ok and "not compared with 'flag' = False" in report.notes[0]


def test_state_is_not_zero_and_is_fed_back():
    report = cellfuse.check(stepping())
    assert report.ok and report.inputs["h"].all() and "4 frames with the state fed back" in str(report)


def test_state_that_cannot_be_paired_names_its_flag():
    model = stepping(["a", "b"])
    assert "--state OUTPUT=INPUT" in cellfuse.check(model, target="numpy").notes[0]
    report = cellfuse.check(model, target="numpy", state={"0": "a", "1": "b"})
    assert not report.notes and "fed back" in report.calls[0]


def test_a_fault_that_only_a_later_frame_reaches(tmp_path):
    def counter(limit):
        nodes = [
            node("Add", "h one", "raw"),
            node("Min", "raw limit", "h_out", name="cap"),
            node("Neg", "x", "y"),
        ]
        tensors = {"one": F32(100), "limit": F32(limit)}
        return make_model(nodes, {"x": (F32, [3]), "h": (F32, [2])}, ["y", "h_out"], tensors)

    report = cellfuse.check(counter(1000), saved(counter(250), tmp_path), target="numpy")
    assert (report.first_difference.node, report.first_difference.frame) == ("cap", 2)
    assert not cellfuse.check(counter(1000), tmp_path / "copy.onnx", inputs=report.inputs, target="numpy")


def test_a_logarithm_gets_positive_inputs():
    report = cellfuse.check(single_node_model("Log", {"x": (F32, ["n", 9])}))
    assert report.ok and report.inputs["x"].min() > 0


def test_sizes_grow_until_the_graph_takes_them():
    model = single_node_model("Conv", {"x": (F32, ["n", "c", "t"])}, initializers={"w": weights(2, 3, 100)})
    report = cellfuse.check(model, target="numpy")
    assert report.ok and report.inputs["x"].shape[1] == 3 and report.inputs["x"].shape[2] > 105
    assert "--shape x=" in report.notes[0]


STEERED = make_model([node("CumSum", "x axis", "y")], {"x": (F32, [3, 4]), "axis": np.int64(0)}, ["y"])
RANKLESS = single_node_model("Neg", {"x; ls": (F32, None)}, {"y": (F32, None)})


@pytest.mark.parametrize(("model", "flag"), [(STEERED, "-i axis=VALUE"), (RANKLESS, "--shape 'x; ls=1,576'")])
def test_what_cannot_be_guessed_names_its_flag(model, flag):
    with pytest.raises(cellfuse.InputError, match=flag):
        guessed(model)


def test_a_pinned_frame_size_picks_the_rate_that_suits_it():
    report = cellfuse.check(model_case("silero_vad_v62").path, shapes={"input": (1, 160)}, target="numpy")
    assert report.ok and report.inputs["sr"] == 8000 and "then_branch" in report.notes[0]


def with_positions(name, shape, steps):
    """Adds 0, 1, ... up to the input `name` along the last axis, whose size it must therefore equal."""
    nodes = [
        node("Reshape", [name, "no_axes"], "count"),
        node("Range", "zero count one", "positions"),
        node("Cast", "positions", "floats", to=1),
        node("Add", "x floats", "y"),
    ]
    inputs = {"x": (F32, ["batch", 3, steps]), name: (np.int64, shape)}
    return make_model(nodes, inputs, ["y"], {"zero": 0, "one": 1, "no_axes": np.zeros(0, np.int64)})


@pytest.mark.parametrize(
    ("name", "shape", "steps"), [("length", [], "n"), ("n", [], "n"), ("n", [1], 9), ("length", [1], "time")]
)
def test_a_single_integer_that_has_to_equal_an_axis_gets_its_size(name, shape, steps):
    report = cellfuse.check(with_positions(name, shape, steps), target="numpy")
    assert report.ok and not report.notes
    assert report.inputs[name].item() == report.inputs["x"].shape[2] > 1


def test_two_integers_get_the_two_axes_that_they_have_to_equal():
    nodes = [
        node("Concat", "width height", "shape", axis=0),
        node("ConstantOfShape", "shape", "zeros"),
        node("Transpose", "zeros", "turned"),
        node("Add", "x turned", "y"),
    ]
    feed = guessed(
        make_model(nodes, {"x": (F32, ["h", "w"]), "width": np.int64([1]), "height": np.int64([1])}, ["y"])
    )
    assert feed["x"].shape == (feed["height"].item(), feed["width"].item()) == (5, 6)


def test_a_length_that_cuts_an_axis_follows_the_size_that_is_given():
    cut = node("Slice", "x zero length one", "y")
    inputs = {"x": (F32, ["batch", "time"]), "length": (np.int64, [1])}
    model = make_model([cut], inputs, ["y"], {"zero": [0], "one": [1]})
    report = cellfuse.check(model, target="numpy", inputs={"x": weights(2, 7)})
    assert report.ok and report.inputs["length"].tolist() == [7]
