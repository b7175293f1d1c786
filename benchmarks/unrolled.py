"""Unrolled models: the time to the first result and of a call, beside onnxruntime and the rolled form.

    python -m benchmarks.unrolled [MODEL ...] [--steps 1000] [--batch 1] [--dynamic] [--threads 1]

Nothing is read from the disk cache, and outputs are checked against onnxruntime. It exits with 1 if a first
result takes more than a second plus four times onnxruntime's.
"""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Callable
from functools import partial

from benchmarks.engines import Run, open_cellfuse, open_onnxruntime, race
from cases import unrolled
from cases.comparing import assert_matches

ALLOWANCE, FACTOR = 1.0, 4


def first_result(start_engine: Callable[[], Run]) -> tuple[Run, float]:
    start = time.perf_counter()
    (run := start_engine())()
    return run, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(unrolled.MODELS))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--dynamic", action="store_true", help="declare the batch size as dynamic")
    parser.add_argument("--threads", type=int, default=1)
    flags = parser.parse_args()
    os.environ["CELLFUSE_CACHE"] = ""
    feed, is_slow = unrolled.feed(flags.steps, flags.batch), False
    for name in flags.models or unrolled.MODELS:
        flat, looped = (
            form(name, flags.steps, "batch" if flags.dynamic else flags.batch).SerializeToString()
            for form in (unrolled.unrolled, unrolled.rolled)
        )
        engines = {
            "unrolled": partial(open_cellfuse, flat, feed, flags.threads),
            "rolled": partial(open_cellfuse, looped, feed, flags.threads),
            "onnxruntime": partial(open_onnxruntime, flat, feed, flags.threads),
        }
        runs, firsts = {}, {}
        for engine, start_engine in engines.items():
            runs[engine], firsts[engine] = first_result(start_engine)
        assert_matches(list(runs["unrolled"]()), list(runs["onnxruntime"]()))
        calls, limit = race(runs), ALLOWANCE + FACTOR * firsts["onnxruntime"]
        is_slow |= firsts["unrolled"] > limit
        listed = "  ".join(f"{engine} {firsts[engine]:5.2f} s {calls[engine]:8.0f} us" for engine in engines)
        print(f"{name:17}  {listed}  limit {limit:5.2f} s")
    sys.exit(is_slow)


if __name__ == "__main__":
    main()
