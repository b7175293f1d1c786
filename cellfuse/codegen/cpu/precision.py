"""Rounds the operands of products to a narrower type, where that is permitted and pays."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from cellfuse.codegen.cpu.machine import Machine
from cellfuse.codegen.cpu.words import Product, Side, byte_words, bytes_for, recoded
from cellfuse.ir import ops
from cellfuse.ir import primitives as p
from cellfuse.ir.control import Scan
from cellfuse.ir.folding import apply, as_scalar
from cellfuse.ir.graph import BFLOAT16, FLOAT32, INT32, Graph, Node, Value, behind
from cellfuse.ir.narrow import INT8, PAIRS, WEIGHTS_ALONE
from cellfuse.ir.passes.loops import Loop
from cellfuse.ir.passes.rewriting import Image, replace_nodes, rewrite
from cellfuse.ir.scope import estimate

_LEAST_WORK = 1 << 13  # multiply-adds of all the products of one input, below which a layer is tiny
_LEAST_WORDS = 4  # along the axis that words are made of
_LEAST_USES = {"bfloat16": 16, "int8": 32}  # of a number that is rounded at run time, to pay for that
_FEW_ROWS = 2  # up to which a product waits for its weights
_LEAST_PEAK = np.float32(1e-30).view(INT32)  # whose reciprocal, times 255, is finite
_WHOLE = 2.0**23  # added to a number from 0 up, this rounds it and leaves it in the lowest bits


@dataclass(frozen=True)
class Narrowing:
    """The pass. Without a precision, it takes only products whose operands are bfloat16 already."""

    machine: Machine
    precision: str | None

    def __call__(self, graph: Graph, steady: Collection[Value] = (), repeats: int = 1) -> Graph:
        """`steady` are the values that stay the same while the graph runs `repeats` times."""
        products, work = {}, Counter[Value]()
        for node in graph.nodes:
            if isinstance(node.op, p.Dot | p.Conv) and node.outputs[0].dtype == FLOAT32:
                left, right = (isinstance(x.op, p.Const) + (x in steady) for x in node.inputs)
                if each := Product.of(node.outputs[0], left > right):
                    products[node] = left > right
                    work[each.x.value] += estimate(each.result.size) * each.depth

        def narrowed(node: Node, image: Image) -> Mapping[Value, Value] | None:
            if isinstance(node.op, Scan):
                return self._in_loop(node, image)
            if node not in products:
                return None
            swapped = products[node]
            w, x = node.inputs if swapped else node.inputs[::-1]
            each = Product.of(apply(node.op, list(map(image, node.inputs)))[0], swapped)
            result = self._narrowed(each, work[x], repeats if w in steady else 1) if each else None
            return {node.outputs[0]: result} if result else None

        changed = replace_nodes(graph, narrowed)
        return graph if changed is graph else rewrite()(changed)  # products of one input share its words

    def _in_loop(self, node: Node, image: Image) -> Mapping[Value, Value] | None:
        """Weights that are inputs are rounded once, in front of the loop."""
        loop = Loop(node)
        body = self(loop.op.body, loop.invariants(), estimate(loop.op.steps)) if loop.consts else loop.op.body
        if body is loop.op.body:
            return None
        carries, ys = Loop(Node(loop.op.with_bodies([body]), list(map(image, node.inputs)))).rebuilt()
        return dict(zip(node.outputs, [*carries.values(), *ys], strict=True))

    def _narrowed(self, each: Product, work: int, repeats: int) -> Value | None:
        precision = self.precision or ("bfloat16" if _is_bfloat16(each.x) and _is_bfloat16(each.w) else None)
        if precision is None or work < _LEAST_WORK:
            return None
        x, w = each.x.value, each.w.value
        rows, is_known = estimate(each.result.size) // max(each.w.rows, 1), isinstance(w.op, p.Const)
        uses = min(work // max(estimate(x.size), 1), work if is_known else rows * repeats)
        both = self._multiplies(each, precision) and uses >= _LEAST_USES[precision]
        waits = rows <= _FEW_ROWS and work // max(rows, 1) * FLOAT32.itemsize > self.machine.l1_bytes
        alone = waits and (is_known or repeats >= min(_LEAST_USES.values())) and self._widens(precision)
        if not (both or alone) or (self.precision and not _bears(each.w, precision)):
            return None
        if not both:
            return _with_narrow_weights(each, precision) if self.precision else None
        if precision == "int8":
            return _in_bytes(each, self.machine.byte_levels)
        return each.over(PAIRS, *(recoded("pair", *side.parts(side.value, 2)) for side in (each.x, each.w)))

    def _multiplies(self, each: Product, precision: str) -> bool:
        """Whether the processor has an instruction for both operands, and they fill enough words."""
        length = estimate(each.x.value.shape[each.x.summed[0]])
        if precision == "int8":
            return bool(self.machine.byte_levels) and each.takes_bytes and length >= 4 * _LEAST_WORDS
        return precision == "bfloat16" and self.machine.multiplies_pairs and length >= 2 * _LEAST_WORDS

    def _widens(self, precision: str) -> bool:
        return precision != "float16" or self.machine.widens_float16


def _with_narrow_weights(each: Product, precision: str) -> Value:
    operands, x, w = WEIGHTS_ALONE[precision], each.x.value, each.w.value
    if precision != "int8":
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


def _in_bytes(each: Product, levels: range) -> Value:
    """Each row of the input spans the levels, from its peak down to zero or to minus its peak."""
    zero = 0 if _is_never_negative(each.x.value) else (levels.start + levels.stop) // 2
    top, peaks = levels[-1] - zero, _peaks(each.x)
    factors = top / peaks
    parts = [x * factors + (_WHOLE + zero - levels.start) for x in each.x.parts(each.x.value, 4)]
    words = byte_words([recoded("bits", x) for x in parts])
    if levels.start:
        words = words ^ int(np.uint32(0x80808080).view(INT32))
    weights, scale = _weight_levels(each)
    total = ops.cast(each.of_bytes(bytes_for(levels), words, zero, weights), FLOAT32)
    return total * (scale / top) * each.x.aligned(peaks, total.rank)


def _is_never_negative(x: Value, depth: int = 6) -> bool:
    if (number := as_scalar(x)) is not None:
        return bool(number >= 0)
    inputs = (_is_never_negative(operand, depth - 1) for operand in x.inputs)
    match x.op if depth else None:
        case p.Elementwise("abs" | "exp" | "sigmoid"):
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


def _bears(weights: Side, precision: str) -> bool:
    """Whether rounding costs the weights, and what is computed with them, no more than it usually does."""
    if not isinstance(weights.value.op, p.Const):
        return precision != "float16"  # they may be out of its range
    array = weights.value.op.array
    peaks = np.abs(array).max(weights.summed)
    limits = ml_dtypes.finfo(np.float16 if precision == "float16" else BFLOAT16)
    if not ((peaks == 0) | ((peaks >= float(limits.smallest_normal)) & (peaks <= float(limits.max)))).all():
        return False
    filters = array.transpose(*weights.kept, *weights.summed).reshape(peaks.size, -1)
    filters = filters[:: max(peaks.size // 16, 1)].astype(np.float64)
    return not _are_waves(filters) and not (precision == "int8" and _are_bands(filters))


def _are_waves(filters: np.ndarray) -> bool:
    """Whether they are a Fourier basis, with which the rounding of a loud frequency drowns the quiet ones."""
    power = np.sort(np.abs(np.fft.rfft(filters)) ** 2)
    return filters.shape[1] >= 32 and bool(power[:, -4:].sum() > 0.95 * power.sum())


def _are_bands(filters: np.ndarray) -> bool:
    """Whether each averages a few inputs, as mel filters do. Quiet bands would share a loud one's scale."""
    return bool((filters >= 0).all() and (filters == 0).mean() > 0.5)
