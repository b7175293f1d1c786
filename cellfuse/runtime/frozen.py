"""Records with symbolic sizes as bytes. Only the version of cellfuse that wrote them reads them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from cellfuse.base.tensor_info import dtype_named
from cellfuse.ir.scope import Scope
from cellfuse.ir.symbolic import Binary, Expr, Symbol


def freeze(item: Any) -> bytes:
    """Takes numbers, text, sizes and small arrays, in any nest of sequences, dicts and dataclasses."""
    return json.dumps(_plain(item)).encode()


def thaw(data: bytes | memoryview, *records: type) -> Any:
    """The inverse of `freeze`, given the dataclasses that may occur. Symbols come back as new ones."""
    return _Reader(*records).read(json.loads(bytes(data)))


def joined(parts: Sequence[bytes | memoryview]) -> bytes:
    return b"".join(with_lengths(parts))


def with_lengths(parts: Sequence[bytes | memoryview]) -> list[bytes | memoryview]:
    """The pieces that `joined` consists of."""
    return [piece for part in parts for piece in (len(part).to_bytes(8), part)]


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
