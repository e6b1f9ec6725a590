// cuda/gemm/hopper.cuh for a CPU, after the PTX manual. Each thread of a pair of blocks is a
// coroutine.
//
// Whatever is asynchronous happens at the worst time: a load lands at once, and a product or a
// store reads its operands only when a thread waits for it. Shared memory starts as NaN.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <memory>

#include "ffi/call.h"
#include "simd/pack.h"

namespace jax_ops::hopper {

struct TensorMap {
  uint16_t* data;
  int value_bytes;
  int64_t rows, columns, stride, box_rows, box_columns;  // Columns of 16 bits.
};
using Sums = float[128];

namespace machine {

using Work = std::function<void()>;

struct Meeting {
  int arrived = 0, round = 0;
};
struct Barrier {
  int arrivals, missing, bytes = 0, phase = 0;

  void settle() {
    if (missing == 0 && bytes == 0) missing = arrivals, ++phase;
  }
};
struct Warp {
  Meeting meeting;
  uint32_t words[2][32];
};
struct Block {
  std::vector<uint16_t> shared;
  std::map<uint32_t, Barrier> barriers;
  Warp warps[32];

  uint16_t& at(uint32_t address) { return shared.at(address / 2); }
  uint16_t& swizzled(uint32_t address, int row_bytes = 128) {
    return at(address ^ (address >> 7) % (row_bytes / 16) << 4);
  }
};
struct Thread {
  ucontext_t context;
  int index, rank;
  std::function<bool()> can_go = [] { return true; };
  bool done = false, unshown_writes = false;
  std::vector<Work> open_products;
  std::deque<Work> products, stores;
};
struct Pair {
  Block blocks[2];
  Meeting meeting;
  int index, count, threads;
  Work kernel;
  ucontext_t scheduler;
  Thread* running;
  std::string fault;
};

inline thread_local Pair* pair;
inline Thread& thread() { return *pair->running; }
inline Block& block() { return pair->blocks[thread().rank]; }
inline Warp& warp() { return block().warps[thread().index / 32]; }

inline void require(bool condition, const char* complaint) {
  if (!condition) throw std::runtime_error(complaint);
}

inline void wait_until(std::function<bool()> condition) {
  if (condition()) return;
  thread().can_go = std::move(condition);
  swapcontext(&thread().context, &pair->scheduler);
}

inline void meet(Meeting& meeting, int size) {
  const int round = meeting.round;
  if (++meeting.arrived == size) meeting = {0, round + 1};
  wait_until([&meeting, round] { return meeting.round != round; });
}

// All lanes' words. They last until the call after the next.
inline const uint32_t* gather(uint32_t word) {
  uint32_t* words = warp().words[warp().meeting.round % 2];
  words[thread().index % 32] = word;
  meet(warp().meeting, 32);
  return words;
}

inline void finish_all_but(std::deque<Work>& queue, size_t pending) {
  for (; queue.size() > pending; queue.pop_front()) queue.front()();
}

template <class F>
void each_in_box(uint32_t address, const TensorMap& map, int row, int column, F f) {
  require(address % 1024 == 0, "a box is not aligned to its swizzle");
  for (int64_t i = 0; i < map.box_rows * map.box_columns; ++i) {
    const int64_t r = row + i / map.box_columns,
                  c = column * map.value_bytes / 2 + i % map.box_columns;
    f(address + 2 * i, r < map.rows && c < map.columns ? map.data + r * map.stride + c : nullptr);
  }
}

inline void load(Block& into, uint32_t to, const TensorMap& map, int row, int column,
                 uint32_t barrier) {
  each_in_box(to, map, row, column, [&](uint32_t address, const uint16_t* value) {
    into.swizzled(address) = value ? *value : 0;
  });
  into.barriers.at(barrier).bytes -= map.box_rows * 128;
  into.barriers.at(barrier).settle();
}

inline void store(uint32_t from, const TensorMap& map, int row, int column, bool adds) {
  require(!thread().unshown_writes, "a copy may not see the writes before it");
  require(!adds || map.value_bytes == 4, "only sums of floats are emulated");
  thread().stores.push_back([=] {
    each_in_box(from, map, row, column, [&](uint32_t address, uint16_t* value) {
      const uint16_t* own = &block().swizzled(address, 2 * map.box_columns);
      if (value && !adds) *value = *own;
      if (value && adds && address % 4 == 0) {
        float term;
        memcpy(&term, own, 4), *reinterpret_cast<float*>(value) += term;
      }
    });
  });
}

// The canonical layouts for a swizzle of 128 bytes.
inline void read_16(uint64_t descriptor, bool transposed, int i, float* out) {
  const auto field = [&](int bit) { return uint32_t(descriptor >> bit & 0x3fff) * 16; };
  require(descriptor >> 62 == 1, "only one swizzle is emulated");
  const uint32_t start = field(0), leading = field(16), stride = field(32);
  Block& own = block();
  for (int d = 0; d < 16; ++d) {
    const uint32_t offset = transposed
                                ? i % 64 * 2 + i / 64 * leading + d % 8 * 128 + d / 8 * stride
                                : i % 8 * 128 + i / 8 * stride + d * 2;
    out[d] = to_float(BFloat{own.swizzled(start + offset)});
  }
}

inline void run_thread() {
  try {
    pair->kernel();
    require(thread().stores.empty(), "a thread ended before its stores had read their boxes");
  } catch (const std::exception& error) {
    pair->fault = error.what();
  }
  thread().done = true;
}

// Runs each thread for as long as it can go, so that the loading thread gets as far ahead as it
// may.
inline void run(Pair& own, int shared_bytes) {
  constexpr size_t kStack = 1 << 16;
  pair = &own;
  for (Block& block : own.blocks) block.shared.assign((16 + shared_bytes) / 2, 0xffff);
  std::vector<Thread> threads(2 * own.threads);
  const std::unique_ptr<char[]> stacks(new char[threads.size() * kStack]);
  for (size_t i = 0; i < threads.size(); ++i) {
    threads[i].index = i % own.threads, threads[i].rank = i / own.threads;
    getcontext(&threads[i].context);
    threads[i].context.uc_stack = {&stacks[i * kStack], 0, kStack};
    threads[i].context.uc_link = &own.scheduler;
    makecontext(&threads[i].context, run_thread, 0);
  }
  while (!std::all_of(threads.begin(), threads.end(), [](const Thread& t) { return t.done; })) {
    bool moved = false;
    for (Thread& t : threads) {
      if (t.done || !t.can_go()) continue;
      own.running = &t, moved = true;
      swapcontext(&own.scheduler, &t.context);
      require(own.fault.empty(), own.fault.c_str());
    }
    require(moved, "every thread is waiting");
  }
}

}  // namespace machine

inline int thread_index() { return machine::thread().index; }
inline int block_index() { return 2 * machine::pair->index + machine::thread().rank; }
inline int block_count() { return 2 * machine::pair->count; }
inline uint32_t shared_memory() { return 16; }

inline int uniform(int x) { return machine::gather(x)[0]; }
template <class T>
T from_lane_xor(T x, int bits) {
  return bit_cast<T>(machine::gather(bit_cast<uint32_t>(x))[thread_index() % 32 ^ bits]);
}
inline void sync_warp() { machine::gather(0); }
inline void sync_pair() { machine::meet(machine::pair->meeting, 2 * machine::pair->threads); }
template <int Count>
void shrink_registers() {}
template <int Count>
void grow_registers() {}

inline void make_barrier(uint32_t barrier, int arrivals) {
  machine::block().at(barrier + 6) = 0;
  machine::block().barriers[barrier] = {arrivals, arrivals};
}
inline void arrive_in_block(uint32_t address, int block) {
  machine::Barrier& barrier = machine::pair->blocks[block].barriers.at(address);
  machine::require(barrier.missing-- > 0, "a barrier got too many arrivals");
  barrier.settle();
}
inline void arrive_expecting(uint32_t barrier, int bytes) {
  machine::block().barriers.at(barrier).bytes += bytes;
  arrive_in_block(barrier, machine::thread().rank);
}
inline void wait_past(uint32_t address, int parity) {
  const machine::Barrier& barrier = machine::block().barriers.at(address);
  machine::wait_until([&barrier, parity] { return barrier.phase % 2 != parity; });
}

inline TensorMap tensor_map(void* data, int value_bytes, int64_t rows, int64_t columns,
                            int64_t stride, int box_rows, int box_columns) {
  const int halves = value_bytes / 2;
  const bool aligned = reinterpret_cast<uintptr_t>(data) % 16 == 0 && halves * stride % 8 == 0;
  machine::require(aligned && rows > 0 && columns > 0, "the driver would refuse this matrix");
  return {
      static_cast<uint16_t*>(data), value_bytes, rows, halves * columns, halves * stride, box_rows,
      halves * box_columns};
}
inline void load_box(uint32_t to, const TensorMap& map, int row, int column, uint32_t barrier) {
  machine::load(machine::block(), to, map, row, column, barrier);
}
inline void load_box_for_pair(uint32_t to, const TensorMap& map, int row, int column,
                              uint32_t barrier) {
  for (auto& block : machine::pair->blocks) machine::load(block, to, map, row, column, barrier);
}
inline void store_box(uint32_t from, const TensorMap& map, int row, int column) {
  machine::store(from, map, row, column, false);
}
inline void add_box(uint32_t from, const TensorMap& map, int row, int column) {
  machine::store(from, map, row, column, true);
}
template <int Pending>
void wait_for_stores() {
  machine::finish_all_but(machine::thread().stores, Pending);
}
inline void show_writes_to_copies() { machine::thread().unshown_writes = false; }

inline void store_word(uint32_t address, uint32_t word) {
  machine::block().at(address) = word, machine::block().at(address + 2) = word >> 16;
  machine::thread().unshown_writes = true;
}
template <bool kTransposed>
void store_four_matrices(uint32_t row_address, const uint32_t* words) {
  const uint32_t* rows = machine::gather(row_address);
  const int lane = thread_index() % 32;
  for (int i = 0; i < 8; ++i) {
    int row = lane / 4, column = lane % 4 * 2 + i % 2;
    if (kTransposed) std::swap(row, column);
    machine::block().at(rows[i / 2 * 8 + row] + 2 * column) = words[i / 2] >> i % 2 * 16;
  }
  machine::thread().unshown_writes = true;
}
inline uint32_t bfloat_pair(float low, float high) {
  return from_float<BFloat>(low).bits | uint32_t{from_float<BFloat>(high).bits} << 16;
}
inline void prefetch_into_l1(const void*) {}

template <bool kTransposedA, bool kTransposedB>
void multiply(Sums& sums, uint64_t a, uint64_t b) {
  machine::thread().open_products.push_back([&sums, a, b] {
    const int warp = thread_index() / 32 % 4, lane = thread_index() % 32;
    float rows[2][16], column[16];
    for (int r = 0; r < 2; ++r)
      machine::read_16(a, kTransposedA, 16 * warp + 8 * r + lane / 4, rows[r]);
    for (int j = 0; j < 64; ++j) {
      machine::read_16(b, kTransposedB, j / 2 * 8 + lane % 4 * 2 + j % 2, column);
      for (int i = 0; i < 32; ++i)
        sums[j / 2 * 4 + i % 2 * 2 + j % 2] += rows[i % 2][i / 2] * column[i / 2];
    }
  });
}
inline void open_products() {}
inline void close_products() {
  machine::thread().products.push_back([group = std::move(machine::thread().open_products)] {
    for (const machine::Work& product : group) product();
  });
}
// A warp waits as one.
inline void wait_for_earlier_products() {
  machine::finish_all_but(machine::thread().products, 1), sync_warp();
}
inline void wait_for_sums(Sums&) {
  machine::finish_all_but(machine::thread().products, 0), sync_warp();
}

// Two pairs, so that each has several tiles.
template <class Op>
void launch_pairs(const Call&, const Op& op, int64_t most) {
  for (int index = 0, count = std::min<int64_t>(most, 2); index < count; ++index) {
    machine::Pair pair{{}, {}, index, count, Op::kThreads, [&] { op(); }};
    machine::run(pair, Op::kSharedBytes);
  }
}

}  // namespace jax_ops::hopper
