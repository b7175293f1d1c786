"""A call leaves the current GPU and CUDA stream as they were, and its work is in order with the caller's."""

import importlib
import operator
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cellfuse
from cases.cells import cell_case
from cellfuse.base.options import Options
from cellfuse.runtime import targets
from cellfuse.runtime.arrays import device_of
from cellfuse.runtime.cuda import executor, tuning
from tests.support.cuda_graphs import graph_of, normal
from tests.support.cupy_stand_in.tensors import Torch


@pytest.fixture
def case():
    return cell_case("RNN", hidden=12, steps=5, batch=2, optional=("B",))


def check(case, results):
    case.check({name: x if isinstance(x, np.ndarray) else x.get() for name, x in results.items()})


def in_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def adder():
    return targets.build(graph_of(operator.add, normal(3, 4), normal(3, 4)), [], "cuda", Options())


@pytest.fixture
def torch(stand_in, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", torch := Torch())
    torch.stream = stand_in.cuda.Stream(non_blocking=True)
    return torch


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_stream_chosen_with_use_stays_current(cupy, case, on_gpu):
    def work():
        model, stream = cellfuse.compile(case.model, target="cuda"), cupy.cuda.Stream(non_blocking=True).use()
        for _ in range(3):  # launch by launch, then captured, then replayed
            results = model(X=cupy.asarray(case.feed["X"]) if on_gpu else case.feed["X"])
            assert cupy.cuda.get_current_stream() == stream
            check(case, results)

    in_a_new_thread(work)


def test_a_repeated_call_neither_waits_nor_allocates_nor_records_an_event(stand_in, case):
    model, x = cellfuse.compile(case.model), stand_in.asarray(case.feed["X"])
    for _ in range(3):
        model(X=x)
    stand_in.machine.counts.clear()
    results = model(X=x)
    assert set(stand_in.machine.counts) <= {"graph", "launch"}
    check(case, results)


@pytest.mark.parametrize("is_first", [False, True])
def test_tensors_and_cupy_arrays_in_one_call_wait_for_each_other(stand_in, torch, is_first):
    add, own = adder(), stand_in.cuda.Stream(non_blocking=True).use()
    for seed in range(3):
        x, y = normal(3, 4, seed=seed), normal(3, 4, seed=seed + 3)
        tensor, array = torch.tensor(x, 0), stand_in.asarray(y)
        (total,) = add.run([tensor, array] if is_first else [array, tensor], {})
        assert stand_in.cuda.get_current_stream() is own
        if is_first:
            array[...] = 0
            own.synchronize()
        else:
            with torch.working():
                tensor.array[...] = 0
            torch.stream.synchronize()
        np.testing.assert_array_equal(total.to_host() if is_first else total.get(), x + y)


def test_tensors_follow_pytorchs_stream(stand_in, torch):
    add, x, y = adder(), normal(4, 3).T, normal(3, 4)
    for stream in [torch.stream] * 3 + [stand_in.cuda.Stream.null]:
        torch.stream = stream
        (total,) = add.run([torch.tensor(x, 0), y], {})
        assert stand_in.cuda.get_current_stream() is stand_in.cuda.Stream.null
        np.testing.assert_array_equal(total.to_host(), x + y)


def test_a_new_stream_does_not_race_with_a_destroyed_one(stand_in, case):
    """CUDA may give the old one's handle to the new one while its work is still queued."""
    model, handles = cellfuse.compile(case.model), set()
    for _ in range(3):
        with stand_in.cuda.Stream(non_blocking=True) as stream:
            model(X=stand_in.asarray(case.feed["X"]))
            handles.add(stream.ptr)
        del stream
    assert len(handles) == 3


def test_streams_past_the_limit_take_over_an_arena_in_order(stand_in, case, monkeypatch):
    monkeypatch.setattr(executor, "KEPT_STREAMS", 2)
    model, calls = cellfuse.compile(case.model), []
    for seed in range(7):
        with stand_in.cuda.Stream(non_blocking=True) as stream:
            other = case.resized(5, 2, seed)
            x = stand_in.asarray(other.feed["X"])
            stand_in.machine.counts.clear()
            calls.append((stream, other, x, model(X=x)))
    assert not stand_in.machine.counts["wait"] and stand_in.machine.counts["malloc"] <= 2  # the outputs
    assert stand_in.machine.counts["graph"] == 1
    calls[-1][0].synchronize()
    assert calls[-3][0].done and not calls[-2][0].done
    for stream, other, _, results in calls:
        with stream:
            check(other, results)


def test_a_capture_that_another_thread_breaks_is_done_without(stand_in, case):
    model, machine = cellfuse.compile(case.model, target="cuda"), stand_in.machine
    model(case.feed)

    def synchronise():
        try:
            stand_in.cuda.runtime.deviceSynchronize()
        except RuntimeError:
            machine.counts["broken"] += 1

    machine.before_launch = lambda: in_a_new_thread(synchronise)
    other = case.resized(5, 2, seed=1)
    other.check(model(other.feed))
    assert (machine.counts["broken"], machine.counts["graph"]) == (1, 0)
    assert stand_in.cuda.get_current_stream() is stand_in.cuda.Stream.null
    machine.before_launch = None
    case.check(model(case.feed))
    assert machine.counts["graph"] == 1


@pytest.mark.parametrize("launches", [0, 1, 2])
def test_a_failed_launch_is_a_backend_error_and_spoils_no_later_call(stand_in, case, launches):
    model, machine = cellfuse.compile(case.model, target="cuda"), stand_in.machine

    def fail():
        if machine.counts["launch"] == launches:
            raise stand_in.cuda.driver.CUDADriverError("CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES")

    machine.before_launch = fail
    with pytest.raises(cellfuse.BackendError, match="CUDA failed: CUDA_ERROR_LAUNCH"):
        model(case.feed)
    machine.before_launch = None
    case.check(model(case.feed))


@pytest.mark.parametrize("target", ["auto", "cuda"])
def test_a_user_of_the_second_gpu_gets_no_context_on_the_first(stand_in, case, target, monkeypatch):
    """The calls come from a thread whose current GPU is the first, as every new thread's is."""
    monkeypatch.setattr("cellfuse.runtime.cuda.gpu.Gpu.tunes", True)
    monkeypatch.setattr(tuning, "TRIED", 1)
    stand_in.cuda.Device(1).use()
    x = stand_in.asarray(case.feed["X"])

    def work():
        model = cellfuse.compile(case.model, target=target)
        results = [model(X=x) for _ in range(3)]
        del model
        assert stand_in.cuda.runtime.getDevice() == 0
        return results

    for results in in_a_new_thread(work):
        assert results["Y"].device.id == 1
        check(case, results)
    assert stand_in.machine.contexts == {1}


def test_one_model_serves_gpus_of_two_kinds(stand_in, case):
    model = cellfuse.compile(case.model, target="cuda")
    for gpu in (2, 0, 2, 1, 0):
        with stand_in.cuda.Device(gpu):
            x = stand_in.asarray(case.feed["X"])
            case.check(model(case.feed))
        check(case, model(X=x))


@pytest.mark.parametrize("name", ["cellfuse.runtime.arrays.current", "cellfuse.runtime.cuda.gpu"])
def test_either_way_into_the_runtime_says_that_cupy_is_missing(stand_in, name, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", None)
        for loaded in {name, "cellfuse.runtime.arrays.current"}:
            patch.delitem(sys.modules, loaded)
        with pytest.raises(cellfuse.BackendError, match=r"needs CuPy.*pip install"):
            importlib.import_module(name)


def test_inputs_on_two_gpus_are_refused(stand_in):
    with stand_in.cuda.Device(1):
        x = stand_in.asarray(normal(3, 4))
    with pytest.raises(cellfuse.InputError, match="on GPUs 1 and 0"):
        adder().run([x, stand_in.asarray(normal(3, 4))], {})
    assert stand_in.cuda.runtime.getDevice() == 0


@pytest.mark.parametrize("is_torch", [False, True])
def test_long_lived_arrays_follow_the_current_stream_until_they_are_freed(stand_in, torch, is_torch):
    from cellfuse.runtime.arrays.current import StreamOrder

    first, second = (stand_in.cuda.Stream(non_blocking=True) for _ in range(2))

    def switch(stream):
        torch.stream = stream.use()

    switch(first)
    state = stand_in.full(4, 7.0)
    device = device_of(torch.Tensor(state) if is_torch else state)
    order, address = StreamOrder(0, state, device.current_stream), state.data.ptr
    order.follow()
    assert not stand_in.machine.counts["event"]
    switch(second)
    order.follow()
    copy = state.copy()
    del state, order
    switch(first)
    assert (reused := stand_in.zeros(4)).data.ptr == address and not reused.get().any()
    switch(second)
    assert copy.get().tolist() == [7] * 4


def test_long_lived_arrays_follow_the_default_streams_of_two_threads(stand_in):
    from cellfuse.runtime.arrays.current import StreamOrder

    def read():
        with stand_in.cuda.Stream.ptds:
            order.follow()
            return state.get()

    with stand_in.cuda.Stream.ptds:
        state = stand_in.full(4, 7.0)
        order = StreamOrder(0, state, device_of(state).current_stream)
    assert in_a_new_thread(read).tolist() == [7] * 4
