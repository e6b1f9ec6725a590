// The three row losses on short rows. Their math is stated in softmax_cross_entropy.cc,
// log_probs.cc and distillation.cc. Here a gap is max - logit, before the temperature.
#include "shared/mixture.h"
#include "shared/short_rows.h"

namespace jax_ops {
namespace {

template <bool kSoft, class Types = AnyLogits>
struct CrossEntropy : ShortLoss {
  using Logits = Types;
  static constexpr int kRegisters = std::is_same_v<Types, AnyLogits> ? 128 : 80;
  std::conditional_t<kSoft, AnyLogits, Absent<float>> second = operand("soft_labels");
  Broadcast<float> label_mass = operand("label_mass"), smoothing_mass = operand("smoothing_mass");
  float z_loss = call.real("z_loss");
  int width = main.extent(1);

  struct ByClass {
    const float* values;
    bool varies;
    float first = values[0];

    INLINE float operator[](int k) const { return varies ? values[k] : first; }
    template <class V>
    INLINE V at(const V& classes) const {
      return varies ? V::generate([&](int lane) { return values[int(classes[lane])]; }) : V(first);
    }
  };
  INLINE ByClass along(const Broadcast<float>& operand, int64_t first) const {
    const Run run = operand.along_row(first, width);
    return {static_cast<const float*>(operand.values.data) + run.start, run.step != 0};
  }
  struct Masses {
    ByClass label_mass, smoothing_mass;
  };
  INLINE Masses start(int64_t first) const {
    return {along(label_mass, first), along(smoothing_mass, first)};
  }

  template <class Rows>
  INLINE void run(const Masses& masses, const Rows& rows) const {
    using V = typename Rows::Values;
    const ByClass &label_mass = masses.label_mass, &smoothing_mass = masses.smoothing_mass;
    // All of a class's mass but an integer label's share.
    const auto spread = [&](int k) {
      return kSoft ? label_mass[k] * rows.second.get(k) + smoothing_mass[k] : V(smoothing_mass[k]);
    };
    V gaps = 0.f;  // Scaled down, lest classes that are masked by a large number overflow it.
    V mass = 0.f, weighted_gap = 0.f, own_gap = 0.f, own_mass = 0.f;
    const auto add_spread = [&](int k, const V& gap) {
      const V a = spread(k);
      mass = mass + a, weighted_gap = weighted_gap + times_or_zero(a, gap);
    };
    const ShortSoftmax<V> s(rows.x, width, rows.factor, [&](int k, const V& gap, const V&) {
      kSoft ? add_spread(k, gap) : void(gaps = gaps + gap * (1.f / kMaxTileWidth));
    });
    if constexpr (!kSoft) {
      if (smoothing_mass.varies) {
        each_column<V>(width, [&](int k) { add_spread(k, s.reference - rows.x.get(k)); });
      } else {
        mass = smoothing_mass.first * width,
        weighted_gap = times_or_zero(V(smoothing_mass.first * kMaxTileWidth), gaps);
      }
      const V label_on = label_mass.at(rows.label());
      own_gap = s.reference - rows.x.pick(rows.label()),
      own_mass = label_on + smoothing_mass.at(rows.label());
      mass = mass + label_on, weighted_gap = weighted_gap + times_or_zero(label_on, own_gap);
    }
    const V logsumexp = z_loss != 0 ? s.max * rows.factor + s.log_sum : V(0.f);
    rows.give(mass * s.log_sum + weighted_gap * rows.factor + z_loss * logsumexp * logsumexp);
    if (!rows.differentiates()) return;

    const V target_scale = rows.target_scale(),
            dlogsumexp = select(s.is_masked(), 0.f, 2 * z_loss * logsumexp);
    const V softmax_scale = target_scale * (mass + dlogsumexp) * s.share,
            top_gradient = target_scale * dlogsumexp - softmax_scale * s.sum_exp_minus_one;
    const auto gradient = [&](const V& gap, const V& a) {
      return softmax_scale * s.decay(gap) - target_scale * a;
    };
    const auto careful_gradient = [&](const V& gap, const V& a) {
      return select(gap == 0.f && s.sum_exp_minus_one < 0.5f,
                    top_gradient + target_scale * (mass - a), gradient(gap, a));
    };
    const auto put_each = [&](auto of, auto mass_of) {
      each_column<V>(width,
                     [&](int k) { rows.put(k, of(s.reference - rows.x.get(k), mass_of(k))); });
    };
    if constexpr (kSoft) return put_each(careful_gradient, spread);
    smoothing_mass.varies ? put_each(gradient, spread)
                          : put_each(gradient, [&](int) { return V(smoothing_mass.first); });
    rows.put_at_label(careful_gradient(own_gap, own_mass));
  }
};

void cross_entropy(const Call& call) {
  if (call.operand("soft_labels").rank) return run_short<CrossEntropy<true>>(call, "soft_labels");
  // Not knowing the type takes a third of the instructions.
  using Lean = CrossEntropy<false, std::conditional_t<kOnGpu, Array<BFloat>, AnyLogits>>;
  if (call.operand("logits").dtype == DType::kBF16) return run_short<Lean>(call);
  run_short<CrossEntropy<false>>(call);
}

// The label is the row's one id, and its log-probability takes the loss's place.
struct LogProbs : ShortLoss {
  ByRow dentropies = operand("dentropies");
  float* entropies =
      call.integer("with_entropy") && call.integer("values")
          ? data_of<float>(call.result("entropies").sized(main.size(0, main.rank - 1)))
          : nullptr;

