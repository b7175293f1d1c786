"""Finds the values that a body only edits, so that each step need not copy them.

Such a value goes from its old version to its new one by links: scatters, and inner loops or branches that
edit it in turn. All versions then share one place, so whatever reads a version must run before the next link.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from graphlib import CycleError

from cellfuse.codegen.edits import find_patch, is_few
from cellfuse.codegen.layout import Place
from cellfuse.ir import closure
from cellfuse.ir import primitives as p
from cellfuse.ir.control import Cond, crossings
from cellfuse.ir.graph import Node, Shape, Value, behind, originating_from, reachable
from cellfuse.ir.positions import Position, any_position, reshaped, source_position
from cellfuse.ir.walks import in_order

_MOVES = (p.Reshape, p.Transpose)


@dataclass
class Updates:
    """A body's results, and how to compute some of them in place."""

    results: list[Value]
    links: dict[int, list[Value]] = field(default_factory=dict)  # for each such result, its whole history
    readers: set[Value] = field(default_factory=set)  # to be stored in their turn, before a link
    order: list[Node] | None = None  # of the body's nodes, where their own will not do


def plan_updates(results: Sequence[Value], olds: Mapping[int, Value], start: int) -> Updates:
    """Finds the results that only edit their version in `olds`. Nodes up to `start` lie outside the body."""
    edited = [n for n, old in olds.items() if _history(results[n], start)[-1] is old]
    updates = Updates(_with_scatters(results, [results[n] for n in edited], start))
    if not edited:
        return updates
    nodes = reachable(updates.results, start)
    needs = {node: {x.node for x in node.inputs if x.node.serial > start} for node in nodes}
    users = defaultdict(list)
    for node in nodes:
        for x in node.inputs:
            users[x].append(node)
    for n in edited:
        history = _history(updates.results[n], start)
        links = [x for x in history[:-1] if not isinstance(x.op, _MOVES)]
        if history[-1] is not olds[n] or any(map(_is_dense, links)):
            continue
        readers = [_readers(link, users, updates.results) for link in links]
        if None in readers:
            continue
        stricter = dict(needs)
        for link, values in zip(links, readers, strict=True):
            stricter[link.node] = stricter[link.node] | {x.node for x in values or ()}
        try:
            updates.order, needs = list(in_order(stricter, lambda node: node.serial)), stricter
        except CycleError:  # something needs an old version together with a newer one
            continue
        updates.links[n] = history
        updates.readers.update(x for values in readers for x in values or ())
    return updates


def pinned(history: Sequence[Value], place: Place) -> dict[Value, Place]:
    """Where the result of each link lies, if the first and the last version lie in `place`."""
    return {
        x: place.through(partial(_oldest_position, history[n:], history[0].shape))
        for n, x in enumerate(history[:-1])
        if not isinstance(x.op, _MOVES)
    }


def _oldest_position(history: Sequence[Value], wanted: Shape, at: Position) -> Position:
    """Where an element of the newest version lies in the oldest, reshaped as `wanted`."""
    shape = history[0].shape
    for x in history[:-1]:
        if isinstance(x.op, p.Transpose):
            at, shape = source_position(x, reshaped(at, shape, x.shape)), x.inputs[0].shape
    return reshaped(at, shape, wanted)


def edited_operand(value: Value) -> int | None:
    """The position of the operand of which a scatter, loop or branch gives an edited version as `value`."""
    node = value.node
    if isinstance(node.op, p.Scatter):
        return 0 if is_few(node.inputs[1].size, value.size) else None
    histories = [_history(body.results[value.index]) for body in node.op.bodies]
    if all(isinstance(x.op, _MOVES) for history in histories for x in history[:-1]):
        return None
    for crossing in crossings(node):
        leads_there = all(history[-1] in crossing.receivers for history in histories)
        if leads_there and (isinstance(node.op, Cond) or crossing.result == value.index):
            return crossing.operand
    return None


def _is_dense(value: Value) -> bool:
    """Whether the value's op touches every element, though it may change few."""
    return isinstance(value.op, p.Concat | p.Cast) or value.op in (
        p.Elementwise("where"),
        p.Elementwise("add"),
    )


def _history(value: Value, start: int = -1) -> list[Value]:
    """The value, and the ever older versions of it. There are none if its transposes do not cancel out."""
    history = [value]
    while value.node.serial > start:
        if _is_dense(value) and (patch := find_patch(value)):
            value = patch.base
        elif (position := 0 if isinstance(value.op, _MOVES) else edited_operand(value)) is not None:
            value = value.inputs[position]
        else:
            break
        history.append(value)
    at = any_position(history[0].shape)
    return history if _oldest_position(history, history[0].shape, at) == at else history[:1]


def _with_scatters(results: Sequence[Value], edited: Sequence[Value], start: int) -> list[Value]:
    """The results, with scatters for the dense ops in the histories of those that are `edited`."""
    dense = {x.node for value in edited for x in _history(value, start) if _is_dense(x)}
    images: dict[Value, Value] = {}
    for node in reachable(results, start) if dense else ():
        closure.rebuild([node], images)
        with originating_from(node.origin):
            if node in dense and (patch := find_patch(images[node.outputs[0]])):
                images[node.outputs[0]] = patch.as_scatters()
    return [images.get(x, x) for x in results]


def _readers(link: Value, users: Mapping[Value, list[Node]], results: Sequence[Value]) -> set[Value] | None:
    """The values to store before a link, so that nothing reads the version before it any later.

    Large views and pointwise results are passed over, for what reads them may need few of their elements.
    Returns None if the version itself is needed later.
    """
    operands = list(link.inputs)
    version = behind(operands.pop(edited_operand(link) or 0), *_MOVES)
    exposed = {*results, *operands}
    if version in exposed:
        return None
    readers, seen, pending = set[Value](), set[Node](), [version]
    while pending:
        for node in users[pending.pop()]:
            if node is not link.node and node not in seen:
                seen.add(node)
                fuses = (
                    isinstance(node.op, p.View | p.Cast | p.Elementwise) and node.outputs[0] not in exposed
                )
                if fuses and not is_few(node.outputs[0].size, version.size):
                    pending += node.outputs
                else:
                    readers.update(node.outputs)
    return readers
