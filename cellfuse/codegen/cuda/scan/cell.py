"""A loop's body as a persistent kernel sees it: phases, and the state that passes between them.

A phase that multiplies state by weights is divided among the threads by unit, each keeping its weights.
Every block repeats any other phase, such as a normalisation, on its own copy of the state. `rotation.py` and
`owners.py` each recast a cell so that less is repeated.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from cellfuse.base.concurrency import cached_property
from cellfuse.codegen.cuda.scan.inlining import kernels_of, own_axes, within_row
from cellfuse.codegen.kernels import Kernel, Loop, Store
from cellfuse.codegen.scalars import Buffer, Checked, Fold, Load, Scalar, Substitution, lookups, walk
from cellfuse.ir.graph import FLOAT32
from cellfuse.ir.symbolic import Dim, Var


@dataclass(eq=False)
class Variable:
    """A carry, or a value that one phase hands to a later one. Each row has `size` elements of it."""

    dtype: np.dtype
    size: int
    carried: bool = False
    writers: list[int] = field(default_factory=list)  # phases
    private_start: Scalar | None = None  # set if only the thread that updates an element ever reads it


@dataclass(frozen=True)
class Product:
    """A fold that multiplies state by weights: the sum over `k` of `source[start + k] * weight`."""

    fold: Fold
    operand: Load  # of the state
    weight: Scalar
    source: Buffer
    start: int
    length: int


@dataclass(frozen=True, eq=False)
class Phase:
    kernel: Kernel  # without the row axis
    products: tuple[Product, ...]  # empty for a phase that every block repeats
    units: int

    @property
    def unit(self) -> Var:
        return self.kernel.axes[0]


def is_plain(loop: Loop) -> bool:
    """Whether the loop holds only kernels, and its body stores no element twice."""
    body = kernels_of(loop.body)
    if not body or len(kernels_of(loop.setup) + body) < len(loop.setup + loop.body):
        return False
    return not any(k.serial or any(store.buffer.overwritten for store in k.stores) for k in body)


class Cell:
    def __init__(self, loop: Loop, setup: list[Kernel], body: list[Kernel], sizes: dict[Buffer, int]) -> None:
        self.loop, self.counters = loop, {loop.row, loop.step, loop.time, loop.remaining}
        self.variables = {buffer: Variable(buffer.dtype, size) for buffer, size in sizes.items()}
        for current, following in loop.swaps:
            self.variables[following] = self.variables[current]
        self.setup = [self._without_row(kernel) for kernel in setup]
        self.phases = [self._phase(self._without_row(kernel)) for kernel in body]
        for store in (store for kernel in self.setup for store in kernel.stores):
            if store.buffer in self.variables:
                self.variables[store.buffer].carried = True
        for number, phase in enumerate(self.phases):
            for store in phase.kernel.stores:
                if store.buffer in self.variables:
                    self.variables[store.buffer].writers.append(number)
        for buffer, variable in self.variables.items():
            variable.private_start = self._private_start(buffer, variable)

    @staticmethod
    def of(loop: Loop) -> Cell | None:
        """The loop as a cell, or None if it holds more than kernels or a row's state has no fixed size."""
        sizes = {b: size for b in loop.state if isinstance(size := b.size // loop.rows, int)}
        if not is_plain(loop) or len(sizes) < len(loop.state):
            return None
        return Cell(loop, kernels_of(loop.setup), kernels_of(loop.body), sizes)

    def _without_row(self, kernel: Kernel) -> Kernel:
        return Kernel(own_axes(self.loop, kernel), kernel.stores, kernel.origins)

    def within_row(self, offset: Dim) -> Dim:
        return within_row(self.loop, offset)

    def _phase(self, kernel: Kernel) -> Phase:
        products = [product for fold in kernel.folds() if (product := self._product(fold))]
        units = kernel.axes[0].extent if len(kernel.axes) == 1 else None
        if isinstance(units, int) and products and len(products) == len(kernel.folds()):
            return Phase(kernel, tuple(products), units)
        return Phase(kernel, (), 0)

    def _product(self, fold: Fold) -> Product | None:
        length = fold.axes[0].extent
        if not fold.factors or fold.dtype != FLOAT32 or len(fold.axes) > 1 or not isinstance(length, int):
            return None
        for source, weight in (fold.factors, fold.factors[::-1]):
            if not isinstance(source, Load) or source.mask or source.buffer not in self.variables:
                continue
            start = self.within_row(source.offset) - fold.axes[0].expr
            varies = not weight.leaves.isdisjoint(self.counters)
            unfit = any(isinstance(x, Checked) or self.is_state(x) for x in walk([weight]))
            if isinstance(start, int) and start % 4 == 0 and not varies and not unfit:
                return Product(fold, source, weight, source.buffer, start, length)
        return None

    def is_state(self, scalar: Scalar) -> bool:
        return isinstance(scalar, Load) and scalar.buffer in self.variables

    def _fills(self, store: Store, kernel: Kernel) -> bool:
        """Whether the kernel's units are the variable's elements, in order."""
        if len(kernel.axes) != 1 or kernel.axes[0].extent != self.variables[store.buffer].size:
            return False
        return self.within_row(store.offset) == kernel.axes[0].expr

    def _private_start(self, buffer: Buffer, variable: Variable) -> Scalar | None:
        if any(buffer in pair for pair in self.loop.swaps) or len(variable.writers) != 1:
            return None
        phase = self.phases[variable.writers[0]]
        readers = [p for p in self.phases if any(load.buffer is buffer for load in p.kernel.loads())]
        first = [(s, k) for k in self.setup for s in k.stores if s.buffer is buffer]
        later = [(s, phase.kernel) for s in phase.kernel.stores if s.buffer is buffer]
        if not phase.products or readers != [phase] or len(first) != 1:
            return None
        if not all(self._fills(*pair) for pair in first + later):
            return None
        store, kernel = first[0]
        return Substitution({kernel.axes[0]: phase.unit.expr})(store.value)

    def reads_old(self, buffer: Buffer, phase: int) -> bool:
        """Whether a load in this phase sees the previous step's value. Setup is phase -1."""
        variable = self.variables[buffer]
        for current, following in self.loop.swaps:
            if buffer in (current, following):
                return buffer is current
        return variable.carried and all(phase <= writer for writer in variable.writers)

    @cached_property
    def shared_variables(self) -> list[Variable]:
        return [v for v in dict.fromkeys(self.variables.values()) if v.private_start is None]

    def sent_by(self, phase: int) -> list[Variable]:
        """What the blocks must tell each other after this phase."""
        return [v for v in self.shared_variables if phase in v.writers and self.phases[phase].products]

    def outside_loads(self, phase: Phase) -> tuple[list[Load], list[Load]]:
        """A product phase's plain loads from global memory: those that never change, and those that do."""
        scalars = walk([store.value for store in phase.kernel.stores], into_folds=False)
        plain = [
            x for x in scalars if isinstance(x, Load) and not self.is_state(x) and not lookups(x.indices)
        ]
        changing = [x for x in plain if not x.leaves.isdisjoint(self.counters)]
        return [x for x in plain if x not in changing], changing

    @cached_property
    def can_be_divided(self) -> bool:
        """Whether several blocks can share a row."""
        for number, phase in enumerate(self.phases):
            for store in phase.kernel.stores if phase.products else ():
                variable = self.variables.get(store.buffer)
                if variable and not (self._fills(store, phase.kernel) and len(variable.writers) == 1):
                    return False
                if variable and variable.dtype != FLOAT32 and variable.private_start is None:
                    return False
            # A block that runs ahead may overwrite the old value as soon as everyone has made the new one.
            for load in phase.kernel.loads():
                if self.is_state(load) and self.reads_old(load.buffer, number):
                    variable = self.variables[load.buffer]
                    if any(variable in self.sent_by(writer) for writer in range(number)):
                        return False
        return any(phase.products for phase in self.phases)

    @cached_property
    def outline(self) -> tuple[object, ...]:
        """Equal for cells that suit the same geometry, such as the two directions of a layer."""
        phases = [(p.units, *(x.length for x in p.products)) for p in self.phases]
        return (self.loop.rows, self.loop.steps, self.can_be_divided, *phases)
