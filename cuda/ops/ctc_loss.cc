// loss = -log P, where P sums the probabilities of all paths through the lattice. A state's share
// of P is the product of its two arrivals and its emission, and
//   dlogits[t, k] = softmax[t, k] - (the share of class k's states at frame t).
#include "loop/rows.h"
#include "shared/lattice.h"
#include "simd/logsumexp.h"

namespace jax_ops {
namespace {

// Chains the positions that have the same label, so that one thread adds them up in order.
struct Link {
  int32_t next;   // After position i in its chain, or -1.
  int32_t start;  // Of chain i, or -1 after the last chain.
};

// What the forward call leaves for the backward one.
template <class A>
struct Saved : Lattice<A> {
  A* loss;                // [example]
  A* normalisers;         // [example, frame, (max, log of sum)]
  Link* links = nullptr;  // [example, position]

  // `find` is Call::result for the forward call, and Call::operand for the backward one.
  Saved(const Call& call, decltype(&Call::operand) find, bool for_gradient)
      : Lattice<A>{{call, call.operand("logits")}} {
    const Batch& batch = this->batch;
    const auto buffer = [&](auto name, int64_t size) { return (call.*find)(name).sized(size); };
    loss = data_of<A>(buffer("loss", batch.examples));
    normalisers = floats_in(buffer("normalisers", batch.examples * batch.frames * 2));
    this->all_emissions = floats_in(buffer("emissions", batch.frame_positions()));
    if (!for_gradient) return;
    this->all_arrivals =
        reinterpret_cast<Position<A>*>(floats_in(buffer("arrivals", batch.frame_positions() * 8)));
    links = reinterpret_cast<Link*>(
        data_of<int32_t>(buffer("links", batch.examples * (batch.max_labels + 1) * 2)));
  }

  // JAX sees these buffers as integers, except in stored programs.
  static A* floats_in(const Buffer& buffer) {
    const DType bits = sizeof(A) == 4 ? DType::kU32 : DType::kU64;
    return buffer.dtype == bits ? static_cast<A*>(buffer.data) : data_of<A>(buffer);
  }
};

template <class V, class T>
Plan plan_frames(const Batch& batch, const Buffer& logits, Array<T>& staged) {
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
  Saved<A> saved;
  Array<T> logits;

  INLINE void operator()(Team& team, int64_t row) const {
    const Batch& batch = saved.batch;
    const int64_t example = batch.by_frames.divide(row), first = row * batch.classes;
    if (row - example * batch.frames >= batch.frame_count(example)) return;
    LogSumExp<A> softmax;
    Range<V>(team, first, int(batch.classes))
        .each([&](const auto& at, const V& x) { softmax.add(inside(at, x, -kInfinity<A>)); },
              logits);
    softmax = team.reduce(softmax);
    const A max = softmax.reference(), log_sum = softmax.sum == 0 ? A(0) : std::log(softmax.sum);
    if (team.thread == 0)
      saved.normalisers[2 * row] = max, saved.normalisers[2 * row + 1] = log_sum;
    const int count = batch.label_count(example);
    UNROLL_BY_4 for (int i = team.thread; i <= count; i += team.size) {
      const A x = logits.template get<A>(first + (i ? batch.label(example, i - 1) : batch.blank));
      saved.all_emissions[row * batch.positions() + i] = (x - max - log_sum) * A(kLog2E);
    }
  }
};

// A block for each example and direction. The forward one gives the loss.
template <class A>
struct Walks {
  Saved<A> saved;
  Position<A>* spare_states;  // [task, 2, position], for when the block has no scratch.
  int directions;

  INLINE void operator()(Block& block, int64_t task) const {
    walk_with_states(*this, block, task, spare_states + task * 2 * saved.batch.positions());
  }

  INLINE void walk(const Block& block, int64_t task, Position<A>* states) const {
    const int64_t example = directions == 2 ? task / 2 : task;
    const bool backward = directions == 2 && task % 2;
    const A log_total = saved.walk(block, example, backward, states);
    if (backward) return link_labels(block, example, states);
    if (block.thread == 0) saved.loss[example] = -log_total;
  }

