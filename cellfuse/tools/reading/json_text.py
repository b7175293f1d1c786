"""Arrays in JSON: nested lists, or records of a shape and values, as `cellfuse run --json` prints them."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from cellfuse.base.tensor_info import TensorInfo
from cellfuse.errors import InputError
from cellfuse.ir.graph import is_float

_SIDES = {"inputs": "in", "outputs": "out"}
_SHAPE_KEYS, _VALUE_KEYS = ("shape", "dims"), ("values", "data")
# JSON has no such numbers, so programs write them as text.
_NOT_FINITE = {
    "nan": math.nan,
    "inf": math.inf,
    "infinity": math.inf,
    "-inf": -math.inf,
    "-infinity": -math.inf,
}
_FORM = 'write an object with a nested list for each input, as in {"x": [[1, 2]]}'


def parsed(data: bytes) -> Any:
    try:
        return json.loads(data, object_pairs_hook=_unique, parse_float=_finite)
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 15, 0) : error.pos + 15]
        raise InputError(
            f"it is no JSON at line {error.lineno}, column {error.colno}, near {near!r}: {error.msg}. "
            "Fix: write one value, with straight double quotes, and without comments or trailing commas."
        ) from None
    except UnicodeDecodeError:
        raise InputError("it is not Unicode text. Fix: save it as UTF-8.") from None
    except (RecursionError, ValueError):
        raise InputError(
            f"it nests too deeply, or has a number of thousands of digits. Fix: {_FORM}."
        ) from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).most_common(1):
        if count > 1:
            raise InputError(f"it gives {name!r} twice. Fix: keep one.")
    return dict(pairs)


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise InputError(f"{text:.40} is too large for a float. Fix: give a smaller number, or Infinity.")
    return number


def by_name(data: bytes, ports: Collection[str]) -> dict[str, Any]:
    """The values under keys as an .npz has them. They may stand in groups, named "inputs" and "outputs"."""
    if not isinstance(whole := parsed(data), dict):
        raise InputError(f"it names no input. Fix: {_FORM}, or pass one array with -i NAME=FILE.json.")
    pairs: list[tuple[str, Any]] = []
    for key, value in whole.items():
        # Ports may have names that make a group look like an array, such as "data" and "shape", or "0".
        if key in _SIDES and isinstance(value, dict) and (key not in ports or set(value) <= set(ports)):
            pairs += [(f"{_SIDES[key]}:{name}", x) for name, x in value.items()]
        elif key in _SIDES and key not in ports and isinstance(value, list) and all(map(_is_named, value)):
            pairs += [(f"{_SIDES[key]}:{x['name']}", x) for x in value]
        elif key != "ok" or key in ports:
            pairs.append((key, value))
    return _unique(pairs)


def is_one_array(value: Any, ports: Collection[str]) -> bool:
    """Whether this is an array, as opposed to arrays by name."""
    if not isinstance(value, dict):
        return True
    return (_is_record(value) or _is_numbered(value)) and not value.keys() <= set(ports)


def _is_record(value: Any) -> bool:
    return isinstance(value, dict) and all(value.keys() & keys for keys in (_SHAPE_KEYS, _VALUE_KEYS))


def _is_named(value: Any) -> bool:
    return _is_record(value) and "name" in value


def _is_numbered(value: Any) -> bool:
    """Whether this is a typed array, as JavaScript writes one."""
    return isinstance(value, dict) and bool(value) and list(value) == list(map(str, range(len(value))))


def as_array(value: Any, info: TensorInfo | None) -> np.ndarray:
    """The value with the port's type. Floats are rounded, and any other change of value is refused."""
    subject, shape = repr(info.name) if info else "an array", None
    if _is_record(value):
        shape, value = (
            next(value[key] for key in keys if key in value) for keys in (_SHAPE_KEYS, _VALUE_KEYS)
        )
    items = np.array(list(value.values()) if _is_numbered(value) else value, object)
    flat = items.reshape(-1)
    if not set(map(type, flat)) <= {int, float, bool}:
        for n, item in enumerate(flat):
            if not isinstance(item, int | float):
                place = list(map(int, np.unravel_index(n, items.shape)))
                flat[n] = _spelt_number(
                    item, f"{subject} holds {json.dumps(item):.40}" + f" at {place}" * bool(place)
                )
    array = _typed(flat, info.dtype if info else np.dtype(float), subject).reshape(items.shape)
    if shape is not None:
        is_shape = isinstance(shape, list) and all(type(n) is int and 0 <= n < 2**31 for n in shape)
        fits = is_shape and math.prod(shape) == array.size
        if not fits or (array.ndim > 1 and array.size and list(array.shape) != shape):
            raise InputError(
                f"{subject} has the shape {shape!r:.60}, but values of shape {list(array.shape)}. "
                "Fix: make them agree."
            )
        return array.reshape(shape)
    inner = (info.shape or ())[array.ndim :] if info else ()
    if not array.size and all(
        isinstance(size, int) for size in inner
    ):  # an empty list cannot show those axes
        return array.reshape([*array.shape, *(size for size in inner if isinstance(size, int))])
    return array.reshape(1) if info and not array.ndim and len(info.shape or ()) == 1 else array


def _spelt_number(item: Any, found: str) -> float:
    if isinstance(item, str) and item.lower() in _NOT_FINITE:
        return _NOT_FINITE[item.lower()]
    fixes: dict[type, str] = {
        list: "give all its rows the same length and depth",
        str: "write numbers without quotes",
        dict: 'give a nested list, or an object with "shape" and "values"',
    }
    fix = fixes.get(type(item), "write a number in its place, or NaN if that is meant")
    raise InputError(f"{found}, where a number belongs. Fix: {fix}.")


def _typed(numbers: np.ndarray, dtype: np.dtype, subject: str) -> np.ndarray:
    """Casts Python's numbers one by one, since a detour through floats would change large integers."""
    if is_float(dtype):
        try:
            wide = numbers.astype(float)
        except OverflowError:
            raise InputError(
                f"{subject} holds a number too large for a float. Fix: give a smaller one."
            ) from None
        with np.errstate(over="ignore"):
            array = wide.astype(dtype)
        wrong = numbers[np.isinf(array) & np.isfinite(wide)]
    else:
        if any(type(x) is float and 2**53 <= abs(x) < math.inf for x in numbers):
            raise InputError(f"{subject} holds a float too large to be exact. Fix: write it as digits alone.")
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        wrong = np.array([x for x in numbers if not low <= x <= high or x % 1], object)
    if len(wrong):
        raise InputError(
            f"{subject} holds {wrong[0]!s:.40}, which is no {dtype}. Fix: give values of that type."
        )
    return array if is_float(dtype) else numbers.astype(dtype)
