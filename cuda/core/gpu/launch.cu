#include "core/team.h"

namespace jax_ops {
namespace {

// Reserved by the driver and by Team::reduce.
constexpr int kSharedOverhead = 3072;
constexpr int kDefaultSharedLimit = 48 * 1024;
constexpr int kPlaneBytes = kBlock * 16;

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
        ". Rebuild jax_ops with this GPU in JAX_OPS_CUDA_ARCHITECTURES; it needs compute "
        "capability 8.0 or later (see docs/install.md)";
  }
  throw std::runtime_error(message);
}

int device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

int shared_limit() {
  return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kSharedOverhead;
}

__global__ void probe() {}

// A new GPU that runs PTX made for an old one has no cluster code.
bool has_clusters() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, probe));
  return attributes.ptxVersion >= 90 && device_attribute(cudaDevAttrClusterLaunch);
}

// Always the same value, because threads may launch one kernel with different plans at once.
void allow_shared_memory(const Plan& plan, const void* kernel) {
  if (plan.shared_bytes + kSharedOverhead <= kDefaultSharedLimit) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit()));
}

// A power of two within a warp, or whole warps.
int team_size(int64_t threads, int limit) {
  if (threads > kWarp) return std::min<int64_t>(ceil_div(threads, kWarp) * kWarp, limit);
  int size = 1;
  while (size < threads) size *= 2;
  return size;
}

}  // namespace

Plan plan_packs(const Work& work, int64_t packs, int staged, int summed) {
  packs = std::max<int64_t>(packs, 1);
  const int planes = std::max(staged + summed, 1);
  // A thread with more slots than these would leave a multiprocessor too few threads.
  const int usual_packs =
      work.revisited ? std::max(kResidentPlanes / planes, 1) : work.packs_per_thread;
  const int64_t items = std::max(packs, work.side_items);
  // With few tasks, more threads a task shorten the wait.
  const int64_t to_fill_gpu = device_attribute(cudaDevAttrMultiProcessorCount) *
                              work.threads_to_fill / std::max<int64_t>(work.tasks, 1);
  // Neighbours share sectors and cache lines, but each thread pays for starting the task.
  const int64_t to_coalesce = packs < 6 ? 1 : packs < 24 ? 2 : 4;
  const int most_planes = shared_limit() / kPlaneBytes;

  Plan plan{work.tasks};
  plan.size =
      team_size(std::max({ceil_div(items, usual_packs), std::min(items, to_fill_gpu), to_coalesce}),
                work.depth * staged > most_planes ? kBlock / 2 : kBlock);
  plan.block = plan.size <= kWarp ? kBlock / 2 : plan.size;

  if (work.revisited) {
    const auto planes_with = [&](int cluster) {
      return ceil_div(packs, int64_t{plan.size} * cluster) * planes;
    };
    if (planes_with(1) > kResidentPlanes && has_clusters()) {
      while (plan.cluster < kMaxCluster && planes_with(plan.cluster) > kResidentPlanes) {
        plan.cluster *= 2;
      }
    }
    // One block alone on a multiprocessor cannot overlap its loads with its stores.
    plan.resident = planes_with(plan.cluster) <= (summed ? most_planes : most_planes / 2);
    if (!plan.resident) plan.cluster = 1;
    plan.size *= plan.cluster;
  }
  const int64_t own_packs = ceil_div(packs, plan.size);
  const int slots = plan.resident ? own_packs : std::min<int64_t>(own_packs, work.depth);
  plan.plane_bytes = plan.block * 16;
  plan.slot_bytes = (plan.resident ? staged + summed : staged) * plan.plane_bytes;
  plan.shared_bytes = slots * plan.slot_bytes;
  if (plan.resident && summed) plan.first_sum = staged * plan.plane_bytes;
  plan.allows_plain = work.column_sums == 0 || plan.first_sum >= 0;
  return plan;
}

Plan plan_blocks(int64_t tasks, int64_t threads, int64_t scratch_bytes) {
  const int size = team_size(std::max<int64_t>(threads, kWarp), 1024);
  Plan plan{tasks, size, size};
  if (scratch_bytes <= shared_limit()) plan.shared_bytes = scratch_bytes;
  return plan;
}

int64_t concurrent_teams(const Plan& plan, const void* kernel) {
  allow_shared_memory(plan, kernel);
  int blocks;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, plan.block,
                                                      plan.shared_bytes));
  return int64_t{blocks} * device_attribute(cudaDevAttrMultiProcessorCount) * plan.block /
         plan.size;
}

void launch(const Call& call, const Plan& plan, const void* kernel, const void* op) {
  if (plan.tasks == 0) return;
  const int64_t blocks = ceil_div(plan.tasks * plan.size, plan.block);
  if (blocks > INT32_MAX) throw std::invalid_argument("too many rows for one launch");
  allow_shared_memory(plan, kernel);

  cudaLaunchAttribute cluster;
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {unsigned(plan.cluster), 1, 1};
  cudaLaunchConfig_t config = {};
  config.gridDim = unsigned(blocks);
  config.blockDim = plan.block;
  config.dynamicSmemBytes = plan.shared_bytes;
  config.stream = static_cast<cudaStream_t>(call.stream());
  config.attrs = &cluster;
  config.numAttrs = plan.cluster > 1;
  const void* arguments[] = {&plan, op};
  check(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(arguments)));
}

}  // namespace jax_ops
