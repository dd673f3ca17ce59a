// A stand-in for the part of CUDA that the bundled kernel uses, so that its source runs on the host.
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>

#include <functional>
#include <utility>

#include "grid.h"

#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))

#define threadIdx (::standin::thread_index())
#define blockIdx (::standin::block_index())
#define gridDim (::standin::grid_size())

#define __syncthreads() ::standin::barrier(::standin::Scope::kBlock, __FILE__, __LINE__)
#define __syncwarp() ::standin::barrier(::standin::Scope::kWarp, __FILE__, __LINE__)
#define __shfl_xor_sync(mask, value, flip) ::standin::shuffle_xor(mask, value, flip, __FILE__, __LINE__)
#define __any_sync(mask, predicate) ::standin::any(mask, predicate, __FILE__, __LINE__)
#define __trap() ::standin::fault("trap")

using dim3 = standin::Index;

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorStubLibrary = 34,
  cudaErrorNoDevice = 100,
  cudaErrorUnknown = 999,
};
enum cudaDeviceAttr { cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };

using cudaStream_t = struct Stream*;
using cudaEvent_t = double*;

struct cudaDeviceProp {
  char name[256];
  int multiProcessorCount;
};

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaDriverGetVersion(int* version);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device);
cudaError_t cudaMalloc(void** data, size_t bytes);
cudaError_t cudaFree(void* data);
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind);
cudaError_t cudaEventCreate(cudaEvent_t* event);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event);
cudaError_t cudaEventSynchronize(cudaEvent_t event);
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t stop);

namespace standin {

cudaError_t launch(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& kernel);

template <class... Args, size_t... kPlace>
void call(void (*kernel)(Args...), void** arguments, std::index_sequence<kPlace...>) {
  kernel(*static_cast<Args*>(arguments[kPlace])...);
}

}  // namespace standin

template <class... Args>
cudaError_t cudaLaunchKernel(void (*kernel)(Args...), dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  return standin::launch(grid, block, shared_bytes,
                         [&] { standin::call(kernel, arguments, std::index_sequence_for<Args...>()); });
}
