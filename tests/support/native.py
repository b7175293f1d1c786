"""Runs a function of IR values as machine code and in the interpreter."""

import ctypes
import mmap
import sys
from dataclasses import replace

import numpy as np
import pytest

from cellfuse.base.options import Options
from cellfuse.codegen import pipeline
from cellfuse.codegen.cpu.machine import AVX2
from cellfuse.ir import ops
from cellfuse.ir.graph import Graph, TensorType
from cellfuse.ir.interpreter import interpret
from cellfuse.ir.scope import Scope
from cellfuse.runtime.cpu import jit
from cellfuse.runtime.cpu.executable import CpuExecutable
from tests.support import assert_matches

HOST = jit.host()
_needs_avx2 = pytest.mark.skipif(not HOST.has("avx2"), reason="this processor has no AVX2")
MACHINES = [
    pytest.param(HOST, id="host"),
    pytest.param(replace(AVX2, triple=HOST.triple), id="avx2", marks=_needs_avx2),
]
# Four lanes and no masked loads, as on NEON, but runnable here.
FOUR_LANES = replace(HOST, cpu="nehalem", features="+sse4.2") if HOST.is_x86 else HOST
SMALL_CACHES = replace(HOST, l1_bytes=1 << 10, l2_bytes=12 << 10)  # so that small cases count as large


def normal(*shape, dtype=np.float32):
    return np.random.default_rng([*shape, 1]).standard_normal(shape).astype(dtype)


def fenced(array, at_end=True):
    """A copy that touches an unreadable page at one end, so that a stray load crashes."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for page in (0, mmap.PAGESIZE + size):
        span = ctypes.c_void_p(memory.ctypes.data + page), ctypes.c_size_t(mmap.PAGESIZE)
        if sys.platform == "win32":
            assert ctypes.windll.kernel32.VirtualProtect(*span, 1, ctypes.byref(ctypes.c_ulong()))
        else:
            assert ctypes.CDLL(None).mprotect(*span, 0) == 0
    start = mmap.PAGESIZE + (size - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def trace(function, arrays, axes=()):
    """`axes` names each array's axes with a letter, or with "." where the size is fixed."""
    scope, symbols, parameters = Scope(), {}, []
    for array, letters in zip(arrays, axes or ["." * array.ndim for array in arrays], strict=True):
        for letter, size in zip(letters, array.shape, strict=True):
            if letter != "." and letter not in symbols:
                symbols[letter] = scope.symbol(letter, size)
        shape = [symbols[x].expr if x != "." else n for x, n in zip(letters, array.shape, strict=True)]
        parameters.append(ops.parameter(TensorType(array.dtype, tuple(shape))))
    results = function(*parameters)
    return Graph(
        tuple(parameters), tuple(results) if isinstance(results, list | tuple) else (results,)
    ), scope


def executable_of(graph, symbols=(), machine=HOST, threads=1):
    return CpuExecutable(pipeline.for_cpu(graph, symbols, machine).program, Options(threads=threads), machine)


def compiled(function, *arrays, machine=HOST, threads=1):
    graph, _ = trace(function, arrays)
    executable = executable_of(graph, [], machine, threads)
    return lambda *arguments: executable.run(arguments, {})


def check(function, *calls, machine=HOST, axes=(), tolerance=2e-5, threads=1):
    """Compiles for the first call, a list of arrays, and compares all of them with the interpreter."""
    graph, scope = trace(function, calls[0], axes)
    executable = executable_of(graph, scope.symbols, machine, threads)
    for arrays in calls:
        named = {
            x: n
            for a, letters in zip(arrays, axes, strict=False)
            for x, n in zip(letters, a.shape, strict=True)
        }
        sizes = {symbol: named[symbol.name] for symbol in scope.symbols}
        assert all(guard.holds(sizes) for guard in scope.guards)
        expected = interpret(graph, arrays, sizes)
        for at_end in (True, False):
            assert_matches(executable.run([fenced(x, at_end) for x in arrays], sizes), expected, tolerance)
    return executable
