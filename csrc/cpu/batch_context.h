// The state that the kernels share while a thread processes one sequence batch: its packed
// buffers in the thread's scratch memory, and its attention mask.
#pragma once

#include "expanded_tables.h"
#include "span.h"

namespace axattn::AXATTN_ISA {

// One task's accumulators for the results that are reduced over the sequences of several tasks.
template <class T>
struct PartialSums {
  ExpandedTables<T> grad_tables;
  T* grad_scale;  // [head_count]
  TensorRef grad_bias;
  double* score_stats;  // [head_count, kScoreStatCount]
};

// Calls function(block) for consecutive subranges of at most block_size elements.
template <class Function>
AXATTN_INLINE void for_each_block(Range range, Index block_size, Function function) {
  for (Index start = range.start; start < range.stop; start += block_size) {
    function(Range{start, min(start + block_size, range.stop)});
  }
}

template <class T>
void zero_rows(PackedMatrix<T> matrix, Range rows) {
  __builtin_memset(matrix[rows.start], 0, (rows.stop - rows.start) * matrix.pitch * sizeof(Vec<T>));
}

template <class Layout>
struct BatchContext {
  using T = typename Layout::T;
  using Vector = Vec<T>;

  // The thread must zero `scratch` before its first batch, which initializes the padding.
  BatchContext(const Problem& problem, const Plan& plan, const ExpandedTables<T>& expanded_tables,
               char* scratch, Index batch_index)
      : problem(problem),
        plan(plan),
        expanded_tables(expanded_tables),
        scratch(scratch),
        batch(problem, plan, batch_index),
        span{problem.seqlen_k, problem.span_left, problem.span_right},
        k(get_key_buffer(scratch + plan.k_offset, plan.qk_pitch)),
        v(get_key_buffer(scratch + plan.v_offset, plan.v_pitch)),
        query_validity(batch.compute_validity(problem.query_mask, problem.seqlen_q,
                                              get_buffer(plan.query_validity_offset, 1))),
        key_validity(batch.compute_validity(
            problem.key_mask, problem.seqlen_k,
            get_key_buffer(scratch + plan.key_validity_offset, 1))) {
    for (int kind = 0; kind < kTableCount; ++kind) {
      tables[kind] = expanded_tables.get_table(problem.inputs, kind, batch.get_head(0));
    }
  }

  // Returns a view of a scratch buffer that holds `rows`. It is indexed by the row in the whole
  // sequence, so row rows.start is at byte_offset.
  PackedMatrix<T> get_buffer(Index byte_offset, Index pitch, Range rows = {}) const {
    return PackedMatrix<T>{reinterpret_cast<Vector*>(scratch + byte_offset), pitch}.shift_origin(
        -rows.start);
  }

  // Returns a [rows, keys] view that is also indexed by the key in the whole sequence. The first
  // key in the span of `rows` follows kBlockN columns of padding.
  PackedMatrix<T> get_score_buffer(Index byte_offset, Range rows) const {
    return get_buffer(byte_offset, plan.score_pitch, rows)
        .shift_origin(0, kBlockN - span.get_key_range(rows).start);
  }

  // `dkdv` points to Plan::dkdv_bytes bytes, which hold dk followed by dv.
  PackedMatrix<T> get_dk(char* dkdv) const { return get_key_buffer(dkdv, plan.qk_pitch); }
  PackedMatrix<T> get_dv(char* dkdv) const {
    return get_key_buffer(dkdv + (plan.dv_offset - plan.dk_offset), plan.v_pitch);
  }

  // Packs or unpacks `rows` of a tensor with one entry per query, such as q, out or dq.
  template <CopyMode kMode>
  void copy_queries(const TensorRef& tensor, Range rows, Index head_dim,
                    PackedMatrix<T> packed) const {
    copy_valid_tokens<kMode>(tensor, query_validity, problem.seqlen_q, rows, head_dim, packed);
  }

  // Packs or unpacks all rows of a tensor with one entry per key, such as k, v or dk.
  template <CopyMode kMode>
  void copy_keys(const TensorRef& tensor, Index head_dim, PackedMatrix<T> packed) const {
    copy_valid_tokens<kMode>(tensor, key_validity, problem.seqlen_k, {0, plan.key_row_count},
                             head_dim, packed);
  }

  void store_dkdv(char* dkdv) const {
    const Operands& grads = problem.grads;
    if (grads.k.data) copy_keys<CopyMode::store>(grads.k, problem.head_dim_qk, get_dk(dkdv));
    if (grads.v.data) copy_keys<CopyMode::store>(grads.v, problem.head_dim_v, get_dv(dkdv));
  }

