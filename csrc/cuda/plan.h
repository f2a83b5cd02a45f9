// Host code that converts a Problem to KernelParams and sizes the gradient workspace.
#pragma once

#include <algorithm>
#include <limits>

#include "params.h"

namespace axattn::cuda {

inline Index ceil_div(Index value, Index divisor) { return (value + divisor - 1) / divisor; }

// Selects the widest vector access that the address, the strides and channel_count are aligned to.
template <class T>
GlobalTensor make_global_tensor(const TensorRef& tensor, Index channel_count) {
  Index alignment_bits =
      channel_count | Index(std::uintptr_t(tensor.data) / sizeof(T)) | tensor.position_stride;
  for (Index stride : tensor.sequence_strides) alignment_bits |= stride;
  constexpr int kHalfChunk = kChannelsPerChunk / 2;
  const int vector_width = tensor.channel_stride != 1 || alignment_bits % kHalfChunk ? 1
                           : alignment_bits % kChannelsPerChunk ? kHalfChunk
                                                                : kChannelsPerChunk;
  return {tensor, tensor.data ? int(channel_count) : 0, vector_width};
}

template <class T>
void set_tensors(const Problem& problem, KernelParams& params) {
  GlobalTensor* const tensors = params.tensors;
  tensors[kQ] = make_global_tensor<T>(problem.inputs.q, problem.head_dim_qk);
  tensors[kGradQ] = make_global_tensor<T>(problem.grads.q, problem.head_dim_qk);
  tensors[kK] = make_global_tensor<T>(problem.inputs.k, problem.head_dim_qk);
  tensors[kGradK] = make_global_tensor<T>(problem.grads.k, problem.head_dim_qk);
  tensors[kV] = make_global_tensor<T>(problem.inputs.v, problem.head_dim_v);
  tensors[kGradV] = make_global_tensor<T>(problem.grads.v, problem.head_dim_v);
  tensors[kOut] = make_global_tensor<T>(problem.out, problem.head_dim_v);
  tensors[kGradOut] = make_global_tensor<T>(problem.grad_out, problem.head_dim_v);
  tensors[kOutRel] = make_global_tensor<T>(problem.auxiliary_out, problem.head_dim_v);
  tensors[kGradOutRel] = make_global_tensor<T>(problem.grad_auxiliary_out, problem.head_dim_v);
  tensors[kQueryMask] = make_global_tensor<bool>(problem.query_mask, 1);
  tensors[kKeyMask] = make_global_tensor<bool>(problem.key_mask, 1);
  tensors[kScale] = make_global_tensor<float>(problem.inputs.scale, 1);
  tensors[kHeadIndex].sequence_strides[kHead] = 1;

  // softmax_stats is a contiguous array of SoftmaxStats, [batch, outer, inner, head, seqlen_q].
  tensors[kSoftmaxStats].data = problem.softmax_stats.data;
  Index stride = problem.seqlen_q;
  tensors[kSoftmaxStats].position_stride = 1;
  for (int dim = kSequenceDimCount - 1; dim >= 0; --dim) {
    tensors[kSoftmaxStats].sequence_strides[dim] = stride;
    stride *= problem.dim_sizes[dim];
  }

  for (int kind = 0; kind < kRelTableCount; ++kind) {
    params.tables[kind] = make_global_tensor<float>(
        problem.inputs.tables[kind], kind == kRelV ? problem.head_dim_v : problem.head_dim_qk);
    params.table_radii[kind] = int(problem.table_radii[kind]);
    params.grad_tables[kind] = problem.grads.tables[kind];
  }
  params.grad_scale = problem.grads.scale;
}

// Permutes the sequence dimensions so that consecutive sequences are adjacent in memory.
inline void sort_sequence_dims(const Problem& problem, KernelParams& params) {
  auto get_sort_key = [&](int dim) {
    constexpr Index kLast = std::numeric_limits<Index>::max();
    if (dim == kHead && params.table_head_count > 1) return kLast;
    return problem.dim_sizes[dim] == 1 ? kLast - 1 : problem.inputs.v.sequence_strides[dim];
  };
  int dim_order[kSequenceDimCount] = {kHead, kInner, kOuter, kBatch};
  std::stable_sort(dim_order, dim_order + kSequenceDimCount,
                   [&](int left, int right) { return get_sort_key(left) < get_sort_key(right); });
  params.is_sequence_minor = get_sort_key(dim_order[0]) < problem.inputs.v.position_stride;
  for (GlobalTensor& tensor : params.tensors) {
    const TensorRef original = tensor;
    for (int dim = 0; dim < kSequenceDimCount; ++dim) {
      tensor.sequence_strides[dim] = original.sequence_strides[dim_order[dim]];
    }
  }
  for (int dim = 0; dim < kSequenceDimCount; ++dim) {
    params.dim_sizes[dim] = unsigned(problem.dim_sizes[dim_order[dim]]);
  }
}

template <class Traits>
KernelParams make_params(const Problem& problem) {
  const Index total_sequence_count = problem.dim_sizes[kBatch] * problem.dim_sizes[kOuter] *
                                     problem.dim_sizes[kInner] * problem.dim_sizes[kHead];
  KernelParams params{};
  params.head_count = int(problem.dim_sizes[kHead]);
  params.table_head_count = has_per_head_tables(problem) ? params.head_count : 1;
  params.sequence_count = unsigned(total_sequence_count / params.table_head_count);
  params.group_count = unsigned(ceil_div(params.sequence_count, kSequencesPerBlock));
  params.seqlen = int(problem.seqlen_q);
  params.span_left = int(problem.span_left);
  params.span_right = int(problem.span_right);
  params.tile_count = int(ceil_div(problem.seqlen_q, kTileSize));
  params.scale = float(problem.scale);
  params.has_out_rel = problem.output_mode == OutputMode::separate_rel_v;
  set_tensors<typename Traits::T>(problem, params);
  sort_sequence_dims(problem, params);
  return params;
}

// Sizes the workspace for a GPU that runs resident_block_count blocks concurrently. The caller
// allocates `data`.
template <class Traits>
GradWorkspace make_grad_workspace(const KernelParams& params, int resident_block_count) {
  GradWorkspace workspace{};
  const Index max_split_count = std::max(1, resident_block_count / params.table_head_count);
  const Index groups_per_split = ceil_div(params.group_count, max_split_count);
  workspace.split_count = int(ceil_div(params.group_count, groups_per_split));
  workspace.table_origin = int(ceil_div(params.span_left, kTileSize) + 1) * kTileSize - 1;
  workspace.offset_count =
      workspace.table_origin + 1 + int(ceil_div(params.span_right, kTileSize) + 1) * kTileSize;
  workspace.scale_start = Index(Traits::kTableChunks) * workspace.offset_count * kChannelsPerChunk;
  workspace.partial_numel = workspace.scale_start + kSequencesPerBlock * params.head_count;
  return workspace;
}

}  // namespace axattn::cuda
