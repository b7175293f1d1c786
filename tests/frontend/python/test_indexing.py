"""Indexing and `at` on traced arrays give what NumPy's indexing and assignment give, or both refuse."""

from contextlib import suppress

import numpy as np
import pytest

import cellfuse

X = np.arange(60, dtype=np.float32).reshape(3, 4, 5)


def draw_item(rng):
    def bound():
        return [None, int(rng.integers(-7, 8)), int(rng.integers(-7, 8)), 10**20, -(10**20)][rng.integers(5)]

    shape = [(), (1,), (2,), (2, 1), (3,), (0,)][rng.integers(6)]
    integers = rng.integers(-3, 3, shape)
    return [
        *[slice(bound(), bound(), [None, 2, -1, -3][rng.integers(4)])] * 3,
        *(slice(None), None, ..., int(rng.integers(-4, 4)), np.asarray(integers), integers.tolist()),
        *(
            np.asarray(abs(integers), np.uint8),
            rng.random(rng.integers(3, 6)) < 0.5,
            rng.random((4, 5)) < 0.3,
        ),
    ][rng.integers(12)]


def assigned(x, index, values):
    x = x.copy()
    x[index] = values
    return x


def added(x, index, values):
    x = x.copy()
    np.add.at(x, index, values)
    return x


def assert_alike(plain, compiled):
    try:
        expected = plain()
    except (IndexError, ValueError, TypeError, OverflowError):
        with pytest.raises((cellfuse.CellfuseError, OverflowError, ValueError)):
            compiled()
    else:
        np.testing.assert_array_equal(compiled(), expected, strict=True)


@pytest.mark.parametrize("seed", range(48))
def test_random_indices(seed):
    rng = np.random.default_rng(seed)
    index = tuple(draw_item(rng) for _ in range(rng.integers(1, 5)))
    arrays = {n: item for n, item in enumerate(index) if isinstance(item, np.ndarray) and rng.random() < 0.7}

    def compiled(function):
        def traced(x, arrays, *others):
            return function(x, tuple(arrays.get(n, item) for n, item in enumerate(index)), *others)

        return cellfuse.jit(traced, target="numpy" if seed % 8 else "cpu")

    read = compiled(lambda x, index: x[index])
    write = compiled(lambda x, index, values: x.at[index].set(values))
    add = compiled(lambda x, index, values: x.at[index].add(values))
    for x in (X, np.concatenate([X, -X]), X[:2]):
        try:
            values = rng.integers(100, 200, x[index].shape[rng.integers(2) :]).astype(np.float32)
        except IndexError:
            values = np.float32(1)
            with suppress(cellfuse.CellfuseError):
                assert read(x, arrays).size == 0  # indices that select nothing are not looked at
                continue
        assert_alike(lambda: x[index], lambda: read(x, arrays))  # noqa: B023
        assert_alike(lambda: assigned(x, index, values), lambda: write(x, arrays, values))  # noqa: B023
        assert_alike(lambda: added(x, index, values), lambda: add(x, arrays, values))  # noqa: B023


VALUES = [
    -1.7,
    300,
    -1,
    True,
    float("nan"),
    [300, 1, 2],
    np.float32([0.5, -2.5, 7]),
    np.int64([[[1, 0, 257]]]),
]


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint8, np.int64, np.float16])
@pytest.mark.parametrize("values", VALUES, ids=str)
def test_values_are_converted_and_broadcast_as_numpy_does(dtype, values):
    x = np.arange(6).reshape(2, 3).astype(dtype)

    def added_in_place():
        result = x.copy()
        result[1] += values
        return result

    write, add = (
        cellfuse.jit(lambda x, method=method: getattr(x.at[1], method)(values), target="numpy")
        for method in ("set", "add")
    )
    assert_alike(lambda: assigned(x, 1, values), lambda: write(x))
    assert_alike(added_in_place, lambda: add(x))
