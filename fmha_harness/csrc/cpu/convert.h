// Rows of a tensor to floats and back.
#pragma once

#include "cpu/simd.h"
#include "kernel/formats.h"

namespace fmha::cpu {
namespace {

FMHA_INLINE bool is_fp16(int precision) { return precision == FMHA_FP16 || precision == FMHA_FP16_FP32; }

FMHA_INLINE Floats widen_bf16(HalfBits bits) { return Floats(__builtin_convertvector(bits, Bits) << 16); }

FMHA_INLINE HalfBits narrow_bf16(Floats x) {
  const Bits rounded = (Bits(x) + 0x7fffu + (Bits(x) >> 16 & 1u)) >> 16;
  return __builtin_convertvector(x != x ? Bits{} + 0x7fc0u : rounded, HalfBits);
}

#if defined(__AVX512F__) && FMHA_LANES == 16
FMHA_INLINE Floats widen_fp16(HalfBits bits) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(bits)); }
FMHA_INLINE HalfBits narrow_fp16(Floats x) { return HalfBits(_mm512_maskz_cvtps_ph(0xffff, x, 0)); }
#elif defined(__F16C__) && FMHA_LANES == 8
FMHA_INLINE Floats widen_fp16(HalfBits bits) { return _mm256_cvtph_ps(__m128i(bits)); }
FMHA_INLINE HalfBits narrow_fp16(Floats x) { return HalfBits(_mm256_cvtps_ph(x, 0)); }
#else
FMHA_INLINE Floats widen_fp16(HalfBits half_bits) {
  const Bits bits = __builtin_convertvector(half_bits, Bits), rest = bits & 0x7fffu;
  const Bits subnormal = Bits(__builtin_convertvector(Ints(rest), Floats) * 0x1p-24f);
  const Bits normal = (rest << 13) + (112u << 23), special = normal + (112u << 23);
  return Floats((Ints(rest) < 0x400 ? subnormal : Ints(rest) < 0x7c00 ? normal : special) | (bits ^ rest) << 16);
}

FMHA_INLINE HalfBits narrow_fp16(Floats x) {
  HalfBits bits{};
  for (int lane = 0; lane < kLanes; ++lane) bits[lane] = encode_fp16(x[lane]);
  return bits;
}
#endif

// `to` is aligned for vectors. Nothing past the row's last element is read.
FMHA_INLINE void decode_row(int precision, const void* data, int64_t offset, int size, float* to) {
  int c = 0;
  if (element_size(precision) == 2) {
    const uint16_t* from = static_cast<const uint16_t*>(data) + offset;
    for (; c + kLanes <= size; c += kLanes) {
      const HalfBits bits = load_unaligned<HalfBits>(from + c);
      *reinterpret_cast<Floats*>(to + c) = is_fp16(precision) ? widen_fp16(bits) : widen_bf16(bits);
    }
  } else if (precision == FMHA_FP32) {
    const float* from = static_cast<const float*>(data) + offset;
    for (; c + kLanes <= size; c += kLanes) *reinterpret_cast<Floats*>(to + c) = load_unaligned<Floats>(from + c);
  }
  for (; c < size; ++c) to[c] = load_element(precision, data, offset + c);
}

FMHA_INLINE void encode_row(int precision, const float* from, int size, void* data, int64_t offset) {
  int c = 0;
  if (element_size(precision) == 2) {
    for (; c + kLanes <= size; c += kLanes) {
      const Floats x = *reinterpret_cast<const Floats*>(from + c);
      const HalfBits bits = is_fp16(precision) ? narrow_fp16(x) : narrow_bf16(x);
      __builtin_memcpy(static_cast<uint16_t*>(data) + offset + c, &bits, sizeof bits);
    }
  }
  for (; c < size; ++c) store_element(precision, data, offset + c, from[c]);
}

}  // namespace
}  // namespace fmha::cpu
