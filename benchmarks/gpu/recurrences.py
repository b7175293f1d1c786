"""Recurrences without a product beside PyTorch loops: forward, and forward plus backward."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import cellfuse
from benchmarks.gpu.measuring import Row, as_input, measure_all, microseconds, torch_device, tuner_records
from cases import recurrences as ours

MAX_ERROR = 1e-4  # of the largest value in each result


def _min_gru(gates: Any, candidates: Any, h: Any) -> Any:
    """Like the other peers, it takes out of the loop what a careful user would."""
    import torch

    updates = gates.sigmoid()
    return torch.stack([h := torch.lerp(h, x, z) for x, z in zip(candidates, updates, strict=True)])


def _selective_scan(x: Any, delta: Any, b: Any, c: Any, a: Any, h: Any) -> Any:
    import torch

    decays, inputs = (delta[..., None] * a).exp(), (delta * x)[..., None] * b[:, :, None]
    states = [h := torch.addcmul(added, decay, h) for decay, added in zip(decays, inputs, strict=True)]
    return (torch.stack(states) @ c[..., None])[..., 0]


def _ctc_lattice(emissions: Any, may_skip: Any) -> Any:
    import torch

    in_blank, in_label = (torch.full_like(emissions[0], ours.IMPOSSIBLE) for _ in range(2))
    in_blank[:, 0] = 0
    for emission in emissions:
        before = in_blank.logaddexp(torch.nn.functional.pad(in_label[:, :-1], (1, 0), value=ours.IMPOSSIBLE))
        in_label = in_label.logaddexp(before.where(may_skip, in_blank)) + emission
        in_blank = before + emission[:, -1:]
    return in_label[:, -1]


class Recurrence(NamedTuple):
    function: Callable[..., Any]
    peer: Callable[..., Any]
    inputs: Callable[..., Sequence[Any]]
    sizes: list[tuple[int, int, int]]  # steps, batch and width


RECURRENCES = {
    "minGRU": Recurrence(
        ours.min_gru, _min_gru, ours.min_gru_inputs, [(4096, 1, 64), (1024, 8, 512), (256, 128, 1024)]
    ),
    "Mamba": Recurrence(
        ours.selective_scan,
        _selective_scan,
        ours.selective_scan_inputs,
        [(2048, 1, 64), (1024, 1, 1536), (256, 8, 1536)],
    ),
    "CTC": Recurrence(
        lambda *arguments: ours.ctc_lattice(*arguments)[:, -1],
        _ctc_lattice,
        ours.ctc_lattice_inputs,
        [(200, 1, 31), (500, 32, 101), (1000, 128, 301)],
    ),
}


def _prepare(target: str, case: tuple[str, tuple[int, int, int], bool]) -> Callable[[], Row]:
    import torch

    name, sizes, backward = case
    function, peer, inputs, _ = RECURRENCES[name]
    tensors = [torch.tensor(x, device=torch_device(target)) for x in inputs(*sizes)]
    arguments = [as_input(x, target) for x in tensors]
    floats = [n for n, x in enumerate(tensors) if x.is_floating_point()]
    gradient = cellfuse.value_and_grad(lambda *xs: (function(*xs) ** 2).sum(), floats)
    compiled = cellfuse.jit(lambda *xs: gradient(*xs)[1] if backward else [function(*xs)], target=target)

    def loop(given: Sequence[Any]) -> Any:
        if not backward:
            return [peer(*given)]
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in given]
        return torch.autograd.grad(peer(*leaves).square().sum(), [leaves[n] for n in floats])

    with tuner_records() as records:
        compiled(*arguments)
    schedules = [x.schedule for x in records if x.levelname == "INFO"]
    agreed = all(x.levelname != "WARNING" for x in records)

    def measure() -> Row:
        runs = {"cellfuse": partial(compiled, *arguments), "torch": partial(loop, tensors)}
        exact = loop([x.double() if x.is_floating_point() else x for x in tensors])
        errors = {
            f"{engine}_error": max(
                float((torch.as_tensor(x) - y).abs().max() / y.abs().max())
                for x, y in zip(run(), exact, strict=True)
            )
            for engine, run in runs.items()
        }
        ok = agreed and errors["cellfuse_error"] < max(MAX_ERROR, 4 * errors["torch_error"])
        row = {"recurrence": name, "sizes": sizes, "backward": backward, "schedules": schedules, "ok": ok}
        return row | errors | microseconds(runs, target)

    return measure


def recurrences(args: argparse.Namespace) -> list[Row]:
    cases = [
        (name, sizes, backward)
        for name, recurrence in RECURRENCES.items()
        for sizes, backward in itertools.product(
            [(12, 3, 7)] if args.tiny else recurrence.sizes, (False, True)
        )
    ]
    rows = []
    print("recurrence steps batch width  backward  cellfuse us  PyTorch us  ratio  errors: ours, PyTorch")
    for x in measure_all(partial(_prepare, args.target), cases, args.target, args.workers):
        sizes = " ".join(f"{n:5}" for n in x["sizes"])
        case = f"{x['recurrence']:10} {sizes}  {'yes' if x['backward'] else 'no':8}"
        times = f"{x['cellfuse']:12.0f} {x['torch']:11.0f} {x['torch'] / x['cellfuse']:6.1f}"
        errors = f"{x['cellfuse_error']:.0e} {x['torch_error']:.0e}"
        print(f"{case} {times}  {errors}  {'; '.join(x['schedules'])}{'  WRONG' * (not x['ok'])}", flush=True)
        rows.append(x)
    return rows
