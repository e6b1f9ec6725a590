// With x the scores, gap_k = (max - x_k) / temperature, and a = on * target + off the mass that
// each class should get, a row's loss is mass * log(1 + rest) + distance, where
//   1 + rest = sum_k exp(-gap_k),   mass = sum_k a_k,   distance = sum_k a_k gap_k.
// Unlike sum_k a_k x_k, the distance loses nothing when all logits are large. Holding max fixed,
// the gradient for x_k / temperature is
//   dx_k = pull * exp(-gap_k) - push * a_k.
// For the top class of a confident row those two terms cancel, so it takes the equal
//   dx_top = dtop + push * (mass - a_top),
// where dtop = pull - push * mass is found without subtracting.
#include "shared/row_loss.h"

namespace jax_ops {
namespace {

// Below this rest, a row is confident, and only its top class has a larger exp(x - max).
constexpr float kConfident = 0.5f;

// Which options a kernel has. Even testing for soft labels, the cap and a mass for each class is a
// fifth of a 16-bit pack's instructions.
enum Options { kNone, kOnlyCap, kOnlySoft, kTemperedOrCap, kAll };

template <class T, Options kOptions>
struct CrossEntropy : RowLoss<T> {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  using SoftLabels =
      std::conditional_t<kOptions == kAll, Optional<LogitArray<T, A>>,
                         std::conditional_t<kOptions == kOnlySoft, Array<T, A>, Absent<T>>>;
  static constexpr Has kTempered = kOptions >= kTemperedOrCap ? Has::kIfAsked : Has::kNo;
  static constexpr Has kCap = kOptions == kOnlyCap ? Has::kYes : kTempered;

  // A cap can round different logits to one score, so the argmax is that of the logits. A kernel
  // that may have both a cap and an argmax tracks the largest logit beside the largest score.
  static constexpr bool kTracksLogits = kOptions >= kTemperedOrCap;
  struct Nothing {};
  struct LargestLogit {
    A max_logit = -kInfinity<A>;
  };

  struct Statistics : std::conditional_t<kTracksLogits, LargestLogit, Nothing> {
    A max = -kInfinity<A>;
    Total<A> sum_exp_minus_one = 0, mass = 0, weighted_gap = 0;
    int32_t argmax = INT32_MAX;

    // Finite, so that a stretch of -inf adds 0 and not NaN.
    INLINE A reference() const { return larger(max, kLowest<A>); }
    INLINE Total<A> sum() const { return sum_exp_minus_one + A(max > -kInfinity<A>); }

    // The top class so far joins the rest, and another's score, at least as large, takes its place.
    INLINE void yield_to(A new_max, const Temperature<A>& temperature) {
      const A shift = temperature.divide(larger(new_max, kLowest<A>) - reference());
      sum_exp_minus_one = sum() * exponential(-shift);
      weighted_gap += times_or_zero<Total<A>>(mass, shift);
      max = new_max;
    }
    template <class Peers>
    INLINE void combine(const Peers& peers, const Temperature<A>& temperature) {
      const A top = peers.max(max);
      bool has_argmax = max == top;
      if constexpr (kTracksLogits) {
        const A local = this->max_logit;
        this->max_logit = peers.max(local), has_argmax = local == this->max_logit;
      }
      argmax = -peers.max(has_argmax ? -argmax : -INT32_MAX);
      if (!peers.is_first(max == top)) yield_to(top, temperature);
      sum_exp_minus_one = peers.sum(sum_exp_minus_one);
      mass = peers.sum(mass);
      weighted_gap = peers.sum(weighted_gap);
    }
  };

  struct Stored {
    A max, sum_exp_minus_one, mass, weighted_gap;
    int32_t argmax;
    A max_logit;
    FIELDS(max, sum_exp_minus_one, mass, weighted_gap, argmax, max_logit)
  };

  // dtop is NaN unless the top class needs it.
  struct Factors {
    A max, softmax_scale, target_scale, mass, top_gradient;
    FIELDS(max, softmax_scale, target_scale, mass, top_gradient)
  };

  struct Masses : Row<V> {
    Run label_mass, smoothing_mass;
    A label_on, row_off;  // `on` at the label if there is one, and both where they are uniform.
  };

