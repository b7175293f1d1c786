"""The time and memory of a selective scan's gradient, with its states recomputed and with them stored."""

from __future__ import annotations

import argparse
import resource
import subprocess
import sys
import time

import cellfuse
from cases.recurrences import selective_scan, selective_scan_inputs
from cellfuse.ir.transforms.grad import checkpoints


def measure(steps: int, stored: bool) -> str:
    if stored:
        checkpoints.MIN_BYTES = sys.maxsize
    gradient = cellfuse.value_and_grad(lambda *xs: (selective_scan(*xs) ** 2).sum(), range(6))
    step, arrays, seconds = cellfuse.jit(gradient, threads=1), selective_scan_inputs(steps, 4, 256), []
    for _ in range(5):
        start = time.process_time()
        step(*arrays)
        seconds.append(time.process_time() - start)
    arena, peak = step.memory(*arrays).arena_bytes, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    way = "stored" if stored else "recomputed"
    return (
        f"{steps:>7} {way:<11}{seconds[0]:>9.2f}{min(seconds):>9.3f}{arena / 1e6:>10.1f}{peak / 1e6:>12.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", type=int, nargs="*", default=[400, 4000])
    print(
        f"{'steps':>7} {'states':<11}{'first s':>9}{'step s':>9}{'arena MB':>10}{'process MB':>12}",
        flush=True,
    )
    for steps in parser.parse_args().steps:
        for stored in (False, True):  # each in a process of its own, for the peak
            code = f"from benchmarks.long_scans import measure; print(measure({steps}, {stored}))"
            subprocess.run([sys.executable, "-c", code], check=True)


if __name__ == "__main__":
    main()
