// The tensor-core kernel: a thread block takes 64 queries of one head through the keys that they see.
#include <type_traits>

#include "cuda/call.cuh"
#include "cuda/warp.cuh"

namespace fmha::gpu {

extern __shared__ __align__(128) char shared_memory[];

namespace {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr bool kHasBf16 = false;
#else
constexpr bool kHasBf16 = true;
#endif

template <class Element, int kSize>
__device__ __forceinline__ void attend(const fmha_params& p, const Head& head, int first) {
  auto& tiles = *reinterpret_cast<Tiles<Element, kSize>*>(shared_memory);
  constexpr int kKeys = Tiles<Element, kSize>::kKeys;
  const int rows = lesser(kBlockRows, head.n_q - first);

  __syncthreads();  // the other warps may still be at the block's last task
  copy_rows<kBlockRows>(tiles.rows, p.q.data, rows, int(p.d),
                        [&](int row) { return query_offset(p, p.q, head, first + row); });
  __syncthreads();
  Warp<Element, kSize> warp(p, head, first, tiles);

  const int begin = visible_keys(p, head, first).begin, end = visible_keys(p, head, first + rows - 1).end;
  for (int j = begin / kKeys * kKeys; j < end; j += kKeys) {
    __syncthreads();
    copy_rows<kKeys>(tiles.rows, p.k.data, end - j, int(p.d),
                     [&](int row) { return key_offset(p, p.k, head, j + row); });
    copy_rows<kKeys>(tiles.rows + kKeys, p.v.data, end - j, int(p.dv),
                     [&](int row) { return key_offset(p, p.v, head, j + row); });
    __syncthreads();
    warp.take_tile(j);
  }
  warp.store();
}

// The grid has one dimension, because the other two end at 65,535.
template <class Element, int kSize>
__global__ void __launch_bounds__(kThreads) attention_kernel(const fmha_params p, int64_t blocks_per_head) {
  if constexpr (kHasBf16 || !std::is_same_v<Element, __nv_bfloat16>) {
    for (int64_t task = blockIdx.x; task < p.batch * p.heads * blocks_per_head; task += gridDim.x) {
      const int64_t index = task / blocks_per_head;
      const Head head = locate_head(p, index / p.heads, index % p.heads);
      // Last block first: under a causal mask it is the longest, and short ones even out the finish.
      const int first = int(blocks_per_head - 1 - task % blocks_per_head) * kBlockRows;
      if (first < head.n_q) attend<Element, kSize>(p, head, first);
    }
  } else {
    __trap();  // supports() keeps bf16 away from sm75
  }
}

template <class Element, int kSize> void launch(fmha_params p) {
  constexpr size_t kSharedBytes = sizeof(Tiles<Element, kSize>);
  static_assert(kSharedBytes <= 48 * 1024, "what every GPU gives a block without being asked");
  int64_t blocks_per_head = ceil_div<int64_t>(p.s_q, kBlockRows);
  const dim3 grid(unsigned(lesser<int64_t>(p.batch * p.heads * blocks_per_head, INT32_MAX)));
  void* arguments[] = {&p, &blocks_per_head};
  FMHA_CHECKED(cudaLaunchKernel(attention_kernel<Element, kSize>, grid, dim3(kThreads), arguments,
                                kSharedBytes, static_cast<cudaStream_t>(p.stream)));
}

template <class Element> void launch_for_size(const fmha_params& p) {
  const int64_t size = greater(p.d, p.dv);
  (size <= 64 ? launch<Element, 64> : size <= 128 ? launch<Element, 128> : launch<Element, 256>)(p);
}

}  // namespace

Status supports(const fmha_params& p) {
  const int sm = current_sm();
  const struct {
    bool applies;
    const char* reason;
  } refusals[] = {
      {sm == 0, "device memory needs a GPU, and there is none"},
      {sm < 75, "the GPU kernel needs sm75 or later"},
      {element_size(p.precision) != 2, "the GPU kernel takes only fp16, fp16_fp32 and bf16"},
      {p.precision == FMHA_BF16 && sm < 80, "bf16 needs sm80 or later"},
      {p.d > 256 || p.dv > 256, "the GPU kernel takes d and dv up to 256"},
      {has(p, FMHA_INT8_WEIGHTS), "the GPU kernel has no int8 weights"},
  };
  for (const auto& refusal : refusals) {
    if (refusal.applies) return {FMHA_UNSUPPORTED, refusal.reason};
  }
  return {};
}

void forward(const fmha_params& p) {
  (p.precision == FMHA_BF16 ? launch_for_size<__nv_bfloat16> : launch_for_size<__half>)(p);
}

}  // namespace fmha::gpu
