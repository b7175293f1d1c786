"""Makes indices and repeated values plain to see, before the rules look at a graph."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from cellfuse import limits
from cellfuse.ir import primitives as p
from cellfuse.ir.control import Scan
from cellfuse.ir.graph import Graph, Value
from cellfuse.ir.passes import arithmetic, indexing, loops, views
from cellfuse.ir.passes.rewriting import Replacement, Uses, rewrite, rule
from cellfuse.ir.scope import Guard
from cellfuse.ir.spacing import spacing_of
from cellfuse.ir.symbolic import nonnegative
from cellfuse.ir.transforms.along.framewise import is_framewise
from cellfuse.ir.transforms.along.lengths import Lengths, NotStreamableError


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

    @rule(Scan)
    def unroll_layers(value: Value, uses: Uses) -> Replacement:
        """A loop over layers that look across time is unrolled, since each layer needs its own history."""
        assert isinstance(value.op, Scan)
        steps, body = value.op.steps, value.op.body
        if not isinstance(steps, int) or not lengths.varies(body) or value.op.ragged:
            return None
        if steps > limits.MAX_UNROLLED_STEPS or steps * len(body.nodes) > limits.MAX_UNROLLED_NODES:
            return None
        with suppress(NotStreamableError):  # the copy of the node at fault will be named
            if is_framewise(value.node, lengths):
                return None
        return loops.unrolled(value.node, steps)

    return rewrite(
        unroll_layers,
        views.drop_gradient_scale,
        views.drop_idle_view,
        replace(views.merge_views, op_types=(p.Reshape, p.Broadcast, p.Transpose)),
        views.view_of_one_element,
        *indexing.RULES,
        check_once,
        *arithmetic.RULES,
    )(lengths.graph)
