// The forward and backward pass of attention for one sequence batch:
//
//   scores[i, j] = scale * q[i] . k[j] + q[i] . rel_q[j - i] + k[j] . rel_k[j - i]
//                  + bias_table[j - i] + bias[i, j] + the decomposed bias of grid_bias.h
//   out[i]       = sum_j softmax(scores)[i, j] * (v[j] + rel_v[j - i])
//
// Only a few rows of scores are in memory at a time, but each has all its keys. So there is no
// online softmax, and the backward pass recomputes the softmax statistics instead of loading them.
#pragma once

#include "batch_context.h"
#include "dropout.h"
#include "grid_bias.h"
#include "softmax.h"

namespace axattn::AXATTN_ISA {

template <class Layout>
class Attention {
  using T = typename Layout::T;
  using Vector = Vec<T>;
  using Matrix = PackedMatrix<T>;
  using Table = TableRef<T>;
  using Gemm = Gemms<Layout>;

 public:
  explicit Attention(const BatchContext<Layout>& context)
      : context_(context),
        problem_(context.problem),
        plan_(context.plan),
        has_out_rel_(problem_.output_mode == OutputMode::separate_rel_v),
        has_lse_(problem_.output_mode == OutputMode::return_lse),
        dropout_(problem_, context.batch),
        scale_(problem_.inputs.scale.data ? context_.gather_by_head(problem_.inputs.scale)
                                          : splat(T(problem_.scale))) {
    context_.template copy_keys<CopyMode::load>(problem_.inputs.k, problem_.head_dim_qk,
                                                context_.k);
    context_.template copy_keys<CopyMode::load>(problem_.inputs.v, problem_.head_dim_v, context_.v);
  }

  void run_forward(Range split_rows) {
    for_each_block(split_rows, plan_.panel_row_count, [&](Range panel) {
      load_queries(panel);
      for_each_block(panel, plan_.block_m, [&](Range rows) {
        const Range keys = context_.span.get_key_range(rows);
        bind_score_buffers(rows);
        compute_probabilities(rows, keys);
        for (Index row = rows.start; row < rows.stop; ++row) {
          dropout_.apply_to_row(p_[row], row, keys);
        }
        compute_output(out_, rows, keys, context_.v,
                       has_out_rel_ ? Table{} : context_.tables[kRelV]);
        if (has_out_rel_) compute_output(auxiliary_out_, rows, keys, {}, context_.tables[kRelV]);
        for (Index row = rows.start; has_lse_ && row < rows.stop; ++row) {
          *auxiliary_out_[row] = compute_lse(softmax_stats_[row - rows.start]);
        }
      });
      copy_outputs<CopyMode::store>(problem_.out, problem_.auxiliary_out, panel);
    });
  }

  // Stores dq, and accumulates dk and dv in `dkdv` and the other gradients in `partials`.
  void run_backward(Range split_rows, const PartialSums<T>& partials, char* dkdv) {
    const Operands& grads = problem_.grads;
    const Index head_dim_qk = problem_.head_dim_qk, head_dim_v = problem_.head_dim_v;
    const Matrix dk = context_.get_dk(dkdv), dv = context_.get_dv(dkdv);
    Vector dscale{};

    for_each_block(split_rows, plan_.panel_row_count, [&](Range panel) {
      load_queries(panel);
      copy_outputs<CopyMode::load>(problem_.grad_out, problem_.grad_auxiliary_out, panel);
      const Matrix dq = context_.get_buffer(plan_.dq_offset, plan_.qk_pitch, panel);
      bind_score_buffers(panel);
      for_each_block(panel, plan_.block_m, [&](Range rows) {
        const Range keys = context_.span.get_key_range(rows);
        compute_p_and_ds(rows, keys);
        if (grads.bias.data) copy_bias<CopyMode::add>(partials.grad_bias, rows, keys);
        if (grads.q.data || grads.scale.data) dscale += compute_dq_and_dscale(dq, rows, keys);
      });
      if (grads.q.data) {
        context_.template copy_queries<CopyMode::store>(grads.q, panel, head_dim_qk, dq);
      }
      if (grads.k.data) {
        Gemm::gemm_dkdv(dk, context_.span, panel, head_dim_qk, ds_, scaled_q_,
                        context_.tables[kRelK]);
      }
      if (grads.v.data) Gemm::gemm_dkdv(dv, context_.span, panel, head_dim_v, p_, out_, {});
      accumulate_table_grads(partials.grad_tables, panel);
    });

    for (int lane = 0; grads.scale.data && lane < context_.batch.get_active_lane_count(); ++lane) {
      partials.grad_scale[context_.batch.get_head(lane)] += dscale[lane];
    }
  }

