"""RNN, GRU and LSTM on every target, against onnxruntime and a float64 implementation."""

import numpy as np
import pytest

import cellfuse
from cases.cells import (
    ACTIVATIONS,
    GATES,
    activation_attributes,
    cell_case,
    random_cell_case,
)
from tests.support import TARGETS, assert_matches, run_onnxruntime

every_target = pytest.mark.parametrize("target", TARGETS)


def run_and_check(case, target, **tolerance):
    model = cellfuse.compile(case.model, target=target)
    case.check(model(case.feed), **tolerance)
    return model


def test_the_float64_implementation_agrees_with_onnxruntime():
    cases = [case for case in map(random_cell_case, range(150)) if case.suits_onnxruntime]
    assert len(cases) > 90
    for case in cases:
        exact = {name: array.astype(np.float32) for name, array in case.exact().items()}
        assert_matches(run_onnxruntime(case.model, case.feed), exact, 2e-5)


@every_target
@pytest.mark.parametrize("seed", range(18))
def test_random_cell(target, seed):
    run_and_check(random_cell_case(seed), target)


@pytest.mark.parametrize("target", ["numpy", "cpu"])
@pytest.mark.parametrize("seed", range(18, 60))
def test_more_random_cells_where_compiling_is_quick(target, seed):
    run_and_check(random_cell_case(seed), target)


@every_target
@pytest.mark.parametrize("seed", range(100, 106))
def test_random_ragged_cell_at_other_sizes(target, seed):
    case = random_cell_case(seed, steps=7, batch=5, lengths=True)
    model = run_and_check(case, target)
    for steps, batch in [(9, 8), (5, 4), (1, 1), (11, 3)]:
        other = case.resized(steps, batch, seed + 1)
        other.check(model(other.feed))
    assert model.compilations == 2


@every_target
@pytest.mark.parametrize(("cell", "first"), [("LSTM", 0), ("LSTM", 5), ("GRU", 7)])
def test_every_activation(target, cell, first):
    names = list(ACTIVATIONS)[first : first + 2 * (GATES[cell] - 1)]
    attributes = activation_attributes(names, np.random.default_rng(first))
    run_and_check(cell_case(cell, hidden=9, direction="bidirectional", **attributes), target)


@every_target
@pytest.mark.parametrize("cell", GATES)
def test_rows_of_length_zero_give_zeros_whatever_their_initial_state(target, cell):
    case = cell_case(cell, lengths=[0, 6, 0, 2], direction="bidirectional")
    model = run_and_check(case, target)
    none = case.resized(6, 4, lengths=[0, 0, 0, 0])
    assert not any(array.any() for array in model(none.feed).values())


@every_target
@pytest.mark.parametrize("cell", GATES)
def test_nan_in_a_real_step_stays_in_its_row(target, cell):
    case = cell_case(cell, clip=2.0)
    case.operands["X"][2, 1, 0] = np.nan
    case.operands["X"][3, 2, 0] = np.inf
    actual = cellfuse.compile(case.model, target=target)(case.feed)
    assert np.isnan(actual["Y"][2:, 0, 1]).all()
    assert_matches(actual, {name: x.astype(np.float32) for name, x in case.exact().items()}, 1e-5)


@every_target
@pytest.mark.parametrize(("cell", "empty"), [("RNN", "steps"), ("LSTM", "batch"), ("GRU", "inputs")])
def test_empty_axes(target, cell, empty):
    run_and_check(cell_case(cell, direction="bidirectional", **{empty: 0}), target)


@every_target
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-3), (np.float64, 1e-12)])
def test_other_precisions(target, dtype, tolerance):
    run_and_check(cell_case("LSTM", lengths=True, dtype=dtype), target, tolerance=tolerance)
