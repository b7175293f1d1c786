"""How the cost of general code grows does not depend on the sizes that it was compiled at."""

import numpy as np
import pytest

import cellfuse
from cellfuse.codegen.cpu.emit import module
from cellfuse.codegen.cpu.schedule.program import Schedule
from cellfuse.ir.symbolic import atoms_of, bounds
from tests.support import assert_matches, make_model, node, run_onnxruntime, single_node_model
from tests.support.native import normal

MIB = 1 << 20


def layer(op_type, hidden, directions):
    width = {"RNN": 1, "GRU": 3}[op_type] * hidden
    weights = {"w": normal(directions, width, 8) / 3, "r": normal(directions, width, hidden) / hidden}
    direction = ["forward", "bidirectional"][directions - 1]
    only = node(op_type, "x w r", ["", "h"], hidden_size=hidden, direction=direction)
    return make_model([only], {"x": (np.float32, ["steps", "rows", 8])}, ["h"], weights)


@pytest.mark.parametrize(
    ("op_type", "hidden", "directions", "threads"), [("GRU", 64, 1, 1), ("GRU", 64, 2, 2), ("RNN", 8, 2, 1)]
)
def test_a_layer_that_saw_short_inputs_first_takes_long_ones_in_pieces(op_type, hidden, directions, threads):
    proto = layer(op_type, hidden, directions)
    model = cellfuse.compile(proto, "cpu", threads=threads)
    for shape in [(2, 1), (3, 1), (20_001, 5)]:
        feed = {"x": normal(*shape, 8)}
        assert_matches(model(feed), run_onnxruntime(proto, feed))
    assert model.memory({"x": np.zeros((1_000_000, 1, 8), np.float32)}).arena_bytes < 10 * MIB
    assert model.compilations == 2


@pytest.mark.parametrize("threads", [1, 2])
def test_so_does_a_chain_of_products(threads):
    nodes = [node("MatMul", "x u", "a"), node("Tanh", "a", "b"), node("MatMul", "b v", "y")]
    weights = {"u": normal(4, 512), "v": normal(512, 4) / 20}
    proto = make_model(nodes, {"x": (np.float32, ["rows", 4])}, ["y"], weights)
    model = cellfuse.compile(proto, "cpu", threads=threads)
    for rows in (2, 3, 5001):
        assert_matches(model(x=normal(rows, 4)), run_onnxruntime(proto, {"x": normal(rows, 4)}))
    assert model.memory({"x": np.zeros((1_000_000, 4), np.float32)}).arena_bytes < 10 * MIB


@pytest.mark.parametrize(
    ("parts", "attributes", "oracle", "lengths", "compilations"),
    [
        (1, {"onesided": 1}, np.fft.rfft, [512, 16384, 20, 128, 1, 6000, 6001], 4),
        (2, {"inverse": 1}, np.fft.ifft, [4099, 129, 256], 2),
        (2, {"inverse": 1, "onesided": 1}, np.fft.irfft, [2 * 1031, 1500], 2),
    ],
)
def test_transforms_need_memory_in_proportion_to_their_length(
    parts, attributes, oracle, lengths, compilations
):
    proto = single_node_model("DFT", {"x": (np.float32, [2, "n", parts])}, **attributes)
    model = cellfuse.compile(proto, "cpu")
    for length in lengths:
        x = normal(2, length, parts)
        expected = oracle(x.astype(float) @ [1, 1j] if parts == 2 else x[..., 0].astype(float))
        columns = [expected.real, expected.imag] if np.iscomplexobj(expected) else [expected]
        y = model(x=x)["y"]
        assert_matches(y, np.stack(columns, -1).astype(np.float32), 1e-6)
        assert parts == 2 or not y[:, 0, 1].any()
        assert model.memory({"x": x}).arena_bytes < MIB + 1000 * length
    assert model.compilations == compilations


@pytest.mark.parametrize("second_shape", [(2, 5), (500, 2)])
def test_a_long_sum_is_as_accurate_after_short_ones(second_shape):
    proto = single_node_model("ReduceMean", {"x": (np.float32, ["rows", "n"])}, axes=[1], keepdims=0)
    model = cellfuse.compile(proto, "cpu")
    for shape in [(1, 1), second_shape, (2, 5_000_000)]:
        np.testing.assert_allclose(model(x=np.full(shape, 0.1, np.float32))["y"], 0.1, rtol=1e-3)
    assert model.compilations == 2


