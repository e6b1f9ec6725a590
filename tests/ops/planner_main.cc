// Plans the problems on standard input, one a line, for test_planner.py.
#include <iostream>

#include "loop/gpu/planner.h"

int main() {
  using namespace jax_ops;
  Device device;
  Work work{};
  int64_t packs, scratch;
  int staged, summed;
  while (std::cin >> device.multiprocessors >> device.shared_bytes >> device.max_cluster >>
         work.tasks >> packs >> staged >> summed >> work.revisited >> work.lookahead >> scratch) {
    device.shared_bytes -= kSharedOverhead;
    work.column_sums = summed > 0;
    const Plan plan = scratch ? plan_block(device, work.tasks, packs, scratch)
                              : plan_packs(device, work, packs, staged, summed);
    std::cout << plan.size << ' ' << plan.block << ' ' << plan.cluster << ' ' << plan.resident
              << ' ' << plan.allows_plain << ' ' << plan.slot_bytes << ' ' << plan.first_sum << ' '
              << plan.shared_bytes << '\n';
  }
}
