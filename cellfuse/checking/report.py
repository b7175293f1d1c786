"""What a check found."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Comparison:
    """One output. `index` is its first element that does not match, if the shapes and types agree."""

    output: str
    ok: bool
    summary: str
    largest_difference: float | None = None
    index: tuple[int, ...] | None = None

    def __str__(self) -> str:
        return f"{self.output!r}: {self.summary}"


@dataclass(frozen=True)
class Report:
    target: str
    against: str
    atol: float
    rtol: float
    comparisons: tuple[Comparison, ...]
    inputs: dict[str, np.ndarray] = field(repr=False)
    guessed: tuple[str, ...]  # the inputs that were drawn at random

    @property
    def ok(self) -> bool:
        return self.first_difference is None

    @property
    def first_difference(self) -> Comparison | None:
        return next((comparison for comparison in self.comparisons if not comparison.ok), None)

    def raise_for_failure(self) -> None:
        """Raises `AssertionError` with the whole report, so that a test fails rather than errs."""
        if not self.ok:
            raise AssertionError(str(self))

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "matches" if self.ok else "DIFFERS from"
        lines = [f"{self.target} {verdict} {self.against} (atol {self.atol:g}, rtol {self.rtol:g})"]
        for name, array in self.inputs.items():
            origin = "random" if name in self.guessed else "given"
            lines.append(f"  input  {name!r}: {origin} {describe_array(array)}")
        return "\n".join([*lines, *(f"  output {comparison}" for comparison in self.comparisons)])


def describe_array(array: np.ndarray) -> str:
    text = f"{array.dtype} {list(array.shape)}"
    if not array.size:
        return text
    numbers = array if array.dtype.kind in "iu" else array.astype(np.float64)
    low, high = (str(x) if array.dtype.kind in "iu" else f"{x:.6g}" for x in (numbers.min(), numbers.max()))
    return f"{text} = {low}" if array.size == 1 else f"{text} in {low}..{high}"
