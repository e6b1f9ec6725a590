// With x the scores, gap_k = (max - x_k) / temperature, 1 + rest = sum_k exp(-gap_k) and
// spread = sum_k exp(-gap_k) gap_k:
//   log_prob = -gap_id - log1p(rest),    entropy = log1p(rest) + spread / (1 + rest).
// No term cancels another, so a confident row keeps its precision. At a class that is no id,
//   dx_k = exp(-gap_k) * (pull - tilt * gap_k).
// That of the ids' scores comes ready-made, in the operand "entries".
#include "shared/row_loss.h"

namespace jax_ops {
namespace {

template <class T>
struct LogProbs : RowLoss<T> {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  bool with_entropy = this->call.integer("with_entropy");

  struct Statistics {
    A max = -kInfinity<A>;
    Total<A> sum_exp_minus_one = 0, spread = 0;

    INLINE A reference() const { return larger(max, kLowest<A>); }

    // The top class so far joins the rest, and another's score, at least as large, takes its place.
    INLINE void yield_to(A new_max, const Temperature<A>& temperature) {
      const A shift =
          smaller(temperature.divide(larger(new_max, kLowest<A>) - reference()), kFar<A>);
      const A scale = exponential(-shift);
      sum_exp_minus_one = (sum_exp_minus_one + A(max > -kInfinity<A>)) * scale;
      spread = spread * scale + sum_exp_minus_one * shift;
      max = new_max;
    }
    template <class Peers>
    INLINE void combine(const Peers& peers, const Temperature<A>& temperature) {
      const A top = peers.max(max);
      if (!peers.is_first(max == top)) yield_to(top, temperature);
      sum_exp_minus_one = peers.sum(sum_exp_minus_one), spread = peers.sum(spread);
    }
  };

  struct Stored {
    A max, sum_exp_minus_one, entropy;
    FIELDS(max, sum_exp_minus_one, entropy)
  };

  struct Factors {
    A max, softmax_scale, log_term_scale;
    FIELDS(max, softmax_scale, log_term_scale)
  };

  template <class At>
  INLINE void add(Statistics& s, const Row<V>& row, const At&, const V& x, const V&) const {
    const A top = largest(x);
    const bool leads = top > s.max;
    if (leads) s.yield_to(top, row.temperature);
    const V below = x - s.reference(), e = exponential_of_product(below, row.temperature.inverse);
    A others = sum(e) - A(leads);
    // A sum that held the top's 1 has lost what is much smaller.
    if (leads && others < A(0.0625)) others = sum(select(e < A(0.5), e, A(0)));
    s.sum_exp_minus_one += others;
    if (with_entropy) s.spread -= row.temperature.divide(sum(e * at_least(below, kLowest<A>)));
  }

  INLINE Stored stored(const Statistics& s, bool skipped) const {
    if (skipped) return {};
    const A sum_exp_minus_one = s.sum_exp_minus_one, spread = s.spread;
    return {s.max, sum_exp_minus_one,
            A(::log1p(sum_exp_minus_one)) + spread / (1 + sum_exp_minus_one)};
  }

  template <class At>
  INLINE V gradient(const Factors& f, const Row<V>& row, const At&, const V& x, const V&) const {
    const V below = row.temperature.divide(x - larger(f.max, kLowest<A>));
    return exponential(below) * (f.softmax_scale + f.log_term_scale * at_least(below, -kFar<A>));
  }
};

// An operand with `count` values for each row. Copies for other shards may follow them.
template <class Value>
struct ById {
  const Value* values;
  int64_t stride;
  int count;

  ById(const Functor& of, const char* name)
      : values(data_of<Value>(of.call.operand(name))),
        stride(of.call.operand(name).extent(1)),
        count(int(of.call.integer("ids_per_row"))) {
    const Buffer& buffer = of.call.operand(name);
    buffer.sized(of.main.size(0, of.main.rank - 1) * stride);
    buffer.require(0 <= count && count <= stride, "has too few values for each row");
  }
  INLINE Value get(const Part& part, int i) const { return values[part.row * stride + i]; }
  // They are needed after the pass, where a short row's team would wait for them alone.
  INLINE void prefetch(const Team& team, const Part& part) const {
    if (kOnGpu && team.thread == 0) jax_ops::prefetch(values + part.row * stride);
  }
};

// Also gives each id's log-probability within each part.
template <class Loss>
struct Picks : RowStatistics<Loss> {
  using A = typename Loss::A;
  static constexpr A kElsewhere = 1;  // ELSEWHERE in log_probs.py
  ById<int32_t> ids{*this, "ids"};
  A* log_probs = data_of<A>(this->call.result("log_probs").sized(this->rows.tasks() * ids.count));

  INLINE void operator()(Team& team, int64_t task) const {
    const auto row = this->row(task);
    ids.prefetch(team, row.part);
    const auto s = this->loss.stored(this->measure(team, row), row.skipped);
    if (team.thread == 0) this->out.set(task, s);
    NO_UNROLL for (int i = team.thread; i < ids.count; i += team.size) {
      A found = kElsewhere;
      if (const int offset = row.offset_of(ids.get(row.part, i)); offset >= 0 && !row.skipped) {
        const A logit = this->logits.template get<A>(row.part.begin + offset);
        const A x = this->scored(row, logit).value[0];
        found =
            row.temperature.divide(x - larger(s.max, kLowest<A>)) - A(::log1p(s.sum_exp_minus_one));
      }
      log_probs[task * ids.count + i] = found;
    }
  }

  static void run(const Call& call) {
    Picks op{{{call}}};
    launch<Budget<Loss::kRegisters>>(call, op.plan(Passes::kSums), op);
  }
};

// Then writes the entries. A row's ids are all different, or negative.
template <class Loss>
struct Patches : RowGradient<Loss> {
  using A = typename Loss::A;
  ById<int32_t> ids{*this, "ids"};
  ById<A> entries{*this, "entries"};

  INLINE void operator()(Team& team, int64_t task) const {
    const auto row = this->row(task);
    ids.prefetch(team, row.part), entries.prefetch(team, row.part);
    RowGradient<Loss>::operator()(team, task);
    if (row.skipped) return;
    team.reduce(Barrier());  // Another thread may have written an id's pack.
    NO_UNROLL for (int i = team.thread; i < ids.count; i += team.size) {
      const int offset = row.offset_of(ids.get(row.part, i));
      if (offset < 0) continue;
      const int64_t index = row.part.begin + offset;
      const A logit = this->softcap != 0 ? this->logits.template get<A>(index) : 0;
      const A slope = this->scored(row, logit).slope[0];
      this->gradient.set(index, entries.get(row.part, i) * slope);
    }
  }

  static void run(const Call& call) {
    Patches op{{{call}}};
    op.rows.split();
    launch<Budget<Loss::kRegisters>>(call, op.plan(Passes::kGradient), op);
  }
};

const RowTarget statistics("log_probs_statistics", "logits label ids",
                           "max sum_exp_minus_one entropy log_probs", kForLoss<Picks, LogProbs>);
const RowTarget gradient("log_probs_gradient",
                         "logits label ids entries max softmax_scale log_term_scale", "gradient",
                         kForLoss<Patches, LogProbs>);

}  // namespace
}  // namespace jax_ops
