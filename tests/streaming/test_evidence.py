"""A pair needs evidence from structure or names. Without it, an error shows what to pass."""

import io
import warnings

import numpy as np
import onnx
import pytest

import cellfuse
from cases.by_hand import ByHand
from tests.support import EXPORTS, MODELS, assert_matches, export_case, model_case, node
from tests.support.networks import F32, weights
from tests.support.stateful import ROW, STEP, build, gru, lstm, needing_a_call, rows, steps


def pairs_of(*arguments):
    return cellfuse.compile(build(*arguments), "numpy").stream().pairs


@pytest.mark.parametrize("outputs", ["features carry", "carry features", "carry"])
@pytest.mark.parametrize(
    "change", [("Mul", "features half"), ("MatMul", "features square"), ("Add", "memory obs")], ids=str
)
def test_a_cell_does_not_decide_beside_an_output_that_may_be_its_changed_state(change, outputs):
    nodes = [gru("obs", "memory", "y features"), node(*change, "carry")]
    with pytest.raises(cellfuse.InputError, match=r"cannot tell .*'carry'.* state=\{'\w+': 'memory'\}"):
        pairs_of(nodes, steps("obs memory"), outputs)


def test_names_settle_state_that_is_changed_on_its_way_out():
    nodes = [gru("x", "h", "y last"), node("Mul", "last half", "h_out")]
    assert pairs_of(nodes, steps("x h"), "y h_out") == {"h_out": "h"}


@pytest.mark.parametrize("head", ["y", "next_obs", "next_state"])
def test_a_cell_and_names_together_outweigh_a_head_of_the_same_shape(head):
    nodes = [gru("x", "h0", "all hn"), node("MatMul", "hn square", head)]
    assert pairs_of(nodes, steps("x h0"), f"hn {head}") == {"hn": "h0"}


@pytest.mark.parametrize("changed", ["hn", "new_h"])
def test_a_cell_and_names_do_not_decide_beside_an_output_whose_name_agrees_too(changed):
    nodes = [gru("x", "h", "all h_out"), node("Mul", "h_out half", changed)]
    with pytest.raises(cellfuse.InputError, match=f"cannot tell .*'{changed}'"):
        pairs_of(nodes, steps("x h"), f"h_out {changed}")


@pytest.mark.parametrize("outputs", ["clean h_out", "clean"])
def test_an_equal_shape_is_no_evidence(outputs):
    nodes = [node("Sub", "mic far", "clean"), node("Neg", "h", "h_out")]
    model = cellfuse.compile(build(nodes, rows("mic far h"), outputs), "numpy")
    for opening in (model.stream, model.pool):
        with pytest.raises(cellfuse.InputError, match=r"cannot tell .*'clean'.*'far'.* state=\{"):
            opening()


def test_the_error_shows_only_the_pairs_that_have_evidence():
    nodes = [node("Sub", "mic far", "clean"), node("Neg", "h", "h_out")]
    with pytest.raises(cellfuse.InputError, match=r"state=\{'h_out': 'h'\} "):
        pairs_of(nodes, rows("mic far h"), "clean h_out")


def test_a_gated_mix_of_two_signals_is_no_cell():
    nodes = [
        node("MatMul", "far square", "weighed"),
        node("Add", "mic weighed", "sum"),
        node("Sigmoid", "sum", "gate"),
        node("Tanh", "sum", "new"),
        node("Sub", "far new", "difference"),
        node("Mul", "gate difference", "part"),
        node("Add", "new part", "clean"),
    ]
    with pytest.raises(cellfuse.InputError, match="cannot tell"):
        pairs_of(nodes, rows("mic far"), "clean")


@pytest.mark.parametrize(
    ("inputs", "output"), [("mic mic1", "mic_out"), ("x gain", "gait"), ("x ch1", "ch0"), ("x lef", "left")]
)
def test_names_that_are_only_similar_are_no_evidence(inputs, output):
    with pytest.raises(cellfuse.InputError, match="cannot tell"):
        pairs_of([node("Sub", inputs, output)], rows(inputs), output)


def test_a_name_does_not_pair_a_cell_with_what_does_not_come_from_it():
    nodes = [gru("x", "h", "y last"), node("Neg", "x", "h_out")]
    with pytest.raises(cellfuse.InputError, match="cannot tell"):
        pairs_of(nodes, steps("x h"), "y h_out")


