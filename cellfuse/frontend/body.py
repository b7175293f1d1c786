"""An ONNX graph after parsing: checked, sorted, and with each node bound to its lowering."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np

from cellfuse.base.concurrency import cached_property
from cellfuse.errors import CellfuseError, ModelError
from cellfuse.ir.graph import ShapeError, TensorType, Value

if TYPE_CHECKING:
    from cellfuse.frontend.table import Lowering

REPAIR = "Fix: export the model again, with another exporter or opset if this one wrote it so."
GRADIENT_DOMAIN = "ai.onnx.preview.training"


@dataclass(frozen=True)
class TensorList:
    """An ONNX sequence. Each piece stacks some items on its first axis, so the length can be symbolic."""

    dtype: np.dtype
    pieces: tuple[Value, ...] = ()


Operand: TypeAlias = "Value | TensorList"
Expansion: TypeAlias = "Callable[[Sequence[Operand | None]], Body]"


class TypeRules(Protocol):
    """What the importer needs of an operator's ONNX schema."""

    output_variables: list[str]

    def bind_types(self, operands: Sequence[Operand | None]) -> dict[str, np.dtype]: ...


@dataclass(frozen=True, eq=False)
class Step:
    """A node. It has either a lowering, or an expansion that gives the function to inline."""

    op_type: str
    origin: str  # as in "GRU node '/encoder/gru'"
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    schema: TypeRules | None
    lowering: Lowering | None = None
    expansion: Expansion | None = None

    def widens(self, types: Mapping[str, np.dtype]) -> bool:
        """Whether to compute half precision in float32 and round the results, given the schema's types."""
        if self.lowering:
            return not self.lowering.keeps_halves
        has_body = any(isinstance(x, Body) for x in self.attributes.values())
        return self.schema is not None and types.keys() >= set(self.schema.output_variables) and not has_body

    @cached_property
    def uses(self) -> tuple[str, ...]:
        """The names that it reads, those in its subgraphs included."""
        captured = [name for x in self.attributes.values() if isinstance(x, Body) for name in x.free]
        if self.watches:
            captured += [self.attributes["y"], *self.watches, *self.attributes.get("zs", ())]
        return tuple(name for name in (*self.inputs, *captured) if name)

    @property
    def watches(self) -> Sequence[str]:
        """The names that a Gradient node differentiates by."""
        return self.attributes.get("xs", ()) if self.lowering and self.op_type == "Gradient" else ()


@dataclass(frozen=True, eq=False)
class Body:
    inputs: tuple[str, ...]
    initializers: Mapping[str, np.ndarray]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]
    free: Mapping[str, str]  # the names that it takes from outside, each with something that uses it
    declared: Mapping[str, TensorType]  # inputs and outputs as the file types them, with 0 for unknown sizes

    @cached_property
    def producers(self) -> dict[str, Step]:
        return {name: step for step in self.steps for name in step.outputs if name}

    @cached_property
    def watched(self) -> frozenset[str]:
        return frozenset(name for step in self.steps for name in step.watches)

    def needed(self, wanted: Iterable[str], given: Container[str] = ()) -> tuple[list[Step], set[str]]:
        """The steps that lead to these names from those `given`, and every name on the way."""
        names, steps = set(wanted) - {""}, []
        for step in reversed(self.steps):
            if any(name in names and name not in given for name in step.outputs):
                names.update(step.uses)
                steps.append(step)
        return steps[::-1], names


def still_read(steps: Sequence[Step], known: Container[str], wanted: Iterable[str]) -> list[str]:
    """The names whose elements are `wanted`, or are read by the steps whose outputs are not yet `known`."""
    pending = (step for step in steps if not all(name in known for name in step.outputs if name))
    return [*wanted, *(x for step in pending if step.op_type not in ("Shape", "Size") for x in step.uses)]


@contextmanager
def naming(origin: str) -> Iterator[None]:
    """Says in any error which node it is about, unless a node inside has said so already."""
    try:
        yield
    except (CellfuseError, ShapeError) as error:
        if not hasattr(error, "origin"):
            error.origin = origin  # type: ignore[union-attr]
            cause = str(error).removeprefix(f"{origin}: ")
            advice = f". {REPAIR}" if isinstance(error, ModelError) and "Fix:" not in cause else ""
            error.args = (f"{origin}: {cause}{advice}",)
        raise
