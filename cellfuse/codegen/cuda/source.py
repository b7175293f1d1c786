"""CUDA modules and functions as text, and how a kernel finds its buffers.

Every kernel takes one `Frame` by value. Temporaries lie in the arena and constants in one block, at offsets
that are compiled in or, where they follow from the sizes, come in the frame. A captured graph freezes its
arguments, so the caller's inputs and outputs are found through a table at the head of the arena, after the
two error words.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from cellfuse.base.concurrency import cached_property
from cellfuse.codegen.cuda.prelude import prelude_for
from cellfuse.codegen.kernels import Loop, Program
from cellfuse.codegen.scalars import Buffer
from cellfuse.ir import symbolic
from cellfuse.ir.graph import HALVES
from cellfuse.ir.scope import Scope
from cellfuse.ir.symbolic import Atom, Binary, Dim, Symbol, ceildiv

ALIGNMENT = 256
ERROR_BYTES = 16
MAX_PARAMETER_BYTES = 32764  # of one kernel
ENTRY_POINTERS = 256  # that one launch of the entry kernel writes to the table
POINTER = np.dtype(np.uintp)
NO_CAP = symbolic.MAX_SIZE
CAP = Scope().symbol("cap")  # a limit on a loop's steps, lowered only while schedules are being tried

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}


def c_type(dtype: np.dtype) -> str:
    if dtype in HALVES:
        return "unsigned short"  # only the bits are handled
    if dtype.kind in "iu":
        sign = "unsigned " if dtype.kind == "u" else "signed " if dtype.itemsize == 1 else ""
        return sign + _INTEGERS[dtype.itemsize]
    return {"bool": "bool", "float32": "float", "float64": "double"}[dtype.name]


def aligned(size: Dim) -> Dim:
    return ceildiv(size, ALIGNMENT) * ALIGNMENT


def _struct(name: str, fields: np.dtype) -> str:
    """The C declaration of a structured dtype: the host builds arguments with the same dtype."""
    members = []
    for field in fields.names or ():
        base, shape = fields[field].subdtype or (fields[field], ())
        members.append(f"{'char*' if base == POINTER else c_type(base)} {field}{list(shape) or ''};")
    return f"struct {name} {{ {' '.join(members)} }};"


class Addresses:
    """Where the buffers of one program lie."""

    def __init__(self, program: Program, constants: Sequence[Buffer], arena: Mapping[Buffer, Dim]) -> None:
        self.symbols = {symbol: f"n{n}" for n, symbol in enumerate(program.symbols)}
        self.table = {buffer: n for n, buffer in enumerate(program.inputs + program.outputs)}
        self.entry_pointers = min(max(len(self.table), 1), ENTRY_POINTERS)
        slots = ceildiv(len(self.table), self.entry_pointers) * self.entry_pointers
        self.header_bytes = aligned(ERROR_BYTES + POINTER.itemsize * slots)
        self.arena = {buffer: self.header_bytes + offset for buffer, offset in arena.items()}
        self.constants: dict[Buffer, Dim] = {}
        self.constant_bytes: Dim = 0
        for buffer in constants:
            self.constants[buffer] = self.constant_bytes
            self.constant_bytes += aligned(buffer.size * buffer.dtype.itemsize)
        self.entry = np.dtype(
            [("arena", POINTER), ("slots", POINTER), ("table", POINTER, (self.entry_pointers,))]
        )

    def entries(self, arena: int, pointers: list[int]) -> list[np.ndarray]:
        """The arguments of the launches that write these pointers to the table. Most programs need one."""
        count, slots = self.entry_pointers, arena + ERROR_BYTES
        if len(pointers) == count:
            return [np.array([(arena, slots, pointers)], self.entry)]
        padded = pointers + [0] * count
        return [
            np.array([(arena, slots + POINTER.itemsize * first, padded[first : first + count])], self.entry)
            for first in range(0, max(len(pointers), 1), count)
        ]


@dataclass(frozen=True, eq=False)
class Launch:
    """One kernel of a module, and the grid to run it on."""

    module: Module
    name: str
    blocks: Dim
    threads: int
    shared_bytes: int = 0
    lanes: int = 1  # the grid's second axis: loops that run side by side
    cluster: int = 1  # blocks in a cluster
    cooperative: bool = False  # its blocks wait for each other, so all must be resident
    offsets: tuple[Dim, ...] = ()  # in the arena, of those of its buffers whose place follows from the sizes
    origins: tuple[str, ...] = ()  # the model's nodes that it computes


class Module:
    """Kernels that are compiled together, and the memory that only they use."""

    def __init__(self, addresses: Addresses) -> None:
        self.addresses = addresses
        self.functions: list[str] = []
        self.launches: list[Launch] = []
        self.on_load: list[Launch] = []  # these fill the `packed` region, once
        self.own: dict[Buffer, tuple[str, Dim]] = {}
        self.region_bytes: dict[str, Dim] = {"packed": 0, "scratch": 0}
        self.ends = dict(self.region_bytes)

    def buffer(self, region: str, dtype: np.dtype, size: Dim) -> Buffer:
        """A new buffer. The region `packed` lasts as long as the module, and modules share `scratch`."""
        buffer = Buffer("temporary", dtype, size)
        self.own[buffer] = region, self.ends[region]
        self.ends[region] += aligned(size * dtype.itemsize)
        self.region_bytes[region] = symbolic.maximum(self.region_bytes[region], self.ends[region])
        return buffer

    def reuse_scratch(self) -> None:
        """Frees the scratch region. No later launch may need what is in it."""
        self.ends["scratch"] = 0

    def locate(self, buffer: Buffer) -> tuple[str, Dim]:
        """A field of the frame and a byte offset from it, or "table" and a position in that."""
        addresses = self.addresses
        if buffer in self.own:
            return self.own[buffer]
        if buffer in addresses.table:
            return "table", addresses.table[buffer]
        if buffer in addresses.constants:
            return "constants", addresses.constants[buffer]
        return "arena", addresses.arena[buffer]

    def add_entry(self) -> Launch:
        """The kernel that starts a call: it fills the table and clears the error words."""
        self.functions.append(
            f"""{_struct("Entry", self.addresses.entry)}
