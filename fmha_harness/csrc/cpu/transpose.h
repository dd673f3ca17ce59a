// Moves between rows, as tensors hold them, and lines, as a panel does.
#pragma once

#include "cpu/product.h"

namespace fmha::cpu {
namespace {

// Shuffles that stay within 128 bits are cheap on every instruction set, so one size serves them all.
typedef float Quad __attribute__((vector_size(16), may_alias));

FMHA_INLINE Quad zip_low(Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]}; }
FMHA_INLINE Quad zip_high(Quad a, Quad b) { return Quad{a[2], b[2], a[3], b[3]}; }

// to[c][r] = from[r][c]. Both are aligned to 16 bytes, and so are their strides.
FMHA_INLINE void transpose(const float* from, int64_t from_stride, int rows, int columns, float* to,
                           int64_t to_stride) {
  const int whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (int r = 0; r < whole_rows; r += 4) {
    for (int c = 0; c < whole_columns; c += 4) {
      const auto in = [&](int n) { return *reinterpret_cast<const Quad*>(from + (r + n) * from_stride + c); };
      const auto out = [&](int n) { return reinterpret_cast<Quad*>(to + (c + n) * to_stride + r); };
      const Quad even_low = zip_low(in(0), in(2)), even_high = zip_high(in(0), in(2));
      const Quad odd_low = zip_low(in(1), in(3)), odd_high = zip_high(in(1), in(3));
      *out(0) = zip_low(even_low, odd_low);
      *out(1) = zip_high(even_low, odd_low);
      *out(2) = zip_low(even_high, odd_high);
      *out(3) = zip_high(even_high, odd_high);
    }
  }
  for (int r = whole_columns == columns ? whole_rows : 0; r < rows; ++r) {
    for (int c = r < whole_rows ? whole_columns : 0; c < columns; ++c) {
      to[c * to_stride + r] = from[r * from_stride + c];
    }
  }
}

}  // namespace
}  // namespace fmha::cpu
