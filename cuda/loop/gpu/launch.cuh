// This file makes plans for the current GPU, and launches kernels.
#pragma once

#include "loop/gpu/device.h"
#include "loop/gpu/thread_group.cuh"

namespace jax_ops {

// Returns a segment length that gives each thread of a block `packs` packs, or fewer if `size`
// elements would then not fill the GPU several times.
template <class V>
int64_t segment_length(int64_t size, int packs) {
  constexpr int64_t kElementsPerStep = kBlockSize * V::kSize;
  return std::clamp<int64_t>(size / kElementsPerStep / 4096, 1, packs) * kElementsPerStep;
}

// Plans the thread groups, and assigns each array its staging buffers within a pipeline stage.
template <class V, class... Arrays>
Plan plan_thread_groups(const Work& work, Arrays&... arrays) {
  const auto buffers_for = [](int element_bytes) {
    return int(ceil_div(element_bytes * V::kSize, 16));
  };
  int input_buffers = 0;
  ((arrays.shared_offset = input_buffers, input_buffers += buffers_for(arrays.element_bytes)), ...);
  const bool misaligned = !work.aligned && work.length >= V::kSize;
  const int64_t packs = ceil_div(work.length + (misaligned ? V::kSize - 1 : 0), V::kSize);
  const int sum_buffers =
      work.aligned ? work.column_sums * buffers_for(sizeof(typename V::Value)) : 0;
  const Plan plan = plan_packs(current_device(), work, packs, input_buffers, sum_buffers);
  ((arrays.shared_offset *= plan.buffer_bytes), ...);
  return plan;
}

struct BlockPlan : Plan {};

inline BlockPlan plan_blocks(int64_t tasks, int64_t threads, int64_t scratch_bytes) {
  return {plan_block(current_device(), tasks, threads, scratch_bytes)};
}

inline BlockPlan plan_clusters(int64_t rows, int64_t width, int scratch_bytes) {
  return {plan_cluster(current_device(), rows, width, scratch_bytes)};
}

template <int Registers, class Threads, class Op>
__global__ void __launch_bounds__(Threads::kThreads, 65536 / Threads::kThreads / Registers)
    run_tasks(const __grid_constant__ Plan plan, const __grid_constant__ Op op) {
  Threads threads(plan);
  if (threads.task < plan.tasks) op(threads, threads.task);
}

int64_t concurrent_thread_groups(const Plan& plan, const void* kernel);
void launch(const Call& call, const Plan& plan, const void* kernel, const void* op);

// Returns how many thread groups can be resident at once.
template <int Registers, class Op>
int64_t concurrent_thread_groups(const Plan& plan) {
  return concurrent_thread_groups(plan, kRegistered<run_tasks<Registers, ThreadGroup, Op>>);
}

template <int Registers = 64, class AnyPlan, class Op>
void launch(const Call& call, const AnyPlan& plan, const Op& op) {
  static_assert(sizeof(Plan) + sizeof(Op) <= 4096, "too large for kernel parameters");
  static_assert(std::is_trivially_copyable_v<Op>, "a functor is copied to the GPU as bytes");
#ifdef JAX_OPS_WITHOUT_CLUSTERS
  if (plan.cluster_size > 1)
    throw std::logic_error("CMakeLists.txt lists a kernel with clusters in sm_80_operators");
#endif
  using Threads = std::conditional_t<std::is_same_v<AnyPlan, BlockPlan>, Block, ThreadGroup>;
  launch(call, plan, kRegistered<run_tasks<Registers, Threads, Op>>, &op);
}

}  // namespace jax_ops
