"""The shapes of the state that go with a frame."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from cellfuse.dispatch.source import ModelSource
from cellfuse.errors import InputError, UnsupportedError
from cellfuse.frontend.probes import Imported
from cellfuse.ir.graph import Graph, TensorType, Value, behind
from cellfuse.ir.primitives import Broadcast, Cast, Reshape
from cellfuse.ir.scope import Scope, estimate, forced_sizes
from cellfuse.ir.symbolic import Dim, evaluate
from cellfuse.streaming.finding import repeated
from cellfuse.streaming.pairs import WHOLE_SEQUENCES
from cellfuse.streaming.structure import one_step_cells

Shapes = dict[str, tuple[int, ...]]

MAX_CAP = 1 << 20  # a cache that still grows at this length is taken to grow for ever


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

    A cache that grows to a cap is the exception: it starts empty.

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
        unfed = [x for x in feeding if all(_in_this_call(graph.results[n]) != types[x] for n in feeding[x])]
        if not unfed:
            return feed, imported
        if not errors and (empty := _with_empty_caches(source, feed, feeding, graph)):
            return empty, source.at(empty)
        errors.append(_not_fed_back(source, unfed[0], feeding[unfed[0]], graph, feed))
    raise errors[0]


def _in_this_call(y: Value) -> TensorType:
    """The type of a result, with numbers for the sizes that an input's value decides."""
    return TensorType(y.dtype, tuple(map(estimate, y.shape)))


def _with_empty_caches(
    source: ModelSource, feed: Mapping[str, np.ndarray], feeding: Mapping[str, Sequence[int]], graph: Graph
) -> dict[str, np.ndarray] | None:
    """The feed with no elements on the axes that grow, if each grows from none to a cap.

    The outputs must keep their shapes meanwhile, which tells an attention cache from a convolution's.
    """
    if any(len(outputs) > 1 for outputs in feeding.values()):
        return None
    positions = {name: outputs[0] for name, outputs in feeding.items()}
    made = [_in_this_call(y).shape for y in graph.results]
    changing = {
        name: [axis for axis, (a, b) in enumerate(zip(feed[name].shape, made[n], strict=True)) if a != b]
        for name, n in positions.items()
        if len(made[n]) == feed[name].ndim
    }
    axes = [(name, axis) for name, own in changing.items() for axis in own]
    labels = {name: source.signature.accepted[name].labels(feed[name].ndim) for name in changing}
    if len(changing) < len(positions) or any(isinstance(labels[name][axis], int) for name, axis in axes):
        return None

    def with_length(length: int) -> dict[str, np.ndarray]:
        shapes = {
            x: [length if n in own else size for n, size in enumerate(feed[x].shape)]
            for x, own in changing.items()
            if own
        }
        return {
            **feed,
            **{x: np.broadcast_to(np.zeros((), feed[x].dtype), shape) for x, shape in shapes.items()},
        }

    try:
        empty, full = ([y.shape for y in source.at(with_length(n)).graph.results] for n in (0, MAX_CAP))
    except (InputError, UnsupportedError):
        return None
    sizes = [[estimate(shapes[positions[x]][axis]) for shapes in (empty, full)] for x, axis in axes]
    is_level = all(empty[n] == full[n] for n in range(len(made)) if n not in positions.values())
    return with_length(0) if axes and is_level and all(0 < a < b <= MAX_CAP for a, b in sizes) else None


def _expanded(source: ModelSource, frame: Mapping[str, np.ndarray], shapes: Shapes) -> Shapes:
    """The shapes to which the model broadcasts each state, where it does nothing else with it."""
    given = {name: x.shape for name, x in frame.items()} | shapes
    graph = source.trace(Scope(), given, frame).graph
    parameters, targets = dict(zip(graph.parameters, given, strict=True)), defaultdict(set)
    for node in graph.nodes:
        for x in () if isinstance(node.op, Reshape | Cast) else node.inputs:
            if name := parameters.get(behind(x, Reshape, Cast)):
                is_spread = isinstance(node.op, Broadcast) and node.outputs[0].rank == len(given[name])
                targets[name].add(_in_this_call(node.outputs[0]).shape if is_spread else given[name])
    return {x: tuple(map(estimate, targets[x].pop())) if len(targets[x]) == 1 else shapes[x] for x in shapes}


def _not_fed_back(
    source: ModelSource, name: str, outputs: Sequence[int], graph: Graph, feed: Mapping[str, np.ndarray]
) -> InputError:
    given = f"{feed[name].dtype}{list(feed[name].shape)}"
    if len(outputs) > 1:
        return InputError(f"the frame lacks {name!r} ({given}), and no output is like it. Fix: feed it.")
    output, made = source.outputs[outputs[0]].name, graph.results[outputs[0]].type
    return InputError(
        f"output {output!r} is {made}, so it cannot feed input {name!r}, which is {given}. "
        "Fix: pair each state input with the output of its shape. State must keep its shape or grow to a cap."
    )


def _guesses(
    source: ModelSource, frame: Mapping[str, np.ndarray], starts: Mapping[str, np.ndarray]
) -> Iterator[Shapes]:
    """Axes take the frame's size of their name, the default's, what the graph forces, or any in the frame.

    Last, they take the sizes to which the model expands a state of one element.
    """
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
    least = {
        x: tuple(n if isinstance(n, int) else 1 for n in accepted[x].labels(len(shapes[x]))) for x in shapes
    }
    with suppress(InputError):
        yield _expanded(source, frame, least)
