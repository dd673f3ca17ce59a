// The C entry point: host memory goes to the CPU kernel and device memory to the CUDA one, never crosswise.
#include <cstdio>
#include <exception>
#include <new>

#include "cpu/cpu.h"
#include "cuda/gpu.h"
#include "kernel/validate.h"

namespace fmha {
namespace {

Status supports(const fmha_params* params) {
  if (Status status = validate(params); !status.ok()) return status;
  return params->memory == FMHA_HOST ? cpu::supports() : gpu::supports(*params);
}

Status forward(const fmha_params* params) {
  if (Status status = supports(params); !status.ok()) return status;
  if (params->batch == 0 || params->s_q == 0) return {};
  if (params->memory == FMHA_DEVICE) {
    gpu::forward(*params);
  } else {
    if (Status status = validate_lengths(*params); !status.ok()) return status;
    cpu::forward(*params);
  }
  return {};
}

// No exception may cross into C.
int answer(Status (*call)(const fmha_params*), const fmha_params* params, char* reason, size_t size) {
  const auto reply = [&](int code, const char* text) {
    if (reason) std::snprintf(reason, size, "%s", text);
    return code;
  };
  try {
    const Status status = call(params);
    return reply(status.code, status.reason.c_str());
  } catch (const std::bad_alloc&) {
    return reply(FMHA_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return reply(FMHA_FAILED, error.what());
  }
}

}  // namespace
}  // namespace fmha

int fmha_supports(const fmha_params* params, char* reason, size_t reason_size) {
  return fmha::answer(fmha::supports, params, reason, reason_size);
}

int fmha_forward(const fmha_params* params, char* reason, size_t reason_size) {
  return fmha::answer(fmha::forward, params, reason, reason_size);
}
