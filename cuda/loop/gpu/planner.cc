#include "loop/gpu/planner.h"

#include <algorithm>
#include <stdexcept>

namespace jax_ops {
namespace {

constexpr int kBufferBytes = kBlockSize * 16;

// With tiles of this size, occupancy is limited by registers rather than by shared memory.
constexpr int kTileBytes = 4096;

// Rounds up to a valid group size: a power of two up to a warp, or whole warps up to `limit`.
int round_up_group_size(int64_t threads, int limit) {
  if (threads > kWarpSize)
    return std::min<int64_t>(ceil_div(threads, kWarpSize) * kWarpSize, limit);
  int size = 1;
  while (size < threads) size *= 2;
  return size;
}

// Rounds down to a valid group size.
int64_t round_down_group_size(int64_t threads) {
  if (threads >= kWarpSize) return threads / kWarpSize * kWarpSize;
  return threads > 1 ? round_up_group_size(threads + 1, kWarpSize) / 2 : 1;
}

struct GroupShape {
  int threads = 0, blocks = 1;
};

// A thread group with column sums handles row after row, so its speed depends on how evenly its
// threads are loaded. Two packs per thread are best, unless more packs leave far fewer threads
// idle. Returns a shape with no threads if none fits in a cluster.
GroupShape balanced_shape(const Device& device, int64_t packs, int max_packs) {
  GroupShape best;
  double best_utilization = 0;
  for (int packs_per_thread = 2; packs_per_thread <= std::min(max_packs, 4); ++packs_per_thread) {
    const int64_t blocks = ceil_div(packs, packs_per_thread * kBlockSize);
    if (blocks > device.max_cluster_size) continue;
    const int threads = round_up_group_size(ceil_div(packs, packs_per_thread * blocks), kBlockSize);
    const double utilization = double(packs) / (packs_per_thread * threads * blocks);
    if (utilization > best_utilization + 0.15)
      best = {threads, int(blocks)}, best_utilization = utilization;
  }
  return best;
}

}  // namespace

Plan plan_packs(const Device& device, const Work& work, int64_t packs, int input_buffers,
                int sum_buffers) {
  packs = std::max<int64_t>(packs, 1);
  const int buffers_per_stage = std::max(input_buffers + sum_buffers, 1),
            max_buffers = device.shared_bytes / kBufferBytes;
  // A block that is alone on a multiprocessor cannot overlap its loads with its stores, so a block
  // should use at most half of the shared memory.
  const int half_of_buffers = max_buffers / 2,
            preferred_buffers = std::min(work.resident_buffers, half_of_buffers);
  // More packs per thread than this would leave too few threads on a multiprocessor.
  const int preferred_packs =
      work.revisited ? std::max(preferred_buffers / buffers_per_stage, 1) : work.packs_per_thread;
  const int64_t items = std::max(packs, work.extra_items);
  // With few tasks, more threads per task reduce the latency.
  const int64_t threads_to_fill_gpu = round_down_group_size(
      device.multiprocessors * work.threads_to_fill / std::max<int64_t>(work.tasks, 1));
  // Neighboring threads coalesce their accesses, but each thread pays the cost of starting the
  // task.
  const int64_t threads_to_coalesce = packs < 6 ? 1 : packs < 24 ? 2 : 4;
  int max_threads = kBlockSize;
  while (work.prefetch_depth * input_buffers * max_threads > max_buffers * kBlockSize)
    max_threads /= 2;

  Plan plan{work.tasks};
  plan.group_size =
      round_up_group_size(std::max({ceil_div(items, preferred_packs),
                                    std::min(items, threads_to_fill_gpu), threads_to_coalesce}),
                          max_threads);
  const bool needs_balance =
      sum_buffers && max_threads == kBlockSize && threads_to_fill_gpu < packs;
  const GroupShape balanced =
      needs_balance ? balanced_shape(device, packs, half_of_buffers / buffers_per_stage)
                    : GroupShape();
  if (balanced.threads) plan.group_size = balanced.threads;
  plan.block_size =
      plan.group_size <= kWarpSize ? std::min(kBlockSize / 2, max_threads) : plan.group_size;

  if (balanced.threads) {
    plan.resident = true, plan.cluster_size = balanced.blocks, plan.group_size *= balanced.blocks;
  } else if (work.revisited) {
    const auto buffers_with = [&](int cluster_size) {
      return ceil_div(packs, int64_t{plan.group_size} * cluster_size) * buffers_per_stage;
    };
    // Column sums in global memory rely on reduce as a barrier, and reduce orders no memory
    // accesses across blocks.
    const int max_cluster_size = work.column_sums && !sum_buffers ? 1 : device.max_cluster_size;
    // A smaller cluster spends less of its time on starting and on reductions.
    const int wanted_buffers =
        buffers_with(max_cluster_size) <= preferred_buffers ? preferred_buffers : half_of_buffers;
    while (plan.cluster_size < max_cluster_size && buffers_with(plan.cluster_size) > wanted_buffers)
      ++plan.cluster_size;
    // On a GPU with little shared memory, one block per multiprocessor is still better than reading
    // the range twice.
    const int allowed_buffers =
        sum_buffers ? max_buffers : std::clamp(work.resident_buffers, half_of_buffers, max_buffers);
    plan.resident = buffers_with(plan.cluster_size) <= allowed_buffers;
    if (!plan.resident) plan.cluster_size = 1;
    plan.group_size *= plan.cluster_size;
  }
  const int64_t packs_per_thread = ceil_div(packs, plan.group_size);
  const int stages =
      plan.resident ? packs_per_thread : std::min<int64_t>(packs_per_thread, work.prefetch_depth);
  plan.buffer_bytes = plan.block_size * 16;
  plan.stage_bytes =
      (plan.resident ? input_buffers + sum_buffers : input_buffers) * plan.buffer_bytes;
  plan.shared_bytes = stages * plan.stage_bytes;
  if (plan.resident && sum_buffers) plan.sums_offset = input_buffers * plan.buffer_bytes;
  plan.allows_fast_path = work.column_sums == 0 || plan.sums_offset >= 0;
  return plan;
}

Plan plan_block(const Device& device, int64_t tasks, int64_t threads, int64_t scratch_bytes) {
  const int size = round_up_group_size(std::max<int64_t>(threads, kWarpSize), kMaxBlockSize);
  Plan plan{tasks, size, size};
  if (scratch_bytes <= device.shared_bytes) plan.shared_bytes = scratch_bytes;
  return plan;
}

Plan plan_cluster(const Device& device, int64_t rows, int64_t width, int scratch_bytes) {
  if (scratch_bytes > device.shared_bytes) throw std::invalid_argument("the scratch is too large");
  // A cluster lies within one GPC, so those of more than two blocks leave some multiprocessors out.
  const auto fits = [&](int size) {
    const int usable = size == 2 ? device.multiprocessors : device.multiprocessors * 7 / 8;
    return size <= device.max_cluster_size && rows * size <= usable && width >= size * 8192;
  };
  int cluster_size = 1;
  while (fits(2 * cluster_size)) cluster_size *= 2;
  // The L1 cache gets what the blocks leave of the shared memory, and needs about a fifth of it.
  const int fitting = device.shared_bytes * 4 / 5 / (scratch_bytes + kSharedOverhead);
  const int64_t resident = std::min<int64_t>(ceil_div(rows, device.multiprocessors), fitting);
  // Every thread takes part in every reduction, so each should have at least 32 elements.
  const int64_t threads =
      std::min(round_down_group_size(kMaxBlockSize / std::clamp<int64_t>(resident, 1, kWarpSize)),
               ceil_div(width, 32));
  Plan plan = plan_block(device, rows * cluster_size, threads, scratch_bytes);
  plan.cluster_size = cluster_size;
  return plan;
}

int tile_rows(int row_bytes) {
  return kWarpSize * std::max(kTileBytes / (kWarpSize * row_bytes), 1);
}

Plan plan_warps(const Device& device, int64_t tasks, int bytes) {
  if (bytes > device.shared_bytes) throw std::invalid_argument("a tile is too large");
  // Small blocks free their shared memory sooner, but a multiprocessor holds only 16 to 32 blocks.
  const int warps = bytes <= 2 * kTileBytes ? 2 : 1;
  Plan plan{tasks, kWarpSize, warps * kWarpSize};
  plan.stage_bytes = bytes, plan.shared_bytes = warps * bytes;
  return plan;
}

}  // namespace jax_ops
