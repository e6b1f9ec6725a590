// For kernels whose teams each take several whole rows.
#pragma once

#include "loop/team.h"

namespace jax_ops {

// Deals out the rows of each group to the group's teams in turn. The attribute group_rank counts
// the leading dimensions that number the groups. A group's rows share their parameters.
struct RowSchedule {
  int64_t groups, rows_per_group, working_teams;
  Divisor teams_per_group;
  int width;
  bool prefetches = true;

  RowSchedule(const Call& call, const Buffer& x) : width(int(x.extent(1))) {
    const int group_rank = call.leading_rank("group_rank", x);
    x.require(group_rank < x.rank && x.size() > 0, "has no rows");
    groups = x.size(0, group_rank);
    rows_per_group = x.size(group_rank, x.rank - 1);
    // Several rows a team, where there are plenty, make up for the cost of starting it.
    use(ceil_div(rows_per_group, std::clamp<int64_t>(x.size() >> 24, 1, 2)));
  }
  void use(int64_t teams) { teams_per_group = Divisor(working_teams = teams); }
  int64_t rows() const { return groups * rows_per_group; }
  int64_t tasks() const { return groups * teams_per_group.value; }

  INLINE int64_t group_begin(int64_t task) const {
    return teams_per_group.divide(task) * rows_per_group * width;
  }
  template <class V, int Lookahead>
  INLINE Range<V, Lookahead> range(const Team& team, int64_t row, bool plain) const {
    // The CPU's packs start where the row does, and need only whole Philox counters.
    return {team, row * width, width, plain && width % (kOnGpu ? V::kSize : 4) == 0};
  }
  // Calls f(row), with the next row of `arrays` on its way into the cache.
  template <class V, class F, class... Arrays>
  INLINE void each_row(const Team& team, int64_t task, F f, const Arrays&... arrays) const {
    const int64_t group = teams_per_group.divide(task), turn = task - group * teams_per_group.value;
    const int64_t end = turn < working_teams ? (group + 1) * rows_per_group : 0;
    NO_UNROLL for (int64_t row = group * rows_per_group + turn; row < end; row += working_teams) {
      if (sizeof...(arrays) > 0 && prefetches && row + working_teams < end) {
        Range<V>(team, (row + working_teams) * width, width).prefetch(arrays...);
      }
      f(row);
    }
  }
};

}  // namespace jax_ops
