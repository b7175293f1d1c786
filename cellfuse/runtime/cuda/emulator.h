// Runs CUDA kernels on one CPU thread. Each CUDA thread is a fiber, and a seeded generator picks which
// runs next, so a missing barrier shows as a wrong result. Kernels include this header; built with
// CF_SCHEDULER, it is the scheduler that they call.
#define CF_EMULATOR
#define CF_DEVICE static inline
#define CF_MEMBER
#define __global__
#define __launch_bounds__(...)
#define __cluster_dims__(...)

struct cf_dim { unsigned x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct cf_inbox { int bytes; short armed, phase; };

extern "C" {
extern cf_dim threadIdx, blockIdx, gridDim;
char* cf_shared();
void* cf_remote(const void* local, int rank);
int __syncthreads_or(int predicate);
void cf_cluster_sync();
unsigned long long cf_shuffle(unsigned long long bits, int lane);
void cf_mma(float4* sums, const void* left, const void* right, int terms);
float4 cf_load_matrices(const float4* row);
void cf_copy(float4* to, const float4* from);
void cf_end_batch();
void cf_finish_copies(unsigned pending);
void cf_yield();     // lets others run while this thread spins
void cf_progress();  // something happened that a spinning thread may be waiting for
void cf_flush_denormals(bool on);
}

#ifndef CF_SCHEDULER
// CuPy compiles with -ftz=true: float32 arithmetic and comparisons read and give denormals as zero, and moves
// and float64 keep them. Kernels run with the CPU's flushing on. That covers both types, so the kernels'
// `double` is this class, which turns it off for each operation.
template <class F> CF_DEVICE auto cf_unflushed(F operation, volatile double a, volatile double b = 0) {
  cf_flush_denormals(false);
  const volatile auto result = operation(a, b);  // volatile, so that it stays between the two calls
  cf_flush_denormals(true);
  return result;
}
struct cf_double {
  double value;
  cf_double() = default;
  template <class T> cf_double(T x) : value(x) {}
  template <class T> explicit operator T() const { return (T)value; }
  explicit operator bool() const { return cf_unflushed([](double x, double) { return x != 0; }, value); }
  cf_double operator-() const { return -value; }
};
#define CF_OPERATOR(Result, op) CF_DEVICE Result operator op(cf_double a, cf_double b) { \
  return cf_unflushed([](double x, double y) { return x op y; }, a.value, b.value); }
CF_OPERATOR(cf_double, +) CF_OPERATOR(cf_double, -) CF_OPERATOR(cf_double, *) CF_OPERATOR(cf_double, /)
CF_OPERATOR(bool, ==) CF_OPERATOR(bool, !=) CF_OPERATOR(bool, <) CF_OPERATOR(bool, <=) CF_OPERATOR(bool, >)
CF_OPERATOR(bool, >=)

