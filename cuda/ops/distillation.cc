// Distillation. q and p are the softmaxes of the student's scores x and the teacher's scores y,
// both at the temperature. Each side has its gap_k = (max - score_k) / temperature, and its
// sum_exp = sum_k exp(-gap_k). One pass gives KL(a, b), where (a, b) is (p, q) for the forward KL
// and (q, p) for the reverse KL:
//   cross = sum_k exp(-gap_a) (gap_b - gap_a)
//   KL(a, b) = cross / sum_exp_a + log(sum_exp_b / sum_exp_a)
// The JSD needs both normalizers first, and so takes a second pass:
//   JSD = student_share * KL(q, m) + teacher_share * KL(p, m)
//   m = student_share * q + teacher_share * p
// Both sides go through the same roundings, so that equal logits give exactly 0.
//
// With e = exp(-gap_x), the gradient with respect to x / temperature is
//   forward KL   dx = softmax_scale * e - log_term_scale * exp(-gap_y)
//   reverse KL   dx = e * (softmax_scale + log_term_scale * log(q / p))
//   JSD          dx = e * (softmax_scale + log_term_scale * log(q / m))
//
// The cross-entropy with the label uses the student's scores at a temperature of 1, through
//   label_max = max_k x_k
//   label_score = x_label
//   other_classes_sum_exp = sum_{k != label} exp(x_k - label_max)
#include "shared/mixture.h"
#include "shared/row_loss.h"

namespace jax_ops {
namespace {

// Returns sum(weights * x), where a weight of 0 wins over an infinite or NaN x. That is rare, so
// the weights are tested only if the sum comes out as NaN.
template <class A, int N>
INLINE A weighted_sum(const Vec<A, N>& weights, const Vec<A, N>& x) {
  const A unguarded = sum(weights * x);
  return unguarded == unguarded ? unguarded : sum(weights * select(weights == A(0), A(0), x));
}

// The options that a kernel is compiled for. Every kernel but kAll is specialized: it has no soft
// cap, labels or tiny share, and both sides' logits have one dtype. kOnlyKl and kOnlyJsd also have
// no temperature or padding.
enum Options { kAll, kWithTemperature, kOnlyKl, kOnlyJsd };

// The base of the two losses below, which computes the teacher's scores and the JSD's terms.
template <class T, Options kOptions = kAll>
struct LossWithTeacher : RowLoss<T> {
  static constexpr bool kSpecialized = kOptions != kAll;
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  using OtherTeacherType = std::conditional_t<std::is_same_v<T, float>, BFloat, A>;
  using Teacher = LogitArray<T, std::conditional_t<kSpecialized, T, OtherTeacherType>>;

  static constexpr int kRegisters = 80;
  static constexpr Applied kSoftCap = kSpecialized ? Applied::kNever : Applied::kOnSlowPath;
  static constexpr Applied kTemperature = kOptions >= kOnlyKl ? Applied::kNever : Applied::kIfGiven;

  Teacher paired = this->operand("teacher");
  A teacher_softcap = this->call.real("teacher_softcap"),
    inverse_teacher_softcap = teacher_softcap ? 1 / teacher_softcap : 0;
  MixtureShares<A> shares{this->call};

  // On the CPU and in float64, a second copy of these long loops gains too little.
  INLINE bool allows_fast_path() const {
    return kSpecialized || (kOnGpu && std::is_same_v<A, float> && teacher_softcap == 0);
  }

  template <class Pack>
  INLINE V teacher_scores(const Row<V>& row, const Pack& pack, const V& logit) const {
    if (kTemperature == Applied::kNever) return mask_lanes(pack, logit, -kInfinity<A>);
    const V capped = !kSpecialized && !Pack::kFastPath && teacher_softcap != 0
                         ? SoftCap<V>(logit, teacher_softcap, inverse_teacher_softcap).value
                         : logit;
    // Released exports of 0.2.0 need this division: see RowLoss::scores_are_divided.
    const bool divides = !Pack::kFastPath && this->scores_are_divided;
    return mask_lanes(pack, divides ? unfused_multiply(capped, row.inverse_temperature) : capped,
                      -kInfinity<A>);
  }

