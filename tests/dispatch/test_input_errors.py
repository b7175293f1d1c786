"""Bad inputs and options get an `InputError` that names the cause and the fix, and harm nothing."""

import numpy as np
import pytest

import cellfuse
from cases.cells import cell_case
from tests.support import TARGETS, assert_matches, run_onnxruntime
from tests.support.examples import TAGGER, tagger_feed

GOOD = tagger_feed()


def changed(name, position, value):
    array = GOOD[name].copy()
    array[position] = value
    return GOOD | {name: array}


BAD_FEEDS = {
    "name": (
        {"token": GOOD["tokens"], "lengths": 0, "labels": 0},
        r"no input named 'token'.*'tokens' is the nearest",
    ),
    "extra": (GOOD | {"mask": GOOD["tokens"]}, r"no input named 'mask'"),
    "missing": ({"tokens": GOOD["tokens"]}, r"lacks 'lengths' \(int32 \['batch'\]\), 'labels'"),
    "rank": (GOOD | {"tokens": GOOD["tokens"][0]}, r"'tokens' has the shape \[6\], of rank 1.*rank 2"),
    "dtype": (
        GOOD | {"lengths": np.int64([6, 1, 4])},
        r"'lengths' is int64, but the model takes int32.*astype",
    ),
    "same_width": (GOOD | {"lengths": np.float32([6, 1, 4])}, r"'lengths' is float32"),
    "disagreeing_sizes": (GOOD | {"lengths": np.int32([6, 1])}, r"'encoder'.*'lengths' \[2\]"),
    "long": (changed("lengths", 1, 7), r"GRU node 'encoder'.* is 7, outside 0\.\.6"),
    "negative": (changed("lengths", 2, -1), r"GRU node 'encoder'.* is -1, outside 0\.\.6"),
    "index": (changed("tokens", (2, 3), 50), r"Gather node 'embed'.* is 50, outside -50\.\.49"),
    "huge_index": (changed("tokens", (0, 0), 2**32 + 1), r"Gather node 'embed'.* is 4294967297"),
    "label": (changed("labels", (0, 5), 7), r"node 'loss'.* is 7, outside 0\.\.6"),
    "negative_label": (changed("labels", (1, 0), -1), r"node 'loss'.* is -1, outside 0\.\.6"),
    "fraction": (GOOD | {"lengths": [6, 1.5, 4]}, r"'lengths' holds 1\.5, which is no int32"),
    "overflow": (GOOD | {"lengths": [6, 2**32 + 1, 4]}, r"'lengths' holds 4294967297"),
    "ragged_list": (GOOD | {"tokens": [[1, 2], [3]]}, r"'tokens' is not a regular nest"),
    "text": (GOOD | {"tokens": "hello"}, r"'tokens' is a str"),
    "none": (GOOD | {"tokens": None}, r"'tokens' is a NoneType"),
    "not_a_dict": (list(GOOD.values()), r"the feed is a list"),
}


@pytest.mark.parametrize("target", TARGETS)
def test_bad_feeds_are_explained_and_the_model_works_afterwards(target):
    model, expected = cellfuse.compile(TAGGER, target=target), run_onnxruntime(TAGGER, GOOD)
    for _ in range(2):  # the second time, the quick path for a repeated call sees each first
        for feed, message in BAD_FEEDS.values():
            with pytest.raises(cellfuse.InputError, match=message) as caught:
                model.run(None, feed)
            assert "Fix: " in str(caught.value)
            assert_matches(model(GOOD), expected)


@pytest.mark.parametrize("target", TARGETS)
def test_a_wrong_size_names_the_input_and_the_axis(target):
    case = cell_case("RNN", optional=())
    model = cellfuse.compile(case.model, target=target)
    with pytest.raises(cellfuse.InputError, match=r"'X' has the shape \[6, 4, 3\].*axis 2 the size 5"):
        model(X=case.feed["X"][..., :3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "gpu"}, "no target 'gpu'.*cuda"),
        ({"threads": 0}, "threads is 0"),
        ({"float64": True}, "target='numpy'"),
        ({"shapes": {"token": (1, 2)}}, "no input named 'token'"),
        ({"shapes": {"btach": 1}}, "no dynamic axis named 'btach'.*'batch'"),
        ({"shapes": {"tokens": (1, 2, 3)}}, "rank 3"),
        ({"shapes": {"tokens": (1, -2)}}, "the size -2"),
        ({"shapes": {"tokens": 4}}, "a size for each"),
        ({"shapes": {"tokens": (2, 5), "lengths": (3,)}}, "'encoder'"),
        ({"constants": {"length": [1]}}, "no input named 'length'"),
        ({"constants": {"lengths": [[1]]}}, "rank 2"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(cellfuse.InputError, match=message):
        cellfuse.compile(TAGGER, **options)


@pytest.mark.parametrize(
    ("names", "message"), [(["los"], "no output named 'los'"), ("loss", "a list of names")]
)
def test_bad_output_names(names, message):
    with pytest.raises(cellfuse.InputError, match=message):
        cellfuse.compile(TAGGER, target="numpy").run(names, GOOD)


@pytest.mark.parametrize(
    ("target", "places", "message"),
    [
        ("auto", {"tokens": 0}, "'tokens' on GPU 0; 'labels' on the host"),
        ("auto", {"tokens": 0, "labels": 1}, "'tokens' on GPU 0; 'labels' on GPU 1"),
        ("cpu", {"tokens": 0, "labels": 0}, "'tokens' is on a GPU, but the model was compiled for 'cpu'"),
    ],
)
def test_arrays_in_the_wrong_place(target, places, message, stand_in):
    feed = dict(GOOD)
    for name, gpu in places.items():
        with stand_in.cuda.Device(gpu):
            feed[name] = stand_in.asarray(GOOD[name])
    with pytest.raises(cellfuse.InputError, match=message):
        cellfuse.compile(TAGGER, target=target)(feed)
