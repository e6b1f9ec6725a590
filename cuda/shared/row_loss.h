// The kernels of a loss over rows of logits. They stream the rows, apply the soft cap, leave out
// padding columns and skipped rows, and cut a wide row into segments. The loss supplies only its
// math, as a struct Loss<T> : RowLoss<T> with these members:
//
//   Statistics
//     holds a row's running sums, usually around the online softmax of simd/online_softmax.h. It is
//     a State for threads.reduce, whose `combine` also takes the row's Temperature. It needs
//     FIELDS, unless `stored` converts it.
//   add(statistics, row, pack, x, paired)
//     adds a pack of scores x, from column pack.offset of the segment. Lanes outside it are -inf.
//   Factors
//     holds the scalars that a row's gradient is computed from. It needs FIELDS, all of type A.
//   gradient(factors, row, pack, x, paired)
//     returns a pack of the gradient with respect to x / temperature.
//   factors(row, statistics, weight)
//     returns the Factors of weight * loss. Only RowSinglePass needs it.
//
// The scores x are the logits after the soft cap. A loss subtracts the row's maximum from them
// before it divides by row.temperature, so that large scores neither overflow nor lose their
// differences to rounding. `paired` is the same pack of RowLoss::paired.
//
// Every target has the operands "logits" and "label", and the attribute softcap.
#pragma once

#include "ffi/record.h"
#include "loop/rows.h"
#include "shared/labels.h"
#include "simd/online_softmax.h"

namespace jax_ops {

// The type whose kernel handles logits of type T. On the CPU the kernels for float also take the
// 16-bit types, which halves their build time.
template <class T>
using KernelType = std::conditional_t<kOnGpu, T, Arithmetic<T>>;
// An array of logits for the kernel that is compiled for T. It may also have the types `Also`.
template <class T, class... Also>
using LogitArray = std::conditional_t<!kOnGpu && std::is_same_v<T, float>,
                                      Array<float, BFloat, Half>, Array<T, Also...>>;

// A Target with two more operands, which a call passes only if it has a temperature or padding.
// The columns from "classes" on are padding.
struct RowTarget : Target {
  RowTarget(const std::string& name, const std::string& operands, const char* results,
            Handler handler)
      : Target(name, operands + " | inverse_temperature classes", results, handler) {}
};

// The segment of a row that one thread group handles. It is the whole row unless that is split.
template <class V>
struct Row {
  Segment segment;       // segment.length excludes the padding.
  int64_t first_index;   // The whole row starts here, and per-row operands are read at this index.
  int64_t width;         // The whole row has this many columns.
  uint32_t first_class;  // Lane i of a pack is class first_class + pack.offset + i.
  int label_offset;      // This is offset_of(label).
  bool skipped;
  int padding;  // This many padding columns follow the segment.
  Temperature<typename V::Value> temperature;
  // This is the caller's value even if RowLoss::scores_are_divided has made `temperature` 1.
  typename V::Value inverse_temperature;

  template <class Pack>
  INLINE bool has_label(const Pack& pack) const {
    return uint32_t(label_offset - pack.offset) < uint32_t(pack.count);
  }
  // Returns a class's offset in the segment, or -1 if the class is elsewhere.
  INLINE int offset_of(int32_t id) const {
    const uint32_t offset = id - first_class;
    return id >= 0 && offset < uint32_t(segment.length) ? int(offset) : -1;
  }
  // Returns the mask of the label's lane. The pack must have the label.
  template <class Pack>
  INLINE auto label_lane(const Pack& pack) const {
    return V::lane_mask(1u << (label_offset - pack.offset));
  }
  // Locates the segment in an operand that may have one value per class, for Broadcast::load.
  template <class Operand>
  INLINE StridedRun locate_in(const Operand& per_class) const {
    StridedRun run = per_class.along_row(first_index, width);
    if (segment.length > 0) run.start += run.step * segment.column;
    return run;
  }
};

// Says when a kernel applies an option. Knowing that at compile time saves a test in every pack.
// kOnSlowPath also decides at run time, but keeps the option out of the fast path's loop.
enum class Applied { kNever, kAlways, kIfGiven, kOnSlowPath };

// The base of a loss, with defaults that the loss may hide. A loss declares its operands and
// attributes as members, such as
//   Broadcast<A> margin = this->operand("margin");
template <class T>
struct RowLoss : Functor {
  using Functor::Functor;
  using Logit = T;
  // kTemperature also covers padding, because the two operands come together.
  static constexpr Applied kSoftCap = Applied::kIfGiven, kTemperature = Applied::kIfGiven;
  // A GPU thread may use this many registers. RowSinglePass allows at least 80.
  static constexpr int kRegisters = 64;
  // A loss may stream another array beside the logits, such as soft labels or a teacher's logits.
  // If it has none, the packs are 0.
  Absent<T> paired;
  // Released exports of 0.2.0 lack the attribute subtracts_max_first, and expect every maximum to
  // be divided by the temperature. For them the kernel divides the scores before the loss sees
  // them, and gives the loss a temperature of 1.
  bool scores_are_divided = !call.lacks("classes") && !call.has("subtracts_max_first");

