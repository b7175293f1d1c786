"""`ctc_loss`, `conv1d` and `logsumexp` against PyTorch."""

import random

import numpy as np
import pytest
from numpy.testing import assert_allclose

from cellfuse import InputError, jit, nn, value_and_grad

torch = pytest.importorskip("torch")
F = torch.nn.functional


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def assert_alike(ours, theirs, *arrays):
    """Compares the results, and the gradients of a sum that weighs each of their elements differently."""
    found = []
    for function, dtype in ((ours, torch.float32), (theirs, torch.float64)):
        leaves = [torch.tensor(x, dtype=dtype, requires_grad=True) for x in arrays]
        y = function(*leaves)
        found.append([y, *torch.autograd.grad(y, leaves, torch.tensor(normal(*y.shape), dtype=dtype))])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4, equal_nan=True, check_dtype=False)


def assert_ctc_alike(scores, *arguments, **options):
    given = list(map(torch.tensor, arguments))
    assert_alike(
        lambda x: nn.ctc_loss(x.log_softmax(-1), *given, **options),
        lambda x: F.ctc_loss(x.log_softmax(-1), *given, **options),
        scores,
    )


# Repeated labels that just fit, an empty target, repeated labels that do not fit, and two empty inputs.
TARGETS_OF_ROWS = np.array([[1, 1, 2, 2], [-1, 99, 0, 0], [3, 3, 3, 0], [2, 1, 3, 0], [0] * 4, [1, 0, 0, 0]])
RAGGED = TARGETS_OF_ROWS, np.array([6, 4, 4, 7, 0, 0]), np.array([4, 0, 3, 3, 0, 1])


@pytest.mark.parametrize(("reduction", "zero_infinity"), [("none", False), ("mean", True)])
def test_ctc_on_awkward_rows(reduction, zero_infinity):
    assert_ctc_alike(normal(7, 6, 4), *RAGGED, reduction=reduction, zero_infinity=zero_infinity)


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.thorough) for n in range(2, 8))])
def test_ctc_with_drawn_options(seed):
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    classes = draw.randint(2, 6)
    options = {"blank": draw.randrange(classes), "reduction": draw.choice(["none", "sum", "mean"])}
    options["zero_infinity"] = draw.random() < 0.5
    for _ in range(3):
        steps, rows, width = draw.randint(2, 30), draw.randint(2, 5), draw.randint(2, 9)
        targets = (options["blank"] + numbers.integers(1, classes, (rows, width))) % classes
        lengths, counts = numbers.integers(1, steps + 1, rows), numbers.integers(0, width + 1, rows)
        scores = 3 * normal(steps, rows, classes)
        if seed % 3 == 1:
            targets = targets[np.arange(width) < counts[:, None]]
        elif seed % 3 == 2:
            scores, targets, lengths, counts = scores[:, 0], targets[0, : counts[0]], lengths[0], counts[0]
        assert_ctc_alike(scores, targets, lengths, counts, **options)


@pytest.mark.parametrize(
    "target", [pytest.param(x, marks=pytest.mark.thorough) for x in ["cuda-emulated"]] + ["numpy"]
)
def test_ctc_has_the_true_derivative_and_ignores_padding(target):
    def loss(x):
        return nn.ctc_loss(x, *RAGGED, reduction="sum", zero_infinity=True)

    x = normal(7, 6, 4).astype(np.float64)  # which need not be normalised
    x[np.arange(7)[:, None] >= RAGGED[1]], x[0, 3, 0] = np.nan, -np.inf
    step, change = jit(value_and_grad(loss), target=target), 1e-6 * normal(7, 6, 4)[::-1].astype(np.float64)
    slope = (step(x + change)[0] - step(x - change)[0]) / 2
    assert np.isfinite(slope)
    assert_allclose((step(x)[1] * change).sum(), slope, rtol=1e-6)


def test_ctc_of_no_labels_is_that_of_blanks():
    x = normal(3, 2, 4)
    assert_allclose(
        nn.ctc_loss(x, [], (3, 2), (0, 0), reduction="none"), [-x[:, 0, 0].sum(), -x[:2, 1, 0].sum()], 1e-6
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"log_probs": normal(5)}, r"log_probs is \[5\]"),
        ({"targets": [[1, 4], [1, 1]]}, "a label in targets"),
        ({"targets": [[1, -1], [1, 1]]}, "a label in targets"),
        ({"targets": [[1, 0], [1, 1]]}, "labels in targets that equal blank"),
        ({"targets": [[1.0, 2.0], [1.0, 1.0]]}, "targets must hold class numbers"),
        ({"targets": [[1, 2]]}, r"targets is \[1, 2\]"),
        ({"targets": [1, 2, 3, 1]}, "the sum of target_lengths"),
        ({"targets": [1, 2, 3], "target_lengths": [2**40, 1]}, "a length in target_lengths"),
        ({"input_lengths": [6, 5]}, "a length in input_lengths"),
        ({"input_lengths": [5]}, "input_lengths is"),
        ({"input_lengths": [5.0, 5.0]}, "input_lengths must be an integer"),
        ({"target_lengths": [3, 1]}, "a length in target_lengths"),
        ({"target_lengths": [-1, 1]}, "a length in target_lengths"),
        ({"target_lengths": [1, 1, 1]}, "target_lengths is"),
        ({"blank": 4}, "blank is 4"),
        ({"reduction": "max"}, "reduction is 'max'"),
    ],
)
def test_ctc_errors_name_the_argument(changes, message):
    given = {"targets": [[1, 2], [3, 0]], "input_lengths": [5, 4], "target_lengths": [2, 1]}
    with pytest.raises(InputError, match=message):
        nn.ctc_loss(**{"log_probs": normal(5, 2, 4), **given, **changes})


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 4, 11), (6, 2, 3), (6,)], {"stride": 2, "padding": 2, "dilation": (2,), "groups": 2}),
        ([(3, 9), (2, 3, 4)], {"padding": "same"}),
    ],
)
def test_conv1d(shapes, options):
    assert_alike(
        lambda *xs: nn.conv1d(*xs, **options),
        lambda *xs: F.conv1d(*xs, **options),
        *(normal(*x) for x in shapes),
    )


def test_a_pair_of_paddings_makes_conv1d_causal():
    assert nn.conv1d([[1.0, 2.0, 3.0]], [[[10.0, 1.0]]], padding=(1, 0)).tolist() == [[1, 12, 23]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": normal(5)}, r"x is \[5\]"),
        ({"x": normal(3, 2)}, "x has 2 steps"),
        ({"weight": normal(2, 4, 3)}, r"weight is \[2, 4, 3\]"),
        ({"bias": normal(1)}, r"bias is \[1\]"),
        ({"stride": 0}, "stride is 0"),
        ({"padding": -1}, "padding is -1"),
        ({"padding": "same", "stride": 2}, "padding is 'same'"),
    ],
)
def test_conv1d_errors_name_the_argument(changes, message):
    with pytest.raises(InputError, match=message):
        nn.conv1d(**{"x": normal(3, 5), "weight": normal(2, 3, 3), **changes})


@pytest.mark.parametrize(("axis", "keepdims"), [(None, False), (-1, True), ((0, 2), False)])
def test_logsumexp(axis, keepdims):
    x = 200 * normal(3, 4, 5)
    x[0, 0, 0] = -np.inf
    assert_alike(
        lambda x: nn.logsumexp(x, axis, keepdims), lambda x: x.logsumexp(axis or (0, 1, 2), keepdims), x
    )
