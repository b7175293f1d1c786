"""Products on tensor cores are as exact as float32 at any magnitude, and the tuner admits no wrong one."""

import logging
import re
from contextlib import suppress

import numpy as np
import pytest

import cellfuse
from cases.cells import cell_case, random_cell_case
from cellfuse.base.options import Options
from cellfuse.codegen import pipeline
from cellfuse.codegen.cuda import large_products, prelude
from cellfuse.codegen.cuda.plan import choices
from cellfuse.ir import closure, ops
from cellfuse.ir.folding import const
from cellfuse.ir.graph import FLOAT16, FLOAT32, INT64, Graph, TensorType, all_nodes
from cellfuse.ir.interpreter import interpret
from cellfuse.ir.narrow import NarrowDot
from cellfuse.ir.primitives import Window
from cellfuse.ir.transforms.grad import grad
from cellfuse.runtime import targets
from cellfuse.runtime.cuda import open_device, tuning
from cellfuse.runtime.cuda.device import UnfitError
from cellfuse.runtime.cuda.execution import Region
from cellfuse.tools.inspect.description import describe
from tests.support import cuda_graphs as graphs
from tests.support.cuda_graphs import CUDA_TARGETS, GPUS, check_graph, custom_cell, graph_of, normal, plan_of
from tests.support.nvrtc import spilled_bytes

thorough = pytest.mark.thorough
POSES = ["sm_75", "sm_89", "sm_90"]


@pytest.fixture(autouse=True)
def small_products_count(monkeypatch, caplog):
    monkeypatch.setattr(large_products, "MIN_WORK", 1 << 19)
    with caplog.at_level(logging.DEBUG, "cellfuse.cuda"):
        yield


@pytest.fixture
def use(target, monkeypatch, caplog):
    """Restricts the schedules, and has the emulator pose as a GPU. Afterwards, one of them must have run."""
    patterns = []
    monkeypatch.setattr(open_device(target), "tunes", False)  # it would hide a fault behind the plain kernel

    def restrict(pattern, gpu="sm_90"):
        patterns.append(pattern)
        monkeypatch.setenv("CELLFUSE_SCHEDULE", pattern)
        monkeypatch.setattr(open_device("cuda-emulated"), "limits", GPUS[gpu])

    yield restrict
    labels = chosen(caplog.get_records("call"))
    assert all(any(re.search(pattern, label) for label in labels) for pattern in patterns), labels


def chosen(records):
    return [x.getMessage().partition("chose ")[2] for x in records if "chose " in x.getMessage()]


def run(graph, arrays, target="cuda-emulated", precision=None):
    return targets.build(graph, [], target, Options(precision=precision)).run(arrays, {})


def product_in_a_loop(x, w):
    """Gives `x @ w` from the first step of a loop."""
    _, (ys,) = closure.scan(lambda state, _: ([state[0] @ w],) * 2, [x], [ops.iota(9)])
    return ys


def error(actual, exact):
    return np.sqrt(np.mean((actual - exact) ** 2) / np.mean(exact**2))


@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(n, marks=thorough) for n in range(3, 15))])
def test_random_cell_in_a_random_geometry(target, seed, use, monkeypatch):
    rng, gpu = np.random.default_rng(seed), POSES[seed % 3]
    kind = rng.choice(["block", "grid"]) if gpu != "sm_90" else "cluster"
    use(f"{kind}.*tensor", gpu)
    monkeypatch.setattr(tuning, "shortlist", lambda listed: [listed[rng.integers(len(listed))]])
    batch = int(rng.integers(1, 40))
    case = random_cell_case(seed, hidden=int(rng.integers(33, 75)), steps=6, batch=batch)
    case.check(cellfuse.compile(case.model, target=target)(case.feed))


@thorough
@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize(
    "cell, sizes, kind",
    [
        (graphs.layer_norm_lstm, (22, 22), "grid"),
        (graphs.projection_lstm, (19, 38), "cluster"),
        (graphs.stacked_cells, (37, 43), "grid"),
    ],
)
def test_custom_cell_and_its_gradient(target, cell, sizes, kind, use):
    use(f"{kind}.*tensor")
    graph, arrays = custom_cell(cell, sizes, batch=11)
    y, (x, _, *states) = graph.results[-1], graph.parameters
    check_graph(Graph(graph.parameters, (y, *grad(y * y, [x, *states]))), arrays, target, 1e-4)


