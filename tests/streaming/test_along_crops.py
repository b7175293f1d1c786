"""Crops and pads by amounts that are computed from the length, whose signs the ranges do not prove."""

import numpy as np
import pytest

import cellfuse
from cellfuse import ort
from cellfuse.ir import scope
from tests.support.causal import WIDTH, Network, assert_rule, block, whole

HOP = 4


def down_and_up(n, x):
    """Its length is that of `x`, rounded down to whole hops."""
    y = n.op("Conv", x, n.normal(WIDTH, WIDTH, HOP), strides=[HOP])
    return n.op("ConvTranspose", y, n.normal(WIDTH, WIDTH, HOP), strides=[HOP])


def cut(n, x, start, end):
    return n.op("Slice", x, start, end, [2])


def padded(n, x, after):
    return n.op("Pad", x, n.op("Concat", [0] * 5, after, axis=0))


def excess(n, x, y):
    return n.op("Sub", n.length(x), n.length(y))


def padded_to_a_hop_and_cropped(n, x):
    hops = n.op("Add", n.op("Div", n.length(x), [HOP]), [1])
    amount = n.op("Sub", n.op("Mul", hops, [HOP]), n.length(x))
    return cut(n, down_and_up(n, padded(n, x, amount)), [0], n.op("Neg", amount))


def cropped_by_a_negative_pad(n, x):
    y = down_and_up(n, padded(n, x, [HOP - 1]))
    return n.op("Add", padded(n, y, excess(n, x, y)), x)


def cut_to_a_length_that_it_never_exceeds(n, x):
    return cut(n, down_and_up(n, x), [0], n.length(x))


def skip_from_the_end(n, x):
    y = n.op("Conv", x, n.normal(WIDTH, WIDTH, 5))
    return n.op("Add", cut(n, x, n.op("Neg", n.length(y)), [2**62]), y)


CROPS = [
    padded_to_a_hop_and_cropped,
    cropped_by_a_negative_pad,
    cut_to_a_length_that_it_never_exceeds,
    skip_from_the_end,
]


def with_a_conv(crop):
    n = Network()
    return n.model(n.op("Conv", crop(n, "x"), n.normal(WIDTH, WIDTH, 3), pads=[1, 1]))


def noise(length):
    return {"x": np.random.default_rng(length).normal(size=(1, WIDTH, length)).astype("f")}


@pytest.mark.parametrize("crop", CROPS)
def test_a_cropped_stream_ends_at_any_length(crop):
    source = with_a_conv(crop)
    stream = cellfuse.compile(source, "numpy").stream(along="T")
    for feed in map(noise, range(3 * HOP, 4 * HOP + 1)):
        parts = [stream.step(block(feed, at, at + HOP)) for at in (0, HOP)]
        assert_rule([*parts, stream.flush(block(feed, 2 * HOP, None))], stream.delay, whole(source, feed))


def test_a_wrong_guess_makes_no_model_invalid():
    n = Network()
    tail = cut(n, "x", n.op("Sub", n.length("x"), [30]), [2**62])  # 30 steps if the start is not negative
    source = n.model(n.op("Add", tail, n.normal(10)))
    assert_rule([cellfuse.compile(source, "numpy")(noise(20))], {"Add_3_0": 0}, whole(source, noise(20)))


def test_a_session_reports_no_size_that_rests_on_a_guess():
    n = Network()
    source = n.model(cut(n, "x", n.op("Sub", n.length("x"), [30]), [2**62]))
    session = ort.InferenceSession(source.SerializeToString())
    assert session.run(None, noise(20))[0].shape == (1, WIDTH, 10)
    assert not isinstance(session.get_outputs()[0].shape[2], int)


def test_a_stream_that_no_flush_could_end_is_refused(monkeypatch):
    monkeypatch.setattr(scope, "_samples", lambda *_: np.ones(1))  # so that every guess is a yes
    n = Network()
    model = cellfuse.compile(n.model(padded_to_a_hop_and_cropped(n, "x")), "numpy")
    with pytest.raises(cellfuse.UnsupportedError, match="end of its input"):
        model.stream(along="T")


def test_a_start_of_zero_is_not_taken_for_an_empty_slice():
    n = Network()
    source = n.model(cut(n, "x", n.op("Sub", [12], n.length("x")), [2**62]))  # all of 12 steps, 1 of 13
    stream = cellfuse.compile(source, "numpy").stream(along="T")
    assert_rule([stream.flush(noise(13))], stream.delay, whole(source, noise(13)))
    with pytest.raises(cellfuse.InputError, match="cannot end after 12 steps"):
        stream.flush(noise(12))
