// The online softmax of the 16 queries that one warp owns.
//
// Which lane holds which element of a WMMA fragment is unspecified, so whatever depends on the row goes
// through shared memory, where lanes 2r and 2r + 1 each take one half of row r.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>

#include "cuda/tiles.cuh"
#include "kernel/formats.h"
#include "kernel/scores.h"

namespace fmha::gpu {

namespace wmma = nvcuda::wmma;

template <class Element, int kSize> class Warp {
  using Shared = Tiles<Element, kSize>;
  template <class Use, class Order> using Operand = wmma::fragment<Use, 16, 16, 16, Element, Order>;
  using Sums = wmma::fragment<wmma::accumulator, 16, 16, 16, float>;

  static constexpr int kKeys = Shared::kKeys, kOwnKeys = kKeys / 2, kSlices = kSize / kFragment;
  static constexpr unsigned kAllLanes = 0xffffffff;

 public:
  // The block's queries, from row `first` on, must be in tiles.rows.
  __device__ __forceinline__ Warp(const fmha_params& p, const Head& head, int first, Shared& tiles)
      : p_(p), head_(head), tiles_(tiles), rule_(score_rule(p, head)), i_(first + threadIdx.x / 2) {
    const int top = first + warp() * kFragment, bottom = lesser(top + kFragment, head.n_q) - 1;
    if (top < head.n_q) any_ = {visible_keys(p, head, top).begin, visible_keys(p, head, bottom).end};
    if (i_ < head.n_q) own_ = visible_keys(p, head, i_);
#pragma unroll
    for (int c = 0; c < kSlices; ++c) {
      wmma::load_matrix_sync(q_[c], &tiles.rows[warp() * kFragment][c * kFragment], Shared::kRowStride);
      wmma::fill_fragment(out_[c], 0.0f);
    }
  }

  // The keys and values from number `first` on must be in tiles.rows.
  __device__ __forceinline__ void take_tile(int first) {
    if (first >= any_.end || first + kKeys <= any_.begin) return;
    multiply_keys();
    __syncwarp();
    const float shrink = update_softmax(first);
    __syncwarp();
    if (__any_sync(kAllLanes, shrink != 1)) scale_rows(shrink);
    add_values();
    const int next = first + kKeys;
    if (p_.precision == FMHA_FP16 && (next % kKeysPerFp16Rounding == 0 || next >= any_.end)) round_sums();
  }

  __device__ __forceinline__ void store() {
    const float sum = sum_ + __shfl_xor_sync(kAllLanes, sum_, 1);
    const RowTotal total = total_of_row(p_, head_, rule_, i_, peak_, sum);
    const float factor = float(total.normaliser * value_scale(p_));
    const bool live = i_ < head_.n_q;
    const int64_t offset = query_offset(p_, p_.out, head_, live ? i_ : 0);
#pragma unroll
    for (int c = 0; c < kSlices; ++c) {
      if (c * kFragment >= p_.dv) continue;
      __syncwarp();
      wmma::store_matrix_sync(scores(0), out_[c], Shared::kScoreStride, wmma::mem_row_major);
      __syncwarp();
#pragma unroll 1
      for (int n = half(); live && n < kFragment && c * kFragment + n < p_.dv; n += 2) {
        const float x = sum == 0 ? 0 : scores(row())[n] * factor;
        store_element(out_precision(p_), p_.out.data, offset + c * kFragment + n, x);
      }
    }
    if (live && half() == 0 && has(p_, FMHA_LSE)) {
      static_cast<float*>(p_.lse.data)[query_offset(p_, p_.lse, head_, i_)] = total.lse;
    }
  }

 private:
  __device__ __forceinline__ static int warp() { return threadIdx.x / 32; }
  __device__ __forceinline__ static int row() { return threadIdx.x % 32 / 2; }
  __device__ __forceinline__ static int half() { return threadIdx.x % 2; }
  __device__ __forceinline__ float* scores(int r) { return tiles_.scores[warp()][r]; }

  __device__ __forceinline__ void multiply_keys() {
#pragma unroll
    for (int j = 0; j < kKeys; j += kFragment) {
      Sums dots;
      wmma::fill_fragment(dots, 0.0f);
#pragma unroll
      for (int c = 0; c < kSlices; ++c) {
        if (c * kFragment >= p_.d) continue;
        Operand<wmma::matrix_b, wmma::col_major> keys;
        wmma::load_matrix_sync(keys, &tiles_.rows[j][c * kFragment], Shared::kRowStride);
        wmma::mma_sync(dots, q_[c], keys, dots);
      }
      wmma::store_matrix_sync(scores(0) + j, dots, Shared::kScoreStride, wmma::mem_row_major);
    }
  }

  // Turns this lane's dot products into weights. Returns what the new peak does to all that came before.
  __device__ __forceinline__ float update_softmax(int first) {
    first += half() * kOwnKeys;
    float* const logits = scores(row()) + half() * kOwnKeys;
    // Kept apart from the unrolled loops below, which would otherwise hold 32 copies of tanh.
    if (!rule_.plain || has(p_, FMHA_MASK)) {
      const int origin = alibi_origin(position(head_, i_));
#pragma unroll 1
      for (int j = greater(first, own_.begin); j < lesser(first + kOwnKeys, own_.end); ++j) {
        const float x =
            logit(rule_, logits[j - first], fabsf(float(origin - j)), [](float y) { return tanhf(y); });
        logits[j - first] = has(p_, FMHA_MASK) && !mask_row(p_, head_, i_)[j] ? -INFINITY : x;
      }
    }
    float x[kOwnKeys], peak = peak_;
#pragma unroll
    for (int n = 0; n < kOwnKeys; ++n) {
      const float stored = logits[n];
      x[n] = first + n >= own_.begin && first + n < own_.end ? stored : -INFINITY;
      peak = fmaxf(peak, x[n]);
    }
    peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, 1));

