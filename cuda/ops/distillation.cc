// q and p are the softmaxes of the student's scores x and the teacher's y, at the temperature. With
// a the side that weights a KL divergence, b the other, and gap = (max - score) / temperature on
// each,
//   KL = cross / sum_a + log(sum_b / sum_a),   cross = sum_k exp(-gap_a) (gap_b - gap_a).
// The JSD needs both sums first, and then a second pass. With e = exp(-gap_x), the gradient is
//   forward KL   pull * e - tilt * exp(-gap_y)
//   reverse KL   e * (pull + tilt * log(q / p))
//   JSD          e * (pull + tilt * log(q / m)),   m = share * p + (1 - share) * q
// The label's loss sees the scores z at a temperature of 1, through `own`, the label's z, and
//   others = sum_{k != label} exp(z_k - label_max).
// Both sides go through the same roundings, so that equal logits give exactly 0.
#include "shared/mixture.h"
#include "shared/row_loss.h"

namespace jax_ops {
namespace {

enum Divergence { kForwardKl, kReverseKl, kJsd };  // DIVERGENCES in distillation.py

template <class A>
INLINE A finite(A max) {
  return larger(max, kLowest<A>);
}

// A weight of 0 wins over an infinite or NaN x, which is rare.
template <class A, int N>
INLINE A weighted_sum(const Vec<A, N>& weights, const Vec<A, N>& x) {
  const A quick = sum(weights * x);
  return quick == quick ? quick : sum(weights * select(weights == A(0), A(0), x));
}

// What a kernel is compiled for. All but kAny are lean: they have no cap, labels or tiny share,
// and logits of one type. Of those, only kAnyTempered has a temperature and padding.
enum Kind { kAny, kAnyTempered, kOnlyKl, kOnlyJsd };

// What the losses here share: the teacher's scores, and the terms of the JSD.
template <class T, Kind kKind = kAny>
struct Taught : RowLoss<T> {
  static constexpr bool kLean = kKind != kAny;
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  using Other = std::conditional_t<std::is_same_v<T, float>, BFloat, A>;
  using Teacher = LogitArray<T, std::conditional_t<kLean, T, Other>>;

  static constexpr int kRegisters = 80;
  static constexpr Has kCap = kLean ? Has::kNo : Has::kRarely;
  static constexpr Has kTempered = kKind >= kOnlyKl ? Has::kNo : Has::kIfAsked;

  Teacher second = this->operand("teacher");
  A softcap = this->call.real("teacher_softcap"), inverse_softcap = softcap ? 1 / softcap : 0;
  Shares<A> shares{this->call};

  // The CPU and float64 gain too little from a second copy of these long loops.
  INLINE bool plain() const {
    return kLean || (kOnGpu && std::is_same_v<A, float> && softcap == 0);
  }

  template <class At>
  INLINE V teacher_scores(const Row<V>& row, const At& at, const V& logit) const {
    if (kTempered == Has::kNo) return inside(at, logit, -kInfinity<A>);
    const V capped = !kLean && !At::kPlain && softcap != 0
                         ? SoftCap<V>(logit, softcap, inverse_softcap).value
                         : logit;
    const bool divides = !At::kPlain && this->divides_first;
    return inside(at, divides ? product_alone(capped, row.inverse_temperature) : capped,
                  -kInfinity<A>);
  }
  INLINE bool has_tiny_share() const {
    return !kLean && (shares.student_is_tiny || shares.teacher_is_tiny);
  }

  // Adds a pack's terms of KL(q, m) and KL(p, m).
  INLINE void mix(Total<A>& student, Total<A>& teacher, V log_q, V log_p) const {
    log_q = at_least(log_q, -kFar<A>), log_p = at_least(log_p, -kFar<A>);
    const V lead = log_p - log_q, decay = exponential(-abs(lead));
    const auto student_leads = lead < A(0);
    const V high = exponential(select(student_leads, log_q, log_p)), low = high * decay;
    // log(max(q, p) / m). The other side's ratio is less by |lead|.
    const V ratio = -logarithm(select(student_leads, shares.student + shares.teacher * decay,
                                      shares.teacher + shares.student * decay));
    const V of_high = high * ratio, of_low = low * (ratio - abs(lead));
    V of_student = select(student_leads, of_high, of_low),
      of_teacher = select(student_leads, of_low, of_high);
    if (has_tiny_share()) {
      const bool student_is_major = shares.teacher < shares.student;
      const V minor_lead = student_is_major ? lead : -lead;
      const V coarse = at_least(minor_lead, A(0)) - ratio;
      const V terms = -select(minor_lead < A(0), high, low) *
                      shares.refined(coarse, smaller(shares.student, shares.teacher), minor_lead);
      student_is_major ? of_student = terms : of_teacher = terms;
    }
    student += sum(of_student), teacher += sum(of_teacher);
  }