  INLINE float start(int64_t first) const { return dentropies.of_group(first); }

  template <class Rows>
  INLINE void run(float group_dentropy, const Rows& rows) const {
    using V = typename Rows::Values;
    V gaps = 0.f;
    const ShortSoftmax<V> s(rows.x, rows.width(), rows.factor, [&](int, const V& gap, const V& e) {
      gaps = gaps + times_or_zero(e, gap);
    });
    const V own_gap = s.reference - rows.x.pick(rows.label()), mean_gap = gaps * s.share;
    rows.give(0.f - (own_gap * rows.factor + s.log_sum));
    if (entropies) rows.write(entropies, rows.masked(s.log_sum + mean_gap * rows.factor));
    if (!rows.differentiates()) return;

    const V dentropy = dentropies.get(group_dentropy, rows);
    const V target_scale = select(rows.cotangent == 0.f, 0.f, rows.target_scale());
    const V log_term_scale = dentropy * (rows.factor * rows.factor) * s.share;
    // The entropy's cotangent gives a row a gradient too.
    Rows out = rows;
    out.cotangent = abs(rows.cotangent) + abs(dentropy);
    const auto through_entropy = [&](const V& gap, const V& e) {
      return times_or_zero(e, log_term_scale * (gap - mean_gap));
    };
    each_column<V>(rows.width(), [&](int k) {
      const V gap = s.reference - rows.x.get(k), e = s.decay(gap);
      out.put(k, through_entropy(gap, e) - target_scale * s.share * e);
    });
    const V own = s.decay(own_gap);
    out.put_at_label(through_entropy(own_gap, own) + target_scale * s.remainder(own));
  }
};

struct Distillation : ShortLoss {
  enum Divergence { kForwardKl, kReverseKl, kJsd };  // DIVERGENCES in distillation.py
  static constexpr int kRegisters = 128;
  AnyLogits second = operand("teacher");
  ByRow temperature = operand("temperature");
  Broadcast<float> label_weight = operand("label_weight");
  int divergence = call.integer("divergence");
  bool with_labels = call.integer("with_labels");
  Shares<float> shares{call};

  struct Group {
    float temperature, label_weight;
  };
  INLINE Group start(int64_t first) const {
    return {temperature.of_group(first), label_weight.get<float>(first)};
  }

