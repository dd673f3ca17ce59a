// Attention for one block of queries: each tile of keys is decoded once, then met by every panel that sees
// it. Compiled once for each instruction set, with FMHA_KERNEL as its name. It uses no templates of the
// standard library, for the reason given in kernel/inline.h.
#include "cpu/block.h"

#include "cpu/convert.h"
#include "cpu/panel.h"
#include "cpu/transpose.h"

namespace fmha::cpu {
namespace {

// Tiles start at multiples of this, so that results depend neither on the block size nor on the threads.
constexpr int kTileKeys = kKeysPerFp16Rounding;
static_assert(kTileKeys >= kPanelRows);

// An odd number of cache lines, so that a column of the tile spreads over all the sets of the cache.
int64_t row_stride(int64_t size) { return (ceil_div<int64_t>(size, 16) | 1) * 16; }

size_t scratch_floats(const fmha_params& p, int rows) {
  const int64_t lines = kTileKeys + ceil_div(rows, kPanelRows) * (p.d + p.dv);
  return size_t(lines * kPanelRows + kTileKeys * (row_stride(p.d) + row_stride(p.dv)));
}

// A head's rows usually lie a page or more apart, where the hardware does not see the next one coming.
constexpr int kRowsAhead = 8;

FMHA_INLINE void prefetch_row(int precision, const void* data, int64_t offset, int size) {
  const int bytes = element_size(precision);
  const char* row = static_cast<const char*>(data) + offset * bytes;
  for (int n = 0; n < lesser(size * bytes, 256); n += 64) __builtin_prefetch(row + n);
}

class Block {
 public:
  Block(const fmha_params& p, const Head& head, int first, int rows, float* scratch)
      : p_(p), head_(head), rule_(score_rule(p, head)), count_(ceil_div(rows, kPanelRows)) {
    scores_ = reinterpret_cast<Line*>(scratch);
    Line* next = scores_ + kTileKeys;
    for (int n = 0; n < count_; ++n, next += p.d + p.dv) {
      panels_[n].first = first + n * kPanelRows;
      panels_[n].rows = lesser(kPanelRows, rows - n * kPanelRows);
      panels_[n].q = next;
      panels_[n].out = next + p.d;
    }
    keys_ = reinterpret_cast<float*>(next);
    values_ = keys_ + kTileKeys * row_stride(p.d);
  }

  void attend() {
    for (int n = 0; n < count_; ++n) {
      start_panel(p_, head_, panels_[n]);
      load_queries(panels_[n]);
    }
    if (has(p_, FMHA_INT8_WEIGHTS)) {
      sweep(Pass::kTotals);
      for (int n = 0; n < count_; ++n) set_normalisers(panels_[n]);
      sweep(Pass::kQuantised);
    } else {
      sweep(Pass::kOnline);
    }
    for (int n = 0; n < count_; ++n) store_rows(panels_[n]);
  }

 private:
  // Weights can be rounded to int8 only once they are normalised, which takes a pass of its own.
  enum class Pass { kOnline, kTotals, kQuantised };

  void load_queries(Panel& panel) {
    const int64_t stride = row_stride(p_.d);
    for (int row = 0; row < kPanelRows; ++row) {
      const int i = panel.first + lesser(row, panel.rows - 1);  // spare lanes repeat the last row
      const int later = lesser(i + kRowsAhead, head_.n_q - 1);
      prefetch_row(p_.precision, p_.q.data, query_offset(p_, p_.q, head_, later), int(p_.d));
      decode_row(p_.precision, p_.q.data, query_offset(p_, p_.q, head_, i), int(p_.d), keys_ + row * stride);
    }
    transpose(keys_, stride, kPanelRows, int(p_.d), &panel.q->of_row(0), kPanelRows);
  }

