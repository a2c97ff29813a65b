// What the kernels share. calls.py says which arguments each one takes.
#pragma once
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

using Index = int64_t;

#define INLINED __attribute__((always_inline))  // for lambdas
#define INLINE inline INLINED

// The compiler's portable vector type: -march=native decides the instructions.
#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif
constexpr Index LINE = 16;  // floats in a cache line
typedef float Vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// Wholly unrolled, so that the sums stay in registers.
template <int R, int V, class Visit>
INLINE void each(Visit visit) {
#pragma GCC unroll 8
  for (int r = 0; r < R; r++)
#pragma GCC unroll 8
    for (int v = 0; v < V; v++) visit(r, v);
}

template <class To, class From>
INLINE To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// An argument is eight bytes, and what is added to them at each step.
struct Argument {
  Index bits, advance;
};

template <class... Parameter, size_t... I>
void spread(void (*kernel)(Parameter...), const Argument* given, Index step,
            std::index_sequence<I...>) {
  kernel(same_bits<Parameter>(given[I].bits + step * given[I].advance)...);
}

template <class... Parameter>
int invoke(void (*kernel)(Parameter...), const Argument* given, int count, int step) {
  if (count != sizeof...(Parameter)) return 0;
  spread(kernel, given, step, std::index_sequence_for<Parameter...>());
  return 1;
}

#define EXPORT_AS(name, kernel)                                       \
  extern "C" int run_##name(const Argument* given, int count, int step) { \
    return invoke(kernel, given, count, step);                        \
  }
#define EXPORT(name) EXPORT_AS(name, name)
#define EXPORT_BOTH(name) EXPORT_AS(name, name<float>) EXPORT_AS(name##_bfloat16, name<BFloat16>)

// Stored in 16 bits, and computed with as a float.
enum class BFloat16 : uint16_t {};

INLINE float widen(float x) { return x; }
INLINE float widen(BFloat16 x) { return same_bits<float>(uint32_t(x) << 16); }
INLINE void store(float& to, float x) { to = x; }
INLINE void store(BFloat16& to, float x) {
  uint32_t bits = same_bits<uint32_t>(x), nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  to = BFloat16(x != x ? 0x7FC0 : nearest);
}

// exp(x) = power * (1 + fraction), in a form that the compiler can vectorise. NaN stays NaN.
struct Exponential {
  float power, fraction;

  INLINE explicit Exponential(float x) {
    x = std::fabs(x) > 87.f ? std::copysign(87.f, x) : x;
    float shifted = x * 1.44269504f + 12582912.f;  // 1.5 * 2^23: the low bits are round(x / ln 2)
    float n = shifted - 12582912.f;
    float r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
    float r2 = r * r, tail = (1.f / 24 + r * (1.f / 120)) + r2 * (1.f / 720);
    fraction = r + r2 * ((0.5f + r * (1.f / 6)) + r2 * tail);
    power = same_bits<float>((same_bits<uint32_t>(shifted) + 127) << 23);
  }
};

INLINE float exponential(float x) {
  Exponential e(x);
  return e.power * e.fraction + e.power;
}

INLINE float exponential_minus_one(float x) {
  Exponential e(x);
  return e.power * e.fraction + (e.power - 1);
}

INLINE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

INLINE float hyperbolic_tangent(float x) {
  float grown = exponential_minus_one(2 * x);
  return grown / (grown + 2);
}

inline Index blocks(Index n, Index size) { return (n + size - 1) / size; }
inline Index useful(Index threads, Index elements) { return elements < 8192 ? 1 : threads; }

// One of the calling thread's own pieces of working memory, aligned to a cache line.
inline float* scratch(Index floats, int slot = 0) {
  thread_local std::vector<float> buffers[4];
  if (Index(buffers[slot].size()) < floats + 16) buffers[slot].resize(floats + 16);
  return (float*)(((uintptr_t)buffers[slot].data() + 63) / 64 * 64);
}
