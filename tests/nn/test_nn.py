"""Losses, activations, metrics and the gradient-only functions, against PyTorch and scikit-learn."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cellfuse import InputError, jit, nn, value_and_grad
from tests.support.targets import TARGETS

torch = pytest.importorskip("torch")
metrics = pytest.importorskip("sklearn.metrics")
F = torch.nn.functional

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((6, 5), np.float32) * 3
X[0, :3] = 0, 40, -40
SOFT = RANDOM.random((6, 5), np.float32)
WEIGHT = SOFT[0] * 3
CLASSES = np.array([0, 4, -100, 2, 2, 1])
bce = nn.sigmoid_cross_entropy_with_logits

# Ours, PyTorch's, and their arguments.
TWINS = [
    (bce, partial(F.binary_cross_entropy_with_logits, reduction="none"), X, SOFT),
    (
        lambda x, y, w: bce(x, y, pos_weight=w),
        lambda x, y, w: F.binary_cross_entropy_with_logits(x, y, pos_weight=w, reduction="none"),
        *(X, SOFT, WEIGHT),
    ),
    (
        nn.log_loss,
        lambda p, y: -y * (p + 1e-4).log() - (1 - y) * (1 - p + 1e-4).log(),
        SOFT,
        SOFT[::-1].round(),
    ),
    (nn.softmax_cross_entropy, F.cross_entropy, X, CLASSES),
    (nn.softmax_cross_entropy, F.cross_entropy, X, CLASSES, WEIGHT),
    (
        partial(nn.softmax_cross_entropy, reduction="none"),
        partial(F.cross_entropy, reduction="none"),
        X.reshape(2, 5, 3),
        CLASSES.reshape(2, 3),
    ),
    (
        partial(nn.nll_loss, ignore_index=2, reduction="sum"),
        partial(F.nll_loss, ignore_index=2, reduction="sum"),
        X,
        CLASSES % 5,
        WEIGHT,
    ),
    (nn.cumsum, lambda x: x.flatten().cumsum(0), X),
    (partial(nn.cumsum, axis=0, exclusive=True, reverse=True), lambda x: x.flip(0).cumsum(0).flip(0) - x, X),
    (nn.layer_norm, lambda x, *more: F.layer_norm(x, [5], *more), X, WEIGHT, SOFT[1]),
    (partial(nn.softmax, axis=0), partial(F.softmax, dim=0), X),
    (nn.log_softmax, partial(F.log_softmax, dim=-1), X),
    *(
        (getattr(nn, name), getattr(F, name), X)
        for name in ["sigmoid", "tanh", "relu", "elu", "gelu", "softplus"]
    ),
    (nn.leaky_relu, F.leaky_relu, X[1:]),
]


@pytest.mark.parametrize("target", TARGETS)
def test_values_and_gradients_match_pytorch(target):
    def uneven(y):
        return (y * (y + 1)).sum()

    def everything(arguments):
        return [
            value_and_grad(lambda *given, f=f: (uneven(f(*given)), f(*given)), has_aux=True)(*given)
            for (f, *_), given in zip(TWINS, arguments, strict=True)
        ]

    results = jit(everything, target=target)([twin[2:] for twin in TWINS])
    for number, (((_, y), gradient), (_, peer, *given)) in enumerate(zip(results, TWINS, strict=True)):
        x, *others = (torch.tensor(a.astype(float) if a.dtype.kind == "f" else a) for a in given)
        expected = peer(x.requires_grad_(), *others)
        assert y.dtype == gradient.dtype == np.float32
        assert_allclose(y, expected.detach(), 1e-5, 1e-5, err_msg=f"twin {number}")
        assert_allclose(
            gradient, torch.autograd.grad(uneven(expected), x)[0], 1e-4, 1e-4, err_msg=f"twin {number}"
        )


def test_logits_of_any_size_are_stable():
    x, y = np.float32([-100, -20, 0, 20, 100, 20]), [1, 1, 1, 0, 0, 1]
    for keywords in ({}, {"pos_weight": 1}):
        assert_allclose(bce(x, y, **keywords), [100, 20, np.log(2), 20, 100, np.exp(-20)], 1e-5)


def test_ignored_labels_give_nothing_and_are_not_counted():
    x, y = np.float32([np.nan, 0, 0, np.inf]), np.float32([0, 1, 0.5, 0])
    loss, gradient = value_and_grad(lambda x, y: bce(x, y, ignore_index=0, normalize=True).sum())(x, y)
    assert_allclose([loss, *gradient], [np.log(2), 0, -0.25, 0, 0], 1e-6)
    assert_array_equal(bce(x, np.full(4, -100), normalize=True), 0)
    scores = np.float32([[1, 2, 3], [1, 0, -1], [0, 0, 0]])
    assert_allclose(nn.softmax_cross_entropy(scores, [2, -100, 0]), 0.75311, 2e-5)
    assert_allclose(nn.softmax_cross_entropy(scores, [2, 1, 0], [1, 2, 3], ignore_index=1), 0.58036, 2e-5)


def test_cumsum_shifts_and_keeps_the_type():
    assert_array_equal(
        nn.cumsum(np.float32([1, 1e9, 1]), exclusive=True), np.float32([0, 1, 1e9]), strict=True
    )
    for _ in range(3):
        assert_array_equal(nn.cumsum([5], exclusive=True), [0])
        assert_array_equal(
            nn.cumsum(np.int32([[1, 2], [3, 4]]), reverse=True), np.int32([10, 9, 7, 4]), strict=True
        )
        assert nn.cumsum(np.zeros((0, 3)), 1).shape == (0, 3)
    assert nn.cumsum(np.ones(4096, np.float16))[-1] == 4096


def scored(count, seed=0):
    random = np.random.default_rng(seed)
    scores = random.random(count, np.float32)
    scores[:2] = 0, 1
    return scores, (random.random(count) < scores).astype(int)


@pytest.mark.parametrize("target", TARGETS)
def test_auc_matches_scikit_learn(target):
    scores, labels = scored(40_000)
    areas = jit(
        lambda *given: [nn.auc(*given, n, curve) for curve in ("ROC", "PR") for n in (4095, 7)], target=target
    )
    fine_roc, coarse_roc, fine_pr, coarse_pr = areas(scores, labels)
    for fine, coarse, peer in [
        (fine_roc, coarse_roc, metrics.roc_auc_score),
        (fine_pr, coarse_pr, metrics.average_precision_score),
    ]:
        assert fine == pytest.approx(peer(labels, scores), abs=1e-3)
        assert coarse == pytest.approx(peer(labels, np.floor(scores.astype(float) * 7)), abs=1e-12)


def test_auc_reads_paddles_layouts():
    scores, labels = scored(50)
    expected = nn.auc(scores[5:], labels[5:])
    assert isinstance(expected, float)
    marked = np.where(np.arange(50) < 5, -1, 3 * labels)
    assert nn.auc(np.stack([1 - scores, scores], 1), marked[:, None]) == expected
    assert nn.auc(scores[5:, None], labels[5:] > 0) == expected
    assert nn.auc(scores, labels * 0) == nn.auc(scores, labels * 0 + 1) == nn.auc(scores[:0], labels[:0]) == 0


@pytest.mark.parametrize("slide_steps", [0, 1, 3])
def test_the_accumulator_scores_its_window(slide_steps):
    batches, metric = [scored(40 + seed, seed) for seed in range(5)], nn.Auc(slide_steps=slide_steps)
    for count, batch in enumerate(batches, 1):
        with pytest.raises(InputError, match="scores"):
            metric.update(batch[0] + 1, batch[1])
        window = batches[:count][-slide_steps:]
        assert (
            metric.update(*batch)
            == metric.compute()
            == nn.auc(*map(np.concatenate, zip(*window, strict=True)))
        )
    metric.reset()
    assert metric.compute() == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.auc([0.5, 1.0001], [0, 1]), "auc: the number of scores that lie outside 0..1 is 1"),
        (lambda: nn.auc([-1e-9, np.nan], [0, 1]), "scores that lie outside 0..1 is 2"),
        (lambda: nn.auc([0.5, 0.5], [0, np.nan]), "labels that are NaN"),
        (lambda: nn.auc([0.5, 0.5], [0, 1, 1]), r"labels is \[3\]"),
        (lambda: nn.auc(SOFT, CLASSES), r"scores is \[6, 5\]"),
        (lambda: nn.auc([0.5], [1], curve="pr"), "curve"),
        (lambda: nn.auc([0.5], [1], 0), "num_thresholds"),
        (lambda: nn.Auc(slide_steps=-1), "slide_steps"),
        (lambda: nn.log_loss(X, SOFT), "log_loss: .* in p "),
        (
            lambda: jit(lambda x: value_and_grad(lambda p: nn.log_loss(p, SOFT).sum())(x)[1])(X),
            "log_loss: .* in p ",
        ),
        (lambda: nn.log_loss(SOFT[:, :1], SOFT[:, 0]), r"label is \[6\], but p is \[6, 1\]"),
        (lambda: bce(CLASSES, CLASSES), "x must be a float"),
        (lambda: bce(X, SOFT, pos_weight=CLASSES), "pos_weight"),
        (lambda: bce([0.5, 0.5, 0.5], [-1, 1, -100]), "in label that lie outside 0..1 is 1.*ignore_index"),
        (lambda: jit(lambda x: value_and_grad(lambda x: bce(x, SOFT + 2).sum())(x)[1])(X), "in label"),
        (lambda: nn.log_loss([0.5, 0.5], [2, -100]), "log_loss: .* in label that lie outside 0..1 is 2"),
        (lambda: nn.softmax_cross_entropy(X, CLASSES % 5 + 1), "softmax_cross_entropy: a label is 5"),
        (lambda: bce([0.5, 0.5, 0.5], [1.5, -0.5, 1.001]), "in label that lie outside 0..1 is 2"),
        (lambda: nn.nll_loss(X, CLASSES % 5 - 1), "nll_loss: a label is -1"),
        (lambda: nn.nll_loss(X, SOFT[:, 0]), "label must hold class numbers"),
        (lambda: nn.nll_loss(X, CLASSES[1:]), r"label is \[5\]"),
        (lambda: nn.nll_loss(X, CLASSES, WEIGHT[1:]), r"weight is \[4\]"),
        (lambda: nn.nll_loss(X, CLASSES, reduction="avg"), "reduction"),
        (lambda: nn.cumsum(X, 2), "axis 2"),
        (lambda: nn.cumsum([[1], [1, 2]]), "x is not a regular nest"),
        (lambda: nn.cumsum(None), "cumsum: x"),
        (lambda: nn.cumsum(X, 0.5), "cumsum: .*integer"),
        (lambda: nn.scale_gradient(X, X), "scale"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_gradient_only_functions_change_nothing_going_forward():
    def loss(x, scale):
        return (
            x * nn.stop_gradient(x)
            + nn.flip_gradient(x)
            + nn.scale_gradient(x, 4)
            + nn.scale_gradient(x, scale)
        ).sum()

    step, tensor = jit(value_and_grad(loss)), torch.tensor(SOFT, requires_grad=True)
    for scale in (0.25, 7.0):
        value, gradient = step(SOFT, scale)
        assert_allclose(value, (SOFT * SOFT + 3 * SOFT).sum(), 1e-6)
        assert_allclose(
            [gradient, torch.autograd.grad(loss(tensor, scale), tensor)[0]], [SOFT + 3 + scale] * 2, 1e-6
        )
    assert step.compilations == 1
    for function in (nn.stop_gradient, nn.flip_gradient, partial(nn.scale_gradient, scale=2)):
        assert function(X) is X
        assert function(tensor).data_ptr() == tensor.data_ptr()


def test_the_mean_of_millions_of_equal_losses_is_exact():
    means = jit(lambda x: (x.mean(), (x.reshape(-1, 5) * np.ones_like(x[:5]).cumsum()).mean() / 3))
    for size in (10_000_005, 15, 131_075, 9_000_000):
        assert_allclose(means(np.full(size, 0.1, np.float32)), 0.1, 2e-5)
