"""Random inputs that are valid and that exercise a model: several steps, ragged rows, all tokens."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from cellfuse.arrays import to_numpy
from cellfuse.errors import InputError
from cellfuse.frontend import OnnxModel, TensorInfo
from cellfuse.ir import primitives as p
from cellfuse.ir.control import Cond, Scan
from cellfuse.ir.graph import Graph, Value, is_float
from cellfuse.ir.scope import Scope
from cellfuse.ir.symbolic import Atom, Dim, Symbol, bounds, evaluate, leaves
from cellfuse.signature import Signature, unknown_name
from cellfuse.variants import forced_sizes

FIRST_SIZE = 5  # any dynamic axis may be time, so each gets several steps, and a size of its own
MAX_ELEMENTS = 1 << 26

Shape = tuple[int, ...]


def random_feed(
    model: OnnxModel, signature: Signature, given: Mapping[str, Any], seed: int, positive: bool = False
) -> dict[str, np.ndarray]:
    """`given`, and random values for the other inputs. The error names the flag for what cannot be guessed.

    Floats lie in -1..1, or in 0..1 with `positive`.
    """
    for name in given.keys() - signature.accepted.keys():
        raise unknown_name(name, signature.inputs, "input")
    feed = {name: to_numpy(signature.convert(signature.accepted[name], x)) for name, x in given.items()}
    missing = [info for name, info in signature.inputs.items() if name not in feed]
    if not missing:
        return feed
    rng, shapes = np.random.default_rng(seed), _guess_shapes(model, signature, feed)
    integers = []
    for info in missing:
        shape = shapes[info.name]
        if math.prod(shape) > MAX_ELEMENTS:
            raise InputError(
                f"input {info.name!r} would have the shape {list(shape)}, too large to fill at random. "
                f"Fix: pass -i {info.name}=FILE.npy, or a smaller --shape."
            )
        if is_float(info.dtype):
            feed[info.name] = rng.uniform(0 if positive else -1, 1, shape).astype(info.dtype)
        elif longest := _time_axis(info, shapes):
            feed[info.name] = _ragged(rng, shape, longest, info.dtype)
        else:
            feed[info.name] = np.ones(shape, info.dtype)
            integers.append(info)
    limits = _integer_limits(model, signature, feed, integers, guessed=missing)
    for info in integers:
        shape, (high, is_length) = shapes[info.name], limits.get(info.name, (1, False))
        high = min(high, 1 if info.dtype.kind == "b" else int(np.iinfo(info.dtype).max))
        if is_length:
            feed[info.name] = _ragged(rng, shape, high, info.dtype)
        else:
            feed[info.name] = np.asarray(rng.integers(0, max(high, 0), shape, endpoint=True), info.dtype)
    return feed


def _guess_shapes(model: OnnxModel, signature: Signature, feed: Mapping[str, np.ndarray]) -> dict[str, Shape]:
    """An import without a call shows which sizes the graph forces, and which it needs to be large."""
    scope = Scope()
    axes: dict[str, Dim] = {}
    for name, array in feed.items():
        labelled = zip(signature.accepted[name].shape or (), array.shape, strict=False)
        axes |= {label: size for label, size in labelled if isinstance(label, str)}
    shapes: dict[str, list[Dim]] = {name: list(array.shape) for name, array in feed.items()}
    for name, info in signature.inputs.items():
        if name in feed:
            continue
        if info.shape is None:
            raise InputError(f"the file gives no rank for input {name!r}. Fix: pass --shape {name}=1,576.")
        labels = [f"{name}[{axis}]" if label is None else label for axis, label in enumerate(info.shape)]
        for label in labels:
            if isinstance(label, str) and label not in axes:
                axes[label] = scope.symbol(label).expr
        shapes[name] = [axes[label] if isinstance(label, str) else label for label in labels]
    symbols = list(scope.symbols)
    if symbols:
        with suppress(InputError):
            unknown = {name: shape for name, shape in shapes.items() if name not in feed}
            model.to_graph(scope, unknown, {**signature.constants, **feed})
    sizes = _satisfy(scope, symbols)
    return {name: tuple(int(evaluate(size, sizes)) for size in shape) for name, shape in shapes.items()}


def _satisfy(scope: Scope, symbols: Sequence[Symbol]) -> dict[Any, int]:
    forced = forced_sizes(scope.guards, symbols)
    free: dict[Atom, int] = dict(zip((s for s in symbols if s not in forced), itertools.count(FIRST_SIZE)))

    def sizes() -> dict[Any, int]:
        return free | {symbol: evaluate(value, free) for symbol, value in forced.items()}

    for guard in scope.guards:
        involved = leaves(guard.value)
        if guard.relation != ">=" or not involved.issubset(symbols) or guard.holds(sizes()):
            continue
        roots = {root for symbol in involved for root in leaves(forced.get(symbol, symbol.expr))}
        for factor in (2**n for n in range(1, 20)):
            before, free = free, free | {root: free[root] * factor for root in roots}
            if guard.holds(sizes()):
                free |= {root: free[root] * FIRST_SIZE for root in roots}  # the least would be one step
                break
            free = before
    return sizes()


def _time_axis(info: TensorInfo, shapes: Mapping[str, Shape]) -> int | None:
    """For an input that is named as lengths, the size that they measure: the axis beside the batch."""
    own = shapes[info.name]
    if len(own) != 1 or info.dtype.kind == "b" or "len" not in info.name.lower():
        return None
    for shape in shapes.values():
        if len(shape) > 1 and own[0] in shape[:2]:
            return shape[1 - shape.index(own[0])]
    return None


def _ragged(rng: np.random.Generator, shape: Shape, longest: int, dtype: np.dtype) -> np.ndarray:
    """From the full length down to 1, since packed sequences may need them sorted."""
    lengths = np.sort(rng.integers(min(1, longest), longest, math.prod(shape), endpoint=True))[::-1]
    lengths[-1:], lengths[:1] = min(1, longest), longest
    return lengths.reshape(shape).astype(dtype)


def _integer_limits(
    model: OnnxModel,
    signature: Signature,
    feed: Mapping[str, np.ndarray],
    integers: Sequence[TensorInfo],
    guessed: Sequence[TensorInfo],
) -> dict[str, tuple[int, bool]]:
    """For each input that reaches a range check: its highest valid value, and whether it holds lengths."""
    shapes = {name: array.shape for name, array in feed.items()}
    known = {name: array for name, array in feed.items() if all(name != info.name for info in integers)}
    scope = Scope()
    try:
        imported = model.to_graph(scope, shapes, signature.constants, feed)
    except InputError as error:
        dynamic = [info for info in guessed if shapes[info.name] != info.shape]
        flags = [f"--shape {info.name}=SIZE,..." for info in dynamic]
        flags += [f"-i {info.name}=VALUE" for info in integers if len(shapes[info.name]) <= 1]
        if not flags:
            raise
        cause = str(error).split(" Fix: ")[0]
        raise InputError(
            f"cannot guess inputs that the model takes: {cause} Fix: pass {' '.join(flags)}."
        ) from None
    for name in sorted(imported.read_inputs - known.keys()):
        if feed[name].dtype.kind != "b":
            raise InputError(
                f"cannot guess input {name!r}, which steers the model. Fix: pass -i {name}=VALUE."
            )
    limits: dict[str, tuple[int, bool]] = {}
    sources = {value: {name} for value, name in zip(imported.graph.parameters, feed, strict=True)}
    for name, high, is_length in _checks(imported.graph, sources):
        top = bounds(high)[0] if not leaves(high).issubset(scope.hints) else int(evaluate(high, scope.hints))
        old = limits.get(name, (top, False))
        limits[name] = min(top, old[0]), is_length or old[1]
    return limits


def _checks(graph: Graph, sources: dict[Value, set[str]]) -> Iterator[tuple[str, Dim, bool]]:
    """Follows inputs through the ops that pass their values on unchanged, to the range checks on them."""
    for node in graph.nodes:
        carried: Sequence[Value] = ()
        match op := node.op:
            case p.View() | p.Cast() | p.Concat() | p.Pad() | p.Gather() | p.Bounded():
                carried = node.inputs if isinstance(op, p.Concat) else node.inputs[:1]
            case p.Elementwise("where"):
                carried = node.inputs[1:]
            case Scan(ragged=True):
                yield from ((name, op.steps, True) for name in sources.get(node.inputs[-1], ()))
        for body in op.bodies:
            operands = zip(body.parameters, node.inputs[isinstance(op, Cond) :], strict=False)
            yield from _checks(body, {inner: sources[x] for inner, x in operands if x in sources})
        if names := {name for value in carried for name in sources.get(value, ())}:
            sources[node.outputs[0]] = names
            if isinstance(op, p.Bounded):
                yield from ((name, op.high, False) for name in names)
