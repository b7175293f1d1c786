"""The primitives without a body: each one's attributes, type rule and NumPy meaning."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from cellfuse.base.concurrency import cached_property
from cellfuse.errors import InputError
from cellfuse.ir.functions import FUNCTIONS, REDUCERS, identity
from cellfuse.ir.graph import BOOL, HALVES, INT64, Op, Shape, ShapeError, TensorType, Value
from cellfuse.ir.scope import at_least, equal, same_shape
from cellfuse.ir.symbolic import Dim, product, total

Ints = tuple[int, ...]
Padding = tuple[tuple[Dim, Dim], ...]  # before and after, for each axis


def require(condition: bool, cause: str | Callable[[], str]) -> None:
    """A function as `cause` saves making the text, which takes longer than most type rules do."""
    if not condition:
        raise ShapeError(cause if isinstance(cause, str) else cause())


def _require_numbers(*operands: TensorType) -> None:
    dtype = operands[0].dtype
    require(all(x.dtype == dtype for x in operands), lambda: f"the operands differ in type: {list(operands)}")
    require(dtype != BOOL and dtype not in HALVES, lambda: f"cannot compute in {dtype}")


@dataclass(frozen=True, eq=False)
class Parameter(Op):
    type: TensorType
    name: str = ""

    def infer(self) -> TensorType:
        return self.type


@dataclass(frozen=True, eq=False)
class Const(Op):
    """A known array. Equal contents make equal ops."""

    array: np.ndarray

    def infer(self) -> TensorType:
        return TensorType(self.array.dtype, self.array.shape)

    def evaluate(self) -> np.ndarray:
        return self.array

    @cached_property
    def _hash(self) -> int:
        return hash((self.array.shape, self.array.flat[:64].tobytes()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Const) or self.infer() != other.infer():
            return False
        return self.array is other.array or self.array.tobytes() == other.array.tobytes()


@dataclass(frozen=True)
class Sizes(Op):
    """A small tensor of symbolic sizes, as a Shape node gives. `values` is row-major."""

    values: Shape
    shape: Ints
    dtype: np.dtype

    def infer(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def evaluate(self) -> np.ndarray:
        return np.array(self.values).astype(self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, ... in int64."""

    size: Dim

    def infer(self) -> TensorType:
        return TensorType(INT64, (self.size,))

    def evaluate(self) -> np.ndarray:
        return np.arange(_ints([self.size])[0], dtype=INT64)


@dataclass(frozen=True)
class Elementwise(Op):
    """A function of `FUNCTIONS`, over operands of one shape and type."""

    function: str

    def infer(self, *operands: TensorType) -> TensorType:
        function, first = FUNCTIONS[self.function], operands[0]
        require(len(operands) == function.arity, f"{self.function} takes {function.arity} operands")
        require(
            all(same_shape(x.shape, first.shape) for x in operands),
            lambda: f"shapes differ: {list(operands)}",
        )
        dtype = operands[-1].dtype
        if self.function == "where":
            require(first.dtype == BOOL, lambda: f"the condition is {first.dtype}, not bool")
            operands = operands[1:]
        else:
            takes = dtype.kind in function.kinds and dtype not in HALVES
            require(takes, lambda: f"{self.function} is not defined for {dtype}")
        require(
            all(x.dtype == dtype for x in operands), lambda: f"the operands differ in type: {list(operands)}"
        )
        return TensorType(BOOL if function.compares else dtype, first.shape)

    def evaluate(self, *operands: np.ndarray) -> Any:
        return FUNCTIONS[self.function].evaluate(*operands)


@dataclass(frozen=True)
class Cast(Op):
    dtype: np.dtype

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.astype(self.dtype)


@dataclass(frozen=True)
class ScaleGradient(Op):
    """The identity, whose gradient is `scale` times its result's. The first pass removes it."""

    scale: float

    def infer(self, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x


@dataclass(frozen=True)
class Bounded(Op):
    """Passes on int64 data in `low..high`. Any other value fails the call with an `InputError`.

    Every index, label and length that comes from data goes through this before it is used.
    """

    low: Dim
    high: Dim
    subject: str  # "GRU node 'g': a length in sequence_lens"
    fix: str

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype == INT64, f"a range check takes int64, not {x.dtype}")
        return x

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        low, high = _ints([self.low, self.high])
        outside = x[(x < low) | (x > high)]
        if outside.size:
            raise self.error(int(outside[0]), low, high)
        return x

    def error(self, value: int, low: int, high: int) -> InputError:
        allowed = f"but must be {low}" if low == high else f"outside {low}..{high}"
        return InputError(f"{self.subject} is {value}, {allowed}. Fix: {self.fix}.")


