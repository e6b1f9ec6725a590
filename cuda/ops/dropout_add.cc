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
using Roomy = Budget<80>;

template <class T>
using ResidualArray = Array<T, Arithmetic<T>>;

// Count, mean and sum of squared deviations, merged as in Chan, Golub and LeVeque (1979).
template <class A>
struct Moments {
  Total<A> count = 0, mean = 0, squares = 0;

  template <class At, class V>
  static INLINE Moments of(const At& at, const V& x, bool centred) {
    const A mean = centred ? sum(inside(at, x)) * reciprocal(A(at.count)) : A(0);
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
};

template <class T>
struct DropoutAdd {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  Rows<V> rows;
  Array<T> x;
  ResidualArray<T> residual, total;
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

template <class T>
struct DropoutAddNorm {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  Rows<V> rows;
  Array<T> x, normed;
  ResidualArray<T> residual, total;
  Broadcast<T, A> bias, scale, offset;
  DropoutMask<A> mask;
  A *means, *rstds;
  A epsilon;
  bool centred;

  INLINE void operator()(Team& team, int64_t row) const {
    const int64_t first = row * rows.width;
    const auto draw = mask.draw_over(first, rows.width);
    const Range<V> range(team, first, int(rows.width), draw.plain && rows.width % V::kSize == 0);
    const A factor = draw.factor(true);
    const Run biases = bias.along_row(first, rows.width);
    Moments<A> moments;
    range.each(
        [&](const auto& at, const V& value, const V& stream) {
          const V biased = value + bias.template load<V>(biases, at);
          const V added = total.rounded(stream + mask.apply(draw, at, biased * factor));
          range.store_and_keep(total, at, added);
          moments.merge(Moments<A>::of(at, added, centred));
        },
        x, residual);
    moments = team.reduce(moments);

    const A mean = moments.mean, rstd = 1 / ::sqrt(A(moments.squares / moments.count) + epsilon);
    if (team.rank == 0) means[row] = mean, rstds[row] = rstd;
    const Run scales = scale.along_row(first, rows.width);
    const Run offsets = offset.along_row(first, rows.width);
    range.again(
        [&](const auto& at, const V& added) {
          const V unit = (added - mean) * rstd;
          normed.store(at, unit * scale.template load<V>(scales, at) +
                               offset.template load<V>(offsets, at));
        },
        total);
  }

  static void run(const Call& call) {
    const auto [x, residual, bias, scale, offset, w0, w1, w2, w3, rate, origin] = call.operands(
        "x", "residual", "bias", "scale", "offset", "key", "key", "key", "key", "rate", "origin");
    const auto [normed, total, mean, rstd] = call.results("normed", "total", "mean", "rstd");
    x.require(x.extent(1) > 0, "is empty");
    total.require(total.dtype == residual.dtype, "must have the residual's dtype");
    const Rows<V> rows(x, x.rank - 1);
    DropoutAddNorm op{rows,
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
    work.revisited = true;
    const Plan plan = plan_teams<V>(work, op.x, op.residual);
    op.total.plane = op.residual.plane;
    launch<Roomy>(call, plan, op);
  }
};

// The rows of a group (the first group_rank dimensions) are dealt out to its teams in turn. Each
// team leaves one row of partial sums for each parameter gradient in the attribute `sums`.
// Without a norm, dresidual is dtotal and is not written.
template <class T>
struct Backward {
  using A = Arithmetic<T>;
  using V = VecOf<T>;
  enum Sum { kBias, kScale, kOffset, kSumCount };
  Optional<Array<T>> dnormed;
  Array<T> dx;
  Optional<ResidualArray<T>> total, dtotal;
  ResidualArray<T> dresidual;
  Broadcast<T, A> scale;
  DropoutMask<A> mask;
  const A *means, *rstds;
  A* partials[kSumCount];
  int place[kSumCount];  // Among the sums that are wanted.
  int64_t norm, rows_per_group, working_teams;
  Divisor teams_per_group;
  int width;

