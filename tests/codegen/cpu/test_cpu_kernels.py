"""Each kind of step and schedule against the interpreter, at sizes that no vector divides."""

from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest

from cellfuse.codegen import pipeline
from cellfuse.codegen.cpu.emit import module
from cellfuse.codegen.cpu.machine import NEON
from cellfuse.errors import InputError
from cellfuse.ir import closure, ops
from cellfuse.ir.folding import const
from cellfuse.ir.primitives import Window
from cellfuse.ir.symbolic import product
from cellfuse.runtime.cpu import jit
from tests.support.native import FOUR_LANES, MACHINES, SMALL_CACHES, check, compiled, normal, trace

every_machine = pytest.mark.parametrize("machine", [*MACHINES, pytest.param(FOUR_LANES, id="four-lanes")])


def weights(*shape):
    return const(normal(*shape) / np.float32(np.sqrt(max(shape))))


@every_machine
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 1, 5), (1, 130, 257), (13, 7, 3), (31, 67, 1), (9, 33, 70)]
)
def test_products(rows, depth, columns, machine):
    def products(x, y):
        return [ops.tanh(x @ weights(depth, columns) + weights(columns)), x @ ops.transpose(y, (1, 0))]

    check(products, [normal(rows, depth), normal(columns, depth)], machine=machine)


@every_machine
def test_products_of_symbolic_sizes(machine):
    calls = [
        [normal(m, 19), normal(k, m), normal(n, m)]
        for m, k, n in [(20, 9, 40), (1, 1, 1), (5, 35, 3), (47, 2, 83)]
    ]

    def products(x, y, z):
        return [x @ weights(19, 21), y @ x, y @ ops.transpose(z, (1, 0))]

    check(products, *calls, axes=["m.", "km", "nm"], machine=machine)


@every_machine
@pytest.mark.parametrize("extra", [1, 4, 5, 7, 17, 35])
def test_a_symbolic_size_with_a_known_remainder(extra, machine):
    """Whole tiles cover a multiple of the symbol, so the loops over the rest have known counts."""

    def products(x):
        rows = ops.pad(ops.reshape(x, (x.shape[0] * 960, 2)), [(0, extra), (0, 0)], 1)
        wide = rows @ weights(2, 9)
        return [wide @ weights(9, 5), ops.sum(ops.tanh(wide), 0) / 1000, ops.transpose(rows, (1, 0)) * 2]

    check(products, [normal(2, 1920)], [normal(1, 1920)], axes=["n."], machine=machine)


@pytest.mark.parametrize(("scale", "bytes_each"), [(9, 1), (900, 2), (1e6, 4)])
def test_whole_weights_that_are_streamed_are_stored_narrow_and_lose_nothing(scale, bytes_each):
    whole = (normal(300, 256) * np.float32(scale)).round()
    one_hot = np.eye(300, dtype=np.float32)[7]
    executable = check(lambda x: x @ const(whole), [one_hot], tolerance=0)
    assert executable.constants.size // whole.size == bytes_each


@pytest.mark.parametrize("dtype", ["float64", "int32", "int64", "uint8"])
def test_products_of_other_types(dtype):
    x, y = ((normal(*shape) * 9).astype(np.int64).astype(dtype) for shape in [(7, 21), (21, 19)])
    check(lambda x: [x @ const(y), ops.sum(x, 1), ops.max(x, 0)], [x])


