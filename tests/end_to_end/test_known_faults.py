"""Tiny cases of the kinds that inference engines tend to get wrong, with values worked out in float64."""

from itertools import pairwise

import numpy as np
import pytest

import cellfuse
from cases.cells import CellCase
from tests.support import TARGETS, single_node_model

pytestmark = pytest.mark.parametrize("target", TARGETS)

ONE_ROW = np.float32([1, -2, 3]).reshape(3, 1, 1)
TWO_ROWS = np.float32([[1, 2], [-2, 0.5], [3, -1]]).reshape(3, 2, 1)
WEIGHTS = {  # W, R, and both halves of B
    "RNN": ([0.5], [0.8], [0.1, -0.2]),
    "GRU": ([0.5, -0.4, 0.9], [0.3, 0.7, -0.6], [0.1, 0.2, -0.1, 0.05, -0.3, 0.8]),
    "LSTM": ([0.5, -0.4, 0.3, 0.9], [0.3, 0.7, -0.2, -0.6], [0.1, 0.2, 0.6, -0.1, 0, 0, 0, 0]),
}


def one_unit(cell, operands=None, **attributes):
    """A cell with one input and one unit. An operand given as None is left out."""
    w, r, b = map(np.float32, WEIGHTS[cell])
    given = {"X": ONE_ROW, "W": w[None, :, None], "R": r[None, :, None], "B": b[None]} | (operands or {})
    return CellCase(cell, {name: x for name, x in given.items() if x is not None}, attributes)


def run(case, target):
    return cellfuse.compile(case.model, target=target)(case.feed)


def assert_values(actual, expected):
    np.testing.assert_allclose(np.squeeze(actual), expected, rtol=0, atol=2e-5)


def state(value):
    return np.full((1, 1, 1), value, np.float32)


