// The forward and backward pass of OutputMode::score_stats for one sequence batch.
//
// The score terms are q[i] . k[j], q[i] . rel_q[j - i] and k[j] . rel_k[j - i]. For each head and
// term, the output is the sum of deviation = term - mean_shift over the unmasked pairs (i, j), and
// the sum of deviation^2. Axial-DeepLab's BatchNorm of the scores is computed from them.
#pragma once

#include "batch_context.h"
#include "gemm.h"
#include "softmax.h"

namespace axattn::AXATTN_ISA {

template <class Layout>
class ScoreStats {
  using T = typename Layout::T;
  using Vector = Vec<T>;
  using Matrix = PackedMatrix<T>;
  using Table = TableRef<T>;
  using Gemm = Gemms<Layout>;
  enum Term { kQkTerm, kRelQTerm, kRelKTerm };

 public:
  explicit ScoreStats(const BatchContext<Layout>& context)
      : context_(context),
        problem_(context.problem),
        plan_(context.plan),
        term_count_(context_.tables[kRelQ] ? 3 : 1) {
    context_.template copy_keys<CopyMode::load>(problem_.inputs.k, problem_.head_dim_qk,
                                                context_.k);
    // The statistics are the channels of grad_out, but gather_by_head indexes positions.
    TensorRef grad_out = problem_.grad_out;
    grad_out.position_stride = grad_out.channel_stride;
    for (int term = 0; term < term_count_; ++term) {
      mean_shift_[term] = context_.gather_by_head(problem_.mean_shift, term);
      if (!problem_.is_backward) continue;
      intercept_[term] = context_.gather_by_head(grad_out, 2 * term);
      slope_[term] = 2 * context_.gather_by_head(grad_out, 2 * term + 1);
    }
  }

  void run_forward(Range split_rows, const PartialSums<T>& partials) {
    for_each_block(split_rows, plan_.panel_row_count, [&](Range panel) {
      Vector sums[kScoreStatCount] = {};
      load_queries(panel);
      for_each_block(panel, plan_.block_m, [&](Range rows) {
        const Range keys = context_.span.get_key_range(rows);
        const Matrix scores = context_.get_score_buffer(plan_.p_offset, rows);  // [rows, keys]
        for (int term = 0; term < term_count_; ++term) {
          compute_term(term, scores, rows, keys);
          for (Index row = rows.start; row < rows.stop; ++row) {
            accumulate_row(sums + 2 * term, scores[row], row, keys, term);
          }
        }
      });
      for (int lane = 0; lane < context_.batch.get_active_lane_count(); ++lane) {
        double* const head_sums =
            partials.score_stats + context_.batch.get_head(lane) * kScoreStatCount;
        for (int stat = 0; stat < kScoreStatCount; ++stat) head_sums[stat] += sums[stat][lane];
      }
    });
  }

  // Stores dq, and accumulates dk in `dkdv` and the table gradients in `partials`.
  void run_backward(Range split_rows, const PartialSums<T>& partials, char* dkdv) {
    const Operands& grads = problem_.grads;
    const Index head_dim = problem_.head_dim_qk;
    const Matrix dk = context_.get_dk(dkdv);
    for_each_block(split_rows, plan_.panel_row_count, [&](Range panel) {
      load_queries(panel);
      const Matrix dq = context_.get_buffer(plan_.dq_offset, plan_.qk_pitch, panel);
      const Matrix ds = context_.get_score_buffer(plan_.ds_offset, panel);  // [panel rows, keys]
      zero_rows(dq, panel);
      for (int term = 0; term < term_count_; ++term) {
        for_each_block(panel, plan_.block_m, [&](Range rows) {
          const Range keys = context_.span.get_key_range(rows);
          compute_term(term, ds, rows, keys);
          for (Index row = rows.start; row < rows.stop; ++row) {
            compute_term_grad(ds[row], row, keys, term);
          }
          if (term == kQkTerm) Gemm::gemm_pv(dq, rows, keys, head_dim, ds, context_.k, {});
          if (term == kRelQTerm) {
            Gemm::gemm_pv(dq, rows, keys, head_dim, ds, {}, context_.tables[kRelQ]);
          }
        });
        if (term == kQkTerm) Gemm::gemm_dkdv(dk, context_.span, panel, head_dim, ds, q_, {});
        if (term == kRelKTerm) {
          Gemm::gemm_dkdv(dk, context_.span, panel, head_dim, ds, {}, context_.tables[kRelK]);
        }
        const Table grad_table = partials.grad_tables.get_table(
            grads, term == kRelQTerm ? kRelQ : kRelK, context_.batch.get_head(0));
        if (grad_table && term == kRelQTerm) {
          Gemm::accumulate_table_grad(grad_table, context_.span, panel, head_dim, ds,
                                      context_.make_query_loader(q_));
        }
        if (grad_table && term == kRelKTerm) {
          Gemm::accumulate_table_grad(grad_table, context_.span, panel, head_dim, ds,
                                      context_.make_key_loader(context_.k));
        }
      }
      if (grads.q.data) {
        context_.template copy_queries<CopyMode::store>(grads.q, panel, head_dim, dq);
      }
    });
  }

