"""Whether the names of an output and an input say that they are one state."""

from __future__ import annotations

import re
from collections.abc import Sequence

Pair = tuple[str, str]  # an output and an input

_BEFORE = {"in", "input", "inputs", "init", "initial", "prev", "previous", "past", "old", "orig"}
_AFTER = {"out", "output", "outputs", "final", "next", "new", "present", "updated"}
_STATE = {"state", "states"}
_HINTS = _STATE | {"cache", "carry", "hidden", "memory", "prev", "previous", "past", "next", "new", "updated"}


def named_pairs(possible: Sequence[Pair]) -> list[Pair]:
    """The pairs whose names agree. Names that differ in a mark for the time yield to those that do not."""
    exact = [(y, x) for y, x in possible if _stem(y) == _stem(x) != []]
    outputs, inputs = {y for y, _ in exact}, {x for _, x in exact}
    return exact + [
        (y, x)
        for y, x in possible
        if y not in outputs and x not in inputs and _spellings(y, "1nty") & _spellings(x, "0tx")
    ]


def sounds_like_state(name: str) -> bool:
    return not _HINTS.isdisjoint(_words(name))


def _words(name: str) -> list[str]:
    return [x.lower() for x in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+", name)]


def _stem(name: str) -> list[str]:
    """What is left of a name without the words for its direction: `h_out` and `hIn` give `h`."""
    kept = [word for word in _words(name) if word not in _BEFORE | _AFTER]
    return [] if "".join(kept).isdigit() else kept  # exporters count inputs and outputs apart


def _spellings(name: str, marks: str) -> set[str]:
    """The stem, also without the word "state", and without a last mark as in `h0`, `hx` or `stateN`."""
    words = _stem(re.sub(r"\.1$", "", name))  # PyTorch adds this to an input that has an output's name
    if words and re.fullmatch(f"(.|state|hidden)[{marks}]", words[-1]) and not words[-1].isdigit():
        words[-1:] = words[-1][:-1], words[-1][-1]
    stems = [words, words[:-1]] if words[1:] and words[-1] in set(marks) else [words]
    stems += [[word for word in stem if word not in _STATE] for stem in stems]
    return {text for stem in stems if (text := "".join(stem)) and not text.isdigit()}