def test_the_last_frame_is_state_by_its_name():
    nodes = [node("Sub", "x prev_x", "change"), node("ReduceSum", "change", "y", keepdims=0)]
    nodes.append(node("Identity", "x", "prev_x_out"))
    with pytest.raises(cellfuse.InputError, match="no state"):  # the name suits the first input as well
        pairs_of(nodes, rows("x prev_x"), "y")
    assert pairs_of(nodes, rows("x prev_x"), "y prev_x_out") == {"prev_x_out": "prev_x"}


def test_an_input_that_is_passed_through_is_no_state():
    nodes = [node("Identity", "far", "far_out"), node("Add", "x h", "h_out")]
    inputs = {"x": ROW, "far": (F32, [3]), "h": ROW}
    assert pairs_of(nodes, inputs, "far_out h_out") == {"h_out": "h"}


def test_only_the_last_step_of_a_record_continues_a_cell():
    def picking(start, end):
        nodes = [gru("x", "a", "all"), node("Slice", f"all {start} {end} at0", "one")]
        return [*nodes, node("Squeeze", "one at0", "17")], {"x": (F32, [2, 1, 4]), "a": STEP}, "17"

    assert pairs_of(*picking("at1", "at2")) == {"17": "a"}
    with pytest.raises(cellfuse.InputError, match="cannot tell"):
        pairs_of(*picking("at0", "at1"))


@pytest.mark.parametrize(("joined", "is_state"), [("hn cn", True), ("cn hn", False), ("hn hn", False)])
def test_packed_state_must_come_back_in_its_order(joined, is_state):
    nodes = [node("Split", "a", "h c"), lstm("h", "c", "y hn cn"), node("Concat", joined, "17", axis=0)]
    model = nodes, {"x": STEP, "a": (F32, [2, 1, 4])}, "y 17"
    if is_state:
        assert pairs_of(*model) == {"17": "a"}
    else:
        with pytest.raises(cellfuse.InputError, match="cannot tell"):
            pairs_of(*model)


@pytest.mark.parametrize(
    ("nodes", "inputs", "defaults"),
    [
        ([lstm("h", "", "y hn")], "x h", None),
        ([lstm("h", "c", "y hn")], "x h c", None),
        ([lstm("h", "c", "y hn")], "x h c", {"c": weights(1, 1, 4)}),
        ([gru("x", "h", "all hn"), gru("hn", "", "y")], "x h", None),
    ],
    ids=["constant c", "c without an output", "default c without an output", "second layer"],
)
def test_state_that_comes_back_only_in_part_is_refused(nodes, inputs, defaults):
    model = cellfuse.compile(build(nodes, steps(inputs), "y hn", defaults), "numpy")
    with pytest.raises(cellfuse.InputError, match=r"would restart at each frame.* state=\{'hn': 'h'\}"):
        model.stream()
    assert model.stream(state={"hn": "h"}).pairs == {"hn": "h"}


@pytest.mark.parametrize("outputs", ["y h_out", "y h_out second"])
def test_a_second_cell_over_a_frame_of_several_steps_does_not_restart_silently(outputs):
    nodes = [gru("x", "h", "all h_out"), node("Squeeze", "all at1", "b"), gru("b", "", "y last")]
    nodes.append(node("Squeeze", "last at0", "second"))
    with pytest.raises(cellfuse.InputError, match=r"would restart at each frame.* state=\{'h_out': 'h'\}"):
        pairs_of(nodes, {"x": (F32, [4, 1, 4]), "h": STEP}, outputs)


def test_a_first_input_that_a_cell_continues_is_not_left_out_silently():
    with pytest.raises(cellfuse.InputError, match=r"state=\{'hn': 'h', 'cn': 'c'\}"):
        pairs_of([lstm("h", "c", "y hn cn")], steps("c x h"), "y hn cn")


@pytest.mark.parametrize("length", [1, 2, 5, "time"])
def test_a_convolution_cache_needs_no_names(length):
    nodes = [
        node("Concat", "a x", "joined", axis=2),
        node("Conv", "joined kernel", "wide"),
        node("ReduceSum", "wide", "y"),
        node("Slice", "joined at-2 end at2", "17"),
    ]
    assert pairs_of(nodes, {"x": (F32, [1, 1, length]), "a": (F32, [1, 1, 2])}, "y 17") == {"17": "a"}