@dataclass(frozen=True)
class Reduce(Op):
    """Removes `axes` by add, mul, max or min."""

    function: str
    axes: Ints

    def infer(self, x: TensorType) -> TensorType:
        _require_numbers(x)
        return TensorType(x.dtype, tuple(size for axis, size in enumerate(x.shape) if axis not in self.axes))

    def evaluate(self, x: np.ndarray) -> Any:
        return REDUCERS[self.function].reduce(x, self.axes, x.dtype, initial=identity(self.function, x.dtype))


@dataclass(frozen=True)
class Cumulative(Op):
    """A running sum or product. `exclusive` leaves out each element's own contribution."""

    function: str
    axis: int
    exclusive: bool
    reverse: bool

    def infer(self, x: TensorType) -> TensorType:
        _require_numbers(x)
        return x

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        direction = -1 if self.reverse else 1
        x = np.moveaxis(x, self.axis, 0)[::direction]
        if self.exclusive:
            x = np.concatenate([np.full_like(x[:1], identity(self.function, x.dtype)), x[:-1]])
        return np.moveaxis(REDUCERS[self.function].accumulate(x, 0, x.dtype)[::direction], 0, self.axis)


@dataclass(frozen=True)
class ArgSort(Op):
    """The int64 order of the last axis. Ties keep their order, and NaN counts as the largest value."""

    descending: bool

    def infer(self, x: TensorType) -> TensorType:
        _require_numbers(x)
        return TensorType(INT64, x.shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        if not self.descending:
            return np.argsort(x, kind="stable")
        return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]


@dataclass(frozen=True)
class Dot(Op):
    """A two-operand einsum, one label an axis. Labels that `result` lacks are summed over."""

    left: Ints
    right: Ints
    result: Ints

    def sizes(self, left: Shape, right: Shape) -> dict[int, Dim]:
        return dict(zip(self.right, right, strict=True)) | dict(zip(self.left, left, strict=True))

    @property
    def contracted(self) -> Ints:
        return tuple(label for label in dict.fromkeys(self.left + self.right) if label not in self.result)

    def infer(self, left: TensorType, right: TensorType) -> TensorType:
        _require_numbers(left, right)
        sizes = self.sizes(left.shape, right.shape)
        for labels, x in ((self.left, left), (self.right, right)):
            fits = same_shape([sizes[label] for label in labels], x.shape)
            require(fits, lambda: f"cannot multiply {left} by {right}: their shared axes differ in size")
        return TensorType(left.dtype, tuple(sizes[label] for label in self.result))

    def evaluate(self, left: np.ndarray, right: np.ndarray) -> Any:
        return np.einsum(left, self.left, right, self.right, self.result, optimize=True)


@dataclass(frozen=True)
class Window:
    """How a window moves along one axis.

    Output `o` and tap `k` read position `o * stride + k * dilation - before` of the input, after
    `spread - 1` holes have been put between its elements (a transposed convolution). Padding may be negative.
    """

    size: int
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0
    spread: int = 1

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def outputs(self, length: Dim) -> Dim:
        padded = (length - 1) * self.spread + 1 + self.before + self.after
        fits = at_least(padded, self.reach, assume=True)
        require(fits, f"a window of {self.reach} does not fit an axis of {length} ({padded} with padding)")
        return (padded - self.reach) // self.stride + 1


def _taps(x: np.ndarray, windows: Sequence[Window]) -> Iterator[tuple[Any, Any, np.ndarray]]:
    """Each position in the window, the outputs at which it meets the input, and what it sees there.

    Windows cover the last axes. The first two are indices, into the filters and into the result.
    """

    def meetings(window: Window, length: int) -> Iterator[tuple[int, slice, slice]]:
        count, before = _ints([length if window == Window(1) else window.outputs(length), window.before])
        for k in range(window.size):
            source, hole = np.divmod(
                np.arange(count) * window.stride + k * window.dilation - before, window.spread
            )
            (outputs,) = np.nonzero((hole == 0) & (source >= 0) & (source < length))
            if outputs.size:
                yield k, _evenly_spaced(outputs), _evenly_spaced(source[outputs])

    for parts in itertools.product(*map(meetings, windows, x.shape[x.ndim - len(windows) :])):
        tap, outputs, sources = ((..., *(part[n] for part in parts)) for n in range(3))
        yield tap, outputs, x[sources]


