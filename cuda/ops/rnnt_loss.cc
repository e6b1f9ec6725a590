// A path goes from cell (t, u) to (t + 1, u) with a blank, or to (t, u + 1) with label u. With
// rest[t, u] the log of the total probability of the ways from there to the end,
//   rest[t, u] = logaddexp(blank[t, u] + rest[t + 1, u], label[t, u] + rest[t, u + 1]),
// and loss = -rest[0, 0]. The derivative for a move's log-probability is minus the share of the
// paths that make it. Those shares flow from (0, 0), and each cell splits what reaches it in the
// ratio of its two terms. So they stay in [0, 1], however small the probabilities are.
#include "shared/lockstep.h"

namespace jax_ops {
namespace {

// One example's cells. Cell (t, u) is in row (t + u) % rows of a table, so that a step's cells lie
// together. Sums along a path are doubles, and a cell adds at most log 2 that is worked out in A.
template <class A>
struct Cells {
  const Block& block;
  int frames, count, rows, positions;
  Ways<double>* states;

  struct Own {
    Ways<int> columns;
    int u;
  };
  INLINE Ways<double>& state(int t, int u) const { return states[(t & 1) * positions + u]; }
  INLINE RowCursor<true> from_row(int row, int direction) const {
    return {int64_t{row} * 2 * positions, direction * 2 * positions, int64_t{rows} * 2 * positions};
  }

  INLINE void clear_padding(A* shares) const {
    if (frames == rows && count + 1 == positions) return;
    for (int u = block.thread; u < positions; u += block.size) {
      const int first = u <= count ? frames : 0;
      for (int t = first, row = (first + u) % rows; t < rows;
           ++t, row = row + 1 < rows ? row + 1 : 0) {
        reinterpret_cast<Ways<A>*>(shares)[int64_t{row} * positions + u] = {};
      }
    }
  }

  // Counts t and u from the end. In a cell's first share it leaves the smaller of its two
  // fractions, negated if that is the blank's.
  INLINE double sum_paths(const A* log_probs, A* shares) const {
    constexpr double kNever = -kInfinity<double>;
    if (frames == 0) return kNever;
    for (int u = block.thread; u <= count; u += block.size) state(-1, u).blank = u ? kNever : 0;
    in_lockstep<true>(
        block, frames, count, log_probs, from_row((frames - 1 + count) % rows, -1),
        [&](int u) { return Own{{2 * (count - u), 2 * (count - u) + 1}, u}; },
        [&](const Own& own, int t, int64_t row, const Ways<A>& log_p) {
          const double blank = state(t - 1, own.u).blank + log_p.blank;
          const double label = (own.u ? state(t, own.u - 1).blank : kNever) + log_p.label;
          const A ratio = exponential(blank == label ? A(0) : -std::abs(A(blank - label)));
          state(t, own.u).blank = (blank < label ? label : blank) + log1p_unit(ratio);
          const A fraction = ratio * reciprocal(1 + ratio);
          if (shares) (shares + own.columns.blank)[row] = blank < label ? -fraction : fraction;
        });
    return state(frames - 1, count).blank;
  }

  INLINE void share_out(A* shares, double start) const {
    for (int u = block.thread; u <= count; u += block.size) state(-1, u).blank = u ? 0 : start;
    in_lockstep<true>(
        block, frames, count, shares, from_row(0, 1), [](int u) { return Own{{2 * u, 2 * u}, u}; },
        [&](const Own& own, int t, int64_t row, const Ways<A>& left) {
          const A fraction = left.blank;
          const double arrived =
              state(t - 1, own.u).blank + (own.u ? state(t, own.u - 1).label : 0);
          const double less = arrived * std::abs(fraction), more = arrived - less;
          const auto out =
              std::signbit(fraction) ? Ways<double>{less, more} : Ways<double>{more, less};
          state(t, own.u) = out;
          *reinterpret_cast<Ways<A>*>(shares + own.columns.blank + row) = {A(out.blank),
                                                                           A(out.label)};
        });
  }
};

template <class A>
struct Transducer {
  Lengths lengths;
  const A* all_log_probs;  // [example, row, position, (blank, label)]
  A* all_shares;           // The same, or null.
  A* losses;
  Ways<double>* spare_states;  // [example, 2, position]

  INLINE void operator()(Block& block, int64_t example) const {
    walk_with_states(*this, block, example, spare_states + example * 2 * lengths.positions());
  }

  INLINE void walk(const Block& block, int64_t example, Ways<double>* states) const {
    const int frames = lengths.frame_count(example), count = lengths.label_count(example);
    const Cells<A> cells{block, frames, count, int(lengths.frames), int(lengths.positions()),
                         states};
    const int64_t first = example * lengths.frames * lengths.positions() * 2;
    A* shares = all_shares ? all_shares + first : nullptr;
    if (shares) cells.clear_padding(shares);
    const double total = cells.sum_paths(all_log_probs + first, shares);
    if (block.thread == 0) losses[example] = total > 0 ? 0 : A(0 - total);
    if (!shares) return;
    block.sync();  // Every thread has read the total.
    cells.share_out(shares, total != total ? total : total > -kInfinity<double>);
  }

  static void run(const Call& call) {
    const Buffer& log_probs = call.operand("log_probs");
    const Lengths lengths(call, 2, log_probs.extent(2) - 1);
    const int64_t size = 2 * lengths.frame_positions(), positions = lengths.max_labels + 1;
    const auto by_cell = [&](const Buffer& buffer) { return data_of<A>(buffer.sized(size)); };
    // Without jax_enable_x64, JAX has no doubles to give.
    auto* spare = data_of<uint32_t>(call.result("states").sized(lengths.examples * positions * 8));
    const Transducer op{lengths, by_cell(log_probs),
                        call.integer("for_gradient") ? by_cell(call.result("shares")) : nullptr,
                        data_of<A>(call.result("loss").sized(lengths.examples)),
                        reinterpret_cast<Ways<double>*>(spare)};
    launch(call, plan_blocks(lengths.examples, positions, 2 * positions * sizeof(Ways<double>)),
           op);
  }
};

const Target lattice("rnnt_lattice", "log_probs logit_lengths label_lengths", "loss shares states",
                     dispatch<Transducer, float, double>);

}  // namespace
}  // namespace jax_ops
