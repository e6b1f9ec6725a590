// A path goes from cell (t, u) to (t + 1, u) with a blank, or to (t, u + 1) with label u. With
// rest[t, u] the log of the total probability of the ways from there to the end,
//   rest[t, u] = logaddexp(blank[t, u] + rest[t + 1, u], label[t, u] + rest[t, u + 1]),
// and loss = -rest[0, 0]. The derivative for a move's log-probability is minus the share of the
// paths that make it. Those shares flow from (0, 0), and each cell splits what reaches it in the
// ratio of its two terms. So they stay in [0, 1], however small the probabilities are.
#include "shared/lockstep.h"

namespace jax_ops {
namespace {

// Sums along a path are doubles. A cell adds at most log 2 that is worked out in A.
template <class A>
struct Transducer {
  Lengths lengths;
  const Ways<A>* all_log_probs;  // [example, frame, position]
  Ways<A>* all_shares;           // The same, or null.
  A* losses;
  Ways<double>* spare_states;  // [example, 2, position]

  INLINE void operator()(Block& block, int64_t example) const {
    walk_with_states(*this, block, example, spare_states + example * 2 * lengths.positions());
  }

  INLINE void walk(const Block& block, int64_t example, Ways<double>* states) const {
    const int frames = lengths.frame_count(example), count = lengths.label_count(example);
    const int64_t first = example * lengths.frames * lengths.positions();
    const Example own{block, frames, count, int(lengths.positions()), states};
    const double total = own.sum_paths(all_log_probs + first, all_shares, first);
    if (block.thread == 0) losses[example] = total > 0 ? 0 : A(0 - total);
    if (!all_shares) return;
    block.sync();  // Every thread has read the total.
    own.share_out(all_shares + first, total != total ? total : total > -kInfinity<double>);
    own.clear_padding(all_shares + first, lengths.frames);
  }

  struct Example {
    const Block& block;
    int frames, count, positions;
    Ways<double>* states;

    INLINE Ways<double>& state(int t, int u) const { return states[(t & 1) * positions + u]; }
    INLINE int64_t cell(int t, int u) const { return int64_t{t} * positions + u; }

    // Counts t and u from the end. In a cell's `blank` share it leaves the smaller of the two
    // fractions, negated if that is the blank's.
    INLINE double sum_paths(const Ways<A>* log_probs, Ways<A>* shares, int64_t first) const {
      constexpr double kNever = -kInfinity<double>;
      const int64_t end = cell(frames - 1, count);
      for (int u = block.thread; u <= count; u += block.size) state(-1, u).blank = u ? kNever : 0;
      in_lockstep<1>(
          block, frames, count, [](int u) { return u; },
          [&](int u, int t) { return log_probs[end - cell(t, u)]; },
          [&](int u, int t, const Ways<A>& log_p) {
            const double blank = state(t - 1, u).blank + log_p.blank;
            const double label = (u ? state(t, u - 1).blank : kNever) + log_p.label;
            const A ratio = exponential(blank == label ? A(0) : -std::abs(A(blank - label)));
            state(t, u).blank = (blank < label ? label : blank) + std::log1p(ratio);
            const A fraction = ratio * reciprocal(1 + ratio);
            if (shares)
              shares[first + end - cell(t, u)].blank = blank < label ? -fraction : fraction;
          });
      return frames > 0 ? state(frames - 1, count).blank : kNever;
    }

    INLINE void share_out(Ways<A>* shares, double start) const {
      for (int u = block.thread; u <= count; u += block.size) state(-1, u).blank = u ? 0 : start;
      in_lockstep<1>(
          block, frames, count, [](int u) { return u; },
          [&](int u, int t) { return shares[cell(t, u)].blank; },
          [&](int u, int t, A fraction) {
            const double arrived = state(t - 1, u).blank + (u ? state(t, u - 1).label : 0);
            const double less = arrived * std::abs(fraction), more = arrived - less;
            const auto out =
                std::signbit(fraction) ? Ways<double>{less, more} : Ways<double>{more, less};
            state(t, u) = out;
            shares[cell(t, u)] = {A(out.blank), A(out.label)};
          });
    }

    INLINE void clear_padding(Ways<A>* shares, int max_frames) const {
      for (int u = count + 1 + block.thread; u < positions; u += block.size) {
        for (int t = 0; t < frames; ++t) shares[cell(t, u)] = {};
      }
      for (int64_t i = cell(frames, block.thread); i < cell(max_frames, 0); i += block.size) {
        shares[i] = {};
      }
    }
  };

  static void run(const Call& call) {
    const Buffer& log_probs = call.operand("log_probs");
    const Lengths lengths(call, 2, log_probs.extent(2) - 1);
    const int64_t size = 2 * lengths.frame_positions(), positions = lengths.max_labels + 1;
    const auto by_cell = [&](const Buffer& buffer) {
      return reinterpret_cast<Ways<A>*>(data_of<A>(buffer.sized(size)));
    };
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
