"""A device that runs the same CUDA source and launch plan on the CPU, through g++ and `emulator.h`."""

from __future__ import annotations

import ctypes
import itertools
import math
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cellfuse.base.concurrency import hold_during_forks, once
from cellfuse.codegen.cuda.actions import H100
from cellfuse.codegen.cuda.source import ALIGNMENT, MAX_PARAMETER_BYTES, Launch, Module
from cellfuse.errors import BackendError, InternalError
from cellfuse.runtime.capacity import room_for
from cellfuse.runtime.cuda.device import Launcher, OutputType, StridedMatrix, Transfer, UnfitError

HEADER = Path(__file__).with_name("emulator.h")
POISON = np.uint32(0x7FF7DEAD)

# A misaligned vector access traps, as it does on a GPU.
_FLAGS = "-std=c++17 -w -shared -fPIC -fwrapv -fno-strict-aliasing -fcf-protection=none -U_FORTIFY_SOURCE"
_KERNEL_FLAGS = "-Og -fsanitize=alignment -fsanitize-undefined-trap-on-error"
_library_numbers = itertools.count()


def _build(source: str, flags: str, mode: int = ctypes.DEFAULT_MODE) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="cellfuse-") as folder:
        library = f"{folder}/kernels{next(_library_numbers)}.so"
        command = [*f"g++ {_FLAGS} {flags} -xc++".split(), "-include", str(HEADER), "-", "-o", library]
        built = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        if built.returncode:
            raise InternalError(f"g++ rejected the generated source:\n{built.stderr[:4000]}")
        return ctypes.CDLL(library, mode)


class _HostTransfer(Transfer):
    def __init__(self, device: Emulator, inputs: Sequence[Any], outputs: Sequence[OutputType]) -> None:
        self.device, self.given = device, outputs
        self.inputs = [np.require(array, requirements=["C", "A"]) for array in inputs]
        self.outputs = [
            device.allocate(math.prod(x[0]) * x[1].itemsize)[0].view(x[1]).reshape(x[0])
            if type(x) is tuple
            else x
            for x in outputs
        ]
        self.addresses = [array.ctypes.data for array in self.inputs + self.outputs]

    def results(self) -> list[Any]:
        return [x if x is given else x.copy() for x, given in zip(self.outputs, self.given, strict=True)]


class _Recording(threading.local):
    launches: list[Callable[[], None]] | None = None


class Emulator:
    """Poses as an H100, or as whatever `limits` says. New memory holds NaNs, so that a stray read shows."""

    name, tunes = "emulator", False
    refusals: tuple[type[Exception], ...] = ()

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise BackendError(
                "The cuda-emulated target runs only on Linux. Fix: use cpu, or run it on Linux."
            )
        if shutil.which("g++") is None:
            raise BackendError(
                "The cuda-emulated target needs g++ on the PATH. Fix: install g++, or use cpu."
            )
        self.limits = H100
        self.seed = 0  # of the order in which threads run
        self._scheduler = _build("", "-O2 -DCF_SCHEDULER", ctypes.RTLD_GLOBAL).cf_launch
        self._scheduler.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 5 + [ctypes.c_ulonglong]
        self._scheduler.restype = ctypes.c_bool
        self._lock = threading.Lock()  # there is one scheduler
        hold_during_forks(self._lock)
        self._recording = _Recording()

    def accepts(self, array: Any) -> bool:
        return type(array) is np.ndarray

    @contextmanager
    def transfer(self, inputs: Sequence[Any], outputs: Sequence[OutputType]) -> Iterator[Transfer]:
        # Each input may be copied, and each output is.
        fresh = [x for x in outputs if type(x) is tuple]
        copies = sum(x.nbytes for x in inputs) + 2 * sum(math.prod(x) * t.itemsize for x, t in fresh)
        with room_for(copies):
            yield _HostTransfer(self, inputs, outputs)

    def allocate(self, size: int) -> tuple[Any, int]:
        with room_for(size):
            memory = np.full((size + ALIGNMENT) // 4 + 1, POISON).view(np.uint8)
        skipped = -memory.ctypes.data % ALIGNMENT
        return memory[skipped : skipped + size], memory.ctypes.data + skipped

    def upload(self, data: np.ndarray) -> tuple[Any, int]:
        memory, address = self.allocate(data.size)
        memory[...] = data
        return memory, address

    def read(self, address: int, size: int) -> bytes:
        return ctypes.string_at(address, size)

    def spills(self, module: Module) -> bool:
        return False

    def load(self, module: Module) -> dict[Launch, Launcher]:
        for launch in module.launches:
            if launch.shared_bytes > self.limits.shared_bytes or launch.threads > 1024:
                raise UnfitError(f"{launch.name} needs more than the device has")
        if max(module.frame.itemsize, module.addresses.entry.itemsize) > MAX_PARAMETER_BYTES:
            raise UnfitError("a kernel's argument is too large")
        if self.limits.major < 8 and "cf_multiply<16>" in module.text():
            raise UnfitError("this device has no such tensor core instruction")
        if not module.launches:
            return {}
        entries = self.compile(module.text(), [launch.name for launch in module.launches])
        return {launch: partial(self._launch, launch, entries[launch.name]) for launch in module.launches}

    def compile(self, source: str, names: Sequence[str]) -> dict[str, Any]:
        """The entry point of each named kernel, for `run`."""
        entries = [f'extern "C" void run_{name}(const void* p) {{ cf_call({name}, p); }}' for name in names]
        library = _build("\n".join([source, *entries]), _KERNEL_FLAGS)
        return {name: getattr(library, f"run_{name}") for name in names}

    def run(self, name: str, entry: Any, argument: np.ndarray, shape: Sequence[int]) -> None:
        """Runs one grid. `shape` is its blocks, lanes, threads, shared bytes, and blocks resident at once."""
        with self._lock:
            self.seed += 1
            finished = self._scheduler(entry, argument.ctypes.data, *shape, self.seed)
        if not finished:
            raise InternalError(f"{name} deadlocked: some thread waits for one that never comes")

    def _launch(self, launch: Launch, entry: Any, blocks: int, argument: np.ndarray) -> None:
        if (recorded := self._recording.launches) is not None:
            recorded.append(partial(self._launch, launch, entry, blocks, argument.copy()))
            return
        together = blocks * launch.lanes if launch.cooperative else launch.cluster
        if blocks % launch.cluster or (launch.cooperative and together > self.limits.multiprocessors):
            raise InternalError(f"{launch.name} cannot be launched with {blocks} blocks")
        self.run(
            launch.name,
            entry,
            argument,
            (blocks, launch.lanes, launch.threads, launch.shared_bytes, together),
        )

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        recorded = self._recording.launches = []
        try:
            launches()
        finally:
            self._recording.launches = None

        def replay() -> None:
            for launch in recorded:
                launch()

        return replay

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
        assert self._recording.launches is None, "CuPy cannot capture cuBLAS"
        left, right, result = (
            np.lib.stride_tricks.as_strided(
                np.ctypeslib.as_array((ctypes.c_float * 1).from_address(x.address)).view(x.dtype),
                (batch, *shape),
                [x.dtype.itemsize * n for n in (x.batch_stride, x.row_stride, x.column_stride)],
            )
            for x, shape in zip(matrices, [(rows, inner), (inner, columns), (rows, columns)], strict=True)
        )
        with np.errstate(all="ignore"):
            result[...] = factor * np.matmul(left, right, dtype=np.float32) + (result if adds else 0)

    def finish(self) -> None:
        pass

    def seconds(self, work: Callable[[], None]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start


@once
def emulator() -> Emulator:
    return Emulator()
