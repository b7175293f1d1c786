"""A model that takes whole sequences, as one that takes blocks and has state ports."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from cellfuse.base.concurrency import Recent, cached_property
from cellfuse.base.tensor_info import TensorInfo, dtype_named
from cellfuse.batching.forms import Pairs
from cellfuse.dispatch.signature import Signature
from cellfuse.dispatch.source import ModelSource, Shapes
from cellfuse.errors import InputError, compiling
from cellfuse.ir.scope import Scope, specialise
from cellfuse.runtime.cache import key_of
from cellfuse.streaming.along.axes import Axes, block_length, time_labels
from cellfuse.streaming.finding import Model

if TYPE_CHECKING:
    from cellfuse.frontend.probes import Imported
    from cellfuse.streaming.along.tracing import Traced

MAX_TRACES = 8


@dataclass(frozen=True)
class Outline:
    """How a model streams, in JSON's types, so that a saved model knows it without a trace."""

    axes: Axes
    pairs: Pairs  # the model's own
    hop: int
    delay: dict[str, int]  # for each output that callers see
    output_axes: Axes  # of those that have time
    state: dict[str, tuple[str, list[int | None]]]  # the dtype and the shape


class AlongSource(ModelSource):
    """Its outputs are those that callers see, and then one for each state.

    A block may have any length, unless `keeps_pins` holds it to one that the model was pinned to.
    """

    def __init__(self, model: Model, axes: Axes, pairs: Pairs | None, keeps_pins: bool = False) -> None:
        self.model, self._axes, self._pairs = model.source, axes, pairs
        whole, (name, axis) = self.model.signature, next(iter(axes.items()))
        self.label = str(time_labels(whole)[name][axis])
        self.key = key_of(self.model.note_key("along"), repr([axes, pairs]))
        self._is_int8 = model.store.options.precision == "int8"
        self._traces = Recent["Traced"](MAX_TRACES)
        self.outline = found = Outline(
            *model.store.remembered(self.key, lambda: astuple(_outline(self._general)))
        )
        ports = found.pairs.values()

        def in_blocks(info: TensorInfo) -> TensorInfo:
            if (n := found.axes.get(info.name)) is None or info.shape is None:
                return info
            is_kept = keeps_pins and isinstance(info.shape[n], int)
            return (
                info if is_kept else replace(info, shape=(*info.shape[:n], self.label, *info.shape[n + 1 :]))
            )

        state = [TensorInfo(x, dtype_named(dtype), tuple(shape)) for x, (dtype, shape) in found.state.items()]
        inputs = [*map(in_blocks, whole.inputs.values()), *(x for x in state if x.name not in ports)]
        optional = [x for x in whole.optional.values() if x.name in ports]
        self.signature = Signature(
            SimpleNamespace(inputs=inputs, overridable=optional), float64=whole.float64
        )
        self.signature.constants, self.signature.seeds = whole.constants, whole.seeds
        shown = [x for x in self.model.outputs if x.name in found.delay]
        self.outputs = [*shown, *(replace(x, name=f"next value of {x.name}") for x in state)]
        self.pairs = {y.name: x.name for y, x in zip(self.outputs[len(shown) :], state, strict=True)}

    def default(self, name: str) -> np.ndarray:
        return self.model.default(name)

    @compiling()
    def trace(self, scope: Scope, shapes: Shapes, inputs: Any, run: Any = None) -> Imported:
        from cellfuse.frontend.probes import Imported

        block_length(shapes, self.outline.axes, self.outline.hop)
        return Imported(self.traced(shapes).graph(shapes), scope, ())

    def traced(self, shapes: Shapes) -> Traced:
        """The transformed model for these shapes. Nearly every model has one for all."""
        if self._general.sizes(shapes) is not None:
            return self._general
        axes = self.outline.axes
        fixed = {
            name: [0 if n == axes.get(name) else specialise(size) for n, size in enumerate(shapes[name])]
            for name in filter(shapes.__contains__, self._general.inputs)
        }
        traced = self._traces.get(repr(fixed)) or self._traces.put(
            repr(fixed), self._trace(axes, self.outline.pairs, fixed)
        )
        if _without_sizes(_outline(traced)) != _without_sizes(self.outline):
            raise InputError(
                "how this model streams depends on the sizes of its other axes. Fix: pin those with shapes=."
            )
        return traced

    def block_shapes(self, state: Shapes) -> dict[str, list[int]]:
        return self._general.block_shapes(state)

    @cached_property
    def _general(self) -> Traced:
        return self._trace(self._axes, self._pairs, {})

    @compiling()
    def _trace(self, axes: Axes, pairs: Pairs | None, fixed: Mapping[str, Sequence[int]]) -> Traced:
        from cellfuse.streaming.along.tracing import Traced

        return Traced(self.model, axes, self.label, pairs, fixed, self._is_int8)


def _outline(traced: Traced) -> Outline:
    return Outline(
        traced.axes,
        traced.pairs,
        traced.block.hop,
        {name: timing.delay if timing else 0 for name, timing in traced.outputs.items()},
        {name: timing.axis for name, timing in traced.outputs.items() if timing},
        {
            name: (x.dtype.name, [n if isinstance(n, int) and traced.is_general else None for n in x.shape])
            for name, x in traced.state.items()
        },
    )


def _without_sizes(outline: Outline) -> Any:
    return replace(outline, state={}), [(name, x[0], len(x[1])) for name, x in outline.state.items()]