SEQUENCES = {
    "rnn": (one_unit("RNN"), [0.37995, -0.66182, 0.70165]),
    "gru": (one_unit("GRU"), [0.31612, -0.47326, -0.20663]),
    "lstm": (one_unit("LSTM"), [0.18199, -0.05979, 0.16658]),
    "linear_before_reset": (one_unit("GRU", linear_before_reset=1), [0.27481, -0.52456, -0.24618]),
    "clip": (one_unit("GRU", clip=0.5), [0.17447, -0.22178, 0.03642]),
    "input_forget": (one_unit("LSTM", input_forget=1), [0.18199, 0.00768, 0.18298]),
    "alpha_skips_sigmoid": (
        one_unit("GRU", activations=["Sigmoid", "LeakyRelu"], activation_alpha=[0.3]),
        [0.54878, -0.08463, 0.49054],
    ),
    "peephole_order": (
        one_unit("LSTM", {"initial_c": state(1), "P": np.float32([[0.5, -1, 2]])}),
        [0.14466, 0.39564, 0.07222],
    ),
    "initial_c_alone": (one_unit("LSTM", {"initial_c": state(0.5)}), [0.29491, 0.06335, 0.19787]),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_sequence(target, name):
    case, expected = SEQUENCES[name]
    assert_values(run(case, target)["Y"], expected)


def test_reverse_ends_at_the_first_step(target):
    outputs = run(one_unit("LSTM", direction="reverse"), target)
    assert_values(outputs["Y"], [0.21272, 0.08587, 0.18198])
    assert_values(outputs["Y_h"], 0.21272)


def test_batch_first_layout_where_the_shape_is_square(target):
    outputs = run(one_unit("GRU", {"X": TWO_ROWS[:2].swapaxes(0, 1)}, layout=1), target)
    assert_values(outputs["Y_h"], [-0.47326, 0.45144])


def test_reverse_starts_at_the_end_of_each_row(target):
    case = one_unit("GRU", {"X": TWO_ROWS, "sequence_lens": np.int32([3, 2])}, direction="reverse")
    assert_values(run(case, target)["Y"][:, 0, 1], [0.47456, 0.32817, 0])


def test_padding_is_zero_after_a_longer_call(target):
    case = one_unit("GRU", {"X": TWO_ROWS, "sequence_lens": np.int32([3, 3])})
    model = cellfuse.compile(case.model, target=target)
    model(case.feed)
    y = model(X=TWO_ROWS, sequence_lens=[2, 1])["Y"]
    assert_values(y, [[0.31612, 0.23727], [-0.47326, 0], [0, 0]])


def test_rows_without_a_bias_are_alike(target):
    case = one_unit("GRU", {"X": ONE_ROW.repeat(3, axis=1), "B": None}, linear_before_reset=1)
    assert_values(run(case, target)["Y"].T, [[0.27043, -0.60751, -0.26970]] * 3)


@pytest.mark.parametrize(("hidden", "steps"), [(2, 1), (38, 1), (38, 5), (1100, 3)])
def test_state_is_not_overwritten_while_it_is_read(target, hidden, steps):
    """R mirrors the state, so the first unit reads the last."""
    start = np.repeat(np.float32([1, -0.5]), hidden // 2)
    operands = {
        "X": np.ones((steps, 1, 1), np.float32),
        "W": np.zeros((1, hidden, 1), np.float32),
        "R": np.eye(hidden, dtype=np.float32)[None, ::-1],
        "initial_h": start[None, None],
    }
    y = run(CellCase("RNN", operands), target)["Y"]
    assert_values(y[0], np.repeat([-0.46212, 0.76159], hidden // 2))
    for before, after in pairwise(y):
        assert_values(after, np.tanh(before.ravel()[::-1]))


def test_nothing_leaks_from_one_call_to_the_next(target):
    model = cellfuse.compile(one_unit("LSTM").model, target=target)
    first = model(X=ONE_ROW)
    model(X=np.tile(TWO_ROWS, (3, 1, 1)))
    for _ in range(3):
        assert {name: x.tobytes() for name, x in model(X=ONE_ROW).items()} == {
            name: x.tobytes() for name, x in first.items()
        }


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (3, 0)])
def test_empty_gru(target, steps, batch):
    outputs = run(one_unit("GRU", {"X": TWO_ROWS[:steps, :batch]}), target)
    assert outputs["Y"].shape == (steps, 1, batch, 1)
    np.testing.assert_array_equal(outputs["Y_h"], np.zeros((1, batch, 1), np.float32), strict=True)


@pytest.mark.parametrize(
    ("labels", "ignored", "weights", "expected"),
    [([2, -100, 0], -100, {}, 0.75311), ([2, 1, 0], 1, {"weights": np.float32([1, 2, 3])}, 0.58036)],
)
def test_ignored_labels_are_not_counted_in_the_mean(target, labels, ignored, weights, expected):
    feed = {"scores": np.float32([[1, 2, 3], [1, 0, -1], [0, 0, 0]]), "labels": np.int64(labels)}
    model = single_node_model("SoftmaxCrossEntropyLoss", feed, initializers=weights, ignore_index=ignored)
    assert_values(cellfuse.compile(model, target=target)(feed)["y"], expected)


def test_a_gru_has_gradients(target):
    case = one_unit("GRU", linear_before_reset=1)
    results = cellfuse.compile(case.model, target=target).grad(of="Y_h", wrt=["X", "R"])(case.feed)
    np.testing.assert_allclose(results["X_grad"].ravel(), [0.0029, 0.1806, -0.1113], rtol=0, atol=1e-4)
    np.testing.assert_allclose(results["R_grad"].ravel(), [0.1713, 0.0034, 0.0195], rtol=0, atol=1e-4)


def test_an_exclusive_sum_is_not_done_by_subtraction(target):
    feed = {"x": np.float32([1, 1e9, 1])}
    model = single_node_model("CumSum", feed, initializers={"axis": np.int64(0)}, exclusive=1)
    assert_values(cellfuse.compile(model, target=target)(feed)["y"], [0, 1, 1e9])
