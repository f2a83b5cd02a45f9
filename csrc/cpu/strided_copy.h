// Copies 2D blocks between a tensor with arbitrary strides and a packed buffer of vectors.
#pragma once

#include "formats.h"

namespace axattn::AXATTN_ISA {

// `load` packs the tensor into the vectors, `store` unpacks them, and `add` adds them to it.
enum class CopyMode { load, store, add };

// The element offset in a tensor at which each lane's data starts. An inactive lane loads an
// unspecified value and stores nothing.
template <class T>
struct LaneOffsets {
  Index offsets[kLaneCount<T>];
  unsigned active_mask;  // one bit per lane
};

// One dimension of a block. tensor_stride counts elements, and vector_stride counts vectors.
struct CopyDim {
  Index size, tensor_stride, vector_stride;
};

template <class Format, CopyMode kMode>
class StridedCopy {
  using Storage = typename Format::Storage;
  using T = typename Format::Accumulator;
  using Vector = Vec<T>;
  static constexpr int kLanes = kLaneCount<T>;
  static_assert(kMode != CopyMode::add || std::is_same_v<Storage, T>,
                "CopyMode::add requires a tensor of the accumulator type");

 public:
  static void run(Storage* tensor, const LaneOffsets<T>& lanes, Vector* vectors, CopyDim outer,
                  CopyDim inner) {
    if (!lanes.active_mask) return;
    StridedCopy copy(lanes);
    // The inner loop takes the dimension with the smaller stride in the tensor.
    if (inner.tensor_stride != 1 &&
        (outer.tensor_stride == 1 || outer.tensor_stride < inner.tensor_stride)) {
      const CopyDim new_outer = inner;
      inner = outer, outer = new_outer;
    }
    const bool use_transpose = inner.tensor_stride == 1 && inner.size >= kBlockN &&
                               __builtin_popcount(lanes.active_mask) > 2;
    for (Index index = 0; index < outer.size;
         ++index, tensor += outer.tensor_stride, vectors += outer.vector_stride) {
      const Index copied_count = kMode != CopyMode::store && copy.is_broadcast_
                                     ? copy.copy_broadcast(tensor, vectors, inner)
                                 : use_transpose ? copy.copy_transposed(tensor, vectors, inner)
                                                 : 0;
      if (copied_count < inner.size) copy.copy_segments(tensor, vectors, inner, copied_count);
    }
  }

 private:
  explicit StridedCopy(const LaneOffsets<T>& lanes) : active_mask_(lanes.active_mask) {
    const Index first_offset = lanes.offsets[__builtin_ctz(active_mask_)];
    for (int lane = 0; lane < kLanes; ++lane) {
      offsets_[lane] = is_active(lane) ? lanes.offsets[lane] : first_offset;
      is_broadcast_ &= offsets_[lane] == first_offset;
    }
  }

