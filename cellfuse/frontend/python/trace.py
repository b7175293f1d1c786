"""One run of a Python function on traced arrays, and what it takes from outside its arguments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from cellfuse.errors import InputError
from cellfuse.frontend.probes import Prober
from cellfuse.frontend.python.trees import Path
from cellfuse.ir import closure, ops
from cellfuse.ir.folding import const
from cellfuse.ir.graph import BFLOAT16, TensorType, Value
from cellfuse.tensor_info import dtype_name, dtype_named

running: ContextVar[Trace | None] = ContextVar("trace", default=None)


@dataclass
class StartAgain(BaseException):
    """The function needs its call arranged differently. No `except Exception` of its own may catch this."""

    packed: Path | None = None  # this list argument as one array, so that its length is a size
    seeded: bool = False  # a fresh random number as a further argument
    rereading: bool = False  # what it closes over as further arguments


class Trace:
    """`captures` is None if arrays from outside become constants. Otherwise it receives them, and each
    becomes a parameter: the next of `prepared`, or a new one of its exact shape if that is None. A new one is
    also entered in `values`, where the prober looks.
    """

    def __init__(
        self,
        prober: Prober,
        values: dict[str, Any],
        exact: bool,
        packed: frozenset[Path],
        seed: Value | None,
        rereading: bool,
        prepared: Sequence[Value] | None,
        branches_on_data: bool,
    ) -> None:
        self.branches_on_data = branches_on_data
        self.prober, self.exact, self.packed, self._seed = prober, exact, packed, seed
        self.captures: list[tuple[Any, Value]] | None = [] if rereading else None
        self._values, self._prepared, self._draws = values, prepared, 0
        self._known: dict[int, tuple[Any, Any, Value]] = {}
        self.stand_ins: list[
            dict[Value, Value]
        ] = []  # for the arguments of each value_and_grad, outermost first

    @contextmanager
    def active(self) -> Iterator[None]:
        token = running.set(self)
        try:
            yield
        finally:
            running.reset(token)

    def actual(self, value: Value) -> Value:
        """The same numbers from the call's own arrays, which the prober can compute."""
        for meanings in reversed(self.stand_ins):
            nodes = sorted(closure.dependents(list(meanings), [value]), key=lambda node: node.serial)
            value = closure.rebuild(nodes, dict(meanings)).get(value, value)
        return value

    def fresh_seed(self) -> Value:
        """An int64 that differs from call to call, and from one use in the function to the next."""
        if self._seed is None:
            raise StartAgain(seeded=True)
        self._draws += 1
        return self._seed + self._draws

    def capture(self, array: Any) -> Value:
        """An array that is no argument. NumPy's is copied, for the function may go on to change it."""
        if id(array) in self._known:
            _, kept, value = self._known[id(array)]
            if kept is array or (kept.shape == array.shape and kept.tobytes() == array.tobytes()):
                return value
        if not isinstance(array, np.ndarray) and self.captures is None:
            raise StartAgain(rereading=True)
        dtype = checked_dtype(array, "an array in the function")
        kept = np.array(array, dtype, order="C") if isinstance(array, np.ndarray) else array
        if self.captures is None or 0 in array.shape:
            value = const(np.zeros(array.shape, dtype) if 0 in array.shape else kept)
        else:
            value = self._parameter(kept, dtype, len(self.captures))
            self.captures.append((kept, value))
        self._known[id(array)] = array, kept, value
        return value

    def number(self, number: float, dtype: np.dtype) -> Value:
        """One such as an annealed weight is read afresh like an array. The 2 of `x ** 2` shapes the code."""
        if self.captures is None or dtype.kind != "f" or not abs(number) < np.inf or 2 * number % 1 == 0:
            return const(number, dtype)
        return self.capture(np.array(number, dtype))

    def _parameter(self, array: Any, dtype: np.dtype, position: int) -> Value:
        if self._prepared is None:
            name = captured_name(position)
            value = ops.parameter(TensorType(dtype, tuple(array.shape)), name)
            self.prober.parameters += (value,)
            self._values[name] = array
            return value
        for value in self._prepared[position : position + 1]:
            if (value.dtype, value.rank) == (dtype, array.ndim):
                return value
        raise InputError(
            "the function did not do the same when it was run again on the same arguments. "
            "Fix: make its random choices outside it, and pass them in."
        )


def captured_name(position: int) -> str:
    return f"closed-over array {position + 1}"


def current() -> Trace:
    if (trace := running.get()) is None:
        raise escaped()
    return trace


def escaped() -> InputError:
    return InputError(
        "a traced array is used outside the function that made it, where it has no contents. "
        "Fix: return it from that function, rather than storing it elsewhere."
    )


def checked_dtype(array: Any, subject: str) -> np.dtype:
    """The element type of any library's array, in the machine's byte order."""
    name = dtype_name(array)
    if name not in _DTYPES:
        raise InputError(f"{subject} is {name}. Fix: convert it to a float, an integer or bool.")
    if isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array):
        raise InputError(f"{subject} has masked elements. Fix: fill them, with .filled(0).")
    return dtype_named(name)


_DTYPES = {"bool", "float16", BFLOAT16.name, "float32", "float64"}
_DTYPES |= {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
