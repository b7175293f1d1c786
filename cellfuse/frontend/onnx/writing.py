"""Writes a graph of the IR as an ONNX model. `spellings.py` says how each primitive is written."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from cellfuse.frontend.tensors import value_info
from cellfuse.ir import primitives as p
from cellfuse.ir.graph import INT64, Graph, Node, Op, Value, reachable
from cellfuse.ir.scope import Guard, Scope
from cellfuse.ir.symbolic import Atom, Binary, Dim, terms

OPSET, IR_VERSION = 18, 8  # the first with bitwise operators

Spelling = Callable[..., "str | Value | Sequence[str | Value]"]
"""From a writer, an op and its operands to each result: a name, or the same value in simpler primitives."""


@dataclass
class _File:
    """What a model's graphs share. Constants and sizes are in the main graph, where every body sees them."""

    spellings: Mapping[type[Op], Spelling]
    taken: Collection[str]
    constants: dict[p.Const, str] = field(default_factory=dict)
    axes: dict[Dim, tuple[str, int]] = field(default_factory=dict)  # an input and its axis, for each symbol
    serial: itertools.count[int] = field(default_factory=itertools.count)

    def new_name(self, stem: str) -> str:
        return next(name for n in self.serial if (name := f"{stem}_{n}") not in self.taken)


class Writer:
    """Collects the nodes of one graph."""

    def __init__(self, file: _File, names: Mapping[Value, str], main: Writer | None = None) -> None:
        self.file, self.names, self.main = file, dict(names), main or self
        self.nodes: list[onnx.NodeProto] = []
        self._written: dict[tuple[Any, ...], str] = {}

    def __call__(self, op_type: str, *operands: Any, **attributes: Any) -> str:
        """Adds a node with one result, unless the graph has it already."""
        names = tuple(map(self.name, operands))
        key = op_type, names, repr(attributes)
        if key not in self._written:
            (self._written[key],) = self.several(1, op_type, *names, **attributes)
        return self._written[key]

    def several(self, count: int, op_type: str, *operands: Any, **attributes: Any) -> list[str]:
        inputs, outputs = list(map(self.name, operands)), [self.file.new_name(op_type) for _ in range(count)]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, outputs[0], **attributes))
        return outputs

    def name(self, x: str | Value | np.ndarray | np.generic | Sequence[Dim]) -> str:
        """The name of a value, a constant or a vector of sizes. A broadcast is written only if it is read."""
        match x:
            case np.ndarray() | np.generic():
                constant = p.Const(np.asarray(x))
                known = self.file.constants
                return known.get(constant) or known.setdefault(constant, self.file.new_name("constant"))
            case str():
                return x
            case Value(p.Const(array)):
                return self.name(array)
            case Value(p.Broadcast(shape), [source]):
                return self("Expand", source, shape)
            case Value():
                return self.names[x]
        if all(isinstance(size, int) for size in x):
            return self.name(np.array(x, INT64))
        pieces = [[n] if isinstance(n, int) else self.main("Unsqueeze", self.size(n), [0]) for n in x]
        return self.main("Concat", *pieces, axis=0)

    def size(self, size: Dim) -> str:
        """The name of an int64 scalar."""
        products = []
        for atoms, factor in terms(size) or [((), 0)]:
            factors = [self.name(np.int64(factor))] if factor != 1 or not atoms else []
            products.append(self.main.folded("Mul", [*map(self.main._atom, atoms), *factors]))
        return self.main.folded("Add", products)

    def _atom(self, atom: Atom) -> str:
        if not isinstance(atom, Binary):
            name, axis = self.file.axes[atom.expr]
            return self("Gather", self("Shape", name), np.int64(axis))
        left, right = self.size(atom.left), self.size(atom.right)
        if atom.function == "div":  # which floors, where Div truncates
            return self("Div", self("Sub", left, self("Mod", left, right)), right)
        return self(atom.function.title(), left, right)

    def folded(self, op_type: str, names: Sequence[str]) -> str:
        return reduce(lambda a, b: self(op_type, a, b), names)

    def cast(self, x: str | Value, dtype: np.dtype) -> str:
        if isinstance(x, Value) and x.dtype == dtype:
            return self.name(x)
        return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def zeros_unless(self, is_wrong: str) -> str:
        """Gives int64 zeros, and fails the run where a flag is set. ONNX has no other way to assert."""
        return self("Gather", [0], self.cast(is_wrong, INT64))

    def write(self, values: Sequence[Value], after: int = -1) -> list[str]:
        for node in reachable(values, after):
            if not isinstance(node.op, p.Const | p.Broadcast) and node.outputs[0] not in self.names:
                self.names.update(zip(node.outputs, self._spelt(node), strict=True))
        return list(map(self.name, values))

    def _spelt(self, node: Node) -> list[str]:
        spelt = self.file.spellings[type(node.op)](self, node.op, *node.inputs)
        results = [spelt] if isinstance(spelt, str | Value) else spelt
        self.write([x for x in results if isinstance(x, Value)], node.serial)
        return list(map(self.name, results))

    def subgraph(
        self, body: Graph, outer: Sequence[Value], unread: Sequence[Value] = (), results: Sequence[Value] = ()
    ) -> onnx.GraphProto:
        """Writes a body. Its first parameters are `outer`, and its inputs are `unread` and the others."""
        inputs = {x: self.file.new_name("input") for x in (*unread, *body.parameters[len(outer) :])}
        given = dict(zip(body.parameters, map(self.name, outer), strict=False))
        inner, results = Writer(self.file, given | inputs, self.main), results or body.results
        outputs = [inner.several(1, "Identity", name)[0] for name in inner.write(results)]
        return inner.graph("body", dict(zip(inputs.values(), inputs, strict=True)), outputs, results)

    def graph(
        self, name: str, inputs: Mapping[str, Value], outputs: Sequence[str], results: Sequence[Value]
    ) -> onnx.GraphProto:
        def described(label: str, x: Value) -> onnx.ValueInfoProto:
            axes = self.file.axes
            shape = [n if isinstance(n, int) else _label(n) if n in axes else None for n in x.shape]
            return value_info(label, x.dtype, shape)

        ports = map(described, inputs, inputs.values()), map(described, outputs, results)
        return helper.make_graph(self.nodes, name, *map(list, ports))  # type: ignore[arg-type]

    def breaks(self, guard: Guard) -> str:
        test = self("Less" if guard.relation == ">=" else "Equal", self.size(guard.value), np.int64(0))
        return self("Not", test) if guard.relation == "==" else test


