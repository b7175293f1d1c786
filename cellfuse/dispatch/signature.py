"""What a model takes: its inputs after pinning, and the checks and conversions of a feed."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeAlias

import numpy as np

from cellfuse.base.seeds import SEED, SEED_INPUT, Seeds
from cellfuse.base.tensor_info import TensorInfo, dtype_name, is_torch
from cellfuse.dispatch.call import Call
from cellfuse.errors import InputError
from cellfuse.ir.symbolic import MAX_SIZE
from cellfuse.runtime.arrays import gpu_of, to_numpy
from cellfuse.runtime.arrays.torch import check_detached

Shapes: TypeAlias = Mapping[str, "Sequence[int | str | None] | int"]

MAX_LISTED_NAMES = 12


class Declaring(Protocol):
    """A model, as far as it declares its inputs. `overridable` are those with a default."""

    inputs: list[TensorInfo]
    overridable: list[TensorInfo]


class Signature:
    """`inputs` must be fed and `optional` ones may be. `constants` are pinned, and no longer inputs.

    `shapes` holds the pinned sizes as plain data, in the form that the constructor takes.
    If the model `is_random`, its last input is the seed, which a checked feed gets from `seeds`.
    """

    def __init__(
        self,
        model: Declaring,
        shapes: Shapes | None = None,
        constants: Mapping[str, Any] | None = None,
        float64: bool = False,
        seed: int | None = None,
    ) -> None:
        self.float64, self.seeds, self.is_random = float64, Seeds(seed), SEED_INPUT in model.inputs
        self.unpinned = declared = {info.name: info for info in (*model.inputs, *model.overridable)}
        pins = _by_name(shapes or {}, "shapes")
        by_input = {name: pin for name, pin in pins.items() if isinstance(pin, list | tuple | np.ndarray)}
        self.axis_sizes = {
            name: _axis_size(declared, name, pins[name]) for name in pins if name not in by_input
        }
        declared = {name: with_sizes(info, self.axis_sizes) for name, info in declared.items()}
        declared |= {name: _pinned(declared, name, shape) for name, shape in by_input.items()}
        self.shapes: dict[str, Any] = self.axis_sizes | {name: declared[name].shape for name in by_input}
        self.constants: dict[str, np.ndarray] = {}
        for name, value in _by_name(constants or {}, "constants").items():
            if name not in declared:
                raise unknown_name(name, declared, "input", "cannot pin a constant: ")
            value = value.detach() if is_torch(value) else value
            self.constants[name] = np.array(
                to_numpy(self.convert(declared[name], value)), declared[name].dtype
            )
        self.inputs, self.optional = (
            {info.name: declared[info.name] for info in group if info.name not in self.constants}
            for group in (model.inputs, model.overridable)
        )
        self.accepted = self.inputs | self.optional

    @property
    def fed(self) -> dict[str, TensorInfo]:
        """The inputs that the caller has to give."""
        return {name: info for name, info in self.inputs.items() if info != SEED_INPUT}

    def with_seed(self, feed: Any, is_run: bool = True) -> Any:
        """The feed with its seed, if it needs one. Only a feed that `is_run` uses one up."""
        if not self.is_random or SEED in _by_name(feed, "the feed"):
            return feed
        from_torch = any(map(is_torch, feed.values()))
        return {**feed, SEED: self.seeds.take(from_torch) if is_run else np.zeros(2, SEED_INPUT.dtype)}

    def check(self, feed: Any, is_run: bool = True) -> Call:
        return self._checked(self.with_seed(feed, is_run))

    def _checked(self, feed: Any) -> Call:
        _by_name(feed, "the feed")
        if feed.keys() != self.inputs.keys():
            self._check_names(feed)
        arrays = {
            name: self.convert(info, feed[name]) for name, info in self.accepted.items() if name in feed
        }
        on_gpu = tuple(name for name, array in arrays.items() if type(array) is not np.ndarray)
        if on_gpu:
            check_devices(arrays)
        return Call(arrays, on_gpu, not on_gpu and any(map(is_torch, feed.values())))

    def without_pinned(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Files of inputs may hold the pinned ones too, but only with the pinned values."""
        for name in sorted(_by_name(values, "inputs").keys() & self.constants.keys()):
            pinned = self.constants[name]
            given = to_numpy(self.convert(TensorInfo(name, pinned.dtype, None), values[name]))
            if given.astype(pinned.dtype).tobytes() != pinned.tobytes():
                raise InputError(
                    f"input {name!r} is pinned to another value than the one given. "
                    "Fix: leave it out, or compile the model with this value."
                )
        return {name: x for name, x in values.items() if name not in self.constants}

    def _check_names(self, feed: Mapping[str, Any]) -> None:
        for name in feed:
            if name in self.constants:
                raise InputError(
                    f"input {name!r} was pinned by constants=. "
                    "Fix: leave it out of the feed, or do not pin it."
                )
            if name not in self.accepted:
                raise unknown_name(name, self.fed, "input")
        if missing := [info for name, info in self.inputs.items() if name not in feed]:
            listed = ", ".join(f"{info.name!r} ({describe(info)})" for info in missing)
            raise InputError(f"the feed lacks {listed}. Fix: give a value for every input.")

    def convert(self, info: TensorInfo, value: Any) -> Any:
        """The value as an array that fits `info`."""
        if type(value) is np.ndarray and value.dtype == info.dtype:
            array = value
        elif isinstance(value, int | float | list | tuple | range | np.generic):
            array = _from_python(
                info, value, np.dtype(float) if self.float64 and _is_float(info.dtype) else info.dtype
            )
        else:
            array = self._from_array(info, value)
        shape = tuple(array.shape)
        if info.shape is None or shape == info.shape:
            return array
        if (info.shape, shape) == ((), (1,)):  # as onnxruntime allows, and callers of Silero rely on
            return array.reshape(())
        if len(shape) != len(info.shape) or not all(map(_fits, shape, info.shape)):
            _check_shape(info, shape, f"input {info.name!r} has the shape {list(shape)}")
        return array

    def _from_array(self, info: TensorInfo, value: Any) -> Any:
        if not hasattr(value, "__array__") and not hasattr(value, "__dlpack__"):
            raise InputError(
                f"input {info.name!r} is a {type(value).__name__}, not an array. "
                f"Fix: give an array of {describe(info)}."
            )
        if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
            raise InputError(f"input {info.name!r} has masked elements. Fix: fill them, with .filled(0).")
        if is_torch(value):
            check_detached(info.name, value)
        on_host = gpu_of(info.name, value) is None
        array = to_numpy(value) if on_host else value
        actual = dtype_name(array)
        if actual != info.dtype.name and not (self.float64 and actual == "float64" and _is_float(info.dtype)):
            fix = f".to(torch.{info.dtype})" if is_torch(value) else f".astype({info.dtype.name!r})"
            raise InputError(
                f"input {info.name!r} is {actual}, but the model takes {info.dtype}. "
                f"Fix: convert it with {fix}."
            )
        return array.astype(array.dtype.newbyteorder()) if on_host and not array.dtype.isnative else array


