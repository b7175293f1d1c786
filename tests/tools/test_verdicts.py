"""`cellfuse.check`: it passes what is right, and nothing else."""

import numpy as np
import onnx
import pytest

import cellfuse
from cases.cells import cell_case
from cellfuse.frontend.onnx import load
from cellfuse.tools.check.matching import Matcher, default_tolerance
from cellfuse.tools.check.oracle import Oracle
from tests.support import make_model, node, run_onnxruntime, single_node_model
from tests.support.examples import TAGGER, tagger_feed
from tests.support.networks import F32, saved, weights


def test_a_match_is_reported_with_its_guesses():
    report = cellfuse.check(TAGGER)
    assert report.ok and report.first_difference is None
    report.raise_for_failure()
    assert "guessed: indices across 0..49" in str(report) and "with some -100" in str(report)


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


@pytest.mark.parametrize(
    ("op_type", "x"), [("Log", [-1, -2]), ("Relu", [-1, -2]), ("Exp", [-20, 100]), ("Neg", np.zeros(0, F32))]
)
def test_outputs_that_any_model_would_match_prove_nothing(op_type, x):
    with pytest.raises(cellfuse.BackendError, match="nothing meaningful"):
        cellfuse.check(single_node_model(op_type, {"x": (F32, ["n"])}), inputs={"x": x}, target="numpy")


def test_files_without_a_common_output_prove_nothing(tmp_path):
    other = saved(single_node_model("Neg", {"x": (F32, [2])}, ["z"]), tmp_path)
    with pytest.raises(cellfuse.BackendError, match="nothing was compared"):
        cellfuse.check(single_node_model("Neg", {"x": (F32, [2])}), other)


def chaotic(outputs, factor=1):
    tensors = {"W": weights(1, 64, 4), "R": weights(1, 64, 64) * F32(3 * factor)}
    cell = node("RNN", "x W R", "Y Y_h", name="cell", hidden_size=64)
    return make_model([cell], {"x": (F32, [400, 2, 4])}, outputs, tensors)


def test_float32_that_diverges_is_said_to_and_nobody_is_blamed():
    report = cellfuse.check(chaotic(["Y"]))
    assert report.ok and report.comparisons[0].largest_difference > 1
    assert "float32 itself diverges" in str(report) and "nearer" not in str(report)
    with pytest.raises(cellfuse.BackendError, match=r"float32 itself diverges.*neither side"):
        cellfuse.check(chaotic(["Y_h"]), target="numpy")


def test_divergence_late_in_a_sequence_does_not_hide_a_difference_early_in_it(tmp_path):
    found = cellfuse.check(
        chaotic(["Y"]), saved(chaotic(["Y"], 1.01), tmp_path), target="numpy"
    ).first_difference
    assert (found.node, found.step) == ("cell", 1)


def test_an_abort_of_onnxruntime_is_reported_and_the_next_model_is_checked():
    with Oracle() as oracle:
        oracle.process.terminate()
        oracle.load(onnx.load(TAGGER))
        with pytest.raises(cellfuse.BackendError, match="onnxruntime aborted"):
            oracle.run(tagger_feed())
        oracle.load(cell_case("GRU", layout=1).model)  # which it refuses, and nobody asks about
        oracle.load(onnx.load(TAGGER))
        assert oracle.run(tagger_feed())["scores"].shape == (3, 6, 7)


def test_onnxruntime_starts_without_telemetry_and_only_in_the_child(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text(
        "import os; raise SystemExit(os.environ['ORT_DISABLE_TELEMETRY'] + ' is set')"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    with pytest.raises(cellfuse.BackendError, match="1 is set"):
        cellfuse.check(TAGGER, target="numpy")


def test_a_model_that_onnxruntime_refuses_is_not_passed():
    with pytest.raises(cellfuse.BackendError, match=r"(?s)onnxruntime cannot run.*--against"):
        cellfuse.check(cell_case("GRU", layout=1).model)


def test_halves_within_their_tolerance_of_zero_prove_nothing():
    feed = {"x": np.float16([0.005, -0.008])}
    matcher = Matcher(load(single_node_model("Neg", feed)), feed, 1e-2, 1e-2)
    assert not matcher.compare("y", np.zeros(2, np.float16), -feed["x"]).telling
    assert matcher.compare("y", 9 * feed["x"], 9 * feed["x"]).telling


def test_many_zero_integers_prove_nothing_but_one_class_does():
    feed = {"x": np.ones((16, 2), F32)}
    matcher = Matcher(load(single_node_model("ArgMax", feed, axis=1)), feed, 1e-4, 1e-4)
    for labels, telling in (([0] * 16, False), ([0] * 15 + [1], True), ([0], True), ([], False)):
        assert matcher.compare("y", np.int64(labels), np.int64(labels)).telling == telling


def test_an_output_that_proves_nothing_is_named(tmp_path):
    model = make_model([node("Log", "x", "y"), node("Neg", "x", "z")], {"x": (F32, [1])}, ["y", "z"])
    np.savez(tmp_path / "g.npz", x=F32([-1]), y=[np.nan], z=[1.0])
    (note,) = cellfuse.check(model, tmp_path / "g.npz", target="numpy").notes
    assert "prove nothing" in note and note.endswith(": 'y'")


@pytest.mark.parametrize(
    ("arrays", "arguments", "message"),
    [
        ({"y": ["a"]}, {}, "output 'y' in .* is <U1"),
        ({"yy": [1.0]}, {}, "no input or output named 'yy'.*'y' is the nearest"),
        ({}, {"constants": {"x": [2]}}, "'x' is pinned to another value"),
        ({}, {"inputs": "in.npz"}, "inputs is a str"),
        ({}, {"against": b""}, "against is a bytes"),
        ({}, {"seed": 1.5}, "the seed is 1.5"),
        ({}, {"atol": "1"}, "atol is '1'"),
        ({}, {"state": {"z": "x"}}, "^state= .* no output named 'z'. Fix: use one of 'y'"),
    ],
)
def test_bad_arguments_are_named_and_no_engine_is_blamed(tmp_path, arrays, arguments, message):
    np.savez(path := tmp_path / "g.npz", **{"x": F32([1]), "y": [-1.0]} | arrays)
    model = single_node_model("Neg", {"x": (F32, [1])})
    with pytest.raises(cellfuse.InputError, match=message):
        cellfuse.check(model, **{"against": path, "target": "numpy"} | arguments)


def test_the_tolerance_follows_what_is_computed_and_not_what_is_stored():
    stored = [node("Cast", "w", "wide", to=1), node("Mul", "x wide", "y")]
    rounded = [node("Cast", "x", "half", to=10), node("Cast", "half", "y", to=1)]
    for nodes, tolerance in ((stored, 1e-4), (rounded, 1e-2)):
        model = make_model(nodes, {"x": (F32, [1])}, ["y"], {"w": np.float16([3])})
        assert default_tolerance(load(model)) == tolerance
