"""Searches and orderings of graphs, whatever their vertices are."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping
from graphlib import TopologicalSorter
from typing import TypeVar

T = TypeVar("T")


def reached_from(roots: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """The roots, and everything that `neighbours` leads to from them in any number of steps."""
    found: set[T] = set()
    pending = list(roots)
    while pending:
        if (item := pending.pop()) not in found:
            found.add(item)
            pending += neighbours(item)
    return found


def in_order(needs: Mapping[T, Iterable[T]], rank: Callable[[T], int]) -> Iterator[T]:
    """Each item after those that it needs, and otherwise by rank. Raises `graphlib.CycleError`."""
    sorter, ready = TopologicalSorter(needs), list[tuple[int, T]]()
    sorter.prepare()
    while sorter.is_active():
        for item in sorter.get_ready():
            heapq.heappush(ready, (rank(item), item))
        yield (item := heapq.heappop(ready)[1])
        sorter.done(item)
