"""Picks a schedule for each loop and large product by timing a few that suit the device, and notes it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from cellfuse.codegen.cuda.actions import Action, Candidate, Choice
from cellfuse.codegen.cuda.sizing import power_of_two_above
from cellfuse.codegen.cuda.source import Module
from cellfuse.errors import BackendError, InternalError
from cellfuse.runtime.cache import key_of
from cellfuse.runtime.capacity import OutOfMemoryError
from cellfuse.runtime.cuda.device import CudaDevice, UnfitError
from cellfuse.runtime.cuda.execution import Execution, Loaded
from cellfuse.runtime.cuda.trial import SCHEDULE_VARIABLE, Trial, log
from cellfuse.runtime.notes import Address, Notes

TRIED = 6  # candidates in plain float32
TRIED_ON_TENSOR_CORES = 4
PLAUSIBLE = 2.0  # times the lowest estimated cost
PLAUSIBLE_GAIN = 1.3  # the same for tensor cores, which take longer to compile and check
TIMED_STEPS = 128
MARGINS = (0, 16, 40)  # registers


def shortlist(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The candidates to try. Those on tensor cores come on top of the others, as any may be left out."""
    in_float32 = [x for x in candidates if x.tolerance is None]
    on_tensor_cores = [x for x in candidates if x.tolerance and x.cost <= PLAUSIBLE_GAIN * candidates[0].cost]
    tried = _varied(in_float32)[:TRIED] + _varied(on_tensor_cores)[:TRIED_ON_TENSOR_CORES]
    return sorted(tried, key=lambda candidate: candidate is not candidates[0])


def _varied(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The best guess of each family of schedules in turn, since the estimates are weakest across families."""
    seen: dict[str, int] = {}
    ranked = []
    for candidate in candidates:
        if candidate.cost <= PLAUSIBLE * candidates[0].cost:
            seen[candidate.family] = seen.get(candidate.family, 0) + 1
            ranked.append((candidate.cost * 1.15 ** seen[candidate.family], candidate))
    return [candidate for _, candidate in sorted(ranked, key=lambda pair: pair[0])]


def build_lean(candidate: Candidate, spills: Callable[[Module], bool]) -> tuple[Module, Sequence[Action]]:
    """Only the compiler knows how many registers the work takes, so weights make way until nothing spills."""
    for margin in MARGINS:
        module, actions = candidate.build(margin)
        if not spills(module):
            return module, actions
    raise UnfitError("it spills registers")


def row_bucket(choice: Choice, rows: int) -> int:
    """The number of rows to schedule for, if a call has this many."""
    if isinstance(choice.rows, int):
        return rows
    return power_of_two_above(rows) if choice.is_loop else power_of_two_above(rows + 1) // 2


def eligible(choice: Choice, rows: int) -> list[Candidate]:
    """Every candidate, the most promising first and the plain one last, unless the user has named some."""
    candidates = [*choice.candidates(rows), choice.plain]
    if pattern := os.environ.get(SCHEDULE_VARIABLE):
        named = [candidate for candidate in candidates if re.search(pattern, candidate.label)]
        if named:
            return named
        if choice.is_loop:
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
            if choice.is_loop:
                log.info("%d rows: chose %s", rows, label, extra={"schedule": label})
            else:
                log.debug("%d multiplications: chose %s", rows, label, extra={"product": label})
        return self.chosen[choice, rows]

    def _load(self, choice: Choice, candidates: Sequence[Candidate]) -> dict[Candidate, Loaded]:
        """Those that the device can hold, compiled side by side."""

        def load(candidate: Candidate) -> Loaded | None:
            if (choice, candidate.label) in self.by_label:
                return self.by_label[choice, candidate.label]
            is_plain = candidate in (choice.plain, choice.on_noise)
            try:
                module, actions = (
                    candidate.build(0) if is_plain else build_lean(candidate, self.device.spills)
                )
                return Loaded(module, actions, self.device.load(module))
            except UnfitError as error:
                if is_plain:
                    raise InternalError(f"a kernel that should suit any device does not: {error}") from error
                log.debug("%s: %s", candidate.label, error)
                return None

        candidates = list(dict.fromkeys(candidates))
        with ThreadPoolExecutor(min(len(candidates), os.cpu_count() or 1)) as pool:
            results = list(pool.map(load, candidates))
        return {c: loaded for c, loaded in zip(candidates, results, strict=True) if loaded}

    def _pick(self, choice: Choice, rows: int, call: Execution) -> tuple[str, Loaded]:
        candidates = eligible(choice, rows)
        tried = shortlist(candidates)
        if not self.device.tunes or tried == [choice.plain]:
            return next(
                (c.label, x) for c in [*tried, choice.plain] for x in self._load(choice, [c]).values()
            )
        fingerprint = [
            self.device.name,
            str(rows),
            (choice.on_noise or choice.plain).build(0)[0].text(),
            *(f"{c.label} {c.tolerance}" for c in tried),
        ]
        address = Address(key_of("schedule", *fingerprint), is_shared=True)
        remembered = self.notes.read(address)
        for candidate in [*tried, choice.plain]:
            if candidate.label.encode() == remembered and (found := self._load(choice, [candidate])):
                return candidate.label, found[candidate]
        loaded = self._load(choice, [choice.plain, *tried, *filter(None, [choice.on_noise])])
        winner, is_conclusive = self._trial(choice, loaded, call, choice.plain in candidates)
        if is_conclusive:
            self.notes.write(address, winner.label.encode())
        return winner.label, loaded[winner]

    def _trial(
        self, choice: Choice, loaded: dict[Candidate, Loaded], call: Execution, time_plain: bool
    ) -> tuple[Candidate, bool]:
        """The fastest sound candidate, and whether that is worth remembering."""
        try:
            trial = Trial(choice, loaded, call)
        except OutOfMemoryError:
            if choice.is_loop:
                raise
            return choice.plain, False
        times = trial.times(TIMED_STEPS, time_plain)
        return min(times, key=times.__getitem__), trial.is_conclusive
