"""Which outputs feed which inputs: by type, then by the loop that carries them, then by name."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence

from cellfuse.errors import InputError, as_flag
from cellfuse.ir import ops
from cellfuse.ir import primitives as p
from cellfuse.ir.control import Scan
from cellfuse.ir.graph import Graph, Node, Value, reachable
from cellfuse.streaming.forms import Pairs
from cellfuse.tensor_info import TensorInfo

Evidence = Callable[[str, str], bool]  # that an output feeds an input

_ROLES = {"in", "input", "inputs", "init", "initial", "prev", "previous", "past", "old"}
_ROLES |= {"out", "output", "outputs", "final", "next", "new", "present", "updated"}


def inferred_pairs(graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> Pairs:
    """`inputs` and `outputs` name the graph's parameters and results. The first input is never state."""
    parameters = dict(zip(inputs[1:], graph.parameters[1:], strict=True))
    results = dict(zip(outputs, graph.results, strict=True))
    starts: dict[Value, set[Hashable]] = defaultdict(set)
    for node in graph.nodes:
        if isinstance(node.op, Scan):
            for slot, carry in enumerate(node.op.roles(node.inputs).carries):
                for source in _behind_views(carry):
                    starts[source].add((node, slot))

    def carried(through_ys: bool) -> Evidence:
        ends = {name: {_slot(x, through_ys) for x in _behind_views(y)} for name, y in results.items()}
        return lambda output, name: not ends[output].isdisjoint(starts[parameters[name]])

    # What only a scalar depends on is the target of a loss, however like the prediction it is.
    wide = {x for node in reachable(y for y in graph.results if y.rank) for x in node.outputs}
    usable = {name: x for name, x in parameters.items() if x in wide or not x.rank}
    possible = [(y, x) for y in results for x in usable if results[y].type == usable[x].type]
    values = {name: ops.behind_reshapes(value) for name, value in results.items()}
    return _settled(possible, [carried(False), carried(True), *_BY_NAME], values)


def declared_pairs(inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> Pairs:
    """A guess from the file's declarations, for a model whose shapes are known only in a call."""
    possible = [(y.name, x.name) for y in outputs for x in inputs[1:] if may_feed(y, x)]
    return _settled(possible, _BY_NAME, {y.name: y.name for y in outputs})


def may_feed(y: TensorInfo, x: TensorInfo) -> bool:
    if y.shape is None or x.shape is None:
        return y.dtype == x.dtype
    sizes = [pair for pair in zip(y.shape, x.shape, strict=False) if all(type(n) is int for n in pair)]
    return (y.dtype, len(y.shape)) == (x.dtype, len(x.shape)) and all(a == b for a, b in sizes)


def _behind_views(value: Value) -> set[Value]:
    """The values that this one only rearranges, joins or chooses between."""
    seen, pending = {value}, [value]
    while pending:
        value = pending.pop()
        if isinstance(value.op, p.View | p.Concat | p.Cast | p.ScaleGradient | p.Gather):
            sources = value.inputs[:1] if isinstance(value.op, p.Gather) else value.inputs
        else:
            sources = value.inputs[1:] if value.op == p.Elementwise("where") else ()
        pending += set(sources) - seen
        seen.update(sources)
    return seen


def _slot(value: Value, through_ys: bool) -> tuple[Node, int] | None:
    """The carry that a scan's result is the end of. With `through_ys`, a record of its steps counts too."""
    if not isinstance(value.op, Scan):
        return None
    results = [ops.behind_reshapes(x) for x in value.op.body.results]
    is_record = through_ys and value.index >= value.op.carry_count
    return value.node, results.index(results[value.index]) if is_record else value.index


def _words(name: str) -> list[str]:
    """What is left of a name without the words for its direction: `h_out` and `hIn` give `h`."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+", name)
    kept = [word.lower() for word in words if word.lower() not in _ROLES]
    return [] if "".join(kept).isdigit() else kept  # exporters count inputs and outputs apart


def _stems(name: str) -> set[str]:
    """Also without the word "state", or a mark for the time, as in `h0`, `hx`, `hn`, `h_t` or `stateN`."""
    words = _words(name)
    stem = "".join([word for word in words if word not in ("state", "states")] or words)
    whole = "".join(words)
    return {
        x
        for text in (whole, stem)
        if not text.isdigit()
        for x in (text, re.sub(r"(?<=.)[01ntxy]$", "", text))
    }


_BY_NAME: list[Evidence] = [
    lambda output, name: _words(output) == _words(name) != [],
    lambda output, name: bool(_stems(output) & _stems(name) - {""}),
]


def _settled(
    possible: Sequence[tuple[str, str]], evidence: Sequence[Evidence], values: Mapping[str, Hashable]
) -> Pairs:
    """Each kind of evidence removes the rivals of what it supports. A tie must not survive by default."""

    def rivals(pair: tuple[str, str], among: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
        return [other for other in among if other != pair and (other[0] == pair[0] or other[1] == pair[1])]

    named = [pair for pair in possible if any(supports(*pair) for supports in _BY_NAME)]
    sure = {pair for pair in possible if not rivals(pair, possible)}
    for supports in evidence:
        supported = [pair for pair in possible if supports(*pair)]
        possible = [pair for pair in possible if pair in supported or not rivals(pair, supported)]
        sure.update(supported)
    # Of two names for one value, either will do. Exporters list the state last.
    last = {(values[output], name): output for output, name in possible}
    possible = [(output, name) for output, name in possible if last[values[output], name] == output]
    # A loop's state may be changed again on its way out. Then its name points to an output that is left over.
    paired = {values[output] for output, _ in possible}
    unnamed = {name for output, name in possible if (output, name) not in named}
    possible += [(output, name) for output, name in named if values[output] not in paired and name in unnamed]
    if tied := [pair for pair in possible if pair not in sure or rivals(pair, possible)]:
        guess: Pairs = {}
        for output, name in reversed(possible):
            if output not in guess and name not in guess.values():
                guess[output] = name
        guess = dict(reversed(guess.items()))
        flags = " ".join(as_flag("--state", *pair) for pair in guess.items())
        outputs, names = (", ".join(map(repr, dict.fromkeys(side))) for side in zip(*tied, strict=True))
        raise InputError(
            f"cannot tell which of the outputs {outputs} feed the inputs {names}: they are alike in shape. "
            f"Fix: map the outputs that are state, and only those, to their inputs, as in "
            f"state={guess} ({flags})."
        )
    return dict(possible)
