// The three row losses on short rows. softmax_cross_entropy.cc, log_probs.cc and distillation.cc
// explain their formulas. Here the sums are over drop_k = max - x_k, and are divided by the
// temperature afterwards, so a gap in those files is drop / temperature.
#include "shared/mixture.h"
#include "shared/short_rows.h"

namespace jax_ops {
namespace {

// loss = mass * log_sum + weighted_drop / temperature + z_loss * logsumexp^2, where
//   mass = sum_k class_mass_k,   weighted_drop = sum_k class_mass_k drop_k
//   dx_k = softmax_scale * e_k - target_scale * class_mass_k
template <bool kSoftLabels, class LogitTypes = AnyLogits>
struct CrossEntropy : ShortLoss {
  using Logits = LogitTypes;
  std::conditional_t<kSoftLabels, AnyLogits, Absent<float>> paired = operand("soft_labels");
  Broadcast<float> label_mass = operand("label_mass"), smoothing_mass = operand("smoothing_mass");
  float z_loss = call.real("z_loss");
  int width = main.dim_from_end(1);

  // A row group's values of an operand that has one value per class, or one for all classes.
  struct PerClass {
    const float* values;
    bool varies;
    float first = values[0];

    INLINE float operator[](int k) const { return varies ? values[k] : first; }
    template <class V>
    INLINE V gather(const V& classes) const {
      return varies ? V::generate([&](int lane) { return values[int(classes[lane])]; }) : V(first);
    }
  };
  INLINE PerClass per_class(const Broadcast<float>& operand, int64_t first_index) const {
    const StridedRun run = operand.along_row(first_index, width);
    return {static_cast<const float*>(operand.values.data) + run.start, run.step != 0};
  }
  struct Masses {
    PerClass label_mass, smoothing_mass;
  };
  INLINE Masses prepare(int64_t first_index) const {
    return {per_class(label_mass, first_index), per_class(smoothing_mass, first_index)};
  }

