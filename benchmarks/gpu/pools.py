"""Pools of the streaming models on the GPU, beside one CPU thread of cellfuse and of onnxruntime."""

from __future__ import annotations

import argparse
import itertools
import os
from collections.abc import Callable
from functools import partial

import numpy as np

import cellfuse
from benchmarks.gpu.measuring import Row, as_input, measure_all, microseconds, torch_device
from cases.by_hand import STREAMING_MODELS, pick, real, stacked
from cases.comparing import assert_matches
from cellfuse.runtime.arrays import to_numpy

CHECKED_STREAMS = 64  # spread over the pool
COLUMNS = {
    "from_gpu": "frames on the GPU",
    "changing": "a new company each step",
    "from_host": "NumPy frames",
    "cpu": "cellfuse, one CPU thread",
    "onnxruntime": "onnxruntime loop",
}


def _prepare(target: str, count: int, name: str) -> Callable[[], Row]:
    import torch

    hand, rng = real(name), np.random.default_rng(0)
    frames, model = hand.frames(count), cellfuse.compile(hand.source, target)
    resident = {
        key: as_input(torch.tensor(x, device=torch_device(target)), target) if x.ndim else x
        for key, x in frames.items()
    }
    sample = np.arange(0, count, max(count // CHECKED_STREAMS, 1))
    expected = stacked([pick(hand.run(pick(frames, [n, n]))[0], 1) for n in sample])

    def stepping(pool: cellfuse.Pool, feed: dict, companies: int = 1) -> Callable[[], object]:
        streams = [pool.open() for _ in range(count + count // 4 * (companies > 1))]
        lists = [rng.permutation(streams)[:count].tolist() for _ in range(companies)]
        results = [pool.step(lists[0], feed) for _ in range(2)][1]
        assert_matches({key: to_numpy(x)[sample] for key, x in results.items()}, expected)
        turns = itertools.cycle(lists)
        return lambda: pool.step(next(turns), feed)

    runs = {
        "from_gpu": stepping(model.pool(), resident),
        "changing": stepping(model.pool(), resident, 8),
        "from_host": stepping(model.pool(), frames),
        "cpu": stepping(cellfuse.compile(hand.source, "cpu", 1).pool(), frames),
        "onnxruntime": lambda: [hand.step(pick(frames, n), hand.zeros) for n in range(count)],
    }
    return lambda: {"model": name, "streams": count, "ok": True} | microseconds(runs, target, seconds=0.3)


def pools(args: argparse.Namespace) -> list[Row]:
    if not os.environ.get("CELLFUSE_SHARED"):
        print("skipped: CELLFUSE_SHARED does not name the folder of real models")
        return []
    names, count = (STREAMING_MODELS[-1:], 5) if args.tiny else (STREAMING_MODELS, 4096)
    rows = list(measure_all(partial(_prepare, args.target, count), names, args.target, args.workers))
    print(f"us for a step of {count} streams\n{'model':15}", *COLUMNS.values(), sep="  ")
    for row in rows:
        print(
            f"{row['model']:15}", *(f"{row[key]:{len(title)}.0f}" for key, title in COLUMNS.items()), sep="  "
        )
    return rows
