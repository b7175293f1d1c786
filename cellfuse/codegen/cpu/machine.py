"""What the schedules need to know about a processor."""

from __future__ import annotations

from dataclasses import dataclass

from cellfuse.base.concurrency import cached_property

CACHE_LINE = 64  # bytes, and the alignment of all memory that cellfuse lays out
FAR_BYTES = 16  # that arrive in a cycle from beyond the second cache
LEAST_PART = 15_000  # cycles of work for one thread, whose data must first come from another's cache
SHUFFLED_STRIDE = 4  # up to this stride, it is cheapest to load the gaps as well and shuffle them out
# These have vector code in float64, as every function has in float32. The rest call the C library.
VECTOR_DOUBLES = ("exp", "sigmoid", "tanh", "sin", "cos", "tan")


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str  # LLVM's name for it
    features: str  # as LLVM takes them: "+avx2,+fma"
    l1_bytes: int = 32 << 10
    l2_bytes: int = 1 << 20

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        """Whether it is 64-bit Arm."""
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_arm32(self) -> bool:
        return self.triple.startswith("armv7")

    @property
    def is_wasm(self) -> bool:
        """Whether it is WebAssembly, which cannot flush denormals and need not have a C library."""
        return self.triple.startswith("wasm32")

    @property
    def pointer_bits(self) -> int:
        return 32 if self.is_arm32 or self.is_wasm else 64

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @cached_property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512vl") else 32 if self.has("avx") else 16

    @property
    def registers(self) -> int:
        if self.pointer_bits == 32:
            return 16  # WebAssembly has those of the processor under it, and x86-64 has the fewest
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32

    @property
    def has_lane_masks(self) -> bool:
        """Whether a load or store of some lanes costs no more than one of all."""
        return self.vector_bytes == 64

    @property
    def has_vnni(self) -> bool:
        """Whether one instruction adds four products of bytes to each lane of a whole vector."""
        return self.has("avx512vnni" if self.vector_bytes == 64 else "avxvnni")

    @property
    def byte_levels(self) -> range:
        """The bytes that it can multiply by signed ones, four to a lane. AVX2 alone saturates beyond 127."""
        if self.is_arm:
            return range(-128, 128) if self.has("dotprod") else range(0)
        return range(256 if self.has_vnni else 128 if self.has("avx2") else 0)

    @property
    def multiplies_bytes(self) -> bool:
        """Whether it can multiply any bytes at all, as the exact products of a quantised model need."""
        return len(self.byte_levels) == 256

    @property
    def multiplies_pairs(self) -> bool:
        """Whether one instruction adds two products of bfloat16 to each lane."""
        return self.has("avx512bf16") and self.has("avx512vl")

    @property
    def widens_float16(self) -> bool:
        return self.is_arm or self.has("f16c")


AVX2 = Machine("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma,+f16c", l2_bytes=512 << 10)
NEON = Machine("aarch64-unknown-linux-gnu", "generic", "+neon", l1_bytes=64 << 10)
