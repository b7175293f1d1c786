"""Which branches of a model's If nodes a feed takes, and feeds that take the others."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cellfuse.base.options import Options
from cellfuse.errors import CellfuseError
from cellfuse.frontend.body import Step
from cellfuse.frontend.onnx import OnnxModel
from cellfuse.frontend.onnx.taps import Tapped, sites
from cellfuse.model import Model
from cellfuse.tools.check.drawing import OTHER_SPANS, describe_span
from cellfuse.tools.check.guessing import Guess, Guesser

BRANCHES = ("then_branch", "else_branch")
_DRAWS = 4  # of each span, for a condition that holds by chance

Branch = tuple[Step, str]


class Coverage:
    def __init__(self, model: OnnxModel, constants: Mapping[str, Any]) -> None:
        ifs = [x for x in sites(model.body, model.body.outputs) if x.step.op_type == "If"]
        self.taken: set[Branch] = set()
        self.on_data: set[Step] = set()  # those that depend on more than sizes
        self.markers: dict[Branch, str] = {}
        if ifs:
            tapped = Tapped(model.proto, keep_outputs=False)
            self.markers = {(x.step, branch): tapped.mark(x, branch) for x in ifs for branch in BRANCHES}
            self.marked, self.constants = OnnxModel(tapped.proto), constants
            self.runner: Model | None = None

    def add(self, guess: Guess) -> bool:
        """Notes the branches that this feed takes, and returns whether any is new."""
        if not self.markers or guess.attempt is None:
            return False
        try:
            self.runner = self.runner or Model(self.marked, "numpy", Options(), None, self.constants)
            marks = self.runner(guess.feed)
        except CellfuseError:
            return False
        survey = guess.attempt.survey
        self.on_data.update(
            step for step, condition in survey.conditions if condition.node in survey.from_data
        )
        new = {branch for branch, name in self.markers.items() if np.any(marks[name])} - self.taken
        self.taken |= new
        return bool(new)

    def missed(self, on_data: bool) -> list[Branch]:
        """Gives the branches not yet taken, of those If nodes that some feed has reached."""
        reached = {step for step, _ in self.taken if (step in self.on_data) == on_data}
        return [branch for branch in self.markers if branch[0] in reached and branch not in self.taken]

    def further(self, guesser: Guesser, guess: Guess) -> Iterator[tuple[str, Guess]]:
        """Yields feeds with other values or sizes, each of which takes a new branch."""
        if (attempt := guess.attempt) is None:
            return
        for span in [guess.span, *OTHER_SPANS] * _DRAWS:
            if self.missed(on_data=True) and self.add(other := guesser.draw(attempt, span)):
                yield describe_span(span), other
        for resized in guesser.search.neighbours(attempt) if self.missed(on_data=False) else ():
            if self.add(other := guesser.draw(resized, guess.span)):
                changed = (x for x in guesser.search.symbols if resized.sizes[x] != attempt.sizes[x])
                yield ", ".join(f"{x.name!r} = {resized.sizes[x]}" for x in changed), other
            if not self.missed(on_data=False):
                return