  // Adds a pack's terms of KL(q, m) to `student`, and its terms of KL(p, m) to `teacher`. In each
  // lane, `high` is the larger of q and p, and `low` is the smaller.
  INLINE void add_jsd_terms(RunningSum<A>& student, RunningSum<A>& teacher, V log_q,
                            V log_p) const {
    log_q = at_least(log_q, -kExpCutoff<A>), log_p = at_least(log_p, -kExpCutoff<A>);
    const V log_p_over_q = log_p - log_q, low_over_high = exponential(-abs(log_p_over_q));
    const auto q_is_high = log_p_over_q < A(0);
    const V high = exponential(select(q_is_high, log_q, log_p)), low = high * low_over_high;
    const V log_high_over_m =
        -logarithm(select(q_is_high, shares.student + shares.teacher * low_over_high,
                          shares.teacher + shares.student * low_over_high));
    const V high_terms = high * log_high_over_m,
            low_terms = low * (log_high_over_m - abs(log_p_over_q));
    V student_terms = select(q_is_high, high_terms, low_terms),
      teacher_terms = select(q_is_high, low_terms, high_terms);
    if (!kSpecialized && (shares.student_is_tiny || shares.teacher_is_tiny)) {
      // The mixture is close to the major side, which has the larger share, so that side's terms
      // need a more precise logarithm.
      const bool student_is_major = shares.teacher < shares.student;
      const V log_minor_over_major = student_is_major ? log_p_over_q : -log_p_over_q;
      const V log_m_over_major = at_least(log_minor_over_major, A(0)) - log_high_over_m;
      const V terms = -select(log_minor_over_major < A(0), high, low) *
                      shares.refine_log(log_m_over_major, smaller(shares.student, shares.teacher),
                                        log_minor_over_major);
      student_is_major ? student_terms = terms : teacher_terms = terms;
    }
    student += sum(student_terms), teacher += sum(teacher_terms);
  }

  // Returns log(m / q). The gradient multiplies it by q, which is negligible where the clamp acts.
  INLINE V log_m_over_q(const V& log_p_over_q) const {
    const V coarse =
        logarithm(shares.student + shares.teacher * exponential(-at_least(-log_p_over_q, A(-60))));
    return !kSpecialized && shares.teacher_is_tiny
               ? shares.refine_log(coarse, shares.teacher, log_p_over_q)
               : coarse;
  }
};

// The JSD's second pass as a separate loss, for rows that are split among thread groups or devices.
// The normalizers of the whole rows are operands.
template <class T>
struct JsdSecondPass : LossWithTeacher<T> {
  using A = Arithmetic<T>;
  using V = VecOf<T>;

  struct Statistics {
    RunningSum<A> student = 0, teacher = 0;  // KL(q, m) and KL(p, m)
    FIELDS(student, teacher)

    template <class Reducer>
    INLINE void combine(const Reducer& reducer, const Temperature<A>&) {
      student = reducer.sum(student), teacher = reducer.sum(teacher);
    }
  };
  struct Normalizers {
    A max, log_sum, teacher_max, teacher_log_sum;
    FIELDS(max, log_sum, teacher_max, teacher_log_sum)
  };
  struct RowWithNormalizers : Row<V>, Normalizers {};

  RecordOperands<Normalizers, A> normalizers{*this};

  INLINE RowWithNormalizers prepare(const Row<V>& row) const {
    return {row, normalizers.get(row.first_index)};
  }

  template <class Pack>
  INLINE void add(Statistics& s, const RowWithNormalizers& row, const Pack& pack, const V& x,
                  const V& teacher_logits) const {
    const V y = this->teacher_scores(row, pack, teacher_logits);
    this->add_jsd_terms(s.student, s.teacher, row.temperature.divide(x - row.max) - row.log_sum,
                        row.temperature.divide(y - row.teacher_max) - row.teacher_log_sum);
  }
};

template <class T, Options kOptions = kAll>
struct Distillation : LossWithTeacher<T, kOptions> {
  using LossWithTeacher<T, kOptions>::kSpecialized;
  using A = Arithmetic<T>;
  using V = VecOf<T>;

  struct Statistics {
    OnlineSoftmax<A> a, b;  // The JSD orders the sides as the forward KL does.
    RunningSum<A> cross = 0;
    // This softmax is at a temperature of 1, and its sum leaves out the label's term.
    OnlineSoftmax<A> for_label;
    A label_score = 0;  // This stays 0 in every thread but the one that meets the label.

    INLINE void raise_maxima(A max_a, A max_b, const Temperature<A>& temperature) {
      const auto of_a = a.raise_max(max_a, temperature), of_b = b.raise_max(max_b, temperature);
      cross = times_or_zero<RunningSum<A>>(of_a.scale, cross) +
              times_or_zero<RunningSum<A>>(a.sum, of_b.shift - of_a.shift);
    }
    template <class Reducer>
    INLINE void combine(const Reducer& reducer, const Temperature<A>& temperature) {
      const A max_a = reducer.max(a.max), max_b = reducer.max(b.max);
      // `cross` needs both sides' shifts at once, so the first callback raises both maxima.
      a.combine(reducer, max_a, [&] { raise_maxima(max_a, max_b, temperature); });
      b.combine(reducer, max_b, [] {});
      cross = reducer.sum(cross);
      if (!kSpecialized) for_label.combine(reducer), label_score = reducer.sum(label_score);
    }
  };

