"""A persistent kernel's weights: packed in the order of its threads, and then kept as near as they fit."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from cellfuse.codegen import scalars as s
from cellfuse.codegen.axes import row_major
from cellfuse.codegen.cuda.halves import Factor, Halves, halving_kernel
from cellfuse.codegen.cuda.scan.cell import Product
from cellfuse.codegen.cuda.scan.geometry import Geometry, PlainDivision
from cellfuse.codegen.cuda.scan.team import Team
from cellfuse.codegen.cuda.source import Function, HostLoop, Launch
from cellfuse.codegen.cuda.sweep import swept_kernel
from cellfuse.codegen.kernels import Kernel, Store
from cellfuse.ir.graph import FLOAT32
from cellfuse.ir.symbolic import Var, minimum, product


def packing_kernel(function: Function, g: Geometry, d: PlainDivision, of: Product) -> Kernel:
    """Fills a table [block, chunk, unit of a thread, thread, 4], padded with zeros.

    The table is in the module's `packed` region if the weights are constants, and otherwise in `scratch`.
    """
    extents = (g.blocks, d.chunks(of), d.unit_parts, d.kept_units, g.threads // d.slices, d.slices, 4)
    axes = [Var(f"i{n}", extent) for n, extent in enumerate(extents)]
    rank, chunk, part, kept, group, piece, lane = (axis.expr for axis in axes)
    if d.unit_parts > 1:  # a thread counts its units from those that it finishes
        own_part = s.index_value(piece // d.copies % d.unit_parts)
        part = s.as_index(s.apply("xor", s.index_value(part), own_part), d.unit_parts)
    unit = rank * d.block_units + group * d.units + part * d.kept_units + kept
    k = (chunk * d.slices + piece) * 4 + lane
    inside = {d.phase.unit: minimum(unit, d.phase.units - 1), of.fold.axes[0]: minimum(k, of.length - 1)}
    real = s.holds([d.phase.units - 1 - unit, of.length - 1 - k])
    value = s.apply("where", real, s.Substitution(inside)(of.weight), s.literal(0, FLOAT32))
    constant = all(x.buffer.kind == "constant" for x in s.walk([value]) if isinstance(x, s.Load))
    region = "packed" if constant and value.leaves.isdisjoint(function.bindings) else "scratch"
    table = function.module.buffer(region, FLOAT32, product(extents))
    store = Store(table, row_major(axes), value)
    return Kernel(tuple(axis for axis in axes if axis.extent != 1), (store,))


class Weights:
    """Hands out homes for groups of four weights: registers first, then shared memory, then the L2 cache."""

    def __init__(self, team: Team) -> None:
        self.team, self.taken = team, 0
        self.packing: list[Kernel] = []
        self.halving: list[tuple[Factor, Halves]] = []
        fit = team.fit
        self.shared = team.function.shared("float4", 16 * fit.shared_quads * fit.geometry.threads, "weights")

    def launches(self, enclosing: Sequence[HostLoop]) -> list[Launch]:
        """The launches that prepare the weights in every call. Constant ones are prepared on loading."""
        module, each_call = self.team.function.module, list[Launch]()
        jobs = [(x.stores[0].buffer, partial(swept_kernel, kernel=x)) for x in self.packing]
        jobs += [(to.values, partial(halving_kernel, factor=x, halves=to)) for x, to in self.halving]
        for buffer, write in jobs:
            once = module.locate(buffer)[0] == "packed"
            launch = write(Function(module, "pack", () if once else enclosing))
            (module.on_load if once else each_call).append(launch)
        return each_call

    def home(self, source: str) -> str:
        function, fit = self.team.function, self.team.fit
        self.taken += 1
        beyond = self.taken - 1 - fit.register_quads
        if beyond < 0:
            return function.define("float4", source, "w")
        if beyond >= fit.shared_quads:
            return source
        place = f"{self.shared}[{beyond * fit.geometry.threads} + threadIdx.x]"
        function.line(f"{place} = {source};")
        return place
