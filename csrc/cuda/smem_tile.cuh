// The shared memory layout of tiles of q, k, v, the tables and their gradients.
#pragma once

#include "fragment.cuh"
#include "params.h"

namespace axattn::cuda {

// Each fragment of 64 elements is followed by 16 elements of padding. For 16-bit types this avoids
// bank conflicts in both orders below, and in the skewed stores of skew.cuh.
constexpr int kFragmentPitch = 80;

// An order maps an index (0 to 7) within a fragment (0 to 3) to a position in a tile.
struct NaturalOrder {
  static AXATTN_DEVICE int get_position(int fragment, int index) { return 8 * fragment + index; }
};

// The order of the keys in a score tile. It gives each lane eight consecutive keys of a query.
struct KeyOrder {
  static AXATTN_DEVICE int get_position(int fragment, int index) {
    return index / 2 * 8 + 2 * fragment + index % 2;
  }
};

// kChannelsPerChunk consecutive channels of one position.
template <class T>
struct alignas(16) Chunk {
  Packed2<T> pairs[kChannelsPerChunk / 2];
  AXATTN_DEVICE float get_float(int channel) const {
    return pairs[channel / 2].get_float(channel % 2);
  }
};

template <class T>
struct alignas(4 * sizeof(T)) HalfChunk {
  Packed2<T> first, second;
};

// A [kPositions, kChannelsPerChunk] tile. A head dimension takes an array of them, one per chunk.
template <class T, int kPositions = kTileSize>
struct alignas(16) SmemTile {
  T data[kPositions / 8 * kFragmentPitch];

  AXATTN_DEVICE T* get_row_pointer(int position) {
    return data + position / 8 * kFragmentPitch + position % 8 * 8;
  }
  AXATTN_DEVICE Chunk<T>& at(int position) {
    return *reinterpret_cast<Chunk<T>*>(get_row_pointer(position));
  }

  // Loads the 32 positions from `start` on, as four fragments of [8 positions, 8 channels], or of
  // [8 channels, 8 positions] if kTransposed.
  template <class Order, bool kTransposed = false>
  AXATTN_DEVICE FragmentX4<T> load(int start = 0) {
    auto get_pointer = [&](int fragment, int row) {
      return get_row_pointer(Order::get_position(fragment, row)) + start / 8 * kFragmentPitch;
    };
    return load_fragments<kTransposed, T>(get_pointer);
  }
};

// Converts `acc`, [32 positions in Order, channels], to T and stores it in shared memory.
template <class Order, class T, int kChunks>
AXATTN_DEVICE void store_accumulator(SmemTile<T> (&dst)[kChunks], AccumulatorTile<kChunks>& acc) {
  AXATTN_UNROLLED_FOR(row_group, 4) AXATTN_UNROLLED_FOR(chunk, kChunks) {
    Chunk<T>& row = dst[chunk].at(Order::get_position(row_group, get_lane_row()));
    row.pairs[get_lane() % 4] = acc.template convert_fragment<T>(row_group, chunk);
  }
}

}  // namespace axattn::cuda
