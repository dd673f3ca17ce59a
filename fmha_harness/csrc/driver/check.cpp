#include "driver/check.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "cpu/threads.h"
#include "driver/reference.h"
#include "kernel/formats.h"

namespace fmha::driver {
namespace {

constexpr size_t kShown = 8;
constexpr size_t kZeroRows = 8;  // of a head; some data rightly give zeros everywhere

// Statistics are fp32 in every precision, so -epsilon is not their measure. This is 512 roundings: enough for
// a sum of millions of weights, and little enough to notice one key too few in 30,000.
constexpr double kLseTolerance = 0x1p-15;

// Keeps the first few in the order of the output, whichever thread found them.
void remember(Findings& findings, const BadElement& bad) {
  std::vector<BadElement>& list = findings.first_bad;
  const auto earlier = [](const BadElement& a, const BadElement& b) {
    return std::tie(a.row, a.column) < std::tie(b.row, b.column);
  };
  list.insert(std::upper_bound(list.begin(), list.end(), bad, earlier), bad);
  if (list.size() > kShown) list.pop_back();
}

void fail(Findings& findings, const BadElement& bad) {
  ++findings.failed;
  findings.infs += std::isinf(bad.found) && bad.column >= 0;
  remember(findings, bad);
}

void merge(Findings& into, const Findings& from) {
  into.rows += from.rows;
  into.tested += from.tested;
  into.failed += from.failed;
  into.infs += from.infs;
  into.measured += from.measured;
  into.least = std::min(into.least, from.least);
  into.most = std::max(into.most, from.most);
  into.sum += from.sum;
  into.sum_of_squares += from.sum_of_squares;
  for (const BadElement& bad : from.first_bad) remember(into, bad);
}

float round_to(int precision, double x) { return decode(precision, encode(precision, float(x))); }

// NVIDIA's measure.
double error_between(double a, double b, double epsilon) {
  const double size = std::abs(a) + std::abs(b);
  return size <= epsilon ? std::abs(a - b) : std::abs(a - b) / size;
}

int64_t row_number(const Problem& p, const Tensors& t, int b, int h, int i) {
  return int64_t(t.q_starts[b] + i) * p.h + h;
}

void compare_row(const Problem& p, const void* out, const ReferenceRow& want, int64_t row,
                 Findings& findings) {
  ++findings.rows;
  for (int c = 0; c < p.dv; ++c) {
    const float found = load_element(p.out_precision, out, c);
    if (!std::isfinite(found)) continue;  // counted by the scan
    float expected = round_to(p.out_precision, want.out[c]);
    if (found != expected && want.slack[c] > 0) {
      expected = std::clamp(found, round_to(p.out_precision, want.out[c] - want.slack[c]),
                            round_to(p.out_precision, want.out[c] + want.slack[c]));
    }
    const double error = error_between(found, expected, p.epsilon);
    ++findings.tested;
    if (!(error <= p.epsilon)) fail(findings, {row, c, found, expected, error});
    if (std::isnan(error)) continue;
    ++findings.measured;
    findings.least = std::min(findings.least, error);
    findings.most = std::max(findings.most, error);
    findings.sum += error;
    findings.sum_of_squares += error * error;
  }
}

void compare_lse(float found, double expected, int64_t row, Findings& findings) {
  if (std::isnan(found)) return;  // counted by the scan
  const double error = found == expected ? 0 : std::abs(found - expected);
  ++findings.tested;
  const double storage = std::isinf(expected) ? 0 : std::abs(expected) * 0x1p-22;
  if (!(error <= kLseTolerance + storage)) fail(findings, {row, -1, found, float(expected), error});
}

template <class Bits> bool any_special(const void* row, int size, Bits exponent) {
  bool any = false;
  for (int c = 0; c < size; ++c) any |= (static_cast<const Bits*>(row)[c] & exponent) == exponent;
  return any;
}

bool may_be_nonfinite(int precision, const void* row, int size) {
  switch (precision) {
    case FMHA_INT8: return false;
    case FMHA_FP32: return true;
    case FMHA_E4M3: return any_special<uint8_t>(row, size, 0x7f);
    default: return any_special<uint16_t>(row, size, precision == FMHA_BF16 ? 0x7f80 : 0x7c00);
  }
}

// Outputs start as NaN, so this also finds every row that the kernel forgot.
void scan_sequence(const Problem& p, const Tensors& t, int b, Findings& findings) {
  const auto nonfinite = [&](int64_t row, int column, float found) {
    ++findings.tested;
    fail(findings, {row, column, found, NAN, NAN});
  };
  for (int i = 0; i < p.q_lens[b]; ++i) {
    for (int h = 0; h < p.h; ++h) {
      const int64_t row = row_number(p, t, b, h, i);
      if (p.options.save_softmax && std::isnan(load_element(FMHA_FP32, t.lse.row(b, h, i), 0))) {
        nonfinite(row, -1, NAN);
      }
      const void* out = t.out.row(b, h, i);
      if (!may_be_nonfinite(p.out_precision, out, p.dv)) continue;
      for (int c = 0; c < p.dv; ++c) {
        if (const float x = load_element(p.out_precision, out, c); !std::isfinite(x)) nonfinite(row, c, x);
      }
    }
  }
}

bool is_zero(int precision, const void* row, int size) {
  for (int c = 0; c < size; ++c) {
    if (load_element(precision, row, c) != 0) return false;
  }
  return true;
}

// The sample, and the rows of zeros that it lacks. Rows that see no key come first in a head, so the last
// ones are taken.
std::vector<RowGroup> rows_to_compare(const Problem& p, const Tensors& t) {
  std::vector<RowGroup> groups = sample_rows(p);
  std::set<int64_t> sampled;
  for (const RowGroup& group : groups) {
    for (const int i : group.rows) {
      if (!is_zero(p.out_precision, t.out.row(group.b, group.h, i), p.dv)) continue;
      sampled.insert(row_number(p, t, group.b, group.h, i));
    }
  }
  for (int b = 0; b < p.b; ++b) {
    for (int h = 0; h < p.h && p.kv_lens[b] > 0; ++h) {
      std::vector<int> rows;
      for (int i = p.q_lens[b] - 1; i >= 0 && rows.size() < kZeroRows; --i) {
        if (!is_zero(p.out_precision, t.out.row(b, h, i), p.dv)) continue;
        if (!sampled.count(row_number(p, t, b, h, i))) rows.insert(rows.begin(), i);
      }
      if (!rows.empty()) groups.push_back({b, h, rows});
    }
  }
  return groups;
}

}  // namespace

Findings check(const Problem& p, const Inputs& inputs, const Tensors& t) {
  const std::vector<RowGroup> groups = rows_to_compare(p, t);
  const int threads = cpu::threads_for(double(p.query_rows()) * p.s_kv * (p.d + p.dv));
  std::vector<Findings> of_thread(threads);
  cpu::parallel_for(int64_t(groups.size()) + p.b, threads, [&](int64_t task, int thread) {
    Findings findings;
    if (task < p.b) {
      scan_sequence(p, t, int(task), findings);
    } else {
      const RowGroup& group = groups[task - p.b];
      const std::vector<ReferenceRow> wanted = reference(p, inputs, group);
      for (size_t r = 0; r < wanted.size(); ++r) {
        const int b = group.b, h = group.h, i = group.rows[r];
        const int64_t row = row_number(p, t, b, h, i);
        compare_row(p, t.out.row(b, h, i), wanted[r], row, findings);
        if (!p.options.save_softmax) continue;
        compare_lse(load_element(FMHA_FP32, t.lse.row(b, h, i), 0), wanted[r].lse, row, findings);
      }
    }
    merge(of_thread[thread], findings);
  });
  Findings all;
  for (const Findings& findings : of_thread) merge(all, findings);
  // The scan has no reference at hand; the few elements that are shown get theirs now.
  for (BadElement& bad : all.first_bad) {
    if (std::isfinite(bad.found) || !std::isnan(bad.expected)) continue;
    const int token = int(bad.row / p.h);
    const int b = int(std::upper_bound(t.q_starts.begin(), t.q_starts.end(), token) - t.q_starts.begin()) - 1;
    const ReferenceRow want = reference(p, inputs, {b, int(bad.row % p.h), {token - t.q_starts[b]}})[0];
    bad.expected = bad.column < 0 ? float(want.lse) : round_to(p.out_precision, want.out[bad.column]);
  }
  return all;
}

}  // namespace fmha::driver
