// The first product of a linear loss, whose logits never leave the registers. For the scores x of a
// row in a tile of 256 classes, and gap_k = (max - x_k) / temperature, it gives the statistics of
// softmax_cross_entropy.cc and log_probs.cc:
//   max,   rest = sum_k exp(-gap_k) - 1,   distance = sum_k off_k gap_k,
//   spread = sum_k exp(-gap_k) gap_k,   the argmax and the max_logit from before the cap,
// and the scores of the label and of any second class. For the gradient it stores, as bfloat16 and
// with 0 for the label,
//   exp((x_k - reference) / temperature) * (the cap's slope),
// or with the attribute stores_tanh, tanh(logit / softcap) in fixed point.
#include "gemm/outlet.cuh"

namespace jax_ops::hopper {
namespace {

constexpr int32_t kSkipRow = -2;

// The two rows that a thread has a share of. sums[i] is in the row side(i).
INLINE int side(int i) { return Seat::side(i); }
#define EACH_SUM(i) UNROLL for (int i = 0; i < 128; ++i)
#define EACH_SIDE(r) UNROLL for (int r = 0; r < 2; ++r)

// Across the four threads that share a row.
template <class T, class F>
INLINE T across_row(T x, F combine) {
  x = combine(x, from_lane_xor(x, 1));
  return combine(x, from_lane_xor(x, 2));
}
INLINE float row_sum(float x) {
  return across_row(x, [](float a, float b) { return a + b; });
}

template <bool kCapped>
struct Exponentials {
  using Out = Outlet<BFloat, false>;
  Out stored;
  int rows, columns;
  float softcap;
  bool stores_tanh;
  bool same_off;  // For every class but the padding.
  const int32_t *label, *classes;
  const int32_t* wanted;               // For each pair's 256 rows. Null means all.
  const float* inverse_temperature;    // For each row, or null.
  const float *bias, *smoothing_mass;  // With whole tiles of entries, or null.
  const float* reference;              // Null if nothing is stored.
  const int32_t* second;               // A class for each row, or null.
  float *own, *of_second;
  float *max, *sum_exp_minus_one, *weighted_gap, *spread;  // [tiles, rows], or null.
  int32_t* argmax;
  float* max_logit;  // Null unless argmax is wanted.

  struct State {
    int label[2], classes;
    float reference[2];
    float rate[2];  // log2(e) / temperature
  };

  INLINE bool wants(const Tile& tile) const { return !wanted || wanted[tile.m / (2 * kTileM)]; }

  INLINE State start(const Tile& tile, const Seat& seat) const {
    State state{{kSkipRow, kSkipRow}, *classes, {}, {float(kLog2E), float(kLog2E)}};
    EACH_SIDE(r) {
      const int row = tile.m + seat.row(2 * r);
      if (row < rows) state.label[r] = label[row];
      if (row < rows && reference) state.reference[r] = reference[row];
      if (row < rows && inverse_temperature) state.rate[r] *= inverse_temperature[row];
      if (row < rows && second) prefetch_into_l1(second + row);
    }
    if (const int ahead = tile.n + 32 * seat.lane; seat.lane < kTileN / 32) {
      if (bias) prefetch_into_l1(bias + ahead);
      if (weighted_gap) prefetch_into_l1(smoothing_mass + ahead);
    }
    return state;
  }

  INLINE void finish(const Tile& tile, const Seat& seat, const State& state, Sums& x) const {
    const auto write = [&](auto* out, int r, auto value) {
      const int row = tile.m + seat.row(2 * r);
      if (out && row < rows && seat.lane % 4 == 0)
        out[int64_t{tile.n / kTileN} * rows + row] = value;
    };
    const bool padded = add_bias_and_padding(tile, seat, state, x);
    float tops[2], finite[2];
    if (!kCapped || argmax) find_maxima(x, tops, finite);
    if (argmax) {
      int offsets[2] = {kTileN, kTileN};
      EACH_SUM(i) {
        if (x[127 - i] == finite[side(127 - i)]) offsets[side(127 - i)] = Seat::offset(127 - i);
      }
      EACH_SIDE(r) {
        const int found =
            offsets[r] < kTileN ? tile.n + seat.first_column() + offsets[r] : INT32_MAX;
        write(argmax, r, across_row(found, [](int a, int b) { return smaller(a, b); }));
        write(max_logit, r, tops[r]);
      }
    }
    if constexpr (kCapped) apply_cap(x), find_maxima(x, tops, finite);

    if (weighted_gap) {
      const float* masses = smoothing_mass + tile.n + seat.first_column();
      float sums[2] = {};
      if (same_off && !padded) {
        const float mass = *masses;
        EACH_SUM(i) sums[side(i)] += mass * (finite[side(i)] - x[i]);
        if (mass == 0) sums[0] = sums[1] = 0;
      } else {
        EACH_SUM(i) {
          const float mass = masses[Seat::offset(i)];
          if (mass != 0) sums[side(i)] += mass * (finite[side(i)] - x[i]);
        }
      }
      EACH_SIDE(r) write(weighted_gap, r, row_sum(sums[r]) * (state.rate[r] * float(kLn2)));
    }
    if (second) EACH_SIDE(r) pick_second(tile, seat, r, x);
    Shares shares[2];
    EACH_SIDE(r) shares[r] = take_out_label(tile, seat, state, r, finite[r], x);
    // With no branch inside, the other instructions fill the waits for the exponentials.
    if (!reference) {
      spread ? add_and_store<kNothing, true>(tile, seat, state, finite, x, shares)
             : add_and_store<kNothing, false>(tile, seat, state, finite, x, shares);
    } else if constexpr (kCapped) {
      stores_tanh ? add_and_store<kTanh, false>(tile, seat, state, finite, x, shares)
                  : add_and_store<kTerms, false>(tile, seat, state, finite, x, shares);
    } else {
      spread ? add_and_store<kTerms, true>(tile, seat, state, finite, x, shares)
             : add_and_store<kTerms, false>(tile, seat, state, finite, x, shares);
    }
    EACH_SIDE(r) {
      write(max, r, tops[r]);
      write(sum_exp_minus_one, r,
            row_sum(shares[r].sum_exp_minus_one) + (tops[r] == -kInfinity<float>));
      if (spread) write(spread, r, row_sum(shares[r].spread) * float(kLn2));
    }
  }

