"""Typed, immutable SSA. A graph is whatever its results reach, so dead code does not exist."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from cellfuse.base.concurrency import cached_property
from cellfuse.ir.symbolic import Dim, product
from cellfuse.ir.walks import reached_from

Shape: TypeAlias = "tuple[Dim, ...]"
Operand: TypeAlias = "Value | float | Dim"

BOOL = np.dtype(np.bool_)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
HALVES = (FLOAT16, BFLOAT16)  # stored, moved and cast, but never computed in


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


class ShapeError(Exception):
    """An op's operands do not fit together. A frontend adds whose fault that is, and where."""


@dataclass(frozen=True)
class TensorType:
    dtype: np.dtype
    shape: Shape

    def __repr__(self) -> str:
        return f"{_dtype_text(self.dtype)}{list(self.shape)}"


_dtype_text: Callable[[np.dtype], str] = functools.cache(str)  # NumPy takes microseconds for it


class Op:
    """A primitive. Subclasses are frozen dataclasses whose fields are its attributes."""

    def infer(self, *operands: Any, **_: Any) -> TensorType | Sequence[TensorType]:
        """The type rule, over a `TensorType` for each operand. Raises `ShapeError`."""
        raise NotImplementedError

    def evaluate(self, *operands: Any, **_: Any) -> Any:
        """The NumPy meaning, once symbolic attributes have been replaced by numbers."""
        raise NotImplementedError

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return ()

    def with_bodies(self, bodies: Sequence[Graph]) -> Op:
        return self


_origin: ContextVar[str] = ContextVar("origin", default="")
_serial = itertools.count()


class originating_from:
    """Labels the nodes made inside, as in "GRU node '/encoder/gru'", for errors and profiles."""

    def __init__(self, origin: str) -> None:
        self.origin = origin

    def __enter__(self) -> None:
        self.token = _origin.set(self.origin)

    def __exit__(self, *_: object) -> None:
        _origin.reset(self.token)


def current_origin() -> str:
    return _origin.get()


def watermark() -> int:
    """A number above the `serial` of every node so far, and below that of every later one."""
    return next(_serial)


class Node:
    """One application of a primitive. Operands exist before their users, so `serial` orders a graph."""

    __match_args__ = ("op", "inputs")
    __slots__ = ("__weakref__", "inputs", "is_copy", "op", "origin", "outputs", "serial")

    def __init__(self, op: Op, inputs: Sequence[Value], like: Node | None = None) -> None:
        """`like` is a node of the same op on operands of the same types, which spares the type rule."""
        self.op, self.inputs, self.is_copy = op, tuple(inputs), like is not None
        self.origin, self.serial = current_origin(), next(_serial)
        inferred = [x.type for x in like.outputs] if like else op.infer(*[value.type for value in inputs])
        types = [inferred] if isinstance(inferred, TensorType) else inferred
        self.outputs: tuple[Value, ...] = tuple(
            [Value(self, index, type_) for index, type_ in enumerate(types)]
        )


def _operator(function: str, swapped: bool = False) -> Callable[..., Value]:
    def method(*operands: Operand) -> Value:
        from cellfuse.ir.ops import elementwise

        return elementwise(function, *operands[:: -1 if swapped else 1])

    return method


class Value:
    """One result of a node. Matches as `Value(op, inputs)`. `==` is identity: use `ops.equal`."""

    __match_args__ = ("op", "inputs")
    __slots__ = ("__weakref__", "_size", "dtype", "index", "inputs", "node", "op", "rank", "shape", "type")
    __array_ufunc__ = None

    def __init__(self, node: Node, index: int, type_: TensorType) -> None:
        self.node, self.index, self.type = node, index, type_
        self.op, self.inputs = node.op, node.inputs
        self.dtype, self.shape, self.rank = type_.dtype, type_.shape, len(type_.shape)
        self._size: Dim | None = None

    @property
    def size(self) -> Dim:
        if self._size is None:
            self._size = product(self.shape)
        return self._size

    def __repr__(self) -> str:
        return f"<{type(self.op).__name__} {self.type}>"

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")

    __neg__, __invert__ = _operator("neg"), _operator("not")

    def __matmul__(self, other: Value) -> Value:
        from cellfuse.ir.ops import matmul

        return matmul(self, other)


def behind(value: Value, *skipped: type[Op]) -> Value:
    """The first value, going back through first operands, whose op is none of `skipped`."""
    while isinstance(value.op, skipped):
        value = value.inputs[0]
    return value


def following(values: Iterable[Value], operands: Callable[[Value], Iterable[Value]]) -> list[Value]:
    """The values and all that `operands` leads to from them, in the order in which they were made."""
    return sorted(reached_from(values, operands), key=lambda x: (x.node.serial, x.index))


def reachable(values: Iterable[Value], after: int = -1) -> list[Node]:
    """The nodes behind `values` that are newer than the watermark `after`, operands first."""
    seen: set[Node] = set()
    pending = [value.node for value in values]
    while pending:
        node = pending.pop()
        if node.serial > after and node not in seen:
            seen.add(node)
            pending.extend(value.node for value in node.inputs)
    return sorted(seen, key=lambda node: node.serial)


@dataclass(frozen=True, eq=False)
class Graph:
    """A closed function: its results depend on its parameters and on constants alone."""

    parameters: tuple[Value, ...]
    results: tuple[Value, ...]

    @cached_property
    def nodes(self) -> list[Node]:
        return reachable(self.results)


def all_nodes(*graphs: Graph) -> Iterator[Node]:
    """The nodes of the graphs, each followed by those of its bodies."""
    for graph in graphs:
        for node in graph.nodes:
            yield node
            yield from all_nodes(*node.op.bodies)
