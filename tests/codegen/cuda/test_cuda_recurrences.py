"""Loops with no weights to keep: each gets the schedules that its structure allows, and the right values."""

import re

import numpy as np
import pytest

import cellfuse
from cases import recurrences
from cellfuse.codegen.cuda.actions import H100
from cellfuse.codegen.cuda.plan import choices
from cellfuse.codegen.kernels import Loop, touched
from cellfuse.ir import closure, ops
from cellfuse.runtime.cuda import open_device, tuning
from tests.support import assert_matches
from tests.support.cuda_graphs import (
    CUDA_TARGETS,
    L4,
    T4,
    check_graph,
    graph_of,
    normal,
    plan_of,
    program_of,
    take_candidate,
)

pytestmark = pytest.mark.usefixtures("no_schedule_is_rejected")

CARDS = [T4, L4, H100]


def rotation(x, h):
    real, imaginary = ops.split(h, 2, -1)
    a, b = ops.split(ops.tanh(x) * 0.7, 2, -1)
    h = ops.concat([a * real - b * imaginary + a, a * imaginary + b * real], -1)
    return [h], [h]


def two_filters(x, fast, slow):
    fast = ops.where(x > 1, x, fast + ops.sigmoid(x) * (x - fast))
    return [fast, (slow - fast) / 1.5], [fast * slow]


def shift_register(x, h):
    h = ops.concat([ops.slice_axis(h, 2, 1, h.shape[2] - 1), ops.slice_axis(x, 2, 0, 1)], 2)
    return [h], [ops.sum(h * x, 2)]


def read_out(axis, function="add"):
    def step(x, h):
        h = ops.sigmoid(x) * h + ops.sum(x, 3 - axis, keepdims=True) / 8
        return [h], [ops.reduce(function, h * ops.tanh(x), axis)]

    return step


def delta_rule(x, h):
    key = ops.tanh(ops.slice_axis(x, 1, 0, 1)) / 4
    h = h + key * (ops.slice_axis(x, 2, 0, 1) - ops.sum(h * key, 2, keepdims=True))
    return [h], [ops.max(h, 2)]


def diffusion(x, h):
    size = h.shape[1]
    wide = ops.pad(h, [(0, 0), (1, 2)], 0.5)
    slope = ops.slice_axis(wide, 1, 0, size) - ops.slice_axis(wide, 1, 3, size)
    h = ops.tanh(slope / 3 + x) + ops.flip(h, 1) / 4  # a gain under 1, so that rounding errors fade
    return [h], [h]


def shuffle(x, h):
    """The formula for where an element comes from grows with every step."""
    for _ in range(2):
        h = ops.reshape(ops.transpose(ops.flip(h, 1), (0, 2, 1)), h.shape) * 0.9 + x
    return [h], [h]


def long_chain(x, h):
    for _ in range(45):
        for _ in range(8):
            h = ops.tanh(h + x)
        h = h - ops.mean(h, 1, keepdims=True)
    return [h], [h]


# A step, the shape of a row's input and of each carry, the count of carries, and the kinds that suit it.
STEPS = {
    "gate": (lambda x, h: ([ops.sigmoid(x) * h + x], [h]), (37,), 1, "block chunks thread"),
    "scalar": (lambda x, h: ([0.9 * h - x], [ops.tanh(h)]), (), 1, "block chunks thread"),
    "rotation": (rotation, (22,), 1, "block chunks thread"),
    "two filters": (two_filters, (5,), 2, "block chunks thread"),
    "nonlinear": (lambda x, h: ([ops.tanh(h * x + 1)], [h]), (70,), 1, "block thread"),
    "rounded": (lambda x, h: ([h + ops.floor(x)], [ops.floor(h)]), (9,), 1, "block thread"),
    "sum": (read_out(2), (7, 11), 1, "block chunks thread"),
    "maximum across": (read_out(1, "max"), (6, 5), 1, "block chunks thread"),
    "long sum": (read_out(2), (3, 75), 1, "block thread"),
    "delta rule": (delta_rule, (5, 12), 1, "block thread"),
    "shift register": (shift_register, (5, 4), 1, "block"),
    "shuffle": (shuffle, (5, 7), 1, "block"),
    "diffusion": (diffusion, (45,), 1, "block"),
}


