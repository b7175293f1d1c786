"""Compiles CUDA source as CuPy would, but with no GPU, and reads the compiler's report."""

import re

from cuda.bindings import nvrtc


def _checked(result):
    failure, *values = result
    assert not int(failure), failure
    return values[0] if values else None


def compile_cubin(source, architecture):
    """The machine code, and the assembler's report."""
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], []))
    options = [f"--gpu-architecture={architecture}", "--ptxas-options=-v", "-ftz=true", "--std=c++17"]
    (failure,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
    _checked(nvrtc.nvrtcGetProgramLog(program, log))
    assert not int(failure), log.decode()
    cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
    _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    _checked(nvrtc.nvrtcDestroyProgram(program))
    return bytes(cubin), log.decode()


def spilled_bytes(source, architecture):
    """For each kernel."""
    _, log = compile_cubin(source, architecture)
    found = re.findall(r"Function properties for (\w+)\s.*?(\d+) bytes spill stores", log, re.DOTALL)
    assert len(found) >= source.count("__global__"), log
    return {name: int(size) for name, size in found}
