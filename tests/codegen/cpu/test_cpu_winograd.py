"""Convolutions with fewer multiplications give what the direct form gives, whatever the data holds."""

import platform
from dataclasses import replace

import numpy as np
import onnx
import pytest

import cellfuse
from cellfuse.codegen.cpu.machine import AVX2
from cellfuse.codegen.cpu.schedule import winograd
from cellfuse.ir import ops
from cellfuse.ir.folding import const
from cellfuse.ir.interpreter import interpret
from cellfuse.ir.primitives import Window
from tests.support import assert_matches, commands, make_model, node, run_onnxruntime
from tests.support.c_programs import Calls, run_calls, tools_for
from tests.support.native import FOUR_LANES, HOST, SMALL_CACHES, check, compiled, normal, trace

MACHINES = [HOST, replace(AVX2, triple=HOST.triple) if HOST.has("avx2") else HOST, FOUR_LANES, SMALL_CACHES]
SAME = Window(3, before=1, after=1)


@pytest.fixture
def endings(monkeypatch):
    """For each convolution that has been rewritten, the count of its sliding axes and whether it pools."""
    seen, steps = [], winograd.Winograd._steps

    def noting(self, conv, ending, *others):
        seen.append((len(conv.taps), "pooled" in ending.stores.__qualname__))
        return steps(self, conv, ending, *others)

    monkeypatch.setattr(winograd.Winograd, "_steps", noting)
    return seen


@pytest.fixture
def always(monkeypatch, endings):
    """Rewrites small convolutions too, along as many axes as it can."""

    def share(conv, machine, threads, deals):  # threads take pieces or planes, by the count of filters
        return 0.5 ** len(conv.taps) - 0.01 * (deals == (conv.filters[-1].extent % 16 == 0))

    monkeypatch.setattr(winograd, "_share_of_cycles", share)
    return endings


def filters(*shape):
    return normal(*shape) / np.float32(np.prod(shape[1:]) ** 0.5)


def layer(weights, windows, groups=1, pools=False):
    """A convolution between values that have their channels last, as inside a network."""

    def function(x):
        y = ops.conv(ops.move_axis(x, -1, 1), const(weights), windows, groups)
        y = ops.maximum(y + const(normal(len(weights), *[1] * len(windows))), -1)
        if pools:
            y = ops.reduce_window(pools, y, [Window(2, stride=2)] * len(windows))
        return ops.move_axis(y, 1, -1)

    return function


