"""What a function's code names, with that of the functions inside it."""

from __future__ import annotations

import dis
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_PLAIN_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CONST", "LOAD_GLOBAL")
_COMPARISONS = ("IS_OP", "COMPARE_OP", "CONTAINS_OP")


@dataclass
class Names:
    globals: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    getattr_of: set[str | None] = field(default_factory=set)  # its first argument, if that is a global
    imports: bool = False
    asks_types: bool = False  # calls `type`, other than to word an error
    compares_array_types: bool = False


@lru_cache(1024)
def names_in(code: CodeType) -> Names:
    found, codes = Names(), [code]
    for each in codes:
        codes += [constant for constant in each.co_consts if isinstance(constant, CodeType)]
        instructions = [
            x for x in dis.get_instructions(each) if x.opname not in ("EXTENDED_ARG", "PUSH_NULL")
        ]
        for position, instruction in enumerate(instructions):
            if instruction.opname in _GLOBAL_LOADS:
                found.globals.add(instruction.argval)
                if instruction.argval == "getattr":
                    found.getattr_of.add(_global_argument(instructions[position + 1 : position + 3]))
                elif instruction.argval == "type":
                    _note_type_call(found, instructions[position + 1 :])
            elif instruction.opname in _ATTRIBUTE_LOADS:
                found.attributes.add(instruction.argval)
            elif instruction.opname == "MATCH_CLASS":
                found.getattr_of.add(None)
            found.imports |= instruction.opname == "IMPORT_NAME"
    return found


def _global_argument(following: list[dis.Instruction]) -> str | None:
    is_alone = len(following) == 2 and following[1].opname.startswith(_PLAIN_LOADS)
    return following[0].argval if is_alone and following[0].opname == "LOAD_GLOBAL" else None


def _note_type_call(found: Names, following: list[dis.Instruction]) -> None:
    """Looks at the rest of the expression: up to the next jump, store, return or raise."""
    ends = ("JUMP", "STORE", "RETURN", "RAISE", "POP_TOP")
    end = next(n for n, x in enumerate(following) if any(word in x.opname for word in ends))
    rest = following[:end]
    found.asks_types |= following[end].opname != "RAISE_VARARGS"
    names_array = any(x.argval in ("ndarray", "Tensor") for x in rest if x.opcode in dis.hasname)
    found.compares_array_types |= names_array and any(x.opname in _COMPARISONS for x in rest)