  // These are the fields of Statistics in distillation.py. `deficit` is minus the probability that
  // side a has on classes which side b masks, and `to_mixture` is KL(q, m).
  struct Stored {
    A max, sum_exp_minus_one, teacher_max, teacher_sum_exp_minus_one, divergence, deficit,
        to_mixture, label_max, other_classes_sum_exp, label_score;
    FIELDS(max, sum_exp_minus_one, teacher_max, teacher_sum_exp_minus_one, divergence, deficit,
           to_mixture, label_max, other_classes_sum_exp, label_score)
  };

  // offset = log1p(sum_exp_minus_one) - log1p(teacher_sum_exp_minus_one), so that
  // log(q / p) = gap_y - gap_x - offset. The last two fields are cotangents of statistics.
  struct Factors {
    A max, teacher_max, offset, softmax_scale, log_term_scale, label_max, dother_classes_sum_exp,
        dlabel_score;
    FIELDS(max, teacher_max, offset, softmax_scale, log_term_scale, label_max,
           dother_classes_sum_exp, dlabel_score)
  };

  struct RowWithTemperature : Row<V> {
    A temperature_value;  // 1 / inverse_temperature
  };

  int requested_divergence = int(this->call.integer("divergence"));
  bool labels_requested = this->call.integer("with_labels");
  Broadcast<A> label_weight = this->operand("label_weight");

  // These two return the attributes, narrowed so that a specialized kernel drops the other cases.
  INLINE int divergence() const {
    if (kOptions == kOnlyKl) return requested_divergence == kReverseKl ? kReverseKl : kForwardKl;
    return kOptions == kOnlyJsd ? kJsd : requested_divergence;
  }
  INLINE bool with_labels() const { return !kSpecialized && labels_requested; }

  INLINE RowWithTemperature prepare(const Row<V>& row) const {
    return {row, 1 / row.inverse_temperature};
  }

  // Released exports of 0.2.0 have scores that are divided by the temperature (see
  // RowLoss::scores_are_divided). This undoes the division for the label's cross-entropy.
  template <class Pack, class Values>
  INLINE Values undivided(const RowWithTemperature& row, const Pack&, const Values& x) const {
    return !Pack::kFastPath && this->scores_are_divided ? unfused_multiply(x, row.temperature_value)
                                                        : x;
  }

  template <class Pack>
  INLINE void add(Statistics& s, const RowWithTemperature& row, const Pack& pack, const V& x,
                  const V& teacher_logits) const {
    const V y = this->teacher_scores(row, pack, teacher_logits);
    const bool reversed = divergence() == kReverseKl;
    const A max_x = largest(x), max_y = largest(y);
    const A max_a = reversed ? max_x : max_y, max_b = reversed ? max_y : max_x;
    if (max_a > s.a.max || max_b > s.b.max)
      s.raise_maxima(larger(max_a, s.a.max), larger(max_b, s.b.max), row.temperature);
    // Swapping the maxima and sums, and not the scores, saves two instructions per element.
    const V minus_gap_x = row.temperature.divide(x - safe(reversed ? s.a.max : s.b.max));
    const V e_x = exponential(minus_gap_x);
    const V minus_gap_y = row.temperature.divide(y - safe(reversed ? s.b.max : s.a.max));
    const V e_y = exponential(minus_gap_y);
    const A sum_x = sum(e_x), sum_y = sum(e_y);
    s.a.sum += reversed ? sum_x : sum_y, s.b.sum += reversed ? sum_y : sum_x;
    if (divergence() == kForwardKl) s.cross += weighted_sum(e_y, minus_gap_y - minus_gap_x);
    if (reversed) s.cross += weighted_sum(e_x, minus_gap_x - minus_gap_y);
    if (!with_labels()) return;

    const A max_z = undivided(row, pack, max_x);
    if (max_z > s.for_label.max) s.for_label.raise_max(max_z);
    V z = undivided(row, pack, x);
    if (row.has_label(pack)) {
      s.label_score = sum(select(row.label_lane(pack), z, A(0)));
      z = select(row.label_lane(pack), -kInfinity<A>, z);
    }
    s.for_label.sum += sum(exponential(z - s.for_label.safe_max()));
  }

