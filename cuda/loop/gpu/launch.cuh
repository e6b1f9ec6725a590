// Plans for the current GPU, and launches kernels.
#pragma once

#include "loop/gpu/device.h"
#include "loop/gpu/team.cuh"

namespace jax_ops {

// Parts with `packs` a thread, or fewer if `size` elements would not fill the GPU several times.
template <class V>
int64_t part_length(int64_t size, int packs) {
  constexpr int64_t kRound = kBlock * V::kSize;
  return std::clamp<int64_t>(size / kRound / 4096, 1, packs) * kRound;
}

template <class V, class... Arrays>
Plan plan_teams(const Work& work, Arrays&... arrays) {
  const auto planes = [](int element_bytes) { return int(ceil_div(element_bytes * V::kSize, 16)); };
  int staged = 0;
  ((arrays.plane = staged, staged += planes(arrays.element_bytes)), ...);
  const bool ragged = !work.aligned && work.length >= V::kSize;
  const int64_t packs = ceil_div(work.length + (ragged ? V::kSize - 1 : 0), V::kSize);
  const int summed = work.aligned ? work.column_sums * planes(sizeof(typename V::Value)) : 0;
  const Plan plan = plan_packs(current_device(), work, packs, staged, summed);
  ((arrays.plane *= plan.plane_bytes), ...);
  return plan;
}

struct BlockPlan : Plan {};

inline BlockPlan plan_blocks(int64_t tasks, int64_t threads, int64_t scratch_bytes) {
  return {plan_block(current_device(), tasks, threads, scratch_bytes)};
}

template <class Limits, class Group, class Op>
__global__ void __launch_bounds__(Group::kThreads, 65536 / Group::kThreads / Limits::kRegisters)
    run_teams(const __grid_constant__ Plan plan, const __grid_constant__ Op op) {
  Group group(plan);
  if (group.task < plan.tasks) op(group, group.task);
}

int64_t concurrent_teams(const Plan& plan, const void* kernel);
void launch(const Call& call, const Plan& plan, const void* kernel, const void* op);

// How many teams run at once.
template <class Limits, class Op>
int64_t concurrent_teams(const Plan& plan) {
  return concurrent_teams(plan, kRegistered<run_teams<Limits, Team, Op>>);
}

template <class Limits = Budget<64>, class AnyPlan, class Op>
void launch(const Call& call, const AnyPlan& plan, const Op& op) {
  static_assert(sizeof(Plan) + sizeof(Op) <= 4096, "too large for kernel parameters");
  static_assert(std::is_trivially_copyable_v<Op>, "a functor is copied to the GPU as bytes");
  using Group = std::conditional_t<std::is_same_v<AnyPlan, BlockPlan>, Block, Team>;
  launch(call, plan, kRegistered<run_teams<Limits, Group, Op>>, &op);
}

}  // namespace jax_ops
