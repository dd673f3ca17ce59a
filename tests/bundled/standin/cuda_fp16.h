#pragma once

#include "kernel/formats.h"

struct __half {
  __half() = default;
  explicit __half(float x) : bits(fmha::encode_fp16(x)) {}
  explicit operator float() const { return fmha::decode_fp16(bits); }

  uint16_t bits;
};
