"""Where a real model's time goes on the CPU: python -m benchmarks.cpu_profile NAME."""

from __future__ import annotations

import argparse
import time

import numpy as np

from benchmarks.cpu_floor import optimised_graph
from benchmarks.engines import Feed
from cellfuse.options import Options
from cellfuse.runtime.cpu import CpuExecutable
from cellfuse.runtime.executable import ExpectedInput
from tests.support import model_case


def print_profile(model: bytes, feed: Feed, threads: int = 1, least: float = 0.005) -> None:
    """Steps in their order. Those with less than the share `least` of the time are summed."""
    graph, scope = optimised_graph(model, feed)
    executable = CpuExecutable(graph, scope.symbols, Options(threads=threads), profile=True)
    expected = [ExpectedInput(name, x.dtype, x.shape, n, None) for n, (name, x) in enumerate(feed.items())]
    run, calls, deadline = executable.bind(expected, scope.hints), [], time.perf_counter() + 1
    while (start := time.perf_counter()) < deadline or len(calls) < 3:
        run(feed)
        calls.append((time.perf_counter() - start, executable.profile()))
    total, steps = min(calls, key=lambda call: call[0])
    ticks = np.quantile([[count for _, _, count in rows] for _, rows in calls], 0.1, axis=0)
    shares = ticks / ticks.sum()
    print(f"{'us':>9} {'share':>6}  {'schedule':<52} nodes")
    for (step, schedule, _), share in zip(steps, shares, strict=True):
        if share >= least:
            nodes = ", ".join(getattr(step, "origins", ())).replace(" node", "")
            print(f"{share * total * 1e6:9.2f} {share:6.1%}  {schedule:<52} {nodes}")
    rest = shares[shares < least]
    print(f"{rest.sum() * total * 1e6:9.2f} {rest.sum():6.1%}  {len(rest)} other steps")
    print(f"{total * 1e6:9.2f} for {len(steps)} steps, the reading of the clock included")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="a model in the folder that CELLFUSE_SHARED names")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--least", type=float, default=0.005, help="the smallest share of the time to list")
    arguments = parser.parse_args()
    case = model_case(arguments.name)
    print_profile(case.path.read_bytes(), case.feed, arguments.threads, arguments.least)
