// The last step of distillation's epilogue. The kernel computes each tile twice, first with the
// teacher's operands and then with the student's, and this step compares the two.
//
// With x the student's scores and y the teacher's, each side has  gap_k = (max - score_k) / T  and
// e_k = exp(-gap_k),  where the max is the tile's. For KL(a, b), a is the teacher in a forward KL
// and the student in a reverse KL. The step writes for each row and tile
//
//   max, sum_exp_minus_one, teacher_max, teacher_sum_exp_minus_one
//   mean_log_ratio = sum_k e_a_k * log_ratio_k / sum_k e_a_k,   with  log_ratio = gap_b - gap_a
//   deficit = -(the same mean of 1 at the classes that b masks, which mean_log_ratio leaves out)
//   label_sum_exp_minus_one = sum_exp_minus_one at a temperature of 1, for the labels' loss
//
// Both sides go through the same roundings, so that equal models give exactly 0.
//
// The gradient is a difference that cancels where the models agree, so it cannot come from each
// side's rounded exponentials. It comes from two 16-bit values for each logit, one of which is the
// difference itself:
//
//                 "stored", in gap_code.cuh's code       "stored_log_ratio"
//   forward KL    the smaller of the two gaps            log_ratio, in float16
//   reverse KL    the student's gap                      log_ratio - mean_log_ratio, in either type
#pragma once

#include "head/exponentials.cuh"

namespace jax_ops::head {

template <class Gemm>
class Divergence : public EpilogueStep {
  using F = typename Gemm::Fragment;
  using State = ForwardState<F>;
  static constexpr int kChunks = F::kSize / 4, kChunksPerBlock = Gemm::kTileM * Gemm::kTileN / 4;

 public:
  explicit Divergence(const ForwardArguments& arguments)
      : max_(arguments.statistic("max")),
        sum_exp_minus_one_(arguments.statistic("sum_exp_minus_one")),
        teacher_max_(arguments.statistic("teacher_max")),
        teacher_sum_exp_minus_one_(arguments.statistic("teacher_sum_exp_minus_one")),
        mean_log_ratio_(arguments.statistic("mean_log_ratio")),
        deficit_(arguments.statistic("deficit")),
        label_sum_exp_minus_one_(arguments.statistic("label_sum_exp_minus_one")),
        scratch_(reinterpret_cast<Chunk<float>*>(data_of<float>(arguments.call.result("scratch")))),
        is_reverse_(arguments.call.integer("is_reverse")),
        log_ratio_is_float16_(arguments.call.integer("log_ratio_is_float16")),
        stores_(arguments.call.result("stored").rank) {
    if (!stores_) return;
    gaps_ = {{arguments.call.result("stored")}, arguments.rows, arguments.columns, kEvictFirst};
    log_ratios_ = {{arguments.call.result("stored_log_ratio")},
                   arguments.rows,
                   arguments.columns,
                   kEvictFirst};
  }

  // Returns how many thread blocks the result "scratch" has room for.
  static int max_blocks(const Call& call) {
    const int blocks = call.result("scratch").size() / (4 * kChunksPerBlock);
    call.result("scratch").require(blocks >= Gemm::kClusterSize, "is too small");
    return blocks;
  }

  INLINE void apply(const State& state, F& x) const {
    state.gemm == 0 ? keep_teacher(state, x) : compare_with_teacher(state, x);
  }

 private:
  // These are one thread's partial sums for a row. The log-ratios are still exponents of 2.
  struct Sums {
    float student, teacher, log_ratio, masked;
  };

  // The registers hold only one tile, so the teacher's waits in a block's own small piece of global
  // memory. That is overwritten with every tile, so much of it never leaves the L2 cache. The other
  // stores are marked to be evicted first.
  INLINE Chunk<float>& scratch(const State& state, int chunk) const {
    const int first = block_index() * kChunksPerBlock + state.warp * kChunks * 32 + state.lane;
    return (scratch_ + first)[32 * chunk];
  }

  // Each lane discards whole lines, which other lanes have read and will write again.
  INLINE void discard_scratch(const State& state) const {
    const Chunk<float>* of_warp = &scratch(state, 0) - state.lane;
    sync_warp();
    UNROLL for (int first = 0; first < 32 * kChunks; first += 32 * 8) {
      discard_line(of_warp + first + 8 * state.lane);
    }
    sync_warp();
  }

