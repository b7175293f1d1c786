"""Published models and framework exports, on every target."""

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

import cellfuse
from cases.comparing import open_onnxruntime
from cases.real_models import speech_marks
from tests.support import (
    EXPORTS,
    MODELS,
    TARGETS,
    assert_matches,
    export_case,
    model_case,
    run_onnxruntime,
    shared_folder,
)

every_target = pytest.mark.parametrize("target", TARGETS)

# Sizes for the dynamic axes. The first are short enough for the emulator.
SIZES = {
    "silero_vad_v62": [{"batch": 1}, {"batch": 3}, {"batch": 6}],
    "silero_vad_v63": [{"batch": 1}, {"batch": 3}, {"batch": 6}],
    "silero_vad_seq": [{"sequence_length": n} for n in (6, 3, 11)],
    "dfn3_enc": [{"S": n} for n in (5, 3, 8)],
    "dfn3_erb_dec": [{"S": n} for n in (5, 3, 8)],
    "aecmos": [{"batch_size": b, "frames": n} for b, n in [(1, 17), (1, 35), (2, 16), (1, 20)]],
    "pyannote_seg3": [{"batch_size": b, "num_samples": n} for b, n in [(1, 2200), (2, 1700), (3, 1500)]],
    "tashkeel": [{"batch": b, "seq": n} for b, n in [(1, 9), (3, 6), (2, 13)]],
    "nnsplit": [{"batch": b, "length": n} for b, n in [(2, 9), (3, 6), (1, 14)]],
    "turbofan_rul": [{"unk__130": n} for n in (1, 3, 6)],
}


def resized_feed(name, session, sizes, seed=0):
    usual = model_case(name).feed
    shapes = {
        x.name: [sizes.get(axis, size) for axis, size in zip(x.shape, usual[x.name].shape, strict=True)]
        for x in session.get_inputs()
    }
    if "state" in shapes:  # Silero leaves its axes unnamed
        shapes["input"][0] = shapes["state"][1] = sizes["batch"]
    feed = model_case(name, seed, shapes).feed
    if "input_lengths" in feed:
        feed["input_lengths"] = sizes["seq"] - np.arange(sizes["batch"])[::-1] * 2
    return feed


def assert_same_outcome(model, session, feed):
    """Gives whether onnxruntime takes the feed. If it does not, neither may we."""
    try:
        expected = run_onnxruntime(session, feed)
    except (Fail, InvalidArgument, RuntimeException):
        with pytest.raises(cellfuse.InputError, match=r"node .*Fix:"):
            model(feed)
        return False
    assert_matches(model(feed), expected)
    return True


@every_target
@pytest.mark.parametrize("name", MODELS)
def test_model_as_its_users_call_it(target, name):
    case = model_case(name)
    model, session = cellfuse.compile(case.path, target=target), open_onnxruntime(case.path)
    if case.kind == "sequence":
        short = target == "cuda-emulated" and name in SIZES
        assert assert_same_outcome(
            model, session, resized_feed(name, session, SIZES[name][0]) if short else case.feed
        )
        return
    our_state, their_state = {}, {}
    for frame in range(20):
        feed = model_case(name, seed=frame).feed
        ours, theirs = model(feed | our_state), run_onnxruntime(session, feed | their_state)
        assert_matches(ours, theirs)
        our_state, their_state = ({i: side[o] for o, i in case.state.items()} for side in (ours, theirs))
    assert model.compilations == 1


@pytest.mark.thorough
@every_target
@pytest.mark.parametrize("name", SIZES)
def test_model_at_other_sizes(target, name):
    path = model_case(name).path
    model, session = cellfuse.compile(path, target=target), open_onnxruntime(path)
    taken = [assert_same_outcome(model, session, resized_feed(name, session, sizes)) for sizes in SIZES[name]]
    assert sum(taken) >= 3
    assert model.compilations <= 3


@pytest.mark.thorough
@every_target
@pytest.mark.parametrize("name", EXPORTS)
def test_export_matches_its_framework_and_takes_other_sizes(target, name):
    case = export_case(name)
    model, session = cellfuse.compile(case.path, target=target), open_onnxruntime(case.path)
    assert_matches(model(case.feed), case.expected)
    rng = np.random.default_rng(0)
    for batch, steps in [(5, 9), (2, 4), (4, 7)]:
        feed = {}
        for declared in session.get_inputs():
            array = case.feed[declared.name]
            for axis, label in enumerate(declared.shape):
                if not isinstance(label, int):  # every export was saved with 7 steps
                    size = steps if array.shape[axis] == 7 else batch
                    array = np.take(array, rng.integers(array.shape[axis], size=size), axis)
            feed[declared.name] = array
        if "lengths" in feed:
            feed["lengths"] = np.minimum(feed["lengths"], steps)
            feed["lengths"][-1] = steps
        assert_same_outcome(model, session, feed)


@every_target
@pytest.mark.parametrize("name", ["silero_vad_v62", "silero_vad_v63"])
def test_silero_at_both_rates_from_one_model(target, name):
    case = model_case(name)
    model, session = cellfuse.compile(case.path, target=target), open_onnxruntime(case.path)
    for seed, (rate, samples) in enumerate([(16000, 576), (8000, 288)] * 3):
        feed = model_case(name, seed, {"input": [1, samples]}).feed | {"sr": np.array(rate)}
        assert assert_same_outcome(model, session, feed)
    assert model.compilations == 2


@pytest.mark.thorough
@every_target
def test_silero_marks_the_same_speech_as_onnxruntime(target):
    path = model_case("silero_vad_v62").path
    ours = speech_marks(cellfuse.compile(path, target=target))
    assert ours == speech_marks(open_onnxruntime(path))
    assert (sum(ours), len(ours)) == (233, 343)


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "int8"])
def test_silero_marks_the_same_speech_at_every_precision(precision):
    path = model_case("silero_vad_v62").path
    ours = speech_marks(cellfuse.compile(path, "cpu", precision=precision))
    assert np.not_equal(ours, speech_marks(open_onnxruntime(path))).mean() <= 0.01


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["tashkeel", "nnsplit", "keras_gru_reset_after_export"])
def test_two_hundred_sizes_cost_three_compilations_at_most(name):
    path = model_case(name).path if name in MODELS else export_case(name).path
    model, session = cellfuse.compile(path, target="cpu"), open_onnxruntime(path)
    pairs = [(batch, steps) for batch in range(1, 6) for steps in range(1, 41)]
    for number, position in enumerate(np.random.default_rng(0).permutation(200)):
        batch, steps = pairs[position]
        if name in MODELS:
            feed = resized_feed(name, session, {"batch": batch, "seq": steps, "length": steps}, number)
        else:
            feed = {"x": np.random.default_rng(number).random((batch, steps, 16), np.float32)}
        if "input_lengths" in feed:
            feed["input_lengths"] = feed["input_lengths"].clip(min=1)
        outputs = model(feed)
        if number % 10 == 0:
            assert_matches(outputs, run_onnxruntime(session, feed))
    assert model.compilations <= 3


def test_an_invalid_export_is_refused_at_compile_time():
    with pytest.raises(cellfuse.ModelError, match=r"LSTM node .*Fix:"):
        cellfuse.compile(shared_folder() / "exports" / "invalid_torch_lstm_proj_dynamo.onnx")
