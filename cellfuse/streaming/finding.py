"""What is known of a model's state, and how that is found once and remembered."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from cellfuse.base.tensor_info import TensorInfo
from cellfuse.batching.forms import Pairs
from cellfuse.dispatch.call import HostCopies
from cellfuse.dispatch.dispatcher import Dispatcher
from cellfuse.dispatch.signature import unknown_name
from cellfuse.dispatch.source import ModelSource
from cellfuse.errors import InputError
from cellfuse.streaming.names import named_pairs

if TYPE_CHECKING:
    from cellfuse.frontend.probes import Imported
    from cellfuse.ir.graph import Value

Model = Dispatcher[ModelSource]

WHOLE_SEQUENCES = (
    "Fix: give the whole sequence to one call of model.run (cellfuse run without --stream), "
    "or export the model with its state as inputs and outputs."
)


@dataclass(frozen=True)
class Finding:
    pairs: Pairs
    doubt: str | None = None  # why the pairs are only an example, as the text of an error
    restarting: list[str] = field(default_factory=list)  # the cells that start afresh in every call
    over_time: list[str] = field(default_factory=list)  # those of them that go forward along a dynamic axis
    is_final: bool = True  # if not, the graph needs a call, and only the names have been compared

    def sure_pairs(self) -> Pairs:
        if self.doubt:
            raise InputError(self.doubt)
        return dict(self.pairs)

    def stream_pairs(self) -> Pairs:
        """As `sure_pairs`, but a model without any is refused too."""
        if (pairs := self.sure_pairs()) or not self.is_final:
            return pairs
        if self.restarting:
            raise InputError(
                f"the model has no state to feed back: no output continues {self.restarting[0]}, "
                f"so a stream would restart it at each frame. {WHOLE_SEQUENCES}"
            )
        raise InputError(
            "the model has no state to feed back: no output continues an input other than the first. "
            "Fix: export it with its state as inputs and outputs, or pass state={'output': 'input'} "
            "(--state OUTPUT=INPUT), or state={} (--state none) to compute each frame alone."
        )


def find_pairs(
    model: Model, state: Mapping[str, str] | None = None, feed: Mapping[str, Any] | None = None
) -> Pairs:
    """Each state output, with the input that it feeds. A whole `feed` settles what the file leaves open."""
    return find_state(model, state, feed).sure_pairs()


def find_state(model: Model, state: Mapping[str, str] | None, feed: Mapping[str, Any] | None) -> Finding:
    """As `find_pairs`, but a doubt is returned rather than raised."""
    source = model.source
    if state is not None:
        return Finding(given_pairs(source, state))
    found = declared_finding(model)
    if found.is_final or feed is None:
        return found
    return finding_at(source, HostCopies(source.signature.check(feed)))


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
            return _weighed(source, imported, is_whole=True)
        inputs, first = source.signature.accepted.values(), next(iter(source.signature.inputs), None)
        possible = [(y.name, x.name) for y in source.outputs for x in inputs if may_feed(y, x)]
        named = {x: y for y, x in named_pairs(possible) if x != first}
        return Finding({y: x for x, y in named.items()}, is_final=False)

    return Finding(*model.store.remembered(source.note_key("state"), lambda: astuple(find())))


def finding_at(source: ModelSource, feed: Mapping[str, np.ndarray]) -> Finding:
    """What the model shows of its state in one call."""
    imported = source.at(feed)
    defaults = {x: source.default(x) for x in _optional_like_results(source, imported) if x not in feed}
    return _weighed(source, source.at({**feed, **defaults}) if defaults else imported, False)


def _weighed(source: ModelSource, imported: Imported, is_whole: bool) -> Finding:
    from cellfuse.ir.primitives import Parameter
    from cellfuse.streaming.pairing import Pairing

    inputs = [x.op.name for x in imported.graph.parameters if isinstance(x.op, Parameter)]
    defaults = {name: source.default(name) for name in inputs if name in source.signature.optional}
    return Pairing(imported, inputs, [x.name for x in source.outputs], defaults, is_whole).finding()


def _optional_like_results(source: ModelSource, imported: Imported) -> list[str]:
    """The inputs with a default that an output could feed. All others stay constants."""
    results = list(map(declared, imported.graph.results))
    return [name for name, x in source.signature.optional.items() if any(may_feed(y, x) for y in results)]


def declared(value: Value) -> TensorInfo:
    """A value's type as a file would declare it."""
    return TensorInfo("", value.dtype, tuple(n if isinstance(n, int) else None for n in value.shape))


def may_feed(y: TensorInfo, x: TensorInfo) -> bool:
    if y.shape is None or x.shape is None:
        return y.dtype == x.dtype
    sizes = [pair for pair in zip(y.shape, x.shape, strict=False) if all(type(n) is int for n in pair)]
    return (y.dtype, len(y.shape)) == (x.dtype, len(x.shape)) and all(a == b for a, b in sizes)


def repeated(name: str, default: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """A default at the state's shape. One that was made for a batch of 1 serves every row."""
    try:
        return np.broadcast_to(default, tuple(shape))
    except ValueError:
        raise InputError(
            f"the file starts the state {name!r} from a default of the shape {list(default.shape)}, but this "
            f"frame needs {list(shape)}. Fix: assign a state of that shape first, or give frames that fit."
        ) from None
