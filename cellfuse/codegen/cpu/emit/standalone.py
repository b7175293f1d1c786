"""A generated module as an object for C programs: its weights inside, and a few functions to call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from cellfuse.codegen.cpu.emit.builder import NULL, Function, Val, byte_string, constant
from cellfuse.codegen.cpu.emit.convention import FIRST_ARRAY, SLACK
from cellfuse.codegen.cpu.emit.module import generate
from cellfuse.codegen.cpu.emit.processor_check import ANY_X86, CHECK, processor_check
from cellfuse.codegen.cpu.machine import CACHE_LINE, Machine
from cellfuse.codegen.kernels import Program
from cellfuse.codegen.scalars import Buffer
from cellfuse.errors import InputError
from cellfuse.ir.symbolic import evaluate

NULL_POINTER, WRONG_PROCESSOR = -1, -2  # results. A positive one is the number of a failed check

_STATE, _WORKSPACE, _FIRST_STATE = (Val(name, "ptr") for name in ("%state", "%workspace", "@first_state"))


@dataclass(frozen=True)
class Carried:
    """The state that `NAME_step` keeps and the outputs that it gives, by their positions in `NAME_run`."""

    feeding: dict[int, int]  # each state input, with the output that continues it
    initial: dict[int, np.ndarray]  # by input
    shown: list[int]


@dataclass(frozen=True)
class Standalone:
    source: str
    workspace_bytes: int
    state_bytes: int


def standalone(
    program: Program, machine: Machine, name: str, label: bytes, carried: Carried | None = None
) -> Standalone:
    """The source of `NAME_run`, and for a stream that of `NAME_reset` and `NAME_step`.

    Every other name is internal, so that any number of models link together. `label` follows the weights.
    """
    module, weights = generate(program, machine)
    inputs, outputs = _arrays("input", program.inputs), _arrays("output", program.outputs)
    declarations, attributes = dict[str, str](), ANY_X86 if machine.is_x86 else "nounwind"
    check = processor_check(machine, declarations)
    parts = [
        module.source.replace("define void @run(", "define internal void @run(", 1),
        _kept_apart(declarations),
        check,
    ]
    functions = {"run": _run(Function(declarations), inputs, outputs, bool(check))}
    workspace_bytes = CACHE_LINE + _starts(inputs)[-1] + module.arena.layout({}).size + SLACK
    state_bytes = 0
    if carried:
        state_bytes = max(_starts([inputs[n] for n in carried.feeding])[-1], 1)  # C has no empty arrays
        workspace_bytes += CACHE_LINE + state_bytes
        first = b"".join(x.tobytes() + bytes(-x.nbytes % CACHE_LINE) for x in carried.initial.values())
        first = first.rstrip(b"\0")
        parts.append(f"{_FIRST_STATE.name} = internal constant {byte_string(first)}")
        functions["reset"] = _reset(Function(declarations), len(first), state_bytes)
        functions["step"] = _step(Function(declarations), name, inputs, outputs, carried)
    if machine.is_wasm:  # JavaScript cannot read the header
        for role, size in (("workspace", workspace_bytes), ("state", state_bytes)):
            functions[f"{role}_bytes"] = _giving(Function(declarations), size)
        for role, arrays in (("input", inputs), ("output", outputs)):
            functions[f"{role}_bytes"] = _giving_sizes(Function(declarations), arrays)
    for role, (f, result, parameters) in functions.items():
        exported = f' "wasm-export-name"="{name}_{role}"' * machine.is_wasm
        listed = ", ".join(map(str, parameters))
        parts.append(f.text(f"{result} @{name}_{role}({listed}) {attributes}{exported}"))
    if machine.pointer_bits == 32:
        _require_room(len(weights) + workspace_bytes + sum(x.size for x in (*inputs, *outputs)))
    parts += [text for text in declarations.values() if text not in module.source]
    # Windows walks every stack through unwind tables, and profilers and debuggers do so elsewhere.
    parts = [part.replace(" nounwind", " nounwind uwtable") for part in parts]
    parts.append(f"@weights = internal constant {byte_string(weights.tobytes() + label)}, align {CACHE_LINE}")
    return Standalone("\n".join(parts), workspace_bytes, state_bytes)


class _Array(NamedTuple):
    pointer: Val
    size: int  # in bytes
    alignment: int = 1


class _Entry(NamedTuple):
    """A function for the program to call."""

    body: Function
    result: str
    parameters: list[Val]


def _arrays(role: str, buffers: Sequence[Buffer]) -> list[_Array]:
    return [
        _Array(Val(f"%{role}{n}", "ptr"), evaluate(x.size, {}) * x.dtype.itemsize, x.dtype.itemsize)
        for n, x in enumerate(buffers)
    ]


def _starts(arrays: Sequence[_Array]) -> list[int]:
    """Where the arrays start if each takes whole cache lines, and last where they end."""
    return [0, *accumulate(x.size + -x.size % CACHE_LINE for x in arrays)]


def _run(f: Function, inputs: list[_Array], outputs: list[_Array], checks_processor: bool) -> _Entry:
    _refuse_null(f, [_Array(_WORKSPACE, 1), *inputs, *outputs])
    if checks_processor:
        suits = f.call_pointer(CHECK, "i1")
        _return_if(f, f.op("xor", suits, True), WRONG_PROCESSOR)
    start, spares, sources = _aligned(f, _WORKSPACE), _starts(inputs), []
    spans = f.table([word for x in outputs for word in (x.pointer, f.at(x.pointer, x.size, "i8"))])
    for x, spare in zip(inputs, spares, strict=False):
        numbers = map(constant, (x.size, x.alignment, len(outputs)))
        operands = x.pointer, f.at(start, spare, "i8"), spans, *numbers
        sources.append(f.call_pointer(Val("@kept_apart", "ptr"), "ptr", *operands))
    errors = f.table([constant(0), constant(0)])
    leading = [f.at(start, spares[-1], "i8"), Val("@weights", "ptr"), constant(1), errors]
    assert len(leading) == FIRST_ARRAY
    f.call_pointer(Val("@run", "ptr"), "void", f.table([*leading, *sources, *(x.pointer for x in outputs)]))
    f.line(f"ret {f.convert('trunc', f.word(errors, 0), 'i32')}")
    return _Entry(f, "i32", [_WORKSPACE, *(x.pointer for x in (*inputs, *outputs))])


def _reset(f: Function, given_bytes: int, state_bytes: int) -> _Entry:
    """The object holds the first state only up to its last byte that is not zero."""
    with f.when(f.op("icmp ne", _STATE, NULL)):
        _copy(f, _STATE, _FIRST_STATE, constant(given_bytes))
        rest = f.at(_STATE, given_bytes, "i8"), constant(0, "i8"), constant(state_bytes - given_bytes)
        f.call("llvm.memset.p0.i64", "void", *rest, constant(False, "i1"))
    f.line("ret void")
    return _Entry(f, "void", [_STATE])


def _step(f: Function, name: str, inputs: list[_Array], outputs: list[_Array], carried: Carried) -> _Entry:
    """The next state is made in the workspace, and replaces the old one only if all went well."""
    parameters = [x.pointer for n, x in enumerate(inputs) if n not in carried.feeding]
    parameters += [outputs[n].pointer for n in carried.shown]
    _refuse_null(f, [_Array(_STATE, 1), _Array(_WORKSPACE, 1)])
    start, offsets = _aligned(f, _WORKSPACE), _starts([inputs[n] for n in carried.feeding])
    sources, results = [x.pointer for x in inputs], [x.pointer for x in outputs]
    for (to, output), offset in zip(carried.feeding.items(), offsets, strict=False):
        sources[to] = f.at(_STATE, offset, "i8")
        if output not in carried.shown:
            results[output] = f.at(start, offset, "i8")
    scratch = f.at(start, offsets[-1], "i8")
    status = f.call_pointer(Val(f"@{name}_run", "ptr"), "i32", scratch, *sources, *results)
    with f.when(f.op("icmp eq", status, 0)):
        for to, output in carried.feeding.items():
            _copy(f, sources[to], results[output], constant(inputs[to].size))
    f.line(f"ret {status}")
    return _Entry(f, "i32", [_STATE, _WORKSPACE, *parameters])


def _giving(f: Function, number: int) -> _Entry:
    f.line(f"ret {constant(number, 'i32')}")
    return _Entry(f, "i32", [])


def _giving_sizes(f: Function, arrays: Sequence[_Array]) -> _Entry:
    position = Val("%position", "i32")
    for n, x in enumerate(arrays):
        _return_if(f, f.op("icmp eq", position, n), x.size)
    return _giving(f, 0)._replace(parameters=[position])


def _require_room(size: int) -> None:
    if size >= 2**31:
        raise InputError(
            f"the model's weights, workspace and arrays take {size:,} bytes, and an object with 32-bit "
            "pointers may take 2 GiB. Fix: pin smaller shapes, or export for x86_64 or aarch64."
        )


def _refuse_null(f: Function, arrays: Sequence[_Array]) -> None:
    for x in arrays:
        if x.size:
            _return_if(f, f.op("icmp eq", x.pointer, NULL), NULL_POINTER)


def _aligned(f: Function, pointer: Val) -> Val:
    return f.at(pointer, f.op("and", f.op("sub", 0, _address(f, pointer)), CACHE_LINE - 1), "i8")


def _copy(f: Function, to: Val, data: Val, size: Val) -> None:
    f.call("llvm.memcpy.p0.p0.i64", "void", to, data, size, constant(False, "i1"))


def _address(f: Function, pointer: Val) -> Val:
    return f.convert("ptrtoint", pointer, "i64")


def _return_if(f: Function, condition: Val, result: int) -> None:
    with f.when(condition):
        f.line(f"ret i32 {result}")


def _kept_apart(declarations: dict[str, str]) -> str:
    """The input, or a copy if it is misaligned or an output overlaps it, as an old state and the new may."""
    f = Function(declarations)
    data, spare, spans = (Val(name, "ptr") for name in ("%data", "%spare", "%spans"))
    size, alignment, count = (Val(name, "i64") for name in ("%size", "%alignment", "%count"))

    def copy_if(condition: Val) -> None:
        with f.when(condition):
            _copy(f, spare, data, size)
            f.line(f"ret {spare}")

    copy_if(f.op("icmp ne", f.op("and", _address(f, data), f.op("sub", alignment, 1)), 0))
    with f.loop(0, f.op("mul", count, 2), 2) as each:
        start, end = (f.word(spans, f.op("add", each.index, n), "ptr") for n in (0, 1))
        copy_if(f.op("and", f.op("icmp ult", data, end), f.op("icmp ult", start, f.at(data, size, "i8"))))
    f.line(f"ret {data}")
    return f.text(
        f"internal ptr @kept_apart({data}, {spare}, {spans}, {size}, {alignment}, {count}) nounwind"
    )
