"""Makes indices and repeated values plain to see, before the rules look at a graph."""

from __future__ import annotations

from dataclasses import replace

from cellfuse.ir import primitives as p
from cellfuse.ir.graph import Graph, Value
from cellfuse.ir.passes import arithmetic, indexing, views
from cellfuse.ir.passes.rewriting import Replacement, Uses, rewrite, rule
from cellfuse.ir.scope import Guard
from cellfuse.ir.spacing import spacing_of
from cellfuse.ir.symbolic import nonnegative
from cellfuse.ir.transforms.along.lengths import Lengths


def tidied(lengths: Lengths) -> Graph:
    """Slices are not merged, since each tells the end that it counts from."""

    @rule(p.Bounded)
    def check_once(value: Value, uses: Uses) -> Replacement:
        """A range check of frames that rise evenly with time becomes a guard on the whole length."""
        assert isinstance(value.op, p.Bounded)
        (x,) = value.inputs
        spacing = spacing_of(x) if lengths.varies(value.op.high) and nonnegative(-value.op.low) else None
        if spacing is None or not all(map(nonnegative, (spacing.start, *spacing.steps))):
            return None
        lengths.guards.append(Guard(value.op.high - spacing.at(tuple(n - 1 for n in x.shape)), ">="))
        return x

    return rewrite(
        views.drop_gradient_scale,
        views.drop_idle_view,
        replace(views.merge_views, op_types=(p.Reshape, p.Broadcast, p.Transpose)),
        views.view_of_one_element,
        *indexing.RULES,
        check_once,
        *arithmetic.RULES,
    )(lengths.graph)
