// The lines that a run prints, in the forms of NVIDIA's fmha.exe and fmhca.exe.
#pragma once

#include "driver/check.h"

namespace fmha::driver {

struct Result {
  double kernel_seconds = 0;  // of one run
  double check_seconds = 0;
  std::optional<Findings> findings;  // nothing under -skip-checks

  bool failed() const { return findings && findings->failed > 0; }
};

void print_header(const Problem& problem, const std::string& command, const std::optional<gpu::Info>& gpu);
void print_result(const Problem& problem, const Result& result);

}  // namespace fmha::driver
