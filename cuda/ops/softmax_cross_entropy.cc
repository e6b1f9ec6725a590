// With x the capped logits, and a = on * target + off the mass that each class should get, a row's
// loss is mass * log(1 + rest) + distance, where
//   1 + rest = sum_k exp(x_k - max),   mass = sum_k a_k,   distance = sum_k a_k (max - x_k).
// Unlike sum_k a_k x_k, the distance loses nothing when all logits are large. Holding max fixed,
//   dx_k = (pull * exp(x_k - max) - push * a_k) * (1 - tanh^2).
// For the top class of a confident row those two terms cancel, so it takes the equal
//   dx_top = (dtop + push * (mass - a_top)) * (1 - tanh^2),
// where dtop = pull - push * mass is found without subtracting.
#include "core/rows.h"

namespace jax_ops {
namespace {

// Labels below 0 match no class; this one also means that the row is not to be read.
constexpr int32_t kSkipRow = -2;

// Deeper than usual, because a block is loading for only part of its life.
constexpr int kSinglePassDepth = 8;

// Below this rest, a row is confident, and only its top class has a larger exp(x - max).
constexpr float kConfident = 0.5f;

template <class A>
struct Statistics {
  A max = -kInfinity<A>;
  Total<A> rest = 0, mass = 0, distance = 0;
  int32_t argmax = INT32_MAX;

  // Finite, so that a stretch of -inf adds 0 and not NaN.
  INLINE A reference() const { return larger(max, kLowest<A>); }
  INLINE Total<A> sum() const { return rest + A(max > -kInfinity<A>); }

  // The top class so far joins the rest, and another's logit, at least as large, takes its place.
  INLINE void yield_to(A new_max) {
    const A shift = larger(new_max, kLowest<A>) - reference();
    rest = sum() * exponential(-shift);
    distance += times_or_zero<Total<A>>(mass, shift);
    max = new_max;
  }
  template <class Lanes>
  INLINE void combine(const Lanes& lanes) {
    const A top = lanes.max(max);
    argmax = -lanes.max(max == top ? -argmax : -INT32_MAX);
    if (!lanes.is_first(max == top)) yield_to(top);
    rest = lanes.sum(rest);
    mass = lanes.sum(mass);
    distance = lanes.sum(distance);
  }
};

// What a row's gradient is made from. dtop is NaN unless the top class needs it.
template <class A>
struct Cotangents {
  A max, pull, push, mass, dtop;
};

// Which options a kernel has. Even testing for soft labels, the cap and a mass for each class is a
// fifth of a 16-bit pack's instructions.
enum Options { kNone, kOnlyCap, kOnlySoft, kAll };

// The operands that all three kernels start with.
template <class T, Options kOptions>
struct Inputs {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  Rows<V> rows;
  Array<T> logits;
  Broadcast<int32_t> label;
  std::conditional_t<kOptions == kAll, Optional<Array<T, A>>,
                     std::conditional_t<kOptions == kOnlySoft, Array<T, A>, Absent<T>>>
      soft_labels;
  Broadcast<A> on, off;
  Origin origin;
  A softcap, inverse_softcap;  // 0 for none.
  bool by_class;               // `on` or `off` is needed for every class.

  template <size_t Count>
  Inputs(const Call& call, const std::array<Tensor, Count>& operands)
      : rows(operands[0], std::max(operands[0].rank - 1, 0)),
        logits(operands[0]),
        label(operands[1], operands[0]),
        soft_labels(operands[2], operands[0].size()),
        on(operands[3], operands[0]),
        off(operands[4], operands[0]),
        origin(operands.back()),
        softcap(call.real("softcap")),
        inverse_softcap(softcap ? 1 / softcap : 0) {
    operands[0].require(operands[0].extent(1) > 0, "has no classes");
    by_class = !off.map.constant_over(rows.width) ||
               (soft_labels.data && !on.map.constant_over(rows.width));
  }

  Plan plan(bool revisited) {
    Work work = rows.work();
    work.revisited = revisited;
    if (revisited) work.depth = kSinglePassDepth;
    return plan_teams<V>(work, logits, soft_labels);
  }
};

// One team's view of its part of a row.
template <class T, Options kOptions, int Depth = kUsualDepth>
class Row {
  using A = Arithmetic<T>;
  using V = VecOf<T>;

