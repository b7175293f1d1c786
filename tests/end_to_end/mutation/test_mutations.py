"""A short run of the mutations. `python -m tests.end_to_end.mutation` makes longer ones."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cellfuse
from tests.support import assert_matches, make_model, node, single_node_model

X = np.float32([[1, 2]])


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_mutated_models_end_in_a_result_or_a_clear_error():
    command = [sys.executable, "-m", "tests.end_to_end.mutation", "--count", "150", "--seconds", "600"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert sum(outcomes.values()) == 150 and {"result", "ModelError", "UnsupportedError"} <= outcomes.keys()


def test_an_input_that_is_declared_huge():
    with pytest.raises(cellfuse.UnsupportedError, match="input 'x' of type"):
        cellfuse.compile(single_node_model("Relu", {"x": (np.float32, [2**40, 2**40])}))


def test_a_name_that_is_not_utf8_at_an_operator_that_is_expanded():
    nodes = [node("Neg", "x", "QQ"), node("Attention", "QQ QQ QQ", "y")]
    x = X.reshape(1, 1, 1, 2)
    data = make_model(nodes, {"x": x}, {"y": x}, opset=23).SerializeToString().replace(b"QQ", b"\xff\xfe")
    assert_matches(cellfuse.compile(data, "numpy")(x=x)["y"], -x)


def test_an_untyped_output_whose_type_cannot_be_inferred():
    model = make_model([node("Add", "x w", "y")], {"x": X, "w": X}, ["y"], {"w": [1, 2]})
    with pytest.raises(cellfuse.ModelError, match="none can be inferred"):
        cellfuse.compile(model)


@pytest.mark.parametrize(
    ("raised", "seen"), [(KeyError, cellfuse.InternalError), (MemoryError, cellfuse.BackendError)]
)
def test_a_failure_of_the_compiler_is_a_cellfuse_error(monkeypatch, raised, seen):
    def fail(*arguments):
        raise raised

    monkeypatch.setattr("cellfuse.ir.passes.optimise", fail)
    with pytest.raises(seen):
        cellfuse.compile(single_node_model("Neg", {"x": X}), "cpu")(x=X)


def test_a_flag_that_engines_read_differently_is_refused():
    with pytest.raises(cellfuse.ModelError, match="keepdims is 2, but must be one of 0, 1"):
        cellfuse.compile(single_node_model("ReduceMax", {"x": X}, keepdims=2))


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "shrink", [node("Reshape", "x wide", "rows"), node("Slice", "x far end", "rows")], ids=["split", "crop"]
)
def test_code_for_an_axis_that_is_empty_at_typical_sizes(target, shrink):
    weights = {"wide": [-1, 65536], "far": [1000], "end": [2**62]}
    nodes = [shrink, node("Softmax", "rows", "y")]
    model = make_model(nodes, {"x": (np.float32, ["n", 4])}, {"y": (np.float32, None)}, weights)
    assert all(cellfuse.compile(model).sources(target).values())
