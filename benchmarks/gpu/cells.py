"""Bare LSTM, GRU and RNN layers, their twins in `torch.nn`, and the times of their schedules."""

from __future__ import annotations

import argparse
import itertools
import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from onnx import TensorProto
from onnx.helper import make_tensor_value_info

import cellfuse
from benchmarks.gpu.measuring import Row, as_input, measure_all, torch_device, tuner_records
from cases.building import node
from cases.cells import GATES, cell_case
from cellfuse.runtime.cuda import tuning

MODES = ["dense", "ragged", "bidirectional"]
TORCH_GATE_ORDER = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}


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


def cases_of(args: argparse.Namespace, steps: list[int]) -> list[Case]:
    every = itertools.product(args.cells, args.modes, args.hidden, args.batch, steps)
    return [case for case in itertools.starmap(Case, every) if case.mode != "ragged" or case.batch > 1]


class Layer:
    """One case, compiled and tuned. Inputs are as wide as the cell."""

    def __init__(
        self, case: Case, target: str, precision: str | None = None, goes_back: bool = False
    ) -> None:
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
        self.goes_back, source = goes_back, self.node.model
        if goes_back:
            shape = [case.steps, len(self.node.operands["R"]), case.batch, case.hidden]
            self.cotangent = torch.randn(shape, device=self.device)
            source.graph.input.append(make_tensor_value_info("dY", TensorProto.FLOAT, shape))
            source.graph.node.append(node("Mul", "Y dY", "weighted"))
            self.feed["dY"] = as_input(self.cotangent, target)
            for name in "WRB":  # fed, since training changes them
                self.feed[name] = as_input(torch.tensor(self.node.operands[name], device=self.device), target)
        self.model = cellfuse.compile(source, target=target, precision=precision)
        if goes_back:
            self.model = self.model.grad("weighted", list("XWRB"))
        with tuner_records() as self.records:
            self.run()
        chosen = [record.schedule for record in self.records if record.levelno == logging.INFO]
        self.schedule = "; ".join(chosen)
        self.agreed = all(record.levelno < logging.WARNING for record in self.records)

    def run(self) -> list[Any]:
        return self.model.run(None, self.feed)

    def results_as_peers(self) -> list[Any]:
        """The outputs, and any gradients, in PyTorch's order and layout."""
        import torch

        results = {name: torch.as_tensor(x) for name, x in self.model(self.feed).items()}
        if not self.goes_back:
            return [self.as_peers(results["Y"])]
        weights = self._in_torch_order(*(results[f"{name}_grad"] for name in "WRB"))
        return [self.as_peers(results["Y"]), self.peer_input(results["X_grad"]).data, *weights]

    def as_peers(self, y: Any) -> Any:
        return self.peer_input(y.transpose(1, 2).flatten(2)).data

    def _in_torch_order(self, w: Any, r: Any, b: Any) -> list[Any]:
        import torch

        cell = self.case.cell
        arrays = [
            x for direction in range(len(w)) for x in (w[direction], r[direction], *b[direction].chunk(2))
        ]
        return [torch.cat([x.chunk(GATES[cell])[n] for n in TORCH_GATE_ORDER[cell]]) for x in arrays]

    def peer(self) -> Any:
        import torch

        case, operands = self.case, self.node.operands
        both = case.mode == "bidirectional"
        module = getattr(torch.nn, case.cell)(
            case.hidden, case.hidden, bidirectional=both, device=self.device
        )
        weights = self._in_torch_order(*(torch.tensor(operands[name]) for name in "WRB"))
        module.load_state_dict(dict(zip(module.state_dict(), weights, strict=True)))
        return module

    def peer_input(self, x: Any) -> Any:
        """Packing is left out of the peer's time."""
        from torch.nn.utils.rnn import pack_padded_sequence

        return (
            pack_padded_sequence(x, self.lengths, enforce_sorted=False) if self.case.mode == "ragged" else x
        )


def _prepare_schedules(target: str, candidates: int | None, case: Case) -> Callable[[], Row]:
    if candidates:
        tuning.TRIED, tuning.PLAUSIBLE = candidates, 4.0
    layer = Layer(case, target)
    times = {record.schedule: 1e6 * record.seconds for record in layer.records if hasattr(record, "seconds")}
    return lambda: asdict(case) | {"microseconds": times, "ok": layer.agreed}


def schedules(args: argparse.Namespace) -> list[Row]:
    """What the tuner measures: the loop alone, without the product that is hoisted out of it."""
    cases, rows = cases_of(args, [min(*args.steps, tuning.TIMED_STEPS)]), []
    prepare = partial(_prepare_schedules, args.target, args.candidates)
    print(f"{HEADING}  us a step, for each candidate")
    for case, row in zip(cases, measure_all(prepare, cases, args.target, args.workers), strict=True):
        ranked = sorted(row["microseconds"].items(), key=lambda pair: pair[1])
        listed = "; ".join(f"{label}: {time / case.steps:.2f}" for label, time in ranked)
        print(f"{case}  {listed}{'' if row['ok'] else '  WRONG'}", flush=True)
        rows.append(row)
    return rows
