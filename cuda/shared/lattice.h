// The paths through blank 0, label 0, blank 1, ... that spell an example's labels.
// Position u holds blank u and label u. The probability of arriving there at a frame is
//   blank'[u] = blank[u] + label[u - 1]
//   label'[u] = label[u] + blank[u] + (label[u - 1], if labels u and u - 1 differ)
// and times that frame's emission it is the next state. The same recurrence runs backward in time
// over the reversed labels.
#pragma once

#include "shared/lockstep.h"
#include "simd/wide_float.h"

namespace jax_ops {

template <class A>
struct alignas(16) Position {
  WideFloat<A> blank, label;

  template <class Peers>
  INLINE void combine(const Peers& peers) {
    blank.combine(peers);
    label.combine(peers);
  }
};

// Labels are clamped into range too.
struct Batch : Lengths {
  int64_t classes, blank;
  const int32_t* labels;
  Divisor by_frames;

  Batch(const Call& call, const Buffer& logits)
      : Lengths(call, 1, call.operand("labels").extent(1)),
        classes(logits.extent(1)),
        blank(call.integer("blank")),
        labels(data_of<int32_t>(call.operand("labels").sized(examples * max_labels))),
        by_frames(frames) {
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
  A* all_emissions;           // [example, frame, (blank, labels...)], log2 of the probability
  Position<A>* all_arrivals;  // [example, direction, frame, position], or null

  INLINE Position<A>* arrivals_at(int64_t example, bool backward, int64_t frame) const {
    return all_arrivals + ((example * 2 + backward) * batch.frames + frame) * batch.positions();
  }

  // Goes through one example's frames, with a barrier after each, and stores its arrivals. `states`
  // has room for two frames' positions. Going forward, thread 0 gets the log of the paths' total.
  INLINE A walk(const Block& block, int64_t example, bool backward, Position<A>* states) const {
    const int frames = batch.frame_count(example), count = batch.label_count(example);
    const int positions = int(batch.positions()), stride = backward ? -positions : positions;
    const auto label_index = [&](int u) { return backward ? count - 1 - u : u; };
    const int64_t first_row = backward && frames > 0 ? int64_t{frames - 1} * positions : 0;
    Position<A>* arrivals = all_arrivals ? arrivals_at(example, backward, 0) : nullptr;
    const auto before = [&](int t, int u) -> auto& { return states[(t & 1) * positions + u]; };
    const auto blank_arrival = [&](int t, int u) {
      const Wide previous = before(t, u - (u > 0)).label;
      return before(t, u).blank + Wide{previous.mantissa, u ? previous.exponent : -kInfinity<A>};
    };

    struct Own {
      Ways<int> columns;
      int u;
      bool may_skip;
    };
    A all_blanks = 0;
    for (int u = block.thread; u <= count; u += block.size) states[u] = {u ? Wide() : Wide::one()};
    in_lockstep<false>(
        block, frames, count, all_emissions + example * batch.frames * positions,
        {first_row, stride},
        [&](int u) {
          // The last position has no label. It reads the blank's emission, to no effect.
          if (u == count) return Own{{0, 0}, u, false};
          const auto label = [&](int v) { return batch.label(example, label_index(v)); };
          return Own{{0, 1 + label_index(u)}, u, u > 0 && label(u) != label(u - 1)};
        },
        [&](const Own& own, int t, int64_t row, const Ways<A>& emission) {
          const Position<A> state = before(t, own.u);
          const Wide blank = blank_arrival(t, own.u);
          const Wide label =
              state.label + Wide{own.may_skip ? blank.mantissa : state.blank.mantissa,
                                 own.may_skip ? blank.exponent : state.blank.exponent};
          before(t + 1, own.u) = {(blank * Wide::from_log2(emission.blank)).normalised(),
                                  (label * Wide::from_log2(emission.label)).normalised()};
          if (all_arrivals) (arrivals + own.u)[row] = {blank, label};
          all_blanks += emission.blank;
        });

    if (backward || block.thread != 0) return 0;
    // A NaN logit reaches every emission of its frame, the blank's too.
    return all_blanks != all_blanks ? kNaN<A>
                                    : smaller(blank_arrival(frames, count).log(), A(-0.0));
  }
};

}  // namespace jax_ops