  SoftLabels second = this->operand("soft_labels");
  Broadcast<A> label_mass = this->operand("label_mass"),
               smoothing_mass = this->operand("smoothing_mass");
  // Whether `on` or `off` is needed for every class.
  bool by_class = !smoothing_mass.map.constant_over(this->main.extent(1)) ||
                  (second.data && !label_mass.map.constant_over(this->main.extent(1)));
  // Stored programs have these two attributes only where they are used.
  A z_loss = this->call.has("z_loss") ? this->call.real("z_loss") : 0;
  bool find_argmax = this->call.has("find_argmax") && this->call.integer("find_argmax");
  // Those without `rest` want 1 + rest, and a max of -inf for a skipped row.
  bool released_form = !this->call.has("rest");

  INLINE bool plain() const { return kOptions != kAll || !by_class; }

  INLINE Masses start(const Row<V>& row) const {
    const Run ons = row.along(label_mass), offs = row.along(smoothing_mass);
    const int64_t to_label = row.label_offset >= 0 ? ons.step * row.label_offset : 0;
    return {row, ons, offs, label_mass.values.template get<A>(ons.start + to_label),
            smoothing_mass.values.template get<A>(offs.start)};
  }

  template <class At>
  INLINE void add_uncapped(Statistics& s, const Row<V>& row, const At& at, const V& logit) const {
    if constexpr (kTracksLogits) {
      if (!find_argmax) return;
      const V x = inside(at, logit, -kInfinity<A>);
      if (const A top = largest(x); top > s.max_logit) {
        s.max_logit = top, s.argmax = class_of(row, at, x, top);
      }
    }
  }

  // A sum that held the top's 1 has lost what is much smaller. That counts only if the top class
  // has nearly all of the mass, so only packs with soft labels or the label take care over it.
  template <class At>
  INLINE void add(Statistics& s, const Masses& row, const At& at, const V& x, const V& soft) const {
    const A top = largest(x);
    const bool leads = top > s.max;
    if (leads) {
      s.yield_to(top, row.temperature);
      if (!kTracksLogits && find_argmax) s.argmax = class_of(row, at, x, top);
    }
    V gap = row.temperature.divide(s.reference() - x);
    if (is_dense(at)) {
      const V a = inside(at, dense_mass(row, at, soft));
      s.mass += sum(a);
      s.weighted_gap += sum(times_or_zero(a, gap));
    } else if (row.row_off != 0) {
      s.mass += row.row_off * at.count;
      s.weighted_gap += sum(row.row_off * inside(at, gap));
    }
    A top_share = leads;
    if (kOptions != kOnlySoft && row.has_label(at)) {
      const auto label = row.label_lane(at);
      const A label_gap = sum(select(label, gap, A(0)));
      s.mass += row.label_on;
      s.weighted_gap += times_or_zero(row.label_on, label_gap);
      if (leads && label_gap == 0) top_share = 0, gap = select(label, kInfinity<A>, gap);
    }
    const V e = exponential(-gap);
    A others = sum(e) - top_share;
    if (has_soft_labels() && leads && others < A(0.0625)) {
      others = sum(select(e < A(kConfident), e, A(0)));
    }
    s.sum_exp_minus_one += others;
  }

  INLINE Stored stored(const Statistics& s, bool skipped) const {
    Stored out{s.max,     A(released_form ? s.sum() : s.sum_exp_minus_one),
               A(s.mass), A(s.weighted_gap),
               s.argmax,  s.max};
    if constexpr (kTracksLogits) out.max_logit = s.max_logit;
    if (!released_form && skipped) out.max = out.max_logit = 0;
    return out;
  }

  // Of weight * (loss + z_loss * logsumexp^2).
  INLINE Factors factors(const Masses& row, const Statistics& s, A weight) const {
    const A mass = s.mass, sum_exp_minus_one = s.sum_exp_minus_one, sum = s.sum();
    const A dlogsumexp =
        z_loss != 0 ? 2 * z_loss * (row.temperature.divide(s.max) + ::log1p(sum_exp_minus_one))
                    : A(0);
    const A softmax_scale = weight * (sum == 0 ? A(0) : (mass + dlogsumexp) * reciprocal(sum));
    const A top_gradient = sum_exp_minus_one < A(kConfident)
                               ? weight * dlogsumexp - softmax_scale * sum_exp_minus_one
                               : kNaN<A>;
    return {s.max, softmax_scale, weight, mass, top_gradient};
  }

  // Stored programs mark a masked row in this way alone.
  INLINE bool vanishes(const Factors& f) const {
    return f.softmax_scale == 0 && f.target_scale == 0;
  }

