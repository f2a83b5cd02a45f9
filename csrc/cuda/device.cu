// Converts CUDA errors to exceptions, and queries the GPU and its driver.
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "launch.h"

namespace axattn::cuda {
namespace {

int get_attribute(cudaDeviceAttr attribute, int device_index) {
  int value = 0;
  check_status(cudaDeviceGetAttribute(&value, attribute, device_index), "query the GPU");
  return value;
}

}  // namespace

void check_status(int status, const char* operation) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // This clears the error, which the next call would otherwise report again.
  throw std::runtime_error(std::string("axattn failed to ") + operation + ": " +
                           cudaGetErrorString(cudaError_t(status)));
}

int get_shared_memory_limit(int device_index) {
  return get_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device_index);
}

int get_sm_count(int device_index) {
  return get_attribute(cudaDevAttrMultiProcessorCount, device_index);
}

int get_driver_version() {
  int version = 0;
  check_status(cudaDriverGetVersion(&version), "query the driver version");
  return version;
}

int get_runtime_version() { return CUDART_VERSION; }

}  // namespace axattn::cuda
