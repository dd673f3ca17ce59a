// Chooses an instruction set, cuts the queries into blocks, and shares them out among threads.
#include "cpu/cpu.h"

#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

#include "cpu/block.h"
#include "cpu/threads.h"

namespace fmha::cpu {
namespace {

struct InstructionSet {
  const char* name;
  bool (*present)();
  const BlockKernel* kernel;
};

// Best first. Every CPU with AVX2 and FMA also has F16C, which not every compiler can ask about.
const InstructionSet kSets[] = {
#ifdef __x86_64__
    {"avx512", [] { return __builtin_cpu_supports("avx512f") != 0; }, &avx512},
    {"avx2", [] { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }, &avx2},
#endif
    {"portable", [] { return true; }, &portable},
};

const InstructionSet* chosen_set() {
  const char* forced = std::getenv("FMHA_ISA");
  for (const InstructionSet& set : kSets) {
    if (set.present() && (!forced || !*forced || std::strcmp(forced, set.name) == 0)) return &set;
  }
  return nullptr;
}

// A tall block converts K and V less often; but it must stay in the cache, and leave every thread some work.
int block_rows(const fmha_params& p, int panel_rows, int threads) {
  constexpr int64_t kCacheFloats = 64 * 1024;
  int rows = kMaxBlockRows;
  while (rows > 128 && rows * (p.d + p.dv) > kCacheFloats) rows /= 2;
  const auto tasks = [&] { return p.batch * p.heads * ceil_div<int64_t>(p.s_q, rows); };
  while (rows > 64 && threads > 1 && tasks() < 4 * threads) rows /= 2;
  return int(lesser<int64_t>(rows, ceil_div<int64_t>(p.s_q, panel_rows) * panel_rows));
}

struct alignas(64) CacheLine {
  float floats[16];
};

}  // namespace

Status supports() {
  if (thread_limit() == 0) {
    return {FMHA_INVALID, "FMHA_THREADS should be a number from 1 to " + std::to_string(kMaxThreads)};
  }
  if (chosen_set()) return {};
  std::string reason = std::string("FMHA_ISA is ") + std::getenv("FMHA_ISA") + ", but this CPU has only:";
  for (const InstructionSet& set : kSets) {
    if (set.present()) reason += std::string(" ") + set.name;
  }
  return {FMHA_UNSUPPORTED, reason};
}

const char* instruction_set() { return chosen_set()->name; }

void forward(const fmha_params& p) {
  const BlockKernel& kernel = *chosen_set()->kernel;
  const double panels = double(p.batch * p.heads * ceil_div<int64_t>(p.s_q, kernel.panel_rows));
  const int threads = threads_for(panels * kernel.panel_rows * double((p.s_kv + 64) * (p.d + p.dv)));
  const int rows = block_rows(p, kernel.panel_rows, threads);
  const int64_t blocks = ceil_div<int64_t>(p.s_q, rows);

  std::vector<std::unique_ptr<CacheLine[]>> scratch(threads);
  for (auto& lines : scratch) lines.reset(new CacheLine[kernel.scratch_floats(p, rows) / 16 + 1]);

  parallel_for(p.batch * p.heads * blocks, threads, [&](int64_t task, int thread) {
    const Head head = locate_head(p, task / blocks / p.heads, task / blocks % p.heads);
    // Last block first: under a causal mask it is the longest, and short ones even out the finish.
    const int first = int(blocks - 1 - task % blocks) * rows;
    if (first >= head.n_q) return;
    kernel.attend(p, head, first, lesser(rows, head.n_q - first),
                  reinterpret_cast<float*>(scratch[thread].get()));
  });
}

}  // namespace fmha::cpu
