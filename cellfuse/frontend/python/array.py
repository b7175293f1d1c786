"""The stand-in that a traced function gets for an array, and conversions between it and IR values."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from cellfuse.base.tensor_info import is_torch
from cellfuse.errors import InputError
from cellfuse.frontend.python import pytorch, trees
from cellfuse.frontend.python.frames import user_caller
from cellfuse.frontend.python.storage import Extent
from cellfuse.frontend.python.trace import StartAgain, current, running
from cellfuse.ir import ops, scope
from cellfuse.ir.folding import sizes
from cellfuse.ir.graph import BOOL, FLOAT32, HALVES, INT64, Value, is_float, reachable
from cellfuse.ir.primitives import Parameter
from cellfuse.ir.symbolic import Dim, Expr

F = TypeVar("F", bound=Callable[..., Any])

# What NumPy's functions do to traced arrays, by name. The modules that import this one fill it.
NUMPY: dict[str, Callable[..., Any]] = {}
PLACEHOLDER = "TracedArray("  # begins the text of an array, which has no contents to show


class NeedsContentsError(InputError):
    """Raised where a function needs the elements of a traced array, which has none."""


def implements(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        NUMPY.update(dict.fromkeys(names, function))
        return function

    return register


def _operator(name: str, swapped: bool = False) -> Callable[..., Any]:
    return lambda *operands: NUMPY["operator"](name, operands[::-1] if swapped else operands, user_caller())


def _all_ways(name: str) -> tuple[Callable[..., Any], ...]:
    """An operator's plain, reflected and in-place methods."""

    def in_place(self: TracedArray, other: Any) -> Any:
        result = NUMPY["operator"](name, (self, other), user_caller())
        return result if result is NotImplemented or self.is_scalar else self.updated(result)

    return _operator(name), _operator(name, swapped=True), in_place


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *arguments, **keywords: NUMPY["method"](
        name, self, arguments, keywords, user_caller()
    )


def _unless_scalar(method: Callable[..., Any]) -> Any:
    """Hides a special method from `hasattr` where NumPy's scalar would lack it."""

    def get(self: TracedArray) -> Any:
        if self.is_scalar and (frame := user_caller()) and method.__name__ in frame.f_code.co_consts:
            raise AttributeError(method.__name__)
        return method.__get__(self)

    return property(get)


