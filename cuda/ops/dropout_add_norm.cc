// total  = residual + dropout(x + bias), rounded to the residual's type
// normed = unit * scale + offset,   unit = (total - mean) * rstd
// For the RMS norm, mean is 0. With g = dnormed * scale, and means taken along the row,
// dresidual = dtotal + rstd * (g - mean(g) - unit * mean(g * unit)),   dx = dropout(dresidual).
#include "loop/row_schedule.h"
#include "loop/rows.h"
#include "shared/dropout_mask.h"
#include "simd/moments.h"

namespace jax_ops {
namespace {

enum Norm : int64_t { kNone, kLayer, kRms };

// A kByRow kernel is for masks that each row shares, which is how a call without dropout comes too.
enum Kind { kAny, kLean, kByRow };

// In a kLean kernel each parameter is a vector of T, or a scalar that T holds exactly.
template <class T, class R, Kind kKind>
struct DropoutAddNorm : Functor {
  // Philox's round keys take 20 registers.
  using Limits = Budget<kKind == kByRow ? 64 : 128>;
  static constexpr const char* kStream = "residual";
  using A = Arithmetic<T>;
  using V = VecOf<R>;
  RowSchedule schedule{call, main};
  Array<T> x = operand("x"), normed = result("normed");
  Array<R> residual = operand("residual"), total = result("total");
  Broadcast<T, A> bias = operand("bias"), scale = operand("scale"), offset = operand("offset");
  DropoutMask<A, kKind == kByRow> mask{call};
  A* means = data_of<A>(call.result("mean").sized(schedule.rows()));
  A* rstds = data_of<A>(call.result("rstd").sized(schedule.rows()));
  A epsilon = call.real("epsilon");
  bool centred = call.integer("norm") == kLayer;

  // Gives a parameter's packs. With no branch on its type, other work can hide the wait for them.
  INLINE auto reader(const Broadcast<T, A>& parameter, int64_t begin) const {
    const Run run = parameter.along_row(begin, schedule.width);
    const A scalar = parameter.values.template get<A>(run.start);
    return [&parameter, run, scalar](const auto& at) {
      if constexpr (kKind == kLean) {
        const T* vector = static_cast<const T*>(parameter.values.data) + run.start;
        auto raw = Raw<T, V::kSize>::narrow(V(scalar));
        if (run.step) raw = raw.read(vector + at.offset, at.count);
        return raw.template widen<A>();
      } else {
        return parameter.template load<V>(run, at);
      }
    };
  }

  INLINE void operator()(Team& team, int64_t task) const {
    const int64_t begin = schedule.group_begin(task);
    const auto whole = mask.draw_over(begin, schedule.rows_per_group * schedule.width);
    const A factor = whole.factor(true);
    const auto biases = reader(bias, begin), scales = reader(scale, begin),
               offsets = reader(offset, begin);
    const auto normalise = [&](int64_t row) LONG_LAMBDA {
      const auto draw = mask.for_row(whole, row * schedule.width, schedule.width);
      const auto range = schedule.range<V, kUsualLookahead>(team, row, draw.plain);
      Moments<A> moments;
      range.each(
          [&](const auto& at, const V& value, const V& stream) {
            const V biased = value + biases(at);
            const V added = range.store_and_keep(
                total, at, stream + mask.template apply<!kOnGpu>(draw, at, biased * factor));
            constexpr bool kExact = std::decay_t<decltype(at)>::kPlain && kIs16BitFloat<R>;
            moments.merge(Moments<A>::template of<kExact>(at, added, centred));
          },
          x, residual);
      moments = team.reduce(moments);
      const A mean = moments.mean;
      const A variance = moments.squares * reciprocal(moments.count);
      // An overflow would otherwise give zeros.
      const A rstd = variance < kInfinity<A> ? reciprocal(A(::sqrt(variance + epsilon))) : kNaN<A>;
      if (team.thread == 0) means[row] = mean, rstds[row] = rstd;
      range.again(
          [&](const auto& at, const V& added) {
            const V unit = (added - mean) * rstd;
            normed.store(at, unit * scales(at) + offsets(at));
          },
          total);
    };
    schedule.each_row<V>(team, task, normalise);
  }