 public:
  const Part part;
  const int64_t first;  // Index of the whole row, for operands with one value a row.
  bool skipped;

  INLINE Row(const Inputs<T, kOptions>& in, Team& team, int64_t task)
      : part(in.rows.part(task)),
        first(part.begin - part.column),
        in_(in),
        team_(team),
        range_(team, part.begin, part.length, kOptions != kAll || !in.by_class) {
    const int32_t label = in.label.template get<int32_t>(first);
    skipped = label == kSkipRow;
    first_class_ = uint32_t(in.origin.get() + part.column);
    on_ = along_part(in.on);
    off_ = along_part(in.off);
    row_off_ = in.off.values.template get<A>(off_.start);
    const uint32_t offset = uint32_t(label) - first_class_;
    const bool here = label >= 0 && offset < uint32_t(part.length);
    label_offset_ = here ? int(offset) : -1;
    label_on_ = in.on.values.template get<A>(on_.start + (here ? on_.step * offset : 0));
  }

  // A sum that held the top's 1 has lost what is much smaller. That counts only if the top class
  // has nearly all of the mass, so only packs with soft labels or the label take care over it.
  INLINE Statistics<A> statistics(bool find_argmax) const {
    Statistics<A> stats;
    range_.each(
        [&](const auto& at, const V& logit, const V& soft) {
          const V x = inside(at, has_cap() ? capped(logit).value : logit, -kInfinity<A>);
          const A top = largest(x);
          const bool leads = top > stats.max;
          if (leads) {
            stats.yield_to(top);
            if (find_argmax) stats.argmax = first_class_ + at.offset + first_lane_of(x, top);
          }
          V gap = stats.reference() - x;
          if (is_dense(at)) {
            const V a = inside(at, dense_mass(at, soft));
            stats.mass += sum(a);
            stats.distance += sum(times_or_zero(a, gap));
          } else if (row_off_ != 0) {
            stats.mass += row_off_ * at.count;
            stats.distance += sum(row_off_ * inside(at, gap));
          }
          A top_share = leads;
          if (has_label(at)) {
            const A label_gap = sum(select(label_lane(at), gap, A(0)));
            stats.mass += label_on_;
            stats.distance += times_or_zero(label_on_, label_gap);
            if (leads && label_gap == 0)
              top_share = 0, gap = select(label_lane(at), kInfinity<A>, gap);
          }
          const V e = exponential(-gap);
          A others = sum(e) - top_share;
          if (has_soft_labels() && leads && others < A(0.0625)) {
            others = sum(select(e < A(kConfident), e, A(0)));
          }
          stats.rest += others;
        },
        in_.logits, in_.soft_labels);
    return team_.reduce(stats);
  }

  template <bool kAgain>
  INLINE void write_gradient(const Array<T>& out, const Cotangents<A>& c) const {
    if (skipped || (c.pull == 0 && c.push == 0)) {
      return range_.each([&](const auto& at) { out.store(at, V(0)); });
    }
    const A reference = larger(c.max, kLowest<A>);
    const bool confident = c.dtop == c.dtop;
    const auto step = [&](const auto& at, const V& logit, const V& soft) {
      const auto before_cap = [&](const V& x) {
        const V e = exponential(x - reference);
        const V a = is_dense(at) ? dense_mass(at, soft) : V(row_off_);
        V dx = is_dense(at) ? c.pull * e - c.push * a : c.pull * e - c.push * row_off_;
        if (has_label(at)) {
          const A own = sum(select(label_lane(at), e, A(0))), all_mass = label_on_ + label_off();
          const A top = c.dtop + c.push * (c.mass - all_mass);
          const bool cancels = confident && own >= A(kConfident);
          dx = select(label_lane(at), cancels ? top : c.pull * own - c.push * all_mass, dx);
        } else if (confident && has_soft_labels() && largest(e) >= A(kConfident)) {
          dx = select(e < A(kConfident), dx, c.dtop + c.push * (c.mass - a));
        }
        return dx;
      };
      if (has_cap()) {
        const SoftCap<V> x = capped(logit);
        out.store(at, before_cap(x.value) * x.slope());
      } else {
        out.store(at, before_cap(logit));
      }
    };
    if constexpr (kAgain) {
      range_.again(step, in_.logits, in_.soft_labels);
    } else {
      range_.each(step, in_.logits, in_.soft_labels);
    }
  }

