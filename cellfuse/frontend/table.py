"""The operator table. A lowering is a function whose signature says how a node maps onto it.

Inputs arrive by position, with None for an omitted one, and attributes by name. So one parameter can
serve what is an attribute in old opsets and an input in new ones. Annotations ask for conversions:

- `Ints`, `Int`: an input's value, fixed for the variant. `Dims`, `Size`: the same as sizes, which may
  stay symbolic. `DType`: an ONNX type code as a dtype.
- `Literal[...]`: the valid values of an attribute.

A parameter named `outputs` receives the number of outputs, one named `prober` the import's `Prober`, and
one named `graph` the graph that the node stands in.

Operators that share attributes take them as `**attributes`. They are the keyword-only parameters of the
function that the entry `passes_to`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args, get_origin

import numpy as np

from cellfuse.base.concurrency import cached_property
from cellfuse.errors import ModelError
from cellfuse.frontend.probes import Prober
from cellfuse.ir.graph import Value
from cellfuse.ir.primitives import require
from cellfuse.ir.symbolic import Expr

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

MICROSOFT = "com.microsoft"  # the domain of onnxruntime's own operators
OWN_DOMAIN = "cellfuse"  # of the nodes that cellfuse itself adds to a model


@dataclass(frozen=True)
class FromInput:
    convert: Callable[[Prober, Value], Any]


class TypeCode:
    """Marks an attribute that the file gives as one of ONNX's type codes."""


def only(numbers: Sequence[T]) -> T:
    require(len(numbers) == 1, f"one number is expected where there are {len(numbers)}")
    return numbers[0]


Ints: TypeAlias = Annotated[Sequence[int], FromInput(Prober.ints)]
Dims: TypeAlias = Annotated[Sequence[int | Expr], FromInput(Prober.dims)]
Int: TypeAlias = Annotated[int, FromInput(lambda prober, value: only(prober.ints(value)))]
Size: TypeAlias = Annotated[int | Expr, FromInput(lambda prober, value: only(prober.dims(value)))]
DType: TypeAlias = Annotated[np.dtype, TypeCode()]
Flag: TypeAlias = Literal[0, 1]


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    since: int = 1
    keeps_halves: bool = False  # it only moves or casts. Any other sees float32 for float16 and bfloat16
    note: str = ""  # for the list of operators
    passes_to: Callable[..., Any] | None = None

    @cached_property
    def signature(self) -> inspect.Signature:
        own = inspect.signature(self.function).parameters.values()
        others = inspect.signature(self.passes_to).parameters.values() if self.passes_to else ()
        shared = [x for x in others if x.kind is x.KEYWORD_ONLY]
        return inspect.Signature([*(x for x in own if x.kind is not x.VAR_KEYWORD), *shared])

    @cached_property
    def _hints(self) -> dict[str, Any]:
        """Each parameter's annotation, less any `| None`."""
        return {
            name: eval(text.removesuffix(" | None"), function.__globals__)
            for function in filter(None, [self.passes_to, self.function])
            for name, text in inspect.get_annotations(function).items()
        }

    def conversion(self, name: str, kind: type[T]) -> T | None:
        return next(
            (x for x in getattr(self._hints.get(name), "__metadata__", ()) if isinstance(x, kind)), None
        )

    def choices(self, name: str) -> tuple[Any, ...] | None:
        hint = self._hints.get(name)
        return get_args(hint) if get_origin(hint) is Literal else None

    def require_inputs(self, names: Sequence[str]) -> None:
        """Checks what a schema would: that only those inputs are omitted which may be None."""
        parameters = list(self.signature.parameters.values())
        for position, name in enumerate(names):
            rest = (x for x in parameters[:position] if x.kind is x.VAR_POSITIONAL)
            parameter = next(rest, None) or parameters[position]
            is_cut_off = not any(names[position:]) and parameter.default is parameter.empty
            if not name and (is_cut_off or not parameter.annotation.endswith("None")):
                raise ModelError(f"its input {position} is missing")

    @cached_property
    def input_conversions(self) -> dict[int, FromInput]:
        """The conversion of each input that asks for one, by the input's position."""
        found = (self.conversion(name, FromInput) for name in self.signature.parameters)
        return {position: conversion for position, conversion in enumerate(found) if conversion}


TABLE: dict[tuple[str, str], list[Lowering]] = {}  # by domain and operator, newest first


def lowering(*op_types: str, domain: str = "", **fields: Any) -> Callable[[F], F]:
    """Registers a `Lowering` of these operators, from its opset until a later entry takes over."""

    def register(function: F) -> F:
        for op_type in op_types:
            entries = TABLE.setdefault((domain, op_type), [])
            entries.append(Lowering(function, **fields))
            entries.sort(key=lambda entry: -entry.since)
        return function

    return register


def find_lowering(domain: str, op_type: str, opset: int) -> Lowering | None:
    return next((entry for entry in TABLE.get((domain, op_type), ()) if entry.since <= opset), None)
