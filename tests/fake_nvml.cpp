// A stand-in for libnvidia-ml.so.1, for the real pynvml to load.
//
// FAKE_NVML_GPUS: GPUs joined by ';', each "name,capability,MiB,uuid[,MIG uuid]...". A MiB of -1 gives no
// memory figure, a capability of 0 is a GPU that fell off the bus, and an empty MIG uuid is an empty slot.
// NVIDIA_VISIBLE_DEVICES: the uuid of the only one that is listed, as in a container.
// FAKE_NVML_INIT: the code that initialisation returns. FAKE_NVML_LOG: a file that gets a line for each one.
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string>
#include <vector>

namespace {

enum { kSuccess = 0, kNotSupported = 3, kNotFound = 6, kGpuIsLost = 15 };

struct Gpu {
  std::string name, uuid;
  int capability = 0;
  long long mebibytes = 0;
  unsigned slot = 0;
  std::vector<Gpu> instances;
};
std::vector<Gpu> gpus;

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

template <class T, class V>
int give(T* out, V value) {
  *out = value;
  return kSuccess;
}

int give_text(char* out, unsigned size, const std::string& text) {
  std::snprintf(out, size, "%s", text.c_str());
  return kSuccess;
}

}  // namespace

extern "C" {

int nvmlInitWithFlags(unsigned) {
  if (const char* path = std::getenv("FAKE_NVML_LOG")) {
    std::FILE* log = std::fopen(path, "a");
    std::fputs("init\n", log);
    std::fclose(log);
  }
  if (const char* code = std::getenv("FAKE_NVML_INIT")) return std::atoi(code);
  gpus.clear();
  const char* visible = std::getenv("NVIDIA_VISIBLE_DEVICES");
  for (const std::string& text : split(std::getenv("FAKE_NVML_GPUS"), ';')) {
    const auto fields = split(text, ',');
    if (visible && std::string(visible).rfind("GPU-", 0) == 0 && fields[3] != visible) continue;
    Gpu gpu{fields[0], fields[3], std::stoi(fields[1]), std::stoll(fields[2]), 0, {}};
    for (unsigned i = 4; i < fields.size(); ++i) {
      gpu.instances.push_back({gpu.name + " MIG", fields[i], 0, gpu.mebibytes / 8, i - 4, {}});
    }
    gpus.push_back(gpu);
  }
  return kSuccess;
}

int nvmlShutdown() { return kSuccess; }
int nvmlDeviceGetCount_v2(unsigned* count) { return give(count, gpus.size()); }
int nvmlDeviceGetName(Gpu* gpu, char* out, unsigned size) { return give_text(out, size, gpu->name); }
int nvmlDeviceGetUUID(Gpu* gpu, char* out, unsigned size) { return give_text(out, size, gpu->uuid); }
int nvmlDeviceGetMaxMigDeviceCount(Gpu* gpu, unsigned* count) { return give(count, gpu->instances.size()); }
int nvmlDeviceGetGpuInstanceId(Gpu* instance, unsigned* id) { return give(id, instance->slot + 1); }
int nvmlDeviceGetComputeInstanceId(Gpu*, unsigned* id) { return give(id, 0); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu** gpu) {
  return gpus[index].capability ? give(gpu, &gpus[index]) : kGpuIsLost;
}

int nvmlDeviceGetCudaComputeCapability(Gpu* gpu, int* major, int* minor) {
  if (!gpu->capability) return kNotSupported;
  *minor = gpu->capability % 10;
  return give(major, gpu->capability / 10);
}

int nvmlDeviceGetMemoryInfo(Gpu* gpu, unsigned long long* total_free_used) {
  if (gpu->mebibytes < 0) return kNotSupported;
  total_free_used[0] = total_free_used[1] = gpu->mebibytes << 20;
  return give(total_free_used + 2, 0);
}

int nvmlDeviceGetMigMode(Gpu* gpu, unsigned* current, unsigned* pending) {
  *pending = 1;
  return gpu->instances.empty() ? kNotSupported : give(current, 1);
}

int nvmlDeviceGetMigDeviceHandleByIndex(Gpu* gpu, unsigned slot, Gpu** instance) {
  return gpu->instances[slot].uuid.empty() ? kNotFound : give(instance, &gpu->instances[slot]);
}
}
