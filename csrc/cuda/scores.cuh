// Computes one masked tile of scores, for both the forward and the backward kernel:
//
//   scores[i, j] = scale * q[i] . k[j] + q[i] . rel_q[j - i] + k[j] . rel_k[j - i]
#pragma once

#include "shared_storage.cuh"

namespace axattn::cuda {

AXATTN_DEVICE float get_infinity() { return __uint_as_float(0x7F800000); }

// The shared memory tiles of one sequence that both kernels have.
template <class Traits>
struct QkvSmem {
  // q, k: [kTileSize, head_dim_qk], v: [kTileSize, head_dim_v]
  SmemTile<typename Traits::T> q[Traits::kQkChunks], k[Traits::kQkChunks], v[Traits::kVChunks];
  float key_mask_bias[kTileSize];  // 0 for a valid key, and -inf otherwise
};

// This thread's row of a tile of k and v, staged in registers between global and shared memory.
template <class Traits>
struct StagedKey {
  RegisterRow<typename Traits::T, Traits::kQkChunks> k;
  RegisterRow<typename Traits::T, Traits::kVChunks> v;
  bool is_valid;

  static AXATTN_DEVICE StagedKey load(const KernelParams& params, const SequenceOffsets& sequences,
                                      int kv_tile) {
    const TileCopy<Traits> copy(params, sequences, kv_tile, kKeyMask);
    return {copy.template load<Traits::kQkChunks>(kK), copy.template load<Traits::kVChunks>(kV),
            copy.is_valid()};
  }

  AXATTN_DEVICE void store_to_smem(QkvSmem<Traits>& smem, int row) const {
    k.store_to_smem(smem.k, row), v.store_to_smem(smem.v, row);
    smem.key_mask_bias[row] = is_valid ? 0 : -get_infinity();
  }
};

// The inputs of a score tile other than the sequence's shared memory tiles.
template <class Traits>
struct TileInfo {
  const KernelParams& params;
  TableBands<Traits>& bands;
  int query_start;      // the position of the tile's first query
  int diagonal_offset;  // the position of its first key, minus query_start
  float scale;
};

// Returns [32 queries, 32 keys], with -inf where the query does not attend to the key.
template <class Traits>
AXATTN_DEVICE ScoreTile compute_scores(QkvSmem<Traits>& smem, SkewBuffer& skew_buffer,
                                       const TileInfo<Traits>& tile) {
  ScoreTile scores;
  // The key mask is applied as the initial value of the rel_k term.
  skew_buffer.apply_relative_term<SkewByKey>(
      scores, smem.k, tile.bands.get_band(kRelK), [&](int j) { return smem.key_mask_bias[j]; },
      [](float& score, float term) { score = term; });
  skew_buffer.apply_relative_term<SkewByQuery>(
      scores, smem.q, tile.bands.get_band(kRelQ), [](int) { return 0.f; },
      [](float& score, float term) { score += term; });
  gemm_qk(smem.q, smem.k, [&](int row_group, int key_group, int element, float product) {
    scores.at(row_group, key_group, element) += tile.scale * product;
  });
  // Only a tile that crosses the span boundary needs the elementwise mask.
  const int span_left = tile.params.span_left, span_right = tile.params.span_right;
  if (tile.diagonal_offset - kTileSize < -span_left - 1 ||
      tile.diagonal_offset + kTileSize > span_right + 1) {
    scores.for_each([&](int row_group, int key_group, int element, float& score) {
      const int i = 8 * row_group + get_lane_row();
      const int j = KeyOrder::get_position(key_group, get_lane_column(element));
      if (unsigned(tile.diagonal_offset + j - i + span_left) > unsigned(span_left + span_right)) {
        score = -get_infinity();
      }
    });
  }
  return scores;
}

AXATTN_DEVICE float compute_exp(float value) { return ptx::exp2(value * 1.44269504f); }

AXATTN_DEVICE float load_scale(const KernelParams& params, const SequenceOffsets& sequences,
                               int sequence) {
  const auto* scale = static_cast<const float*>(params.tensors[kScale].data);
  return scale ? scale[sequences.offsets[kScale][sequence]] : params.scale;
}

// The closed interval [first, last] of tile indices.
struct TileRange {
  int first, last;
};

// Returns the tiles from span_left positions before `tile` to span_right positions after it.
AXATTN_DEVICE TileRange get_tile_range(const KernelParams& params, int tile, int span_left,
                                       int span_right) {
  return {max(0, tile * kTileSize - span_left) / kTileSize,
          min(params.tile_count - 1, (tile * kTileSize + kTileSize - 1 + span_right) / kTileSize)};
}

}  // namespace axattn::cuda
