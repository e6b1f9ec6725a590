// This file has the dynamic-programming loop that the speech lattices share. One block handles one
// example, as a wavefront: a sequence of steps, each of which depends on the one before. A position
// is the number of labels emitted so far, from 0 to the example's label count. The block's threads
// divide the positions among them.
#pragma once

#include "loop/thread_group.h"

namespace jax_ops {

// The sizes of a batch and the lengths of its examples. The lengths are clamped into range here,
// and the Python caller turns the results of invalid examples into NaN.
struct Lengths {
  int64_t examples, frames, max_labels;
  const int32_t *frame_counts, *label_counts;

  // The first operand has the batch dimensions, then the frames, and then `inner_rank` more
  // dimensions.
  Lengths(const Call& call, int inner_rank, int64_t max_labels) : max_labels(max_labels) {
    const Buffer& main = call.first_operand();
    frames = main.dim_from_end(inner_rank + 1);
    examples = main.size(0, main.rank - inner_rank - 1);
    main.require(max_labels < INT32_MAX / 4 && frames + max_labels < INT32_MAX - 64, "is too long");
    frame_counts = data_of<int32_t>(call.operand("logit_lengths").require_size(examples));
    label_counts = data_of<int32_t>(call.operand("label_lengths").require_size(examples));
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

// Holds one value for the blank and one for the label, which are the two transitions from a
// position.
template <class T>
struct alignas(sizeof(T) < 8 ? 8 : 16) BlankAndLabel {
  T blank, label;
};

// What a thread needs to know about position u in every step.
struct PositionInfo {
  BlankAndLabel<int> columns;  // The position reads these columns of the table.
  int u;
  bool may_skip = false;  // In CTC, label u may directly follow label u - 1, with no blank between.
};

// Calls op.run_lattice with room for two states per position. The states are in the block's shared
// memory if they fit, and otherwise in `global_states`.
template <class Op, class State>
INLINE void run_with_states(const Op& op, const Block& block, int64_t task, State* global_states) {
  // There are two calls, so that the compiler knows the address space of the states in each.
  if (block.scratch()) return op.run_lattice(block, task, static_cast<State*>(block.scratch()));
  op.run_lattice(block, task, global_states);
}

// Moves through a table by one row per step. With kWraps, it wraps around at the table's ends.
template <bool kWraps>
struct RowCursor {
  int64_t row;  // This is the offset of the row's first element.
  int stride;
  int64_t table_size = 0;

  INLINE void step() {
    row += stride;
    if (kWraps) row = row < 0 ? row + table_size : row == table_size ? 0 : row;
  }
};

// For each frame t and each position u up to `last`, calls
//   advance(info, t, row, values)
// where info = prepare(u) is a PositionInfo. The call is made in step t, or with kDiagonal in step
// t + u, so that a step is an anti-diagonal. `row` is the cursor's row in that step, and `values`
// are that row's entries of `table` at info.columns. The values may be loaded several steps early.
// The block synchronizes before the first step and after each step.
template <bool kDiagonal, class A, class Prepare, class Advance>
INLINE void run_wavefront(const Block& block, int frames, int last, const A* table,
                          RowCursor<kDiagonal> cursor, Prepare prepare, Advance advance) {
  constexpr int kStepsPerBatch = 4;
  const int steps = frames > 0 ? frames + kDiagonal * last : 0;
  const auto load = [&](const auto& info, int64_t row) {
    return BlankAndLabel<A>{(table + info.columns.blank)[row], (table + info.columns.label)[row]};
  };
  int step = 0;
  block.sync();
  // If each thread has one position, a step takes less time than a global load, so the loads are
  // software-pipelined. They are issued in batches, because waiting for one load waits for all that
  // are in flight.
  if (kOnGpu && last < block.size && steps >= kStepsPerBatch) {
    const auto info = prepare(smaller(block.thread_rank, last));
    const uint32_t thread_frames = block.thread_rank <= last ? frames : 0;
    struct {
      BlankAndLabel<A> values[kStepsPerBatch];
    } loaded;
    auto load_cursor = cursor, prefetch_cursor = cursor;
    UNROLL for (int i = 0; i < 2 * kStepsPerBatch; ++i) prefetch_cursor.step();
    const auto fetch = [&] {
      UNROLL for (int i = 0; i < kStepsPerBatch; ++i, load_cursor.step(), prefetch_cursor.step()) {
        loaded.values[i] = load(info, load_cursor.row);
        if (!kDiagonal && steps - step >= 4 * kStepsPerBatch)
          prefetch(table + info.columns.label + prefetch_cursor.row);
      }
    };
    for (fetch(); steps - step >= kStepsPerBatch; step += kStepsPerBatch) {
      const auto current = loaded;
      if (steps - step >= 2 * kStepsPerBatch) fetch();
      UNROLL for (int i = 0; i < kStepsPerBatch; ++i, cursor.step(), block.sync()) {
        const int t = step + i - kDiagonal * block.thread_rank;
        if (kDiagonal ? uint32_t(t) < thread_frames : thread_frames)
          advance(info, t, cursor.row, current.values[i]);
      }
    }
  }
  NO_UNROLL for (; step < steps; ++step, cursor.step(), block.sync()) {
    const int first = kDiagonal ? larger(step - frames + 1, 0) : 0;
    const int end = kDiagonal ? smaller(step, last) : last;
    NO_UNROLL for (int u = first + block.thread_rank; u <= end; u += block.size) {
      const auto info = prepare(u);
      advance(info, step - kDiagonal * u, cursor.row, load(info, cursor.row));
    }
  }
}

}  // namespace jax_ops
