"""`inspect`: a model's interface, cells, kernels, memory and traps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cellfuse.base.memory_report import MemoryReport
from cellfuse.codegen.printer import format_program
from cellfuse.dispatch.signature import Signature
from cellfuse.errors import InputError, UnsupportedError
from cellfuse.ir.control import Scan, While
from cellfuse.ir.graph import Graph, Node, all_nodes
from cellfuse.ir.narrow import NarrowConv, NarrowDot
from cellfuse.ir.printer import format_graph
from cellfuse.ir.symbolic import evaluate
from cellfuse.model import Model, NodeArg
from cellfuse.streaming import find_state
from cellfuse.streaming.finding import declared_finding, finding_at
from cellfuse.streaming.structure import forgetful_cells
from cellfuse.tools.check.guessing import Guesser
from cellfuse.tools.inspect.kernels import Compilation, KernelRow
from cellfuse.tools.inspect.traps import find_traps


@dataclass(frozen=True)
class Cell:
    """A recurrent node or a loop."""

    node: str
    steps: int | None  # None if data decides
    directions: tuple[str, ...]
    ragged: bool
    state: tuple[tuple[int, ...], ...]  # the shapes of what one direction carries
    schedules: tuple[str, ...]


@dataclass(frozen=True)
class Streaming:
    """How the model streams along one dynamic axis, or why it does not."""

    hop: int | None = None
    delay: dict[str, int] = field(default_factory=dict)
    refusal: str | None = None


@dataclass
class Description:
    """What `inspect` prints. The fields from `shapes` on are empty if no inputs could be guessed."""

    target: str
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    state: dict[str, str] = field(default_factory=dict)  # output to input
    along: dict[str, Streaming] = field(default_factory=dict)  # by dynamic axis
    precision: str | None = None
    traps: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    cells: list[Cell] = field(default_factory=list)
    kernels: list[KernelRow] = field(default_factory=list)
    narrowed: dict[str, str] = field(default_factory=dict)  # by node, what its products read
    memory: MemoryReport | None = None
    ir: dict[str, str] | None = None


def describe(
    model: Model, target: str, given: Mapping[str, Any], seed: int, ir: bool, strict: bool
) -> Description:
    """Describes a model. With `strict`, inputs that cannot be guessed are an error rather than a note."""
    source, signature = model.file.onnx, model.signature
    found = Description(target, model.get_inputs(), model.get_outputs(), precision=model.precision)
    guesser = Guesser(source, signature, given, seed)
    feed = None
    try:
        first = guesser.first()
        if first.attempt and not signature.shapes and all(x.size == 1 for x in guesser.given.values()):
            found.traps = find_traps(guesser.search, first.attempt)
        else:
            found.traps = _traps(model, guesser)
        guess = guesser.typical(first)
        feed, found.notes = guess.feed, guesser.remarks(guess)
    except InputError as error:
        if strict:
            raise
        found.notes.append(f"kernels and memory need a call: {error}")
    try:
        found.state = find_state(model.dispatcher, None, feed).sure_pairs()
    except InputError as error:
        found.notes.append(str(error))
    found.along = _streaming(model)
    if feed is not None:
        found.traps += _forgetful_cells(model, feed)
        found.notes += _whole_sequence_cells(model, found)
        compiled = Compilation(model, feed, target)
        found.narrowed = _narrowed(compiled.graph)
        found.shapes = {name: array.shape for name, array in guess.inputs.items()}
        found.cells, found.kernels, found.memory = _cells(compiled), compiled.kernels, compiled.memory
        if ir:
            found.ir = {"tensor": format_graph(compiled.graph), "kernel": format_program(compiled.program)}
    return found


def _streaming(model: Model) -> dict[str, Streaming]:
    """Tries each dynamic axis of the first input that has any. Along a batch, each row is a step."""
    axes = (x.labels() for x in model.signature.fed.values())
    dynamic = ([x for x in labels if isinstance(x, str)] for labels in axes)
    found = {}
    for axis in next(filter(None, dynamic), ()):
        try:
            stream = model.stream(along=axis)
            found[axis] = Streaming(stream.hop, stream.delay)
        except (InputError, UnsupportedError) as error:
            found[axis] = Streaming(refusal=str(error).partition(" Fix: give the whole")[0])
    return found


def _traps(model: Model, guesser: Guesser) -> list[str]:
    """Finds traps at the file's own shapes, since pinned ones would hide what it does at others."""
    source, scalars = model.file.onnx, {name: x for name, x in guesser.given.items() if np.ndim(x) == 0}
    with suppress(InputError):
        unpinned = Guesser(source, Signature(source, None, model.signature.constants), scalars, 0)
        if attempt := unpinned.first().attempt:
            return find_traps(unpinned.search, attempt)
    return []


def _forgetful_cells(model: Model, feed: Mapping[str, np.ndarray]) -> list[str]:
    """Finds the cells that take one step from a constant state at this feed's shapes."""
    source = model.dispatcher.source
    state = finding_at(source, feed).pairs.values()
    defaults = {name: source.default(name) for name in state if name not in feed}
    return forgetful_cells(source.at({**feed, **defaults}))


def _whole_sequence_cells(model: Model, found: Description) -> list[str]:
    restarting = declared_finding(model.dispatcher).over_time
    return [
        f"{origin} starts from a constant state in every call, so it needs whole sequences. "
        "Given one step at a time, it forgets every earlier call, unless it is streamed along time"
        for origin in restarting
        if not any(trap.startswith(origin) for trap in found.traps)
    ]


def _narrowed(graph: Graph) -> dict[str, str]:
    kinds = defaultdict(set)
    for node in all_nodes(graph):
        if isinstance(node.op, NarrowDot | NarrowConv):
            kinds[node.origin].add(node.op.operands.name)
    return {origin: " and ".join(sorted(names)) for origin, names in kinds.items()}


def _loops(graph: Graph) -> Iterator[Node]:
    return (node for node in all_nodes(graph) if isinstance(node.op, Scan | While))


def _cells(compiled: Compilation) -> list[Cell]:
    by_origin = defaultdict(list)
    for node in _loops(compiled.imported.graph):
        by_origin[node.origin].append(node)
    cells = []
    for origin, nodes in by_origin.items():
        scans = [node.op for node in nodes if isinstance(node.op, Scan)]
        last = nodes[-1]
        carries = last.outputs[: last.op.carry_count] if isinstance(last.op, Scan) else last.outputs[2:]
        cells.append(
            Cell(
                origin,
                int(evaluate(scans[-1].steps, compiled.sizes)) if len(scans) == len(nodes) else None,
                tuple(dict.fromkeys("reverse" if scan.reverse else "forward" for scan in scans))
                or ("forward",),
                any(scan.ragged for scan in scans),
                tuple(tuple(int(evaluate(n, compiled.sizes)) for n in x.shape) for x in carries),
                _schedules(origin, nodes, compiled.kernels),
            )
        )
    return cells


def _schedules(origin: str, nodes: Sequence[Node], kernels: Sequence[KernelRow]) -> tuple[str, ...]:
    inner = {x.origin for node in nodes for body in node.op.bodies for x in body.nodes if x.inputs}
    own = [row for row in kernels if origin in row.nodes or not inner.isdisjoint(row.nodes)]
    loops = [row.schedule for row in own if row.is_loop]
    return tuple(dict.fromkeys(loops)) or (f"unrolled into {len(own)} kernel{'s' * (len(own) != 1)}",)
