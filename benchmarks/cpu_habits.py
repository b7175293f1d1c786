"""How the cpu target behaves besides its best speed: its start, long inputs, silence, and waking threads."""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import cellfuse
from benchmarks.cpu import Case, print_row, real_models
from benchmarks.engines import Run, open_cellfuse, race
from cases.cells import cell_case

_START = """
import time
start = time.perf_counter()
import cellfuse, numpy
cellfuse.compile("model.onnx").run(None, dict(numpy.load("feed.npz")))
print(time.perf_counter() - start)
"""


def start_seconds(case: Case) -> list[float]:
    """To the first result in a new process, imports included: with an empty cache, then with a full one."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.onnx").write_bytes(case.model)
        np.savez(Path(folder, "feed.npz"), **case.feed)
        environment = os.environ | {"CELLFUSE_CACHE": str(Path(folder, "cache"))}
        command = [sys.executable, "-c", _START]
        return [float(subprocess.check_output(command, cwd=folder, env=environment)) for _ in range(2)]


def after_pauses(runs: list[Run]) -> list[float]:
    """The median time of a call when each comes after a pause, so that helper threads are asleep."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(5):
        for run, own in zip(runs, times, strict=True):
            for _ in range(12):
                time.sleep(0.001)
                start = time.perf_counter()
                run()
                own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]


def tenfold(case: Case) -> str:
    """What ten times as much costs, along the first input's longest dynamic axis."""
    inputs = cellfuse.compile(case.model).get_inputs()
    declared = zip(case.feed[inputs[0].name].shape, inputs[0].shape, strict=True)
    steps = max((size for size, label in declared if not isinstance(label, int)), default=0)
    if steps < 20 or case.group == "stream":
        return "-"
    longer = {}
    for x in inputs:
        sizes = zip(case.feed[x.name].shape, x.shape, strict=True)
        longer[x.name] = np.tile(case.feed[x.name], [10 if label != n == steps else 1 for n, label in sizes])
    times = race(
        {"short": open_cellfuse(case.model, case.feed, 1), "long": open_cellfuse(case.model, longer, 1)}
    )
    return f"{times['long'] / times['short']:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of the cases to run; all by default")
    names, cases = parser.parse_args().names, list(real_models())
    for cell, hidden, batch, steps in [("LSTM", 32, 1, 200), ("LSTM", 128, 1, 2000), ("GRU", 64, 16, 200)]:
        drawn = cell_case(cell, hidden=hidden, inputs=hidden, steps=steps, batch=batch)
        name = f"{cell}-h{hidden}-b{batch}-t{steps}"
        cases.append(Case("cells", name, drawn.model.SerializeToString(), drawn.feed))
    header = ["first, s", "cached, s", "10x steps", "silence", "2 threads"]
    print("The last three are times over the plain time; two threads are timed after pauses.\n")
    print_row("case", header)
    print_row("-", ["-:"] * len(header))
    for case in [case for case in cases if case.name in names or not names]:
        one, two = (open_cellfuse(case.model, case.feed, threads) for threads in (1, 2))
        faint = {name: x * np.float32(1e-39) if x.dtype == np.float32 else x for name, x in case.feed.items()}
        times = race({"plain": one, "faint": open_cellfuse(case.model, faint, 1)})
        alone, helped = after_pauses([one, two])
        ratios = [tenfold(case), f"{times['faint'] / times['plain']:.2f}", f"{helped / alone:.2f}"]
        print_row(case.name, [*(f"{seconds:.2f}" for seconds in start_seconds(case)), *ratios])


if __name__ == "__main__":
    main()
