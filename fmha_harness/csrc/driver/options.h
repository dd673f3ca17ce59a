// The command line as it was given. Nothing here is inferred from anything else: problem.cpp does that.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "fmha.h"

namespace fmha::driver {

enum Program { kFmha = 1, kFmhca = 2 };

enum class Layout { kPackedQkv, kContiguousQKv, kSeparate, kPagedKv };

struct Window {
  std::optional<int> left, right;
};

// Elements are (r mod range - range / 2) * scale for a random r, or all 1.
struct DataOptions {
  int range;
  std::optional<float> scale = std::nullopt;
  bool ones = false;
};

struct Options {
  Program program = kFmha;

  std::optional<int> b, dv, min_s, s_q, exact_s_q, kv_heads;
  int h = 16, d = 64, s = 384, grouped_heads = 1;
  bool fix_s = false;
  std::optional<std::vector<int>> q_lens, kv_lens;

  int precision = FMHA_FP16;
  std::optional<int> out_precision;

  bool causal = false, bidirectional = false, custom_mask = false;
  std::optional<int> window_size, causal_chunk_size, chunk_size;
  std::optional<Window> window;

  Layout layout = Layout::kPackedQkv;
  int page_size = 64;
  bool padded = false, interleaved = false, v1 = false;

  bool causal_alibi = false, alibi = false, sinks = false, save_softmax = false;
  std::optional<float> scale_bmm1, scale_softmax;
  float softcap = 0, scale_bmm2 = 0.25f;

  int sage_q = 0, sage_k = 0, sage_v = 0;
  float skip_softmax_threshold = 0;
  bool skip_softmax_stat = false;
  std::optional<std::string> named_mask, probe;

  DataOptions q{5}, k{3}, v{5};
  uint64_t seed = 0;

  int runs = 1, warm_up_runs = 0, verbose = 1;
  std::optional<float> epsilon;
  bool skip_checks = false, force_cpu = false;

  // Only the banner and a warning show these.
  bool non_flash = false, non_warp_specialized = false, non_tiled = false, deprecated_flash = false;
};

// Throws UsageError.
Options parse_flags(Program program, const std::vector<std::string>& arguments);

// Every flag of a program, and whether a value follows it.
std::vector<std::pair<std::string, bool>> list_flags(Program program);

}  // namespace fmha::driver