 private:
  enum Stores { kNothing, kTerms, kTanh };
  // One thread's, of a row's sums. Its spread takes the gaps in base 2.
  struct Shares {
    float sum_exp_minus_one, spread;
  };

  // Returns whether this thread has any padding.
  INLINE bool add_bias_and_padding(const Tile& tile, const Seat& seat, const State& state,
                                   Sums& x) const {
    const int first = tile.n + seat.first_column();
    if (bias) EACH_SUM(i) x[i] += (bias + first)[Seat::offset(i)];
    // A skipped row is all padding, so that its junk is never stored.
    int ends[2];
    EACH_SIDE(r)
    ends[r] = state.label[r] == kSkipRow ? 0 : clamp(state.classes, 0, columns) - first;
    const bool padded = smaller(ends[0], ends[1]) <= Seat::offset(127);
    if (padded) EACH_SUM(i) x[i] = Seat::offset(i) < ends[side(i)] ? x[i] : -kInfinity<float>;
    return padded;
  }

  // Off by up to 2e-7 * softcap, so the route takes no large cap.
  INLINE void apply_cap(Sums& x) const {
    const float rate = float(2 * kLog2E) * reciprocal(softcap);
    EACH_SUM(i) {
      const float capped = softcap - 2 * softcap * reciprocal(1 + power_of_two(rate * x[i]));
      x[i] = x[i] == -kInfinity<float> ? x[i] : capped;
    }
  }

  // Each row's maximum in this tile, and the same with the lowest finite value in place of -inf.
  static INLINE void find_maxima(const Sums& x, float (&tops)[2], float (&finite)[2]) {
    // Four chains, or each step would wait for the one before.
    float chains[4];
    UNROLL for (float& chain : chains) chain = -kInfinity<float>;
    EACH_SUM(i) chains[i % 4] = larger(chains[i % 4], x[i]);
    EACH_SIDE(r) {
      const float local = larger(chains[2 * r], chains[2 * r + 1]);
      tops[r] = across_row(local, [](float a, float b) { return larger(a, b); });
      finite[r] = larger(tops[r], kLowest<float>);
    }
  }

  INLINE void pick_second(const Tile& tile, const Seat& seat, int r, const Sums& x) const {
    const int row = tile.m + seat.row(2 * r);
    const uint32_t offset = uint32_t(row < rows ? second[row] : -1) - tile.n - seat.first_column();
    if (offset >= kTileN || offset % 8 > 1) return;
    float found = 0;
    EACH_SUM(i) {
      if (side(i) == r && Seat::offset(i) == offset) found = x[i];
    }
    of_second[row] = found;
  }

  // Returns this thread's share of the label's terms, less the top's 1. The other terms of a
  // confident row are then added to an exact 0.
  INLINE Shares take_out_label(const Tile& tile, const Seat& seat, const State& state, int r,
                               float top, Sums& x) const {
    const int column = state.label[r] - tile.n;
    if (column < 0 || column >= kTileN) return {seat.lane % 4 == 0 ? -1.f : 0, 0};
    const int offset = column - seat.first_column();
    if (offset < 0 || offset % 8 > 1) return {};
    float found = 0;
    EACH_SUM(i) {
      if (side(i) == r && Seat::offset(i) == offset) found = x[i], x[i] = -kInfinity<float>;
    }
    own[tile.m + seat.row(2 * r)] = found;
    const float gap = (top - found) * state.rate[r], term = power_of_two(-gap);
    return {term - 1, term * smaller(gap, kFar<float>)};
  }

