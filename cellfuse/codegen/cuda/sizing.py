"""The sizes that CUDA schedules are chosen for."""

from cellfuse.ir.scope import TYPICAL_SIZE, estimate
from cellfuse.ir.symbolic import Dim, bounds


def likely(size: Dim) -> int:
    """An estimate that takes no symbol to be small. A schedule for large sizes also suits small ones."""
    number = estimate(size, least=TYPICAL_SIZE)
    return max(number, 1) if bounds(size)[1] > 0 else number  # the guess may be too small for a crop or split


def power_of_two_above(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