  // A class's probabilities, and their logarithms' excess over the other side's or the mixture's.
  template <class V>
  struct Terms {
    V q, p, student, teacher;
  };
  template <class V>
  INLINE Terms<V> terms(V log_q, V log_p, bool for_gradient) const {
    // A probability that is not needed is left at 0.
    const V q = for_gradient || divergence != kForwardKl ? exponential(log_q) : V(0.f);
    const V p = divergence != kReverseKl ? exponential(log_p) : V(0.f);
    if (divergence != kJsd) return {q, p, log_q - log_p, log_p - log_q};
    const V lead = at_least(log_p, -kFar<float>) - at_least(log_q, -kFar<float>);
    const V high = select(lead < 0.f, shares.student, shares.teacher);
    const V low = select(lead < 0.f, shares.teacher, shares.student);
    const V of_larger = -logarithm(high + low * exponential(-abs(lead)));
    Terms<V> t{q, p, of_larger - at_least(lead, 0.f), of_larger - at_least(-lead, 0.f)};
    if (shares.teacher_is_tiny) t.student = -shares.refined(-t.student, shares.teacher, lead);
    if (shares.student_is_tiny) t.teacher = -shares.refined(-t.teacher, shares.student, -lead);
    return t;
  }

  // A weight of 0 wins over infinity, but not over NaN.
  template <class V>
  static INLINE V weighted(float weight, const V& term) {
    return weight == 0 ? select(term == kInfinity<float>, 0.f, 0.f * term) : weight * term;
  }

  template <class Rows>
  INLINE void run(const Group& group, const Rows& rows) const {
    using V = typename Rows::Values;
    const int width = rows.width();
    const ShortSoftmax<V> student(rows.x, width, rows.factor),
        teacher(rows.second, width, rows.factor);
    const auto terms_of = [&](int k, bool for_gradient) LONG_LAMBDA {
      return terms(student.log_probability(rows.x.get(k)),
                   teacher.log_probability(rows.second.get(k)), for_gradient);
    };
    V from_student = 0.f, from_teacher = 0.f;
    NO_UNROLL for (int k = 0; k < width; ++k) {
      const Terms<V> t = terms_of(k, false);
      from_student = from_student + times_or_zero(t.q, t.student);
      from_teacher = from_teacher + times_or_zero(t.p, t.teacher);
    }
    const V total = divergence == kJsd
                        ? shares.student * from_student + shares.teacher * from_teacher
                    : divergence == kReverseKl ? from_student
                                               : from_teacher;
    // A side whose classes are all masked has no distribution. See `losses` in distillation.py.
    V nan_or_zero = select(teacher.is_masked(), kNaN<float>,
                           0.f * (student.sum_exp_minus_one + teacher.sum_exp_minus_one));
    if (divergence != kForwardKl)
      nan_or_zero = select(student.is_masked(), kNaN<float>, nan_or_zero);
    const auto row_temperature = temperature.temperatures(group.temperature, rows);
    const auto square = row_temperature * row_temperature;
    V loss =
        weighted(1 - group.label_weight, select(total < 0.f, 0.f, total)) * square + nan_or_zero;
    const ShortSoftmax<V> plain = with_labels ? ShortSoftmax<V>(rows.x, width, 1.f) : student;
    if (with_labels)
      loss = loss + weighted(group.label_weight, -plain.log_probability(rows.x.pick(rows.label())));
    rows.give(loss);
    if (!rows.differentiates()) return;

    const V target_scale = rows.target_scale() * ((1 - group.label_weight) * square) + nan_or_zero;
    const V to_label = rows.weight * rows.cotangent * group.label_weight, label = rows.label();
    const V log_term_scale = divergence == kJsd ? target_scale * shares.student : target_scale;
    const auto is_stuck = from_student == kInfinity<float>;
    NO_UNROLL for (int k = 0; k < width; ++k) {
      const Terms<V> t = terms_of(k, true);
      V dx = divergence == kForwardKl
                 ? target_scale * (t.q - t.p)
                 : log_term_scale *
                       select(is_stuck, 0.f, times_or_zero(t.q, t.student - from_student));
      if (with_labels) {
        const V e = plain.decay(plain.reference - rows.x.get(k));
        dx = dx + to_label * select(label == float(k), -plain.remainder(e), e * plain.share);
      }
      rows.put(k, dx);
    }
  }
};

const ShortTarget softmax("softmax", "soft_labels label_mass smoothing_mass", "", cross_entropy);
const ShortTarget log_probs("log_probs", "dentropies", "entropies",
                            [](const Call& call) { run_short<LogProbs>(call); });
const ShortTarget distillation("distillation", "teacher temperature label_weight", "",
                               [](const Call& call) { run_short<Distillation>(call, "teacher"); });

}  // namespace
}  // namespace jax_ops
