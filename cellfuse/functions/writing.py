"""`to_onnx`: a traced function as an ONNX model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from cellfuse.base.seeds import SEED
from cellfuse.dispatch.signature import unknown_name
from cellfuse.errors import InputError, UnsupportedError
from cellfuse.frontend.onnx.spellings import SPELLINGS
from cellfuse.frontend.onnx.writing import to_model
from cellfuse.frontend.python import trees
from cellfuse.frontend.python.trace import StartAgain
from cellfuse.functions.arguments import Arguments
from cellfuse.functions.surroundings import Surroundings, torch_random_states
from cellfuse.functions.tracing import Invocation, Traced
from cellfuse.ir import closure
from cellfuse.ir.folding import const
from cellfuse.ir.graph import Graph
from cellfuse.ir.passes.loops import merge_twins
from cellfuse.ir.scope import Scope, forced_sizes
from cellfuse.ir.symbolic import Dim
from cellfuse.runtime.arrays import to_numpy

DynamicAxes = Mapping[str, Mapping[int, str]]

_NUMBERS_FIX = "Fix: choose with np.where, and close over the numbers that Python needs."


def to_onnx(f: Callable[..., Any], *args: Any, dynamic_axes: DynamicAxes | None = None) -> Any:
    """Traces `f(*args)`, and gives it as a `ModelProto` of standard operators.

    The arrays and numbers in `args` become inputs, named after `f`'s parameters, and what `f` closes over
    becomes weights. If `f` returns a dict, its keys name the outputs.

    Args:
        dynamic_axes: names the axes of inputs that may take other sizes, as in `{"xs": {0: "T"}}`.
    """
    if not callable(f):
        raise InputError(f"to_onnx was given a {type(f).__name__}. Fix: give it a function, first.")
    arguments = Arguments(f, (args, {}), any_object=False)
    inputs = dict(zip(arguments.names(), arguments.arrays, strict=True))
    labels = _labels({} if dynamic_axes is None else dynamic_axes, inputs)
    surroundings = Surroundings(arguments.roots)
    surroundings.check_array_types()
    if surroundings.asks_types and (labels or arguments.has_numbers):
        raise UnsupportedError(
            "the function may compare type(x) with int or float, but a dynamic size or a number argument is "
            "only a stand-in. Fix: write isinstance(x, int)."
        )
    states = surroundings.random_states(), torch_random_states()
    traced, captured = _traced(arguments, labels)
    if SEED in captured or (surroundings.random_states(), torch_random_states()) != states:
        raise UnsupportedError(
            "the function draws random numbers, which a file would repeat in every call. "
            "Fix: turn dropout off, or pass the random numbers as an argument."
        )
    if traced.probes:
        raise UnsupportedError(
            f"a size or a condition in the function depends on the value of {traced.probes[0].reads}, "
            f"which a file cannot follow. {_NUMBERS_FIX}"
        )
    for symbol, size in forced_sizes(traced.scope.guards, traced.scope.symbols).items():
        if isinstance(size, int):
            raise InputError(
                f"the function works only where the axis {symbol} is {size}. Fix: leave that axis out of "
                "dynamic_axes; or loop with cellfuse.scan, and write x.shape[0] for len(x) and "
                "np.zeros_like(x, shape=s) for np.zeros(s)."
            )
    parameters = traced.graph.parameters[: len(inputs)]
    weights = [const(to_numpy(x)) for x in Arguments(f, tuple(captured.values()), True).arrays]
    graph = merge_twins(Graph(parameters, tuple(closure.call(traced.graph, [*parameters, *weights]))))
    return to_model(
        graph, traced.scope, getattr(f, "__name__", "function"), _outputs(traced, inputs), SPELLINGS
    )


def _labels(dynamic_axes: DynamicAxes, inputs: Mapping[str, Any]) -> dict[tuple[str, int], str]:
    """The name of each dynamic axis, by its input and position."""
    if not isinstance(dynamic_axes, Mapping) or not all(
        isinstance(x, Mapping) for x in dynamic_axes.values()
    ):
        raise InputError(f'dynamic_axes is {dynamic_axes!r}. Fix: write it like {{"xs": {{0: "T"}}}}.')
    labels, sizes = {}, dict[str, int]()
    for name, axes in dynamic_axes.items():
        if name not in inputs:
            raise unknown_name(name, inputs, "input", "dynamic_axes: ")
        shape = inputs[name].shape
        for axis, label in axes.items():
            if axis not in range(-len(shape), len(shape)) or not label or not isinstance(label, str):
                raise InputError(
                    f"dynamic_axes has {axis!r}: {label!r} for {name!r}, of the shape {list(shape)}. "
                    "Fix: give the position of an axis, and a name for it."
                )
            if sizes.setdefault(label, shape[axis]) != shape[axis] or not shape[axis]:
                raise InputError(
                    f"the axis {label!r} of {name!r} has the size {shape[axis]}. "
                    "Fix: give all axes of one name the same size, of at least 1."
                )
            labels[name, axis % len(shape)] = label
    return labels


def _traced(arguments: Arguments, labels: Mapping[tuple[str, int], str]) -> tuple[Traced, dict[str, Any]]:
    """The trace, and the arrays for its parameters that are no arguments."""
    joined, capturing = frozenset[trees.Path](), False

    def shape_of(name: str, array: Any) -> list[Dim]:
        shape = list(array.shape)
        for axis, size in enumerate(shape):
            if label := labels.get((name, axis)):
                known = next((x for x in scope.symbols if x.name == label), None)
                shape[axis] = (known or scope.symbol(label, size)).expr
        return shape

    while True:
        scope, invocation = Scope(), Invocation(arguments.as_call(arguments.names()), arguments, joined)
        try:
            return invocation.trace(scope, shape_of, True, capturing=capturing), invocation.captured
        except StartAgain as wish:
            if wish.plain_numbers:
                raise UnsupportedError(
                    f"the function needs a number argument's value. {_NUMBERS_FIX}"
                ) from None
            joined |= {wish.joined} if wish.joined else set()  # which only stops the wish: the list stays one
            capturing |= wish.retraced or wish.seeded


def _outputs(traced: Traced, inputs: Mapping[str, Any]) -> list[str]:
    names = [
        trees.spelt(path[0], path[1:])
        if path and path[0] and type(path[0]) is str
        else trees.spelt("output", path)
        for path, leaf in zip(trees.paths(traced.structure), traced.leaves, strict=True)
        if isinstance(leaf, int)
    ]
    if not names or len(names) != len(traced.graph.results):
        raise InputError(
            "the function returns no array, or a list over time. "
            "Fix: return arrays, and join such a list with np.concatenate."
        )
    for name, count in Counter([*inputs, *names]).items():
        if count > 1:
            raise InputError(
                f"two of the inputs and outputs would be named {name!r}. "
                f"Fix: return a dict with another key, such as {'next_' + name!r}."
            )
    return names