def _evenly_spaced(positions: np.ndarray) -> slice:
    return slice(positions[0], positions[-1] + 1, positions[1] - positions[0] if positions.size > 1 else 1)


@dataclass(frozen=True)
class Conv(Op):
    """Input [N, C, *space] and weights [M, C / groups, *window] give [N, M, *space]. Padding is zero."""

    windows: tuple[Window, ...]
    groups: int

    def infer(self, x: TensorType, w: TensorType) -> TensorType:
        _require_numbers(x, w)
        rank = len(self.windows) + 2
        require(len(x.shape) == len(w.shape) == rank, f"the input {x} and the weights {w} need rank {rank}")
        channels = w.shape[1] * self.groups
        fits = equal(x.shape[1], channels, assume=True)
        require(fits, f"the input has {x.shape[1]} channels, but the weights expect {channels}")
        require(w.shape[0] % self.groups == 0, f"{w.shape[0]} filters do not split into {self.groups} groups")
        require(
            w.shape[2:] == tuple(v.size for v in self.windows), f"the weights {w} do not match the window"
        )
        space = [window.outputs(length) for window, length in zip(self.windows, x.shape[2:], strict=True)]
        return TensorType(x.dtype, (x.shape[0], w.shape[0], *space))

    def evaluate(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        shape = _ints(self.infer(*(TensorType(a.dtype, a.shape) for a in (x, w))).shape)
        result = np.zeros(shape, x.dtype)
        for tap, outputs, seen in _taps(x, self.windows):
            weights = w[tap].reshape(self.groups, shape[1] // self.groups, w.shape[1])
            columns = seen.reshape(shape[0], self.groups, w.shape[1], math.prod(seen.shape[2:]))
            result[outputs] += (weights @ columns).reshape(*shape[:2], *seen.shape[2:])
        return result


@dataclass(frozen=True)
class ReduceWindow(Op):
    """Pooling, with one window for every axis. Padding takes no part."""

    function: str
    windows: tuple[Window, ...]

    def infer(self, x: TensorType) -> TensorType:
        _require_numbers(x)
        require(len(self.windows) == len(x.shape), f"{len(self.windows)} windows do not fit {x}")
        pairs = zip(self.windows, x.shape, strict=True)
        return TensorType(
            x.dtype, tuple(n if window == Window(1) else window.outputs(n) for window, n in pairs)
        )

    def evaluate(self, x: np.ndarray) -> Any:
        shape = _ints(self.infer(TensorType(x.dtype, x.shape)).shape)
        result = np.full(shape, identity(self.function, x.dtype))
        for _, outputs, seen in _taps(x, self.windows):
            result[outputs] = REDUCERS[self.function](result[outputs], seen)
        return result


class View(Op):
    """Selects or rearranges elements. Costs nothing: it becomes index arithmetic in whatever reads it."""


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        fits = equal(product(x.shape), product(self.shape), assume=True)
        require(fits, lambda: f"cannot reshape {list(x.shape)} to {list(self.shape)}")
        return TensorType(x.dtype, self.shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(_ints(self.shape))


@dataclass(frozen=True)
class Transpose(View):
    order: Ints

    def infer(self, x: TensorType) -> TensorType:
        require(
            sorted(self.order) == list(range(len(x.shape))), lambda: f"{self.order} is no permutation of {x}"
        )
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in self.order))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.order)


@dataclass(frozen=True)
class Broadcast(View):
    """NumPy's `broadcast_to`. Only an axis whose size is the plain number 1 is repeated."""

    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        pairs = zip(reversed(x.shape), reversed(self.shape), strict=False)
        fits = len(x.shape) <= len(self.shape) and all(a == 1 or equal(a, b, assume=True) for a, b in pairs)
        require(fits, lambda: f"cannot broadcast {list(x.shape)} to {list(self.shape)}")
        return TensorType(x.dtype, self.shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, _ints(self.shape))


