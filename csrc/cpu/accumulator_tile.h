// A tile of accumulators in registers: the micro-kernel of every matrix multiplication.
#pragma once

#include "sequence_batch.h"

namespace axattn::AXATTN_ISA {

// m and n are the row and the column of an accumulator, here and in the callers.
template <class T, int kRowCount>
struct AccumulatorTile {
  Vec<T> values[kRowCount][kBlockN] = {};

  // Calls function(m, n, values[m][n]). A tile of three rows is traversed in column-major order,
  // so that it fits in 16 registers together with its operands.
  template <class Function>
  AXATTN_INLINE void for_each(Function function) {
    AXATTN_UNROLL for (int index = 0; index < kRowCount * kBlockN; ++index) {
      const int m = kRowCount == 3 ? index % kRowCount : index / kBlockN;
      const int n = kRowCount == 3 ? index / kRowCount : index % kBlockN;
      function(m, n, values[m][n]);
    }
  }

  // Adds get_term(m, n, step) to values[m][n] for each step of the reduction. After unrolling,
  // the compiler loads an operand only once for all the terms that use it.
  template <class Function>
  AXATTN_INLINE void accumulate(Range steps, Function get_term) {
    for (Index step = steps.start; step < steps.stop; ++step) {
      for_each([&](int m, int n, Vec<T>& sum) AXATTN_LAMBDA { sum += get_term(m, n, step); });
    }
  }

  AXATTN_INLINE Vec<T> sum_row(int m) const {
    return (values[m][0] + values[m][1]) + (values[m][2] + values[m][3]);
  }

  AXATTN_INLINE void load(PackedMatrix<T> src) {
    for_each([&](int m, int n, Vec<T>& sum) AXATTN_LAMBDA { sum = src[m][n]; });
  }

  AXATTN_INLINE void store(PackedMatrix<T> dst) {
    for_each([&](int m, int n, Vec<T>& sum) AXATTN_LAMBDA { dst[m][n] = sum; });
  }
};

// Calls function(row_count) with `row_count`, from 1 to kBlockM, as a std::integral_constant.
template <int kRowCount = kBlockM, class Function>
AXATTN_INLINE void dispatch_row_count(Index row_count, Function function) {
  if constexpr (kRowCount > 1) {
    if (row_count < kRowCount) return dispatch_row_count<kRowCount - 1>(row_count, function);
  }
  function(std::integral_constant<int, kRowCount>{});
}

}  // namespace axattn::AXATTN_ISA
