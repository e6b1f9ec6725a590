// The paths through blank 0, label 0, blank 1, ... that spell an example's labels.
// Position u holds blank u and label u. The probability of arriving there at a frame is
//   blank'[u] = blank[u] + label[u - 1]
//   label'[u] = label[u] + blank[u] + (label[u - 1], if labels u and u - 1 differ)
// and times that frame's emission it is the next state. The same recurrence runs backward in time
// over the reversed labels.
#pragma once

#include "loop/team.h"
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

// Lengths and labels are clamped into range here. The caller makes the bad examples NaN.
struct Batch {
  int64_t examples, frames, classes, max_labels, blank;
  const int32_t *frame_counts, *labels, *label_counts;
  Divisor by_frames;

  Batch(const Call& call, const Buffer& logits)
      : frames(logits.extent(2)),
        classes(logits.extent(1)),
        max_labels(call.operand("labels").extent(1)),
        blank(call.integer("blank")),
        by_frames(frames) {
    examples = logits.size(0, logits.rank - 2);
    logits.require(0 <= blank && blank < classes, "has no class `blank`");
    logits.require(frames <= INT32_MAX && max_labels < INT32_MAX / 2, "is too long");
    frame_counts = data_of<int32_t>(call.operand("logit_lengths").sized(examples));
    labels = data_of<int32_t>(call.operand("labels").sized(examples * max_labels));
    label_counts = data_of<int32_t>(call.operand("label_lengths").sized(examples));
  }

  INLINE int frame_count(int64_t example) const {
    return int(clamp<int64_t>(frame_counts[example], 0, frames));
  }
  INLINE int label_count(int64_t example) const {
    return int(clamp<int64_t>(label_counts[example], 0, max_labels));
  }
  INLINE int label(int64_t example, int u) const {
    return int(clamp<int64_t>(labels[example * max_labels + u], 0, classes - 1));
  }
  INLINE int64_t positions() const { return max_labels + 1; }
  int64_t frame_positions() const { return examples * frames * (max_labels + 1); }
};

template <class A>
struct Lattice {
  using Wide = WideFloat<A>;
  // Frames whose emissions a thread has in flight, since a load takes longer than a step.
  static constexpr int kFrames = 4;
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
    const auto may_skip = [&](int u) {
      return u > 0 && u < count &&
             batch.label(example, label_index(u)) != batch.label(example, label_index(u - 1));
    };
    // The last position has no label. It reads the blank's emission, and nothing uses the result.
    const auto column = [&](int u) { return u < count ? 1 + label_index(u) : 0; };
    const int first_frame = backward && frames > 0 ? frames - 1 : 0;
    const A* emissions = all_emissions + (example * batch.frames + first_frame) * positions;
    Position<A>* arrivals = all_arrivals ? arrivals_at(example, backward, first_frame) : nullptr;

    int before = 0, after = positions;
    for (int u = block.thread; u <= count; u += block.size) states[u] = {u ? Wide() : Wide::one()};
    const auto blank_arrival = [&](int u) {
      const Wide previous = states[before + u - (u > 0)].label;
      return states[before + u].blank +
             Wide{previous.mantissa, u ? previous.exponent : -kInfinity<A>};
    };
    A all_blanks = 0;
    const auto advance = [&](int u, bool skip, A blank_emission, A label_emission) {
      const Position<A> own = states[before + u];
      const Wide blank = blank_arrival(u);
      const Wide label = own.label + Wide{skip ? blank.mantissa : own.blank.mantissa,
                                          skip ? blank.exponent : own.blank.exponent};
      states[after + u] = {(blank * Wide::from_log2(blank_emission)).normalised(),
                           (label * Wide::from_log2(label_emission)).normalised()};
      if (all_arrivals) arrivals[u] = {blank, label};
      all_blanks += blank_emission;
    };

    const int arrivals_stride = all_arrivals ? stride : 0;
    const auto next_frame = [&] {
      emissions += stride, arrivals += arrivals_stride;
      before = after, after = positions - after;
      block.sync();  // The new state is written, and the old one is no longer read.
    };
    block.sync();  // The start state is written.

    int left = frames;
    // Where each thread has one position, a step is short enough for loads and branches to count.
    // Loads go out in batches, because waiting for one waits for all that are in flight.
    if (kOnGpu && count < block.size && left >= kFrames) {
      const bool skip = may_skip(block.thread);
      const int own_column = column(block.thread);
      struct {
        A blank[kFrames], label[kFrames];
      } ahead;
      const A* row = emissions;
      const auto fetch = [&] {
        UNROLL for (int i = 0; i < kFrames; ++i, row += stride) {
          ahead.blank[i] = row[0], ahead.label[i] = row[own_column];
          if (left >= 4 * kFrames) prefetch(row + int64_t{2 * kFrames} * stride + own_column);
        }
      };
      for (fetch(); left >= kFrames; left -= kFrames) {
        const auto now = ahead;
        if (left >= 2 * kFrames) fetch();
        UNROLL for (int i = 0; i < kFrames; ++i, next_frame()) {
          if (block.thread <= count) advance(block.thread, skip, now.blank[i], now.label[i]);
        }
      }
    }
    NO_UNROLL for (; left > 0; --left, next_frame()) {
      NO_UNROLL for (int u = block.thread; u <= count; u += block.size) {
        advance(u, may_skip(u), emissions[0], emissions[column(u)]);
      }
    }

    if (backward || block.thread != 0) return 0;
    // A NaN logit reaches every emission of its frame, the blank's too.
    return all_blanks != all_blanks ? kNaN<A> : smaller(blank_arrival(count).log(), A(-0.0));
  }
};

}  // namespace jax_ops
