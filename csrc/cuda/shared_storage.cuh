// The shared memory of a thread block: the tiles of each of its sequences, and the table bands.
#pragma once

#include "skew.cuh"
#include "tile_copy.cuh"

namespace axattn::cuda {

// The shuffle tells the compiler that the result is warp-uniform, which saves registers and
// branches.
AXATTN_DEVICE int get_warp() { return __shfl_sync(kFullWarpMask, int(threadIdx.x / 32), 0); }

// The bands of rel_q, rel_k and rel_v for one score tile, which all sequences of the block share.
template <class Traits>
struct TableBands {
  using T = typename Traits::T;
  TableBand<T> chunks[Traits::kTableChunks];

  static AXATTN_DEVICE int get_table_kind(int chunk) {
    return min(chunk / Traits::kQkChunks, int(kRelV));
  }
  AXATTN_DEVICE TableBand<T>* get_band(TableKind kind) { return chunks + kind * Traits::kQkChunks; }

  // Loads the bands and converts them from float32 to T. diagonal_offset is the tile's first key
  // minus its first query. Offsets are clamped to a table's radius, and an absent table is zero.
  AXATTN_DEVICE void load(const KernelParams& params, int table_head, int diagonal_offset) {
    const int band_row = threadIdx.x % (2 * kTileSize);
    const int offset = diagonal_offset - (kTileSize - 1) + band_row;
#pragma unroll 1
    for (int chunk = threadIdx.x / (2 * kTileSize); chunk < Traits::kTableChunks;
         chunk += kThreadsPerBlock / (2 * kTileSize)) {
      const int kind = get_table_kind(chunk), radius = params.table_radii[kind];
      const GlobalTensor& table = params.tables[kind];
      const Index table_row = radius + max(-radius, min(radius, offset));
      const Index row_offset =
          table_head * table.sequence_strides[kHead] + table_row * table.position_stride;
      const Chunk<float> values =
          load_chunk<float>(table, row_offset, chunk - kind * Traits::kQkChunks);
      Chunk<T> converted;
      AXATTN_UNROLLED_FOR(pair, kChannelsPerChunk / 2) {
        converted.pairs[pair] = Packed2<T>::from_floats(values.pairs[pair].x, values.pairs[pair].y);
      }
      chunks[chunk].at(band_row) = converted;
    }
  }
};

// Pads a struct to an odd multiple of 16 bytes, so that array elements start in different banks.
template <class Base>
struct BankPadded : Base {
  char padding[sizeof(Base) % 32 ? 32 : 16];
};

// SequenceSmem holds the tiles of one sequence. Variables of that type are named `smem`.
template <class Traits, class SequenceSmem>
struct SharedStorage {
  BankPadded<SequenceSmem> sequences[kSequencesPerBlock];
  TableBands<Traits> bands;
  SequenceOffsets sequence_offsets;

  // As in get_warp, the shuffle makes the result warp-uniform.
  AXATTN_DEVICE bool has_sequence(int sequence) {
    return sequence < __shfl_sync(kFullWarpMask, sequence_offsets.sequence_count, 0);
  }

  // Returns the tiles of the sequence that this thread copies.
  AXATTN_DEVICE SequenceSmem& get_copy_target(const KernelParams& params) {
    return sequences[get_copy_sequence(params)];
  }

  // Calls function(smem, copy) with this thread's sequence and its TileCopy for `tile`.
  template <class Function>
  AXATTN_DEVICE void copy_tile(const KernelParams& params, int tile, TensorId mask_id,
                               Function function) {
    const TileCopy<Traits> copy(params, sequence_offsets, tile, mask_id);
    function(sequences[copy.sequence], copy);
  }

  static AXATTN_DEVICE SharedStorage& get_instance() {
    return *reinterpret_cast<SharedStorage*>(ptx::get_shared_memory());
  }
};

}  // namespace axattn::cuda
