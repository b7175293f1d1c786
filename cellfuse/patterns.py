"""The shapes that one variant of a model takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from cellfuse.ir.symbolic import Symbol


@dataclass(frozen=True)
class Free:
    """A size that may differ between calls. Equal ones are one size."""

    name: str
    hint: int | None


Pattern: TypeAlias = dict[str, tuple[int | Free, ...]]  # the shape of each parameter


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
