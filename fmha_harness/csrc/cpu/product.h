// The register-blocked product behind both K Q^T and V^T P^T.
#pragma once

#include "cpu/simd.h"

#define FMHA_UNROLLED _Pragma("GCC unroll 16")

namespace fmha::cpu {
namespace {

// A strip of 6 lines keeps 12 sums in 16 registers, or 24 in the 32 of AVX-512 and of aarch64.
#if FMHA_LANES == 16 || defined(__aarch64__)
constexpr int kVectors = 4;
#else
constexpr int kVectors = 2;
#endif
constexpr int kPanelRows = kVectors * kLanes;

// One number for each query of a panel. With the queries along the lanes, softmax needs no sum across a
// vector, K and V need no transposing, and head sizes need no padding.
struct Line {
  Floats vectors[kVectors];

  FMHA_INLINE Floats& operator[](int v) { return vectors[v]; }
  FMHA_INLINE const Floats& operator[](int v) const { return vectors[v]; }
  FMHA_INLINE float& of_row(int row) { return reinterpret_cast<float*>(vectors)[row]; }
};

template <int kLines, class Emit>
FMHA_INLINE void product_strip(const float* a, int64_t a_line, int64_t a_step, const Line* b, int depth,
                               int first, Emit& emit) {
  Floats sums[kLines][kVectors];
  FMHA_UNROLLED for (int n = 0; n < kLines; ++n) {
    FMHA_UNROLLED for (int v = 0; v < kVectors; ++v) sums[n][v] = Floats{};
  }
  a += first * a_line;
  _Pragma("GCC unroll 2") for (const Line* end = b + depth; b != end; ++b, a += a_step) {
    FMHA_UNROLLED for (int n = 0; n < kLines; ++n) {
      const Floats factor = splat(a[n * a_line]);
      FMHA_UNROLLED for (int v = 0; v < kVectors; ++v) sums[n][v] += factor * (*b)[v];
    }
  }
  FMHA_UNROLLED for (int n = 0; n < kLines; ++n) {
    FMHA_UNROLLED for (int v = 0; v < kVectors; ++v) emit(first + n, v, sums[n][v]);
  }
}

// For each n below `lines`, calls emit(n, v, sum), where sum adds up a[n * a_line + k * a_step] * b[k][v]
// for all k below `depth`.
template <class Emit>
FMHA_INLINE void product(const float* a, int64_t a_line, int64_t a_step, const Line* b, int lines, int depth,
                         Emit emit) {
  int n = 0;
  // Eight lines go as 4 + 4, because a strip of 2 has too few sums to hide the latency of an FMA.
  for (; lines - n >= 6 && lines - n != 8; n += 6) product_strip<6>(a, a_line, a_step, b, depth, n, emit);
  for (; lines - n >= 4; n += 4) product_strip<4>(a, a_line, a_step, b, depth, n, emit);
  for (; n < lines; ++n) product_strip<1>(a, a_line, a_step, b, depth, n, emit);
}

}  // namespace
}  // namespace fmha::cpu
