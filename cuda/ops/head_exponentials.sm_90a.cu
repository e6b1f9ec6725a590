// The first product of a linear loss, whose logits never leave the registers. For the scores x of a
// row in a tile of 256 classes, it gives the statistics of softmax_cross_entropy.cc and
// log_probs.cc:
//   max,   rest = sum_k exp(x_k - max) - 1,   distance = sum_k off_k (max - x_k),   argmax,
//   spread = sum_k exp(x_k - max) (max - x_k),
// and the label's score. For the gradient it stores, as bfloat16 and with 0 for the label,
//   exp(x_k - reference) * (the cap's slope),
// or with the attribute stores_tanh, tanh(logit / softcap) in fixed point.
#include "gemm/matrix.cuh"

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
  TensorMap stored;
  int rows, columns;
  float softcap;
  bool stores_tanh;
  const int32_t *label, *classes;
  const int32_t* wanted;  // For each pair's 256 rows. Null means all.
  const float* inverse_temperature;
  const float *bias, *off;  // With whole tiles of entries, or null.
  const float* reference;   // Null if nothing is stored.
  float* own;
  float *max, *rest, *distance, *spread;  // [tiles, rows], or null.
  int32_t* argmax;

  struct State {
    int label[2], classes;
    float reference[2], inverse_temperature;
  };

  INLINE bool wants(const Tile& tile) const { return !wanted || wanted[tile.m / (2 * kTileM)]; }

  INLINE State start(const Tile& tile, const Seat& seat) const {
    State state{{kSkipRow, kSkipRow}, smaller(*classes, columns), {}, *inverse_temperature};
    EACH_SIDE(r) {
      const int row = tile.m + seat.row(2 * r);
      if (row < rows) state.label[r] = label[row];
      if (row < rows && reference) state.reference[r] = reference[row];
    }
    return state;
  }

  INLINE void finish(const Tile& tile, const Seat& seat, const State& state, Sums& x) const {
    make_scores(tile, seat, state, x);
    float tops[2] = {-kInfinity<float>, -kInfinity<float>}, finite[2];
    EACH_SUM(i) tops[side(i)] = larger(tops[side(i)], x[i]);
    EACH_SIDE(r) {
      tops[r] = across_row(tops[r], [](float a, float b) { return larger(a, b); });
      finite[r] = larger(tops[r], kLowest<float>);
    }
    const auto write = [&](auto* out, int r, auto value) {
      const int row = tile.m + seat.row(2 * r);
      if (out && row < rows && seat.lane % 4 == 0)
        out[int64_t{tile.n / kTileN} * rows + row] = value;
    };

    Sums& gap = x;
    EACH_SUM(i) gap[i] = finite[side(i)] - x[i];
    if (distance) {
      const float* masses = off + tile.n + seat.first_column();
      float sums[2] = {};
      EACH_SUM(i) sums[side(i)] += times_or_zero(masses[Seat::offset(i)], gap[i]);
      EACH_SIDE(r) write(distance, r, row_sum(sums[r]));
    }
    if (argmax) {
      int offsets[2] = {kTileN, kTileN};
      EACH_SUM(i) {
        if (gap[127 - i] == 0) offsets[side(127 - i)] = Seat::offset(127 - i);
      }
      EACH_SIDE(r) {
        const int found =
            offsets[r] < kTileN ? tile.n + seat.first_column() + offsets[r] : INT32_MAX;
        write(argmax, r, across_row(found, [](int a, int b) { return smaller(a, b); }));
      }
    }
    Shares shares[2];
    EACH_SIDE(r) shares[r] = take_out_label(tile, seat, state.label[r], r, finite[r], gap);
    add_and_store(tile, seat, state, finite, gap, shares);
    EACH_SIDE(r) {
      write(max, r, tops[r]);
      write(rest, r, row_sum(shares[r].rest) + (tops[r] == -kInfinity<float>));
      if (spread) write(spread, r, row_sum(shares[r].spread));
    }
  }

 private:
  // One thread's, of a row's sums.
  struct Shares {
    float rest, spread;
  };

  INLINE void make_scores(const Tile& tile, const Seat& seat, const State& state, Sums& x) const {
    const int first = tile.n + seat.first_column();
    if (bias) EACH_SUM(i) x[i] += (bias + first)[Seat::offset(i)];
    if constexpr (kCapped) {
      using V = Vec<float, 8>;
      const float inverse = 1 / softcap;
      UNROLL for (int i = 0; i < 128; i += V::kSize) {
        const SoftCap<V> capped(V::generate([&](int j) { return x[i + j]; }), softcap, inverse);
        UNROLL for (int j = 0; j < V::kSize; ++j) x[i + j] = capped.value[j];
      }
    }
    if (state.inverse_temperature != 1) {
      EACH_SUM(i) x[i] = product_alone(x[i], state.inverse_temperature);
    }
    // A skipped row is all padding, so that its junk is never stored.
    int ends[2];
    EACH_SIDE(r) ends[r] = state.label[r] == kSkipRow ? 0 : larger(state.classes, 0) - first;
    if (smaller(ends[0], ends[1]) <= Seat::offset(127)) {
      EACH_SUM(i) x[i] = Seat::offset(i) < ends[side(i)] ? x[i] : -kInfinity<float>;
    }
  }

  // Returns this thread's share of the label's terms, less the top's 1. The other terms of a
  // confident row are then added to an exact 0.
  INLINE Shares take_out_label(const Tile& tile, const Seat& seat, int label, int r, float top,
                               Sums& gap) const {
    const int column = label - tile.n;
    if (column < 0 || column >= kTileN) return {seat.lane % 4 == 0 ? -1.f : 0, 0};
    const int offset = column - seat.first_column();
    if (offset < 0 || offset % 8 > 1) return {};
    float found = 0;
    EACH_SUM(i) {
      if (side(i) == r && Seat::offset(i) == offset) found = gap[i], gap[i] = kInfinity<float>;
    }
    own[tile.m + seat.row(2 * r)] = top - found;
    const float term = exponential(-found);
    return {term - 1, term * smaller(found, kFar<float>)};
  }

  // A warp stores 16 x 64 values at a time, through two boxes that take turns.
  INLINE void add_and_store(const Tile& tile, const Seat& seat, const State& state,
                            const float (&tops)[2], const Sums& gap, Shares (&shares)[2]) const {
    constexpr int kBoxScratch = kScratchBytes / 2;
    const float to_tanh = kCapped ? 1 / (softcap * state.inverse_temperature) : 0;
    float lifts[2];
    EACH_SIDE(r) {
      lifts[r] = state.label[r] == kSkipRow ? 0 : exponential(tops[r] - state.reference[r]);
    }
    UNROLL for (int box = 0; box < kTileN / kBox; ++box) {
      float terms[32];
      UNROLL for (int i = 0; i < 32; ++i) {
        terms[i] = exponential(-gap[32 * box + i]);
        shares[side(i)].rest += terms[i];
      }
      if (spread) {
        UNROLL for (int i = 0; i < 32; ++i) {
          shares[side(i)].spread -= terms[i] * larger(-gap[32 * box + i], -kFar<float>);
        }
      }
      if (!reference) continue;
      const auto tanh = [&](int i) {
        return larger((tops[side(i)] - gap[32 * box + i]) * to_tanh, -1.f);
      };
      const auto lifted = [&](int i) {
        const float term = terms[i] * lifts[side(i)];
        return kCapped ? term * (1 - tanh(i) * tanh(i)) : term;
      };
      // Adding this leaves a rounded integer in the low bits.
      const auto fixed = [&](int i) {
        return bit_cast<uint32_t>(tanh(i) * kTanhUnit + (0x1.8p23f + kTanhUnit));
      };
      uint32_t words[16];
      if (kCapped && stores_tanh) {
        UNROLL for (int i = 0; i < 16; ++i) words[i] = (fixed(2 * i) & 0xffff) | fixed(2 * i + 1)
                                                                                     << 16;
      } else {
        UNROLL for (int i = 0; i < 16; ++i) words[i] =
            bfloat_pair(lifted(2 * i), lifted(2 * i + 1));
      }

      const uint32_t scratch = seat.scratch + box % 2 * kBoxScratch;
      if (seat.lane == 0) wait_for_stores<1>();
      sync_warp();
      UNROLL for (int i = 0; i < 4; ++i) {
        const int row = seat.lane % 16, group = 2 * i + seat.lane / 16;
        store_four_matrices(scratch + 128 * row + 16 * (group ^ row % 8), words + 4 * i);
      }
      show_writes_to_copies();
      sync_warp();
      if (seat.lane == 0) store_box(scratch, stored, tile.m + 16 * seat.warp, tile.n + kBox * box);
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
  e.label = data_of<int32_t>(call.operand("label").sized(rows));
  e.classes = scalar_data<int32_t>(call.operand("classes"));
  e.wanted = optional_data<int32_t>(call.operand("wanted"), ceil_div(rows, 2 * kTileM));
  e.inverse_temperature = scalar_data<float>(call.operand("inverse_temperature"));
  e.bias = optional_data<float>(call.operand("bias"), tiles * kTileN);
  e.off = optional_data<float>(call.operand("off"), tiles * kTileN);
  e.reference = optional_data<float>(call.operand("reference"), rows);
  e.own = data_of<float>(call.result("own").sized(rows));
  e.max = optional_data<float>(call.result("max"), tiles * rows);
  e.rest = optional_data<float>(call.result("rest"), tiles * rows);
  e.distance = optional_data<float>(call.result("distance"), tiles * rows);
  e.spread = optional_data<float>(call.result("spread"), tiles * rows);
  e.argmax = optional_data<int32_t>(call.result("argmax"), tiles * rows);
  call.operand("off").require(e.off || !e.distance, "is needed for the distance");
  if (e.reference) e.stored = Matrix{call.result("stored")}.map(rows, columns, 16);
  const Shape shape{rows, columns, features, kM, scalar_data<int32_t>(call.operand("count"))};
  const TensorMap a = hidden.factor(false, rows, features);
  const TensorMap b = matrix.factor(kTransposedB, columns, features);
  Product<false, kTransposedB, Exponentials<kCapped>>{a, b, e, shape}.launch(call);
}

// The operand "stored" is for the result to overwrite, when only some rows are `wanted` again.
const Target exponentials("head_exponentials",
                          "hidden matrix bias label count wanted classes inverse_temperature off "
                          "reference stored",
                          "own max rest distance spread argmax stored", [](const Call& call) {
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
