"""One run of a Python function on traced arrays, and what it takes from outside its arguments."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from cellfuse.base.tensor_info import dtype_name, dtype_named
from cellfuse.errors import InputError
from cellfuse.frontend.probes import Prober
from cellfuse.frontend.python.frames import user_site
from cellfuse.frontend.python.trees import Path
from cellfuse.ir import closure, ops
from cellfuse.ir.folding import const
from cellfuse.ir.graph import BFLOAT16, Value
from cellfuse.ir.transforms.reroll import rerolled

running: ContextVar[Trace | None] = ContextVar("trace", default=None)

SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)  # generated code keeps smaller numbers only as constants

# For each place in the user's code, the first trace that took whole numbers there, and those numbers.
FirstNumbers = dict[Hashable, tuple[object, set[float]]]


def is_grad_enabled() -> bool:
    torch = sys.modules.get("torch")
    return torch is None or torch.is_grad_enabled()


@dataclass
class StartAgain(BaseException):
    """The function needs its call arranged differently. No `except Exception` of its own may catch this."""

    joined: Path | None = None  # this list argument as one array, so that its length is a size
    seeded: bool = False  # a fresh random number as a further argument
    retraced: bool = False  # a trace in every call, since it uses another library's array from outside
    plain_numbers: bool = False  # its number arguments as they are, and so a trace in every call


class NeedsStep(BaseException):
    """A scan's function needs to know the number of its step."""


@dataclass
class Trace:
    """The state of one run.

    An array that is no argument becomes a constant, unless there is `make_parameter`. That then gives a
    further parameter for it.
    """

    prober: Prober
    exact: bool  # whether the batch sizes of a joined list become numbers, where Python goes through it
    joined: frozenset[Path]
    make_seed: Callable[[], Value]
    make_parameter: Callable[[Any], Value] | None
    branches_on_data: bool
    has_tensors: bool
    has_number_arguments: bool
    first_numbers: FirstNumbers
    began_with_gradients: bool = field(default_factory=is_grad_enabled)
    stand_ins: list[dict[Value, Value]] = field(default_factory=list)  # of each value_and_grad's arguments
    steps: list[Value | None] = field(default_factory=list)  # the step's number in each enclosing scan
    step_start: int = -1  # the watermark at which the innermost scan's function began
    draws: int = 0
    arrays: WeakValueDictionary[int, Any] = field(default_factory=WeakValueDictionary)  # that Python holds
    _token: object = field(default_factory=object)
    _known: dict[int, tuple[Any, Any, Value]] = field(default_factory=dict)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = running.set(self)
        try:
            with self.prober.holding(lambda: [x.last_value for x in self.arrays.values()]):
                yield
        finally:
            running.reset(token)

    def actual(self, value: Value) -> Value:
        """Rebuilds a value without the stand-ins of `value_and_grad`, so that the prober can compute it."""
        for meanings in reversed(self.stand_ins):
            nodes = sorted(closure.dependents(list(meanings), [value]), key=lambda node: node.serial)
            value = closure.rebuild(nodes, dict(meanings)).get(value, value)
        return value

    def rerolled(self, values: Sequence[Value], after: int = -1) -> list[Value]:
        """The values, with a scan for each Python loop behind them whose steps are alike."""
        after = max(after, self.prober.cutter.ended)
        return rerolled(values, after, [value for *_, value in self._known.values()])

    def fresh_seed(self) -> Value:
        """An int64 that differs from call to call, and from one use in the function to the next."""
        self.draws += 1
        return self.make_seed() + self.draws

    def step_numbers(self) -> list[Value]:
        """The number of the present step in each scan that is being traced, outermost first."""
        if None in self.steps:
            raise NeedsStep
        return [step for step in self.steps if step]

    def capture(self, array: Any) -> Value:
        """The value of an array that is no argument. NumPy's is copied, since the function may change it."""
        if isinstance(array, np.ndarray) and id(array) in self._known:
            _, kept, value = self._known[id(array)]
            if (kept.dtype, kept.shape, kept.tobytes()) == (array.dtype, array.shape, array.tobytes()):
                return value
        if not isinstance(array, np.ndarray) and self.make_parameter is None:
            raise StartAgain(retraced=True)
        dtype = checked_dtype(array, "an array in the function")
        kept = np.array(array, dtype, order="C") if isinstance(array, np.ndarray) else array
        if self.make_parameter is None or 0 in array.shape:
            value = const(np.zeros(array.shape, dtype) if 0 in array.shape else kept)
        elif kept is array and id(array) in self._known:
            return self._known[id(array)][2]
        else:
            value = self.make_parameter(kept)
        self._known[id(array)] = array, kept, value
        return value

    def number(self, number: float, dtype: np.dtype) -> Value:
        """The value of a Python number that is no argument: a constant, or a parameter if it may change.

        Whole numbers and halves, such as the 2 of `x ** 2`, shape the code. They stay constants unless the
        first trace had others in their place. So do tiny numbers, which must not be flushed to zero.
        """
        if (
            not self.make_parameter
            or dtype.kind == "b"
            or not (number == 0 or SMALLEST_NORMAL <= abs(number) < np.inf)
        ):
            return const(number, dtype)
        if 2 * number % 1 == 0 or dtype.kind != "f":
            owner, first = self.first_numbers.setdefault(user_site(), (self._token, set()))
            if owner is self._token:
                first.add(number)
            if number in first:
                return const(number, dtype)
        return self.capture(np.array(number, dtype))

    def is_under_no_grad(self) -> bool:
        """Whether the function itself has turned PyTorch's gradients off."""
        is_on = is_grad_enabled()
        if is_on and not self.began_with_gradients and self.has_tensors:
            raise InputError(
                "the function turns gradients on, but was called with them off. "
                "Fix: put torch.enable_grad() around the call."
            )
        return self.began_with_gradients and not is_on

    def heeding_no_grad(self, value: Value) -> Value:
        return ops.stop_gradient(value) if self.is_under_no_grad() else value

    @contextmanager
    def differentiating(self, stand_ins: dict[Value, Value]) -> Iterator[None]:
        """Runs a function of `value_and_grad`, which heeds a `torch.no_grad()` inside it but none outside."""
        outer, self.began_with_gradients = self.began_with_gradients, True
        self.stand_ins.append(stand_ins)
        try:
            with nullcontext() if is_grad_enabled() else sys.modules["torch"].enable_grad():
                yield
        finally:
            self.began_with_gradients = outer
            self.stand_ins.pop()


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
    if isinstance(array, np.matrix):
        raise InputError(f"{subject} is an np.matrix, whose * is a product. Fix: give np.asarray of it.")
    return dtype_named(name)


_DTYPES = {"bool", "float16", BFLOAT16.name, "float32", "float64"}
_DTYPES |= {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
