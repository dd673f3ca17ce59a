// Vectors of floats as wide as the compiler's target, in the vector extension of GCC and Clang.
#pragma once

#include <math.h>
#include <stdint.h>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "kernel/inline.h"

// Defining FMHA_LANES runs the logic of one width on the hardware of another.
#ifndef FMHA_LANES
#if defined(__AVX512F__)
#define FMHA_LANES 16
#elif defined(__AVX2__)
#define FMHA_LANES 8
#else
#define FMHA_LANES 4
#endif
#endif

namespace fmha::cpu {
namespace {  // each instruction set gets a copy of its own

constexpr int kLanes = FMHA_LANES;

typedef float Floats __attribute__((vector_size(4 * kLanes), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes), may_alias));
typedef uint16_t HalfBits __attribute__((vector_size(2 * kLanes), may_alias));
typedef uint8_t ByteBits __attribute__((vector_size(kLanes), may_alias));

template <class Vector> FMHA_INLINE Vector load_unaligned(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

FMHA_INLINE Floats splat(float x) { return x - Floats{}; }
FMHA_INLINE Floats magnitude(Floats x) { return Floats(Bits(x) & 0x7fffffffu); }

// b where either is NaN, as x86 has it; GCC does not find the one instruction by itself.
FMHA_INLINE Floats maximum(Floats a, Floats b) {
#if defined(__AVX2__) && FMHA_LANES == 8
  return _mm256_max_ps(a, b);
#elif defined(__SSE2__) && FMHA_LANES == 4
  return _mm_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

// 2^x = power * (1 + excess), for x from -127 to 127; `power` is 0 below -126.5.
struct Exp2Parts {
  Floats power, excess;
};

FMHA_INLINE Exp2Parts exp2_parts(Floats x) {
  constexpr float kShifter = 0x1.8p23f + 127;  // adding it leaves round(x) + 127 in the lowest bits
  const Floats shifted = x + kShifter, f = x - (shifted - kShifter);
  // Interpolates (2^f - 1) / f at the Chebyshev points of [-1/2, 1/2], to a relative error of 1.3e-8.
  Floats q = f * 1.545316294e-4f + 1.339086336e-3f;
  q = q * f + 9.618082557e-3f;
  q = q * f + 5.550357114e-2f;
  q = q * f + 2.402265076e-1f;
  q = q * f + 6.931471880e-1f;
  return {Floats(Bits(shifted) << 23), q * f};
}

// For x <= 0. Exactly 1 at 0 and 0 at -inf; NaN stays NaN.
FMHA_INLINE Floats exp2_of(Floats x) {
  const Exp2Parts e = exp2_parts(maximum(splat(-127), x));
  return e.power * e.excess + e.power;
}

// Through e^2x - 1, which keeps its relative accuracy near 0.
FMHA_INLINE Floats tanh_of(Floats x) {
  const Exp2Parts e = exp2_parts(-maximum(splat(-40), magnitude(x) * -2.88539008177792681f));
  const Floats expm1 = e.power * e.excess + (e.power - 1);
  return Floats(Bits(expm1 / (expm1 + 2)) | (Bits(x) & 0x80000000u));
}

// For x from 0 to 2^22.
FMHA_INLINE Floats round_to_integer(Floats x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

}  // namespace
}  // namespace fmha::cpu
