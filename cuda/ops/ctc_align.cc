// This kernel finds the Viterbi path through the lattice of shared/ctc_lattice.h, in which a
// maximum replaces each sum:
//   blank'[u] = score of blank   + max(blank[u], label[u - 1])
//   label'[u] = score of label u + max(label[u], blank[u], label[u - 1] if it is another class)
// A tie goes to the first term. Every path includes each frame's normalizer exactly once, so the
// scores need no normalization. ctc_align.py makes the same additions, so every backend finds the
// same path.
#include "shared/wavefront.h"

namespace jax_ops {
namespace {

// A compensated sum of scores along a path: `error` accumulates the rounding errors of `sum`.
template <class A>
struct PathScore {
  A sum = -kInfinity<A>, error = 0;

  INLINE PathScore plus(A x) const {
    const A total = sum + x, added = total - sum;
    return {total, total > -kInfinity<A> ? error + ((sum - (total - added)) + (x - added)) : 0};
  }
  INLINE bool beats(const PathScore& other) const {
    return (sum - other.sum) + (error - other.error) > 0;
  }
};

// The bits of a backpointer, which say where a position's two states came from.
enum Backpointer : uint8_t { kBlankFromLabel = 1, kLabelFromBlank = 2, kLabelFromLabel = 4 };

template <class A>
struct BestPath {
  using State = BlankAndLabel<PathScore<A>>;
  // A position's backpointers for this many frames are contiguous, so that backtracking seldom
  // misses the cache.
  static constexpr int kFramesPerGroup = 8;
  Lengths lengths;
  int32_t blank;
  const A* all_scores;        // [example, frame, (blank, labels...)]
  const int32_t* all_labels;  // [example, label]
  int32_t* all_paths;         // [example, frame]
  // The backpointers have the shape
  // [example, frame / kFramesPerGroup, position, frame % kFramesPerGroup].
  uint8_t* all_backpointers;
  State* global_states;  // [example, 2, position]

  INLINE void operator()(Block& block, int64_t example) const {
    run_with_states(*this, block, example, global_states + example * 2 * lengths.positions());
  }

  INLINE void run_lattice(const Block& block, int64_t example, State* states) const {
    const int frames = lengths.frame_count(example), label_count = lengths.label_count(example);
    const int positions = int(lengths.positions());
    const A* scores = all_scores + example * lengths.frames * positions;
    const int32_t* labels = all_labels + example * lengths.max_labels;
    int32_t* path = all_paths + example * lengths.frames;
    uint8_t* backpointers =
        all_backpointers + example * ((lengths.frames + kFramesPerGroup - 1) / kFramesPerGroup) *
                               positions * kFramesPerGroup;
    const auto backpointer = [&](uint32_t t, int u) -> uint8_t& {
      return backpointers[(int64_t{t / kFramesPerGroup} * positions + u) * kFramesPerGroup +
                          t % kFramesPerGroup];
    };
    const auto state_before = [&](int t, int u) -> State& {
      return states[(t & 1) * positions + u];
    };
    const auto previous_label = [&](int t, int u) {
      return u ? state_before(t, u - 1).label : PathScore<A>();
    };

    for (int u = block.thread_rank; u <= label_count; u += block.size) {
      state_before(0, u) = {u ? PathScore<A>() : PathScore<A>{0}, {}};
    }
    run_wavefront<false>(
        block, frames, label_count, scores, {0, positions},
        [&](int u) {
          return PositionInfo{{0, smaller(u + 1, label_count)},
                              u,
                              u > 0 && u < label_count && labels[u] != labels[u - 1]};
        },
        [&](const PositionInfo& info, int t, int64_t, const BlankAndLabel<A>& score) {
          State best = state_before(t, info.u);
          const PathScore<A> previous = previous_label(t, info.u);
          uint8_t from = 0;
          if (best.blank.beats(best.label)) best.label = best.blank, from = kLabelFromBlank;
          if (info.may_skip && previous.beats(best.label))
            best.label = previous, from = kLabelFromLabel;
          if (previous.beats(best.blank)) best.blank = previous, from |= kBlankFromLabel;
          state_before(t + 1, info.u) = {best.blank.plus(score.blank),
                                         best.label.plus(score.label)};
          backpointer(t, info.u) = from;
        });

    // One thread backtracks. An example with no valid path gets -1 in every frame.
    const PathScore<A> last_blank = state_before(frames, label_count).blank,
                       last_label = previous_label(frames, label_count);
    bool on_label = last_label.beats(last_blank);
    const int path_frames = on_label || last_blank.sum > -kInfinity<A> ? frames : 0;
    if (block.thread_rank == 0) {
      for (int t = path_frames - 1, u = label_count - on_label; t >= 0; --t) {
        path[t] = on_label ? u : -1;
        const int from = backpointer(t, u) & (on_label ? ~kBlankFromLabel : kBlankFromLabel);
        u -= (from & ~kLabelFromBlank) != 0;
        on_label = from ? from != kLabelFromBlank : on_label;
      }
    }
    block.sync();  // The path's positions are written.
    for (int64_t t = block.thread_rank; t < lengths.frames; t += block.size) {
      path[t] = t >= path_frames ? -1 : path[t] < 0 ? blank : labels[path[t]];
    }
  }

  static void run(const Call& call) {
    const Lengths lengths(call, 1, call.operand("labels").dim_from_end(1));
    const int64_t examples = lengths.examples, positions = lengths.max_labels + 1;
    const int64_t backpointers =
        examples * ceil_div(lengths.frames, kFramesPerGroup) * positions * kFramesPerGroup;
    const int64_t state_bytes = 2 * positions * sizeof(State);
    const BestPath op{
        lengths,
        int32_t(call.integer("blank")),
        data_of<A>(call.operand("scores").require_size(lengths.frame_positions())),
        data_of<int32_t>(call.operand("labels").require_size(examples * lengths.max_labels)),
        data_of<int32_t>(call.result("path").require_size(examples * lengths.frames)),
        data_of<uint8_t>(call.result("moves").require_size(backpointers)),
        reinterpret_cast<State*>(
            data_of<uint8_t>(call.result("states").require_size(examples * state_bytes)))};
    launch(call, plan_blocks(examples, positions, state_bytes), op);
  }
};

const Target align("ctc_align", "scores logit_lengths labels label_lengths", "path moves states",
                   dispatch<BestPath, float, double>);

}  // namespace
}  // namespace jax_ops
