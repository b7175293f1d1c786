"""A source is what can be traced into a graph: a file, a Python function, or a transformed model."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from cellfuse.base.tensor_info import TensorInfo
from cellfuse.dispatch.call import HostCopies
from cellfuse.dispatch.conditions import Free, Pattern, free_axes
from cellfuse.dispatch.signature import Signature
from cellfuse.ir.scope import Scope, forced_sizes
from cellfuse.ir.symbolic import Atom, Dim, leaves
from cellfuse.runtime.cache import key_of

if TYPE_CHECKING:
    from cellfuse.frontend.probes import Imported, RunSegment

Shapes = Mapping[str, Sequence[Dim]]


@dataclass(frozen=True)
class Translation:
    """A source's graph for every call whose shapes fit `pattern`."""

    pattern: Pattern
    imported: Imported


class Source:
    """`key` tells a source from others in its store. Without one, its code is found only by tracing it."""

    key: str | None = None
    has_segments = False  # as far as is known

    @property
    def is_large(self) -> bool:
        """Whether compiling it is likely to take seconds."""
        return False

    def axes(self, name: str, shape: tuple[int, ...], exact: bool) -> tuple[int | Free, ...]:
        """One input's part of the pattern for a new variant. The first variant is `exact`."""
        raise NotImplementedError

    def trace(
        self,
        scope: Scope,
        shapes: Shapes,
        inputs: Mapping[str, np.ndarray] | None,
        run: RunSegment | None = None,
    ) -> Imported:
        """The graph for inputs of these shapes. Their values are read only where a decision needs them."""
        raise NotImplementedError

    def translate(
        self, pattern: Pattern, inputs: HostCopies | None = None, run: RunSegment | None = None
    ) -> Translation:
        """Traces the source with a symbol for each free axis."""
        scope = Scope()
        symbols = {axis: scope.symbol(axis.name, axis.hint).expr for axis in free_axes(pattern)}
        shapes = {
            name: [x if isinstance(x, int) else symbols[x] for x in axes] for name, axes in pattern.items()
        }
        return Translation(pattern, self.trace(scope, shapes, inputs, run))

    def translate_tightly(
        self, pattern: Pattern, inputs: HostCopies | None = None, run: RunSegment | None = None
    ) -> Translation:
        """Traces again if the guards force two sizes to be equal, or one to be a number.

        Sizes that the algebra knows to be equal simplify and fuse. Those that only a guard ties do not.
        """
        translation = self.translate(pattern, inputs, run)
        if translation.imported.depends_on_data:  # its segments have been compiled, and tightened one by one
            return translation
        scope = translation.imported.scope
        axes: dict[Atom, Free] = dict(zip(scope.symbols, free_axes(pattern), strict=False))
        known = forced_sizes(scope.guards, axes)
        images = {axes[s]: v if isinstance(v, int) else axes[min(leaves(v))] for s, v in known.items()}
        tighter = {
            name: tuple(axis if isinstance(axis, int) else images.get(axis, axis) for axis in shape)
            for name, shape in pattern.items()
        }
        return self.translate(tighter, inputs, run) if images else translation


class ModelSource(Source):
    """A source with declared inputs and outputs, which streams, batches and export can work on."""

    signature: Signature
    outputs: Sequence[TensorInfo]

    def default(self, name: str) -> np.ndarray:
        """The value of an input that need not be fed."""
        raise NotImplementedError

    def axes(self, name: str, shape: tuple[int, ...], exact: bool) -> tuple[int | Free, ...]:
        labels = self.signature.accepted[name].labels(len(shape))
        return tuple(
            size if exact or size == 0 or isinstance(label, int) else Free(label, size)
            for size, label in zip(shape, labels, strict=True)
        )

    def note_key(self, label: str) -> str:
        """The key of a note about this source, which holds for its pins alone."""
        return key_of(self.key or "", repr(self.signature.accepted), label)

    def declared_pattern(self) -> Pattern:
        from cellfuse.frontend.probes import NeedsCallError

        pattern: Pattern = {}
        for name, info in self.signature.inputs.items():
            if info.shape is None:
                raise NeedsCallError(
                    f"the file gives no rank for input {name!r}. "
                    "Fix: pin it with shapes= (--shape NAME=1,576)."
                )
            pattern[name] = tuple(x if isinstance(x, int) else Free(x, None) for x in info.labels())
        return pattern

    def declared(self) -> Imported:
        """The graph at the declared and pinned shapes. The error names what else has to be pinned."""
        return self.translate_tightly(self.declared_pattern()).imported

    def at(self, feed: Mapping[str, np.ndarray]) -> Imported:
        """The graph for exactly this feed, with parameters in its order."""
        return self.trace(Scope(), {name: array.shape for name, array in feed.items()}, feed)

    def requiring(self, optional: Collection[str]) -> Self:
        """The same source, in which these inputs must be fed although they have defaults. They come last."""
        other = copy(self)
        signature = other.signature = copy(self.signature)
        signature.inputs = signature.inputs | {n: x for n, x in signature.optional.items() if n in optional}
        return other
