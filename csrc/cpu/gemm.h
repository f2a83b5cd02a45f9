// The matrix multiplications of attention and its gradients, fused with the relative tables.
//
// The parameters are named after one use of each function, and its comment lists the others. A null
// operand counts as zero. Rows and keys are indexed by their position in the whole sequence, and
// `offset` in a formula is the relative offset from the query of `row` to key j.
#pragma once

#include "accumulator_tile.h"
#include "span.h"

namespace axattn::AXATTN_ISA {

template <class Layout>
struct Gemms {
  using T = typename Layout::T;
  using Matrix = PackedMatrix<T>;
  using Table = TableRef<T>;
  static constexpr int kPositionsPerRow = Layout::kPositionsPerRow;
  static constexpr Index kKeysPerCacheBlock = 64;

  // Reduces over the channels (NT), for at most kBlockM rows:
  //   scores[row, j] = k[j] . (q[row] + rel_k[offset]) + q_for_rel[row] . rel_q[offset]
  // With grad_out, v and rel_v in place of q, k and rel_q, it computes dp.
  static void gemm_qk(Matrix scores, Range rows, Range keys, Index head_dim, Matrix q, Matrix k,
                      Table rel_k, Matrix q_for_rel, Table rel_q) {
    const Index row = rows.start;
    const bool can_factor_q = rel_q && q_for_rel.data == q.data && !rel_k;
    dispatch_row_count(rows.stop - row, [&](auto row_count) {
      for (Index j = keys.start; j < keys.stop; j += kBlockN) {
        const Index offset = j - row * kPositionsPerRow;
        auto load_k = [&](int n, Index channel) AXATTN_LAMBDA {
          return Layout::load_block_key(k, j, n, channel);
        };
        auto load_entry = [&](Table table, int m, int n, Index channel) AXATTN_LAMBDA {
          return Layout::load_entry(table, offset + n - m * kPositionsPerRow, channel);
        };
        AccumulatorTile<T, row_count> acc;  // [rows, kBlockN keys]
        if (can_factor_q) {
          acc.accumulate({0, head_dim}, [&](int m, int n, Index channel) AXATTN_LAMBDA {
            return q[row + m][channel] * (load_k(n, channel) + load_entry(rel_q, m, n, channel));
          });
        } else if (rel_k && !q.data) {
          acc.accumulate({0, head_dim}, [&](int m, int n, Index channel) AXATTN_LAMBDA {
            return load_k(n, channel) * load_entry(rel_k, m, n, channel);
          });
        } else if (rel_k) {
          acc.accumulate({0, head_dim}, [&](int m, int n, Index channel) AXATTN_LAMBDA {
            return load_k(n, channel) * (q[row + m][channel] + load_entry(rel_k, m, n, channel));
          });
        } else if (k.data) {
          acc.accumulate({0, head_dim}, [&](int m, int n, Index channel) AXATTN_LAMBDA {
            return load_k(n, channel) * q[row + m][channel];
          });
        }
        if (rel_q && !can_factor_q) {
          acc.accumulate({0, head_dim}, [&](int m, int n, Index channel) AXATTN_LAMBDA {
            return q_for_rel[row + m][channel] * load_entry(rel_q, m, n, channel);
          });
        }
        acc.store(scores.shift_origin(row, j));
      }
    });
  }

  // Reduces over the keys (NN), for at most kBlockM rows:
  //   out[row] += sum_j p[row, j] * (v[j] + rel_v[offset])
  // With ds, k and rel_q in place of p, v and rel_v, it computes dq.
  static void gemm_pv(Matrix out, Range rows, Range keys, Index head_dim, Matrix p, Matrix v,
                      Table rel_v) {
    const Index row = rows.start;
    dispatch_row_count(rows.stop - row, [&](auto row_count) {
      for (Index start = keys.start; start < keys.stop; start += kKeysPerCacheBlock) {
        const Range key_block{start, min(start + kKeysPerCacheBlock, keys.stop)};
        for (Index channel = 0; channel < head_dim; channel += kBlockN) {
          auto load_v = [&](int n, Index j) AXATTN_LAMBDA {
            return Layout::load_key(v, j, channel + n);
          };
          auto load_rel_v = [&](int m, int n, Index j) AXATTN_LAMBDA {
            return Layout::load_entry(rel_v, j - (row + m) * kPositionsPerRow, channel + n);
          };
          AccumulatorTile<T, row_count> acc;  // [rows, kBlockN channels]
          acc.load(out.shift_origin(row, channel));
          if (!rel_v) {
            acc.accumulate(key_block, [&](int m, int n, Index j) AXATTN_LAMBDA {
              return p[row + m][j] * load_v(n, j);
            });
          } else if (!v.data) {
            acc.accumulate(key_block, [&](int m, int n, Index j) AXATTN_LAMBDA {
              return p[row + m][j] * load_rel_v(m, n, j);
            });
          } else {
            acc.accumulate(key_block, [&](int m, int n, Index j) AXATTN_LAMBDA {
              return p[row + m][j] * (load_v(n, j) + load_rel_v(m, n, j));
            });
          }
          acc.store(out.shift_origin(row, channel));
        }
      }
    });
  }

