"""Times a saved model in a new process: loading it, two lengths, a stream and a pool."""

from __future__ import annotations

import argparse
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import cellfuse

RUNS = 5


def serve(model: Any, frame: dict[str, Any] | None, feeds: list[dict[str, Any]]) -> None:
    for feed in feeds:
        model.run(None, feed)
    if frame is not None:
        stream, pool = model.stream(), model.pool()
        stream.step(frame)
        for count in (8, 50):
            stream.run({name: np.stack([x] * count) if x.ndim else x for name, x in frame.items()})
        frames = {name: np.stack([x] * 4) if x.ndim else x for name, x in frame.items()}
        pool.step([pool.open() for _ in range(4)], frames)


def in_new_process(folder: Path) -> None:
    work = pickle.loads((folder / "work.pickle").read_bytes())
    start = time.perf_counter()
    model = cellfuse.load(folder / "saved")
    serve(model, *work)
    print(time.perf_counter() - start, model.compilations)


def main() -> None:
    from cases.by_hand import STREAMING_MODELS
    from cases.real_models import model_case

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=STREAMING_MODELS)
    print("| model | cold, s | saved, median s | saved, worst s | compilations |\n|-|-:|-:|-:|-:|")
    for name in parser.parse_args().names:
        case = model_case(name)
        frame = {x: array for x, array in case.feed.items() if x not in case.state.values()}
        with tempfile.TemporaryDirectory() as scratch:
            start, model = time.perf_counter(), cellfuse.compile(case.path, threads=1)
            work = frame if case.state else None, [case.feed, *other_length(model, case.feed)]
            serve(model, *work)
            cold = time.perf_counter() - start
            model.save(Path(scratch, "saved"))
            Path(scratch, "work.pickle").write_bytes(pickle.dumps(work))
            script = f"from benchmarks.saved import *; in_new_process(Path({scratch!r}))"
            runs = [subprocess.check_output([sys.executable, "-c", script]).split() for _ in range(RUNS)]
        seconds, compilations = [float(x) for x, _ in runs], max(int(x) for _, x in runs)
        print(f"| {name} | {cold:.2f} | {np.median(seconds):.3f} | {max(seconds):.3f} | {compilations} |")


def other_length(model: Any, feed: dict[str, Any]) -> list[dict[str, Any]]:
    """The feed with its dynamic axes doubled, if the model has any and takes that."""
    counts = {x.name: [1 if isinstance(size, int) else 2 for size in x.shape] for x in model.get_inputs()}
    doubled = {name: np.tile(x, counts[name]) if x.ndim else x for name, x in feed.items()}
    try:
        model.run(None, doubled)
    except cellfuse.InputError:
        return []
    return [doubled]


if __name__ == "__main__":
    main()
