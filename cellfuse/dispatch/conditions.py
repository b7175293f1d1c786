"""Which calls a variant serves: the shapes that it takes, its guards, and the values that it was made for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from cellfuse.dispatch.call import HostCopies
from cellfuse.ir.scope import Guard
from cellfuse.ir.symbolic import Symbol

if TYPE_CHECKING:
    from cellfuse.frontend.probes import Probe

MAX_STORED_VALUES = 8  # of one input


@dataclass(frozen=True)
class Free:
    """A size that may differ between calls. Equal ones are one size."""

    name: str
    hint: int | None  # its value in the call that the variant is made for


Pattern: TypeAlias = dict[str, tuple[int | Free, ...]]  # the shape of each parameter


def free_axes(pattern: Pattern) -> list[Free]:
    return list(dict.fromkeys(axis for shape in pattern.values() for axis in shape if isinstance(axis, Free)))


def without_hints(pattern: Pattern) -> dict[str, list[int | str]]:
    return {name: [x if isinstance(x, int) else x.name for x in shape] for name, shape in pattern.items()}


def hinted(pattern: Pattern, arrays: Mapping[str, Any]) -> Pattern:
    """The pattern with the sizes of arrays that fit it as its hints."""
    return {
        name: tuple(
            axis if isinstance(axis, int) else Free(axis.name, size)
            for axis, size in zip(shape, arrays[name].shape, strict=True)
        )
        for name, shape in pattern.items()
    }


@dataclass(frozen=True)
class Conditions:
    """`symbols` are those of the pattern's free axes, and then those that the probes compute.

    Probes are graphs, which cannot be stored. In stored conditions, `values` and `computed` take their place.
    """

    pattern: Pattern
    symbols: Sequence[Symbol]
    guards: Sequence[Guard]
    read_inputs: Sequence[str]  # the small inputs whose values are read on the host
    depends_on_data: (
        bool  # whether every call has to be checked, even one with the shapes and values of another
    )
    probes: Sequence[Probe] = ()
    values: Mapping[str, np.ndarray] = field(default_factory=dict)  # that these inputs must have
    computed: Sequence[int] = ()  # the sizes that follow from those values

    def sizes(self, inputs: HostCopies, run: Callable[..., np.ndarray]) -> list[int] | None:
        """The value of each symbol in a call, or None if the variant does not serve it.

        `run(segment, sizes)` runs one of its segments.
        """
        if self.depends_on_data and not self.probes:
            return None
        free = _fit(self.pattern, inputs.arrays)
        if free is None or any(inputs[name].tobytes() != x.tobytes() for name, x in self.values.items()):
            return None
        sizes, checked = dict(zip(self.symbols, [*free, *self.computed], strict=False)), 0
        for probe in self.probes:
            guards, checked = self.guards[checked : probe.guard_count], probe.guard_count
            if not all(guard.holds(sizes) for guard in guards) or not probe.bind(sizes, inputs, run):
                return None
        holds = all(guard.holds(sizes) for guard in self.guards[checked:])
        return [sizes[symbol] for symbol in self.symbols] if holds else None

    def storable(self, inputs: Mapping[str, np.ndarray]) -> Conditions:
        """The conditions without probes, for the values of the call that the variant was made for.

        Only a few integers are kept, such as a sample rate or some axes, so that no user's data is stored.
        If those do not decide, the result serves no call, and only tells which pattern to trace again.
        """
        if not self.probes:
            return self
        from cellfuse.ir.folding import mentions

        count = len(free_axes(self.pattern))
        follows_sizes = any(mentions(x.graph, size) for x in self.probes for size in self.symbols[:count])
        is_data = (
            inputs[x].dtype.kind == "f" or inputs[x].size > MAX_STORED_VALUES for x in self.read_inputs
        )
        if self.depends_on_data or follows_sizes or any(is_data):
            return Conditions(self.pattern, (), (), (), depends_on_data=True)
        values = {name: np.array(inputs[name]) for name in self.read_inputs}
        return replace(
            self, probes=(), values=values, computed=[x.scope.hints[x] for x in self.symbols[count:]]
        )


def _fit(pattern: Pattern, arrays: Mapping[str, Any]) -> list[int] | None:
    """The size of each free axis, if the arrays' shapes fit the pattern."""
    if arrays.keys() != pattern.keys():
        return None
    sizes: dict[Free, int] = {}
    for name, wanted in pattern.items():
        shape = arrays[name].shape
        if len(shape) != len(wanted):
            return None
        for size, axis in zip(shape, wanted, strict=True):
            if size != axis if isinstance(axis, int) else size == 0 or sizes.setdefault(axis, size) != size:
                return None
    return list(sizes.values())
