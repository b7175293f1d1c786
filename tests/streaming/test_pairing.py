"""Which outputs feed which inputs."""

import numpy as np
import pytest

import cellfuse
from cellfuse.streaming import find_state
from tests.support import EXPORTS, MODELS, export_case, make_model, model_case, node

ROW = (np.float32, [1, 4])


def cell(inputs, outputs):
    """Each output is a function of `x` and one of the other inputs. All have one shape."""
    nodes = [node("Add", ["x", name], [output]) for name, output in zip(inputs, outputs, strict=True)]
    return cellfuse.compile(make_model(nodes[::-1], dict.fromkeys(["x", *inputs], ROW), outputs[::-1]))


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        ("h c", "h_out c_out"),
        ("h_in c_in", "h_out c_out"),
        ("h0 c0", "hn cn"),
        ("hx cx", "hy cy"),
        ("h c", "new_h new_c"),
        ("state_h state_c", "out_h out_c"),
        ("stateH stateC", "nextStateH nextStateC"),
        ("in_state_0 in_state_1 in_state_10", "out_state_0 out_state_1 out_state_10"),
        ("past.0.key past.0.value past.1.key", "present.0.key present.0.value present.1.key"),
        ("h1 h2 c1 c2", "h1_out h2_out c1_out c2_out"),
        ("état mémoire", "état_out mémoire_out"),
    ],
)
def test_ties_are_broken_by_name(inputs, outputs):
    inputs, outputs = inputs.split(), outputs.split()
    assert cell(inputs, outputs).stream().pairs == dict(zip(outputs, inputs, strict=True))


def test_a_tie_that_nothing_breaks_shows_what_to_pass():
    model = cell(["a", "b"], ["17", "18"])
    with pytest.raises(
        cellfuse.InputError, match=r"cannot tell .*'17'.*'a'.* state=\{'18': '.', '17': '.'\}"
    ):
        model.stream()
    stream = model.stream(state={"17": "a", "18": "b"})
    stream.state = {"a": np.zeros((1, 4), np.float32), "b": np.ones((1, 4), np.float32)}
    assert [x[0, 0] for x in stream.step({"x": np.ones((1, 4), np.float32)}).values()] == [2, 1]


def test_a_name_for_one_pair_does_not_settle_another():
    with pytest.raises(cellfuse.InputError, match="cannot tell"):
        cell(["h", "far_end"], ["h_out", "cleaned"]).stream()


def test_the_carry_of_a_loop_decides_before_misleading_names():
    weights = {"w": np.ones((1, 16, 4), np.float32), "r": np.ones((1, 16, 4), np.float32), "first": [0]}
    nodes = [
        node("Unsqueeze", "a first", "h"),
        node("Unsqueeze", "b first", "c"),
        node("LSTM", ["x", "w", "r", "", "", "h", "c"], "y hn cn", hidden_size=4),
        node("Squeeze", "y first", "step"),
        node("Squeeze", "step first", "y_last"),
        node("Squeeze", "hn first", "b_out"),
        node("Squeeze", "cn first", "a_out"),
    ]
    inputs = {"x": (np.float32, [1, 1, 4]), "a": ROW, "b": ROW}
    model = cellfuse.compile(make_model(nodes, inputs, ["a_out", "b_out", "y_last"], weights))
    assert model.stream().pairs == {"b_out": "a", "a_out": "b"}


def test_the_first_input_is_state_only_on_request():
    model = cellfuse.compile(
        make_model([node("Add", "x one", "y")], {"x": ROW}, ["y"], {"one": np.float32(1)})
    )
    for opening in (model.stream, model.pool):
        with pytest.raises(cellfuse.InputError, match=r"no state.*state=\{\}"):
            opening()
    counter = model.stream(state={"y": "x"})
    assert [counter.step({})["y"][0, 0] for _ in range(4)] == [1, 2, 3, 4]
    assert model.stream(state={}).run({"x": np.zeros((3, 1, 4), np.float32)})["y"].sum() == 12


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (["h"], "state= is a list"),
        ({"h": "h_out"}, "maps outputs to inputs.*no output named 'h'"),
        ({"h_out": "g"}, "no input named 'g'"),
        ({"h_out": "h", "c_out": "h"}, "two outputs for the input 'h'"),
    ],
)
def test_wrong_pairs_are_refused(state, message):
    with pytest.raises(cellfuse.InputError, match=message):
        cell(["h", "c"], ["h_out", "c_out"]).stream(state=state)


def test_a_pair_of_unlike_shapes_is_refused():
    nodes = [node("Concat", "h x", "longer", axis=1)]
    model = cellfuse.compile(make_model(nodes, {"x": ROW, "h": (np.float32, [1, "past"])}, ["longer"]))
    with pytest.raises(
        cellfuse.InputError, match=r"'longer' is float32\[1, 5\], so it cannot feed input 'h'"
    ):
        model.stream(state={"longer": "h"}).step({"x": np.ones((1, 4), np.float32)})


@pytest.mark.parametrize("name", [*MODELS, *EXPORTS])
def test_real_files_have_the_pairs_that_their_authors_give(name):
    case = model_case(name) if name in MODELS else export_case(name)
    assert find_state(cellfuse.compile(case.path).dispatcher, None, case.feed).sure_pairs() == case.state


def test_numbers_that_an_exporter_gave_are_no_names():
    with pytest.raises(cellfuse.InputError, match="cannot tell"):
        cell(["input_1", "input_2"], ["output_0", "output_1"]).stream()


@pytest.mark.parametrize("visible", ["hn", "step"])
def test_a_loop_whose_state_is_changed_on_its_way_out_does_not_decide(visible):
    weights = {"w": np.ones((1, 12, 4), np.float32), "r": np.ones((1, 12, 4), np.float32), "first": [0]}
    nodes = [
        node("GRU", ["x", "w", "r", "", "", "h"], "all hn", hidden_size=4),
        node("Squeeze", "all first", "step"),
        node("Identity", visible, "y"),
        node("Mean", "hn h", "h_out"),
    ]
    model = make_model(nodes, dict.fromkeys("xh", (np.float32, [1, 1, 4])), ["y", "h_out"], weights)
    with pytest.raises(cellfuse.InputError, match=r"state=\{'h_out': 'h'\}"):
        cellfuse.compile(model).stream()


def test_a_forgotten_input_is_not_taken_for_state():
    case = model_case("silero_vad_v62")
    with pytest.raises(cellfuse.InputError, match="lacks 'sr'"):
        cellfuse.compile(case.path).stream().step({"input": case.feed["input"]})
