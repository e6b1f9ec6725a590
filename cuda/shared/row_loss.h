// The kernels of a loss over rows of logits. They own the staging, the scores, skipped rows, the
// parts of a wide row and the second pass. The loss is a struct Loss<T> : RowLoss<T>, which has
//
//   Statistics                              a State of team.reduce, with FIELDS. The context of its
//                                           `combine` is the row's Temperature.
//   add(statistics, row, at, x, second)     takes in a pack of scores; lanes outside it are -inf
//   Factors                                 what a row's gradient is made from, with FIELDS of A
//   gradient(factors, row, at, x, second)   the gradient for x / temperature, for a pack of scores
//   factors(row, statistics, weight)        those of weight * loss, for RowSinglePass only
//
// The scores x are the logits after the cap. A loss subtracts the row's maximum from them first and
// divides by row.temperature second, so that large scores neither overflow nor lose their
// differences to rounding. A loss never sees padding columns.
//
// Every target has the operands "logits" and "label", and the attribute softcap.
#pragma once

#include "ffi/record.h"
#include "loop/rows.h"

namespace jax_ops {

// Labels below 0 match no class; this one also means that the row is not to be read.
constexpr int32_t kSkipRow = -2;

// On the CPU the kernels for float take the 16-bit types too, which halves their build.
template <class T>
using Compiled = std::conditional_t<kOnGpu, T, Arithmetic<T>>;
// An array of logits for the kernel that is compiled for T, which also takes the types `Also`.
template <class T, class... Also>
using LogitArray = std::conditional_t<!kOnGpu && std::is_same_v<T, float>,
                                      Array<float, BFloat, Half>, Array<T, Also...>>;

// Ends the operands with two that a call has only if it is tempered: if it has a temperature or
// padding. Columns from "classes" on are padding.
//
// A tempered call also has the attribute subtracts_max_first, unless version 0.2.0 exported it.
// Such a program expects every maximum to be divided by the temperature already, so its scores are
// divided before the loss sees them, and the loss gets a temperature of 1.
struct RowTarget : Target {
  RowTarget(const std::string& name, const std::string& operands, const char* results,
            Handler handler)
      : Target(name, operands + " | inverse_temperature classes", results, handler) {}
};

template <class A>
struct Temperature {
  A inverse;
  bool applies;  // Constant in a GPU kernel, so that one without a temperature pays nothing.

  template <class Values>
  INLINE Values divide(const Values& x) const {
    return applies || !kOnGpu ? product_alone(x, inverse) : x;
  }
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
  Temperature<typename V::Value> temperature;
  // The caller's, also where `temperature` is 1 in its place.
  typename V::Value inverse_temperature;

