"""Resize and Upsample: one axis at a time, each output a weighted sum of a few gathered neighbours."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal, TypeAlias

from cellfuse.frontend.operators.shapes import checked_shape
from cellfuse.frontend.probes import Prober
from cellfuse.frontend.table import Dims, lowering
from cellfuse.ir import ops
from cellfuse.ir.folding import as_array, const, sizes
from cellfuse.ir.graph import FLOAT32, FLOAT64, INT64, Value
from cellfuse.ir.primitives import require
from cellfuse.ir.symbolic import Dim

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Transform: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]

_MAX_EXACT_DENOMINATOR = 1024
_TIE = 1e-6  # onnxruntime takes a coordinate this near to halfway as halfway


@dataclass(frozen=True)
class _Axis:
    """One resized axis. Coordinates are float32, as in onnxruntime, so that ties fall the same way."""

    length: Dim
    resized: Dim
    scale: Value
    region: tuple[Value, Value] | None

    def sources(self, transform: Transform) -> Value:
        """Where in the input each output lies."""
        at = ops.cast(ops.iota(self.resized), FLOAT32)
        length, resized = sizes(self.length, FLOAT32), sizes(self.resized, FLOAT32)
        centred, gaps = (at + 0.5) / self.scale - 0.5, ops.maximum(resized - 1, 1)
        several = ops.minimum(resized - 1, 1)  # 1 or 0, with no guard on the size
        match transform:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                # Ties fall as in onnxruntime only if the offset is added in float64.
                offset = length / 2 * (1 - resized / (self.scale * length))
                offset, at, scale = (ops.cast(x, FLOAT64) for x in (offset, at, self.scale))
                return ops.cast(offset + (at + 0.5) / scale - 0.5, FLOAT32)
            case "pytorch_half_pixel":
                return centred * several
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / self.scale
            case "align_corners":
                return at * (length - 1) / gaps
            case "asymmetric":
                return at / self.scale
        require(self.region is not None, "tf_crop_and_resize needs a roi")
        assert self.region
        start, end = self.region
        spread = start * (length - 1) + at * (end - start) * (length - 1) / gaps
        return spread * several + 0.5 * (start + end) * (length - 1) * (1 - several)


def _nearest(at: Value, rounding: Rounding) -> Value:
    if rounding in ("floor", "ceil"):
        return ops.elementwise(rounding, at)
    below = ops.floor(at)
    halfway = 0.5 + (_TIE if rounding == "round_prefer_floor" else -_TIE)
    return ops.where(at - below > halfway, below + 1, below)


def _repeats(length: Dim, resized: Dim, scale: Value, transform: Transform, rounding: Rounding) -> int | None:
    """How often each element is the nearest, if that is the same for all of them."""
    known = as_array(scale)
    is_centred = transform in ("half_pixel", "pytorch_half_pixel") and rounding.startswith("round")
    is_regular = is_centred or (transform, rounding) == ("asymmetric", "floor")
    if is_regular and known is not None and float(known).is_integer() and resized == length * int(known):
        return int(known)
    return None


def _repeated(x: Value, axis: int, count: int) -> Value:
    """Each element several times, as a view, which costs less than a gather."""
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = ops.broadcast(ops.unsqueeze(x, axis + 1), (*before, length, count, *after))
    return ops.reshape(copies, (*before, length * count, *after))


def cubic_weight(distance: Value, a: float) -> Value:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return ops.where(distance <= 1, near, ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a)


def _take(x: Value, axis: int, at: Value) -> Value:
    # Clamped as a float, so that the cast is defined, and as an integer, in case it was NaN.
    last = x.shape[axis] - 1
    return ops.gather(x, [ops.clamp(ops.cast(ops.clamp(at, 0, last), INT64), 0, last)], axis)


def _along(line: Value, x: Value, axis: int) -> Value:
    return ops.reshape(line, (line.size, *[1] * (x.rank - 1 - axis)))


def _interpolate(x: Value, axis: int, at: Value, mode: Mode, a: float, exclude_outside: int) -> Value:
    taps = [ops.floor(at) + offset for offset in ((0, 1) if mode == "linear" else (-1, 0, 1, 2))]
    distances = [ops.absolute(at - tap) for tap in taps]
    weights = [1 - distance if mode == "linear" else cubic_weight(distance, a) for distance in distances]
    if exclude_outside and mode == "cubic":
        weights = [
            ops.where((tap >= 0) & (tap < x.shape[axis]), w, 0) for tap, w in zip(taps, weights, strict=True)
        ]
        total = reduce(Value.__add__, weights)
        weights = [weight / total for weight in weights]
    parts = [
        _take(x, axis, tap) * _along(ops.cast(w, x.dtype), x, axis)
        for tap, w in zip(taps, weights, strict=True)
    ]
    return reduce(Value.__add__, parts)


def _scaled(length: Dim, scale: Value, prober: Prober) -> Dim:
    if (known := as_array(scale)) is not None:
        require(0 < float(known) < 2**31, f"the scale {known} is not a positive number of a usable size")
        numerator, denominator = float(known).as_integer_ratio()
        if denominator <= _MAX_EXACT_DENOMINATOR:
            return length * numerator // denominator
    return prober.dims(ops.cast(scale * length, INT64))[0]


def _entries(name: str, values: Value, count: int) -> list[Value]:
    require(values.shape == (count,), f"{name} is {values.type}, but needs {count} entries")
    return [ops.index_axis(ops.cast(values, FLOAT32), 0, position) for position in range(count)]


@lowering("Resize", since=11, note="without antialias")
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    shape: Dims = (),
    *,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: Transform = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
    prober: Prober,
) -> Value:
    axes = [ops.axis_index(axis, x.rank) for axis in (range(x.rank) if axes is None else axes)]
    lengths, transform = [x.shape[axis] for axis in axes], coordinate_transformation_mode
    require(bool(shape) != (scales is not None and scales.size != 0), "it needs either scales or sizes")
    if scales is not None and not shape:
        factors = _entries("scales", scales, len(axes))
        shape = [_scaled(length, factor, prober) for length, factor in zip(lengths, factors, strict=True)]
    else:
        require(len(shape) == len(axes), f"{len(shape)} sizes do not fit {len(axes)} axes")
        factors = [
            sizes(new, FLOAT32) / old if new != old else const(1, FLOAT32)
            for new, old in zip(shape, lengths, strict=True)
        ]
        if keep_aspect_ratio_policy != "stretch":
            factor = reduce(ops.minimum if keep_aspect_ratio_policy == "not_larger" else ops.maximum, factors)
            factors = [factor] * len(axes)
            shape = prober.dims(ops.cast(factor * sizes(lengths, FLOAT32) + 0.5, INT64))
    corners = _entries("roi", roi, 2 * len(axes)) if roi and transform == "tf_crop_and_resize" else []
    dtype, outside = x.dtype, None
    x = x if mode == "nearest" or dtype.kind == "f" else ops.cast(x, FLOAT64)
    for k, (axis, length, resized) in enumerate(zip(axes, lengths, checked_shape(shape), strict=True)):
        if as_array(factors[k]) == 1 and not corners:
            continue
        require(length != 0 or resized == 0, f"cannot resize the empty axis {axis}")
        at = _Axis(
            length, resized, factors[k], (corners[k], corners[k + len(axes)]) if corners else None
        ).sources(transform)
        if corners:
            beyond = _along((at < 0) | (at > length - 1), x, axis)
            outside = beyond if outside is None else outside | beyond
        if mode == "nearest" and (count := _repeats(length, resized, factors[k], transform, nearest_mode)):
            x = _repeated(x, axis, count)
        elif mode == "nearest":
            x = _take(x, axis, _nearest(at, nearest_mode))
        else:
            x = _interpolate(x, axis, at, mode, cubic_coeff_a, exclude_outside)
    return ops.cast(x if outside is None else ops.where(outside, extrapolation_value, x), dtype)


@lowering("Resize")
@lowering("Upsample", since=7)
def upsample(
    x: Value,
    scales: Value | Sequence[float],
    *,
    mode: Literal["nearest", "linear"] = "nearest",
    prober: Prober,
) -> Value:
    """The Resize of early opsets. It rounds positions down when it enlarges, and up when it shrinks."""
    scales = scales if isinstance(scales, Value) else const(scales, FLOAT32)
    for axis, scale in enumerate(_entries("scales", scales, x.rank)):
        shrinks = mode == "nearest" and prober.ints(scale < 1) == [1]
        x = resize(
            x,
            scales=ops.unsqueeze(scale, 0),
            axes=[axis],
            coordinate_transformation_mode="asymmetric",
            mode=mode,
            nearest_mode="ceil" if shrinks else "floor",
            prober=prober,
        )
    return x
