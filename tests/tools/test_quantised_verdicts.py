"""`check` on a quantised cell, for which onnxruntime's own results vary."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import cellfuse
from cases.comparing import run_onnxruntime
from cases.rewritten import rewritten
from cellfuse.frontend.onnx import load
from cellfuse.frontend.operators import quantised
from cellfuse.tools.check import Comparison
from cellfuse.tools.check.matching import Matcher
from cellfuse.tools.check.second_opinion import reconsidered
from tests.support import make_model, node
from tests.support.networks import F32, saved

HIDDEN = 48


@pytest.fixture(scope="module")
def bilstm(tmp_path_factory):
    """Its weights are large enough for one level to show in the outputs."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("bilstm")
    sizes = {"w": (2, 4 * HIDDEN, 16), "r": (2, 4 * HIDDEN, HIDDEN), "out": (HIDDEN, 8)}
    constants = {
        name: rng.standard_normal(x, F32) * F32(2 if name == "out" else 0.3) for name, x in sizes.items()
    }
    nodes = [
        node("LSTM", "x w r", "states", name="cell", hidden_size=HIDDEN, direction="bidirectional"),
        node("MatMul", "states out", "y"),
    ]
    model = make_model(nodes, {"x": (F32, [60, 8, 16])}, {"y": (F32, None)}, constants)
    return rewritten(saved(model, folder), [], "dynamic", folder)


@pytest.mark.parametrize(("threads", "seed"), [(2, 0), (1, 1)])
def test_what_onnxruntime_does_not_repeat_itself_is_no_alarm(bilstm, threads, seed):
    report = cellfuse.check(bilstm, threads=threads, seed=seed)
    assert report.ok, str(report)
    assert threads == 1 or "onnxruntime" in report.comparisons[0].summary


def test_a_damaged_copy_is_not_excused(bilstm, tmp_path):
    copy = onnx.load(bilstm)
    (scale,) = (x for x in copy.graph.initializer if x.name == "r_scale")
    scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) * F32(1.02), scale.name))
    assert cellfuse.check(bilstm, saved(copy, tmp_path), threads=2).first_difference.node == "cell_quant"


def test_a_fault_in_cellfuse_is_not_excused(bilstm, monkeypatch):
    product = quantised._quantised_product
    monkeypatch.setattr(quantised, "_quantised_product", lambda *operands: product(*operands) * 1.1)
    assert not cellfuse.check(bilstm, threads=2).ok


@pytest.mark.parametrize(("part", "shift"), [(np.s_[0], 0.3), (np.s_[..., 0], 0.3), (np.s_[:], 0.05)])
def test_a_shifted_step_or_channel_is_not_excused(bilstm, part, shift):
    feed = {"x": np.random.default_rng(1).uniform(-1, 1, (60, 8, 16)).astype(F32)}
    matcher, theirs = Matcher(load(bilstm), feed, 0.02, 0.02), run_onnxruntime(bilstm, feed)
    ours = {"y": theirs["y"].copy()}
    ours["y"][part] += shift
    assert not reconsidered([Comparison("y", "differs", "", shift)], matcher, ours, theirs, threads=1)[0].ok