  static const Buffer& main_of(const Call& call) { return call.operand("x"); }
  static bool is_lean(const Call& call) {
    const auto fits = [&](const char* name) {
      const Buffer& parameter = call.operand(name);
      const bool absent = parameter.rank == 0 && call.operand("x").extent(1) > 1;
      return absent || parameter.dtype == kDType<T>;
    };
    return fits("bias") && fits("scale") && fits("offset");
  }

  static void run(const Call& call) {
    DropoutAddNorm op{call};
    Work work = Rows<V>(op.main, op.main.rank - 1).work();
    work.tasks = op.schedule.tasks();
    work.revisited = true;
    // Twice as many blocks fit, and with full ones they would leave the parameters no cache.
    if (kKind == kByRow) work.resident_planes = 10;
    const Plan plan = plan_teams<V>(work, op.x, op.residual);
    op.total.plane = op.residual.plane;
    launch<Limits>(call, plan, op);
  }
};

// Each team leaves one row of partial sums for each parameter gradient in the attribute `sums`.
// Without a norm, dresidual is dtotal and is not written. Nor is dx, with the attribute
// one_gradient, which says that it equals dresidual.
// A kLean kernel has a norm and both cotangents.
template <class T, class R, Kind kKind>
struct Backward : Functor {
  using Limits = Budget<kKind == kByRow ? 80 : 128>;
  static constexpr const char* kStream = "dtotal";
  // With column sums beside them, a thread has only two packs.
  static constexpr int kLookahead = 2;
  // Teams that hold more than this at once keep memory busy, and prefetching only slows them.
  static constexpr int64_t kMaxPrefetchBytes = 7 << 20;
  template <class S>
  using Input = std::conditional_t<kKind == kLean, Array<S>, Optional<Array<S>>>;
  using A = Arithmetic<T>;
  using V = VecOf<R>;
  enum Sum { kBias, kScale, kOffset, kSumCount };
  int64_t norm = call.integer("norm");
  RowSchedule schedule{call, main};
  Input<T> dnormed = operand("dnormed");
  Array<T> dx = call.has("one_gradient") ? Array<T>() : result("dx");
  Input<R> total = operand("total"), dtotal = operand("dtotal");
  Array<R> dresidual = norm ? result("dresidual") : Array<R>();
  Broadcast<T, A> scale = operand("scale");
  DropoutMask<A, kKind == kByRow> mask{{call, main}};
  const A* means = norm ? data_of<A>(call.operand("mean").sized(schedule.rows())) : nullptr;
  const A* rstds = norm ? data_of<A>(call.operand("rstd").sized(schedule.rows())) : nullptr;
  A* partials[kSumCount];
  int place[kSumCount];  // Among the sums that are wanted.

  INLINE void operator()(Team& team, int64_t task) const {
    const int width = schedule.width;
    const bool normed = kKind == kLean || norm != kNone;
    const auto column_sums = [&](Sum which) {
      A* row = partials[which] ? partials[which] + task * width : nullptr;
      return ColumnSums<V>(team, place[which], row, width);
    };
    const auto dbias = column_sums(kBias), dscale = column_sums(kScale),
               doffset = column_sums(kOffset);
    const int64_t begin = schedule.group_begin(task);
    const auto whole = mask.draw_over(begin, schedule.rows_per_group * width);
    const A factor = whole.factor(true), per_column = A(1) / width;
    const Run scales = scale.along_row(begin, width);

    const auto backpropagate = [&](int64_t row) LONG_LAMBDA {
      const auto draw = mask.for_row(whole, row * width, width);
      const auto range = schedule.range<V, kLookahead>(team, row, draw.plain);
      const A mean = normed ? means[row] : A(0), rstd = normed ? rstds[row] : A(0);
      Sums<A, 2> sums;
      range.each(
          [&](const auto& at, const V& upstream, const V& added, const V&) {
            if (!normed) return;
            const V g = upstream * scale.template load<V>(scales, at);
            sums.value[0] += sum(g);
            sums.value[1] += sum(g * (added - mean));
          },
          dnormed, total, dtotal);
      // This also separates the row's column sums from the last row's.
      sums = team.reduce(sums);
      const A drift = norm == kLayer ? A(sums.value[0]) * per_column : A(0);
      const A stretch = A(sums.value[1]) * rstd * per_column;
      range.again(
          [&](const auto& at, const V& upstream, const V& added, V dstream) {
            if (normed) {
              const V unit = (added - mean) * rstd;
              const V g = upstream * scale.template load<V>(scales, at);
              dstream = dstream + rstd * (g - drift - unit * stretch);
              dresidual.store(at, dstream);
              dscale.add(at, upstream * unit);
              doffset.add(at, upstream);
            }
            const V dbranch = mask.template apply<!kOnGpu>(draw, at, dstream * factor);
            if (dx.data) dx.store(at, dbranch);
            dbias.add(at, dbranch);
          },
          dnormed, total, dtotal);
    };
    schedule.each_row<V>(team, task, backpropagate, dnormed, total, dtotal);
    dbias.finish(), dscale.finish(), doffset.finish();
  }

