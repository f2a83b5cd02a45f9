// The two assignments of queries to SIMD lanes, AcrossSequences and AcrossQueries. They have the
// same interface, and the kernels take one as their template parameter `Layout`.
//
// In both, every lane holds a different query, so the softmax needs no horizontal reduction.
// Row r of a packed matrix starts at position r * kPositionsPerRow of the sequence. Throughout
// the kernels, i is the position of a query, j that of a key, and j - i their relative offset.
#pragma once

#include "simd.h"

namespace axattn::AXATTN_ISA {

// A view of a [rows, columns] matrix of vectors. The columns are channels, or keys for scores.
template <class T>
struct PackedMatrix {
  Vec<T>* data;
  Index pitch;
  AXATTN_INLINE Vec<T>* operator[](Index row) const { return data + row * pitch; }
  AXATTN_INLINE PackedMatrix shift_origin(Index row, Index column = 0) const {
    return {data + row * pitch + column, pitch};
  }
};

// A view of an expanded table or of its gradient, [channels, relative offsets]. The offsets are
// stored in descending order, so that consecutive queries read consecutive addresses.
template <class T>
struct TableRef {
  T* origin;  // This points to offset 0 of channel 0, or is null if the table is absent.
  Index pitch;
  AXATTN_INLINE T* get_pointer(Index offset, Index channel) const {
    return origin + channel * pitch - offset;
  }
  explicit operator bool() const { return origin; }
};

// Adds the horizontal sums of four vectors to dst[0:4].
template <class T>
AXATTN_INLINE void add_lane_sums(T* dst, Vec<T> row0, Vec<T> row1, Vec<T> row2, Vec<T> row3) {
  store(dst, load<Vec<T, kBlockN>>(dst) + reduce_lanes(row0, row1, row2, row3));
}

// The lanes hold the same position of different sequences. A short sequence or a span wastes no
// lanes, and all lanes have the same offset to a key. The cache must hold one sequence per lane.
template <class Accumulator>
struct AcrossSequences {
  using T = Accumulator;
  using Vector = Vec<T>;
  static constexpr int kPositionsPerRow = 1;

  // Returns the position of each lane's query, relative to the start of its row.
  static AXATTN_INLINE Mask<T> get_lane_positions() { return Mask<T>{}; }

  // Returns one channel of key j, for each lane's sequence.
  static AXATTN_INLINE Vector load_key(PackedMatrix<T> keys, Index j, Index channel) {
    return keys[j][channel];
  }
  // Loads key j + n, where j is a multiple of kBlockN and n < kBlockN.
  static AXATTN_INLINE Vector load_block_key(PackedMatrix<T> keys, Index j, int n, Index channel) {
    return keys[j + n][channel];
  }
  // Returns each lane's table entry. `offset` is the relative offset of lane 0.
  static AXATTN_INLINE Vector load_entry(TableRef<T> table, Index offset, Index channel) {
    return splat(*table.get_pointer(offset, channel));
  }

  // Adds each lane of addends[n] to the gradient of that lane's key j + n.
  static AXATTN_INLINE void add_to_keys(PackedMatrix<T> grad, Index j, Index channel,
                                        const Vector (&addends)[kBlockN]) {
    AXATTN_UNROLL for (int n = 0; n < kBlockN; ++n) grad[j + n][channel] += addends[n];
  }
  // Adds each lane of addends[n] to the entry that load_entry reads for it at offset + n.
  static AXATTN_INLINE void add_to_entries(TableRef<T> grad, Index offset, Index channel,
                                           const Vector (&addends)[kBlockN]) {
    add_lane_sums(grad.get_pointer(offset + 3, channel), addends[3], addends[2], addends[1],
                  addends[0]);
  }
  // Does the same for a single offset of a table with one channel.
  static AXATTN_INLINE void add_to_entry(TableRef<T> grad, Index offset, Vector addend) {
    *grad.get_pointer(offset, 0) += reduce_lanes(addend, Vector{}, Vector{}, Vector{})[0];
  }
};

// The lanes hold consecutive positions of one sequence. This is faster for long sequences, large
// head dimensions and small batches.
template <class Accumulator>
struct AcrossQueries {
  using T = Accumulator;
  using Vector = Vec<T>;
  static constexpr int kPositionsPerRow = kLaneCount<T>;

  static AXATTN_INLINE Mask<T> get_lane_positions() { return get_lane_indices<T>(); }

  static AXATTN_INLINE Vector load_key(PackedMatrix<T> keys, Index j, Index channel) {
    return splat(*get_key_pointer(keys, j, channel));
  }
  static AXATTN_INLINE Vector load_block_key(PackedMatrix<T> keys, Index j, int n, Index channel) {
    return splat(get_key_pointer(keys, j, channel)[n]);
  }
  static AXATTN_INLINE Vector load_entry(TableRef<T> table, Index offset, Index channel) {
    return load<Vector>(table.get_pointer(offset, channel));
  }

  static AXATTN_INLINE void add_to_keys(PackedMatrix<T> grad, Index j, Index channel,
                                        const Vector (&addends)[kBlockN]) {
    add_lane_sums(get_key_pointer(grad, j, channel), addends[0], addends[1], addends[2],
                  addends[3]);
  }
  static AXATTN_INLINE void add_to_entries(TableRef<T> grad, Index offset, Index channel,
                                           const Vector (&addends)[kBlockN]) {
    AXATTN_UNROLL for (int n = 0; n < kBlockN; ++n) {
      store(grad.get_pointer(offset + n, channel),
            load_entry(grad, offset + n, channel) + addends[n]);
    }
  }
  static AXATTN_INLINE void add_to_entry(TableRef<T> grad, Index offset, Vector addend) {
    store(grad.get_pointer(offset, 0), load_entry(grad, offset, 0) + addend);
  }

  // Returns the address of the lane that holds one channel of key j.
  static AXATTN_INLINE T* get_key_pointer(PackedMatrix<T> keys, Index j, Index channel) {
    return reinterpret_cast<T*>(keys[j >> __builtin_ctz(kPositionsPerRow)] + channel) +
           (j & (kPositionsPerRow - 1));
  }
};

}  // namespace axattn::AXATTN_ISA
