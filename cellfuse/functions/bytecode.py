"""Reads from a function's bytecode which names it uses, and what it does with `getattr` and `type`."""

from __future__ import annotations

import dis
import re
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

from cellfuse.frontend.python.frames import instructions_of

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_COMPARISONS = ("IS_OP", "COMPARE_OP", "CONTAINS_OP")
_CONTAINERS = {"list", "tuple", "dict"}
# Two or three arguments of which the second is a string, in the letters of `_letter`.
_CONSTANT_NAME = re.compile(r"va*(s)(?:2|[vs]a*3)")


@dataclass
class Names:
    """What one function uses, together with the functions that are defined inside it."""

    globals: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    getattr_of: set[str] = field(default_factory=set)  # the globals of which it gets a computed attribute
    imports: bool = False
    reads_any_attribute: bool = False
    asks_types: bool = False  # may compare type(x) with int or float
    compares_array_types: bool = False
    calls_any_class: bool = False  # may make an object with type(x)(...), other than a container


@lru_cache(1024)
def names_in(code: CodeType) -> Names:
    found, codes = Names(), [code]
    for each in codes:
        codes += [constant for constant in each.co_consts if isinstance(constant, CodeType)]
        constants = (x for c in each.co_consts for x in (c if isinstance(c, tuple | frozenset) else [c]))
        found.strings.update(x for x in constants if type(x) is str)
        instructions = list(instructions_of(each))
        for position, instruction in enumerate(instructions):
            name = instruction.argval
            if instruction.opname in _GLOBAL_LOADS:
                if name == "type":
                    _note_type(found, each, instructions[position:])
                if name not in ("getattr", "hasattr") or not _note_getattr(
                    found, instructions[position + 1 :]
                ):
                    found.globals.add(name)
            elif instruction.opname in _ATTRIBUTE_LOADS and not (name == each.co_name == "__init__"):
                found.attributes.add(name)
                found.calls_any_class |= name == "__class__" and each.co_name not in ("__eq__", "__repr__")
            found.reads_any_attribute |= instruction.opname == "MATCH_CLASS"
            found.imports |= instruction.opname == "IMPORT_NAME"
    return found


def _letter(instruction: dis.Instruction) -> str:
    """`s` for a string, `v` for another value, `a` for an attribute, and a digit for a call's arguments."""
    if instruction.opname in (*_GLOBAL_LOADS, "LOAD_FAST", "LOAD_DEREF", "LOAD_CONST"):
        return "s" if instruction.opname == "LOAD_CONST" and type(instruction.argval) is str else "v"
    return {"LOAD_ATTR": "a", "CALL": str(instruction.arg)[0]}.get(instruction.opname, "?")


def _note_getattr(found: Names, following: list[dis.Instruction]) -> bool:
    """Notes a call of `getattr` whose name is a constant or whose subject is a global. False for others."""
    letters = "".join(map(_letter, following[:12]))
    if match := _CONSTANT_NAME.match(letters):
        found.attributes.add(following[match.start(1)].argval)
    elif following[0].opname == "LOAD_GLOBAL" and (match := re.match(r"vva*(?:2|[vs]a*3)", letters)):
        found.getattr_of.add(following[0].argval)
    return bool(match)


def _note_type(found: Names, code: CodeType, instructions: list[dis.Instruction]) -> None:
    """Notes what the expression that begins with the name `type` does with the class."""
    ends = ("JUMP", "STORE", "RETURN", "RAISE", "POP_TOP")
    end = next(n for n, x in enumerate(instructions) if any(word in x.opname for word in ends))
    rest = instructions[:end]
    if instructions[end].opname == "RAISE_VARARGS":
        return
    names_array = any(x.argval in ("ndarray", "Tensor") for x in rest)
    found.compares_array_types |= names_array and any(x.opname in _COMPARISONS for x in rest)
    # The call of `type`, and then whatever uses its result, start where the name does in the source.
    starts = [x.positions and (x.positions.lineno, x.positions.col_offset) for x in rest]
    call, use = [*(n for n, start in enumerate(starts) if n and start == starts[0]), 0, 0][:2]
    usage = rest[use].opname if use and rest[call].opname == "CALL" else ""
    if usage.startswith("CALL"):  # a traced number's class refuses this itself, and its name too
        found.calls_any_class |= _CONTAINERS.isdisjoint(code.co_names)
        return
    operands = {x.argval for x in rest[call + 1 : use] if x.opname != "BUILD_TUPLE"}
    is_name = usage == "LOAD_ATTR" and rest[use].argval in ("__name__", "__qualname__")
    if not is_name and not (usage in _COMPARISONS and operands <= {*_CONTAINERS, "str"}):
        found.asks_types = found.calls_any_class = True