extern "C" __global__ void enter(const Entry entry) {{
  *(long long*)entry.arena = 0;
  #pragma unroll
  for (int i = 0; i < {self.addresses.entry_pointers}; ++i) ((char**)entry.slots)[i] = entry.table[i];
}}"""
        )
        self.launches.append(Launch(self, "enter", 1, 1))
        return self.launches[-1]

    @cached_property
    def frame(self) -> np.dtype:
        """The type of every kernel's argument, once all are finished."""
        pointers = [(name, POINTER) for name in ("arena", "constants", "packed", "scratch")]
        numbers = [(name, np.int32) for name in ("tick", "cap", *self.addresses.symbols.values())]
        count = max((len(launch.offsets) for launch in self.launches), default=0)
        return np.dtype([*pointers, *numbers, *((f"offset{n}", np.int64) for n in range(count))], align=True)

    def text(self) -> str:
        kernels = "\n\n".join(self.functions)
        return "\n\n".join([prelude_for(kernels), _struct("Frame", self.frame), kernels]) + "\n"


@dataclass(frozen=True)
class HostLoop:
    """A loop whose steps the host launches one by one, as the kernels inside it see it."""

    loop: Loop
    counter: Buffer
    ticks: bool  # the launch's tick is added to the counter
    steps: Dim


