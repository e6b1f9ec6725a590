// total  = residual + dropout(x + bias), rounded to the residual's type
// normed = unit * scale + offset,   unit = (total - mean) * rstd
// For the RMS norm, mean is 0. With g = dnormed * scale, and means taken along the row,
// dresidual = dtotal + rstd * (g - mean(g) - unit * mean(g * unit)),   dx = dropout(dresidual).
#include "core/dropout_mask.h"
#include "core/rows.h"

namespace jax_ops {
namespace {

enum Norm : int64_t { kNone, kLayer, kRms };

// Philox's round keys take 20 registers.
using Roomy = Budget<128>;

// Count, mean and sum of squared deviations, merged as in Chan, Golub and LeVeque (1979). Means
// are taken relative to one of the values, so that equal values have exactly their own mean.
template <class A>
struct Moments {
  Total<A> count = 0, mean = 0, squares = 0;

  // kExact says that a sum of equal values in x is exact.
  template <bool kExact, class At, class V>
  static INLINE Moments of(const At& at, const V& x, bool centred) {
    const A share = reciprocal(A(at.count));
    A mean = 0;
    if (centred) mean = kExact ? sum(x) * share : x[0] + sum(inside(at, x - x[0])) * share;
    const V deviation = inside(at, x - mean);
    return {A(at.count), mean, sum(deviation * deviation)};
  }
  INLINE void merge(const Moments& other) {
    const auto gap = other.mean - mean;
    const auto share = count == 0 ? 1 : other.count * reciprocal(count + other.count);
    squares += other.squares + gap * share * count * gap;
    mean += gap * share;
    count += other.count;
  }
  template <class Lanes>
  INLINE void combine(const Lanes& lanes) {
    const auto all = lanes.sum(count), pivot = lanes.first(mean);
    const auto common =
        pivot + lanes.sum(count * (mean - pivot)) * reciprocal(larger<Total<A>>(all, 1));
    squares = lanes.sum(squares + count * (mean - common) * (mean - common));
    count = all, mean = common;
  }
};

// Deals out the rows of each group (the first group_rank dimensions, which have one key and one
// set of parameters) to the group's teams in turn.
struct Deal {
  int64_t groups, rows_per_group, working_teams;
  Divisor teams_per_group;
  int width;

  Deal(const Call& call, const Tensor& x) : width(int(x.extent(1))) {
    const int group_rank = call.leading_rank("group_rank", x);
    x.require(group_rank < x.rank && x.size() > 0, "has no rows");
    groups = x.size(0, group_rank);
    rows_per_group = x.size(group_rank, x.rank - 1);
    // Several rows a team, where there are plenty, make up for the cost of starting it.
    use(ceil_div(rows_per_group, std::clamp<int64_t>(x.size() >> 24, 1, 2)));
  }
  void use(int64_t teams) { teams_per_group = Divisor(working_teams = teams); }
  int64_t tasks() const { return groups * teams_per_group.value; }

  INLINE int64_t group_begin(int64_t task) const {
    return teams_per_group.divide(task) * rows_per_group * width;
  }
  // Calls f(row, range), with the next row of `arrays` on its way into the cache.
  template <class V, int Depth, class F, class... Arrays>
  INLINE void each_row(const Team& team, int64_t task, bool plain, F f,
                       const Arrays&... arrays) const {
    const int64_t group = teams_per_group.divide(task), turn = task - group * teams_per_group.value;
    const int64_t end = turn < working_teams ? (group + 1) * rows_per_group : 0;
    NO_UNROLL for (int64_t row = group * rows_per_group + turn; row < end; row += working_teams) {
      if (sizeof...(arrays) > 0 && row + working_teams < end) {
        Range<V>(team, (row + working_teams) * width, width).prefetch(arrays...);
      }
      f(row, Range<V, Depth>(team, row * width, width, plain && width % V::kSize == 0));
    }
  }
};

template <class T>
struct DropoutAdd {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  Rows<V> rows;
  Array<T> x;
  Array<T, A> residual, total;
  Broadcast<T, A> bias;
  DropoutMask<A> mask;

  INLINE void operator()(Team& team, int64_t task) const {
    const Part part = rows.part(task);
    const auto draw = mask.draw_over(part.begin, part.length);
    const A factor = draw.factor(true);
    Range<V>(team, part.begin, part.length, draw.plain)
        .each(
            [&](const auto& at, const V& value, const V& stream) {
              const V biased = value + bias.template load<V>(at);
              total.store(at, stream + mask.apply(draw, at, biased * factor));
            },
            x, residual);
  }

