"""What a check found."""

from __future__ import annotations

import hashlib
import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from cellfuse.base.files import write_atomically
from cellfuse.tools import npz


@dataclass(frozen=True)
class Comparison:
    """How one output compares. `index` is its first wrong element, if the shapes and types agree."""

    output: str
    verdict: Literal["matches", "differs", "undecided"]
    summary: str
    largest_difference: float | None = None
    index: tuple[int, ...] | None = None
    nearer: str | None = None  # to the float64 reference, where they differ: "cellfuse" or "other"
    diverges: bool = False  # plain float32 itself ends up far from float64
    is_near_rounding: bool = False  # it differs, but by little more than float32 does from float64
    telling: bool = True  # a wrong result would have shown
    error: float | None = None  # under a precision: the differences' root mean square, over the output's

    @property
    def ok(self) -> bool:
        return self.verdict == "matches"

    def __str__(self) -> str:
        return f"{self.output!r}: {self.summary}"


@dataclass(frozen=True)
class Difference:
    """The first node whose result differs, on the way to the first output that does."""

    output: str
    index: tuple[int, ...] | None  # in the output
    nearer: str | None
    node: str = ""  # its name in the file, or else that of its result
    op_type: str = ""
    where: str = ""  # as in "GRU node 'encoder', at row 2, step 1"
    row: int | None = None
    step: int | None = None
    frame: int | None = None  # how often the state had been fed back
    details: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "\n  ".join([self.where or f"output {self.output!r}", *self.details])


@dataclass(frozen=True)
class Report:
    """The result of a check. `inputs` are those of the call that differed, or else of the first call."""

    target: str
    against: str
    atol: float
    rtol: float
    comparisons: tuple[Comparison, ...]  # for each output, its worst call
    inputs: dict[str, np.ndarray] = field(repr=False)
    guessed: dict[str, str]  # the inputs that were not given, with what each was taken to be
    calls: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    first_difference: Difference | None = None

    @property
    def ok(self) -> bool:
        return self.first_difference is None

    def raise_for_failure(self) -> None:
        """Raises `AssertionError` with the whole report, so that a test fails rather than errs."""
        if not self.ok:
            raise AssertionError(str(self))

    def save_inputs(self, folder: str | os.PathLike[str] = ".", prefix: str = "inputs") -> Path:
        """Writes `inputs` as an .npz for `--inputs`. It is named by its contents, so it replaces no other."""
        buffer = io.BytesIO()
        npz.write_archive({f"in:{name}": array for name, array in self.inputs.items()}, buffer)
        data = buffer.getvalue()
        path = Path(folder, f"{prefix}-{hashlib.sha256(data).hexdigest()[:10]}.npz")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically({path: data})
        return path

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "matches" if self.ok else "DIFFERS from"
        lines = [f"{self.target} {verdict} {self.against} (atol {self.atol:g}, rtol {self.rtol:g})"]
        lines += [
            f"  input  {npz.describe_input(x, self.inputs[x], self.guessed.get(x))}" for x in self.inputs
        ]
        lines += [f"  calls  {'; '.join(self.calls)}"] * bool(self.calls)
        lines += [f"  output {comparison}" for comparison in self.comparisons]
        lines += [f"  note   {note}" for note in self.notes]
        lines += [f"first difference: {self.first_difference}"] * (not self.ok)
        return "\n".join(lines)