  INLINE Stored stored(const Statistics& s, bool skipped) const {
    if (skipped) return {};
    const A minus_one_a = s.a.sum_exp_minus_one(), minus_one_b = s.b.sum_exp_minus_one();
    // If side b masks every class, `cross` is already infinite.
    const RunningSum<A> ratio = s.b.sum == 0 ? 1 : s.b.sum / s.a.sum;
    const A kl = s.a.sum == 0 ? 0 * s.b.sum : s.cross / s.a.sum + ::log(ratio);
    Stored out{s.b.max, minus_one_b, s.a.max, minus_one_a,        kl,
               0,       0,           0,       A(s.for_label.sum), s.label_score};
    if (with_labels()) out.label_max = s.for_label.max;
    if (divergence() == kReverseKl) {
      out.max = s.a.max, out.sum_exp_minus_one = minus_one_a;
      out.teacher_max = s.b.max, out.teacher_sum_exp_minus_one = minus_one_b;
    }
    return out;
  }
  // `finalize` has already converted the statistics.
  INLINE Stored stored(const Stored& s, bool) const { return s; }

  // Runs the JSD's second pass. An infinite KL takes a second pass too, because `cross` may be
  // infinite for a class whose probability only the final maxima show to be 0.
  template <class ExtraPass>
  INLINE Stored finalize(const RowWithTemperature& row, const Statistics& first_pass,
                         ExtraPass extra_pass) const {
    Stored s = stored(first_pass, row.skipped);
    if (divergence() != kJsd && s.divergence != kInfinity<A>) return s;
    const A log_sum = ::log1p(s.sum_exp_minus_one),
            teacher_log_sum = ::log1p(s.teacher_sum_exp_minus_one);
    // A kernel can reduce only one type, so this pass borrows a.sum and b.sum, which are ordinary
    // sums while the maxima stay at -inf. For the JSD they hold KL(q, m) and KL(p, m). For a KL
    // they hold its finite terms, and side a's probability on the classes that side b masks.
    const Statistics sums =
        extra_pass([&](Statistics& sums, const auto& pack, const V& x, const V& teacher_logits) {
          const V y = this->teacher_scores(row, pack, teacher_logits);
          const V log_q = row.temperature.divide(x - safe(s.max)) - log_sum;
          const V log_p = row.temperature.divide(y - safe(s.teacher_max)) - teacher_log_sum;
          if (divergence() == kJsd)
            return this->add_jsd_terms(sums.a.sum, sums.b.sum, log_q, log_p);
          const bool reversed = divergence() == kReverseKl;
          const V log_a = reversed ? log_q : log_p, log_b = reversed ? log_p : log_q;
          const V a = exponential(log_a), masked = select(log_b == -kInfinity<A>, a, A(0));
          sums.a.sum += sum(times_or_zero(a - masked, log_a - log_b)), sums.b.sum += sum(masked);
        });
    // A NaN in either side's row must reach the divergence.
    const A nan_or_zero = 0 * (s.sum_exp_minus_one + s.teacher_sum_exp_minus_one);
    if (divergence() == kJsd) {
      s.to_mixture = sums.a.sum;
      s.divergence =
          this->shares.student * sums.a.sum + this->shares.teacher * sums.b.sum + nan_or_zero;
    } else {
      s.divergence = sums.a.sum + nan_or_zero, s.deficit = -sums.b.sum;
    }
    return s;
  }

  // Returns the factors for the gradient of weight * loss, where
  //   loss = (1 - label_weight) * temperature^2 * divergence + label_weight * cross-entropy.
  INLINE Factors factors(const RowWithTemperature& row, const Stored& s, A weight) const {
    const A label_share = kSpecialized ? A(0) : label_weight.template get<A>(row.first_index);
    // A side whose classes are all masked has no distribution. See `losses` in distillation.py.
    const bool undefined =
        s.teacher_max == -kInfinity<A> || (s.max == -kInfinity<A> && divergence() != kForwardKl);
    // The last term carries a NaN in the teacher's row into the gradient.
    const A ddivergence =
        undefined ? kNaN<A>
                  : weight * (1 - label_share) * row.temperature_value * row.temperature_value +
                        0 * s.teacher_sum_exp_minus_one;
    Factors f{s.max,      s.teacher_max, 0, 0, ddivergence * reciprocal(1 + s.sum_exp_minus_one),
              s.label_max};
    if (divergence() == kForwardKl) {
      f.softmax_scale = f.log_term_scale,
      f.log_term_scale = ddivergence * reciprocal(1 + s.teacher_sum_exp_minus_one);
    } else {
      f.offset = A(::log1p(s.sum_exp_minus_one)) - A(::log1p(s.teacher_sum_exp_minus_one));
      // A reverse KL with a deficit is infinite, and gets a gradient of 0.
      f.log_term_scale *= divergence() == kJsd ? this->shares.student : s.deficit == 0;
      f.softmax_scale =
          -times_or_zero(f.log_term_scale, divergence() == kJsd ? s.to_mixture : s.divergence);
    }
    if (!with_labels()) return f;
    const A sum_exp = s.other_classes_sum_exp + exponential(s.label_score - safe(s.label_max));
    f.dother_classes_sum_exp = sum_exp == 0 ? A(0) : weight * label_share / sum_exp;
    f.dlabel_score =
        sum_exp == 0 ? -weight * label_share : -f.dother_classes_sum_exp * s.other_classes_sum_exp;
    return f;
  }

