// What block.cpp offers. It is compiled once for each instruction set, under that set's name.
#pragma once

#include <stddef.h>

#include "kernel/layout.h"

namespace fmha::cpu {

constexpr int kMaxBlockRows = 512;

struct BlockKernel {
  int panel_rows;  // a block's rows are worked on in panels of this many

  size_t (*scratch_floats)(const fmha_params& p, int rows);

  // Computes query rows first to first + rows - 1 of one head. `scratch` is aligned to 64 bytes.
  void (*attend)(const fmha_params& p, const Head& head, int first, int rows, float* scratch);
};

extern const BlockKernel portable, avx2, avx512;

}  // namespace fmha::cpu
