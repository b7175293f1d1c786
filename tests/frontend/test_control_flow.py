"""If, Loop and Scan, as exporters write them and as they may be written."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import cellfuse
from cellfuse.frontend.onnx import load
from cellfuse.ir.control import Cond, Scan, While
from cellfuse.ir.primitives import Bounded, Gather
from cellfuse.ir.scope import Scope
from tests.support import TARGETS, node
from tests.support.differential import F32, SIZES, check_model, draw, floats, weights
from tests.support.loops import INPUTS, body, cell, for_loop, keras_loop, model_of

HOSTS = ["numpy", "cpu"]


def primitives(model, inputs=INPUTS):
    """The top-level ops of the import with symbolic sizes."""
    scope = Scope()
    sizes = {name: scope.symbol(name, size).expr for name, size in SIZES[0].items()}
    shapes = {name: [sizes.get(size, size) for size in spec[1]] for name, spec in inputs.items()}
    return [x.op for x in load(model).to_graph(scope, shapes, arrays=draw(inputs, SIZES[0])).graph.nodes]


def only_scan(model):
    (scan,) = [op for op in primitives(model) if isinstance(op, Scan | While)]
    assert isinstance(scan, Scan)
    assert not any(isinstance(x.op, Gather | Bounded) for x in scan.body.nodes)
    return scan


@pytest.mark.parametrize("target", HOSTS)
@pytest.mark.parametrize("limit", ["steps", "endless", ""])
def test_a_disguised_counted_loop_is_a_scan(target, limit):
    model = keras_loop(limit)
    assert only_scan(model).carry_count == 1
    check_model(model, INPUTS, target, [*SIZES, {"b": 2, "t": 1}])


READS = {
    "backwards": [
        node("Sub", "steps one", "end"),
        node("Sub", "end i", "at"),
        node("Gather", "x at", "frame"),
    ],
    "negative": [node("Neg", "i", "minus"), node("Sub", "minus one", "at"), node("Gather", "x at", "frame")],
    "sliced": [
        node("Unsqueeze", "i first", "start"),
        node("Add", "start one", "end"),
        node("Slice", "x start end first", "one_frame"),
        node("Squeeze", "one_frame first", "frame"),
    ],
}


@pytest.mark.parametrize("target", HOSTS)
@pytest.mark.parametrize("read", READS)
def test_reads_by_the_step_number_become_inputs_of_the_scan(target, read):
    model = model_of([for_loop(READS[read] + cell("frame", "h", "new"))], "last ys")
    only_scan(model)
    check_model(model, INPUTS, target)


@pytest.mark.parametrize("target", TARGETS)
def test_the_step_number_as_data_and_in_a_branch(target):
    def branch(nodes, result):
        return body("", nodes, result)

    step = [
        node("Mod", "i three", "phase"),
        node("Equal", "phase zero", "reset"),
        node(
            "If",
            "reset",
            "frame",
            then_branch=branch(
                [node("Div", "i three", "third"), node("Gather", "x third", "early")], "early"
            ),
            else_branch=branch(
                [node("Cast", "i", "number", to=TensorProto.FLOAT), node("Div", "h number", "part")], "part"
            ),
        ),
        *cell("frame", "h", "new"),
    ]
    check_model(model_of([for_loop(step)], "last ys", three=np.int64(3)), INPUTS, target)


@pytest.mark.parametrize("target", TARGETS)
def test_nested_loops(target):
    inner = [
        node("Gather", "x i", "frame"),
        node("Gather", "frame j", "row"),
        *cell("row", "g", "deeper"),
        node("Identity", "go", "on"),
    ]
    step = [node("Loop", "rows yes h", "new", body=body("j unused g", inner, "on deeper"))]
    step[0].attribute[0].g.input[1].CopyFrom(helper.make_tensor_value_info("unused", TensorProto.BOOL, []))
    check_model(model_of([node("Gather", "shape one", "rows"), for_loop(step)], "last ys"), INPUTS, target)


@pytest.mark.parametrize("target", HOSTS)
def test_an_inner_loop_whose_length_is_the_outer_step(target):
    inner = [node("Gather", "x j", "frame"), *cell("frame", "g", "deeper"), node("Identity", "more", "on")]
    step = [node("Loop", "i yes h", "new", body=body("j more g", inner, "on deeper"))]
    step[0].attribute[0].g.input[1].CopyFrom(helper.make_tensor_value_info("more", TensorProto.BOOL, []))
    check_model(model_of([for_loop(step)], "last ys"), INPUTS, target)


def below_limit(state, result):
    largest = f"{state}_largest"
    return [node("ReduceMax", [state], [largest], keepdims=0), node("Less", [largest, "limit"], [result])]


def stopping_loop(outputs, results):
    step = [
        node("Mul", "h decay", "new"),
        node("Identity", "new", "y"),
        node("ReduceL2", "new", "norm", keepdims=0),
        node("Greater", "norm small", "again"),
    ]
    loop = node("Loop", "steps yes h0", results, body=body("i go h", step, outputs))
    return model_of([loop], results, decay=F32(0.7), small=F32(0.1))


@pytest.mark.parametrize("target", TARGETS)
def test_a_real_stopping_condition(target):
    model = stopping_loop("again new", "last")
    assert any(isinstance(op, While) for op in primitives(model))
    check_model(model, INPUTS, target)


@pytest.mark.parametrize("target", TARGETS)
def test_a_loop_that_takes_no_step_checks_no_index(target):
    step = [node("Gather", "x at", "frame"), node("Add", "h frame", "new"), *below_limit("new", "again")]
    loop = node("Loop", ["", "start", "h0"], "last", body=body("i go h", step, "again new"))
    inputs = INPUTS | {"at": (np.int64, [])}
    compiled = cellfuse.compile(
        model_of([*below_limit("h0", "start"), loop], "last", inputs, limit=F32(2.5)), target
    )
    feed = {"x": np.ones((4, 2, 3), F32), "h0": np.zeros((2, 3), F32), "at": 1}
    assert (compiled(feed)["last"] == 3).all()
    assert (compiled(feed | {"h0": feed["h0"] + 7, "at": 9})["last"] == 7).all()
    with pytest.raises(cellfuse.InputError, match="an index is 9"):
        compiled(feed | {"at": 9})


@pytest.mark.parametrize("target", TARGETS)
def test_a_real_stopping_condition_with_scan_outputs(target):
    check_model(stopping_loop("again new y", "last ys"), INPUTS, target, SIZES * 2)


@pytest.mark.parametrize("target", HOSTS)
def test_a_trip_count_from_an_input_costs_no_compilation(target):
    inputs = INPUTS | {"n": (np.int64, [], lambda rng, shape, sizes: rng.integers(1, sizes["t"]))}
    model = model_of(
        [for_loop([node("Gather", "x i", "frame"), *cell("frame", "h", "new")], limit="n")], "last ys", inputs
    )
    compiled = check_model(model, inputs, target, SIZES * 3)
    feed = draw(inputs, SIZES[0])
    assert compiled(feed | {"n": 0})["ys"].shape == (0, 2, 3)
    with pytest.raises(cellfuse.InputError, match=r"Gather node .*an index is 9, outside -9\.\.8"):
        compiled(feed | {"n": 10})


@pytest.mark.parametrize("target", HOSTS)
@pytest.mark.parametrize("new_axis", [0, 1])
def test_outputs_collected_in_a_sequence(target, new_axis):
    step = [
        node("Gather", "x i", "frame"),
        *cell("frame", "h", "new"),
        node("SequenceInsert", "items new", "longer"),
    ]
    nodes = [
        node("SequenceConstruct", "h0", "start"),
        for_loop(step, "h0 start", "h items", "new longer", "last all"),
        node("ConcatFromSequence", "all", "ys", axis=1, new_axis=new_axis),
        node("SequenceLength", "all", "count"),
        node("SequenceAt", "all minus_two", "penultimate"),
    ]
    model = model_of(nodes, "ys count penultimate", minus_two=np.int64(-2))
    only_scan(model)
    check_model(model, INPUTS, target)


@pytest.mark.parametrize("target", HOSTS)
@pytest.mark.parametrize("split", ["", "one"])
def test_inputs_unbound_into_a_sequence_and_outputs_collected_by_concat(target, split):
    step = [
        node("SequenceAt", "frames i", "frame"),
        *cell("frame", "h", "new"),
        node("Concat", "so_far new", "longer", axis=1),
    ]
    nodes = [
        node("SplitToSequence", ["x", split], "frames", keepdims=0),
        for_loop(step, "h0 h0", "h so_far", "new longer", "last ys"),
    ]
    model = model_of(nodes, "ys")
    only_scan(model)
    check_model(model, INPUTS, target)


@pytest.mark.parametrize("target", HOSTS)
def test_a_state_that_is_broadcast_by_the_first_step(target):
    loop = for_loop([node("Gather", "x i", "frame"), *cell("frame", "h", "new")], "start")
    check_model(model_of([loop], "last ys", start=weights(1, 3)), INPUTS, target, [*SIZES[:2], SIZES[3]])


def growing_loop():
    step = [
        node("Gather", "x i", "frame"),
        node("Concat", "frame h", "joined", axis=0),
        node("Softmax", "joined", "new", axis=0),
    ]
    return model_of([for_loop(step, outputs="new", results="last")], "last")


def test_a_state_that_grows_is_unrolled():
    check_model(growing_loop(), INPUTS, "numpy", variants=len(SIZES))


def test_unrolling_is_bounded():
    with pytest.raises(
        cellfuse.UnsupportedError, match="Loop node 'loop': a shape changes from step to step"
    ):
        cellfuse.compile(growing_loop(), "numpy")(draw(INPUTS, {"b": 1, "t": 5000}))


def test_a_size_from_data_in_every_step_is_refused_before_the_steps_are_compiled():
    step = [
        *cell("h", "h", "mixed"),
        node("ReduceMax", "mixed", "peak", keepdims=0),
        node("Abs", "peak", "height"),
        node("Add", "height two", "size"),
        node("Cast", "size", "count", to=TensorProto.INT64),
        node("Range", "zero count one", "numbers"),
        node("Cast", "numbers", "terms", to=TensorProto.FLOAT),
        node("ReduceMean", "terms", "scale", keepdims=0),
        node("Mul", "mixed scale", "new"),
    ]
    model = load(model_of([for_loop(step)], "last", two=np.float32(2)))
    arrays, probed = draw(INPUTS, {"b": 1, "t": 100}), []
    shapes = {name: array.shape for name, array in arrays.items()}
    with pytest.raises(cellfuse.UnsupportedError, match="from data exceeds the limit of 64"):
        model.to_graph(
            Scope(), shapes, arrays=arrays, run=lambda *probe: probed.append(probe) or np.array([2])
        )
    assert len(probed) == 3


def test_a_loop_that_never_stops_is_refused():
    with pytest.raises(cellfuse.UnsupportedError, match="never stops"):
        cellfuse.compile(
            model_of([for_loop(cell("h", "h", "new"), limit="endless")], "last", endless=np.int64(2**63 - 1))
        )


@pytest.mark.parametrize("target", TARGETS)
def test_scan_with_axes_and_directions(target):
    inputs = INPUTS | {"z": floats("b", "t", 3)}
    step = [
        node("Mul", "frame other", "mixed"),
        *cell("mixed", "h", "new"),
        node("Identity", "new", "y"),
        node("Neg", "new", "minus"),
    ]
    scan = node(
        "Scan",
        "h0 x z",
        "last ys zs",
        body=body("h frame other", step, "new y minus"),
        num_scan_inputs=2,
        scan_input_axes=[0, -2],
        scan_input_directions=[1, 0],
        scan_output_axes=[1, -1],
        scan_output_directions=[0, 1],
    )
    check_model(model_of([scan], "last ys zs", inputs), inputs, target)


def if_positive(then_node, else_node):
    branches = {"then_branch": body("", [then_node], "a"), "else_branch": body("", [else_node], "c")}
    nodes = [
        node("ReduceSum", "h0", "total"),
        node("Greater", "total nothing", "positive"),
        node("If", "positive", "y", **branches),
    ]
    return model_of(nodes, "y", nothing=F32(0))


@pytest.mark.parametrize("target", TARGETS)
def test_an_if_on_data_stays_a_branch(target):
    model = if_positive(node("MatMul", "x w", "a"), node("Add", "x h0", "c"))
    assert any(isinstance(op, Cond) for op in primitives(model))
    check_model(model, INPUTS, target, SIZES * 2)


@pytest.mark.parametrize("target", HOSTS)
def test_branches_of_different_shapes(target):
    check_model(
        if_positive(node("Relu", "x", "a"), node("Neg", "h0", "c")), INPUTS, target, SIZES * 3, variants=4
    )


def test_a_branch_that_is_not_taken_need_not_fit():
    branches = {
        "then_branch": body("", [node("Reshape", "x flat", "a")], "a"),
        "else_branch": body("", [node("Neg", "x", "c")], "c"),
    }
    inputs = INPUTS | {"rate": (np.int64, [])}
    nodes = [node("Equal", "rate one", "low"), node("If", "low", "y", **branches)]
    compiled = cellfuse.compile(model_of(nodes, "y", inputs, flat=[7]), "numpy")
    feed = draw(INPUTS, SIZES[0])
    for rate in (2, 3):
        np.testing.assert_array_equal(compiled(feed, rate=rate)["y"], -feed["x"])
    assert compiled.compilations == 1
    with pytest.raises(
        cellfuse.InputError, match=r"Reshape node that makes 'a': cannot reshape.*'x' \[9, 2, 3\]"
    ):
        compiled(feed, rate=1)
    with pytest.raises(cellfuse.InputError, match=r"depends on the value of 'rate'.*-i NAME=VALUE"):
        compiled.sources("cpu")


def test_sequences_can_be_edited():
    nodes = [
        node("SplitToSequence", "x two", "parts"),
        node("SequenceInsert", "parts x one", "more"),
        node("SequenceErase", "more zero", "fewer"),
        node("ConcatFromSequence", "fewer", "y", axis=0),
        node("SequenceAt", "fewer one", "second"),
    ]
    check_model(model_of(nodes, "y second", two=np.int64(2)), INPUTS, "numpy", variants=len(SIZES))


def test_a_step_number_that_is_declared_as_a_vector():
    loop = for_loop(
        [node("Gather", "x i", "row"), node("Squeeze", "row first", "frame"), *cell("frame", "h", "new")]
    )
    loop.attribute[0].g.input[0].type.tensor_type.shape.dim.add().dim_value = 1
    model = model_of([loop], "last ys")
    only_scan(model)
    check_model(model, INPUTS, "numpy")


def test_a_map_over_a_sequence():
    item = helper.make_graph(
        [node("Relu", "item", "out")],
        "map",
        *([helper.make_tensor_value_info(x, TensorProto.FLOAT, None)] for x in ("item", "out")),
    )
    nodes = [
        node("SplitToSequence", "x", "frames"),
        node("SequenceMap", "frames", "mapped", body=item),
        node("ConcatFromSequence", "mapped", "y", axis=0),
    ]
    check_model(model_of(nodes, "y"), INPUTS, "numpy")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("read", ["backwards", "forwards"])
def test_outputs_assigned_into_a_buffer(target, read):
    """`out[:, t] = h`, as PyTorch spells it."""
    step = [
        *READS.get(read, [node("Identity", "i", "at"), node("Gather", "x at", "frame")]),
        *cell("frame", "h", "new"),
        node("Range", "zero rows one", "each"),
        node("Unsqueeze", "each ones", "row"),
        node("Shape", "row", "column_shape"),
        node("Expand", "at column_shape", "time"),
        node("Concat", "row time", "where", axis=1),
        node("ScatterND", "out where new", "written"),
    ]
    nodes = [
        node("Gather", "shape one", "rows"),
        node("Transpose", "x", "buffer", perm=[1, 0, 2]),
        node("Sub", "steps one", "all_but_one"),
        for_loop(step, "h0 buffer", "h out", "new written", limit="all_but_one"),
    ]
    model = model_of(nodes, "last ys")
    assert only_scan(model).carry_count == 1
    check_model(model, INPUTS, target)


@pytest.mark.parametrize("target", TARGETS)
def test_a_decoder_that_advances_by_what_it_computes(target):
    step = [
        node("Add", "at one", "end"),
        node("Slice", "x at end first", "window"),
        node("Squeeze", "window first", "frame"),
        *cell("frame", "h", "new"),
        node("Reshape", "new flat", "scores"),
        node("ArgMax", "scores", "best"),
        node("Mod", "best two", "skip"),
        node("Add", "end skip", "next"),
        node("Less", "next steps", "inside"),
        node("Squeeze", "inside", "again"),
    ]
    graph = body("i go at h", step, "again next new scores")
    loop = node("Loop", ["", "yes", "first", "h0"], "stop last ys", body=graph)
    check_model(model_of([loop], "stop last ys", flat=[-1], two=np.int64(2)), INPUTS, target)
