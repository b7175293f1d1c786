"""State starts from the file's default, wherever it starts."""

import pickle

import numpy as np
import onnx
import pytest

import cellfuse
from cases.by_hand import ByHand
from tests.support import TARGETS, assert_matches, node
from tests.support.networks import F32, weights
from tests.support.stateful import build, lstm, needing_a_call, product, steps

TWO = {"x": np.array([2], F32)}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("state", [None, {"h_out": "h"}])
def test_a_stream_starts_and_restarts_from_the_default(state, target):
    stream = cellfuse.compile(product(), target).stream(state)
    for _ in range(2):
        assert stream.state["h"] == 1
        assert [stream.step(TWO)["h_out"].item() for _ in range(3)] == [2, 4, 8]
        stream.reset()
        assert stream.run({"x": np.full((3, 1), 2, F32)})["h_out"].tolist() == [[2], [4], [8]]
        stream.reset()
    stream.state = {"h": np.zeros(1, F32)}
    assert stream.step(TWO)["h_out"] == 0


@pytest.mark.parametrize("target", TARGETS)
def test_the_streams_of_a_pool_start_and_restart_from_the_default(target):
    pool = cellfuse.compile(product(), target).pool()
    early, zeroed = pool.open(), pool.open({"h": np.zeros(1, F32)})
    assert pool.state(early)["h"] == 1

    def step(*streams):
        return pool.step(streams, {"x": np.full((len(streams), 1), 2, F32)})["h_out"].ravel().tolist()

    assert step(early, zeroed) == [2, 0]
    late = pool.open()
    pool.reset(zeroed)
    assert step(early, zeroed, late) == [4, 2, 2]
    pool.close(early)
    assert step(pool.open(), late) == [2, 4]


def test_a_default_for_one_row_serves_a_batch():
    model = cellfuse.compile(product(["batch", 2], [[1, 3]]), "numpy")
    stream, pool, x = model.stream(), model.pool(), np.full((3, 2), 2, F32)
    stream.state = stream.state
    assert stream.step({"x": x})["h_out"].tolist() == [[2, 6]] * 3
    assert pool.step([pool.open()], {"x": x[None]})["h_out"].tolist() == [[[2, 6]] * 3]


def test_a_default_of_fixed_size_beside_a_dynamic_frame():
    inputs = {"x": (F32, ["n"]), "h": (F32, [1])}
    source = build([node("Mul", "h x", "h_out")], inputs, "h_out", {"h": np.ones(1, F32)})
    stream = cellfuse.compile(source, "numpy").stream()
    assert [stream.step(TWO)["h_out"].item() for _ in range(2)] == [2, 4]


def test_a_default_for_another_batch_is_refused():
    stream = cellfuse.compile(product(["batch"], [1, 3]), "numpy").stream()
    with pytest.raises(cellfuse.InputError, match=r"default of the shape \[2\], but this frame needs \[3\]"):
        stream.step({"x": np.ones(3, F32)})
    assert stream.step({"x": np.ones(2, F32)})["h_out"].tolist() == [1, 3]


@pytest.mark.parametrize("needs_a_call", [False, True])
@pytest.mark.parametrize("names", ["h c hn cn", "a b 17 18"])
def test_an_lstm_whose_c_has_a_default(names, needs_a_call):
    h, c, hn, cn = names.split()
    first = {h: np.zeros((1, 1, 4), F32), c: weights(1, 1, 4, seed=2)}
    parts = [lstm(h, c, ["y", hn, cn])], steps(f"x {h} {c}"), f"y {hn} {cn}", {c: first[c]}
    source = needing_a_call(*parts) if needs_a_call else build(*parts)
    frames = {"raw": weights(5, 1, 1, 4), "axis": np.array(2)} if needs_a_call else {"x": weights(5, 1, 1, 4)}
    expected, state = ByHand(source, {}, first, {hn: h, cn: c}).run(frames)
    stream = cellfuse.compile(source, "numpy").stream()
    stream.state = {h: first[h]}  # what has a default may be left out
    assert_matches(stream.run(frames), expected)
    assert_matches(stream.state, state)


@pytest.mark.parametrize("along", [None, "T"])
def test_a_default_that_a_given_state_leaves_out_serves_its_batch(along):
    source = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        cell (float[T, B, 1] x, float[1, B, 1] h, float[1, B, 1] c)
            => (float[T, 1, B, 1] y, float[1, B, 1] hn, float[1, B, 1] cn)
        <float[1, 4, 1] W = {1, 2, 3, 4}, float[1, 4, 1] R = {1, -1, 1, 1}, float[1, 1, 1] c = {0.5}> {
            y, hn, cn = LSTM<hidden_size = 1>(x, W, R, , , h, c)
        }
    """)
    model, x, h = cellfuse.compile(source, "numpy"), weights(3, 2, 1), weights(1, 2, 1)
    stream = model.stream(along=along)
    stream.state = {"h": h}
    np.testing.assert_allclose(stream.step({"x": x})["y"], model(x=x, h=h, c=np.full_like(h, 0.5))["y"], 1e-5)


def test_saved_and_pickled_models_start_from_the_default(tmp_path):
    model = cellfuse.compile(product(), "cpu")
    model.save(tmp_path)
    for stream in (cellfuse.load(tmp_path).stream(), pickle.loads(pickle.dumps(model.stream()))):
        assert stream.step(TWO)["h_out"] == 2
