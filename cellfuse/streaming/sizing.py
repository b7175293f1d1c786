"""The shapes of the state that go with a frame."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from cellfuse.dispatch.source import ModelSource
from cellfuse.errors import InputError
from cellfuse.frontend.probes import Imported
from cellfuse.ir.graph import Graph
from cellfuse.ir.scope import Scope, forced_sizes
from cellfuse.ir.symbolic import Dim, evaluate
from cellfuse.streaming.finding import repeated
from cellfuse.streaming.pairs import WHOLE_SEQUENCES
from cellfuse.streaming.structure import one_step_cells

Shapes = dict[str, tuple[int, ...]]


def require_memory(imported: Imported) -> None:
    """Refuses to stream, without state, a model whose cell would never see more than one step."""
    if cells := one_step_cells(imported):
        raise InputError(
            f"{cells[0]} takes one step from a constant state, so it would forget every earlier frame. "
            f"{WHOLE_SEQUENCES} If the frames have nothing to do with each other, use run_batch."
        )


def fed_back(
    source: ModelSource, frame: Mapping[str, np.ndarray], feeding: Mapping[str, Sequence[int]]
) -> tuple[dict[str, np.ndarray], Imported]:
    """The frame with a first state, at the least sizes that come out as they went in, and its import.

    `feeding` has each state input, with the positions of the outputs that might feed it.
    """
    accepted, errors = source.signature.accepted, []
    starts = {
        x: source.default(x) if x in source.signature.optional else np.zeros((), accepted[x].dtype)
        for x in feeding
    }
    for shapes in _guesses(source, frame, starts):
        try:
            given = {**frame, **{name: repeated(name, x, shapes[name]) for name, x in starts.items()}}
            feed = {name: given[name] for name in accepted if name in given}
            imported = source.at(feed)
        except InputError as error:
            errors.append(error)
            continue
        graph = imported.graph
        types = {name: x.type for name, x in zip(feed, graph.parameters, strict=True)}
        unfed = [x for x in feeding if all(graph.results[n].type != types[x] for n in feeding[x])]
        if not unfed:
            return feed, imported
        errors.append(_not_fed_back(source, unfed[0], feeding[unfed[0]], graph, feed))
    raise errors[0]


def _not_fed_back(
    source: ModelSource, name: str, outputs: Sequence[int], graph: Graph, feed: Mapping[str, np.ndarray]
) -> InputError:
    given = f"{feed[name].dtype}{list(feed[name].shape)}"
    if len(outputs) > 1:
        return InputError(f"the frame lacks {name!r} ({given}), and no output is like it. Fix: feed it.")
    output, made = source.outputs[outputs[0]].name, graph.results[outputs[0]].type
    return InputError(
        f"output {output!r} is {made}, so it cannot feed input {name!r}, which is {given}. "
        "Fix: pair each state input with the output of its shape. State must keep its shape."
    )


def _guesses(
    source: ModelSource, frame: Mapping[str, np.ndarray], starts: Mapping[str, np.ndarray]
) -> Iterator[Shapes]:
    """Axes take the frame's size of their name, the default's, what the graph forces, or any in the frame."""
    accepted, scope = source.signature.accepted, Scope()
    axes: dict[str, Dim] = {
        label: size
        for name, array in frame.items()
        for label, size in accepted[name].named_sizes(array.shape).items()
    }
    shapes: dict[str, list[Dim]] = {}
    for name, start in starts.items():
        if accepted[name].shape is None and name not in source.signature.optional:
            raise InputError(f"the file gives no rank for the state {name!r}. Fix: pin it with shapes=.")
        labels = accepted[name].labels(start.ndim)
        own = zip(reversed(labels), reversed(start.shape), strict=False)
        axes = {x: size for x, size in own if isinstance(x, str) and size != 1} | axes
        axes |= {x: scope.symbol(x).expr for x in labels if isinstance(x, str) and x not in axes}
        shapes[name] = [axes[x] if isinstance(x, str) else x for x in labels]
    symbols = list(scope.symbols)
    if symbols:
        with suppress(InputError):  # the guards up to a decision that needs a size are still of use
            source.trace(scope, {**{name: x.shape for name, x in frame.items()}, **shapes}, frame)
    forced = forced_sizes(scope.guards, symbols)
    seen: list[Shapes] = []
    for known in (forced, {}):
        for size in sorted({1, *(size for array in frame.values() for size in array.shape)} - {0}):
            free = dict.fromkeys(symbols, size)
            sizes = free | {symbol: evaluate(value, free) for symbol, value in known.items()}
            guess = {name: tuple(int(evaluate(x, sizes)) for x in shape) for name, shape in shapes.items()}
            if guess not in seen:
                seen.append(guess)
                yield guess
