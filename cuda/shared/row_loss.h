// The kernels of a loss over rows of logits. They own the staging, the scores, skipped rows, the
// parts of a wide row and the second pass. The loss is a struct Loss<T> : RowLoss<T>, which has
//
//   Statistics                              a State of team.reduce, with FIELDS
//   add(statistics, row, at, x, second)     takes in a pack of scores; lanes outside it are -inf
//   Factors                                 what a row's gradient is made from, with FIELDS of A
//   gradient(factors, row, at, x, second)   the gradient for a pack of scores
//   factors(statistics, weight)             those of weight * loss, for RowSinglePass only
//
// The scores x are the logits after the cap and the temperature. A loss never sees padding columns.
// Every target has the operands "logits" and "label", and the attribute softcap.
#pragma once

#include "ffi/record.h"
#include "loop/rows.h"

namespace jax_ops {

// Labels below 0 match no class; this one also means that the row is not to be read.
constexpr int32_t kSkipRow = -2;

// Ends the operands with two that a call has only if it is tempered: if it has a temperature or
// padding. Columns from "classes" on are padding.
struct RowTarget : Target {
  RowTarget(const std::string& name, const std::string& operands, const char* results,
            Handler handler)
      : Target(name, operands + " | inverse_temperature classes", results, handler) {}
};

// One team's part of a row.
template <class V>
struct Row {
  Part part;             // Without its padding.
  int64_t first, width;  // Of the whole row. Operands with one value a row are read at `first`.
  uint32_t first_class;  // Of the part. Lane i of a pack is class first_class + at.offset + i.
  int label_offset;      // In the part, or -1.
  bool skipped;
  int padding;
  typename V::Value inverse_temperature;

  template <class At>
  INLINE bool has_label(const At& at) const {
    return uint32_t(label_offset - at.offset) < uint32_t(at.count);
  }
  // For a pack that has the label.
  template <class At>
  INLINE auto label_lane(const At& at) const {
    return V::lanes(1u << (label_offset - at.offset));
  }
  // For Broadcast::load of an operand that has a value for each class.
  template <class Operand>
  INLINE Run along(const Operand& by_class) const {
    Run run = by_class.along_row(first, width);
    if (part.length > 0) run.start += run.step * part.column;
    return run;
  }
};

// Whether a kernel has an option. Knowing it when compiling saves a test in every pack.
enum class Has { kNo, kYes, kIfAsked };

// What a loss has unless it declares its own. Its operands and attributes are members, such as
//   Broadcast<A> margin = this->operand("margin");
template <class T>
struct RowLoss : Functor {
  using Functor::Functor;
  using Logit = T;
  static constexpr Has kCap = Has::kIfAsked, kTempered = Has::kIfAsked;
  Absent<T> second;  // An array that is streamed beside the logits. Without one, its packs are 0.

  // Whether ranges are plain; see loop/team.h.
  INLINE bool plain() const { return true; }
  // Runs once a part. What it returns, a Row or a struct derived from one, is every `row` argument.
  INLINE Row<VecOf<T>> start(const Row<VecOf<T>>& row) const { return row; }
  // What leaves the kernel. A skipped row's must be finite.
  template <class Statistics>
  INLINE Statistics stored(Statistics statistics, bool skipped) const {
    if (skipped) statistics.each_field([](int, auto& field) { field = 0; });
    return statistics;
  }
  // Whether the gradient is 0 whatever the row holds.
  template <class Factors>
  INLINE bool vanishes(const Factors&) const {
    return false;
  }
};

// What the three kernels share.
template <class Loss, int Lookahead = kUsualLookahead>
struct RowPasses : Functor {
  using T = typename Loss::Logit;
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  using Statistics = typename Loss::Statistics;
  using Factors = typename Loss::Factors;
  // A linear loss's products take the gradient of its float32 logits in their own type.
  using Gradient = std::conditional_t<std::is_same_v<T, float>, Array<T, BFloat, Half>, Array<T>>;
  Rows<V> rows{main, std::max(main.rank - 1, 0)};
  Array<T> logits = operand("logits");
  Broadcast<int32_t> label = operand("label");
  ShardOrigin origin{call};
  A softcap = call.real("softcap"), inverse_softcap = softcap ? 1 / softcap : 0;  // 0 for none.
  Loss loss{call};
  Broadcast<A> inverse_temperature = if_given<A>("inverse_temperature");
  Broadcast<int32_t> classes = if_given<int32_t>("classes");

  Plan plan(bool revisited) {
    main.require(main.extent(1) > 0, "has no classes");
    Work work = rows.work();
    work.revisited = revisited;
    work.lookahead = Lookahead;
    return plan_teams<V>(work, logits, loss.second);
  }

  INLINE auto row(int64_t task) const {
    Part part = rows.part(task);
    const int64_t first = part.begin - part.column;
    const int32_t own = label.template get<int32_t>(first);
    const uint32_t first_class = origin.get() + part.column, offset = own - first_class;
    int padding = 0;
    A factor = 1;
    if (is_tempered()) {
      const int64_t wanted = classes.template get<int32_t>(first) - int64_t{first_class};
      padding = part.length - int(clamp(wanted, 0, part.length));
      part.length -= padding;
      factor = inverse_temperature.template get<A>(first);
    }
    const int label_offset = own >= 0 && offset < uint32_t(part.length) ? int(offset) : -1;
    return loss.start(
        {part, first, rows.width, first_class, label_offset, own == kSkipRow, padding, factor});
  }