def attention(shape):
    swapped = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
    nodes = [node("Transpose", "x", "t", perm=swapped), node("MatMul", "x t", "a"), node("Softmax", "a", "b")]
    return make_model([*nodes, node("MatMul", "b x", "y")], {"x": (np.float32, shape)}, ["y"])


def convolutions(shape):
    ones = [1] * (len(shape) - 2)
    nodes = [node("Conv", "x u", "a", pads=ones * 2), node("Relu", "a", "b"), node("Conv", "b v", "y")]
    weights = {"u": normal(128, 2, *(3 * n for n in ones)), "v": normal(2, 128, *ones) / 20}
    return make_model(nodes, {"x": (np.float32, shape)}, ["y"], weights)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("build", "axes", "shapes"),
    [
        (attention, ["n", "d"], [(2, 3), (3, 5), (1, 8), (1501, 8)]),
        (attention, ["b", 3, "n", 8], [(1, 3, 2, 8), (2, 3, 5, 8), (701, 3, 17, 8), (2, 3, 1001, 8)]),
        (convolutions, ["b", 2, "n"], [(1, 2, 2), (1, 2, 3), (1001, 2, 7), (2, 2, 20_001)]),
        (convolutions, ["b", 2, "h", "w"], [(1, 2, 2, 3), (2, 2, 9, 8), (5, 2, 70, 31), (2, 2, 3, 5001)]),
    ],
)
def test_pieces_stay_small_however_many_axes_vary(build, axes, shapes, threads, schedules):
    proto = build(axes)
    model = cellfuse.compile(proto, "cpu", threads=threads)
    for shape in shapes:
        feed = {"x": normal(*shape)}
        assert_matches(model(feed), run_onnxruntime(proto, feed))
        assert model.memory(feed).arena_bytes < 4 * MIB * threads
    offsets = [offset for kernel in schedules[-1].nests for _, offset, _ in kernel.accesses()]
    assert max(len(list(atoms_of(offset))) for offset in offsets) < 100  # or compiling takes many seconds
    assert model.compilations == 2


@pytest.fixture
def schedules(monkeypatch):
    """Every schedule that is made."""
    monkeypatch.setenv("CELLFUSE_CACHE", "")
    seen = []
    monkeypatch.setattr(module, "Schedule", lambda *given: seen.append(Schedule(*given)) or seen[-1])
    return seen


@pytest.mark.parametrize(("shape", "axis"), [(["n"], 0), (["n", "m"], 0), (["n", "m"], 1)])
def test_a_top_k_sorts_only_its_k_places(shape, axis, schedules):
    only = node("TopK", "x k", ["y", "i"], axis=axis)
    proto = make_model([only], {"x": (np.float32, shape)}, ["y", "i"], {"k": [3]})
    model = cellfuse.compile(proto, "cpu")
    for length in (4, 5, 3, 100):
        feed = {"x": normal(*(length, length + 1)[: len(shape)])}
        assert_matches(model(feed), run_onnxruntime(proto, feed))
    assert [bounds(count)[1] for x in schedules for count in x.sorted_counts.values()] == [3, 3]


def test_a_pooling_that_may_leave_rows_over_runs_in_pieces():
    pooling = node("MaxPool", "a", "y", kernel_shape=[3], strides=[3])
    nodes, inputs = [node("Conv", "x w", "a", pads=[1, 1]), pooling], {"x": (np.float32, ["b", 2, "n"])}
    proto = make_model(nodes, inputs, ["y"], {"w": normal(64, 2, 3)})
    model = cellfuse.compile(proto, "cpu", threads=1)
    for rows, length in [(1, 3), (1, 4), (3, 5), (1, 30_000), (2, 30_002), (999, 31)]:
        feed = {"x": normal(rows, 2, length)}
        assert_matches(model(feed), run_onnxruntime(proto, feed))
        assert model.memory(feed).arena_bytes < 2 * MIB


@pytest.mark.parametrize("op_type", ["Transpose", "ReduceSum", "ArgMax"])
def test_code_that_saw_tiny_inputs_first_uses_vectors(op_type, schedules):
    shape = ["n"] if op_type == "ArgMax" else ["n", "m"]
    proto = single_node_model(op_type, {"x": (np.float32, shape)})
    model = cellfuse.compile(proto, "cpu")
    for length in (1, 2, 100):
        feed = {"x": normal(*(length, length + 1)[: len(shape)])}
        assert_matches(model(feed), run_onnxruntime(proto, feed))
    assert all(nest.lane or nest.across for nest in schedules[-1].nests.values())