 private:
  INLINE Run along_part(const Broadcast<A>& by_class) const {
    Run run = by_class.along_row(first, in_.rows.width);
    if (part.length > 0) run.start += run.step * part.column;
    return run;
  }
  INLINE bool has_soft_labels() const { return kOptions == kOnlySoft || in_.soft_labels.data; }
  INLINE A label_off() const {
    if (kOptions != kAll) return row_off_;
    return in_.off.values.template get<A>(off_.start + off_.step * label_offset_);
  }
  INLINE bool has_cap() const { return kOptions == kAll ? in_.softcap != 0 : kOptions == kOnlyCap; }
  INLINE SoftCap<V> capped(const V& logit) const {
    return {logit, in_.softcap, in_.inverse_softcap};
  }
  template <class At>
  INLINE bool is_dense(const At&) const {
    return has_soft_labels() || (kOptions == kAll && !At::kPlain && in_.by_class);
  }
  // All of a but an integer label's share.
  template <class At>
  INLINE V dense_mass(const At& at, const V& soft) const {
    if (At::kPlain || kOptions == kOnlySoft) return label_on_ * soft + row_off_;
    const V off = off_.step ? in_.off.template load<V>(off_, at) : V(row_off_);
    if (!has_soft_labels()) return off;
    return in_.on.template load<V>(on_, at) * soft + off;
  }
  template <class At>
  INLINE bool has_label(const At& at) const {
    return kOptions != kOnlySoft && uint32_t(label_offset_ - at.offset) < uint32_t(at.count);
  }
  template <class At>
  INLINE auto label_lane(const At& at) const {
    return V::lanes(1u << (label_offset_ - at.offset));
  }
  static INLINE int first_lane_of(const V& x, A value) {
    const V countdown = V::generate([](int lane) { return A(V::kSize - lane); });
    return V::kSize - int(largest(select(x == value, countdown, A(0))));
  }

  const Inputs<T, kOptions>& in_;
  Team& team_;
  Range<V, Depth> range_;
  Run on_, off_;
  uint32_t first_class_;
  int label_offset_;
  A label_on_, row_off_;  // `on` at the label if there is one, and both where they are uniform.
};

template <class A>
struct StatisticsOut {
  A *max, *rest, *mass, *distance;
  int32_t* argmax;
  bool find_argmax;
  bool released_form;  // Stored programs want 1 + rest, and a max of -inf for a skipped row.

  template <size_t Count>
  StatisticsOut(const Call& call, const std::array<Tensor, Count>& results, int64_t tasks)
      : max(data_of<A>(results[0].sized(tasks))),
        rest(data_of<A>(results[1].sized(tasks))),
        mass(data_of<A>(results[2].sized(tasks))),
        distance(data_of<A>(results[3].sized(tasks))),
        argmax(data_of<int32_t>(results[4].sized(tasks))),
        find_argmax(call.integer("find_argmax")),
        released_form(!call.has("rest")) {}

  template <class AnyRow>
  INLINE Statistics<A> compute(const AnyRow& row, const Team& team, int64_t task) const {
    const Statistics<A> stats = row.skipped ? Statistics<A>() : row.statistics(find_argmax);
    if (team.rank == 0) {
      max[task] = row.skipped && !released_form ? A(0) : stats.max;
      rest[task] = released_form ? stats.sum() : stats.rest;
      mass[task] = stats.mass;
      distance[task] = stats.distance;
      argmax[task] = stats.argmax;
    }
    return stats;
  }
};

// Statistics of each part of each row. The caller merges the parts.
template <class T, Options kOptions>
struct Forward {
  Inputs<T, kOptions> in;
  StatisticsOut<Arithmetic<T>> out;

  INLINE void operator()(Team& team, int64_t task) const {
    out.compute(Row<T, kOptions>(in, team, task), team, task);
  }

  static void run(const Call& call) {
    Inputs<T, kOptions> in(call,
                           call.operands("logits", "label", "soft_labels", "on", "off", "origin"));
    const auto results = call.results("max", "rest", "mass", "distance", "argmax");
    in.rows.split_for(results[0]);
    const Plan plan = in.plan(false);
    launch(call, plan, Forward{in, {call, results, in.rows.tasks()}});
  }
};

template <class T, Options kOptions>
struct Backward {
  using A = Arithmetic<T>;
  Inputs<T, kOptions> in;
  Broadcast<A> max, pull, push, mass, dtop;
  bool has_top;
  Array<T> gradient;

