"""A launch plan: what the host does in one call. The GPU and the emulator run the same one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from cellfuse.codegen.cuda.source import Launch, Module
from cellfuse.codegen.scalars import Buffer
from cellfuse.ir.symbolic import Dim

# A call's own data may hide a fault, as zeros do. So the tuner also runs candidates with this cap. A loop on
# tensor cores then leaves its products out, which must show. A product outside loops multiplies noise.
PROBE = 7


@dataclass(frozen=True)
class Limits:
    """What a device can hold."""

    multiprocessors: int
    shared_bytes: int  # for one block
    clusters: tuple[tuple[int, int], ...] = ()  # a cluster size, and how many such clusters run at once
    registers: int = 65536  # for one block
    threads: int = 1024
    major: int = 8  # of its compute capability


H100 = Limits(132, 227 * 1024, ((2, 66), (4, 30), (8, 15), (16, 7)), major=9)


@dataclass(frozen=True)
class Matrix:
    """Element (b, i, j) is `buffer[offset + b * batch_stride + i * row_stride + j * column_stride]`."""

    buffer: Buffer
    offset: Dim
    batch_stride: Dim
    row_stride: Dim
    column_stride: Dim


@dataclass(frozen=True, eq=False)
class Gemm:
    """`result = factor * left @ right`, by cuBLAS. `result` is row-major; the others may be either.

    The operands are float32 or float16, and the sums float32.
    """

    left: Matrix
    right: Matrix
    result: Matrix
    batch: Dim
    rows: Dim
    columns: Dim
    inner: Dim
    module: Module | None = None  # if it owns the operands
    factor: float = 1.0
    adds: bool = False  # to what `result` holds


@dataclass(frozen=True, eq=False)
class Steps:
    """Runs `body` `count` times. Kernels find the step as a counter in memory plus their launch's tick.

    `advance` adds its own tick to the counter, so a run of `chunk` steps can be replayed as one graph.
    """

    count: Dim
    body: Sequence[Action]
    advance: Launch
    chunk: int


@dataclass(frozen=True, eq=False)
class Select:
    flag: Buffer
    if_true: Sequence[Action]
    if_false: Sequence[Action]


@dataclass(frozen=True, eq=False)
class Until:
    """Runs `body` until the flag is false."""

    flag: Buffer
    body: Sequence[Action]


@dataclass(frozen=True, eq=False)
class Candidate:
    """One way to run the loops of a `Choice`."""

    label: str
    build: Callable[[int], tuple[Module, Sequence[Action]]]  # takes the registers to leave unused
    family: str = ""  # candidates of one family differ only in detail
    cost: float = math.inf  # a guess, comparable only with those of the other candidates
    tolerance: float | None = None  # if it uses tensor cores: how far it may be off, as a share of the peak


@dataclass(frozen=True, eq=False)
class Choice:
    """Loops, or a large product, whose schedule is picked for the device and the number of rows on first use.

    Every candidate obeys the frame's `cap` on the number of steps, so that trials are short.
    """

    plain: Candidate
    candidates: Callable[[int], Sequence[Candidate]]  # for so many rows, the most promising first
    rows: Dim  # for a product, its multiplications
    writes: tuple[Buffer, ...]
    origins: tuple[str, ...]
    on_noise: Candidate | None = None  # a product's plain kernel, for comparisons at the cap `PROBE`

    @property
    def is_loop(self) -> bool:
        return self.on_noise is None


Action: TypeAlias = Launch | Gemm | Steps | Select | Until | Choice