  static const Buffer& main_of(const Call& call) {
    return call.result(call.has("one_gradient") ? "dresidual" : "dx");
  }
  static bool is_lean(const Call& call) {
    return call.integer("norm") != kNone && call.operand("dnormed").rank > 0 &&
           call.operand("dtotal").rank > 0;
  }

  static void run(const Call& call) {
    Backward op{{call, main_of(call)}};
    RowSchedule& schedule = op.schedule;
    Work work = Rows<V>(op.main, op.main.rank - 1).work();
    const char* const names[kSumCount] = {"dbias", "dscale", "doffset"};
    for (int which = 0; which < kSumCount; ++which) {
      if (!(call.integer("sums") >> which & 1)) continue;
      const Buffer& partials = call.result(names[which]);
      if (work.column_sums == 0) {
        schedule.use(std::max<int64_t>(partials.size() / (schedule.groups * schedule.width), 1));
      }
      op.partials[which] = data_of<A>(partials.sized(schedule.tasks() * schedule.width));
      op.place[which] = work.column_sums++;
    }
    work.tasks = schedule.tasks();
    work.revisited = true;
    work.lookahead = kLookahead;
    work.threads_to_fill = 65536 / Limits::kRegisters;
    const Plan plan = plan_teams<V>(work, op.dnormed, op.total, op.dtotal);
    if (work.column_sums) {
      // Teams that had to wait for others to finish would double the time.
      const int64_t room = concurrent_teams<Limits, Backward>(plan) / schedule.groups;
      schedule.working_teams = std::clamp<int64_t>(room, 1, schedule.working_teams);
      const int row_bytes = schedule.width * (sizeof(T) + 2 * sizeof(R));
      schedule.prefetches =
          schedule.working_teams * schedule.groups * row_bytes <= kMaxPrefetchBytes;
    }
    launch<Limits>(call, plan, op);
  }
};

// The operand kStream has the residual's type R: that of x, or its arithmetic type.
// Only the GPU's common types gain enough from the other kinds to compile them.
template <template <class, class, Kind> class Op>
struct Variants {
  template <class T>
  struct For {
    static void run(const Call& call) {
      const DType stream = call.operand(Op<T, T, kAny>::kStream).dtype;
      stream == kDType<T> ? run_with<T>(call) : run_with<Arithmetic<T>>(call);
    }
    template <class R>
    static void run_with(const Call& call) {
      using Any = Op<T, R, kAny>;
      if constexpr (kOnGpu && (std::is_same_v<T, BFloat> || std::is_same_v<T, float>)) {
        const Buffer& main = Any::main_of(call);
        const IndexMap numbering(main, mask_strides(call, main));
        if (numbering.constant_over(main.extent(1))) return Op<T, R, kByRow>::run(call);
      }
      if constexpr (kOnGpu && std::is_same_v<T, BFloat>) {
        if (Any::is_lean(call)) return Op<T, R, kLean>::run(call);
      }
      Any::run(call);
    }
  };
};

const Target forward("dropout_add_norm", "x residual bias scale offset key0 key1 key2 key3 rate",
                     "normed total mean rstd", kForFloats<Variants<DropoutAddNorm>::For>);
const Target backward("dropout_add_norm_backward",
                      "dnormed dtotal total mean rstd scale key0 key1 key2 key3 rate",
                      "dx dresidual dbias dscale doffset", kForFloats<Variants<Backward>::For>);

}  // namespace
}  // namespace jax_ops