  // A segment is a range of active lanes whose elements are contiguous in the tensor.
  void find_segments() {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!is_active(lane)) continue;
      if (lane == 0 || !is_active(lane - 1) || offsets_[lane] != offsets_[lane - 1] + 1) {
        segment_starts_[segment_count_++] = lane;
      }
      segment_stops_[segment_count_ - 1] = lane + 1;
    }
  }

  AXATTN_INLINE bool is_active(int lane) const { return active_mask_ >> lane & 1; }

  template <int kSize>
  static AXATTN_INLINE Vec<T, kSize> load_elements(const Storage* src) {
    return Format::template upcast<kSize>(load<Vec<Storage, kSize>>(src));
  }

  template <int kSize>
  static AXATTN_INLINE void store_elements(Storage* dst, Vec<T, kSize> values) {
    if constexpr (kMode == CopyMode::add) values += load_elements<kSize>(dst);
    store(dst, Format::template downcast<kSize>(values));
  }

  // Handles lanes that all have the same address, such as sequences that share a bias. Returns the
  // number of elements copied.
  AXATTN_INLINE Index copy_broadcast(Storage* tensor, Vector* vectors, CopyDim dim) const {
    tensor += offsets_[0];
    Index index = 0;
    if constexpr (kMode == CopyMode::load && std::is_same_v<Storage, T>) {
      for (; index < dim.size; ++index) {
        vectors[index * dim.vector_stride] = splat(tensor[index * dim.tensor_stride]);
      }
    } else if constexpr (kMode == CopyMode::add) {
      const Mask<T> active = (Int<T>(active_mask_) >> get_lane_indices<T>() & 1) != 0;
      auto load_active = [&](int n) AXATTN_LAMBDA {
        return active ? vectors[(index + n) * dim.vector_stride] : Vector{};
      };
      for (; dim.tensor_stride == 1 && index + kBlockN <= dim.size; index += kBlockN) {
        store_elements<kBlockN>(tensor + index, reduce_lanes(load_active(0), load_active(1),
                                                             load_active(2), load_active(3)));
      }
      for (; index < dim.size; ++index) {
        tensor[index * dim.tensor_stride] +=
            reduce_lanes(load_active(0), Vector{}, Vector{}, Vector{})[0];
      }
    }
    return index;
  }

  // Handles a dimension that is contiguous in the tensor, by transposing in registers. Returns the
  // number of elements copied.
  AXATTN_INLINE Index copy_transposed(Storage* tensor, Vector* vectors, CopyDim dim) const {
    Index index = 0;
    for (; index + kLanes <= dim.size; index += kLanes) {
      copy_square_block(tensor + index, vectors + index * dim.vector_stride, dim.vector_stride);
    }
    for (; index + kBlockN <= dim.size; index += kBlockN) {
      copy_4_columns(tensor + index, vectors + index * dim.vector_stride, dim.vector_stride);
    }
    if (index == dim.size || kMode == CopyMode::add) return index;
    index = dim.size - kBlockN;  // The last block overlaps the previous one.
    copy_4_columns(tensor + index, vectors + index * dim.vector_stride, dim.vector_stride);
    return dim.size;
  }

  // Copies a block of [kLanes lanes, kLanes elements].
  AXATTN_INLINE void copy_square_block(Storage* tensor, Vector* vectors,
                                       Index vector_stride) const {
    Vector block[kLanes];
    AXATTN_UNROLL for (int row = 0; row < kLanes; ++row) {
      block[row] = kMode == CopyMode::load ? load_elements<kLanes>(tensor + offsets_[row])
                                           : vectors[row * vector_stride];
    }
    transpose(block);
    AXATTN_UNROLL for (int row = 0; row < kLanes; ++row) {
      if constexpr (kMode == CopyMode::load) {
        vectors[row * vector_stride] = block[row];
      } else if (is_active(row)) {
        store_elements<kLanes>(tensor + offsets_[row], block[row]);
      }
    }
  }

  // Copies a block of [kLanes lanes, 4 elements].
  AXATTN_INLINE void copy_4_columns(Storage* tensor, Vector* vectors, Index vector_stride) const {
    Vector block[kBlockN];
    AXATTN_UNROLL for (int row = 0; row < kBlockN; ++row) {
      auto load_subvector = [&](int index) AXATTN_LAMBDA {
        return load_elements<kBlockN>(tensor + offsets_[index * kBlockN + row]);
      };
      block[row] = kMode == CopyMode::load ? concat_subvectors<T>(load_subvector)
                                           : vectors[row * vector_stride];
    }
    transpose_4x4_blocks(block);
    AXATTN_UNROLL for (int row = 0; row < kBlockN; ++row) {
      if constexpr (kMode == CopyMode::load) {
        vectors[row * vector_stride] = block[row];
      } else {
        for_each_subvector(block[row], [&](int index, Vec<T, kBlockN> subvector) AXATTN_LAMBDA {
          if (is_active(index * kBlockN + row)) {
            store_elements<kBlockN>(tensor + offsets_[index * kBlockN + row], subvector);
          }
        });
      }
    }
  }

  // Handles the general case, from element `index` on. In the worst case each lane is a segment.
  AXATTN_INLINE void copy_segments(Storage* tensor, Vector* vectors, CopyDim dim, Index index) {
    if (!segment_count_) find_segments();
    const bool is_contiguous = segment_count_ == 1 && active_mask_ == (1u << kLanes) - 1;
    for (; index < dim.size; ++index) {
      Storage* const base = tensor + index * dim.tensor_stride;
      Vector& vector = vectors[index * dim.vector_stride];
      if constexpr (kMode == CopyMode::load) {
        vector = is_contiguous ? load_elements<kLanes>(base + offsets_[0])
                               : Format::template upcast<kLanes>(gather_segments(base));
      } else if (is_contiguous) {
        store_elements<kLanes>(base + offsets_[0], vector);
      } else {
        scatter_segments(base, Format::template downcast<kLanes>(vector));
      }
    }
  }

  AXATTN_INLINE Vec<Storage, kLanes> gather_segments(const Storage* base) const {
    Vec<Storage, kLanes> values{};
    if (!kHasMaskedLoad<Storage, kLanes> || segment_count_ > kLanes / 2) {
      AXATTN_UNROLL for (int lane = 0; lane < kLanes; ++lane) values[lane] = base[offsets_[lane]];
      return values;
    }
    for (int segment = 0; segment < segment_count_; ++segment) {
      const int start = segment_starts_[segment];
      values =
          load_masked(values, base + (offsets_[start] - start), start, segment_stops_[segment]);
    }
    return values;
  }

  AXATTN_INLINE void scatter_segments(Storage* base, Vec<Storage, kLanes> values) const {
    if (kMode == CopyMode::add || !kHasMaskedStore<Storage, kLanes> ||
        segment_count_ > kLanes / 2) {
      AXATTN_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        if (is_active(lane)) {
          base[offsets_[lane]] =
              kMode == CopyMode::add ? base[offsets_[lane]] + values[lane] : values[lane];
        }
      }
      return;
    }
    for (int segment = 0; segment < segment_count_; ++segment) {
      const int start = segment_starts_[segment];
      store_masked(base + (offsets_[start] - start), values, start, segment_stops_[segment]);
    }
  }

  Index offsets_[kLanes];  // An inactive lane has the offset of the first active lane.
  const unsigned active_mask_;
  bool is_broadcast_ = true;
  int segment_starts_[kLanes], segment_stops_[kLanes];
  int segment_count_ = 0;
};

}  // namespace axattn::AXATTN_ISA
