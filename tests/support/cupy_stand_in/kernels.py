"""CuPy's raw kernels, which the emulator runs, and cuBLAS, which NumPy does. Both check their arguments."""

import ctypes
import re
from functools import cache, partial
from weakref import WeakValueDictionary

import numpy as np
from cuda.bindings.driver import CUfunction_attribute, CUresult

from cellfuse.runtime.cuda.emulator import emulator
from tests.support.cupy_stand_in.machine import CARDS, CUDADriverError, machine
from tests.support.cupy_stand_in.streams import get_current_stream

DEFAULT_SHARED_BYTES, PARAMETER_BYTES, PORTABLE_CLUSTER = 48 << 10, 32764, 8
CUBLAS_OP_N, CUBLAS_OP_T = 0, 1
CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT = 68, -1
CUDA_R_32F, CUDA_R_16F = 0, 2

_functions = WeakValueDictionary()  # by handle


@cache
def _compiled(code):
    """Each kernel's entry point and cluster size, by name."""
    found = re.findall(
        r"__global__ void (?:__launch_bounds__\S+ (?:\d\) )?)?(?:__cluster_dims__.(\d+), 1, 1. )?(\w+)\(",
        code,
    )
    entries = emulator().compile(code, [name for _, name in found if f"{name}()" not in code])
    return {name: (entries.get(name), int(cluster or 1)) for cluster, name in found}


class CompileException(Exception):
    __module__ = "cupy.cuda.compiler"


class Function:
    def __init__(self, code, name):
        self.gpu, self.ptr = machine.ensure_context(), id(self)
        if CARDS[self.gpu].major < 8 and "cf_multiply<16>" in code:
            raise CompileException("Feature '.m16n8k16' requires .target sm_80 or higher")
        self.name, (self.entry, self.cluster) = name, _compiled(code)[name]
        self.limits = CARDS[self.gpu].limits
        self.shared_bytes, self.largest_cluster = DEFAULT_SHARED_BYTES, PORTABLE_CLUSTER
        _functions[self.ptr] = self
        assert self.cluster == 1 or self.limits.clusters, "this GPU has no clusters"

    def __call__(self, grid, block, arguments, shared_mem=0, enable_cooperative_groups=False):
        """Takes its argument by value, at once. A size of 0 counts as 1."""
        (argument,), (threads,), (blocks, lanes) = arguments, block, (max(size, 1) for size in grid)
        if machine.before_launch:
            machine.before_launch()
        together = blocks * lanes if enable_cooperative_groups else self.cluster
        if (
            machine.current_gpu() != self.gpu
            or (argument.size != 1 or argument.nbytes > PARAMETER_BYTES)
            or (threads > 1024 or shared_mem > self.shared_bytes)
            or (blocks % self.cluster or self.cluster > self.largest_cluster)
            or together > self.limits.multiprocessors
        ):
            raise CUDADriverError("CUDA_ERROR_INVALID_VALUE")
        machine.counts["launch"] += 1
        shape = blocks, lanes, threads, shared_mem, together
        machine.submit(
            get_current_stream().ptr, partial(emulator().run, self.name, self.entry, argument.copy(), shape)
        )


class RawKernel:
    local_size_bytes = 0

    def __init__(self, code, name):
        self.kernel = Function(code, name)

    def _allow_shared(self, size):
        if size > self.kernel.limits.shared_bytes:
            raise CUDADriverError("CUDA_ERROR_INVALID_VALUE")
        self.kernel.shared_bytes = size

    max_dynamic_shared_size_bytes = property(None, _allow_shared)


class RawModule:
    def __init__(self, code):
        self.get_function = partial(RawKernel, code)


def funcSetAttribute(handle, attribute, value):
    assert attribute == int(CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED)
    _functions[handle].largest_cluster = 16 if value else PORTABLE_CLUSTER


def occupancyMaxActiveBlocksPerMultiprocessor(handle, threads, shared_bytes):
    return int(threads <= 1024 and shared_bytes <= _functions[handle].shared_bytes)


def cuOccupancyMaxActiveClusters(handle, config):
    """A call of the driver, which needs a context but makes none."""
    function, size = _functions[int(handle)], config.attrs[0].value.clusterDim.x
    if machine.thread.contexts[-1] != function.gpu or size > function.largest_cluster:
        return CUresult.CUDA_ERROR_INVALID_VALUE, None
    return CUresult.CUDA_SUCCESS, next(count for most, count in function.limits.clusters if most >= size)


class CUBLASError(RuntimeError):
    __module__ = "cupy_backends.cuda.libs.cublas"


def _floats(address, shape=(), strides=(), kind=CUDA_R_32F):
    dtype = {CUDA_R_32F: np.float32, CUDA_R_16F: np.float16}[kind]
    first = np.frombuffer((ctypes.c_char * 4).from_address(address), dtype)
    return np.lib.stride_tricks.as_strided(first, shape, [first.itemsize * stride for stride in strides])


def gemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, *rest):
    """Matrices are column-major, and a leading dimension is at least 1 and at least the stored rows."""
    a, b, beta, c, (batch, *how) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
    assert how == [CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT] and a[1] == b[1] and c[1] == CUDA_R_32F
    if machine.queue(get_current_stream().ptr).captured is not None:
        raise NotImplementedError("CuPy does not call cuBLAS during a capture")
    operands = [(*a, transa, m, k), (*b, transb, k, n), (*c, 0, m, n)]
    if handle != machine.current_gpu() + 1 or min(m, n, k, batch) < 0:
        raise CUBLASError("CUBLAS_STATUS_INVALID_VALUE")
    if any(
        leading < max(columns if flipped else rows, 1)
        for _, _, leading, _, flipped, rows, columns in operands
    ):
        raise CUBLASError("CUBLAS_STATUS_INVALID_VALUE")
    alpha, beta = float(_floats(alpha)), float(_floats(beta))
    left, right, result = (
        _floats(
            address, (batch, rows, columns), (stride, leading, 1) if flipped else (stride, 1, leading), kind
        )
        for address, kind, leading, stride, flipped, rows, columns in operands
    )
    machine.counts["gemm"] += 1

    def multiply():
        result[...] = alpha * np.matmul(left, right, dtype=np.float32) + (beta * result if beta else 0)

    machine.submit(get_current_stream().ptr, multiply)


def sgemmStridedBatched(
    handle, transa, transb, m, n, k, alpha, a, lda, stride_a, b, ldb, stride_b, beta, c, ldc, stride_c, batch
):
    a, b, c = (a, CUDA_R_32F, lda, stride_a), (b, CUDA_R_32F, ldb, stride_b), (c, CUDA_R_32F, ldc, stride_c)
    how = CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT
    gemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, *a, *b, beta, *c, batch, *how)


def sgemm(handle, transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
    sgemmStridedBatched(handle, transa, transb, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta, c, ldc, 0, 1)
