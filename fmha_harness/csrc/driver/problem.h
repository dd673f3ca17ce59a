// The attention that a command line asks for, with every default and implication worked out.
#pragma once

#include "driver/options.h"

namespace fmha::driver {

struct Problem {
  Options options;

  int b, h, kv_heads, d, dv;
  std::vector<int> q_lens, kv_lens;
  int s_q, s_kv;  // no sequence is longer, and padded layouts are this long
  Layout layout;

  int precision, out_precision;
  float scale, out_scale;
  std::optional<float> weight_scale;  // weights are multiplied by it and rounded to int8
  float epsilon;

  bool causal;
  Window window;
  std::optional<int> chunk_size;
  std::vector<float> slopes, sinks;  // empty when off

  int64_t query_rows() const;
};

// Throws UsageError or Unsupported.
Problem make_problem(const Options& options);

}  // namespace fmha::driver
