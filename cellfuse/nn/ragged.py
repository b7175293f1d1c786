"""Between rows that are joined step after step, and `[steps, rows, features]` with padding."""

from __future__ import annotations

from cellfuse.ir import ops, scope
from cellfuse.ir.graph import INT64, Value
from cellfuse.ir.primitives import require
from cellfuse.ir.symbolic import Dim


class Ragged:
    """`counts` are the rows of each step, `total` in all. `zero` carries the checks on them."""

    def __init__(self, counts: Value, total: Dim, rows: Dim, name: str = "xs") -> None:
        (steps,), self.total = counts.shape, total
        self.shape = steps, rows
        require(
            (total == 0) == (rows == 0), f"{name} has {total} rows in all, and hx is for {rows} at a time"
        )
        growth = ops.max(counts - ops.gather(counts, [ops.maximum(ops.iota(steps) - 1, 0)]))
        growth = ops.bounded(
            growth,
            0,
            0,
            f"the growth of the batch from one step of {name} to the next",
            "sort the sequences longest first",
        )
        first = ops.bounded(
            ops.index_axis(counts, 0, 0),
            rows,
            rows,
            f"the batch size of {name}[0]",
            "give hx a row for each sequence",
        )
        self.zero = growth + (first - rows)
        self.lengths: Value | None = None
        if rows == 0 or (rows == 1 and scope.equal(total, steps)):
            return
        self.lengths = ops.sum(ops.cast(ops.unsqueeze(counts, 1) > ops.iota(rows), INT64), 0)
        starts = ops.cumulative("add", counts, 0, exclusive=True)
        beginnings = ops.scatter(
            ops.full([total + 1], 0, INT64), [starts], ops.full([steps], 1, INT64), 0, "add"
        )
        time = ops.cumulative("add", ops.slice_axis(beginnings, 0, 0, total), 0) - 1
        # The step and the row of each joined row. Only counts that fail the checks give one place twice.
        self.places = [time, ops.minimum(ops.iota(total) - ops.gather(starts, [time]), rows - 1)]

    def padded(self, x: Value) -> Value:
        shape = (*self.shape, x.shape[1])
        if self.lengths is None:
            return ops.reshape(x, shape)
        return ops.scatter(ops.full(shape, 0, x.dtype), self.places, x, distinct=True)

    def joined(self, y: Value) -> Value:
        if self.lengths is None:
            return ops.reshape(y, (self.total, y.shape[2]))
        return ops.gather(y, self.places, distinct=True)
