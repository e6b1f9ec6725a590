// A Block draws one class of a row, without sorting it.
//
// Top k and top p are each a threshold on the logit, which a radix select finds. A row takes these
// steps, and only the first one always reads all of it:
//   1. One pass finds the maxima of the row's segments, and the softmax's sum if that is needed.
//   2. Top k counts classes to find its threshold.
//   3. Top p adds up the probabilities that are left, as 31-bit integers. One histogram leaves a
//      narrow interval for the threshold. If the winner among the classes from that interval on
//      lies above it, as it nearly always does, only truncated_log_probs needs the exact threshold.
//   4. The draw reads only those groups of classes whose maximum and noise allow them to win.
#pragma once

#include "sampling/draw.h"
#include "sampling/segmented_row.h"

namespace jax_ops {

using AnyLogits = Array<float, BFloat, Half>;

// The keys order floats by their values, so that -0 ties with 0. They leave out the low bits that
// the logits' type lacks, and for a float that has such bits the key is rounded down.
struct NumericOrder {
  int unused_bits;

  explicit INLINE NumericOrder(const AnyLogits& logits)
      : unused_bits(logits.holds<float>()  ? 0
                    : logits.holds<Half>() ? 13
                                           : 16) {}

  template <class V>
  static INLINE const V& comparable(const V& x) {
    return x;
  }
  INLINE int32_t key(float x) const { return exchange_sign(bit_cast<int32_t>(x)) >> unused_bits; }
  INLINE float value(int32_t key) const {
    return bit_cast<float>(exchange_sign(uint32_t(key) << unused_bits));
  }
  static INLINE float lowest() { return -kInfinity<float>; }
  // Converts between sign and magnitude, and two's complement.
  static INLINE int32_t exchange_sign(int32_t bits) { return bits < 0 ? INT32_MIN - bits : bits; }
};

template <class Number>
struct Total {
  Number value = 0;

  template <class Reducer>
  INLINE void combine(const Reducer& reducer) {
    value = reducer.sum(value);
  }
};

using SampledRow = SegmentedRow<kOnGpu ? 8 : 32, NumericOrder, AnyLogits>;

// Runs step 1.
INLINE Statistics first_pass(const SampledRow& row, const Options& options, bool with_aux) {
  const bool with_sum = options.needs_sum(row.width, with_aux);
  Statistics statistics;
  row.find_maxima([&](const auto& pack, const auto& x) INLINE_LAMBDA {
    // The least logit bounds the threshold of top p. In a row of equal logits it is that threshold.
    if (with_sum && pack.is_full) {
      statistics.minus_min_logit = larger(statistics.minus_min_logit, largest(-x));
    } else if (with_sum) {
      NO_UNROLL for (int i = 0; i < pack.count(); ++i) statistics.minus_min_logit =
          larger(statistics.minus_min_logit, -row.at(pack.column() + i));
    }
    return row.order.key(statistics.add(options, x, with_sum));
  });
  if (!with_sum) statistics.minus_min_logit = kInfinity<float>;
  return row.block.cluster_reduce(statistics, options);
}

// Runs the other steps, for a valid row.
class WideRowSampler {
  using V = SampledRow::V;
  // Top p counts the probability that top k has left as this many units.
  static constexpr float kUnits = 0x1p31f;

 public:
  // `spare` has room for as many words as the histogram has bins.
  INLINE WideRowSampler(SampledRow& row, int32_t* spare, const Weights& weights)
      : row_(row),
        block_(row.block),
        order_(row.order),
        list_(row.list_at(spare, row.histogram.bins)),
        weights_(weights),
        options_(weights.options) {}

