"""Third-party models, after onnxruntime has optimised them or quantised them statically."""

import shutil

import pytest

import cellfuse
from cases.comparing import assert_matches, run_onnxruntime
from cases.real_models import EXPORTS, MODELS, export_case, model_case
from cases.rewritten import rewritten
from cellfuse.tools.check import Comparison
from cellfuse.tools.check.matching import TOLERANCE, Matcher
from cellfuse.tools.check.second_opinion import reconsidered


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
    model = cellfuse.compile(path, "cpu")
    actual, matcher = model(case.feed), Matcher(model.file.onnx, case.feed, TOLERANCE, TOLERANCE)
    if rewrite == "extended":
        assert_matches(actual, expected, exact=lambda: matcher.exact)
        return
    assert [(x.dtype, x.shape) for x in actual.values()] == [(x.dtype, x.shape) for x in expected.values()]
    # Where a value has rounded to another level, onnxruntime must differ from itself about as much.
    flipped = [
        Comparison(x, "differs", "", 0)
        for x in expected
        if not matcher.agreeing(actual[x], expected[x]).all()
    ]
    assert all(x.ok for x in reconsidered(flipped, matcher, actual, expected, threads=1))
