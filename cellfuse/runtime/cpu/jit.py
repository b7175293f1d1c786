"""All that touches llvmlite: LLVM IR to object code, and object code into the process."""

from __future__ import annotations

import ctypes
import itertools
import sys
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from cellfuse.base.concurrency import hold_during_forks
from cellfuse.codegen.cpu.machine import Machine
from cellfuse.errors import BackendError
from cellfuse.runtime import cache as disk

_LIBRARIES_A_LINKER = 8
LINKS_PARTS = sys.platform != "win32"  # whether a library may consist of several object files
# Code for this process has Windows' calling convention, but is ELF, which LLVM links best.
IN_PROCESS_FORMAT = "-elf" if sys.platform == "win32" else ""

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
    return Machine(
        llvm.get_process_triple() + IN_PROCESS_FORMAT, llvm.get_host_cpu_name(), features, **caches
    )


def require_usable_system() -> None:
    """Refuses a system on which generated code cannot run."""
    reason = None
    if sys.implementation.name != "cpython" or sys.maxsize < 2**62 or sys.byteorder != "little":
        reason = "it needs 64-bit CPython on a little-endian processor"
    elif sys.platform == "win32" and not host().is_x86:
        reason = "on Windows it needs the x86-64 build of Python"
    else:
        try:
            llvm.check_jit_execution()
        except OSError:
            reason = "a security policy, such as SELinux's, forbids this process to run code that it has made"
    if reason:
        raise BackendError(
            f"The cpu target cannot work here: {reason}. Fix: change that, or use target='numpy'."
        )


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


def load(
    code: bytes | Sequence[bytes], names: Sequence[str], imports: Mapping[str, int] | None = None
) -> Any:
    """Links object code, and gives the addresses of the named functions. They last as long as the result."""
    require_usable_system()
    objects = [code] if isinstance(code, bytes) else code
    if sys.platform == "win32":
        (only,) = objects
        return _WindowsLibrary(only, names, imports or {})
    library = llvm.JITLibraryBuilder().add_current_process()
    for part in objects:
        library.add_object_img(part)
    for name in names:
        library.export_symbol(name)
    for name, address in (imports or {}).items():
        library.import_symbol(name, address)
    number = next(_library_numbers)
    return library.link(_linker(number // _LIBRARIES_A_LINKER), f"cellfuse{number}")


class _WindowsLibrary(dict[str, int]):
    """llvmlite has only LLVM's older linker there. That reaches a DLL's functions, but not its variables."""

    def __init__(self, code: bytes, names: Sequence[str], imports: Mapping[str, int]) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        for name, address in imports.items():
            llvm.add_symbol(name, address)
        module = llvm.parse_assembly("")
        # The engine takes over the target machine. llvmlite's allocator keeps the sections within 2 GB.
        machine = llvm.Target.from_triple(host().triple).create_target_machine(codemodel="small")
        self.code, self.engine = code, llvm.create_mcjit_compiler(module, machine, use_lmm=True)
        self.engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self.engine.finalize_object()
        self.update({name: self.engine.get_global_value_address(name) for name in names})


def keep_forever(item: Any) -> None:
    """Keeps an object alive for good, since native code may use it while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))
