// This file implements loop/tile.h on the GPU. A thread group is one warp, and its tiles stay in
// shared memory in their storage type, row by row.
#pragma once

namespace jax_ops {

using FewLanes = Vec<float, 1>;
// Several rows per thread amortize the overhead of an iteration, which outweighs the work on a few
// columns.
using ManyLanes = Vec<float, 4>;

// With one lane, a thread accesses this many columns of its row at once.
constexpr int kColumnBatch = 4;

// Rows of several whole batches are left to FewLanes, which reads a batch in one access.
inline bool prefers_many_lanes(int64_t width, int64_t row_bytes) {
  return row_bytes <= 48 && (width % kColumnBatch != 0 || width == kColumnBatch);
}

// Returns the bytes from one row to the next. The padding avoids most bank conflicts when a warp
// reads a batch of columns, and keeps the rows aligned for 16-byte copies.
__host__ __device__ inline int tile_stride(int row_bytes) {
  return row_bytes % 32 ? row_bytes : row_bytes + 16;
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
  // Each access handles several values, which amortizes its branch on the dtype.
  struct Lanes {
    using Batch = Vec<float, kColumnBatch>;
    const Source& source;
    uint32_t row;  // This is the shared-memory address of the first lane's row.
    int stride;

    INLINE V get(int column) const {
      return read([&](int) { return column; });
    }
    INLINE void set(int column, const V& x) const {
      write(x, [&](int) { return column; });
    }
    INLINE V gather(const V& columns) const {
      return read([&](int lane) { return int(columns[lane]); });
    }
    INLINE void scatter(const V& columns, const V& x) const {
      write(x, [&](int lane) { return int(columns[lane]); });
    }

    // The batches are aligned if the width is a multiple of kColumnBatch.
    template <bool kAligned>
    INLINE Batch get_batch(int first) const {
      if (is_absent()) return 0.f;
      return source.visit([&](auto* type) {
        const auto* from = at(type, 0) + first;
        using Raw = RawPack<std::remove_pointer_t<decltype(type)>, kColumnBatch>;
        return kAligned ? Raw::read(from, FullCount<kColumnBatch>()).template widen<float>()
                        : Batch::generate([&](int i) { return convert<float>(from[i]); });
      });
    }
    template <bool kAligned>
    INLINE void set_batch(int first, const Batch& x) const {
      source.visit([&](auto* type) {
        auto* to = at(type, 0) + first;
        if constexpr (kAligned) {
          jax_ops::store(to, FullCount<kColumnBatch>(), x);
        } else {
          UNROLL for (int i = 0; i < kColumnBatch; ++i) to[i] =
              convert<std::remove_pointer_t<decltype(type)>>(x[i]);
        }
      });
    }

    INLINE bool is_absent() const { return Source::kOptional && !source.data; }
    // Returns the start of a lane's row.
    template <class S>
    INLINE S* at(S*, int lane) const {
      return static_cast<S*>(__cvta_shared_to_generic(row + lane * kWarpSize * stride));
    }
    template <class Column>
    INLINE V read(Column column) const {
      if (is_absent()) return 0.f;
      return source.visit([&](auto* type) {
        return V::generate([&](int i) { return convert<float>(at(type, i)[column(i)]); });
      });
    }
    template <class Column>
    INLINE void write(const V& x, Column column) const {
      source.visit([&](auto* type) {
        UNROLL for (int i = 0; i < V::kSize; ++i) {
          at(type, i)[column(i)] = convert<std::remove_pointer_t<decltype(type)>>(x[i]);
        }
      });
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
    return {source_, uint32_t(__cvta_generic_to_shared(shared_)) + row * stride, stride};
  }

  INLINE void store(const Source& out) const {
    __syncwarp();  // Every row is written.
    for_each_access(out, [](const auto& shared, auto& global) { global = shared; });
  }

 private:
  // Calls f(shared, global) for the whole tile, in accesses as wide as the alignment allows.
  template <class F>
  INLINE void for_each_access(const Source& array, F f) const {
    char* global = static_cast<char*>(array.data) + begin_;
    if (tile_stride(row_bytes_) > row_bytes_) {
      // The high half of per_row times an access's index is its row, which is also the number
      // of paddings before it.
      const uint32_t per_row = UINT32_MAX / (row_bytes_ / 16) + 1;
      return for_each_between(global, 0, bytes_, f,
                              [&](uint32_t i) { return __umulhi(i, per_row); });
    }
    const auto no_padding = [](uint32_t) { return 0; };
    const int head = min(int(-begin_ & 15), bytes_), tail = bytes_ - (bytes_ - head) % 16;
    for_each_between(global, head, tail, f, no_padding);
    // Up to seven 16-bit units remain at either end, and one thread copies each.
    const int edge = 2 * thread_rank_ < head ? 2 * thread_rank_ : tail + 2 * thread_rank_ - head;
    if (edge < bytes_) f(as<uint16_t>(shared_ + edge)[0], as<uint16_t>(global + edge)[0]);
  }

  template <class F, class Padding>
  INLINE void for_each_between(char* global, int begin, int end, F f, Padding padding) const {
    using AccessType = uint4;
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
