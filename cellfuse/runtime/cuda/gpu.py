"""A real GPU, through CuPy."""

from __future__ import annotations

import ctypes
import gc
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np

from cellfuse.base.concurrency import cached_property, once
from cellfuse.codegen.cuda.actions import Limits
from cellfuse.codegen.cuda.source import Launch, Module
from cellfuse.errors import BackendError
from cellfuse.runtime.arrays.current import CUDA_ERRORS, Owned, cupy, driver, on_gpu
from cellfuse.runtime.arrays.installing import what_to_install
from cellfuse.runtime.capacity import OutOfMemoryError
from cellfuse.runtime.cuda.device import Launcher, OutputType, StridedMatrix, Transfer, UnfitError
from cellfuse.runtime.cuda.transfers import transfer_for

TRIGONOMETRY_STACK = 48  # bytes of local memory in which sin, cos and tan reduce huge arguments
CLUSTER_SIZES = (2, 4, 8, 16)
_NO_MEMORY = 2  # cudaErrorMemoryAllocation, for which CuPy has no name


def current_gpu() -> Gpu:
    try:
        return gpu(cupy.cuda.runtime.getDevice())
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise BackendError(
            f"No usable GPU ({error}). Fix: check that nvidia-smi lists one, and {what_to_install()}; "
            "or use the cpu target (or cuda-emulated, to test the CUDA kernels)."
        ) from error


@once
def gpu(ordinal: int) -> Gpu:
    return Gpu(ordinal)


def _allow(kernel: Any, shared_bytes: int, cluster: int) -> None:
    """Lets a kernel use more shared memory, and larger clusters, than it may by default."""
    kernel.max_dynamic_shared_size_bytes = shared_bytes
    if cluster > 8:
        large_clusters = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        cupy.cuda.driver.funcSetAttribute(kernel.kernel.ptr, int(large_clusters), 1)


def _resident_clusters(kernel: Any, size: int, threads: int, shared_bytes: int) -> int:
    dimensions = driver.CUlaunchAttribute()
    dimensions.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    dimensions.value.clusterDim.x, dimensions.value.clusterDim.y, dimensions.value.clusterDim.z = size, 1, 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = size, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.attrs, config.numAttrs = shared_bytes, [dimensions], 1
    failure, count = driver.cuOccupancyMaxActiveClusters(driver.CUfunction(kernel.kernel.ptr), config)
    return 0 if int(failure) else int(count)


