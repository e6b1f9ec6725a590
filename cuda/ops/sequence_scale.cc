// The two small kernels around `scale` that make sequence_scale: one value a sequence spread over
// its rows, and its transpose, a sum over each sequence's rows. Both are balanced by rows.
// Shapes are [groups..., rows, 1] for rows and [groups..., copies, n] for sequences.
#include "loop/rows.h"

namespace jax_ops {
namespace {

// Where each group's list starts in a [groups..., copies, n] operand.
IndexMap lists_of(const Buffer& lists, const Buffer& by_row) {
  lists.require(lists.rank == by_row.rank && lists.size() > 0, "has the wrong shape");
  Buffer groups = by_row;
  groups.rank -= 2;
  std::vector<int64_t> strides(groups.rank, 0);
  for (int i = 0; i < groups.rank; ++i) {
    if (lists.dims[i] == groups.dims[i]) strides[i] = lists.size(i + 1, lists.rank);
  }
  return {groups, strides};
}

struct Offsets {
  int64_t rows, sequences;
  Array<uint32_t, int64_t> values;
  IndexMap lists;
  ShardOrigin origin;

  Offsets(const Buffer& offsets, const Buffer& by_row, const Call& call)
      : rows(by_row.extent(2) * by_row.extent(1)),
        sequences(offsets.extent(1) - 1),
        values(offsets),
        lists(lists_of(offsets, by_row)),
        origin(call) {
    by_row.require(by_row.size() > 0, "is empty");
  }

  // The first of this shard's rows that sequence i of the list may hold.
  INLINE int64_t start(int64_t list, int64_t i) const {
    const int64_t first = larger<int64_t>(origin.get(), 0);
    return smaller(larger(values.get<int64_t>(list + i), first) - first, rows);
  }
};

template <class A>
struct Spread {
  using V = VecOf<A>;
  Offsets offsets;
  Rows<V> groups;
  const A* values;
  IndexMap value_lists;
  A* out;
  A padding;

  INLINE void operator()(Team& team, int64_t task) const {
    const Part part = groups.part(task);
    const int64_t list = offsets.lists.run_at(part.row).start;
    const A* own = values + value_lists.run_at(part.row).start;
    for (int i = team.thread; i < part.length; i += team.size) {
      // Counts the offsets at or before the row.
      int64_t low = 0, high = offsets.sequences + 1;
      while (low < high) {
        const int64_t middle = (low + high) / 2;
        if (offsets.start(list, middle) <= part.column + i) {
          low = middle + 1;
        } else {
          high = middle;
        }
      }
      out[part.begin + i] = low > 0 && low <= offsets.sequences ? own[low - 1] : padding;
    }
  }

  static void run(const Call& call) {
    const Buffer &values = call.operand("values"), &offsets = call.operand("offsets");
    const Buffer& out = call.result("out");
    values.require(values.extent(1) + 1 == offsets.extent(1), "must be one shorter than offsets");
    constexpr int kRowsPerTask = 256;
    const Spread op{{offsets, out, call}, Rows<V>(out, out.rank - 2).split_at(kRowsPerTask),
                    data_of<A>(values),   lists_of(values, out),
                    data_of<A>(out),      A(call.real("padding"))};
    Work work = op.groups.work();
    work.side_items = 16 * work.length;  // A thread a row: each search is a chain of loads.
    launch(call, plan_teams<V>(work), op);
  }
};

// A long sequence adds up whole tiles rather than their rows.
constexpr int kTile = 256;

template <class A>
INLINE Total<A> share_of_sum(const Team& team, const A* values, int64_t begin, int64_t end) {
  Total<A> total = 0;
  for (int64_t i = begin + team.thread; i < end; i += team.size) total += values[i];
  return total;
}

template <class A>
struct TileSums {
  const A* values;
  A* tiles;
  int64_t rows;
  Divisor tiles_per_group;

  INLINE void operator()(Team& team, int64_t task) const {
    const int64_t group = tiles_per_group.divide(task);
    const int64_t begin = (task - group * tiles_per_group.value) * kTile;
    const auto total =
        team.reduce(Sums<A, 1>{{share_of_sum(team, values + group * rows, begin, begin + kTile)}});
    if (team.thread == 0) tiles[task] = total.value[0];
  }
};

// `out` is [groups..., copies, sequences]: this shard's sums go in copy 0, and zeros in the rest.
template <class A>
struct SequenceSums {
  Offsets offsets;
  const A *values, *tiles;
  A* out;
  Divisor sums_per_group;

  INLINE void operator()(Team& team, int64_t task) const {
    const int64_t group = sums_per_group.divide(task), i = task - group * sums_per_group.value;
    Sums<A, 1> total;
    if (i < offsets.sequences) {
      const int64_t list = offsets.lists.run_at(group).start;
      const int64_t begin = offsets.start(list, i), end = offsets.start(list, i + 1);
      const int64_t first_tile = (begin + kTile - 1) / kTile, last_tile = end / kTile;
      const A* own = values + group * offsets.rows;
      total.value[0] = first_tile >= last_tile
                           ? share_of_sum(team, own, begin, end)
                           : share_of_sum(team, own, begin, first_tile * kTile) +
                                 share_of_sum(team, tiles + group * (offsets.rows / kTile),
                                              first_tile, last_tile) +
                                 share_of_sum(team, own, last_tile * kTile, end);
    }
    total = team.reduce(total);
    if (team.thread == 0) out[task] = total.value[0];
  }

  static void run(const Call& call) {
    const Buffer& values = call.operand("values");
    const Buffer &out = call.result("out"), &tiles = call.result("tiles");
    const Offsets bounds(call.operand("offsets"), values, call);
    const int64_t groups = values.size() / bounds.rows, tile_count = bounds.rows / kTile;
    const int64_t per_group = out.extent(2) * bounds.sequences;
    tiles.require(tiles.size() >= groups * tile_count, "is too small");
    const TileSums<A> first{data_of<A>(values), data_of<A>(tiles), bounds.rows,
                            Divisor(tile_count)};
    const SequenceSums second{bounds, first.values, first.tiles,
                              data_of<A>(out.sized(groups * per_group)), Divisor(per_group)};
    const auto plan = [](int64_t tasks, int64_t length) {
      return plan_teams<VecOf<A>>({tasks, length, true, false, 0, length});
    };
    launch(call, plan(groups * tile_count, kTile), first);
    launch(call, plan(out.size(), std::min<int64_t>(bounds.rows, 2 * kTile)), second);
  }
};

const Target spread("sequence_spread", "values offsets", "out", dispatch<Spread, float, double>);
const Target sums("sequence_sum", "values offsets", "out tiles",
                  dispatch<SequenceSums, float, double>);

}  // namespace
}  // namespace jax_ops
