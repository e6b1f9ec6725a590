// loss = -log P, where P sums the probabilities of all paths through blank 0, label 0, blank 1, ...
// Position u holds blank u and label u. The probability of arriving there at a frame is
//   blank'[u] = blank[u] + label[u - 1]
//   label'[u] = label[u] + blank[u] + (label[u - 1], if labels u and u - 1 differ)
// and times that frame's emission it is the next state. The same recurrence runs backward in time
// over the reversed labels. A state's share of P is the product of its two arrivals and its
// emission, and dlogits[t, k] = softmax[t, k] - (the share of class k's states at frame t).
#include "core/logsumexp.h"
#include "core/rows.h"
#include "core/wide_float.h"

namespace jax_ops {
namespace {

template <class A>
struct alignas(16) Position {
  WideFloat<A> blank, label;

  template <class Lanes>
  INLINE void combine(const Lanes& lanes) {
    blank.combine(lanes);
    label.combine(lanes);
  }
};

// Chains the positions that have the same label, so that one thread adds them up in order.
struct Link {
  int32_t next;   // After position i in its chain, or -1.
  int32_t start;  // Of chain i, or -1 after the last chain.
};

// Lengths and labels are clamped into range here. The caller makes the bad examples NaN.
struct Batch {
  int64_t examples, frames, classes, max_labels, blank;
  const int32_t *frame_counts, *labels, *label_counts;
  Divisor by_frames;

