"""What differs in exported code for WebAssembly and 32-bit Arm: pointers, denormals and the C library."""

import re

import numpy as np
import pytest

from cellfuse.codegen import pipeline
from cellfuse.codegen.cpu.emit.module import generate
from cellfuse.errors import BackendError
from cellfuse.ir import ops
from cellfuse.ir.functions import FUNCTIONS
from cellfuse.ir.interpreter import interpret
from cellfuse.model import export
from cellfuse.model.export.platforms import instruction_set
from tests.support import assert_matches, model_case, run_onnxruntime
from tests.support.c_programs import Calls, run_calls, run_graph, tools_for
from tests.support.commands import cellfuse
from tests.support.native import normal, trace

WASM = instruction_set("wasm32", None).machine
both = pytest.mark.parametrize("architecture", ["wasm32", "armv7"])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def results(folder, architecture, function, *arrays):
    return run_graph(folder, architecture, trace(function, arrays)[0], arrays)


@both
def test_every_function_of_float32_and_int64(tmp_path, architecture):
    floats = np.float32([0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-9, 40, -200, np.inf, -np.inf, np.nan])
    integers = np.int64([0, 1, -1, 7, -7, 33, 2**40 + 1, -(2**63)])
    arrays = [grid.ravel() for values in (floats, integers) for grid in np.meshgrid(values, values)]

    def every_function(*values):
        return [
            ops.elementwise(name, *operands[: x.arity])
            for name, x in FUNCTIONS.items()
            for operands in (values[:2], values[2:])
            if operands[0].dtype.kind in x.kinds and x.arity < 3
        ]

    graph, _ = trace(every_function, arrays)
    assert_matches(run_graph(tmp_path, architecture, graph, arrays), interpret(graph, arrays, {}), 1e-6)


def test_huge_angles_and_quotients_need_no_library(tmp_path):
    x, y = np.random.default_rng(0).integers(2**32, size=(2, 200_000), dtype=np.uint32).view(np.float32)
    x[:2] = 16367173 * 2.0**72, 2**24 + 2  # the first is the float32 nearest to a multiple of pi / 2

    def functions(x, y):
        return [ops.elementwise("rem", x, y), *(ops.elementwise(name, x) for name in ("sin", "cos", "tan"))]

    rest, *circular = results(tmp_path, "wasm32", functions, x, y)
    np.testing.assert_array_equal(rest, np.fmod(x, y))
    for actual, truth, bound in zip(circular, (np.sin, np.cos, np.tan), (2e-7, 2e-7, 3e-7), strict=True):
        np.testing.assert_allclose(actual, truth(x.astype(np.float64)), bound)


def test_webassembly_computes_with_denormals(tmp_path):
    def functions(x):
        return [ops.log(x), ops.elementwise("pow", x, x + 0.25), ops.sigmoid(x - 1000)]

    x = np.float32([1e-45, 3e-41, 1.1e-38, 2e-38, 1])
    logarithm, root, vanished = results(tmp_path, "wasm32", functions, x)
    np.testing.assert_allclose(logarithm, np.log(x), 2e-7)
    np.testing.assert_allclose(root, x**0.25, 2e-7)
    assert not vanished.any()


def test_32_bit_arm_flushes_denormals_in_scalar_code_too(tmp_path):
    assert not results(tmp_path, "armv7", lambda x: x * 1e-10, np.float32([1e-30]))[0].any()


def test_the_stack_of_webassembly_does_not_grow_with_the_model():
    def stack_words(layers):
        def chain(x, w):
            for _ in range(layers):
                x = ops.tanh(x @ w)
            return x

        program = pipeline.for_cpu(trace(chain, [normal(8, 8)] * 2)[0], [], WASM).program
        return sum(map(int, re.findall(r"alloca i64, i64 (\d+)", generate(program, WASM)[0].source)))

    assert 0 < stack_words(40) == stack_words(4)


def test_a_failure_of_llvm_is_an_error_and_ends_only_its_own_process():

    unselectable = "define void @f() {\n call void @llvm.x86.sse.sfence()\n ret void\n}"
    with pytest.raises(BackendError, match="LLVM could not make this model's code for wasm32"):
        export._object_code(unselectable, WASM)


@pytest.mark.thorough
@both
@pytest.mark.parametrize("name", ["nnsplit", "turbofan_rul", "b2w_policy"])
def test_real_models_match_onnxruntime(tmp_path, architecture, name):
    tools_for(architecture)
    case = model_case(name)
    pins = [f"--shape={key}={','.join(map(str, x.shape))}" for key, x in case.feed.items()]
    cellfuse("export", case.path, "-o", tmp_path, "--name", "m", "--triple", architecture, *pins)
    expected = run_onnxruntime(case.path, case.feed)
    status, given = run_calls(tmp_path, architecture, Calls("m", [case.feed], [expected]))
    assert status == 0
    assert_matches(given[0], expected)