  // log(m / q) from log(p / q). It is a factor of q, which is too small to count past the limit.
  INLINE V to_mixture(const V& lead) const {
    const V coarse =
        logarithm(shares.student + shares.teacher * exponential(-at_least(-lead, A(-60))));
    return !kLean && shares.teacher_is_tiny ? shares.refined(coarse, shares.teacher, lead) : coarse;
  }
};

// The JSD's second pass as a loss of its own, for rows that no team holds whole.
template <class T>
struct Mixture : Taught<T> {
  using A = Arithmetic<T>;
  using V = VecOf<T>;

  struct Statistics {
    Total<A> student = 0, teacher = 0;
    FIELDS(student, teacher)

    template <class Peers>
    INLINE void combine(const Peers& peers, const Temperature<A>&) {
      student = peers.sum(student), teacher = peers.sum(teacher);
    }
  };
  struct Normalisers {
    A max, log_sum, teacher_max, teacher_log_sum;
    FIELDS(max, log_sum, teacher_max, teacher_log_sum)
  };
  struct Normalised : Row<V>, Normalisers {};

  RecordOperands<Normalisers, A> normalisers{*this};

  INLINE Normalised start(const Row<V>& row) const { return {row, normalisers.get(row.first)}; }

  template <class At>
  INLINE void add(Statistics& s, const Normalised& row, const At& at, const V& x,
                  const V& teacher) const {
    const V y = this->teacher_scores(row, at, teacher);
    this->mix(s.student, s.teacher, row.temperature.divide(x - row.max) - row.log_sum,
              row.temperature.divide(y - row.teacher_max) - row.teacher_log_sum);
  }
};

template <class T, Kind kKind = kAny>
struct Distillation : Taught<T, kKind> {
  using Taught<T, kKind>::kLean;
  using A = Arithmetic<T>;
  using V = VecOf<T>;

  struct Statistics {
    A max_a = -kInfinity<A>, max_b = -kInfinity<A>, label_max = -kInfinity<A>, own = 0;
    Total<A> sum_a = 0, sum_b = 0, cross = 0, others = 0;

    INLINE void raise(A top_a, A top_b, const Temperature<A>& temperature) {
      const A shift_a = temperature.divide(finite(top_a) - finite(max_a));
      const A shift_b = temperature.divide(finite(top_b) - finite(max_b));
      const Total<A> scale = exponential(-shift_a);
      sum_a = product_alone(sum_a, scale);
      sum_b = product_alone(sum_b, Total<A>(exponential(-shift_b)));
      cross = times_or_zero(scale, cross) + times_or_zero<Total<A>>(sum_a, shift_b - shift_a);
      max_a = top_a, max_b = top_b;
    }
    INLINE void raise_label(A top) {
      others *= exponential(finite(label_max) - finite(top));
      label_max = top;
    }
    template <class Peers>
    INLINE void combine(const Peers& peers, const Temperature<A>& temperature) {
      raise(peers.max(max_a), peers.max(max_b), temperature);
      sum_a = peers.sum(sum_a), sum_b = peers.sum(sum_b), cross = peers.sum(cross);
      if (kLean) return;
      raise_label(peers.max(label_max));
      others = peers.sum(others), own = peers.sum(own);
    }
  };

  // As Statistics in distillation.py.
  struct Stored {
    A max, sum_exp_minus_one, teacher_max, teacher_sum_exp_minus_one, divergence, deficit,
        to_mixture, label_max, others, own;
    FIELDS(max, sum_exp_minus_one, teacher_max, teacher_sum_exp_minus_one, divergence, deficit,
           to_mixture, label_max, others, own)
  };

  // offset = log1p(rest) - log1p(teacher_rest)
  struct Factors {
    A max, teacher_max, offset, softmax_scale, log_term_scale, label_max, dothers, down;
    FIELDS(max, teacher_max, offset, softmax_scale, log_term_scale, label_max, dothers, down)
  };

  struct Tempered : Row<V> {
    A temperature_value;
  };

  int chosen = int(this->call.integer("divergence"));
  bool has_labels = this->call.integer("with_labels");
  Broadcast<A> label_weight = this->operand("label_weight");

  INLINE int divergence() const {
    if (kKind == kOnlyKl) return chosen == kReverseKl ? kReverseKl : kForwardKl;
    return kKind == kOnlyJsd ? kJsd : chosen;
  }
  INLINE bool with_labels() const { return !kLean && has_labels; }
  INLINE Tempered start(const Row<V>& row) const { return {row, 1 / row.inverse_temperature}; }

