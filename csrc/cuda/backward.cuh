// The backward kernel. It computes all gradients in one pass, with one exponential per score and
// without atomics.
//
// A block is persistent: it loops over groups of sequences, with one warp per sequence. The outer
// loop within a sequence is over the tiles of k and v, whose dk and dv stay in registers. The inner
// loop is over the tiles of queries, and accumulates dq in the block's own part of dq_accum. For
// the table gradients after each score tile, the warps are assigned to chunks of the tables instead
// of to sequences.
#pragma once

#include "forward.cuh"

namespace axattn::cuda {

template <class Traits>
struct BackwardSmem : QkvSmem<Traits> {
  using T = typename Traits::T;
  // grad_out, grad_out_rel: [kTileSize, head_dim_v], dq: [kTileSize, head_dim_qk]
  SmemTile<T> grad_out[Traits::kVChunks], grad_out_rel[Traits::kVChunks], dq[Traits::kQkChunks];
  SoftmaxStats softmax_stats[kTileSize];
  float delta[kTileSize];  // sum_j p[i, j] * dp[i, j], which equals out[i] . grad_out[i]
  float dscale[32];        // one partial sum per lane
  SkewedOperand<SkewByQuery, T> skewed_p;
  union {
    SkewBuffer skew_buffer;
    struct {
      SkewedOperand<SkewByQuery, T> by_query;
      SkewedOperand<SkewByKey, T> by_key;
    } skewed_ds;
  };

  // Returns the gradient of the output that contains the rel_v term.
  AXATTN_DEVICE auto& get_rel_v_grad_out(const KernelParams& params) {
    return params.has_out_rel ? grad_out_rel : grad_out;
  }
};

// This thread's row of a tile of queries, staged in registers between global and shared memory.
template <class Traits>
struct StagedQuery {
  using OutputRow = RegisterRow<typename Traits::T, Traits::kVChunks>;
  RegisterRow<typename Traits::T, Traits::kQkChunks> q;
  OutputRow out, grad_out;
  SoftmaxStats softmax_stats;

  static AXATTN_DEVICE StagedQuery load(const TileCopy<Traits>& copy) {
    StagedQuery query{copy.template load<Traits::kQkChunks>(kQ),
                      copy.template load<Traits::kVChunks>(kOut),
                      copy.template load<Traits::kVChunks>(kGradOut),
                      {get_infinity(), 0}};
    if (copy.is_valid()) {
      query.softmax_stats = *copy.template get_pointer<SoftmaxStats>(kSoftmaxStats);
    }
    return query;
  }

  // This also computes delta, and loads out_rel and its gradient if the call has them.
  AXATTN_DEVICE void store_to_smem(const KernelParams& params, BackwardSmem<Traits>& smem,
                                   const TileCopy<Traits>& copy) const {
    q.store_to_smem(smem.q, copy.row), grad_out.store_to_smem(smem.grad_out, copy.row);
    smem.softmax_stats[copy.row] = softmax_stats;
    float delta = compute_dot(out, grad_out);
    if (params.has_out_rel) {
      const OutputRow out_rel = copy.template load<Traits::kVChunks>(kOutRel);
      const OutputRow grad_out_rel = copy.template load<Traits::kVChunks>(kGradOutRel);
      grad_out_rel.store_to_smem(smem.grad_out_rel, copy.row);
      delta += compute_dot(out_rel, grad_out_rel);
    }
    smem.delta[copy.row] = delta;
  }

 private:
  static AXATTN_DEVICE float compute_dot(const OutputRow& left, const OutputRow& right) {
    float sum = 0;
    AXATTN_UNROLLED_FOR(chunk, Traits::kVChunks) AXATTN_UNROLLED_FOR(channel, kChannelsPerChunk) {
      sum += left.chunks[chunk].get_float(channel) * right.chunks[chunk].get_float(channel);
    }
    return sum;
  }
};

template <class Traits>
using BackwardStorage = SharedStorage<Traits, BackwardSmem<Traits>>;

// A warp's accumulators for dk and dv of one tile of keys.
template <class Traits>
class DkdvAccumulator {
  using T = typename Traits::T;
  using QkGradTile = AccumulatorTile<Traits::kQkChunks>;  // [32, head_dim_qk]

