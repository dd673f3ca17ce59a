// Conversions between float and the storage formats. Encoding rounds to nearest, ties to even.
#pragma once

#include <math.h>
#include <stdint.h>

#include "fmha.h"
#include "kernel/inline.h"

namespace fmha {

FMHA_INLINE int element_size(int precision) {
  return precision == FMHA_FP32 ? 4 : precision == FMHA_E4M3 || precision == FMHA_INT8 ? 1 : 2;
}

// A finite magnitude in a small format with this many fraction bits and this exponent bias.
template <int kFraction, int kBias> FMHA_INLINE float decode_magnitude(uint32_t bits) {
  if (bits >> kFraction == 0) return float(bits) * (1.0f / (1 << (kBias - 1 + kFraction)));
  return bit_cast<float>((bits << (23 - kFraction)) + (uint32_t(127 - kBias) << 23));
}

// The inverse, with no upper limit on the exponent: the caller decides what overflow gives.
template <int kFraction, int kBias> FMHA_INLINE uint32_t encode_magnitude(float x) {
  if (x < 1.0f / (1 << (kBias - 1))) return uint32_t(rintf(x * float(1 << (kBias - 1 + kFraction))));
  constexpr int kDropped = 23 - kFraction;
  const uint32_t bits = bit_cast<uint32_t>(x) - (uint32_t(127 - kBias) << 23);
  return (bits + (1u << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
}

FMHA_INLINE float decode_fp16(uint16_t bits) {
  const uint32_t rest = bits & 0x7fffu;
  const float magnitude = rest < 0x7c00 ? decode_magnitude<10, 15>(rest) : rest == 0x7c00 ? INFINITY : NAN;
  return bit_cast<float>(bit_cast<uint32_t>(magnitude) | uint32_t(bits & 0x8000) << 16);
}

FMHA_INLINE uint16_t encode_fp16(float x) {
  if (x != x) return 0x7e00;
  return uint16_t((bit_cast<uint32_t>(x) >> 16 & 0x8000) |
                  lesser(encode_magnitude<10, 15>(fabsf(x)), 0x7c00u));
}

FMHA_INLINE float decode_bf16(uint16_t bits) { return bit_cast<float>(uint32_t(bits) << 16); }

FMHA_INLINE uint16_t encode_bf16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  return x != x ? 0x7fc0 : uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

FMHA_INLINE float decode_e4m3(uint8_t bits) {
  const float magnitude = (bits & 0x7f) == 0x7f ? NAN : decode_magnitude<3, 7>(bits & 0x7fu);
  return bit_cast<float>(bit_cast<uint32_t>(magnitude) | uint32_t(bits & 0x80) << 24);
}

FMHA_INLINE uint8_t encode_e4m3(float x) {
  if (x != x) return 0x7f;
  return uint8_t((bit_cast<uint32_t>(x) >> 24 & 0x80) | lesser(encode_magnitude<3, 7>(fabsf(x)), 0x7eu));
}

FMHA_INLINE int8_t encode_int8(float x) {
  return x != x ? 0 : int8_t(rintf(lesser(greater(x, -128.0f), 127.0f)));
}

// An element's bits, in the low end of a word.
FMHA_INLINE uint32_t encode(int precision, float x) {
  switch (precision) {
    case FMHA_FP32: return bit_cast<uint32_t>(x);
    case FMHA_BF16: return encode_bf16(x);
    case FMHA_E4M3: return encode_e4m3(x);
    case FMHA_INT8: return uint8_t(encode_int8(x));
    default: return encode_fp16(x);
  }
}

FMHA_INLINE float decode(int precision, uint32_t bits) {
  switch (precision) {
    case FMHA_FP32: return bit_cast<float>(bits);
    case FMHA_BF16: return decode_bf16(uint16_t(bits));
    case FMHA_E4M3: return decode_e4m3(uint8_t(bits));
    case FMHA_INT8: return int8_t(bits);
    default: return decode_fp16(uint16_t(bits));
  }
}

FMHA_INLINE float load_element(int precision, const void* data, int64_t index) {
  switch (element_size(precision)) {
    case 1: return decode(precision, static_cast<const uint8_t*>(data)[index]);
    case 2: return decode(precision, static_cast<const uint16_t*>(data)[index]);
    default: return static_cast<const float*>(data)[index];
  }
}

FMHA_INLINE void store_element(int precision, void* data, int64_t index, float x) {
  switch (element_size(precision)) {
    case 1: static_cast<uint8_t*>(data)[index] = uint8_t(encode(precision, x)); break;
    case 2: static_cast<uint16_t*>(data)[index] = uint16_t(encode(precision, x)); break;
    default: static_cast<float*>(data)[index] = x;
  }
}

// FMHA_FP16 rounds the output accumulator to fp16's 11 significant bits after every so many keys.
constexpr int kKeysPerFp16Rounding = 128;

// Takes and gives the bits of a float, or a vector of them. The exponent keeps its range: the accumulator
// is not yet divided by the sum of the weights, and would overflow a true fp16 on long rows.
template <class Bits> FMHA_INLINE Bits round_to_fp16_significand(Bits bits) {
  const Bits rounded = (bits + 0xfffu + (bits >> 13 & 1u)) & ~0x1fffu;
  return (bits & 0x7f800000u) == 0x7f800000u ? bits : rounded;  // a carry would turn a NaN into a zero
}

}  // namespace fmha
