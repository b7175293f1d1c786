"""Looks at the user's code that is calling, where Python gives a stand-in no other way to answer truly."""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Hashable
from functools import lru_cache
from types import CodeType, FrameType, UnionType
from typing import Any

from cellfuse.base.tensor_info import is_torch

_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")


def is_users(frame: FrameType) -> bool:
    """Whether a frame runs code from outside cellfuse."""
    return not frame.f_globals.get("__name__", "").startswith("cellfuse.")


def user_caller() -> FrameType | None:
    """The frame that called the function that asks, unless it is cellfuse's own."""
    return frame if is_users(frame := sys._getframe(2)) else None


def user_site() -> Hashable:
    """Identifies the instruction that the innermost frame of the user's is running."""
    frame = sys._getframe(1)
    while frame.f_back and not is_users(frame):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno, frame.f_lasti


def named_objects(frame: FrameType) -> list[Any]:
    """The values of the dotted names in a frame's code, and the items of those that are small collections."""
    found: list[Any] = []
    variables = frame.f_locals
    for first, *attributes in _dotted_names(frame.f_code):
        item: Any = variables.get(first, frame.f_globals.get(first))
        for name in attributes:  # without running the user's properties
            is_dtype = name == "dtype" and is_torch(item)
            item = item.dtype if is_dtype else inspect.getattr_static(item, name, None)
        item = item.__args__ if type(item) is UnionType else item
        found += item if type(item) in (tuple, list, set, frozenset, dict) and len(item) < 64 else [item]
    return found


@lru_cache(256)
def _dotted_names(code: CodeType) -> set[tuple[str, ...]]:
    names: list[list[str]] = [[]]
    for instruction in dis.get_instructions(code):
        if instruction.opname.startswith(_VARIABLE_LOADS):
            loaded = instruction.argval  # newer Pythons load two variables at once
            names += [[name] for name in ([loaded] if isinstance(loaded, str) else loaded)]
        elif instruction.opname == "LOAD_ATTR" and names[-1]:
            names[-1].append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            names.append([])
    return set(map(tuple, filter(None, names)))


@lru_cache(256)
def has_instruction(code: CodeType, name: str) -> bool:
    return any(instruction.opname == name for instruction in dis.get_instructions(code))


def tests_bool_identity(code: CodeType) -> bool:
    """Whether the code may hold `is True` or `is False`."""
    return has_instruction(code, "IS_OP") and any(type(constant) is bool for constant in code.co_consts)
