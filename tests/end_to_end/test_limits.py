"""Every stated limit has a clear refusal, and what lies within them compiles in time that grows evenly."""

import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import cellfuse
from cellfuse import InputError, UnsupportedError, limits
from cellfuse.model.saving.contents import compiled_sources
from tests.support import (
    COMPILED_TARGETS,
    TARGETS,
    assert_matches,
    commands,
    make_model,
    node,
    run_onnxruntime,
)

X = np.arange(60, dtype=np.float32).reshape(6, 10)
ONE, TRUE = np.ones((1, 1, 1), np.float32), np.array(True)


def model(nodes, x=X, **weights):
    return make_model(nodes, {"x": x}, {"y": (np.float32, None)}, weights, opset=18)


def chain(length, link, x=X, **weights):
    """`link(source, result, number)` gives some nodes."""
    names = ["x", *(f"v{n}" for n in range(1, length)), "y"]
    return model([made for n in range(length) for made in link(names[n], names[n + 1], n)], x, **weights)


def loop(source, result, nodes, trips="trips"):
    """Its body makes RESULT_new from RESULT_old."""
    inputs = {f"{result}_step": np.array(0), f"{result}_going": TRUE, f"{result}_old": (np.float32, None)}
    outputs = {f"{result}_going": TRUE, f"{result}_new": (np.float32, None)}
    return node("Loop", [trips, "", source], [result], body=make_model(nodes, inputs, outputs).graph)


def growing_loop(source, result, *before):
    grown = node(
        "Concat", ["x", before[-1].output[0] if before else f"{result}_old"], [f"{result}_new"], axis=0
    )
    return loop(source, result, [*before, grown])


def nested_functions(depth, calls, last="Neg"):
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
    whole = model([node("F0", "x", "y", domain="local")])
    for level in range(depth):
        called = f"F{level + 1}" if level + 1 < depth else last
        domain = "local" if called[0] == "F" else ""
        nodes = [node(called, f"t{n}", f"t{n + 1}", domain=domain) for n in range(calls)]
        whole.functions.append(
            helper.make_function("local", f"F{level}", ["t0"], [f"t{calls}"], nodes, opsets)
        )
    return whole


def sparse_weights(count, size):
    whole = model([node("Neg", "x", "y")])
    for n in range(count):
        parts = numpy_helper.from_array(np.float32([1]), f"s{n}"), numpy_helper.from_array(np.int64([1]))
        whole.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [size]))
    return whole


def tangled_sizes(times):
    nodes = [node("Shape", "x", "s0")]
    for n in range(times):
        nodes += [node("Div", f"s{n} three", f"part{n}"), node("Add", f"s{n} part{n}", f"sum{n}")]
        nodes += [node("Div", f"sum{n} three", f"s{n + 1}")]
    return model([*nodes, node("Cast", f"s{times}", "y", to=1)], (np.float32, ["n"]), three=[3])


PAST_A_LIMIT = {
    "200,000 nodes": lambda: nested_functions(25, 2),
    "nesting of subgraphs and functions": lambda: nested_functions(40, 1),
    "no function may call itself": lambda: nested_functions(1, 1, last="F0"),
    "250,000 nodes": lambda: model(
        [growing_loop("x", "y", growing_loop("y_old", "inner"))], trips=limits.MAX_UNROLLED_STEPS // 2
    ),
    "number of steps to unroll": lambda: model([growing_loop("x", "y")], trips=10**5),
    "1,000,000,000 steps": lambda: model([loop("x", "y", [node("Neg", "y_old", "y_new")])], trips=10**9),
    "loops around it": lambda: model(
        [loop("x", "y", [loop("y_old", "z", [node("Neg", "z_old", "z_new")]), node("Neg", "z", "y_new")])],
        trips=10**6,
    ),
    "4,096 tensors": lambda: model(
        [
            node("SplitToSequence", "x", "all"),
            node("SequenceErase", "all at", "rest"),
            node("SequenceAt", "rest at", "y"),
        ],
        np.ones(5000, np.float32),
        at=7,
    ),
    "sizes computed from data": lambda: chain(
        70, lambda a, b, n: [node("NonZero", a, f"{b}i"), node("Cast", f"{b}i", b, to=1)]
    ),
    "2,147,483,647 elements": lambda: model([node("ConstantOfShape", "shape", "y")], shape=[2**30, 2**30]),
    "32 axes": lambda: model([node("Reshape", "x shape", "y")], shape=[1] * 32 + [60]),
    "with 62 in its inputs and weights": lambda: model([node("Tile", "x times", "y")], times=[5000, 5000]),
    "elements for a model": lambda: chain(40, lambda a, b, n: [node("Concat", [a, a], b, axis=0)]),
    "sparse tensors": lambda: sparse_weights(8, 1 << 25),
    "outside the input": lambda: model(
        [node("MaxPool", "x", "y", kernel_shape=[2**30], pads=[2**29] * 2)], ONE
    ),
    "drop its second output": lambda: model(
        [node("MaxPool", "x", "y where", kernel_shape=[2000])], np.ones((1, 1, 2000), np.float32)
    ),
    "formula for a size": lambda: tangled_sizes(60),
}


