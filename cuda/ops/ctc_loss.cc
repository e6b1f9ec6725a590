// loss = -log P, where P is the total probability of all paths through the lattice. A state's
// posterior is the product of its forward arrival, its backward arrival and its emission, divided
// by P. The gradient is
//   dlogits[t, k] = softmax[t, k] - (the sum of the posteriors of class k's states at frame t).
#include "loop/rows.h"
#include "shared/ctc_lattice.h"
#include "simd/online_softmax.h"

namespace jax_ops {
namespace {

// The positions that have the same label form a linked list, so that one thread can add up their
// posteriors in a fixed order, without atomics.
struct Link {
  int32_t next;  // In entry i, this is the position after i in its list, or -1.
  int32_t head;  // In entry i, this is the head of list i, or -1 after the last list.
};

// The residuals, which the forward call saves for the backward call.
template <class A>
struct Residuals : Lattice<A> {
  A* loss;                // [example]
  A* normalizers;         // [example, frame, (max, log of sum)]
  Link* links = nullptr;  // [example, position]

  // `find` is Call::result for the forward call, and Call::operand for the backward one.
  Residuals(const Call& call, decltype(&Call::operand) find, bool for_gradient)
      : Lattice<A>{{call, call.operand("logits")}} {
    const Batch& batch = this->batch;
    const auto buffer = [&](auto name, int64_t size) {
      return (call.*find)(name).require_size(size);
    };
    loss = data_of<A>(buffer("loss", batch.examples));
    normalizers = floats_in(buffer("normalizers", batch.examples * batch.frames * 2));
    this->all_emissions = floats_in(buffer("emissions", batch.frame_positions()));
    if (!for_gradient) return;
    this->all_arrivals =
        reinterpret_cast<StatePair<A>*>(floats_in(buffer("arrivals", batch.frame_positions() * 8)));
    links = reinterpret_cast<Link*>(
        data_of<int32_t>(buffer("links", batch.examples * (batch.max_labels + 1) * 2)));
  }

  // Released exports of 0.1.0 declare these buffers as floats. Later calls declare them as unsigned
  // integers.
  static A* floats_in(const Buffer& buffer) {
    const DType bits = sizeof(A) == 4 ? DType::kU32 : DType::kU64;
    return buffer.dtype == bits ? static_cast<A*>(buffer.data) : data_of<A>(buffer);
  }
};

template <class V, class T>
Plan plan_frames(const Batch& batch, const Buffer& logits, Array<T>& array) {
  Work work = Rows<V>(logits, logits.rank - 1).work();
  work.extra_items = ceil_div(batch.max_labels + 1, 2);  // A position is half the work of a pack.
  work.packs_per_thread = 4;
  return plan_thread_groups<V>(work, array);
}

// Each thread group computes one frame's log-softmax, and stores it only for the blank and the
// example's labels.
template <class T>
struct Emissions {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  Residuals<A> residuals;
  Array<T> logits;

  INLINE void operator()(ThreadGroup& threads, int64_t row) const {
    const Batch& batch = residuals.batch;
    const int64_t example = batch.frames_divisor.divide(row), first = row * batch.classes;
    if (row - example * batch.frames >= batch.frame_count(example)) return;
    OnlineSoftmax<A> softmax;
    Range<V>(threads, first, int(batch.classes))
        .for_each(
            [&](const auto& pack, const V& x) { softmax.add(mask_lanes(pack, x, -kInfinity<A>)); },
            logits);
    softmax = threads.reduce(softmax);
    const A max = softmax.safe_max(), log_sum = softmax.sum == 0 ? A(0) : std::log(softmax.sum);
    if (threads.thread_rank == 0)
      residuals.normalizers[2 * row] = max, residuals.normalizers[2 * row + 1] = log_sum;
    const int label_count = batch.label_count(example);
    UNROLL_BY_4 for (int i = threads.thread_rank; i <= label_count; i += threads.size) {
      const A x = logits.template get<A>(first + (i ? batch.label(example, i - 1) : batch.blank));
      residuals.all_emissions[row * batch.positions() + i] = (x - max - log_sum) * A(kLog2E);
    }
  }
};

// Each block runs the recurrence for one example in one direction. The forward block writes the
// loss, and the backward block also links the labels.
template <class A>
struct Recurrences {
  Residuals<A> residuals;
  // This has the shape [task, 2, position], and is used if the states do not fit in shared memory.
  StatePair<A>* global_states;
  int directions;

  INLINE void operator()(Block& block, int64_t task) const {
    run_with_states(*this, block, task, global_states + task * 2 * residuals.batch.positions());
  }

  INLINE void run_lattice(const Block& block, int64_t task, StatePair<A>* states) const {
    const int64_t example = directions == 2 ? task / 2 : task;
    const bool backward = directions == 2 && task % 2;
    const A log_total = residuals.run_recurrence(block, example, backward, states);
    if (backward) return link_labels(block, example, states);
    if (block.thread_rank == 0) residuals.loss[example] = -log_total;
  }

