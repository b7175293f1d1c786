"""The n_step functions and `lstm`, against PyTorch."""

from unittest import mock

import numpy as np
import pytest

import cellfuse
from cases.n_step import stack
from cellfuse import InputError, nn
from cellfuse.frontend.python import trees
from cellfuse.nn import cells
from cellfuse.runtime import targets
from tests.support.targets import COMPILED_TARGETS

torch = pytest.importorskip("torch")

LENGTHS = [5, 5, 3, 1]


def close(actual, expected, tolerance=1e-4):
    for ours, theirs in zip(actual, expected, strict=True):
        theirs = theirs.detach().numpy() if torch.is_tensor(theirs) else theirs
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
        assert ours.shape == theirs.shape


def uneven_sum(states, rows):
    return sum((x * x * (n + 1)).sum() + x[0].sum() for n, x in enumerate([*states, rows]))


def by_peer(case):
    """The outputs, and the gradients of their `uneven_sum`."""
    module, states, packed = case.peer(torch.float64)
    ys, last = module(packed, states if case.cell == "lstm" else states[0])
    last = last if case.cell == "lstm" else [last]
    wrt = [*states, *module.parameters(), packed.data]
    return [*last, ys.data], torch.autograd.grad(uneven_sum(last, ys.data), wrt)


def training_step(case, target):
    def loss(*arguments):
        *states, ys = case(*arguments)
        return uneven_sum(states, np.concatenate(ys)), (states, ys)

    everything = range(len(case.arguments))
    return cellfuse.jit(cellfuse.value_and_grad(loss, everything, has_aux=True), target=target)


def check(case, step):
    (_, (states, ys)), gradients = step(*case.arguments)
    outputs, expected = by_peer(case)
    assert [len(y) for y in ys] == [len(x) for x in case.arguments[-1]]
    close([*states, np.concatenate(ys)], outputs, 1e-5)
    close(case.as_peers(gradients), expected)


@pytest.mark.parametrize("cell", ["rnn", "relu", "gru", "lstm"])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_layers_and_gradients_match_pytorch(cell, bidirectional):
    case = stack(cell, LENGTHS, layers=3 - bidirectional, bidirectional=bidirectional)
    check(case, training_step(case, "numpy"))


@pytest.mark.parametrize("target", COMPILED_TARGETS)
@pytest.mark.parametrize("cell", ["rnn", "gru", "lstm"])
def test_compiled_gradients_match_pytorch_at_any_lengths(target, cell):
    cases = [
        stack(cell, lengths, layers=2, bidirectional=True) for lengths in (LENGTHS, [9, 2, 2, 2], [1] * 4)
    ]
    step = training_step(cases[0], target)
    for case in cases:
        check(case, step)
    assert step.compilations == 1


def test_direct_calls_share_code_between_lengths_and_batches():
    def run(lengths):
        case = stack("gru", lengths, hidden=6)
        hy, ys = case()
        assert type(ys) is list
        close([hy, np.concatenate(ys)], by_peer(case)[0], 1e-5)

    for lengths in ([4], [3, 2], [3, 3, 1], [2] * 9):
        run(lengths)
    before, random = cells._programs.compilations, np.random.default_rng(0)
    for rows in range(1, 20):
        run(sorted(random.integers(1, 30, rows), reverse=True))
    assert cells._programs.compilations == before


def test_tensors_join_autograd():
    case = stack("lstm", LENGTHS, bidirectional=True)
    tensors = trees.mapped(lambda x: torch.tensor(x, requires_grad=True), case.arguments)
    *states, ys = case(*tensors)
    uneven_sum(states, torch.cat(ys)).backward()
    close(case.as_peers(trees.mapped(lambda x: x.grad.numpy(), tensors)), by_peer(case)[1])


@pytest.mark.parametrize("closed_over", [False, True])
def test_python_can_go_through_the_steps(closed_over):
    def loss(case, ws, xs):
        hx, _, bs, fixed = case.arguments
        _, ys = case(hx, ws, bs, [2 * x for x in fixed] if closed_over else xs)
        return sum((y * y).sum() for y in ys) + ys[-1].sum() * len(ys)

    for lengths in (LENGTHS, [5, 4, 4, 2]):
        case = stack("rnn", lengths)
        _, ws, _, xs = case.arguments
        _, gradient = cellfuse.value_and_grad(loss, 1)(case, ws, xs)
        tensors = trees.mapped(lambda x: torch.tensor(x, requires_grad=True), ws)
        loss(case, tensors, xs).backward()
        close(gradient[0], [x.grad for x in tensors[0]])


