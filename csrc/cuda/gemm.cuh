// A warp's matrix multiplications between shared memory tiles and a score tile in registers.
// The parameters are named after one use of each function, and its comment lists the others.
#pragma once

#include "smem_tile.cuh"

namespace axattn::cuda {

// [32 queries, 32 keys in KeyOrder] in float32. Its column groups are called key groups.
using ScoreTile = AccumulatorTile<4>;

// A ScoreTile, p or ds, converted to T for use as an MMA operand.
template <class T>
struct ScoreOperand {
  Packed2<T> fragments[4][4];  // [row_group, key_group]

  AXATTN_DEVICE explicit ScoreOperand(ScoreTile& tile) {
    AXATTN_UNROLLED_FOR(row_group, 4) AXATTN_UNROLLED_FOR(key_group, 4) {
      fragments[row_group][key_group] = tile.convert_fragment<T>(row_group, key_group);
    }
  }
};

// Computes q @ k^T (NT), and calls epilogue(row_group, key_group, element, product) for each of
// this lane's entries. q, k: [32, 8 * kChunks]. With grad_out and v, it computes dp.
template <class T, int kChunks, class Epilogue>
AXATTN_DEVICE void gemm_qk(SmemTile<T> (&q)[kChunks], SmemTile<T> (&k)[kChunks],
                           Epilogue epilogue) {
  FragmentX4<T> q_regs[kChunks], k_regs[kChunks];  // each [32 positions, 8 channels]
  AXATTN_UNROLLED_FOR(chunk, kChunks) {
    q_regs[chunk] = q[chunk].template load<NaturalOrder>();
    k_regs[chunk] = k[chunk].template load<KeyOrder>();
  }
  AXATTN_UNROLLED_FOR(m, 2) AXATTN_UNROLLED_FOR(key_group, 4) {
    MmaAccumulator acc{};  // [16 queries, 8 keys]
    acc.accumulate<kChunks>(
        [&](int half, int chunk) { return q_regs[chunk].fragments[2 * m + half]; },
        [&](int chunk) { return k_regs[chunk].fragments[key_group]; });
    AXATTN_UNROLLED_FOR(half, 2) AXATTN_UNROLLED_FOR(element, 2) {
      epilogue(2 * m + half, key_group, element, acc.at(half, element));
    }
  }
}

// Computes acc += p @ v (NN). acc, v: [32, 8 * kChunks]. With ds and k, it computes dq.
template <class T, int kChunks>
AXATTN_DEVICE void gemm_pv(AccumulatorTile<kChunks>& acc, const ScoreOperand<T>& p,
                           SmemTile<T> (&v)[kChunks]) {
  AXATTN_UNROLLED_FOR(chunk, kChunks) {
    const FragmentX4<T> v_regs = v[chunk].template load<KeyOrder, true>();  // [8 channels, 32 keys]
    AXATTN_UNROLLED_FOR(m, 2) {
      acc.mma[m][chunk].template accumulate<4>(
          [&](int half, int key_group) { return p.fragments[2 * m + half][key_group]; },
          [&](int key_group) { return v_regs.fragments[key_group]; });
    }
  }
}

// Computes dk += ds^T @ q (TN). dk, q: [32, 8 * kChunks], and the rows of dk are in KeyOrder.
// With p and grad_out, it computes dv.
template <class T, int kChunks>
AXATTN_DEVICE void gemm_dkdv(AccumulatorTile<kChunks>& dk, const ScoreOperand<T>& ds,
                             SmemTile<T> (&q)[kChunks]) {
  FragmentX4<T> q_regs[kChunks];  // each [8 channels, 32 queries]
  AXATTN_UNROLLED_FOR(chunk, kChunks) q_regs[chunk] = q[chunk].template load<NaturalOrder, true>();
  AXATTN_UNROLLED_FOR(m, 2) {
    Packed2<T> ds_transposed[2][4];  // [16 keys, 32 queries]
    AXATTN_UNROLLED_FOR(half, 2) AXATTN_UNROLLED_FOR(row_group, 4) {
      ds_transposed[half][row_group] = ds.fragments[row_group][2 * m + half].transpose_fragment();
    }
    AXATTN_UNROLLED_FOR(chunk, kChunks) {
      dk.mma[m][chunk].template accumulate<4>(
          [&](int half, int row_group) { return ds_transposed[half][row_group]; },
          [&](int row_group) { return q_regs[chunk].fragments[row_group]; });
    }
  }
}

}  // namespace axattn::cuda