  template <size_t Count>
  Batch(const Call& call, const std::array<Tensor, Count>& operands)
      : frames(operands[0].extent(2)),
        classes(operands[0].extent(1)),
        max_labels(operands[2].extent(1)),
        blank(call.integer("blank")),
        by_frames(frames) {
    examples = operands[0].size(0, operands[0].rank - 2);
    operands[0].require(0 <= blank && blank < classes, "has no class `blank`");
    operands[0].require(frames <= INT32_MAX && max_labels < INT32_MAX / 2, "is too long");
    frame_counts = data_of<int32_t>(operands[1].sized(examples));
    labels = data_of<int32_t>(operands[2].sized(examples * max_labels));
    label_counts = data_of<int32_t>(operands[3].sized(examples));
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

// What the forward call leaves for the backward one.
template <class A>
struct Saved {
  A* loss;                // [example]
  A* normalisers;         // [example, frame, (max, log of sum)]
  A* emissions;           // [example, frame, (blank, labels...)], log2 of the probability
  Position<A>* arrivals;  // [example, direction, frame, position], or null
  Link* links;            // [example, position]

  Saved(const Batch& batch, const Tensor* tensors, bool for_gradient)
      : loss(data_of<A>(tensors[0].sized(batch.examples))),
        normalisers(floats_in(tensors[1].sized(batch.examples * batch.frames * 2))),
        emissions(floats_in(tensors[2].sized(batch.frame_positions()))),
        arrivals(nullptr),
        links(nullptr) {
    if (!for_gradient) return;
    arrivals =
        reinterpret_cast<Position<A>*>(floats_in(tensors[3].sized(batch.frame_positions() * 8)));
    links = reinterpret_cast<Link*>(
        data_of<int32_t>(tensors[4].sized(batch.examples * (batch.max_labels + 1) * 2)));
  }

  // JAX sees these buffers as integers, except in stored programs.
  static A* floats_in(const Tensor& tensor) {
    const DType bits = sizeof(A) == 4 ? DType::kU32 : DType::kU64;
    return tensor.dtype == bits ? static_cast<A*>(tensor.data) : data_of<A>(tensor);
  }

  INLINE Position<A>* arrivals_at(const Batch& batch, int64_t example, bool backward,
                                  int64_t frame) const {
    return arrivals + ((example * 2 + backward) * batch.frames + frame) * batch.positions();
  }
};

template <class V, class T>
Plan plan_frames(const Batch& batch, const Tensor& logits, Array<T>& staged) {
  Work work = Rows<V>(logits, logits.rank - 1).work();
  work.side_items = ceil_div(batch.max_labels + 1, 2);  // A position is half the work of a pack.
  work.packs_per_thread = 4;
  return plan_teams<V>(work, staged);
}

// A team a frame: the log-softmax, kept only for the blank and the example's labels.
template <class T>
struct Emissions {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  Batch batch;
  Saved<A> saved;
  Array<T> logits;

  INLINE void operator()(Team& team, int64_t row) const {
    const int64_t example = batch.by_frames.divide(row), first = row * batch.classes;
    if (row - example * batch.frames >= batch.frame_count(example)) return;
    LogSumExp<A> softmax;
    Range<V>(team, first, int(batch.classes))
        .each([&](const auto& at, const V& x) { softmax.add(inside(at, x, -kInfinity<A>)); },
              logits);
    softmax = team.reduce(softmax);
    const A max = softmax.reference(), log_sum = softmax.sum == 0 ? A(0) : std::log(softmax.sum);
    if (team.rank == 0) saved.normalisers[2 * row] = max, saved.normalisers[2 * row + 1] = log_sum;
    const int count = batch.label_count(example);
    UNROLL_BY_4 for (int i = team.rank; i <= count; i += team.size) {
      const A x = logits.template get<A>(first + (i ? batch.label(example, i - 1) : batch.blank));
      saved.emissions[row * batch.positions() + i] = (x - max - log_sum) * A(kLog2E);
    }
  }
};

// A team for each example and direction, which meets once a frame.
template <class A>
struct Lattice {
  using Wide = WideFloat<A>;
  // Frames whose emissions a thread has in flight, since a load takes longer than a step.
  static constexpr int kAhead = 4;
  Batch batch;
  Saved<A> saved;
  Position<A>* spare_states;  // [task, 2, position], for when the team has no scratch.
  int directions;

  INLINE void operator()(Team& team, int64_t task) const {
    // Two calls, so that the compiler knows which kind of memory each one reads.
    if (team.scratch()) return walk(team, task, static_cast<Position<A>*>(team.scratch()));
    walk(team, task, spare_states + task * 2 * batch.positions());
  }

  INLINE void walk(Team& team, int64_t task, Position<A>* states) const {
    const int64_t example = directions == 2 ? task / 2 : task;
    const bool backward = directions == 2 && task % 2;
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
    const A* emissions = saved.emissions + (example * batch.frames + first_frame) * positions;
    Position<A>* arrivals =
        saved.arrivals ? saved.arrivals_at(batch, example, backward, first_frame) : nullptr;

    int before = 0, after = positions;
    for (int u = team.rank; u <= count; u += team.size) states[u] = {u ? Wide() : Wide::one()};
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
      if (saved.arrivals) arrivals[u] = {blank, label};
      all_blanks += blank_emission;
    };

    const int arrivals_stride = saved.arrivals ? stride : 0;
    const auto next_frame = [&] {
      emissions += stride, arrivals += arrivals_stride;
      before = after, after = positions - after;
      team.sync_block();  // The new state is written, and the old one is no longer read.
    };
    team.sync_block();  // The start state is written.

    int left = frames;
    // Where each thread has one position, a step is short enough for loads and branches to count.
    // Loads go out in batches, because waiting for one waits for all that are in flight.
    if (kOnGpu && count < team.size && left >= kAhead) {
      const bool skip = may_skip(team.rank);
      const int own_column = column(team.rank);
      struct {
        A blank[kAhead], label[kAhead];
      } ahead;
      const A* row = emissions;
      const auto fetch = [&] {
        UNROLL for (int i = 0; i < kAhead; ++i, row += stride) {
          ahead.blank[i] = row[0], ahead.label[i] = row[own_column];
          if (left >= 4 * kAhead) prefetch(row + int64_t{2 * kAhead} * stride + own_column);
        }
      };
      for (fetch(); left >= kAhead; left -= kAhead) {
        const auto now = ahead;
        if (left >= 2 * kAhead) fetch();
        UNROLL for (int i = 0; i < kAhead; ++i, next_frame()) {
          if (team.rank <= count) advance(team.rank, skip, now.blank[i], now.label[i]);
        }
      }
    }
    NO_UNROLL for (; left > 0; --left, next_frame()) {
      NO_UNROLL for (int u = team.rank; u <= count; u += team.size) {
        advance(u, may_skip(u), emissions[0], emissions[column(u)]);
      }
    }

    if (backward) return link_labels(team, example, count, states);
    // A NaN logit reaches every emission of its frame, the blank's too.
    if (team.rank == 0) {
      saved.loss[example] =
          all_blanks != all_blanks ? kNaN<A> : larger(-blank_arrival(count).log(), A(0));
    }
  }

  INLINE void link_labels(const Team& team, int64_t example, int count, Position<A>* spare) const {
    Link* links = saved.links + example * batch.positions();
    const auto starts_chain = [&](int u) -> A& { return spare[u].label.mantissa; };
    for (int u = team.rank; u < count; u += team.size) {
      const int label = batch.label(example, u);
      int next = u + 1, previous = u - 1;
      while (next < count && batch.label(example, next) != label) ++next;
      while (previous >= 0 && batch.label(example, previous) != label) --previous;
      links[u].next = next < count ? next : -1;
      starts_chain(u) = previous < 0;
    }
    team.sync_block();  // Every start is marked.
    // Listing the starts together lets a team walk all chains at once.
    for (int u = team.rank; u < count; u += team.size) {
      int chain = 0;
      for (int v = 0; v < u; ++v) chain += starts_chain(v) != 0;
      const bool starts = starts_chain(u) != 0;
      links[starts ? chain : count - 1 - (u - chain)].start = starts ? u : -1;
    }
  }
};

template <class T>
struct Forward {
  using A = Arithmetic<T>;