@pytest.mark.parametrize(("most", "precision"), [(2**24, None), (2**16, "float16")])
def test_identifiers_that_a_product_looks_up_stay_exact(most, precision, monkeypatch):
    monkeypatch.setattr(open_device("cuda-emulated"), "tunes", False)
    table = np.random.default_rng(0).integers(0, most, (64, 128))
    x = np.eye(64, dtype=FLOAT32)[np.arange(128) % 64]
    parameter = ops.parameter(TensorType(FLOAT32, x.shape))
    graph = Graph((parameter,), (ops.cast(parameter @ const(table, FLOAT32), INT64),))
    np.testing.assert_array_equal(run(graph, [x], precision=precision)[0], np.tile(table, (2, 1)))


def gated(x, w, u):
    return ops.tanh(x @ w) * ops.sigmoid(x @ u)


def convolved(x, w):
    return ops.tanh(ops.conv(x, w, [Window(3, 2, 1, 1, 2)]))


PRODUCTS = {
    "plain": (lambda x, w: x @ w, [(131, 301), (301, 67)]),
    "transposed": (lambda x, w: ops.transpose(x, (1, 0)) @ w, [(75, 131), (75, 141)]),
    "constant": (lambda x: x @ ops.const(normal(45, 99) / 7), [(3, 47, 45)]),
    "batched": (lambda x, w: x @ w, [(3, 70, 41), (3, 41, 75)]),
    "two folds": (gated, [(150, 37), (37, 70), (37, 70)]),
    "split sum": (lambda x, w: ops.tanh(x @ w), [(65, 520), (520, 70)]),
    "long sum": (lambda x, w: ops.transpose(x / 50, (1, 0)) @ w, [(16_411, 64), (16_411, 65)]),
    "convolution": (convolved, [(2, 13, 333), (67, 13, 3)]),
}


@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize(
    "name, way, gpu",
    [
        ("plain", "tiles 128x128", "sm_90"),
        ("two folds", "tiles 64x32", "sm_75"),
        ("convolution", "tiles 128x64", "sm_89"),
        ("plain", "cuBLAS", "sm_90"),
        pytest.param("long sum", "tiles 64", "sm_90", marks=thorough),
        *(
            pytest.param(name, way, gpu, marks=thorough)
            for name in PRODUCTS
            if name != "long sum"
            for way, gpu in zip(["tiles 128", "tiles 64", "tiles 128"], POSES, strict=True)
        ),
        *(
            pytest.param(name, "cuBLAS", "sm_75", marks=thorough)
            for name in ("transposed", "constant", "batched")
        ),
    ],
)
def test_large_product(target, name, way, gpu, use):
    use(way, gpu)
    function, shapes = PRODUCTS[name]
    arrays = [normal(*shape, seed=n) / 3 for n, shape in enumerate(shapes)]
    check_graph(graph_of(function, *arrays), arrays, target, 1e-5)


WAYS = ["grid.*tensor", "tiles", "cuBLAS"]


def multiplied(way, x, w, target="cuda-emulated", precision=None):
    if way.startswith("grid"):
        return run(graph_of(product_in_a_loop, x, w), [x, w], target, precision)[0][0]
    return run(graph_of(lambda x, w: x @ w, x, w), [x, w], target, precision)[0]


@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize(
    "precision, tolerance", [(None, 1e-6), pytest.param("float16", 1e-3, marks=thorough)]
)
@pytest.mark.parametrize("way", WAYS)
def test_any_magnitude(target, way, precision, tolerance, use):
    """Each result is exact as a share of its own terms, whatever else is in its row and column."""
    use(way)
    x, w = normal(16 if way.startswith("grid") else 100, 80), normal(80, 80)
    x[:5] *= np.float32([[1e-30], [1e-9], [7e4], [1e25], [0]])
    w[:, :4] *= np.float32([1e-7, 1e6, 1e9, 0])
    x[5, 3], w[3, 10:20] = 1e20, 0  # a huge feature that some units ignore
    w[7, 30], x[6:9, 7] = 1e12, 0
    x[9, 50], x[10, 51], x[11, 52] = np.nan, np.inf, -np.inf
    x[14], x[14, 5] = 0, 1e-20
    x[12] *= 1e36  # some of its sums overflow
    x[13], w[:, 40] = x[13] * 1e30, w[:, 40] * 1e-30
    with np.errstate(all="ignore"):
        exact, sizes = x.astype(float) @ w, abs(x).astype(float) @ abs(w)
        actual = multiplied(way, x, w, target, precision)
        normal_range = (sizes < 1e38) & ((sizes > 1e-30) | (sizes == 0))
        assert (abs(actual - exact) <= tolerance * sizes)[normal_range].all()
    np.testing.assert_array_equal(actual[9:12], exact[9:12])


