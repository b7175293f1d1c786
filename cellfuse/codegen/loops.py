"""What can be learnt about a finished loop: whether its rows are independent, and which carries can be
updated in place."""

from __future__ import annotations

from dataclasses import replace

from cellfuse.codegen.kernels import Kernel, Loop, Step, stays_in_share, touched
from cellfuse.codegen.scalars import Substitution
from cellfuse.ir.symbolic import Dim, Var, leaves


def with_rows(loop: Loop, rows: Dim) -> Loop | None:
    """The loop with `row` set, if each kernel's first axis runs over rows that never meet."""
    row = Var("row", rows)
    if any(buffer.size % rows != 0 for buffer in loop.state):
        return None

    def by_row(step: Step) -> Kernel | None:
        if not isinstance(step, Kernel) or not step.axes or step.axes[0].extent != rows or step.serial:
            return None
        kernel = step.rewritten(Substitution({step.axes[0]: row.expr}), (row, *step.axes[1:]))
        state = [access for access in kernel.accesses() if access[0] in loop.state]
        return kernel if all(stays_in_share(*access, row) for access in state) else None

    kernels = [kernel for step in loop.setup + loop.body if (kernel := by_row(step))]
    if len(kernels) < len(loop.setup + loop.body):
        return None
    count = len(loop.setup)
    return replace(loop, row=row, setup=tuple(kernels[:count]), body=tuple(kernels[count:]))


def update_in_place(loop: Loop) -> Loop:
    """Gives one buffer to each carry whose element is read only by the point that replaces it."""
    if not all(isinstance(step, Kernel) for step in loop.body):
        return loop
    for current, following in loop.swaps:
        kernels = [step for step in loop.body if isinstance(step, Kernel)]
        users = [k for k in kernels if current in touched([k])[0] or following in touched([k])[1]]
        offsets = {x.offset for k in users for x in k.loads() if x.buffer is current}
        offsets |= {x.offset for k in users for x in k.stores if x.buffer is following}
        if len(users) == len(offsets) == 1 and leaves(offsets.pop()) >= set(users[0].axes):
            loop = replace(
                loop,
                body=tuple(
                    kernel.rewritten(Substitution({}, buffers={following: current})) for kernel in kernels
                ),
                state=tuple(buffer for buffer in loop.state if buffer is not following),
                swaps=tuple(pair for pair in loop.swaps if pair[0] is not current),
            )
    return loop
