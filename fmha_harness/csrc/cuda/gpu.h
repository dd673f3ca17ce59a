// The GPU, as the rest of the program sees it. A build without nvcc links absent.cpp behind this header.
#pragma once

#include <functional>
#include <optional>
#include <stdexcept>

#include "kernel/status.h"

namespace fmha::gpu {

struct Info {
  std::string name;
  int sm, multiprocessors;
};

// A failed CUDA call, which any function below may throw.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The current device; nothing if there is no driver or no device. A GPU that is there but unusable throws.
std::optional<Info> find();

Status supports(const fmha_params& p);
void forward(const fmha_params& p);  // only queues the work

void* allocate(size_t bytes);
void release(void* data) noexcept;
void upload(void* to, const void* from, size_t bytes);
void download(void* to, const void* from, size_t bytes);

// The seconds that the device spends on what `work` queues on the default stream.
double time(const std::function<void()>& work);

}  // namespace fmha::gpu