@pytest.mark.parametrize("seed", range(24))
def test_any_sizes_paddings_groups_and_layouts(seed, always):
    rng = np.random.default_rng(seed)
    rank, groups = int(rng.choice([1, 2, 2, 2, 3])), int(rng.choice([1, 1, 2, 3]))
    depth, width = int(rng.choice([2, 5, 16, 19])), int(rng.choice([2, 7, 16, 33]))
    windows = [Window(3, before=int(rng.integers(3)), after=int(rng.integers(3))) for _ in range(rank)]
    if rank > 1 and seed % 3 == 0:
        windows[0] = [Window(1), Window(3, stride=2, before=1), Window(2, dilation=2)][seed // 3 % 3]
    weights = filters(width * groups, depth, *(window.size for window in windows))
    is_general, is_turned = seed % 2 == 1, seed % 5 < 2

    def function(x):
        y = ops.conv(x if is_turned else ops.move_axis(x, -1, 1), const(weights), windows, groups)
        y = ops.tanh(y) + const(normal(width * groups, *[1] * rank))
        return y if seed % 7 < 3 else ops.move_axis(y, 1, -1)

    def shaped(batch, space, channels):
        return [batch, channels, *space] if is_turned else [batch, *space, channels]

    sizes = [
        (int(rng.integers(1, 4)), rng.integers(low, high, rank)) for low, high in ((4, 12), (3, 4), (9, 16))
    ]
    calls = [[normal(*shaped(*size, depth * groups))] for size in sizes[: 3 if is_general else 1]]
    axes = ["".join(shaped("n", "dhw"[:rank], "."))] * is_general
    check(function, *calls, axes=axes, machine=MACHINES[seed // 2 % 4], threads=1 + 2 * (seed % 3 == 1))
    assert always


@pytest.mark.parametrize("seed", range(12))
def test_a_pooling_is_done_on_each_patch(seed, always):
    rng, rank = np.random.default_rng(seed), 1 + (seed % 4 > 0)
    function = layer(filters(20, 6, *[3] * rank), [SAME] * rank, pools=["max", "add"][seed % 3 == 0])
    is_general = seed % 2 == 0
    calls = [
        [normal(int(rng.integers(1, 4)), *rng.integers(3, 14, rank), 6)] for _ in range(1 + 2 * is_general)
    ]
    check(function, *calls, axes=[f"n{'hw'[:rank]}."] * is_general, machine=MACHINES[seed // 2 % 4])
    assert always == [(rank, True)] or is_general


@pytest.mark.parametrize("is_general", [False, True])
@pytest.mark.parametrize("machine", [HOST, replace(HOST, l2_bytes=128 << 10)])
def test_threads_take_their_own_patches(machine, is_general, always):
    first, second = (
        layer(filters(16, 16, 3, 3), [SAME] * 2, pools="max"),
        layer(filters(40, 16, 3, 3), [SAME] * 2),
    )
    calls = [[normal(*shape, 16)] for shape in [(17, 30, 41), (1, 91, 70), (2, 2, 3)][: 1 + 2 * is_general]]
    calls[0][0][3, ::5, ::7, 2] = np.nan
    check(lambda x: second(first(x)), *calls, axes=["nhw."] * is_general, machine=machine, threads=3)
    assert len(always) >= 2


@pytest.mark.parametrize("machine", MACHINES[:3])
@pytest.mark.parametrize("rank", [1, 2])
def test_an_outlier_reaches_only_what_it_reaches_in_the_direct_form(machine, rank, always):
    rng, weights = np.random.default_rng(rank), filters(24, 16, *[3] * rank)
    weights[rng.random(weights.shape) < 0.2] = 0  # each hides a finite input, however large
    function, clean = layer(weights, [SAME] * rank), normal(3, *[9] * rank, 16)
    run, (graph, _) = compiled(function, clean, machine=machine), trace(function, [clean])
    (before,) = run(clean)
    assert always
    for outlier in (np.nan, np.inf, -np.inf, 3e38, -1e30, 1e10, 1e7):
        x, place = clean.copy(), rng.integers(8, size=rank)
        x[1, *place, 3] = x[1, *(place + 1), 3] = outlier
        (after,) = run(x)
        with np.errstate(all="ignore"):
            assert_matches([after], interpret(graph, [x], {}))
        np.testing.assert_array_equal(after[::2], before[::2])


def test_a_result_has_no_trace_of_what_lies_outside_its_window(always):
    function, x = layer(filters(16, 16, 3), [Window(3, before=2)]), normal(1, 21, 16)
    run = compiled(function, x)
    for end in (6, 7):
        changed = np.concatenate([x[:, :end], 5 * x[:, end:]], 1)
        np.testing.assert_array_equal(run(changed)[0][:, :end], run(x)[0][:, :end])
    x[:, 4:11] = 0
    np.testing.assert_array_equal(run(x)[0][0, 6:11], np.tile(np.maximum(normal(16, 1).T, -1), (5, 1)))
    assert always


def test_requests_of_unequal_length_do_not_see_their_padding_or_each_other(always):
    nodes = [node("Conv", [x, "w", "b"], y, pads=[1, 1]) for x, y in ("xy", "yz")]
    weights = {"w": filters(16, 16, 3), "b": normal(16)}
    model = make_model(nodes, {"x": (np.float32, [1, 16, "T"])}, ["z"], weights)
    feeds = [{"x": normal(1, 16, length)} for length in (9, 4, 12, 7)]
    feeds[2]["x"][0, 3, ::4] = np.nan, 1e30, np.inf
    plain, results = (
        cellfuse.compile(model, target="numpy"),
        cellfuse.compile(model, target="cpu").run_batch(feeds),
    )
    for feed, result in zip(feeds, results, strict=True):
        assert_matches(result, plain.run(None, feed))
    assert always


@pytest.mark.parametrize(("architecture", "isa"), [("x86_64", "avx2"), ("aarch64", "neon")])
def test_an_exported_object_repairs_its_patches_too(tmp_path, architecture, isa):
    tools_for(architecture)
    if architecture == platform.machine() and not HOST.has(isa):
        pytest.skip(f"this processor has no {isa}")
    feed = {"x": normal(1, 64, 21, 22)}
    feed["x"][0, 3, 4, 5] = np.inf
    nodes, inputs = [node("Conv", ["x", "w"], "y", pads=[1] * 4)], {"x": (np.float32, [1, 64, 21, 22])}
    model = make_model(nodes, inputs, ["y"], {"w": filters(64, 64, 3, 3)})
    onnx.save(model, tmp_path / "m.onnx")
    commands.cellfuse("export", tmp_path / "m.onnx", "-o", tmp_path, "--triple", architecture, "--isa", isa)
    expected = run_onnxruntime(model, feed)
    _, (result,) = run_calls(tmp_path, architecture, Calls("m", [feed], [expected]))
    assert_matches(result, expected)
    assert (tmp_path / "m.o").stat().st_size > (16 + 9) * 64 * 64 * 4  # it holds the weights in both forms


def test_small_integers_stay_exact(always):
    rng = np.random.default_rng(0)
    weights, x = (rng.integers(-9, 10, shape).astype(np.float32) for shape in ((16, 16, 3, 3), (2, 16, 7, 9)))
    check(lambda x: ops.conv(x, const(weights), [SAME] * 2), [x], tolerance=0)
    assert always


@pytest.mark.parametrize("why", ["step function", "masked tap", "infinite weight", "weights are inputs"])
def test_some_convolutions_stay_direct(why, always):
    weights = filters(16, 16, 3, 3)
    if why == "masked tap":
        weights[5, :, 2, 2] = 0
    elif why == "infinite weight":
        weights[5, 1, 1, 1] = np.inf

    def function(x, given):
        y = ops.conv(x, given if why == "weights are inputs" else const(weights), [SAME] * 2)
        return ops.floor(y) if why == "step function" else y

    check(function, [normal(1, 16, 6, 6), weights])
    assert not always


@pytest.mark.parametrize(
    ("channels", "width", "groups", "size", "pays"),
    [(64, 64, 1, 20, True), (3, 32, 1, 20, False), (64, 64, 32, 20, False), (128, 128, 1, 2, False)],
)
def test_it_is_used_only_where_it_pays(channels, width, groups, size, pays, endings):
    function = layer(filters(width, channels // groups, 3, 3), [SAME] * 2, groups)
    check(function, [normal(1, size, size, channels)])
    assert endings == [(2, False)] * pays
