"""From protobuf to `Body`: every check that needs no shapes, with all unsupported nodes found in one go."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from graphlib import CycleError
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, helper

import cellfuse.frontend.operators.all  # noqa: F401 (fills the table)
from cellfuse.errors import ModelError, UnsupportedError
from cellfuse.frontend.body import REPAIR, Body, Expansion, Step, naming
from cellfuse.frontend.onnx.census import check_size, domain_name, functions_of
from cellfuse.frontend.onnx.schemas import Schema, find_schema
from cellfuse.frontend.table import TABLE, Lowering, TypeCode, find_lowering
from cellfuse.frontend.tensors import DTYPES, numpy_dtype, to_array
from cellfuse.ir.graph import TensorType
from cellfuse.ir.walks import in_order
from cellfuse.limits import LimitError


@dataclass(frozen=True)
class _Frame:
    """What the nodes of one graph or function share."""

    opsets: Mapping[str, int]
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)  # of the function call
    origin: str = ""  # the node whose definition this is, if it is one of ONNX's


def parse(model: onnx.ModelProto) -> Body:
    check_size(model)
    parser = _Parser(functions_of(model))
    opsets = _opsets(model.opset_import)
    if opsets.get("", 0) > (newest := onnx.defs.onnx_opset_version()):
        raise UnsupportedError(
            f"the model uses opset {opsets['']}, and the installed onnx knows up to {newest}. "
            "Fix: upgrade onnx, or export at a lower opset."
        )
    for role, values in (("input", model.graph.input), ("output", model.graph.output)):
        for value in values:
            with parser.collecting(f"{role} {value.name!r}"):
                kind = value.type.WhichOneof("value")
                if kind not in (None, "tensor_type"):
                    raise UnsupportedError(f"a model {role} of {str(kind).replace('_', ' ')}")
                if value.type.tensor_type.elem_type:
                    numpy_dtype(value.type.tensor_type.elem_type)
    body = parser.graph(model.graph, _Frame(opsets))
    _require_closed(body)
    parser.report()
    return body


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_name(entry.domain): entry.version for entry in imports}


def _require_closed(body: Body) -> None:
    for name, user in body.free.items():
        raise ModelError(f"{user} uses the undefined name {name!r}: nothing in the graph makes it. {REPAIR}")


class _Parser:
    def __init__(self, functions: Mapping[tuple[str, str, str], FunctionProto]) -> None:
        self.functions = functions
        self.unsupported: dict[str, dict[str, None]] = defaultdict(dict)  # the places, by cause

    @contextmanager
    def collecting(self, origin: str) -> Iterator[None]:
        with naming(origin):
            try:
                yield
            except LimitError:
                raise
            except UnsupportedError as error:
                self.unsupported[str(error)][origin] = None

    def report(self) -> None:
        if self.unsupported:
            lines = "".join(f"\n  {cause}: {', '.join(places)}" for cause, places in self.unsupported.items())
            raise UnsupportedError(
                f"the model uses what cellfuse does not support:{lines}\n"
                "Fix: export it without these, or cut them off (onnx.utils.extract_model) and compute "
                "them outside. docs/operators.md lists what is supported."
            )

    def graph(self, graph: GraphProto, frame: _Frame) -> Body:
        initializers: dict[str, np.ndarray] = {}
        named: list[tuple[str, Any]] = [(tensor.name, tensor) for tensor in graph.initializer]
        for name, tensor in named + [(tensor.values.name, tensor) for tensor in graph.sparse_initializer]:
            initializers[name] = np.zeros(0)
            with self.collecting(f"initializer {name!r}"):
                initializers[name] = to_array(tensor)
        declared = {
            value.name: TensorType(DTYPES[x.elem_type], tuple(max(axis.dim_value, 0) for axis in x.shape.dim))
            for value in (*graph.input, *graph.output)
            if (x := value.type.tensor_type).elem_type in DTYPES
        }
        inputs, outputs = [x.name for x in graph.input], [x.name for x in graph.output]
        if not all(outputs):
            raise ModelError(f"an output of the graph {graph.name!r} has no name. {REPAIR}")
        return _assemble(inputs, initializers, [self.step(x, frame) for x in graph.node], outputs, declared)

    def function(
        self,
        function: FunctionProto,
        call: NodeProto,
        arguments: Mapping[str, AttributeProto],
        caller: _Frame,
        origin: str,
    ) -> Body:
        """A function's body, with only the outputs that the call uses: ONNX's own leave others unmade."""
        if len(call.input) > len(function.input) or any(call.output[len(function.output) :]):
            raise ModelError("it has more inputs or outputs than its function")
        outputs = [name if used else "" for name, used in zip(function.output, call.output, strict=False)]
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        opsets = {**caller.opsets, **_opsets(function.opset_import)}
        frame = _Frame(opsets, {**defaults, **arguments}, origin)
        body = _assemble(function.input, {}, [self.step(x, frame) for x in function.node], outputs, {})
        _require_closed(body)
        return body

    def step(self, node: NodeProto, frame: _Frame) -> Step:
        op_type = (
            node.op_type
            if isinstance(node.op_type, str) and node.op_type.isidentifier()
            else repr(node.op_type)
        )
        label = repr(node.name) if node.name else f"that makes {next(filter(None, node.output), '')!r}"
        origin = frame.origin or f"{op_type} node {label}"
        given = {
            x.name: frame.arguments[x.ref_attr_name] if x.ref_attr_name else x
            for x in node.attribute
            if not x.ref_attr_name or x.ref_attr_name in frame.arguments
        }
        attributes: dict[str, Any] = {
            name: self.graph(x.g, frame) for name, x in given.items() if x.type == AttributeProto.GRAPH
        }
        domain = domain_name(node.domain)
        schema = lowering = expansion = None
        with self.collecting(origin):
            if any(x.free for x in attributes.values()) and (domain, node.op_type) not in TABLE:
                raise UnsupportedError(f"{op_type} with a subgraph that uses names from outside")
            if function := self.functions.get((domain, node.op_type, node.overload)):
                body = self.function(function, node, given, frame, "")
                expansion = lambda operands: body  # noqa: E731
            elif domain not in frame.opsets:
                raise ModelError(f"the model imports no opset for its domain {domain or 'ai.onnx'!r}")
            else:
                schema = find_schema(domain, node.op_type, frame.opsets[domain])
                lowering = find_lowering(domain, node.op_type, frame.opsets[domain])
                if schema:
                    schema.check_node(node, given)
                elif lowering and not domain:
                    raise ModelError(f"opset {frame.opsets[domain]} does not define this operator")
                if lowering:
                    attributes |= _attributes(node, given, lowering, schema)
                elif schema and schema.is_function:
                    expansion = self.definition(node, given, schema, frame, origin)
                else:
                    raise UnsupportedError(f"the operator {op_type}" + (f" of {domain!r}" if domain else ""))
        inputs, outputs = tuple(node.input), tuple(node.output)
        return Step(node.op_type, origin, inputs, outputs, attributes, schema, lowering, expansion)

    def definition(
        self, node: NodeProto, given: Mapping[str, AttributeProto], schema: Schema, frame: _Frame, origin: str
    ) -> Expansion:
        """The expansion of an operator that ONNX defines as a function."""
        arguments = {**schema.defaults, **given}
        if not schema.needs_types:
            body = self.function(schema.function(node), node, arguments, frame, origin)
            return lambda operands: body
        resolved = NodeProto()
        resolved.CopyFrom(node)
        del resolved.attribute[:]
        for name, attribute in arguments.items():
            resolved.attribute.append(attribute)
            resolved.attribute[-1].name = name

        def expand(operands: Sequence[Any]) -> Body:
            parser = _Parser(self.functions)
            body = parser.function(schema.function(resolved, operands), node, arguments, frame, origin)
            parser.report()
            return body

        return expand


def _attributes(
    node: NodeProto, given: Mapping[str, AttributeProto], lowering: Lowering, schema: Schema | None
) -> dict[str, Any]:
    """The lowering's keyword arguments. An attribute that it does not read may only have its default."""
    values: dict[str, Any] = {}
    parameters = lowering.signature.parameters
    for name, attribute in given.items():
        if attribute.type == AttributeProto.GRAPH:
            continue
        value = _python_value(attribute)
        if name not in parameters:
            if not schema or name not in schema.defaults or value != _python_value(schema.defaults[name]):
                raise UnsupportedError(f"{node.op_type} with {name}={value!r}")
        elif (choices := lowering.choices(name)) and value not in choices:
            raise ModelError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}")
        else:
            values[name] = numpy_dtype(value) if lowering.conversion(name, TypeCode) else value
    if not schema:
        try:
            lowering.signature.bind(*node.input, **values)
        except TypeError as error:
            raise ModelError(f"its inputs do not fit the operator ({error})") from None
        lowering.require_inputs(node.input)
    return values


