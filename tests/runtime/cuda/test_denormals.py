"""A GPU flushes float32 denormals in arithmetic and comparisons, and so does the emulator."""

import numpy as np
import pytest

from cellfuse.base.options import Options
from cellfuse.ir import ops
from cellfuse.ir.graph import BOOL, FLOAT32, FLOAT64
from cellfuse.runtime import targets
from tests.support.cuda_graphs import CUDA_TARGETS, graph_of

pytestmark = pytest.mark.parametrize("target", CUDA_TARGETS)


def run(target, function, *arrays):
    return targets.build(graph_of(function, *arrays), [], target, Options()).run(arrays, {})


def test_float32_is_flushed_unless_it_is_only_moved(target):
    def uses(x, small):
        moved = ops.where(small > 0, x, small)
        return moved, x * 1e30, small * small, ops.log(x), ops.exp(small - 100), ops.cast(x, FLOAT64), x > 0

    x, small = np.float32([1e-39, -1e-45]), np.float32([1e-20, 1e-21])
    moved, scaled, squared, logarithm, power, widened, positive = run(target, uses, x, small)
    assert moved.tobytes() == x.tobytes()
    assert not np.any([scaled, squared, power, widened, positive])
    assert logarithm.tolist() == [-np.inf, -np.inf]
    assert x[0] * np.float32(2) > 0  # the caller's own arithmetic is as it was


def test_float64_keeps_its_denormals_beside_float32(target):
    def uses(x, y, small):
        return x + x, ops.sum(x, 0), ops.log(x), x > 0, ops.cast(x, BOOL), y + y, ops.cast(small, FLOAT32)

    x = np.array([1e-310, 5e-324])
    y, small = np.float32([1e-39, 1e-45]), np.array([1e-40, 1e-44])
    doubled, total, logarithm, positive, true, *narrow = run(target, uses, x, y, small)
    assert doubled.tolist() == (x + x).tolist() and total == x.sum()
    np.testing.assert_allclose(logarithm, np.log(x), rtol=1e-14)
    assert positive.all() and true.all()
    assert not np.any(narrow)
