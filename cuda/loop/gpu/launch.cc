// The half of launch.cuh that needs no CUDA compiler.
#include "ffi/call.h"
#include "loop/gpu/device.h"

namespace jax_ops {
namespace {

constexpr int kDefaultSharedLimit = 48 * 1024;

// Always the same value, because threads may launch one kernel with different plans at once.
void allow_shared_memory(const Plan& plan, const void* kernel) {
  if (plan.shared_bytes + kSharedOverhead <= kDefaultSharedLimit) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             current_device().shared_bytes));
}

struct Launch : cudaLaunchConfig_t {
  cudaLaunchAttribute cluster;

  Launch(const Plan& plan, int64_t blocks) : cudaLaunchConfig_t{} {
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {unsigned(plan.cluster), 1, 1};
    gridDim = unsigned(blocks), blockDim = plan.block, dynamicSmemBytes = plan.shared_bytes;
    attrs = &cluster, numAttrs = plan.cluster > 1;
  }
};

}  // namespace

int64_t concurrent_teams(const Plan& plan, const void* kernel) {
  allow_shared_memory(plan, kernel);
  int count;
  if (plan.cluster > 1) {
    // A cluster lies within one group of multiprocessors, so some places stay empty.
    const Launch one(plan, plan.cluster);
    return check(cudaOccupancyMaxActiveClusters(&count, kernel, &one)), count;
  }
  check(
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kernel, plan.block, plan.shared_bytes));
  return int64_t{count} * current_device().multiprocessors * plan.block / plan.size;
}

void launch(const Call& call, const Plan& plan, const void* kernel, const void* op) {
  if (plan.tasks == 0) return;
  const int64_t blocks = ceil_div(plan.tasks * plan.size, plan.block);
  if (blocks > INT32_MAX) throw std::invalid_argument("too many rows for one launch");
  allow_shared_memory(plan, kernel);
  Launch config(plan, blocks);
  config.stream = static_cast<cudaStream_t>(call.stream());
  const void* arguments[] = {&plan, op};
  check(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(arguments)));
}

}  // namespace jax_ops
