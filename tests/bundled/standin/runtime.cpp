// The stand-in's runtime calls. STANDIN_SM is the compute capability (80; 0 is a driver with no GPU), and
// STANDIN_FAIL names a call that is to fail.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>

#include "cuda_runtime.h"

namespace {

std::set<const void*> allocations;

int sm() {
  const char* text = std::getenv("STANDIN_SM");
  return text ? std::atoi(text) : 80;
}

cudaError_t status_of(const char* call, cudaError_t failure = cudaErrorUnknown) {
  const char* failing = std::getenv("STANDIN_FAIL");
  return failing && std::strcmp(failing, call) == 0 ? failure : cudaSuccess;
}

}  // namespace

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "a failure of the stand-in";
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = 13000;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = sm() != 0;
  return *count ? status_of(__func__) : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return status_of(__func__);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = which == cudaDevAttrComputeCapabilityMajor ? sm() / 10 : sm() % 10;
  return status_of(__func__);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {"Stand-in GPU", 1};
  return status_of(__func__);
}

cudaError_t cudaMalloc(void** data, size_t bytes) {
  if (status_of(__func__) != cudaSuccess || posix_memalign(data, 256, bytes))
    return cudaErrorMemoryAllocation;
  allocations.insert(*data);
  return cudaSuccess;
}

cudaError_t cudaFree(void* data) {
  if (!allocations.erase(data)) standin::fault("cudaFree of what cudaMalloc did not give");
  std::free(data);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  const bool up = kind == cudaMemcpyHostToDevice;
  if (allocations.count(to) != up || allocations.count(from) == up)
    standin::fault("a copy goes the wrong way");
  std::memcpy(to, from, bytes);
  return status_of(__func__);
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  if (status_of(__func__) == cudaSuccess) *event = new double(NAN);
  return status_of(__func__);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event) {
  *event = std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
  return status_of(__func__);
}

cudaError_t cudaEventSynchronize(cudaEvent_t) { return status_of(__func__); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t stop) {
  *milliseconds = float((*stop - *start) * 1e3);
  return status_of(__func__);
}

cudaError_t standin::launch(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& kernel) {
  const bool fits =
      grid.x >= 1 && grid.x <= INT32_MAX && block.x >= 32 && block.x <= 1024 && block.x % 32 == 0;
  if (!fits || shared_bytes > kSharedBytes) return cudaErrorInvalidConfiguration;
  // A real grid has a block for each task, unless there are billions. With fewer blocks, small cases too
  // take the kernel's loop over tasks.
  run_grid(grid.x < 3 ? grid.x : 3, block.x, shared_bytes, kernel);
  return status_of("cudaLaunchKernel");
}
