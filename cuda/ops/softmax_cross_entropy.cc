// Softmax cross-entropy. With x the scores, and target the one-hot or soft label:
//   gap_k        = (max - x_k) / temperature
//   class_mass_k = label_mass_k * target_k + smoothing_mass_k
//   sum_exp      = sum_k exp(-gap_k)
//   mass         = sum_k class_mass_k
//   weighted_gap = sum_k class_mass_k * gap_k
//   loss         = mass * log1p(sum_exp_minus_one) + weighted_gap
// Unlike sum_k class_mass_k x_k, weighted_gap loses no precision when all logits are large.
//
// With max held constant, the gradient with respect to x_k / temperature is
//   dx_k = softmax_scale * exp(-gap_k) - target_scale * class_mass_k.
// At the argmax of a confident row those two terms cancel, so that class uses the equal form
//   dx_k = top_gradient + target_scale * (mass - class_mass_k),
// where top_gradient = softmax_scale - target_scale * mass is computed without that subtraction.
#include "shared/row_loss.h"

namespace jax_ops {
namespace {

// The options that a kernel is compiled for. Merely testing for soft labels, the soft cap and
// per-class masses takes a fifth of the instructions for a 16-bit pack.
enum Options { kNone, kOnlySoftCap, kOnlySoftLabels, kTemperatureOrSoftCap, kAll };

// Released exports of 0.1.0 pass this attribute only to the targets that write statistics.
bool wants_argmax(const Call& call) {
  return call.has("find_argmax") && call.integer("find_argmax");
}

template <class T, Options kOptions>
struct CrossEntropy : RowLoss<T> {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  using SoftLabels =
      std::conditional_t<kOptions == kAll, Optional<LogitArray<T, A>>,
                         std::conditional_t<kOptions == kOnlySoftLabels, Array<T, A>, Absent<T>>>;
  static constexpr Applied kTemperature =
      kOptions >= kTemperatureOrSoftCap ? Applied::kIfGiven : Applied::kNever;
  static constexpr Applied kSoftCap = kOptions == kOnlySoftCap ? Applied::kAlways : kTemperature;

  // The soft cap can round different logits to one score, so the argmax must come from the logits.
  // A kernel that may have both a soft cap and an argmax therefore also tracks the largest logit.
  static constexpr bool kTracksMaxLogit = kOptions >= kTemperatureOrSoftCap;
  struct Empty {};
  struct MaxLogit {
    A max_logit = -kInfinity<A>;
  };

  struct Statistics : std::conditional_t<kTracksMaxLogit, MaxLogit, Empty> {
    OnlineSoftmax<A, /*kMinusOne=*/true> softmax;
    RunningSum<A> mass = 0, weighted_gap = 0;
    int32_t argmax = INT32_MAX;

    INLINE void raise_max(A new_max, const Temperature<A>& temperature) {
      weighted_gap +=
          times_or_zero<RunningSum<A>>(mass, softmax.raise_max(new_max, temperature).shift);
    }
    template <class Reducer>
    INLINE void combine(const Reducer& reducer, const Temperature<A>& temperature) {
      const A new_max = reducer.max(softmax.max);
      bool has_argmax = softmax.max == new_max;
      if constexpr (kTracksMaxLogit) {
        const A local = this->max_logit;
        this->max_logit = reducer.max(local), has_argmax = local == this->max_logit;
      }
      argmax = -reducer.max(has_argmax ? -argmax : -INT32_MAX);  // The lowest class wins a tie.
      softmax.combine(reducer, new_max, [&] { raise_max(new_max, temperature); });
      mass = reducer.sum(mass), weighted_gap = reducer.sum(weighted_gap);
    }
  };

  struct Stored {
    A max, sum_exp_minus_one, mass, weighted_gap;
    int32_t argmax;
    A max_logit;
    FIELDS(max, sum_exp_minus_one, mass, weighted_gap, argmax, max_logit)
  };

