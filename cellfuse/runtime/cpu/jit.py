"""All that touches llvmlite: LLVM IR to object code, and object code into the process."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from cellfuse.base.concurrency import hold_during_forks
from cellfuse.codegen.cpu.machine import Machine
from cellfuse.runtime import cache as disk

_LIBRARIES_A_LINKER = 8

_library_numbers = itertools.count()
hold_during_forks(llvm.ffi.lib._lock)


@cache
def host() -> Machine:
    caches = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction" and level in ("1", "2"):
                caches[f"l{level}_bytes"] = int(size.removesuffix("K")) << 10
        except (OSError, ValueError):
            continue  # the defaults only cost some speed
    features = llvm.get_host_cpu_features().flatten()
    return Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, **caches)


@cache
def _target_machine(machine: Machine, effort: int) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, machine.features, effort, "pic", "small")


def object_code(source: str, machine: Machine, effort: int = 2) -> bytes:
    key = disk.key_of(source, compiler_name(machine), str(effort))
    if (code := disk.read(key)) is None:
        # A context never frees its types and constants, so each module has its own.
        with llvm.parse_assembly(source, llvm.create_context()) as module:
            module.triple = machine.triple
            module.verify()
            code = bytes(_target_machine(machine, effort).emit_object(module))
        disk.write(key, code)
    return code


def compiler_name(machine: Machine) -> str:
    """Names all that decides what object code results, apart from the source."""
    return f"{machine} {llvmlite.__version__} {llvm.llvm_version_info}"


@lru_cache(1)
def _linker(generation: int) -> Any:
    """A linker frees nothing until all its libraries have gone, so each serves only a few."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


def load(code: bytes, names: Sequence[str], imports: Mapping[str, int] | None = None) -> Any:
    """Links object code, and gives the addresses of the named functions. They last as long as the result."""
    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in names:
        library.export_symbol(name)
    for name, address in (imports or {}).items():
        library.import_symbol(name, address)
    number = next(_library_numbers)
    return library.link(_linker(number // _LIBRARIES_A_LINKER), f"cellfuse{number}")


def keep_forever(item: Any) -> None:
    """Keeps an object alive for good, since native code may use it while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))