@pytest.mark.parametrize(("kept", "joined"), [("at1 end", "kept x"), ("at0 at3", "x kept")])
def test_a_sliding_window_needs_no_names(kept, joined):
    nodes = [node("Slice", f"a {kept}", "kept"), node("Concat", joined, "17", axis=0)]
    nodes.append(node("ReduceSum", "17", "y"))
    assert pairs_of(nodes, {"x": (F32, [1]), "a": ROW}, "y 17", {"at3": np.int64([3])}) == {"17": "a"}


def test_the_echo_of_a_joined_input_is_no_cache():
    nodes = [
        node("Concat", "far mic", "joined", axis=0),
        node("ReduceSum", "joined", "y"),
        node("Slice", "joined at-4 end", "echo"),
    ]
    with pytest.raises(cellfuse.InputError, match="cannot tell"):
        pairs_of(nodes, rows("mic far"), "y echo")


@pytest.mark.parametrize("time", [1, "time"])
def test_a_weight_that_may_be_fed_is_no_state(time):
    nodes = [node("Add", "x h", "h_out"), node("MatMul", "h_out w", "y")]
    inputs = {"x": (F32, [time, 4]), "h": (F32, [time, 4]), "w": (F32, [4, 4])}
    assert pairs_of(nodes, inputs, "y h_out", {"w": weights(4, 4)}) == {"h_out": "h"}


@pytest.mark.parametrize(
    ("name", "output", "made"),
    [
        ("input_scale", "output_scale", ("Sigmoid", "x")),
        ("input_scale", "output_scale", ("Mul", "x input_scale")),
        ("output_gain", "gain", ("Mul", "x output_gain")),
        ("out.weight", "weight", ("Sigmoid", "x")),
        ("scale", "scale_out", ("Identity", "x")),
    ],
)
def test_a_name_alone_never_overwrites_a_weight(name, output, made):
    nodes = [node("Add", "x h", "h_out"), node("Mul", ["x", name], "y"), node(*made, output)]
    source = build(nodes, rows(f"x h {name}"), f"y {output} h_out", {name: np.full(4, 3, F32)})
    model = cellfuse.compile(source, "numpy")
    with pytest.raises(cellfuse.InputError, match=r"cannot tell .* state=\{'h_out': 'h'\} "):
        model.stream()
    assert (model.stream(state={"h_out": "h"}).run({"x": np.full((3, 4), 2, F32)})["y"] == 6).all()


@pytest.mark.parametrize(("name", "output"), [("h", "h_prev"), ("h_out", "h"), ("next_h", "h_in")])
def test_names_that_point_back_in_time_are_no_evidence(name, output):
    with pytest.raises(cellfuse.InputError, match="cannot tell"):
        pairs_of([node("Add", ["x", name], output)], rows(f"x {name}"), output)


def test_a_named_output_that_ignores_its_input_must_be_a_delay():
    def pairs(name, making):
        nodes = [node(making, "x", f"{name}_out"), node("ReduceSum", f"{name}_in", "y", keepdims=0)]
        return pairs_of(nodes, rows(f"x {name}_in"), f"y {name}_out")

    assert pairs("s", "Identity") == {"s_out": "s_in"}
    assert pairs("overlap", "Sigmoid") == {"overlap_out": "overlap_in"}
    with pytest.raises(cellfuse.InputError, match="cannot tell"):
        pairs("mask", "Sigmoid")


@pytest.mark.parametrize(("name", "default"), [("total", np.zeros(4, F32)), ("ema", np.ones(4, F32))])
def test_an_input_whose_default_may_be_a_first_state_is_not_left_out_silently(name, default):
    nodes = [node("Add", "x h", "h_out"), node("Add", f"h_out {name}", "y")]
    with pytest.raises(cellfuse.InputError, match=f"cannot tell .*'y'.*'{name}'"):
        pairs_of(nodes, rows(f"x h {name}"), "y h_out", {name: default})


def test_pairs_that_need_a_call_need_evidence_too():
    source = needing_a_call([node("Sub", "x far", "clean")], rows("x far"), "clean")
    stream = cellfuse.compile(source, "numpy").stream()
    assert stream.pairs == {}
    with pytest.raises(cellfuse.InputError, match=r"cannot tell .* state=\{"):
        stream.step({"raw": weights(4), "axis": 0})