  // top_gradient is NaN unless the row is confident.
  struct Factors {
    A max, softmax_scale, target_scale, mass, top_gradient;
    FIELDS(max, softmax_scale, target_scale, mass, top_gradient)
  };

  struct RowWithMasses : Row<V> {
    StridedRun label_masses, smoothing_masses;  // These locate the segment in the two operands.
    // label_mass is read at the label if the segment has it. Otherwise both values are read at the
    // segment's first class, which serves every class if the operand is uniform.
    A label_mass, smoothing_mass;
  };

  SoftLabels paired = this->operand("soft_labels");
  Broadcast<A> label_mass = this->operand("label_mass"),
               smoothing_mass = this->operand("smoothing_mass");
  // An integer label needs label_mass at only one class, so it may vary without setting this.
  bool loads_mass_per_class =
      !smoothing_mass.map.constant_over(this->main.dim_from_end(1)) ||
      (paired.data && !label_mass.map.constant_over(this->main.dim_from_end(1)));
  // Released exports of 0.1.0 pass z_loss only to the single pass, which alone uses it.
  A z_loss = this->call.has("z_loss") ? this->call.real("z_loss") : 0;
  bool find_argmax = wants_argmax(this->call);
  // Released exports of 0.1.0 lack the attribute `rest`. They expect sum_exp in the place of
  // sum_exp_minus_one, and a max of -inf for a skipped row.
  bool stores_sum_exp = !this->call.has("rest");

  INLINE bool allows_fast_path() const { return kOptions != kAll || !loads_mass_per_class; }

  INLINE RowWithMasses prepare(const Row<V>& row) const {
    const StridedRun label_run = row.locate_in(label_mass),
                     smoothing_run = row.locate_in(smoothing_mass);
    const int64_t to_label = row.label_offset >= 0 ? label_run.step * row.label_offset : 0;
    return {row, label_run, smoothing_run,
            label_mass.values.template get<A>(label_run.start + to_label),
            smoothing_mass.values.template get<A>(smoothing_run.start)};
  }

  template <class Pack>
  INLINE void add_uncapped(Statistics& s, const Row<V>& row, const Pack& pack,
                           const V& logit) const {
    if constexpr (kTracksMaxLogit) {
      if (!find_argmax) return;
      const V x = mask_lanes(pack, logit, -kInfinity<A>);
      if (const A pack_max = largest(x); pack_max > s.max_logit) {
        s.max_logit = pack_max, s.argmax = first_class_with(row, pack, x, pack_max);
      }
    }
  }

  template <class Pack>
  INLINE void add(Statistics& s, const RowWithMasses& row, const Pack& pack, const V& x,
                  const V& soft_labels) const {
    const A pack_max = largest(x);
    const bool has_new_max = pack_max > s.softmax.max;
    if (has_new_max) {
      s.raise_max(pack_max, row.temperature);
      if (!kTracksMaxLogit && find_argmax) s.argmax = first_class_with(row, pack, x, pack_max);
    }
    V gap = row.temperature.divide(s.softmax.safe_max() - x);
    if (has_dense_mass(pack)) {
      const V class_mass = mask_lanes(pack, dense_mass(row, pack, soft_labels));
      s.mass += sum(class_mass);
      s.weighted_gap += sum(times_or_zero(class_mass, gap));
    } else if (row.smoothing_mass != 0) {
      s.mass += row.smoothing_mass * pack.count;
      s.weighted_gap += sum(row.smoothing_mass * mask_lanes(pack, gap));
    }
    // The terms that the argmax's 1 would round away matter only if the argmax has nearly all of
    // the mass. So only two kinds of pack protect them: one whose label is the new argmax drops
    // that lane's term, and one with soft labels sums its terms again.
    A argmax_term = has_new_max;
    if (kOptions != kOnlySoftLabels && row.has_label(pack)) {
      const auto is_label = row.label_lane(pack);
      const A label_gap = sum(select(is_label, gap, A(0)));
      s.mass += row.label_mass;
      s.weighted_gap += times_or_zero(row.label_mass, label_gap);
      if (has_new_max && label_gap == 0) argmax_term = 0, gap = select(is_label, kInfinity<A>, gap);
    }
    const V e = exponential(-gap);
    A terms = sum(e) - argmax_term;
    if (has_soft_labels() && has_new_max && terms < A(kCancelled)) terms = sum_without_argmax(e);
    s.softmax.sum += terms;
  }