  template <class Task>
  INLINE Outcome run(const Task& task, const Statistics& statistics) {
    const float floor = task.floor();
    const float min_logit = larger(-statistics.minus_min_logit, kLowest<float>);
    threshold_ = {order_.key(larger(floor, min_logit)), order_.key(weights_.max_logit)};
    const bool with_aux = task.with_aux();
    const bool needs_threshold = with_aux || !options_.is_greedy;
    const bool has_top_k = needs_threshold && options_.has_top_k(row_.width);
    const bool has_top_p = needs_threshold && options_.top_p < 1;
    const bool has_other_limit = options_.min_p > 0 || floor > min_logit;
    const bool is_truncated = has_top_k || has_top_p || has_other_limit;

    if (has_top_k) {
      wanted_ = options_.top_k;
      bound_by_maxima();
      settle();
      threshold_ = {threshold_.low, order_.key(weights_.max_logit)};
    }
    if (has_top_p) {
      // The soft cap's rounding can give a smaller logit the largest score. The softmax's sum then
      // has other terms than Weights gives, which at a tiny temperature differ greatly.
      const bool needs_new_sum = has_top_k || statistics.softmax.max != weights_.max_score;
      bound_top_p(needs_new_sum ? kept_weight(0) : statistics.softmax.sum_exp());
    }
    if (!has_top_p) threshold_.high = threshold_.low;

    Leader leader;
    for (bool is_exact = with_aux || options_.is_greedy;; is_exact = true) {
      if (is_exact) settle();
      if (options_.is_greedy) break;
      leader = race(task.noise(), not_hoisted(task.first_class()));
      if (is_exact || threshold_.is_settled(wanted_) ||
          order_.key(row_.at(leader.column)) > threshold_.high)
        break;
    }

    float kept = 0;
    if (with_aux && is_truncated) {
      // If top p keeps much of the row, its integer sum is precise enough and saves a pass.
      const bool is_known = has_top_p && options_.min_p == 0 && !row_.is_restricted() &&
                            threshold_.weight_from_low != 0;
      if (!row_.is_restricted() && !is_known)
        row_.restrict_to(
            [&](int32_t key, int) { return kept_weights(OneRegister(order_.value(key)))[0] > 0; });
      kept =
          is_known ? threshold_.weight_from_low / units_per_weight_ : kept_weight(options_.min_p);
    }
    return {options_.is_greedy ? first_largest() : leader, kept};
  }

 private:
  template <class Floats>
  INLINE Floats kept_weights(const Floats& logits) const {
    return weights_.kept(logits, order_.value(threshold_.low), options_.min_p);
  }

  // Returns whether the blocks of the cluster divide a pass between them.
  INLINE bool divides() const { return !row_.is_restricted(); }

  // Adds up the kept weights. The packs come in no fixed order, so their sums are integers.
  INLINE float kept_weight(float min_p) const {
    const float unit = row_.width * 0x1p-62f, per_unit = 1 / unit;
    Total<uint64_t> total;
    row_.for_each_pack(divides(), [&](const auto&, const V& x) INLINE_LAMBDA {
      total.value +=
          uint64_t(sum(weights_.kept(x, order_.value(threshold_.low), min_p)) * per_unit);
    });
    return (divides() ? block_.cluster_reduce(total) : block_.reduce(total)).value * unit;
  }

  // Returns a number in [0, 1) to add before rounding down. With a constant, the rounding errors of
  // thousands of equal or tiny probabilities would add up.
  static INLINE float dither(int column) { return (column * 0x9E3779B9u >> 8) * 0x1p-24f; }

  // Returns what a class adds to the search for the threshold: 1 for top k, and its units for top
  // p.
  INLINE uint32_t search_weight(int32_t key, float rounding) const {
    return units_per_weight_ == 0
               ? 1
               : weights_.of_one(order_.value(key)) * units_per_weight_ + rounding;
  }

  // Runs a round over an array of keys in the scratch, or over the row if that is null.
  INLINE Interval narrowed(const Interval& interval, const int32_t* keys, int count,
                           bool is_divided) const {
    return row_.histogram.narrowed(interval, wanted_, is_divided, [&](auto add) {
      if (keys) {
        NO_UNROLL for (int i = block_.thread_rank; i < count; i += block_.size)
            add(keys[i], [&] { return search_weight(keys[i], 0.5f); });
      } else {
        row_.for_each_in(interval, is_divided, [&](int32_t key, int column) {
          add(key, [&] { return search_weight(key, dither(column)); });
        });
      }
    });
  }

  // The segments' maxima are classes too, so the threshold among them alone is a lower bound.
  INLINE void bound_by_maxima() {
    Interval interval = threshold_;
    while (!interval.is_settled(wanted_, wanted_ / 4)) {
      interval = narrowed(interval, row_.maxima, row_.segments(), /*is_divided=*/false);
      if (interval.weight_from_low < wanted_) break;
      threshold_.low = interval.low;
    }
    row_.restrict_to([&](int32_t maximum, int) { return maximum >= threshold_.low; });
  }