def _python_value(attribute: AttributeProto) -> Any:
    try:
        value = helper.get_attribute_value(attribute)
    except ValueError:
        raise ModelError(f"the attribute {attribute.name!r} has no value") from None
    if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
        return to_array(value)
    if attribute.type == AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _assemble(
    inputs: Sequence[str],
    initializers: Mapping[str, np.ndarray],
    steps: Sequence[Step],
    outputs: Sequence[str],
    declared: Mapping[str, TensorType],
) -> Body:
    defined: set[str] = set()
    made = [name for step in steps for name in step.outputs if name]
    for name in (*inputs, *(name for name in initializers if name not in inputs), *made):
        if name in defined:
            raise ModelError(f"the name {name!r} is defined twice in one graph. {REPAIR}")
        defined.add(name)
    free = {name: "a graph's output" for name in outputs if name and name not in defined}
    free |= {name: step.origin for step in steps for name in step.uses if name not in defined}
    return Body(tuple(inputs), initializers, _in_order(steps), tuple(outputs), free, declared)


def _in_order(steps: Sequence[Step]) -> tuple[Step, ...]:
    """The steps, each after those that it reads and otherwise in the file's order, which may be unsorted."""
    makers = {name: number for number, step in enumerate(steps) for name in step.outputs}
    needs = {n: [makers[name] for name in step.uses if name in makers] for n, step in enumerate(steps)}
    try:
        return tuple(steps[number] for number in in_order(needs, int))
    except CycleError as error:
        origin = steps[min(error.args[1])].origin
        raise ModelError(f"the graph has a cycle: {origin} depends on its own output. {REPAIR}") from None
