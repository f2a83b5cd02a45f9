// Applies the counter-based dropout mask that axattn/_core/dropout.py defines.
#pragma once

#include "sequence_batch.h"

namespace axattn::AXATTN_ISA {

template <class Layout>
class Dropout {
  using T = typename Layout::T;
  using Bits = Vec<std::uint32_t, kLaneCount<T>>;

 public:
  Dropout(const Problem& problem, const SequenceBatch<Layout>& batch)
      : threshold_(std::uint32_t(problem.dropout_threshold << 8)),
        keep_scale_(T(double(kRngRange) / double(kRngRange - problem.dropout_threshold))) {
    const auto* const seeds = static_cast<const std::uint32_t*>(problem.dropout_seeds.data);
    for (int lane = 0; threshold_ && lane < batch.get_active_lane_count(); ++lane) {
      seeds_[lane] = seeds[batch.get_sequence_offset(problem.dropout_seeds, lane)];
    }
  }

  // Masks and rescales `values`, which is one row of p or of dp.
  AXATTN_INLINE void apply_to_row(Vec<T>* values, Index row, Range keys) const {
    if (!threshold_) return;
    const Bits i = __builtin_convertvector(
        Layout::get_lane_positions() + Int<T>(row * Layout::kPositionsPerRow), Bits);
    const Bits query_hash = mix_bits(seeds_ + i * kWeylIncrement);
    for (Index j = keys.start; j < keys.stop; ++j) {
      const auto is_kept = mix_bits(query_hash + std::uint32_t(j) * kWeylIncrement) >= threshold_;
      values[j] = __builtin_convertvector(is_kept, Mask<T>) ? values[j] * keep_scale_ : Vec<T>{};
    }
  }

 private:
  static constexpr Index kRngRange = 1 << 24;
  static constexpr std::uint32_t kWeylIncrement = 0x61C88647;

  static AXATTN_INLINE Bits mix_bits(Bits bits) {
    bits = (bits ^ bits >> 16) * 0x21F0AAAD;
    return (bits ^ bits >> 15) * 0x735A2D97;
  }

  const std::uint32_t threshold_;  // dropout_threshold, scaled from 24 to 32 bits
  const T keep_scale_;
  Bits seeds_{};
};

}  // namespace axattn::AXATTN_ISA
