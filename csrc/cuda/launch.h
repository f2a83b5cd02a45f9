// The host functions that binding.cpp calls. Each throws std::runtime_error on a CUDA error.
#pragma once

#include <functional>
#include <vector>

#include "../problem.h"

namespace axattn::cuda {

struct LaunchContext {
  int device_index;
  void* stream;
  // This is called at most once, and returns device memory that is usable on `stream`.
  std::function<char*(Index byte_count)> allocate;
  std::vector<const char*>& launched_kernels;  // Each launch appends its kernel's name.
};

// Describes the template instantiation that runs a pair of head dimensions.
struct KernelDescription {
  int max_head_dim_qk, max_head_dim_v, max_block_size;
  int shared_bytes;  // This is for the backward kernel, which needs more than the forward kernel.
};

// The kernels of one dtype. They require head_dim_qk <= 16 and head_dim_v <= 32, and support
// neither bias_table nor bias; axattn/backends/cuda.py checks these and their other limits.
struct KernelSet {
  void (*launch_attention)(const Problem&, const LaunchContext&);
  KernelDescription (*describe_kernels)(Index head_dim_qk, Index head_dim_v);
};

namespace float16 { KernelSet get_kernels(); }
namespace bfloat16 { KernelSet get_kernels(); }
namespace float32 { KernelSet get_kernels(); }

// These do not depend on the dtype. device.cu defines them.
void check_status(int status, const char* operation);
int get_shared_memory_limit(int device_index);
int get_sm_count(int device_index);
int get_driver_version();  // Returns 1000 * major + 10 * minor, or 0 without a driver.
int get_runtime_version();

}  // namespace axattn::cuda