 public:
  // Returns this score tile's contribution to dq. It leaves the skewed p and ds in shared memory,
  // for accumulate_table_grads.
  AXATTN_DEVICE QkGradTile process_q_tile(BackwardSmem<Traits>& smem,
                                          const TileInfo<Traits>& tile) {
    const ScoreOperand<T> p = compute_probabilities(smem, tile);  // [32 queries, 32 keys]
    smem.skewed_p.store(p);
    gemm_dkdv(dv_, p, smem.grad_out);
    const ScoreOperand<T> ds = compute_ds(smem, tile, p);  // [32 queries, 32 keys]
    accumulate_dk(smem, ds, tile.scale);
    smem.skewed_ds.by_query.store(ds);
    smem.skewed_ds.by_key.store(ds);

    QkGradTile dq;
    gemm_pv(dq, ds, smem.k);
    if (tile.params.grad_scale.data) accumulate_dscale(smem, dq);
    dq.for_each([&](int, int, int, float& value) { value *= tile.scale; });
    __syncwarp();
    smem.skewed_ds.by_query.accumulate_relative(dq, tile.bands.get_band(kRelQ));
    smem.skewed_ds.by_key.accumulate_relative(dk_, tile.bands.get_band(kRelK));
    return dq;
  }

  // Overwrites the k and v tiles in shared memory with dk and dv.
  AXATTN_DEVICE void finalize(BackwardSmem<Traits>& smem) {
    store_accumulator<NaturalOrder>(smem.k, dk_);
    store_accumulator<KeyOrder>(smem.v, dv_);
  }

 private:
  // Computes dk += scale * ds^T @ q. That product is in KeyOrder, but dk_ is in NaturalOrder, like
  // the rel_k term that it also receives. So the rows are permuted through skew_buffer.
  AXATTN_DEVICE void accumulate_dk(BackwardSmem<Traits>& smem, const ScoreOperand<T>& ds,
                                   float scale) {
    auto get_entry = [&](int j, int chunk, int element) -> float& {
      return smem.skew_buffer.at(
          {j / 8, j % 8, kChannelsPerChunk * chunk + get_lane_column(element)});
    };
    QkGradTile product;
    gemm_dkdv(product, ds, smem.q);
    product.for_each([&](int row_group, int chunk, int element, float value) {
      get_entry(KeyOrder::get_position(row_group, get_lane_row()), chunk, element) = value;
    });
    __syncwarp();
    dk_.for_each([&](int row_group, int chunk, int element, float& value) {
      value +=
          scale * get_entry(NaturalOrder::get_position(row_group, get_lane_row()), chunk, element);
    });
    __syncwarp();
  }

  static AXATTN_DEVICE ScoreOperand<T> compute_probabilities(BackwardSmem<Traits>& smem,
                                                             const TileInfo<Traits>& tile) {
    ScoreTile scores = compute_scores(smem, smem.skew_buffer, tile);
    scores.for_each([&](int row_group, int, int, float& score) {
      const SoftmaxStats stats = smem.softmax_stats[8 * row_group + get_lane_row()];
      score = compute_exp(score - stats.row_max) * stats.inverse_row_sum;
    });
    return ScoreOperand<T>(scores);
  }

  // unscaled_dq is ds @ k, without the scale and the rel_q term.
  static AXATTN_DEVICE void accumulate_dscale(BackwardSmem<Traits>& smem, QkGradTile& unscaled_dq) {
    float sum = 0;
    AXATTN_UNROLLED_FOR(chunk, Traits::kQkChunks) {
      const FragmentX4<T> q = smem.q[chunk].template load<NaturalOrder>();  // [32 queries, 8]
      AXATTN_UNROLLED_FOR(row_group, 4) AXATTN_UNROLLED_FOR(element, 2) {
        sum +=
            unscaled_dq.at(row_group, chunk, element) * q.fragments[row_group].get_float(element);
      }
    }
    smem.dscale[get_lane()] += sum;
  }

  // Computes ds[i, j] = p[i, j] * (grad_out[i] . (v[j] + rel_v[j - i]) - delta[i]).
  static AXATTN_DEVICE ScoreOperand<T> compute_ds(BackwardSmem<Traits>& smem,
                                                  const TileInfo<Traits>& tile,
                                                  const ScoreOperand<T>& p) {
    ScoreTile ds;
    smem.skew_buffer.template apply_relative_term<SkewByQuery>(
        ds, smem.get_rel_v_grad_out(tile.params), tile.bands.get_band(kRelV),
        [&](int i) { return -smem.delta[i]; }, [](float& value, float term) { value = term; });
    gemm_qk(smem.grad_out, smem.v, [&](int row_group, int key_group, int element, float product) {
      ds.at(row_group, key_group, element) = (ds.at(row_group, key_group, element) + product) *
                                             p.fragments[row_group][key_group].get_float(element);
    });
    const bool has_few_keys = tile.params.tile_count == 1 || tile.params.span_right < kTileSize;
    if (sizeof(T) == 2 && tile.diagonal_offset == 0 && has_few_keys) {
      correct_delta_error(ds, p, tile);
    }
    return ScoreOperand<T>(ds);
  }

