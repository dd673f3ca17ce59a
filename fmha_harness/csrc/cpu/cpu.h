// The CPU kernel, as the rest of the program sees it.
#pragma once

#include "kernel/status.h"

namespace fmha::cpu {

// Refuses only a wrong FMHA_ISA or FMHA_THREADS: the CPU kernel has every feature.
Status supports();

// These two need supports() to have agreed.
void forward(const fmha_params& p);
const char* instruction_set();

}  // namespace fmha::cpu