  static void run(const Call& call) {
    const auto [x, residual, bias, w0, w1, w2, w3, rate, origin] =
        call.operands("x", "residual", "bias", "key", "key", "key", "key", "rate", "origin");
    DropoutAdd op{Rows<V>(call, x).split(),
                  Array<T>(x),
                  {residual, x.size()},
                  {call.results("total")[0], x.size()},
                  {bias, x},
                  {call, x, {w0, w1, w2, w3}, rate, origin}};
    launch<Roomy>(call, plan_teams<V>(op.rows.work(), op.x, op.residual), op);
  }
};

// In a kLean kernel each parameter is a vector of T, or a scalar that T holds exactly.
template <class T, class R, bool kLean>
struct DropoutAddNorm {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  Deal deal;
  Array<T> x, normed;
  Array<R> residual, total;
  Broadcast<T, A> bias, scale, offset;
  DropoutMask<A> mask;
  A *means, *rstds;
  A epsilon;
  bool centred;

  // Gives a parameter's packs. With no branch on its type, other work can hide the wait for them.
  INLINE auto reader(const Broadcast<T, A>& parameter, int64_t begin) const {
    const Run run = parameter.along_row(begin, deal.width);
    const A scalar = parameter.values.template get<A>(run.start);
    return [&parameter, run, scalar](const auto& at) {
      if constexpr (kLean) {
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
    const int64_t begin = deal.group_begin(task);
    const auto draw = mask.draw_over(begin, deal.rows_per_group * deal.width);
    const A factor = draw.factor(true);
    const auto biases = reader(bias, begin), scales = reader(scale, begin),
               offsets = reader(offset, begin);
    const auto normalise = [&](int64_t row, const auto& range) {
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
      if (team.rank == 0) means[row] = mean, rstds[row] = rstd;
      range.again(
          [&](const auto& at, const V& added) {
            const V unit = (added - mean) * rstd;
            normed.store(at, unit * scales(at) + offsets(at));
          },
          total);
    };
    deal.each_row<V, kUsualDepth>(team, task, draw.plain, normalise);
  }

  static bool is_lean(const Call& call) {
    const auto fits = [&](const Tensor& parameter) {
      const bool absent = parameter.rank == 0 && call.operand(0).extent(1) > 1;
      return absent || parameter.dtype == kDType<T>;
    };
    return fits(call.operand(2)) && fits(call.operand(3)) && fits(call.operand(4));
  }

  static void run(const Call& call) {
    const auto [x, residual, bias, scale, offset, w0, w1, w2, w3, rate, origin] = call.operands(
        "x", "residual", "bias", "scale", "offset", "key", "key", "key", "key", "rate", "origin");
    const auto [normed, total, mean, rstd] = call.results("normed", "total", "mean", "rstd");
    const Rows<V> rows(x, x.rank - 1);
    DropoutAddNorm op{{call, x},
                      Array<T>(x),
                      {normed, x.size()},
                      {residual, x.size()},
                      {total, x.size()},
                      {bias, x},
                      {scale, x},
                      {offset, x},
                      {call, x, {w0, w1, w2, w3}, rate, origin},
                      data_of<A>(mean.sized(rows.count)),
                      data_of<A>(rstd.sized(rows.count)),
                      A(call.real("epsilon")),
                      call.integer("norm") == kLayer};
    Work work = rows.work();
    work.tasks = op.deal.tasks();
    work.revisited = true;
    const Plan plan = plan_teams<V>(work, op.x, op.residual);
    op.total.plane = op.residual.plane;
    launch<Roomy>(call, plan, op);
  }
};

// Each team leaves one row of partial sums for each parameter gradient in the attribute `sums`.
// Without a norm, dresidual is dtotal and is not written.
// A kLean kernel has a norm and both cotangents.
template <class T, class R, bool kLean>
struct Backward {
  // With column sums beside them, a thread has only two packs.
  static constexpr int kDepth = 2;
  template <class S>
  using Input = std::conditional_t<kLean, Array<S>, Optional<Array<S>>>;
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  enum Sum { kBias, kScale, kOffset, kSumCount };
  Deal deal;
  Input<T> dnormed;
  Array<T> dx;
  Input<R> total, dtotal;
  Array<R> dresidual;
  Broadcast<T, A> scale;
  DropoutMask<A> mask;
  const A *means, *rstds;
  A* partials[kSumCount];
  int place[kSumCount];  // Among the sums that are wanted.
  int64_t norm;

  INLINE void operator()(Team& team, int64_t task) const {
    const int width = deal.width;
    const bool normed = kLean || norm != kNone;
    const auto column_sums = [&](Sum which) {
      A* row = partials[which] ? partials[which] + task * width : nullptr;
      return ColumnSums<V>(team, place[which], row, width);
    };
    const auto dbias = column_sums(kBias), dscale = column_sums(kScale),
               doffset = column_sums(kOffset);
    const int64_t begin = deal.group_begin(task);
    const auto draw = mask.draw_over(begin, deal.rows_per_group * width);
    const A factor = draw.factor(true), per_column = A(1) / width;
    const Run scales = scale.along_row(begin, width);

    const auto backpropagate = [&](int64_t row, const auto& range) {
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
            dx.store(at, dbranch);
            dbias.add(at, dbranch);
          },
          dnormed, total, dtotal);
    };
    deal.each_row<V, kDepth>(team, task, draw.plain, backpropagate, dnormed, total, dtotal);
    dbias.finish(), dscale.finish(), doffset.finish();
  }

