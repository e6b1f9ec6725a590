// This program serves test_planner.py. It reads one problem per line from standard input, and
// prints the plan for each.
#include <iostream>

#include "loop/gpu/planner.h"

int main() {
  using namespace jax_ops;
  Device device;
  Work work{};
  int64_t packs, scratch_bytes;
  int input_buffers, sum_buffers;
  while (std::cin >> device.multiprocessors >> device.shared_bytes >> device.max_cluster_size >>
         work.tasks >> packs >> input_buffers >> sum_buffers >> work.revisited >>
         work.prefetch_depth >> scratch_bytes) {
    device.shared_bytes -= kSharedOverhead;
    work.column_sums = sum_buffers > 0;
    // A row that is revisited and has scratch gets a cluster, and `packs` is then its width.
    const Plan plan = !scratch_bytes   ? plan_packs(device, work, packs, input_buffers, sum_buffers)
                      : work.revisited ? plan_cluster(device, work.tasks, packs, scratch_bytes)
                                       : plan_block(device, work.tasks, packs, scratch_bytes);
    std::cout << plan.group_size << ' ' << plan.block_size << ' ' << plan.cluster_size << ' '
              << plan.resident << ' ' << plan.allows_fast_path << ' ' << plan.stage_bytes << ' '
              << plan.sums_offset << ' ' << plan.shared_bytes << '\n';
  }
}
