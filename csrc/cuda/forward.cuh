// The forward kernel. A block computes one tile of queries for a group of sequences, with one warp
// per sequence, and loops over the tiles of k and v with an online softmax.
#pragma once

#include "scores.cuh"

namespace axattn::cuda {

// The statistics of one query, saved for the backward pass. If all its keys are masked, row_max is
// +inf and inverse_row_sum is 0, so that the recomputed probabilities are zero.
struct alignas(8) SoftmaxStats {
  float row_max, inverse_row_sum;
};

template <class Traits>
struct ForwardSmem : QkvSmem<Traits> {
  SoftmaxStats softmax_stats[kTileSize];
  union {
    SkewBuffer skew_buffer;
    SkewedOperand<SkewByQuery, typename Traits::T> skewed_p;
    SmemTile<typename Traits::T> out_rel[Traits::kVChunks];  // [kTileSize, head_dim_v]
  };

  // ForwardAccumulator::finalize has overwritten the v tile with `out`.
  AXATTN_DEVICE void store_outputs(const TileCopy<Traits>& copy) {
    copy.store(kOut, this->v);
    copy.store(kOutRel, out_rel);
    if (copy.is_valid()) {
      *copy.template get_pointer<SoftmaxStats>(kSoftmaxStats) = softmax_stats[copy.row];
    }
  }
};

// A warp's online softmax state and output accumulators.
template <class Traits, bool kHasOutRel>
class ForwardAccumulator {
  using T = typename Traits::T;

 public:
  AXATTN_DEVICE void process_kv_tile(ForwardSmem<Traits>& smem, const TileInfo<Traits>& tile) {
    ScoreTile scores = compute_scores(smem, smem.skew_buffer, tile);  // [32 queries, 32 keys]
    AXATTN_UNROLLED_FOR(row_group, 4) {
      float m_new = m_i_[row_group];
      AXATTN_UNROLLED_FOR(key_group, 4) AXATTN_UNROLLED_FOR(element, 2) {
        m_new = fmaxf(m_new, scores.at(row_group, key_group, element));
      }
      m_new = allreduce_row(m_new, [](float left, float right) { return fmaxf(left, right); });
      const float m_safe = m_new == -get_infinity() ? 0 : m_new;
      const float alpha = compute_exp(m_i_[row_group] - m_safe);
      m_i_[row_group] = m_new;
      l_i_[row_group] *= alpha;
      rescale_rows(row_group, alpha);
      AXATTN_UNROLLED_FOR(key_group, 4) AXATTN_UNROLLED_FOR(element, 2) {
        l_i_[row_group] += scores.at(row_group, key_group, element) =
            compute_exp(scores.at(row_group, key_group, element) - m_safe);
      }
    }
    const ScoreOperand<T> p(scores);
    smem.skewed_p.store(p);
    gemm_pv(acc_[0], p, smem.v);
    __syncwarp();
    smem.skewed_p.accumulate_relative(acc_[kHasOutRel], tile.bands.get_band(kRelV));
  }

  // Normalizes the outputs, and writes them and the softmax statistics to shared memory.
  AXATTN_DEVICE void finalize(ForwardSmem<Traits>& smem) {
    AXATTN_UNROLLED_FOR(row_group, 4) {
      const float row_sum = allreduce_row_sum(l_i_[row_group]);
      const SoftmaxStats stats = {row_sum == 0 ? get_infinity() : m_i_[row_group],
                                  row_sum == 0 ? 0 : 1 / row_sum};
      rescale_rows(row_group, stats.inverse_row_sum);
      if (get_lane() % 4 == 0) smem.softmax_stats[8 * row_group + get_lane_row()] = stats;
    }
    store_accumulator<NaturalOrder>(smem.v, acc_[0]);
    if constexpr (kHasOutRel) store_accumulator<NaturalOrder>(smem.out_rel, acc_[1]);
  }

 private:
  AXATTN_DEVICE void rescale_rows(int row_group, float factor) {
    AXATTN_UNROLLED_FOR(output, 1 + kHasOutRel) AXATTN_UNROLLED_FOR(chunk, Traits::kVChunks) {
      AXATTN_UNROLLED_FOR(element, 2) acc_[output].at(row_group, chunk, element) *= factor;
    }
  }

  AccumulatorTile<Traits::kVChunks> acc_[1 + kHasOutRel];  // out and out_rel: [32, head_dim_v]
  // These are the running maximum and sum of this lane's row in each row group. Until `finalize`,
  // the sum covers only this lane's keys.
  float m_i_[4] = {-get_infinity(), -get_infinity(), -get_infinity(), -get_infinity()};
  float l_i_[4] = {};
};

template <class Traits>
using ForwardStorage = SharedStorage<Traits, ForwardSmem<Traits>>;

// The grid is [group_count, table_head_count, tile_count], flattened. kSharedBytes puts the shared
// memory size into the kernel's symbol name, from which `make kernels` reads it.
template <class Traits, bool kHasOutRel, int kSharedBytes = sizeof(ForwardStorage<Traits>)>
__global__ void __launch_bounds__(kThreadsPerBlock, Traits::get_forward_blocks_per_sm(kHasOutRel))
    attention_fwd_kernel(const __grid_constant__ KernelParams params) {
  auto& storage = ForwardStorage<Traits>::get_instance();
  const unsigned q_tile = blockIdx.x % params.tile_count;
  const unsigned group_and_head = blockIdx.x / params.tile_count;
  const unsigned table_head = group_and_head % params.table_head_count;
  storage.sequence_offsets.compute(params, table_head, group_and_head / params.table_head_count);
  __syncthreads();

  const int warp = get_warp();
  const bool is_active_warp = storage.has_sequence(warp);
  const TileRange kv_tiles = get_tile_range(params, q_tile, params.span_left, params.span_right);
  StagedKey<Traits> key{};
  if (Traits::kPrefetchKv) {
    key = StagedKey<Traits>::load(params, storage.sequence_offsets, kv_tiles.first);
  }
  storage.copy_tile(params, q_tile, kQueryMask, [](auto& smem, auto& copy) {
    copy.template load<Traits::kQkChunks>(kQ).store_to_smem(smem.q, copy.row);
  });
  ForwardAccumulator<Traits, kHasOutRel> accumulator;
#pragma unroll 1
  for (int kv_tile = kv_tiles.first; kv_tile <= kv_tiles.last; ++kv_tile) {
    const int diagonal_offset = (kv_tile - int(q_tile)) * kTileSize;
    if (kv_tile > kv_tiles.first) __syncthreads();
    if (!Traits::kPrefetchKv) {
      key = StagedKey<Traits>::load(params, storage.sequence_offsets, kv_tile);
    }
    storage.bands.load(params, table_head, diagonal_offset);
    key.store_to_smem(storage.get_copy_target(params), get_copy_row(params));
    if (Traits::kPrefetchKv) {
      key = StagedKey<Traits>::load(params, storage.sequence_offsets, kv_tile + 1);
    }
    __syncthreads();
    if (is_active_warp) {
      const float scale = load_scale(params, storage.sequence_offsets, warp);
      accumulator.process_kv_tile(
          storage.sequences[warp],
          {params, storage.bands, int(q_tile) * kTileSize, diagonal_offset, scale});
    }
  }
  __syncwarp();  // `finalize` writes out_rel, which aliases skewed_p.
  if (is_active_warp) accumulator.finalize(storage.sequences[warp]);
  __syncthreads();
  storage.copy_tile(params, q_tile, kQueryMask,
                    [](auto& smem, auto& copy) { smem.store_outputs(copy); });
}

}  // namespace axattn::cuda
