"""Finds a model's state pairs, from its graph or from what the user gives, and remembers them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from cellfuse.batching.forms import Pairs
from cellfuse.dispatch.call import HostCopies
from cellfuse.dispatch.dispatcher import Dispatcher
from cellfuse.dispatch.signature import unknown_name
from cellfuse.dispatch.source import ModelSource
from cellfuse.errors import InputError
from cellfuse.streaming.names import named_pairs
from cellfuse.streaming.pairs import Finding, declared, may_feed

if TYPE_CHECKING:
    from cellfuse.frontend.probes import Imported

Model = Dispatcher[ModelSource]


def find_state(model: Model, state: Mapping[str, str] | None, feed: Mapping[str, Any] | None) -> Finding:
    """Finds which outputs feed which inputs. A whole `feed` settles what the file leaves open."""
    source = model.source
    if state is not None:
        return Finding(given_pairs(source, state))
    found = declared_finding(model)
    if found.is_final or feed is None:
        return found
    return finding_at(source, HostCopies(source.signature.check(feed, is_run=False)))


def given_pairs(source: ModelSource, state: Any) -> Pairs:
    if not isinstance(state, Mapping):
        raise InputError(
            f"state= is a {type(state).__name__}. Fix: give a dict from output name to input name."
        )
    inputs, outputs = source.signature.accepted, {info.name: info for info in source.outputs}
    for output, name in state.items():
        if output not in outputs:
            raise unknown_name(output, outputs, "output", "state= maps outputs to inputs, and ")
        if not isinstance(name, str) or name not in inputs:
            raise unknown_name(name, inputs, "input", "state= maps outputs to inputs, and ")
        if list(state.values()).count(name) > 1:
            raise InputError(f"state= has two outputs for the input {name!r}. Fix: keep one.")
        if outputs[output].dtype != inputs[name].dtype:
            raise InputError(
                f"output {output!r} is {outputs[output].dtype}, so it cannot feed input {name!r}, which is "
                f"{inputs[name].dtype}. Fix: pair each state input with the output of its type."
            )
    return dict(state)


def declared_finding(model: Model) -> Finding:
    """What the model shows of its state at its declared and pinned shapes."""
    source = model.source

    def find() -> Finding:
        from cellfuse.frontend.probes import NeedsCallError

        with suppress(NeedsCallError):
            imported = source.declared()
            if optional := _optional_like_results(source, imported):
                imported = source.requiring(optional).declared()
            return _weighed(source, imported, source.requiring(optional).declared, is_whole=True)
        inputs, first = source.signature.accepted.values(), next(iter(source.signature.inputs), None)
        possible = [(y.name, x.name) for y in source.outputs for x in inputs if may_feed(y, x)]
        named = {x: y for y, x in named_pairs(possible) if x != first}
        return Finding({y: x for x, y in named.items()}, is_final=False)

    return Finding(*model.store.remembered(source.note_key("state"), lambda: astuple(find())))


def finding_at(source: ModelSource, feed: Mapping[str, np.ndarray]) -> Finding:
    """What the model shows of its state in one call."""
    imported = source.at(feed)
    defaults = {x: source.default(x) for x in _optional_like_results(source, imported) if x not in feed}
    trace = partial(source.at, {**feed, **defaults})
    return _weighed(source, trace() if defaults else imported, trace, is_whole=False)


def _weighed(
    source: ModelSource, imported: Imported, trace: Callable[[], Imported], is_whole: bool
) -> Finding:
    """A re-rolled loop may be no cell, but a long sum or a solver. So it alone raises no doubt."""
    from cellfuse.ir.control import Scan
    from cellfuse.ir.graph import all_nodes
    from cellfuse.ir.primitives import Parameter
    from cellfuse.ir.transforms.reroll import left_unrolled
    from cellfuse.streaming.pairing import Pairing

    inputs = [x.op.name for x in imported.graph.parameters if isinstance(x.op, Parameter)]
    defaults = {name: source.default(name) for name in inputs if name in source.signature.optional}
    outputs = [x.name for x in source.outputs]
    found = Pairing(imported, inputs, outputs, defaults, is_whole).finding()
    if found.doubt and any(
        isinstance(x.op, Scan) and type(x.op.steps) is int for x in all_nodes(imported.graph)
    ):
        with left_unrolled():
            as_written = Pairing(trace(), inputs, outputs, defaults, is_whole).finding()
        return found if as_written.doubt else as_written
    return found


def _optional_like_results(source: ModelSource, imported: Imported) -> list[str]:
    """The inputs with a default that an output could feed. All others stay constants."""
    results = list(map(declared, imported.graph.results))
    return [name for name, x in source.signature.optional.items() if any(may_feed(y, x) for y in results)]


def repeated(name: str, default: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """A default at the state's shape. One that was made for a batch of 1 serves every row."""
    try:
        return np.broadcast_to(default, tuple(shape))
    except ValueError:
        raise InputError(
            f"the file starts the state {name!r} from a default of the shape {list(default.shape)}, but this "
            f"frame needs {list(shape)}. Fix: assign a state of that shape first, or give frames that fit."
        ) from None
