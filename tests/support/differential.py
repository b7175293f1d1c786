"""Comparing a model with onnxruntime at several sizes of its dynamic axes."""

import numpy as np

import cellfuse
from cases.comparing import open_onnxruntime
from tests.support import assert_matches, make_model, node, run_onnxruntime

F32 = np.float32
SIZES = [{"b": 2, "t": 9}, {"b": 3, "t": 14}, {"b": 1, "t": 11}, {"b": 5, "t": 20}]


def floats(*shape):
    """An input of normal float32 numbers. A str is a dynamic axis."""
    return F32, list(shape)


def draw(inputs, sizes, seed=0):
    """An entry is (dtype, shape), or (dtype, shape, function of the generator, the shape and the sizes)."""
    rng, feed = np.random.default_rng(seed), {}
    for name, (dtype, shape, *fill) in inputs.items():
        shape = [sizes.get(size, size) for size in shape]
        feed[name] = np.asarray(fill[0](rng, shape, sizes) if fill else 2 * rng.standard_normal(shape), dtype)
    return feed


def declared(inputs):
    return {name: spec[:2] for name, spec in inputs.items()}


def check_model(model, inputs, target, sizes=SIZES, variants=2, tolerance=1e-4):
    """The first call compiles for its own shapes, so two variants mean that one serves all the others."""
    compiled, session = cellfuse.compile(model, target), open_onnxruntime(model)
    for seed, call in enumerate(sizes):
        feed = draw(inputs, call, seed)
        assert_matches(compiled(feed), run_onnxruntime(session, feed), tolerance)
    assert compiled.compilations <= variants
    return compiled


def one_node(op_type, operands, opset=17, outputs=1, **attributes):
    """An operand is an input's description (a tuple), a constant, or None. Gives the model and its inputs."""
    names = ["" if x is None else f"in{position}" for position, x in enumerate(operands)]
    inputs = {name: x for name, x in zip(names, operands, strict=True) if isinstance(x, tuple)}
    constants = {name: x for name, x in zip(names, operands, strict=True) if name and name not in inputs}
    results = [f"out{position}" for position in range(outputs)]
    only = node(op_type, names, results, name="only", **attributes)
    return make_model([only], declared(inputs), results, constants, opset), inputs


def weights(*shape, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) / np.sqrt(max(shape[0], shape[-1]))).astype(
        F32
    )
