"""A graph as text, one op a line. Equal graphs print alike."""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

import numpy as np

from cellfuse.ir.folding import expressions_in
from cellfuse.ir.graph import Graph, Node, Op, Value, all_nodes
from cellfuse.ir.primitives import Const, Parameter
from cellfuse.ir.scope import Scope

MAX_PRINTED_ELEMENTS = 8


def format_graph(graph: Graph, *, origins: bool = True) -> str:
    return "".join(f"{line}\n" for _, line in graph_lines(graph, origins))


def graph_digest(graph: Graph, scope: Scope) -> str:
    """A hash of all that decides a graph's code: its text, sizes and guards, and its constants' bytes."""
    # The text names symbols as the file does, which may give several one name. Here they go by position.
    positions = {symbol.key: f"s{n}" for n, symbol in enumerate(scope.symbols)}
    sizes = expressions_in((graph, *(x.shape for x in graph.parameters), *(x.value for x in scope.guards)))
    keys = re.sub(r"s\d+", lambda found: positions.get(found[0], found[0]), " ".join(x.key for x in sizes))
    lines = [line for _, line in _lines(graph, itertools.count(), "", True, lambda _: "")]
    text = repr([lines, keys, scope.guards, [(x.low, x.high) for x in scope.symbols]])
    digest = hashlib.sha256(text.encode())
    for node in all_nodes(graph):
        if isinstance(node.op, Const):
            array = node.op.array
            is_turned = array.flags.f_contiguous and not array.flags.c_contiguous  # so it is read as it lies
            digest.update(bytes([is_turned]))
            digest.update((array.T if is_turned else array).ravel().view(np.uint8).data)
    return digest.hexdigest()


def graph_lines(graph: Graph, origins: bool = True) -> Iterator[tuple[Node | None, str]]:
    """Each line of the text, with the node that it shows."""
    return _lines(graph, itertools.count(), "", origins, _array)


def _lines(
    graph: Graph, numbers: Iterator[int], indent: str, origins: bool, show: Callable[[np.ndarray], str]
) -> Iterator[tuple[Node | None, str]]:
    names: dict[Value, str] = {}

    def define(value: Value) -> str:
        names[value] = f"%{next(numbers)}"
        label = f" {value.op.name!r}" if isinstance(value.op, Parameter) and value.op.name else ""
        return f"{names[value]}{label}: {value.type}"

    def use(values: tuple[Value, ...]) -> str:
        return ", ".join(names.get(value, "<undefined>") for value in values)

    yield None, f"{indent}graph({', '.join(map(define, graph.parameters))}):"
    for node in graph.nodes:
        if not isinstance(node.op, Parameter):
            line = (
                f"{indent}  {', '.join(map(define, node.outputs))} = {_op(node.op, show)}({use(node.inputs)})"
            )
            yield node, line + (f"  # {ascii(node.origin)[1:-1]}" if origins and node.origin else "")
            for body in node.op.bodies:
                yield from _lines(body, numbers, indent + "    ", origins, show)
    yield None, f"{indent}  return {use(graph.results)}"


def _op(op: Op, show: Callable[[np.ndarray], str]) -> str:
    attributes = show(op.array) if isinstance(op, Const) else _fields(op)
    return type(op).__name__.lower() + (f"<{attributes}>" if attributes else "")


def _fields(record: Any) -> str:
    """The attributes that are neither bodies nor at their defaults."""
    values = [(field, getattr(record, field.name)) for field in fields(record)]
    return ", ".join(
        f"{field.name}={_attribute(value)}"
        for field, value in values
        if not isinstance(value, Graph) and (field.default is MISSING or value != field.default)
    )


def _attribute(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_attribute, value))}]"
    if is_dataclass(value):
        return f"({_fields(value)})"
    return ascii(value) if isinstance(value, str) and not value.isidentifier() else str(value)


def _array(array: np.ndarray) -> str:
    if array.size <= MAX_PRINTED_ELEMENTS:
        return ", ".join(str(element) for element in array.flat)
    return "#" + hashlib.blake2s(array.tobytes(), digest_size=4).hexdigest()
