// The two backward products of a linear head, for as many rows as the device says are in use.
//   head_hidden_gradient   parts[s, row, h] = the sth part of sum_k dlogits[row, k] * matrix[h, k]
//   head_matrix_gradient   out[h, k] = sum[h, k] + scale * sum_row hidden[row, h] * dlogits[row, k]
//                                      + by_feature[h] * by_class[k]
// Columns of dlogits from the attribute `columns` on count as 0. The features run along m, whose
// tiles are the smaller, because there are few of them.
#include "gemm/matrix.cuh"

namespace jax_ops::hopper {
namespace {

// out[split, m, n], or with `transposed` out[split, n, m].
struct Write {
  void* out;
  int m, n;
  bool transposed, narrow = false, adds = false;
  const float *scale = nullptr, *by_m = nullptr, *by_n = nullptr;

  INLINE bool wants(const Tile&) const { return true; }

  // What is added to must be in the L2 by the end, or every block would wait for memory at once.
  INLINE float start(const Tile& tile, const Seat& seat) const {
    if (adds) {
      UNROLL for (int i = 0; i < 4; ++i) {
        const int line = 4 * (32 * seat.warp + seat.lane) + i;  // Of 32 floats.
        const int row = tile.m + (transposed ? line % 4 * 32 : line / 8);
        const int column = tile.n + (transposed ? line / 4 : line % 8 * 32);
        if (row < m && column < n) prefetch(static_cast<float*>(out) + index(tile, row, column));
      }
    }
    return scale ? *scale : 1;
  }

  INLINE void finish(const Tile& tile, const Seat& seat, float factor, Sums& sums) const {
    const int first = tile.n + seat.first_column(), end = n - first;
    const int rows[2] = {tile.m + seat.row(0), tile.m + seat.row(2)};
    UNROLL for (float& sum : sums) sum *= factor;
    if (by_m) {
      const float own[2] = {rows[0] < m ? by_m[rows[0]] : 0, rows[1] < m ? by_m[rows[1]] : 0};
      UNROLL for (int i = 0; i < 128; ++i) {
        if (Seat::offset(i) < end) sums[i] += own[Seat::side(i)] * (by_n + first)[Seat::offset(i)];
      }
    }
    // put(place, x, y, both) takes the values of a column and, if there is one, of the next.
    const auto each_pair = [&](auto* values, auto put) {
      UNROLL for (int r = 0; r < 2; ++r) {
        if (rows[r] >= m) continue;
        auto* place = values + index(tile, rows[r], first);
        UNROLL for (int i = 2 * r; i < 128; i += 4, place += transposed ? 8 * m : 8) {
          if (Seat::offset(i) < end) put(place, sums[i], sums[i + 1], Seat::offset(i + 1) < end);
        }
      }
    };
    const int next = transposed ? m : 1;
    if (narrow && !transposed) {
      each_pair(static_cast<uint16_t*>(out), [](uint16_t* place, float x, float y, bool) {
        *reinterpret_cast<uint32_t*>(place) = bfloat_pair(x, y);
      });
    } else if (narrow) {
      each_pair(static_cast<uint16_t*>(out), [&](uint16_t* place, float x, float y, bool both) {
        const uint32_t pair = bfloat_pair(x, y);
        place[0] = pair;
        if (both) place[next] = pair >> 16;
      });
    } else if (adds) {
      // No other thread has these entries, so the order of additions is fixed.
      each_pair(static_cast<float*>(out), [&](float* place, float x, float y, bool both) {
        add_to(place, x);
        if (both) add_to(place + next, y);
      });
    } else {
      each_pair(static_cast<float*>(out), [&](float* place, float x, float y, bool both) {
        place[0] = x;
        if (both) place[next] = y;
      });
    }
  }

 private:
  INLINE int64_t index(const Tile& tile, int64_t row, int64_t column) const {
    return int64_t{tile.split} * m * n + (transposed ? column * m + row : row * n + column);
  }
};

// Pairs share the larger factor's tiles unless one block of some pair would then be idle.
bool pairs_along(int features) { return ceil_div(features, kTileM) % 2 == 0; }

template <bool kTransposedA>
void hidden_gradient(const Call& call) {
  const Matrix dlogits{call.operand("dlogits")}, matrix{call.operand("matrix")};
  const Buffer& parts = call.result("parts");
  const int rows = dlogits.rows, features = parts.extent(1), splits = parts.extent(3);
  const int columns = call.integer("columns");
  const Write write{data_of<float>(parts.sized(int64_t{splits} * rows * features)), features, rows,
                    true};
  const int32_t* count = scalar_data<int32_t>(call.operand("count"));
  const Shape shape{features, rows, columns, kN, count, splits, pairs_along(features)};
  const TensorMap a = matrix.factor(kTransposedA, features, columns);
  const TensorMap b = dlogits.factor(false, rows, columns);
  Product<kTransposedA, false, Write>{a, b, write, shape}.launch(call);
}

void matrix_gradient(const Call& call) {
  const Matrix dlogits{call.operand("dlogits")}, hidden{call.operand("hidden")};
  const Buffer &out = call.result("out"), &sum = call.operand("sum");
  const bool transposed = call.integer("row_for_each_class"), narrow = out.dtype == DType::kBF16;
  const int rows = dlogits.rows, features = hidden.stride, classes = out.extent(transposed ? 2 : 1);
  out.sized(int64_t{features} * classes)
      .require(narrow || out.dtype == DType::kF32, "has the wrong dtype");
  sum.require(!sum.rank || (!narrow && sum.data == out.data), "must be the float32 result itself");
  out.require(transposed || classes % 2 == 0, "must have an even number of columns");
  Write write{out.data, features, classes, transposed, narrow, sum.rank > 0};
  write.scale = scalar_data<float>(call.operand("scale"));
  write.by_m = optional_data<float>(call.operand("by_feature"), features);
  if (write.by_m) write.by_n = data_of<float>(call.operand("by_class").sized(classes));
  const int32_t* count = scalar_data<int32_t>(call.operand("count"));
  const Shape shape{features, classes, rows, kDepth, count, 1, pairs_along(features)};
  const TensorMap a = hidden.factor(true, features, rows);
  const TensorMap b = dlogits.factor(true, call.integer("columns"), rows);
  Product<true, true, Write>{a, b, write, shape}.launch(call);
}

const Target for_hidden("head_hidden_gradient", "dlogits matrix count", "parts",
                        [](const Call& call) {
                          call.integer("row_for_each_class") ? hidden_gradient<true>(call)
                                                             : hidden_gradient<false>(call);
                        });
const Target for_matrix("head_matrix_gradient",
                        "dlogits hidden count scale by_feature by_class sum", "out",
                        matrix_gradient);

}  // namespace
}  // namespace jax_ops::hopper
