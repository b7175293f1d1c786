"""Third-party models, after onnxruntime has optimised them or quantised them statically."""

import shutil

import numpy as np
import pytest

import cellfuse
from cases.comparing import run_onnxruntime
from cases.real_models import EXPORTS, MODELS, export_case, model_case
from cases.rewritten import rewritten


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::RuntimeWarning:onnxruntime")
@pytest.mark.parametrize("rewrite", ["extended", "QOperator", "QDQ"])
@pytest.mark.parametrize("name", MODELS + [x for x in EXPORTS if not x.startswith("invalid")])
def test_a_rewritten_model_matches_onnxruntime(name, rewrite, tmp_path):
    case = model_case(name) if name in MODELS else export_case(name)
    source = shutil.copyfile(case.path, tmp_path / "model.onnx")  # the quantiser writes beside it
    try:
        path = rewritten(source, [case.feed], rewrite, tmp_path)
        expected = run_onnxruntime(path, case.feed)
    except Exception as error:  # onnxruntime's exceptions share no other base
        pytest.skip(f"onnxruntime cannot make or run it: {error}")
    actual = cellfuse.compile(path, "cpu")(case.feed)
    assert [(x.dtype, x.shape) for x in actual.values()] == [(x.dtype, x.shape) for x in expected.values()]
    if not all(np.allclose(actual[x], expected[x], 1e-4, 1e-4, equal_nan=True) for x in expected):
        cellfuse.check(path, inputs=case.feed, threads=1).raise_for_failure()  # a level may have flipped