@thorough
@pytest.mark.parametrize("target", CUDA_TARGETS)
def test_a_nan_just_past_a_products_terms_stays_out_of_it(target, use):
    def layer(h, w):
        def step(state, _):
            head = ops.slice_axis(state[0], 1, 0, 36) @ w
            return [head + ops.tanh(state[0])], []

        return closure.scan(step, [h], [ops.iota(9)])[0]

    use("block.*tensor")
    arrays = normal(5, 44), normal(36, 44) / 12
    arrays[0][:, 36] = np.nan
    check_graph(graph_of(layer, *arrays), arrays, target)


@thorough
@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize("way", WAYS)
def test_the_error_is_that_of_float32(target, way, use):
    """With terms of one sign, the truncation in a tensor core would add up."""
    size = 384
    x, w = abs(normal(8 if way.startswith("grid") else 64, size)), abs(normal(size, size)) / 300
    in_order = np.cumsum(x[:, :, None] * w, 1)[:, -1]
    use(way)
    exact = x.astype(float) @ w
    assert error(multiplied(way, x, w, target), exact) < 2 * error(in_order, exact)
    assert 2e-6 < error(multiplied(way, x, w, target, "float16"), exact) < 3e-4


@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize("way", ["tiles", "cuBLAS"])
@thorough
def test_a_hoisted_product_of_ragged_rows_at_any_size(target, way, use):
    use(way)
    use(f"stepwise|{way}")
    case = cell_case("GRU", hidden=24, inputs=40, steps=23, batch=13, lengths=True, direction="bidirectional")
    model = cellfuse.compile(case.model, target=target)
    for each in (case, case.resized(31, 9, seed=1), case.resized(29, 10, seed=2), case.resized(3, 2, seed=3)):
        each.check(model(each.feed))


def test_a_hoisted_product_skips_padding_unless_something_reads_it(monkeypatch):
    def layer(x, lengths, h, shown):
        products = x @ ops.const(normal(40, 70))
        checked = ops.bounded(lengths, 0, 30, "a length", "shorten it")
        step = lambda state, xs: ([ops.tanh(state[0] + xs[0])], [])  # noqa: E731
        return closure.scan(step, [h], [products], lengths=checked)[0] + [ops.sum(products, 0)] * shown

    arrays = normal(30, 9, 40), np.arange(9), normal(9, 70)
    for shown in (False, True):
        plan = plan_of(graph_of(lambda *given, shown=shown: layer(*given, shown), *arrays))
        choice = next(x for x in choices(plan.actions) if not x.is_loop)
        module, _ = choice.candidates(choice.rows)[0].build(0)
        assert any(x.name.startswith("live") for x in module.launches) != shown
    monkeypatch.setenv("CELLFUSE_SCHEDULE", "stepwise|tiles")
    check_graph(graph_of(lambda *given: layer(*given, False), *arrays), arrays, "cuda-emulated")


@thorough
def test_padding_is_not_skipped_by_lengths_that_come_from_another_loop(monkeypatch):
    def layers(x, h):
        (first,), _ = closure.scan(lambda state, _: ([ops.tanh(state[0] @ w)], []), [h], [ops.iota(9)])
        counts = ops.sum(ops.cast(ops.slice_axis(first, 1, 0, 30) > 0, INT64), 1)
        lengths = ops.bounded(counts, 0, 30, "a length", "shorten it")
        products = x @ ops.const(normal(40, 70) / 6)
        step = lambda state, xs: ([ops.tanh(state[0] @ w + xs[0])], [])  # noqa: E731
        return closure.scan(step, [h], [products], lengths=lengths)[0]

    monkeypatch.setenv("CELLFUSE_SCHEDULE", "stepwise|tiles")
    w, arrays = ops.const(normal(70, 70) / 12), (normal(30, 9, 40), normal(9, 70))
    check_graph(graph_of(layers, *arrays), arrays, "cuda-emulated")


