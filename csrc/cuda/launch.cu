// Launches the kernels. This file is compiled once per dtype, into the namespace AXATTN_DTYPE.
#include "backward.cuh"
#include "launch.h"
#include "plan.h"
#include "reduce.cuh"

namespace axattn::cuda {
namespace float16 { using T = Float16; }
namespace bfloat16 { using T = BFloat16; }
namespace float32 { using T = float; }
}  // namespace axattn::cuda

namespace axattn::cuda::AXATTN_DTYPE {
namespace {

// Makes a GPU the current device, and restores the previous one on destruction.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device_index) : device_index_(device_index) {
    check_status(cudaGetDevice(&previous_index_), "get the current GPU");
    if (previous_index_ != device_index_) {
      check_status(cudaSetDevice(device_index_), "select the tensors' GPU");
    }
  }
  ~DeviceGuard() {
    if (previous_index_ != device_index_) cudaSetDevice(previous_index_);
  }

 private:
  int device_index_, previous_index_ = 0;
};

struct KernelLauncher {
  KernelLauncher(const char* name, void (*kernel)(KernelParams), int thread_count, int shared_bytes)
      : name(name), kernel(kernel), thread_count(thread_count), shared_bytes(shared_bytes) {
    check_status(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "load a CUDA kernel");
  }

  int get_resident_block_count(const LaunchContext& context) const {
    int blocks_per_sm = 0;
    check_status(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks_per_sm, kernel, thread_count,
                                                               shared_bytes),
                 "query the occupancy of a CUDA kernel");
    return blocks_per_sm * get_sm_count(context.device_index);
  }

  void launch(const LaunchContext& context, Index grid_x, KernelParams params,
              int grid_y = 1) const {
    void* arguments[] = {&params};
    check_status(cudaLaunchKernel(kernel, dim3(unsigned(grid_x), grid_y), dim3(thread_count),
                                  arguments, shared_bytes, cudaStream_t(context.stream)),
                 "launch a CUDA kernel");
    context.launched_kernels.push_back(name);
  }

  const char* const name;
  void (*const kernel)(KernelParams);
  const int thread_count, shared_bytes;
};

template <class Traits>
void launch_forward(const KernelParams& params, const LaunchContext& context) {
  const auto kernel =
      params.has_out_rel ? attention_fwd_kernel<Traits, true> : attention_fwd_kernel<Traits, false>;
  KernelLauncher("attention_fwd_kernel", kernel, kThreadsPerBlock, sizeof(ForwardStorage<Traits>))
      .launch(context, Index(params.group_count) * params.table_head_count * params.tile_count,
              params);
}

// Returns the element count of the largest required gradient of the tables and the scale, or 0.
Index get_max_parameter_grad_numel(const KernelParams& params) {
  Index max_numel = params.grad_scale.data ? params.head_count : 0;
  for (int kind = 0; kind < kRelTableCount; ++kind) {
    const Index numel = Index(params.table_head_count) * (2 * params.table_radii[kind] + 1) *
                        params.tables[kind].channel_count;
    if (params.grad_tables[kind].data) max_numel = std::max(max_numel, numel);
  }
  return max_numel;
}

template <class Traits>
void launch_backward(KernelParams params, const LaunchContext& context) {
  const KernelLauncher launcher("attention_bwd_kernel", attention_bwd_kernel<Traits>,
                                kThreadsPerBlock, sizeof(BackwardStorage<Traits>));
  GradWorkspace& workspace = params.workspace =
      make_grad_workspace<Traits>(params, launcher.get_resident_block_count(context));
  const Index block_count = Index(workspace.split_count) * params.table_head_count;
  const Index max_grad_numel = get_max_parameter_grad_numel(params);
  const Index workspace_numel = max_grad_numel ? block_count * workspace.partial_numel : 0;
  const Index dq_accum_numel = params.tile_count > 1
                                   ? block_count * params.tile_count * kThreadsPerBlock *
                                         kChannelsPerChunk * Traits::kQkChunks
                                   : 0;
  workspace.data = reinterpret_cast<float*>(
      context.allocate((workspace_numel + dq_accum_numel) * sizeof(float)));
  params.dq_accum = workspace.data + workspace_numel;
  if (!max_grad_numel) {
    return launcher.launch(context, params.table_head_count, params, workspace.split_count);
  }

  check_status(cudaMemsetAsync(workspace.data, 0, workspace_numel * sizeof(float),
                               cudaStream_t(context.stream)),
               "zero the gradient workspace");
  launcher.launch(context, params.table_head_count, params, workspace.split_count);
  if (workspace.split_count > 1) {
    KernelLauncher("reduce_splits_kernel", reduce_splits_kernel, kReduceThreads,
                   kReduceThreads * sizeof(float))
        .launch(context, ceil_div(params.table_head_count * workspace.partial_numel, 32), params);
  }
  KernelLauncher("reduce_parameter_grads_kernel", reduce_parameter_grads_kernel<Traits>,
                 kReduceThreads, 0)
      .launch(context, ceil_div(max_grad_numel, kReduceThreads), params);
}

// Calls function(traits) with the smallest instantiation that supports the head dimensions.
template <class Function>
auto dispatch_head_dims(Index head_dim_qk, Index head_dim_v, Function function) {
  if (head_dim_qk <= 8 && head_dim_v <= 8) return function(KernelTraits<T, 8, 8>{});
  if (head_dim_qk <= 8 && head_dim_v <= 16) return function(KernelTraits<T, 8, 16>{});
  if (head_dim_v <= 16) return function(KernelTraits<T, 16, 16>{});
  // float32 supports only head_dim_v <= 16.
  return function(KernelTraits<T, 16, sizeof(T) == 2 ? 32 : 16>{});
}

void launch_attention(const Problem& problem, const LaunchContext& context) {
  const DeviceGuard guard(context.device_index);
  dispatch_head_dims(problem.head_dim_qk, problem.head_dim_v, [&](auto traits) {
    using Traits = decltype(traits);
    const KernelParams params = make_params<Traits>(problem);
    problem.is_backward ? launch_backward<Traits>(params, context)
                        : launch_forward<Traits>(params, context);
  });
}

KernelDescription describe_kernels(Index head_dim_qk, Index head_dim_v) {
  return dispatch_head_dims(head_dim_qk, head_dim_v, [](auto traits) {
    using Traits = decltype(traits);
    return KernelDescription{Traits::kQkChunks * kChannelsPerChunk,
                             Traits::kVChunks * kChannelsPerChunk, kTileSize,
                             int(sizeof(BackwardStorage<Traits>))};
  });
}

}  // namespace

KernelSet get_kernels() { return {launch_attention, describe_kernels}; }

}  // namespace axattn::cuda::AXATTN_DTYPE
