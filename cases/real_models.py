"""Third-party models, found through CELLFUSE_SHARED. Without it, the lists of names are empty."""

import json
import os
import wave
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_FOLDER = os.environ.get("CELLFUSE_SHARED")


class NoSharedFolderError(Exception):
    """The tests turn this into a skip."""


def shared_folder():
    if not _FOLDER:
        raise NoSharedFolderError("CELLFUSE_SHARED does not name the folder of real models")
    return Path(_FOLDER)


def _manifest(kind):
    entries = json.loads((shared_folder() / kind / "manifest.json").read_text(encoding="utf-8"))
    return {entry["name"]: entry for entry in entries}


MODELS, EXPORTS = (list(_manifest(kind)) if _FOLDER else [] for kind in ("models", "exports"))
# The models in the folder that CELLFUSE_HEAVY names, each with its one input.
_EXTRA = {"ppocr_v2_rec": ("x", (1, 3, 32, 320)), "captcha_crnn": ("image", (1, 3, 60, 160))}
HEAVY = (
    "silero_vad_seq",
    "dfn3_enc",
    "dfn3_erb_dec",
    "aecmos",
    "pyannote_seg3",
    "tashkeel",
    "nnsplit",
    *_EXTRA,
)


@dataclass
class RealCase:
    path: Path
    feed: dict
    state: dict  # maps each state output to the input that it feeds
    expected: dict | None = None  # the exporting framework's own outputs
    kind: str = ""  # "stream" or "sequence"


def _fill(spec, shape, rng):
    match spec["fill"]:
        case "normal":
            values = rng.standard_normal(shape)
        case "uniform01":
            values = rng.random(shape)
        case "zeros":
            values = np.zeros(shape)
        case {"const": value}:
            values = np.full(shape, value)
        case {"randint": [low, high]}:
            values = rng.integers(low, high, shape)
    return np.asarray(values * spec.get("scale", 1), spec["dtype"])


def model_case(name, seed=0, shapes=None):
    """A published model with random inputs as its users give them. `shapes` overrides theirs by name."""
    if name in _EXTRA:
        return _extra_case(name, seed, shapes or {})
    entry, rng = _manifest("models")[name], np.random.default_rng(seed)
    feed = {
        key: _fill(spec, (shapes or {}).get(key, spec["shape"]), rng) for key, spec in entry["inputs"].items()
    }
    return RealCase(shared_folder() / "models" / f"{name}.onnx", feed, entry["state"], kind=entry["kind"])


def _extra_case(name, seed, shapes):
    if not (folder := os.environ.get("CELLFUSE_HEAVY")):
        raise NoSharedFolderError(f"CELLFUSE_HEAVY does not name the folder of {name}.onnx")
    key, shape = _EXTRA[name]
    image = np.random.default_rng(seed).uniform(-1, 1, shapes.get(key, shape)).astype(np.float32)
    return RealCase(Path(folder, f"{name}.onnx"), {key: image}, {}, kind="sequence")


def speech_windows():
    """The frames of speech.wav as Silero takes them, each after the end of the one before."""
    with wave.open(str(shared_folder() / "models" / "speech.wav")) as audio:
        samples = np.frombuffer(audio.readframes(audio.getnframes()), np.int16) / np.float32(32768)
    return np.lib.stride_tricks.sliding_window_view(np.pad(samples, (64, 0)), 576)[::512]


def speech_marks(silero):
    """For each frame of speech.wav, whether a session of Silero's streaming model takes it for speech."""
    state, marks = np.zeros((2, 1, 128), np.float32), []
    for window in speech_windows():
        probability, state = silero.run(None, {"input": window[None], "state": state, "sr": np.array(16000)})
        marks.append(probability.item() > 0.5)
    return marks


def export_case(name):
    path = shared_folder() / "exports" / f"{name}.onnx"
    with np.load(path.with_suffix(".npz")) as saved:
        feed, expected = (
            {key.removeprefix(side): saved[key] for key in saved if key.startswith(side)}
            for side in ("in:", "out:")
        )
    return RealCase(path, feed, _manifest("exports")[name]["state"], expected)
