"""`run --stream`."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import numpy as np
import onnx
import pytest

from cases.by_hand import ByHand
from cellfuse.cli import recording
from tests.support import TARGETS, assert_matches, make_model, node
from tests.support.commands import cellfuse
from tests.support.networks import F32, stepping, weights

FRAMES = weights(11, 1, 5, seed=3)
STREAM = ("run", "model.onnx", "--stream", "-i", "x=frames.npy", "-o", "out.npz")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(recording, "PIECE_FRAMES", 4)
    onnx.save(stepping(), "model.onnx")
    np.save("frames.npy", FRAMES)


def assert_as_by_hand(pairs, start=0):
    state = dict.fromkeys(pairs.values(), np.full((1, 8), start, F32))
    with np.load("out.npz") as saved:
        assert_matches(dict(saved), ByHand("model.onnx", {}, state, pairs).run({"x": FRAMES})[0])


@pytest.mark.parametrize("target", TARGETS)
def test_a_recording_equals_onnxruntime_driven_by_hand(target):
    assert not cellfuse(*STREAM, "--target", target).stderr
    assert_as_by_hand({"h_out": "h"})


@pytest.mark.parametrize(
    "frames", [np.asfortranarray(FRAMES), FRAMES.astype(">f4")], ids=["columns", "big-endian"]
)
def test_frames_however_they_were_saved_and_a_starting_state(frames):
    np.save("frames.npy", frames)
    np.save("h.npy", np.full((1, 8), 0.5, F32))
    cellfuse(*STREAM, "-i", "h=h.npy", "--target", "numpy")
    assert_as_by_hand({"h_out": "h"}, 0.5)


def test_ambiguous_state_names_the_flag():
    onnx.save(stepping(["a", "b"]), "model.onnx")
    assert "--state 0=a --state 1=b" in cellfuse(*STREAM, code=2).stderr
    cellfuse(*STREAM, "--state", "0=a", "--state", "1=b", "--target", "numpy")
    assert_as_by_hand({"0": "a", "1": "b"})


@pytest.mark.parametrize(
    ("frames", "message"),
    [(FRAMES[:, 0], "[11, 5]"), (FRAMES.astype(float), "float64"), (np.array([{}] * 9), "Python objects")],
)
def test_bad_frames_are_explained(frames, message):
    np.save("frames.npy", frames, allow_pickle=True)
    assert message in cellfuse(*STREAM, code=2).stderr and not os.path.exists("out.npz")


def test_a_truncated_recording_is_refused_and_an_empty_one_is_not():
    os.truncate("frames.npy", os.path.getsize("frames.npy") - 3)
    assert "damaged" in cellfuse(*STREAM, code=2).stderr
    np.save("frames.npy", FRAMES[:0])
    assert "[0, 1, 2]" in cellfuse(*STREAM).stdout


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's figure for the peak memory")
def test_a_long_recording_shows_progress_on_a_terminal_and_is_never_all_in_memory():
    nodes = [node("ReduceSum", "x", "sum", keepdims=0), node("Add", "sum h", "h_out")]
    onnx.save(make_model(nodes, {"x": (F32, [1 << 14]), "h": (F32, [])}, ["h_out"]), "model.onnx")
    frames = np.lib.format.open_memmap("frames.npy", "w+", F32, (1 << 13, 1 << 14))  # 512 MiB of holes
    frames[-1, 0] = 3
    frames.flush()
    peak = "atexit.register(lambda: print(open('/proc/self/status').read()))"
    program = f"import atexit, cellfuse.cli; {peak}; cellfuse.cli.main()"
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        [sys.executable, "-c", program, *STREAM],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=environment,
        text=True,
    ) as process:
        os.close(terminal)
        shown = b""
        with open(screen, "rb", buffering=0) as reader, suppress(OSError):  # which is how a terminal ends
            while part := reader.read(4096):
                shown += part
        printed = process.stdout.read()
    assert b"8,192 frames" in shown and "float32 [8192] in 0..3" in printed
    assert int(printed.partition("VmHWM:")[2].split()[0]) << 10 < frames.nbytes * 0.75
