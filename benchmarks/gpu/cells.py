"""Bare LSTM, GRU and RNN layers beside `torch.nn`, and so cuDNN. Inputs are as wide as the cell."""

from __future__ import annotations

import argparse
import copy
import itertools
import logging
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

import cellfuse
from benchmarks.gpu.measuring import Row, as_input, measure_all, microseconds, torch_device, tuner_records
from cases.cells import GATES, cell_case
from cellfuse.runtime.cuda import tuning

MODES = ["dense", "ragged", "bidirectional"]
TORCH_GATE_ORDER = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}
MAX_ERROR = 1e-4


@dataclass(frozen=True)
class Case:
    cell: str
    mode: str
    hidden: int
    batch: int
    steps: int

    def __str__(self) -> str:
        return f"{self.cell:4} {self.mode:13} {self.hidden:6} {self.batch:5} {self.steps:5}"


HEADING = "cell mode          hidden batch steps"
GROUPS: dict[str, Callable[[Row], bool]] = {
    "hidden 96-1024, batch up to 32": lambda row: row["hidden"] >= 96 and row["batch"] <= 32,
    "  of those, dense and bidirectional": lambda row: (
        row["hidden"] >= 96 and row["batch"] <= 32 and row["mode"] != "ragged"
    ),
    "ragged, hidden up to 256": lambda row: row["mode"] == "ragged" and row["hidden"] <= 256,
    "all others": lambda row: (
        (row["hidden"] < 96 or row["batch"] > 32) and not (row["mode"] == "ragged" and row["hidden"] <= 256)
    ),
}


def _cases(args: argparse.Namespace, steps: list[int]) -> list[Case]:
    every = itertools.product(args.cells, args.modes, args.hidden, args.batch, steps)
    return [case for case in itertools.starmap(Case, every) if case.mode != "ragged" or case.batch > 1]