  template <class At>
  INLINE bool has_label(const At& at) const {
    return uint32_t(label_offset - at.offset) < uint32_t(at.count);
  }
  // Where a class is in the part, or -1.
  INLINE int offset_of(int32_t id) const {
    const uint32_t offset = id - first_class;
    return id >= 0 && offset < uint32_t(part.length) ? int(offset) : -1;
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
// A row that has an option of kind kRarely is not plain.
enum class Has { kNo, kYes, kIfAsked, kRarely };

// What a loss has unless it declares its own. Its operands and attributes are members, such as
//   Broadcast<A> margin = this->operand("margin");
template <class T>
struct RowLoss : Functor {
  using Functor::Functor;
  using Logit = T;
  static constexpr Has kCap = Has::kIfAsked, kTempered = Has::kIfAsked;
  static constexpr int kRegisters = 64;  // For a GPU thread. A single pass gets at least 80.
  Absent<T> second;  // An array that is streamed beside the logits. Without one, its packs are 0.
  // See RowTarget.
  bool divides_first = !call.lacks("classes") && !call.has("subtracts_max_first");

  // Whether ranges are plain; see loop/team.h.
  INLINE bool plain() const { return true; }
  // Runs once a part. What it returns, a Row or a struct derived from one, is every `row` argument.
  INLINE Row<VecOf<T>> start(const Row<VecOf<T>>& row) const { return row; }
  // Sees each pack of logits before the cap. Unlike in `add`, lanes outside it hold anything.
  template <class Statistics, class AnyRow, class At>
  INLINE void add_uncapped(Statistics&, const AnyRow&, const At&, const VecOf<T>&) const {}
  // The statistics, after any more passes that need the first's. again(add) makes one: see
  // `gather`.
  template <class AnyRow, class Statistics, class Again>
  INLINE Statistics refined(const AnyRow&, const Statistics& first, Again) const {
    return first;
  }
  // What leaves the kernel, which may be another struct with FIELDS. A skipped row's must be
  // finite.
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

enum class Passes { kSums, kGradient, kBoth };

// What the three kernels share.
template <class Loss, int Lookahead = kUsualLookahead>
struct RowPasses : Functor {
  using T = typename Loss::Logit;
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  using Statistics = typename Loss::Statistics;
  using Stored = decltype(std::declval<Loss>().stored(Statistics(), false));
  // A linear loss's products take the gradient of its float32 logits in their own type.
  using Gradient = std::conditional_t<std::is_same_v<T, float>, Array<T, BFloat, Half>, Array<T>>;
  Rows<V> rows{main, std::max(main.rank - 1, 0)};
  LogitArray<T> logits = operand("logits");
  Broadcast<int32_t> label = operand("label");
  ShardOrigin origin{call};
  A softcap = call.real("softcap"), inverse_softcap = softcap ? 1 / softcap : 0;  // 0 for none.
  Loss loss{call};
  Broadcast<A> inverse_temperature = if_given<A>("inverse_temperature");
  Broadcast<int32_t> classes = if_given<int32_t>("classes");

  Plan plan(Passes passes, int registers = Loss::kRegisters) {
    main.require(main.extent(1) > 0, "has no classes");
    Work work = rows.work();
    work.revisited = passes == Passes::kBoth;
    // In rows of a few thousand classes, merging favours few threads, and storing favours many.
    if (work.length <= 1280 * V::kSize) work.packs_per_thread = passes == Passes::kSums ? 20 : 10;
    work.lookahead = Lookahead;
    work.threads_to_fill = 65536 / registers / 256 * 256;
    return plan_teams<V>(work, logits, loss.second);
  }

  INLINE auto row(int64_t task) const {
    Part part = rows.part(task);
    const int64_t first = part.begin - part.column;
    const int32_t own = label.template get<int32_t>(first);
    const uint32_t first_class = origin.get() + part.column;
    int padding = 0;
    A factor = 1;
    if (is_tempered()) {
      const int64_t wanted = classes.template get<int32_t>(first) - int64_t{first_class};
      padding = part.length - int(clamp(wanted, 0, part.length));
      part.length -= padding;
      factor = inverse_temperature.template get<A>(first);
    }
    const Temperature<A> temperature{divides_first() ? A(1) : factor, Loss::kTempered != Has::kNo};
    Row<V> row{part,    first,       rows.width, first_class, -1, own == kSkipRow,
               padding, temperature, factor};
    row.label_offset = row.offset_of(own);
    return loss.start(row);
  }

  struct Scored {
    V value, slope;  // The slope is that of value / temperature.
  };
  template <bool kPlain = false>
  INLINE Scored scored(const Row<V>& row, const V& logit) const {
    const auto value = [&](const V& x) {
      return !kPlain && divides_first() ? tempered(row, x) : x;
    };
    if ((kPlain && Loss::kCap == Has::kRarely) || !has_cap())
      return {value(logit), tempered(row, A(1))};
    const SoftCap<V> x(logit, softcap, inverse_softcap);
    return {value(x.value), tempered(row, x.slope())};
  }

  // A pass that calls add(statistics, at, x, second). Every thread gets the team's result.
  template <bool kAgain, class Add>
  INLINE Statistics gather(Team& team, const Row<V>& row, Add add) const {
    Statistics statistics;
    if (!row.skipped) {
      pass<kAgain>(team, row, [&](auto at, const V& logit, const V& second) INLINE_LAMBDA {
        loss.add_uncapped(statistics, row, at, logit);
        add(statistics, at, inside(at, scored<at.kPlain>(row, logit).value, -kInfinity<A>), second);
      });
      statistics = team.reduce(statistics, row.temperature);
    }
    return statistics;
  }

  // kRevisited is for a plan with both passes.
  template <bool kRevisited = false, class AnyRow>
  INLINE auto measure(Team& team, const AnyRow& row) const {
    const Statistics first = gather<false>(
        team, row, [&](Statistics& s, const auto& at, const V& x, const V& second) INLINE_LAMBDA {
          loss.add(s, row, at, x, second);
        });
    return loss.refined(row, first, [&](auto add) { return gather<kRevisited>(team, row, add); });
  }

  template <bool kAgain, class AnyRow, class Factors>
  INLINE void differentiate(const Team& team, const AnyRow& row, const Factors& factors, bool zero,
                            const Gradient& out) const {
    if (zero || row.skipped || loss.vanishes(factors)) return clear(range(team, row), out);
    pass<kAgain>(team, row, [&](auto at, const V& logit, const V& second) INLINE_LAMBDA {
      const Scored x = scored<at.kPlain>(row, logit);
      out.store(at, loss.gradient(factors, row, at, x.value, second) * x.slope);
    });
  }

  // Comes before the passes, so that they need no register for it.
  INLINE void clear_padding(const Team& team, const Row<V>& row, const Gradient& out) const {
    if (row.padding > 0) clear({team, row.part.begin + row.part.length, row.padding, false}, out);
  }

 private:
  template <bool kAgain, class Step>
  INLINE void pass(const Team& team, const Row<V>& row, Step step) const {
    if constexpr (kAgain) {
      range(team, row).again(step, logits, loss.second);
    } else {
      range(team, row).each(step, logits, loss.second);
    }
  }
  static INLINE void clear(const Range<V, Lookahead>& range, const Gradient& out) {
    range.each([&](const auto& at) { out.store(at, V(0)); });
  }
  INLINE Range<V, Lookahead> range(const Team& team, const Row<V>& row) const {
    const bool rare = (Loss::kCap == Has::kRarely && has_cap()) || divides_first();
    return {team, row.part.begin, row.part.length, loss.plain() && !rare};
  }
  template <class Value>
  Broadcast<Value> if_given(const char* name) const {
    return call.lacks(name) ? Broadcast<Value>() : operand(name);
  }
  INLINE bool has_cap() const {
    return Loss::kCap >= Has::kIfAsked ? softcap != 0 : Loss::kCap == Has::kYes;
  }
  INLINE bool is_tempered() const {
    return Loss::kTempered != Has::kNo && classes.values.data != nullptr;
  }
  INLINE bool divides_first() const { return Loss::kTempered != Has::kNo && loss.divides_first; }
  // Multiplying by 1 costs no more than testing for it.
  INLINE V tempered(const Row<V>& row, const V& x) const {
    if constexpr (Loss::kTempered == Has::kNo) return x;
    return product_alone(x, row.inverse_temperature);
  }
};

// The Statistics of each part of each row. The caller merges the parts.
template <class Loss>
struct RowStatistics : RowPasses<Loss> {
  using Out = RecordResults<typename RowStatistics::Stored, Arithmetic<typename Loss::Logit>>;
  Out out{this->call, this->rows.split_for(this->call.result(Out::name(0))).tasks()};

  INLINE void operator()(Team& team, int64_t task) const {
    const auto row = this->row(task);
    const auto statistics = this->measure(team, row);
    if (team.thread == 0) out.set(task, this->loss.stored(statistics, row.skipped));
  }

  static void run(const Call& call) {
    RowStatistics op{{call}};
    launch<Budget<Loss::kRegisters>>(call, op.plan(Passes::kSums), op);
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
    launch<Budget<Loss::kRegisters>>(call, op.plan(Passes::kGradient), op);
  }
};

// The Statistics of whole rows, and the "gradient" of the losses' sum times the operand "weights".
// It looks further ahead than usual, because a block is loading for only some of its life.
template <class Loss>
struct RowSinglePass : RowPasses<Loss, 8> {
  using T = typename Loss::Logit;
  using A = Arithmetic<T>;
  RecordResults<typename RowSinglePass::Stored, A> out{this->call, this->rows.count};
  Broadcast<A> weights = this->operand("weights");
  typename RowSinglePass::Gradient gradient = this->result("gradient");

  INLINE void operator()(Team& team, int64_t task) const {
    const auto row = this->row(task);
    this->clear_padding(team, row, gradient);
    const A weight = weights.template get<A>(row.first);
    const auto statistics = this->template measure<true>(team, row);
    if (team.thread == 0) out.set(task, this->loss.stored(statistics, row.skipped));
    const auto factors = this->loss.factors(row, statistics, weight);
    this->template differentiate<true>(team, row, factors, weight == 0, gradient);
  }

  static void run(const Call& call) {
    RowSinglePass op{{call}};
    op.main.require(op.main.dtype != DType::kF16,
                    "has the wrong dtype: its gradient would underflow");
    using Limits = Budget<std::max(Loss::kRegisters, 80)>;
    if constexpr (!std::is_same_v<T, Half>)
      launch<Limits>(call, op.plan(Passes::kBoth, Limits::kRegisters), op);
  }
};

template <template <class> class Kernel, template <class> class Loss>
struct Around {
  template <class T>
  using For = Kernel<Loss<Compiled<T>>>;
};

// The handler that runs one of these kernels around Loss<T>.
template <template <class> class Kernel, template <class> class Loss>
static constexpr Handler kForLoss = kForFloats<Around<Kernel, Loss>::template For>;

}  // namespace jax_ops
