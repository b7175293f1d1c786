"""Kernels with which the tuner compares one schedule's results with another's, on the device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from cellfuse.codegen import scalars as s
from cellfuse.codegen.cuda.source import Addresses, Function, Launch, Module
from cellfuse.codegen.cuda.sweep import swept_kernel
from cellfuse.codegen.kernels import Kernel, Store
from cellfuse.ir.graph import BOOL, FLOAT32, HALVES, INT64, is_float
from cellfuse.ir.symbolic import Var

TOLERANCE = 1e-3  # absolute plus relative: far above rounding, far below a wrong term
HALF_TOLERANCE = 1e-2


class Comparison:
    """Launches that keep what `buffers` hold, restore it, and compare it with the expected contents."""

    def __init__(self, addresses: Addresses, buffers: Sequence[s.Buffer]) -> None:
        self.module = Module(addresses)
        self.differs = self.module.buffer("packed", BOOL, 1)
        self.keep: list[Launch] = []
        self.expect: list[Launch] = []
        self.restore: list[Launch] = []
        self.compare = [self._launch((), Store(self.differs, 0, s.literal(False, BOOL)))]
        for buffer in buffers:
            before, expected = (self.module.buffer("packed", buffer.dtype, buffer.size) for _ in range(2))
            axis = Var("i", buffer.size)
            at, over = axis.expr, partial(self._launch, (axis,))
            self.keep.append(over(Store(before, at, s.load(buffer, at))))
            self.expect.append(over(Store(expected, at, s.load(buffer, at))))
            self.restore.append(over(Store(buffer, at, s.load(before, at))))
            agree = s.as_index(s.cast(_agree(s.load(buffer, at), s.load(expected, at)), INT64), 2)
            self.compare.append(over(Store(self.differs, 0, s.literal(True, BOOL), (-agree,))))

    def _launch(self, axes: tuple[Var, ...], store: Store) -> Launch:
        return swept_kernel(Function(self.module, "compare"), Kernel(axes, (store,)))


def _agree(actual: s.Scalar, expected: s.Scalar) -> s.Scalar:
    if not is_float(actual.dtype):
        return s.apply("eq", actual, expected)
    tolerance, dtype = (HALF_TOLERANCE, FLOAT32) if actual.dtype in HALVES else (TOLERANCE, actual.dtype)
    a, b = s.cast(actual, dtype), s.cast(expected, dtype)
    allowed = s.apply(
        "mul", s.literal(tolerance, dtype), s.apply("add", s.literal(1, dtype), s.apply("abs", b))
    )
    near = s.apply("or", s.apply("eq", a, b), s.apply("le", s.apply("abs", s.apply("sub", a, b)), allowed))
    return s.apply("or", near, s.apply("and", s.apply("ne", a, a), s.apply("ne", b, b)))
