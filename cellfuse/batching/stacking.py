"""A model compiled for many items in one call: streams side by side, frames in turn, or padded requests."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from cellfuse.batching.forms import LENGTHS, Form, UnstackableError, changed_shape, shown_results
from cellfuse.dispatch.source import ModelSource, Shapes
from cellfuse.frontend.probes import Imported
from cellfuse.ir import closure, ops
from cellfuse.ir.batch import batch
from cellfuse.ir.closure import Values
from cellfuse.ir.folding import mentions
from cellfuse.ir.graph import INT64, Graph, TensorType, Value
from cellfuse.ir.scope import Scope, same_shape
from cellfuse.ir.symbolic import Dim, Symbol, leaves
from cellfuse.ir.transforms.padding import PaddingMattersError, with_padding


def stacked_graph(
    model: ModelSource, form: Form, scope: Scope, shapes: Shapes, values: Mapping[str, np.ndarray]
) -> Imported:
    """The model's graph for one item, transformed so that it takes all the items of a call."""
    stacked = [name for name in shapes if name not in form.unstacked]
    own = {name: shape[name in stacked :] for name, shape in shapes.items() if name != LENGTHS}
    first = {name: values[name][0, ...] if name in stacked else values[name] for name in own}
    imported = model.trace(scope, own, first)
    if imported.depends_on_data or not imported.read_inputs <= form.shared:
        raise UnstackableError(imported.read_inputs, is_final=imported.depends_on_data)
    graph, count = imported.graph, shapes[stacked[0]][0]
    types = dict(zip(own, (x.type for x in graph.parameters), strict=True)) | {LENGTHS: TensorType(INT64, ())}
    for name, position in form.state:
        if not same_shape(types[name].shape, graph.results[position].shape):
            raise changed_shape(name, first[name].shape)
    if form.padded:
        graph = _padded(form, imported, own)
    arguments = {
        name: ops.parameter(TensorType(types[name].dtype, tuple(shapes[name])), name) for name in shapes
    }
    if form.in_turn:
        results = _in_turn(graph, arguments, stacked, dict(form.state))
    else:
        results = batch(graph, count, list(arguments.values()), [name in stacked for name in arguments])
    return replace(imported, graph=Graph(tuple(arguments.values()), tuple(results)))


def _padded(form: Form, imported: Imported, shapes: Mapping[str, Sequence[Dim]]) -> Graph:
    """The graph for padded requests. Its last result holds the true length and shapes."""
    name, axis = min(form.padded)
    time = min(leaves(shapes[name][axis]), default=None)
    if not isinstance(time, Symbol) or any(mentions(probe.graph, time) for probe in imported.probes):
        raise UnstackableError(imported.read_inputs)
    try:
        graph = with_padding(imported.graph, time)
    except PaddingMattersError:
        raise UnstackableError(imported.read_inputs) from None
    *results, length = graph.results
    sizes = [length if size == time.expr else ops.scalar(size, INT64) for x in results for size in x.shape]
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
