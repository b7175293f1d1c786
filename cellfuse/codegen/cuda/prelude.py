"""Device functions that kernels call. A module holds only those that it uses, and needs no header.

Those in `INTRINSICS` are inline PTX; the emulator's header has its own version of each.
"""

import re

PORTABLE = {
    "cf_sigmoid": """
CF_DEVICE float cf_sigmoid(float x) { return __fdividef(1.0f, 1.0f + expf(-x)); }
CF_DEVICE double cf_sigmoid(double x) { return 1.0 / (1.0 + exp(-x)); }""",
    "cf_max": "template <class T> CF_DEVICE T cf_max(T a, T b) { return a > b || a != a ? a : b; }",
    "cf_min": "template <class T> CF_DEVICE T cf_min(T a, T b) { return a < b || a != a ? a : b; }",
    "cf_floordiv": "template <class T> CF_DEVICE T cf_floordiv(T a, T b) { return a / b - (a % b < 0); }",
    "cf_floormod": "template <class T> CF_DEVICE T cf_floormod(T a, T b) { return a % b + (a % b < 0 ? b : 0); }",
    "cf_div": """
template <class T> CF_DEVICE T cf_div(T a, T b) {
  return b == 0 ? 0 : (T)-1 < 0 && b == (T)-1 ? (T)(0ull - a) : a / b;
}""",
    "cf_rem": """
template <class T> CF_DEVICE T cf_rem(T a, T b) { return b == 0 || ((T)-1 < 0 && b == (T)-1) ? 0 : a % b; }""",
    "cf_shl": """
template <class T> CF_DEVICE T cf_shl(T a, T n) { return n + 0ull < 8 * sizeof(T) ? (a + 0ull) << n : 0; }""",
    "cf_shr": """
template <class T> CF_DEVICE T cf_shr(T a, T n) { return n + 0ull < 8 * sizeof(T) ? a >> n : a < 0 ? -1 : 0; }""",
    "cf_from_bfloat16": """
CF_DEVICE float cf_from_bfloat16(unsigned short bits) { return __uint_as_float((unsigned)bits << 16); }""",
    "cf_to_bfloat16": """
CF_DEVICE unsigned short cf_to_bfloat16(float x) {
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}""",
    "cf_checked": """
CF_DEVICE long long cf_checked(long long x, long long low, long long high, char* arena, int check, bool report) {
  if (x >= low && x <= high) return x;
  if (report && atomicCAS((int*)arena, 0, check + 1) == 0) ((long long*)arena)[1] = x;
  return low > 0 ? low : 0;
}""",
    "cf_highest": """
CF_DEVICE unsigned cf_highest(unsigned so_far, float4 v) {
  const unsigned words[] = {__float_as_uint(v.x), __float_as_uint(v.y), __float_as_uint(v.z), __float_as_uint(v.w)};
  for (unsigned word : words) so_far = word > so_far ? word : so_far;
  return so_far;
}""",
}

INTRINSICS = {
    "cf_shared": """
extern __shared__ float4 cf_shared_memory[];
CF_DEVICE char* cf_shared() { return (char*)cf_shared_memory; }""",
    "cf_global": "CF_DEVICE char* cf_global(char* p) { return __builtin_assume(__isGlobal(p)), p; }",
    "cf_from_float16": """
CF_DEVICE float cf_from_float16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}""",
    "cf_to_float16": """
CF_DEVICE unsigned short cf_to_float16(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
CF_DEVICE unsigned short cf_to_float16(double x) {
  unsigned short bits;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(x));
  return bits;
}""",
    "cf_prefetch": """
CF_DEVICE void cf_prefetch(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }""",
    "cf_publish": """
CF_DEVICE void cf_publish(float* p, float x) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(p), "r"(min(__float_as_uint(x), ~1u)) : "memory");
}""",
    "cf_poll": """
CF_DEVICE float4 cf_poll(const float4* p) {
  float4 v;
  asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "l"(p) : "memory");
  return v;
}""",
    "cf_cluster_sync": """
CF_DEVICE void cf_cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}""",
    "cf_inbox": r"""
// An inbox is an mbarrier that completes a phase once the expected bytes have been delivered.
CF_DEVICE unsigned cf_local(const void* p) { return (unsigned)__cvta_generic_to_shared(p); }
CF_DEVICE unsigned cf_remote(const void* p, int rank) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(cf_local(p)), "r"(rank));
  return address;
}
CF_DEVICE void cf_inbox_open(long long* inbox) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
               ::"r"(cf_local(inbox)) : "memory");
}
CF_DEVICE void cf_inbox_close(long long* inbox) {
  asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(cf_local(inbox)) : "memory");
}
CF_DEVICE void cf_inbox_expect(long long* inbox, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(cf_local(inbox)), "r"(bytes) : "memory");
}
CF_DEVICE void cf_inbox_wait(long long* inbox, int parity) {
  asm volatile("{\n.reg .pred done;\nagain:\n"
               "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;\n@!done bra again;\n}"
               ::"r"(cf_local(inbox)), "r"(parity) : "memory");
}
CF_DEVICE void cf_inbox_send(long long* inbox, int rank, float* p, float x) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
               ::"r"(cf_remote(p, rank)), "f"(x), "r"(cf_remote(inbox, rank)) : "memory");
}""",
}


def prelude_for(kernels: str) -> str:
    called = {"cf_inbox" if name.startswith("cf_inbox") else name for name in re.findall(r"cf_\w+", kernels)}

    def used(table: dict[str, str]) -> list[str]:
        return [text.strip() for name, text in table.items() if name in called]

    device_only = ["#define CF_DEVICE static __device__ __forceinline__", *used(INTRINSICS)]
    return "\n".join(["#ifndef CF_EMULATOR", *device_only, "#endif", *used(PORTABLE)])
