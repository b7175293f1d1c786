"""Writes one LLVM function as text.

A pure instruction is written once, in the outermost open region that has its operands. That is all the
optimisation that explicit vector code needs, so LLVM only has to select instructions and registers.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from cellfuse.codegen.cpu.machine import Machine

# A pointer takes 64 bits in a table, even where it has only 32.
BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "ptr": 64, "float": 32, "double": 64}
_SUFFIXES = {"float": "f32", "double": "f64", "ptr": "p0"}
_ESCAPES = np.array([b"\\%02X" % byte for byte in range(256)])
_RARELY = ', !prof !{!"branch_weights", i32 1, i32 100000}'


def type_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def suffix(element: str, lanes: int) -> str:
    """A type as it is spelled in the name of an intrinsic."""
    return ("" if lanes == 1 else f"v{lanes}") + _SUFFIXES.get(element, element)


class Val:
    """An SSA value or a constant. Prints with its type. `depth` counts the regions around its definition."""

    __slots__ = ("depth", "element", "lanes", "name", "type")

    def __init__(self, name: str, element: str, lanes: int = 1, depth: int = 0) -> None:
        self.name, self.element, self.lanes, self.depth = name, element, lanes, depth
        self.type = type_of(element, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def is_constant(self) -> bool:
        return self.name[0] != "%"


Operand: TypeAlias = Val | float
NULL, _PASSED = Val("null", "ptr"), Val("%passed", "ptr")


def constant(number: float, element: str = "i64") -> Val:
    if element == "float":
        number = struct.unpack("f", struct.pack("f", number))[0]
    if element in ("float", "double"):
        return Val("0x" + struct.pack(">d", number).hex().upper(), element)
    if element == "i1":
        return Val("true" if number else "false", element)
    half = 1 << (BITS[element] - 1)
    return Val(str((int(number) + half) % (2 * half) - half), element)


def vector(numbers: Iterable[float | None], element: str) -> Val:
    """A constant vector. None leaves a lane undefined."""
    items = [f"{element} poison" if n is None else str(constant(n, element)) for n in numbers]
    return Val(f"<{', '.join(items)}>", element, len(items))


def byte_string(data: bytes) -> str:
    return f'[{len(data)} x i8] c"{_ESCAPES[np.frombuffer(data, np.uint8)].tobytes().decode()}"'


def zeros(element: str, lanes: int = 1) -> Val:
    return Val("zeroinitializer", element, lanes)


@dataclass
class Region:
    """The body of a loop or a branch. Assign to `values` what it carries out; afterwards read them there."""

    values: list[Val] = field(default_factory=list)
    index: Val = NULL
    again: Val | None = None  # whether a `repeat` goes round once more
    lines: list[str] = field(default_factory=list)
    known: dict[str, Val] = field(default_factory=dict)


class Function:
    def __init__(self, declarations: dict[str, str], machine: Machine | None = None) -> None:
        self.declarations = declarations  # shared by the module
        self.has_avx512 = machine is not None and machine.vector_bytes == 64
        self.is_wasm = machine is not None and machine.is_wasm
        self.regions = [Region()]
        self._count = 0
        self._passed_words = 0

    @property
    def depth(self) -> int:
        return len(self.regions) - 1

    def text(self, signature: str) -> str:
        passed = [f"  {_PASSED.name} = alloca i64, i64 {self._passed_words}"] * bool(self._passed_words)
        return f"define {signature} {{\n" + "\n".join([*passed, *self.regions[0].lines]) + "\n}\n"

    def _name(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    def line(self, text: str) -> None:
        self.regions[-1].lines.append("  " + text)

    def here(self, text: str, element: str, lanes: int = 1) -> Val:
        """An instruction that stays where it is written."""
        result = Val(self._name(), element, lanes, len(self.regions) - 1)
        self.regions[-1].lines.append(f"  {result.name} = {text}")
        return result

    def pure(self, text: str, element: str, lanes: int, *operands: Val) -> Val:
        depth = 0
        for x in operands:
            if x.depth > depth:
                depth = x.depth
        region = self.regions[depth]
        result = region.known.get(text)
        if result is None:
            result = region.known[text] = Val(self._name(), element, lanes, depth)
            region.lines.append(f"  {result.name} = {text}")
        return result

    # Values

    def splat(self, x: Val, lanes: int) -> Val:
        if x.lanes == lanes:
            return x
        if x.is_constant:
            return Val(f"splat ({x})", x.element, lanes)
        first = self.insert(Val("poison", x.element, lanes), x, 0)
        return self.pure(
            f"shufflevector {first}, {first.type} poison, {zeros('i32', lanes)}", x.element, lanes, x
        )

    def alike(self, *operands: Operand, lanes: int = 1) -> list[Val]:
        """Gives numbers the type of the values among them, and all the same number of lanes."""
        element = "i64"
        for x in operands:
            if isinstance(x, Val):
                element, lanes = x.element, max(lanes, x.lanes)
        values = [x if isinstance(x, Val) else constant(x, element) for x in operands]
        return [x if x.lanes == lanes else self.splat(x, lanes) for x in values]

    def op(self, opcode: str, left: Operand, right: Operand) -> Val:
        if type(left) is Val and type(right) is Val and left.lanes == right.lanes:
            a, b = left, right
        else:
            a, b = self.alike(left, right)
        element = "i1" if "cmp" in opcode else a.element
        return self.pure(f"{opcode} {a}, {b.name}", element, a.lanes, a, b)

    def select(self, condition: Val, if_true: Operand, if_false: Operand) -> Val:
        a, b = self.alike(if_true, if_false, lanes=condition.lanes)
        return self.pure(f"select {condition}, {a}, {b}", a.element, a.lanes, condition, a, b)

    def convert(self, opcode: str, x: Val, element: str) -> Val:
        return self.pure(f"{opcode} {x} to {type_of(element, x.lanes)}", element, x.lanes, x)

    def extract(self, x: Val, lane: Val | int) -> Val:
        if x.lanes == 1:
            return x
        at = lane if isinstance(lane, Val) else constant(lane)
        return self.pure(f"extractelement {x}, {at}", x.element, 1, x, at)

    def insert(self, into: Val, x: Val, lane: int) -> Val:
        return self.pure(f"insertelement {into}, {x}, i64 {lane}", x.element, into.lanes, into, x)

    def gathered(self, items: Sequence[Val], lanes: int) -> Val:
        """A vector that starts with these scalars, and has zeros after them."""
        if lanes == 1:
            return items[0]
        result = zeros(items[0].element, lanes)
        for lane, item in enumerate(items):
            result = self.insert(result, item, lane)
        return result

    def shuffle(self, a: Val, order: Sequence[int | None], b: Val | None = None) -> Val:
        b = b or zeros(a.element, a.lanes)
        return self.pure(f"shufflevector {a}, {b}, {vector(order, 'i32')}", a.element, len(order), a, b)

    def any_lane(self, condition: Val) -> Val:
        if condition.lanes == 1:
            return condition
        return self.call(f"llvm.vector.reduce.or.{suffix('i1', condition.lanes)}", "i1", condition, pure=True)

    def intrinsic(self, name: str, *operands: Operand) -> Val:
        """A pure LLVM intrinsic whose operands and result all have one type."""
        values = self.alike(*operands)
        element, lanes = values[0].element, values[0].lanes
        return self.call(f"llvm.{name}.{suffix(element, lanes)}", element, *values, lanes=lanes, pure=True)

    def call(self, name: str, element: str, *arguments: Val, lanes: int = 1, pure: bool = False) -> Val:
        """Calls a function of the process, of LLVM or of this module."""
        result = type_of(element, lanes)
        if name not in self.declarations:
            self.declarations[name] = f"declare {result} @{name}({', '.join(x.type for x in arguments)})"
        if pure:
            text = f"call {result} @{name}({', '.join(map(str, arguments))})"
            return self.pure(text, element, lanes, *arguments)
        return self.call_pointer(Val(f"@{name}", "ptr"), element, *arguments, lanes=lanes)

    def call_pointer(self, function: Val, element: str, *arguments: Val, lanes: int = 1) -> Val:
        text = f"call {type_of(element, lanes)} {function.name}({', '.join(map(str, arguments))})"
        if element == "void":
            self.line(text)
            return NULL
        return self.here(text, element, lanes)

    # Memory

    def stack(self, element: str, count: int = 1) -> Val:
        result = Val(self._name(), "ptr")
        self.regions[0].lines.insert(0, f"  {result.name} = alloca {element}, i64 {count}")
        return result

    def at(self, pointer: Val, offset: Val | int, element: str = "i64") -> Val:
        """A constant offset is added here, so that it folds into the access instead of taking a register."""
        if isinstance(offset, Val):
            text = f"getelementptr {element}, {pointer}, {offset}"
            return self.pure(text, "ptr", max(pointer.lanes, offset.lanes), pointer, offset)
        if offset == 0:
            return pointer
        return self.here(f"getelementptr {element}, {pointer}, i64 {offset}", "ptr", pointer.lanes)

    def load(self, pointer: Val, element: str, lanes: int = 1) -> Val:
        text = f"load {type_of(element, lanes)}, {pointer}, align {BITS[element] // 8}"
        return self.here(text, element, lanes)

    def store(self, x: Val, pointer: Val) -> None:
        self.line(f"store {x}, {pointer}, align {BITS[x.element] // 8}")

    def word(self, table: Val, position: Val | int, element: str = "i64") -> Val:
        """An entry of a table of 64-bit words."""
        return self.load(self.at(table, position), element)

    def table(self, words: Sequence[Val]) -> Val:
        """The words, on the stack."""
        return self._filled(self.stack("i64", len(words)), words)

    def passed(self, words: Sequence[Val]) -> Val:
        """A table for the next call. All share one in WebAssembly, whose stack is small and unguarded."""
        if not self.is_wasm:
            return self.table(words)
        self._passed_words = max(self._passed_words, len(words), 1)
        return self._filled(_PASSED, words)

    def _filled(self, table: Val, words: Sequence[Val]) -> Val:
        for position, word in enumerate(words):
            self.store(word, self.at(table, position))
        return table

    # Control

    def when(
        self, condition: Val, carried: Sequence[Val] = (), rare: bool = False
    ) -> AbstractContextManager[Region]:
        """If the body is `rare`, it is laid out of the way, and does itself any spilling that it needs."""
        return self._region(list(carried), condition, None, rare)

    def repeat(self, carried: Sequence[Val] = (), enter: Val | None = None) -> AbstractContextManager[Region]:
        """Runs the body, if `enter`, and again for as long as it sets `again` to true."""
        return self._region(list(carried), enter, self.depth + 1)

    @contextmanager
    def loop(
        self, start: Val | int, stop: Val | int, step: int = 1, carried: Sequence[Val] = ()
    ) -> Iterator[Region]:
        """`for index in range(start, stop, step)`."""
        certain = isinstance(start, int) and isinstance(stop, int) and start < stop
        enter = None if certain else self.op("icmp slt", start, stop)
        with self.repeat([*self.alike(start), *carried], enter) as region:
            region.index = region.values.pop(0)
            yield region
            following = self.here(f"add nsw {region.index}, {step}", "i64")
            region.values = [following, *region.values]
            region.again = self.op("icmp slt", following, stop)
        region.index = region.values.pop(0)

    @contextmanager
    def _region(
        self, initial: list[Val], enter: Val | None, loop_depth: int | None, rare: bool = False
    ) -> Iterator[Region]:
        label = self._name()[1:]
        inner = initial if loop_depth is None else [self._fresh(x, loop_depth) for x in initial]
        region = Region(list(inner))
        self.regions.append(region)
        yield region
        self.regions.pop()

        def phis(results: list[Val]) -> list[str]:
            return [
                f"  {x.name} = phi {x.type} [{first.name}, %{label}.in], [{last.name}, %{label}.last]"
                for x, first, last in zip(results, initial, region.values, strict=True)
            ]

        def jump(condition: Any, target: str) -> str:
            target = f"label %{label}.{target}"
            return f"  br {condition}, {target}, label %{label}.out" if condition else f"  br {target}"

        lines = self.regions[-1].lines
        lines += [jump(None, "in"), f"{label}.in:", jump(enter, "body") + _RARELY * rare, f"{label}.body:"]
        lines += [] if loop_depth is None else phis(inner)
        lines += [*region.lines, jump(None, "last"), f"{label}.last:"]
        lines += [jump(region.again, "out" if loop_depth is None else "body"), f"{label}.out:"]
        results = [self._fresh(x, self.depth) for x in initial]
        if enter:
            lines += phis(results)
        else:
            pairs = zip(results, region.values, strict=True)
            lines += [f"  {x.name} = phi {x.type} [{last.name}, %{label}.last]" for x, last in pairs]
        region.values = results

    def _fresh(self, like: Val, depth: int) -> Val:
        return Val(self._name(), like.element, like.lanes, depth)
