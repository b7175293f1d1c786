"""A scan with large states keeps checkpoints, and its gradient is the one that storing them gives."""

import numpy as np
import pytest

import cellfuse
from cases.recurrences import selective_scan, selective_scan_inputs
from cellfuse.codegen.kernels import Loop
from cellfuse.ir.transforms.grad import checkpoints, scans
from tests.support.cuda_graphs import program_of


def selective_step(**options):
    loss = lambda *xs: (selective_scan(*xs) ** 2).sum()  # noqa: E731
    return cellfuse.jit(cellfuse.value_and_grad(loss, range(6)), **options)


@pytest.fixture
def both_ways(monkeypatch):
    """Compares a function's results with states stored and with every scan's computed again."""

    def compare(f, *calls, target="numpy"):
        stored, lengths = cellfuse.jit(f, target="numpy"), []
        expected = [stored(*arrays) for arrays in calls]
        for name in ("MIN_BYTES", "MIN_BYTES_WITH_WEIGHTS", "MIN_BYTES_ON_GPU", "MIN_RATIO"):
            monkeypatch.setattr(checkpoints, name, 0)
        original = scans.from_checkpoints
        monkeypatch.setattr(scans, "from_checkpoints", lambda *a: lengths.append(a[1]) or original(*a))
        recomputed = cellfuse.jit(f, target=target)
        for arrays, wanted in zip(calls, expected, strict=True):
            for actual, gradient in zip(recomputed(*arrays), wanted, strict=True):
                assert np.isfinite(gradient).all()
                np.testing.assert_allclose(actual, gradient, rtol=1e-9, atol=1e-9)
        assert lengths

    return compare


def drawn(seed, steps, ragged):
    random = np.random.default_rng(seed)
    xs, w, r, start = (random.standard_normal(x) / 2 for x in [(steps, 4, 3), (3, 3), (3, 3), (4, 3)])
    lengths = np.array([steps, 0, *random.integers(1, steps, 2)]) if ragged else None
    if ragged:
        xs[np.arange(steps)[:, None] >= lengths] = np.nan
    return xs, w, r, start, lengths


CASES = [
    pytest.param(target, reverse, ragged, reads, marks=[pytest.mark.thorough] * (not is_quick))
    for target in ("numpy", "cpu", "cuda-emulated")
    for reverse in (False, True)
    for ragged in (False, True)
    for reads in ("ys", "last", "both")
    for is_quick in [(target, reads) == ("numpy", "both")]
    if target == "numpy" or (reads == "both" and (target == "cpu" or reverse == ragged))
]


@pytest.mark.parametrize(("target", "reverse", "ragged", "reads"), CASES)
def test_checkpoints_give_the_stored_gradient_at_every_length(both_ways, target, reverse, ragged, reads):
    def loss(xs, w, r, start, lengths):
        def cell(carry, x):
            h = np.tanh(x + carry[0] @ r) * np.cos(carry[1])
            return (h, carry[1] + h / 4, carry[2] + 1), h * carry[2]

        first = start, start * 2, np.zeros((4, 3), int)
        last, ys = cellfuse.scan(cell, first, xs @ w, reverse=reverse, lengths=lengths)
        parts = {"ys": np.sin(ys).sum(), "last": (last[1] ** 2).sum()}
        return sum(parts.values()) if reads == "both" else parts[reads]

    def gradients(*arrays):
        return cellfuse.value_and_grad(loss, range(4))(*arrays)[1]

    lengths = (21, 17, 20, 5, 70) if target == "numpy" else (21, 20)
    both_ways(gradients, *(drawn(n, n, ragged) for n in lengths), target=target)


@pytest.mark.parametrize("ragged", [False, True])
def test_a_last_carry_that_nothing_uses_passes_no_nan_back(both_ways, ragged):
    def loss(xs, lengths):
        return cellfuse.scan(lambda h, x: (np.sqrt(h * x), h), xs[0], xs, lengths=lengths)[1].sum()

    xs = np.linspace(1, 2, 40).reshape(20, 2)
    lengths = np.array([20, 8]) if ragged else None
    xs[-1] = 0
    if ragged:
        xs[7, 1] = 0
    both_ways(lambda *a: cellfuse.value_and_grad(loss)(*a), (xs, lengths))


def test_checkpoints_can_be_differentiated_again(both_ways):
    def loss(r, xs):
        return cellfuse.scan(lambda h, x: (np.tanh(h @ r + x), None), xs[0], xs)[0].sum()

    xs, _, r, *_ = drawn(0, 19, False)
    both_ways(cellfuse.value_and_grad(lambda *a: (cellfuse.value_and_grad(loss)(*a)[1] ** 2).sum()), (r, xs))


def test_ten_times_the_steps_take_at_most_four_times_the_memory_for_states():
    step, sizes = selective_step(), []
    for steps in (4000, 40000):
        arrays = [np.broadcast_to(x[:1], (steps, *x.shape[1:])) for x in selective_scan_inputs(2, 4, 256)[:4]]
        report = step.memory(*arrays, *selective_scan_inputs(2, 4, 256)[4:])
        sequences = 2 * arrays[0].nbytes  # the outputs, and their cotangents
        sizes.append(max(report.arena_bytes - sequences, 0))
        assert report.arena_bytes + report.output_bytes < steps * 4 * 256 * 16 * 4 / 2
    assert sizes[1] <= 4 * sizes[0]


def test_the_gradients_of_a_cells_weights_are_summed_chunk_by_chunk():
    def loss(w, r, xs, start):
        def cell(h, x):
            h = np.tanh(h @ r + np.tile(x, 32))
            return h, h @ w

        return (cellfuse.scan(cell, start, xs)[1] ** 2).sum()

    shapes = (256, 2), (256, 256), (8192, 64, 8), (64, 256)
    step = cellfuse.jit(cellfuse.value_and_grad(loss, (0, 1, 2)), threads=2)  # its loops share kernels
    report = step.memory(*(np.zeros(shape, np.float32) for shape in shapes))
    assert report.arena_bytes < 8192 * 64 * 256 * 4 / 4, report


def test_a_cell_with_small_states_stores_them(monkeypatch):
    monkeypatch.setattr(scans, "from_checkpoints", None)
    monkeypatch.setattr(checkpoints, "MIN_BYTES_WITH_WEIGHTS", 0)

    def loss(r, xs):
        return cellfuse.scan(lambda h, x: (np.tanh(h @ r + x), h), xs[0], xs)[1].sum()

    xs, _, r, *_ = drawn(0, 50, False)
    step = cellfuse.jit(cellfuse.value_and_grad(loss), target="numpy")
    assert step(r, xs)[1].shape == r.shape
    assert len(selective_step(target="numpy")(*selective_scan_inputs(50, 2, 8))[1]) == 6


def test_a_gpu_keeps_its_one_loop_for_longer():
    gradient = selective_step().__wrapped__
    program = program_of(gradient, *selective_scan_inputs(400, 4, 256))
    assert [x.steps for x in program.steps if isinstance(x, Loop)] == [400, 400]


def test_memory_compiles_a_call_without_running_it():
    for surroundings in (2, iter([])):  # the second makes it trace every call
        f = cellfuse.jit(lambda x, n, scale, held=surroundings: x[n] * scale, static_argnames="scale")
        x = np.ones((3, 1000), np.float32)
        assert f.memory(x, np.array([9, 9]), scale=2).output_bytes == 8000
        assert f(x, np.array([0, 1]), scale=2).sum() == 4000
        assert f.memory(x, np.array([9, 9]), scale=2).output_bytes == 8000
        assert f.compilations == 1
