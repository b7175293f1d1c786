"""`check` on outputs that hold huge values, whose rounding must not excuse a difference in the others."""

from dataclasses import replace

import numpy as np
import pytest

import cellfuse
from cases.comparing import run_onnxruntime
from cellfuse.frontend.onnx import load
from cellfuse.tools.check.matching import Matcher, with_error
from cellfuse.tools.check.report import Comparison
from cellfuse.tools.check.second_opinion import reconsidered
from tests.support import make_model, node
from tests.support.networks import F32, saved, weights

CLASSES = 20
MASKS = {
    "one class": np.arange(CLASSES) == 0,
    "most classes": np.arange(CLASSES) > 1,
    "scattered": np.random.default_rng(0).random((CLASSES, CLASSES)) < 0.5,
}


def scores(offset=0, scale=1, rows=CLASSES):
    nodes = [node("MatMul", "x w", "logits"), node("Add", "logits offset", "y")]
    constants = {"w": F32(weights(64, CLASSES) * scale), "offset": F32(offset)}
    feed = {"x": np.random.default_rng(1).standard_normal((rows, 64), F32)}
    return make_model(nodes, {"x": (F32, [rows, 64])}, {"y": (F32, None)}, constants), feed


@pytest.mark.parametrize("level", [-1e4, -1e6, -1e9, -1e30])
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_a_mask_hides_no_change(tmp_path, mask, level):
    model, feed = scores(mask * level)
    assert cellfuse.check(model, saved(model, tmp_path), inputs=feed, target="numpy").ok
    other = saved(scores(mask * level, scale=1.001)[0], tmp_path)
    assert not cellfuse.check(model, other, inputs=feed, target="numpy").ok


def test_nor_in_an_output_that_is_too_small_for_slices(tmp_path):
    (model, feed), (other, _) = (scores(MASKS["one class"] * -1e9, scale, rows=1) for scale in (1, 1.1))
    assert not cellfuse.check(model, saved(other, tmp_path), inputs=feed, target="numpy").ok


def test_a_large_channel_hides_no_change_in_a_small_one(tmp_path):
    large = np.where(np.arange(CLASSES) == 0, 1, 1e6)
    (model, feed), (other, _) = (scores(offset, large, rows=2000) for offset in (0, 0.1 * (large == 1)))
    assert cellfuse.check(model, inputs=feed).ok
    assert not cellfuse.check(model, saved(other, tmp_path), inputs=feed, target="numpy").ok


@pytest.mark.parametrize("is_rounded", [False, True], ids=["float32", "a precision"])
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_a_mask_hides_no_wrong_result_from_the_second_opinion(mask, is_rounded):
    model, feed = scores(mask * -1e9)
    matcher = Matcher(load(model), feed, *[5e-2 if is_rounded else 1e-4] * 2, is_rounded=is_rounded)
    theirs = run_onnxruntime(model, feed)
    ours = {"y": theirs["y"] + F32(15) * (np.arange(CLASSES) == 1)}
    first = matcher.compare("y", ours["y"], theirs["y"])
    assert first.verdict == "differs"
    doubted = replace(first, is_near_rounding=True)
    assert reconsidered([doubted], matcher, ours, theirs, threads=1)[0].verdict == "differs"


def test_a_mask_does_not_shrink_the_reported_error():
    found = with_error(Comparison("y", "matches", ""), F32([-1e9, 3.03, 4.04]), F32([-1e9, 3, 4]))
    assert found.error == pytest.approx(0.01, rel=1e-4)


def test_a_moderate_mask_widens_no_tolerance_under_a_precision(tmp_path):
    (model, feed), (other, _) = (scores(MASKS["most classes"] * -1e4, scale) for scale in (10, -10))
    assert cellfuse.check(model, inputs=feed, precision="bfloat16").ok
    assert not cellfuse.check(model, saved(other, tmp_path), inputs=feed, precision="bfloat16").ok


@pytest.mark.parametrize("signal", [32767 * np.sin(0.17 * np.arange(4000)), 1013 + weights(4000)])
def test_a_loud_bin_raises_no_alarm_about_the_quiet_ones(signal):
    constants = {"hop": np.int64(256), "window": F32(np.hanning(513)[:512])}
    model = make_model([node("STFT", "x hop window", "y")], {"x": (F32, [1, 4000, 1])}, ["y"], constants)
    assert cellfuse.check(model, inputs={"x": F32(signal).reshape(1, -1, 1)}, target="numpy").ok