 private:
  // Writes the unnormalized probabilities of `rows` to p_, and their statistics to softmax_stats_.
  void compute_probabilities(Range rows, Range keys) {
    Gemm::gemm_qk(p_, rows, keys, problem_.head_dim_qk, scaled_q_, context_.k,
                  context_.tables[kRelK], q_, context_.tables[kRelQ]);
    if (problem_.axis_count) get_decomposed_bias().compute_axis_bias(rows, q_);
    if (problem_.inputs.bias.data) copy_bias<CopyMode::load>(problem_.inputs.bias, rows, keys);
    for (Index row = rows.start; row < rows.stop; ++row) {
      add_biases(row, keys);
      context_.apply_mask(p_[row], row, keys, get_negative_infinity<T>());
      softmax_stats_[row - rows.start] = exponentiate_row<T>(p_[row], keys);
    }
  }

  AXATTN_INLINE void add_biases(Index row, Range keys) {
    Vector* const scores = p_[row];
    if (problem_.inputs.bias.data) {
      for (Index j = keys.start; j < keys.stop; ++j) scores[j] += ds_[row][j];  // See copy_bias.
    }
    if (problem_.axis_count) get_decomposed_bias().add_to_scores(scores, row);
    if (problem_.table_row_offsets.data) {
      BiasTableLookup<Layout>{problem_}.add_to_scores(scores, row, context_.tables[kBiasTable]);
    } else if (const Table table = context_.tables[kBiasTable]) {
      const Index i = row * Layout::kPositionsPerRow;
      for (Index j = keys.start; j < keys.stop; ++j) {
        scores[j] += Layout::load_entry(table, j - i, 0);
      }
    }
  }

  // Computes out[row] = inverse_row_sum * sum_j p[row, j] * (v[j] + rel_v[j - i]).
  void compute_output(Matrix out, Range rows, Range keys, Matrix v, Table rel_v) const {
    zero_rows(out, rows);
    Gemm::gemm_pv(out, rows, keys, problem_.head_dim_v, p_, v, rel_v);
    for (Index row = rows.start; row < rows.stop; ++row) {
      scale_row(out[row], out[row], softmax_stats_[row - rows.start].inverse_row_sum,
                problem_.head_dim_v);
    }
  }

  // Writes the probabilities of `rows`, after dropout, to p_, and the score gradients to ds_.
  void compute_p_and_ds(Range rows, Range keys) {
    compute_probabilities(rows, keys);
    Gemm::gemm_qk(ds_, rows, keys, problem_.head_dim_v, out_, context_.v, {},
                  has_out_rel_ ? auxiliary_out_ : out_, context_.tables[kRelV]);
    for (Index row = rows.start; row < rows.stop; ++row) {
      const Vector grad_lse = has_lse_ ? *auxiliary_out_[row] : Vector{};
      dropout_.apply_to_row(ds_[row], row, keys);
      compute_softmax_grad<T>(p_[row], ds_[row], keys,
                              softmax_stats_[row - rows.start].inverse_row_sum, grad_lse);
      dropout_.apply_to_row(p_[row], row, keys);
      if (problem_.axis_count) get_decomposed_bias().compute_axis_bias_grad(ds_[row], row);
      context_.zero_score_padding(p_[row], keys);
      context_.zero_score_padding(ds_[row], keys);
    }
  }

  // Writes `rows` of dq, and returns their contribution to the gradient of the scale.
  Vector compute_dq_and_dscale(Matrix dq, Range rows, Range keys) {
    const Index head_dim = problem_.head_dim_qk;
    Vector dscale{};
    zero_rows(dq, rows);
    Gemm::gemm_pv(dq, rows, keys, head_dim, ds_, context_.k, {});
    for (Index row = rows.start; row < rows.stop; ++row) {
      for (Index channel = 0; problem_.grads.scale.data && channel < head_dim; ++channel) {
        dscale += dq[row][channel] * q_[row][channel];
      }
      scale_row(dq[row], dq[row], scale_, head_dim);
    }
    if (context_.tables[kRelQ]) {
      Gemm::gemm_pv(dq, rows, keys, head_dim, ds_, {}, context_.tables[kRelQ]);
    }
    if (problem_.axis_count) get_decomposed_bias().accumulate_dq(dq, rows);
    return dscale;
  }

