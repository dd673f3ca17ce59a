// The C entry point of the stand-in library. It takes host memory and hands it to the real entry point, which
// is compiled under other names, as the stand-in GPU's.
#include <cstdio>

#include "fmha.h"

extern "C" decltype(fmha_supports) device_supports, device_forward;

static int on_standin(decltype(fmha_forward) call, const fmha_params* params, char* reason, size_t size) {
  if (params->memory != FMHA_HOST) {
    std::snprintf(reason, size, "the stand-in takes only host memory");
    return FMHA_UNSUPPORTED;
  }
  fmha_params copy = *params;
  copy.memory = FMHA_DEVICE;
  return call(&copy, reason, size);
}

int fmha_supports(const fmha_params* params, char* reason, size_t reason_size) {
  return on_standin(device_supports, params, reason, reason_size);
}

int fmha_forward(const fmha_params* params, char* reason, size_t reason_size) {
  return on_standin(device_forward, params, reason, reason_size);
}
