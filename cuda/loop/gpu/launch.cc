// This file has the parts of launch.cuh that need no CUDA compiler.
#include "ffi/call.h"
#include "loop/gpu/device.h"

namespace jax_ops {
namespace {

constexpr int kDefaultSharedLimit = 48 * 1024;

// Opts the kernel in to large shared memory. The limit is always set to the same value, because
// host threads may launch one kernel with different plans at the same time.
void allow_shared_memory(const Plan& plan, const void* kernel) {
  if (plan.shared_bytes + kSharedOverhead <= kDefaultSharedLimit) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             current_device().shared_bytes));
}

struct LaunchConfig : cudaLaunchConfig_t {
  cudaLaunchAttribute cluster;

  LaunchConfig(const Plan& plan, int64_t blocks) : cudaLaunchConfig_t{} {
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {unsigned(plan.cluster_size), 1, 1};
    gridDim = unsigned(blocks), blockDim = plan.block_size, dynamicSmemBytes = plan.shared_bytes;
    attrs = &cluster, numAttrs = plan.cluster_size > 1;
  }
};

}  // namespace

int64_t concurrent_thread_groups(const Plan& plan, const void* kernel) {
  allow_shared_memory(plan, kernel);
  int count;
  if (plan.cluster_size > 1) {
    // A cluster must fit within one GPC, so fewer blocks are resident than without clusters.
    const LaunchConfig one_cluster(plan, plan.cluster_size);
    return check(cudaOccupancyMaxActiveClusters(&count, kernel, &one_cluster)), count;
  }
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kernel, plan.block_size,
                                                      plan.shared_bytes));
  return int64_t{count} * current_device().multiprocessors * plan.block_size / plan.group_size;
}

void launch(const Call& call, const Plan& plan, const void* kernel, const void* op) {
  if (plan.tasks == 0) return;
  const int64_t blocks = ceil_div(plan.tasks * plan.group_size, plan.block_size);
  if (blocks > INT32_MAX) throw std::invalid_argument("too many rows for one launch");
  allow_shared_memory(plan, kernel);
  LaunchConfig config(plan, blocks);
  config.stream = static_cast<cudaStream_t>(call.stream());
  const void* arguments[] = {&plan, op};
  check(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(arguments)));
}

}  // namespace jax_ops