  INLINE void operator()(Team& team, int64_t task) const {
    const int64_t group = teams_per_group.divide(task), turn = task - group * teams_per_group.value;
    const auto column_sums = [&](Sum which) {
      A* row = partials[which] ? partials[which] + task * width : nullptr;
      return ColumnSums<V>(team, place[which], row, width);
    };
    const auto dbias = column_sums(kBias), dscale = column_sums(kScale),
               doffset = column_sums(kOffset);
    const int64_t first_row = group * rows_per_group;
    const int64_t end_row = turn < working_teams ? first_row + rows_per_group : 0;
    const auto draw = mask.draw_over(first_row * width, rows_per_group * width);
    const A factor = draw.factor(true);
    const Run scales = scale.along_row(first_row * width, width);

    NO_UNROLL for (int64_t row = first_row + turn; row < end_row; row += working_teams) {
      const Range<V> range(team, row * width, width, draw.plain && width % V::kSize == 0);
      const A mean = norm ? means[row] : A(0), rstd = norm ? rstds[row] : A(0);
      Sums<A, 2> sums;
      range.each(
          [&](const auto& at, const V& upstream, const V& added, const V&) {
            if (!norm) return;
            const V g = upstream * scale.template load<V>(scales, at);
            sums.value[0] += sum(g);
            sums.value[1] += sum(g * (added - mean));
          },
          dnormed, total, dtotal);
      if (row + working_teams < end_row) {
        Range<V>(team, (row + working_teams) * width, width).prefetch(dnormed, total, dtotal);
      }
      // This also separates the row's column sums from the last row's.
      sums = team.reduce(sums);
      const A drift = norm == kLayer ? A(sums.value[0]) / width : A(0);
      const A stretch = A(sums.value[1]) * rstd / width;
      range.again(
          [&](const auto& at, const V& upstream, const V& added, V dstream) {
            if (norm) {
              const V unit = (added - mean) * rstd;
              const V g = upstream * scale.template load<V>(scales, at);
              dstream = dstream + rstd * (g - drift - unit * stretch);
              dresidual.store(at, dstream);
              dscale.add(at, upstream * unit);
              doffset.add(at, upstream);
            }
            const V dbranch = mask.apply(draw, at, dstream * factor);
            dx.store(at, dbranch);
            dbias.add(at, dbranch);
          },
          dnormed, total, dtotal);
    }
    dbias.finish(), dscale.finish(), doffset.finish();
  }

  static void run(const Call& call) {
    const auto [dnormed, dtotal, total, mean, rstd, scale, w0, w1, w2, w3, rate, origin] =
        call.operands("dnormed", "dtotal", "total", "mean", "rstd", "scale", "key", "key", "key",
                      "key", "rate", "origin");
    const auto results = call.results("dx", "dresidual", "dbias", "dscale", "doffset");
    const Tensor& dx = results[0];
    dx.require(dx.size() > 0 && dx.extent(1) > 0, "is empty");
    const Rows<V> rows(dx, dx.rank - 1);
    Backward op{{dnormed, dx.size()},
                Array<T>(dx),
                {},
                {dtotal, dx.size()},
                {},
                {scale, dx},
                {call, dx, {w0, w1, w2, w3}, rate, origin}};
    Work work = rows.work();
    op.width = int(rows.width);
    op.norm = call.integer("norm");
    if (op.norm) {
      op.total = {total, dx.size()};
      op.dresidual = {results[1], dx.size()};
      op.means = data_of<A>(mean.sized(rows.count));
      op.rstds = data_of<A>(rstd.sized(rows.count));
    }
    const int group_rank = call.leading_rank("group_rank", dx);
    dx.require(group_rank < dx.rank, "has too few dimensions");
    const int64_t groups = dx.size(0, group_rank);
    op.rows_per_group = rows.count / groups;
    for (int which = 0; which < kSumCount; ++which) {
      if (!(call.integer("sums") >> which & 1)) continue;
      const Tensor& partials = results[2 + which];
      if (work.column_sums == 0) {
        work.tasks = std::max<int64_t>(partials.size() / (groups * rows.width), 1) * groups;
      }
      op.partials[which] = data_of<A>(partials.sized(work.tasks * rows.width));
      op.place[which] = work.column_sums++;
    }
    work.revisited = true;
    const Plan plan = plan_teams<V>(work, op.dnormed, op.total, op.dtotal);
    op.teams_per_group = Divisor(work.tasks / groups);
    op.working_teams = op.teams_per_group.value;
    if (work.column_sums) {
      // Teams that had to wait for others to finish would double the time.
      op.working_teams =
          std::clamp<int64_t>(concurrent_teams<Roomy, Backward>(plan) / groups, 1, op.working_teams);
    }
    launch<Roomy>(call, plan, op);
  }
};

const Target add("dropout_add", kForFloats<DropoutAdd>);
const Target add_norm("dropout_add_norm", kForFloats<DropoutAddNorm>);
const Target backward("dropout_add_norm_backward", kForFloats<Backward>);

}  // namespace
}  // namespace jax_ops
