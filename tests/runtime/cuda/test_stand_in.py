"""The stand-in for CuPy catches the faults that it is there to catch."""

import numpy as np
import pytest


def test_a_missing_wait_gives_a_stale_value(stand_in):
    cuda, x = stand_in.cuda, stand_in.zeros(1)
    x.get()
    with cuda.Stream(non_blocking=True):
        x[...] = 1
        written = cuda.get_current_stream().record()
    assert x.get() == 0
    cuda.Stream.null.wait_event(written)
    assert x.get() == 1


def test_the_null_stream_takes_turns_with_blocking_streams(stand_in):
    x = stand_in.zeros(1)
    with stand_in.cuda.Stream():
        y = x + 1
    assert y.get() == 1


def test_the_end_of_a_with_undoes_use(stand_in):
    cuda = stand_in.cuda
    used = cuda.Stream().use()
    with cuda.Device(1):
        assert cuda.get_current_stream() == cuda.Stream.null
    assert cuda.get_current_stream() == used
    with cuda.Stream():
        pass
    assert cuda.get_current_stream() == cuda.Stream.null


def test_the_pool_splits_and_joins_blocks_within_one_stream(stand_in):
    cuda, pool = stand_in.cuda, stand_in.get_default_memory_pool()
    before = pool.total_bytes()
    with cuda.Stream():
        start = cuda.alloc(2000).ptr
        first, second = cuda.alloc(1), cuda.alloc(1)
        assert (first.ptr, second.ptr, pool.total_bytes() - before) == (start, start + 512, 2048)
        del first, second
        with cuda.Stream():
            assert cuda.alloc(1).ptr != start
        assert cuda.alloc(2048).ptr == start


def test_leaving_a_device_gives_the_earlier_one_a_context(stand_in):
    with stand_in.cuda.Device(1):
        assert stand_in.machine.contexts == {1}
    assert stand_in.machine.contexts == {0, 1}


def test_cublas_checks_the_leading_dimension_of_a_single_column(stand_in):
    cuda, numbers = stand_in.cuda, np.float32([1, 0])
    one, zero, x = numbers.ctypes.data, numbers[1:].ctypes.data, stand_in.zeros(4, np.float32).data.ptr
    with pytest.raises(RuntimeError, match="INVALID_VALUE"):
        cuda.cublas.sgemm(cuda.device.get_cublas_handle(), 0, 0, 1, 1, 4, one, x, 1, x, 1, zero, x, 1)