  INLINE void link_labels(const Block& block, int64_t example, StatePair<A>* scratch) const {
    const Batch& batch = residuals.batch;
    const int label_count = batch.label_count(example);
    Link* links = residuals.links + example * batch.positions();
    const auto is_head = [&](int u) -> A& { return scratch[u].label.mantissa; };
    for (int u = block.thread_rank; u < label_count; u += block.size) {
      const int label = batch.label(example, u);
      int next = u + 1, previous = u - 1;
      while (next < label_count && batch.label(example, next) != label) ++next;
      while (previous >= 0 && batch.label(example, previous) != label) --previous;
      links[u].next = next < label_count ? next : -1;
      is_head(u) = previous < 0;
    }
    block.sync();  // Every list's head is marked.
    // The heads are compacted, so that a thread group can traverse all lists in parallel.
    for (int u = block.thread_rank; u < label_count; u += block.size) {
      int list = 0;
      for (int v = 0; v < u; ++v) list += is_head(v) != 0;
      const bool heads_list = is_head(u) != 0;
      links[heads_list ? list : label_count - 1 - (u - list)].head = heads_list ? u : -1;
    }
  }
};

template <class T>
struct Forward {
  using A = Arithmetic<T>;

  static void run(const Call& call) {
    const Buffer& logits = call.operand("logits");
    const int directions = call.integer("for_gradient") ? 2 : 1;
    const Residuals<A> residuals(call, &Call::result, directions == 2);
    const int64_t tasks = residuals.batch.examples * directions,
                  positions = residuals.batch.max_labels + 1;
    A* states = data_of<A>(call.result("states").require_size(tasks * 2 * positions * 4));

    Emissions<T> emissions{residuals, Array<T>(logits)};
    launch(call, plan_frames<VecOf<T>>(residuals.batch, logits, emissions.logits), emissions);
    launch(call, plan_blocks(tasks, positions, 2 * positions * sizeof(StatePair<A>)),
           Recurrences<A>{residuals, reinterpret_cast<StatePair<A>*>(states), directions});
  }
};

// Each thread group handles one frame. It writes the softmax, and then subtracts the posteriors
// from the classes that have a state.
template <class T>
struct Gradient : Functor {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  using Wide = WideFloat<A>;
  Residuals<A> residuals{call, &Call::operand, true};
  const A* cotangents =
      data_of<A>(call.operand("cotangent").require_size(residuals.batch.examples));
  Array<T> logits = operand("logits"), gradient = result("gradient");

  INLINE void operator()(ThreadGroup& threads, int64_t row) const {
    const Batch& batch = residuals.batch;
    const int64_t example = batch.frames_divisor.divide(row), frame = row - example * batch.frames;
    const int64_t first = row * batch.classes;
    const Range<V> range(threads, first, int(batch.classes));
    const A loss = residuals.loss[example], cotangent = cotangents[example];
    const bool padding = frame >= batch.frame_count(example);
    if (padding || !(loss < kInfinity<A>)) {
      const bool has_nan = !padding && cotangent != 0 && (loss != loss || cotangent != cotangent);
      return range.for_each(
          [&](const auto& pack) { gradient.store(pack, V(has_nan ? kNaN<A> : A(0))); });
    }

    const A max = residuals.normalizers[2 * row], log_sum = residuals.normalizers[2 * row + 1];
    const A factor = cotangent * exponential(-log_sum);
    range.for_each(
        [&](const auto& pack, const V& x) { gradient.store(pack, factor * exponential(x - max)); },
        logits);

    const int label_count = batch.label_count(example);
    const StatePair<A>* forward = residuals.arrivals_at(example, false, frame);
    const StatePair<A>* backward = residuals.arrivals_at(example, true, frame);
    const A* emissions = residuals.all_emissions + row * batch.positions();
    const auto through_label = [&](int u) {
      return forward[u].label * backward[label_count - 1 - u].label;
    };
    // In every frame the paths through all states add up to P. Dividing by this frame's total
    // rather than by P cancels the rounding errors that the states have in common.
    StatePair<A> paths;
    if (threads.thread_rank == 0) paths.blank = forward[label_count].blank * backward[0].blank;
    // The loop is unrolled so that the loads of several iterations overlap.
    UNROLL_BY_4 for (int u = threads.thread_rank; u < label_count; u += threads.size) {
      paths.blank = paths.blank + forward[u].blank * backward[label_count - u].blank;
      paths.label = paths.label + through_label(u) * Wide::from_log2(emissions[1 + u]);
    }
    // The reduce is also a barrier, after which the whole softmax is written.
    paths = threads.reduce(paths);
    const Wide blanks = paths.blank * Wide::from_log2(emissions[0]),
               all_paths = blanks + paths.label;
    const auto subtract_posterior = [&](int64_t k, const Wide& through) {
      const A posterior = through.relative_to(all_paths.exponent) / all_paths.mantissa;
      const A scaled_softmax = factor * exponential(logits.template get<A>(first + k) - max);
      gradient.set(first + k, scaled_softmax - cotangent * posterior);
    };

    if (threads.thread_rank == 0) subtract_posterior(batch.blank, blanks);
    const Link* links = residuals.links + example * batch.positions();
    for (int list = threads.thread_rank; list < label_count; list += threads.size) {
      const int u = links[list].head;
      if (u < 0 || u >= label_count) break;
      Wide through;
      for (int v = u, last = -1; last < v && v < label_count; last = v, v = links[v].next) {
        through = through + through_label(v);
      }
      subtract_posterior(batch.label(example, u), through * Wide::from_log2(emissions[1 + u]));
    }
  }

  static void run(const Call& call) {
    Gradient op{call};
    launch(call, plan_frames<V>(op.residuals.batch, op.main, op.logits), op);
  }
};

const Target forward("ctc_loss", "logits logit_lengths labels label_lengths",
                     "loss normalizers emissions arrivals links states", kForFloats<Forward>);
const Target gradient("ctc_gradient",
                      "logits logit_lengths labels label_lengths "
                      "loss normalizers emissions arrivals links cotangent",
                      "gradient", kForFloats<Gradient>);

}  // namespace
}  // namespace jax_ops
