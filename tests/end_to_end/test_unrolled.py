"""Unrolled files and Python loops, which have to behave as their rolled forms do."""

import copy
import random
import re

import numpy as np
import pytest
from onnx import helper, numpy_helper

import cellfuse
from cases import unrolled
from cases.building import make_model, node
from cases.comparing import assert_matches, run_onnxruntime
from cellfuse.codegen.pipeline import for_cpu
from cellfuse.codegen.printer import format_program
from cellfuse.errors import InputError
from cellfuse.frontend.onnx.model import load
from cellfuse.ir import passes
from cellfuse.ir.control import Scan
from cellfuse.ir.primitives import Dot
from cellfuse.ir.scope import Scope
from cellfuse.ir.transforms.reroll import left_unrolled
from cellfuse.streaming.structure import one_step_cells
from tests.support.native import HOST, normal
from tests.support.targets import COMPILED_TARGETS

STEPS, HIDDEN = 22, 16


def imported(proto, batch=2):
    scope = Scope()
    model = load(proto)
    shapes = {
        x.name: [size if isinstance(size, int) else scope.symbol("batch", batch).expr for size in x.shape]
        for x in model.inputs
    }
    return model.to_graph(scope, shapes)


def loops(proto):
    return [x.op.steps for x in imported(proto).graph.nodes if isinstance(x.op, Scan)]


def kernels(proto):
    """The program's kernels and loops with their axes, and the operations in each."""
    found = imported(proto)
    text = format_program(for_cpu(found.graph, found.scope.symbols, HOST).program)
    return re.findall(r"kernel| < \w+|loop \d+ steps|= [a-z]+[( ]", text)


@pytest.fixture
def compiled_loops(monkeypatch):
    """Gives the steps of each scan in the last graph that was compiled, as the passes left it."""
    optimise, graphs = passes.optimise, []
    monkeypatch.setattr(passes, "optimise", lambda *given: graphs.append(optimise(*given)) or graphs[-1])
    return lambda which=-1: [x.op.steps for x in graphs[which].nodes if isinstance(x.op, Scan)]


@pytest.mark.parametrize("name", unrolled.MODELS)
@pytest.mark.parametrize("batch", [2, pytest.param("batch", marks=pytest.mark.thorough)])
def test_the_kernels_are_those_of_the_rolled_form(name, batch):
    flat, looped = (form(name, STEPS, batch, HIDDEN) for form in (unrolled.unrolled, unrolled.rolled))
    assert kernels(flat) == kernels(looped)
    feed = unrolled.feed(STEPS, 2)
    assert_matches(cellfuse.compile(flat, "cpu")(feed), run_onnxruntime(flat, feed))


def test_a_decoders_gates_read_its_joined_input_in_one_product():
    body = next(
        x.op.body
        for x in passes.optimise(imported(unrolled.rolled("attention_decoder", STEPS, 2)).graph).nodes
        if isinstance(x.op, Scan)
    )
    assert sum(isinstance(x.op, Dot) and x.outputs[0].shape == (2, 4 * 64) for x in body.nodes) == 2


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["lstm", "mamba"])
def test_a_thousand_steps_are_one_loop(name):
    assert loops(unrolled.unrolled(name, 1000, hidden=8)) == [1000]


@pytest.mark.thorough
@pytest.mark.parametrize("target", COMPILED_TARGETS)
def test_a_reversed_loop_takes_any_batch_size(target):
    proto = unrolled.unrolled("lstm", STEPS, "batch", HIDDEN, reverse=True)
    model = cellfuse.compile(proto, target)
    assert loops(proto) == [STEPS]
    for batch in (2, 3, 1):
        assert_matches(model(feed := unrolled.feed(STEPS, batch)), run_onnxruntime(proto, feed))


