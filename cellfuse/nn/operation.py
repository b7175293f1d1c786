"""Makes a function of IR values callable on arrays of any kind."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import update_wrapper
from sys import modules
from typing import Any

import numpy as np

from cellfuse.base.concurrency import Recent
from cellfuse.base.options import Options
from cellfuse.errors import InputError
from cellfuse.frontend.python import trees
from cellfuse.frontend.python.array import TracedArray, is_numeric, value_of
from cellfuse.frontend.python.trace import running
from cellfuse.functions.arguments import Static, parameter_names
from cellfuse.functions.programs import MAX_PROGRAMS, Programs
from cellfuse.ir import ops
from cellfuse.ir.graph import ShapeError, Value, is_float, originating_from
from cellfuse.ir.primitives import require
from cellfuse.runtime.arrays.dynamo import DYNAMO, is_watched, unwatched
from cellfuse.runtime.arrays.torch import host_views, to_torch

Settings = tuple[Any, ...]


@contextmanager
def named(name: str, package: str = "cellfuse.nn") -> Iterator[None]:
    """Whatever is wrong inside, now or at run time, is the fault of this function's arguments."""
    try:
        with originating_from(name):
            yield
    except (ShapeError, TypeError) as error:
        raise InputError(f"{name}: {error}. Fix: see help({package}.{name}) for what it takes.") from None


def floats(x: Value, name: str) -> Value:
    require(is_float(x.dtype), f"{name} must be a float, not {x.dtype}")
    return x


def number(setting: Any, name: str, like: Value) -> Any:
    """An option that is one number, which a traced function may have as an argument."""
    require(is_numeric(setting) and not getattr(setting, "ndim", 0), f"{name} is {setting!r}, not a number")
    return value_of(setting if isinstance(setting, TracedArray) else float(setting), like.dtype)


def whole(setting: Any, name: str, least: int) -> int:
    """An option that is a whole number, and shapes the code."""
    fits = hasattr(setting, "__index__") and operator.index(setting) >= least
    require(fits, f"{name} is {setting!r}, not a whole number from {least} up")
    return operator.index(setting)


def none_of(count: Value, what: str, fix: str) -> Value:
    """A zero that fails the call unless `count` is one too. It must take part in the result."""
    return ops.bounded(count, 0, 0, f"the number of {what}", fix)


def operation(build: Callable[..., Any]) -> Callable[..., Any]:
    """From `build(settings, *values)` to `call(settings, **arrays)`, with the arrays in the same order.

    Each tuple of settings has its own code. On a thousand elements that takes under a microsecond, so
    a repeated call goes straight to it.
    """
    name, names = build.__name__.lstrip("_"), parameter_names(build)[1:]
    required = names[: len(names) - len(build.__defaults__ or ())]
    compiled = Recent[Programs](MAX_PROGRAMS)

    def inline(settings: Settings, *arrays: Any) -> Any:
        with named(name):
            for label, x in zip(required, arrays, strict=False):
                require(x is not None, f"{label} is None, not an array")
            return trees.mapped(
                TracedArray, build(settings, *(x if x is None else value_of(x) for x in arrays))
            )

    update_wrapper(inline, build)

    def call(settings: Settings, /, **arrays: Any) -> Any:
        if DYNAMO in modules and is_watched():
            return unwatched(call, settings, **arrays)
        if running.get() is not None:
            return inline(settings, *arrays.values())
        try:
            known = compiled.get(settings)
        except TypeError:
            raise InputError(
                f"{name}: its options are {settings}. Fix: give plain numbers and strings."
            ) from None
        if known is None:
            known = compiled.put(settings, Programs("auto", Options(), "library"))
        elif results := known.repeat(arrays):
            return results[0] if len(results) == 1 else tuple(results)
        elif (views := host_views(arrays)) and (results := known.repeat(views)):
            return to_torch(results[0]) if len(results) == 1 else tuple(map(to_torch, results))
        given = [_as_array(x, name, label) for label, x in arrays.items()]
        return known.call(inline, (Static(settings), *given), {})

    return call


def _as_array(x: Any, function: str, name: str) -> Any:
    try:
        return np.asarray(x) if isinstance(x, list | tuple | range) else x
    except ValueError:
        raise InputError(
            f"{function}: {name} is not a regular nest of numbers. Fix: give an array."
        ) from None