// The C library looks at an argument's bits, so its arguments and results are flushed here.
CF_DEVICE float cf_flushed(float x) { return __builtin_fabsf(x) < __FLT_MIN__ ? __builtin_copysignf(0, x) : x; }
#define CF_UNARY(name) \
  CF_DEVICE float name##f(float x) { return cf_flushed(__builtin_##name##f(cf_flushed(x))); } \
  CF_DEVICE cf_double name(cf_double a) { \
    return cf_unflushed([](double x, double) { return __builtin_##name(x); }, a.value); }
#define CF_BINARY(name) \
  CF_DEVICE float name##f(float x, float y) { \
    return cf_flushed(__builtin_##name##f(cf_flushed(x), cf_flushed(y))); } \
  CF_DEVICE cf_double name(cf_double a, cf_double b) { \
    return cf_unflushed([](double x, double y) { return __builtin_##name(x, y); }, a.value, b.value); }
CF_UNARY(sqrt) CF_UNARY(exp) CF_UNARY(expm1) CF_UNARY(log) CF_UNARY(log1p) CF_UNARY(tanh) CF_UNARY(erf)
CF_UNARY(sin) CF_UNARY(cos) CF_UNARY(tan) CF_UNARY(asin) CF_UNARY(acos) CF_UNARY(atan) CF_UNARY(sinh)
CF_UNARY(cosh) CF_UNARY(asinh) CF_UNARY(acosh) CF_UNARY(atanh) CF_UNARY(floor) CF_UNARY(ceil) CF_UNARY(rint)
CF_UNARY(exp2) CF_UNARY(log2) CF_UNARY(log10) CF_UNARY(fabs) CF_BINARY(pow) CF_BINARY(fmod)

template <class To, class From> CF_DEVICE To cf_bits(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}
template <class T> CF_DEVICE void cf_call(void (*kernel)(T), const void* p) { kernel(*(const T*)p); }
CF_DEVICE float fmaf(float a, float b, float c) { return (double)a * b + c; }
CF_DEVICE float __fmul_rn(float a, float b) { return a * b; }
CF_DEVICE cf_double __dmul_rn(cf_double a, cf_double b) { return a * b; }
CF_DEVICE float __fdividef(float a, float b) { return a / b; }
CF_DEVICE float __uint_as_float(unsigned bits) { return cf_bits<float>(bits); }
CF_DEVICE unsigned __float_as_uint(float x) { return cf_bits<unsigned>(x); }
CF_DEVICE cf_double __longlong_as_double(unsigned long long bits) { return cf_bits<double>(bits); }
CF_DEVICE int min(int a, int b) { return a < b ? a : b; }
CF_DEVICE int max(int a, int b) { return a > b ? a : b; }
CF_DEVICE int atomicCAS(int* p, int expected, int x) { return __sync_val_compare_and_swap(p, expected, x); }
CF_DEVICE void atomicAdd(unsigned long long* p, unsigned long long x) { __sync_fetch_and_add(p, x); }
CF_DEVICE int atomicAdd(int* p, int x) { return __sync_fetch_and_add(p, x); }
CF_DEVICE void __syncthreads() { __syncthreads_or(0); }
template <class T> CF_DEVICE T __shfl_xor_sync(unsigned, T x, int mask) {
  return cf_bits<T>(cf_shuffle(cf_bits<unsigned long long>(x), threadIdx.x % 32 ^ mask));
}
template <class T> CF_DEVICE T __shfl_up_sync(unsigned, T x, unsigned by) {
  const unsigned lane = threadIdx.x % 32;
  return cf_bits<T>(cf_shuffle(cf_bits<unsigned long long>(x), lane < by ? lane : lane - by));
}
template <class T> CF_DEVICE T __shfl_sync(unsigned, T x, int lane) {
  return cf_bits<T>(cf_shuffle(cf_bits<unsigned long long>(x), lane % 32));
}
#ifdef __FLT16_MAX__
CF_DEVICE float cf_from_float16(unsigned short bits) { return cf_bits<_Float16>(bits); }
template <class T> CF_DEVICE unsigned short cf_to_float16(T x) { return cf_bits<unsigned short>((_Float16)x); }
CF_DEVICE unsigned cf_pair(float low, float high) { return cf_to_float16(low) | cf_to_float16(high) << 16; }
#endif
CF_DEVICE void cf_mma16(float4& c, float4 a, float b0, float b1) {
  const float b[] = {b0, b1};
  cf_mma(&c, &a, b, 16);
}
CF_DEVICE void cf_mma8(float4& c, float a0, float a1, float b) {
  const float a[] = {a0, a1};
  cf_mma(&c, a, &b, 8);
}
template <int PENDING> CF_DEVICE void cf_copies_done() { cf_finish_copies(PENDING); }

CF_DEVICE char* cf_global(char* p) { return p; }
CF_DEVICE void cf_prefetch(const void*) {}
CF_DEVICE void cf_publish(float* p, float x) {
  *p = __float_as_uint(x) == ~0u ? __uint_as_float(~1u) : x;
  cf_progress();
}
CF_DEVICE float4 cf_poll(const float4* p) { return cf_yield(), *p; }
CF_DEVICE void cf_inbox_change(void* p, int bytes, short armed) {
  cf_inbox& inbox = *(cf_inbox*)p;
  inbox.bytes += bytes, inbox.armed += armed;
  if (inbox.armed == 1 && inbox.bytes == 0) inbox.armed = 0, inbox.phase ^= 1;
  cf_progress();
}
CF_DEVICE void cf_inbox_open(long long* inbox) { *inbox = 0; }
CF_DEVICE void cf_inbox_close(long long* inbox) { *inbox = -1; }
CF_DEVICE void cf_inbox_expect(long long* inbox, int bytes) { cf_inbox_change(inbox, bytes, 1); }
CF_DEVICE void cf_inbox_wait(long long* inbox, int parity) {
  while (((cf_inbox*)inbox)->phase == parity) cf_yield();
}
CF_DEVICE void cf_inbox_send(long long* inbox, int rank, float* p, float x) {
  *(float*)cf_remote(p, rank) = x;
  cf_inbox_change(cf_remote(inbox, rank), -(int)sizeof x, 0);
}
#define double cf_double

#else
#undef _FORTIFY_SOURCE
#include <fenv.h>
#include <math.h>
#include <stdlib.h>
#include <ucontext.h>
#include <vector>

cf_dim threadIdx, blockIdx, gridDim;

namespace {
constexpr size_t STACK_BYTES = 64 << 10;
constexpr unsigned POISON = 0x7ff7dead;  // NaN as a float, and twice over as a double

struct Fiber;
struct Barrier { std::vector<Fiber*> waiting; };
struct Warp { Barrier barrier; unsigned long long lanes[2][32]; float left[2][16][16], right[2][8][16]; };
struct Copy { float4* to; const float4* from; unsigned batch; };
struct Block { cf_dim index; std::vector<float4> shared; std::vector<Warp> warps; Barrier barrier; int votes[3]; };
struct Fiber { void* resume[5]; Block* block; unsigned thread, shuffles, barriers, batches; std::vector<Copy> copies; };

std::vector<Fiber*> fibers, ready;
std::vector<Block> blocks;  // those that are resident together
Barrier cluster_barrier;
Fiber* current;
void* scheduler[5];
void (*kernel)(const void*);
const void* argument;
unsigned long long random_state, spins;
unsigned block_threads, running;

unsigned random_below(unsigned n) {
  random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
  return (random_state >> 32) * n >> 32;
}
__attribute__((noipa)) void jump(void** to) { __builtin_longjmp(to, 1); }
__attribute__((noipa)) void transfer(void** from, void** to) { if (!__builtin_setjmp(from)) jump(to); }
void park() { transfer(current->resume, scheduler); }

void arrive(Barrier& barrier, size_t count) {
  barrier.waiting.push_back(current);
  if (barrier.waiting.size() == count) {
    ready.insert(ready.end(), barrier.waiting.begin(), barrier.waiting.end());
    barrier.waiting.clear();
    spins = 0;
  }
  park();
}
float widened(unsigned short half) {
  const int exponent = half >> 10 & 31, fraction = half & 1023;
  const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                     : exponent ? (1024 + fraction) * 0x1p-25f * (1 << exponent) : fraction * 0x1p-24f;
  return half >> 15 ? -size : size;
}
void fiber_main() {
  for (;;) park(), kernel(argument), --running;
}
__attribute__((noipa)) void add_fiber() {
  static ucontext_t context;
  fibers.push_back(current = new Fiber());
  getcontext(&context);
  context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}
bool run_resident() {
  fenv_t callers;
  fegetenv(&callers);
  cf_flush_denormals(true);
  while (!ready.empty() && spins < 1000ull * running + 100000) {
    Fiber*& picked = ready[random_below(ready.size())];
    current = picked, picked = ready.back();
    ready.pop_back();
    threadIdx = {current->thread, 0}, blockIdx = current->block->index;
    transfer(scheduler, current->resume);
  }
  fesetenv(&callers);
  return running == 0;
}
}  // namespace

char* cf_shared() { return (char*)current->block->shared.data(); }
void* cf_remote(const void* local, int rank) { return (char*)blocks[rank].shared.data() + ((char*)local - cf_shared()); }
void cf_cluster_sync() { arrive(cluster_barrier, blocks.size() * block_threads); }
void cf_yield() { ++spins, ready.push_back(current), park(); }
void cf_progress() { spins = 0; }
void cf_flush_denormals(bool on) {
#ifdef __aarch64__
  constexpr unsigned FLUSH_TO_ZERO = 1 << 24;
  __builtin_aarch64_set_fpcr((__builtin_aarch64_get_fpcr() & ~FLUSH_TO_ZERO) | on * FLUSH_TO_ZERO);
#else
  constexpr unsigned FLUSH_TO_ZERO = 0x8040;  // of results, and of operands
  __builtin_ia32_ldmxcsr((__builtin_ia32_stmxcsr() & ~FLUSH_TO_ZERO) | on * FLUSH_TO_ZERO);
#endif
}
int __syncthreads_or(int predicate) {
  int* votes = current->block->votes;
  const unsigned turn = current->barriers++;
  votes[turn % 3] |= predicate, votes[(turn + 1) % 3] = 0;
  arrive(current->block->barrier, block_threads);
  return votes[turn % 3];
}
static const unsigned long long* exchanged(unsigned long long bits) {
  Warp& warp = current->block->warps[current->thread / 32];
  unsigned long long* lanes = warp.lanes[current->shuffles++ % 2];
  lanes[current->thread % 32] = bits;
  arrive(warp.barrier, 32);
  return lanes;
}
unsigned long long cf_shuffle(unsigned long long bits, int lane) { return exchanged(bits)[lane]; }
// mma.m16n8k8 and mma.m16n8k16, with the elements of each thread where the PTX manual puts them.
// As on a GPU, the sums are rounded towards zero.
void cf_mma(float4* sums, const void* left, const void* right, int terms) {
  Warp& warp = current->block->warps[current->thread / 32];
  const unsigned turn = current->shuffles++ % 2, group = current->thread % 32 / 4, pair = current->thread % 4 * 2;
  const auto a = warp.left[turn], b = warp.right[turn];
  const auto own_left = (const unsigned short*)left, own_right = (const unsigned short*)right;
  for (int i = 0; i < terms / 2; ++i) a[group + (i & 2) * 4][pair + (i & 1) + (i & 4) * 2] = widened(own_left[i]);
  for (int i = 0; i < terms / 4; ++i) b[group][pair + (i & 1) + (i & 2) * 4] = widened(own_right[i]);
  arrive(warp.barrier, 32);
  for (int i = 0; i < 4; ++i) {
    float& sum = (&sums->x)[i];
    double exact = sum;
    for (int k = 0; k < terms; ++k) exact += a[group + (i & 2) * 4][k] * b[pair + (i & 1)][k];
    sum = exact;
    if (fabs(sum) > fabs(exact)) sum = nextafterf(sum, 0);
  }
}
// ldmatrix.x4: threads 8n to 8n + 7 name the rows of matrix n, and four neighbouring threads share a row.
float4 cf_load_matrices(const float4* row) {
  const unsigned lane = current->thread % 32;
  const unsigned long long* rows = exchanged((unsigned long long)row);
  const auto word = [&](int matrix) { return ((const float*)rows[8 * matrix + lane / 4])[lane % 4]; };
  return {word(0), word(1), word(2), word(3)};
}
// A copy spoils its destination at once, and arrives only when it is waited for.
void cf_copy(float4* to, const float4* from) {
  __builtin_memset(to, 0xff, sizeof *to);
  current->copies.push_back({to, from, current->batches});
}
void cf_end_batch() { ++current->batches; }
void cf_finish_copies(unsigned pending) {
  auto copy = current->copies.begin();
  for (; copy != current->copies.end() && copy->batch + pending < current->batches; ++copy) *copy->to = *copy->from;
  current->copies.erase(current->copies.begin(), copy);
}

// Runs the grid, `together` blocks at a time and in a shuffled order. Gives false on a deadlock.
extern "C" bool cf_launch(void (*entry)(const void*), const void* frame, unsigned width, unsigned lanes,
                          unsigned threads, unsigned shared_bytes, unsigned together, unsigned long long seed) {
  kernel = entry, argument = frame, gridDim = {width, lanes}, block_threads = threads, random_state = seed;
  while (fibers.size() < together * threads) add_fiber();
  std::vector<unsigned> order;
  for (unsigned first = 0; first < width * lanes; first += together) {
    order.push_back(first);
    std::swap(order.back(), order[random_below(order.size())]);
  }
  float poison;
  __builtin_memcpy(&poison, &POISON, 4);
  blocks.assign(together, {});
  for (unsigned first : order) {
    for (unsigned n = 0; n < together; ++n) {
      Block& block = blocks[n];
      block.index = {(first + n) % width, (first + n) / width}, block.votes[0] = 0;
      block.shared.assign(shared_bytes / 16, {poison, poison, poison, poison});
      block.warps.resize((threads + 31) / 32);
      for (unsigned thread = 0; thread < threads; ++thread) {
        Fiber* fiber = fibers[n * threads + thread];
        fiber->block = &block, fiber->thread = thread, fiber->shuffles = fiber->barriers = fiber->batches = 0;
        fiber->copies.clear();
        ready.push_back(fiber);
      }
    }
    running = ready.size(), spins = 0;
    if (!run_resident()) {  // the stuck fibers cannot be used again
      fibers.clear(), ready.clear(), cluster_barrier.waiting.clear();
      return false;
    }
  }
  return true;
}
#endif
