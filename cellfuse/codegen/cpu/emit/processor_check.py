"""The test by which an exported object sees whether an x86-64 processor has the instructions that it uses."""

from __future__ import annotations

from cellfuse.codegen.cpu.emit.builder import Function, Val, byte_string, constant
from cellfuse.codegen.cpu.machine import Machine

CHECK = Val("@check_processor", "ptr")  # gives true if the processor suits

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
ANY_X86 = 'nounwind "target-cpu"="x86-64" "target-features"="+sse2,+xsave"'
_SUITS = Val("@processor_suits", "ptr")


def processor_check(machine: Machine, declarations: dict[str, str]) -> str:
    """The source of `CHECK`, or nothing if there is no test. It remembers a yes, as CPUID is slow in a VM."""
    needs = next((bits for feature, bits in _X86_NEEDS.items() if machine.has(feature)), None)
    if needs is None:
        return ""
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
    cpuid = f"define internal x86_64_sysvcc void @cpuid(i32, i32, ptr) naked noinline {ANY_X86}"
    return "\n".join(
        [
            f"{_SUITS.name} = internal global i8 0",
            f"{cpuid} prologue {byte_string(_CPUID)} {{ unreachable }}",
            f.text(f"internal i1 {CHECK.name}() {ANY_X86}"),
        ]
    )
