// Lays Q, K, V and the outputs out in memory, as the layout flags ask.
#pragma once

#include "driver/arena.h"
#include "driver/inputs.h"

namespace fmha::driver {

struct Tensor {
  Buffer buffer{};
  int element_size = 0;
  int64_t base = 0, batch_stride = 0, head_stride = 0, token_stride = 0;  // in elements
  const std::vector<int>* starts = nullptr;                               // if packed
  const struct Pages* pages = nullptr;                                    // if paged

  char* row(int b, int h, int t) const;  // on the host
  fmha_tensor for_kernel() const;
};

struct Pages {
  int size = 0, per_sequence = 0;
  int64_t count = 0;
  std::vector<int> table;
};

// Tensors point into it, so it stays where it was made.
struct Tensors {
  Tensors(const Problem& problem, Arena& arena);
  Tensors(const Tensors&) = delete;

  void fill(const Problem& problem, const Inputs& inputs) const;

  std::vector<int> q_starts, kv_starts;  // cumulative lengths
  Pages pages;
  Tensor q, k, v, out, lse;
};

}  // namespace fmha::driver