  // Reduces over the rows of a panel (TN):
  //   dk[j] += sum_row ds[row, j] * (q[row] + rel_k[offset])
  // With p and grad_out in place of ds and q, it computes dv.
  static void gemm_dkdv(Matrix dk, Span<Layout> span, Range panel, Index head_dim, Matrix ds,
                        Matrix q, Table rel_k) {
    const Range keys = span.get_key_range(panel);
    for (Index j = keys.start; j < keys.stop; j += kBlockN) {
      const Range rows = span.get_rows_for_keys(panel, j);
      for (Index row = rows.start; keys.stop - j > kKeysPerCacheBlock && row < rows.stop; ++row) {
        AXATTN_UNROLL for (int n = 0; n < kBlockN; ++n) {
          __builtin_prefetch(ds[row] + j + kBlockN + n, 0, 2);
        }
      }
      for (Index channel = 0; channel < head_dim; channel += kBlockD) {
        AccumulatorTile<T, kBlockD> acc;  // [kBlockD channels, kBlockN keys]
        if (!q.data) {
          acc.accumulate(rows, [&](int m, int n, Index row) AXATTN_LAMBDA {
            return ds[row][j + n] *
                   Layout::load_entry(rel_k, j + n - row * kPositionsPerRow, channel + m);
          });
        } else if (rel_k) {
          acc.accumulate(rows, [&](int m, int n, Index row) AXATTN_LAMBDA {
            return ds[row][j + n] *
                   (q[row][channel + m] +
                    Layout::load_entry(rel_k, j + n - row * kPositionsPerRow, channel + m));
          });
        } else {
          acc.accumulate(rows, [&](int m, int n, Index row) AXATTN_LAMBDA {
            return ds[row][j + n] * q[row][channel + m];
          });
        }
        AXATTN_UNROLL for (int m = 0; m < kBlockD; ++m) {
          Layout::add_to_keys(dk, j, channel + m, acc.values[m]);
        }
      }
    }
  }

  // Reduces along the diagonals of a panel, on each of which the offset is constant:
  //   grad_table[offset, channel] += sum_row ds[row, j] * load_operand(row, j, channel)
  // With p in place of ds, it computes the gradient of rel_v. It reads up to kBlockN - 1 keys
  // beyond each end of a row, where ds must be zero and the operand finite.
  template <int kChannelsPerTile = kBlockD, class Loader>
  static void accumulate_table_grad(Table grad_table, Span<Layout> span, Range panel,
                                    Index channel_count, Matrix ds, Loader load_operand) {
    const Range offsets = span.get_offset_range(panel);
    for (Index offset = offsets.start; offset < offsets.stop; offset += kBlockN) {
      const Range rows = span.get_rows_for_offsets(panel, offset);
      for (Index channel = 0; channel < channel_count; channel += kChannelsPerTile) {
        AccumulatorTile<T, kChannelsPerTile> acc;  // [kChannelsPerTile, kBlockN offsets]
        acc.accumulate(rows, [&](int m, int n, Index row) AXATTN_LAMBDA {
          const Index j = row * kPositionsPerRow + offset + n;
          return ds[row][j] * load_operand(row, j, channel + m);
        });
        AXATTN_UNROLL for (int m = 0; m < kChannelsPerTile; ++m) {
          Layout::add_to_entries(grad_table, offset, channel + m, acc.values[m]);
        }
      }
    }
  }
};

}  // namespace axattn::AXATTN_ISA