  // Finds the exact threshold. Once the interval's keys fit the list, the rounds read only that.
  INLINE void settle() {
    list_.size = INT32_MAX;
    while (!threshold_.is_settled(wanted_)) {
      if (!list_.is_complete()) {
        list_.fill([&](auto append) {
          row_.for_each_in(threshold_, divides(), [&](int32_t key, int) { append(key); });
        });
      }
      threshold_ = narrowed(threshold_, list_.is_complete() ? list_.entries : nullptr, list_.size,
                            divides());
    }
  }

  // Narrows the threshold's interval for top p. The classes that top k has left weigh `total`.
  INLINE void bound_top_p(float total) {
    units_per_weight_ = kUnits / total;
    wanted_ = larger(uint32_t(options_.top_p * kUnits), 1u);
    // The classes below this score together weigh less than a third of what top p leaves out.
    const float gap = ::logf(3 * float(row_.width) / ((1 - options_.top_p) * total));
    float cutoff = weights_.max_score - gap / options_.inverse_temperature;
    if (const float cap = options_.softcap; cap != 0) {
      // The margin covers the rounding of both tanh and its inverse.
      const float tanh = cutoff / cap - 1e-5f;
      cutoff = tanh > -1 ? cap * ::atanhf(tanh) : kLowest<float>;
    }
    threshold_.low = clamp(order_.key(cutoff), threshold_.low, threshold_.high);
    // The best class has probability 1 / total. If that is small, the probabilities of the
    // segments' maxima seldom add up to top_p, and so give no bound.
    if (!row_.is_restricted() && total < 64) bound_by_maxima();
    narrow_by_value();
  }

  // Runs a round whose bins have equal widths in the logit. Bins of keys would be far too narrow
  // around 0, and too wide where most of the probability is.
  INLINE void narrow_by_value() {
    const Histogram& histogram = row_.histogram;
    const float low = order_.value(threshold_.low), high = weights_.max_logit;
    // The width is a power of two, so that the bins' edges are exact.
    const float least_width = (high - low) / (histogram.bins - 2);
    const float width = bit_cast<float>((bit_cast<uint32_t>(least_width) + 0x7fffff) & 0x7f800000);
    const float scale = 1 / width;
    if (!(width > 1e-30f && width < 1e30f && larger(high, -low) * scale < 0x1p21f)) return;
    // Adding this number rounds to an integer, which is then in the low bits.
    constexpr float kRounder = 0x1.8p23f;
    const float first = ::floorf(low * scale), offset = kRounder - first;
    const auto bin_of = [](float sum) {
      return int(bit_cast<uint32_t>(sum) - bit_cast<uint32_t>(+kRounder));
    };

    // To save a branch, the logits below `low` add to unused words of the list, in separate banks.
    const int unused = list_.entries - reinterpret_cast<int32_t*>(histogram.weights);
    const V unused_bins = V::generate(
        [&](int lane) { return kRounder + (unused + (kOnGpu ? block_.thread_rank : lane) % 32); });

    histogram.clear();
    row_.for_each_pack(divides(), [&](const auto& pack, const V& x) INLINE_LAMBDA {
      const V units = weights_.of(x) * units_per_weight_ + dither(pack.start);
      const V bins = select(x >= low, x * scale + offset, unused_bins);
      UNROLL for (int i = 0; i < V::kSize; ++i) histogram.add(bin_of(bins[i]), units[i]);
    });
    const auto crossing = histogram.find(wanted_, 0, divides());
    if (crossing.depth == 0) return;

    // A logit on an edge belongs to whichever bin it is rounded to.
    const int bin = histogram.bins - crossing.depth;
    const auto last_key_in = [&](int bin) {
      const int32_t key = order_.key((first + bin + 0.5f) * width);
      return key - (order_.value(key) * scale + offset > kRounder + bin);
    };
    threshold_ = {larger<int32_t>(last_key_in(bin - 1) + 1, threshold_.low),
                  smaller<int32_t>(last_key_in(bin), threshold_.high), crossing.weight_above,
                  crossing.weight_from_low};
  }

