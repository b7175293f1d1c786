"""The array that a traced function sees, and conversions to and from it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from cellfuse.errors import InputError, UnsupportedError
from cellfuse.frontend.python import trees
from cellfuse.frontend.python.trace import current
from cellfuse.ir import closure, ops, scope
from cellfuse.ir.folding import as_array, const, sizes
from cellfuse.ir.graph import BOOL, FLOAT32, HALVES, INT64, Value, reachable
from cellfuse.ir.primitives import Parameter, Sizes, require
from cellfuse.ir.symbolic import Dim, Expr

F = TypeVar("F", bound=Callable[..., Any])

NUMPY: dict[str, Callable[..., Any]] = {}  # what NumPy's ufuncs and functions do to traced arrays, by name


class NeedsContentsError(InputError):
    """The function does with a traced array what needs its elements."""


def implements(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        NUMPY.update(dict.fromkeys(names, function))
        return function

    return register


def _operator(name: str, swapped: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if not all(is_numeric(x) or isinstance(x, list | tuple) for x in operands):
            return NotImplemented
        result = NUMPY[name](*(operands[::-1] if swapped else operands))
        result.weak = all(map(is_weak, operands))
        return result

    return method


def _both_ways(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(name), _operator(name, swapped=True)


def _method(name: str) -> Callable[..., Any]:
    return lambda *arguments, **keywords: NUMPY[name](*arguments, **keywords)


class TracedArray:
    """Stands for an array, and behaves as NumPy's does, except that it cannot be changed.

    A `weak` one stands for a Python number or a size: it takes on the type of the array that it meets.
    """

    def __init__(
        self, value: Value, weak: bool = False, source: tuple[trees.Path, int] | None = None
    ) -> None:
        self.value, self.weak = value, weak
        self.source = source  # the argument that it is, and the length of the list that holds that

    @property
    def dtype(self) -> np.dtype:
        return self.value.dtype

    @property
    def ndim(self) -> int:
        return self.value.rank

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(from_size, self.value.shape))

    @property
    def size(self) -> Any:
        return from_size(self.value.size)

    @property
    def T(self) -> TracedArray:
        return self.transpose()

    @property
    def mT(self) -> TracedArray:
        return self.swapaxes(-1, -2)

    @property
    def at(self) -> Any:
        """`x.at[index].set(y)` and `.add(y)` give a changed copy."""
        return NUMPY["at"](self)

    def __repr__(self) -> str:
        return f"TracedArray({self.value.type})"

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide")
    __mod__, __rmod__ = _both_ways("remainder")
    __pow__, __rpow__ = _both_ways("power")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lshift__, __rlshift__ = _both_ways("left_shift")
    __rshift__, __rrshift__ = _both_ways("right_shift")
    __lt__, __gt__ = _both_ways("less")
    __le__, __ge__ = _both_ways("less_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __neg__, __pos__ = _operator("negative"), _operator("positive")
    __abs__, __invert__ = _operator("absolute"), _operator("invert")

    sum, mean, prod, max, min, var, std = map(_method, ["sum", "mean", "prod", "max", "min", "var", "std"])
    any, all, argmax, argmin, argsort = map(_method, ["any", "all", "argmax", "argmin", "argsort"])
    cumsum, cumprod, clip, round, dot = map(_method, ["cumsum", "cumprod", "clip", "round", "dot"])
    ravel, flatten, squeeze, swapaxes = map(_method, ["ravel", "ravel", "squeeze", "swapaxes"])
    astype, copy, take, repeat, __getitem__ = map(_method, ["astype", "copy", "take", "repeat", "getitem"])

    def reshape(self, *shape: Any) -> TracedArray:
        return NUMPY["reshape"](self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> TracedArray:
        return NUMPY["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise InputError("a traced array cannot be changed. Fix: write x = x.at[index].set(value).")

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return scope.specialise(self.value.shape[0])

    def __iter__(self) -> Iterator[TracedArray]:
        return (self[position] for position in range(len(self)))

    def __bool__(self) -> bool:
        trace = current()
        if trace.branches_on_data and not self.weak and self.value.size == 1:
            value = trace.actual(ops.cast(self.value, BOOL))
            if trace.prober.can_probe(value):
                return not scope.equal(trace.prober.count(value), 0)
        return bool(trace.prober.ints(ops.cast(_decidable(self, "a condition"), BOOL))[0])

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.ndim:
            raise TypeError(f"{self!r} is not one integer")
        return int(self)

    def __int__(self) -> int:
        return current().prober.ints(ops.cast(_decidable(self, "a Python number"), INT64))[0]

    def __float__(self) -> float:
        if self.dtype.kind in "biu":
            return float(int(self))
        nodes = reachable([_decidable(self, "a Python number")])
        known = {
            value: const(current().prober.ints(value), value.dtype)
            for value in (node.outputs[0] for node in nodes)
            if isinstance(value.op, Sizes) or (isinstance(value.op, Parameter) and value.dtype == INT64)
        }
        known = {value: ops.reshape(number, value.shape) for value, number in known.items()}
        closure.rebuild([node for node in nodes if node.outputs[0] not in known], known)
        if (number := as_array(known.get(self.value, self.value))) is None:
            _no_contents("a Python number")
        return float(number.item())

    def __hash__(self) -> int:
        if not self.weak:
            raise TypeError("unhashable type: 'TracedArray'")
        return hash(float(self))

    def item(self) -> Any:
        return float(self) if self.dtype.kind == "f" else bool(self) if self.dtype == BOOL else int(self)

    def __array__(self, *arguments: Any, **keywords: Any) -> np.ndarray:
        if self.weak:
            return np.array(self.item(), *arguments[:1])
        raise NeedsContentsError(
            "a traced array has no contents for NumPy to read. Fix: for np.array([a, b]) write np.stack, "
            "and for table[ids] write np.asarray(table, like=ids)[ids]. Other libraries cannot take it."
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        if "out" in keywords:
            raise InputError(
                "a traced result cannot be written into an array. "
                "Fix: write a = a + b for a += b, and drop out=."
            )
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _implementation(name)(*operands, **keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        keywords = {name: x for name, x in keywords.items() if name != "out" or x is not None}
        return _implementation(function.__name__)(*arguments, **keywords)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        """Only a tensor's operators, which then come to this class's reflected ones."""
        if function.__name__.strip("_") in _TORCH_OPERATORS.split() and not isinstance(arguments[0], cls):
            return NotImplemented
        raise NeedsContentsError(
            f"PyTorch's {function.__name__} cannot take a traced array. "
            "Fix: use NumPy's function, or cellfuse.nn's."
        )


_TORCH_OPERATORS = "add sub mul div truediv floordiv remainder mod pow matmul lt le gt ge eq ne and or xor"


def _implementation(name: str) -> Callable[..., Any]:
    if name not in NUMPY:
        raise UnsupportedError(
            f"np.{name} cannot take a traced array. "
            "Fix: write it with the functions that docs/training.md lists."
        )
    return NUMPY[name]


def _no_contents(wanted: str) -> NoReturn:
    raise NeedsContentsError(
        f"a traced array has no contents to make {wanted} of. Fix: choose with np.where, "
        "return the value, or list the argument that it comes from in static_argnums."
    )


def _decidable(x: TracedArray, wanted: str) -> Value:
    """What follows from sizes and Python numbers can be taken from the call, and guarded."""
    value = current().actual(x.value)
    if not x.weak and not (value.size == 1 and current().prober.is_switch(value) and _from_scalars(value)):
        _no_contents(wanted)
    return value


def _from_scalars(value: Value) -> bool:
    return all(not node.outputs[0].rank for node in reachable([value]) if isinstance(node.op, Parameter))


def is_array(x: Any) -> bool:
    """Of any library."""
    return isinstance(x, np.ndarray | np.generic) or hasattr(x, "__dlpack__")


def is_numeric(x: Any) -> bool:
    return isinstance(x, TracedArray | int | float) or is_array(x)


def is_weak(x: Any) -> bool:
    return x.weak if isinstance(x, TracedArray) else type(x) in (bool, int, float)


def traced(x: Any) -> TracedArray:
    return x if isinstance(x, TracedArray) else TracedArray(value_of(x), is_weak(x))


def value_of(x: Any, dtype: np.dtype | None = None) -> Value:
    """Of whatever NumPy would make an array of."""
    if isinstance(x, TracedArray):
        value = x.value
    elif is_weak(x):
        return current().number(x, np.dtype(type(x)) if dtype is None else dtype)
    elif is_array(x) and not isinstance(x, np.generic):
        value = current().capture(x)
    elif isinstance(x, Sequence) and any(isinstance(item, TracedArray) for item in trees.flatten(list(x))[0]):
        value = NUMPY["stack"](x).value
    else:
        value = current().capture(np.asarray(x))
    return value if dtype is None else ops.cast(value, dtype)


def widened(value: Value) -> Value:
    """Half precision is computed in float32."""
    return ops.cast(value, FLOAT32) if value.dtype in HALVES else value


def from_size(size: Dim) -> Any:
    return TracedArray(sizes(size), weak=True) if isinstance(size, Expr) else size


def to_size(size: Any) -> Dim:
    """Stays symbolic if it can, so that other sizes reuse the code."""
    if not isinstance(size, TracedArray):
        return operator.index(size)
    require(size.dtype.kind in "iu" and not size.ndim, f"a size must be one integer, not {size.value.type}")
    return current().prober.dims(_decidable(size, "a size"))[0]


def listed(items: Any) -> list[Any]:
    """NumPy takes one integer wherever it takes several."""
    return list(items) if isinstance(items, Sequence) or getattr(items, "ndim", 0) > 0 else [items]


def to_shape(shape: Any) -> list[Dim]:
    return [to_size(size) for size in listed(shape)]


def to_axes(axes: Any) -> list[int] | None:
    return None if axes is None else [operator.index(axis) for axis in listed(axes)]
