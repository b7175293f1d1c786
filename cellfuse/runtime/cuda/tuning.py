"""Picks a schedule for each loop: by the device's limits, then by timing a few, and notes the winner."""

from __future__ import annotations

import logging
import math
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from cellfuse.codegen.cuda.actions import Action, Candidate, Choice
from cellfuse.codegen.cuda.comparing import Comparison
from cellfuse.codegen.cuda.sizing import power_of_two_above
from cellfuse.codegen.cuda.source import CAP, Module
from cellfuse.errors import BackendError
from cellfuse.runtime.cache import key_of
from cellfuse.runtime.cuda.device import CudaDevice, UnfitError
from cellfuse.runtime.cuda.execution import Execution, Loaded
from cellfuse.runtime.notes import Address, Notes

SCHEDULE_VARIABLE = "CELLFUSE_SCHEDULE"
TRIED = 6  # candidates
PLAUSIBLE = 2.0  # times the lowest estimated cost
CHECKED_STEPS = 8  # few enough that rounding cannot grow into a real difference
TIMED_STEPS = 128
MARGINS = (0, 16, 40)  # registers

log = logging.getLogger("cellfuse.cuda")


def shortlist(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The best guess of each family of schedules in turn, since the estimates are weakest across families."""
    seen: dict[str, int] = {}
    ranked = []
    for candidate in candidates:
        if candidate.cost <= PLAUSIBLE * candidates[0].cost:
            seen[candidate.family] = seen.get(candidate.family, 0) + 1
            ranked.append((candidate.cost * 1.15 ** seen[candidate.family], candidate))
    return [candidate for _, candidate in sorted(ranked, key=lambda pair: pair[0])[:TRIED]]


def build_lean(candidate: Candidate, spills: Callable[[Module], bool]) -> tuple[Module, Sequence[Action]]:
    """Only the compiler knows how many registers the work takes, so weights make way until nothing spills."""
    for margin in MARGINS:
        module, actions = candidate.build(margin)
        if not spills(module):
            return module, actions
    raise UnfitError("it spills registers")


def row_bucket(choice: Choice, rows: int) -> int:
    """The number of rows to schedule for, if a call has this many."""
    return rows if isinstance(choice.rows, int) else power_of_two_above(rows)


def eligible(choice: Choice, rows: int) -> list[Candidate]:
    """Every candidate, the most promising first and the plain one last, unless the user has named some."""
    candidates = [*choice.candidates(rows), choice.plain]
    if pattern := os.environ.get(SCHEDULE_VARIABLE):
        candidates = [candidate for candidate in candidates if re.search(pattern, candidate.label)]
        if not candidates:
            raise BackendError(
                f"No schedule of this loop matches {pattern!r}. Fix: unset {SCHEDULE_VARIABLE}."
            )
    return candidates


class Tuner:
    """A loop keeps its schedule for each power of two of rows, so that equal calls give equal bits."""

    def __init__(self, device: CudaDevice, notes: Notes) -> None:
        self.device, self.notes = device, notes
        self.chosen: dict[tuple[Choice, int], Loaded] = {}
        self.by_label: dict[tuple[Choice, str], Loaded] = {}

    def choose(self, choice: Choice, call: Execution) -> Loaded:
        rows = row_bucket(choice, call.number(choice.rows))
        if (choice, rows) not in self.chosen:
            label, loaded = self._pick(choice, rows, call)
            self.chosen[choice, rows] = self.by_label[choice, label] = loaded
            log.info("%d rows: chose %s", rows, label, extra={"schedule": label})
        return self.chosen[choice, rows]

    def _load(self, choice: Choice, candidates: Sequence[Candidate]) -> dict[str, Loaded]:
        """Those that the device can hold, compiled side by side."""

        def load(candidate: Candidate) -> Loaded | None:
            if (choice, candidate.label) in self.by_label:
                return self.by_label[choice, candidate.label]
            try:
                is_plain = candidate is choice.plain
                module, actions = (
                    candidate.build(0) if is_plain else build_lean(candidate, self.device.spills)
                )
                return Loaded(module, actions, self.device.load(module))
            except UnfitError as error:
                log.debug("%s: %s", candidate.label, error)
                return None

        with ThreadPoolExecutor(min(len(candidates), os.cpu_count() or 1)) as pool:
            results = list(pool.map(load, candidates))
        return {c.label: loaded for c, loaded in zip(candidates, results, strict=True) if loaded}

    def _pick(self, choice: Choice, rows: int, call: Execution) -> tuple[str, Loaded]:
        candidates = eligible(choice, rows)
        tried = shortlist(candidates)
        if not self.device.tunes or tried == [choice.plain]:
            return next(x for c in [*tried, choice.plain] for x in self._load(choice, [c]).items())
        fingerprint = [
            self.device.name,
            str(rows),
            choice.plain.build(0)[0].text(),
            *(c.label for c in tried),
        ]
        address = Address(key_of("schedule", *fingerprint), is_shared=True)
        remembered = self.notes.read(address)
        for candidate in [*tried, choice.plain]:
            if candidate.label.encode() == remembered and (found := self._load(choice, [candidate])):
                return found.popitem()
        loaded = self._load(choice, [choice.plain, *tried])
        times = self._trial(choice, loaded, call, time_plain=choice.plain in candidates)
        winner = min(times, key=times.__getitem__)
        self.notes.write(address, winner.encode())
        return winner, loaded[winner]

    def _trial(
        self, choice: Choice, loaded: dict[str, Loaded], call: Execution, time_plain: bool
    ) -> dict[str, float]:
        """Times the candidates that agree with the plain schedule, on the call's own data."""

        def capped(steps: int) -> Execution:
            return Execution(call.workspace, {**call.sizes, CAP: steps}, call.choose)

        comparison = Comparison(call.workspace.plan.addresses, choice.writes)
        module, checking = comparison.module, capped(CHECKED_STEPS)
        copies = self.device.allocate(call.number(module.region_bytes["packed"]))
        judge = Loaded(module, (), self.device.load(module), copies)
        checking.run_once(judge, comparison.keep)
        checking.run_once(loaded[choice.plain.label])
        checking.run_once(judge, comparison.expect)
        times = {choice.plain.label: math.inf}
        for label, candidate in loaded.items():
            checking.run_once(judge, comparison.restore)
            checking.run_once(candidate)
            checking.run_once(judge, comparison.compare)
            if any(self.device.read(copies[1] + call.number(module.locate(comparison.differs)[1]), 1)):
                log.warning("%s disagrees with the plain schedule and is left out", label)
            elif time_plain or label != choice.plain.label:
                timed = partial(capped(TIMED_STEPS).run, candidate)
                seconds = times[label] = min(self.device.seconds(timed) for _ in range(5))
                log.debug("%s: %.1f us", label, 1e6 * seconds, extra={"schedule": label, "seconds": seconds})
        checking.run_once(judge, comparison.restore)
        return times