    // A row that has seen no key yet has a peak of -inf, and -inf minus that would be NaN.
    const float base = peak == -INFINITY ? 0 : peak, to_log2 = rule_.unit * kLog2e;
    const float shrink = peak_ == -INFINITY ? 1 : exp2f((peak_ - base) * to_log2);
    float sum = 0;
#pragma unroll
    for (int n = 0; n < kOwnKeys; ++n) {
      const float weight = exp2f((x[n] - base) * to_log2);
      sum += weight;
      tiles_.weights[warp()][row()][half() * kOwnKeys + n] = Element(weight);
    }
    sum_ = sum_ * shrink + sum;
    peak_ = peak;
    return shrink;
  }

  // Two fragments of one type hold the same elements in the same places, so the factors are loaded as one.
  __device__ __forceinline__ void scale_rows(float factor) {
#pragma unroll
    for (int n = 0; n < kFragment / 2; ++n) scores(row())[half() * kFragment / 2 + n] = factor;
    __syncwarp();
    Sums factors;
    wmma::load_matrix_sync(factors, scores(0), Shared::kScoreStride, wmma::mem_row_major);
#pragma unroll
    for (int c = 0; c < kSlices; ++c) {
#pragma unroll
      for (int n = 0; n < Sums::num_elements; ++n) out_[c].x[n] *= factors.x[n];
    }
  }

  __device__ __forceinline__ void add_values() {
#pragma unroll
    for (int j = 0; j < kKeys; j += kFragment) {
      Operand<wmma::matrix_a, wmma::row_major> weights;
      wmma::load_matrix_sync(weights, &tiles_.weights[warp()][0][j], Shared::kWeightStride);
#pragma unroll
      for (int c = 0; c < kSlices; ++c) {
        if (c * kFragment >= p_.dv) continue;
        Operand<wmma::matrix_b, wmma::row_major> values;
        wmma::load_matrix_sync(values, &tiles_.rows[kKeys + j][c * kFragment], Shared::kRowStride);
        wmma::mma_sync(out_[c], weights, values, out_[c]);
      }
    }
  }

  __device__ __forceinline__ void round_sums() {
#pragma unroll
    for (int c = 0; c < kSlices; ++c) {
#pragma unroll
      for (int n = 0; n < Sums::num_elements; ++n) {
        out_[c].x[n] = bit_cast<float>(round_to_fp16_significand(bit_cast<uint32_t>(out_[c].x[n])));
      }
    }
  }

  const fmha_params& p_;
  const Head& head_;
  Shared& tiles_;
  const ScoreRule rule_;
  const int i_;                     // this lane's query
  KeyRange any_{0, 0}, own_{0, 0};  // the keys that some row of the warp sees, and that this lane's does
  float peak_ = -INFINITY;          // the row's greatest logit so far
  float sum_ = 0;                   // of this lane's weights, relative to that peak
  Operand<wmma::matrix_a, wmma::row_major> q_[kSlices];
  Sums out_[kSlices];
};

}  // namespace fmha::gpu
