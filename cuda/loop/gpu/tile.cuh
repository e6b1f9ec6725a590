// This file implements loop/tile.h on the GPU. A thread group is one warp, and its tiles stay in
// shared memory in their storage type, row by row.
#pragma once

namespace jax_ops {

using FewLanes = Vec<float, 1>;
// Several rows per thread amortize the overhead of an iteration, which outweighs the work on a few
// columns.
using ManyLanes = Vec<float, 4>;

inline bool has_room_for_many_lanes(int64_t row_bytes) { return row_bytes <= 48; }

// Returns the bytes from one row to the next. An odd number of words avoids bank conflicts when a
// warp reads a column.
__host__ __device__ inline int tile_stride(int row_bytes) {
  return row_bytes % 8 ? row_bytes : row_bytes + 4;
}

template <class V, class... Arrays>
Plan plan_tiles(int64_t tasks, TileShape& shape, Arrays&... arrays) {
  const auto stride = [&](const auto& array) {
    return array.data ? tile_stride(shape.width * array.element_bytes) : 0;
  };
  shape.rows = V::kSize * tile_rows(V::kSize * (stride(arrays) + ...));
  int bytes = 0;
  ((arrays.shared_offset = bytes, bytes += shape.rows * stride(arrays) + 16), ...);
  return plan_warps(current_device(), tasks, bytes);
}

INLINE void wait_for_tiles() {
  cp_async_commit(), cp_async_wait<0>();
  __syncwarp();
}

template <class V, class Source>
class Tile {
 public:
  struct Lanes {
    const Source& source;
    char* row;
    int stride;

    INLINE V get(int column) const {
      return read([&](int) { return column; });
    }
    INLINE void set(int column, const V& x) const {
      write([&](int) { return column; }, x);
    }
    INLINE V gather(const V& columns) const {
      return read([&](int lane) { return int(columns[lane]); });
    }
    INLINE void scatter(const V& columns, const V& x) const {
      write([&](int lane) { return int(columns[lane]); }, x);
    }

    template <class Column>
    INLINE V read(Column column) const {
      return V::generate([&](int lane) {
        // The loads are predicated by hand. The compiler would branch on the dtype, and then no two
        // loads could overlap.
        uint32_t bits;
        asm volatile(
            "{ .reg .pred wide; setp.ne.u32 wide, %2, 0;"
            "@wide ld.shared.u32 %0, [%1]; @!wide ld.shared.u16 %0, [%1]; }"
            : "=r"(bits)
            : "r"(uint32_t(__cvta_generic_to_shared(address_of(lane, column(lane))))),
              "r"(int{source.template holds<float>()})
            : "memory");
        const float value = __uint_as_float(bits << (source.template holds<float>() ? 0 : 16));
        return source.template holds<Half>() ? to_float(Half{uint16_t(bits)}) : value;
      });
    }
    template <class Column>
    INLINE void write(Column column, const V& x) const {
      UNROLL for (int lane = 0; lane < V::kSize; ++lane) {
        char* address = address_of(lane, column(lane));
        const uint16_t bits = source.template holds<Half>() ? from_float<Half>(x[lane]).bits
                                                            : from_float<BFloat>(x[lane]).bits;
        if (source.template holds<float>()) {
          *as<float>(address) = x[lane];
        } else {
          *as<uint16_t>(address) = bits;
        }
      }
    }
    INLINE char* address_of(int lane, int column) const {
      return row + lane * kWarpSize * stride + column * (source.template holds<float>() ? 4 : 2);
    }
  };

  INLINE Tile(const ThreadGroup& threads, const Source& source, TileShape shape, int64_t first,
              int count)
      : source_(source), thread_rank_(threads.thread_rank) {
    row_bytes_ = shape.width * source.element_bytes;
    begin_ = first * row_bytes_, bytes_ = count * row_bytes_;
    // The tile has the same alignment modulo 16 bytes in shared memory as in the array.
    shared_ = dynamic_shared() + threadIdx.x / kWarpSize * threads.plan.stage_bytes +
              source.shared_offset + begin_ % 16;
    if (Source::kOptional && !source.data) return;
    __syncwarp();  // The previous tile has been read.
    for_each_access(source, [](auto& shared, const auto& global) {
      if constexpr (sizeof(shared) < 4) {
        shared = global;
      } else {
        cp_async<sizeof(shared)>(__cvta_generic_to_shared(&shared), &global);
      }
    });
  }

  INLINE Lanes lanes(int row) const {
    const int stride = tile_stride(row_bytes_);
    return {source_, shared_ + row * stride, stride};
  }

  INLINE void store(const Source& out) const {
    __syncwarp();  // Every row is written.
    for_each_access(out, [](const auto& shared, auto& global) { global = shared; });
  }

 private:
  // Calls f(shared, global) for the whole tile, in accesses as wide as the padding and the
  // alignment allow.
  template <class F>
  INLINE void for_each_access(const Source& array, F f) const {
    char* global = static_cast<char*>(array.data) + begin_;
    if (tile_stride(row_bytes_) > row_bytes_) {
      // The high half of per_row times a word's index is the word's row, which is also the number
      // of padding words before it.
      const uint32_t per_row = UINT32_MAX / (row_bytes_ / 4) + 1;
      return for_each_between<uint32_t>(global, 0, bytes_, f,
                                        [&](uint32_t i) { return __umulhi(i, per_row); });
    }
    const auto no_padding = [](uint32_t) { return 0; };
    const int head = min(int(-begin_ & 15), bytes_), tail = bytes_ - (bytes_ - head) % 16;
    for_each_between<uint4>(global, head, tail, f, no_padding);
    // Up to seven 16-bit units remain at either end, and one thread copies each.
    const int edge = 2 * thread_rank_ < head ? 2 * thread_rank_ : tail + 2 * thread_rank_ - head;
    if (edge < bytes_) f(as<uint16_t>(shared_ + edge)[0], as<uint16_t>(global + edge)[0]);
  }

  template <class AccessType, class F, class Padding>
  INLINE void for_each_between(char* global, int begin, int end, F f, Padding padding) const {
    const int steps =
        ((end - begin) / int(sizeof(AccessType)) - thread_rank_ + kWarpSize - 1) / kWarpSize;
    AccessType *thread_shared = as<AccessType>(shared_ + begin) + thread_rank_,
               *thread_global = as<AccessType>(global + begin) + thread_rank_;
    UNROLL_BY_4 for (int step = 0; step < steps; ++step) {
      f((thread_shared + padding(step * kWarpSize + thread_rank_))[step * kWarpSize],
        thread_global[step * kWarpSize]);
    }
  }

  template <class S>
  static INLINE S* as(char* address) {
    return reinterpret_cast<S*>(address);
  }

  const Source& source_;
  int thread_rank_, row_bytes_, bytes_;
  int64_t begin_;
  char* shared_;
};

}  // namespace jax_ops