  static bool is_lean(const Call& call) {
    return call.integer("norm") != kNone && call.operand(0).rank > 0 && call.operand(1).rank > 0;
  }

  static void run(const Call& call) {
    const auto [dnormed, dtotal, total, mean, rstd, scale, w0, w1, w2, w3, rate, origin] =
        call.operands("dnormed", "dtotal", "total", "mean", "rstd", "scale", "key", "key", "key",
                      "key", "rate", "origin");
    const auto results = call.results("dx", "dresidual", "dbias", "dscale", "doffset");
    const Tensor& dx = results[0];
    const Deal deal(call, dx);
    const Rows<V> rows(dx, dx.rank - 1);
    Backward op{deal,
                {dnormed, dx.size()},
                Array<T>(dx),
                {},
                {dtotal, dx.size()},
                {},
                {scale, dx},
                {call, dx, {w0, w1, w2, w3}, rate, origin}};
    Work work = rows.work();
    op.norm = call.integer("norm");
    if (op.norm) {
      op.total = {total, dx.size()};
      op.dresidual = {results[1], dx.size()};
      op.means = data_of<A>(mean.sized(rows.count));
      op.rstds = data_of<A>(rstd.sized(rows.count));
    }
    for (int which = 0; which < kSumCount; ++which) {
      if (!(call.integer("sums") >> which & 1)) continue;
      const Tensor& partials = results[2 + which];
      if (work.column_sums == 0) {
        op.deal.use(std::max<int64_t>(partials.size() / (deal.groups * deal.width), 1));
      }
      op.partials[which] = data_of<A>(partials.sized(op.deal.tasks() * deal.width));
      op.place[which] = work.column_sums++;
    }
    work.tasks = op.deal.tasks();
    work.revisited = true;
    work.depth = kDepth;
    work.threads_to_fill = 65536 / Roomy::kRegisters;
    const Plan plan = plan_teams<V>(work, op.dnormed, op.total, op.dtotal);
    if (work.column_sums) {
      // Teams that had to wait for others to finish would double the time.
      const int64_t room = concurrent_teams<Roomy, Backward>(plan) / deal.groups;
      op.deal.working_teams = std::clamp<int64_t>(room, 1, op.deal.working_teams);
    }
    launch<Roomy>(call, plan, op);
  }
};

// The second operand has the residual's type R: that of x, or its arithmetic type.
// Only bfloat16 on the GPU gains enough from a kLean kernel to compile one.
template <template <class, class, bool> class Op>
struct Variants {
  template <class T>
  struct For {
    static void run(const Call& call) {
      call.operand(1).dtype == kDType<T> ? run_with<T>(call) : run_with<Arithmetic<T>>(call);
    }
    template <class R>
    static void run_with(const Call& call) {
      if constexpr (kOnGpu && std::is_same_v<T, BFloat>) {
        if (Op<T, R, true>::is_lean(call)) return Op<T, R, true>::run(call);
      }
      Op<T, R, false>::run(call);
    }
  };
};

const Target add("dropout_add", kForFloats<DropoutAdd>);
const Target add_norm("dropout_add_norm", kForFloats<Variants<DropoutAddNorm>::For>);
const Target backward("dropout_add_norm_backward", kForFloats<Variants<Backward>::For>);

}  // namespace
}  // namespace jax_ops
