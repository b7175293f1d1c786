"""Bare layers against cuDNN: in float32, in float16, and forward plus backward."""

from __future__ import annotations

import argparse
import copy
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from benchmarks.gpu.cells import HEADING, Case, Layer, cases_of
from benchmarks.gpu.measuring import Row, measure_all, microseconds


@dataclass(frozen=True)
class Race:
    peers: tuple[str, ...]  # PyTorch's default comes first
    max_error: float = 1e-4
    precision: str | None = None
    goes_back: bool = False
    is_short: bool = True  # only the fewest steps are raced, to keep the part within its time


RACES = {
    "race": Race(("cudnn_tf32", "cudnn_float32"), is_short=False),
    "float16": Race(("cudnn_float16",), max_error=1e-2, precision="float16"),
    "backward": Race(("cudnn_tf32", "cudnn_float32"), goes_back=True),
}
GROUPS: dict[str, Callable[[Row], bool]] = {
    "all": lambda row: True,
    "hidden 512 and over, batch 128 and over": lambda row: row["hidden"] >= 512 and row["batch"] >= 128,
    "hidden 96 and over, batch up to 32": lambda row: row["hidden"] >= 96 and row["batch"] <= 32,
    "dense and bidirectional": lambda row: row["mode"] != "ragged",
    "ragged": lambda row: row["mode"] == "ragged",
}


def _peer_run(layer: Layer, module: Any, name: str) -> Callable[[], list[Any]]:
    """Gives the outputs, and going back also the gradients of the input and the weights."""
    import torch

    dtype = {"cudnn_float16": torch.float16, "exact": torch.float64}.get(name, torch.float32)
    module = copy.deepcopy(module).to(dtype)
    given = layer.peer_input(layer.x.to(dtype, copy=True))
    wrt = [given if torch.is_tensor(given) else given.data, *module.parameters()]
    cotangent = layer.as_peers(layer.cotangent).to(dtype) if layer.goes_back else None
    for x in wrt:
        x.requires_grad_(layer.goes_back)

    def run() -> list[Any]:
        torch.backends.cudnn.allow_tf32 = name == "cudnn_tf32"
        y = module(given)[0]
        y = y if torch.is_tensor(y) else y.data
        return [y, *torch.autograd.grad(y, wrt, cotangent)] if layer.goes_back else [y]

    return run


def _prepare(race: Race, target: str, case: Case) -> Callable[[], Row]:
    layer = Layer(case, target, race.precision, race.goes_back)
    module = layer.peer().train(race.goes_back)

    def measure() -> Row:
        """The peer's float64 run is here too, since several at once would not fit the GPU."""
        exact = [x.detach() for x in _peer_run(layer, module, "exact")()]

        def error(results: list[Any]) -> float:
            pairs = zip(results, exact, strict=True)
            return max(float((a.detach() - b).abs().max() / b.abs().max().clamp(min=1)) for a, b in pairs)

        peers = {name: _peer_run(layer, module, name) for name in race.peers}
        errors = {"cellfuse_error": error(layer.results_as_peers())}
        errors |= {f"{name}_error": error(run()) for name, run in peers.items()}
        times = microseconds({"cellfuse": layer.run, **peers}, target)
        ok = layer.agreed and errors["cellfuse_error"] < race.max_error
        return asdict(case) | times | errors | {"schedule": layer.schedule, "ok": ok}

    return measure


def report(race: Race, args: argparse.Namespace) -> list[Row]:
    cases, rows = cases_of(args, [min(args.steps)] if race.is_short else args.steps), []
    print(f"{HEADING}  us and error against float64 for cellfuse, {', '.join(race.peers)}")
    measured = measure_all(partial(_prepare, race, args.target), cases, args.target, args.workers)
    for case, row in zip(cases, measured, strict=True):
        figures = (f"{row[name]:9.0f} {row[f'{name}_error']:.0e}" for name in ("cellfuse", *race.peers))
        ratios = (f"{row[name] / row['cellfuse']:6.2f}x" for name in race.peers)
        print(case, *figures, *ratios, row["schedule"], "" if row["ok"] else "WRONG", flush=True)
        rows.append(row)
    for peer in race.peers:
        for title, belongs in GROUPS.items():
            if gains := [row[peer] / row["cellfuse"] for row in rows if belongs(row)]:
                print(
                    f"over {peer}, {title}: {statistics.geometric_mean(gains):.2f}x in geometric mean,"
                    f" median {statistics.median(gains):.2f}x, least {min(gains):.2f}x of {len(gains)} cases"
                )
    return rows