@dataclass(frozen=True)
class Slice(View):
    """Element `i` of each axis is the operand's `start + i * step`, which the builder keeps in range."""

    starts: Shape
    steps: Ints
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        require(len(self.shape) == len(x.shape), lambda: f"the slice does not fit {x}")
        return TensorType(x.dtype, self.shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        tails = tuple(slice(at, None, step) for at, step in zip(_ints(self.starts), self.steps, strict=True))
        return x[tails][tuple(slice(size) for size in _ints(self.shape))]


@dataclass(frozen=True)
class Pad(Op):
    """Surrounds the first operand with the second, a scalar. No amount is negative."""

    padding: Padding

    def infer(self, x: TensorType, fill: TensorType) -> TensorType:
        require(fill == TensorType(x.dtype, ()), f"cannot pad {x} with {fill}")
        require(len(self.padding) == len(x.shape), f"{len(self.padding)} pairs of pads do not fit {x}")
        return TensorType(x.dtype, tuple(a + n + b for n, (a, b) in zip(x.shape, self.padding, strict=True)))

    def evaluate(self, x: np.ndarray, fill: np.ndarray) -> np.ndarray:
        pads = [_ints(pair) for pair in self.padding]
        result = np.full([a + n + b for n, (a, b) in zip(x.shape, pads, strict=True)], fill, x.dtype)
        result[tuple(slice(a, a + n) for n, (a, _) in zip(x.shape, pads, strict=True))] = x
        return result


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        first, axis = operands[0], self.axis
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for x in operands:
            alike = x.dtype == first.dtype and len(x.shape) == len(first.shape)
            fits = alike and same_shape(x.shape[:axis] + x.shape[axis + 1 :], before + after)
            if not fits:
                raise ShapeError(f"cannot join {first} and {x} along axis {axis}")
        return TensorType(first.dtype, (*before, total(x.shape[axis] for x in operands), *after))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return np.concatenate(operands, self.axis)

    def starts(self, pieces: Sequence[Value]) -> Iterator[tuple[Value, Dim]]:
        """Each piece, and where it starts along the axis."""
        ends = itertools.accumulate(piece.shape[self.axis] for piece in pieces)
        return zip(pieces, [0, *ends], strict=False)


def _indexed_shape(x: TensorType, axis: int, indices: Sequence[TensorType]) -> Shape:
    require(
        0 < len(indices) <= len(x.shape) - axis, f"{len(indices)} indices from axis {axis} do not fit {x}"
    )
    for index in indices:
        require(
            index.dtype == INT64 and same_shape(index.shape, indices[0].shape), "the indices differ in type"
        )
    return (*x.shape[:axis], *indices[0].shape, *x.shape[axis + len(indices) :])


@dataclass(frozen=True)
class Gather(Op):
    """`x[:, ..., i, j, ...]`: operands `x, i, j, ...` index consecutive axes from `axis`, within range."""

    axis: int
    distinct: bool = False  # the builder's promise that no element is selected twice

    def infer(self, x: TensorType, *indices: TensorType) -> TensorType:
        return TensorType(x.dtype, _indexed_shape(x, self.axis, indices))

    def evaluate(self, x: np.ndarray, *indices: np.ndarray) -> Any:
        return x[(slice(None),) * self.axis + indices]


@dataclass(frozen=True)
class Scatter(Op):
    """Operands `x, updates, i, j, ...`: a copy of `x` with `updates` where `Gather` would read.

    `function` combines the old value with the update; None replaces it.
    """

    axis: int
    function: str | None
    distinct: bool = False  # as for `Gather`. The updates may then be made in any order

    def infer(self, x: TensorType, updates: TensorType, *indices: TensorType) -> TensorType:
        shape = _indexed_shape(x, self.axis, indices)
        fits = updates.dtype == x.dtype and same_shape(updates.shape, shape)
        require(fits, f"the updates are {updates}, but the indices select {TensorType(x.dtype, shape)}")
        if self.function:
            _require_numbers(x)
        return x

    def evaluate(self, x: np.ndarray, updates: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        result = x.copy()
        where: Any = (slice(None),) * self.axis + indices
        if self.function:
            REDUCERS[self.function].at(result, where, updates)
        else:
            result[where] = updates
        return result


def map_attributes(item: Any, change: Callable[[Any], Any]) -> Any:
    """An op, a type or a tuple of those, with `change` applied to each size, dtype, body or other leaf."""
    if isinstance(item, tuple):
        return tuple(map_attributes(part, change) for part in item)
    if not isinstance(item, Op | Window | TensorType):
        return change(item)
    record: Any = item
    return replace(record, **{x.name: map_attributes(getattr(item, x.name), change) for x in fields(record)})


def _ints(sizes: Sequence[Dim]) -> Ints:
    """Sizes at evaluation, when every symbol has been replaced."""
    numbers = tuple(size for size in sizes if isinstance(size, int))
    assert len(numbers) == len(sizes), sizes
    return numbers