  INLINE void link_labels(const Block& block, int64_t example, Position<A>* spare) const {
    const Batch& batch = saved.batch;
    const int count = batch.label_count(example);
    Link* links = saved.links + example * batch.positions();
    const auto starts_chain = [&](int u) -> A& { return spare[u].label.mantissa; };
    for (int u = block.thread; u < count; u += block.size) {
      const int label = batch.label(example, u);
      int next = u + 1, previous = u - 1;
      while (next < count && batch.label(example, next) != label) ++next;
      while (previous >= 0 && batch.label(example, previous) != label) --previous;
      links[u].next = next < count ? next : -1;
      starts_chain(u) = previous < 0;
    }
    block.sync();  // Every start is marked.
    // Listing the starts together lets a team walk all chains at once.
    for (int u = block.thread; u < count; u += block.size) {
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
    const Buffer& logits = call.operand("logits");
    const int directions = call.integer("for_gradient") ? 2 : 1;
    const Saved<A> saved(call, &Call::result, directions == 2);
    const int64_t tasks = saved.batch.examples * directions, positions = saved.batch.max_labels + 1;
    A* states = data_of<A>(call.result("states").sized(tasks * 2 * positions * 4));

    Emissions<T> emissions{saved, Array<T>(logits)};
    launch(call, plan_frames<VecOf<T>>(saved.batch, logits, emissions.logits), emissions);
    launch(call, plan_blocks(tasks, positions, 2 * positions * sizeof(Position<A>)),
           Walks<A>{saved, reinterpret_cast<Position<A>*>(states), directions});
  }
};

// A team a frame: writes the softmax, then corrects the classes that have a state.
template <class T>
struct Gradient : Functor {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  using Wide = WideFloat<A>;
  Saved<A> saved{call, &Call::operand, true};
  const A* cotangents = data_of<A>(call.operand("cotangent").sized(saved.batch.examples));
  Array<T> logits = operand("logits"), gradient = result("gradient");

  INLINE void operator()(Team& team, int64_t row) const {
    const Batch& batch = saved.batch;
    const int64_t example = batch.by_frames.divide(row), frame = row - example * batch.frames;
    const int64_t first = row * batch.classes;
    const Range<V> range(team, first, int(batch.classes));
    const A loss = saved.loss[example], cotangent = cotangents[example];
    const bool padding = frame >= batch.frame_count(example);
    if (padding || !(loss < kInfinity<A>)) {
      const bool spoiled = !padding && cotangent != 0 && (loss != loss || cotangent != cotangent);
      return range.each([&](const auto& at) { gradient.store(at, V(spoiled ? kNaN<A> : A(0))); });
    }

    const A max = saved.normalisers[2 * row], log_sum = saved.normalisers[2 * row + 1];
    const A factor = cotangent * exponential(-log_sum);
    range.each(
        [&](const auto& at, const V& x) { gradient.store(at, factor * exponential(x - max)); },
        logits);

    const int count = batch.label_count(example);
    const Position<A>* forward = saved.arrivals_at(example, false, frame);
    const Position<A>* backward = saved.arrivals_at(example, true, frame);
    const A* emissions = saved.all_emissions + row * batch.positions();
    const auto through_label = [&](int u) {
      return forward[u].label * backward[count - 1 - u].label;
    };
    // Every frame's shares add up to P. Dividing by the frame's own total cancels the rounding
    // errors that they have in common.
    Position<A> paths;
    if (team.thread == 0) paths.blank = forward[count].blank * backward[0].blank;
    // Unrolled, because each turn would otherwise wait for memory alone.
    UNROLL_BY_4 for (int u = team.thread; u < count; u += team.size) {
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

    if (team.thread == 0) correct(batch.blank, blanks);
    const Link* links = saved.links + example * batch.positions();
    for (int chain = team.thread; chain < count; chain += team.size) {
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
    Gradient op{call};
    launch(call, plan_frames<V>(op.saved.batch, op.main, op.logits), op);
  }
};

const Target forward("ctc_loss", "logits logit_lengths labels label_lengths",
                     "loss normalisers emissions arrivals links states", kForFloats<Forward>);
const Target gradient("ctc_gradient",
                      "logits logit_lengths labels label_lengths "
                      "loss normalisers emissions arrivals links cotangent",
                      "gradient", kForFloats<Gradient>);

}  // namespace
}  // namespace jax_ops