def test_state_is_restored_before_a_call_has_shown_the_pairs():
    source = needing_a_call([gru("x", "a", "y 17")], steps("x a"), "y 17")
    model, frame = cellfuse.compile(source, "numpy"), {"raw": weights(1, 1, 4), "axis": np.array(2)}
    state = {"a": weights(1, 1, 4, seed=5)}
    expected, _ = ByHand(source, frame, state, {"17": "a"}).step(frame, state)
    for _ in range(2):  # a model's later streams start as its first did
        stream, pool = model.stream(), model.pool()
        assert stream.pairs == {}
        stream.state = state
        assert_matches(stream.step(frame), expected)
        frames = frame | {"raw": frame["raw"][None]}
        assert_matches(pool.step([pool.open(state)], frames)["y"][0], expected["y"])
        assert stream.pairs == pool.pairs == {"17": "a"}


def test_a_cell_without_state_ports_is_not_streamed_step_by_step():
    model = cellfuse.compile(build([gru("x", "", "y")], {"x": (F32, ["time", 1, 4])}, "y"), "numpy")
    with pytest.raises(
        cellfuse.InputError, match=r"GRU .* restart it at each frame.* whole sequence"
    ) as refusal:
        model.stream()
    assert "state={}" not in str(refusal.value)
    pool, whole = model.pool(state={}), {"x": weights(5, 1, 4)}
    for call in (
        lambda: model.stream(state={}).step({"x": weights(1, 1, 4)}),
        lambda: model.stream(state={}).run({"x": weights(3, 1, 1, 4)}),
        lambda: pool.step([pool.open()], {"x": weights(1, 1, 1, 4)}),
    ):
        with pytest.raises(cellfuse.InputError, match=r"GRU .* takes one step from a constant state"):
            call()
    assert_matches(model.stream(state={}).step(whole), model(whole))


def test_a_frame_of_one_step_is_refused_after_longer_ones_too():
    model = cellfuse.compile(build([gru("x", "", "y")], {"x": (F32, ["time", 1, 4])}, "y"))
    stream, pool = model.stream(state={}), model.pool(state={})
    opened = [pool.open()]
    for call in (
        lambda x: stream.step({"x": x}),
        lambda x: stream.run({"x": x[None]}),
        lambda x: pool.step(opened, {"x": x[None]}),
    ):
        for length in (3, 2, 2, 2):
            call(weights(length, 1, 4))
        with pytest.raises(cellfuse.InputError, match="takes one step from a constant state"):
            call(weights(1, 1, 4))


def test_deepfilternet_is_not_streamed_step_by_step():
    case = model_case("dfn3_enc", shapes={"feat_erb": [1, 1, 1, 32], "feat_spec": [1, 2, 1, 96]})
    model = cellfuse.compile(case.path, "numpy")
    with pytest.raises(cellfuse.InputError, match=r"emb_gru.* whole sequence"):
        model.stream()
    with pytest.raises(cellfuse.InputError, match=r"emb_gru.* one step"):
        model.stream(state={}).step(case.feed)


@pytest.mark.parametrize("name", [*MODELS, *EXPORTS])
def test_real_files_open_a_stream_unaided_if_they_have_state(name):
    case = model_case(name) if name in MODELS else export_case(name)
    model = cellfuse.compile(case.path, "numpy")
    if case.state:
        stream = model.stream()
        stream.step({x: array for x, array in case.feed.items() if x not in case.state.values()})
        assert stream.pairs == case.state
    else:
        with pytest.raises(cellfuse.InputError, match="no state") as refusal:
            model.stream()
        assert "state={}" not in str(refusal.value) or name == "torch_rnn_relu_fixedT_dynamo"


def exported(torch, modules, forward, shapes, **options):
    module, file = torch.nn.Module(), io.BytesIO()
    module.parts, module.forward = modules, forward
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module.eval(), tuple(map(torch.ones, shapes)), file, dynamo=False, **options)
    return file.getvalue()


