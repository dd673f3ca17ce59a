// An fmha_status with its reason.
#pragma once

#include <string>

#include "fmha.h"

namespace fmha {

struct Status {
  int code = FMHA_OK;
  std::string reason;

  bool ok() const { return code == FMHA_OK; }
};

}  // namespace fmha