@thorough
def test_cublas_finds_its_operands_after_the_scratch_memory_was_lost(monkeypatch):
    """That happens when the tuner tries a candidate for which the GPU has no room."""
    monkeypatch.setenv("CELLFUSE_SCHEDULE", "cuBLAS")
    arrays = [normal(100, 80), normal(80, 80), normal(300, 90), normal(90, 80)]
    graph = graph_of(lambda a, b, c, d: [a @ b, c @ d], *arrays)
    executable = targets.build(graph, [], "cuda-emulated", Options())
    expected = executable.run(arrays, {})
    (resident,) = executable.residents.values()
    (workspace,) = resident.workspaces.values()
    workspace.scratch = Region(resident.device)
    for actual, first in zip(executable.run(arrays, {}), expected, strict=True):
        np.testing.assert_array_equal(actual, first)


def narrowed(graph, precision=None):
    lowered = pipeline.for_cuda(graph, [], precision=precision).graph
    return sum(isinstance(node.op, NarrowDot) for node in all_nodes(lowered))


def test_what_may_be_rounded():
    x, w = normal(100, 80), normal(80, 80)
    half, wide = (lambda x: ops.cast(x, FLOAT16)), (lambda x: ops.cast(x, FLOAT32))
    for function in (product_in_a_loop, lambda x, w: x @ w):
        assert narrowed(graph_of(function, x, w)) == 0
        assert {narrowed(graph_of(function, x, w), name) for name in ("float16", "bfloat16", "int8")} == {1}
        assert narrowed(graph_of(lambda x, w, f=function: f(x, wide(w)), x, np.float16(w))) == 0
        assert narrowed(graph_of(lambda x, w, f=function: half(f(wide(x), w)), np.float16(x), w)) == 0
        all_half = graph_of(lambda x, w, f=function: half(f(wide(x), wide(w))), np.float16(x), np.float16(w))
        assert narrowed(all_half) == 1
    assert narrowed(graph_of(lambda x, w: wide(x) @ wide(w), np.float16(x), np.float16(w))) == 0
    assert narrowed(graph_of(lambda x, w: half(x @ wide(w)), x, np.float16(w))) == 0


@pytest.mark.parametrize("target", CUDA_TARGETS)
def test_a_half_precision_model_takes_one_product(target, use):
    use("tensor")
    case = cell_case("LSTM", hidden=65, inputs=33, steps=7, batch=9, dtype=np.float16)
    model = cellfuse.compile(case.model, target=target)
    np.testing.assert_allclose(model(case.feed)["Y"], case.exact()["Y"], atol=1e-3)


def test_inspect_names_what_is_narrowed():
    case = cell_case("GRU", hidden=64, steps=9)
    for precision, expected in [(None, []), ("int8", ["float16"])]:
        model = cellfuse.compile(case.model, target="numpy", precision=precision)
        assert list(describe(model, "cuda", case.feed, 0, False, True).narrowed.values()) == expected


def test_rounded_weights_take_half_the_room():
    graph, _ = custom_cell(graphs.projection_lstm, (256, 512), batch=64, ragged=False)
    sizes = []
    for precision in (None, "float16"):
        choice = next(x for x in choices(plan_of(graph, precision=precision).actions) if x.is_loop)
        candidate = next(x for x in choice.candidates(64) if x.label == "grid 16x256/8 rows 8x1 tensor")
        sizes.append(candidate.build(0)[0].region_bytes["packed"])
    assert sizes[1] / sizes[0] == pytest.approx(0.5, abs=0.01)


@pytest.fixture
def tuned(monkeypatch, tmp_path):
    """The emulator tunes, and the candidate that is timed last is the fastest."""
    device, clock = open_device("cuda-emulated"), iter(range(1000, 0, -1))
    monkeypatch.setattr(device, "tunes", True)
    monkeypatch.setattr(device, "seconds", lambda work: next(clock))
    monkeypatch.setattr(tuning, "TRIED_ON_TENSOR_CORES", 1)
    monkeypatch.setenv("CELLFUSE_CACHE", str(tmp_path))


