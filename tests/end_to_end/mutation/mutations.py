"""Seeded damage to a valid model: its bytes, attributes, shapes, values, names and wiring."""

import math

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from cellfuse.frontend.onnx.reading import graphs

INTEGERS = [0, 1, 2, 3, 5, 64, 1000, -1, -2, -3, -9, 2**16, 2**31 - 1, 2**31, 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 0.5, 1.0, -1.0, 3.0, 1e-40, 1e9, 3e38, -3e38, math.inf, -math.inf, math.nan]
TEXTS = ["", "x", "a b", "../up", '"; */ #error\n', "%1 @run", "\x1b[2J\x00", "é\u202e", "{0}%s", "n" * 3000]
WORDS = ["forward", "bidirectional", "Tanh", "Affine", "SAME_UPPER", "reflect", "none", "i,j->", "...a,a"]


def _nodes(model):
    return [node for graph in graphs(model.graph) for node in graph.node]


def _tensors(model):
    inline = [x.t for node in _nodes(model) for x in node.attribute if x.type == AttributeProto.TENSOR]
    return inline + [tensor for graph in graphs(model.graph) for tensor in graph.initializer]


def _declarations(model):
    return [value for graph in graphs(model.graph) for value in (*graph.input, *graph.output)]


def _names(model):
    made = [name for node in _nodes(model) for name in node.output]
    return made + [x.name for x in (*_declarations(model), *_tensors(model))]


def _edit_list(items, values, rng):
    position, value = rng.randrange(len(items) + 1), rng.choice(values)
    match rng.randrange(6):
        case 0:
            items.insert(position, value)
        case 1:
            del items[position : position + rng.choice([1, 1, 9])]
        case _ if items:
            items[position % len(items)] = value


def attribute(model, rng):
    """Changes or adds one that the operator has."""
    node = rng.choice(_nodes(model))
    formal = rng.choice(
        list(onnx.defs.get_schema(node.op_type, model.opset_import[0].version).attributes.values())
    )
    chosen = next((x for x in node.attribute if x.name == formal.name), None)
    chosen = chosen or node.attribute.add(name=formal.name, type=int(formal.type))
    words = [text.encode() for text in (*TEXTS, *WORDS, *WORDS)] + [b"\xff"]
    match chosen.type:
        case AttributeProto.INT:
            chosen.i = rng.choice([*INTEGERS, *range(17)])
        case AttributeProto.FLOAT:
            chosen.f = rng.choice(FLOATS)
        case AttributeProto.STRING:
            chosen.s = rng.choice(words)
        case AttributeProto.INTS:
            _edit_list(chosen.ints, INTEGERS, rng)
        case AttributeProto.FLOATS:
            _edit_list(chosen.floats, FLOATS, rng)
        case AttributeProto.STRINGS:
            _edit_list(chosen.strings, words, rng)
        case _:
            node.attribute.remove(chosen)


def declared_shape(model, rng):
    shape = rng.choice(_declarations(model)).type.tensor_type.shape
    axes = [axis.dim_param or axis.dim_value for axis in shape.dim]
    _edit_list(axes, [*INTEGERS, *TEXTS[:3], "t", "b"], rng)
    del shape.dim[:]
    for axis in axes:
        shape.dim.add(**{"dim_param" if isinstance(axis, str) else "dim_value": axis})


def tensor_shape(model, rng):
    """Mostly with data that still fits, so that the fault is met further in."""
    tensor = rng.choice(_tensors(model))
    array, is_honest = numpy_helper.to_array(tensor), rng.random() < 0.85
    _edit_list(tensor.dims, [0, 1, 1, 2, 3, 7] if is_honest else INTEGERS, rng)
    if is_honest:
        tensor.CopyFrom(numpy_helper.from_array(np.resize(array, tuple(tensor.dims)), tensor.name))


def tensor_value(model, rng):
    """Of a small tensor, which is likely to be a shape, an axis or a count."""
    tensor = rng.choice([x for x in _tensors(model) if 0 < math.prod(x.dims) <= 16])
    array = numpy_helper.to_array(tensor).copy()
    with np.errstate(all="ignore"):
        value = np.array(rng.choice(INTEGERS if array.dtype.kind in "biu" else FLOATS)).astype(array.dtype)
    array.flat[rng.randrange(array.size)] = value
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def element_type(model, rng):
    if rng.random() < 0.7:
        rng.choice(_declarations(model)).type.tensor_type.elem_type = rng.randrange(28)
    else:
        rng.choice(_tensors(model)).data_type = rng.randrange(28)


def name(model, rng):
    """Renames a value everywhere, or nearly, and gives a node the same name."""
    old, new = rng.choice(_names(model)), rng.choice([*TEXTS, rng.choice(_names(model))])
    share = rng.choice([1, 1, 0.7])
    for named in (*_declarations(model), *_tensors(model)):
        if named.name == old and rng.random() < share:
            named.name = new
    for names in (side for node in _nodes(model) for side in (node.input, node.output)):
        names[:] = [new if x == old and rng.random() < share else x for x in names]
    rng.choice(_nodes(model)).name = new


def wiring(model, rng):
    node = rng.choice(_nodes(model))
    _edit_list(rng.choice([node.input, node.input, node.output]), ["", *_names(model)], rng)


def operator(model, rng):
    node = rng.choice(_nodes(model))
    count = len(node.input)
    fitting = [
        x.name for x in onnx.defs.get_all_schemas() if not x.domain and x.min_input <= count <= x.max_input
    ]
    node.op_type = rng.choice(sorted(fitting))
    del node.attribute[:]


def structure(model, rng):
    graph = rng.choice(list(graphs(model.graph)))
    match rng.randrange(4):
        case 0:
            model.opset_import[0].version = rng.randrange(-1, 30)
        case 1:
            graph.output.append(helper.make_empty_tensor_value_info(rng.choice(_names(model))))
        case _:
            items = rng.choice([graph.node, graph.input, graph.output, graph.initializer])
            del items[rng.randrange(len(items))]


MUTATIONS = [*[attribute, tensor_value] * 3, *[declared_shape, tensor_shape, wiring] * 2]
MUTATIONS += [element_type, name, operator, structure]


def mutated(original, rng):
    """The damaged file, and what was done to it."""
    if rng.random() < 0.15:
        data = bytearray(original.SerializeToString())
        at = rng.randrange(len(data))
        data[at : at + rng.choice([1, 1, 1, 0, 4, len(data)])] = rng.randbytes(1)
        return bytes(data), ["bytes"]
    model, done, wanted = onnx.ModelProto(), [], rng.choice([1, 1, 1, 2, 3])
    model.CopyFrom(original)
    for mutation in rng.choices(MUTATIONS, k=20):
        try:
            mutation(model, rng)
        except Exception:
            continue  # the model has nothing of that kind, or no longer
        done.append(mutation.__name__)
        if len(done) == wanted:
            break
    return model.SerializeToString(), done