def test_a_closed_over_batch_can_change_without_jit():
    def gradient(case):
        hx, ws, bs, xs = case.arguments
        return cellfuse.value_and_grad(lambda hx: case(hx, ws, bs, xs)[0].sum())(hx)[1]

    cases = [stack("rnn", [steps, 2]) for steps in range(2, 7)]
    for case in cases[:2]:
        gradient(case)
    with mock.patch.object(targets, "build", side_effect=AssertionError):
        for case in cases[2:]:
            module, (hx,), packed = case.peer()
            close([gradient(case)], torch.autograd.grad(module(packed, hx)[1].sum(), hx))


def test_one_array_serves_for_steps_of_equal_batches():
    case = stack("gru", [3, 3])
    *others, xs = case.arguments
    close(cellfuse.jit(case, target="numpy")(*others, np.stack(xs))[1], case()[1], 1e-6)


def test_dropout_scales_what_it_keeps_and_follows_its_seed():
    case = stack("relu", [50] * 40, hidden=4, inputs=4, layers=2)
    hx, ws, bs, xs = trees.mapped(np.zeros_like, case.arguments)
    ws[0][0] = ws[1][0] = np.eye(4, dtype=np.float32)
    xs = [x + 1 for x in xs]

    def run(ws, **keywords):
        return np.concatenate(case(hx, ws, bs, xs, dropout_ratio=0.25, **keywords)[1])

    dropped = run(ws, seed=1)
    assert set(dropped.flat) == {0, np.float32(4 / 3)}
    assert dropped.mean() == pytest.approx(1, abs=0.03)
    np.testing.assert_array_equal(run(ws, seed=1), dropped)
    assert (run(ws, seed=2) == dropped).mean() == pytest.approx(0.625, abs=0.03)
    assert (run(ws) != run(ws)).any()
    unseeded = cellfuse.jit(run, target="numpy")
    assert (unseeded(ws) != unseeded(ws)).any()
    step = cellfuse.jit(cellfuse.value_and_grad(lambda ws: run(ws, seed=1).sum()), target="numpy")
    np.testing.assert_allclose(step(ws)[1][1][0].diagonal(), dropped.sum(0), rtol=1e-4)


def _grown(xs):
    return [xs[0], xs[4], xs[2]]


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (4, _grown, "growth of the batch from one step of xs to the next is 1"),
        (4, lambda xs: xs[::-1], "xs"),
        (4, lambda xs: [], "xs must be a list"),
        (4, lambda xs: [*xs, np.zeros((1, 4), np.float32)], r"xs\[5\] is float32\[1, 4\]"),
        (4, lambda xs: [*xs, np.zeros((1, 3))], r"xs\[5\] is float64"),
        (4, lambda xs: xs[1:], r"batch size of xs\[0\] is 3, but must be 4"),
        (2, lambda ws: [[w.T for w in ws[0]]], r"ws\[0\]\[0\] is \[3, 5\], but must be \[5, 3\]"),
        (2, lambda ws: [ws[0][:6]], r"ws\[0\] must be a list of 8"),
        (2, lambda ws: ws * 2, "ws must be a list of 1 lists"),
        (3, lambda bs: [[*bs[0][:7], bs[0][7][:4]]], r"bs\[0\]\[7\] is \[4\]"),
        (3, lambda bs: [[b.astype(float) for b in bs[0]]], r"bs\[0\]\[0\] is float64, but xs is float32"),
        (1, lambda cx: cx[:, :2], r"cx is \[1, 2, 5\]"),
        (0, lambda hx: hx[0], r"hx is \[4, 5\]"),
    ],
)
def test_bad_arguments_are_named(position, change, message):
    case = stack("lstm", LENGTHS)
    case.arguments[position] = change(case.arguments[position])
    with pytest.raises(InputError, match=f"n_step_lstm: .*{message}"):
        case()


@pytest.mark.parametrize(
    "keywords", [{"dropout_ratio": 1}, {"dropout_ratio": -0.1}, {"seed": 0.5}, {"activation": "elu"}]
)
def test_bad_options_are_named(keywords):
    with pytest.raises(InputError, match=next(iter(keywords))):
        stack("rnn", LENGTHS)(**keywords)


@pytest.mark.parametrize(("rows", "more"), [(3, ()), (2, (2,))])
def test_lstm_reads_interleaved_gates_and_keeps_the_other_rows(rows, more):
    random = np.random.default_rng(0)
    c_prev, x = (random.standard_normal((*shape, *more), np.float32) for shape in [(3, 5), (rows, 20)])
    a, i, f, o = (x[:, gate::4] for gate in range(4))
    c = np.tanh(a) / (1 + np.exp(-i)) + c_prev[:rows] / (1 + np.exp(-f))
    close(nn.lstm(c_prev, x), [np.concatenate([c, c_prev[rows:]]), np.tanh(c) / (1 + np.exp(-o))], 1e-6)
    with pytest.raises(InputError, match="lstm: x is"):
        nn.lstm(c_prev, x[:, 1:])
