// Sizes teams for the current GPU, and launches them.
#pragma once

#include "core/gpu/team.cuh"

namespace jax_ops {

// The planes (72 KB) that a block may take to avoid reading a range twice, before the range is
// spread over a cluster. Three such blocks share an H100's multiprocessor.
constexpr int kResidentPlanes = 18;

// Parts with `packs` a thread, or fewer if `size` elements would not fill the GPU several times.
template <class V>
int64_t part_length(int64_t size, int packs) {
  constexpr int64_t kRound = kBlock * V::kSize;
  return std::clamp<int64_t>(size / kRound / 4096, 1, packs) * kRound;
}

// Plan for `packs` a range, with `staged` planes a pack for its inputs and `summed` for ColumnSums.
Plan plan_packs(const Work& work, int64_t packs, int staged, int summed);

template <class V, class... Arrays>
Plan plan_teams(const Work& work, Arrays&... arrays) {
  const auto planes = [](int element_bytes) { return int(ceil_div(element_bytes * V::kSize, 16)); };
  int staged = 0;
  ((arrays.plane = staged, staged += planes(arrays.element_bytes)), ...);
  const bool ragged = !work.aligned && work.length >= V::kSize;
  const int64_t packs = ceil_div(work.length + (ragged ? V::kSize - 1 : 0), V::kSize);
  const int summed = work.aligned ? work.column_sums * planes(sizeof(typename V::Value)) : 0;
  const Plan plan = plan_packs(work, packs, staged, summed);
  ((arrays.plane *= plan.plane_bytes), ...);
  return plan;
}

// For long tasks that are not a loop over packs: a block each, with scratch if it fits.
Plan plan_blocks(int64_t tasks, int64_t threads, int64_t scratch_bytes);

template <class Limits, class Op>
__global__ void __launch_bounds__(Limits::kThreads, 65536 / Limits::kThreads / Limits::kRegisters)
    run_teams(const __grid_constant__ Plan plan, const __grid_constant__ Op op) {
  Team team(plan);
  if (team.task < plan.tasks) op(team, team.task);
}

int64_t concurrent_teams(const Plan& plan, const void* kernel);
void launch(const Call& call, const Plan& plan, const void* kernel, const void* op);

// How many teams run at once.
template <class Limits, class Op>
int64_t concurrent_teams(const Plan& plan) {
  return concurrent_teams(plan, reinterpret_cast<const void*>(run_teams<Limits, Op>));
}

template <class Limits = Budget<64>, class Op>
void launch(const Call& call, const Plan& plan, const Op& op) {
  static_assert(sizeof(Plan) + sizeof(Op) <= 4096, "too large for kernel parameters");
  launch(call, plan, reinterpret_cast<const void*>(run_teams<Limits, Op>), &op);
}

}  // namespace jax_ops
