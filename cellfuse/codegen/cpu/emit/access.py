"""Loads and stores of vectors, by the cheapest means that the lanes' addresses allow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from cellfuse.codegen.cpu.emit.builder import BITS, Val, constant, suffix, vector, zeros
from cellfuse.codegen.cpu.emit.indices import Affine, Indices, combined, fixed
from cellfuse.codegen.cpu.machine import CACHE_LINE, SHUFFLED_STRIDE, Machine

ZEROS_BYTES = 1 << 16
ZEROS = Val("@zeros", "ptr")  # a load whose mask fails reads here instead, so that it needs no branch


@dataclass(frozen=True)
class Access:
    """The memory that one vector or scalar is loaded from or stored to."""

    base: Val
    element: str
    offset: Affine
    conditions: tuple[Affine, ...]
    lanes: int
    count: int  # the lanes after these are padding
    has_slack: bool  # a vector's worth of memory after the buffer may be read


class Memory:
    def __init__(self, indices: Indices, machine: Machine) -> None:
        self.f, self.indices, self.machine = indices.f, indices, machine

    def load(self, access: Access) -> Val:
        ix = self.indices
        stride = ix.stride(access.offset)
        uniform = [c for c in access.conditions if c.lanes == 1]
        if stride is None or len(uniform) < len(access.conditions):
            return self._masked_load(access, stride)
        if not uniform:
            return self._plain_load(
                access, ix.address(access.base, access.offset.uniform, access.element), stride
            )
        valid = ix.holds(uniform)
        if not stride.terms and stride.constant >= 0:
            start = access.offset.uniform
            inner = Affine(tuple(term for term in start.terms if term[0].depth > valid.depth), 0)
            low, high = ix.bounds(inner)
            if (high - low + (stride.constant + 1) * access.lanes) * BITS[access.element] <= ZEROS_BYTES * 8:
                outer = Affine(start.terms[: len(start.terms) - len(inner.terms)], 0)
                real = ix.address(access.base, outer, access.element)
                real = self.f.at(real, constant(start.constant + low), access.element)
                chosen = ix.address(self.f.select(valid, real, ZEROS), inner.plus(-low), access.element)
                return self._plain_load(access, chosen, stride)
        with self.f.when(valid, [zeros(access.element, access.offset.lanes)]) as region:
            pointer = ix.address(access.base, access.offset.uniform, access.element)
            region.values = [self._plain_load(access, pointer, stride)]
        return region.values[0]

    def _plain_load(self, access: Access, pointer: Val, stride: Affine) -> Val:
        f, element, count, step = self.f, access.element, access.count, stride.constant
        if access.offset.lanes == 1:
            return f.load(pointer, element)
        if stride.terms or abs(step) > SHUFFLED_STRIDE or count == 1:
            items = [f.load(self._lane(pointer, stride, lane, element), element) for lane in range(count)]
            return f.gathered(items, access.lanes)
        first = min(0, step * (count - 1))
        lanes = access.lanes << (abs(step) - 1).bit_length()
        span = lanes if access.has_slack else abs(step) * (count - 1) + 1
        run = self.run(f.at(pointer, first, element), element, span, lanes)
        if step == 1:
            return run
        return f.shuffle(
            run, [lane * step - first if lane < count else lanes for lane in range(access.lanes)]
        )

    def _lane(self, pointer: Val, stride: Affine, lane: int, element: str) -> Val:
        return self.indices.address(pointer, combined((stride, lane)), element)

    def _in_pieces(self, count: int) -> bool:
        """Whether part of a vector is best moved in pieces of powers of two."""
        return count.bit_count() <= 2 or not self.machine.has_lane_masks

    def run(self, pointer: Val, element: str, count: int, lanes: int) -> Val:
        """Loads `count` consecutive elements into a vector, with zeros after them."""
        f = self.f
        if count == lanes:
            return f.load(pointer, element, lanes)
        if count == 1:
            return f.gathered([f.load(pointer, element)], lanes)
        if self._in_pieces(count):
            return f.shuffle(f.load(pointer, element, count), [min(lane, count) for lane in range(lanes)])
        return self._masked("load", pointer, element, vector([n < count for n in range(lanes)], "i1"))

    def _masked_load(self, access: Access, stride: Affine | None) -> Val:
        ix, mask = self.indices, self._mask(access)
        if stride == fixed(1):
            return self._masked(
                "load", ix.address(access.base, access.offset.uniform, access.element), access.element, mask
            )
        if stride == fixed(2) and self.machine.vector_bytes > 16:
            twice = range(2 * access.lanes)
            spread = self.f.shuffle(mask, [access.lanes if lane % 2 else lane // 2 for lane in twice])
            start = ix.address(access.base, access.offset.uniform, access.element)
            return self.f.shuffle(self._masked("load", start, access.element, spread), twice[::2])
        return self._masked("gather", self._pointers(access), access.element, mask)

    def _mask(self, access: Access) -> Val:
        ix = self.indices
        padding = [combined((ix.ramp(access.lanes), -1)).plus(access.count - 1)] * (
            access.count < access.lanes
        )
        return self.f.splat(ix.holds([*access.conditions, *padding]), access.lanes)

    def _pointers(self, access: Access) -> Val:
        ix, offset = self.indices, access.offset
        varying = Affine(tuple(term for term in offset.terms if term[0].lanes > 1), 0)
        steps = self.f.splat(ix.value(varying), access.lanes)
        if max(map(abs, ix.bounds(varying))) < 2**31:
            steps = self.f.convert("trunc", steps, "i32")
        first = ix.address(access.base, offset.uniform, access.element)
        return self.f.here(f"getelementptr {access.element}, {first}, {steps}", "ptr", access.lanes)

    def _masked(self, kind: str, pointer: Val, element: str, mask: Val, value: Val | None = None) -> Val:
        name = f"llvm.masked.{kind}.{suffix(element, mask.lanes)}.{suffix('ptr', pointer.lanes)}"
        operands = (pointer, constant(BITS[element] // 8, "i32"), mask)
        if value:
            return self.f.call(name, "void", value, *operands)
        return self.f.call(name, element, *operands, zeros(element, mask.lanes), lanes=mask.lanes)

    def prefetch(self, access: Access) -> None:
        """Asks for the cache lines of an access that is to come. Any address is harmless."""
        ix, stride = self.indices, self.indices.stride(access.offset)
        if stride is not None and not self.machine.is_wasm:
            start = ix.address(access.base, access.offset.uniform, access.element)
            apart = stride.terms or abs(stride.constant) * BITS[access.element] >= CACHE_LINE * 8
            for lane in range(access.count if apart else 1):
                pointer = self._lane(start, stride, lane, access.element)
                self.f.call("llvm.prefetch.p0", "void", pointer, *(constant(n, "i32") for n in (0, 3, 1)))

    def store(self, access: Access, value: Val) -> None:
        """Stores a value. The caller has already branched on the conditions that all lanes share."""
        f, ix, element, count = self.f, self.indices, access.element, access.count
        stride = ix.stride(access.offset)
        value = f.splat(value, access.lanes)
        if stride is None or (access.conditions and stride != fixed(1)):
            self._masked("scatter", self._pointers(access), element, self._mask(access), value)
            return
        pointer = ix.address(access.base, access.offset.uniform, element)
        if access.conditions:
            self._masked("store", pointer, element, self._mask(access), value)
        elif count > 1 and stride in (fixed(1), fixed(-1)):
            first = min(0, stride.constant * (count - 1))
            self.store_run(f.at(pointer, first, element), value, range(count)[:: stride.constant])
        elif count > 2 and stride == fixed(2) and self.machine.has_lane_masks:
            spread = f.shuffle(value, [lane // 2 for lane in range(2 * access.lanes)])
            used = [lane % 2 == 0 and lane < 2 * count for lane in range(spread.lanes)]
            self._masked("store", pointer, element, vector(used, "i1"), spread)
        else:
            for lane in range(count):
                f.store(f.extract(value, lane), self._lane(pointer, stride, lane, element))

    def store_run(self, pointer: Val, value: Val, order: Sequence[int]) -> None:
        """Stores these lanes one after another."""
        f, count = self.f, len(order)
        if order == range(value.lanes):
            f.store(value, pointer)
        elif self._in_pieces(count):
            f.store(f.shuffle(value, order), pointer)
        else:
            mask = vector([lane < count for lane in range(value.lanes)], "i1")
            padded = f.shuffle(value, [*order, *range(count, value.lanes)])
            self._masked("store", pointer, value.element, mask, padded)
