"""examples/score_on_ray.py, on a Ray of its own."""

import csv
import importlib.util
import ipaddress
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import numpy as np
import pytest

from cases.comparing import open_onnxruntime
from tests.support import shared_folder
from tests.support.examples import EXAMPLES, TAGGER

psutil, soundfile = map(pytest.importorskip, ["psutil", "soundfile"])
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")


def seconds_of_speech(model, samples):
    session, state, frames = open_onnxruntime(model), np.zeros((2, 1, 128), np.float32), 0
    padded = np.pad(samples, (64, -len(samples) % 512))
    for window in np.lib.stride_tricks.sliding_window_view(padded, 576)[::512]:
        probability, state = session.run(None, {"input": window[None], "state": state, "sr": np.array(16000)})
        frames += probability.item() >= 0.5
    return frames * 512 / 16000


def watch(script):
    """Until the script ends: the commands of its processes, and the addresses of their sockets."""
    commands, listening, addresses, deadline = set(), set(), set(), time.monotonic() + 200
    while script.poll() is None and time.monotonic() < deadline:
        with suppress(psutil.Error):
            for process in [script, *script.children(recursive=True)]:
                commands.add(" ".join(process.cmdline()[:3]))
                for socket in process.net_connections():
                    addresses |= {end.ip for end in (socket.laddr, socket.raddr) if end}
                    listening |= {process.name()} if socket.status == psutil.CONN_LISTEN else set()
        time.sleep(0.05)
    return commands, listening, [ipaddress.ip_address(x.removeprefix("::ffff:")) for x in addresses]


@pytest.mark.thorough
def test_recordings_are_scored_as_onnxruntime_does_and_ray_stays_on_loopback(tmp_path):
    model = shared_folder() / "models" / "silero_vad_v62.onnx"
    speech, rate = soundfile.read(model.with_name("speech.wav"), dtype="float32")
    recordings = {"whole": speech, 'a "long", one': np.tile(speech, 4), "start": speech[:50_000]}
    expected = {name: [len(x) / rate, seconds_of_speech(model, x)] for name, x in recordings.items()}
    recordings |= {"stereo": np.outer(speech, [0, 1]), "empty": speech[:0]}
    expected |= {"stereo": expected["whole"], "empty": [0, 0]}
    for name, samples in recordings.items():
        soundfile.write(tmp_path / name, samples, rate, "FLOAT", format="WAV")
    command = [sys.executable, EXAMPLES / "score_on_ray.py", model, TAGGER, *recordings, "--workers", "2"]
    # Ray leaves logs and a token. The paths of its sockets must be short.
    with tempfile.TemporaryDirectory() as home, open(tmp_path / "errors", "w+") as errors:
        environment = os.environ | {"HOME": home, "RAY_TMPDIR": home}
        script = psutil.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=errors)
        try:
            commands, listening, addresses = watch(script)
        finally:
            with suppress(psutil.NoSuchProcess):
                script.kill()
        _, *rows = csv.reader(script.communicate()[0].decode().splitlines())
    assert "tagger.onnx: cannot read it as audio" in (tmp_path / "errors").read_text()
    assert script.returncode == 1
    assert [row[0] for row in rows] == list(expected)
    np.testing.assert_allclose(np.float64([row[1:] for row in rows]), list(expected.values()), atol=0.006)
    assert {"gcs_server", "raylet"} < listening
    assert all(address.is_loopback for address in addresses), addresses
    assert not any("dashboard.py" in command for command in commands)
