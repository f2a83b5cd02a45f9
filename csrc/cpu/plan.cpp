// Builds the Plan of a call, and selects its vectorization with a cost model.
#include "plan.h"

#include <algorithm>
#include <initializer_list>
#include <numeric>

namespace axattn {
namespace {

constexpr Index kCacheLineBytes = 64;
constexpr Index kMaxCachedKvBytes = 400 << 10;  // This much k and v fits in L2 with dk and dv.
constexpr Index kTasksPerThread = 8;
constexpr double kMinFmasPerThread = 1e5;  // Less work does not amortize a thread's wake-up.

Index ceil_div(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
Index round_up(Index value, Index multiple) { return ceil_div(value, multiple) * multiple; }

Index get_accumulator_bytes(const Problem& problem) {
  return problem.dtype == DType::float64 ? 8 : 4;
}

bool has_relative(const Problem& problem) {
  return problem.inputs.tables[kRelQ].data || problem.inputs.tables[kRelK].data ||
         problem.inputs.tables[kRelV].data;
}

// An odd pitch distributes consecutive rows over all cache sets.
Index get_padded_pitch(Index vector_count) { return round_up(vector_count, kBlockN) + 1; }

// Returns the maximum number of keys that `query_count` consecutive queries attend to.
Index get_max_key_count(const Problem& problem, Index query_count) {
  return std::min(problem.seqlen_k, query_count + problem.span_left + problem.span_right);
}

// Assigns each sequence dimension to one of the plan's three groups.
void group_sequence_dims(const Problem& problem, Plan& plan) {
  int dim_order[kSequenceDimCount] = {kHead, kInner, kOuter, kBatch};
  std::stable_sort(dim_order, dim_order + kSequenceDimCount, [&](int left, int right) {
    return problem.inputs.v.sequence_strides[left] < problem.inputs.v.sequence_strides[right];
  });
  plan.bias_grad_dims.size = plan.vectorized_dims.size = plan.sequential_dims.size = 1;
  auto append_dim = [&](DimGroup& group, int dim) {
    group.dims[group.rank++] = dim;
    group.size *= problem.dim_sizes[dim];
  };
  for (int dim : {kHead, kBatch}) {  // This is the memory order of the bias gradient's slices.
    if (problem.grads.bias.sequence_strides[dim] != 0) append_dim(plan.bias_grad_dims, dim);
  }
  for (int dim : dim_order) {
    if (problem.dim_sizes[dim] == 1 || problem.grads.bias.sequence_strides[dim] != 0) continue;
    append_dim(
        dim == kHead && has_per_head_tables(problem) ? plan.sequential_dims : plan.vectorized_dims,
        dim);
  }
}

// Returns the split count that balances the threads' load. More splits would cost time and memory,
// because each one packs all keys and has its own dk and dv.
Index get_query_split_count(const Problem& problem, const Plan& plan, Index thread_count) {
  if (problem.grads.bias.data || get_max_key_count(problem, 1) < problem.seqlen_k) return 1;
  const Index batch_count = plan.batches_per_slice;
  return std::min({thread_count / std::gcd(thread_count, batch_count),
                   ceil_div(4 * thread_count, batch_count), ceil_div(plan.query_row_count, 4)});
}

void partition_tasks(const Problem& problem, Index sequences_per_batch, int max_thread_count,
                     Plan& plan) {
  plan.batches_per_slice =
      ceil_div(plan.vectorized_dims.size, sequences_per_batch) * plan.sequential_dims.size;
  const double fma_count =
      double(plan.bias_grad_dims.size * plan.vectorized_dims.size * plan.sequential_dims.size) *
      double(problem.seqlen_q) * double(get_max_key_count(problem, 1)) *
      double(problem.head_dim_qk + problem.head_dim_v + 16);
  const Index thread_count =
      Index(std::clamp(fma_count / kMinFmasPerThread, 1.0, double(max_thread_count)));
  const Index target_task_count = thread_count == 1 ? 1 : thread_count * kTasksPerThread;
  plan.query_split_count = get_query_split_count(problem, plan, thread_count);
  plan.tasks_per_slice = std::min(plan.batches_per_slice * plan.query_split_count,
                                  ceil_div(target_task_count, plan.bias_grad_dims.size));
  plan.task_count = std::min(plan.bias_grad_dims.size, target_task_count) * plan.tasks_per_slice;
  plan.thread_count = int(std::min(thread_count, plan.task_count));
}

void set_panel_sizes(const Problem& problem, Index positions_per_row, VectorShape vector_shape,
                     Plan& plan) {
  plan.query_row_count = ceil_div(problem.seqlen_q, positions_per_row);
  plan.key_row_count = ceil_div(problem.seqlen_k, positions_per_row);
  plan.key_padding_rows = ceil_div(kBlockN, positions_per_row);
  plan.qk_pitch = get_padded_pitch(problem.head_dim_qk);
  plan.v_pitch = get_padded_pitch(problem.head_dim_v);
  plan.axis_bias_pitch =
      problem.axis_count ? get_padded_pitch(2 * problem.axis_count * problem.max_axis_length) : 0;
  const Index max_panel_rows = plan.vectorization == Vectorization::across_sequences ? 32 : 16;
  const Index panel_count = ceil_div(plan.query_row_count, max_panel_rows);
  // Relative tables round block_m down to an even number, which frees registers for their entries.
  plan.block_m = has_relative(problem) ? vector_shape.block_m / 2 * 2 : vector_shape.block_m;
  plan.panel_row_count = round_up(ceil_div(plan.query_row_count, panel_count), plan.block_m);
  // A row of scores has three extra blocks: one to align its first key, and zeros on each side.
  plan.score_pitch = get_padded_pitch(
      get_max_key_count(problem, plan.panel_row_count * positions_per_row) + 3 * kBlockN);
}

void set_table_sizes(const Problem& problem, Index positions_per_row, VectorShape vector_shape,
                     Plan& plan) {
  const Index channel_counts[kTableCount] = {problem.head_dim_qk, problem.head_dim_qk,
                                             problem.head_dim_v, 1};
  for (int kind = 0; kind < kTableCount; ++kind) {
    plan.table_first_channels[kind] = plan.table_channel_count;
    if (problem.inputs.tables[kind].data) {
      plan.table_channel_count += kind == kBiasTable ? 1 : round_up(channel_counts[kind], kBlockN);
    }
  }
  // A tile can read this many offsets beyond each end of the span.
  const Index padding = positions_per_row * vector_shape.block_m + kBlockN;
  plan.table_head_count = has_per_head_tables(problem) ? problem.dim_sizes[kHead] : 1;
  plan.table_span_left =
      problem.table_row_offsets.data ? problem.table_radii[kBiasTable] : problem.span_left;
  plan.table_span_right =
      problem.table_row_offsets.data ? problem.table_radii[kBiasTable] : problem.span_right;
  plan.table_origin = plan.table_span_right + padding;
  plan.table_pitch = (plan.table_origin + plan.table_span_left + padding) | 1;
  plan.decomposed_rel_numel =
      round_up(plan.axis_bias_pitch, vector_shape.lane_count) * plan.qk_pitch;
  const Index entry_count = plan.table_head_count * plan.table_channel_count * plan.table_pitch;
  plan.table_numel = plan.decomposed_rel_numel + round_up(entry_count, vector_shape.lane_count);
}

// A bump allocator of byte offsets, which it aligns to cache lines.
struct Arena {
  Index used_bytes = 0;
  Index allocate(Index byte_count) {
    const Index offset = used_bytes;
    used_bytes += round_up(byte_count, kCacheLineBytes);
    return offset;
  }
};

void set_scratch_offsets(const Problem& problem, VectorShape vector_shape, Plan& plan) {
  Arena arena;
  auto allocate_rows = [&](Index row_count, Index pitch) {
    return arena.allocate(row_count * pitch * vector_shape.lane_count *
                          get_accumulator_bytes(problem));
  };
  auto allocate_key_rows = [&](Index pitch) {
    return allocate_rows(plan.key_row_count + 2 * plan.key_padding_rows, pitch);
  };
  const Index score_row_count = problem.is_backward ? plan.panel_row_count : vector_shape.block_m;
  plan.k_offset = allocate_key_rows(plan.qk_pitch);
  plan.v_offset = allocate_key_rows(plan.v_pitch);
  plan.q_offset = allocate_rows(plan.panel_row_count, plan.qk_pitch);
  plan.scaled_q_offset = allocate_rows(plan.panel_row_count, plan.qk_pitch);
  plan.out_offset = allocate_rows(plan.panel_row_count, plan.v_pitch);
  plan.auxiliary_out_offset = allocate_rows(
      problem.output_mode == OutputMode::default_output ? 0 : plan.panel_row_count, plan.v_pitch);
  plan.p_offset = allocate_rows(score_row_count, plan.score_pitch);
  plan.ds_offset = allocate_rows(score_row_count, plan.score_pitch);
  plan.axis_bias_offset = allocate_rows(score_row_count, plan.axis_bias_pitch);
  plan.coordinate_bias_offset = allocate_rows(problem.axis_count, problem.max_axis_length + 1);
  plan.query_validity_offset = allocate_rows(plan.query_row_count, 1);
  plan.key_validity_offset = allocate_key_rows(1);
  if (problem.is_backward) {
    plan.dq_offset = allocate_rows(plan.panel_row_count, plan.qk_pitch);
    // dk and dv come last, so that a thread's initial memset can skip them. Each work item zeroes
    // them itself.
    plan.dk_offset = allocate_key_rows(plan.qk_pitch);
    plan.dv_offset = allocate_key_rows(plan.v_pitch);
    plan.dkdv_bytes = arena.used_bytes - plan.dk_offset;
  }
  plan.scratch_bytes = arena.used_bytes;
}

Index get_bias_grad_numel(const Problem& problem) {
  const TensorRef& grad_bias = problem.grads.bias;
  if (!grad_bias.data) return 0;
  return 1 + (problem.dim_sizes[kBatch] - 1) * grad_bias.sequence_strides[kBatch] +
         (problem.dim_sizes[kHead] - 1) * grad_bias.sequence_strides[kHead] +
         (problem.seqlen_q - 1) * grad_bias.position_stride +
         (problem.seqlen_k - 1) * grad_bias.channel_stride;
}

void set_workspace_offsets(const Problem& problem, Plan& plan) {
  Arena arena;
  auto allocate_elements = [&](Index numel) {
    return arena.allocate(numel * get_accumulator_bytes(problem));
  };
  const Index partial_count = problem.is_backward ? plan.task_count : 0;
  plan.bias_grad_numel = get_bias_grad_numel(problem);
  plan.tables_offset = allocate_elements(plan.table_numel);
  plan.table_partials_offset = allocate_elements(partial_count * plan.table_numel);
  plan.scale_partials_offset = allocate_elements(partial_count * problem.dim_sizes[kHead]);
  plan.score_stat_partials_offset =
      arena.allocate(plan.task_count * problem.dim_sizes[kHead] * kScoreStatCount * sizeof(double));
  plan.bias_partials_offset = allocate_elements((plan.tasks_per_slice - 1) * plan.bias_grad_numel);
  const Index dkdv_partial_count =
      plan.query_split_count > 1 ? plan.query_split_count * plan.batches_per_slice : 0;
  plan.dkdv_partials_offset = arena.allocate(dkdv_partial_count * plan.dkdv_bytes);
  plan.scratch_offset = arena.allocate(plan.thread_count * plan.scratch_bytes);
  plan.workspace_bytes = arena.used_bytes;
}

// Estimates the time of the busiest thread, in units of one vector of scores. The constants are
// rounded from timings of both vectorizations on 500 random shapes, on Zen 5.
double estimate_time(const Problem& problem, const Plan& plan, int lane_count) {
  const Index items_per_thread =
      ceil_div(plan.bias_grad_dims.size * plan.batches_per_slice * plan.query_split_count,
               plan.thread_count);
  const double row_count =
      double(items_per_thread) * double(ceil_div(plan.query_row_count, plan.query_split_count));
  if (plan.vectorization == Vectorization::across_sequences) {
    const Index kv_bytes = get_max_key_count(problem, 1) *
                           (problem.head_dim_qk + problem.head_dim_v) * lane_count *
                           get_accumulator_bytes(problem);
    const bool exceeds_cache = kv_bytes > kMaxCachedKvBytes;
    return row_count * double(get_max_key_count(problem, 1) + 8) * (exceeds_cache ? 1.35 : 1);
  }
  // Table loads cross cache lines, and a tensor without a unit stride needs scalar loads.
  const bool needs_scalar_loads =
      problem.inputs.v.channel_stride != 1 && problem.inputs.v.position_stride != 1;
  return row_count *
         double(get_max_key_count(problem, lane_count) + (needs_scalar_loads ? 80 : 20)) *
         (has_relative(problem) ? 2 : 1);
}

}  // namespace

Plan select_plan(const Problem& problem, VectorShape vector_shape, int thread_count) {
  const Plan across_sequences =
      make_plan(problem, Vectorization::across_sequences, vector_shape, thread_count);
  const Plan across_queries =
      make_plan(problem, Vectorization::across_queries, vector_shape, thread_count);
  auto get_time = [&](const Plan& plan) {
    return estimate_time(problem, plan, vector_shape.lane_count);
  };
  return get_time(across_sequences) <= get_time(across_queries) ? across_sequences : across_queries;
}

Plan make_plan(const Problem& problem, Vectorization vectorization, VectorShape vector_shape,
               int thread_count) {
  const Index positions_per_row =
      vectorization == Vectorization::across_sequences ? 1 : vector_shape.lane_count;
  Plan plan{};
  plan.vectorization = vectorization;
  group_sequence_dims(problem, plan);
  set_panel_sizes(problem, positions_per_row, vector_shape, plan);
  partition_tasks(problem, vector_shape.lane_count / positions_per_row, thread_count, plan);
  set_table_sizes(problem, positions_per_row, vector_shape, plan);
  set_scratch_offsets(problem, vector_shape, plan);
  set_workspace_offsets(problem, plan);
  return plan;
}

}  // namespace axattn
