"""DFT and STFT, as products with roots of unity. Long transforms are split by Cooley and Tukey's method.

A long one that cannot be split, because its length is prime or may vary, is a convolution (Bluestein).
All are computed in float64: a plain sum loses more to cancellation than the FFT that users compare with.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from cellfuse.frontend.table import Int, lowering
from cellfuse.ir import ops, scope
from cellfuse.ir.graph import FLOAT64, Value
from cellfuse.ir.primitives import require
from cellfuse.ir.symbolic import Dim, minimum

_LONGEST_DIRECT = 128  # past this, a length with a divisor is split
_LONGEST_DIRECT_PRIME = 512  # the table of roots grows with the square of the length


class _Complex(NamedTuple):
    real: Value
    imaginary: Value | None

    def map(self, function: Callable[[Value], Value]) -> _Complex:
        return _Complex(function(self.real), self.imaginary and function(self.imaginary))

    def times(self, cosines: Value, sines: Value, multiply: Callable[[Value, Value], Value]) -> _Complex:
        real, imaginary = multiply(self.real, cosines), multiply(self.real, sines)
        if self.imaginary is None:
            return _Complex(real, imaginary)
        return _Complex(real - multiply(self.imaginary, sines), imaginary + multiply(self.imaginary, cosines))


def _roots(rows: Dim, columns: Dim, length: Dim, sign: int) -> tuple[Value, Value]:
    """exp(sign * 2 pi i * row * column / length), exact at the quarter turns."""
    turns = ops.cast(ops.iota(length), FLOAT64) / length
    powers = ops.elementwise("rem", ops.unsqueeze(ops.iota(rows), 1) * ops.iota(columns), length)
    tables = [ops.elementwise(function, turns * (sign * 2 * math.pi)) for function in ("cos", "sin")]
    cosines, sines = (ops.gather(ops.where(ops.absolute(x) < 1e-15, 0, x), [powers]) for x in tables)
    return cosines, sines


def _transform(x: _Complex, length: Dim, bins: Dim, sign: int) -> _Complex:
    """The first `bins` outputs, along the last axis, which zeros extend to `length`."""
    *batch, given = x.real.shape
    inner, longest = 1, _LONGEST_DIRECT_PRIME if isinstance(length, int) else _LONGEST_DIRECT
    if isinstance(length, int) and length > _LONGEST_DIRECT:
        inner = max(factor for factor in range(1, math.isqrt(length) + 1) if length % factor == 0)
    if inner == 1 and scope.at_least(longest, length, assume=True):
        return x.times(*_roots(given, bins, length, sign), ops.matmul)
    if inner == 1:
        return _by_convolution(x, length, bins, sign)
    outer = length // inner

    def swap(part: Value) -> Value:
        return ops.move_axis(part, -1, -2)

    x = x.map(lambda part: ops.pad(part, [(0, 0)] * len(batch) + [(0, length - given)]))
    x = _transform(x.map(lambda part: swap(ops.reshape(part, (*batch, outer, inner)))), outer, outer, sign)
    x = x.times(*_roots(inner, outer, length, sign), Value.__mul__)
    kept = minimum(inner, (bins + outer - 1) // outer)
    x = _transform(x.map(swap), inner, kept, sign)
    return x.map(lambda part: ops.slice_axis(ops.reshape(swap(part), (*batch, kept * outer)), -1, 0, bins))


def _by_convolution(x: _Complex, length: Dim, bins: Dim, sign: int) -> _Complex:
    """As `_transform`, for any length: 2jk is j**2 + k**2 - (k - j)**2.

    The convolution has a power of two as its size. Code for a varying length serves those that need the same.
    """
    size = 1
    while not scope.at_least(size, length + bins - 1):
        size *= 2

    def chirp(at: Value, sign: int) -> tuple[Value, Value]:
        angles = ops.cast(ops.elementwise("rem", at * at, 2 * length), FLOAT64) / length * (sign * math.pi)
        return ops.elementwise("cos", angles), ops.elementwise("sin", angles)

    at = ops.iota(size)
    kernel = _transform(_Complex(*chirp(ops.where(at < bins, at, size - at), -sign)), size, size, -1)
    spectrum = _transform(x.times(*chirp(ops.iota(x.real.shape[-1]), sign), Value.__mul__), size, size, -1)
    assert kernel.imaginary
    product = spectrum.times(kernel.real / size, kernel.imaginary / size, Value.__mul__)
    convolved = _transform(product, size, size, 1).map(lambda part: ops.slice_axis(part, -1, 0, bins))
    real, imaginary = convolved.times(*chirp(ops.iota(bins), sign), Value.__mul__)
    if imaginary and not x.imaginary:
        # These bins of a real signal are real. Rounding must not choose the sign of their phase.
        imaginary = ops.where(ops.equal(ops.elementwise("rem", ops.iota(bins) * 2, length), 0), 0, imaginary)
    return _Complex(real, imaginary)


def _parts(x: Value) -> _Complex:
    parts = scope.specialise(x.shape[-1]) if x.rank >= 2 else 0
    require(parts in (1, 2), f"{x.type} needs a last axis of 1 (real) or 2 (complex) after its signal")
    x = ops.cast(x, FLOAT64)
    return _Complex(ops.index_axis(x, -1, 0), ops.index_axis(x, -1, 1) if parts == 2 else None)


def _joined(x: _Complex, like: Value) -> Value:
    return ops.stack([ops.cast(part, like.dtype) for part in x if part is not None], -1)


@lowering("DFT", since=20)
def dft(x: Value, length: Int | None = None, axis: Int = -2, *, inverse: int = 0, onesided: int = 0) -> Value:
    axis = ops.axis_index(axis, x.rank)
    require(axis < x.rank - 1, "the last axis holds the real and imaginary parts, not the signal")
    signal = _parts(x).map(lambda part: ops.move_axis(part, axis, -1))
    given, to_real = x.shape[axis], bool(inverse and onesided)
    size: Dim = length if length is not None else 2 * (given - 1) if to_real else given
    require(scope.at_least(size, 1, assume=True), f"cannot transform {size} samples")
    if not scope.at_least(_LONGEST_DIRECT, size, assume=True) and scope.estimate(size).bit_count() == 1:
        size = scope.specialise(size)  # such lengths are few, and need no convolution
    half = size // 2 + 1
    used = minimum(given, half if to_real else size)
    signal = signal.map(lambda part: ops.slice_axis(part, -1, 0, used))
    if to_real:
        # Every bin but the first and the middle one also stands for its mirror image.
        mirrored = (ops.iota(used) > 0) & (ops.iota(used) * 2 < size)
        signal = signal.map(lambda part: ops.where(mirrored, part * 2, part))
    result = _transform(signal, size, half if onesided and not inverse else size, 1 if inverse else -1)
    result = _Complex(result.real, None) if to_real else result
    return _joined(result.map(lambda part: ops.move_axis(part / size if inverse else part, -1, axis)), x)


@lowering("DFT")
def dft_with_axis_attribute(
    x: Value, length: Int | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    return dft(x, length, axis, inverse=inverse, onesided=onesided)


@lowering("STFT")
def stft(
    x: Value, step: Int, window: Value | None = None, length: Int | None = None, *, onesided: int = 1
) -> Value:
    x = ops.unsqueeze(x, 2) if x.rank == 2 else x  # PyTorch leaves out the last axis of a real signal
    require(x.rank == 3, f"the signal {x.type} must be [batch, samples, 1 or 2]")
    size = length if length is not None else scope.specialise(x.shape[1] if window is None else window.size)
    require(
        window is None or scope.same_shape(window.shape, [size]), f"the window does not have {size} samples"
    )
    fits = step > 0 and size > 0 and scope.at_least(x.shape[1], size, assume=True)
    require(fits, f"frames of {size} samples, {step} apart, do not fit a signal of {x.shape[1]}")
    positions = ops.unsqueeze(ops.iota((x.shape[1] - size) // step + 1) * step, 1) + ops.iota(size)
    frames = _parts(x).map(lambda part: ops.gather(part, [positions], 1))
    frames = frames if window is None else frames.map(lambda part: part * ops.cast(window, FLOAT64))
    return _joined(_transform(frames, size, size // 2 + 1 if onesided else size, -1), x)
