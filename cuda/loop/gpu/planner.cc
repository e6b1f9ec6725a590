#include "loop/gpu/planner.h"

#include <algorithm>
#include <stdexcept>

namespace jax_ops {
namespace {

constexpr int kPlaneBytes = kBlock * 16;

// With tiles of this size, registers and not shared memory limit a multiprocessor's warps.
constexpr int kTileBytes = 4096;

// A power of two within a warp, or whole warps.
int team_size(int64_t threads, int limit) {
  if (threads > kWarp) return std::min<int64_t>(ceil_div(threads, kWarp) * kWarp, limit);
  int size = 1;
  while (size < threads) size *= 2;
  return size;
}

// The largest team of at most that many threads.
int64_t rounded_down(int64_t threads) {
  if (threads >= kWarp) return threads / kWarp * kWarp;
  return threads > 1 ? team_size(threads + 1, kWarp) / 2 : 1;
}

struct Shape {
  int threads = 0, blocks = 1;
};

// A team with column sums takes row after row, and is only as fast as its threads are evenly
// loaded. Two packs each are best, unless more leave far fewer idle. It may find none.
Shape evenly_loaded(const Device& device, int64_t packs, int most_packs) {
  Shape best;
  double best_load = 0;
  for (int own = 2; own <= std::min(most_packs, 4); ++own) {
    const int64_t blocks = ceil_div(packs, own * kBlock);
    if (blocks > device.max_cluster) continue;
    const int threads = team_size(ceil_div(packs, own * blocks), kBlock);
    const double load = double(packs) / (own * threads * blocks);
    if (load > best_load + 0.15) best = {threads, int(blocks)}, best_load = load;
  }
  return best;
}

}  // namespace

Plan plan_packs(const Device& device, const Work& work, int64_t packs, int staged, int summed) {
  packs = std::max<int64_t>(packs, 1);
  const int planes = std::max(staged + summed, 1), most_planes = device.shared_bytes / kPlaneBytes;
  // One block alone on a multiprocessor cannot overlap its loads with its stores.
  const int shared_planes = most_planes / 2,
            usual_planes = std::min(work.resident_planes, shared_planes);
  // A thread with more slots than these would leave a multiprocessor too few threads.
  const int usual_packs =
      work.revisited ? std::max(usual_planes / planes, 1) : work.packs_per_thread;
  const int64_t items = std::max(packs, work.side_items);
  // With few tasks, more threads a task shorten the wait.
  const int64_t to_fill_gpu = rounded_down(device.multiprocessors * work.threads_to_fill /
                                           std::max<int64_t>(work.tasks, 1));
  // Neighbours share sectors and cache lines, but each thread pays for starting the task.
  const int64_t to_coalesce = packs < 6 ? 1 : packs < 24 ? 2 : 4;
  int most_threads = kBlock;
  while (work.lookahead * staged * most_threads > most_planes * kBlock) most_threads /= 2;

  Plan plan{work.tasks};
  plan.size =
      team_size(std::max({ceil_div(items, usual_packs), std::min(items, to_fill_gpu), to_coalesce}),
                most_threads);
  const bool is_busy = summed && most_threads == kBlock && to_fill_gpu < packs;
  const Shape even = is_busy ? evenly_loaded(device, packs, shared_planes / planes) : Shape();
  if (even.threads) plan.size = even.threads;
  plan.block = plan.size <= kWarp ? std::min(kBlock / 2, most_threads) : plan.size;

  if (even.threads) {
    plan.resident = true, plan.cluster = even.blocks, plan.size *= even.blocks;
  } else if (work.revisited) {
    const auto planes_with = [&](int cluster) {
      return ceil_div(packs, int64_t{plan.size} * cluster) * planes;
    };
    // A reduce orders no memory across blocks, as sums outside shared memory would need.
    const int max_cluster = work.column_sums && !summed ? 1 : device.max_cluster;
    // The fewer blocks, the less of their time goes into starting and merging.
    const int wanted = planes_with(max_cluster) <= usual_planes ? usual_planes : shared_planes;
    while (plan.cluster < max_cluster && planes_with(plan.cluster) > wanted) ++plan.cluster;
    // A GPU with little shared memory gives up that overlap before it reads such a row twice.
    const int allowed =
        summed ? most_planes : std::clamp(work.resident_planes, shared_planes, most_planes);
    plan.resident = planes_with(plan.cluster) <= allowed;
    if (!plan.resident) plan.cluster = 1;
    plan.size *= plan.cluster;
  }
  const int64_t own_packs = ceil_div(packs, plan.size);
  const int slots = plan.resident ? own_packs : std::min<int64_t>(own_packs, work.lookahead);
  plan.plane_bytes = plan.block * 16;
  plan.slot_bytes = (plan.resident ? staged + summed : staged) * plan.plane_bytes;
  plan.shared_bytes = slots * plan.slot_bytes;
  if (plan.resident && summed) plan.first_sum = staged * plan.plane_bytes;
  plan.allows_plain = work.column_sums == 0 || plan.first_sum >= 0;
  return plan;
}

Plan plan_block(const Device& device, int64_t tasks, int64_t threads, int64_t scratch_bytes) {
  const int size = team_size(std::max<int64_t>(threads, kWarp), kLargestBlock);
  Plan plan{tasks, size, size};
  if (scratch_bytes <= device.shared_bytes) plan.shared_bytes = scratch_bytes;
  return plan;
}

int tile_rows(int row_bytes) { return kWarp * std::max(kTileBytes / (kWarp * row_bytes), 1); }

Plan plan_warps(const Device& device, int64_t tasks, int bytes) {
  if (bytes > device.shared_bytes) throw std::invalid_argument("a tile is too large");
  // Small blocks free their memory sooner, but a multiprocessor has room for only 16 to 32.
  const int warps = bytes <= 2 * kTileBytes ? 2 : 1;
  Plan plan{tasks, kWarp, warps * kWarp};
  plan.slot_bytes = bytes, plan.shared_bytes = warps * bytes;
  return plan;
}

}  // namespace jax_ops