  // The scores at a temperature of 1.
  template <class At, class Values>
  INLINE Values untempered(const Tempered& row, const At&, const Values& x) const {
    return !At::kPlain && this->divides_first ? product_alone(x, row.temperature_value) : x;
  }

  template <class At>
  INLINE void add(Statistics& s, const Tempered& row, const At& at, const V& x,
                  const V& teacher) const {
    const V y = this->teacher_scores(row, at, teacher);
    const bool reversed = divergence() == kReverseKl;
    const A top_x = largest(x), top_y = largest(y);
    const A top_a = reversed ? top_x : top_y, top_b = reversed ? top_y : top_x;
    if (top_a > s.max_a || top_b > s.max_b)
      s.raise(larger(top_a, s.max_a), larger(top_b, s.max_b), row.temperature);
    // Choosing among the sums, and not among the scores, saves two instructions an element.
    const V below_x = row.temperature.divide(x - finite(reversed ? s.max_a : s.max_b));
    const V e_x = exponential(below_x);
    const V below_y = row.temperature.divide(y - finite(reversed ? s.max_b : s.max_a));
    const V e_y = exponential(below_y);
    const A sum_x = sum(e_x), sum_y = sum(e_y);
    s.sum_a += reversed ? sum_x : sum_y, s.sum_b += reversed ? sum_y : sum_x;
    if (divergence() == kForwardKl) s.cross += weighted_sum(e_y, below_y - below_x);
    if (reversed) s.cross += weighted_sum(e_x, below_x - below_y);
    if (!with_labels()) return;

    const A top = untempered(row, at, top_x);
    if (top > s.label_max) s.raise_label(top);
    V z = untempered(row, at, x);
    if (row.has_label(at)) {
      s.own = sum(select(row.label_lane(at), z, A(0)));
      z = select(row.label_lane(at), -kInfinity<A>, z);
    }
    s.others += sum(exponential(z - finite(s.label_max)));
  }

  INLINE Stored stored(const Statistics& s, bool skipped) const {
    if (skipped) return {};
    const A rest_a = s.sum_a - (s.sum_a != 0), rest_b = s.sum_b - (s.sum_b != 0);
    // With no class on side b, cross is infinite.
    const Total<A> ratio = s.sum_b == 0 ? 1 : s.sum_b / s.sum_a;
    const A kl = s.sum_a == 0 ? 0 * s.sum_b : s.cross / s.sum_a + ::log(ratio);
    Stored out{s.max_b, rest_b, s.max_a, rest_a, kl, 0, 0, 0, A(s.others), s.own};
    if (with_labels()) out.label_max = s.label_max;
    if (divergence() == kReverseKl) {
      out.max = s.max_a, out.sum_exp_minus_one = rest_a, out.teacher_max = s.max_b,
      out.teacher_sum_exp_minus_one = rest_b;
    }
    return out;
  }
  INLINE Stored stored(const Stored& s, bool) const { return s; }

  template <class Again>
  INLINE Stored refined(const Tempered& row, const Statistics& first, Again again) const {
    Stored s = stored(first, row.skipped);
    // `cross` may be infinite for a class that only the later maxima showed to have no probability.
    if (divergence() != kJsd && s.divergence != kInfinity<A>) return s;
    const A log_sum = ::log1p(s.sum_exp_minus_one),
            teacher_log_sum = ::log1p(s.teacher_sum_exp_minus_one);
    // A kernel reduces one type. While its maxima stay as they start, its sums are plain sums.
    const Statistics sums =
        again([&](Statistics& sums, const auto& at, const V& x, const V& teacher) {
          const V y = this->teacher_scores(row, at, teacher);
          const V log_q = row.temperature.divide(x - finite(s.max)) - log_sum;
          const V log_p = row.temperature.divide(y - finite(s.teacher_max)) - teacher_log_sum;
          if (divergence() == kJsd) return this->mix(sums.sum_a, sums.sum_b, log_q, log_p);
          const bool reversed = divergence() == kReverseKl;
          const V log_a = reversed ? log_q : log_p, log_b = reversed ? log_p : log_q;
          const V a = exponential(log_a), lost = select(log_b == -kInfinity<A>, a, A(0));
          sums.sum_a += sum(times_or_zero(a - lost, log_a - log_b)), sums.sum_b += sum(lost);
        });
    if (divergence() == kJsd) {
      const A nan_or_zero = 0 * (s.sum_exp_minus_one + s.teacher_sum_exp_minus_one);
      s.to_mixture = sums.sum_a;
      s.divergence =
          this->shares.student * sums.sum_a + this->shares.teacher * sums.sum_b + nan_or_zero;
    } else {
      s.divergence = sums.sum_a + 0 * (s.sum_exp_minus_one + s.teacher_sum_exp_minus_one),
      s.deficit = -sums.sum_b;
    }
    return s;
  }