  template <class Rows>
  INLINE void run(const Masses& masses, const Rows& rows) const {
    using V = typename Rows::Values;
    const PerClass &label_mass = masses.label_mass, &smoothing_mass = masses.smoothing_mass;
    // Returns class_mass_k, without the label_mass of an integer label.
    const auto dense_mass = [&](int k, const V& soft_label) {
      return kSoftLabels ? label_mass[k] * soft_label + smoothing_mass[k] : V(smoothing_mass[k]);
    };
    // This sum is divided by kMaxTileWidth, or classes masked by a huge logit would overflow it.
    V scaled_drops = 0.f;
    V mass = 0.f, weighted_drop = 0.f, label_drop = 0.f, mass_at_label = 0.f;
    const auto add_dense_mass = [&](const V& class_mass, const V& drop) {
      mass = mass + class_mass;
      weighted_drop = select(class_mass == 0.f, weighted_drop, weighted_drop + class_mass * drop);
    };
    const auto add = [&](int k, const V& drop, const V&, const V& soft_label) {
      kSoftLabels ? add_dense_mass(dense_mass(k, soft_label), drop)
                  : void(scaled_drops = scaled_drops + drop * (1.f / kMaxTileWidth));
    };
    const ShortSoftmax<V> s(rows.x, width, rows.inverse_temperature, add, rows.paired);
    if constexpr (!kSoftLabels) {
      if (smoothing_mass.varies) {
        for_each_column<V>(
            width, [&](int k, const V& x) { add_dense_mass(smoothing_mass[k], s.safe_max - x); },
            rows.x);
      } else {
        mass = smoothing_mass.first * width,
        weighted_drop = times_or_zero(V(smoothing_mass.first * kMaxTileWidth), scaled_drops);
      }
      const V row_label_mass = label_mass.gather(rows.label());
      label_drop = s.safe_max - rows.x.gather(rows.label()),
      mass_at_label = row_label_mass + smoothing_mass.gather(rows.label());
      mass = mass + row_label_mass,
      weighted_drop = weighted_drop + times_or_zero(row_label_mass, label_drop);
    }
    const V logsumexp = z_loss != 0 ? s.max * rows.inverse_temperature + s.log_sum : V(0.f);
    rows.set_loss(mass * s.log_sum + weighted_drop * rows.inverse_temperature +
                  z_loss * logsumexp * logsumexp);
    if (!rows.wants_gradient()) return;

    const V target_scale = rows.gradient_scale(),
            dlogsumexp = select(s.all_masked(), 0.f, 2 * z_loss * logsumexp);
    const V softmax_scale = target_scale * (mass + dlogsumexp) * s.inverse_sum,
            top_gradient = target_scale * dlogsumexp - softmax_scale * s.sum_exp_minus_one;
    const auto gradient = [&](const V& drop, const V& class_mass) {
      return softmax_scale * s.term(drop) - target_scale * class_mass;
    };
    // This form does not cancel at the argmax of a confident row.
    const auto precise_gradient = [&](const V& drop, const V& class_mass) {
      return select(drop == 0.f && s.sum_exp_minus_one < 0.5f,
                    top_gradient + target_scale * (mass - class_mass), gradient(drop, class_mass));
    };
    const auto set_all = [&](auto gradient_of, auto mass_of) {
      rows.set_gradient(
          [&](int k, const V& x, const V& soft_label) {
            return gradient_of(s.safe_max - x, mass_of(k, soft_label));
          },
          rows.paired);
    };
    if constexpr (kSoftLabels) return set_all(precise_gradient, dense_mass);
    smoothing_mass.varies
        ? set_all(gradient, dense_mass)
        : set_all(gradient, [&](int, const V&) { return V(smoothing_mass.first); });
    rows.set_gradient_at_label(precise_gradient(label_drop, mass_at_label));
  }
};

void run_cross_entropy(const Call& call) {
  if (call.operand("soft_labels").rank) return run_short<CrossEntropy<true>>(call, "soft_labels");
  // On the GPU, a dtype that is known at compile time saves instructions and registers.
  using ForBFloat = CrossEntropy<false, std::conditional_t<kOnGpu, Array<BFloat>, AnyLogits>>;
  if (call.operand("logits").dtype == DType::kBF16) return run_short<ForBFloat>(call);
  run_short<CrossEntropy<false>>(call);
}

// The label is the row's only id, and its log-probability takes the place of the loss:
//   log_prob = -drop_label / temperature - log_sum
//   entropy = log_sum + mean_drop / temperature,   mean_drop = sum_k e_k drop_k / sum_exp
struct LogProbs : ShortLoss {
  RowOperand dentropies = operand("dentropies");
  float* entropies =
      call.integer("with_entropy") && call.integer("values")
          ? data_of<float>(call.result("entropies").require_size(main.size(0, main.rank - 1)))
          : nullptr;

  INLINE float prepare(int64_t first_index) const { return dentropies.group_value(first_index); }

