"""What is known of a model's state pairs, and which outputs could feed which inputs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from cellfuse.base.tensor_info import TensorInfo
from cellfuse.batching.forms import Pairs
from cellfuse.errors import InputError

if TYPE_CHECKING:
    from cellfuse.ir.graph import Value

WHOLE_SEQUENCES = (
    "Fix: stream it along its axis of time, with along= (--along), "
    "give the whole sequence to one call of model.run (cellfuse run without --stream), "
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


def declared(value: Value) -> TensorInfo:
    """A value's type as a file would declare it."""
    return TensorInfo("", value.dtype, tuple(n if isinstance(n, int) else None for n in value.shape))


def may_feed(y: TensorInfo, x: TensorInfo) -> bool:
    if y.shape is None or x.shape is None:
        return y.dtype == x.dtype
    sizes = [pair for pair in zip(y.shape, x.shape, strict=False) if all(type(n) is int for n in pair)]
    return (y.dtype, len(y.shape)) == (x.dtype, len(x.shape)) and all(a == b for a, b in sizes)
