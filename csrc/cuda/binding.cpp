// Defines the Python module axattn._cuda.
#include "../binding.h"

#include <optional>

#include "launch.h"

namespace axattn::cuda {
namespace {

KernelSet get_kernels(DType dtype) {
  return dtype == DType::float32   ? float32::get_kernels()
         : dtype == DType::float16 ? float16::get_kernels()
                                   : bfloat16::get_kernels();
}

// Launches the forward pass, or the backward pass if the layout includes grad_out. Returns the
// names of the launched kernels.
std::vector<const char*> run_attention(const ProblemLayout& layout,
                                       const std::vector<std::uintptr_t>& data_pointers,
                                       const py::function& allocate, int device_index,
                                       std::uintptr_t stream) {
  const Problem problem = layout.bind_pointers(data_pointers);
  std::optional<Workspace> workspace;
  auto allocate_workspace = [&](Index byte_count) {
    const py::gil_scoped_acquire acquire;
    return workspace.emplace(allocate, byte_count).data;
  };
  std::vector<const char*> launched_kernels;
  const py::gil_scoped_release release;
  const LaunchContext context{device_index, reinterpret_cast<void*>(stream), allocate_workspace,
                              launched_kernels};
  get_kernels(problem.dtype).launch_attention(problem, context);
  return launched_kernels;
}

std::map<std::string, int> describe_kernels(int dtype, Index head_dim_qk, Index head_dim_v) {
  const KernelDescription description =
      get_kernels(DType(dtype)).describe_kernels(head_dim_qk, head_dim_v);
  return {{"max_head_dim_qk", description.max_head_dim_qk},
          {"max_head_dim_v", description.max_head_dim_v},
          {"max_block_size", description.max_block_size},
          {"shared_bytes", description.shared_bytes}};
}

}  // namespace
}  // namespace axattn::cuda

PYBIND11_MODULE(_cuda, module) {
  axattn::ProblemLayout::register_class(module);
  module.attr("runtime_version") = axattn::cuda::get_runtime_version();
  module.def("run_attention", &axattn::cuda::run_attention);
  module.def("describe_kernels", &axattn::cuda::describe_kernels);
  module.def("get_driver_version", &axattn::cuda::get_driver_version);
  module.def("get_shared_memory_limit", &axattn::cuda::get_shared_memory_limit);
}
