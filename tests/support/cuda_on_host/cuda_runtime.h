// Emulates the subset of CUDA that csrc/cuda uses on the host, with one fiber per CUDA thread.
//
// As on a GPU, only __syncthreads and __syncwarp order memory accesses. Shuffles and matrix
// instructions exchange data through relaxed atomics, so ThreadSanitizer does not treat them as
// barriers. Shared memory is a heap allocation of the exact size, initialized with NaN.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "fibers.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

struct dim3 {
  explicit constexpr dim3(unsigned x = 0, unsigned y = 1) : x(x), y(y) {}
  unsigned x, y;
};
#define threadIdx (host::get_thread().thread_index)
#define blockIdx (host::get_thread().block_index)

namespace host {

class Barrier {
 public:
  template <bool kOrdersMemory>
  void wait(unsigned thread_count) {
    using enum std::memory_order;
    const unsigned phase = phase_.load(relaxed);
    if (arrived_count_.fetch_add(1, kOrdersMemory ? acq_rel : relaxed) + 1 == thread_count) {
      arrived_count_.store(0, relaxed);
      phase_.store(phase + 1, kOrdersMemory ? release : relaxed);
    }
    while (phase_.load(kOrdersMemory ? acquire : relaxed) == phase) FiberScheduler::yield();
  }

 private:
  std::atomic<unsigned> arrived_count_{0}, phase_{0};
};

constexpr int kMaxWordsPerLane = 6;

struct Warp {
  Barrier sync_barrier, gather_barrier;
  std::atomic<std::uint32_t> words[2][32][kMaxWordsPerLane];  // a double buffer of [lane, word]
};

struct Block {
  unsigned thread_count;
  std::vector<char> shared_memory;
  Barrier sync_barrier;
  Warp warps[32];
};

struct Thread {
  Block* block;
  dim3 thread_index, block_index;
  unsigned gather_count;
};

inline Thread& get_thread() { return *static_cast<Thread*>(FiberScheduler::get_local_storage()); }

// Performs an all-gather of `words` within the warp. Returns a function get_word(lane, word_index).
template <class... Words>
auto gather_from_warp(Words... words) {
  Warp& warp = get_thread().block->warps[threadIdx.x / 32];
  auto* const buffer = warp.words[get_thread().gather_count++ % 2];
  int word_count = 0;
  (buffer[threadIdx.x % 32][word_count++].store(words, std::memory_order_relaxed), ...);
  warp.gather_barrier.wait<false>(32);
  return [buffer](int lane, int word_index) {
    return buffer[lane][word_index].load(std::memory_order_relaxed);
  };
}

// Two blocks are resident at a time, so that ThreadSanitizer also detects races between blocks.
template <class Kernel>
void run_grid(dim3 grid, unsigned threads_per_block, std::size_t shared_bytes, Kernel kernel) {
  const unsigned block_count = grid.x * grid.y;
  std::vector<Block> resident_blocks(std::min(block_count, 2u));
  for (Block& block : resident_blocks) {
    block.thread_count = threads_per_block;
    block.shared_memory.resize(shared_bytes);
  }
  FiberScheduler::run(resident_blocks.size() * threads_per_block, [&](unsigned fiber_index) {
    const unsigned resident_index = fiber_index / threads_per_block;
    const unsigned thread_index = fiber_index % threads_per_block;
    Thread thread{&resident_blocks[resident_index], dim3(thread_index), dim3(), 0};
    FiberScheduler::get_local_storage() = &thread;
    for (unsigned index = resident_index; index < block_count; index += resident_blocks.size()) {
      thread.block_index = dim3(index % grid.x, index / grid.x);
      if (thread_index == 0) std::ranges::fill(thread.block->shared_memory, char(0xFF));
      thread.block->sync_barrier.wait<true>(threads_per_block);
      kernel();
      thread.block->sync_barrier.wait<true>(threads_per_block);
    }
  });
}

// There are three mock devices, with these shared memory limits. The only valid stream of a device
// is the one whose handle equals the device index.
constexpr int kSharedMemoryKiB[] = {227, 227, 48};
inline thread_local int current_device = 0;
inline thread_local std::size_t max_dynamic_shared_bytes;

}  // namespace host

using std::max, std::min;
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }

inline void __syncthreads() {
  host::get_thread().block->sync_barrier.wait<true>(host::get_thread().block->thread_count);
}
inline void __syncwarp() {
  host::get_thread().block->warps[threadIdx.x / 32].sync_barrier.wait<true>(32);
}
template <class T>
T __shfl_sync(unsigned, T value, int src_lane) {
  return std::bit_cast<T>(host::gather_from_warp(std::bit_cast<std::uint32_t>(value))(src_lane, 0));
}

#define CUDART_VERSION 13000
using cudaStream_t = void*;
enum cudaError_t {
  cudaSuccess, cudaErrorInvalidDevice, cudaErrorInvalidValue, cudaErrorInvalidResourceHandle,
  cudaErrorInvalidConfiguration
};
enum { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrMaxSharedMemoryPerBlockOptin };

inline const char* cudaGetErrorString(cudaError_t status) {
  constexpr const char* kMessages[] = {"no error", "invalid device ordinal", "invalid argument",
                                       "invalid resource handle", "invalid configuration"};
  return kMessages[status];
}

inline cudaError_t cudaDriverGetVersion(int* version) { return *version = 13000, cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) {
  return *device = host::current_device, cudaSuccess;
}

inline cudaError_t cudaSetDevice(int device) {
  if (device >= int(std::size(host::kSharedMemoryKiB))) return cudaErrorInvalidDevice;
  return host::current_device = device, cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  if (device >= int(std::size(host::kSharedMemoryKiB))) return cudaErrorInvalidDevice;
  *value = attribute == cudaDevAttrMultiProcessorCount ? 2 : 1024 * host::kSharedMemoryKiB[device];
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel, int, int shared_bytes) {
  if (shared_bytes > 1024 * host::kSharedMemoryKiB[host::current_device]) {
    return cudaErrorInvalidValue;
  }
  return host::max_dynamic_shared_bytes = shared_bytes, cudaSuccess;
}

template <class Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* block_count, Kernel, int,
                                                          std::size_t) {
  return *block_count = 1, cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* dst, int value, std::size_t byte_count,
                                   cudaStream_t stream) {
  if (std::intptr_t(stream) != host::current_device) return cudaErrorInvalidResourceHandle;
  return std::memset(dst, value, byte_count), cudaSuccess;
}

template <class Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 grid, dim3 block, void** arguments,
                             std::size_t shared_bytes, cudaStream_t stream) {
  if (std::intptr_t(stream) != host::current_device) return cudaErrorInvalidResourceHandle;
  if (grid.x == 0 || grid.y == 0 || grid.y > 65535) return cudaErrorInvalidConfiguration;
  if (shared_bytes > host::max_dynamic_shared_bytes) return cudaErrorInvalidValue;
  const Argument& argument = *static_cast<Argument*>(*arguments);
  host::run_grid(grid, block.x, shared_bytes, [&] { kernel(argument); });
  return cudaSuccess;
}