@every_machine
@pytest.mark.parametrize(
    ("channels", "filters", "groups", "window"),
    [
        (5, 19, 1, Window(3, before=1, after=1)),
        (24, 20, 1, Window(5, stride=2, before=2, after=3)),
        (18, 18, 18, Window(3, dilation=2, before=4)),
        (18, 18, 18, Window(3, before=1, after=2, spread=2)),
        (20, 6, 2, Window(5, before=2, after=2, spread=3)),
        (1, 1, 1, Window(4, before=-1, after=2)),
    ],
)
@pytest.mark.parametrize("axes", [["...."], ["n.h."]], ids=["fixed", "symbolic"])
def test_convolutions_and_pooling(channels, filters, groups, window, axes, machine):
    windows = [window, Window(2, before=1)]

    def layers(x):
        y = ops.conv(x * 2, weights(filters, channels // groups, window.size, 2), windows, groups)
        return ops.reduce_window("max", y, [Window(2, 2, after=1), Window(3, before=1, after=1)])

    calls = [[normal(2, channels, 21, 7)], [normal(1, channels, 6, 7)]]
    check(layers, *calls[: 1 + ("h" in axes[0])], axes=axes, machine=machine)


@every_machine
@pytest.mark.parametrize(
    ("window", "axes"),
    [
        (Window(5, before=2, after=2), "...."),
        (Window(3, stride=2, before=1, after=1), "...."),
        (Window(3, stride=2, before=1, after=2), "n.hw"),
        (Window(11, before=10), "n.hw"),
    ],
)
def test_windows_that_overlap_from_row_to_row(window, axes, machine):
    windows = [replace(window, size=min(window.size, 5)), window]

    def layers(x):
        depthwise = weights(20, 1, windows[0].size, window.size)
        channels_last = ops.conv(x, weights(20, 20, 1, 1), [Window(1)] * 2, 1)
        results = [ops.conv(y, depthwise, windows, 20) for y in (x, channels_last)]
        return [*results, ops.reduce_window("max", x, windows)]

    calls = [[normal(1, 20, 29, 45)], [normal(2, 20, 3, 5)]]
    calls[0][0][0, 3, 14, 20] = np.nan
    check(layers, *calls[: 1 + ("h" in axes)], axes=[axes], machine=machine)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("shape", "axes"), [((50, 200), ".."), ((4, 900), ".."), ((50, 200), "rc")])
def test_a_large_softmax_runs_a_few_rows_at_a_time(shape, axes, threads):
    def softmax(x):
        scores = ops.exp(x - ops.max(x, 1, keepdims=True))
        return scores / ops.sum(scores, 1, keepdims=True)

    executable = check(softmax, [normal(*shape)], axes=[axes], machine=SMALL_CACHES, threads=threads)
    if threads == 1 and axes == "..":
        assert executable.memory({}).arena_bytes < normal(*shape).nbytes / 2


ENDINGS = {
    "in place": lambda scores, total: scores / total,
    "reversed": lambda scores, total: ops.flip(scores, 1) / total,
    "with its mirror image": lambda scores, total: (scores + ops.flip(scores, 1)) / total,
    "of another type": lambda scores, total: ops.cast(scores / total, np.dtype(np.float64)),
    "beside the scores": lambda scores, total: [scores / total, scores],
    "in a longer row": lambda scores, total: ops.concat([scores / total, total], 1),
}


@pytest.mark.parametrize(("axes", "threads"), [("..", 1), ("r.", 3)])
@pytest.mark.parametrize("name", ENDINGS)
def test_the_last_kernel_of_long_rows_works_in_place_only_where_it_can(name, axes, threads):
    def shares(x):
        scores = ops.exp(x - ops.max(x, 1, keepdims=True))
        return ENDINGS[name](scores, ops.sum(scores, 1, keepdims=True) / 500)

    x = normal(20, 523)
    executable = check(shares, [x], axes=[axes], machine=SMALL_CACHES, threads=threads)
    if (name, threads) == ("in place", 1):
        assert executable.memory({}).arena_bytes < x[0].nbytes


@every_machine
@pytest.mark.parametrize("axes", [["..."], ["abc"]], ids=["fixed", "symbolic"])
def test_views_reductions_and_running_sums(axes, machine):
    def many(x):
        return [
            *(ops.transpose(x, order) for order in [(2, 1, 0), (0, 2, 1)]),
            *(ops.slice_axis(x, 2, 0, (x.shape[2] + step - 1) // step, step) for step in (2, 3, 5)),
            ops.flip(x, 2),
            ops.stack([x, -x], 3),
            ops.pad(x, [(0, 1), (2, 0), (3, 18)], 7.0),
            ops.reshape(ops.transpose(x, (1, 0, 2)), (x.size,)) > 0,
            *(ops.sum(x, axis) for axis in (0, 2, (0, 2), None)),
            ops.reduce("min", x, 2),
            ops.cumulative("add", x, 2, exclusive=True, reverse=True),
            ops.cumulative("mul", x, 1),
        ]

    calls = [[normal(3, 19, 37)], [normal(1, 1, 1)], [normal(17, 2, 150)]]
    check(many, *calls[: 1 if axes == ["..."] else 3], axes=axes, machine=machine)


@every_machine
def test_a_partial_vector_does_not_stand_in_for_a_whole_one_at_the_same_address(machine):
    def overlapping(x):
        return ops.conv(x, weights(1, 1, 30), [Window(30, dilation=4)])

    check(overlapping, [normal(1, 1, 135)], machine=machine)


@every_machine
def test_gathers_and_colliding_scatters(machine):
    def indexed(x, picks):
        at = [ops.checked_index(picks, 21)]
        picked = [ops.gather(x, at, axis) for axis in (0, 1)]
        return picked + [ops.scatter(x, at, picked[axis] * 2, axis, "add") for axis in (0, 1)]

    calls = [[normal(21, 21), np.random.default_rng(n).integers(-21, 21, n)] for n in (35, 1, 16)]
    check(indexed, *calls, axes=["..", "n"], machine=machine)


@pytest.mark.parametrize("machine", MACHINES)
def test_a_bad_index_is_reported_and_padding_lanes_are_not(machine):
    good = np.arange(19) % 3 + 1
    run = compiled(lambda i: ops.bounded(i, 1, 3, "a label", "mend it"), good, machine=machine)
    with pytest.raises(InputError, match=r"a label is -9, outside 1\.\.3"):
        run(np.where(np.arange(19) == 17, -9, good))
    np.testing.assert_array_equal(run(good)[0], good)


@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8"])
def test_sorting_keeps_ties_in_order(dtype):
    calls = [[np.abs(normal(3, n) * 3).round().astype(dtype)] for n in (40, 1, 2, 3, 257)]
    if dtype == "float32":
        calls[0][0][1, ::7] = np.nan
    check(lambda x: [ops.argsort(x), ops.argsort(x, descending=True)], *calls, axes=[".n"])


@every_machine
@pytest.mark.parametrize(
    "dtype", ["float32", "float64", "int8", "uint16", "int32", "uint32", "int64", "uint64"]
)
def test_the_top_of_extreme_and_equal_keys(dtype, machine):
    if np.dtype(dtype).kind == "f":
        keys = np.array([0.0, -0.0, 1, -1, 2.5, -2.5, np.inf, -np.inf, np.nan, -np.nan], dtype)
    else:
        keys = np.array([0, 1, 2, 100, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    x = np.random.default_rng(0).choice(keys, (4, 107))
    x[0], x[1] = np.sort(x[0]), np.sort(x[1])[::-1]  # so that every key enters the heap, or none

    def tops(x):
        return [ops.slice_axis(ops.argsort(x, descending=k > 40), 1, 0, k) for k in (40, 70)]

    check(tops, [x], machine=machine)


@pytest.mark.parametrize("axes", [(), [".n"]], ids=["fixed", "symbolic"])
def test_a_top_few_are_sorted_alone(axes):
    def tops(x):
        return [ops.slice_axis(ops.argsort(x, descending=k > 1), 1, k // 3, k) for k in (1, 6)]

    calls = [[(normal(3, n) * 4).round()] for n in (300, 8)]
    check(tops, *calls[: 2 if axes else 1], axes=axes)


@pytest.mark.parametrize(
    "window",
    [
        Window(16, before=11, after=11, spread=8),
        Window(3, before=2, after=3, spread=2),
        Window(2, before=4, after=7, spread=5),
        Window(7, before=-1, after=4, spread=3),
    ],
)
@pytest.mark.parametrize("filters", [1, 19])
def test_transposed_convolutions_skip_their_holes(window, filters):
    def layer(x):
        return ops.tanh(
            ops.conv(x, weights(filters, 5, 2, window.size), [Window(2, before=1, spread=2), window])
        )

    check(layer, [normal(2, 5, 3, 9)])
    executable = check(layer, [normal(2, 5, 3, 9)], [normal(1, 5, 3, 2)], axes=["n..t"])
    folds = [fold for step in executable.program.steps for fold in step.folds()]
    assert all(product(x.extent for x in fold.axes) <= 5 * -(-window.size // window.spread) for fold in folds)


def recurrence(hidden, reverse=False):
    def run(xs, state, lengths=None, recurrent=None):
        def step(carries, x):
            h, c = carries
            gates = x[0] @ weights(5, 3 * hidden) + h @ (recurrent or weights(hidden, 3 * hidden))
            forget, new, out = ops.split(gates, 3, 1)
            c = ops.sigmoid(forget) * c + ops.tanh(new)
            h = ops.sigmoid(out) * ops.tanh(c)
            return [h, c], [h]

        if lengths is not None:
            lengths = ops.bounded(lengths, 0, xs.shape[0], "a length", "shorten it")
        finals, ys = closure.scan(step, [state, state * 2], [xs], reverse=reverse, lengths=lengths)
        return [*finals, *ys]

    return run


@every_machine
@pytest.mark.parametrize(("hidden", "batch"), [(3, 1), (20, 7), (90, 1), (90, 11)])
def test_dense_loops(hidden, batch, machine):
    check(recurrence(hidden, batch == 7), [normal(6, batch, 5), normal(batch, hidden)], machine=machine)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("reverse", [False, True])
def test_ragged_loops_of_any_batch(reverse, machine):
    lengths = [[3, 7, 0, 7, 1], [2], [0, 0], list(np.arange(23) * 5 % 8)]
    calls = [[normal(7, len(x), 5), normal(len(x), 21), np.array(x)] for x in lengths]
    check(recurrence(21, reverse), *calls, axes=["tb.", "b.", "b"], machine=machine)
    check(recurrence(21, reverse), calls[1], machine=machine)


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize(("hidden", "batch", "steps"), [(5, 1, 9), (60, 1, 200), (270, 3, 40), (70, 29, 30)])
def test_both_directions_on_any_number_of_threads(hidden, batch, steps, threads, ragged):
    def both(xs, state, lengths):
        ways = [
            recurrence(hidden, reverse)(xs * (1 + reverse), state, lengths if ragged else None)
            for reverse in (0, 1)
        ]
        return [ops.stack(pair, 1) for pair in zip(*ways, strict=True)]

    def call(rows):
        return [normal(steps, rows, 5), normal(rows, hidden), (steps - np.arange(rows) * 7) % (steps + 1)]

    check(both, call(batch), threads=threads)
    if threads == 3:
        check(both, call(batch), call(1), call(38), axes=["tb.", "b.", "b"], threads=threads)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("axes", [(), ["tb.", "b."]], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_long_loop_makes_its_input_product_in_pieces(reverse, axes, threads):
    calls = [[normal(steps, rows, 5), normal(rows, 40)] for steps, rows in [(901, 9), (1, 1), (50, 2)]]
    executable = check(
        recurrence(40, reverse), *calls[: 3 if axes else 1], axes=axes, machine=SMALL_CACHES, threads=threads
    )
    sizes = dict(zip(executable.program.symbols, (901, 9), strict=False))
    assert executable.setting(sizes).arena_bytes < 901 * 9 * 120 * 4 // 10


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("length", "axes"), [(600, ()), (601, ()), (601, ["..t."])])
def test_a_chain_of_kernels_runs_in_pieces(length, axes, threads):
    def layers(x):
        y = ops.conv(x, weights(20, 2, 3, 3), [Window(3, before=2), Window(3, before=1, after=1)])
        y = ops.tanh(ops.conv(y, weights(20, 1, 1, 3), [Window(1), Window(3, 2, before=1)], 20))
        return [y, ops.reduce_window("max", ops.conv(y, weights(7, 20, 1, 1), [Window(1)] * 2), [Window(2)])]

    calls = [[normal(1, 2, size, 12)] for size in (length, 1, 30)]
    executable = check(layers, *calls[: 3 if axes else 1], axes=axes, machine=SMALL_CACHES, threads=threads)
    sizes = dict.fromkeys(executable.program.symbols, length)
    assert executable.setting(sizes).arena_bytes < length * 12 * 20 * 4 * 0.6


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_decoder_whose_rows_each_attend_to_their_own_memory(threads, ragged):
    def decode(xs, memory, lengths):
        def step(carries, x):
            scores = ops.sigmoid(ops.dot(memory, (0, 1, 2), carries[0], (0, 2), (0, 1)))
            return ([ops.tanh(ops.dot(memory, (0, 1, 2), scores, (0, 1), (0, 2)) / 40 + x[0])],) * 2

        lengths = ops.bounded(lengths, 0, 900, "a length", "shorten it") if ragged else None
        return closure.scan(step, [ops.index_axis(xs, 0, 0)], [xs], lengths=lengths)[1]

    check(decode, [normal(900, 19, 20), normal(19, 48, 20) / 3, np.arange(19) * 50], threads=threads)


def test_a_loop_over_transposed_weights_that_are_an_input():
    def run(xs, state, recurrent):
        return recurrence(40)(xs, state, None, ops.transpose(recurrent, (1, 0)))

    check(run, [normal(9, 3, 5), normal(3, 40), normal(120, 40) / 8])


def test_branches_and_open_ended_loops():
    def run(x):
        def double(carries):
            return [ops.sum(carries[1]) < 500, carries[1] * 2]

        (chosen,) = closure.cond(ops.sum(x) > 10, lambda: [x * 0.5], lambda: [x + 1])
        return closure.while_loop(double, [ops.sum(x) < 100, chosen])

    check(run, *([np.full(19, value, np.float32)] for value in (0.25, 1, 50)))


def test_neon_code_compiles_to_vector_multiply_adds():
    graph, scope = trace(recurrence(21), [normal(7, 4, 5), normal(4, 21), np.arange(4)], ["tb.", "b.", "b"])
    source = module.generate(pipeline.for_cpu(graph, scope.symbols, NEON).program, NEON)[0].source
    assert jit.object_code(source, NEON)
    emitter = llvm.Target.from_triple(NEON.triple).create_target_machine(NEON.cpu, NEON.features)
    assert "fmla\tv" in emitter.emit_assembly(llvm.parse_assembly(source))


@every_machine
def test_long_runs_of_bytes(machine):
    x, y = (np.abs(normal(2, 3, 333)) * 80).astype(np.uint8)
    check(lambda x, y: [(x > y) & (x < 100), x * y + x / y], [x, y], machine=machine)
    check(lambda a, b: ops.elementwise("xor", a, b), [x > 50, y[0] > 50], machine=machine)


@every_machine
def test_long_running_sums(machine):
    def sums(x):
        return [
            ops.cumulative("add", x, 1, exclusive, reverse)
            for exclusive in (False, True)
            for reverse in (False, True)
        ]

    check(sums, *([normal(1, n)] for n in (70, 1, 16, 33)), axes=[".n"], machine=machine)
    check(sums, [normal(19, 70)], machine=machine)
    check(sums, [normal(2, 5, 150)], machine=machine)
    sparse = np.maximum(normal(40, 300), 0)
    in_order = np.cumsum(sparse, 1, np.float64).astype(np.float32)
    np.testing.assert_array_equal(compiled(sums, sparse, machine=machine)(sparse)[0], in_order)
    tenths = np.full((1, 3_000_000), 0.1, np.float32)
    np.testing.assert_allclose(compiled(sums, tenths, machine=machine)(tenths)[0][0, -1], 300_000, 1e-6)


def test_the_c_library_sees_a_denormal_as_zero():
    x = np.array([1e-315, -1e-315, 1.0])
    result = compiled(lambda x: [ops.elementwise("log", x)], x)(x)[0]
    np.testing.assert_array_equal(result, [-np.inf, -np.inf, 0])


def test_rows_that_a_pooling_leaves_over_do_not_keep_it_from_its_input_s_pieces():
    def pooled_twice(x, weights):
        y = ops.conv(ops.move_axis(x, -1, 1), weights, [Window(3, before=1, after=1)] * 2)
        halves = (ops.reduce_window("max", half, [Window(2, stride=2)] * 2) for half in ops.split(y, 2, 1))
        return ops.move_axis(ops.maximum(*halves), 1, -1)

    x, weights = normal(1, 81, 20, 2), normal(32, 2, 3, 3)
    executable = check(pooled_twice, [x, weights], machine=SMALL_CACHES)
    assert executable.module.arena.layout({}).size < x.nbytes * 16 / 2
