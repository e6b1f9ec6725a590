// The planner sizes thread groups and their shared memory for a GPU. Its functions are pure, and
// tests/ops/test_planner.py runs them on the host.
#pragma once

#include "loop/work.h"

namespace jax_ops {

constexpr int kWarpSize = 32, kBlockSize = 256, kMaxBlockSize = 1024, kMaxClusterSize = 8;

// A block reserves kReduceBytes of shared memory for the states of ThreadGroup::reduce.
// kSharedOverhead adds a margin for its mbarriers.
constexpr int kReduceBytes = 2048, kSharedOverhead = kReduceBytes + 1024;

struct Device {
  int multiprocessors;
  // A block may use this much dynamic shared memory. kSharedOverhead is already subtracted.
  int shared_bytes;
  int max_cluster_size;  // This is 1 on a GPU without clusters.
};

// Shared memory is divided into staging buffers, each of which has 16 bytes per thread of the
// block. A thread accesses only its 16 bytes, so staging needs no barrier and has no bank
// conflicts. A pipeline stage consists of the buffers that hold one pack per thread of every array.
struct Plan {
  int64_t tasks;
  int group_size;        // A thread group has this many threads.
  int block_size;        // A block has this many threads.
  int cluster_size = 1;  // A thread group spans this many blocks.
  // If `resident` is set, the whole range stays in shared memory, with one stage for each of a
  // thread's packs.
  bool resident = false;
  bool allows_fast_path = true;
  int stage_bytes = 0;
  int buffer_bytes = 0;
  // This is the byte offset of the ColumnSums within a stage, or -1 if they are not in shared
  // memory.
  int sums_offset = -1;
  int shared_bytes = 0;
};

// Plans ranges of `packs` packs. A stage needs `input_buffers` staging buffers for the inputs, and
// `sum_buffers` for the ColumnSums. A block gets at most kBlockSize threads.
Plan plan_packs(const Device& device, const Work& work, int64_t packs, int input_buffers,
                int sum_buffers);

// Plans one block per task, with `scratch_bytes` of shared memory if that fits, and else with none.
Plan plan_block(const Device& device, int64_t tasks, int64_t threads, int64_t scratch_bytes);

// Plans a cluster of blocks for each row of `width` elements, such that the rows fill the GPU. Each
// block is a task. A cluster has more than one only if multiprocessors would otherwise be idle.
Plan plan_cluster(const Device& device, int64_t rows, int64_t width, int scratch_bytes);

// Returns the number of rows in a tile, if each row takes `row_bytes` of shared memory.
int tile_rows(int row_bytes);

// Plans one warp per task. Each warp gets `bytes` of shared memory, which is the plan's
// stage_bytes.
Plan plan_warps(const Device& device, int64_t tasks, int bytes);

}  // namespace jax_ops
