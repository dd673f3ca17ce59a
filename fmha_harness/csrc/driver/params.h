#pragma once

#include "driver/tensors.h"

namespace fmha::driver {

// The problem as the C entry point takes it. Lengths, slopes and the like are copied into the arena.
fmha_params make_params(const Problem& problem, const Tensors& tensors, Arena& arena, bool on_gpu);

}  // namespace fmha::driver