  // Returns tensor[head, column] for each lane's head.
  Vector gather_by_head(const TensorRef& tensor, Index column = 0) const {
    Vector values{};
    const T* const data = static_cast<const T*>(tensor.data) + column * tensor.position_stride;
    for (int lane = 0; lane < batch.get_active_lane_count(); ++lane) {
      values[lane] = data[batch.get_head(lane) * tensor.sequence_strides[kHead]];
    }
    return values;
  }

  // Writes fill_value to one row of scores wherever the query does not attend to the key.
  AXATTN_INLINE void apply_mask(Vector* scores, Index row, Range keys, Vector fill_value) const {
    auto fill_unless = [&](Range range, auto is_attended) AXATTN_LAMBDA {
      for (Index j = range.start; j < range.stop; ++j) {
        scores[j] = is_attended(j) ? scores[j] : fill_value;
      }
    };
    const Range unmasked_keys = span.get_unmasked_key_range(row);
    auto is_in_span = [&](Index j) AXATTN_LAMBDA { return span.get_lane_mask(row, j); };
    fill_unless({keys.start, min(unmasked_keys.start, keys.stop)}, is_in_span);
    fill_unless({max(unmasked_keys.stop, keys.start), keys.stop}, is_in_span);
    if (problem.window_indices.data && (key_validity.needs_mask || query_validity.needs_mask)) {
      // An invalid query gets region -1, which matches neither a valid nor an invalid key.
      const Vector query_regions =
          *query_validity.regions[row] == 0 ? splat<T>(-1) : *query_validity.regions[row];
      auto is_same_region = [&](Index j) AXATTN_LAMBDA {
        return Layout::load_key(key_validity.regions, j, 0) == query_regions;
      };
      return fill_unless(keys, is_same_region);
    }
    if (key_validity.needs_mask) {
      fill_unless(keys, [&](Index j) AXATTN_LAMBDA {
        return Layout::load_key(key_validity.regions, j, 0) != 0;
      });
    }
    if (query_validity.needs_mask) {
      fill_unless(keys, [&](Index) AXATTN_LAMBDA { return *query_validity.regions[row] != 0; });
    }
  }

  // Zeroes the columns on both sides of `keys` that accumulate_table_grad reads.
  static AXATTN_INLINE void zero_score_padding(Vector* scores, Range keys) {
    AXATTN_UNROLL for (int n = 1; n < kBlockN; ++n) {
      scores[keys.start - n] = scores[keys.stop + n - 1] = Vector{};
    }
  }

  // These return the argument `load_operand` of accumulate_table_grad.
  static auto make_query_loader(PackedMatrix<T> queries) {
    return [queries](Index row, Index, Index channel) AXATTN_LAMBDA {
      return queries[row][channel];
    };
  }
  static auto make_key_loader(PackedMatrix<T> keys) {
    return [keys](Index, Index j, Index channel) AXATTN_LAMBDA {
      return Layout::load_key(keys, j, channel);
    };
  }

  const Problem& problem;
  const Plan& plan;
  const ExpandedTables<T>& expanded_tables;
  char* const scratch;
  const SequenceBatch<Layout> batch;
  const Span<Layout> span;
  const PackedMatrix<T> k, v;  // [key_row_count, head_dim_qk] and [key_row_count, head_dim_v]
  const Validity<T> query_validity, key_validity;
  TableRef<T> tables[kTableCount];  // All sequences of the batch have the same tables.

 private:
  PackedMatrix<T> get_key_buffer(char* start, Index pitch) const {
    return PackedMatrix<T>{reinterpret_cast<Vector*>(start), pitch}.shift_origin(
        plan.key_padding_rows);
  }

  // Invalid positions load and store as zero, so that a NaN in masked data does not propagate.
  template <CopyMode kMode>
  void copy_valid_tokens(const TensorRef& tensor, const Validity<T>& validity, Index seqlen,
                         Range rows, Index head_dim, PackedMatrix<T> packed) const {
    if (kMode == CopyMode::store) zero_invalid_lanes(validity, rows, head_dim, packed);
    dispatch_format<T>(problem.dtype, [&](auto format) {
      batch.template copy_tokens<decltype(format), kMode>(tensor, seqlen, rows, head_dim, packed);
    });
    if (kMode == CopyMode::load) zero_invalid_lanes(validity, rows, head_dim, packed);
  }
};

}  // namespace axattn::AXATTN_ISA