  // In exact arithmetic, each row of ds sums to zero. But delta comes from the output after its
  // rounding to 16 bits, and with few keys that error does not average out. For each query whose
  // keys are all in this tile, the row sum measures the error, and this function subtracts it.
  static AXATTN_DEVICE void correct_delta_error(ScoreTile& ds, const ScoreOperand<T>& p,
                                                const TileInfo<Traits>& tile) {
    const KernelParams& params = tile.params;
    AXATTN_UNROLLED_FOR(row_group, 4) {
      float row_sum = 0;
      AXATTN_UNROLLED_FOR(key_group, 4) AXATTN_UNROLLED_FOR(element, 2) {
        row_sum += ds.at(row_group, key_group, element);
      }
      row_sum = allreduce_row_sum(row_sum);
      const int i = tile.query_start + 8 * row_group + get_lane_row();
      const int min_key = max(0, i - params.span_left);
      const int max_key = min(params.seqlen - 1, i + params.span_right);
      if (min_key < tile.query_start || max_key >= tile.query_start + kTileSize) row_sum = 0;
      AXATTN_UNROLLED_FOR(key_group, 4) AXATTN_UNROLLED_FOR(element, 2) {
        ds.at(row_group, key_group, element) -=
            row_sum * p.fragments[row_group][key_group].get_float(element);
      }
    }
  }

