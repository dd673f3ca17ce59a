#include "driver/tensors.h"

#include <numeric>

#include "cpu/threads.h"
#include "kernel/formats.h"

namespace fmha::driver {
namespace {

struct Part {
  Tensor* tensor;
  int heads, size;
};

std::vector<int> cumulative(const std::vector<int>& lengths) {
  std::vector<int> starts(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
  return starts;
}

// Shuffled, so that a kernel which ignores the table fails. Unused slots name a page that holds only NaN.
Pages shuffled_pages(const Problem& p) {
  Pages pages;
  pages.size = p.options.page_size;
  pages.per_sequence = ceil_div(p.s_kv, pages.size);
  pages.count = 1;
  for (const int length : p.kv_lens) pages.count += ceil_div(length, pages.size);
  std::vector<int> order(pages.count);
  std::iota(order.begin(), order.end(), 0);
  Random random{p.options.seed, kPages};
  for (int64_t n = pages.count - 1; n > 0; --n) std::swap(order[n], order[random.below(n + 1)]);

  pages.table.assign(size_t(p.b) * pages.per_sequence, order[0]);
  for (int64_t b = 0, next = 1; b < p.b; ++b) {
    for (int n = 0; n < ceil_div(p.kv_lens[b], pages.size); ++n) {
      pages.table[b * pages.per_sequence + n] = order[next++];
    }
  }
  return pages;
}

// Puts the parts side by side in one buffer: [token][part][head][c], or [part][head][token][c] under -il.
// Sequences follow one another, packed or padded to `longest`; under -v1 they alternate token by token.
void place(const Problem& p, Arena& arena, std::initializer_list<Part> parts, int element_size,
           const std::vector<int>& starts, int longest) {
  const Options& o = p.options;
  const bool padded = o.padded || o.v1;
  const int64_t tokens = padded ? int64_t(p.b) * longest : starts.back();
  int64_t width = 0, column = 0;
  for (const Part& part : parts) width += int64_t(part.heads) * part.size;
  const Buffer buffer = arena.allocate(double(tokens) * double(width) * element_size);
  for (const Part& part : parts) {
    const int64_t step = o.interleaved ? part.size : width, repeat = o.interleaved ? tokens : 1;
    Tensor& t = *part.tensor = {buffer, element_size};
    t.base = tokens ? column * repeat : 0;
    t.head_stride = part.size * repeat;
    t.token_stride = o.v1 ? step * p.b : step;
    t.batch_stride = o.v1 ? step : step * longest;
    t.starts = padded ? nullptr : &starts;
    column += int64_t(part.heads) * part.size;
  }
}

// [page][head][token][c]
void place_pages(Arena& arena, const Part& part, int element_size, const Pages& pages) {
  const int64_t head_stride = int64_t(pages.size) * part.size, page_stride = head_stride * part.heads;
  const Buffer buffer = arena.allocate(double(pages.count) * double(page_stride) * element_size);
  *part.tensor = {buffer, element_size, 0, page_stride, head_stride, part.size, nullptr, &pages};
}

}  // namespace

char* Tensor::row(int b, int h, int t) const {
  int64_t offset = starts ? ((*starts)[b] + t) * token_stride : b * batch_stride + t * token_stride;
  if (pages) {
    const int page = pages->table[int64_t(b) * pages->per_sequence + t / pages->size];
    offset = page * batch_stride + t % pages->size * token_stride;
  }
  return buffer.host + (base + offset + h * head_stride) * element_size;
}

fmha_tensor Tensor::for_kernel() const {
  return {buffer.kernel + base * element_size, batch_stride, head_stride, token_stride};
}

Tensors::Tensors(const Problem& p, Arena& arena)
    : q_starts(cumulative(p.q_lens)), kv_starts(cumulative(p.kv_lens)) {
  const int bytes = element_size(p.precision), out_bytes = element_size(p.out_precision);
  // Before any page is touched, so that a hopeless case ends at once.
  require_memory(double(p.query_rows()) * (p.d * bytes + p.dv * out_bytes) +
                 double(kv_starts.back()) * p.kv_heads * (p.d + p.dv) * bytes);

  const Part q_part{&q, p.h, p.d}, k_part{&k, p.kv_heads, p.d}, v_part{&v, p.kv_heads, p.dv};
  if (p.layout != Layout::kPackedQkv) place(p, arena, {q_part}, bytes, q_starts, p.s_q);
  switch (p.layout) {
    case Layout::kPackedQkv: place(p, arena, {q_part, k_part, v_part}, bytes, kv_starts, p.s_kv); break;
    case Layout::kContiguousQKv: place(p, arena, {k_part, v_part}, bytes, kv_starts, p.s_kv); break;
    case Layout::kSeparate:
      for (const Part& part : {k_part, v_part}) place(p, arena, {part}, bytes, kv_starts, p.s_kv);
      break;
    case Layout::kPagedKv:
      pages = shuffled_pages(p);
      for (const Part& part : {k_part, v_part}) place_pages(arena, part, bytes, pages);
  }
  place(p, arena, {{&out, p.h, p.dv}}, out_bytes, q_starts, p.s_q);
  if (p.options.save_softmax) place(p, arena, {{&lse, p.h, 1}}, sizeof(float), q_starts, p.s_q);
}

void Tensors::fill(const Problem& p, const Inputs& inputs) const {
  const auto fill_one = [&](const Tensor& tensor, const Input& input, int heads,
                            const std::vector<int>& lengths) {
    const int threads = cpu::threads_for(20.0 * heads * input.size() * p.b * lengths[0]);
    cpu::parallel_for(int64_t(p.b) * heads, threads, [&](int64_t task, int) {
      // A task is a run of tokens with all their heads, which lie together in most layouts.
      const int b = int(task / heads);
      const int64_t part = task % heads;
      for (int t = int(lengths[b] * part / heads); t < lengths[b] * (part + 1) / heads; ++t) {
        for (int h = 0; h < heads; ++h) input.write_stored(b, h, t, tensor.row(b, h, t));
      }
    });
  };
  fill_one(q, inputs.q, p.h, p.q_lens);
  fill_one(k, inputs.k, p.kv_heads, p.kv_lens);
  fill_one(v, inputs.v, p.kv_heads, p.kv_lens);
}

}  // namespace fmha::driver