class Gpu:
    tunes = True

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.properties = cupy.cuda.runtime.getDeviceProperties(ordinal)
        self.name = self.properties["name"].decode()

    @cached_property
    def limits(self) -> Limits:
        shared_bytes, clusters = self.properties["sharedMemPerBlockOptin"], []
        if self.properties["major"] >= 9:
            with on_gpu(self.ordinal):
                probe = cupy.RawKernel('extern "C" __global__ void probe() {}', "probe")
                _allow(probe, shared_bytes, max(CLUSTER_SIZES))
                clusters = [
                    (size, _resident_clusters(probe, size, 32, shared_bytes)) for size in CLUSTER_SIZES
                ]
        count = self.properties["multiProcessorCount"]
        return Limits(count, shared_bytes, tuple(clusters), major=self.properties["major"])

    @property
    def refusals(self) -> tuple[type[Exception], ...]:
        return (*CUDA_ERRORS, cupy.cuda.cublas.CUBLASError)

    def accepts(self, array: Any) -> bool:
        return hasattr(array, "__dlpack__")

    def transfer(
        self, inputs: Sequence[Any], outputs: Sequence[OutputType]
    ) -> AbstractContextManager[Transfer]:
        return transfer_for(inputs, outputs, gpu)

    def allocate(self, size: int) -> tuple[Any, int]:
        """Allocates from the driver. CuPy's pool would keep each outgrown block, and for one stream only."""
        pool = cupy.get_default_memory_pool()
        if 0 < (limit := pool.get_limit()) < pool.used_bytes() + size:
            raise OutOfMemoryError(f"the GPU has no room for {size:,} bytes under CuPy's limit of {limit:,}")
        if (memory := _try_allocating(size)) is None:
            gc.collect()
            pool.free_all_blocks()
            if (memory := _try_allocating(size)) is None:
                raise OutOfMemoryError(f"the GPU has no room for {size:,} more bytes")
        return Owned(self.ordinal, memory), memory.ptr

    def upload(self, data: np.ndarray) -> tuple[Any, int]:
        memory, address = self.allocate(data.size)
        runtime, stream = cupy.cuda.runtime, cupy.cuda.get_current_stream()
        runtime.memcpyAsync(address, data.ctypes.data, data.size, runtime.memcpyHostToDevice, stream.ptr)
        stream.synchronize()
        return memory, address

    def read(self, address: int, size: int) -> bytes:
        runtime, stream = cupy.cuda.runtime, cupy.cuda.get_current_stream()
        pinned = cupy.cuda.alloc_pinned_memory(size)
        runtime.memcpyAsync(pinned.ptr, address, size, runtime.memcpyDeviceToHost, stream.ptr)
        stream.synchronize()
        return ctypes.string_at(pinned.ptr, size)

    @contextmanager
    def _kernels(self, module: Module) -> Iterator[dict[Launch, Any]]:
        """Compiles the module, with its GPU current. CuPy caches the result, in memory and on disk."""
        with on_gpu(self.ordinal):
            cupy.cuda.runtime.free(0)  # gives a new thread the context that the driver's calls need
            compiled = cupy.RawModule(code=module.text())
            try:
                yield {launch: compiled.get_function(launch.name) for launch in module.launches}
            except (cupy.cuda.compiler.CompileException, cupy.cuda.driver.CUDADriverError) as error:
                raise UnfitError(str(error)) from error

    def spills(self, module: Module) -> bool:
        stack = TRIGONOMETRY_STACK if re.search(r"\b(sin|cos|tan)f?\(", module.text()) else 0
        with self._kernels(module) as kernels:
            return any(kernel.local_size_bytes > stack for kernel in kernels.values())

    def load(self, module: Module) -> dict[Launch, Launcher]:
        with self._kernels(module) as kernels:
            return {launch: self._launcher(launch, kernel) for launch, kernel in kernels.items()}

    def _launcher(self, launch: Launch, kernel: Any) -> Launcher:
        if launch.shared_bytes > self.limits.shared_bytes:
            raise UnfitError(f"{launch.name} needs {launch.shared_bytes} bytes of shared memory")
        _allow(kernel, launch.shared_bytes, launch.cluster)
        function, shape = kernel.kernel, (launch.threads, launch.shared_bytes)
        # CuPy shrinks a cooperative grid that does not fit. Ours need one block on each multiprocessor.
        fits = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(function.ptr, *shape) > 0
        if not fits or (launch.cluster > 1 and not _resident_clusters(kernel, launch.cluster, *shape)):
            raise UnfitError(f"{launch.name} cannot be resident")
        return partial(_launch, function, launch)

    def capture(self, launches: Callable[[], None]) -> Callable[[], None] | None:
        previous = cupy.cuda.get_current_stream()
        stream = cupy.cuda.Stream(non_blocking=True).use()  # `with` would not go back to `previous`
        try:
            stream.begin_capture()
            try:
                launches()
            finally:
                graph = Owned(self.ordinal, stream.end_capture())
        except CUDA_ERRORS:  # a fault of the launches themselves shows again when they are run
            return None
        finally:
            previous.use()
        return lambda: graph.resource.launch()

    def gemm(
        self,
        matrices: Sequence[StridedMatrix],
        batch: int,
        rows: int,
        columns: int,
        inner: int,
        factor: float,
        adds: bool,
    ) -> None:
        """Multiplies with cuBLAS. That is column-major, so it is asked for the transpose: right' @ left'."""
        if not batch * rows * columns:
            return
        cublas = cupy.cuda.cublas
        left, right, result = matrices
        flags = [cublas.CUBLAS_OP_N if x.column_stride == 1 else cublas.CUBLAS_OP_T for x in (right, left)]
        a, b, c = (
            _operand(right, inner, columns),
            _operand(left, rows, inner),
            _operand(result, rows, columns),
        )
        handle = cupy.cuda.device.get_cublas_handle()
        numbers = np.array([factor, adds], np.float32)
        alpha, beta = numbers.ctypes.data, numbers.ctypes.data + numbers.itemsize
        if left.dtype == np.float16:
            half, single = cupy.cuda.runtime.CUDA_R_16F, cupy.cuda.runtime.CUDA_R_32F
            typed = [(x[0], kind, *x[1:]) for x, kind in ((a, half), (b, half), (c, single))]
            how = cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT
            cublas.gemmStridedBatchedEx(
                handle,
                *flags,
                columns,
                rows,
                inner,
                alpha,
                *typed[0],
                *typed[1],
                beta,
                *typed[2],
                batch,
                *how,
            )
        elif batch == 1:
            cublas.sgemm(handle, *flags, columns, rows, inner, alpha, *a[:2], *b[:2], beta, *c[:2])
        else:
            cublas.sgemmStridedBatched(handle, *flags, columns, rows, inner, alpha, *a, *b, beta, *c, batch)

    def finish(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def seconds(self, work: Callable[[], None]) -> float:
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        start.record()
        work()
        end.record()
        end.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end)) / 1000


def _try_allocating(size: int) -> Any:
    try:
        return cupy.cuda.Memory(size)
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status != _NO_MEMORY:
            raise
    return None


def _operand(matrix: StridedMatrix, rows: int, columns: int) -> tuple[int, int, int]:
    """A matrix's address, leading dimension and batch stride, as cuBLAS takes them.

    The stride of an axis of size 1 or 0 may be anything, but cuBLAS checks it all the same.
    """
    by_rows = matrix.column_stride == 1
    leading = max(matrix.row_stride, columns, 1) if by_rows else max(matrix.column_stride, rows, 1)
    return matrix.address, leading, matrix.batch_stride


def _launch(function: Any, launch: Launch, blocks: int, argument: np.ndarray) -> None:
    grid, block = (blocks, launch.lanes), (launch.threads,)
    function(grid, block, (argument,), launch.shared_bytes, enable_cooperative_groups=launch.cooperative)
