// The best path through the lattice of shared/lattice.h: a maximum takes the place of each sum.
//   blank'[u] = score of blank   + max(blank[u], label[u - 1])
//   label'[u] = score of label u + max(label[u], blank[u], label[u - 1] if it is another class)
// Of equal terms the first wins. Every path has each frame's normaliser once, so the scores need
// none. ctc_align.py makes the same additions, so every backend finds the same path.
#include "shared/lockstep.h"

namespace jax_ops {
namespace {

// A sum along a path, and what rounding has taken from it.
template <class A>
struct Score {
  A sum = -kInfinity<A>, lost = 0;

  INLINE Score plus(A x) const {
    const A total = sum + x, added = total - sum;
    return {total, total > -kInfinity<A> ? lost + ((sum - (total - added)) + (x - added)) : 0};
  }
  INLINE bool beats(const Score& other) const {
    return (sum - other.sum) + (lost - other.lost) > 0;
  }
};

// Where a position's two states came from, as bits.
enum Move : uint8_t { kBlankFromLabel = 1, kLabelFromBlank = 2, kLabelFromLabel = 4 };

template <class A>
struct BestPath {
  using State = Ways<Score<A>>;
  // A position's moves for this many frames lie together, so the way back seldom misses the cache.
  static constexpr int kRun = 8;
  Lengths lengths;
  int32_t blank;
  const A* all_scores;        // [example, frame, (blank, labels...)]
  const int32_t* all_labels;  // [example, label]
  int32_t* all_paths;         // [example, frame]
  uint8_t* all_moves;         // [example, frame / kRun, position, frame % kRun]
  State* spare_states;        // [example, 2, position]

  INLINE void operator()(Block& block, int64_t example) const {
    walk_with_states(*this, block, example, spare_states + example * 2 * lengths.positions());
  }

  INLINE void walk(const Block& block, int64_t example, State* states) const {
    const int frames = lengths.frame_count(example), count = lengths.label_count(example);
    const int positions = int(lengths.positions());
    const A* scores = all_scores + example * lengths.frames * positions;
    const int32_t* labels = all_labels + example * lengths.max_labels;
    int32_t* path = all_paths + example * lengths.frames;
    uint8_t* moves = all_moves + example * ((lengths.frames + kRun - 1) / kRun) * positions * kRun;
    const auto move = [&](uint32_t t, int u) -> uint8_t& {
      return moves[(int64_t{t / kRun} * positions + u) * kRun + t % kRun];
    };
    const auto before = [&](int t, int u) -> State& { return states[(t & 1) * positions + u]; };
    const auto label_behind = [&](int t, int u) { return u ? before(t, u - 1).label : Score<A>(); };

    struct Own {
      Ways<int> columns;
      int u;
      bool may_skip;
    };
    for (int u = block.thread; u <= count; u += block.size) {
      before(0, u) = {u ? Score<A>() : Score<A>{0}, {}};
    }
    in_lockstep<false>(
        block, frames, count, scores, {0, positions},
        [&](int u) {
          return Own{
              {0, smaller(u + 1, count)}, u, u > 0 && u < count && labels[u] != labels[u - 1]};
        },
        [&](const Own& own, int t, int64_t, const Ways<A>& score) {
          State best = before(t, own.u);
          const Score<A> behind = label_behind(t, own.u);
          uint8_t from = 0;
          if (best.blank.beats(best.label)) best.label = best.blank, from = kLabelFromBlank;
          if (own.may_skip && behind.beats(best.label)) best.label = behind, from = kLabelFromLabel;
          if (behind.beats(best.blank)) best.blank = behind, from |= kBlankFromLabel;
          before(t + 1, own.u) = {best.blank.plus(score.blank), best.label.plus(score.label)};
          move(t, own.u) = from;
        });

    const Score<A> last_blank = before(frames, count).blank,
                   last_label = label_behind(frames, count);
    bool on_label = last_label.beats(last_blank);
    const int known = on_label || last_blank.sum > -kInfinity<A> ? frames : 0;
    if (block.thread == 0) {
      for (int t = known - 1, u = count - on_label; t >= 0; --t) {
        path[t] = on_label ? u : -1;
        const int from = move(t, u) & (on_label ? ~kBlankFromLabel : kBlankFromLabel);
        u -= (from & ~kLabelFromBlank) != 0;
        on_label = from ? from != kLabelFromBlank : on_label;
      }
    }
    block.sync();  // The path's positions are written.
    for (int64_t t = block.thread; t < lengths.frames; t += block.size) {
      path[t] = t >= known ? -1 : path[t] < 0 ? blank : labels[path[t]];
    }
  }

  static void run(const Call& call) {
    const Lengths lengths(call, 1, call.operand("labels").extent(1));
    const int64_t examples = lengths.examples, positions = lengths.max_labels + 1;
    const int64_t moves = examples * ceil_div(lengths.frames, kRun) * positions * kRun;
    const int64_t state_bytes = 2 * positions * sizeof(State);
    const BestPath op{lengths,
                      int32_t(call.integer("blank")),
                      data_of<A>(call.operand("scores").sized(lengths.frame_positions())),
                      data_of<int32_t>(call.operand("labels").sized(examples * lengths.max_labels)),
                      data_of<int32_t>(call.result("path").sized(examples * lengths.frames)),
                      data_of<uint8_t>(call.result("moves").sized(moves)),
                      reinterpret_cast<State*>(
                          data_of<uint8_t>(call.result("states").sized(examples * state_bytes)))};
    launch(call, plan_blocks(examples, positions, state_bytes), op);
  }
};

const Target align("ctc_align", "scores logit_lengths labels label_lengths", "path moves states",
                   dispatch<BestPath, float, double>);

}  // namespace
}  // namespace jax_ops