  // Returns whether full packs may take the fast path, which loop/thread_group.h describes.
  INLINE bool allows_fast_path() const { return true; }
  // Runs once per segment. Its result, a Row or a struct derived from Row, becomes the `row`
  // argument of the other methods.
  INLINE Row<VecOf<T>> prepare(const Row<VecOf<T>>& row) const { return row; }
  // Sees each pack of logits before the soft cap. Lanes outside the row hold garbage here.
  template <class Statistics, class AnyRow, class Pack>
  INLINE void add_uncapped(Statistics&, const AnyRow&, const Pack&, const VecOf<T>&) const {}
  // Returns the final statistics, given those of the first pass. A loss that needs another pass
  // calls extra_pass(add), which runs RowKernel::accumulate.
  template <class AnyRow, class Statistics, class ExtraPass>
  INLINE Statistics finalize(const AnyRow&, const Statistics& first_pass, ExtraPass) const {
    return first_pass;
  }
  // Returns what the kernel writes for a segment, which may be another struct with FIELDS. The
  // values for a skipped row must be finite.
  template <class Statistics>
  INLINE Statistics stored(Statistics statistics, bool skipped) const {
    if (skipped) statistics.each_field([](int, auto& field) { field = 0; });
    return statistics;
  }
  // Returns whether these factors make the gradient 0 whatever the row holds.
  template <class Factors>
  INLINE bool gradient_is_zero(const Factors&) const {
    return false;
  }
};

enum class Passes { kStatistics, kGradient, kBoth };

// The base of the three kernels below, with their operands and their passes over a row.
template <class Loss, int PrefetchDepth = kDefaultPrefetchDepth>
struct RowKernel : Functor {
  using T = typename Loss::Logit;
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  using Statistics = typename Loss::Statistics;
  using Stored = decltype(std::declval<Loss>().stored(Statistics(), false));
  // A linear loss has float32 logits, but its backward matmuls may take 16-bit dlogits.
  using Gradient = std::conditional_t<std::is_same_v<T, float>, Array<T, BFloat, Half>, Array<T>>;
  Rows<V> rows{main, std::max(main.rank - 1, 0)};
  LogitArray<T> logits = operand("logits");
  Broadcast<int32_t> label = operand("label");
  ShardOrigin origin{call};
  // A softcap of 0 means that there is none.
  A softcap = call.real("softcap"), inverse_softcap = softcap ? 1 / softcap : 0;
  Loss loss{call};
  Broadcast<A> inverse_temperature = optional_operand<A>("inverse_temperature");
  Broadcast<int32_t> classes = optional_operand<int32_t>("classes");

  Plan plan(Passes passes, int registers = Loss::kRegisters) {
    main.require(main.dim_from_end(1) > 0, "has no classes");
    Work work = rows.work();
    work.revisited = passes == Passes::kBoth;
    // In rows of a few thousand classes, the reduction is faster with few threads per row, and
    // storing the gradient is faster with many.
    if (work.length <= 1280 * V::kSize)
      work.packs_per_thread = passes == Passes::kStatistics ? 20 : 10;
    work.prefetch_depth = PrefetchDepth;
    work.threads_to_fill = 65536 / registers / 256 * 256;  // An SM has 65536 registers.
    return plan_thread_groups<V>(work, logits, loss.paired);
  }