def _label(symbol: Dim) -> str:
    return next(iter(terms(symbol)[0][0])).name  # type: ignore[attr-defined]


def to_model(
    graph: Graph, scope: Scope, name: str, outputs: Sequence[str], spellings: Mapping[type[Op], Spelling]
) -> onnx.ModelProto:
    """The model's inputs are named as the parameters are. It fails on sizes that break the scope's guards."""
    inputs = {x.op.name: x for x in graph.parameters if isinstance(x.op, p.Parameter)}
    file = _File(spellings, {*inputs, *outputs})
    writer, broken = Writer(file, {x: label for label, x in inputs.items()}), []
    for label, x in inputs.items():
        for axis, size in enumerate(x.shape):
            # onnxruntime does not see to it that axes with one name have one size.
            if file.axes.setdefault(size, (label, axis)) != (label, axis) and not isinstance(size, int):
                own = writer("Gather", writer("Shape", label), np.int64(axis))
                broken.append(writer("Not", writer("Equal", own, writer.size(size))))
    names = writer.write(graph.results)
    broken += [writer.breaks(guard) for guard in scope.guards if guard.is_needed]
    if broken:
        zero = writer.zeros_unless(writer.folded("Or", broken))
        names = [writer("Reshape", x, writer("Add", writer("Shape", x), zero), allowzero=1) for x in names]
    writer.nodes += [helper.make_node("Identity", [x], [y]) for x, y in zip(names, outputs, strict=True)]
    main = writer.graph(name or "function", inputs, outputs, graph.results)
    main.initializer.extend(numpy_helper.from_array(x.array, label) for x, label in file.constants.items())
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(main, opset_imports=opsets, ir_version=IR_VERSION, producer_name="cellfuse")
