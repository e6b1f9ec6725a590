// The two backward products of a linear head, for as many rows as the device says are in use.
//   head_hidden_gradient   parts[s, row, h] = the sth part of sum_k dlogits[row, k] * matrix[h, k]
//   head_matrix_gradient   out[h, k] = scale * sum_row hidden[row, h] * dlogits[row, k]
//                                      + by_feature[h] * by_class[k] + (adds ? sum[h, k] : 0)
// A part has whole tiles of rows. With the attribute `splits`, the second sum has parts too, which
// follow each other along k.
// Columns of dlogits from the attribute `columns` on count as 0. The features run along m, whose
// tiles are the smaller, because there are few of them.
#include "gemm/outlet.cuh"

namespace jax_ops::hopper {
namespace {

// Each split has its own `split_stride` of the n.
template <class T, bool kTransposed>
struct Write {
  using Out = Outlet<T, kTransposed>;
  Out out;
  int m, n, split_stride = 0;
  // No other block has a tile's entries, so the order of additions is fixed.
  const int32_t* adds = nullptr;
  const float *scale = nullptr, *by_m = nullptr, *by_n = nullptr;

  struct State {
    float scale;
    int32_t adds;
  };

  INLINE bool wants(const Tile&) const { return true; }
  INLINE State start(const Tile&, const Seat&) const {
    return {scale ? *scale : 1, adds ? *adds : 0};
  }

  INLINE void finish(const Tile& tile, const Seat& seat, const State& state, Sums& sums) const {
    if (tile.n >= n) return;
    UNROLL for (float& sum : sums) sum *= state.scale;
    if (by_m) {
      const int first = tile.n + seat.first_column(), end = n - first;
      const int rows[2] = {tile.m + seat.row(0), tile.m + seat.row(2)};
      const float own[2] = {rows[0] < m ? by_m[rows[0]] : 0, rows[1] < m ? by_m[rows[1]] : 0};
      UNROLL for (int i = 0; i < 128; ++i) {
        if (Seat::offset(i) < end) sums[i] += own[Seat::side(i)] * (by_n + first)[Seat::offset(i)];
      }
    }
    UNROLL for (int box = 0; box < Out::kBoxes; ++box) {
      const float* own = sums + box * Out::kSums;
      uint32_t words[Out::kWords];
      UNROLL for (int i = 0; i < Out::kWords; ++i) {
        if constexpr (sizeof(T) == 4) {
          words[i] = bit_cast<uint32_t>(own[i]);
        } else {
          words[i] = bfloat_pair(own[2 * i], own[2 * i + 1]);
        }
      }
      out.send(seat, tile.m, tile.split * split_stride + tile.n, box, words,
               sizeof(T) == 4 && state.adds);
    }
  }
};

// Pairs share the larger factor's tiles unless one block of some pair would then be idle.
bool pairs_along(int features) { return ceil_div(features, kTileM) % 2 == 0; }

template <bool kTransposedA>
void hidden_gradient(const Call& call) {
  const Matrix dlogits{call.operand("dlogits")}, matrix{call.operand("matrix")};
  const Matrix<float> parts{call.result("parts")};
  const int rows = dlogits.rows, features = parts.stride, splits = parts.buffer.extent(3);
  const int columns = call.integer("columns"), stride = ceil_div(rows, kTileN) * kTileN;
  using Epilogue = Write<float, true>;
  const Epilogue write{Epilogue::Out::to(parts, features, splits * stride), features, rows, stride};
  const int32_t* count = scalar_data<int32_t>(call.operand("count"));
  const Shape shape{features, rows, columns, kN, count, splits, pairs_along(features)};
  const TensorMap a = matrix.factor(kTransposedA, features, columns);
  const TensorMap b = dlogits.factor(false, rows, columns);
  Product<kTransposedA, false, Epilogue>{a, b, write, shape}.launch(call);
}

template <class T, bool kTransposed>
void matrix_gradient(const Call& call) {
  const Matrix dlogits{call.operand("dlogits")}, hidden{call.operand("hidden")};
  const Matrix<T> out{call.result("out")};
  const Buffer& sum = call.operand("sum");
  const int rows = dlogits.rows, features = hidden.stride, splits = call.integer("splits");
  const int width = kTransposed ? out.rows : out.stride, classes = width / std::max(splits, 1);
  out.buffer.require(splits == 1 || classes % kTileN == 0, "must have parts of whole tiles");
  sum.require(!sum.rank || (sizeof(T) == 4 && sum.data == out.buffer.data),
              "must be the float32 result itself");
  using Epilogue = Write<T, kTransposed>;
  Epilogue write{Epilogue::Out::to(out, features, width), features, classes, classes};
  if (sum.rank) write.adds = scalar_data<int32_t>(call.operand("adds"));
  write.scale = scalar_data<float>(call.operand("scale"));
  write.by_m = optional_data<float>(call.operand("by_feature"), features);
  if (write.by_m) write.by_n = data_of<float>(call.operand("by_class").sized(classes));
  const int32_t* count = scalar_data<int32_t>(call.operand("count"));
  const Shape shape{features, classes, rows, kDepth, count, splits, pairs_along(features)};
  const TensorMap a = hidden.factor(true, features, rows);
  const TensorMap b = dlogits.factor(true, call.integer("columns"), rows);
  Product<true, true, Epilogue>{a, b, write, shape}.launch(call);
}

const Target for_hidden("head_hidden_gradient", "dlogits matrix count", "parts",
                        [](const Call& call) {
                          call.integer("row_for_each_class") ? hidden_gradient<true>(call)
                                                             : hidden_gradient<false>(call);
                        });
const Target for_matrix("head_matrix_gradient",
                        "dlogits hidden count scale by_feature by_class sum adds", "out",
                        [](const Call& call) {
                          const bool narrow = call.result("out").dtype == DType::kBF16;
                          if (call.integer("row_for_each_class")) {
                            return narrow ? matrix_gradient<BFloat, true>(call)
                                          : matrix_gradient<float, true>(call);
                          }
                          return narrow ? matrix_gradient<BFloat, false>(call)
                                        : matrix_gradient<float, false>(call);
                        });

}  // namespace
}  // namespace jax_ops::hopper