  INLINE void operator()(Team& team, int64_t task) const {
    const Row<T, kOptions> row(in, team, task);
    const auto own = [&](const Broadcast<A>& by_row) { return by_row.template get<A>(row.first); };
    row.template write_gradient<false>(
        gradient, {own(max), own(pull), own(push), own(mass), has_top ? own(dtop) : kNaN<A>});
  }

  static void run(const Call& call) {
    if (call.has("top")) {
      return run_with(call, call.operands("logits", "label", "soft_labels", "on", "off", "max",
                                          "pull", "push", "mass", "dtop", "origin"));
    }
    run_with(call, call.operands("logits", "label", "soft_labels", "on", "off", "max", "pull",
                                 "push", "origin"));
  }

  template <size_t Count>
  static void run_with(const Call& call, const std::array<Tensor, Count>& operands) {
    const Tensor& logits = operands[0];
    Backward op{{call, operands},
                {operands[5], logits},
                {operands[6], logits},
                {operands[7], logits},
                // Without mass and dtop, these are two other operands, whose values are not used.
                {operands[Count - 3], logits},
                {operands[Count - 2], logits},
                call.has("top"),
                {call.results("gradient")[0], logits.size()}};
    op.in.rows.split();
    launch(call, op.in.plan(false), op);
  }
};

// Statistics of whole rows, and the gradient of sum(weight * (loss + z_loss * logsumexp^2)).
template <class T, Options kOptions>
struct SinglePass {
  using A = Arithmetic<T>;
  Inputs<T, kOptions> in;
  StatisticsOut<A> out;
  Broadcast<A> weights;
  Array<T> gradient;
  A z_loss;

  INLINE void operator()(Team& team, int64_t task) const {
    const Row<T, kOptions, kSinglePassDepth> row(in, team, task);
    const A weight = weights.template get<A>(row.first);
    const Statistics<A> stats = out.compute(row, team, task);
    const A mass = stats.mass, rest = stats.rest, sum = stats.sum();
    const A dlogsumexp = z_loss != 0 ? 2 * z_loss * (stats.max + ::log1p(rest)) : A(0);
    const A pull = times_or_zero(weight, sum == 0 ? A(0) : (mass + dlogsumexp) * reciprocal(sum));
    const A dtop = rest < A(kConfident) ? weight * dlogsumexp - pull * rest : kNaN<A>;
    row.template write_gradient<true>(gradient, {stats.max, pull, weight, mass, dtop});
  }

  static void run(const Call& call) {
    const auto operands =
        call.operands("logits", "label", "soft_labels", "on", "off", "weights", "origin");
    const auto results = call.results("max", "rest", "mass", "distance", "argmax", "gradient");
    Inputs<T, kOptions> in(call, operands);
    const Plan plan = in.plan(true);
    launch<Budget<80>>(call, plan,
                       SinglePass{in,
                                  {call, results, in.rows.count},
                                  {operands[5], operands[0]},
                                  {results[5], operands[0].size()},
                                  A(call.real("z_loss"))});
  }
};

template <template <class, Options> class Op>
struct Leanest {
  template <class T>
  struct For {
    static void run(const Call& call) {
      if constexpr (kOnGpu && kIs16BitFloat<T>) {
        const Tensor logits = call.operand(0);
        const auto uniform = [&](const Tensor& by_class) {
          return IndexMap::broadcasting(by_class, logits).constant_over(logits.extent(1));
        };
        const bool on = uniform(call.operand(3)), off = uniform(call.operand(4));
        const bool soft = call.operand(2).rank > 0, capped = call.real("softcap") != 0;
        if (off && !soft && !capped) return Op<T, kNone>::run(call);
        if constexpr (std::is_same_v<T, BFloat>) {
          if (off && !soft) return Op<T, kOnlyCap>::run(call);
          if (off && on && !capped) return Op<T, kOnlySoft>::run(call);
        }
      }
      Op<T, kAll>::run(call);
    }
  };
};

const Target forward("softmax_statistics", kForFloats<Leanest<Forward>::For>);
const Target backward("softmax_gradient", kForFloats<Leanest<Backward>::For>);
const Target single_pass("softmax_statistics_and_gradient",
                         dispatch<Leanest<SinglePass>::For, BFloat, float, double>);

}  // namespace
}  // namespace jax_ops
