#pragma once

#include "kernel/formats.h"

struct __nv_bfloat16 {
  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float x) : bits(fmha::encode_bf16(x)) {}
  explicit operator float() const { return fmha::decode_bf16(bits); }

  uint16_t bits;
};