  void decode_tile(const fmha_tensor& tensor, int size, KeyRange range, float* to) {
    for (int j = range.begin; j < range.end; ++j, to += row_stride(size)) {
      const int later = lesser(j + kRowsAhead, head_.n_kv - 1);
      prefetch_row(p_.precision, tensor.data, key_offset(p_, tensor, head_, later), size);
      decode_row(p_.precision, tensor.data, key_offset(p_, tensor, head_, j), size, to);
    }
  }

  void sweep(Pass pass) {
    const int64_t k_stride = row_stride(p_.d), v_stride = row_stride(p_.dv);
    const int end = panels_[count_ - 1].any.end;
    for (KeyRange tile{panels_[0].any.begin, 0}; tile.begin < end; tile.begin = tile.end) {
      tile.end = lesser(end, (tile.begin / kTileKeys + 1) * kTileKeys);
      decode_tile(p_.k, int(p_.d), tile, keys_);
      if (pass != Pass::kTotals) decode_tile(p_.v, int(p_.dv), tile, values_);
      for (int n = 0; n < count_; ++n) {
        Panel& panel = panels_[n];
        const int first = greater(tile.begin, panel.any.begin), skipped = first - tile.begin;
        const int count = lesser(tile.end, panel.any.end) - first;
        if (count <= 0) continue;
        compute_logits(p_, head_, rule_, panel, {keys_ + skipped * k_stride, k_stride, first, count},
                       scores_);
        if (pass == Pass::kQuantised) {
          quantise_weights(rule_, panel, count, scores_);
        } else {
          update_softmax(rule_, panel, count, scores_);
        }
        if (pass == Pass::kTotals) continue;
        add_values(p_, panel, {values_ + skipped * v_stride, v_stride, first, count}, scores_);
      }
    }
  }

  RowTotal total(Panel& panel, int row) const {
    return total_of_row(p_, head_, rule_, panel.first + row, panel.peak.of_row(row), panel.sum.of_row(row));
  }

  void set_normalisers(Panel& panel) {
    for (int row = 0; row < kPanelRows; ++row) {
      panel.normaliser.of_row(row) = float(total(panel, row).normaliser * p_.weight_scale);
    }
  }

  void store_rows(Panel& panel) {
    const int dv = int(p_.dv);
    Line factor{};
    for (int row = 0; row < panel.rows; ++row) {
      prefetch_row(out_precision(p_), p_.out.data, query_offset(p_, p_.out, head_, panel.first + row), dv);
      const RowTotal sums = total(panel, row);
      const double normaliser = has(p_, FMHA_INT8_WEIGHTS) ? 1.0 / p_.weight_scale : sums.normaliser;
      factor.of_row(row) = float(normaliser * value_scale(p_));
      if (!has(p_, FMHA_LSE)) continue;
      static_cast<float*>(p_.lse.data)[query_offset(p_, p_.lse, head_, panel.first + row)] = sums.lse;
    }
    Line* const out = panel.out;
    for (int v = 0; v < kVectors; ++v) {
      const Ints empty = panel.sum[v] == 0;
      for (int c = 0; c < dv; ++c) out[c][v] = empty ? Floats{} : out[c][v] * factor[v];
    }
    const int64_t stride = row_stride(dv);
    transpose(&out->of_row(0), kPanelRows, dv, panel.rows, values_, stride);
    for (int row = 0; row < panel.rows; ++row) {
      const int64_t offset = query_offset(p_, p_.out, head_, panel.first + row);
      encode_row(out_precision(p_), values_ + row * stride, dv, p_.out.data, offset);
    }
  }

  const fmha_params& p_;
  const Head head_;
  const ScoreRule rule_;
  const int count_;
  Panel panels_[kMaxBlockRows / kPanelRows];
  Line* scores_;
  float *keys_, *values_;  // a tile of each; between sweeps, room for a panel's rows of Q or of the output
};

void attend(const fmha_params& p, const Head& head, int first, int rows, float* scratch) {
  Block(p, head, first, rows, scratch).attend();
}

}  // namespace

const BlockKernel FMHA_KERNEL = {kPanelRows, scratch_floats, attend};

}  // namespace fmha::cpu
