"""Reshapes a kernel's loops: splits an axis to get rid of division, and merges axes that move as one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from cellfuse.codegen.kernels import Kernel
from cellfuse.codegen.scalars import Fold, Substitution
from cellfuse.ir.symbolic import Binary, Dim, Var, atoms_of, flatten, leaves, recombine, stride


class _Reaxis(Substitution):
    def __init__(self, variables: Mapping[Var, Dim], replaced: Mapping[Var, Sequence[Var]]) -> None:
        super().__init__(variables)
        self.replaced = replaced

    def index(self, value: Dim) -> Dim:
        return recombine(super().index(value))

    def fold_axes(self, axes: tuple[Var, ...]) -> tuple[Var, ...]:
        return tuple(new for axis in axes for new in self.replaced.get(axis, [axis]))

    def applied(self, kernel: Kernel) -> Kernel:
        return kernel.rewritten(self, self.fold_axes(kernel.axes))


def indices_of(kernel: Kernel) -> list[Dim]:
    """Every offset, condition and index that the kernel works out."""
    own = [index for store in kernel.stores for index in (store.offset, *store.when)]
    inner = [index for x in kernel.scalars() if not isinstance(x, Fold) for index in x.indices]
    return list(dict.fromkeys(own + inner))


def row_major(axes: Sequence[Var]) -> Dim:
    """The offset of a point in a dense table over `axes`."""
    return flatten([axis.expr for axis in axes], [axis.extent for axis in axes])


def split_axis(kernel: Kernel, axis: Var, inner_extent: Dim) -> Kernel:
    """The kernel with one of its own or its folds' axes split in two. `inner_extent` must divide it."""
    outer, inner = Var(f"{axis.name}o", axis.extent // inner_extent), Var(f"{axis.name}i", inner_extent)
    return _Reaxis({axis: outer.expr * inner_extent + inner.expr}, {axis: [outer, inner]}).applied(kernel)


def _loop_nests(kernel: Kernel, fixed: Sequence[Var | None]) -> list[list[Var]]:
    nests = dict.fromkeys([kernel.axes, *(fold.axes for fold in kernel.folds())])
    return [[axis for axis in nest if axis not in (*fixed, *kernel.serial)] for nest in nests]


def _split_once(kernel: Kernel, fixed: Sequence[Var | None]) -> Kernel | None:
    axes = [axis for nest in _loop_nests(kernel, fixed) for axis in nest]
    for atom in dict.fromkeys(atom for index in indices_of(kernel) for atom in atoms_of(index)):
        if isinstance(atom, Binary) and atom.function in ("div", "mod"):
            for axis in axes:
                step, period = stride(atom.left, axis), atom.right
                if not isinstance(step, int) or step == 0:
                    continue
                if isinstance(period, int):
                    period //= math.gcd(step, period)
                if period not in (1, axis.extent) and axis.extent % period == 0:
                    return split_axis(kernel, axis, period)
    return None


def _merge_once(kernel: Kernel, fixed: Sequence[Var | None]) -> Kernel | None:
    indices = indices_of(kernel)
    for nest in _loop_nests(kernel, fixed):
        strides = {axis: [stride(index, axis) for index in indices] for axis in nest}
        for outer, inner in itertools.permutations(nest, 2):
            pairs = zip(strides[outer], strides[inner], strict=True)
            if all(b is not None and a == b * inner.extent and outer not in leaves(b) for a, b in pairs):
                merged = Var(inner.name, outer.extent * inner.extent)
                return _Reaxis({outer: 0, inner: merged.expr}, {outer: [], inner: [merged]}).applied(kernel)
    return None


def normalise(kernel: Kernel, fixed: Sequence[Var | None] = ()) -> Kernel:
    """The kernel with its axes split and merged as far as that helps, but for `fixed` and serial ones."""
    for change in (_split_once, _merge_once):
        while changed := change(kernel, fixed):
            kernel = changed
    return kernel
