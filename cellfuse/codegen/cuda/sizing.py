"""The sizes that CUDA schedules are chosen for."""

from cellfuse.ir.scope import TYPICAL_SIZE
from cellfuse.ir.symbolic import Dim, Symbol, bounds, evaluate, leaves


def likely(size: Dim) -> int:
    """Takes no symbol to be small: a schedule for large sizes is cheap at small ones, not vice versa."""
    symbols = [leaf for leaf in leaves(size) if isinstance(leaf, Symbol)]
    number = int(evaluate(size, {s: max(s.scope.hints.get(s, 0), TYPICAL_SIZE) for s in symbols}))
    return max(number, 1) if bounds(size)[1] > 0 else number  # the guess may be too small for a crop or split


def power_of_two_above(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