def _is_float(dtype: np.dtype) -> bool:
    from cellfuse.ir.graph import is_float  # slow to import, and a model from the cache rarely gets here

    return is_float(dtype)


def describe(info: TensorInfo) -> str:
    return f"{info.dtype} {_spelt(info.shape)}"


def unknown_name(name: Any, known: Collection[str], kind: str, context: str = "") -> InputError:
    known = [x for x in known if x != SEED]
    close = difflib.get_close_matches(str(name), known, 1)
    listed = ", ".join(map(repr, list(known)[:MAX_LISTED_NAMES])) + ", ..." * (len(known) > MAX_LISTED_NAMES)
    guess = f"; {close[0]!r} is the nearest" if close else ""
    fix = f"use one of {listed}{guess}" if known else "leave it out, for there is none"
    return InputError(f"{context}the model has no {kind} named {name!r}. Fix: {fix}.")


def _spelt(shape: Sequence[int | str | None] | None) -> str:
    if shape is None:
        return "of any shape"
    return f"[{', '.join('?' if size is None else repr(size) for size in shape)}]"


def _by_name(values: Any, what: str) -> Mapping[str, Any]:
    if not isinstance(values, Mapping):
        raise InputError(f"{what} is a {type(values).__name__}. Fix: give a dict, by input name.")
    return values


