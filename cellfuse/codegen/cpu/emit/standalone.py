"""A generated module as an object for C programs: its weights inside, and one function to call."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cellfuse.codegen.cpu.emit.builder import NULL, Function, Val, constant
from cellfuse.codegen.cpu.emit.convention import FIRST_ARRAY, SLACK
from cellfuse.codegen.cpu.emit.module import generate
from cellfuse.codegen.cpu.machine import CACHE_LINE, Machine
from cellfuse.codegen.kernels import Program
from cellfuse.ir.symbolic import evaluate

NULL_POINTER, WRONG_PROCESSOR = -1, -2  # results. A positive one is the number of a failed check

# What a feature needs, with those that LLVM takes it to imply: the bits of ECX in CPUID's leaf 1, of EBX and
# ECX in its leaf 7, of EAX in subleaf 1 of that, and of XCR0, which says which registers the system saves.
_X86_NEEDS = {
    "avx512bf16": (0x3CD83201, 0xD0030128, 0x800, 0x20, 0xE6),
    "avx512vnni": (0x3CD83201, 0xD0030128, 0x800, 0, 0xE6),
    "avx512vl": (0x3CD83201, 0xD0030128, 0, 0, 0xE6),
    "avx2": (0x3CD83201, 0x128, 0, 0, 0x6),
}
# void cpuid(int leaf, int subleaf, int *eax_to_ecx), as bytes: llvmlite assembles only for the host.
_CPUID = bytes.fromhex(
    "4989d8"  # mov r8, rbx: the stack stays as it is, so the function needs no unwind codes
    "89f8"  # mov eax, edi
    "89f1"  # mov ecx, esi
    "4889d6"  # mov rsi, rdx
    "0fa2"  # cpuid
    "8906"  # mov [rsi], eax
    "895e04"  # mov [rsi+4], ebx
    "894e08"  # mov [rsi+8], ecx
    "4c89c3"  # mov rbx, r8
    "c3"  # ret
)
_ANY_X86 = 'nounwind "target-cpu"="x86-64" "target-features"="+sse2,+xsave"'
_SUITS = Val("@processor_suits", "ptr")
_ESCAPES = np.array([b"\\%02X" % byte for byte in range(256)])


def standalone(program: Program, machine: Machine, symbol: str, label: bytes) -> tuple[str, int]:
    """The source of `int symbol(workspace, inputs..., outputs...)`, and the bytes of its workspace.

    Every other name is internal, so that any number of models link together. `label` follows the weights.
    """
    module, weights = generate(program, machine)
    inputs, outputs = (
        [(Val(f"%{role}{n}", "ptr"), evaluate(x.size, {}) * x.dtype.itemsize) for n, x in enumerate(buffers)]
        for role, buffers in (("input", program.inputs), ("output", program.outputs))
    )
    workspace, declarations = Val("%workspace", "ptr"), dict[str, str]()
    needs = next((bits for feature, bits in _X86_NEEDS.items() if machine.has(feature)), None)
    f = Function(declarations)
    for pointer, size in [(workspace, 1), *inputs, *outputs]:
        if size:
            _return_if(f, f.op("icmp eq", pointer, NULL), NULL_POINTER)
    if needs:
        _return_if(
            f, f.op("xor", f.call_pointer(Val("@check_processor", "ptr"), "i1"), True), WRONG_PROCESSOR
        )
    start = f.at(workspace, f.op("and", f.op("sub", 0, _address(f, workspace)), CACHE_LINE - 1), "i8")
    written = [word for pointer, size in outputs for word in (pointer, f.at(pointer, size, "i8"))]
    spans, used, sources = f.table(written), 0, []
    for pointer, size in inputs:
        operands = pointer, constant(size), f.at(start, used, "i8"), spans, constant(len(outputs))
        sources.append(f.call_pointer(Val("@kept_apart", "ptr"), "ptr", *operands))
        used += -(-size // CACHE_LINE) * CACHE_LINE
    errors = f.table([constant(0), constant(0)])
    leading = [f.at(start, used, "i8"), Val("@weights", "ptr"), constant(1), errors]
    assert len(leading) == FIRST_ARRAY
    f.call_pointer(Val("@run", "ptr"), "void", f.table([*leading, *sources, *(x for x, _ in outputs)]))
    f.line(f"ret {f.convert('trunc', f.word(errors, 0), 'i32')}")
    parameters = ", ".join(map(str, [workspace, *(pointer for pointer, _ in (*inputs, *outputs))]))
    attributes = _ANY_X86 if machine.is_x86 else "nounwind"
    parts = [
        module.source.replace("define void @run(", "define internal void @run(", 1),
        _kept_apart(declarations),
        *([_processor_check(declarations, needs)] if needs else []),
        f.text(f"i32 @{symbol}({parameters}) {attributes}"),
        *(text for text in declarations.values() if text not in module.source),
    ]
    # Windows walks every stack through unwind tables, and profilers and debuggers do so elsewhere.
    parts = [part.replace("nounwind", "nounwind uwtable") for part in parts]
    parts.append(f"@weights = internal constant {_string(weights.tobytes() + label)}, align {CACHE_LINE}")
    return "\n".join(parts), CACHE_LINE + used + module.arena.layout({}).size + SLACK


def _string(data: bytes) -> str:
    return f'[{len(data)} x i8] c"{_ESCAPES[np.frombuffer(data, np.uint8)].tobytes().decode()}"'


def _address(f: Function, pointer: Val) -> Val:
    return f.convert("ptrtoint", pointer, "i64")


def _return_if(f: Function, condition: Val, result: int) -> None:
    with f.when(condition):
        f.line(f"ret i32 {result}")


def _kept_apart(declarations: dict[str, str]) -> str:
    """The input, or a copy if an output overlaps it, as when one buffer holds the old state and the new."""
    f = Function(declarations)
    data, spare, spans = (Val(name, "ptr") for name in ("%data", "%spare", "%spans"))
    size, count = Val("%size", "i64"), Val("%count", "i64")
    with f.loop(0, f.op("mul", count, 2), 2) as each:
        start, end = (f.word(spans, f.op("add", each.index, n), "ptr") for n in (0, 1))
        with f.when(
            f.op("and", f.op("icmp ult", data, end), f.op("icmp ult", start, f.at(data, size, "i8")))
        ):
            f.call("llvm.memcpy.p0.p0.i64", "void", spare, data, size, constant(False, "i1"))
            f.line(f"ret {spare}")
    f.line(f"ret {data}")
    return f.text(f"internal ptr @kept_apart({data}, {size}, {spare}, {spans}, {count}) nounwind")


def _processor_check(declarations: dict[str, str], needs: Sequence[int]) -> str:
    """A function that tests the processor's features. It remembers a yes, as CPUID is slow in a VM."""
    f = Function(declarations)
    with f.when(f.op("icmp ne", f.here(f"load atomic i8, {_SUITS} monotonic, align 1", "i8"), 0)):
        f.line("ret i1 true")
    registers = f.stack("i32", 3)

    def require(word: Val, bits: int) -> None:
        with f.when(f.op("icmp ne", f.op("and", word, bits), bits)):
            f.line("ret i1 false")

    for leaf, subleaf, wanted in ((1, 0, (0, 0, needs[0])), (7, 0, (0, *needs[1:3])), (7, 1, needs[3:4])):
        f.line(f"call x86_64_sysvcc void @cpuid(i32 {leaf}, i32 {subleaf}, {registers})")
        for position, bits in enumerate(wanted):
            if bits:
                require(f.load(f.at(registers, position, "i32"), "i32"), bits)
    require(f.call("llvm.x86.xgetbv", "i64", constant(0, "i32")), needs[4])
    f.line(f"store atomic i8 1, {_SUITS} monotonic, align 1")
    f.line("ret i1 true")
    cpuid = f"define internal x86_64_sysvcc void @cpuid(i32, i32, ptr) naked noinline {_ANY_X86}"
    return "\n".join(
        [
            f"{_SUITS.name} = internal global i8 0",
            f"{cpuid} prologue {_string(_CPUID)} {{ unreachable }}",
            f.text(f"internal i1 @check_processor() {_ANY_X86}"),
        ]
    )
