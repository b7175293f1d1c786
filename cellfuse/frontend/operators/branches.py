"""If."""

from __future__ import annotations

from cellfuse.errors import ModelError
from cellfuse.frontend.body import Operand
from cellfuse.frontend.importer import Subgraph
from cellfuse.frontend.operators.pointwise import as_one_number
from cellfuse.frontend.probes import Prober
from cellfuse.frontend.table import lowering
from cellfuse.ir import closure
from cellfuse.ir.graph import ShapeError, Value
from cellfuse.ir.scope import VaryingError


def tensors(operands: list[Operand]) -> list[Value]:
    """The IR's branches and loops pass tensors only."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    if len(values) < len(operands):
        raise VaryingError
    return values


@lowering("If", keeps_halves=True, note="on sizes or small integer inputs, only the branch taken is compiled")
def branch(
    condition: Value, *, then_branch: Subgraph, else_branch: Subgraph, outputs: int, prober: Prober
) -> list[Operand]:
    if not len(then_branch.body.outputs) == len(else_branch.body.outputs) == outputs:
        raise ModelError(f"each branch must have its {outputs} outputs")
    condition = as_one_number(condition, "the condition")
    if not prober.is_switch(condition):
        restore, was_in_branch = prober.checkpoint(), prober.in_branch
        prober.in_branch = True
        try:
            return [
                *closure.cond(condition, lambda: tensors(then_branch([])), lambda: tensors(else_branch([])))
            ]
        except (ShapeError, VaryingError):
            restore()  # the branches differ in shape, or one cannot take these sizes
        finally:
            prober.in_branch = was_in_branch
    (taken,) = prober.ints(condition)
    return (then_branch if taken else else_branch)([])
