"""A model compiled for many items in one call: streams side by side, frames in turn, or padded requests."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from cellfuse.batching.forms import LENGTHS, Form, UnstackableError, changed_shape, shown_results
from cellfuse.dispatch.patterns import Free
from cellfuse.dispatch.variants import HostCopies, Variants, VariantTable
from cellfuse.ir import closure, ops
from cellfuse.ir.batch import batch
from cellfuse.ir.closure import Values
from cellfuse.ir.folding import mentions
from cellfuse.ir.graph import INT64, Graph, TensorType, Value
from cellfuse.ir.scope import Scope, same_shape
from cellfuse.ir.symbolic import Dim, Symbol, leaves
from cellfuse.ir.transforms.padding import PaddingMattersError, with_padding

if TYPE_CHECKING:
    from cellfuse.frontend.probes import Imported


class StackedVariants(VariantTable):
    """The count of items and the padded length are symbolic from the first call on."""

    def __init__(self, model: Variants, form: Form) -> None:
        super().__init__(replace(model.options, dump=None))
        self.model, self.form, self.unstacked = model, form, form.unstacked
        label = repr([sorted(form.shared), form.state, form.in_turn, sorted(form.padded)])
        self._stored = model._stored and model._stored.derived(
            label, {(name, n + 1) for name, n in form.padded}
        )

    def _axes(self, name: str, shape: tuple[int, ...], exact: bool) -> tuple[int | Free, ...]:
        if name in self.unstacked:
            return self.model._axes(name, shape, exact)
        own = () if name == LENGTHS else self.model._axes(name, shape[1:], exact)
        padded = (
            Free("padded length", shape[n + 1]) if (name, n) in self.form.padded else x
            for n, x in enumerate(own)
        )
        return Free("stacked items", shape[0]), *padded

    def _import(
        self, scope: Scope, shapes: Mapping[str, Sequence[Dim]], values: HostCopies | None, run: Any
    ) -> Imported:
        assert values is not None
        stacked = [name for name in shapes if name not in self.unstacked]
        own = {name: shape[name in stacked :] for name, shape in shapes.items() if name != LENGTHS}
        first = {name: values[name][0, ...] if name in stacked else values[name] for name in own}
        imported = self.model.imported(scope, own, first)
        if imported.depends_on_data or not imported.read_inputs <= self.form.shared:
            raise UnstackableError(imported.read_inputs, is_final=imported.depends_on_data)
        graph, count = imported.graph, shapes[stacked[0]][0]
        types = dict(zip(own, (x.type for x in graph.parameters), strict=True)) | {
            LENGTHS: TensorType(INT64, ())
        }
        for name, position in self.form.state:
            if not same_shape(types[name].shape, graph.results[position].shape):
                raise changed_shape(name, first[name].shape)
        if self.form.padded:
            graph = self._padded(imported, own)
        arguments = {
            name: ops.parameter(TensorType(types[name].dtype, tuple(shapes[name])), name) for name in shapes
        }
        if self.form.in_turn:
            results = _in_turn(graph, arguments, stacked, dict(self.form.state))
        else:
            results = batch(graph, count, list(arguments.values()), [name in stacked for name in arguments])
        return replace(imported, graph=Graph(tuple(arguments.values()), tuple(results)))

    def _padded(self, imported: Imported, shapes: Mapping[str, Sequence[Dim]]) -> Graph:
        """Its last result holds the true length, then the true shape of each other result."""
        name, axis = min(self.form.padded)
        time = min(leaves(shapes[name][axis]), default=None)
        if not isinstance(time, Symbol) or any(mentions(probe.graph, time) for probe in imported.probes):
            raise UnstackableError(imported.read_inputs)
        try:
            graph = with_padding(imported.graph, time)
        except PaddingMattersError:
            raise UnstackableError(imported.read_inputs) from None
        *results, length = graph.results
        sizes = [
            length if size == time.expr else ops.scalar(size, INT64) for x in results for size in x.shape
        ]
        return Graph(graph.parameters, (*results, ops.stack([length, *sizes])))


def _in_turn(
    graph: Graph, arguments: Mapping[str, Value], stacked: Collection[str], state: Mapping[str, int]
) -> list[Value]:
    """The graph as the body of a scan. Gives the final state, then the stacked results that callers see."""
    shown = shown_results(len(graph.results), state.values())

    def step(carries: Values, frame: Values) -> tuple[Values, Values]:
        given = {**arguments, **dict(zip([*state, *stacked], [*carries, *frame], strict=True))}
        results = closure.call(graph, list(given.values()))
        return [results[position] for position in state.values()], [results[position] for position in shown]

    finals, ys = closure.scan(
        step, [arguments[name] for name in state], [arguments[name] for name in stacked]
    )
    return [*finals, *ys]
