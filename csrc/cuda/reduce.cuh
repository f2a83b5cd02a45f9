// The kernels that reduce the partial sums in GradWorkspace to the gradients of the tables and the
// scale. Every sum has a fixed order, so the results are deterministic.
#pragma once

#include "shared_storage.cuh"

namespace axattn::cuda {

constexpr int kReduceWarps = 8, kReduceThreads = 32 * kReduceWarps;

// Sums the workspace over its splits, into split 0. A block handles 32 elements, and each of its
// warps sums every kReduceWarps-th split.
static __global__ void __launch_bounds__(kReduceThreads)
    reduce_splits_kernel(const __grid_constant__ KernelParams params) {
  // [kReduceWarps, 32]
  auto* const warp_sums = reinterpret_cast<float*>(ptx::get_shared_memory());
  const Index split_numel = params.table_head_count * params.workspace.partial_numel;
  const Index index = Index(blockIdx.x) * 32 + get_lane();
  const int warp = get_warp();
  float sum = 0;
  for (int split = warp; index < split_numel && split < params.workspace.split_count;
       split += kReduceWarps) {
    sum += params.workspace.data[split * split_numel + index];
  }
  warp_sums[threadIdx.x] = sum;
  __syncthreads();
  if (warp > 0 || index >= split_numel) return;
  for (int other_warp = 1; other_warp < kReduceWarps; ++other_warp) {
    sum += warp_sums[32 * other_warp + get_lane()];
  }
  params.workspace.data[index] = sum;
}

// Sums get_term(partial) over the partial sums in split 0 of the table heads [start, stop).
template <class Function>
AXATTN_DEVICE float sum_over_table_heads(const KernelParams& params, int start, int stop,
                                         Function get_term) {
  float sum = 0;
  for (int head = start; head < stop; ++head) {
    sum += get_term(params.workspace.data + head * params.workspace.partial_numel);
  }
  return sum;
}

// Computes element `index` of a table's gradient, [heads, rows, channels]. Offsets are clamped to
// the radius, so the first and the last row also sum all the offsets beyond them.
template <class Traits>
AXATTN_DEVICE void reduce_table_grad(const KernelParams& params, int kind, Index index) {
  const TensorRef& grad = params.grad_tables[kind];
  const GradWorkspace& workspace = params.workspace;
  const int radius = params.table_radii[kind], channel_count = params.tables[kind].channel_count;
  const int row_count = 2 * radius + 1;
  const bool is_shared_by_heads = grad.sequence_strides[kHead] == 0;
  if (!grad.data ||
      index >= Index(is_shared_by_heads ? 1 : params.head_count) * row_count * channel_count) {
    return;
  }
  const int channel = index % channel_count, row = index / channel_count % row_count;
  const int head = index / channel_count / row_count;
  const int min_offset = row == 0 ? -params.span_left : max(row - radius, -params.span_left);
  const int max_offset =
      row == row_count - 1 ? params.span_right : min(row - radius, params.span_right);
  static_cast<float*>(grad.data)[head * grad.sequence_strides[kHead] + row * grad.position_stride +
                                 channel * grad.channel_stride] =
      sum_over_table_heads(
          params, head, is_shared_by_heads ? params.table_head_count : head + 1,
          [&](const float* partial) {
            const Index chunk = kind * Traits::kQkChunks + channel / kChannelsPerChunk;
            const float* origin =
                partial +
                (chunk * workspace.offset_count + workspace.table_origin) * kChannelsPerChunk +
                channel % kChannelsPerChunk;
            float sum = 0;
            for (Index offset = min_offset; offset <= max_offset; ++offset) {
              sum += origin[offset * kChannelsPerChunk];
            }
            return sum;
          });
}

// Writes the gradients of the tables and the scale. A thread computes one element of each.
template <class Traits>
__global__ void __launch_bounds__(kReduceThreads)
    reduce_parameter_grads_kernel(const __grid_constant__ KernelParams params) {
  const Index index = Index(blockIdx.x) * kReduceThreads + threadIdx.x;
  for (int kind = 0; kind < kRelTableCount; ++kind) reduce_table_grad<Traits>(params, kind, index);
  if (!params.grad_scale.data || index >= params.head_count) return;
  static_cast<float*>(params.grad_scale.data)[index] =
      sum_over_table_heads(params, 0, params.table_head_count, [&](const float* partial) {
        float sum = 0;
        for (int sequence = 0; sequence < kSequencesPerBlock; ++sequence) {
          sum += partial[params.workspace.scale_start + sequence * params.head_count + index];
        }
        return sum;
      });
}

}  // namespace axattn::cuda