  static void run(const Call& call) {
    const auto operands =
        call.operands("logits", "logit_lengths", "labels", "label_lengths", "origin");
    const auto results =
        call.results("loss", "normalisers", "emissions", "arrivals", "links", "states");
    const Batch batch(call, operands);
    const int directions = call.integer("for_gradient") ? 2 : 1;
    const Saved<A> saved(batch, results.data(), directions == 2);
    const int64_t tasks = batch.examples * directions, positions = batch.max_labels + 1;
    A* states = data_of<A>(results[5].sized(tasks * 2 * positions * 4));

    Emissions<T> emissions{batch, saved, Array<T>(operands[0])};
    launch(call, plan_frames<VecOf<T>>(batch, operands[0], emissions.logits), emissions);
    launch<Budget<64, 1024>>(
        call, plan_blocks(tasks, positions, 2 * positions * sizeof(Position<A>)),
        Lattice<A>{batch, saved, reinterpret_cast<Position<A>*>(states), directions});
  }
};

// A team a frame: writes the softmax, then corrects the classes that have a state.
template <class T>
struct Gradient {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  using Wide = WideFloat<A>;
  Batch batch;
  Saved<A> saved;
  const A* cotangents;
  Array<T> logits, gradient;

  INLINE void operator()(Team& team, int64_t row) const {
    const int64_t example = batch.by_frames.divide(row), frame = row - example * batch.frames;
    const int64_t first = row * batch.classes;
    const Range<V> range(team, first, int(batch.classes));
    const A loss = saved.loss[example], cotangent = cotangents[example];
    const bool padding = frame >= batch.frame_count(example);
    if (padding || !(loss < kInfinity<A>)) {
      const bool spoiled = !padding && (loss != loss || cotangent != cotangent);
      return range.each([&](const auto& at) { gradient.store(at, V(spoiled ? kNaN<A> : A(0))); });
    }

    const A max = saved.normalisers[2 * row], log_sum = saved.normalisers[2 * row + 1];
    const A factor = cotangent * exponential(-log_sum);
    range.each(
        [&](const auto& at, const V& x) { gradient.store(at, factor * exponential(x - max)); },
        logits);

    const int count = batch.label_count(example);
    const Position<A>* forward = saved.arrivals_at(batch, example, false, frame);
    const Position<A>* backward = saved.arrivals_at(batch, example, true, frame);
    const A* emissions = saved.emissions + row * batch.positions();
    const auto through_label = [&](int u) {
      return forward[u].label * backward[count - 1 - u].label;
    };
    // Every frame's shares add up to P. Dividing by the frame's own total cancels the rounding
    // errors that they have in common.
    Position<A> paths;
    if (team.rank == 0) paths.blank = forward[count].blank * backward[0].blank;
    // Unrolled, because each turn would otherwise wait for memory alone.
    UNROLL_BY_4 for (int u = team.rank; u < count; u += team.size) {
      paths.blank = paths.blank + forward[u].blank * backward[count - u].blank;
      paths.label = paths.label + through_label(u) * Wide::from_log2(emissions[1 + u]);
    }
    paths = team.reduce(paths);  // After this, the softmax is written too.
    const Wide blanks = paths.blank * Wide::from_log2(emissions[0]), all = blanks + paths.label;
    const auto correct = [&](int64_t k, const Wide& through) {
      const A share = through.relative_to(all.exponent) / all.mantissa;
      const A scaled_softmax = factor * exponential(logits.template get<A>(first + k) - max);
      gradient.set(first + k, scaled_softmax - cotangent * share);
    };

    if (team.rank == 0) correct(batch.blank, blanks);
    const Link* links = saved.links + example * batch.positions();
    for (int chain = team.rank; chain < count; chain += team.size) {
      const int u = links[chain].start;
      if (u < 0 || u >= count) break;
      Wide through;
      for (int v = u, last = -1; last < v && v < count; last = v, v = links[v].next) {
        through = through + through_label(v);
      }
      correct(batch.label(example, u), through * Wide::from_log2(emissions[1 + u]));
    }
  }

  static void run(const Call& call) {
    const auto operands =
        call.operands("logits", "logit_lengths", "labels", "label_lengths", "loss", "normalisers",
                      "emissions", "arrivals", "links", "cotangent", "origin");
    const Batch batch(call, operands);
    Gradient op{batch,
                {batch, operands.data() + 4, true},
                data_of<A>(operands[9].sized(batch.examples)),
                Array<T>(operands[0]),
                {call.results("gradient")[0], operands[0].size()}};
    launch(call, plan_frames<V>(batch, operands[0], op.logits), op);
  }
};

const Target forward("ctc_loss", kForFloats<Forward>);
const Target gradient("ctc_gradient", kForFloats<Gradient>);

}  // namespace
}  // namespace jax_ops