@pytest.mark.parametrize("message", PAST_A_LIMIT)
def test_a_model_past_a_limit_is_refused_with_little_memory(message):
    source = PAST_A_LIMIT[message]()
    cellfuse.compile(model([node("Neg", "x", "y")]))  # imports the frontend
    tracemalloc.start()
    try:
        with pytest.raises(UnsupportedError, match=message) as raised:
            compiled = cellfuse.compile(source, "numpy")
            compiled(x=np.ones(compiled.get_inputs()[0].shape, np.float32))
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
    assert re.search("exceeds the limit of .* Fix: ", str(raised.value))


def test_loops_that_are_read_again_at_every_level_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TRACES", 100)
    nest = growing_loop("a19_old", "a20")
    for level in reversed(range(20)):
        nest = growing_loop(f"a{level - 1}_old" if level else "x", f"a{level}", nest)
    with pytest.raises(UnsupportedError, match="its body must be read exceeds the limit of 100"):
        cellfuse.compile(model([nest, node("Neg", "a0", "y")], trips=2))


def test_json_calls_a_refusal_by_its_public_name(tmp_path):
    onnx.save(PAST_A_LIMIT["32 axes"](), tmp_path / "m.onnx")
    printed = commands.cellfuse("run", tmp_path / "m.onnx", "--random", "--json", code=4).stdout
    assert json.loads(printed)["error"] == "UnsupportedError"


def test_many_large_constants_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FOLDED_BYTES", 1 << 22)
    negations = [node("Neg", f"n{n}", f"n{n + 1}") for n in range(100)]
    nodes = [node("Tile", "w times", "n0"), *negations, node("ReduceSum", "n100", "y")]
    with pytest.raises(
        UnsupportedError, match="constants that the model computes exceeds the limit of 4 MiB"
    ):
        cellfuse.compile(model(nodes, w=X, times=[32, 32]))


def test_a_large_tensor_is_taken_where_the_inputs_account_for_it():
    x = np.ones((1, 40_000), np.float32)
    pairs = model([node("Transpose", "x", "t"), node("Sub", "x t", "d"), node("ReduceMax", "d", "y")], x)
    assert cellfuse.compile(pairs, "cpu").memory({"x": x}).output_bytes == 4


@pytest.mark.parametrize("target", TARGETS)
def test_a_loop_that_never_ends_is_stopped(monkeypatch, target):
    monkeypatch.setattr(limits, "MAX_LOOP_STEPS", 20)
    nodes = [node("Sub", "old one", "new"), node("Cast", "new", "again", to=9)]
    scalar = np.float32(0)
    body = make_model(
        nodes, {"step": np.array(0), "going": TRUE, "old": scalar}, {"again": TRUE, "new": scalar}
    )
    counting = model(
        [node("Loop", ["", "true", "x"], "y", body=body.graph)], scalar, true=TRUE, one=np.float32(1)
    )
    compiled = cellfuse.compile(counting, target)
    with pytest.raises(InputError, match=r"number of steps is 21, outside 0\.\.20"):
        compiled(x=0.5)
    assert compiled(x=20)["y"] == 0


def _shuffle(source, result, number):
    return [node("Transpose", source, f"{result}t"), node("Reshape", f"{result}t shape{number % 3}", result)]


SHAPES = {"shape0": [4, 15], "shape1": [6, 10], "shape2": [12, 5]}
TANGLES = {
    "reshaped transposes": lambda: chain(40, _shuffle, **SHAPES),
    "after a kernel": lambda: chain(
        30, lambda a, b, n: _shuffle(a, b, n) if n else [node("Neg", a, b)], **SHAPES
    ),
    "in a loop": lambda: model(
        [
            loop(
                "x",
                "y",
                [
                    *(x for n in range(14) for x in _shuffle(f"u{n}" if n else "y_old", f"u{n + 1}", n)),
                    node("Neg", "u14", "y_new"),
                ],
            )
        ],
        trips=3,
        **SHAPES,
    ),
    "between concats": lambda: chain(
        20,
        lambda a, b, n: [node("Concat", [a, "x"], f"{b}c", axis=0), *_shuffle(f"{b}c", b, 0)],
        shape0=[-1, 10],
    ),
    "doubling concats": lambda: chain(14, lambda a, b, n: [node("Concat", [a, a], b, axis=n % 2)]),
}


@pytest.mark.parametrize("target", COMPILED_TARGETS)
@pytest.mark.parametrize("name", TANGLES)
def test_long_chains_of_views_make_little_code(name, target):
    compiled = cellfuse.compile(source := TANGLES[name](), target)
    assert_matches(compiled(x=X), run_onnxruntime(source, {"x": X}))
    assert sum(map(len, compiled_sources(compiled.dispatcher, [target], strict=True).values())) < 1 << 20


def test_the_manual_states_every_limit():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text(encoding="utf-8")
    stated = {name: value for name, value in vars(limits).items() if name.isupper()}
    stated["MAX_FOLDED_BYTES"] >>= 20
    assert [
        name for name, value in stated.items() if not re.search(rf"(?<![\d,]){value:,}(?!,?\d)", page)
    ] == []
