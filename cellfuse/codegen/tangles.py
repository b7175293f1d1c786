"""Finds the views that must be copied: each reshape of a transpose multiplies a position's expression."""

from __future__ import annotations

from collections.abc import Iterable

from cellfuse.ir import primitives as p
from cellfuse.ir.graph import Node, Value
from cellfuse.ir.positions import any_position, is_tangled, source_position

_HARMLESS_RESHAPES = 2  # in one chain of views
_MAX_RESHAPES = 16  # so that following every chain back stays cheap


class Tangles:
    def __init__(self) -> None:
        self.copied: set[Value] = set()
        self._reshapes: dict[Value, int] = {}  # between each other view and the stored value behind it

    def sees_through(self, value: Value) -> bool:
        """Whether a read of `value` is index arithmetic on a read of its operand."""
        return isinstance(value.op, p.View) and value not in self.copied

    def add(self, nodes: Iterable[Node]) -> None:
        """Decides which of these nodes' views are copied. Operands must come before their users."""
        for node in nodes:
            if isinstance(node.op, p.View) and (view := node.outputs[0]).size != 0:
                is_reshape = isinstance(node.op, p.Reshape)
                count = self._reshapes.get(node.inputs[0], 0) + is_reshape
                if count > _MAX_RESHAPES or (
                    is_reshape and count > _HARMLESS_RESHAPES and self._tangles(view)
                ):
                    self.copied.add(view)
                else:
                    self._reshapes[view] = count

    def _tangles(self, value: Value) -> bool:
        at = any_position(value.shape)
        while self.sees_through(value) and not is_tangled(at):
            (value,), at = value.inputs, source_position(value, at)
        return is_tangled(at)