  QkGradTile dk_;                         // [32 keys in NaturalOrder, head_dim_qk]
  AccumulatorTile<Traits::kVChunks> dv_;  // [32 keys in KeyOrder, head_dim_v]
};

// Returns this block's index in GradWorkspace and in dq_accum.
AXATTN_DEVICE Index get_workspace_index(const KernelParams& params) {
  return blockIdx.y * params.table_head_count + blockIdx.x;
}

// Adds the table gradients of one score tile of all the block's sequences to its partial sum. A
// given element is always updated by the same thread, so no synchronization is needed.
template <class Traits>
AXATTN_DEVICE void accumulate_table_grads(const KernelParams& params,
                                          BackwardStorage<Traits>& storage, int diagonal_offset) {
#pragma unroll 1
  for (int table_chunk = get_warp(); table_chunk < Traits::kTableChunks;
       table_chunk += kSequencesPerBlock) {
    const int kind = TableBands<Traits>::get_table_kind(table_chunk);
    const int chunk = table_chunk - kind * Traits::kQkChunks;
    if (!params.grad_tables[kind].data) continue;
    MmaAccumulator grad_band[4] = {};  // [64 offsets, 8 channels]
#pragma unroll 1
    for (int sequence = 0; storage.has_sequence(sequence); ++sequence) {
      BackwardSmem<Traits>& smem = storage.sequences[sequence];
      if (kind == kRelK) {
        smem.skewed_ds.by_key.accumulate_table_grad(grad_band, smem.k[chunk]);
      } else {
        (kind == kRelQ ? smem.skewed_ds.by_query : smem.skewed_p)
            .accumulate_table_grad(
                grad_band, kind == kRelQ ? smem.q[chunk] : smem.get_rel_v_grad_out(params)[chunk]);
      }
    }
    const GradWorkspace& workspace = params.workspace;
    const Index first_row = Index(table_chunk) * workspace.offset_count + workspace.table_origin +
                            diagonal_offset - (kTileSize - 1);
    auto* partial = reinterpret_cast<Packed2<float>*>(
        workspace.data + get_workspace_index(params) * workspace.partial_numel +
        first_row * kChannelsPerChunk);
    AXATTN_UNROLLED_FOR(fragment, 8) {
      const Packed2<float> previous = partial[32 * fragment + get_lane()];
      MmaAccumulator& acc = grad_band[fragment / 2];
      partial[32 * fragment + get_lane()] = {previous.x + acc.at(fragment % 2, 0),
                                             previous.y + acc.at(fragment % 2, 1)};
    }
  }
}

// Adds the contributions of the previous tiles of keys to `dq`. Unless this is the last tile of
// keys that q_tile attends to, it saves the sum in dq_accum.
template <int kChunks>
AXATTN_DEVICE void accumulate_dq(const KernelParams& params, AccumulatorTile<kChunks>& dq,
                                 int q_tile, bool is_first_kv_tile, bool is_last_kv_tile) {
  constexpr int kValuesPerThread = 8 * kChunks;
  float* dq_accum = params.dq_accum + (get_workspace_index(params) * params.tile_count + q_tile) *
                                          kValuesPerThread * kThreadsPerBlock;
  auto get_entry = [&](int row_group, int chunk, int element) -> float& {
    return dq_accum[((chunk * 4 + row_group) * 2 + element) * kThreadsPerBlock + threadIdx.x];
  };
  if (!is_first_kv_tile) {
    dq.for_each([&](int row_group, int chunk, int element, float& value) {
      value += get_entry(row_group, chunk, element);
    });
  }
  if (!is_last_kv_tile) {
    dq.for_each([&](int row_group, int chunk, int element, float value) {
      get_entry(row_group, chunk, element) = value;
    });
  }
}

// Loops over the tiles of queries that attend to kv_tile, and stores its dk and dv.
template <class Traits>
AXATTN_DEVICE void process_kv_tile(const KernelParams& params, int kv_tile) {
  auto& storage = BackwardStorage<Traits>::get_instance();
  const int warp = get_warp();
  // The span is mirrored, because this range goes from keys to queries.
  const TileRange q_tiles = get_tile_range(params, kv_tile, params.span_right, params.span_left);
  const StagedKey<Traits> key = StagedKey<Traits>::load(params, storage.sequence_offsets, kv_tile);
  StagedQuery<Traits> query =
      StagedQuery<Traits>::load({params, storage.sequence_offsets, q_tiles.first, kQueryMask});
  key.store_to_smem(storage.get_copy_target(params), get_copy_row(params));
  DkdvAccumulator<Traits> accumulator;
#pragma unroll 1
  for (int q_tile = q_tiles.first; q_tile <= q_tiles.last; ++q_tile) {
    const TileRange kv_tiles = get_tile_range(params, q_tile, params.span_left, params.span_right);
    const int diagonal_offset = (kv_tile - q_tile) * kTileSize;
    storage.bands.load(params, blockIdx.x, diagonal_offset);
    storage.copy_tile(params, q_tile, kQueryMask,
                      [&](auto& smem, auto& copy) { query.store_to_smem(params, smem, copy); });
    __syncthreads();
    if (storage.has_sequence(warp)) {
      const float scale = load_scale(params, storage.sequence_offsets, warp);
      auto dq = accumulator.process_q_tile(
          storage.sequences[warp],
          {params, storage.bands, q_tile * kTileSize, diagonal_offset, scale});
      accumulate_dq(params, dq, q_tile, kv_tile == kv_tiles.first, kv_tile == kv_tiles.last);
      if (kv_tile == kv_tiles.last) store_accumulator<NaturalOrder>(storage.sequences[warp].dq, dq);
    }
    __syncthreads();
    // The next tile is prefetched here, where the register pressure is low.
    query = StagedQuery<Traits>::load({params, storage.sequence_offsets, q_tile + 1, kQueryMask});
    if (kv_tile == kv_tiles.last) {
      storage.copy_tile(params, q_tile, kQueryMask,
                        [](auto& smem, auto& copy) { copy.store(kGradQ, smem.dq); });
    }
    accumulate_table_grads<Traits>(params, storage, diagonal_offset);
    __syncthreads();
  }
  if (storage.has_sequence(warp)) accumulator.finalize(storage.sequences[warp]);
  __syncthreads();
  storage.copy_tile(params, kv_tile, kKeyMask, [](auto& smem, auto& copy) {
    copy.store(kGradK, smem.k);
    copy.store(kGradV, smem.v);
  });
}

// blockIdx.x is the table head, and blockIdx.y the split. kSharedBytes puts the shared memory size
// into the kernel's symbol name, from which `make kernels` reads it.
template <class Traits, int kSharedBytes = sizeof(BackwardStorage<Traits>)>
__global__ void __launch_bounds__(kThreadsPerBlock, Traits::kBackwardBlocksPerSm)
    attention_bwd_kernel(const __grid_constant__ KernelParams params) {
  auto& storage = BackwardStorage<Traits>::get_instance();
#pragma unroll 1
  for (unsigned group = blockIdx.y; group < params.group_count;) {
    storage.sequence_offsets.compute(params, blockIdx.x, group);
    storage.sequences[get_warp()].dscale[get_lane()] = 0;
    __syncthreads();
#pragma unroll 1
    for (int kv_tile = 0; kv_tile < params.tile_count; ++kv_tile) {
      process_kv_tile<Traits>(params, kv_tile);
    }
    const int warp = get_warp();
    // Reloading the group index from shared memory frees its register during the loop above.
    group = storage.sequence_offsets.group_index + params.workspace.split_count;
    if (params.grad_scale.data && storage.has_sequence(warp)) {
      float dscale = storage.sequences[warp].dscale[get_lane()];
      AXATTN_UNROLLED_FOR(bit, 5) {
        dscale += __shfl_sync(kFullWarpMask, dscale, get_lane() ^ (1 << bit));
      }
      float* partial = params.workspace.data +
                       get_workspace_index(params) * params.workspace.partial_numel +
                       params.workspace.scale_start;  // [kSequencesPerBlock, head_count]
      if (get_lane() == 0) {
        partial[warp * params.head_count + storage.sequence_offsets.offsets[kHeadIndex][warp]] +=
            dscale;
      }
    }
    __syncthreads();
  }
}

}  // namespace axattn::cuda
