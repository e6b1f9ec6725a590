// What the speech lattices share. One block takes an example, and goes through its frames in steps
// that each need the one before. Its threads share the positions, 0 to the number of labels.
#pragma once

#include "loop/team.h"

namespace jax_ops {

// Lengths are clamped into range here. The caller makes the bad examples NaN.
struct Lengths {
  int64_t examples, frames, max_labels;
  const int32_t *frame_counts, *label_counts;

  // The first operand has the examples' dimensions, the frames, and then `inner_rank` more.
  Lengths(const Call& call, int inner_rank, int64_t max_labels) : max_labels(max_labels) {
    const Buffer& main = call.first_operand();
    frames = main.extent(inner_rank + 1);
    examples = main.size(0, main.rank - inner_rank - 1);
    main.require(max_labels < INT32_MAX / 2 && frames + max_labels < INT32_MAX - 64, "is too long");
    frame_counts = data_of<int32_t>(call.operand("logit_lengths").sized(examples));
    label_counts = data_of<int32_t>(call.operand("label_lengths").sized(examples));
  }

  INLINE int frame_count(int64_t example) const {
    return int(clamp<int64_t>(frame_counts[example], 0, frames));
  }
  INLINE int label_count(int64_t example) const {
    return int(clamp<int64_t>(label_counts[example], 0, max_labels));
  }
  INLINE int64_t positions() const { return max_labels + 1; }
  int64_t frame_positions() const { return examples * frames * (max_labels + 1); }
};

// One value for each way out of a position.
template <class T>
struct alignas(sizeof(T) < 8 ? 8 : 16) Ways {
  T blank, label;
};

// Calls op.walk with two states for each position: in the block's scratch, or else in `spare`.
template <class Op, class State>
INLINE void walk_with_states(const Op& op, const Block& block, int64_t task, State* spare) {
  // Two calls, so that the compiler knows which kind of memory each one reads.
  if (block.scratch()) return op.walk(block, task, static_cast<State*>(block.scratch()));
  op.walk(block, task, spare);
}

// For each frame t and each position u up to `last`, with own = prepare(u), calls
//   advance(own, t, load(own, t))
// in step t + kLag * u. A barrier comes before the first step and after each. `load` may be called
// early, or to no purpose, so it must not read what another call of `advance` writes.
template <int kLag, class Prepare, class Load, class Advance>
INLINE void in_lockstep(const Block& block, int frames, int last, Prepare prepare, Load load,
                        Advance advance) {
  using Loaded = decltype(load(prepare(0), 0));
  constexpr int kAhead = sizeof(Loaded) > 8 ? 4 : 8;
  const int steps = frames > 0 ? frames + kLag * last : 0;
  int step = 0;
  block.sync();
  // Where each thread has one position, a step takes less time than a load. Loads go out in
  // batches, because waiting for one waits for all that are in flight.
  if (kOnGpu && last < block.size && steps >= kAhead) {
    const int u = smaller(block.thread, last);
    const uint32_t own_frames = block.thread <= last ? frames : 0;
    const auto own = prepare(u);
    struct {
      Loaded at[kAhead];
    } ahead{};
    const auto fetch = [&](int t) {
      UNROLL for (int i = 0; i < kAhead; ++i) {
        if (uint32_t(t + i) < own_frames) ahead.at[i] = load(own, t + i);
      }
    };
    for (fetch(-kLag * u); step + kAhead <= steps; step += kAhead) {
      const auto now = ahead;
      const int t = step - kLag * u;
      fetch(t + kAhead);
      UNROLL for (int i = 0; i < kAhead; ++i, block.sync()) {
        if (uint32_t(t + i) < own_frames) advance(own, t + i, now.at[i]);
      }
    }
  }
  NO_UNROLL for (; step < steps; ++step, block.sync()) {
    const int first = kLag ? larger(step - frames + 1, 0) : 0;
    const int end = kLag ? smaller(step, last) : last;
    NO_UNROLL for (int u = first + block.thread; u <= end; u += block.size) {
      const auto own = prepare(u);
      advance(own, step - kLag * u, load(own, step - kLag * u));
    }
  }
}

}  // namespace jax_ops
