"""Races training steps, losses and `auc` against PyTorch and scikit-learn, on one thread.

Results are compared first. Times are microseconds a call. The GPU report runs the same cases.
"""

from __future__ import annotations

import argparse
import copy
import fnmatch
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import cellfuse
from benchmarks.engines import race
from cases.n_step import stack
from cellfuse import nn
from cellfuse.frontend.python import trees
from cellfuse.runtime.arrays import to_numpy

STEPS, CLASSES = 50, 16
WHOLE_STEPS = [(32, 1), (32, 64), (128, 16), (512, 1), (512, 64)]  # hidden size and batch
# CTC's steps, batch, classes and most labels.
ALIGNMENTS = [(50, 16, 20, 10), (200, 1, 32, 40), (150, 32, 96, 30), (500, 32, 32, 100), (200, 16, 1024, 40)]
Run = Callable[[], Any]
Timer = Callable[[Mapping[str, Run]], dict[str, float]]


@dataclass(frozen=True)
class Place:
    """Where the cases run. PyTorch runs on the CPU beside the emulator."""

    target: str = "cpu"

    @property
    def device(self) -> str:
        return "cuda" if self.target == "cuda" else "cpu"

    def arrays(self, tree: Any) -> Any:
        return self.tensors(tree) if self.target == "cuda" else tree

    def tensors(self, tree: Any, requires_grad: bool = False) -> Any:
        return trees.mapped(lambda x: torch.tensor(x, device=self.device, requires_grad=requires_grad), tree)

    def direct(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The arrays choose every target but the emulator."""
        return self.jit(function) if self.target == "cuda-emulated" else function

    def jit(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return cellfuse.jit(function, target=self.target)


@dataclass(frozen=True)
class Pair:
    ours: Run
    peer: Run
    as_peers: Callable[[Any], Any] = lambda results: results
    tolerance: float = 1e-4  # of the largest value in each result


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    prepare: Callable[[Place], Pair]


def n_step(
    cell: str, hidden: int, batch: int, layers: int, steps: int, in_autograd: bool, place: Place
) -> Pair:
    """Gradients by states, weights and inputs. Only the peer's packing is left out of the time."""
    lengths = [steps, *sorted(np.random.default_rng(0).integers(1, steps + 1, batch - 1), reverse=True)]
    case = stack(cell, lengths, hidden=hidden, inputs=hidden, layers=layers, bidirectional=layers > 1)
    module, states, packed = case.peer(device=place.device)
    layer = case.layer

    def peer() -> Any:
        ys = module(packed, states if cell == "lstm" else states[0])[0].data
        return torch.autograd.grad((ys * ys).sum(), [*states, *module.parameters(), packed.data])

    def loss(*arguments: Any) -> Any:
        ys = np.concatenate(layer(*arguments)[-1])
        return (ys * ys).sum()

    def as_peers(gradients: Any) -> Any:
        return case.as_peers(trees.mapped(to_numpy, gradients))

    if not in_autograd:
        step, arguments = (
            place.jit(cellfuse.value_and_grad(loss, range(len(case.arguments)))),
            place.arrays(case.arguments),
        )
        return Pair(lambda: step(*arguments)[1], peer, as_peers)
    layer, tensors = place.direct(layer), place.tensors(case.arguments, requires_grad=True)
    leaves, structure = trees.flatten(tensors)

    def through_autograd() -> Any:
        ys = torch.cat(layer(*tensors)[-1])
        return torch.autograd.grad((ys * ys).sum(), leaves)

    return Pair(through_autograd, peer, lambda gradients: as_peers(trees.unflatten(structure, gradients)))


class Tagger(torch.nn.Module):
    """Two recurrent layers, and a score for each class at each step."""

    def __init__(self, cell: str, hidden: int) -> None:
        super().__init__()
        directions, kind = 1 + cell.startswith("bi"), cell.removeprefix("bi").upper()
        self.layers = getattr(torch.nn, kind)(hidden, hidden, 2, bidirectional=directions > 1)
        self.scores = torch.nn.Linear(directions * hidden, CLASSES)

    def forward(self, xs: Any) -> Any:
        ys = self.layers(xs)[0]
        return self.scores(ys.data if isinstance(ys, PackedSequence) else ys.flatten(0, 1))


def accelerated(
    cell: str, hidden: int, batch: int, steps: int, is_packed: bool, autocast: bool, place: Place
) -> Pair:
    """A whole step, with the loss and the optimiser. Packed lengths are uniform from a tenth of the steps."""
    torch.manual_seed(0)
    theirs, xs = Tagger(cell, hidden).to(place.device), torch.randn(steps, batch, hidden, device=place.device)
    lengths = [steps, *torch.randint(steps // 10 + 1, steps + 1, [batch - 1]).tolist()]
    given = pack_padded_sequence(xs, lengths, enforce_sorted=False) if is_packed else xs
    labels = torch.randint(CLASSES, [sum(lengths) if is_packed else steps * batch], device=place.device)

    def stepper(model: torch.nn.Module) -> Run:
        parameters = list(model.parameters())
        optimiser = torch.optim.SGD(parameters, 1e-3)

        def step() -> Any:
            optimiser.zero_grad()
            with torch.autocast(place.device) if autocast else nullcontext():
                value = functional.cross_entropy(model(given), labels)
            value.backward()
            optimiser.step()
            return [x.grad for x in parameters]

        return step

    ours = cellfuse.torch.accelerate(copy.deepcopy(theirs))
    return Pair(stepper(ours), stepper(theirs), tolerance=0.1 if autocast else 1e-4)


def ctc(steps: int, batch: int, classes: int, labels: int, place: Place) -> Pair:
    """Through autograd, by scores that both sides give to PyTorch's `log_softmax`."""
    random = np.random.default_rng(0)
    scores = place.tensors(random.standard_normal((steps, batch, classes), np.float32), requires_grad=True)
    lengths = (random.integers(n // 2, n + 1, batch) for n in (steps, labels))
    given = place.tensors([random.integers(1, classes, (batch, labels)), *lengths])

    def step(function: Callable[..., Any]) -> Any:
        value = function(scores.log_softmax(2), *given)
        return value.detach(), *torch.autograd.grad(value, scores)

    # In float32, a gradient is only as exact as sums of logarithms that reach thousands.
    return Pair(partial(step, place.direct(nn.ctc_loss)), partial(step, functional.ctc_loss), tolerance=2e-3)


def layer_norm_lstm(hidden: int, batch: int, steps: int, place: Place) -> Pair:
    """The peer is an eager loop, with its input product and that product's norm taken out."""
    random = np.random.default_rng(0)
    shapes = {
        "W": (hidden, 4 * hidden),
        "R": (hidden, 4 * hidden),
        "bias": (4 * hidden,),
        "c_bias": (hidden,),
    }
    weights = {name: random.uniform(-0.1, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}
    weights |= {name: np.full(n * hidden, 0.3, np.float32) for name, n in [("x", 4), ("h", 4), ("c", 1)]}
    given = [weights, *(random.standard_normal((n, batch, hidden), np.float32) for n in (2, steps))]

    def loss(w: Any, state: Any, xs: Any) -> Any:
        def cell(state: Any, x: Any) -> Any:
            h, c = state
            sums = nn.layer_norm(x @ w["W"], w["x"], w["bias"]) + nn.layer_norm(h @ w["R"], w["h"])
            i, f, a, o = np.split(sums, 4, axis=1)
            c = nn.sigmoid(f) * c + nn.sigmoid(i) * np.tanh(a)
            h = nn.sigmoid(o) * np.tanh(nn.layer_norm(c, w["c"], w["c_bias"]))
            return (h, c), h

        ys = cellfuse.scan(cell, (state[0], state[1]), xs)[1]
        return (ys * ys).sum()

    w, state, xs = place.tensors(given, requires_grad=True)

    def peer() -> Any:
        (h, c), ys = state, []
        for x in functional.layer_norm(xs @ w["W"], [4 * hidden], w["x"], w["bias"]):
            i, f, a, o = (x + functional.layer_norm(h @ w["R"], [4 * hidden], w["h"])).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * a.tanh()
            ys.append(h := o.sigmoid() * functional.layer_norm(c, [hidden], w["c"], w["c_bias"]).tanh())
        return torch.autograd.grad(torch.stack(ys).square().sum(), [*w.values(), state, xs])

    step, arguments = place.jit(cellfuse.value_and_grad(loss, (0, 1, 2))), place.arrays(given)
    return Pair(lambda: step(*arguments)[1], peer)


LOSSES: dict[str, Callable[..., Any]] = {
    "sigmoid_cross_entropy_with_logits": partial(
        functional.binary_cross_entropy_with_logits, reduction="none"
    ),
    "log_loss": partial(functional.binary_cross_entropy, reduction="none"),
    "softmax_cross_entropy": functional.cross_entropy,
    "nll_loss": functional.nll_loss,
    "cumsum": lambda x: torch.cumsum(x, 0),
}


def loss(name: str, size: int, with_gradient: bool, place: Place) -> Pair:
    random, ours, peer = np.random.default_rng(0), getattr(nn, name), LOSSES[name]
    given = [random.standard_normal(size, np.float32)]
    if name in ("softmax_cross_entropy", "nll_loss"):
        classes = 10 if size < 10_000 else 100
        given = [given[0].reshape(-1, classes), random.integers(0, classes, size // classes)]
    elif name != "cumsum":
        given.append(random.integers(0, 2, size).astype(np.float32))
    if name == "log_loss":
        given[0] = random.uniform(0.1, 0.9, size).astype(np.float32)
        ours = partial(ours, epsilon=0)  # PyTorch adds none
    arrays, tensors = place.arrays(given), place.tensors(given)
    if not with_gradient:
        return Pair(partial(place.direct(ours), *arrays), partial(peer, *tensors))
    step = place.jit(cellfuse.value_and_grad(lambda *arguments: ours(*arguments).sum()))
    wrt = tensors[0].requires_grad_()
    return Pair(lambda: step(*arrays)[1], lambda: torch.autograd.grad(peer(*tensors).sum(), wrt))


def auc(curve: str, size: int, place: Place) -> Pair:
    """scikit-learn sorts, on the CPU, and is exact. The buckets are good to about 1e-3."""
    from sklearn import metrics

    random = np.random.default_rng(0)
    scores = random.random(size, np.float32)
    labels = (random.random(size) < scores).astype(np.int64)
    peer = metrics.roc_auc_score if curve == "ROC" else metrics.average_precision_score
    ours = place.direct(partial(nn.auc, curve=curve))
    return Pair(partial(ours, *place.arrays([scores, labels])), partial(peer, labels, scores), tolerance=2e-3)


def cases(tiny: bool = False) -> Iterator[Case]:
    steps, sizes = (4, [1000]) if tiny else (STEPS, [1000, 10_000_000])
    shapes = [(8, 3)] if tiny else list(itertools.product((32, 96, 256), (1, 8, 32)))
    stacks = [(*shape, 1) for shape in shapes] + [(64, 16, 2)] * (not tiny)
    for group, cell, (hidden, batch, layers) in itertools.product(
        ("n_step", "autograd"), ("rnn", "gru", "lstm"), stacks
    ):
        if group == "n_step" or hidden != 96:
            name = f"{'bi' * (layers > 1)}{cell}-h{hidden}-b{batch}" + f"-x{layers}" * (layers > 1)
            yield Case(group, name, partial(n_step, cell, hidden, batch, layers, steps, group == "autograd"))
    models = [(cell, *shape) for cell in ("lstm", "gru") for shape in (shapes if tiny else WHOLE_STEPS)]
    models += [("bilstm", 128, 32), ("rnn", 256, 8)] * (not tiny)
    for model, is_packed, autocast in itertools.product(models, (False, True), (False, True)):
        name = "{}-h{}-b{}".format(*model) + ("-packed" if is_packed else "-dense") + "-autocast" * autocast
        yield Case("accelerate", name, partial(accelerated, *model, steps, is_packed, autocast))
    for alignment in [(12, 3, 5, 3)] if tiny else ALIGNMENTS:
        yield Case("ctc", "t{}-b{}-c{}-s{}".format(*alignment), partial(ctc, *alignment))
    for hidden, batch in shapes:
        yield Case("layer-norm", f"h{hidden}-b{batch}", partial(layer_norm_lstm, hidden, batch, steps))
    for group, name, size in itertools.product(("loss", "loss-gradient"), LOSSES, sizes):
        yield Case(group, f"{name}-{size}", partial(loss, name, size, group != "loss"))
    for curve, size in itertools.product(("ROC", "PR"), sizes):
        yield Case("auc", f"{curve}-{size}", partial(auc, curve, size))


def error_of(pair: Pair, results: Any) -> float:
    ours, theirs = (map(to_numpy, trees.flatten(x)[0]) for x in (pair.as_peers(results), pair.peer()))
    return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in zip(ours, theirs, strict=True)]))


def report(chosen: Sequence[Case], place: Place, timer: Timer) -> list[dict[str, Any]]:
    """Prints a table, and the geometric mean of each group."""
    torch.backends.cudnn.allow_tf32 = False
    line = "| {:<56} | {:>11} | {:>11} | {:>8} | {:>7} | {:>10} |".format
    print(
        line("case", "cellfuse", "peer", "speed-up", "error", "compile, s"), line("-", *["-:"] * 5), sep="\n"
    )
    rows = []
    for case in chosen:
        pair, start = case.prepare(place), time.perf_counter()
        results = pair.ours()
        seconds = time.perf_counter() - start
        error = error_of(pair, results)
        del results
        times = timer({"cellfuse": pair.ours, "peer": pair.peer})
        ratio, ok = times["peer"] / times["cellfuse"], error <= pair.tolerance
        figures = [*(f"{x:,.1f}" for x in times.values()), f"{ratio:.2f}", f"{error:.0e}", f"{seconds:.2f}"]
        print(line(f"{case.group}/{case.name}", *figures) + "  WRONG" * (not ok), flush=True)
        rows.append(
            {"group": case.group, "case": case.name, **times, "ratio": ratio, "error": error, "ok": ok}
        )
    print()
    for group, members in itertools.groupby(rows, lambda row: row["group"]):
        ratios = [row["ratio"] for row in members]
        mean = statistics.geometric_mean(ratios)
        print(f"{group}: {mean:.2f}x in geometric mean of {len(ratios)}, at worst {min(ratios):.2f}x")
    return rows


def _timed(runs: Mapping[str, Run]) -> dict[str, float]:
    """A peer that takes seconds is timed once."""
    start = time.perf_counter()
    runs["peer"]()
    if (seconds := time.perf_counter() - start) < 0.5:
        return race(runs, bursts=7 if seconds < 0.03 else 3)
    return race({"cellfuse": runs["cellfuse"]}, bursts=3) | {"peer": seconds * 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="groups, or names: 'n_step/lstm-*'")
    patterns = parser.parse_args().patterns
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # cellfuse.nn takes the cores that it is allowed
    torch.set_num_threads(1)
    chosen = [
        x for x in cases() if any(p == x.group or fnmatch.fnmatch(f"{x.group}/{x.name}", p) for p in patterns)
    ]
    sys.exit(not all(row["ok"] for row in report(chosen, Place(), _timed)))


if __name__ == "__main__":
    main()
