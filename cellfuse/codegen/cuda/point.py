"""Scalar expressions in CUDA C, at one point of a kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from cellfuse.codegen import scalars as s
from cellfuse.codegen.cuda.source import Function, c_type, format_index
from cellfuse.codegen.kernels import Store
from cellfuse.errors import InternalError
from cellfuse.ir.graph import BOOL, FLOAT32, FLOAT64, HALVES
from cellfuse.ir.narrow import ROUNDABLE
from cellfuse.ir.symbolic import Atom, Dim, Var, volume

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_OPERATORS[ROUNDABLE.term] = "*"  # only tensor cores round
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_LIBRARY_NAMES = {"abs": "fabs", "rem": "fmod", "round": "rint"}
_STEPS = ("floor", "ceil", "round", "rem")


def format_literal(value: object, dtype: np.dtype) -> str:
    number = np.asarray(value, dtype)
    bits = int(number.view(f"u{dtype.itemsize}"))
    if dtype == BOOL:
        return "true" if number else "false"
    if dtype == FLOAT32:
        return f"{float(number)!r}f" if np.isfinite(number) else f"__uint_as_float({bits:#x}u)"
    if dtype == FLOAT64:
        return repr(float(number)) if np.isfinite(number) else f"__longlong_as_double({bits:#x}ull)"
    small = dtype not in HALVES and abs(int(number)) < 2**31
    return f"({c_type(dtype)}){int(number) if small else f'{bits:#x}ull'}"


def format_function(function: str, arguments: Sequence[str], dtype: np.dtype) -> str:
    """One scalar function of the IR in CUDA C. `dtype` is the type of the last argument."""
    listed = ", ".join(arguments)
    if function == "where":
        return "{} ? {} : {}".format(*arguments)
    if function in _COMPARISONS:
        return f" {_COMPARISONS[function]} ".join(arguments)
    if function in ("max", "min"):
        return f"cf_{function}<{c_type(dtype)}>({listed})"
    if dtype.kind == "f":
        if function in _OPERATORS:
            return f" {_OPERATORS[function]} ".join(arguments)
        if function in ("exp2", "log2", "log10"):  # float32's are not promised to be exact at whole powers
            return f"({c_type(dtype)}){function}((double){listed})"
        if function in ("neg", "sigmoid"):
            return f"{'-' if function == 'neg' else 'cf_sigmoid'}({listed})"
        return f"{_LIBRARY_NAMES.get(function, function)}{'f' if dtype == FLOAT32 else ''}({listed})"
    if function in ("div", "rem", "shl", "shr"):
        return f"cf_{function}<{c_type(dtype)}>({listed})"
    if function == "not":
        return f"!{listed}" if dtype == BOOL else f"~{listed}"
    # Unsigned arithmetic wraps, where signed overflow is undefined.
    wrapping = [f"({'unsigned long long' if dtype.itemsize == 8 else 'unsigned'}){x}" for x in arguments]
    if function in ("neg", "abs"):
        return f"0 - {wrapping[0]}" if function == "neg" else f"{listed} < 0 ? 0 - {wrapping[0]} : {listed}"
    return f" {_OPERATORS[function]} ".join(wrapping)


def _format_cast(value: str, source: np.dtype, target: np.dtype) -> str:
    if source in HALVES:
        value, source = f"cf_from_{source.name}({value})", FLOAT32
    if target in HALVES:
        return f"cf_to_{target.name}({value if source == FLOAT64 else f'(float){value}'})"
    if source.kind == "f" and target.kind in "iu" and target.itemsize < 4:
        value = f"(int){value}"
    return f"({c_type(target)}){value}"


def is_step(scalar: s.Scalar, comparisons: bool = True) -> bool:
    """Whether it is a function of floats that jumps, so that another rounding can change it greatly."""
    if not isinstance(scalar, s.Apply) or scalar.arguments[0].dtype.kind != "f":
        return False
    is_cast = scalar.function == "cast" and scalar.dtype.kind in "biu"
    return is_cast or scalar.function in _STEPS or (comparisons and scalar.function in _COMPARISONS)


def products_before_steps(roots: Sequence[s.Scalar]) -> set[s.Scalar]:
    """The float products that a step function, such as `floor`, depends on."""
    steps = [x for x in s.walk(roots, into_folds=False) if is_step(x)]
    behind = s.walk(steps, into_folds=False)
    return {x for x in behind if isinstance(x, s.Apply) and x.function == "mul" and x.dtype.kind == "f"}


class Point:
    """Writes scalars into the function's current block, each once. Make a `child` for an inner block."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.bindings = dict(function.bindings)
        self.known: dict[s.Scalar, str] = {}
        self.unfused: set[s.Scalar] = set()  # products that must be rounded before they are added
        self.real = "true"  # false for a point that only pads a tile: it reports no error and stores nothing
        self.relocate: Callable[[Point, s.Buffer, Dim, bool], str | None] = lambda *_: None

    def child(self, bindings: Mapping[Var, str] | None = None, real: str | None = None) -> Point:
        point = Point(self.function)
        point.bindings, point.known = {**self.bindings, **(bindings or {})}, dict(self.known)  # type: ignore[dict-item]
        point.relocate, point.unfused = self.relocate, self.unfused
        point.real = both(self.real, real or "true")
        return point

    def decode(self, position: str, axes: Sequence[Var]) -> None:
        """Binds the axes to the digits of a row-major position."""
        for n, axis in enumerate(axes):
            below = volume(axes[n + 1 :])
            digit = f"(unsigned)({position})" + (f" / {self.index(below)}" if below != 1 else "")
            digit += f" % {self.index(axis.extent)}" if n else ""
            self.bindings[axis] = self.function.define("int", digit, f"{axis.name}_")

    def index(self, value: Dim, wide: bool = False) -> str:
        return format_index(value, self._atom, wide)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, s.Lookup):
            return f"(int){self.value(atom.scalar)}"
        return self.bindings[atom]

    def condition(self, conditions: Iterable[Dim]) -> str:
        return both(*(f"{self.index(c)} >= 0" for c in conditions))

    def element(self, buffer: s.Buffer, offset: Dim, storing: bool = False) -> str:
        moved = self.relocate(self, buffer, offset, storing)
        return moved or f"{self.function.pointer(buffer)}[{self.index(offset)}]"

    def value(self, scalar: s.Scalar) -> str:
        if isinstance(scalar, s.Literal):
            return format_literal(scalar.value, scalar.dtype)
        if scalar not in self.known:
            self.known[scalar] = self.function.define(c_type(scalar.dtype), self._expression(scalar))
        return self.known[scalar]

    def _expression(self, scalar: s.Scalar) -> str:
        match scalar:
            case s.Index(value):
                return self.index(value, wide=True)
            case s.Holds(conditions):
                return self.condition(conditions)
            case s.Load(buffer, offset, mask):
                element = self.element(buffer, offset)
                return f"{self.condition(mask)} ? {element} : 0" if mask else element
            case s.Apply("cast", (value,), dtype):
                return _format_cast(self.value(value), value.dtype, dtype)
            case s.Apply("mul", (a, b), dtype) if scalar in self.unfused:
                return f"__{'f' if dtype == FLOAT32 else 'd'}mul_rn({self.value(a)}, {self.value(b)})"
            case s.Apply(function, arguments):
                return format_function(function, [self.value(x) for x in arguments], arguments[-1].dtype)
            case s.Checked(value, low, high, check):
                limits = f"{self.index(low, wide=True)}, {self.index(high, wide=True)}"
                return f"cf_checked({self.value(value)}, {limits}, frame.arena, {check}, {self.real})"
        raise InternalError(f"the schedule left a {type(scalar).__name__} unevaluated")

    def store(
        self, stores: Sequence[Store], allowed: Callable[[Store], str] | None = None, adds: bool = False
    ) -> None:
        """Evaluates everything, then writes. `allowed` gives a store's condition in place of `real`.

        With `adds`, the values are int64, and are added atomically to what is there.
        """
        self.unfused |= products_before_steps([store.value for store in stores])
        writes = []
        for store in stores:
            condition = both(allowed(store) if allowed else self.real, self.condition(store.when))
            place, value = self.element(store.buffer, store.offset, True), self.value(store.value)
            write = f"{place} = {value};"
            if adds:
                write = f"atomicAdd((unsigned long long*)&{place}, (unsigned long long)({value}));"
            writes.append(write if condition == "true" else f"if ({condition}) {write}")
        for write in writes:
            self.function.line(write)


def both(*conditions: str) -> str:
    return " && ".join(dict.fromkeys(c for c in conditions if c != "true")) or "true"