  INLINE auto row(int64_t task) const {
    Segment segment = rows.segment(task);
    const int64_t first_index = segment.begin - segment.column;
    const int32_t row_label = label.template get<int32_t>(first_index);
    const uint32_t first_class = origin.get() + segment.column;
    int padding = 0;
    A inverse = 1;
    if (kHasTemperature && classes.values.data != nullptr) {
      const int64_t unpadded = classes.template get<int32_t>(first_index) - int64_t{first_class};
      padding = segment.length - int(clamp(unpadded, 0, segment.length));
      segment.length -= padding;
      inverse = inverse_temperature.template get<A>(first_index);
    }
    const Temperature<A> temperature{scores_are_divided() ? A(1) : inverse, kHasTemperature};
    Row<V> row{segment, first_index, rows.width, first_class, -1, row_label == kSkipRow,
               padding, temperature, inverse};
    row.label_offset = row.offset_of(row_label);
    return loss.prepare(row);
  }

  struct Scores {
    V value, derivative;  // derivative = d(value / temperature) / dlogit
  };
  template <bool kFastPath = false>
  INLINE Scores scores(const Row<V>& row, const V& logit) const {
    const auto value = [&](const V& x) {
      return !kFastPath && scores_are_divided() ? over_temperature(row, x) : x;
    };
    if ((kFastPath && Loss::kSoftCap == Applied::kOnSlowPath) || !has_soft_cap())
      return {value(logit), over_temperature(row, A(1))};
    const SoftCap<V> x(logit, softcap, inverse_softcap);
    return {value(x.value), over_temperature(row, x.derivative())};
  }

  // Calls add(statistics, pack, x, paired) for each pack, and returns the thread group's merged
  // statistics to every thread. kReread says that an earlier pass left the row in shared memory.
  template <bool kReread, class Add>
  INLINE Statistics accumulate(ThreadGroup& threads, const Row<V>& row, Add add) const {
    Statistics statistics;
    if (!row.skipped) {
      pass<kReread>(threads, row, [&](auto pack, const V& logit, const V& paired) INLINE_LAMBDA {
        loss.add_uncapped(statistics, row, pack, logit);
        add(statistics, pack,
            mask_lanes(pack, scores<pack.kFastPath>(row, logit).value, -kInfinity<A>), paired);
      });
      statistics = threads.reduce(statistics, row.temperature);
    }
    return statistics;
  }

  // kRowIsKept says that the plan is for Passes::kBoth, which keeps the row in shared memory.
  template <bool kRowIsKept = false, class AnyRow>
  INLINE auto compute_statistics(ThreadGroup& threads, const AnyRow& row) const {
    const Statistics first_pass =
        accumulate<false>(threads, row,
                          [&](Statistics& s, const auto& pack, const V& x, const V& paired)
                              INLINE_LAMBDA { loss.add(s, row, pack, x, paired); });
    return loss.finalize(row, first_pass,
                         [&](auto add) { return accumulate<kRowIsKept>(threads, row, add); });
  }

  template <bool kReread, class AnyRow, class Factors>
  INLINE void write_gradient(const ThreadGroup& threads, const AnyRow& row, const Factors& factors,
                             bool is_zero, const Gradient& out) const {
    if (is_zero || row.skipped || loss.gradient_is_zero(factors))
      return write_zeros(range(threads, row), out);
    pass<kReread>(threads, row, [&](auto pack, const V& logit, const V& paired) INLINE_LAMBDA {
      const Scores x = scores<pack.kFastPath>(row, logit);
      out.store(pack, loss.gradient(factors, row, pack, x.value, paired) * x.derivative);
    });
  }

  // Kernels call this before their passes, so that `padding` holds no register during those.
  INLINE void zero_padding(const ThreadGroup& threads, const Row<V>& row,
                           const Gradient& out) const {
    if (row.padding > 0)
      write_zeros({threads, row.segment.begin + row.segment.length, row.padding, false}, out);
  }

 private:
  static constexpr bool kHasTemperature = Loss::kTemperature != Applied::kNever;

