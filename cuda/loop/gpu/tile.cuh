// tile.h on the GPU. A team is a warp, and its tiles stay in shared memory as they are stored.
#pragma once

namespace jax_ops {

using FewLanes = Vec<float, 1>;
// They share the cost of a round, which outweighs a few columns.
using ManyLanes = Vec<float, 4>;

inline bool has_room_for_many(int64_t row_bytes) { return row_bytes <= 48; }

// An odd number of words from one row to the next puts a column's lanes in different banks.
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
  ((arrays.plane = bytes, bytes += shape.rows * stride(arrays) + 16), ...);
  return plan_warps(current_device(), tasks, bytes);
}

INLINE void await_tiles() {
  commit_copies(), wait_for_copies<0>();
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
    INLINE V pick(const V& columns) const {
      return read([&](int lane) { return int(columns[lane]); });
    }
    INLINE void place(const V& columns, const V& x) const {
      write([&](int lane) { return int(columns[lane]); }, x);
    }

    template <class Column>
    INLINE V read(Column column) const {
      return V::generate([&](int lane) {
        // The compiler would branch on the type, and then no two loads could overlap.
        uint32_t bits;
        asm volatile(
            "{ .reg .pred wide; setp.ne.u32 wide, %2, 0;"
            "@wide ld.shared.u32 %0, [%1]; @!wide ld.shared.u16 %0, [%1]; }"
            : "=r"(bits)
            : "r"(uint32_t(__cvta_generic_to_shared(at(lane, column(lane))))),
              "r"(int{source.template holds<float>()})
            : "memory");
        const float value = __uint_as_float(bits << (source.template holds<float>() ? 0 : 16));
        return source.template holds<Half>() ? to_float(Half{uint16_t(bits)}) : value;
      });
    }
    template <class Column>
    INLINE void write(Column column, const V& x) const {
      UNROLL for (int lane = 0; lane < V::kSize; ++lane) {
        char* address = at(lane, column(lane));
        const uint16_t bits = source.template holds<Half>() ? from_float<Half>(x[lane]).bits
                                                            : from_float<BFloat>(x[lane]).bits;
        if (source.template holds<float>()) {
          *as<float>(address) = x[lane];
        } else {
          *as<uint16_t>(address) = bits;
        }
      }
    }
    INLINE char* at(int lane, int column) const {
      return row + lane * kWarp * stride + column * (source.template holds<float>() ? 4 : 2);
    }
  };

  INLINE Tile(const Team& team, const Source& source, TileShape shape, int64_t first, int count)
      : source_(source), thread_(team.thread) {
    row_bytes_ = shape.width * source.element_bytes;
    begin_ = first * row_bytes_, bytes_ = count * row_bytes_;
    // It lies in 16 bytes as it does in the array.
    shared_ =
        dynamic_shared() + threadIdx.x / kWarp * team.plan.slot_bytes + source.plane + begin_ % 16;
    if (Source::kOptional && !source.data) return;
    __syncwarp();  // The last tile has been read.
    each_piece(source, [](auto& shared, const auto& global) {
      if constexpr (sizeof(shared) < 4) {
        shared = global;
      } else {
        start_copy<sizeof(shared)>(__cvta_generic_to_shared(&shared), &global);
      }
    });
  }

  INLINE Lanes lanes(int row) const {
    const int stride = tile_stride(row_bytes_);
    return {source_, shared_ + row * stride, stride};
  }

  INLINE void store(const Source& out) const {
    __syncwarp();  // Every row is written.
    each_piece(out, [](const auto& shared, auto& global) { global = shared; });
  }

 private:
  // Calls f(shared, global) for pieces that are as large as the padding and the alignment allow.
  template <class F>
  INLINE void each_piece(const Source& array, F f) const {
    char* global = static_cast<char*>(array.data) + begin_;
    if (tile_stride(row_bytes_) > row_bytes_) {
      // The high half of this times a word's number is its row, which is how far padding moves it.
      const uint32_t per_row = UINT32_MAX / (row_bytes_ / 4) + 1;
      return each<uint32_t>(global, 0, bytes_, f, [&](uint32_t i) { return __umulhi(i, per_row); });
    }
    const auto unmoved = [](uint32_t) { return 0; };
    const int head = min(int(-begin_ & 15), bytes_), tail = bytes_ - (bytes_ - head) % 16;
    each<uint4>(global, head, tail, f, unmoved);
    // Up to seven halves of words at either end.
    const int edge = 2 * thread_ < head ? 2 * thread_ : tail + 2 * thread_ - head;
    if (edge < bytes_) f(as<uint16_t>(shared_ + edge)[0], as<uint16_t>(global + edge)[0]);
  }

  template <class Piece, class F, class Shift>
  INLINE void each(char* global, int begin, int end, F f, Shift shift) const {
    const int turns = ((end - begin) / int(sizeof(Piece)) - thread_ + kWarp - 1) / kWarp;
    Piece *own_shared = as<Piece>(shared_ + begin) + thread_,
          *own = as<Piece>(global + begin) + thread_;
    UNROLL_BY_4 for (int turn = 0; turn < turns; ++turn) {
      f((own_shared + shift(turn * kWarp + thread_))[turn * kWarp], own[turn * kWarp]);
    }
  }

  template <class S>
  static INLINE S* as(char* address) {
    return reinterpret_cast<S*>(address);
  }

  const Source& source_;
  int thread_, row_bytes_, bytes_;
  int64_t begin_;
  char* shared_;
};

}  // namespace jax_ops