  template <class Rows>
  INLINE void run(float group_dentropy, const Rows& rows) const {
    using V = typename Rows::Values;
    V sum_exp_drop = 0.f;
    const ShortSoftmax<V> s(
        rows.x, rows.width(), rows.inverse_temperature, [&](int, const V& drop, const V& e) {
          sum_exp_drop = select(e == 0.f, sum_exp_drop, sum_exp_drop + e * drop);
        });
    const V label_drop = s.safe_max - rows.x.gather(rows.label()),
            mean_drop = sum_exp_drop * s.inverse_sum;
    rows.set_loss(0.f - (label_drop * rows.inverse_temperature + s.log_sum));
    if (entropies)
      rows.write(entropies, rows.zero_if_masked(s.log_sum + mean_drop * rows.inverse_temperature));
    if (!rows.wants_gradient()) return;

    const V dentropy = dentropies.get(group_dentropy, rows);
    const V log_prob_scale = select(rows.cotangent == 0.f, 0.f, rows.gradient_scale());
    const V entropy_scale =
        dentropy * (rows.inverse_temperature * rows.inverse_temperature) * s.inverse_sum;
    // A row has a gradient if either of its two cotangents is not 0.
    Rows out = rows;
    out.cotangent = abs(rows.cotangent) + abs(dentropy);
    const auto entropy_gradient = [&](const V& drop, const V& e) {
      return times_or_zero(e, entropy_scale * (drop - mean_drop));
    };
    out.set_gradient([&](int, const V& x) {
      const V drop = s.safe_max - x, e = s.term(drop);
      return entropy_gradient(drop, e) - log_prob_scale * s.inverse_sum * e;
    });
    const V label_e = s.term(label_drop);
    out.set_gradient_at_label(entropy_gradient(label_drop, label_e) +
                              log_prob_scale * s.one_minus_probability(label_e));
  }
};

// loss = (1 - label_weight) * temperature^2 * divergence + label_weight * cross-entropy. With q the
// student's softmax, p the teacher's and m their mixture, the divergence and its gradient are
//   forward KL   KL(p, q)                 dx = q - p
//   reverse KL   KL(q, p)                 dx = q (log(q / p) - KL(q, p))
//   JSD          student_share * KL(q, m) + teacher_share * KL(p, m)
//                                         dx = student_share * q (log(q / m) - KL(q, m))
struct Distillation : ShortLoss {
  AnyLogits paired = operand("teacher");
  RowOperand temperature = operand("temperature");
  Broadcast<float> label_weight = operand("label_weight");
  int divergence = call.integer("divergence");
  bool with_labels = call.integer("with_labels");
  MixtureShares<float> shares{call};

  struct GroupValues {
    float temperature, label_weight;
  };
  INLINE GroupValues prepare(int64_t first_index) const {
    return {temperature.group_value(first_index), label_weight.get<float>(first_index)};
  }

  // A class's two probabilities, and the logarithm of each one's ratio to the distribution that it
  // is compared with: the other side for a KL, or the mixture for the JSD.
  template <class V>
  struct Terms {
    V q, p, q_log_ratio, p_log_ratio;
  };
  template <class V>
  INLINE Terms<V> terms(int divergence, V log_q, V log_p, bool for_gradient) const {
    // A probability that is not needed is left at 0.
    const V q = for_gradient || divergence != kForwardKl ? exponential(log_q) : V(0.f);
    const V p = divergence != kReverseKl ? exponential(log_p) : V(0.f);
    if (divergence != kJsd) return {q, p, log_q - log_p, log_p - log_q};
    // `high` refers to the larger of q and p, and `low` to the smaller.
    const V log_p_over_q =
        at_least(log_p, -kExpCutoff<float>) - at_least(log_q, -kExpCutoff<float>);
    const V high_share = select(log_p_over_q < 0.f, shares.student, shares.teacher);
    const V low_share = select(log_p_over_q < 0.f, shares.teacher, shares.student);
    const V log_high_over_m = -logarithm(high_share + low_share * exponential(-abs(log_p_over_q)));
    Terms<V> t{q, p, log_high_over_m - at_least(log_p_over_q, 0.f),
               log_high_over_m - at_least(-log_p_over_q, 0.f)};
    if (shares.teacher_is_tiny)
      t.q_log_ratio = -shares.refine_log(-t.q_log_ratio, shares.teacher, log_p_over_q);
    if (shares.student_is_tiny)
      t.p_log_ratio = -shares.refine_log(-t.p_log_ratio, shares.student, -log_p_over_q);
    return t;
  }

  // Returns weight * term, where a weight of 0 wins over infinity, but not over NaN.
  template <class V>
  static INLINE V weighted(float weight, const V& term) {
    return weight == 0 ? select(term == kInfinity<float>, 0.f, 0.f * term) : weight * term;
  }

  // Calls f(divergence). The GPU compiles f for each value, so that its loop has no branch on that.
  template <class F>
  INLINE void with_divergence(F f) const {
    if constexpr (!kOnGpu) {
      f(divergence);
    } else {
      divergence == kForwardKl ? f(kForwardKl) : divergence == kReverseKl ? f(kReverseKl) : f(kJsd);
    }
  }