 private:
  void load_queries(Range panel) {
    q_ = context_.get_buffer(plan_.q_offset, plan_.qk_pitch, panel);
    context_.template copy_queries<CopyMode::load>(problem_.inputs.q, panel, problem_.head_dim_qk,
                                                   q_);
  }

  void compute_term(int term, Matrix scores, Range rows, Range keys) const {
    const Index head_dim = problem_.head_dim_qk;
    if (term == kQkTerm) Gemm::gemm_qk(scores, rows, keys, head_dim, q_, context_.k, {}, {}, {});
    if (term == kRelQTerm) {
      Gemm::gemm_qk(scores, rows, keys, head_dim, {}, {}, {}, q_, context_.tables[kRelQ]);
    }
    if (term == kRelKTerm) {
      Gemm::gemm_qk(scores, rows, keys, head_dim, {}, context_.k, context_.tables[kRelK], {}, {});
    }
  }

  // Returns `value` with zeros in the lanes of `row` that hold no valid query.
  AXATTN_INLINE Vector zero_invalid_queries(Vector value, Index row) const {
    if (row < context_.query_validity.first_partial_row) return value;
    return *context_.query_validity.regions[row] != 0 ? value : Vector{};
  }

  // Adds the row's deviations to sums[0], and their squares to sums[1].
  AXATTN_INLINE void accumulate_row(Vector* sums, Vector* scores, Index row, Range keys,
                                    int term) const {
    const Vector mean_shift = mean_shift_[term];
    context_.apply_mask(scores, row, keys, mean_shift);  // A masked score has deviation 0.
    AccumulatorTile<T, 2> acc;                           // [sum and sum of squares, kBlockN keys]
    acc.accumulate({keys.start / kBlockN, keys.stop / kBlockN},
                   [&](int m, int n, Index block) AXATTN_LAMBDA {
                     const Vector deviation = scores[block * kBlockN + n] - mean_shift;
                     return m ? deviation * deviation : deviation;
                   });
    for (int m = 0; m < 2; ++m) sums[m] += zero_invalid_queries(acc.sum_row(m), row);
  }

  // Replaces one row of a term with its gradient, deviation * slope + intercept.
  AXATTN_INLINE void compute_term_grad(Vector* scores, Index row, Range keys, int term) const {
    const Vector mean_shift = mean_shift_[term], slope = zero_invalid_queries(slope_[term], row);
    const Vector intercept = zero_invalid_queries(intercept_[term], row);
    for (Index j = keys.start; j < keys.stop; ++j) {
      scores[j] = (scores[j] - mean_shift) * slope + intercept;
    }
    context_.apply_mask(scores, row, keys, Vector{});
    context_.zero_score_padding(scores, keys);
  }

  const BatchContext<Layout>& context_;
  const Problem& problem_;
  const Plan& plan_;
  const int term_count_;
  // intercept_ is the gradient of a term's sum, and slope_ twice that of its sum of squares.
  Vector mean_shift_[3] = {}, intercept_[3] = {}, slope_[3] = {};
  Matrix q_{};  // [panel rows, head_dim_qk]
};

}  // namespace axattn::AXATTN_ISA
