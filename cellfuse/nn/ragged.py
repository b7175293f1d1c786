"""Between rows that are packed step after step, and `[steps, rows, features]` with padding."""

from __future__ import annotations

from cellfuse.ir import ops, scope
from cellfuse.ir.graph import INT64, Value
from cellfuse.ir.primitives import require
from cellfuse.ir.symbolic import Dim


class Ragged:
    """`counts` are the rows of each step, `total` in all. `zero` carries the checks on them."""

    def __init__(self, counts: Value, total: Dim, rows: Dim) -> None:
        (steps,), self.total = counts.shape, total
        self.shape = steps, rows
        require((total == 0) == (rows == 0), f"xs has {total} rows in all, and hx is for {rows} at a time")
        growth = ops.max(counts - ops.gather(counts, [ops.maximum(ops.iota(steps) - 1, 0)]))
        growth = ops.bounded(
            growth,
            0,
            0,
            "the growth of the batch from one step of xs to the next",
            "sort the sequences longest first",
        )
        first = ops.bounded(
            ops.index_axis(counts, 0, 0),
            rows,
            rows,
            "the batch size of xs[0]",
            "give hx a row for each sequence",
        )
        self.zero = growth + (first - rows)
        self.lengths: Value | None = None
        if rows == 0 or (rows == 1 and scope.equal(total, steps)):
            return
        self.lengths = ops.sum(ops.cast(ops.unsqueeze(counts, 1) > ops.iota(rows), INT64), 0)
        self.starts = ops.cumulative("add", counts, 0, exclusive=True)

    def padded(self, x: Value) -> Value:
        """The padding repeats other rows."""
        if self.lengths is None:
            return ops.reshape(x, (*self.shape, x.shape[1]))
        return ops.gather(
            x, [ops.minimum(ops.unsqueeze(self.starts, 1) + ops.iota(self.shape[1]), self.total - 1)]
        )

    def packed(self, y: Value) -> Value:
        if self.lengths is None:
            return ops.reshape(y, (self.total, y.shape[2]))
        steps, rows = self.shape
        beginnings = ops.scatter(
            ops.full([self.total + 1], 0, INT64), [self.starts], ops.full([steps], 1, INT64), 0, "add"
        )
        time = ops.cumulative("add", ops.slice_axis(beginnings, 0, 0, self.total), 0) - 1
        return ops.gather(
            y, [time, ops.minimum(ops.iota(self.total) - ops.gather(self.starts, [time]), rows - 1)]
        )
