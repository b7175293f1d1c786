"""The processors and systems that a model can be exported for."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from cellfuse.codegen.cpu.machine import AVX2, NEON, Machine
from cellfuse.errors import InputError


@dataclass(frozen=True)
class InstructionSet:
    machine: Machine
    needs: str


_WASM = "+simd128,+bulk-memory,+bulk-memory-opt,+nontrapping-fptoint,+sign-ext"  # which came before SIMD
# Each architecture's first is its default. The host's own features play no part: the object runs elsewhere.
_INSTRUCTION_SETS = {
    "x86_64": {
        "avx2": InstructionSet(replace(AVX2, cpu="x86-64-v3"), "an x86-64 processor with AVX2 and FMA"),
        "avx512": InstructionSet(
            Machine(AVX2.triple, "x86-64-v4", f"{AVX2.features},+avx512vl"),
            "an x86-64 processor with AVX-512 F, BW, CD, DQ and VL",
        ),
        "avx512vnni": InstructionSet(
            Machine(AVX2.triple, "x86-64-v4", f"{AVX2.features},+avx512vl,+avx512vnni"),
            "an x86-64 processor with AVX-512 F, BW, CD, DQ, VL and VNNI",
        ),
        "avx512bf16": InstructionSet(
            Machine(AVX2.triple, "x86-64-v4", f"{AVX2.features},+avx512vl,+avx512vnni,+avx512bf16"),
            "an x86-64 processor with AVX-512 F, BW, CD, DQ, VL, VNNI and BF16",
        ),
        "sse2": InstructionSet(
            Machine(AVX2.triple, "x86-64", "+sse2", l2_bytes=256 << 10), "any x86-64 processor"
        ),
    },
    "aarch64": {
        "neon": InstructionSet(NEON, "any 64-bit Arm processor (ARMv8.0 with NEON)"),
        "dotprod": InstructionSet(
            replace(NEON, features="+neon,+dotprod"), "a 64-bit Arm processor with the dot product extension"
        ),
    },
    "armv7": {
        "neon": InstructionSet(
            Machine("", "generic", "+neon", l2_bytes=512 << 10), "a 32-bit Arm processor (ARMv7-A with NEON)"
        )
    },
    "wasm32": {"simd128": InstructionSet(Machine("", "mvp", _WASM), "a WebAssembly engine with SIMD")},
}
_ALIASES = {
    **{"x86-64": "x86_64", "amd64": "x86_64", "arm64": "aarch64"},
    **{"arm": "armv7", "armv7a": "armv7", "armv7l": "armv7"},
}
# LLVM ends the process over a triple that it cannot serve, so it only ever sees these spellings.
_SYSTEMS_OF_64_BITS = {
    r"|-(unknown-|pc-|none-)?linux(-gnu|-musl)?": "unknown-linux-gnu",
    r"-(unknown-|none-)?linux-android\d*": "unknown-linux-android",
    r"-apple-(darwin|macosx?)[\d.]*": "apple-macosx11.0",
    r"-apple-ios[\d.]*-sim(ulator)?": "apple-ios14.0-simulator",
    r"-(pc-|unknown-)?windows(-msvc)?": "pc-windows-msvc",
    r"-(pc-|unknown-|w64-)?(windows-gnu|mingw32)": "w64-windows-gnu",
}
_IOS = r"-apple-ios[\d.]*"
_SYSTEMS = {
    "x86_64": _SYSTEMS_OF_64_BITS | {_IOS: "apple-ios14.0-simulator"},
    "aarch64": _SYSTEMS_OF_64_BITS | {_IOS: "apple-ios12.0"},
    "armv7": {
        r"|-(unknown-|none-)?linux-(gnu|musl)eabihf": "unknown-linux-gnueabihf",
        r"-(unknown-|none-)?linux-androideabi\d*": "unknown-linux-androideabi",
    },
    "wasm32": {r"(-unknown){0,2}|(-unknown)?-(wasi(p[12])?|emscripten)": "unknown-unknown"},
}


def instruction_set(triple: str, name: str | None) -> InstructionSet:
    first, rest = re.findall(r"(x86-64|[^-]*)(.*)", triple, re.DOTALL)[0]
    architecture = _ALIASES.get(first, first)
    systems = _SYSTEMS.get(architecture, {})
    system = next((spelt for pattern, spelt in systems.items() if re.fullmatch(pattern, rest)), None)
    if system is None:
        raise InputError(
            f"cannot export for the triple {triple!r}. Fix: use x86_64 or aarch64, followed by -linux-gnu, "
            "-linux-android, -apple-darwin, -apple-ios, -pc-windows-msvc or -w64-mingw32; "
            "or armv7-linux-gnueabihf, armv7-linux-androideabi or wasm32."
        )
    choices = _INSTRUCTION_SETS[architecture]
    if name is not None and name not in choices:
        raise InputError(f"{architecture} has no instruction set {name!r}. Fix: use {' or '.join(choices)}.")
    chosen = choices[name or next(iter(choices))]
    return replace(chosen, machine=replace(chosen.machine, triple=f"{architecture}-{system}"))