  template <bool kReread, class Step>
  INLINE void pass(const ThreadGroup& threads, const Row<V>& row, Step step) const {
    if constexpr (kReread) {
      range(threads, row).revisit(step, logits, loss.paired);
    } else {
      range(threads, row).for_each(step, logits, loss.paired);
    }
  }
  static INLINE void write_zeros(const Range<V, PrefetchDepth>& range, const Gradient& out) {
    range.for_each([&](const auto& pack) { out.store(pack, V(0)); });
  }
  INLINE Range<V, PrefetchDepth> range(const ThreadGroup& threads, const Row<V>& row) const {
    const bool slow_path =
        (Loss::kSoftCap == Applied::kOnSlowPath && has_soft_cap()) || scores_are_divided();
    return {threads, row.segment.begin, row.segment.length, loss.allows_fast_path() && !slow_path};
  }
  template <class Value>
  Broadcast<Value> optional_operand(const char* name) const {
    return call.lacks(name) ? Broadcast<Value>() : operand(name);
  }
  INLINE bool has_soft_cap() const {
    return Loss::kSoftCap >= Applied::kIfGiven ? softcap != 0 : Loss::kSoftCap == Applied::kAlways;
  }
  INLINE bool scores_are_divided() const { return kHasTemperature && loss.scores_are_divided; }
  // A call without a temperature multiplies by 1, which costs no more than testing for it.
  INLINE V over_temperature(const Row<V>& row, const V& x) const {
    return kHasTemperature ? unfused_multiply(x, row.inverse_temperature) : x;
  }
};

// Writes the statistics of each segment of each row. The caller merges a row's segments.
template <class Loss>
struct RowStatistics : RowKernel<Loss> {
  using Stored = typename RowKernel<Loss>::Stored;
  RecordResults<Stored, typename RowStatistics::A> out{
      this->call, this->rows.split_for(this->call.result(field_name<Stored>(0))).tasks()};

  INLINE void operator()(ThreadGroup& threads, int64_t task) const {
    const auto row = this->row(task);
    const auto statistics = this->compute_statistics(threads, row);
    if (threads.thread_rank == 0) out.set(task, this->loss.stored(statistics, row.skipped));
  }

  // A derived kernel passes its type as Kernel.
  template <class Kernel = RowStatistics>
  static void run(const Call& call) {
    Kernel op{call};
    launch<Loss::kRegisters>(call, op.plan(Passes::kStatistics), op);
  }
};

// Writes the result "gradient". Each field of the rows' Factors is an operand.
template <class Loss>
struct RowGradient : RowKernel<Loss> {
  RecordOperands<typename Loss::Factors, typename RowGradient::A> factors{*this};
  typename RowGradient::Gradient gradient = this->result("gradient");

  INLINE void operator()(ThreadGroup& threads, int64_t task) const {
    const auto row = this->row(task);
    this->zero_padding(threads, row, gradient);
    this->template write_gradient<false>(threads, row, factors.get(row.first_index), false,
                                         gradient);
  }

  // A derived kernel passes its type as Kernel.
  template <class Kernel = RowGradient>
  static void run(const Call& call) {
    Kernel op{call};
    op.rows.split();
    launch<Loss::kRegisters>(call, op.plan(Passes::kGradient), op);
  }
};

// Writes the statistics of whole rows, and the "gradient" of sum(weights * losses), from one read
// of the logits. It prefetches deeper than usual, because a block loads for only some of its life.
template <class Loss>
struct RowSinglePass : RowKernel<Loss, 8> {
  using T = typename Loss::Logit;
  using A = Arithmetic<T>;
  RecordResults<typename RowSinglePass::Stored, A> out{this->call, this->rows.count};
  Broadcast<A> weights = this->operand("weights");
  typename RowSinglePass::Gradient gradient = this->result("gradient");

  INLINE void operator()(ThreadGroup& threads, int64_t task) const {
    const auto row = this->row(task);
    this->zero_padding(threads, row, gradient);
    const A weight = weights.template get<A>(row.first_index);
    const auto statistics = this->template compute_statistics<true>(threads, row);
    if (threads.thread_rank == 0) out.set(task, this->loss.stored(statistics, row.skipped));
    const auto factors = this->loss.factors(row, statistics, weight);
    this->template write_gradient<true>(threads, row, factors, weight == 0, gradient);
  }

  static void run(const Call& call) {
    RowSinglePass op{{call}};
    op.main.require(op.main.dtype != DType::kF16,
                    "has the wrong dtype: its gradient would underflow");
    constexpr int kRegisters = std::max(Loss::kRegisters, 80);
    if constexpr (!std::is_same_v<T, Half>)
      launch<kRegisters>(call, op.plan(Passes::kBoth, kRegisters), op);
  }
};

template <template <class> class Kernel, template <class> class Loss>
struct KernelOfLoss {
  template <class T>
  using For = Kernel<Loss<KernelType<T>>>;
};

// The handler that runs Kernel<Loss<T>> for the dtype T of the logits.
template <template <class> class Kernel, template <class> class Loss>
static constexpr Handler kForLoss = kForFloats<KernelOfLoss<Kernel, Loss>::template For>;

}  // namespace jax_ops
