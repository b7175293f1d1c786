"""`check` on a model that amplifies the rounding of one sum, so that either side may be exact by luck."""

import numpy as np
import pytest

from cases.comparing import run_onnxruntime
from cellfuse.frontend.onnx import load
from cellfuse.tools.check.matching import TOLERANCE, Matcher
from cellfuse.tools.check.second_opinion import reconsidered
from tests.support import make_model, node
from tests.support.networks import F32

TERMS = 512


@pytest.fixture(scope="module")
def judge():
    """Gives the verdicts on a result that is `error` from float64, before and after the second opinion."""
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((1, TERMS), F32), rng.standard_normal((TERMS, 1), F32)
    nodes = [node("MatMul", "x w", "sum"), node("Sub", "sum level", "rest"), node("Mul", "rest wave", "y")]
    constants = {"w": w, "level": F32(x.astype(float) @ w), "wave": F32(25 * np.sin(np.arange(64)))}
    model = make_model(nodes, {"x": (F32, [1, TERMS])}, {"y": (F32, None)}, constants)
    matcher, theirs = Matcher(load(model), {"x": x}, TOLERANCE, TOLERANCE), run_onnxruntime(model, {"x": x})
    # Whatever this machine's libraries give, the reference has had some rounding and the other side less.
    matcher.exact = {"y": theirs["y"] + 1e-5 * np.sin(np.arange(64))}
    matcher.rounded = {"y": F32(matcher.exact["y"] + 9e-5 * np.sin(np.arange(64)))}

    def verdicts(error):
        ours = {"y": F32(matcher.exact["y"] + error * np.sin(np.arange(64)))}
        first = matcher.compare("y", ours["y"], theirs["y"])
        return first.verdict, reconsidered([first], matcher, ours, theirs, threads=1)[0].verdict

    return verdicts


def test_a_difference_that_onnxruntime_has_from_itself_is_no_alarm(judge):
    assert judge(2e-4) == ("differs", "matches")


@pytest.mark.parametrize("error", [2.5e-3, 1e-2])
def test_a_larger_one_is_not_excused(judge, error):
    assert judge(error) == ("differs", "differs")
