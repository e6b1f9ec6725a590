#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "loop/gpu/device.h"

namespace jax_ops {
namespace {

// This empty kernel shows how the build's kernels were compiled, and serves for occupancy queries.
__global__ void probe() {}

int attribute(cudaDeviceAttr which, int ordinal) {
  int value;
  check(cudaDeviceGetAttribute(&value, which, ordinal));
  return value;
}

// Returns `value`, or the environment variable's value if that is set and smaller.
int lowered_by(const char* variable, int value, int minimum) {
  const char* text = std::getenv(variable);
  if (!text || !*text) return value;
  char* end;
  const long limit = std::strtol(text, &end, 10);
  if (*end || limit < minimum) {
    throw std::invalid_argument(std::string(variable) + " must be a whole number, at least " +
                                std::to_string(minimum) + ", got " + text);
  }
  return std::min<long>(value, limit);
}

// A MIG slice may have too few multiprocessors in one GPC for a cluster of kMaxClusterSize blocks.
int largest_cluster(int ordinal, int shared_bytes) {
  cudaFuncAttributes compiled;
  check(cudaFuncGetAttributes(&compiled, probe));
  // A new GPU that runs PTX compiled for an older one has no code for clusters.
  if (compiled.ptxVersion < 90 || !attribute(cudaDevAttrClusterLaunch, ordinal)) return 1;
  check(cudaFuncSetAttribute(probe, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  cudaLaunchConfig_t config = {};
  config.gridDim = kMaxClusterSize;
  config.blockDim = kBlockSize;
  config.dynamicSmemBytes = shared_bytes;
  int size;
  check(cudaOccupancyMaxPotentialClusterSize(&size, probe, &config));
  return size;
}

Device query(int ordinal) {
  const int opt_in = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal);
  const int shared_bytes =
      lowered_by("JAX_OPS_MAX_SHARED_BYTES", opt_in, 64 * 1024) - kSharedOverhead;
  const int cluster_size =
      lowered_by("JAX_OPS_MAX_CLUSTER_SIZE", largest_cluster(ordinal, shared_bytes), 1);
  return {attribute(cudaDevAttrMultiProcessorCount, ordinal), shared_bytes,
          std::clamp(cluster_size, 1, kMaxClusterSize)};
}

int current_ordinal() {
  int ordinal;
  return check(cudaGetDevice(&ordinal)), ordinal;
}

std::vector<const void*>& registered_kernels() {
  static std::vector<const void*> kernels;
  return kernels;
}

// The mutex guards the next two variables. It is never held during a call to CUDA.
std::mutex mutex;
std::map<int, Device> known_devices;
std::set<int> loaded_ordinals;

}  // namespace

const void* register_kernel(const void* kernel) {
  return registered_kernels().emplace_back(kernel);
}

void load_kernels() {
  const int ordinal = current_ordinal();
  if (std::lock_guard lock(mutex); loaded_ordinals.count(ordinal)) return;
  // No lock is held while loading, so that one GPU never waits for another.
  current_device();
  for (const void* kernel : registered_kernels()) {
    cudaFuncAttributes attributes;
    const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel);
    // Some kernels are compiled for one architecture, and are never launched on another.
    status == cudaErrorNoKernelImageForDevice ? void(cudaGetLastError()) : check(status);
  }
  std::lock_guard lock(mutex);
  loaded_ordinals.insert(ordinal);
}

int devices_with_kernels_loaded() {
  std::lock_guard lock(mutex);
  return int(loaded_ordinals.size());
}

const Device& current_device() {
  const int ordinal = current_ordinal();
  if (std::lock_guard lock(mutex); known_devices.count(ordinal)) return known_devices.at(ordinal);
  // The query loads a kernel, so it runs without the lock.
  const Device device = query(ordinal);
  std::lock_guard lock(mutex);
  return known_devices.emplace(ordinal, device).first->second;
}

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  std::string message = cudaGetErrorString(status);
  if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion) {
    message +=
        ". Update the NVIDIA driver, or rebuild jax_ops with JAX_OPS_NVCC set to an nvcc "
        "that is no newer than the driver (see docs/install.md)";
  } else if (status == cudaErrorNoKernelImageForDevice) {
    message +=
        ". Rebuild jax_ops on this machine, or with this GPU in JAX_OPS_CUDA_ARCHITECTURES; it "
        "needs compute capability 7.5 or later (see docs/install.md)";
  }
  throw std::runtime_error(message);
}

}  // namespace jax_ops
