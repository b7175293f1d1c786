"""Races each operator against onnxruntime's: one node on one thread, with a small and a large input.

Times are microseconds a call of `run`, after the outputs have been checked.
"""

from __future__ import annotations

import argparse
import fnmatch
import itertools
import statistics
from collections.abc import Iterator

import numpy as np
from onnx import ModelProto

import cellfuse.frontend.operators.all  # noqa: F401 (fills the table)
from benchmarks.cpu import print_row
from benchmarks.engines import open_cellfuse, open_onnxruntime, race
from benchmarks.operator_cases import LARGE, SMALL, Case, cases
from cases.comparing import assert_matches
from cellfuse.frontend.table import OWN_DOMAIN, TABLE
from cellfuse.runtime.cpu import jit

SLOWER = 0.9  # times onnxruntime's speed


def operators_of(model: ModelProto) -> Iterator[str]:
    return (node.op_type for node in model.graph.node)


def measure(name: str, case: Case) -> float | None:
    """Prints a row, and gives onnxruntime's time over ours, or None if it cannot run the case."""
    model = case.model.SerializeToString()
    try:
        theirs = open_onnxruntime(model, case.feed, 1)
        expected = theirs()
    except Exception:  # it has a class for each error, and no common base
        return None
    runs = {"cellfuse": open_cellfuse(model, case.feed, 1), "onnxruntime": theirs}
    if case.levels:
        np.testing.assert_allclose(runs["cellfuse"]()[0].astype(float), expected[0], 0, case.levels)
    else:
        assert_matches(runs["cellfuse"](), expected, case.tolerance)
    times = race(runs, bursts=9, seconds=0.002)
    if times["onnxruntime"] < times["cellfuse"]:  # a longer race tells a loss from noise
        times = race(runs, bursts=25, seconds=0.004)
    ratio = times["onnxruntime"] / times["cellfuse"]
    print_row(name, [*(f"{time:,.1f}" for time in times.values()), f"{ratio:.2f}"])
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="operators or cases: Conv 'Reduce*'")
    patterns = parser.parse_args().patterns
    print(f"{jit.host().cpu}, one thread\n")
    print_row("case", ["cellfuse", "onnxruntime", "speed-up"])
    print_row("-", ["-:"] * 3)
    results, covered = {}, set()
    for pair in zip(cases(SMALL), cases(LARGE), strict=True):
        covered.update(operators_of(pair[0].model))
        for size, case in zip(("small", "large"), pair, strict=True):
            name = f"{case.name} {size}"
            words = itertools.product((name, case.name, case.name.split()[0]), patterns)
            if any(itertools.starmap(fnmatch.fnmatchcase, words)):
                results[name] = measure(name, case)
    ratios = {name: ratio for name, ratio in results.items() if ratio}
    if not ratios:
        parser.error("no case that onnxruntime runs has such a name")
    slower = sorted((ratio, name) for name, ratio in ratios.items() if ratio < SLOWER)
    mean, median = statistics.geometric_mean(ratios.values()), statistics.median(ratios.values())
    print(f"\n{len(ratios)} cases: {mean:.2f}x onnxruntime in geometric mean, {median:.2f}x in the median")
    for title, names in (
        (f"Under {SLOWER}x", [f"{name} ({ratio:.2f}x)" for ratio, name in slower]),
        ("Not run by onnxruntime", [name for name in results if name not in ratios]),
        (
            "Operators without a case",
            sorted({op_type for domain, op_type in TABLE if domain != OWN_DOMAIN} - covered),
        ),
    ):
        print(f"{title}: {', '.join(names) or 'none'}")


if __name__ == "__main__":
    main()