def scan_of(step, x, starts, lengths=None, reverse=False):
    def scanned(x, lengths, *state):
        checked = ops.bounded(lengths, 0, x.shape[0], "a length", "shorten it") if is_ragged else None
        finals, ys = closure.scan(lambda h, xs: step(*xs, *h), state, [x], reverse=reverse, lengths=checked)
        return finals + ys

    is_ragged = lengths is not None
    arrays = [x, np.array(lengths or [0]), *starts]
    return graph_of(scanned, *arrays), arrays


def seeded_scan(name, seed):
    (step, shape, count, _), steps = STEPS[name], [19, 150, 41][seed % 3]
    x, lengths = normal(steps, 5, *shape), [steps - 2, 0, steps, 1, steps // 2] if seed % 2 else None
    if lengths:
        x[np.arange(steps)[:, None] >= lengths] = np.nan
    return scan_of(step, x, [normal(5, *shape, seed=n + 1) for n in range(count)], lengths, seed % 4 > 1)


@pytest.fixture
def pose(monkeypatch):
    return lambda limits: monkeypatch.setattr(open_device("cuda-emulated"), "limits", limits)


@pytest.mark.parametrize("name", STEPS)
def test_structure_decides_the_schedules(name):
    (choice,) = choices(plan_of(seeded_scan(name, 1)[0]).actions)
    assert sorted({x.label.split()[0] for x in choice.candidates(choice.rows)}) == STEPS[name][3].split()


KINDS = [(name, kind) for name, (*_, kinds) in STEPS.items() for kind in kinds.split()]
QUICK = [("rotation", "chunks"), ("sum", "chunks"), ("long sum", "thread"), ("diffusion", "block")]


@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize(
    "name, kind, turn",
    [
        pytest.param(*pair, turn, marks=[] if turn == 0 and pair in QUICK else pytest.mark.thorough)
        for pair in KINDS
        for turn in range(3 if pair in QUICK else 2)
    ],
)
def test_step(target, name, kind, turn, monkeypatch, pose):
    seed = KINDS.index((name, kind)) + turn
    pose(CARDS[seed % 3])
    taken = take_candidate(monkeypatch, kind, seed)
    check_graph(*seeded_scan(name, seed), target)
    assert len(taken) == 1


def extreme_rows(steps):
    """Factors, terms and first states for which a product of factors says nothing about the state."""
    a, b, start = np.full((steps, 12), 0.9), normal(steps, 12).astype(float), np.ones(12)
    a[:, 0], b[:, 0], start[0] = 1e20, 0, 0  # the product overflows, and the state stays zero
    a[:, 1], start[1] = 1e-20, np.inf  # the product vanishes, and the state stays infinite
    a[:, 2], b[:, 2] = 2, -1  # huge terms cancel
    a[:, 3], b[:, 3], start[3] = np.where(np.arange(steps) // 6 % 2, 2.0**30, 2.0**-30), 0, 2.0**100
    a[::7, 4] = 0
    b[50, 5], b[30, 6], b[90, 6] = np.nan, np.inf, -np.inf
    b[20, 7], a[70, 7] = np.inf, 0
    a[33, 8], a[44, 9] = np.inf, np.nan
    b[:, 10], start[10] = 0, 0
    a[:, 11], b[:, 11] = 3, 0  # the state itself overflows
    return [x.astype(np.float32) for x in (a, b, start)]


@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize("label", ["chunks 16x8", pytest.param("chunks 256x2", marks=pytest.mark.thorough)])
def test_chunks_match_a_plain_loop_on_zeros_infinities_and_nan(target, label, monkeypatch):
    a, b, h = extreme_rows(300)
    take_candidate(monkeypatch, label, 0)
    run = cellfuse.jit(
        lambda a, b, h: cellfuse.scan(lambda h, x: (x[0] * h + x[1],) * 2, h, (a, b))[1], target=target
    )
    actual, expected = run(a, b, h), []
    with np.errstate(all="ignore"):
        for factor, term in zip(a, b, strict=True):
            expected.append(h := factor * h + term)
    np.testing.assert_allclose(actual[:, 4:], np.array(expected)[:, 4:], 1e-5, 1e-5)
    np.testing.assert_allclose(actual[:, :4], np.array(expected)[:, :4], 1e-6)


MODELS = {
    "min_gru": (recurrences.min_gru, recurrences.min_gru_inputs, 3),
    "selective_scan": (recurrences.selective_scan, recurrences.selective_scan_inputs, 6),
    "ctc_lattice": (recurrences.ctc_lattice, recurrences.ctc_lattice_inputs, 1),
}


@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize(
    "name, kind",
    [
        ("min_gru", "chunks"),
        pytest.param("selective_scan", "thread", marks=pytest.mark.thorough),
        pytest.param("ctc_lattice", "block", marks=pytest.mark.thorough),
        pytest.param("min_gru", "thread", marks=pytest.mark.thorough),
        pytest.param("selective_scan", "chunks", marks=pytest.mark.thorough),
        pytest.param("selective_scan", "block", marks=pytest.mark.thorough),
    ],
)
def test_gradient_with_any_sizes(target, name, kind, monkeypatch):
    """The second call compiles general code, in which every size is a symbol."""
    model, inputs, count = MODELS[name]

    def loss(*arguments):
        return np.tanh(model(*arguments) / 50).sum()

    taken = take_candidate(monkeypatch, kind, 0)
    ours, plain = (
        cellfuse.jit(cellfuse.value_and_grad(loss, range(count)), target=x) for x in (target, "numpy")
    )
    for steps, batch, size in [(12, 3, 7), (37, 4, 9), (21, 5, 35)]:
        arguments = [*inputs(steps, batch, size), np.array([steps, 0, 3, steps - 1, 1][:batch])]
        (value, gradients), expected = ours(*arguments), plain(*arguments)
        assert_matches([value, *gradients], [expected[0], *expected[1]], 2e-5)
    assert ours.compilations == 2 and len(taken) >= 4


@pytest.mark.parametrize("target", CUDA_TARGETS)
def test_a_state_too_large_for_shared_memory(target):
    run = cellfuse.jit(recurrences.ctc_lattice, target=target)
    for states in (5, 7, 4501):
        arguments = recurrences.ctc_lattice_inputs(9, 2, states)
        assert_matches([run(*arguments)], [cellfuse.jit(recurrences.ctc_lattice, target="numpy")(*arguments)])


@pytest.mark.thorough
def test_a_very_long_step_is_not_inlined():
    (choice,) = choices(plan_of(scan_of(long_chain, normal(9, 2, 6), [normal(2, 6)])[0]).actions)
    assert {x.label.split()[0] for x in choice.candidates(2)} == {"block"}


def test_a_small_state_is_chunked_and_a_large_one_is_not():
    for size, kind in [(64, "chunks"), (1 << 17, "thread")]:
        x = np.broadcast_to(np.float32(0), (2000, 2, size))
        (choice,) = choices(plan_of(scan_of(STEPS["gate"][0], x, [x[0]])[0]).actions)
        first = choice.candidates(choice.rows)[0]
        assert first.label.startswith(kind) and len(first.build(0)[1]) == 1


@pytest.mark.thorough
@pytest.mark.parametrize("name, kind", [("sum", "thread"), ("diffusion", "block")])
def test_a_schedule_stops_where_the_tuners_check_does(name, kind, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(open_device("cuda-emulated"), "tunes", True)
    monkeypatch.setenv("CELLFUSE_CACHE", str(tmp_path))
    take_candidate(monkeypatch, kind, 0)
    check_graph(*seeded_scan(name, 3), "cuda-emulated")
    assert f"chose {kind}" in caplog.text


def test_a_sums_cotangent_is_not_stacked_with_its_repeats():
    step = cellfuse.value_and_grad(lambda *xs: (recurrences.selective_scan(*xs) ** 2).sum(), range(6))
    program = program_of(step, *recurrences.selective_scan_inputs(50, 3, 20))
    backward = [x for x in program.steps if isinstance(x, Loop)][-1]
    assert [x.size for x in touched([backward])[1]].count(50 * 3 * 20 * 16) == 1


def test_the_tuner_checks_chunks_against_the_plain_schedule(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(open_device("cuda-emulated"), "tunes", True)
    monkeypatch.setattr(tuning, "TRIED", 1)
    monkeypatch.setenv("CELLFUSE_CACHE", str(tmp_path))
    monkeypatch.setenv("CELLFUSE_SCHEDULE", "chunks")
    check_graph(*seeded_scan("gate", 3), "cuda-emulated")
    assert re.search("chose chunks", caplog.text)
    monkeypatch.setattr(
        "cellfuse.codegen.cuda.scan.chunks._Chunks._earlier", lambda self, x, by: ["0"] * len(x)
    )
    check_graph(*seeded_scan("gate", 2), "cuda-emulated")
    assert "disagrees with the plain schedule" in caplog.text
    caplog.clear()
