"""Running sums and sorts, and the splitting of work that is too long for one block."""

from __future__ import annotations

from dataclasses import replace

from cellfuse.codegen import scalars as s
from cellfuse.codegen.cuda.actions import Launch
from cellfuse.codegen.cuda.point import Point, format_function, format_literal
from cellfuse.codegen.cuda.source import Function, c_type
from cellfuse.codegen.cuda.sweep import THREADS, WARP, distance, fold_size, memory_order, power_of_two_above
from cellfuse.codegen.kernels import Kernel, Prefix, Sort, Step, Store
from cellfuse.ir.functions import identity
from cellfuse.ir.scope import estimate
from cellfuse.ir.symbolic import Var, ceildiv, flatten, minimum, product, unflatten

CHUNK = 8192  # elements that one block takes of a long fold or running sum
FEW_BLOCKS = 128


def _chunked(
    value: s.Scalar, function: str, axes: tuple[Var, ...]
) -> tuple[Var, Var, dict[Var, object], s.Scalar]:
    """Recasts `axes` as chunks: gives the two new axes, the old ones in their terms, and the padded value."""
    size = product(axis.extent for axis in axes)
    chunk, within = Var("chunk", ceildiv(size, CHUNK)), Var("within", CHUNK)
    position = chunk.expr * CHUNK + within.expr
    old = dict(zip(axes, unflatten(minimum(position, size - 1), [axis.extent for axis in axes]), strict=True))
    nothing = s.literal(identity(function, value.dtype), value.dtype)
    return (
        chunk,
        within,
        dict(old),
        s.apply("where", s.holds([size - 1 - position]), s.Substitution(old)(value), nothing),
    )


def _partials(axes: tuple[Var, ...], function: str, body: s.Scalar, chunk: Var, within: Var) -> Kernel:
    shape = [axis.extent for axis in (*axes, chunk)]
    offset = flatten([axis.expr for axis in (*axes, chunk)], shape)
    buffer = s.Buffer("temporary", body.dtype, product(shape))
    return Kernel((*axes, chunk), (Store(buffer, offset, s.Fold(function, (within,), body)),))


def spread_out(step: Step) -> list[Step]:
    """A step with few points and a very long fold or running sum, as stages that fill the GPU."""
    if isinstance(step, Kernel) and not step.serial:
        if fold_size(step) < 4 * CHUNK or estimate(step.points) >= FEW_BLOCKS:
            return [step]
        stages: list[Step] = []
        totals: dict[s.Scalar, s.Scalar] = {}
        for fold in step.folds():
            if estimate(product(axis.extent for axis in fold.axes)) >= 4 * CHUNK:
                chunk, within, _, body = _chunked(fold.body, fold.function, fold.axes)
                first = replace(
                    _partials(step.axes, fold.function, body, chunk, within), origins=step.origins
                )
                totals[fold] = s.Fold(
                    fold.function, (chunk,), s.load(first.stores[0].buffer, first.stores[0].offset)
                )
                stages.append(first)
        return [*stages, step.rewritten(s.Substitution({}, totals))]
    if isinstance(step, Prefix) and estimate(step.along.extent) >= 4 * CHUNK:
        if estimate(product(axis.extent for axis in step.axes)) >= FEW_BLOCKS:
            return [step]
        chunk, within, old, body = _chunked(step.store.value, step.function, (step.along,))
        sums = _partials(step.axes, step.function, body, chunk, within)
        totals_at = sums.stores[0].offset
        before = s.Buffer("temporary", body.dtype, sums.stores[0].buffer.size)
        running = Store(before, totals_at, s.load(sums.stores[0].buffer, totals_at))
        inside = step.along.extent - 1 - chunk.expr * CHUNK - within.expr
        store = Store(step.store.buffer, s.Substitution(old).index(step.store.offset), body, (inside,))  # type: ignore[arg-type]
        last = replace(
            step, axes=(*step.axes, chunk), along=within, store=store, start=s.load(before, totals_at)
        )
        return [sums, Prefix(step.axes, chunk, running, step.function, True, step.origins), last]
    return [step]


