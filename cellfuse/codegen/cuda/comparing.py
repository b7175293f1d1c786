"""Kernels with which the tuner compares one schedule's results with another's, on the device."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial

from cellfuse.codegen import scalars as s
from cellfuse.codegen.cuda.source import Addresses, Function, Launch, Module
from cellfuse.codegen.cuda.sweep import swept_kernel
from cellfuse.codegen.kernels import Kernel, Store
from cellfuse.ir.graph import BOOL, FLOAT32, HALVES, INT64, is_float
from cellfuse.ir.symbolic import Var, ceildiv

TOLERANCE = 1e-3  # absolute plus relative: far above rounding, far below a wrong term
HALF_TOLERANCE = 1e-2
PEAK_PARTS = 4096


class Comparison:
    """Launches that keep what `buffers` hold, restore it, and compare it with the expected contents.

    `compare` has the launches for each of the candidates' `tolerances`.
    """

    def __init__(
        self, addresses: Addresses, buffers: Sequence[s.Buffer], tolerances: Iterable[float | None]
    ) -> None:
        self.module = Module(addresses)
        self.differs = self.module.buffer("packed", BOOL, 1)
        self.keep: list[Launch] = []
        self.clear: list[Launch] = []  # so that what a short run leaves unwritten does not count as a peak
        self.expect: list[Launch] = []
        self.restore: list[Launch] = []
        self._keep_error_word()
        start = self._launch((), Store(self.differs, 0, s.literal(False, BOOL)))
        self.compare = {tolerance: [start] for tolerance in tolerances}
        for buffer in buffers:
            before, expected = (self.module.buffer("packed", buffer.dtype, buffer.size) for _ in range(2))
            axis = Var("i", buffer.size)
            at, over = axis.expr, partial(self._launch, (axis,))
            self.keep.append(over(Store(before, at, s.load(buffer, at))))
            self.expect.append(over(Store(expected, at, s.load(buffer, at))))
            self.restore.append(over(Store(buffer, at, s.load(before, at))))
            peak = self._peak(expected) if any(self.compare) and is_float(buffer.dtype) else None
            self.clear.append(
                over(Store(buffer, at, s.literal(0, buffer.dtype))) if peak else self.restore[-1]
            )
            for tolerance, launches in self.compare.items():
                agree = _agree(s.load(buffer, at), s.load(expected, at), tolerance, peak)
                fails = -s.as_index(s.cast(agree, INT64), 2)
                launches.append(over(Store(self.differs, 0, s.literal(True, BOOL), (fails,))))

    def _keep_error_word(self) -> None:
        """A trial's made-up values may fail a check that the call's own pass."""
        kept = self.module.buffer("packed", INT64, 1)
        for launches, copy in ((self.keep, "*{0} = *{1};"), (self.restore, "*{1} = *{0};")):
            function = Function(self.module, "compare")
            function.line(copy.format(function.pointer(kept), "(long long*)frame.arena"))
            launches.append(function.finish(1, 1))

    def _launch(self, axes: tuple[Var, ...], store: Store) -> Launch:
        return swept_kernel(Function(self.module, "compare"), Kernel(axes, (store,)))

    def _peak(self, expected: s.Buffer) -> s.Scalar:
        """The largest finite magnitude, which `expect` then finds."""
        peaks, peak = (self.module.buffer("packed", FLOAT32, size) for size in (PEAK_PARTS, 1))
        part, within = Var("part", PEAK_PARTS), Var("within", ceildiv(expected.size, PEAK_PARTS))
        at = within.expr * PEAK_PARTS + part.expr
        size = s.apply("abs", s.cast(s.load(expected, at, [expected.size - 1 - at]), FLOAT32))
        finite = s.apply(
            "where", s.apply("lt", size, s.literal(math.inf, FLOAT32)), size, s.literal(0, FLOAT32)
        )
        self.expect.append(self._launch((part,), Store(peaks, part.expr, s.Fold("max", (within,), finite))))
        self.expect.append(self._launch((), Store(peak, 0, s.Fold("max", (part,), s.load(peaks, part.expr)))))
        return s.load(peak, 0)


def _agree(actual: s.Scalar, expected: s.Scalar, of_peak: float | None, peak: s.Scalar | None) -> s.Scalar:
    if not is_float(actual.dtype):
        return s.apply("eq", actual, expected)
    is_half = actual.dtype in HALVES
    tolerance, dtype = (
        HALF_TOLERANCE if is_half else of_peak or TOLERANCE,
        FLOAT32 if is_half else actual.dtype,
    )
    a, b = s.cast(actual, dtype), s.cast(expected, dtype)
    size = s.cast(peak, dtype) if of_peak and peak else s.apply("add", s.literal(1, dtype), s.apply("abs", b))
    allowed = s.apply("mul", s.literal(tolerance, dtype), size)
    near = s.apply("or", s.apply("eq", a, b), s.apply("le", s.apply("abs", s.apply("sub", a, b)), allowed))
    return s.apply("or", near, s.apply("and", s.apply("ne", a, a), s.apply("ne", b, b)))
