"""The forms that a call of many items can have: side by side, in turn, or padded to one length."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from cellfuse.errors import InputError

T = TypeVar("T")
Pairs = dict[str, str]  # output to input

LENGTHS = ""  # the input that padding adds. No input of a model has an empty name


@dataclass(frozen=True)
class Form:
    """How the items of a call lie in its arrays."""

    shared: frozenset[str]  # the inputs that have no first axis over items
    state: tuple[tuple[str, int], ...] = ()  # inputs, each with the result that follows it
    in_turn: bool = False  # each item gets the state that the one before it left
    padded: frozenset[tuple[str, int]] = frozenset()  # inputs, each with an axis that is time

    @property
    def unstacked(self) -> frozenset[str]:
        return self.shared.union(name for name, _ in self.state if self.in_turn)


class UnstackableError(Exception):
    """The items cannot share a call. Unless `is_final`, those that agree in the inputs `reads` may."""

    def __init__(self, reads: frozenset[str], is_final: bool = True) -> None:
        super().__init__(reads)
        self.reads, self.is_final = reads, is_final


def changed_shape(name: str, shape: Sequence[int]) -> InputError:
    return InputError(
        f"the state {name!r} has the shape {list(shape)}, and this frame would give it another. "
        "Fix: keep the batch size of the first frame, or start afresh for other sizes."
    )


def shown_results(count: int, state: Iterable[int]) -> list[int]:
    """The positions of the results that are not state, or of all if every one is."""
    return sorted(set(range(count)).difference(state)) or list(range(count))


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
