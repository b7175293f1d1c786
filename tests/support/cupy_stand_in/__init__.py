"""A stand-in for CuPy 14 and the CUDA driver, over the emulator, on which `cuda` runs without a GPU.

It follows their documented rules for streams, events, capture, the memory pool, contexts and cuBLAS. It has
three GPUs: two H100s and a T4. Tests get it from the fixtures `cupy` and `stand_in`.
"""

import gc
import importlib
import sys
from contextlib import contextmanager
from types import ModuleType

import cuda.bindings
import pytest
from cuda.bindings import driver

from cellfuse.runtime.arrays import torch as adapter_of_torch
from tests.support.cupy_stand_in import arrays, kernels, memory, streams
from tests.support.cupy_stand_in.machine import (
    CARDS,
    PER_THREAD,
    CUDADriverError,
    CUDARuntimeError,
    Machine,
    machine,
)

_USERS = [  # the modules that hold on to CuPy
    f"cellfuse.runtime.{name}"
    for name in ("arrays.current", "arrays.cupy", "cuda.host_results", "cuda.transfers", "cuda.gpu")
]
_SUCCESS = driver.CUresult.CUDA_SUCCESS


def _module(name, *taken, **members):
    """`taken` are pairs of a module and the names to take from it."""
    module = ModuleType(name)
    vars(module).update(
        {key: getattr(source, key) for source, keys in taken for key in keys.split()}, **members
    )
    return module


def _properties(gpu):
    card = CARDS[gpu]
    return {
        "name": card.name.encode(),
        "major": card.major,
        "sharedMemPerBlockOptin": card.limits.shared_bytes,
        "multiProcessorCount": card.limits.multiprocessors,
    }


def _retain_context(gpu):
    machine.contexts.add(int(gpu))
    return _SUCCESS, driver.CUcontext(int(gpu) + 1)


_driver = _module(
    driver.__name__,
    (driver, "CUfunction CUfunction_attribute CUlaunchAttribute CUlaunchAttributeID CUlaunchConfig"),
    cuDeviceGet=lambda gpu: (_SUCCESS, driver.CUdevice(gpu)),
    cuDevicePrimaryCtxRetain=_retain_context,
    cuCtxPushCurrent=lambda context: machine.thread.contexts.append(int(context) - 1) or (_SUCCESS,),
    cuCtxPopCurrent=lambda: (_SUCCESS, driver.CUcontext(machine.thread.contexts.pop() + 1)),
    cuOccupancyMaxActiveClusters=kernels.cuOccupancyMaxActiveClusters,
)
_runtime = _module(
    "cupy.cuda.runtime",
    (kernels, "CUDA_R_16F CUDA_R_32F"),
    CUDARuntimeError=CUDARuntimeError,
    memcpyHostToDevice=1,
    memcpyDeviceToHost=2,
    streamPerThread=PER_THREAD,
    getDevice=machine.current_gpu,
    setDevice=machine.set_gpu,
    getDeviceProperties=_properties,
    deviceSynchronize=machine.synchronize_gpu,
    hostRegister=memory.register,
    hostUnregister=memory.registered.pop,
    free=lambda null: machine.ensure_context(),
    memcpyAsync=lambda to, source, size, kind, stream: machine.copy(to, source, size, stream),
)
_cuda = _module(
    "cupy.cuda",
    (streams, "Device Event Stream get_current_stream get_elapsed_time"),
    Memory=memory.Memory,
    alloc=memory.pool.malloc,
    alloc_pinned_memory=memory.PinnedMemory.allocate,
    runtime=_runtime,
    driver=_module(
        "cupy.cuda.driver",
        (kernels, "funcSetAttribute occupancyMaxActiveBlocksPerMultiprocessor"),
        CUDADriverError=CUDADriverError,
    ),
    cublas=_module(
        "cupy.cuda.cublas",
        (kernels, "CUBLASError CUBLAS_OP_N CUBLAS_OP_T CUBLAS_COMPUTE_32F CUBLAS_GEMM_DEFAULT"),
        (kernels, "sgemm sgemmStridedBatched gemmStridedBatchedEx"),
    ),
    compiler=_module("cupy.cuda.compiler", (kernels, "CompileException")),
    device=_module("cupy.cuda.device", get_cublas_handle=lambda: machine.ensure_context() + 1),
)
cupy = _module(
    "cupy",
    (arrays, "ndarray asarray asfortranarray empty from_dlpack full zeros"),
    (kernels, "RawKernel RawModule"),
    cuda=_cuda,
    get_default_memory_pool=lambda: memory.pool,
    machine=machine,
)


def _reset():
    for gpu in range(len(CARDS)):
        machine.drain(gpu)
    memory.pool.free_all_blocks()
    machine.thread.__init__()
    streams.current.__init__()
    machine.contexts.clear()
    machine.counts.clear()
    machine.capacity, machine.before_launch, memory.pool.limit = Machine.capacity, None, 0


def _forget_users():
    for name in _USERS:
        package, _, module = name.rpartition(".")
        vars(importlib.import_module(package)).pop(module, None)
    adapter_of_torch._cupy_stream.cache_clear()
    return {name: sys.modules.pop(name) for name in _USERS if name in sys.modules}


@contextmanager
def installed():
    """Takes CuPy's place, with no context on any GPU. Loops get their first schedule, as on the emulator."""
    real_users = _forget_users()
    with pytest.MonkeyPatch.context() as patch:
        for module in (cupy, _cuda, _runtime):
            patch.setitem(sys.modules, module.__name__, module)
        patch.setattr(cuda.bindings, "driver", _driver)
        gc.disable()  # freeing what an earlier test left would wait for the GPU, and hide a missing wait
        _reset()
        try:
            patch.setattr("cellfuse.runtime.cuda.gpu.Gpu.tunes", False)
            yield cupy
        finally:
            gc.enable()
            importlib.import_module("cellfuse.runtime.cuda.host_results").forget()
            _reset()
            _forget_users()
            sys.modules.update(real_users)
