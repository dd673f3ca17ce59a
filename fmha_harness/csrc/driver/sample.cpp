#include "driver/sample.h"

#include <algorithm>
#include <set>

#include "driver/random.h"

namespace fmha::driver {
namespace {

constexpr double kFreeWork = 2e7;  // multiply-adds, about 10 ms of the reference
constexpr double kSampledShare = 1.0 / 256;
constexpr int64_t kFewestHeads = 32;
constexpr int kFewestRows = 8;  // of a head; fewer would not repay drawing its K and V
constexpr size_t kGroupRows = 32;

std::set<int> choose_rows(int length, int wanted, Random& random) {
  std::set<int> rows{0, length - 1};
  for (int i = 0; wanted >= length && i < length; ++i) rows.insert(rows.end(), i);
  while (int(rows.size()) < std::min(wanted, length)) {
    rows.insert(int(random.below(length)));
    const int tile = 16 << random.below(6), edge = int(random.below(length)) / tile * tile;
    if (edge > 0) rows.insert({edge - 1, edge});
  }
  return rows;
}

}  // namespace

std::vector<RowGroup> sample_rows(const Problem& p) {
  std::vector<int> sequences;
  double work = 0, rows = 0;
  for (int b = 0; b < p.b; ++b) {
    if (p.q_lens[b] > 0) sequences.push_back(b);
    rows += double(p.q_lens[b]) * p.h;
    work += double(p.q_lens[b]) * p.h * (p.kv_lens[b] + 1) * (p.d + p.dv);
  }
  if (sequences.empty()) return {};
  const bool everything = work <= kFreeWork;
  const double budget = rows * std::max(kSampledShare, kFreeWork / work);  // in rows
  const int64_t heads = int64_t(sequences.size()) * p.h;
  const int64_t chosen =
      everything ? heads : std::min(heads, std::max(kFewestHeads, int64_t(budget / kFewestRows)));
  const int per_head = everything ? p.s_q : std::max(kFewestRows, int(budget / double(chosen)));

  std::vector<RowGroup> groups;
  Random random{p.options.seed, kSamples};
  for (int64_t n = 0; n < chosen; ++n) {
    // One head from each of `chosen` nearly equal runs of heads; always the very first and the last.
    const int64_t low = n * (heads / chosen) + std::min(n, heads % chosen);
    const int64_t run = heads / chosen + (n < heads % chosen);
    const int64_t head = n == 0 ? 0 : n == chosen - 1 ? heads - 1 : low + random.below(run);
    const int b = sequences[head / p.h];
    size_t count = 0;
    for (const int i : choose_rows(p.q_lens[b], per_head, random)) {
      if (count++ % kGroupRows == 0) groups.push_back({b, int(head % p.h), {}});
      groups.back().rows.push_back(i);
    }
  }
  return groups;
}

}  // namespace fmha::driver