  template <class Pack>
  INLINE V gradient(const Factors& f, const RowWithTemperature& row, const Pack& pack, const V& x,
                    const V& teacher_logits) const {
    const V minus_gap_x = row.temperature.divide(x - safe(f.max)), e = exponential(minus_gap_x);
    const V minus_gap_y = row.temperature.divide(this->teacher_scores(row, pack, teacher_logits) -
                                                 safe(f.teacher_max));
    V dx;
    if (divergence() == kForwardKl) {
      dx = unfused_multiply(e, f.softmax_scale) -
           unfused_multiply(exponential(minus_gap_y), f.log_term_scale);
    } else if (divergence() == kReverseKl) {
      dx = e * f.softmax_scale +
           times_or_zero(e * f.log_term_scale, minus_gap_x - minus_gap_y - f.offset);
    } else {
      dx = e * (f.softmax_scale -
                f.log_term_scale * this->log_m_over_q(minus_gap_y - minus_gap_x + f.offset));
    }
    if (!with_labels()) return dx;
    // dz is with respect to x itself, so the temperature converts it to one for x / temperature.
    V dz = f.dother_classes_sum_exp * exponential(undivided(row, pack, x) - safe(f.label_max));
    if (row.has_label(pack)) dz = select(row.label_lane(pack), f.dlabel_score, dz);
    return dx + dz * row.temperature_value;
  }
};

template <class T>
using GeneralDistillation = Distillation<T>;

// Runs a specialized kernel where one can serve the call. The single pass is limited by instruction
// issue, and the options take a fifth of its instructions.
void run_single_pass(const Call& call) {
#ifdef __CUDACC__
  const auto is_bfloat = [&](const char* name) { return call.operand(name).dtype == DType::kBF16; };
  const bool capped = call.real("softcap") != 0 || call.real("teacher_softcap") != 0;
  const MixtureShares<float> shares(call);
  const bool has_tiny_share =
      call.integer("divergence") == kJsd && (shares.student_is_tiny || shares.teacher_is_tiny);
  if (is_bfloat("logits") && is_bfloat("teacher") && !capped && !has_tiny_share &&
      !call.integer("with_labels")) {
    if (!call.lacks("classes"))
      return RowSinglePass<Distillation<BFloat, kWithTemperature>>::run(call);
    if (call.integer("divergence") == kJsd)
      return RowSinglePass<Distillation<BFloat, kOnlyJsd>>::run(call);
    return RowSinglePass<Distillation<BFloat, kOnlyKl>>::run(call);
  }
#endif
  kForLoss<RowSinglePass, GeneralDistillation>(call);
}

#define STATISTICS                                                                             \
  "max sum_exp_minus_one teacher_max teacher_sum_exp_minus_one divergence deficit to_mixture " \
  "label_max other_classes_sum_exp label_score"
const RowTarget statistics("distillation_statistics", "logits label teacher label_weight",
                           STATISTICS, kForLoss<RowStatistics, GeneralDistillation>);
const RowTarget gradient("distillation_gradient",
                         "logits label teacher label_weight max teacher_max offset softmax_scale "
                         "log_term_scale label_max dother_classes_sum_exp dlabel_score",
                         "gradient", kForLoss<RowGradient, GeneralDistillation>);
const RowTarget single_pass("distillation_statistics_and_gradient",
                            "logits label teacher label_weight weights", STATISTICS " gradient",
                            run_single_pass);
const RowTarget jsd_second_pass("mixture_statistics",
                                "logits label teacher max log_sum teacher_max teacher_log_sum",
                                "student teacher", kForLoss<RowStatistics, JsdSecondPass>);
#undef STATISTICS

}  // namespace
}  // namespace jax_ops