  template <class Rows>
  INLINE void run(const GroupValues& group, const Rows& rows) const {
    using V = typename Rows::Values;
    const int width = rows.width();
    const ShortSoftmax<V> student(rows.x, width, rows.inverse_temperature),
        teacher(rows.paired, width, rows.inverse_temperature);
    const auto terms_of = [&](int kind, const V& x, const V& y, bool for_gradient) LONG_LAMBDA {
      return terms(kind, student.log_probability(x), teacher.log_probability(y), for_gradient);
    };
    V student_kl = 0.f, teacher_kl = 0.f;
    with_divergence([&](int kind) LONG_LAMBDA {
      const auto add = [&](int, const V& x, const V& y) LONG_LAMBDA {
        const Terms<V> t = terms_of(kind, x, y, false);
        student_kl = select(t.q == 0.f, student_kl, student_kl + t.q * t.q_log_ratio);
        teacher_kl = select(t.p == 0.f, teacher_kl, teacher_kl + t.p * t.p_log_ratio);
      };
      for_each_column<V>(width, add, rows.x, rows.paired);
    });
    const V total = divergence == kJsd ? shares.student * student_kl + shares.teacher * teacher_kl
                    : divergence == kReverseKl ? student_kl
                                               : teacher_kl;
    // A side whose classes are all masked has no distribution. See `losses` in distillation.py.
    V nan_or_zero = select(teacher.all_masked(), kNaN<float>,
                           0.f * (student.sum_exp_minus_one + teacher.sum_exp_minus_one));
    if (divergence != kForwardKl)
      nan_or_zero = select(student.all_masked(), kNaN<float>, nan_or_zero);
    const auto row_temperature = temperature.temperatures(group.temperature, rows);
    const auto temperature_squared = row_temperature * row_temperature;
    V loss =
        weighted(1 - group.label_weight, select(total < 0.f, 0.f, total)) * temperature_squared +
        nan_or_zero;
    // The cross-entropy with the label uses the student's softmax at a temperature of 1.
    const ShortSoftmax<V> for_label = with_labels ? ShortSoftmax<V>(rows.x, width, 1.f) : student;
    if (with_labels) {
      loss = loss +
             weighted(group.label_weight, -for_label.log_probability(rows.x.gather(rows.label())));
    }
    rows.set_loss(loss);
    if (!rows.wants_gradient()) return;

    const V divergence_scale =
        rows.gradient_scale() * ((1 - group.label_weight) * temperature_squared) + nan_or_zero;
    const V label_scale = rows.weight * rows.cotangent * group.label_weight, label = rows.label();
    const V log_term_scale =
        divergence == kJsd ? divergence_scale * shares.student : divergence_scale;
    // An infinite reverse KL gets a gradient of 0.
    const auto is_infinite = student_kl == kInfinity<float>;
    with_divergence([&](int kind) LONG_LAMBDA {
      const auto gradient = [&](int k, const V& x, const V& y) LONG_LAMBDA {
        const Terms<V> t = terms_of(kind, x, y, true);
        const V dx = kind == kForwardKl
                         ? divergence_scale * (t.q - t.p)
                         : log_term_scale * select(is_infinite, 0.f,
                                                   times_or_zero(t.q, t.q_log_ratio - student_kl));
        if (!with_labels) return dx;
        const V e = for_label.term(for_label.safe_max - x);
        return dx + label_scale * select(label == float(k), -for_label.one_minus_probability(e),
                                         e * for_label.inverse_sum);
      };
      rows.set_gradient(gradient, rows.paired);
    });
  }
};

const ShortTarget softmax("softmax", "soft_labels label_mass smoothing_mass", "",
                          run_cross_entropy);
const ShortTarget log_probs("log_probs", "dentropies", "entropies",
                            [](const Call& call) { run_short<LogProbs>(call); });
const ShortTarget distillation("distillation", "teacher temperature label_weight", "",
                               [](const Call& call) { run_short<Distillation>(call, "teacher"); });

}  // namespace
}  // namespace jax_ops
