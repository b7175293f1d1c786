"""Small ONNX models, written in a line or two."""

import numpy as np
from onnx import helper, numpy_helper


def node(op_type, inputs, outputs, **attributes):
    """`inputs` and `outputs` are lists of names, or names separated by spaces."""
    inputs, outputs = (names.split() if isinstance(names, str) else names for names in (inputs, outputs))
    return helper.make_node(op_type, inputs, outputs, **attributes)


def _declare(name, spec):
    if spec is None:
        return helper.make_empty_tensor_value_info(name)
    dtype, shape = spec if isinstance(spec, tuple) else (spec.dtype, spec.shape)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def make_model(nodes, inputs, outputs, initializers=None, opset=17):
    """`inputs` maps names to an example array or to (dtype, shape), where a str is a dynamic axis.

    `outputs` is the same, or just a list of names.
    """
    outputs = outputs if isinstance(outputs, dict) else dict.fromkeys(outputs)
    graph = helper.make_graph(
        nodes,
        "test",
        [_declare(*item) for item in inputs.items()],
        [_declare(*item) for item in outputs.items()],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in (initializers or {}).items()],
    )
    opsets = [helper.make_opsetid("", opset)]
    ir_version = max(helper.find_min_ir_version_for(opsets), 7)
    opsets += [helper.make_opsetid(domain, 1) for domain in {n.domain for n in nodes} - {""}]
    return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)


def single_node_model(op_type, inputs, outputs=("y",), initializers=None, opset=17, **attributes):
    """The node's operands are `inputs`, then `initializers`."""
    operands = [*inputs, *(initializers or {})]
    only = node(op_type, operands, list(outputs), name="only", **attributes)
    return make_model([only], inputs, outputs, initializers, opset)
