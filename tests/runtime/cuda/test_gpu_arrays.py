"""Arrays that are already on the GPU: their kind, their stream, and what a repeated call costs."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cellfuse
from cases.cells import cell_case
from cellfuse.runtime.cuda import open_device
from tests.support import single_node_model


@pytest.fixture
def case():
    return cell_case("GRU", hidden=40, steps=9, lengths=True, direction="bidirectional")


@pytest.mark.parametrize("target", ["cuda-emulated", "cuda"])
@pytest.mark.usefixtures("cupy")
def test_a_repeated_call_is_one_graph(target, case, monkeypatch):
    device, replays = open_device(target), []
    capture = device.capture

    def counting(launches):
        replay = capture(launches)
        return lambda: replays.append(replay())

    model = cellfuse.compile(case.model, target=target)
    model(case.feed)
    monkeypatch.setattr(device, "capture", counting)
    for calls in (1, 2, 3):
        other = case.resized(9, 4, seed=calls)
        other.check(model(other.feed))
        assert len(replays) == calls


def test_a_dropped_model_frees_its_device_memory_at_once(case, monkeypatch):
    device, blocks = open_device("cuda-emulated"), []
    allocate = device.allocate

    def watched(*arguments, **keywords):
        memory, address = allocate(*arguments, **keywords)
        blocks.append(weakref.ref(memory.base))
        return memory, address

    monkeypatch.setattr(device, "allocate", watched)
    gc.disable()
    try:
        model = cellfuse.compile(case.model, target="cuda-emulated")
        for _ in range(3):
            model(case.feed)
        assert any(block() is not None for block in blocks)
        del model
        assert all(block() is None for block in blocks)
    finally:
        gc.enable()


def test_cupy_arrays_come_back_as_cupy_arrays(case, cupy):
    model = cellfuse.compile(case.model)
    feed = {name: cupy.asarray(array) for name, array in case.feed.items()}
    strided = feed | {"X": cupy.asfortranarray(feed["X"]), "sequence_lens": case.feed["sequence_lens"]}
    results = [model(given) for given in (feed, feed, feed, strided)]
    for result in results:
        assert all(isinstance(array, cupy.ndarray) for array in result.values())
        case.check({name: array.get() for name, array in result.items()})


def test_a_bad_length_on_the_gpu_is_an_input_error(case, cupy):
    model = cellfuse.compile(case.model)
    feed = {name: cupy.asarray(array) for name, array in case.feed.items()}
    for _ in range(3):
        with pytest.raises(cellfuse.InputError, match="is 99"):
            model(feed | {"sequence_lens": cupy.full(4, 99, np.int32)})
        case.check({name: array.get() for name, array in model(feed).items()})


@pytest.mark.gpu
def test_torch_tensors_follow_the_callers_stream_without_waiting_for_it():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no GPU")
    case = cell_case("LSTM", hidden=40, inputs=700, steps=100, batch=8, optional=("B",))
    model, x = cellfuse.compile(case.model), torch.tensor(case.feed["X"], device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for call in range(4):
            late = torch.zeros_like(x)
            torch.cuda._sleep(400_000_000)
            result = model(X=late.copy_(x))
            assert call < 2 or not stream.query()
            assert all(isinstance(tensor, torch.Tensor) and tensor.is_cuda for tensor in result.values())
            case.check({name: tensor.cpu().numpy() for name, tensor in result.items()})


def test_threads_with_streams_of_their_own(case, cupy):
    model = cellfuse.compile(case.model)

    def work(seed):
        other = case.resized(9, 4, seed)
        with cupy.cuda.Stream(non_blocking=True):
            feed = {name: cupy.asarray(array) for name, array in other.feed.items()}
            return other, [{name: x.get() for name, x in model(feed).items()} for _ in range(5)]

    with ThreadPoolExecutor(4) as pool:
        for other, results in pool.map(work, range(8)):
            for result in results:
                other.check(result)


@pytest.mark.parametrize("target", ["cuda-emulated", "cuda"])
@pytest.mark.usefixtures("cupy")
def test_a_tensor_past_the_limit_is_refused(target):
    feed = {"a": np.ones((46_300, 1), np.float32), "b": np.ones((1, 46_300), np.float32)}
    with pytest.raises(cellfuse.CellfuseError, match="2,143,690,000 elements"):
        cellfuse.compile(single_node_model("Add", feed), target=target)(feed)


def test_running_out_of_memory_is_a_backend_error(case, cupy):
    model, pool, large = (
        cellfuse.compile(case.model, target="cuda"),
        cupy.get_default_memory_pool(),
        case.resized(4000, 64),
    )
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + (16 << 20))
    try:
        with pytest.raises(cellfuse.BackendError, match=r"(?s)the GPU has no room.*largest buffers"):
            model(large.feed)
    finally:
        pool.set_limit(0)
    case.check(model(case.feed))