def mutate(proto, choose):
    """Changes one node: its constant, its weight, an attribute, its operator or its wiring."""
    graph = proto.graph
    position = choose.randrange(len(graph.node) // 10, len(graph.node) - 3)
    changed, weights = graph.node[position], {x.name: x for x in graph.initializer}
    if changed.op_type == "Constant":
        array = numpy_helper.to_array(changed.attribute[0].t)
        other = array * 2 if array.dtype.kind == "f" else array if array.ndim else (array + 3) % STEPS
        changed.attribute[0].t.CopyFrom(numpy_helper.from_array(np.asarray(other)))
    elif (names := [x for x in changed.input if x in weights]) and choose.random() < 0.7:
        name = choose.choice(names)
        graph.initializer.append(numpy_helper.from_array(numpy_helper.to_array(weights[name]) / 2, "other"))
        changed.input[list(changed.input).index(name)] = "other"
    elif changed.op_type in (settings := {"Gemm": "alpha", "LayerNormalization": "epsilon"}):
        changed.attribute.append(helper.make_attribute(settings[changed.op_type], 0.5))
    elif changed.op_type in (others := {"Add": "Sub", "Sigmoid": "Tanh"}) and choose.random() < 0.5:
        changed.op_type = others[changed.op_type]
    else:  # the same value of another step
        makers = [x for x in graph.node[:position] if x.op_type != "Constant"]
        maker = next((x for x in makers if changed.input[0] in x.output), None)
        alike = [x for x in makers if maker and x.op_type == maker.op_type and x.input[1:] == maker.input[1:]]
        if maker and maker.op_type in ("Gemm", "Conv", "LayerNormalization"):
            changed.input[0] = choose.choice(alike).output[0]
        elif changed.op_type == "Mul":
            graph.output.append(helper.make_tensor_value_info(changed.output[0], 1, None))


def check_mutations(name, seeds, target):
    original, feed = unrolled.unrolled(name, STEPS, 2, 8), unrolled.feed(STEPS, 2)
    for seed in seeds:
        mutate(proto := copy.deepcopy(original), random.Random(seed))
        assert_matches(cellfuse.compile(proto, target)(feed), run_onnxruntime(proto, feed))
        assert sum(loops(proto)) >= 8, f"seed {seed}"


@pytest.mark.parametrize("name", ["lstm", "conv_lstm"])
def test_one_changed_node_gives_the_right_answer(name):
    check_mutations(name, range(4), "numpy")


@pytest.mark.thorough
@pytest.mark.parametrize("name", unrolled.MODELS)
def test_many_changed_nodes_give_the_right_answer(name):
    check_mutations(name, range(4, 12), "numpy")
    check_mutations(name, [12], "cpu")


def test_a_gradient_goes_back_through_one_step(compiled_loops):
    feed, gradients = unrolled.feed(STEPS, 2), []
    for form in (unrolled.rolled, unrolled.unrolled):
        model = cellfuse.compile(form("lstm", STEPS, 2, HIDDEN), "cpu")
        gradients.append(model.grad("y", ["x", "w", "r", "r_bias"])(feed))
    assert_matches(*gradients)
    assert compiled_loops() == [STEPS, STEPS]


def counter(step_nodes, inputs, weights):
    """Adds up what the nodes give for each step, with a product in between."""
    nodes = []
    for t in range(STEPS):
        nodes += step_nodes(t, f"x{t}")
        nodes += [node("Gemm", f"h{t} w x{t}", f"h{t + 1}")]
    state = (np.float32, [1, 4])
    weights |= {"w": np.eye(4, dtype=np.float32), **{f"t{t}": np.array([t]) for t in range(STEPS)}}
    return make_model(nodes, {**inputs, "h0": state}, {f"h{STEPS}": state}, weights)


def embedded():
    def step(t, x):
        return [
            node("Gather", f"words t{t}", f"word{t}"),
            node("Gather", f"table word{t}", x, name=f"embed{t}"),
        ]

    return counter(step, {"words": (np.int64, [STEPS])}, {"table": normal(5, 4)})


def test_a_failed_check_names_its_node_as_one_of_those_repeated():
    feed = {"h0": normal(1, 4), "words": np.array([1, 2, 7] + [0] * (STEPS - 3))}
    assert loops(embedded()) == [STEPS]
    with pytest.raises(
        InputError, match=r"Gather node 'embed21', or its like in an earlier step: an index is 7"
    ):
        cellfuse.compile(embedded(), "cpu")(feed)


def test_a_stream_finds_the_state_of_an_unrolled_chunk():
    proto = embedded()
    stream, state = cellfuse.compile(proto, "cpu").stream(), np.zeros((1, 4), np.float32)
    for shift in range(3):
        words = (np.arange(STEPS) + shift) % 5
        stream.step({"words": words})
        state = run_onnxruntime(proto, {"h0": state, "words": words})[f"h{STEPS}"]
    assert_matches(stream.state["h0"], state)


def before_a_cell(step, count):
    """One LSTM step with state ports, on what `count` steps make of the frame from zeros."""
    g = unrolled.Writer(1, 8)
    value = g.state(8)
    for time in range(count):
        value = step(g, value, g.Gather("x", np.int64(time)))
    h, c = g.gates(g.Add(g.linear("r", "h", 8, 32), g.linear("w", value, 8, 32)), "c")
    g.nodes += [node("Identity", [h], "h_out"), node("Identity", [c], "c_out")]
    state = (np.float32, [1, 8])
    inputs = {"x": (np.float32, [count, 1, 8]), "h": state, "c": state}
    return make_model(g.nodes, inputs, {"h_out": state, "c_out": state}, g.weights)


@pytest.mark.parametrize(
    ("step", "count"),
    [
        (lambda g, total, x: g.Add(total, x), 70),
        (lambda g, guess, x: g.Softsign(g.Add(g.MatMul(guess, g.weight("m", 8, 8)), x)), 10),
    ],
    ids=["sum", "iteration"],
)
def test_a_loop_within_the_frame_is_no_cell_that_restarts(step, count):
    proto = before_a_cell(step, count)
    assert loops(proto) == [count]
    assert cellfuse.compile(proto, "numpy").stream().pairs == {"h_out": "h", "c_out": "c"}


def test_an_unrolled_cell_that_restarts_is_still_refused():
    proto = before_a_cell(lambda g, h, x: g.Tanh(g.Add(g.MatMul(h, g.weight("m", 8, 8)), x)), 10)
    with pytest.raises(InputError, match="would restart at each frame"):
        cellfuse.compile(proto, "numpy").stream()


def test_a_first_step_before_a_loop_is_no_cell_of_one_step():
    proto = unrolled.unrolled("lstm", STEPS, 2, HIDDEN)
    next(x for x in proto.graph.node if "w" in x.input).attribute.append(helper.make_attribute("alpha", 0.5))
    assert loops(proto) == [STEPS - 1]
    assert one_step_cells(imported(proto)) == []


def test_a_weight_and_an_output_of_one_step_stay_its_own():
    proto, feed = unrolled.unrolled("lstm", STEPS, 2, HIDDEN), unrolled.feed(STEPS, 2)
    product = [x for x in proto.graph.node if "r" in x.input][10]
    product.input[1] = "twin"
    (weight,) = (x for x in proto.graph.initializer if x.name == "r")
    proto.graph.initializer.append(numpy_helper.from_array(numpy_helper.to_array(weight), "twin"))
    proto.graph.output.append(helper.make_tensor_value_info(product.output[0], 1, None))
    with left_unrolled():
        expected = cellfuse.compile(proto, "numpy").grad("y", ["twin", "r"])(feed)
    assert_matches(cellfuse.compile(proto, "cpu").grad("y", ["twin", "r"])(feed), expected)


def test_each_step_draws_its_own_random_numbers(compiled_loops):
    proto = counter(lambda t, x: [node("RandomNormal", [], x, shape=[1, 4])], {}, {})
    proto.graph.node.append(node("Concat", [f"x{t}" for t in range(STEPS)], "draws", axis=0))
    proto.graph.output.append(helper.make_tensor_value_info("draws", 1, None))
    model, feed = cellfuse.compile(proto, "cpu", seed=1), {"h0": np.zeros((1, 4), np.float32)}
    (total, draws), (other, _) = model.run(None, feed), model.run(None, feed)
    assert len(np.unique(draws)) == 4 * STEPS
    assert not np.allclose(total, other)
    assert_matches(total, draws.sum(0, keepdims=True))
    assert compiled_loops() == [STEPS]


def test_a_loop_before_a_size_from_data_is_rolled_too(compiled_loops):
    proto = unrolled.unrolled("lstm", STEPS, 2, HIDDEN)
    proto.graph.node.extend([node("Relu", "h", "positive"), node("NonZero", "positive", "where")])
    proto.graph.output.append(helper.make_tensor_value_info("where", 7, None))
    feed = unrolled.feed(STEPS, 2)
    assert_matches(cellfuse.compile(proto, "cpu")(feed), run_onnxruntime(proto, feed))
    assert compiled_loops(0) == [STEPS]


def stacking(w, x):
    h, ys = np.zeros((2, 4), np.float32), []
    for row in x:
        h = np.tanh(row + h @ w.T)
        ys.append(h)
    return np.stack(ys, 1)


def writing(w, x):
    h, ys = np.ones((2, 4), np.float32), np.zeros_like(x, shape=(2, STEPS, 4))
    for t in reversed(range(STEPS)):
        h = np.tanh(x[t] + h @ w)
        if not hasattr(ys, "at"):
            ys[:, t] = h
        else:
            ys = ys.at[:, t].set(h)
    return ys


@pytest.mark.parametrize("function", [stacking, writing])
def test_a_python_loop_becomes_a_scan(function, compiled_loops):
    w, x = normal(4, 4) / 2, normal(STEPS, 2, 4)
    assert_matches(cellfuse.jit(function, target="cpu")(w, x), function(w, x))
    assert compiled_loops(0) == [STEPS]


def test_the_gradient_of_a_python_loop_is_that_of_the_scan(compiled_loops):
    def scanned(w, x):
        return cellfuse.scan(lambda h, row: (np.tanh(row + h @ w.T),) * 2, np.zeros((2, 4), np.float32), x)[1]

    def gradients(function):
        both = cellfuse.value_and_grad(lambda w, x: (function(w, x) ** 2).sum(), argnums=(0, 1))
        loss, (by_w, by_x) = cellfuse.jit(both, target="cpu")(normal(4, 4) / 2, normal(STEPS, 2, 4))
        return [loss, by_w, by_x]

    assert_matches(gradients(scanned), gradients(stacking))
    assert compiled_loops() == [STEPS, STEPS]