def _fits(size: int, declared: int | str | None) -> bool:
    return size == declared or type(declared) is not int


def _check_shape(info: TensorInfo, shape: Sequence[Any], context: str) -> None:
    assert info.shape is not None
    if len(shape) != len(info.shape):
        change = "add the missing axes" if len(shape) < len(info.shape) else "remove the extra axes"
        raise InputError(
            f"{context}, of rank {len(shape)}, but the model takes rank {len(info.shape)}: "
            f"{_spelt(info.shape)}. Fix: {change}."
        )
    for axis, (size, expected) in enumerate(zip(shape, info.shape, strict=True)):
        if isinstance(expected, int) and isinstance(size, int) and size != expected:
            raise InputError(
                f"{context}, but the model takes {_spelt(info.shape)}. "
                f"Fix: give axis {axis} the size {expected}."
            )


def _from_python(info: TensorInfo, value: Any, dtype: np.dtype) -> np.ndarray:
    """Floats are rounded. Any other change of value is refused."""
    try:
        given = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        given = np.asarray(None)
    if given.dtype == dtype:
        return given
    if given.dtype.kind not in "biu" and not _is_float(given.dtype):
        raise InputError(
            f"input {info.name!r} is not a regular nest of numbers that fit 64 bits. "
            f"Fix: give rows of equal length that make {describe(info)}."
        )
    with np.errstate(all="ignore"):
        array = given.astype(dtype)
    changed = np.isinf(array) & np.isfinite(given) if _is_float(dtype) else array != given
    if changed.any():
        raise InputError(
            f"input {info.name!r} holds {given[changed][0]}, which is no {dtype}. "
            "Fix: give values of that type."
        )
    return array


def _size(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not 0 <= value <= MAX_SIZE:
        raise InputError(
            f"cannot pin {name!r} to the size {value!r}. Fix: give a whole number from 0 to 2**31-1."
        )
    return int(value)


def _axis_size(inputs: Mapping[str, TensorInfo], name: str, size: Any) -> int:
    axes = {axis: None for info in inputs.values() for axis in info.shape or () if isinstance(axis, str)}
    if name in axes:
        return _size(size, name)
    if name in inputs:
        raise InputError(f"cannot pin input {name!r} to {size!r}. Fix: give a size for each of its axes.")
    raise unknown_name(name, axes, "dynamic axis", "cannot pin a size: ")


def _pinned(inputs: Mapping[str, TensorInfo], name: str, shape: Iterable[Any]) -> TensorInfo:
    """None or a name in `shape` leaves that axis as it is."""
    if name not in inputs:
        raise unknown_name(name, inputs, "input", "cannot pin a shape: ")
    info = inputs[name]
    wanted = [size if size is None or isinstance(size, str) else _size(size, name) for size in shape]
    if info.shape is not None:
        _check_shape(info, wanted, f"cannot pin input {name!r} to {_spelt(wanted)}")
        wanted = [a if isinstance(a, int) else b for a, b in zip(wanted, info.shape, strict=True)]
    return replace(info, shape=tuple(wanted))


def with_sizes(info: TensorInfo, sizes: Mapping[Any, Any]) -> TensorInfo:
    """`info`, with numbers in place of the axis names in `sizes`."""
    return replace(info, shape=info.shape and tuple(sizes.get(size, size) for size in info.shape))


def check_devices(arrays: Mapping[str, Any]) -> None:
    """Scalars and vectors of integers, such as a sample rate or lengths, may stay on the host."""
    places: dict[int | None, list[str]] = {}
    for name, array in arrays.items():
        gpu = gpu_of(name, array)
        if gpu is not None or array.ndim > 1 or (array.ndim == 1 and array.dtype.kind not in "biu"):
            places.setdefault(gpu, []).append(repr(name))
    if len(places) > 1:
        listed = "; ".join(
            f"{', '.join(names)} on {'the host' if gpu is None else f'GPU {gpu}'}"
            for gpu, names in places.items()
        )
        raise InputError(f"the inputs are on different devices: {listed}. Fix: move them to one.")
