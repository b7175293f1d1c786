"""ONNX's own node tests, through `cellfuse.backend`. Each one passes or is refused as unsupported."""

from functools import cache

import numpy as np
import pytest

import cellfuse
from cellfuse import backend
from cellfuse.frontend.onnx.seeding import is_random
from tests.support import node
from tests.support.node_cases import all_cases, as_array

SHARDS = 8
REQUIRED = {"RNN", "GRU", "LSTM", "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss", "CumSum"}

# The expected values of these hold more rounding error than their own tolerance allows: a float32 FFT's
# 2e-7 where the truth is 0, and a softmax summed in float16. Ours must be at least as near to float64.
NOISY = {"test_dft_inverse", "test_dft_inverse_opset19", "test_attention_4d_causal_fp16_expanded"}


def operators(case):
    return {x.op_type for x in case.model.graph.node}


def passes(case, target):
    """False if the case is refused. A wrong answer or any other error fails the test."""
    try:
        prepared = backend.prepare(case.model, target=target)
        for inputs, outputs in case.data_sets:
            inputs = [as_array(x) for x in inputs]
            for position, pair in enumerate(zip(prepared.run(inputs), map(as_array, outputs), strict=True)):
                compare(case, inputs, position, *pair)
    except cellfuse.UnsupportedError:
        return False
    except Exception as error:
        error.add_note(f"in {case.name}")
        raise
    return True


def compare(case, inputs, position, actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if is_random(case.model) and "zero_ratio" not in case.name:  # those expect NumPy's draws
        return
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
        return
    rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol  # as ONNX's runner does
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    if case.name in NOISY:
        truth = backend.PreparedModel(cellfuse.compile(case.model, "numpy", float64=True)).run(inputs)[
            position
        ]
        np.testing.assert_allclose(truth, expected, rtol, 1e-6)
        assert np.abs(actual - truth).max() <= np.abs(expected - truth).max()
    else:
        np.testing.assert_allclose(actual, expected, rtol, case.atol)


@cache
def supported_cases():
    return [case for case in all_cases() if passes(case, "numpy")]


def test_every_case_is_right_or_refused_on_numpy():
    supported = {case.name for case in supported_cases()}
    assert len(supported) >= max(1300, 0.8 * len(all_cases()))
    assert [
        case.name for case in all_cases() if operators(case) & REQUIRED and case.name not in supported
    ] == []


@pytest.mark.thorough
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_supported_case_on_cpu(shard):
    assert all(passes(case, "cpu") for case in supported_cases()[shard::SHARDS])


@cache
def sample():
    """The last case of each operator, which tends to be its most unusual."""
    chosen = {}
    for case in reversed(all_cases()):
        operator, *others = operators(case)
        if not others and "expanded" not in case.name and operator not in chosen and passes(case, "numpy"):
            chosen[operator] = case
    return list(chosen.values())


@pytest.mark.thorough
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("target", ["cuda-emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_case_of_each_operator_on_cuda(target, shard):
    assert all(passes(case, target) for case in sample()[shard::SHARDS])


def test_a_bare_node_runs_and_its_outputs_have_names():
    outputs = backend.run_node(node("TopK", "x k", "values order"), [np.float32([1, 3, 2]), np.int64([2])])
    assert outputs["values"].tolist() == [3, 2]
    assert outputs[1].tolist() == [1, 2]


def test_the_backend_names_a_wrong_device_or_number_of_inputs():
    assert backend.supports_device("CPU")
    assert not backend.supports_device("TPU")
    model = next(case.model for case in all_cases() if case.name == "test_add")
    with pytest.raises(cellfuse.InputError, match="no device 'TPU'"):
        backend.prepare(model, "TPU")
    with pytest.raises(cellfuse.InputError, match=r"one for each of \['x', 'y'\]"):
        backend.run_model(model, [np.zeros((3, 4, 5), np.float32)])
