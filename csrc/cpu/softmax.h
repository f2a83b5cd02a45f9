// The softmax of one row of scores, and its gradient. Key ranges are aligned to kBlockN.
#pragma once

#include "accumulator_tile.h"

namespace axattn::AXATTN_ISA {

template <class T>
struct ExpConstants;

template <>
struct ExpConstants<float> {
  static constexpr int kMantissaBits = 23, kExponentBias = 127, kDegree = 5;
  static constexpr float kCutoff = -70;
  // This minimax polynomial has a relative error of 9e-8 on [-ln(2) / 2, ln(2) / 2].
  static constexpr float kCoefficients[] = {
      1, 0.9999997f, 0.49999145f, 0.1666764f, 0.041898392f, 0.008290229f};
};

template <>
struct ExpConstants<double> {
  static constexpr int kMantissaBits = 52, kExponentBias = 1023, kDegree = 12;
  static constexpr double kCutoff = -600;
  static constexpr double kCoefficients[] = {
      1, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880,
      1. / 3628800, 1. / 39916800, 1. / 479001600};
};

// Returns e^value for value <= 0, as 2^exponent * e^remainder. Below kCutoff it returns zero,
// because subnormal probabilities would slow down the matrix multiplications.
template <class T>
AXATTN_INLINE Vec<T> exp(Vec<T> value) {
  using Constants = ExpConstants<T>;
  // Adding this constant rounds to an integer, and leaves the biased integer in the low bits.
  constexpr T kRoundingShift =
      T(Int<T>(3) << (Constants::kMantissaBits - 1)) + Constants::kExponentBias;
  const Vec<T> shifted_exponent = value * T(1.4426950408889634) + kRoundingShift;
  const Vec<T> remainder = value - (shifted_exponent - kRoundingShift) * T(0.6931471805599453);
  Vec<T> polynomial = splat(Constants::kCoefficients[Constants::kDegree]);
  AXATTN_UNROLL for (int degree = Constants::kDegree - 1; degree >= 0; --degree) {
    polynomial = polynomial * remainder + Constants::kCoefficients[degree];
  }
  using Bits = Vec<std::make_unsigned_t<Int<T>>, kLaneCount<T>>;
  const Vec<T> power_of_two =
      bit_cast<Vec<T>>(bit_cast<Bits>(shifted_exponent) << Constants::kMantissaBits);
  return value < Constants::kCutoff ? Vec<T>{} : polynomial * power_of_two;
}

template <class T>
AXATTN_INLINE Vec<T> get_negative_infinity() { return splat(-T(__builtin_inf())); }

// Sums get_term(j) over `keys`, with kBlockN independent accumulators.
template <class T, class Function>
AXATTN_INLINE Vec<T> sum_over_keys(Range keys, Function get_term) {
  AccumulatorTile<T, 1> acc;
  acc.accumulate({keys.start / kBlockN, keys.stop / kBlockN},
                 [&](int, int n, Index block) AXATTN_LAMBDA {
                   return get_term(block * kBlockN + n);
                 });
  return acc.sum_row(0);
}

template <class T>
struct SoftmaxStats {
  Vec<T> row_max;
  Vec<T> inverse_row_sum;  // This is zero for a query whose keys are all masked.
};

template <class T>
Vec<T> compute_lse(const SoftmaxStats<T>& stats) {
  Vec<T> lse{};
  for (int lane = 0; lane < kLaneCount<T>; ++lane) {
    lse[lane] = T(stats.row_max[lane] - __builtin_log(stats.inverse_row_sum[lane]));
  }
  return stats.inverse_row_sum == 0 ? get_negative_infinity<T>() : lse;
}

// Replaces each score with exp(score - row_max), its unnormalized probability.
template <class T>
AXATTN_INLINE SoftmaxStats<T> exponentiate_row(Vec<T>* scores, Range keys) {
  Vec<T> row_max = get_negative_infinity<T>();
  for (Index j = keys.start; j < keys.stop; j += kBlockN) {
    row_max = max(row_max, max(max(scores[j], scores[j + 1]), max(scores[j + 2], scores[j + 3])));
  }
  row_max = row_max == get_negative_infinity<T>() ? Vec<T>{} : row_max;
  const Vec<T> row_sum = sum_over_keys<T>(
      keys, [&](Index j) AXATTN_LAMBDA { return scores[j] = exp<T>(scores[j] - row_max); });
  return {row_max, row_sum == 0 ? Vec<T>{} : 1 / row_sum};
}

// Normalizes one row of p in place. `ds` holds dp on entry, and p * (dp - delta) on return.
template <class T>
AXATTN_INLINE void compute_softmax_grad(Vec<T>* p, Vec<T>* ds, Range keys, Vec<T> inverse_row_sum,
                                        Vec<T> grad_lse) {
  const Vec<T> delta = -grad_lse + sum_over_keys<T>(keys, [&](Index j) AXATTN_LAMBDA {
    p[j] *= inverse_row_sum;
    return p[j] * ds[j];
  });
  for (Index j = keys.start; j < keys.stop; ++j) ds[j] = p[j] * (ds[j] - delta);
}

}  // namespace axattn::AXATTN_ISA