  INLINE Factors factors(const Tempered& row, const Stored& s, A weight) const {
    const A to_label = kLean ? A(0) : label_weight.template get<A>(row.first);
    // A side whose classes are all masked has no distribution. See `losses` in distillation.py.
    const bool undefined =
        s.teacher_max == -kInfinity<A> || (s.max == -kInfinity<A> && divergence() != kForwardKl);
    const A d = undefined
                    ? kNaN<A>
                    : weight * (1 - to_label) * row.temperature_value * row.temperature_value +
                          0 * s.teacher_sum_exp_minus_one;
    Factors f{s.max, s.teacher_max, 0, 0, d * reciprocal(1 + s.sum_exp_minus_one), s.label_max};
    if (divergence() == kForwardKl) {
      f.softmax_scale = f.log_term_scale,
      f.log_term_scale = d * reciprocal(1 + s.teacher_sum_exp_minus_one);
    } else {
      f.offset = A(::log1p(s.sum_exp_minus_one)) - A(::log1p(s.teacher_sum_exp_minus_one));
      f.log_term_scale *= divergence() == kJsd ? this->shares.student : s.deficit == 0;
      f.softmax_scale =
          -times_or_zero(f.log_term_scale, divergence() == kJsd ? s.to_mixture : s.divergence);
    }
    if (!with_labels()) return f;
    const A total = s.others + exponential(s.own - finite(s.label_max));
    f.dothers = total == 0 ? A(0) : weight * to_label / total;
    f.down = total == 0 ? -weight * to_label : -f.dothers * s.others;
    return f;
  }

  template <class At>
  INLINE V gradient(const Factors& f, const Tempered& row, const At& at, const V& x,
                    const V& teacher) const {
    const V below = row.temperature.divide(x - finite(f.max)), e = exponential(below);
    const V teacher_below =
        row.temperature.divide(this->teacher_scores(row, at, teacher) - finite(f.teacher_max));
    V dx;
    if (divergence() == kForwardKl) {
      dx = product_alone(e, f.softmax_scale) -
           product_alone(exponential(teacher_below), f.log_term_scale);
    } else if (divergence() == kReverseKl) {
      dx = e * f.softmax_scale +
           times_or_zero(e * f.log_term_scale, below - teacher_below - f.offset);
    } else {
      dx = e * (f.softmax_scale -
                f.log_term_scale * this->to_mixture(teacher_below - below + f.offset));
    }
    if (!with_labels()) return dx;
    V dz = f.dothers * exponential(untempered(row, at, x) - finite(f.label_max));
    if (row.has_label(at)) dz = select(row.label_lane(at), f.down, dz);
    return dx + dz * row.temperature_value;
  }
};

template <class T>
using General = Distillation<T>;

// The single pass is bound by its instructions, and the options are a fifth of them.
void run_single_pass(const Call& call) {
#ifdef __CUDACC__
  const auto is_bfloat = [&](const char* name) { return call.operand(name).dtype == DType::kBF16; };
  const bool capped = call.real("softcap") != 0 || call.real("teacher_softcap") != 0;
  const Shares<float> shares(call);
  const bool tiny =
      call.integer("divergence") == kJsd && (shares.student_is_tiny || shares.teacher_is_tiny);
  if (is_bfloat("logits") && is_bfloat("teacher") && !capped && !tiny &&
      !call.integer("with_labels")) {
    if (!call.lacks("classes")) return RowSinglePass<Distillation<BFloat, kAnyTempered>>::run(call);
    if (call.integer("divergence") == kJsd)
      return RowSinglePass<Distillation<BFloat, kOnlyJsd>>::run(call);
    return RowSinglePass<Distillation<BFloat, kOnlyKl>>::run(call);
  }
#endif
  kForLoss<RowSinglePass, General>(call);
}

#define STATISTICS                                                                             \
  "max sum_exp_minus_one teacher_max teacher_sum_exp_minus_one divergence deficit to_mixture " \
  "label_max others own"
const RowTarget statistics("distillation_statistics", "logits label teacher label_weight",
                           STATISTICS, kForLoss<RowStatistics, General>);
const RowTarget gradient(
    "distillation_gradient",
    "logits label teacher label_weight "
    "max teacher_max offset softmax_scale log_term_scale label_max dothers down",
    "gradient", kForLoss<RowGradient, General>);
const RowTarget both("distillation_statistics_and_gradient",
                     "logits label teacher label_weight weights", STATISTICS " gradient",
                     run_single_pass);
const RowTarget mixture("mixture_statistics",
                        "logits label teacher max log_sum teacher_max teacher_log_sum",
                        "student teacher", kForLoss<RowStatistics, Mixture>);
#undef STATISTICS

}  // namespace
}  // namespace jax_ops
