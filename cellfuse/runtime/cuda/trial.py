"""Checks the candidates of a choice against its plain kernels on the device, and times those that agree."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from cellfuse.codegen.cuda.actions import PROBE, Candidate, Choice
from cellfuse.codegen.cuda.comparing import Comparison
from cellfuse.codegen.cuda.source import CAP
from cellfuse.errors import BackendError
from cellfuse.runtime.capacity import OutOfMemoryError
from cellfuse.runtime.cuda.execution import Execution, Loaded

SCHEDULE_VARIABLE = "CELLFUSE_SCHEDULE"
CHECKED_STEPS = 8  # few enough that rounding cannot grow into a real difference

log = logging.getLogger("cellfuse.cuda")


class Trial:
    """Runs in the middle of a call, on that call's data, and leaves its buffers as they were."""

    def __init__(self, choice: Choice, loaded: Mapping[Candidate, Loaded], call: Execution) -> None:
        self.choice, self.loaded, self.call, self.device = choice, loaded, call, call.device
        self.others = [x for x in loaded if x not in (choice.plain, choice.on_noise)]
        tolerances = [x.tolerance for x in self.others]
        self.comparison = Comparison(call.workspace.plan.addresses, choice.writes, tolerances)
        module = self.comparison.module
        copies = self.device.allocate(call.number(module.region_bytes["packed"]))
        self.judge = Loaded(module, (), self.device.load(module), copies)
        self.verdict = copies[1] + call.number(module.locate(self.comparison.differs)[1])
        self.is_conclusive = True  # false if other data, or more free memory, might give another winner

    def times(self, steps: int, time_plain: bool) -> dict[Candidate, float]:
        """The seconds that each sound candidate takes for so many steps. The plain one is always there."""
        plain, checking = self.choice.plain, self._capped(CHECKED_STEPS)
        checking.run_once(self.judge, self.comparison.keep)
        times = {plain: math.inf}
        for candidate in [*[plain] * time_plain, *self._sound()]:
            timed = partial(self._capped(steps).run, self.loaded[candidate])
            seconds = times[candidate] = min(self.device.seconds(timed) for _ in range(5))
            extra = {"schedule": candidate.label, "seconds": seconds} if self.choice.is_loop else {}
            log.debug("%s: %.1f us", candidate.label, 1e6 * seconds, extra=extra)
        checking.run_once(self.judge, self.comparison.restore)
        return times

    def _capped(self, steps: int) -> Execution:
        return Execution(self.call.workspace, {**self.call.sizes, CAP: steps}, self.call.choose)

    def _sound(self) -> list[Candidate]:
        reference = self.choice.on_noise or self.choice.plain
        cap, other_cap = (CHECKED_STEPS, PROBE) if self.choice.is_loop else (PROBE, CHECKED_STEPS)
        # A candidate that agrees without its products, or with others, would agree with wrong ones too.
        idle = self._compare(reference, PROBE, [x for x in self.others if x.tolerance], other_cap)
        if unproven := [x.label for x, agrees in idle.items() if agrees]:
            self.is_conclusive = False
            log.debug("this call's data cannot show whether these are right: %s", ", ".join(unproven))
        proven = [x for x in self.others if not x.tolerance or idle.get(x) is False]
        agree = self._compare(reference, cap, proven, cap)
        for candidate, agrees in agree.items():
            if not agrees:
                log.warning("%s disagrees with the plain schedule and is left out", candidate.label)
        return [candidate for candidate, agrees in agree.items() if agrees]

    def _compare(
        self, reference: Candidate, reference_cap: int, candidates: Sequence[Candidate], cap: int
    ) -> dict[Candidate, bool]:
        """Whether each candidate gives the reference's results. Those that cannot run are left out."""
        if not candidates:
            return {}
        run, comparison, agree = self._capped(cap).run_once, self.comparison, {}
        run(self.judge, comparison.clear)
        self._capped(reference_cap).run_once(self.loaded[reference])
        run(self.judge, comparison.expect)
        for candidate in candidates:
            run(self.judge, comparison.clear)
            if self._succeeds(candidate, partial(run, self.loaded[candidate])):
                run(self.judge, comparison.compare[candidate.tolerance])
                agree[candidate] = not any(self.device.read(self.verdict, 1))
        return agree

    def _succeeds(self, candidate: Candidate, run: Callable[[], None]) -> bool:
        self.device.finish()  # so that a fault from here on is the candidate's
        try:
            run()
        except Exception as error:  # `refusals` loads cuBLAS, which most models never need
            if not isinstance(error, OutOfMemoryError) and not isinstance(error, self.device.refusals):
                raise
            self.is_conclusive &= not isinstance(error, OutOfMemoryError)
            log.debug("%s cannot run and is left out: %s", candidate.label, error)
            return False
        finally:
            self._outlast(candidate)
        return True

    def _outlast(self, candidate: Candidate) -> None:
        """Waits for the candidate. After a fault in a kernel, CUDA fails every call of the process."""
        try:
            self.device.finish()
        except self.device.refusals as error:
            alike = re.sub(r"\d+", r"\\d+", candidate.label)
            raise BackendError(
                f"The GPU faulted while cellfuse tried the schedule {candidate.label!r} ({error}), and this "
                f"process cannot use it again. Fix: restart with {SCHEDULE_VARIABLE}='^(?!{alike}$)'."
            ) from error
