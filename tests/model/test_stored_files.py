"""Files that release 0.1 stored still open and give the right values. They must never be written anew.

Their model is one step of a cell: `h_out = tanh(x + h_in @ W)` and `y = gain * h_out`. Its batch axis is
pinned to 2 and `gain` to 3. The pickled stream and the state were stored after two frames.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest

import cellfuse
from tests.support import assert_matches

STORED = Path(__file__).with_name("release_0_1")
W = np.float32([[0.5, -0.25, 0], [0.25, 0.5, -0.5], [0, 0.75, 0.25]])
FRAMES = (np.arange(30, dtype=np.float32).reshape(5, 2, 3) - 15) / 16


def state_after(count):
    state = np.zeros((2, 3), np.float32)
    for x in FRAMES[:count]:
        state = np.tanh(x + state @ W)
    return state


def unpickled(name):
    return pickle.loads((STORED / name).read_bytes())


def from_the_folder():
    return cellfuse.load(STORED / "folder")


def from_the_pickle():
    return unpickled("model.pickle")


@pytest.mark.parametrize("opened", [from_the_folder, from_the_pickle])
def test_a_model_opens_with_its_pins_and_without_the_old_machine_code(opened):
    model = opened()
    assert model.target == "cpu"
    assert [(x.name, x.shape) for x in model.get_inputs()] == [("x", [2, 3]), ("h_in", [2, 3])]
    results = model(x=FRAMES[1], h_in=state_after(1))
    assert_matches(results["h_out"], state_after(2))
    assert_matches(results["y"], 3 * state_after(2))
    assert model.compilations == 1


def assert_goes_on_from_the_third_frame(stream):
    assert stream.pairs == {"h_out": "h_in"}
    assert_matches(stream.state["h_in"], state_after(2))
    assert_matches(stream.step({"x": FRAMES[2]})["y"], 3 * state_after(3))
    assert_matches(stream.run({"x": FRAMES[3:]})["y"], 3 * np.stack([state_after(4), state_after(5)]))


def test_a_pickled_stream_goes_on_where_it_stopped():
    assert_goes_on_from_the_third_frame(unpickled("stream.pickle"))


def test_a_stream_takes_the_stored_state():
    stream = from_the_folder().stream()
    with np.load(STORED / "state.npz") as state:
        stream.state = state
    assert_goes_on_from_the_third_frame(stream)
