"""Products whose operands are narrower than their sums, and the functions that make such operands.

Only a target's last passes build these, so no other pass or transform meets them. Where an instruction
multiplies several narrow numbers at once, they travel together as one int32, which is called a *word*.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cellfuse.ir import primitives as p
from cellfuse.ir.graph import BFLOAT16, FLOAT16, FLOAT32, INT32, TensorType

INT8, UINT8 = np.dtype(np.int8), np.dtype(np.uint8)


@dataclass(frozen=True)
class Operands:
    """The types of the numbers that a product reads, and of its sum."""

    name: str
    left: np.dtype
    right: np.dtype
    accumulator: np.dtype
    count: int = 1  # numbers in each element. With several, the elements are words
    term: str = "mul"  # the scalar function that multiplies two elements

    def types(self, left: TensorType, right: TensorType) -> list[TensorType]:
        """The operands' types once they are widened."""
        stored = (self.left, self.right) if self.count == 1 else (INT32, INT32)
        p.require((left.dtype, right.dtype) == stored, f"{left} and {right} are not {self.name}")
        return [TensorType(self.accumulator, x.shape) for x in (left, right)]

    def total(self, multiply: Callable[..., Any], left: np.ndarray, right: np.ndarray) -> Any:
        """What `multiply` gives on the widened numbers."""
        a, b = (
            np.ascontiguousarray(x)[..., None].view(dtype).astype(self.accumulator)
            for x, dtype in ((left, self.left), (right, self.right))
        )
        return sum(multiply(a[..., n], b[..., n]) for n in range(self.count))


PAIRS = Operands("bfloat16", BFLOAT16, BFLOAT16, FLOAT32, 2, "mul_pairs")
BYTES = Operands("int8", UINT8, INT8, INT32, 4, "mul_bytes")
SIGNED_BYTES = Operands("int8", INT8, INT8, INT32, 4, "mul_signed_bytes")
WEIGHTS_ALONE = {
    x.name: Operands(f"{x.name} weights", FLOAT32, x, FLOAT32) for x in (FLOAT16, BFLOAT16, INT8)
}
# Float32 operands that a kernel may round to float16's 11 bits as it reads them, but never to its range.
ROUNDABLE = Operands("float16", FLOAT32, FLOAT32, FLOAT32, 1, "mul_roundable")
# Each of these is only ever the body of a sum.
TERMS = {x.term: x.accumulator for x in (PAIRS, BYTES, SIGNED_BYTES, ROUNDABLE)}


@dataclass(frozen=True)
class NarrowDot(p.Dot):
    operands: Operands

    def infer(self, left: TensorType, right: TensorType) -> TensorType:
        return super().infer(*self.operands.types(left, right))

    def evaluate(self, left: np.ndarray, right: np.ndarray) -> Any:
        return self.operands.total(super().evaluate, left, right)


@dataclass(frozen=True)
class NarrowConv(p.Conv):
    operands: Operands

    def infer(self, x: TensorType, w: TensorType) -> TensorType:
        return super().infer(*self.operands.types(x, w))

    def evaluate(self, x: np.ndarray, w: np.ndarray) -> Any:
        return self.operands.total(p.Conv(self.windows, self.groups).evaluate, x, w)


def pair(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Words of two numbers, each rounded to bfloat16."""
    return np.stack([low, high], -1).astype(BFLOAT16).view(INT32)[..., 0]


# Each function's NumPy meaning, and the type of its result.
RECODINGS: dict[str, tuple[Callable[..., Any], np.dtype]] = {
    "bits": (lambda x: x.view(INT32), INT32),
    "from_bits": (lambda x: x.view(FLOAT32), FLOAT32),
    "pair": (pair, INT32),
}


@dataclass(frozen=True)
class Recode(p.Elementwise):
    """A function of `RECODINGS`: between float32 and its bits, or from two float32 to a word of bfloat16."""

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(RECODINGS[self.function][1], operands[0].shape)

    def evaluate(self, *operands: np.ndarray) -> Any:
        return RECODINGS[self.function][0](*operands)


RESULT_TYPES = TERMS | {name: dtype for name, (_, dtype) in RECODINGS.items()}
