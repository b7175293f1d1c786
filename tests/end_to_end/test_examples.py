"""The programs in examples/."""

import platform
import runpy
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.support import shared_folder
from tests.support.browser import opened
from tests.support.c_programs import build, build_script, tools_for
from tests.support.commands import cellfuse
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


def test_a_cell_that_was_trained_with_ctc_is_written_checked_and_streamed(script, tmp_path):
    pytest.importorskip("onnxruntime")
    *_, said, heard = script("train_transcriber.py", tmp_path / "cell.onnx").splitlines()
    assert len(said.split()) == 17 and said.split()[1:] == heard.split()[1:]
    assert [x.op_type for x in onnx.load(tmp_path / "cell.onnx").graph.node].count("Scan") == 1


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


def export_silero(folder, architecture):
    tools_for(architecture)
    model, pins = (
        shared_folder() / "models" / "silero_vad_v62.onnx",
        ["--shape", "input=1,576", "-i", "sr=16000"],
    )
    cellfuse("export", model, "-o", folder, "--name", "vad", "--stream", "--triple", architecture, *pins)


def test_the_detector_in_c_finds_the_same_speech(segments, tmp_path):
    export_silero(tmp_path, platform.machine())
    recording = shared_folder() / "models" / "speech.wav"
    command = build(tmp_path, (EXAMPLES / "speech_detector.c").read_text(), platform.machine())
    printed = subprocess.check_output(command, input=soundfile.read(recording, dtype="int16")[0].tobytes())
    times = np.array(printed.split()[::2], float).reshape(-1, 2)
    np.testing.assert_allclose(times, segments(recording), atol=0.032)  # it rounds the end up to a frame


@pytest.mark.thorough
def test_the_page_finds_the_same_speech_and_explains_stray_files(segments, tmp_path):
    export_silero(tmp_path, "wasm32")
    build_script(tmp_path, "")
    recording = shutil.copy(shared_folder() / "models" / "speech.wav", tmp_path / "<img src=x>.wav")
    samples = soxr.resample(soundfile.read(recording)[0], 16000, 44100)
    soundfile.write(tmp_path / "stereo.wav", np.outer(samples, [1, -1]), 44100, "PCM_24")
    with opened(EXAMPLES / "speech_page.html", tmp_path / "profile") as page:

        def status_after(input_id, path):
            page.pick(input_id, path)
            page.wait_until(f"element('status').textContent.includes('{path.name}')")
            return page.evaluate("element('status').textContent")

        page.pick("model", tmp_path / "main.wasm")
        for path, tolerance in ((recording, 0), (tmp_path / "stereo.wav", 0.07)):
            assert status_after("recording", path) == f"{path.name} has speech at these times:"
            found = page.evaluate(
                "[...element('segments').children].map(x => x.textContent.match(/[0-9.]+/g))"
            )
            np.testing.assert_allclose(np.array(found, float), segments(recording), atol=tolerance)
        assert "cannot read tagger.onnx as audio" in status_after("recording", TAGGER)
        assert "is not the model" in status_after("model", tmp_path / "vad.h")
        assert page.evaluate("element('segments').children.length") == 0
        assert page.requests == [(EXAMPLES / "speech_page.html").as_uri()]
