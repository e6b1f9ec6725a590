// A path goes from cell (t, u) to (t + 1, u) with a blank, or to (t, u + 1) with label u. Let
// beta[t, u] be the log of the total probability of the paths from that cell to the end. Then
//   beta[t, u] = logaddexp(blank[t, u] + beta[t + 1, u], label[t, u] + beta[t, u + 1]),
// and loss = -beta[0, 0]. The derivative with respect to a transition's log-probability is minus
// the transition's posterior, which is the fraction of the probability that passes through it. The
// posteriors flow forward from (0, 0), and each cell splits what reaches it in the ratio of its two
// terms. So they stay in [0, 1], however small the probabilities are. The result "shares" holds
// them.
#include "shared/wavefront.h"

namespace jax_ops {
namespace {

// The lattice of one example. Cell (t, u) is in row (t + u) % rows of a table, so that the cells of
// an anti-diagonal are contiguous. Sums along a path are doubles. Only logaddexp's correction term,
// which is at most log 2, is computed in A.
template <class A>
struct Cells {
  const Block& block;
  int frames, label_count, rows, positions;
  BlankAndLabel<double>* states;

  INLINE BlankAndLabel<double>& state(int t, int u) const {
    return states[(t & 1) * positions + u];
  }
  INLINE RowCursor<true> from_row(int row, int direction) const {
    return {int64_t{row} * 2 * positions, direction * 2 * positions, int64_t{rows} * 2 * positions};
  }

  INLINE void clear_padding(A* posteriors) const {
    if (frames == rows && label_count + 1 == positions) return;
    for (int u = block.thread_rank; u < positions; u += block.size) {
      const int first = u <= label_count ? frames : 0;
      for (int t = first, row = (first + u) % rows; t < rows;
           ++t, row = row + 1 < rows ? row + 1 : 0) {
        reinterpret_cast<BlankAndLabel<A>*>(posteriors)[int64_t{row} * positions + u] = {};
      }
    }
  }

  // Computes beta, with t and u counted from the end, and returns beta[0, 0]. For
  // compute_posteriors, it stores in each cell's first posterior the smaller of the two fractions
  // into which the cell splits, negated if that is the blank's fraction.
  INLINE double compute_beta(const A* log_probs, A* posteriors) const {
    constexpr double kLogZero = -kInfinity<double>;
    if (frames == 0) return kLogZero;
    for (int u = block.thread_rank; u <= label_count; u += block.size)
      state(-1, u).blank = u ? kLogZero : 0;
    run_wavefront<true>(
        block, frames, label_count, log_probs, from_row((frames - 1 + label_count) % rows, -1),
        [&](int u) { return PositionInfo{{2 * (label_count - u), 2 * (label_count - u) + 1}, u}; },
        [&](const PositionInfo& info, int t, int64_t row, const BlankAndLabel<A>& log_p) {
          const double blank = state(t - 1, info.u).blank + log_p.blank;
          const double label = (info.u ? state(t, info.u - 1).blank : kLogZero) + log_p.label;
          const A ratio = exponential(blank == label ? A(0) : -std::abs(A(blank - label)));
          state(t, info.u).blank = (blank < label ? label : blank) + log1p_unit(ratio);
          const A fraction = ratio * reciprocal(1 + ratio);
          if (posteriors)
            (posteriors + info.columns.blank)[row] = blank < label ? -fraction : fraction;
        });
    return state(frames - 1, label_count).blank;
  }

  // Replaces the fractions that compute_beta stored with the posteriors. `start` flows into (0, 0).
  INLINE void compute_posteriors(A* posteriors, double start) const {
    for (int u = block.thread_rank; u <= label_count; u += block.size)
      state(-1, u).blank = u ? 0 : start;
    run_wavefront<true>(
        block, frames, label_count, posteriors, from_row(0, 1),
        [](int u) { return PositionInfo{{2 * u, 2 * u}, u}; },
        [&](const PositionInfo& info, int t, int64_t row, const BlankAndLabel<A>& stored) {
          const A fraction = stored.blank;
          const double arrived =
              state(t - 1, info.u).blank + (info.u ? state(t, info.u - 1).label : 0);
          const double minor = arrived * std::abs(fraction), major = arrived - minor;
          const auto out = std::signbit(fraction) ? BlankAndLabel<double>{minor, major}
                                                  : BlankAndLabel<double>{major, minor};
          state(t, info.u) = out;
          *reinterpret_cast<BlankAndLabel<A>*>(posteriors + info.columns.blank + row) = {
              A(out.blank), A(out.label)};
        });
  }
};

template <class A>
struct Transducer {
  Lengths lengths;
  const A* all_log_probs;  // [example, row, position, (blank, label)]
  // The posteriors have the same shape, and are null if no gradient is needed.
  A* all_posteriors;
  A* losses;
  BlankAndLabel<double>* global_states;  // [example, 2, position]

  INLINE void operator()(Block& block, int64_t example) const {
    run_with_states(*this, block, example, global_states + example * 2 * lengths.positions());
  }

  INLINE void run_lattice(const Block& block, int64_t example,
                          BlankAndLabel<double>* states) const {
    const int frames = lengths.frame_count(example), label_count = lengths.label_count(example);
    const Cells<A> cells{block, frames, label_count, int(lengths.frames), int(lengths.positions()),
                         states};
    const int64_t first = example * lengths.frames * lengths.positions() * 2;
    A* posteriors = all_posteriors ? all_posteriors + first : nullptr;
    if (posteriors) cells.clear_padding(posteriors);
    const double total = cells.compute_beta(all_log_probs + first, posteriors);
    if (block.thread_rank == 0) losses[example] = total > 0 ? 0 : A(0 - total);
    if (!posteriors) return;
    block.sync();  // Every thread has read the total.
    cells.compute_posteriors(posteriors, total != total ? total : total > -kInfinity<double>);
  }

  static void run(const Call& call) {
    const Buffer& log_probs = call.operand("log_probs");
    const Lengths lengths(call, 2, log_probs.dim_from_end(2) - 1);
    const int64_t size = 2 * lengths.frame_positions(), positions = lengths.max_labels + 1;
    const auto per_cell = [&](const Buffer& buffer) {
      return data_of<A>(buffer.require_size(size));
    };
    // The states are doubles in a uint32 buffer, because JAX has no float64 without jax_enable_x64.
    auto* global_states =
        data_of<uint32_t>(call.result("states").require_size(lengths.examples * positions * 8));
    const Transducer op{lengths, per_cell(log_probs),
                        call.integer("for_gradient") ? per_cell(call.result("shares")) : nullptr,
                        data_of<A>(call.result("loss").require_size(lengths.examples)),
                        reinterpret_cast<BlankAndLabel<double>*>(global_states)};
    launch(call,
           plan_blocks(lengths.examples, positions, 2 * positions * sizeof(BlankAndLabel<double>)),
           op);
  }
};

const Target lattice("rnnt_lattice", "log_probs logit_lengths label_lengths", "loss shares states",
                     dispatch<Transducer, float, double>);

}  // namespace
}  // namespace jax_ops