  INLINE void keep_teacher(const State& state, const F& y) const {
    UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
      Chunk<float> exponents;
      UNROLL for (int i = 4 * chunk; i < 4 * chunk + 4; ++i) {
        exponents.values[i % 4] = state.exponent(F::row_of(i), y[i]);
      }
      scratch(state, chunk) = exponents;
    }
    teacher_max_.write(state, [&](int r) { return state.max[r]; });
  }

  INLINE void compare_with_teacher(const State& state, F& x) const {
    label_sum_exp_minus_one_.write(
        state, [&](int r) { return precise_sum_exp_minus_one(state, r, x, kLog2E); });
    Sums sums[F::kRows] = {};
    if (stores_) {
      is_reverse_ ? sum_and_store<true, true>(state, x, sums)
                  : sum_and_store<false, true>(state, x, sums);
    } else {
      is_reverse_ ? sum_and_store<true, false>(state, x, sums)
                  : sum_and_store<false, false>(state, x, sums);
    }
    discard_scratch(state);
    UNROLL for (Sums& s : sums) {
      s.student = quad_sum(s.student), s.teacher = quad_sum(s.teacher);
      const float sum_a = is_reverse_ ? s.student : s.teacher;
      const float normalizer = sum_a == 0 ? 0 : reciprocal(sum_a);
      s.log_ratio = quad_sum(s.log_ratio) * normalizer * float(kLn2);
      s.masked = quad_sum(s.masked) * normalizer;
    }
    max_.write(state, [&](int r) { return state.max[r]; });
    sum_exp_minus_one_.write(state, [&](int r) { return minus_largest_term(sums[r].student); });
    teacher_sum_exp_minus_one_.write(state,
                                     [&](int r) { return minus_largest_term(sums[r].teacher); });
    mean_log_ratio_.write(state, [&](int r) { return sums[r].log_ratio; });
    deficit_.write(state, [&](int r) { return -sums[r].masked; });
    if (!stores_) return;

    const auto centered = [&](int i) {
      return x[i] * float(kLn2) - (is_reverse_ ? sums[F::row_of(i)].log_ratio : 0);
    };
    log_ratios_.store(state, [&](int word) {
      const float low = centered(2 * word), high = centered(2 * word + 1);
      return log_ratio_is_float16_ ? pack<Half>(low, high) : pack<BFloat>(low, high);
    });
  }

  // This also replaces each score by its log-ratio, as an exponent of 2.
  template <bool kReverse, bool kStores>
  INLINE void sum_and_store(const State& state, F& x, Sums (&sums)[F::kRows]) const {
    // The loads run this many chunks ahead of their use, to hide the latency of the L2 cache. More
    // would spill registers.
    constexpr int kAhead = 4;
    Chunk<float> teacher[kAhead];
    UNROLL for (int chunk = 0; chunk < kAhead; ++chunk) teacher[chunk] = scratch(state, chunk);
    // Adds score i to the sums, and returns the exponent whose gap is to be stored.
    const auto add = [&](int i) {
      const int r = F::row_of(i), chunk = i / 4;
      const float of_x = state.exponent(r, x[i]), of_y = teacher[chunk % kAhead].values[i % 4];
      if (i % 4 == 3 && chunk + kAhead < kChunks) {
        teacher[chunk % kAhead] = scratch(state, chunk + kAhead);
      }
      const float e_x = power_of_two(of_x), e_y = power_of_two(of_y), e_a = kReverse ? e_x : e_y;
      sums[r].student += e_x, sums[r].teacher += e_y;
      // The clamp keeps a class that side a masks from adding 0 * inf.
      x[i] = larger(kReverse ? of_x : of_y, -kMaxGap) - (kReverse ? of_y : of_x);
      if (x[i] < kInfinity<float>) {
        sums[r].log_ratio += e_a * x[i];
      } else {
        sums[r].masked += e_a;
      }
      return kReverse ? of_x : larger(of_x, of_y);
    };
    if constexpr (kStores) {
      gaps_.store(state, [&](int word) {
        const float low = add(2 * word);
        return encode_gaps(low, add(2 * word + 1));
      });
    } else {
      UNROLL for (int i = 0; i < F::kSize; ++i) add(i);
    }
  }

  typename Gemm::template TileStore<uint16_t, false> gaps_ = {}, log_ratios_ = {};
  TileStatistic<float> max_, sum_exp_minus_one_, teacher_max_, teacher_sum_exp_minus_one_,
      mean_log_ratio_, deficit_, label_sum_exp_minus_one_;
  Chunk<float>* scratch_;
  bool is_reverse_, log_ratio_is_float16_, stores_;
};

}  // namespace jax_ops::head
