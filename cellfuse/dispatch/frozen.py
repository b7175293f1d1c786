"""A CPU variant as bytes, for the disk cache and saved models. Only the code that wrote them reads them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from cellfuse.base.tensor_info import dtype_named
from cellfuse.codegen.arena import Arena, Block
from cellfuse.dispatch.patterns import Free, Pattern, fit
from cellfuse.ir.scope import Guard, Scope
from cellfuse.ir.symbolic import Binary, Expr, Symbol
from cellfuse.runtime.executable import Executable


@dataclass(frozen=True)
class Conditions:
    """The calls that a variant serves, as plain data."""

    pattern: Pattern
    symbols: Sequence[tuple[Free, Symbol]]
    guards: Sequence[Guard]
    values: Mapping[str, np.ndarray]  # of the inputs that it was made for
    computed: Sequence[tuple[Symbol, int]]  # from those values
    dtypes: Sequence[str]

    def sizes(self, arrays: Mapping[str, Any], values: Mapping[str, np.ndarray]) -> dict[Symbol, int] | None:
        """Every symbol's value in a call, or None if the variant does not apply."""
        sizes = fit(self.pattern, dict(self.symbols), arrays)
        if sizes is None or any(values[name].tobytes() != x.tobytes() for name, x in self.values.items()):
            return None
        sizes.update(self.computed)
        return sizes if all(guard.holds(sizes) for guard in self.guards) else None


def freeze(conditions: Conditions, executable: Executable) -> bytes:
    from cellfuse.runtime.cpu.native import NativeExecutable

    assert isinstance(executable, NativeExecutable)
    header = json.dumps(_plain((conditions, executable.outline))).encode()
    return joined([header, executable.code, executable.constants.data])


def thaw(data: bytes | memoryview) -> tuple[Conditions, Executable]:
    """Loads machine code into the process, so the bytes must be known to be ours."""
    from cellfuse.runtime.cpu.native import NativeExecutable, Outline

    header, code, constants = split(data)
    conditions, outline = _Reader(Arena, Block, Conditions, Free, Guard, Outline).read(
        json.loads(bytes(header))
    )
    return conditions, NativeExecutable(bytes(code), constants, outline)


def joined(parts: Sequence[bytes | memoryview]) -> bytes:
    return b"".join(piece for part in parts for piece in (len(part).to_bytes(8), part))


def split(data: bytes | memoryview) -> list[memoryview]:
    """The inverse of `joined`, without copying."""
    parts, rest = [], memoryview(data)
    while rest:
        end = 8 + int.from_bytes(rest[:8])
        parts.append(rest[8:end])
        rest = rest[end:]
    return parts


def _plain(item: Any) -> Any:
    """What is no number or text becomes a list: its kind, then its parts."""
    parts: Sequence[Any]
    match item:
        case None | int() | str():
            return item
        case np.integer():
            return int(item)
        case tuple() | list():
            kind, parts = "tuple", item
        case dict():
            kind, parts = "dict", list(item.items())
        case np.ndarray():
            kind, parts = "array", (item.tobytes().hex(), item.dtype.name, item.shape)
        case Expr():
            kind, parts = "Expr", item.terms
        case Binary():
            kind, parts = "Binary", (item.function, item.left, item.right)
        case Symbol():
            kind, parts = "Symbol", (item.key, item.name, item.low, item.high)
        case _:
            kind, parts = type(item).__name__, [getattr(item, field.name) for field in fields(item)]
    return [kind, *map(_plain, parts)]


class _Reader:
    def __init__(self, *records: type) -> None:
        self.records = {record.__name__: record for record in records}
        self.scope, self.symbols = Scope(), dict[str, Symbol]()

    def read(self, item: Any) -> Any:
        if not isinstance(item, list):
            return item
        kind, parts = item[0], tuple(map(self.read, item[1:]))
        match kind:
            case "tuple":
                return parts
            case "dict":
                return dict(parts)
            case "array":
                return np.frombuffer(bytes.fromhex(parts[0]), dtype_named(parts[1])).reshape(parts[2])
            case "Expr":
                return Expr(parts)
            case "Binary":
                return Binary(*parts)
            case "Symbol":
                if parts[0] not in self.symbols:
                    self.symbols[parts[0]] = Symbol(parts[1], self.scope, *parts[2:])
                return self.symbols[parts[0]]
        return self.records[kind](*parts)