class Layer:
    """One case, compiled and tuned."""

    def __init__(self, case: Case, target: str) -> None:
        import torch

        self.case, self.target, self.device = case, target, torch_device(target)
        attributes: dict[str, Any] = {"linear_before_reset": 1} if case.cell == "GRU" else {}
        attributes |= {"lengths": True} if case.mode == "ragged" else {}
        attributes |= {"direction": "bidirectional"} if case.mode == "bidirectional" else {}
        self.node = cell_case(
            case.cell, hidden=case.hidden, inputs=case.hidden, optional=("B",), **attributes
        )
        torch.manual_seed(0)
        self.x = torch.randn(case.steps, case.batch, case.hidden, device=self.device)
        self.feed = {"X": as_input(self.x, target)}
        if case.mode == "ragged":
            self.lengths = torch.randint(max(case.steps // 10, 1), case.steps + 1, (case.batch,))
            self.lengths[case.batch // 2] = case.steps
            self.feed["sequence_lens"] = as_input(self.lengths.to(self.device, torch.int32), target)
        self.model = cellfuse.compile(self.node.model, target=target)
        with tuner_records() as self.records:
            self.model.run(None, self.feed)
        self.schedule = next(record.schedule for record in self.records if record.levelno == logging.INFO)
        self.agreed = all(record.levelno < logging.WARNING for record in self.records)

    def peer(self) -> Any:
        import torch

        case, operands = self.case, self.node.operands
        both = case.mode == "bidirectional"
        module = getattr(torch.nn, case.cell)(
            case.hidden, case.hidden, bidirectional=both, device=self.device
        )
        weights = {}
        for direction, suffix in enumerate(["_l0", "_l0_reverse"][: 1 + both]):
            arrays = [
                operands["W"][direction],
                operands["R"][direction],
                *np.split(operands["B"][direction], 2),
            ]
            for name, array in zip(["weight_ih", "weight_hh", "bias_ih", "bias_hh"], arrays, strict=True):
                gates = np.split(array, GATES[case.cell])
                weights[name + suffix] = torch.tensor(
                    np.concatenate([gates[n] for n in TORCH_GATE_ORDER[case.cell]])
                )
        module.load_state_dict(weights)
        return module.eval().requires_grad_(False)

    def peer_input(self, x: Any) -> Any:
        """Packing is left out of the peer's time."""
        from torch.nn.utils.rnn import pack_padded_sequence

        return (
            pack_padded_sequence(x, self.lengths, enforce_sorted=False) if self.case.mode == "ragged" else x
        )


def _prepare_race(target: str, case: Case) -> Callable[[], Row]:
    import torch

    layer = Layer(case, target)
    peer = layer.peer()

    def measure() -> Row:
        """The peer's float64 run is here too, since several at once would not fit the GPU."""
        given = layer.peer_input(layer.x)
        exact = copy.deepcopy(peer).double()(layer.peer_input(layer.x.double()))[0]

        def cudnn(tf32: bool) -> Any:
            torch.backends.cudnn.allow_tf32 = tf32
            return peer(given)[0]

        runs = {
            "cellfuse": lambda: layer.model.run(None, layer.feed)[0],
            "cudnn": partial(cudnn, False),
            "cudnn_tf32": partial(cudnn, True),
        }
        errors = {}
        for name, run in runs.items():
            y = run()
            if name == "cellfuse":
                y = layer.peer_input(torch.as_tensor(y).transpose(1, 2).flatten(2))
            errors[f"{name}_error"] = float((y.data - exact.data).abs().max())
        ok = layer.agreed and errors["cellfuse_error"] < MAX_ERROR
        return asdict(case) | microseconds(runs, target) | errors | {"schedule": layer.schedule, "ok": ok}

    return measure


def race(args: argparse.Namespace) -> list[Row]:
    cases, rows = _cases(args, args.steps), []
    print(f"{HEADING}  cellfuse us  cuDNN us  ratio  TF32 us  ratio  errors: ours, cuDNN, TF32  schedule")
    for case, row in zip(
        cases, measure_all(partial(_prepare_race, args.target), cases, args.target, args.workers), strict=True
    ):
        ours = row["cellfuse"]
        peers = "".join(f"{row[name]:10.0f}{row[name] / ours:6.2f}" for name in ("cudnn", "cudnn_tf32"))
        errors = " ".join(f"{row[f'{name}_error']:.0e}" for name in ("cellfuse", "cudnn", "cudnn_tf32"))
        print(
            f"{case} {ours:12.0f}{peers}  {errors}  {row['schedule']}{'' if row['ok'] else '  WRONG'}",
            flush=True,
        )
        rows.append(row)
    for title, belongs in GROUPS.items():
        for peer in ("cudnn", "cudnn_tf32"):
            if ratios := [row[peer] / row["cellfuse"] for row in rows if belongs(row)]:
                mean = statistics.geometric_mean(ratios)
                least = f"least {min(ratios):.2f}x of {len(ratios)} cases"
                print(f"{title}, over {peer}: {mean:.2f}x in geometric mean, {least}")
    return rows


def _prepare_schedules(target: str, candidates: int | None, case: Case) -> Callable[[], Row]:
    if candidates:
        tuning.TRIED, tuning.PLAUSIBLE = candidates, 4.0
    layer = Layer(case, target)
    times = {record.schedule: 1e6 * record.seconds for record in layer.records if hasattr(record, "seconds")}
    return lambda: asdict(case) | {"microseconds": times, "ok": layer.agreed}


def schedules(args: argparse.Namespace) -> list[Row]:
    """What the tuner measures: the loop alone, without the product that is hoisted out of it."""
    cases, rows = _cases(args, [min(*args.steps, tuning.TIMED_STEPS)]), []
    prepare = partial(_prepare_schedules, args.target, args.candidates)
    print(f"{HEADING}  us a step, for each candidate")
    for case, row in zip(cases, measure_all(prepare, cases, args.target, args.workers), strict=True):
        ranked = sorted(row["microseconds"].items(), key=lambda pair: pair[1])
        listed = "; ".join(f"{label}: {time / case.steps:.2f}" for label, time in ranked)
        print(f"{case}  {listed}{'' if row['ok'] else '  WRONG'}", flush=True)
        rows.append(row)
    return rows
