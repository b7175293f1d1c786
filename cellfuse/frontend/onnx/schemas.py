"""What the ONNX standard says of an operator: its attributes, its types, and perhaps its definition."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, helper
from onnx.defs import OpSchema, SchemaError

from cellfuse.base.seeds import SEED_INPUT
from cellfuse.base.tensor_info import type_string
from cellfuse.errors import ModelError
from cellfuse.frontend.body import Operand, TensorList
from cellfuse.frontend.onnx.seeding import RANDOM_OPERATORS

_SINGLE, _VARIADIC = OpSchema.FormalParameterOption.Single, OpSchema.FormalParameterOption.Variadic

# What onnxruntime writes into ONNX's own domain at any opset, with the name and opset that ONNX gave it.
_EARLY = {
    "LayerNormalization": ("LayerNormalization", 17),
    "SimplifiedLayerNormalization": ("RMSNormalization", 23),
}


class Schema:
    """An `OpSchema`, copied into Python objects because each access to one crosses into C++."""

    def __init__(self, schema: OpSchema, opset: int) -> None:
        self.schema, self.opset = schema, opset
        self.attributes = {name: int(x.type) for name, x in schema.attributes.items()}  # type: ignore[call-overload]
        self.required = [name for name, attribute in schema.attributes.items() if attribute.required]
        self.defaults = {
            name: default for name, x in schema.attributes.items() if (default := x.default_value).name
        }
        self.input_names = [formal.name for formal in schema.inputs]
        self.needed = [position for position, formal in enumerate(schema.inputs) if formal.option == _SINGLE]
        self.input_types = [
            (
                formal.type_str if formal.option != _VARIADIC or formal.is_homogeneous else "",
                set(formal.types),
            )
            for formal in schema.inputs
        ]
        self.variadic = any(formal.option == _VARIADIC for formal in schema.inputs)
        self.output_variables = [formal.type_str for formal in schema.outputs]
        self.input_counts = range(schema.min_input, schema.max_input + 1)
        if not schema.domain and len(schema.inputs) == RANDOM_OPERATORS.get(schema.name):
            self.input_names.append("seeds")
            self.input_types.append(("", {type_string(SEED_INPUT.dtype)}))
            self.input_counts = range(schema.min_input, schema.max_input + 2)
        self.output_counts = range(schema.min_output, schema.max_output + 1)
        # Whether the definition as a function depends on the node and its operands.
        self.needs_types = schema.has_context_dependent_function  # type: ignore[attr-defined]
        self.is_function = schema.has_function or self.needs_types  # type: ignore[attr-defined]

    def check_node(self, node: NodeProto, attributes: Mapping[str, AttributeProto]) -> None:
        for name, attribute in attributes.items():
            if name not in self.attributes:
                raise ModelError(f"opset {self.opset} defines no attribute {name!r} for it")
            if attribute.type != self.attributes[name]:
                expected = AttributeProto.AttributeType.Name(self.attributes[name]).lower()
                raise ModelError(f"the attribute {name!r} must be of type {expected}")
        for name in self.required:
            if name not in attributes:
                raise ModelError(f"the attribute {name!r} is missing")
        for position in self.needed:
            if position >= len(node.input) or not node.input[position]:
                raise ModelError(f"the input {self.input_names[position]!r} is missing")
        if self.variadic and not all(node.input[len(self.input_names) - 1 :]):
            raise ModelError(f"one of the inputs {self.input_names[-1]!r} is missing")
        if len(node.input) not in self.input_counts or len(node.output) not in self.output_counts:
            raise ModelError(f"it cannot have {len(node.input)} inputs and {len(node.output)} outputs")

    def bind_types(self, operands: Sequence[Operand | None]) -> dict[str, np.dtype]:
        """The dtype of each of the schema's type variables."""
        bound: dict[str, np.dtype] = {}
        for position, operand in enumerate(operands):
            if operand is None:
                continue
            formal = min(position, len(self.input_types) - 1)
            (variable, allowed), name = self.input_types[formal], self.input_names[formal]
            actual = type_string(operand.dtype)
            actual = f"seq({actual})" if isinstance(operand, TensorList) else actual
            if actual not in allowed:
                raise ModelError(
                    f"the input {name!r} is {actual}, "
                    f"but opset {self.opset} takes {', '.join(sorted(allowed))}"
                )
            if variable and bound.setdefault(variable, operand.dtype) != operand.dtype:
                raise ModelError(f"the input {name!r} is {actual}, unlike the {bound[variable]} before it")
        return bound

    def function(self, node: NodeProto, operands: Sequence[Operand | None] = ()) -> FunctionProto:
        schema = self.schema
        if self.needs_types:
            version = self._nearest(schema.context_dependent_function_opset_versions)  # type: ignore[attr-defined]
            types = [_type_proto(operand).SerializeToString() for operand in operands]
            try:
                data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                    version, node.SerializeToString(), types
                )
            except (RuntimeError, ValueError, IndexError, onnx.shape_inference.InferenceError) as error:
                raise ModelError(f"ONNX's definition of the operator refuses this node ({error})") from None
        else:
            data = schema.get_function_with_opset_version(self._nearest(schema.function_opset_versions))  # type: ignore[attr-defined]
        function = FunctionProto.FromString(data)
        if not function.output:
            raise ModelError("ONNX's definition of the operator refuses these attributes and input types")
        return function

    def _nearest(self, versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= self.opset), default=min(versions))


def _type_proto(operand: Operand | None) -> onnx.TypeProto:
    if operand is None:
        return onnx.TypeProto()
    code = helper.np_dtype_to_tensor_dtype(operand.dtype)
    if isinstance(operand, TensorList):
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(code, None))
    return helper.make_tensor_type_proto(code, [x if isinstance(x, int) else None for x in operand.shape])


@lru_cache(maxsize=4096)
def find_schema(domain: str, op_type: str, opset: int) -> Schema | None:
    if not domain and op_type in _EARLY:
        op_type, since = _EARLY[op_type]
        opset = max(opset, since)
    try:
        return Schema(onnx.defs.get_schema(op_type, opset, domain), opset)
    except (SchemaError, TypeError):
        return None
