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
    main.require(max_labels < INT32_MAX / 4 && frames + max_labels < INT32_MAX - 64, "is too long");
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

// Goes through the rows of a table, one a step. With kWraps, it goes on at the table's other end.
template <bool kWraps>
struct RowCursor {
  int64_t row;  // Where the row starts.
  int stride;
  int64_t table_size = 0;

  INLINE void step() {
    row += stride;
    if (kWraps) row = row < 0 ? row + table_size : row == table_size ? 0 : row;
  }
};

// For each frame t and each position u up to `last`, with own = prepare(u), calls
//   advance(own, t, row, values)
// in step t, or with kLags in step t + u. `row` is the cursor's in that step, and `values` are that
// row's entries of `table` at own.columns. They may be read several steps early. A barrier comes
// before the first step and after each.
template <bool kLags, class A, class Prepare, class Advance>
INLINE void in_lockstep(const Block& block, int frames, int last, const A* table,
                        RowCursor<kLags> cursor, Prepare prepare, Advance advance) {
  constexpr int kAhead = 4;
  const int steps = frames > 0 ? frames + kLags * last : 0;
  const auto load = [&](const auto& own, int64_t row) {
    return Ways<A>{(table + own.columns.blank)[row], (table + own.columns.label)[row]};
  };
  int step = 0;
  block.sync();
  // Where each thread has one position, a step takes less time than a load. Loads go out in
  // batches, because waiting for one waits for all that are in flight.
  if (kOnGpu && last < block.size && steps >= kAhead) {
    const auto own = prepare(smaller(block.thread, last));
    const uint32_t own_frames = block.thread <= last ? frames : 0;
    struct {
      Ways<A> values[kAhead];
    } ahead;
    auto next = cursor, far = cursor;
    UNROLL for (int i = 0; i < 2 * kAhead; ++i) far.step();
    const auto fetch = [&] {
      UNROLL for (int i = 0; i < kAhead; ++i, next.step(), far.step()) {
        ahead.values[i] = load(own, next.row);
        if (!kLags && steps - step >= 4 * kAhead) prefetch(table + own.columns.label + far.row);
      }
    };
    for (fetch(); steps - step >= kAhead; step += kAhead) {
      const auto now = ahead;
      if (steps - step >= 2 * kAhead) fetch();
      UNROLL for (int i = 0; i < kAhead; ++i, cursor.step(), block.sync()) {
        const int t = step + i - kLags * block.thread;
        if (kLags ? uint32_t(t) < own_frames : own_frames)
          advance(own, t, cursor.row, now.values[i]);
      }
    }
  }
  NO_UNROLL for (; step < steps; ++step, cursor.step(), block.sync()) {
    const int first = kLags ? larger(step - frames + 1, 0) : 0;
    const int end = kLags ? smaller(step, last) : last;
    NO_UNROLL for (int u = first + block.thread; u <= end; u += block.size) {
      const auto own = prepare(u);
      advance(own, step - kLags * u, cursor.row, load(own, cursor.row));
    }
  }
}

}  // namespace jax_ops