def prefix_kernel(function: Function, step: Prefix) -> Launch:
    """A thread for each line where lines are many or short, and otherwise a block."""
    lines, dtype = product(axis.extent for axis in step.axes), step.store.value.dtype
    length, kind = estimate(step.along.extent), c_type(dtype)
    by_thread = length <= 16 or (distance(step.store.offset, step.along) != 1 and estimate(lines) >= 2048)
    threads = THREADS if by_thread else min(max(power_of_two_above(length), WARP), THREADS)
    nothing = format_literal(identity(step.function, dtype), dtype)

    def combined(a: str, b: str) -> str:
        return f"({kind})({format_function(step.function, [a, b], dtype)})"

    line = Point(function)
    position = f"(int)blockIdx.x * {threads} + (int)threadIdx.x" if by_thread else "(int)blockIdx.x"
    function.line(f"if ({position} >= {line.index(lines)}) return;")
    line.decode(position, memory_order(step.axes, step.store.offset))
    carried = function.variable(kind, line.value(step.start) if step.start else nothing, "carried")
    end = line.index(step.along.extent)
    with function.loop("base", end, step=1 if by_thread else threads) as base:
        at = base if by_thread else function.define("int", f"{base} + (int)threadIdx.x")
        point = line.child({step.along: f"min({at}, {end} - 1)"}, real=f"{at} < {end}")
        own = function.define(kind, f"{at} < {end} ? {point.value(step.store.value)} : {nothing}")
        if by_thread:
            before = function.define(kind, carried)
            function.line(f"{carried} = {combined(carried, own)};")
        else:
            running = function.variable(kind, own, "running")
            for bit in range(5):
                lower = function.define(kind, f"__shfl_up_sync(~0u, {running}, {1 << bit})")
                function.line(f"if (threadIdx.x % 32 >= {1 << bit}) {running} = {combined(lower, running)};")
            lower = function.define(kind, f"__shfl_up_sync(~0u, {running}, 1)")
            warps = function.shared(kind, dtype.itemsize * threads // WARP, "warps")
            function.line(f"if (threadIdx.x % 32 == 31) {warps}[threadIdx.x / 32] = {running};")
            function.sync()
            before = function.variable(kind, carried, "before")
            with function.loop("warp", threads // WARP, unroll="") as warp:
                function.line(f"{carried} = {combined(carried, f'{warps}[{warp}]')};")
                function.line(f"if ({warp} < threadIdx.x / 32) {before} = {carried};")
            function.line(f"if (threadIdx.x % 32) {before} = {combined(before, lower)};")
            function.sync()
        target = point.element(step.store.buffer, step.store.offset)
        result = before if step.exclusive else combined(before, own)
        function.line(f"if ({point.real} && {point.condition(step.store.when)}) {target} = {result};")
    return function.finish(ceildiv(lines, threads) if by_thread else lines, threads)


def sort_kernel(function: Function, step: Sort) -> Launch:
    """A bitonic network, a block for each row. Every comparator points one way, so any length works."""
    threads = min(max(power_of_two_above(estimate(step.length)) // 2, WARP), 1024)
    length, kind = function.index(step.length), c_type(step.keys.dtype)
    keys = function.define(f"{kind}*", f"{function.pointer(step.keys)} + (int)blockIdx.x * {length}", "keys")
    order = function.define(
        "long long*", f"{function.pointer(step.order)} + (int)blockIdx.x * {length}", "order"
    )
    first, second = ("x", "y") if step.descending else ("y", "x")
    with function.loop("i", length, "threadIdx.x", threads) as i:
        function.line(f"{order}[{i}] = {i};")
    with (
        function.block(f"for (unsigned span = 1; span < {length}; span *= 2)"),
        function.block("for (unsigned gap = span; gap > 0; gap /= 2)"),
    ):
        function.sync()
        with function.loop("i", length, "threadIdx.x", threads) as i:
            function.line(f"const unsigned partner = {i} ^ (gap == span ? 2 * span - 1 : gap);")
            with function.block(f"if (partner > {i} && partner < {length})"):
                function.line(f"const long long a = {order}[{i}], b = {order}[partner];")
                function.line(f"const {kind} x = {keys}[a], y = {keys}[b];")
                function.line("const bool tied = x == y || (x != x && y != y);")
                wrong = f"tied ? a > b : {first} < {second} || {second} != {second}"
                function.line(f"if ({wrong}) {order}[{i}] = b, {order}[partner] = a;")
    return function.finish(step.rows, threads)
