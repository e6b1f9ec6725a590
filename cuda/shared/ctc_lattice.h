// This is CTC's lattice: the paths through blank 0, label 0, blank 1, ... that spell an example's
// labels. Position u holds the states blank u and label u. The probabilities of arriving at them in
// a frame are
//   blank'[u] = blank[u] + label[u - 1]
//   label'[u] = label[u] + blank[u] + (label[u - 1], if labels u and u - 1 differ)
// An arrival times that frame's emission is the state's next value, which is alpha in the
// forward-backward algorithm. The same recurrence gives beta when it runs backward in time over the
// reversed labels.
#pragma once

#include "shared/wavefront.h"
#include "simd/wide_float.h"

namespace jax_ops {

// The probabilities of a position's two states.
template <class A>
struct alignas(16) StatePair {
  WideFloat<A> blank, label;

  template <class Reducer>
  INLINE void combine(const Reducer& reducer) {
    blank.combine(reducer);
    label.combine(reducer);
  }
};

// A batch's lengths and labels. The labels are clamped into range, like the lengths.
struct Batch : Lengths {
  int64_t classes, blank;
  const int32_t* labels;
  Divisor frames_divisor;

  Batch(const Call& call, const Buffer& logits)
      : Lengths(call, 1, call.operand("labels").dim_from_end(1)),
        classes(logits.dim_from_end(1)),
        blank(call.integer("blank")),
        labels(data_of<int32_t>(call.operand("labels").require_size(examples * max_labels))),
        frames_divisor(frames) {
    logits.require(0 <= blank && blank < classes, "has no class `blank`");
  }

  INLINE int label(int64_t example, int u) const {
    return int(clamp<int64_t>(labels[example * max_labels + u], 0, classes - 1));
  }
};

template <class A>
struct Lattice {
  using Wide = WideFloat<A>;
  Batch batch;
  // The emissions are base-2 log-probabilities.
  A* all_emissions;  // [example, frame, (blank, labels...)]
  // The arrivals are null if no gradient is needed.
  StatePair<A>* all_arrivals;  // [example, direction, frame, position]

  INLINE StatePair<A>* arrivals_at(int64_t example, bool backward, int64_t frame) const {
    return all_arrivals + ((example * 2 + backward) * batch.frames + frame) * batch.positions();
  }

  // Runs the recurrence over one example's frames, and stores the arrivals. `states` has room for
  // two frames' positions. In the forward direction, thread 0 returns the log of the total
  // probability of all paths.
  INLINE A run_recurrence(const Block& block, int64_t example, bool backward,
                          StatePair<A>* states) const {
    const int frames = batch.frame_count(example), label_count = batch.label_count(example);
    const int positions = int(batch.positions()), stride = backward ? -positions : positions;
    const auto label_index = [&](int u) { return backward ? label_count - 1 - u : u; };
    const int64_t first_row = backward && frames > 0 ? int64_t{frames - 1} * positions : 0;
    StatePair<A>* arrivals = all_arrivals ? arrivals_at(example, backward, 0) : nullptr;
    const auto state_before = [&](int t, int u) -> auto& {
      return states[(t & 1) * positions + u];
    };
    const auto blank_arrival = [&](int t, int u) {
      const Wide previous = state_before(t, u - (u > 0)).label;
      return state_before(t, u).blank +
             Wide{previous.mantissa, u ? previous.exponent : -kInfinity<A>};
    };

    A blank_emission_sum = 0;
    for (int u = block.thread_rank; u <= label_count; u += block.size)
      states[u] = {u ? Wide() : Wide::one()};
    run_wavefront<false>(
        block, frames, label_count, all_emissions + example * batch.frames * positions,
        {first_row, stride},
        [&](int u) {
          // The last position has no label. It reads the blank's emission instead, which has no
          // effect.
          if (u == label_count) return PositionInfo{{0, 0}, u, false};
          const auto label = [&](int v) { return batch.label(example, label_index(v)); };
          return PositionInfo{{0, 1 + label_index(u)}, u, u > 0 && label(u) != label(u - 1)};
        },
        [&](const PositionInfo& info, int t, int64_t row, const BlankAndLabel<A>& emission) {
          const StatePair<A> state = state_before(t, info.u);
          const Wide blank = blank_arrival(t, info.u);
          const Wide label =
              state.label + Wide{info.may_skip ? blank.mantissa : state.blank.mantissa,
                                 info.may_skip ? blank.exponent : state.blank.exponent};
          state_before(t + 1, info.u) = {(blank * Wide::from_log2(emission.blank)).normalized(),
                                         (label * Wide::from_log2(emission.label)).normalized()};
          if (all_arrivals) (arrivals + info.u)[row] = {blank, label};
          blank_emission_sum += emission.blank;
        });

    if (backward || block.thread_rank != 0) return 0;
    // A NaN logit makes every emission of its frame NaN, so the sum of the blank's emissions
    // detects it.
    return blank_emission_sum != blank_emission_sum
               ? kNaN<A>
               : smaller(blank_arrival(frames, label_count).log(), A(-0.0));
  }
};

}  // namespace jax_ops
