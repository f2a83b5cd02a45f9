// Defines the Python module axattn._cpu.
#include "../binding.h"

#include <sys/mman.h>

#include <optional>
#include <string>
#include <vector>

#include "plan.h"

namespace axattn {

namespace baseline { extern const Kernel kernel; }
namespace avx2 { extern const Kernel kernel; }
namespace avx512 { extern const Kernel kernel; }

namespace {

// Returns the kernel of each instruction set that this CPU supports, fastest first.
std::vector<std::pair<std::string, const Kernel*>> find_supported_kernels() {
  std::vector<std::pair<std::string, const Kernel*>> kernels;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      kernels.emplace_back("avx512", &avx512::kernel);
    }
    kernels.emplace_back("avx2", &avx2::kernel);
  }
#endif
  kernels.emplace_back("baseline", &baseline::kernel);
  return kernels;
}

const auto kSupportedKernels = find_supported_kernels();

const Kernel& get_kernel(const std::string& instruction_set) {
  for (const auto& [name, kernel] : kSupportedKernels) {
    if (name == instruction_set) return *kernel;
  }
  throw py::value_error("this CPU does not support instruction_set='" + instruction_set + "'");
}

// Runs the forward pass, or the backward pass if the layout includes grad_out. Without
// `vectorization`, the cost model selects one.
void run_attention(const ProblemLayout& layout, const std::vector<std::uintptr_t>& data_pointers,
                   const py::function& allocate, const std::string& instruction_set,
                   std::optional<int> vectorization, int thread_count) {
  const Problem problem = layout.bind_pointers(data_pointers);
  const Kernel& kernel = get_kernel(instruction_set);
  const VectorShape vector_shape =
      problem.dtype == DType::float64 ? kernel.float64_shape : kernel.float32_shape;
  const Plan plan =
      vectorization ? make_plan(problem, Vectorization(*vectorization), vector_shape, thread_count)
                    : select_plan(problem, vector_shape, thread_count);
  const Workspace workspace(allocate, plan.workspace_bytes);
  const py::gil_scoped_release release;
  kernel.run(problem, plan, workspace.data);
}

// Requests transparent huge pages for the aligned part of a buffer. The request is only a hint,
// so a failure of madvise is ignored.
void advise_huge_pages([[maybe_unused]] std::uintptr_t address,
                       [[maybe_unused]] std::uintptr_t byte_count) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t kHugePageBytes = 2 << 20;
  const std::uintptr_t start = (address + kHugePageBytes - 1) & -kHugePageBytes;
  const std::uintptr_t stop = (address + byte_count) & -kHugePageBytes;
  if (start < stop) madvise(reinterpret_cast<void*>(start), stop - start, MADV_HUGEPAGE);
#endif
}

}  // namespace
}  // namespace axattn

PYBIND11_MODULE(_cpu, module) {
  pybind11::list names;
  for (const auto& kernel : axattn::kSupportedKernels) names.append(kernel.first);
  module.attr("instruction_sets") = pybind11::tuple(names);
  axattn::ProblemLayout::register_class(module);
  module.def("run_attention", &axattn::run_attention);
  module.def("advise_huge_pages", &axattn::advise_huge_pages);
}