FAULTS = {
    "none": ("cf_multiply", "", ""),
    "fragment layout": ("cf_multiply", "first, b.x, b.y)", "{first.x, first.z, first.y, first.w}, b.x, b.y)"),
    "low parts": ("cf_halved", "{low[0], low[1], low[2], low[3]}", "{low[1], low[0], low[3], low[2]}"),
}


@pytest.mark.parametrize(
    "way, fault, size",
    [
        ("block.*tensor", "fragment layout", 1e-6),
        ("tiles 64", "fragment layout", 0),
        pytest.param("block.*tensor", "none", 1e-6, marks=thorough),
        pytest.param("block.*tensor", "low parts", 1, marks=thorough),
        pytest.param("block.*tensor", "fragment layout", 0, marks=thorough),
        pytest.param("tiles 64", "none", 0, marks=thorough),
        pytest.param("tiles 64", "low parts", 1, marks=thorough),
        pytest.param("cuBLAS", "none", 1, marks=thorough),
    ],
)
def test_the_tuner_drops_a_faulty_candidate(way, fault, size, tuned, monkeypatch, caplog):
    """The first call's data may be tiny, as cotangents are, or all zero, as when a server warms up."""
    name, right, wrong = FAULTS[fault]
    monkeypatch.setitem(prelude.PORTABLE, name, prelude.PORTABLE[name].replace(right, wrong))
    monkeypatch.setenv("CELLFUSE_SCHEDULE", way)
    in_loop = way.startswith("block")
    x, w = (normal(8, 40), normal(40, 40) / 6) if in_loop else (normal(100, 80), normal(80, 80) / 9)
    graph = graph_of(product_in_a_loop if in_loop else lambda x, w: x @ w, x, w)
    executable = targets.build(graph, [], "cuda-emulated", Options())
    executable.run([x * np.float32(size), w], {})
    assert error(executable.run([x, w], {})[0], interpret(graph, [x, w], {}, float64=True)[0]) < 1e-6
    (label,) = chosen(caplog.records)
    assert ("tensor" in label) == (fault == "none")
    assert ("disagrees" in caplog.text) == (fault != "none" and (size > 0 or not in_loop))


@thorough
def test_a_faulty_product_cannot_hide_behind_a_mask_of_zeros(tuned, monkeypatch):
    name, right, wrong = FAULTS["fragment layout"]
    monkeypatch.setitem(prelude.PORTABLE, name, prelude.PORTABLE[name].replace(right, wrong))
    monkeypatch.setenv("CELLFUSE_SCHEDULE", "tiles 64")
    x, w, mask = normal(100, 80), normal(80, 80) / 9, normal(100, 80, seed=1)
    executable = targets.build(
        graph_of(lambda x, w, m: x @ w * m, x, w, mask), [], "cuda-emulated", Options()
    )
    executable.run([x, w, 0 * mask], {})
    assert error(executable.run([x, w, mask], {})[0], x.astype(float) @ w * mask) < 1e-6


@thorough
def test_only_the_calls_own_values_can_fail_a_check(tuned, monkeypatch, caplog):
    """Without its products, the loop's counts would be 0."""

    def layer(x, w):
        def step(state, _):
            mixed = state[0] @ w
            return [mixed], [mixed, ops.bounded(ops.cast(mixed, INT64), 1, 9, "a count", "change it")]

        return closure.scan(step, [x], [ops.iota(9)])[1]

    monkeypatch.setenv("CELLFUSE_SCHEDULE", "block.*tensor")
    x, w = np.full((8, 40), 2.5, np.float32), np.full((40, 40), 1 / 40, np.float32)
    assert (run(graph_of(layer, x, w), [x, w])[1] == 2).all()
    with pytest.raises(cellfuse.InputError, match="a count"):
        run(graph_of(layer, x, w), [10 * x, w])


