"""What every target makes of a graph, and how a model calls it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from cellfuse.ir.symbolic import Symbol

if TYPE_CHECKING:
    from cellfuse.base.memory_report import MemoryReport

Sizes: TypeAlias = Mapping[Symbol, int]
Into: TypeAlias = "Mapping[int, Any] | None"
BoundCall: TypeAlias = Callable[[Any], "list[Any] | None"]


def never(feed: Any) -> None:
    """The bound call that no feed suits."""
    return None


@dataclass(frozen=True)
class ExpectedInput:
    """One entry of a feed, exactly as an earlier call gave it."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    parameter: int  # its position among the graph's parameters
    contents: bytes | None  # if the variant or its sizes depend on the value


@dataclass(frozen=True)
class Carried:
    """State that a bound call reads from the arrays in `source`, and writes to those in `destination`."""

    inputs: Sequence[ExpectedInput]
    results: Sequence[int]  # the position of the result that follows each input
    source: Sequence[Any]
    destination: Sequence[Any]


class Executable:
    """A compiled graph. Safe to call from many threads. Results are new arrays; arguments are only read."""

    def run(self, arguments: Sequence[Any], sizes: Sizes, into: Into = None) -> list[Any]:
        """Arguments have the parameters' dtypes and shapes, but may be strided, read-only or unaligned.

        The results whose positions are in `into` are written to those arrays, which are contiguous.
        Where memory runs out, this and a bound call raise `OutOfMemoryError`, with the report.
        """
        raise NotImplementedError

    def memory(self, sizes: Sizes) -> MemoryReport:
        """What a call of these sizes needs. Allocates none of it."""
        raise NotImplementedError

    def sources(self) -> dict[str, str]:
        """The generated source, by file name."""
        return {}

    def bind(self, expected: Sequence[ExpectedInput], sizes: Sizes) -> BoundCall:
        """The quickest way to repeat a call: takes a feed and gives all results.

        It gives None, having done nothing, for any feed but a dict of arrays just like those expected.
        """
        return self._checking(expected, sizes)

    def _checking(self, expected: Sequence[ExpectedInput], sizes: Sizes, into: Into = None) -> BoundCall:
        ordered = sorted((x.parameter, x.name) for x in expected)

        def call(feed: Any) -> list[Any] | None:
            if type(feed) is not dict or len(feed) != len(expected):
                return None
            for x in expected:
                array: Any = feed.get(x.name)
                if not self.accepts(array) or array.shape != x.shape or array.dtype != x.dtype:
                    return None
                if x.contents is not None and array.tobytes() != x.contents:
                    return None
            return self.run([feed[name] for _, name in ordered], sizes, into)

        return call

    def bind_carrying(self, expected: Sequence[ExpectedInput], sizes: Sizes, carried: Carried) -> BoundCall:
        """Like `bind`, for a feed and results that leave out the state."""
        into = dict(zip(carried.results, carried.destination, strict=True))
        state = {x.name: array for x, array in zip(carried.inputs, carried.source, strict=True)}
        bound = self._checking([*expected, *carried.inputs], sizes, into)

        def call(feed: Any) -> list[Any] | None:
            if type(feed) is not dict or len(feed) != len(expected) or not (results := bound(feed | state)):
                return None
            return [result for position, result in enumerate(results) if position not in into]

        return call

    def accepts(self, array: Any) -> bool:
        """Whether a bound call may pass this to `run` as it is."""
        return type(array) is np.ndarray
