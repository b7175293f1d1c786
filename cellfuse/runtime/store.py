"""The one place where compiled code is kept and found again: in memory, on disk, and in saved models.

Code is found by its graph, its target and all the options.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from cellfuse.base.long_work import long_work, report_stage
from cellfuse.base.options import Options
from cellfuse.ir.scope import Guard, Scope
from cellfuse.ir.symbolic import Symbol, substitute
from cellfuse.runtime import cache, targets
from cellfuse.runtime.executable import Executable, Sizes
from cellfuse.runtime.frozen import freeze, joined, split, thaw, with_lengths
from cellfuse.runtime.notes import Address, Notes, tuning_for

if TYPE_CHECKING:
    from cellfuse.ir.graph import Graph


@dataclass(frozen=True, eq=False)
class Code:
    """A compiled graph. `guards` are those on which compiling it relied, beyond the graph's own."""

    address: Address
    target: str
    executable: Executable
    symbols: Sequence[Symbol]
    guards: Sequence[Guard]

    def sizes(self, values: Sequence[int]) -> Sizes:
        """The values of a graph's symbols, in order, as the executable takes them."""
        return dict(zip(self.symbols, values, strict=False))


class Store(Notes):
    """The code and the notes of one model or function. It holds code only while something else uses it."""

    def __init__(
        self, options: Options, name: str | None = None, saved: Mapping[str, bytes] | None = None
    ) -> None:
        super().__init__(None if options.dump else name, saved)
        self.options, self.compilations = options, 0
        self._live: WeakValueDictionary[str, Code] = WeakValueDictionary()

    def key(self, target: str, *parts: str) -> str:
        """The key of anything that depends on the options and on the target's machine."""
        machine = targets.machine_name(self.options) if target == "cpu" else target
        return cache.key_of(repr(self.options.settings()), machine, *parts)

    def entries(self) -> dict[str, bytes]:
        live = [reference() for reference in self._live.valuerefs()]
        return super().entries() | {
            x.address.key: joined(_frozen(x)) for x in live if x and x.target == "cpu"
        }

    def find(self, address: Address, target: str = "cpu") -> Code | None:
        """Only the CPU's code can be loaded. That of the other targets is found while it is in use."""
        if self.options.dump:
            return None
        if (code := self._live.get(address.key)) or target != "cpu":
            return code
        if data := self._saved.get(address.key) or self.read_disk(address):
            code = self._live[address.key] = _thawed(address, data)
            self._saved.pop(address.key, None)  # the code now holds the weights
        return code

    def code(
        self, graph: Graph, scope: Scope, target: str, is_variant: bool = False, segment: int | None = None
    ) -> Code:
        """The graph's code, compiled unless it is found. The scope gains the guards that the code needs.

        A variant is counted and dumped. An earlier `segment` is dumped with it, and a backward pass is not.
        """
        from cellfuse.ir.printer import graph_digest

        symbols, known = list(scope.symbols), len(scope.guards)
        hints = [scope.hints.get(symbol) for symbol in symbols]
        address = Address(self.key(target, graph_digest(graph, scope)), tuning_for(hints), is_shared=True)
        if code := self.find(address, target):
            ours = {theirs: symbol.expr for theirs, symbol in zip(code.symbols, symbols, strict=True)}
            guards = [Guard(substitute(x.value, ours), x.relation) for x in code.guards]
            if not guards or (None not in hints and all(x.holds(scope.hints) for x in guards)):
                scope.guards += guards
                return code
            address = replace(address, key=cache.key_of(address.key, repr(hints)))
        dump = self.options.dump and self.options.dump / f"variant-{self.compilations + 1}"
        if dump and not is_variant:
            dump = None if segment is None else dump / f"segment-{segment + 1}"
        options = replace(self.options, dump=dump)
        with long_work("optimising"):
            executable = targets.build(graph, symbols, target, options, self)
            code = self._live[address.key] = Code(address, target, executable, symbols, scope.guards[known:])
            self.compilations += is_variant
            if target == "cpu" and cache.folder():
                report_stage("writing to the cache")
                self.write_disk(address, *with_lengths(_frozen(code)))
        return code


def _frozen(code: Code) -> list[bytes | memoryview]:
    native: Any = code.executable
    return [freeze((code.symbols, code.guards, native.outline)), native.constants.data, *native.code]


def _thawed(address: Address, data: bytes) -> Code:
    """Loads machine code into the process, so the bytes must be known to be ours."""
    from cellfuse.codegen.arena import Arena, Block
    from cellfuse.runtime.cpu import pages
    from cellfuse.runtime.cpu.native import NativeExecutable, Outline

    header, stored, *objects = split(data)
    constants = pages.allocate(len(stored))[: len(stored)]
    constants.data[:] = stored
    symbols, guards, outline = thaw(header, Arena, Block, Guard, Outline)
    return Code(
        address, "cpu", NativeExecutable(list(map(bytes, objects)), constants, outline), symbols, guards
    )
