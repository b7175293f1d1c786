"""The GPU report: tests, compute-sanitizer, every candidate schedule's time, and the races against cuDNN.

Each part prints a table and can be run alone. `--target cuda-emulated --tiny` checks this code with no GPU.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.gpu import cells, models, pools, races, recurrences
from benchmarks.gpu.measuring import microseconds
from cellfuse.runtime.cuda import open_device

# The most important come first.
PARTS = (
    "tests",
    *races.RACES,
    "pools",
    "layer-norm",
    "recurrences",
    "memcheck",
    "racecheck",
    "training",
    "models",
    "schedules",
)
HIDDEN = [32, 64, 96, 128, 256, 512, 1024]
FEWER_HIDDEN = {"race": [32, 96, 128, 256, 512, 1024], "backward": [32, 128, 512, 1024]}  # to save time
# Every kind of kernel and schedule. The sanitizer is too slow for all of their cases.
SANITIZED = (
    "custom_cell or stepwise_tiles or (random_cell and 1-) or (test_cuda_kernels and not library)"
    " or (test_step and (sum or diffusion)) or an_owner or with_its_product or many_rows or any_magnitude"
)


def run_tests(args: argparse.Namespace, tool: str | None = None) -> dict[str, Any]:
    """Under the sanitizer one process runs them, since several would take turns on the GPU very slowly."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short"]
    if args.target == "cuda-emulated":
        tool, command = None, [*command, "-k", "emulated and nan_stays" if args.tiny else "emulated"]
    elif tool:
        # CUDA's Python bindings look up functions that the driver may lack. CuPy raises any real API error.
        checker = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no"]
        command = [
            *checker,
            *command,
            "-m",
            "gpu",
            "-k",
            SANITIZED,
            "tests/codegen/cuda",
            "tests/runtime/cuda",
        ]
    else:
        command += ["-m", "gpu", "-n", str(args.workers)]
    summary = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            summary += [line.strip("= \n")] if re.search(r"\d+ passed|\d+ failed|SUMMARY", line) else []
    return {"check": tool or "pytest", "summary": summary, "ok": process.returncode == 0}


def run_part(part: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    match part:
        case "tests":
            return [run_tests(args)]
        case "memcheck" | "racecheck":
            return [run_tests(args, part)]
        case "schedules":
            return cells.schedules(args)
        case _ if part in races.RACES:
            return races.report(races.RACES[part], args)
        case "layer-norm":
            return models.layer_norm(args)
        case "training":
            from benchmarks import training

            timer = partial(microseconds, target=args.target)
            chosen = [x for x in training.cases(args.tiny) if not x.name.endswith("-b8")]  # to save time
            return training.report(chosen, training.Place(args.target), timer)
        case "recurrences":
            return recurrences.recurrences(args)
        case "pools":
            return pools.pools(args)
    return models.real_models(args)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; all by default")
    parser.add_argument("--target", choices=["cuda", "cuda-emulated"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="a few very small cases")
    parser.add_argument("--cells", nargs="+", default=["LSTM", "GRU", "RNN"])
    parser.add_argument("--hidden", nargs="+", type=int)
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 8, 32, 128])
    parser.add_argument("--steps", nargs="+", type=int, default=[100, 1000])
    parser.add_argument("--modes", nargs="+", choices=cells.MODES, default=cells.MODES)
    parser.add_argument(
        "--candidates", type=int, help="how many schedules to time; by default, as the tuner does"
    )
    parser.add_argument("--workers", type=int, default=min(max((os.cpu_count() or 1) - 2, 1), 12))
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    if args.tiny:
        args.cells, args.hidden, args.batch, args.steps, args.candidates = args.cells[:2], [12], [3], [6], 2
    os.environ["CELLFUSE_CACHE"] = ""  # tune afresh
    report: dict[str, Any] = {"device": open_device(args.target).name}
    hidden = args.hidden
    for part in args.parts or PARTS:
        args.hidden = hidden or FEWER_HIDDEN.get(part, HIDDEN)
        print(f"\n## {part}, on {report['device']}", flush=True)
        report[part] = run_part(part, args)
        if args.json:
            args.json.write_text(json.dumps(report, indent=1), encoding="utf-8")
    failed = [part for part in args.parts or PARTS if not all(row["ok"] for row in report[part])]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
