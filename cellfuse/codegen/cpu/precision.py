"""Rounds the operands of products to a narrower type, where that is permitted and pays."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from cellfuse.codegen.cpu.machine import Machine
from cellfuse.codegen.cpu.words import Product, Side, byte_words, bytes_for, recoded
from cellfuse.ir import ops
from cellfuse.ir import primitives as p
from cellfuse.ir.control import Scan
from cellfuse.ir.folding import as_scalar
from cellfuse.ir.graph import BFLOAT16, FLOAT16, FLOAT32, INT32, Graph, Node, Value, behind
from cellfuse.ir.narrow import INT8, PAIRS, WEIGHTS_ALONE, NarrowConv, NarrowDot, Operands
from cellfuse.ir.passes.loops import Loop
from cellfuse.ir.passes.rewriting import Image, replace_nodes
from cellfuse.ir.passes.step_functions import cast_to_integers
from cellfuse.ir.scope import estimate
from cellfuse.ir.symbolic import Dim, nonnegative

_LEAST_WORK = 1 << 13  # multiply-adds of all the products of one input, below which a layer is tiny
_LEAST_WORDS = 4  # along the axis that words are made of
# How often a number that is rounded at run time must be used to pay for that. Bytes need a scale first.
_USES_FOR_PAIRS, _USES_FOR_BYTES, _USES_OVER_RIVALS = 16, 32, 96
_MANY_POSITIONS = 1024  # from which Winograd's larger weights are used often enough
_FEW_ROWS = 2  # up to which a product waits for its weights
_LEAST_PEAK = np.float32(1e-30).view(INT32)  # whose reciprocal, times 255, is finite
_WHOLE = 2.0**23  # added to a number from 0 up, this rounds it and leaves it in the lowest bits

_FOR_WINOGRAD = replace(WEIGHTS_ALONE["bfloat16"], name="bfloat16")
_Made = dict[tuple[Value, tuple[int, ...], Operands], tuple[Value, ...]]  # what products of one input share


@dataclass(frozen=True)
class Narrowing:
    """The pass. Without a precision, it takes only products whose operands are bfloat16 already."""

    machine: Machine
    precision: str | None

    def __call__(self, graph: Graph, steady: Collection[Value] = (), repeats: int = 1) -> Graph:
        """`steady` are the values that stay the same while the graph runs `repeats` times."""
        products, work = list[Product](), Counter[Value]()
        for node in graph.nodes:
            if isinstance(node.op, p.Dot | p.Conv) and node.outputs[0].dtype == FLOAT32:
                left, right = (isinstance(x.op, p.Const) + (x in steady) for x in node.inputs)
                if each := Product.of(node.outputs[0], left > right):
                    products.append(each)
                    work[each.x.value] += estimate(each.result.size) * each.depth
        total, exact = work.total(), cast_to_integers(graph) if self.precision else ()
        chosen = {
            x.result.node: (x, operands)
            for x in products
            if x.result not in exact
            and (operands := self._choose(x, work[x.x.value], total, repeats if x.w.value in steady else 1))
        }
        bodies = {node: body for node in graph.nodes if (body := self._body(node))}
        made: _Made = {}

        def rebuilt(node: Node, image: Image) -> Mapping[Value, Value] | None:
            """Every node is made anew, so that they keep their order."""
            inputs = list(map(image, node.inputs))
            if node in chosen:
                each, operands = chosen[node]
                x, w = (replace(side, value=image(side.value)) for side in (each.x, each.w))
                return {each.result: self._narrowed(replace(each, x=x, w=w), operands, made)}
            if node in bodies:
                carries, ys = Loop(Node(node.op.with_bodies([bodies[node]]), inputs)).rebuilt()
                return dict(zip(node.outputs, [*carries.values(), *ys], strict=True))
            return dict(zip(node.outputs, Node(node.op, inputs).outputs, strict=True)) if inputs else None

        return replace_nodes(graph, rebuilt) if chosen or bodies else graph

    def _body(self, node: Node) -> Graph | None:
        """A loop's body, if it changes for weights that are inputs. They are rounded in front of the loop."""
        if not isinstance(node.op, Scan) or not node.op.const_count:
            return None
        body = self(node.op.body, Loop(node).invariants(), estimate(node.op.steps))
        # With many rows, the body's own turn has narrowed it already, and left the rounding inside.
        is_narrowed = any(isinstance(x.op, NarrowDot | NarrowConv) for x in body.nodes)
        return body if is_narrowed or body is not node.op.body else None

    def _choose(self, each: Product, work: int, total: int, repeats: int) -> Operands | None:
        """`work` counts the multiply-adds of all products of the same input, and `total` the graph's."""
        precision, machine = self.precision, self.machine
        if work < _LEAST_WORK or not (precision or (_is_bfloat16(each.x) and _is_bfloat16(each.w))):
            return None
        rows = max(estimate(each.result.size) // max(each.w.rows, 1), 1)
        weight_uses = work if isinstance(each.w.value.op, p.Const) else rows * repeats
        uses = min(work // max(estimate(each.x.value.size), 1), weight_uses)
        waits = rows <= _FEW_ROWS and work // rows * FLOAT32.itemsize > machine.l1_bytes
        length = estimate(each.x.value.shape[each.x.summed[0]])
        has_pairs = precision != "float16" and machine.multiplies_pairs
        choices = []
        if precision == "int8" and machine.byte_levels and each.takes_bytes and length >= 4 * _LEAST_WORDS:
            is_slow = not machine.multiplies_bytes  # it then takes three instructions
            least = _USES_OVER_RIVALS if (has_pairs or is_slow) and not waits else _USES_FOR_BYTES
            choices += [bytes_for(machine.byte_levels)] * (
                uses >= least and not (is_slow and _suits_winograd(each, rows))
            )
        if has_pairs and uses >= _USES_FOR_PAIRS and (length >= 2 * _LEAST_WORDS or _long_window(each)):
            # These serve for int8 too, since they are no coarser.
            choices.append(_FOR_WINOGRAD if precision and _suits_winograd(each, rows) else PAIRS)
        if precision and waits and weight_uses >= _USES_FOR_PAIRS:
            choices += [WEIGHTS_ALONE[precision]] * self._widens(precision, total // rows)
        return next((x for x in choices if not precision or bears(each.w, x.right)), None)

    def _widens(self, precision: str, weights: int) -> bool:
        """Whether widening this many weights as they are read takes less time than it saves."""
        if precision == "bfloat16":  # two more instructions, to save only half of the bytes
            return weights * FLOAT32.itemsize > self.machine.l2_bytes // 2
        return precision == "int8" or self.machine.widens_float16

    def _narrowed(self, each: Product, operands: Operands, made: _Made) -> Value:
        if operands.count == 1:
            return _with_narrow_weights(each, operands)
        if operands is PAIRS and (axis := _long_window(each)):
            return _in_pairs_of_taps(each, axis)
        key = (each.x.value, each.x.summed, operands)
        if operands is PAIRS:
            keys = key, (each.w.value, each.w.summed, operands)  # the gradients of weights share a factor
            for known, side in zip(keys, (each.x, each.w), strict=True):
                made[known] = made.get(known) or (_pairs(side),)
            return each.over(PAIRS, *(made[known][0] for known in keys))
        levels = self.machine.byte_levels
        zero = 0 if _is_never_negative(each.x.value) else (levels.start + levels.stop) // 2
        words, peaks = made[key] = made.get(key) or _bytes(each.x, levels, zero)
        weights, scale = _weight_levels(each)
        total = ops.cast(each.of_bytes(operands, words, zero, each.w.as_bytes(weights)), FLOAT32)
        return total * (scale / (levels[-1] - zero)) * each.x.aligned(peaks, total.rank)


def _suits_winograd(each: Product, positions: int) -> bool:
    """Whether `schedule/winograd` does better. It rounds the input itself, once that is transformed."""
    if not isinstance(each.op, p.Conv) or not isinstance(each.w.value.op, p.Const):
        return False
    filters, channels = each.w.value.op.array.shape[:2]
    slides = [(x.size, x.stride, x.dilation, x.spread) for x in each.op.windows] == [(3, 1, 1, 1)] * 2
    return slides and channels % 4 == 0 and min(filters, channels) >= 32 and positions >= _MANY_POSITIONS


def _pairs(side: Side) -> Value:
    return recoded("pair", *side.parts(side.value, 2))


def _long_window(each: Product) -> int | None:
    """For a convolution with too few channels to pair, the axis whose taps can be paired instead."""
    if not isinstance(each.op, p.Conv) or estimate(each.x.value.shape[1]) >= 2 * _LEAST_WORDS:
        return None
    axis, x = max(enumerate(each.op.windows, 2), key=lambda item: (item[1].size, item[0]))
    is_plain = x.spread == 1 and nonnegative(x.before) and nonnegative(x.after)
    return axis if is_plain and (x.size + 1) // 2 >= _LEAST_WORDS else None


def _in_pairs_of_taps(each: Product, axis: int) -> Value:
    """Each word of the input holds one position, and the one that lies half a window further on."""
    assert isinstance(each.op, p.Conv)
    windows, x, w = list(each.op.windows), each.x.value, each.w.value
    window = windows[axis - 2]
    half, extra = (window.size + 1) // 2, window.size % 2

    def padded(value: Value, before: Dim, after: Dim) -> Value:
        return ops.pad(value, [(before, after) if n == axis else (0, 0) for n in range(value.rank)])

    x, apart = padded(x, window.before + extra * window.dilation, window.after), half * window.dilation
    words = recoded("pair", *(ops.slice_axis(x, axis, start, x.shape[axis] - apart) for start in (0, apart)))
    windows[axis - 2] = p.Window(half, window.stride, window.dilation)
    weights = recoded("pair", *ops.split(padded(w, extra, 0), 2, axis))
    return replace(each, op=p.Conv(tuple(windows), 1)).over(PAIRS, words, weights)


def _with_narrow_weights(each: Product, operands: Operands) -> Value:
    x, w = each.x.value, each.w.value
    if operands.right != INT8:
        return each.over(operands, x, ops.cast(w, operands.right))
    levels, scale = _weight_levels(each)
    return each.over(operands, x, ops.cast(levels, INT8)) * scale


def _peaks(side: Side) -> Value:
    """The largest magnitude in each row, or NaN. Bits are ordered as magnitudes are, and compare faster."""
    bits = ops.max(recoded("bits", side.value) & 0x7FFFFFFF, side.summed, keepdims=True)
    return recoded("from_bits", ops.maximum(bits, int(_LEAST_PEAK)))


def _weight_levels(each: Product) -> tuple[Value, Value]:
    """The weights as whole numbers in -127..127, and the scale of each column of the result."""
    peaks = _peaks(each.w)
    levels = ops.elementwise("round", each.w.value * (127 / peaks))
    return ops.cast(levels, INT32), each.per_column(peaks / 127)


def _bytes(side: Side, levels: range, zero: int) -> tuple[Value, Value]:
    """The words, and the peak of each row, which takes the highest level."""
    peaks = _peaks(side)
    factors = (levels[-1] - zero) / peaks
    parts = [x * factors + (_WHOLE + zero - levels.start) for x in side.parts(side.value, 4)]
    words = byte_words([recoded("bits", x) for x in parts])
    return (words ^ int(np.uint32(0x80808080).view(INT32)) if levels.start else words), peaks


def _is_never_negative(x: Value, depth: int = 6) -> bool:
    if (number := as_scalar(x)) is not None:
        return bool(number >= 0)
    inputs = (_is_never_negative(operand, depth - 1) for operand in x.inputs)
    match x.op if depth else None:
        case p.Elementwise("abs" | "exp" | "sigmoid" | "sqrt"):
            return True
        case p.Elementwise("max"):
            return any(inputs)
        case p.Elementwise("min" | "add" | "mul") | p.View() | p.Concat() | p.Pad():
            return all(inputs)
        case p.Reduce("add" | "max") | p.ReduceWindow("add" | "max"):
            return all(inputs)
    return False


def _is_bfloat16(side: Side) -> bool:
    match behind(side.value, p.View):
        case Value(p.Const(array)):
            return not (array.view(INT32) & 0xFFFF).any()
        case Value(p.Cast(), [x]):
            return x.dtype == BFLOAT16
    return False


def bears(weights: Side, dtype: np.dtype) -> bool:
    """Whether rounding costs the weights, and what is computed with them, no more than it usually does."""
    if not isinstance(weights.value.op, p.Const):
        return dtype != FLOAT16  # they may be out of its range
    array = weights.value.op.array
    peaks = np.abs(array).max(weights.summed)
    limits = ml_dtypes.finfo(BFLOAT16 if dtype == INT8 else dtype)
    if not ((peaks == 0) | ((peaks >= float(limits.smallest_normal)) & (peaks <= float(limits.max)))).all():
        return False
    filters = array.transpose(*weights.kept, *weights.summed).reshape(peaks.size, -1)
    filters = filters[:: max(peaks.size // 16, 1)].astype(np.float64)
    return not _are_waves(filters) and not (dtype == INT8 and _are_bands(filters))


def _are_waves(filters: np.ndarray) -> bool:
    """Whether they each pick one frequency, as in an STFT. Rounding a loud one would drown the rest."""
    power = np.sort(np.abs(np.fft.rfft(filters)[:, 1:]) ** 2)
    return filters.shape[1] >= 32 and bool(power[:, -4:].sum() > 0.9 * power.sum())


def _are_bands(filters: np.ndarray) -> bool:
    """Whether each averages a few inputs, as mel filters do. Quiet bands would share a loud one's scale."""
    return bool((filters >= 0).all() and (filters == 0).mean() > 0.5)
