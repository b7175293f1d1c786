"""Each request gets what it would get alone, and requests share calls wherever they can."""

import numpy as np
import pytest
from onnx import helper

import cellfuse
from cases.cells import cell_case
from cases.comparing import open_onnxruntime
from cellfuse.batching import stacker
from tests.support import TARGETS, assert_matches, make_model, node

LENGTHS = (5, 9, 2, 9, 1, 7)
_rng = np.random.default_rng(0)
CONSTANTS = {
    "w": _rng.standard_normal((3, 3), np.float32),
    "filters": _rng.standard_normal((2, 3, 3), np.float32),
    **{
        "zero": [0],
        "one": [1],
        "last": [-1],
        "far": [-(2**40)],
        "two": [2],
        "flat": [-1],
        "time": np.int64(0),
    },
}
CHANNELS_FIRST = [node("Transpose", "x", "t"), node("Unsqueeze", "t zero", "c")]
# From x, [time, 3], to y. Those in the first table can be padded.
PADDED = {
    "pointwise": [node("Exp", "x", "e"), node("MatMul", "e w", "y")],
    "mean": [node("Exp", "x", "e"), node("ReduceMean", "e", "y", axes=[0])],
    "max of negatives": [node("Abs", "x", "a"), node("Neg", "a", "n"), node("ReduceMax", "n", "y", axes=[0])],
    "attention": [
        node("Transpose", "x", "t"),
        node("MatMul", "x t", "s"),
        node("Softmax", "s", "p"),
        node("MatMul", "p x", "y"),
    ],
    "infinite padding": [
        node("Reciprocal", "x", "r"),
        node("Transpose", "x", "t"),
        node("MatMul", "t r", "y"),
    ],
    "last step": [node("Gather", "x last", "y")],
    "reversal": [node("Slice", "x last far zero last", "y")],
    "sum from the end": [node("Exp", "x", "e"), node("CumSum", "e time", "y", reverse=1)],
    "own length": [node("Shape", "x", "y")],
    "convolution": [*CHANNELS_FIRST, node("Exp", "c", "e"), node("Conv", "e filters", "y", pads=[1, 1])],
    "pooling": [*CHANNELS_FIRST, node("MaxPool", "c", "y", kernel_shape=[3], pads=[1, 1])],
    "argmax": [node("ArgMin", "x", "y", axis=0)],
}
GROUPED = {
    "flattening": [node("Reshape", "x flat", "y")],
    "joining": [node("Concat", "x x", "y", axis=0)],
    "stride": [*CHANNELS_FIRST, node("Conv", "c filters", "y", pads=[1, 1], strides=[2])],
    "sorting": [node("TopK", "x one", "y i", axis=0)],
}


@pytest.fixture
def batch_sizes(monkeypatch):
    """Of the stacked calls that succeed."""
    sizes, call = [], stacker.Stacked.__call__

    def counted(self, arguments):
        results = call(self, arguments)
        sizes.append(len(results[0]))
        return results

    monkeypatch.setattr(stacker.Stacked, "__call__", counted)
    return sizes


def check(model, feeds, target="cpu"):
    session = open_onnxruntime(model)
    for feed, results in zip(feeds, cellfuse.compile(model, target).run_batch(feeds), strict=True):
        assert_matches(results, session.run(None, feed))


def over_time(nodes):
    return make_model(nodes, {"x": (np.float32, ["time", 3])}, ["y"], CONSTANTS)


def requests(lengths=LENGTHS):
    rng = np.random.default_rng(1)
    return [{"x": rng.standard_normal((length, 3), np.float32)} for length in lengths]


@pytest.mark.parametrize("target", ["numpy", "cpu"])
@pytest.mark.parametrize("name", PADDED)
def test_unequal_lengths_share_a_call(name, target, batch_sizes):
    check(over_time(PADDED[name]), requests([5, 9, 2, 9, 3, 7]), target)
    assert batch_sizes == [6]


@pytest.mark.parametrize("name", [*PADDED, *GROUPED])
def test_a_length_of_one_is_right_too(name):
    check(over_time((PADDED | GROUPED)[name]), requests(), "numpy")


@pytest.mark.parametrize("name", GROUPED)
def test_where_padding_would_matter_equal_shapes_share_a_call(name, batch_sizes):
    check(over_time(GROUPED[name]), requests())
    assert batch_sizes == [2]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("cell", "rows", "ragged"), [("LSTM", 1, False), ("GRU", 2, False), ("RNN", 2, True)]
)
def test_both_directions_of_a_cell_are_packed(cell, rows, ragged, target, batch_sizes):
    case = cell_case(cell, hidden=5, direction="bidirectional", lengths=ragged or None)
    check(case.model, [case.resized(steps, rows).feed for steps in (5, 9, 2, 7)], target)
    assert batch_sizes == [4]


def test_a_decision_on_the_length_holds_for_each_request():
    def branch(op_type):
        return helper.make_graph(
            [node(op_type, "x", "z")], op_type, [], [helper.make_empty_tensor_value_info("z")]
        )

    nodes = [
        node("Shape", "x", "length", end=1),
        node("Greater", "length two", "long"),
        node("If", "long", "y", then_branch=branch("Exp"), else_branch=branch("Neg")),
    ]
    check(over_time(nodes), requests([5, 9, 2, 1, 3, 2, 7]))


def test_requests_may_differ_in_two_axes_and_be_empty():
    model = make_model([node("Exp", "x", "y")], {"x": (np.float32, ["a", "b"])}, ["y"])
    check(
        model,
        [{"x": np.ones(shape, np.float32)} for shape in [(1, 4), (2, 5), (1, 6), (2, 0), (0, 7), (2, 3)]],
    )
    assert cellfuse.compile(model).run_batch([]) == []


def test_an_index_is_checked_against_the_requests_own_length():
    inputs = {"x": (np.float32, ["time", 3]), "at": (np.int64, [1, 1])}
    model = make_model([node("Gather", "x at", "y")], inputs, ["y"])
    feeds = [
        feed | {"at": np.array([[at]])} for feed, at in zip(requests([9, 4, 3]), (8, -1, 2), strict=True)
    ]
    check(model, feeds)
    feeds[1]["at"][...] = 4
    with pytest.raises(cellfuse.InputError, match=r"request 1: .*an index is 4, outside -4\.\.3"):
        cellfuse.compile(model).run_batch(feeds)


def test_a_bad_request_is_named():
    model = cellfuse.compile(over_time(PADDED["pointwise"]))
    with pytest.raises(cellfuse.InputError, match="request 2: input 'x' is float64"):
        model.run_batch([*requests([2, 3]), {"x": np.ones((2, 3))}])
    with pytest.raises(cellfuse.InputError, match="give a list of feeds"):
        model.run_batch(requests()[0])


def test_one_long_request_does_not_pad_all_the_others(batch_sizes):
    check(over_time(PADDED["pointwise"]), requests([300_000, *[4, 5] * 200]))
    assert max(batch_sizes) >= 390


def test_short_requests_are_not_padded_to_a_long_one_that_would_fit(batch_sizes):
    check(over_time(PADDED["pointwise"]), requests([20_000, 19_000, *[4, 5] * 10]))
    assert batch_sizes == [2, 20]


def test_a_call_of_long_requests_is_sized_by_their_own_memory(batch_sizes):
    model = cellfuse.compile(over_time(PADDED["attention"]))
    model.run_batch(requests([3, 4]))
    model.run_batch(requests(range(1000, 1008)))  # each has scores of 4 MB
    assert max(batch_sizes) <= 4