@thorough
def test_a_candidate_that_faults_is_named_with_a_way_around_it(tuned, monkeypatch):
    device = open_device("cuda-emulated")
    launch, launched = device.run, []

    def finish():
        if any(name.startswith("tensor") for name in launched):
            raise ArithmeticError("an illegal memory access")

    monkeypatch.setattr(device, "run", lambda name, *rest: launched.append(name) or launch(name, *rest))
    monkeypatch.setattr(device, "finish", finish)
    monkeypatch.setattr(device, "refusals", (ArithmeticError,))
    x, w = normal(100, 80), normal(80, 80) / 9
    graph = graph_of(lambda x, w: ops.tanh(x @ w), x, w)
    with pytest.raises(cellfuse.BackendError, match=r"'tiles .*illegal memory access") as raised:
        run(graph, [x, w])
    monkeypatch.setenv("CELLFUSE_SCHEDULE", re.search(r"CELLFUSE_SCHEDULE='(.*)'", str(raised.value))[1])
    launched.clear()
    np.testing.assert_allclose(run(graph, [x, w])[0], np.tanh(x @ w), atol=1e-5)


@thorough
@pytest.mark.parametrize("way", ["tiles 64", "cuBLAS"])
def test_the_tuner_does_not_compare_padding(way, tuned, monkeypatch, caplog):
    monkeypatch.setenv("CELLFUSE_SCHEDULE", f"stepwise|{way}")
    case = cell_case("GRU", hidden=24, inputs=40, steps=23, batch=13, lengths=True)
    case.check(cellfuse.compile(case.model, target="cuda-emulated")(case.feed))
    assert chosen(caplog.records)[0].startswith(way)


@pytest.mark.parametrize("failure", [None, "compiler", "launch"])
def test_a_candidate_that_the_device_refuses_is_dropped(failure, stand_in, monkeypatch, tmp_path, caplog):
    def refuse(*arguments):
        raise stand_in.cuda.cublas.CUBLASError("CUBLAS_STATUS_NOT_SUPPORTED")

    monkeypatch.setattr("cellfuse.runtime.cuda.gpu.Gpu.tunes", True)
    monkeypatch.setenv("CELLFUSE_CACHE", str(tmp_path))
    monkeypatch.setenv("CELLFUSE_SCHEDULE", "tiles 64" if failure == "compiler" else "cuBLAS")
    monkeypatch.setattr("cellfuse.codegen.cuda.tensor_tiles.multiplication", lambda major: "cf_multiply<16>")
    if failure == "launch":
        monkeypatch.setattr(stand_in.cuda.cublas, "gemmStridedBatchedEx", refuse)
    arrays = [normal(100, 80), normal(80, 80) / 9]
    with stand_in.cuda.Device(2):
        check_graph(graph_of(lambda x, w: x @ w, *arrays), arrays, "cuda")
    assert chosen(caplog.records) == ["float32" if failure else "cuBLAS tensor"]


@pytest.mark.parametrize("precision", [None, "float16"])
@pytest.mark.parametrize("gpu", GPUS)
@thorough
def test_they_compile_within_each_gpus_limits(gpu, precision):
    def layer(x, lengths, h, c):
        def step(state, xs):
            sums = xs[0] @ ops.const(normal(512, 2048)) + state[0] @ ops.const(normal(512, 2048, seed=1))
            i, f, g, o = ops.split(sums, 4, -1)
            c = ops.sigmoid(f) * state[1] + ops.sigmoid(i) * ops.tanh(g)
            return [ops.sigmoid(o) * ops.tanh(c), c], [c]

        return closure.scan(step, [h, c], [x], lengths=ops.bounded(lengths, 0, 20, "a length", "shorten it"))[
            1
        ]

    def spills(module):
        return any(spilled_bytes(module.text(), gpu).values())

    limits, state = GPUS[gpu], normal(128, 512)
    plan = plan_of(graph_of(layer, normal(20, 128, 512), np.arange(128), state, state), limits, precision)
    product, loop = choices(plan.actions)
    modules = [candidate.build(0)[0] for candidate in product.candidates(product.rows)]
    assert len(modules) >= 3 and not any(map(spills, modules))
    on_tensor_cores = [x for x in loop.candidates(128) if x.tolerance]
    for candidate in tuning.shortlist(on_tensor_cores):
        with suppress(UnfitError):
            modules.append(tuning.build_lean(candidate, spills)[0])
            break
    assert "cf_mma" in modules[-1].text() and "cf_copy" not in modules[-1].text()
    for launch in (launch for module in modules for launch in module.launches):
        assert launch.shared_bytes <= limits.shared_bytes and launch.threads <= limits.threads
        assert not launch.cooperative or launch.blocks * launch.lanes <= limits.multiprocessors
