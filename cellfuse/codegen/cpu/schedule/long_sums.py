"""A product with a very long sum, such as the gradient of weights, adds up one piece of it at a time.

Every tile reads a column of both operands from end to end. A piece of them stays in cache for all tiles.
"""

from __future__ import annotations

from cellfuse.codegen import scalars
from cellfuse.codegen.axes import row_major
from cellfuse.codegen.cpu.machine import CACHE_LINE, Machine
from cellfuse.codegen.cpu.schedule.loops import over_pieces
from cellfuse.codegen.cpu.schedule.nest import is_crowded
from cellfuse.codegen.kernels import Kernel, Step, Store
from cellfuse.codegen.scalars import Buffer, Fold, Load, Scalar, Substitution
from cellfuse.ir.scope import estimate
from cellfuse.ir.symbolic import Var, ceildiv, maximum, minimum, product, stride, volume

_PIECE = 128  # terms
_SHARED_BY = 16  # tiles share enough of an operand only if the other has this many columns


def in_pieces(kernel: Kernel, machine: Machine) -> list[Step] | None:
    """A loop over the pieces, and then whatever the kernel does with the sums."""
    folds, groups = kernel.folds(), list(kernel.fold_groups())
    if len(groups) != 1 or kernel.serial:
        return None
    k = max(groups[0], key=lambda axis: estimate(axis.extent))
    if not all(_is_long(fold, k, kernel, machine) for fold in folds):
        return None
    size = max(_PIECE // max(estimate(product(axis.extent for axis in groups[0] if axis is not k)), 1), 1)
    piece = Var("piece", maximum(ceildiv(k.extent, size), 1))
    term = Var(k.name, minimum(size, k.extent - piece.expr * size))
    change = Substitution({k: piece.expr * size + term.expr})
    axes = tuple(term if axis is k else axis for axis in groups[0])
    stores, sums = [], dict[Scalar, Scalar]()
    factors = dict.fromkeys(change(x) for fold in folds for x in fold.factors or () if axes == (term,))
    copies = {x: copy for x in factors if (copy := _spaced_out(x, term, size, kernel))}
    spaced = Substitution(
        {}, {x: Load(y.stores[0].buffer, y.stores[0].offset, ()) for x, y in copies.items()}
    )
    is_bare = all(store.value in folds and not store.when for store in kernel.stores)
    for fold in folds:
        temporary = Store(Buffer("temporary", fold.dtype, kernel.points), row_major(kernel.axes), fold)
        homes = [store for store in kernel.stores if store.value is fold] if is_bare else [temporary]
        so_far = scalars.load(homes[0].buffer, homes[0].offset, [piece.expr - 1])
        total = scalars.apply("add", so_far, Fold("add", axes, spaced(change(fold.body))))
        stores += [Store(home.buffer, home.offset, total) for home in homes]
        sums[fold] = scalars.load(homes[0].buffer, homes[0].offset)
    loop = over_pieces(
        piece, [*copies.values(), Kernel(kernel.axes, tuple(stores), kernel.origins)], kernel.origins
    )
    return [loop] if is_bare else [loop, kernel.rewritten(Substitution({}, sums))]


def _spaced_out(x: Scalar, term: Var, terms: int, kernel: Kernel) -> Kernel | None:
    """Copies a piece of a crowded factor, with an odd number of cache lines from one row to the next."""
    columns = [axis for axis in kernel.axes if axis in x.leaves]
    if not is_crowded(x, term, estimate(volume([axis for axis in kernel.axes if axis not in columns]))):
        return None
    line = CACHE_LINE // x.dtype.itemsize
    pitch = (2 * ceildiv(volume(columns), 2 * line) + 1) * line
    store = Store(Buffer("temporary", x.dtype, terms * pitch), term.expr * pitch + row_major(columns), x)
    return Kernel((term, *columns), (store,), kernel.origins)


def _is_long(fold: Fold, k: Var, kernel: Kernel, machine: Machine) -> bool:
    """Whether both factors are matrices that lie in rows along the sum, and may overflow the cache."""
    loads = [x for x in fold.factors or () if isinstance(x, Load) and x.buffer.data is None]
    sides = [{axis for axis in kernel.axes if axis in x.leaves} for x in loads]
    if len(sides) != 2 or sides[0] & sides[1] or any(stride(x.offset, k) == 1 for x in loads):
        return False
    columns = [volume(side) for side in sides]
    depth = volume(fold.axes)
    if min(map(estimate, columns)) < _SHARED_BY or any(x.mask for x in loads):
        return False
    if not isinstance(depth, int):
        return True
    # With many more results than terms, as in a convolution, it is the results that must not be read again.
    is_deep = all(isinstance(count, int) and count <= 2 * depth for count in columns)
    return is_deep and depth * estimate(sum(columns)) * fold.dtype.itemsize > machine.l2_bytes // 2
