"""Python numbers and sizes in a traced function. They follow Python's rules, not NumPy's.

Generated code holds them as int64 and float64. Where Python would go beyond those or raise an error, a size
is given its real value for Python to work on, and a number argument fails the call.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from cellfuse.errors import UnsupportedError
from cellfuse.frontend.python.array import NUMPY, TracedArray, decidable, implements, no_contents, value_of
from cellfuse.frontend.python.frames import tests_bool_identity, user_caller
from cellfuse.frontend.python.trace import StartAgain, current, running
from cellfuse.ir import closure, ops, scope
from cellfuse.ir.folding import as_array, as_sizes, const
from cellfuse.ir.graph import BOOL, FLOAT64, INT64, Value, reachable
from cellfuse.ir.primitives import Parameter, Sizes

_HOOKS = ("__array_struct__", "__deepcopy__", "__torch_function__")  # which libraries seek on the instance
_LIMIT = 2**63
_SMALL_STEP = 2**20  # of a counter, which no loop has enough steps to overflow
_MILD_POWER = 8  # to which any size can be raised as a float

_POLYNOMIAL = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
_DIVISIONS = {"divide": operator.truediv, "floor_divide": operator.floordiv, "remainder": operator.mod}
_SHIFTS = {"left_shift": operator.lshift, "right_shift": operator.rshift}
_BITWISE = {"bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor}
_OPERATORS: dict[str, Callable[..., Any]] = {
    **_POLYNOMIAL,
    **_DIVISIONS,
    **_SHIFTS,
    **_BITWISE,
    "power": operator.pow,
    "matmul": operator.matmul,
    "negative": operator.neg,
    "positive": operator.pos,
    "absolute": operator.abs,
    "invert": operator.invert,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
}


def _on_real_number(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*map(_real, operands))


def _as_text(function: Callable[..., str]) -> Callable[..., str]:
    def method(self: TracedNumber, *arguments: Any) -> str:
        if running.get() is None or not user_caller():
            return TracedArray.__repr__(self)
        return function(self.item(), *arguments)

    return method


def _rounding(ufunc: str, function: Callable[[Any], int]) -> Callable[[TracedNumber], Any]:
    def method(self: TracedNumber) -> Any:
        if self.dtype != FLOAT64:
            return +self
        whole = NUMPY[ufunc](self).value
        fault = ~(ops.absolute(whole) < float(_LIMIT))
        checked = _unless(fault, ops.cast(whole, INT64), [self], "roundings to no int64")
        return function(self.item()) if checked is None else TracedNumber(checked)

    return method


class _NumberClass(type):
    """Keeps `type(n)(...)` and `type(n).__name__` from showing a stand-in to the user's code.

    The error makes the function run again on real numbers and sizes.
    """

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        return _refuse_class() if user_caller() else super().__call__(*arguments, **keywords)

    def __getattribute__(cls, name: str) -> Any:
        is_asked = name in ("__name__", "__qualname__") and running.get() and user_caller()
        return _refuse_class() if is_asked else super().__getattribute__(name)


def _refuse_class() -> NoReturn:
    raise UnsupportedError("a traced number has no class of Python's. Fix: write isinstance(n, int).")


@implements("number")
class TracedNumber(TracedArray, metaclass=_NumberClass):
    """Stands for a Python bool, int or float. It takes on the type of the array that it meets."""

    weak = True

    def __getattribute__(self, name: str) -> Any:
        """Shows the user's code the class and the attributes of Python's number."""
        if name in _HOOKS or not user_caller():
            return super().__getattribute__(name)
        if name == "__class__":
            return _kind(self)
        getattr(_kind(self)(), name)  # raises Python's own AttributeError
        return super().__getattribute__(name) if name.startswith("_") else getattr(self.item(), name)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_kind(self).__name__!r} object has no attribute {name!r}")

    __len__ = __iter__ = __getitem__ = None  # type: ignore[assignment]
    __repr__, __str__, __format__ = _as_text(repr), _as_text(str), _as_text(format)
    __hash__ = _on_real_number(hash)
    __floor__, __ceil__ = _rounding("floor", math.floor), _rounding("ceil", math.ceil)
    __trunc__, _nearest = _rounding("trunc", math.trunc), _rounding("rint", round)

    def __round__(self, digits: Any = None) -> Any:
        return self._nearest() if digits is None else round(self.item(), _real(digits))

    def __int__(self) -> int:
        return super().__int__() if self.dtype != FLOAT64 else int(self.__trunc__())

    def __float__(self) -> float:
        if self.dtype != FLOAT64:
            return float(int(self))
        trace, nodes = current(), reachable([decidable(self, "a Python number")])
        known = {
            value: ops.reshape(const(trace.prober.ints(value), value.dtype), value.shape)
            for value in (node.outputs[0] for node in nodes)
            if isinstance(value.op, Sizes) or (isinstance(value.op, Parameter) and value.dtype == INT64)
        }
        closure.rebuild([node for node in nodes if node.outputs[0] not in known], known)
        if (number := as_array(known.get(self.value, self.value))) is not None:
            return float(number.item())
        if trace.has_number_arguments:
            raise StartAgain(plain_numbers=True)
        no_contents("a Python number")

    @property
    def __array_struct__(self) -> Any:
        """Lets NumPy read the number. `__array__` would make it pass for an array."""
        return np.array(self.item()).__array_struct__


def _kind(number: Any) -> type:
    return type(number.dtype.type().item()) if isinstance(number, TracedArray) else type(number)


def _real(number: Any) -> Any:
    return number.item() if isinstance(number, TracedArray) else number


def _converted(number: Any, dtype: np.dtype) -> Any:
    if isinstance(number, TracedArray):
        return TracedNumber(ops.cast(number.value, dtype))
    return type(dtype.type().item())(number)


def python_operator(name: str, operands: Sequence[Any], caller: FrameType | None) -> Any:
    """What Python's operator gives for numbers, some of them traced. `name` is that of NumPy's ufunc."""
    function = _OPERATORS[name]
    function(*(_kind(x)(1) for x in operands))  # raises Python's own TypeError
    if any(type(x) is int and not -_LIMIT <= x < _LIMIT for x in operands):
        return function(*map(_real, operands))
    if name not in _BITWISE:
        operands = tuple(_converted(x, INT64) if _kind(x) is bool else x for x in operands)
    if name == "power" and _kind(operands[0]) is _kind(operands[1]) is int and _is_negative(operands[1]):
        operands = (_converted(operands[0], FLOAT64), operands[1])
    result: Value | None = NUMPY[name](*operands).value
    for fault, what in _faults(name, operands, result):
        result = result and _unless(fault, result, operands, what)
    if result is None:
        return function(*map(_real, operands))
    number = TracedNumber(result)
    if caller and result.dtype == BOOL and not _varies(number):
        # Only a real bool can be True. One from a number argument costs a check in each call.
        return bool(number) if _is_from_sizes([number]) or tests_bool_identity(caller.f_code) else number
    return number


def _is_from_sizes(numbers: Sequence[Any]) -> bool:
    nodes = reachable(x.value for x in numbers if isinstance(x, TracedArray))
    return not any(isinstance(node.op, Parameter) for node in nodes)


def _is_negative(exponent: Any) -> bool:
    """Whether an exponent makes a power of integers a float. One that varies in a scan is checked later."""
    return not _varies(exponent) and bool(exponent < 0)


def _varies(number: Any) -> bool:
    trace = current()
    return isinstance(number, TracedArray) and not trace.prober.can_probe(trace.actual(number.value))


def _faults(name: str, operands: Sequence[Any], result: Any) -> list[tuple[Value, str]]:
    """The conditions under which `result` is not what Python gives, each with a name in the plural."""
    faults = []
    if name in _DIVISIONS:
        divisor = operands[1]
        is_zero = ops.equal(divisor.value, 0) if isinstance(divisor, TracedArray) else const(divisor == 0)
        faults.append((is_zero, "divisions by zero"))
    if name in _SHIFTS:
        faults.append((value_of(operands[1], INT64) < 0, "negative shifts"))
    if result.dtype == INT64 and (overflow := _overflow(name, operands)):
        faults.append((overflow, "integers beyond int64"))
    if name == "power" and result.dtype == FLOAT64 and not _is_mild_power(*operands):
        base, exponent = (ops.absolute(value_of(x, FLOAT64)) < math.inf for x in operands)
        faults.append(
            (base & exponent & ~(ops.absolute(result) < math.inf), "powers that are no finite float")
        )
    return faults


def _size(number: Any) -> Any:
    known = as_sizes(number.value) if isinstance(number, TracedArray) else np.array(number, object)
    return None if known is None else known.item()


def _is_mild_power(base: Any, exponent: Any) -> bool:
    size = _size(base) if isinstance(base, TracedArray) and type(exponent) in (int, float) else None
    if size is None or abs(exponent) > _MILD_POWER:
        return False
    return scope.at_least(size, 1) and scope.at_least(_LIMIT, size)


def _overflow(name: str, operands: Sequence[Any]) -> Value | None:
    """Whether an operator's exact result lies outside int64. None where it cannot."""
    sizes = [_size(x) for x in operands]
    if name in _POLYNOMIAL and None not in sizes:
        exact = _POLYNOMIAL[name](*sizes)
        return const(not (scope.at_least(exact, -_LIMIT) and scope.at_least(_LIMIT - 1, exact)))
    if name in ("negative", "absolute", "floor_divide"):  # which overflow on the lowest int64 alone
        is_safe = sizes[0] is not None or sizes[-1] not in (None, -1)
        return None if is_safe else ops.equal(operands[0].value, -_LIMIT)
    is_step = name in ("add", "subtract") and any(type(x) is int and abs(x) < _SMALL_STEP for x in operands)
    if name not in (*_POLYNOMIAL, "power", "left_shift") or (is_step and any(map(_varies, operands))):
        return None
    a, b = (ops.cast(value_of(x, INT64), FLOAT64) for x in operands)
    if name == "left_shift":
        name, b = "multiply", ops.elementwise("exp2", ops.minimum(b, 64))
    estimate = NUMPY[name](TracedArray(a), TracedArray(b)).value
    return ops.absolute(estimate) >= _LIMIT * (1 - 2**-40)  # the margin is for the estimate's rounding


def _unless(fault: Value, result: Value, operands: Any, what: str) -> Value | None:
    """Adds to `result` a check that `fault` is false. Returns None if Python needs the real numbers."""
    if (known := as_array(fault)) is not None and not known:
        return result
    if _is_from_sizes(operands):
        return None if current().prober.ints(fault)[0] else result
    fix = "write 2.0 for 2 where a float will do, or list the argument in static_argnums"
    zero = ops.bounded(ops.cast(fault, INT64), 0, 0, f"among Python numbers, the count of {what}", fix)
    return result if result.dtype == BOOL else result - ops.cast(zero, result.dtype)