  INLINE Stored stored(const Statistics& s, bool skipped) const {
    const A sum = stores_sum_exp ? s.softmax.sum_exp() : s.softmax.sum_exp_minus_one();
    Stored out{s.softmax.max, sum, A(s.mass), A(s.weighted_gap), s.argmax, s.softmax.max};
    if constexpr (kTracksMaxLogit) out.max_logit = s.max_logit;
    if (!stores_sum_exp && skipped) out.max = out.max_logit = 0;
    return out;
  }

  // Returns the factors for the gradient of weight * (loss + z_loss * logsumexp^2).
  INLINE Factors factors(const RowWithMasses& row, const Statistics& s, A weight) const {
    const A max = s.softmax.max, mass = s.mass, sum_exp_minus_one = s.softmax.sum_exp_minus_one(),
            sum_exp = s.softmax.sum_exp();
    const A dlogsumexp =
        z_loss != 0 ? 2 * z_loss * (row.temperature.divide(max) + ::log1p(sum_exp_minus_one))
                    : A(0);
    const A softmax_scale =
        weight * (sum_exp == 0 ? A(0) : (mass + dlogsumexp) * reciprocal(sum_exp));
    const A top_gradient = sum_exp_minus_one < A(kConfident)
                               ? weight * dlogsumexp - softmax_scale * sum_exp_minus_one
                               : kNaN<A>;
    return {max, softmax_scale, weight, mass, top_gradient};
  }

  // Released exports of 0.1.0 mark a masked row by these zeros alone, and not by kSkipRow.
  INLINE bool gradient_is_zero(const Factors& f) const {
    return f.softmax_scale == 0 && f.target_scale == 0;
  }

  template <class Pack>
  INLINE V gradient(const Factors& f, const RowWithMasses& row, const Pack& pack, const V& x,
                    const V& soft_labels) const {
    const bool confident = f.top_gradient == f.top_gradient;
    const V e = exponential(row.temperature.divide(x - safe(f.max)));
    const V class_mass =
        has_dense_mass(pack) ? dense_mass(row, pack, soft_labels) : V(row.smoothing_mass);
    V dx = has_dense_mass(pack) ? f.softmax_scale * e - f.target_scale * class_mass
                                : f.softmax_scale * e - f.target_scale * row.smoothing_mass;
    if (kOptions != kOnlySoftLabels && row.has_label(pack)) {
      const A label_e = sum(select(row.label_lane(pack), e, A(0))),
              mass_at_label = row.label_mass + smoothing_mass_at_label(row);
      const A dx_at_argmax = f.top_gradient + f.target_scale * (f.mass - mass_at_label);
      const bool cancels = confident && label_e >= A(kConfident);
      dx = select(
          row.label_lane(pack),
          cancels ? dx_at_argmax : f.softmax_scale * label_e - f.target_scale * mass_at_label, dx);
    } else if (confident && has_soft_labels() && largest(e) >= A(kConfident)) {
      dx = select(e < A(kConfident), dx, f.top_gradient + f.target_scale * (f.mass - class_mass));
    }
    return dx;
  }

