// Sizes teams for a GPU. These are pure functions, which tests/test_planner.py runs on the host.
#pragma once

#include "loop/work.h"

namespace jax_ops {

constexpr int kWarp = 32, kBlock = 256, kLargestBlock = 1024, kMaxCluster = 8;

// A block's shared memory for the states of Team::reduce, and that with a margin for its barriers.
constexpr int kReduceBytes = 2048, kSharedOverhead = kReduceBytes + 1024;

struct Device {
  int multiprocessors;
  int shared_bytes;  // That a block may ask for, less kSharedOverhead.
  int max_cluster;   // 1 without clusters.
};

// Shared memory is cut into planes of 16 bytes a thread. A thread touches only its own 16 bytes, so
// staging needs no barrier and has no bank conflicts. A slot is the planes that one pack needs.
struct Plan {
  int64_t tasks;
  int size;               // Threads in a team.
  int block;              // Threads in a block.
  int cluster = 1;        // Blocks in a team.
  bool resident = false;  // A thread has a slot for each of its packs.
  bool allows_plain = true;
  int slot_bytes = 0;   // From one slot to the next.
  int plane_bytes = 0;  // From one plane to the next.
  int first_sum = -1;   // Where a slot's ColumnSums start, if they are in shared memory.
  int shared_bytes = 0;
};

// For `packs` a range, with `staged` planes a pack for its inputs and `summed` for ColumnSums. A
// block has at most kBlock threads.
Plan plan_packs(const Device& device, const Work& work, int64_t packs, int staged, int summed);

// A block a task, with `scratch_bytes` of shared memory if they fit.
Plan plan_block(const Device& device, int64_t tasks, int64_t threads, int64_t scratch_bytes);

// How many rows make a tile, if each takes `row_bytes` of shared memory.
int tile_rows(int row_bytes);

// A warp a task. Each has `bytes` of shared memory, which is the plan's slot.
Plan plan_warps(const Device& device, int64_t tasks, int bytes);

}  // namespace jax_ops
