"""Where a real model's time goes on the CPU: python -m benchmarks.cpu_profile NAME."""

from __future__ import annotations

import argparse

import cellfuse
from benchmarks.engines import Feed
from cases.real_models import model_case
from cellfuse.tools.inspect.kernels import Compilation


def print_profile(model: bytes, feed: Feed, threads: int = 1, least: float = 0.005) -> None:
    """Steps in their order. Those with less than the share `least` of the time are summed."""
    rows = Compilation(cellfuse.compile(model, "cpu", threads), feed, "cpu").timed(seconds=1)
    times = [row.seconds * 1e6 for row in rows]
    total, rest = sum(times), [x for x in times if x < least * sum(times)]
    print(f"{'us':>9} {'share':>6}  {'schedule':<52} nodes")
    for row, microseconds in zip(rows, times, strict=True):
        if microseconds >= least * total:
            nodes = ", ".join(row.nodes).replace(" node", "")
            print(f"{microseconds:9.2f} {microseconds / total:6.1%}  {row.schedule:<52} {nodes}")
    print(f"{sum(rest):9.2f} {sum(rest) / total:6.1%}  {len(rest)} other steps")
    print(f"{total:9.2f} for {len(rows)} steps, the reading of the clock included")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="a model in the folder that CELLFUSE_SHARED names")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--least", type=float, default=0.005, help="the smallest share of the time to list")
    arguments = parser.parse_args()
    case = model_case(arguments.name)
    print_profile(case.path.read_bytes(), case.feed, arguments.threads, arguments.least)