  template <class At>
  INLINE V gradient(const Factors& f, const Masses& row, const At& at, const V& x,
                    const V& soft) const {
    const bool confident = f.top_gradient == f.top_gradient;
    const V e = exponential(row.temperature.divide(x - larger(f.max, kLowest<A>)));
    const V a = is_dense(at) ? dense_mass(row, at, soft) : V(row.row_off);
    V dx = is_dense(at) ? f.softmax_scale * e - f.target_scale * a
                        : f.softmax_scale * e - f.target_scale * row.row_off;
    if (kOptions != kOnlySoft && row.has_label(at)) {
      const A own = sum(select(row.label_lane(at), e, A(0))), all = row.label_on + label_off(row);
      const A top = f.top_gradient + f.target_scale * (f.mass - all);
      const bool cancels = confident && own >= A(kConfident);
      dx = select(row.label_lane(at), cancels ? top : f.softmax_scale * own - f.target_scale * all,
                  dx);
    } else if (confident && has_soft_labels() && largest(e) >= A(kConfident)) {
      dx = select(e < A(kConfident), dx, f.top_gradient + f.target_scale * (f.mass - a));
    }
    return dx;
  }

 private:
  INLINE bool has_soft_labels() const { return kOptions == kOnlySoft || second.data; }
  INLINE A label_off(const Masses& row) const {
    if (kOptions != kAll) return row.row_off;
    return smoothing_mass.values.template get<A>(row.smoothing_mass.start +
                                                 row.smoothing_mass.step * row.label_offset);
  }
  template <class At>
  INLINE bool is_dense(const At&) const {
    return has_soft_labels() || (kOptions == kAll && !At::kPlain && by_class);
  }
  // All of a but an integer label's share.
  template <class At>
  INLINE V dense_mass(const Masses& row, const At& at, const V& soft) const {
    if (At::kPlain || kOptions == kOnlySoft) return row.label_on * soft + row.row_off;
    const V offs = row.smoothing_mass.step ? smoothing_mass.template load<V>(row.smoothing_mass, at)
                                           : V(row.row_off);
    if (!has_soft_labels()) return offs;
    return label_mass.template load<V>(row.label_mass, at) * soft + offs;
  }
  // The first class of the pack that has this value.
  template <class At>
  static INLINE int class_of(const Row<V>& row, const At& at, const V& x, A value) {
    const V countdown = V::generate([](int lane) { return A(V::kSize - lane); });
    return row.first_class + at.offset + V::kSize -
           int(largest(select(x == value, countdown, A(0))));
  }
};

template <template <class> class Kernel>
struct Leanest {
  template <class T>
  struct For {
    static void run(const Call& call) {
      if constexpr (kOnGpu && kIs16BitFloat<T>) {
        const Buffer& x = call.operand("logits");
        const auto uniform = [&](const char* by_class) {
          return IndexMap::broadcasting(call.operand(by_class), x).constant_over(x.extent(1));
        };
        const bool label_mass = uniform("label_mass"), smoothing_mass = uniform("smoothing_mass");
        const bool soft = call.operand("soft_labels").rank > 0, capped = call.real("softcap") != 0;
        const bool lean = smoothing_mass && call.lacks("classes");
        if (lean && !soft && !capped) return Kernel<CrossEntropy<T, kNone>>::run(call);
        if constexpr (std::is_same_v<T, BFloat>) {
          const bool finds_argmax = call.has("find_argmax") && call.integer("find_argmax");
          if (lean && !soft && !finds_argmax) return Kernel<CrossEntropy<T, kOnlyCap>>::run(call);
          if (lean && label_mass && !capped) return Kernel<CrossEntropy<T, kOnlySoft>>::run(call);
          if (smoothing_mass && !soft) return Kernel<CrossEntropy<T, kTemperedOrCap>>::run(call);
        }
      }
      Kernel<CrossEntropy<Compiled<T>, kAll>>::run(call);
    }
  };
};

const RowTarget statistics("softmax_statistics",
                           "logits label soft_labels label_mass smoothing_mass",
                           "max sum_exp_minus_one mass weighted_gap argmax | max_logit",
                           kForFloats<Leanest<RowStatistics>::For>);
const RowTarget gradient("softmax_gradient",
                         "logits label soft_labels label_mass smoothing_mass max softmax_scale "
                         "target_scale | mass top_gradient",
                         "gradient", kForFloats<Leanest<RowGradient>::For>);
const RowTarget both("softmax_statistics_and_gradient",
                     "logits label soft_labels label_mass smoothing_mass weights",
                     "max sum_exp_minus_one mass weighted_gap argmax gradient | max_logit",
                     kForFloats<Leanest<RowSinglePass>::For>);

}  // namespace
}  // namespace jax_ops