class TracedArray:
    """Stands for an array, and behaves as NumPy's does.

    `is_tensor` says that the plain function would hold a PyTorch tensor here. By default it would, if the
    call has tensors.
    """

    weak = False  # whether it is a `TracedNumber`
    source: tuple[trees.Path, int] | None = None  # the argument that it is, and the length of its list
    is_denormal = False  # a number argument that only a constant would keep from zero in float32
    is_0d_array = False  # rather than one of NumPy's scalars, which most results without axes are

    def __init__(self, value: Value, *, is_tensor: bool | None = None, extent: Extent | None = None) -> None:
        self.last_value, self.extent = (
            value if self.weak else current().heeding_no_grad(value),
            extent or Extent(),
        )
        self.is_tensor = current().has_tensors and not self.weak if is_tensor is None else is_tensor
        if trace := running.get():
            trace.arrays[id(self)] = self

    @property
    def value(self) -> Value:
        if self.extent.storage.written:
            self.extent.check_current(self.last_value)
        return self.last_value

    @property
    def is_scalar(self) -> bool:
        """Whether `+=` gives a new object, as it does for a number."""
        return not (self.ndim or self.is_tensor or self.is_0d_array)

    def holding(self, value: Value) -> TracedArray:
        """An array of the same kind, with elements of its own."""
        twin = (NUMPY["number"] if self.weak else TracedArray)(value, is_tensor=self.is_tensor)
        twin.source, twin.is_0d_array = self.source, self.is_0d_array
        return twin

    def updated(self, result: TracedArray) -> TracedArray:
        """Takes the result of an in-place operator, which keeps the array's shape and type."""
        if self.extent.storage.born < current().step_start:
            raise InputError(
                "a scan's function updates an array from outside it. Fix: put that array in the carry."
            )
        kinds = ["f" if is_float(x.dtype) else x.dtype.kind for x in (result, self)]
        if "buif".index(kinds[0]) > "buif".index(kinds[1]) or not scope.same_shape(
            result.value.shape, self.value.shape
        ):
            raise InputError(
                f"an in-place operator cannot store {result.value.type} in {self.value.type}. "
                "Fix: write a = a + b for a += b."
            )
        old, new = self.value, ops.cast(result.value, self.dtype)
        if is_float(old.dtype) and current().is_under_no_grad():  # the old gradient passes through the update
            wide = widened(old)
            zero = ops.where(ops.absolute(wide) < np.inf, ops.stop_gradient(wide) - wide, 0)
            new = ops.cast(widened(new) - zero, old.dtype)
        self.last_value, self.source = new, None
        self.extent.record_update(old, self.last_value)
        return self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance` answer in the user's code as it would without tracing."""
        if not (frame := user_caller()):
            return type(self)
        if self.is_tensor:
            pytorch.check_class(frame)
            return type(self)
        return self.dtype.type if self.is_scalar else np.ndarray

    def __getattr__(self, name: str) -> Any:
        """Refuses an attribute that the real array has, so that `hasattr` never denies it."""
        if not name.startswith("_") and user_caller():
            real = sys.modules["torch"].Tensor if self.is_tensor else np.ndarray
            if hasattr(real, name):
                raise NeedsContentsError(
                    f"a traced array has no .{name}, unlike a real {real.__name__}. Fix: use it outside "
                    "the function; inside, write NumPy's functions or cellfuse.nn's."
                )
        raise AttributeError(f"a traced array has no attribute {name!r}")

    @property
    def dtype(self) -> np.dtype:
        """NumPy's dtype, except for a tensor in code that holds PyTorch's dtypes to compare it with."""
        if self.is_tensor and (frame := user_caller()):
            return pytorch.dtype_for(frame, self.last_value.dtype)
        return self.last_value.dtype

    @property
    def ndim(self) -> int:
        return self.last_value.rank

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(from_size, self.last_value.shape))

    @property
    def size(self) -> Any:
        return from_size(self.last_value.size)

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
        return f"{PLACEHOLDER}{self.last_value.type})"

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else repr(self)

    __add__, __radd__, __iadd__ = _all_ways("add")
    __sub__, __rsub__, __isub__ = _all_ways("subtract")
    __mul__, __rmul__, __imul__ = _all_ways("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _all_ways("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _all_ways("floor_divide")
    __mod__, __rmod__, __imod__ = _all_ways("remainder")
    __pow__, __rpow__, __ipow__ = _all_ways("power")
    __matmul__, __rmatmul__, __imatmul__ = _all_ways("matmul")
    __and__, __rand__, __iand__ = _all_ways("bitwise_and")
    __or__, __ror__, __ior__ = _all_ways("bitwise_or")
    __xor__, __rxor__, __ixor__ = _all_ways("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _all_ways("left_shift")
    __rshift__, __rrshift__, __irshift__ = _all_ways("right_shift")
    __lt__, __gt__ = _all_ways("less")[:2]
    __le__, __ge__ = _all_ways("less_equal")[:2]
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __neg__, __pos__ = _operator("negative"), _operator("positive")
    __abs__, __invert__ = _operator("absolute"), _operator("invert")

    sum, mean, prod, max, min, var, std = map(_method, ["sum", "mean", "prod", "max", "min", "var", "std"])
    any, all, argmax, argmin, argsort = map(_method, ["any", "all", "argmax", "argmin", "argsort"])
    cumsum, cumprod, clip, round, dot = map(_method, ["cumsum", "cumprod", "clip", "round", "dot"])
    ravel, flatten, squeeze, swapaxes = map(_method, ["ravel", "flatten", "squeeze", "swapaxes"])
    reshape, transpose, astype, copy = map(_method, ["reshape", "transpose", "astype", "copy"])
    take, repeat = map(_method, ["take", "repeat"])

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __copy__(self, memo: Any = None) -> TracedArray:
        return self.holding(self.value)

    __deepcopy__ = __copy__

    def __getitem__(self, index: Any) -> TracedArray:
        if self.is_tensor and user_caller():
            pytorch.check_index(index)
        return NUMPY["function"]("getitem", (self, index), {})

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise InputError("a traced array cannot be changed. Fix: write x = x.at[index].set(value).")

    @_unless_scalar
    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return scope.specialise(self.last_value.shape[0])

    @_unless_scalar
    def __iter__(self) -> Iterator[TracedArray]:
        return (self[position] for position in range(len(self)))

    def __bool__(self) -> bool:
        trace = current()
        if trace.branches_on_data and not self.weak and self.value.size == 1:
            value = trace.actual(ops.cast(self.value, BOOL))
            if trace.prober.can_probe(value):
                return not scope.equal(trace.prober.count(value), 0)
        return bool(trace.prober.ints(ops.cast(decidable(self, "a condition"), BOOL))[0])

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.ndim:
            raise TypeError(f"{self!r} is not one integer")
        return int(self)

    def __int__(self) -> int:
        return current().prober.ints(ops.cast(decidable(self, "a Python number"), INT64))[0]

    def __float__(self) -> float:
        if self.dtype.kind in "biu":
            return float(int(self))
        return float(NUMPY["number"](ops.cast(decidable(self, "a Python number"), np.dtype(float))))

    __hash__: Any = None

    def item(self) -> Any:
        return float(self) if self.dtype.kind == "f" else bool(self) if self.dtype == BOOL else int(self)

    def __array__(self, *arguments: Any, **keywords: Any) -> np.ndarray:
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
        return NUMPY["function"](name, operands, keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        keywords = {name: x for name, x in keywords.items() if name != "out" or x is not None}
        return NUMPY["function"](function.__name__, arguments, keywords, keeps_tensors=False)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        """Refuses PyTorch's functions, and passes a tensor's operators on to the reflected ones here."""
        if function.__name__.strip("_") in _TORCH_OPERATORS.split() and not isinstance(arguments[0], cls):
            return NotImplemented
        raise NeedsContentsError(
            f"PyTorch's {function.__name__} cannot take a traced array. "
            "Fix: use NumPy's function, or cellfuse.nn's."
        )


_TORCH_OPERATORS = "add sub mul div truediv floordiv remainder mod pow matmul lt le gt ge eq ne and or xor"


def no_contents(wanted: str) -> NoReturn:
    raise NeedsContentsError(
        f"a traced array has no contents to make {wanted} of. Fix: choose with np.where, "
        "return the value, or list the argument that it comes from in static_argnums."
    )


def decidable(x: TracedArray, wanted: str) -> Value:
    """The value of `x` for Python to decide on. It must follow from sizes and Python numbers alone."""
    value = current().actual(x.value)
    if not x.weak and not (value.size == 1 and current().prober.is_switch(value) and _from_scalars(value)):
        no_contents(wanted)
    return value


def _from_scalars(value: Value) -> bool:
    return all(not node.outputs[0].rank for node in reachable([value]) if isinstance(node.op, Parameter))


def is_array(x: Any) -> bool:
    """Whether `x` is an array of any library."""
    return isinstance(x, np.ndarray | np.generic) or hasattr(x, "__dlpack__")


def is_numeric(x: Any) -> bool:
    return isinstance(x, TracedArray | int | float) or is_array(x)


def is_weak(x: Any) -> bool:
    """Whether `x` is a Python number, traced or not, which takes the type of the array that it meets."""
    return x.weak if isinstance(x, TracedArray) else type(x) in (bool, int, float)


def traced(x: Any) -> TracedArray:
    if isinstance(x, TracedArray):
        return x
    return (NUMPY["number"] if is_weak(x) else TracedArray)(value_of(x), is_tensor=is_torch(x))


def value_of(x: Any, dtype: np.dtype | None = None) -> Value:
    """The IR value of anything that NumPy would make an array of."""
    if isinstance(x, TracedArray):
        if x.is_denormal and dtype not in (None, x.dtype):
            raise StartAgain(plain_numbers=True)
        value = _fitting(x.value, dtype) if x.weak and dtype is not None else x.value
    elif is_weak(x):
        return current().number(x, np.dtype(type(x)) if dtype is None else dtype)
    elif is_array(x) and not isinstance(x, np.generic):
        value = current().capture(x)
    elif isinstance(x, Sequence) and any(isinstance(item, TracedArray) for item in trees.flatten(list(x))[0]):
        value = NUMPY["stack"](x).value
    else:
        value = current().capture(np.asarray(x))
    return value if dtype is None else ops.cast(value, dtype)


def _fitting(number: Value, dtype: np.dtype) -> Value:
    """Adds NumPy's check that a Python integer fits the type of the array that it meets."""
    if number.dtype != INT64 or dtype.kind not in "iu" or dtype == INT64:
        return number
    limits, fix = np.iinfo(dtype), "convert the array to a wider type with astype"
    high = min(limits.max, np.iinfo(INT64).max)
    return ops.bounded(number, limits.min, high, f"a Python integer that meets an array of {dtype}", fix)


def widened(value: Value) -> Value:
    """Converts half precision to float32, in which it is computed."""
    return ops.cast(value, FLOAT32) if value.dtype in HALVES else value


def from_size(size: Dim) -> Any:
    return NUMPY["number"](sizes(size)) if isinstance(size, Expr) else size
