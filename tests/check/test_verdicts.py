"""`cellfuse.check`: it passes what is right, and nothing else."""

import numpy as np
import onnx
import pytest

import cellfuse
from cellfuse.checking.matching import Matcher
from cellfuse.frontend import load
from tests.support import make_model, model_case, node, run_onnxruntime, single_node_model
from tests.support.cells import cell_case
from tests.support.examples import TAGGER, tagger_feed


def test_random_inputs_are_valid_and_exercise_the_model():
    report = cellfuse.check(TAGGER)
    assert report.ok and report.first_difference is None
    report.raise_for_failure()
    tokens, lengths, labels = report.inputs.values()
    assert min(tokens.shape) >= 5 and len(set(tokens.shape)) == 2
    assert tokens.max() > 40 and labels.max() == 6
    assert (lengths.min(), lengths.max()) == (1, tokens.shape[1])


def zero_recurrent_weights(graph):
    (weights,) = [tensor for tensor in graph.initializer if tensor.name == "R"]
    weights.raw_data = bytes(len(weights.raw_data))


def flip_linear_before_reset(graph):
    next(a for a in graph.node[2].attribute if a.name == "linear_before_reset").i = 0


def drop_lengths(graph):
    graph.node[2].input.pop()


@pytest.mark.parametrize("damage", [zero_recurrent_weights, flip_linear_before_reset, drop_lengths])
def test_a_damaged_copy_differs(damage, tmp_path):
    copy = onnx.load(TAGGER)
    damage(copy.graph)
    onnx.save(copy, tmp_path / "copy.onnx")
    report = cellfuse.check(TAGGER, tmp_path / "copy.onnx")
    assert not report.ok and report.first_difference.output == "scores"
    with pytest.raises(AssertionError, match=r"DIFFERS(.|\n)*'scores'.*elements differ"):
        report.raise_for_failure()


def test_saved_outputs(tmp_path):
    feed, path = tagger_feed(), tmp_path / "golden.npz"
    outputs = run_onnxruntime(TAGGER, feed)
    np.savez(path, **{f"in:{name}": x for name, x in feed.items()}, **outputs)
    assert cellfuse.check(TAGGER, path).ok
    outputs["scores"][1, 0, 3] += 0.01
    np.savez(path, **{f"out:{name}": x for name, x in outputs.items()})
    assert cellfuse.check(TAGGER, path, inputs=feed).first_difference.index == (1, 0, 3)
    assert cellfuse.check(TAGGER, path, inputs=feed, atol=0.02).ok
    with pytest.raises(cellfuse.InputError, match="lacks the input 'tokens'"):
        cellfuse.check(TAGGER, path)


def test_rounding_that_a_recurrence_amplifies_is_judged_by_float64():
    case = cell_case("RNN", hidden=64, steps=70, batch=8)
    case.operands["R"] *= 4.5
    matcher = Matcher(load(case.model), case.feed, 1e-4, 1e-4)
    exact, error = matcher.exact["Y"], matcher.rounded["Y"] - matcher.exact["Y"]
    assert abs(error).max() > 1e-3
    assert matcher.compare("Y", exact + 3 * error, exact - error).ok
    assert not matcher.compare("Y", exact + 5 * error, exact - error).ok


def test_only_a_near_tie_excuses_another_index():
    feed = {"x": np.float32([[1, 1.00001, 0], [1, 1.1, 0]])}
    matcher = Matcher(load(single_node_model("ArgMax", feed, axis=1, keepdims=0)), feed, 1e-4, 1e-4)
    assert matcher.compare("y", np.int64([0, 1]), np.int64([1, 1])).ok
    assert matcher.compare("y", np.int64([0, 0]), np.int64([1, 1])).index == (1,)


def test_nan_matches_only_nan():
    feed = {"x": np.float32([np.nan, np.inf, 1])}
    matcher = Matcher(load(single_node_model("Abs", feed)), feed, 1e-4, 1e-4)
    assert matcher.compare("y", feed["x"], feed["x"]).ok
    for position in range(2):
        other = np.where(np.arange(3) == position, np.float32(5), feed["x"])
        assert not matcher.compare("y", other, feed["x"]).ok and not matcher.compare("y", feed["x"], other).ok


def test_a_logarithm_gets_positive_inputs():
    report = cellfuse.check(single_node_model("Log", {"x": (np.float32, ["n", 9])}))
    assert report.ok and report.inputs["x"].min() > 0


def test_outputs_that_are_all_nan_prove_nothing():
    with pytest.raises(cellfuse.BackendError, match="nothing meaningful"):
        cellfuse.check(single_node_model("Log", {"x": (np.float32, [2])}), inputs={"x": [-1, -2]})


def test_a_model_that_onnxruntime_refuses_is_not_passed():
    with pytest.raises(cellfuse.BackendError, match=r"(?s)onnxruntime cannot run.*--against"):
        cellfuse.check(cell_case("GRU", layout=1).model)


def test_sizes_grow_until_the_graph_takes_them():
    weights = {"w": np.ones((2, 3, 100), np.float32)}
    report = cellfuse.check(
        single_node_model("Conv", {"x": (np.float32, ["n", "c", "t"])}, initializers=weights)
    )
    assert report.ok and report.inputs["x"].shape[1] == 3 and report.inputs["x"].shape[2] > 105


def test_a_value_that_cannot_be_guessed_names_its_flag():
    model = make_model(
        [node("CumSum", "x axis", "y")], {"x": (np.float32, [3, 4]), "axis": np.int64(0)}, ["y"]
    )
    with pytest.raises(cellfuse.InputError, match="-i axis=VALUE"):
        cellfuse.check(model)
    assert cellfuse.check(model, inputs={"axis": 1}).ok


def test_silero_needs_only_its_frame_size_and_rate():
    path = model_case("silero_vad_v62").path
    assert cellfuse.check(path, shapes={"input": (2, 576)}, inputs={"sr": 16000}).ok
