"""The scripts in examples/."""

import runpy
import sys

import numpy as np
import onnx
import pytest

from tests.support import shared_folder
from tests.support.examples import EXAMPLES, TAGGER

soundfile, soxr = map(pytest.importorskip, ["soundfile", "soxr"])


@pytest.fixture
def script(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def segments(script):
    def run(recording):
        printed = script("speech_segments.py", shared_folder() / "models" / "silero_vad_v62.onnx", recording)
        return np.array([line.split() for line in printed.splitlines()], float)

    return run


def test_the_example_model_is_what_its_script_makes(script, tmp_path):
    script("make_tagger.py", tmp_path / "tagger.onnx")
    assert onnx.load(tmp_path / "tagger.onnx") == onnx.load(TAGGER)


@pytest.mark.parametrize(
    ("rate", "gains", "subtype", "container"),
    [(44100, [1, -1], "PCM_24", "WAVEX"), (48000, [0, 1], "FLOAT", "WAV"), (16000, [1], "PCM_32", "RF64")],
)
def test_speech_is_found_however_it_was_saved(segments, tmp_path, rate, gains, subtype, container):
    original = shared_folder() / "models" / "speech.wav"
    expected = segments(original)
    assert 7 < np.diff(expected).sum() < 8.5
    samples = soxr.resample(soundfile.read(original)[0], 16000, rate)
    soundfile.write(tmp_path / "copy.wav", np.outer(samples, gains), rate, subtype, format=container)
    np.testing.assert_allclose(segments(tmp_path / "copy.wav"), expected, atol=0.07)


def test_an_empty_recording_has_no_speech_and_a_stray_file_is_explained(segments, tmp_path):
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 22050)
    assert segments(tmp_path / "empty.wav").size == 0
    with pytest.raises(SystemExit, match=r"cannot read .* as audio"):
        segments(TAGGER)
