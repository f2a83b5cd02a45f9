// The sequences that share SIMD vectors: their coordinates, their masks, and the copies between
// the caller's tensors and packed matrices.
#pragma once

#include "strided_copy.h"
#include "vector_layout.h"

namespace axattn::AXATTN_ISA {

// The half-open interval [start, stop).
struct Range {
  Index start, stop;
};

// Marks the valid positions: those that are neither padding nor masked.
template <class T>
struct Validity {
  PackedMatrix<T> regions;  // [rows, 1]; a lane holds 1 + its region ID if valid, and 0 otherwise
  Index first_partial_row;  // All lanes of the rows before this one are valid.
  bool needs_mask;          // Some position is masked, window padding, or in a nonzero region.
};

template <class Layout>
class SequenceBatch {
  using T = typename Layout::T;
  using Vector = Vec<T>;
  static constexpr int kPositionsPerRow = Layout::kPositionsPerRow;
  static constexpr int kMaxSequenceCount = kLaneCount<T> / kPositionsPerRow;

 public:
  SequenceBatch(const Problem& problem, const Plan& plan, Index batch_index)
      : window_indices_(problem.window_indices) {
    const Index slice = batch_index / plan.batches_per_slice;
    const Index batch_in_slice = batch_index % plan.batches_per_slice;
    const Index first_sequence = batch_in_slice / plan.sequential_dims.size * kMaxSequenceCount;
    sequence_count_ =
        int(min<Index>(kMaxSequenceCount, plan.vectorized_dims.size - first_sequence));
    unravel_index(problem, plan.bias_grad_dims, slice, coords_[0]);
    unravel_index(problem, plan.sequential_dims, batch_in_slice % plan.sequential_dims.size,
                  coords_[0]);
    unravel_index(problem, plan.vectorized_dims, first_sequence, coords_[0]);
    // Each further sequence increments the coordinates of the previous one, with carry.
    for (int sequence = 1; kMaxSequenceCount > 1 && sequence < sequence_count_; ++sequence) {
      __builtin_memcpy(coords_[sequence], coords_[sequence - 1], sizeof coords_[sequence]);
      for (int dim_index = 0; dim_index < plan.vectorized_dims.rank; ++dim_index) {
        const int dim = plan.vectorized_dims.dims[dim_index];
        if (++coords_[sequence][dim] < problem.dim_sizes[dim]) break;
        coords_[sequence][dim] = 0;
      }
    }
  }

  int get_active_lane_count() const { return sequence_count_ * kPositionsPerRow; }
  Index get_head(int lane) const { return coords_[lane / kPositionsPerRow][kHead]; }

  // Returns the element offset in `tensor` of the sequence that `lane` belongs to.
  Index get_sequence_offset(const TensorRef& tensor, int lane) const {
    Index offset = 0;
    for (int dim = 0; dim < kSequenceDimCount; ++dim) {
      offset += coords_[lane / kPositionsPerRow][dim] * tensor.sequence_strides[dim];
    }
    return offset;
  }

  // Copies packed[rows, channels] from or to a tensor whose sequences have `seqlen` positions.
  template <class Format, CopyMode kMode>
  void copy_block(const TensorRef& tensor, Index seqlen, Range rows, Range channels,
                  PackedMatrix<T> packed) const {
    LaneOffsets<T> lanes = get_lane_offsets(tensor);
    auto copy_rows = [&](Index start, Index stop) {
      auto* data = static_cast<typename Format::Storage*>(tensor.data) +
                   start * kPositionsPerRow * tensor.position_stride +
                   channels.start * tensor.channel_stride;
      StridedCopy<Format, kMode>::run(
          data, lanes, packed[start] + channels.start,
          {stop - start, kPositionsPerRow * tensor.position_stride, packed.pitch},
          {channels.stop - channels.start, tensor.channel_stride, 1});
    };
    const Index full_rows_stop = min(rows.stop, seqlen / kPositionsPerRow);
    if (rows.start < full_rows_stop) copy_rows(rows.start, full_rows_stop);
    if (full_rows_stop < rows.stop) {
      lanes.active_mask = make_lane_mask(int(seqlen % kPositionsPerRow));
      copy_rows(full_rows_stop, rows.stop);
    }
  }

  // Copies all channels of a per-token tensor. With windows, window_indices selects the tokens.
  template <class Format, CopyMode kMode>
  void copy_tokens(const TensorRef& tensor, Index seqlen, Range rows, Index channel_count,
                   PackedMatrix<T> packed) const {
    if (!window_indices_.data) {
      return copy_block<Format, kMode>(tensor, seqlen, rows, {0, channel_count}, packed);
    }
    const LaneOffsets<T> tensor_lanes = get_lane_offsets(tensor);
    const LaneOffsets<T> window_lanes = get_lane_offsets(window_indices_);
    for (Index row = rows.start; row < rows.stop; ++row) {
      StridedCopy<Format, kMode>::run(
          static_cast<typename Format::Storage*>(tensor.data),
          get_token_offsets(tensor, tensor_lanes, window_lanes, seqlen, row), packed[row],
          {1, 0, 0}, {channel_count, tensor.channel_stride, 1});
    }
  }

