"""The shapes that one variant of a model takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from cellfuse.ir.scope import TYPICAL_SIZE, Scope
from cellfuse.ir.symbolic import Symbol, leaves

_LIKELY_BATCH = 4  # code tuned for few rows loses little on many, but not the other way round


@dataclass(frozen=True)
class Free:
    """A size that may differ between calls. Equal ones are one size."""

    name: str
    hint: int | None


Pattern: TypeAlias = dict[str, tuple[int | Free, ...]]  # the shape of each parameter


def guess_hints(scope: Scope) -> None:
    """Sizes to tune for, where no call has shown any. An axis of samples is longer than one of steps."""
    for symbol in scope.symbols:
        floors = [x for x in scope.guards if x.relation == ">=" and leaves(x.value) == {symbol}]
        least = next((1 << n for n in range(16) if all(x.holds({symbol: 1 << n}) for x in floors)), 1)
        is_batch = "batch" in symbol.name.lower() or symbol.name.lower() in ("b", "n")
        scope.hints.setdefault(symbol, least * (_LIKELY_BATCH if is_batch else TYPICAL_SIZE))


def fit(
    pattern: Pattern, symbols: Mapping[Free, Symbol], arrays: Mapping[str, Any]
) -> dict[Symbol, int] | None:
    """The sizes that the arrays' shapes give, if they fit the pattern."""
    if arrays.keys() != pattern.keys():
        return None
    sizes: dict[Symbol, int] = {}
    for name, wanted in pattern.items():
        shape = arrays[name].shape
        if len(shape) != len(wanted):
            return None
        for size, axis in zip(shape, wanted, strict=True):
            if isinstance(axis, int):
                if size != axis:
                    return None
            elif size == 0 or sizes.setdefault(symbols[axis], size) != size:
                return None
    return sizes
