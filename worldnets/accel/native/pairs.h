// Products in bfloat16. Both sides are rounded as they are copied, and two steps of depth share a
// 32-bit word, which then travels as a float would. The sums stay in float32.
#pragma once
#include "scalar.h"

#ifdef __AVX512BF16__
#include <immintrin.h>

constexpr bool HAS_PAIRS = true;

// Up to LANES of `count` values that lie `stride` apart, and then zeros.
INLINE Vec load(const float* x, Index stride, Index count) {
  count = std::clamp<Index>(count, 0, LANES);
  if (stride == 1) return _mm512_maskz_loadu_ps((1 << count) - 1, x);
  Vec found = {};
  for (Index i = 0; i < count; i++) found[i] = x[i * stride];
  return found;
}

INLINE Vec pair_neighbours(Vec first, Vec second) { return (Vec)_mm512_cvtne2ps_pbh(second, first); }

INLINE Vec pair_lanes(Vec even, Vec odd) {
  __m512i lane = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
  auto order = (__m512i)((__v16si)lane * 0x10001 + (LANES << 16));
  return (Vec)_mm512_permutexvar_epi16(order, (__m512i)pair_neighbours(even, odd));
}

INLINE Vec add_pairs(Vec sum, float x, Vec y) {
  return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_ps(x), (__m512bh)y);
}
#else  // never run: products then stay in float32
constexpr bool HAS_PAIRS = false;
INLINE Vec load(const float*, Index, Index) { __builtin_trap(); }
INLINE Vec pair_neighbours(Vec, Vec) { __builtin_trap(); }
INLINE Vec pair_lanes(Vec, Vec) { __builtin_trap(); }
INLINE Vec add_pairs(Vec, float, Vec) { __builtin_trap(); }
#endif

// sum + x y, where a word holds PER_WORD values.
template <int PER_WORD>
INLINE Vec add_product(Vec sum, float x, Vec y) {
  return PER_WORD == 1 ? sum + x * y : add_pairs(sum, x, y);
}
