"""The shapes of the state that go with a frame."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from cellfuse.errors import InputError
from cellfuse.ir.graph import Graph
from cellfuse.ir.scope import Scope
from cellfuse.ir.symbolic import Dim, evaluate
from cellfuse.variants import Variants, forced_sizes

Shapes = dict[str, tuple[int, ...]]


def graph_at(variants: Variants, feed: Mapping[str, np.ndarray]) -> Graph:
    """The model for exactly this feed, with parameters in its order."""
    return variants.imported(Scope(), {name: array.shape for name, array in feed.items()}, feed).graph


def fed_back(
    variants: Variants, frame: Mapping[str, np.ndarray], feeding: Mapping[str, Sequence[int]]
) -> tuple[dict[str, np.ndarray], Graph]:
    """The frame with zeros for its state, at the least sizes that come out as they went in, and its graph.

    `feeding` has each state input, with the positions of the outputs that might feed it.
    """
    accepted, errors = variants.signature.accepted, []
    for shapes in _guesses(variants, frame, list(feeding)):
        zeros = {name: np.broadcast_to(np.zeros((), accepted[name].dtype), shapes[name]) for name in feeding}
        given = {**frame, **zeros}
        feed = {name: given[name] for name in accepted if name in given}
        try:
            graph = graph_at(variants, feed)
        except InputError as error:
            errors.append(error)
            continue
        types = {name: x.type for name, x in zip(feed, graph.parameters, strict=True)}
        unfed = [x for x in feeding if all(graph.results[n].type != types[x] for n in feeding[x])]
        if not unfed:
            return feed, graph
        errors.append(_not_fed_back(variants, unfed[0], feeding[unfed[0]], graph, feed))
    raise errors[0]


def _not_fed_back(
    variants: Variants, name: str, outputs: Sequence[int], graph: Graph, feed: Mapping[str, np.ndarray]
) -> InputError:
    given = f"{feed[name].dtype}{list(feed[name].shape)}"
    if len(outputs) > 1:
        return InputError(f"the frame lacks {name!r} ({given}), and no output is like it. Fix: feed it.")
    output, made = variants.model.outputs[outputs[0]].name, graph.results[outputs[0]].type
    return InputError(
        f"output {output!r} is {made}, so it cannot feed input {name!r}, which is {given}. "
        "Fix: pair each state input with the output of its shape. State must keep its shape."
    )


def _guesses(variants: Variants, frame: Mapping[str, np.ndarray], names: Sequence[str]) -> Iterator[Shapes]:
    """Axes take the frame's size of their name, or what the graph forces, or else each size in the frame."""
    accepted, scope = variants.signature.accepted, Scope()
    axes: dict[str, Dim] = {
        label: size
        for name, array in frame.items()
        for label, size in zip(accepted[name].shape or (), array.shape, strict=False)
        if isinstance(label, str)
    }
    shapes: dict[str, list[Dim]] = {}
    for name in names:
        if (declared := accepted[name].shape) is None:
            raise InputError(f"the file gives no rank for the state {name!r}. Fix: pin it with shapes=.")
        labels = [f"{name}[{axis}]" if label is None else label for axis, label in enumerate(declared)]
        axes |= {x: scope.symbol(x).expr for x in labels if isinstance(x, str) and x not in axes}
        shapes[name] = [axes[x] if isinstance(x, str) else x for x in labels]
    symbols = list(scope.symbols)
    if symbols:
        with suppress(InputError):  # the guards up to a decision that needs a size are still of use
            variants.imported(scope, {**{name: x.shape for name, x in frame.items()}, **shapes}, frame)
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