  template <Stores kStores, bool kSpread>
  INLINE void add_and_store(const Tile& tile, const Seat& seat, const State& state,
                            const float (&tops)[2], const Sums& x, Shares (&shares)[2]) const {
    const float to_tanh = kCapped ? 1 / softcap : 0;
    float lifts[2];
    EACH_SIDE(r) {
      lifts[r] = state.label[r] == kSkipRow
                     ? 0
                     : power_of_two((tops[r] - state.reference[r]) * state.rate[r]);
    }
    const auto term = [&](int i) {
      const float below = (x[i] - tops[side(i)]) * state.rate[side(i)], e = power_of_two(below);
      shares[side(i)].sum_exp_minus_one += e;
      if (kSpread) shares[side(i)].spread -= e * larger(below, -kFar<float>);
      const float tanh = larger(x[i] * to_tanh, -1.f);
      // Adding this leaves a rounded integer in the low bits.
      if (kStores == kTanh) return tanh * kTanhUnit + (0x1.8p23f + kTanhUnit);
      return kCapped ? e * lifts[side(i)] * (1 - tanh * tanh) : e * lifts[side(i)];
    };
    UNROLL for (int box = 0; box < Out::kBoxes; ++box) {
      uint32_t words[Out::kWords];
      UNROLL for (int i = 0; i < Out::kWords; ++i) {
        const float low = term(Out::kSums * box + 2 * i), high = term(Out::kSums * box + 2 * i + 1);
        words[i] = kStores == kTanh
                       ? (bit_cast<uint32_t>(low) & 0xffff) | bit_cast<uint32_t>(high) << 16
                       : bfloat_pair(low, high);
      }
      if (kStores != kNothing) stored.send(seat, tile.m, tile.n, box, words);
    }
  }
};

template <bool kTransposedB, bool kCapped>
void run(const Call& call) {
  const Matrix hidden{call.operand("hidden")}, matrix{call.operand("matrix")};
  const int rows = hidden.rows, features = hidden.stride, columns = call.integer("columns");
  const int64_t tiles = ceil_div(columns, kTileN);
  Exponentials<kCapped> e{};
  e.rows = rows, e.columns = columns;
  e.softcap = call.real("softcap"), e.stores_tanh = call.integer("stores_tanh");
  e.same_off = call.integer("same_off");
  e.label = data_of<int32_t>(call.operand("label").sized(rows));
  e.classes = scalar_data<int32_t>(call.operand("classes"));
  e.wanted = optional_data<int32_t>(call.operand("wanted"), ceil_div(rows, 2 * kTileM));
  e.inverse_temperature = optional_data<float>(call.operand("inverse_temperature"), rows);
  e.bias = optional_data<float>(call.operand("bias"), tiles * kTileN);
  e.smoothing_mass = optional_data<float>(call.operand("smoothing_mass"), tiles * kTileN);
  e.reference = optional_data<float>(call.operand("reference"), rows);
  e.own = data_of<float>(call.result("own").sized(rows));
  e.second = optional_data<int32_t>(call.operand("second"), rows);
  if (e.second) e.of_second = data_of<float>(call.result("second").sized(rows));
  e.max = optional_data<float>(call.result("max"), tiles * rows);
  e.sum_exp_minus_one = optional_data<float>(call.result("sum_exp_minus_one"), tiles * rows);
  e.weighted_gap = optional_data<float>(call.result("weighted_gap"), tiles * rows);
  e.spread = optional_data<float>(call.result("spread"), tiles * rows);
  e.argmax = optional_data<int32_t>(call.result("argmax"), tiles * rows);
  e.max_logit = optional_data<float>(call.result("max_logit"), tiles * rows);
  call.operand("smoothing_mass")
      .require(e.smoothing_mass || !e.weighted_gap, "is needed for the weighted_gap");
  call.result("spread").require(!(kCapped && e.spread && e.reference),
                                "cannot go with a cap's gradient");
  if (e.reference) e.stored = e.stored.to({call.result("stored")}, rows, columns);
  const Shape shape{rows, columns, features, kM, scalar_data<int32_t>(call.operand("count"))};
  const TensorMap a = hidden.factor(false, rows, features);
  const TensorMap b = matrix.factor(kTransposedB, columns, features);
  Product<false, kTransposedB, Exponentials<kCapped>>{a, b, e, shape}.launch(call);
}

// The operand "stored" is for the result to overwrite, when only some rows are `wanted` again.
const Target exponentials(
    "head_exponentials",
    "hidden matrix bias label count wanted classes inverse_temperature smoothing_mass "
    "reference stored second",
    "own max sum_exp_minus_one weighted_gap spread argmax max_logit stored second",
    [](const Call& call) {
      const bool capped = call.real("softcap") != 0;
      if (call.integer("row_for_each_class")) {
        return capped ? run<false, true>(call) : run<false, false>(call);
      }
      return capped ? run<true, true>(call) : run<true, false>(call);
    });

#undef EACH_SUM
#undef EACH_SIDE

}  // namespace
}  // namespace jax_ops::hopper
