"""Prints how much speech each of many recordings holds, using Silero VAD on all cores, through Ray.

    pip install "ray==2.61.*" soundfile soxr
    python examples/score_on_ray.py silero_vad.onnx recordings/*.wav > scores.csv

It starts a Ray of its own, which listens on loopback only and contacts no other machine. With --address
it uses your cluster, whose nodes need cellfuse, soundfile and soxr, and the recordings at the same paths.
The model and the reading of audio are those of speech_segments.py.
"""

import argparse
import csv
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import soundfile
import speech_segments
from speech_segments import CONTEXT, RATE, SECONDS_PER_FRAME, read_frames

import cellfuse

FRAMES_A_CALL = 1024  # half a minute, so that a recording of any length needs little memory
THRESHOLD = 0.5


class Scorer:
    """One lives in each worker process. Its model arrives as a pickle."""

    def __init__(self, model: cellfuse.Model) -> None:
        self.model = model

    def score(self, path: Path) -> tuple[float, float] | str:
        """The seconds of audio and of speech, or why there are none."""
        try:
            with path.open("rb") as file, soundfile.SoundFile(file) as audio:
                frames = sum(np.count_nonzero(piece >= THRESHOLD) for piece in self.probabilities(audio))
                seconds = audio.frames / audio.samplerate
                return seconds, min(frames * SECONDS_PER_FRAME, seconds)
        except soundfile.LibsndfileError as error:
            return f"cannot read it as audio: {error.error_string}"
        except (OSError, ValueError, cellfuse.CellfuseError) as error:
            return str(error)

    def probabilities(self, audio: soundfile.SoundFile) -> Iterator[np.ndarray]:
        """For each frame, the highest of any channel. The stream carries the state from piece to piece."""
        stream, frames = self.model.stream(), read_frames(audio)
        context = np.zeros((1, audio.channels, CONTEXT), np.float32)
        while piece := list(itertools.islice(frames, FRAMES_A_CALL)):
            samples = np.stack(piece)
            contexts = np.concatenate([context, samples[..., -CONTEXT:]])
            yield stream.run({"input": np.concatenate([contexts[:-1], samples], -1)})["output"].max((1, 2))
            context = contexts[-1:]


def start_private_ray(workers: int | None) -> None:
    """Ray reads these variables as it is imported, so call this first."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # On Linux too, this makes Ray take 127.0.0.1, and not look for its address by way of a public one.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    if ray._private.ray_constants.ENABLE_RAY_CLUSTER:
        raise RuntimeError("Ray was imported too early to be kept on loopback")
    # With the dashboard and the statistics off, the dashboard's process would still start, and ask the
    # metadata services which cloud it is in. No setting prevents that. Ray also asks them about any TPU.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init("local", num_cpus=workers, num_gpus=0, resources={"TPU": 0}, include_dashboard=False)


def score_all(
    model: cellfuse.Model, paths: list[Path], workers: int | None
) -> Iterator[tuple[float, float] | str]:
    import ray

    ray.cloudpickle.register_pickle_by_value(speech_segments)  # other machines cannot import it
    count = min(workers or sys.maxsize, int(ray.cluster_resources()["CPU"]), len(paths))
    remote, shared = ray.remote(num_cpus=1)(Scorer), ray.put(model)
    pool = ray.util.ActorPool([remote.remote(shared) for _ in range(count)])
    return pool.map(lambda scorer, path: scorer.score.remote(path.resolve()), paths)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("recordings", type=Path, nargs="+")
    parser.add_argument("--workers", type=int, help="processes; by default one for each core")
    parser.add_argument("--address", help="of a running Ray cluster, or 'auto'")
    flags = parser.parse_args()
    if flags.workers is not None and flags.workers < 1:
        parser.error("there must be at least one worker")
    try:
        # Each core has a process, so helper threads would only wait for one another.
        model = cellfuse.compile(flags.model, "cpu", threads=1, constants={"sr": RATE})
    except cellfuse.CellfuseError as error:
        sys.exit(f"error: {error}")
    if flags.address:
        import ray

        ray.init(flags.address)
    else:
        start_private_ray(flags.workers)
    table, failures = csv.writer(sys.stdout, lineterminator="\n"), 0
    table.writerow(["recording", "seconds", "seconds_of_speech"])
    for path, score in zip(flags.recordings, score_all(model, flags.recordings, flags.workers), strict=True):
        if isinstance(score, str):
            failures += 1
            print(f"error: {path}: {score}", file=sys.stderr)
        else:
            table.writerow([path, *(f"{seconds:.2f}" for seconds in score)])
    if failures:
        sys.exit(f"{failures} of {len(flags.recordings)} recordings were not scored")


if __name__ == "__main__":
    main()
