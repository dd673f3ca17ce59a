// cuda/gpu.h for a build without nvcc.
#include "cuda/gpu.h"

namespace fmha::gpu {
namespace {

// The harness looks for these bytes in the files that a build makes.
__attribute__((used)) const char kSignature[] = "fmha-harness bundled kernel: cuda=0";

const char kReason[] = "device memory needs a build with nvcc, and this one was made without";

}  // namespace

std::optional<Info> find() { return std::nullopt; }

Status supports(const fmha_params&) { return {FMHA_UNSUPPORTED, kReason}; }
void forward(const fmha_params&) { throw Error(kReason); }

void* allocate(size_t) { throw Error(kReason); }
void release(void*) noexcept {}
void upload(void*, const void*, size_t) { throw Error(kReason); }
void download(void*, const void*, size_t) { throw Error(kReason); }
double time(const std::function<void()>&) { throw Error(kReason); }

}  // namespace fmha::gpu
