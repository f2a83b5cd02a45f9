// Describes how one call is partitioned among SIMD lanes, threads and workspace memory.
// All instruction sets share this header, so it holds only plain data; see problem.h.
#pragma once

#include "../problem.h"

namespace axattn {

// Selects what the lanes of a SIMD vector hold; see vector_layout.h.
enum class Vectorization { across_sequences, across_queries };

// The column count of an accumulator tile. Keys, relative offsets and channels are processed in
// blocks of this size, and padded to a multiple of it.
constexpr int kBlockN = 4;

// Describes the vector registers of one instruction set, for one element type.
struct VectorShape {
  int lane_count;
  int block_m;  // An accumulator tile holds [block_m, kBlockN] vectors.
};

// A subset of the sequence dimensions, flattened so that dims[0] varies fastest.
struct DimGroup {
  int rank;
  int dims[kSequenceDimCount];
  Index size;  // the product of the dimensions' sizes
};

struct Plan {
  Vectorization vectorization;

  // A sequence batch holds the sequences that share SIMD vectors: consecutive indices of
  // vectorized_dims, at one index of the other two groups. Each index of bias_grad_dims has its
  // own slice of the bias gradient. Without that gradient, there is one slice.
  DimGroup bias_grad_dims;   // the dimensions over which the bias gradient is not reduced
  DimGroup vectorized_dims;  // the dimensions that the lanes of a vector may span
  DimGroup sequential_dims;  // the head dimension, if each head has its own tables
  Index batches_per_slice;

  // If there are too few sequence batches for the threads, each is split into ranges of queries.
  // A work item is one query split of one sequence batch.
  Index query_split_count;

  // A task is a fixed range of work items with its own partial sums, so that the result does not
  // depend on which thread runs it.
  int thread_count;
  Index task_count;
  Index tasks_per_slice;

  // A row holds one vector of queries, or of keys. A panel is a block of query rows that are
  // packed together, and consists of tiles of block_m rows.
  Index query_row_count, key_row_count, panel_row_count, block_m;
  Index qk_pitch, v_pitch, axis_bias_pitch, score_pitch;  // in vectors per row
  Index key_padding_rows;  // the number of zero rows before and after the keys

  // The expanded tables are one array, [table_head_count, table_channel_count, table_pitch], whose
  // last dimension is the relative offset in descending order; see expanded_tables.h.
  Index table_head_count, table_channel_count, table_pitch;
  Index table_first_channels[kTableCount];
  Index table_origin;                       // the index of relative offset 0
  Index table_span_left, table_span_right;  // The offsets -span_left to span_right are filled.
  // decomposed_rel precedes that array, in the layout of packed keys. table_numel includes it.
  Index decomposed_rel_numel, table_numel;

  // These are byte offsets in the workspace.
  Index tables_offset, table_partials_offset, scale_partials_offset;
  Index score_stat_partials_offset, bias_partials_offset, scratch_offset;
  Index workspace_bytes;

  // These are byte offsets in each thread's scratch buffer.
  Index q_offset, scaled_q_offset, out_offset, dq_offset;
  Index k_offset, v_offset, dk_offset, dv_offset;
  Index p_offset, ds_offset, query_validity_offset, key_validity_offset;
  Index scratch_bytes;
  Index auxiliary_out_offset, axis_bias_offset, coordinate_bias_offset;

  // With query splits, each work item accumulates dk and dv in the workspace instead of the scratch
  // buffer, in the same layout.
  Index dkdv_partials_offset, dkdv_bytes;
  Index bias_grad_numel;
};

Plan make_plan(const Problem& problem, Vectorization vectorization, VectorShape vector_shape,
               int thread_count);

// Returns the plan of the vectorization with the lower estimated time.
Plan select_plan(const Problem& problem, VectorShape vector_shape, int thread_count);

// kernel.cpp exports one of these for each instruction set.
struct Kernel {
  VectorShape float32_shape, float64_shape;
  void (*run)(const Problem&, const Plan&, char* workspace);
};

}  // namespace axattn
