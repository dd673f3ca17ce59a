// The shape of a thread block's work, its shared memory, and the copy that fills it.
#pragma once

#include <cuda_runtime.h>

#include "kernel/layout.h"

namespace fmha::gpu {

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kFragment = 16;  // WMMA multiplies 16 x 16 matrices, and a warp owns that many queries
constexpr int kBlockRows = kWarps * kFragment;

// For head sizes up to kSize. Rows are 16 bytes longer than their data, to spread them over the banks.
template <class Element, int kSize> struct Tiles {
  static constexpr int kKeys = kSize <= 64 ? 64 : 32;
  static constexpr int kRowStride = kSize + 8, kScoreStride = kKeys + 4, kWeightStride = kKeys + 8;

  // The keys, then the values. Before the first tile, the block's queries pass through here.
  Element rows[2 * kKeys][kRowStride];
  float scores[kWarps][kFragment][kScoreStride];
  Element weights[kWarps][kFragment][kWeightStride];

  static_assert(2 * kKeys >= kBlockRows);
};

// The whole block copies kRows rows of 16-bit elements. What is past `rows` or `size` becomes zero, and is
// never read: a NaN there would survive its weight of zero.
template <int kRows, class Element, int kStride, class OffsetOf>
__device__ __forceinline__ void copy_rows(Element (*to)[kStride], const void* data, int rows, int size,
                                          OffsetOf offset_of) {
  constexpr int kPieces = kStride / 8 - 1;  // of 16 bytes, in a row
#pragma unroll 4
  for (int n = threadIdx.x; n < kRows * kPieces; n += kThreads) {
    const int row = n / kPieces, column = n % kPieces * 8;
    uint4 piece = {0, 0, 0, 0};
    if (row < rows && column < size) {
      const uint16_t* from = static_cast<const uint16_t*>(data) + (offset_of(row) + column);
      if (column + 8 <= size && reinterpret_cast<uintptr_t>(from) % sizeof(uint4) == 0) {
        piece = *reinterpret_cast<const uint4*>(from);
      } else {
        const auto one = [&](int c) { return column + c < size ? uint32_t(from[c]) : 0u; };
        piece = {one(0) | one(1) << 16, one(2) | one(3) << 16, one(4) | one(5) << 16, one(6) | one(7) << 16};
      }
    }
    *reinterpret_cast<uint4*>(&to[row][column]) = piece;
  }
}

}  // namespace fmha::gpu
