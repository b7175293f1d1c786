"""Prints where there is speech in a recording, using Silero VAD.

    pip install soundfile soxr
    python examples/speech_segments.py silero_vad.onnx recording.wav

The model is src/silero_vad/data/silero_vad.onnx in https://github.com/snakers4/silero-vad.
Any sample rate, sample format and number of channels will do, and the file is read piece by piece.
"""

import argparse
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr

import cellfuse

RATE = 16_000
FRAME, CONTEXT = 512, 64  # the model sees each frame after the last samples of the one before
SECONDS_PER_FRAME = FRAME / RATE
HYSTERESIS = 0.7  # speech goes on until the probability falls below this share of the threshold


def read_frames(audio: soundfile.SoundFile) -> Iterator[np.ndarray]:
    """[channels, FRAME] samples at 16 kHz. The last frame is filled up with silence."""
    resampler = soxr.ResampleStream(audio.samplerate, RATE, audio.channels)
    pending = np.zeros((0, audio.channels), np.float32)
    last = False
    while not last:
        block = audio.read(1 << 16, dtype="float32", always_2d=True)
        if not np.isfinite(block).all():
            raise ValueError("the recording holds samples that are NaN or infinite")
        last = not len(block)
        pending = np.concatenate(
            [pending, block if audio.samplerate == RATE else resampler.resample_chunk(block, last)]
        )
        if last:
            pending = np.pad(pending, [(0, -len(pending) % FRAME), (0, 0)])
        while len(pending) >= FRAME:
            yield pending[:FRAME].T
            pending = pending[FRAME:]


def speech_probabilities(
    model: cellfuse.Model, frames: Iterable[np.ndarray], channels: int
) -> Iterator[float]:
    """Channels are rows of a batch, and speech on any of them counts: mixing them could cancel it out."""
    window = np.zeros((channels, CONTEXT + FRAME), np.float32)
    stream = model.stream()
    for frame in frames:
        window[:, :CONTEXT] = window[:, -CONTEXT:]
        window[:, CONTEXT:] = frame
        yield float(stream.step({"input": window})["output"].max())


def segments(probabilities: Iterable[float], threshold: float, pause: float) -> Iterator[tuple[float, float]]:
    """Each stretch of speech, in seconds. Silence of up to `pause` seconds does not end one."""
    start, end = None, 0.0
    for number, probability in enumerate(probabilities):
        now = number * SECONDS_PER_FRAME
        if probability >= threshold * (1 if start is None else HYSTERESIS):
            start, end = now if start is None else start, now + SECONDS_PER_FRAME
        elif start is not None and now + SECONDS_PER_FRAME - end > pause:
            yield start, end
            start = None
    if start is not None:
        yield start, end


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--threshold", type=float, default=0.5, help="the probability at which speech starts")
    parser.add_argument("--pause", type=float, default=0.1, help="seconds of silence that end a segment")
    parser.add_argument("--target", default="cpu")
    flags = parser.parse_args()
    if not (0 < flags.threshold < 1 and flags.pause >= 0):
        parser.error("the threshold must lie between 0 and 1, and the pause must not be negative")
    try:
        with flags.recording.open("rb") as file, soundfile.SoundFile(file) as audio:
            model = cellfuse.compile(flags.model, flags.target, constants={"sr": RATE})
            probabilities = speech_probabilities(model, read_frames(audio), audio.channels)
            found = False
            for start, end in segments(probabilities, flags.threshold, flags.pause):
                found = True
                print(f"{start:.2f}\t{min(end, audio.frames / audio.samplerate):.2f}")
    except soundfile.LibsndfileError as error:
        sys.exit(f"error: cannot read {flags.recording} as audio: {error.error_string}")
    except (OSError, ValueError, cellfuse.CellfuseError) as error:
        sys.exit(f"error: {error}")
    if not found:
        print("no speech found", file=sys.stderr)


if __name__ == "__main__":
    main()