def torch_steps(torch):
    """Each module's shapes, and its step from a frame and the state to a result and the next state."""
    nn, flat, layered = torch.nn, (1, 6), (2, 1, 6)
    gru_cell, lstm_cell, upper = nn.GRUCell(6, 6), nn.LSTMCell(6, 6), nn.LSTMCell(6, 6)
    layers, gates, norm, conv = (
        nn.LSTM(6, 6, 2),
        nn.Linear(12, 24),
        nn.LayerNorm(6),
        nn.Conv1d(6, 6, 3, dilation=2),
    )

    def stacked(x, h, c, upper_h, upper_c):
        h, c = lstm_cell(x, (h, c))
        return h, c, *upper(h, (upper_h, upper_c))

    def packed(x, state):
        return (torch.stack(lstm_cell(x, (state[0], state[1]))),)

    def normed(x, h, c):
        i, f, o, g = gates(torch.cat([x, h], 1)).chunk(4, 1)
        c = torch.sigmoid(f + 1) * c + torch.tanh(g) * torch.sigmoid(i)
        return torch.tanh(norm(c)) * torch.sigmoid(o), c

    def cached(x, cache, h):
        joined = torch.cat([cache, x], 2)
        return joined[:, :, -4:], gru_cell(conv(joined)[:, :, 0], h)

    modules = nn.ModuleList([gru_cell, lstm_cell, upper, layers, gates, norm, conv])
    return modules, {
        "GRUCell": ([flat] * 2, lambda x, h: (gru_cell(x, h),)),
        "two steps": ([(2, *flat), flat], lambda x, h: (gru_cell(x[1], gru_cell(x[0], h)),)),
        "LSTMCell": ([flat] * 3, lambda x, h, c: lstm_cell(x, (h, c))),
        "LSTM": ([(1, *flat), layered, layered], lambda x, h, c: layers(x, (h, c))[1]),
        "stacked": ([flat] * 5, stacked),
        "packed": ([flat, layered], packed),
        "normed": ([flat] * 3, normed),
        "cached": ([(1, 6, 1), (1, 6, 4), flat], cached),
    }


@pytest.mark.parametrize(
    "kind", ["GRUCell", "two steps", "LSTMCell", "LSTM", "stacked", "packed", "normed", "cached"]
)
def test_pytorch_exports_pair_under_the_names_that_the_exporter_makes_up(kind):
    torch = pytest.importorskip("torch")
    modules, kinds = torch_steps(torch)
    shapes, step = kinds[kind]

    def forward(*inputs):
        state = step(*inputs)
        return state[-1].sum(-1), *state

    file = exported(torch, modules, forward, shapes)
    graph = onnx.load_from_string(file).graph
    expected = {y.name: x.name for y, x in zip(graph.output[1:], graph.input[1:], strict=True)}
    assert cellfuse.compile(file, "numpy").stream().pairs == expected


@pytest.mark.parametrize("batch", [{}, {"x": {0: "batch"}, "s": {0: "batch"}}], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("kind", ["GRUCell", "LSTMCell", "tanh", "relu", "h"])
def test_a_pytorch_cell_that_starts_from_zeros_does_not_restart_silently(kind, batch):
    torch = pytest.importorskip("torch")
    nn = torch.nn
    first = nn.LSTMCell(3, 4) if kind == "h" else nn.GRUCell(3, 4)
    second = nn.RNNCell(4, 5, nonlinearity=kind) if kind in ("tanh", "relu") else None
    second = second or (nn.Identity() if kind == "h" else getattr(nn, kind)(4, 5))

    def forward(x, s):
        h, s = first(x, (torch.zeros_like(s), s)) if kind == "h" else (first(x, s),) * 2
        return second(h)[0].sum(), s

    names = {"input_names": ["x", "s"], "output_names": ["y", "s_out"], "dynamic_axes": batch}
    file = exported(torch, nn.ModuleList([first, second]), forward, [(1, 3), (1, 4)], **names)
    with pytest.raises(cellfuse.InputError, match=r"would restart at each frame.* state=\{'s_out': 's'\}"):
        cellfuse.compile(file, "numpy").stream()


def test_a_dense_layer_is_no_cell():
    nodes = [node("Add", "x h", "h_out"), node("Gemm", "h_out square bias", "a"), node("Tanh", "a", "b")]
    nodes.append(node("ReduceSum", "b", "y"))
    inputs = dict.fromkeys("xh", (F32, [1, 4]))
    assert pairs_of(nodes, inputs, "y h_out", {"bias": weights(4)}) == {"h_out": "h"}