  // Leaves the statistics in out[task], and with every thread.
  template <class AnyRow>
  INLINE Statistics measure(Team& team, const AnyRow& row, const RecordResults<Statistics, A>& out,
                            int64_t task) const {
    Statistics statistics;
    if (!row.skipped) {
      range(team, row).each(
          [&](const auto& at, const V& logit, const V& second) {
            const V x = tempered(row, has_cap() ? capped(logit).value : logit);
            loss.add(statistics, row, at, inside(at, x, -kInfinity<A>), second);
          },
          logits, loss.second);
      statistics = team.reduce(statistics);
    }
    if (team.thread == 0) out.set(task, loss.stored(statistics, row.skipped));
    return statistics;
  }

  template <bool kAgain, class AnyRow>
  INLINE void differentiate(const Team& team, const AnyRow& row, const Factors& factors, bool zero,
                            const Gradient& out) const {
    if (zero || row.skipped || loss.vanishes(factors)) return clear(range(team, row), out);
    const auto step = [&](const auto& at, const V& logit, const V& second) {
      const auto gradient = [&](const V& x) {
        return tempered(row, loss.gradient(factors, row, at, tempered(row, x), second));
      };
      if (has_cap()) {
        const SoftCap<V> x = capped(logit);
        out.store(at, gradient(x.value) * x.slope());
      } else {
        out.store(at, gradient(logit));
      }
    };
    if constexpr (kAgain) {
      range(team, row).again(step, logits, loss.second);
    } else {
      range(team, row).each(step, logits, loss.second);
    }
  }

  // Comes before the passes, so that they need no register for it.
  INLINE void clear_padding(const Team& team, const Row<V>& row, const Gradient& out) const {
    if (row.padding > 0) clear({team, row.part.begin + row.part.length, row.padding, false}, out);
  }

 private:
  static INLINE void clear(const Range<V, Lookahead>& range, const Gradient& out) {
    range.each([&](const auto& at) { out.store(at, V(0)); });
  }
  INLINE Range<V, Lookahead> range(const Team& team, const Row<V>& row) const {
    return {team, row.part.begin, row.part.length, loss.plain()};
  }
  template <class Value>
  Broadcast<Value> if_given(const char* name) const {
    return call.lacks(name) ? Broadcast<Value>() : operand(name);
  }
  INLINE bool has_cap() const {
    return Loss::kCap == Has::kIfAsked ? softcap != 0 : Loss::kCap == Has::kYes;
  }
  INLINE bool is_tempered() const {
    return Loss::kTempered != Has::kNo && classes.values.data != nullptr;
  }
  // Multiplying by 1 costs no more than testing for it.
  INLINE V tempered(const Row<V>& row, const V& x) const {
    if constexpr (Loss::kTempered == Has::kNo) return x;
    return x.map([&](auto lanes) { return product_alone(lanes, row.inverse_temperature); });
  }
  INLINE SoftCap<V> capped(const V& logit) const { return {logit, softcap, inverse_softcap}; }
};

// The Statistics of each part of each row. The caller merges the parts.
template <class Loss>
struct RowStatistics : RowPasses<Loss> {
  using Out = RecordResults<typename Loss::Statistics, Arithmetic<typename Loss::Logit>>;
  Out out{this->call, this->rows.split_for(Out::buffer(this->call, 0)).tasks()};

  INLINE void operator()(Team& team, int64_t task) const {
    this->measure(team, this->row(task), out, task);
  }

  static void run(const Call& call) {
    RowStatistics op{{call}};
    launch(call, op.plan(false), op);
  }
};

// The result "gradient", from operands that are each row's Factors.
template <class Loss>
struct RowGradient : RowPasses<Loss> {
  using T = typename Loss::Logit;
  RecordOperands<typename Loss::Factors, Arithmetic<T>> factors{*this};
  typename RowGradient::Gradient gradient = this->result("gradient");

  INLINE void operator()(Team& team, int64_t task) const {
    const auto row = this->row(task);
    this->clear_padding(team, row, gradient);
    this->template differentiate<false>(team, row, factors.get(row.first), false, gradient);
  }

  static void run(const Call& call) {
    RowGradient op{{call}};
    op.rows.split();
    launch(call, op.plan(false), op);
  }
};

// The Statistics of whole rows, and the "gradient" of the losses' sum times the operand "weights".
// It looks further ahead than usual, because a block is loading for only some of its life.
template <class Loss>
struct RowSinglePass : RowPasses<Loss, 8> {
  using T = typename Loss::Logit;
  using A = Arithmetic<T>;
  RecordResults<typename Loss::Statistics, A> out{this->call, this->rows.count};
  Broadcast<A> weights = this->operand("weights");
  typename RowSinglePass::Gradient gradient = this->result("gradient");

  INLINE void operator()(Team& team, int64_t task) const {
    const auto row = this->row(task);
    this->clear_padding(team, row, gradient);
    const A weight = weights.template get<A>(row.first);
    const auto factors = this->loss.factors(this->measure(team, row, out, task), weight);
    this->template differentiate<true>(team, row, factors, weight == 0, gradient);
  }

  static void run(const Call& call) {
    RowSinglePass op{{call}};
    op.main.require(!std::is_same_v<T, Half>, "has the wrong dtype: its gradient would underflow");
    if constexpr (!std::is_same_v<T, Half>) launch<Budget<80>>(call, op.plan(true), op);
  }
};

}  // namespace jax_ops