 private:
  INLINE bool has_soft_labels() const { return kOptions == kOnlySoftLabels || paired.data; }
  INLINE A smoothing_mass_at_label(const RowWithMasses& row) const {
    if (kOptions != kAll) return row.smoothing_mass;
    return smoothing_mass.values.template get<A>(row.smoothing_masses.start +
                                                 row.smoothing_masses.step * row.label_offset);
  }
  // Returns whether class_mass may differ between the lanes, apart from an integer label's lane.
  template <class Pack>
  INLINE bool has_dense_mass(const Pack&) const {
    return has_soft_labels() || (kOptions == kAll && !Pack::kFastPath && loads_mass_per_class);
  }
  // Returns a pack of class_mass, without the label_mass of an integer label.
  template <class Pack>
  INLINE V dense_mass(const RowWithMasses& row, const Pack& pack, const V& soft_labels) const {
    if (Pack::kFastPath || kOptions == kOnlySoftLabels)
      return row.label_mass * soft_labels + row.smoothing_mass;
    const V smoothing = row.smoothing_masses.step
                            ? smoothing_mass.template load<V>(row.smoothing_masses, pack)
                            : V(row.smoothing_mass);
    if (!has_soft_labels()) return smoothing;
    return label_mass.template load<V>(row.label_masses, pack) * soft_labels + smoothing;
  }
  // Returns the first class in the pack x that has this value.
  template <class Pack>
  static INLINE int first_class_with(const Row<V>& row, const Pack& pack, const V& x, A value) {
    const V countdown = V::generate([](int lane) { return A(V::kSize - lane); });
    return row.first_class + pack.offset + V::kSize -
           int(largest(select(x == value, countdown, A(0))));
  }
};

// Runs the kernel with the fewest options that can serve a call. Only the GPU's 16-bit kernels are
// limited by their instructions, so only they are specialized.
template <template <class> class Kernel>
struct Specialized {
  template <class T>
  struct For {
    static void run(const Call& call) {
      if constexpr (kOnGpu && kIs16BitFloat<T>) {
        const Buffer& x = call.operand("logits");
        const auto is_uniform = [&](const char* name) {
          return IndexMap::broadcasting(call.operand(name), x).constant_over(x.dim_from_end(1));
        };
        const bool soft = call.operand("soft_labels").rank > 0, capped = call.real("softcap") != 0;
        const bool simple = is_uniform("smoothing_mass") && call.lacks("classes");
        if (simple && !soft && !capped) return Kernel<CrossEntropy<T, kNone>>::run(call);
        if constexpr (std::is_same_v<T, BFloat>) {
          if (simple && !soft && !wants_argmax(call))
            return Kernel<CrossEntropy<T, kOnlySoftCap>>::run(call);
          if (simple && is_uniform("label_mass") && !capped)
            return Kernel<CrossEntropy<T, kOnlySoftLabels>>::run(call);
          if (is_uniform("smoothing_mass") && !soft)
            return Kernel<CrossEntropy<T, kTemperatureOrSoftCap>>::run(call);
        }
      }
      Kernel<CrossEntropy<KernelType<T>, kAll>>::run(call);
    }
  };
};

const RowTarget statistics("softmax_statistics",
                           "logits label soft_labels label_mass smoothing_mass",
                           "max sum_exp_minus_one mass weighted_gap argmax | max_logit",
                           kForFloats<Specialized<RowStatistics>::For>);
// Released exports of 0.1.0 lack "mass" and "top_gradient", which then read as NaN.
const RowTarget gradient("softmax_gradient",
                         "logits label soft_labels label_mass smoothing_mass max softmax_scale "
                         "target_scale | mass top_gradient",
                         "gradient", kForFloats<Specialized<RowGradient>::For>);
const RowTarget single_pass("softmax_statistics_and_gradient",
                            "logits label soft_labels label_mass smoothing_mass weights",
                            "max sum_exp_minus_one mass weighted_gap argmax gradient | max_logit",
                            kForFloats<Specialized<RowSinglePass>::For>);

}  // namespace
}  // namespace jax_ops