  void accumulate_table_grads(const ExpandedTables<T>& grad_tables, Range panel) {
    auto get_grad = [&](int kind) {
      return grad_tables.get_table(problem_.grads, kind, context_.batch.get_head(0));
    };
    auto accumulate = [&](int kind, Index head_dim, Matrix ds_or_p, auto load_operand) {
      if (Table grad = get_grad(kind)) {
        Gemm::accumulate_table_grad(grad, context_.span, panel, head_dim, ds_or_p, load_operand);
      }
    };
    accumulate(kRelQ, problem_.head_dim_qk, ds_, context_.make_query_loader(q_));
    accumulate(kRelK, problem_.head_dim_qk, ds_, context_.make_key_loader(context_.k));
    accumulate(kRelV, problem_.head_dim_v, p_,
               context_.make_query_loader(has_out_rel_ ? auxiliary_out_ : out_));
    if (problem_.grads.decomposed_rel.data) {
      get_decomposed_bias().accumulate_table_grad(grad_tables.get_decomposed_rel(), panel, q_);
    }
    if (Table grad = get_grad(kBiasTable); grad && problem_.table_row_offsets.data) {
      const BiasTableLookup<Layout> lookup{problem_};
      for (Index row = panel.start; row < panel.stop; ++row) {
        lookup.accumulate_grad(grad, row, ds_[row]);
      }
    } else if (grad) {
      auto load_one = [](Index, Index, Index) AXATTN_LAMBDA { return splat<T>(1); };
      Gemm::template accumulate_table_grad<1>(grad, context_.span, panel, 1, ds_, load_one);
    }
  }

  // Binds the per-query buffers to `panel`, and fills q_ and scaled_q_.
  void load_queries(Range panel) {
    q_ = context_.get_buffer(plan_.q_offset, plan_.qk_pitch, panel);
    scaled_q_ = context_.get_buffer(plan_.scaled_q_offset, plan_.qk_pitch, panel);
    out_ = context_.get_buffer(plan_.out_offset, plan_.v_pitch, panel);
    auxiliary_out_ = context_.get_buffer(plan_.auxiliary_out_offset, plan_.v_pitch, panel);
    context_.template copy_queries<CopyMode::load>(problem_.inputs.q, panel, problem_.head_dim_qk,
                                                   q_);
    for (Index row = panel.start; row < panel.stop; ++row) {
      scale_row(scaled_q_[row], q_[row], scale_, problem_.head_dim_qk);
    }
  }

  void bind_score_buffers(Range rows) {
    p_ = context_.get_score_buffer(plan_.p_offset, rows);
    ds_ = context_.get_score_buffer(plan_.ds_offset, rows);
    axis_bias_ = context_.get_buffer(plan_.axis_bias_offset, plan_.axis_bias_pitch, rows);
  }

  // Stores the outputs in the forward pass, and loads their gradients in the backward pass.
  template <CopyMode kMode>
  void copy_outputs(const TensorRef& out, const TensorRef& auxiliary_out, Range panel) const {
    context_.template copy_queries<kMode>(out, panel, problem_.head_dim_v, out_);
    if (has_out_rel_) {
      context_.template copy_queries<kMode>(auxiliary_out, panel, problem_.head_dim_v,
                                            auxiliary_out_);
    }
    if (has_lse_) {
      context_.batch.template copy_tokens<NativeFormat<T>, kMode>(auxiliary_out, problem_.seqlen_q,
                                                                  panel, 1, auxiliary_out_);
      if (kMode == CopyMode::load) {
        zero_invalid_lanes(context_.query_validity, panel, 1, auxiliary_out_);
      }
    }
  }

  // Loads the dense bias into ds_, which is free at that point, or adds ds_ to the bias gradient.
  template <CopyMode kMode>
  void copy_bias(const TensorRef& tensor, Range rows, Range keys) const {
    const Range keys_in_bounds{keys.start, min(keys.stop, problem_.seqlen_k)};
    context_.batch.template copy_block<NativeFormat<T>, kMode>(tensor, problem_.seqlen_q, rows,
                                                               keys_in_bounds, ds_);
  }

  DecomposedRelBias<Layout> get_decomposed_bias() const {
    const Matrix coordinate_bias =
        context_.get_buffer(plan_.coordinate_bias_offset, problem_.max_axis_length + 1)
            .shift_origin(0, 1);
    return {problem_, context_.expanded_tables.get_decomposed_rel(), axis_bias_, coordinate_bias};
  }

  static AXATTN_INLINE void scale_row(Vector* dst, const Vector* src, Vector factor,
                                      Index head_dim) {
    for (Index channel = 0; channel < head_dim; ++channel) dst[channel] = src[channel] * factor;
  }

  const BatchContext<Layout>& context_;
  const Problem& problem_;
  const Plan& plan_;
  const bool has_out_rel_, has_lse_;
  const Dropout<Layout> dropout_;
  const Vector scale_;
  Matrix q_, scaled_q_;         // [panel rows, head_dim_qk]
  Matrix out_, auxiliary_out_;  // [panel rows, head_dim_v]; in the backward pass, their gradients
  // These hold the rows of one tile in the forward pass, and of one panel in the backward pass.
  Matrix axis_bias_;  // See DecomposedRelBias.
  Matrix p_, ds_;     // [rows, keys in the span]
  SoftmaxStats<T> softmax_stats_[kBlockM];
};

}  // namespace axattn::AXATTN_ISA
