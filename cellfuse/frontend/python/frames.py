"""Looks at the user's code that is calling, where Python gives a stand-in no other way to answer truly."""

from __future__ import annotations

import dis
import inspect
import re
import sys
from collections.abc import Hashable, Iterator
from functools import lru_cache
from types import CodeType, FrameType, UnionType
from typing import Any

from cellfuse.base.tensor_info import is_torch

_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")
_COMMON_CONSTANTS = {repr(x): x for x in (True, False, None, "", -1)}


def instructions_of(code: CodeType) -> Iterator[dis.Instruction]:
    """The instructions, with the plain loads of Python 3.11 in place of the many forms of later versions."""
    for x in dis.get_instructions(code):
        if x.opname.startswith("LOAD_FAST") or x.opname == "STORE_FAST_LOAD_FAST":
            names = [x.argval] if isinstance(x.argval, str) else x.argval
            for step, name in zip(re.findall("(?:LOAD|STORE)_FAST", x.opname), names, strict=True):
                yield x._replace(opname=step, argval=name)
        elif x.opname == "LOAD_COMMON_CONSTANT" and x.argrepr in _COMMON_CONSTANTS:
            yield x._replace(opname="LOAD_CONST", argval=_COMMON_CONSTANTS[x.argrepr])
        elif x.opname not in ("EXTENDED_ARG", "PUSH_NULL", "PRECALL"):
            yield x._replace(opname="LOAD_CONST") if x.opname == "LOAD_SMALL_INT" else x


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
    for instruction in instructions_of(code):
        if instruction.opname in _VARIABLE_LOADS:
            names.append([instruction.argval])
        elif instruction.opname == "LOAD_ATTR" and names[-1]:
            names[-1].append(instruction.argval)
        else:
            names.append([])
    return set(map(tuple, filter(None, names)))


@lru_cache(256)
def has_instruction(code: CodeType, name: str) -> bool:
    return any(instruction.opname == name for instruction in dis.get_instructions(code))


@lru_cache(256)
def tests_bool_identity(code: CodeType) -> bool:
    """Whether the code may hold `is True` or `is False`."""
    constants = (x.argval for x in instructions_of(code) if x.opname == "LOAD_CONST")
    return has_instruction(code, "IS_OP") and bool in map(type, constants)