class Function:
    """One kernel's text, as it is being written."""

    def __init__(
        self, module: Module, kind: str, loops: Sequence[HostLoop] = (), origins: Sequence[str] = ()
    ):
        self.module, self.origins = module, origins
        self.name = f"{kind}_{len(module.launches)}"
        self.bindings: dict[Atom, str] = {s: f"frame.{n}" for s, n in module.addresses.symbols.items()}
        self.bindings[CAP] = "frame.cap"
        self.pointers: dict[Buffer, str] = {}
        self.offsets: list[Dim] = []
        self.declarations: list[str] = []
        self.lines: list[str] = []
        self.depth = 1
        self.numbers = itertools.count()
        self.shared_bytes = 0  # where the next array starts. Lower it to reuse what no thread needs any more
        self.most_shared_bytes = 0
        for host_loop in loops:
            self._enter(host_loop)

    def _enter(self, host: HostLoop) -> None:
        loop = host.loop
        step = self.define("int", f"*{self.pointer(host.counter)}{' + frame.tick' * host.ticks}", "step")
        steps = self.index(host.steps)
        self.bindings[loop.step] = step
        self.bindings[loop.remaining] = self.define("int", f"{steps} - 1 - {step}", "remaining")
        self.bindings[loop.time] = self.bindings[loop.remaining] if loop.reverse else step
        for current, following in loop.swaps:
            even, odd, kind = self.pointer(current), self.pointer(following), f"{c_type(current.dtype)}*"
            self.pointers[current] = self.define(kind, f"{step} & 1 ? {odd} : {even}", "current")
            self.pointers[following] = self.define(kind, f"{step} & 1 ? {even} : {odd}", "next")

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self.numbers)}"

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def define(self, kind: str, value: str, stem: str = "v") -> str:
        name = self.fresh(stem)
        self.line(f"{kind} const {name} = {value};")
        return name

    def variable(self, kind: str, value: str, stem: str) -> str:
        name = self.fresh(stem)
        self.line(f"{kind} {name} = {value};")
        return name

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")

    @contextmanager
    def loop(self, stem: str, end: Any, start: Any = 0, step: Any = 1, unroll: Any = None) -> Iterator[str]:
        """Writes a `for` loop and gives its index. `unroll` is a count, or "" to unroll fully."""
        name = self.fresh(stem)
        if unroll is not None:
            self.line(f"#pragma unroll {unroll}".rstrip())
        with self.block(f"for (int {name} = {start}; {name} < {end}; {name} += {step})"):
            yield name

    def sync(self) -> None:
        self.line("__syncthreads();")

    def shared(self, kind: str, size_bytes: int, stem: str) -> str:
        name = self.fresh(stem)
        self.declarations.append(f"{kind}* const {name} = ({kind}*)(cf_shared() + {self.shared_bytes});")
        self.shared_bytes += -(-size_bytes // 16) * 16
        self.most_shared_bytes = max(self.most_shared_bytes, self.shared_bytes)
        return name

    def pointer(self, buffer: Buffer) -> str:
        if buffer not in self.pointers:
            region, offset = self.module.locate(buffer)
            if region == "table":
                address = f"cf_global(((char**)(frame.arena + {ERROR_BYTES}))[{offset}])"
            elif region == "arena" and not isinstance(offset, int):
                address = f"(frame.arena + frame.offset{len(self.offsets)})"
                self.offsets.append(offset)
            else:
                address = f"(frame.{region} + {self.index(offset, wide=True)})"
            kind, name = c_type(buffer.dtype), self.fresh(buffer.kind)
            self.declarations.append(f"{kind}* const {name} = ({kind}*){address};")
            self.pointers[buffer] = name
        return self.pointers[buffer]

    def index(self, value: Dim, wide: bool = False) -> str:
        return format_index(value, self.bindings.__getitem__, wide)

    def finish(self, blocks: Dim, threads: int, *, resident: int = 0, **how: Any) -> Launch:
        """Adds the kernel to its module. `resident=1` lets one block have a multiprocessor's registers."""
        launch = Launch(
            self.module,
            self.name,
            blocks,
            threads,
            self.most_shared_bytes,
            offsets=tuple(self.offsets),
            origins=tuple(self.origins),
            **how,
        )
        bounds = f"__launch_bounds__({threads}, {resident})" if resident else f"__launch_bounds__({threads})"
        cluster = f" __cluster_dims__({launch.cluster}, 1, 1)" if launch.cluster > 1 else ""
        comments = [f"// {re.sub(r'[^A-Za-z0-9 _/.:-]', '', origin)[:100]}" for origin in self.origins[:8]]
        head = f'extern "C" __global__ void {bounds}{cluster} {self.name}(const Frame frame) {{'
        declarations = [f"  {line}" for line in self.declarations]
        self.module.functions.append("\n".join([*comments, head, *declarations, *self.lines, "}"]))
        self.module.launches.append(launch)
        return launch


def format_index(value: Dim, name_of: Any, wide: bool = False) -> str:
    """An index expression in C: `int`, or `long long` if `wide` or if it holds a number that needs it."""
    wide = wide or any(abs(factor) > symbolic.MAX_SIZE for _, factor in symbolic.terms(value))
    kind = "long long" if wide else "int"

    def atom_text(atom: Atom) -> str:
        if not isinstance(atom, Binary):
            return f"(long long){name_of(atom)}" if wide else str(name_of(atom))
        left, right = (format_index(side, name_of, wide) for side in (atom.left, atom.right))
        if atom.function in ("min", "max"):
            compared = "long long" if "LL" in left + right else kind
            return f"({kind})cf_{atom.function}<{compared}>({left}, {right})"
        if symbolic.nonnegative(atom.left):
            return f"({left} {'/' if atom.function == 'div' else '%'} {right})"
        return f"cf_floor{atom.function}<{kind}>({left}, {right})"

    def number(factor: int) -> str:
        return str(factor) if abs(factor) <= symbolic.MAX_SIZE else f"{max(factor, 1 - 2**63)}LL"

    parts = [
        " * ".join([*map(atom_text, atoms), *([] if factor == 1 and atoms else [number(factor)])])
        for atoms, factor in symbolic.terms(value)
    ]
    text = " + ".join(parts).replace("+ -", "- ") or "0"
    return f"({text})" if " " in text or text.startswith("-") else text


def frame_argument(launch: Launch, regions: Sequence[int], tick: int, sizes: Mapping[Symbol, int]) -> Any:
    """A kernel's argument: the arena, constants, packed and scratch addresses, then the numbers."""
    module = launch.module
    fields = [*regions, tick, sizes[CAP], *(sizes[symbol] for symbol in module.addresses.symbols)]
    fields += [symbolic.evaluate(offset, sizes) for offset in launch.offsets]
    return np.array([(*fields, *[0] * (len(module.frame.names or ()) - len(fields)))], module.frame)
