#pragma once

#include "kernel/status.h"

namespace fmha {

constexpr int64_t kMaxLength = int64_t(1) << 29;  // positions and their differences stay 32-bit integers
constexpr int64_t kMaxHeadSize = 4096;

// What holds on every device. Reads no data.
Status validate(const fmha_params* params);

// Reads the lengths, so it is only for host memory.
Status validate_lengths(const fmha_params& p);

}  // namespace fmha
