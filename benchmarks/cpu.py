"""Races the cpu target against onnxruntime, and against OpenVINO and tract where they are installed.

The real models come from the folder that CELLFUSE_SHARED names. Times are microseconds a call.
"""

from __future__ import annotations

import argparse
import fnmatch
import importlib.util
import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.cpu_floor import floor
from benchmarks.engines import (
    PEERS,
    Feed,
    hold_to_avx2,
    open_cellfuse,
    open_onnxruntime,
    race,
    try_in_a_child,
)
from cases.cells import cell_case
from cases.comparing import assert_matches
from cases.real_models import MODELS, model_case
from cellfuse.runtime.cpu import jit

HIDDEN = (8, 32, 100, 256, 512)
BATCHES_AND_STEPS = ((1, 1), (1, 200), (4, 30), (16, 100), (64, 1), (64, 50))


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    model: bytes
    feed: Feed
    share: float = 1  # of its steps that are not padding


def real_models() -> Iterator[Case]:
    cases = {name: model_case(name) for name in MODELS}
    for group in ("stream", "sequence"):
        for name, case in cases.items():
            if case.kind == group:
                yield Case(group, name, case.path.read_bytes(), case.feed)


def bare_cells() -> Iterator[Case]:
    """One forward layer with as many inputs as units. Ragged lengths are uniform from 1 up."""
    for cell, hidden, (batch, steps) in itertools.product(("RNN", "GRU", "LSTM"), HIDDEN, BATCHES_AND_STEPS):
        attributes = {"linear_before_reset": 1} if cell == "GRU" else {}
        for ragged in (False, True)[: 1 + (batch > 1 and steps > 1)]:
            lengths = np.random.default_rng(0).integers(1, steps + 1, batch).tolist() if ragged else None
            sizes = {"hidden": hidden, "inputs": hidden, "steps": steps, "batch": batch, "lengths": lengths}
            case = cell_case(cell, **sizes, **attributes)
            name = f"{cell}-h{hidden}-b{batch}-t{steps}" + "-ragged" * ragged
            feed = {key: np.nan_to_num(array) for key, array in case.feed.items()}
            yield Case(
                "cells",
                name,
                case.model.SerializeToString(),
                feed,
                statistics.mean(lengths or [steps]) / steps,
            )


def measure(case: Case, peers: Sequence[str], threads: int, may_crash: bool = False) -> float | None:
    """Prints a row, and gives the fastest peer's time over ours. A peer that fails or is wrong gets "-"."""
    expected = open_onnxruntime(case.model, case.feed, 1)()
    start = time.perf_counter()
    runs = {"cellfuse": open_cellfuse(case.model, case.feed, threads)}
    results = runs["cellfuse"]()
    compile_seconds = time.perf_counter() - start
    assert_matches(results, expected)
    for peer in peers:
        try:
            if may_crash:  # as OpenVINO does on some models, when it is held to AVX2
                try_in_a_child(peer, case.model, case.feed, threads)
            run = PEERS[peer](case.model, case.feed, threads)
            assert_matches(list(run()), expected, 1e-3)
        except Exception:
            continue
        runs[peer] = run
    times = race(runs)
    ours = times.pop("cellfuse")
    ratio, least = (
        min(times.values()) / ours if times else None,
        floor(case.model, case.feed, case.share) / threads,
    )
    cells = [f"{ours:,.1f}", *(f"{times[peer]:,.1f}" if peer in times else "-" for peer in peers)]
    print_row(
        case.name, [*cells, f"{ratio:.2f}" if ratio else "-", f"{ours / least:.1f}", f"{compile_seconds:.2f}"]
    )
    return ratio


def print_row(name: str, cells: Sequence[str]) -> None:
    print(f"| {name:<26} | " + " | ".join(f"{cell:>11}" for cell in cells) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", default=["*"], help="groups (stream, sequence, cells) or names: 'GRU-*'"
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--against", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument(
        "--avx2", action="store_true", help="hold cellfuse and OpenVINO to AVX2, and race those"
    )
    arguments = parser.parse_args()
    if arguments.avx2:
        hold_to_avx2()
        arguments.against = ["openvino"]  # the others have no such setting
    peers = [peer for peer in arguments.against if importlib.util.find_spec(peer)]
    print(f"{jit.host().cpu}, {arguments.threads} thread(s)\n")
    header = ["cellfuse", *peers, "speed-up", "over floor", "compile, s"]
    print_row("case", header)
    print_row("-", ["-:"] * len(header))
    ratios: dict[str, list[float]] = {}
    for case in itertools.chain(real_models(), bare_cells()):
        if any(
            pattern == case.group or fnmatch.fnmatch(case.name, pattern) for pattern in arguments.patterns
        ):
            ratio = measure(case, peers, arguments.threads, arguments.avx2)
            if ratio is not None:
                ratios.setdefault(case.group, []).append(ratio)
    print()
    for group, values in ratios.items():
        mean, worst = statistics.geometric_mean(values), min(values)
        print(
            f"{group}: {mean:.2f}x the fastest peer in geometric mean of {len(values)}, at worst {worst:.2f}x"
        )


if __name__ == "__main__":
    main()