  // Returns a time by which a kept class will probably have arrived. The first arrival is
  // exponential, with the kept weight as its rate.
  INLINE float first_deadline() const {
    if (units_per_weight_ != 0 && options_.min_p == 0)
      return 6 / larger(not_hoisted(wanted_) / units_per_weight_, 1.f);
    // The maxima are kept classes too, and in most rows they are a small part of the kept weight.
    Total<float> maxima;
    NO_UNROLL for (int first = not_hoisted(block_.thread_rank) * kLanes<float>;
                   first < row_.segments(); first += block_.size * kLanes<float>) {
      maxima.value += sum(kept_weights(OneRegister::generate([&](int i) {
        return first + i < row_.segments() ? order_.value(row_.maxima[first + i])
                                           : -kInfinity<float>;
      })));
    }
    return 3 / block_.reduce(maxima).value;
  }

  // Returns the first to arrive of the classes from threshold_.low on. Each attempt reads the
  // groups that could arrive by a deadline, and succeeds if a class does.
  INLINE Leader race(const RaceNoise& noise, int first_class) {
    constexpr int kGroupSize = RaceNoise::kGroupSize, kCounters = RaceNoise::kCounters;
    constexpr int kClasses = RaceNoise::kClasses, kParts = kGroupSize / kClasses;
    const int first_group = uint32_t(first_class) / kGroupSize,
              lead = uint32_t(first_class) % kGroupSize;
    // This block of the cluster takes the groups from `begin` to `end`.
    const int groups = (lead + row_.width + kGroupSize - 1) / kGroupSize;
    const int share = (groups >> bit_width(block_.cluster_size() - 1)) + 1;
    const int begin = block_.cluster_rank() * share, end = smaller(begin + share, groups);
    const auto largest_logit_in = [&](int group) {
      const int start = group * kGroupSize - lead,
                last = smaller(start + kGroupSize, row_.width) - 1;
      return order_.value(larger(row_.maxima[row_.segment_of(larger(start, 0))],
                                 row_.maxima[row_.segment_of(last)]));
    };

    // A deadline would rule out few of a short row's groups.
    const bool reads_all = groups <= 64;
    for (float deadline = reads_all ? kInfinity<float> : first_deadline();;) {
      if (!reads_all) {
        list_.fill([&](auto append) {
          NO_UNROLL for (int group = begin + block_.thread_rank * kCounters; group < end;
                         group += block_.size * kCounters) {
            const auto bounds = kept_weights(Vec<float, kCounters>::generate([&](int i) {
              return i == 0 || group + i < end ? largest_logit_in(group + i) : -kInfinity<float>;
            }));
            if (!(largest(bounds) > 0)) continue;
            const auto may_arrive =
                noise.lower_bounds(first_group + group) < bounds * (1.01f * deadline);
            for_each_lane(lane_bits(may_arrive), [&](int i) { append(group + i); });
          }
        });
      }
      const bool is_listed = !reads_all && list_.is_complete();
      Leader leader;
      NO_UNROLL for (int part = block_.thread_rank;
                     part < (is_listed ? list_.size : end - begin) * kParts; part += block_.size) {
        const int group = is_listed ? list_.entries[part / kParts] : begin + part / kParts;
        const int start = group * kGroupSize + part % kParts * kClasses - lead;
        const auto weights = kept_weights(row_.with_elements([&](auto at) {
          return Leader::Classes::generate([&](int lane) {
            const int column = start + RaceNoise::class_in(lane);
            return 0 <= column && column < row_.width ? at(column) : -kInfinity<float>;
          });
        }));
        if (largest(weights) > 0)
          leader.enter(start, weights,
                       noise.variates(first_class + start, noise.least_of(first_group + group)));
      }
      leader = block_.cluster_reduce(leader);
      if (leader.rate * deadline >= 1) return leader;
      deadline = smaller(4 * deadline, 1.001f / leader.rate);
    }
  }

  INLINE Leader first_largest() {
    const int32_t key = order_.key(weights_.max_logit);
    row_.restrict_to([&](int32_t maximum, int) { return maximum >= key; });
    Leader leader;
    row_.for_each_in({key, key}, /*divides=*/false,
                     [&](int32_t, int column) { leader.offer(1, column); });
    return block_.reduce(leader);
  }

  SampledRow& row_;
  const Block& block_;
  const NumericOrder& order_;
  SharedList<int32_t> list_;  // This holds keys for the thresholds, and groups for the race.
  const Weights& weights_;
  const Options& options_;
  Interval threshold_;
  // The classes from the threshold on must have this search_weight.
  uint32_t wanted_ = 0;
  float units_per_weight_ = 0;  // This is 0 during the search for top k.
};

}  // namespace jax_ops
