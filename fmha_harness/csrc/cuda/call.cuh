// What the host side of the CUDA code shares.
#pragma once

#include <cuda_runtime.h>

#include "cuda/gpu.h"

#define FMHA_CHECKED(call) ::fmha::gpu::throw_on_error(call, __FILE__, __LINE__)

namespace fmha::gpu {

void throw_on_error(cudaError_t status, const char* file, int line);

// 80 for compute capability 8.0, or 0 with no GPU. Cheap enough for every launch, unlike find().
int current_sm();

}  // namespace fmha::gpu
