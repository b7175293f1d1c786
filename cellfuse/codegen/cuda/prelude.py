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
    "cf_span": """
// The largest magnitude in a row, and the least normal one, as twice their bits. `below_least` has 1 less in its exponent.
struct cf_span {
  unsigned peak = 0, below_least = ~0u;
  CF_MEMBER void join(cf_span other) {
    peak = other.peak > peak ? other.peak : peak;
    below_least = other.below_least < below_least ? other.below_least : below_least;
  }
  CF_MEMBER void take(const float (&values)[8]) {
    #pragma unroll
    for (int n = 0; n < 8; ++n) join({__float_as_uint(values[n]) * 2, __float_as_uint(values[n]) * 2 - (1 << 24)});
  }
  // Four neighbouring threads share a row. Its scale is NaN if it holds one, 0 if it is all zero, and negative if it loses bits.
  CF_MEMBER float scale() {
    #pragma unroll
    for (int mask = 1; mask < 4; mask *= 2)
      join({__shfl_xor_sync(~0u, peak, mask), __shfl_xor_sync(~0u, below_least, mask)});
    const unsigned exponent = max((int)(peak >> 24) - 14, 1), loses_bits = (below_least >> 24) + 15 < exponent;
    return __uint_as_float(peak > 0xff000000u ? 0x7fc00000u : peak >> 24 == 0 ? 0 : loses_bits << 31 | exponent << 23);
  }
};""",
    "cf_parts": "struct cf_parts { float4 part[2]; };  // eight numbers, as the bits of their high and low parts",
    "cf_halved": """
CF_DEVICE cf_parts cf_halved(const float (&values)[8], float scale) {
  const float inverse = __uint_as_float(0x7f000000u - (__float_as_uint(scale) & 0x7f800000u));
  float high[4], low[4];
  #pragma unroll
  for (int n = 0; n < 4; ++n) {
    const float a = values[2 * n] * inverse, b = values[2 * n + 1] * inverse;
    const unsigned pair = cf_pair(a, b);
    high[n] = __uint_as_float(pair);
    low[n] = __uint_as_float(cf_pair((a - cf_from_float16(pair)) * 2048, (b - cf_from_float16(pair >> 16)) * 2048));
  }
  return {{{high[0], high[1], high[2], high[3]}, {low[0], low[1], low[2], low[3]}}};
}""",
    "cf_load_eight": """
CF_DEVICE void cf_load_eight(float (&to)[8], const float* from) {
  const float4 a = ((const float4*)from)[0], b = ((const float4*)from)[1];
  to[0] = a.x, to[1] = a.y, to[2] = a.z, to[3] = a.w, to[4] = b.x, to[5] = b.y, to[6] = b.z, to[7] = b.w;
}""",
    "cf_multiply": """
// Adds 32 terms to 16 x 8 sums. One instruction of this GPU takes TERMS of them.
template <int TERMS> CF_DEVICE void cf_multiply(float4& sums, const cf_parts& right, float4 first, float4 second) {
  const float4 b = right.part[0];
  if constexpr (TERMS == 16) {
    cf_mma16(sums, first, b.x, b.y), cf_mma16(sums, second, b.z, b.w);
  } else {
    cf_mma8(sums, first.x, first.y, b.x), cf_mma8(sums, first.z, first.w, b.y);
    cf_mma8(sums, second.x, second.y, b.z), cf_mma8(sums, second.z, second.w, b.w);
  }
}
// The same from both parts. A tensor core truncates its sums, so the long ones are kept outside it.
template <int TERMS> CF_DEVICE void cf_multiply(
    float4& sums, const cf_parts& right, float4 first, float4 second, float4 first_low, float4 second_low) {
  float4 t = {};
  cf_multiply<TERMS>(t, right, first_low, second_low);
  cf_multiply<TERMS>(t, {{right.part[1]}}, first, second);
  t = {t.x * (1.0f / 2048), t.y * (1.0f / 2048), t.z * (1.0f / 2048), t.w * (1.0f / 2048)};
  cf_multiply<TERMS>(t, right, first, second);
  sums = {sums.x + t.x, sums.y + t.y, sums.z + t.z, sums.w + t.w};
}""",
    "cf_unscaled": """
// A sum without one operand's scale, or infinity if it cannot be trusted. Several may be added without overflow.
CF_DEVICE float cf_unscaled(float sum, float scale, float other_scale) {
  const float value = sum * fabsf(scale);
  const bool too_small = (fabsf(sum) < 1) & (((scale < 0) & (other_scale != 0)) | ((other_scale < 0) & (scale != 0)));
  return too_small | !(fabsf(value) < 1e36f) ? __uint_as_float(0x7f800000u) * fabsf(scale) : value;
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
    "cf_pair": """
CF_DEVICE unsigned cf_pair(float low, float high) {
  unsigned bits;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
#else
  asm("{ .reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
      : "=r"(bits) : "f"(low), "f"(high));
#endif
  return bits;
}""",
    "cf_mma16": """
CF_DEVICE void cf_mma16(float4& c, float4 a, float b0, float b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
      : "r"(__float_as_uint(a.x)), "r"(__float_as_uint(a.y)), "r"(__float_as_uint(a.z)), "r"(__float_as_uint(a.w)),
        "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}""",
    "cf_mma8": """
CF_DEVICE void cf_mma8(float4& c, float a0, float a1, float b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
      : "r"(__float_as_uint(a0)), "r"(__float_as_uint(a1)), "r"(__float_as_uint(b)));
}""",
    "cf_load_matrices": """
// Loads four 8 x 8 matrices of halves as a tensor core takes them. Each thread names one of their rows.
CF_DEVICE float4 cf_load_matrices(const float4* row) {
  unsigned x, y, z, w;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "r"((unsigned)__cvta_generic_to_shared(row)) : "memory");
  return {__uint_as_float(x), __uint_as_float(y), __uint_as_float(z), __uint_as_float(w)};
}""",
    "cf_copy": """
// Copies to shared memory in the background. `cf_copies_done` waits for all but the last PENDING batches.
#if __CUDA_ARCH__ >= 800
CF_DEVICE void cf_copy(float4* to, const float4* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               ::"r"((unsigned)__cvta_generic_to_shared(to)), "l"(__cvta_generic_to_global(from)) : "memory");
}
CF_DEVICE void cf_end_batch() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> CF_DEVICE void cf_copies_done() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }
#else
CF_DEVICE void cf_copy(float4* to, const float4* from) { *to = *from; }
CF_DEVICE void cf_end_batch() {}
template <int PENDING> CF_DEVICE void cf_copies_done() {}
#endif""",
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
    for name, text in reversed(PORTABLE.items()):  # each calls only intrinsics and those before it
        if name in called:
            called.update(re.findall(r"cf_\w+", text))

    def used(table: dict[str, str]) -> list[str]:
        return [text.strip() for name, text in table.items() if name in called]

    marks = ["#define CF_MEMBER __device__ __forceinline__", "#define CF_DEVICE static CF_MEMBER"]
    return "\n".join(["#ifndef CF_EMULATOR", *marks, *used(INTRINSICS), "#endif", *used(PORTABLE)])
