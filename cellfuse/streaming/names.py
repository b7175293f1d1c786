"""Whether the names of an output and an input say that they are one state."""

from __future__ import annotations

import re
from collections.abc import Sequence

Pair = tuple[str, str]  # an output and an input

_BEFORE = {"in", "input", "inputs", "init", "initial", "prev", "previous", "past", "old", "orig"}
_AFTER = {"out", "output", "outputs", "final", "next", "new", "present", "updated"}
_STATE = {"state", "states"}
_STORES = {"cache", "carry", "hidden", "memory", "buffer", "delay", "history", "overlap"}
_HINTS = _STATE | _STORES | {"prev", "previous", "past", "next", "new", "updated"}


def named_pairs(possible: Sequence[Pair]) -> list[Pair]:
    """The pairs whose names agree. A match such as `hn` with `h0` counts only if neither has a closer one."""
    forward = [(y, x) for y, x in possible if _points_forward(y, x)]
    exact = [(y, x) for y, x in forward if _stem(y) == _stem(x) != []]
    outputs, inputs = {y for y, _ in exact}, {x for _, x in exact}
    rest = [(y, x) for y, x in forward if y not in outputs and x not in inputs]
    return exact + [(y, x) for y, x in rest if _spellings(y, "1nty") & _spellings(x, "0tx") or _is_io(y, x)]


def _is_io(output: str, name: str) -> bool:
    """Whether the names differ only in an `o` and an `i` after a number, as `r1o` and `r1i` do."""
    return bool(re.fullmatch(r"\D.*\di", name)) and output == name[:-1] + "o"


def sounds_like_state(name: str) -> bool:
    return not _HINTS.isdisjoint(_words(name))


def describes_the_input(name: str) -> bool:
    """Whether a name such as `input_scale` may mean "of the model's input" rather than "coming in"."""
    return "input" in _words(name) and not sounds_like_state(name)


def _points_forward(output: str, name: str) -> bool:
    """Whether no word makes the output the earlier value, as `h_prev` for `h`, or the input the later one."""
    after, before = set(_words(output)), set(_words(name))
    return _BEFORE.isdisjoint(after - before) and _AFTER.isdisjoint(before - after)


def _words(name: str) -> list[str]:
    return [x.lower() for x in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+", name)]


def _stem(name: str) -> list[str]:
    """The words of a name, without those for its direction: `h_out` and `hIn` give `h`."""
    kept = [word for word in _words(name) if word not in _BEFORE | _AFTER]
    return [] if "".join(kept).isdigit() else kept  # exporters count inputs and outputs apart


def _spellings(name: str, marks: str) -> set[str]:
    """The stem with and without the word "state", and with and without a time mark, as in `h0` or `hx`."""
    words = _stem(re.sub(r"\.1$", "", name))  # PyTorch adds this to an input that has an output's name
    if words and re.fullmatch(f"(.|state|hidden)[{marks}]", words[-1]) and not words[-1].isdigit():
        words[-1:] = words[-1][:-1], words[-1][-1]
    stems = [words, words[:-1]] if words[1:] and words[-1] in set(marks) else [words]
    stems += [[word for word in stem if word not in _STATE] for stem in stems]
    return {text for stem in stems if (text := "".join(stem)) and not text.isdigit()}
