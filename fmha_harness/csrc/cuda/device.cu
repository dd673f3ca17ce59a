// Finding the GPU, and its memory and clock.
#include <string.h>

#include "cuda/call.cuh"

namespace fmha::gpu {
namespace {

// The harness looks for these bytes in the files that a build makes.
[[maybe_unused]] __attribute__((used)) const char kSignature[] = "fmha-harness bundled kernel: cuda=1";

int current_device() {
  int device = 0;
  FMHA_CHECKED(cudaGetDevice(&device));
  return device;
}

int attribute(cudaDeviceAttr which) {
  int value = 0;
  FMHA_CHECKED(cudaDeviceGetAttribute(&value, which, current_device()));
  return value;
}

bool any_device() {
  // The runtime reports a missing driver as an outdated one. Only the first is a reason to use the CPU.
  int driver = 0, count = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) return false;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorNoDevice || status == cudaErrorStubLibrary) return false;
  FMHA_CHECKED(status);
  return count > 0;
}

struct Event {
  Event() { FMHA_CHECKED(cudaEventCreate(&handle)); }
  Event(const Event&) = delete;
  ~Event() { (void)cudaEventDestroy(handle); }  // fails only after an error that has been reported

  cudaEvent_t handle;
};

}  // namespace

void throw_on_error(cudaError_t status, const char* file, int line) {
  if (status == cudaSuccess) return;
  const char* slash = strrchr(file, '/');
  throw Error("CUDA error (" + std::string(slash ? slash + 1 : file) + ":" + std::to_string(line) +
              "): " + cudaGetErrorString(status));
}

int current_sm() {
  if (!any_device()) return 0;
  return 10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor);
}

std::optional<Info> find() {
  const int sm = current_sm();
  if (sm == 0) return std::nullopt;
  cudaDeviceProp properties;
  FMHA_CHECKED(cudaGetDeviceProperties(&properties, current_device()));
  return Info{properties.name, sm, properties.multiProcessorCount};
}

void* allocate(size_t bytes) {
  void* data = nullptr;
  FMHA_CHECKED(cudaMalloc(&data, bytes));
  return data;
}

void release(void* data) noexcept { (void)cudaFree(data); }  // as for ~Event

void upload(void* to, const void* from, size_t bytes) {
  FMHA_CHECKED(cudaMemcpy(to, from, bytes, cudaMemcpyHostToDevice));
}

void download(void* to, const void* from, size_t bytes) {
  FMHA_CHECKED(cudaMemcpy(to, from, bytes, cudaMemcpyDeviceToHost));
}

double time(const std::function<void()>& work) {
  const Event start, stop;
  FMHA_CHECKED(cudaEventRecord(start.handle));
  work();
  FMHA_CHECKED(cudaEventRecord(stop.handle));
  FMHA_CHECKED(cudaEventSynchronize(stop.handle));
  float milliseconds = 0;
  FMHA_CHECKED(cudaEventElapsedTime(&milliseconds, start.handle, stop.handle));
  return milliseconds * 1e-3;
}

}  // namespace fmha::gpu
