// The log-probabilities of chosen ids, and the entropy. With x the scores:
//   gap_k = (max - x_k) / temperature
//   sum_exp = sum_k exp(-gap_k),   sum_exp_gap = sum_k exp(-gap_k) gap_k
//   log_prob = -gap_id - log1p(sum_exp_minus_one)
//   entropy = log1p(sum_exp_minus_one) + sum_exp_gap / sum_exp
// No term cancels another, so a confident row keeps its precision.
//
// At a class that is not one of the ids, the gradient with respect to x_k / temperature is
//   dx_k = exp(-gap_k) * (softmax_scale - log_term_scale * gap_k).
// The caller computes dx at the ids, and passes it in the operand "entries".
#include "shared/row_loss.h"

namespace jax_ops {
namespace {

template <class T>
struct LogProbs : RowLoss<T> {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  bool with_entropy = this->call.integer("with_entropy");

  struct Statistics {
    OnlineSoftmax<A, /*kMinusOne=*/true> softmax;
    RunningSum<A> sum_exp_gap = 0;

    INLINE void raise_max(A new_max, const Temperature<A>& temperature) {
      const auto [shift, scale] = softmax.raise_max(new_max, temperature);
      // An infinite shift makes the sum 0, and clamping the shift avoids 0 * inf.
      sum_exp_gap = sum_exp_gap * scale + softmax.sum * smaller(shift, kExpCutoff<A>);
    }
    template <class Reducer>
    INLINE void combine(const Reducer& reducer, const Temperature<A>& temperature) {
      const A new_max = reducer.max(softmax.max);
      softmax.combine(reducer, new_max, [&] { raise_max(new_max, temperature); });
      sum_exp_gap = reducer.sum(sum_exp_gap);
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

  template <class Pack>
  INLINE void add(Statistics& s, const Row<V>& row, const Pack&, const V& x, const V&) const {
    const A pack_max = largest(x);
    const bool has_new_max = pack_max > s.softmax.max;
    if (has_new_max) s.raise_max(pack_max, row.temperature);
    const V shifted = x - s.softmax.safe_max(),
            e = exponential_of_product(shifted, row.temperature.inverse);
    const A terms = sum(e) - A(has_new_max);
    s.softmax.sum += has_new_max && terms < A(kCancelled) ? sum_without_argmax(e) : terms;
    if (with_entropy)
      s.sum_exp_gap -= row.temperature.divide(sum(e * at_least(shifted, kLowest<A>)));
  }

  INLINE Stored stored(const Statistics& s, bool skipped) const {
    if (skipped) return {};
    const A sum_exp_minus_one = s.softmax.sum_exp_minus_one(), sum_exp_gap = s.sum_exp_gap;
    return {s.softmax.max, sum_exp_minus_one,
            A(::log1p(sum_exp_minus_one)) + sum_exp_gap / (1 + sum_exp_minus_one)};
  }

  template <class Pack>
  INLINE V gradient(const Factors& f, const Row<V>& row, const Pack&, const V& x, const V&) const {
    const V minus_gap = row.temperature.divide(x - safe(f.max));
    return exponential(minus_gap) *
           (f.softmax_scale + f.log_term_scale * at_least(minus_gap, -kExpCutoff<A>));
  }
};

// An operand with one value for each of a row's `count` ids. In each row, copies for other shards
// may follow those values.
template <class Value>
struct PerId {
  const Value* values;
  int64_t stride;
  int count;

  PerId(const Functor& op, const char* name)
      : values(data_of<Value>(op.call.operand(name))),
        stride(op.call.operand(name).dim_from_end(1)),
        count(int(op.call.integer("ids_per_row"))) {
    const Buffer& buffer = op.call.operand(name);
    buffer.require_size(op.main.size(0, op.main.rank - 1) * stride);
    buffer.require(0 <= count && count <= stride, "has too few values for each row");
  }
  INLINE Value get(const Segment& segment, int i) const { return values[segment.row * stride + i]; }
  // The values are read after the pass, when nothing else would hide the latency in a short row.
  INLINE void prefetch(const ThreadGroup& threads, const Segment& segment) const {
    if (kOnGpu && threads.thread_rank == 0) jax_ops::prefetch(values + segment.row * stride);
  }
};

// Writes the statistics, and each id's log-probability under the softmax of its segment alone.
template <class Loss>
struct StatisticsWithIds : RowStatistics<Loss> {
  using A = typename Loss::A;
  // This marks an id that is not in the segment. It equals ELSEWHERE in log_probs.py.
  static constexpr A kElsewhere = 1;
  PerId<int32_t> ids{*this, "ids"};
  A* log_probs =
      data_of<A>(this->call.result("log_probs").require_size(this->rows.tasks() * ids.count));

  INLINE void operator()(ThreadGroup& threads, int64_t task) const {
    const auto row = this->row(task);
    ids.prefetch(threads, row.segment);
    const auto s = this->loss.stored(this->compute_statistics(threads, row), row.skipped);
    if (threads.thread_rank == 0) this->out.set(task, s);
    NO_UNROLL for (int i = threads.thread_rank; i < ids.count; i += threads.size) {
      A log_prob = kElsewhere;
      if (const int offset = row.offset_of(ids.get(row.segment, i)); offset >= 0 && !row.skipped) {
        const A logit = this->logits.template get<A>(row.segment.begin + offset);
        const A x = this->scores(row, logit).value[0];
        log_prob = row.temperature.divide(x - safe(s.max)) - A(::log1p(s.sum_exp_minus_one));
      }
      log_probs[task * ids.count + i] = log_prob;
    }
  }

  static void run(const Call& call) { RowStatistics<Loss>::template run<StatisticsWithIds>(call); }
};

// Writes the gradient, and then overwrites it at the ids from "entries". A row's ids must all
// differ, except for negative ones.
template <class Loss>
struct GradientWithIds : RowGradient<Loss> {
  using A = typename Loss::A;
  PerId<int32_t> ids{*this, "ids"};
  PerId<A> entries{*this, "entries"};

  INLINE void operator()(ThreadGroup& threads, int64_t task) const {
    const auto row = this->row(task);
    ids.prefetch(threads, row.segment), entries.prefetch(threads, row.segment);
    RowGradient<Loss>::operator()(threads, task);
    if (row.skipped) return;
    threads.reduce(Barrier());  // Another thread may have written an id's pack.
    NO_UNROLL for (int i = threads.thread_rank; i < ids.count; i += threads.size) {
      const int offset = row.offset_of(ids.get(row.segment, i));
      if (offset < 0) continue;
      const int64_t index = row.segment.begin + offset;
      const A logit = this->softcap != 0 ? this->logits.template get<A>(index) : 0;
      const A derivative = this->scores(row, logit).derivative[0];
      this->gradient.set(index, entries.get(row.segment, i) * derivative);
    }
  }

  static void run(const Call& call) { RowGradient<Loss>::template run<GradientWithIds>(call); }
};

const RowTarget statistics("log_probs_statistics", "logits label ids",
                           "max sum_exp_minus_one entropy log_probs",
                           kForLoss<StatisticsWithIds, LogProbs>);
const RowTarget gradient("log_probs_gradient",
                         "logits label ids entries max softmax_scale log_term_scale", "gradient",
                         kForLoss<GradientWithIds, LogProbs>);

}  // namespace
}  // namespace jax_ops
