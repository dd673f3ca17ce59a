// A stand-in for WMMA. Each lane holds 2 x 4 elements of a sum, in a scrambled order, so a kernel that
// assumes any layout fails. No call orders memory between lanes, since CUDA promises none that does.
#pragma once

#include <type_traits>

#include "cuda_runtime.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };

// An operand holds all that its lane needs, so that multiplying takes no exchange between lanes.
template <class Use, int kM, int kN, int kK, class Element, class Order = void> struct fragment {
  static_assert(kM == 16 && kN == 16 && kK == 16);
  float lines[16][std::is_same_v<Use, matrix_a> ? 2 : 4];
};

template <> struct fragment<accumulator, 16, 16, 16, float> {
  static constexpr int num_elements = 8;
  float x[num_elements];
};

using Sums = fragment<accumulator, 16, 16, 16, float>;

inline int row_of(int lane, int n) { return (lane % 8 * 2 + n) * 5 % 16; }
inline int column_of(int lane, int n) { return ((lane / 8 * 4 + n) * 7 + 3) % 16; }

// Checks what WMMA demands of an address, and returns the lane.
template <class Element> int begin_access(const Element* matrix, unsigned stride) {
  if (reinterpret_cast<uintptr_t>(matrix) % 32 != 0) standin::fault("a WMMA address is not 32-byte aligned");
  if (stride * sizeof(Element) % 16 != 0) standin::fault("a WMMA stride is not a multiple of 16 bytes");
  return standin::whole_warp_step(reinterpret_cast<uintptr_t>(matrix) + stride);
}

template <class Use, class Element, class Order>
void load_matrix_sync(fragment<Use, 16, 16, 16, Element, Order>& to, const Element* from, unsigned stride) {
  constexpr bool kIsA = std::is_same_v<Use, matrix_a>, kByRows = std::is_same_v<Order, row_major>;
  const int lane = begin_access(from, stride);
  for (int n = 0; n < (kIsA ? 2 : 4); ++n) {
    const int line = kIsA ? row_of(lane, n) : column_of(lane, n);
    for (int k = 0; k < 16; ++k) {
      to.lines[k][n] = float(kIsA == kByRows ? from[line * stride + k] : from[k * stride + line]);
    }
  }
}

inline void load_matrix_sync(Sums& to, const float* from, unsigned stride, layout_t) {
  const int lane = begin_access(from, stride);
  for (int n = 0; n < 8; ++n) to.x[n] = from[row_of(lane, n / 4) * stride + column_of(lane, n % 4)];
}

inline void store_matrix_sync(float* to, const Sums& from, unsigned stride, layout_t) {
  const int lane = begin_access(to, stride);
  for (int n = 0; n < 8; ++n) to[row_of(lane, n / 4) * stride + column_of(lane, n % 4)] = from.x[n];
}

inline void fill_fragment(Sums& sums, float value) {
  for (float& x : sums.x) x = value;
}

template <class A, class B> void mma_sync(Sums& result, const A& a, const B& b, const Sums& addend) {
  standin::whole_warp_step(1);
  float products[2][4] = {};
  for (int k = 0; k < 16; ++k) {
    for (int n = 0; n < 4; ++n) products[0][n] += a.lines[k][0] * b.lines[k][n];
    for (int n = 0; n < 4; ++n) products[1][n] += a.lines[k][1] * b.lines[k][n];
  }
  for (int n = 0; n < 8; ++n) result.x[n] = addend.x[n] + products[n / 4][n % 4];
}

}  // namespace nvcuda::wmma