  // Combines `mask`, the windows and the padding. The result refers to the buffer `regions`.
  Validity<T> compute_validity(const TensorRef& mask, Index seqlen, PackedMatrix<T> regions) const {
    const Index row_count = (seqlen + kPositionsPerRow - 1) / kPositionsPerRow;
    const bool has_mask_or_windows = mask.data || window_indices_.data;
    Validity<T> validity{
        regions,
        has_mask_or_windows || sequence_count_ < kMaxSequenceCount ? 0 : seqlen / kPositionsPerRow,
        false};
    const LaneOffsets<T> mask_lanes = get_lane_offsets(mask);
    const LaneOffsets<T> window_lanes = get_lane_offsets(window_indices_);
    const auto* const indices = static_cast<const std::int32_t*>(window_indices_.data);
    for (Index row = validity.first_partial_row; row < row_count; ++row) {
      const int lane_count = get_row_lane_count(seqlen, row);
      Vector row_regions = get_lane_indices<T>() < lane_count ? splat<T>(1) : Vector{};
      if (has_mask_or_windows) {
        const LaneOffsets<T> tokens =
            get_token_offsets(mask, mask_lanes, window_lanes, seqlen, row);
        for (int lane = 0; lane < lane_count; ++lane) {
          bool is_valid = tokens.active_mask >> lane & 1;
          if (is_valid && mask.data) {
            is_valid = static_cast<std::uint8_t*>(mask.data)[tokens.offsets[lane]];
          }
          // Channel 0 of window_indices holds the token indices, and channel 1 the region IDs.
          const int region_id = indices
                                    ? indices[window_lanes.offsets[lane] + row * kPositionsPerRow +
                                              window_indices_.channel_stride]
                                    : 0;
          row_regions[lane] = is_valid ? 1 + region_id : 0;
          validity.needs_mask |= !is_valid || region_id;
        }
      }
      *regions[row] = row_regions;
    }
    if (has_mask_or_windows && !validity.needs_mask && sequence_count_ == kMaxSequenceCount) {
      validity.first_partial_row = seqlen / kPositionsPerRow;
    }
    return validity;
  }

 private:
  static unsigned make_lane_mask(int lane_count) { return (1u << lane_count) - 1; }

  // Returns the number of lanes of `row` that are in bounds.
  int get_row_lane_count(Index seqlen, Index row) const {
    return kPositionsPerRow == 1
               ? sequence_count_
               : int(min<Index>(kPositionsPerRow, seqlen - row * kPositionsPerRow));
  }

  // Returns the offsets in `tensor` of the tokens of `row`. tensor_lanes and window_lanes are the
  // offsets of row 0 in `tensor` and in window_indices. A token index of -1 is window padding.
  AXATTN_INLINE LaneOffsets<T> get_token_offsets(const TensorRef& tensor,
                                                 const LaneOffsets<T>& tensor_lanes,
                                                 const LaneOffsets<T>& window_lanes, Index seqlen,
                                                 Index row) const {
    const auto* const token_indices = static_cast<const std::int32_t*>(window_indices_.data);
    LaneOffsets<T> lanes{};
    for (int lane = 0, lane_count = get_row_lane_count(seqlen, row); lane < lane_count; ++lane) {
      const Index token = token_indices
                              ? token_indices[window_lanes.offsets[lane] + row * kPositionsPerRow]
                              : row * kPositionsPerRow + lane % kPositionsPerRow;
      lanes.offsets[lane] =
          tensor_lanes.offsets[lane - lane % kPositionsPerRow] + token * tensor.position_stride;
      lanes.active_mask |= unsigned(token >= 0) << lane;
    }
    return lanes;
  }

  // Converts a flat index of `group` to the coordinates of its dimensions.
  static void unravel_index(const Problem& problem, const DimGroup& group, Index index,
                            Index* coords) {
    for (int dim_index = 0; dim_index < group.rank; ++dim_index) {
      const int dim = group.dims[dim_index];
      coords[dim] = index % problem.dim_sizes[dim];
      index /= problem.dim_sizes[dim];
    }
  }

  // Returns the offsets in `tensor` of the lanes of row 0.
  LaneOffsets<T> get_lane_offsets(const TensorRef& tensor) const {
    LaneOffsets<T> lanes;
    lanes.active_mask = make_lane_mask(get_active_lane_count());
    for (int sequence = 0; sequence < sequence_count_; ++sequence) {
      const Index sequence_offset = get_sequence_offset(tensor, sequence * kPositionsPerRow);
      for (int position = 0; position < kPositionsPerRow; ++position) {
        lanes.offsets[sequence * kPositionsPerRow + position] =
            sequence_offset + position * tensor.position_stride;
      }
    }
    return lanes;
  }

  const TensorRef& window_indices_;
  Index coords_[kMaxSequenceCount][kSequenceDimCount] = {};
  int sequence_count_;
};

template <class T>
void zero_invalid_lanes(const Validity<T>& validity, Range rows, Index channel_count,
                        PackedMatrix<T> packed) {
  for (Index row = max(rows.start, validity.first_partial_row); row < rows.stop; ++row) {
    const Mask<T> is_valid = *validity.regions[row] != 0;
    for (Index channel = 0; channel < channel_count; ++channel) {
      packed[row][channel] = is_valid ? packed[row][channel] : Vec<T>{};
    }
  }
}

}  // namespace axattn::AXATTN_ISA
