// A model of one thread block, or one Hopper cluster of two, written from the PTX manual. Each
// thread is a coroutine.
//
// Whatever is asynchronous happens at the worst time: a TMA load lands at once, and a wgmma or a
// store reads its operands only when a thread waits for it. A cp.async spoils its destination at
// once, and fills it only when its thread waits. Shared memory starts as NaN.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <memory>

#include "ffi/call.h"
#include "simd/pack.h"

namespace jax_ops::gemm::machine {

struct TensorMap {
  uint16_t* data;
  int value_bytes;
  int64_t rows, columns, stride, box_rows, box_columns;  // A column has 16 bits.
};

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
  uint32_t words[2][32][6];
};
struct Block {
  std::vector<uint16_t> shared;
  std::map<uint32_t, Barrier> barriers;
  Warp warps[32];
  Meeting meeting;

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
  std::vector<Work> uncommitted;  // These are wgmmas or copies.
  std::deque<Work> groups, stores;
};
struct Cluster {
  std::vector<Block> blocks;
  Meeting meeting;
  int index, count, threads;
  Work kernel;
  ucontext_t scheduler;
  Thread* running;
  std::string fault;
};

inline thread_local Cluster* cluster;
inline Thread& thread() { return *cluster->running; }
inline Block& block() { return cluster->blocks[thread().rank]; }
inline Warp& warp() { return block().warps[thread().index / 32]; }

inline void require(bool condition, const char* complaint) {
  if (!condition) throw std::runtime_error(complaint);
}

inline void wait_until(std::function<bool()> condition) {
  if (condition()) return;
  thread().can_go = std::move(condition);
  swapcontext(&thread().context, &cluster->scheduler);
}

inline void meet(Meeting& meeting, int size) {
  const int round = meeting.round;
  if (++meeting.arrived == size) meeting = {0, round + 1};
  wait_until([&meeting, round] { return meeting.round != round; });
}

// Takes up to six words of each lane, and returns those of all the warp's lanes. They stay valid
// until the call after the next.
template <class... Words>
const auto& gather(Words... given) {
  auto& words = warp().words[warp().meeting.round % 2];
  uint32_t* word = words[thread().index % 32];
  ((*word++ = given), ...);
  meet(warp().meeting, 32);
  return words;
}

inline void commit() {
  thread().groups.push_back([group = std::move(thread().uncommitted)] {
    for (const Work& work : group) work();
  });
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
  require(!adds || map.value_bytes == 4, "only accumulators of floats are emulated");
  thread().stores.push_back([=] {
    each_in_box(from, map, row, column, [&](uint32_t address, uint16_t* value) {
      const uint16_t* source = &block().swizzled(address, 2 * map.box_columns);
      if (value && !adds) *value = *source;
      if (value && adds && address % 4 == 0) {
        float term;
        memcpy(&term, source, 4), *reinterpret_cast<float*>(value) += term;
      }
    });
  });
}

// Reads the 16 values of an operand's row i, from the manual's layouts for a 128-byte swizzle.
template <class T>
void read_16(uint64_t descriptor, bool transposed, int i, float* out) {
  const auto field = [&](int bit) { return uint32_t(descriptor >> bit & 0x3fff) * 16; };
  require(descriptor >> 62 == 1, "only one swizzle is emulated");
  const uint32_t start = field(0), leading = field(16), stride = field(32);
  Block& current = block();
  for (int d = 0; d < 16; ++d) {
    const uint32_t offset = transposed
                                ? i % 64 * 2 + i / 64 * leading + d % 8 * 128 + d / 8 * stride
                                : i % 8 * 128 + i / 8 * stride + d * 2;
    out[d] = to_float(T{current.swizzled(start + offset)});
  }
}

inline void run_thread() {
  try {
    cluster->kernel();
    require(thread().stores.empty(), "a thread ended before its stores had read their boxes");
  } catch (const std::exception& error) {
    cluster->fault = error.what();
  }
  thread().done = true;
}

// Runs each thread for as long as it can go, so that the loading thread gets as far ahead as it
// may.
inline void run(Cluster& current, int shared_bytes) {
  constexpr size_t kStack = 1 << 16;
  cluster = &current;
  for (Block& block : current.blocks) block.shared.assign((16 + shared_bytes) / 2, 0xffff);
  std::vector<Thread> threads(current.blocks.size() * current.threads);
  const std::unique_ptr<char[]> stacks(new char[threads.size() * kStack]);
  for (size_t i = 0; i < threads.size(); ++i) {
    threads[i].index = i % current.threads, threads[i].rank = i / current.threads;
    getcontext(&threads[i].context);
    threads[i].context.uc_stack = {&stacks[i * kStack], 0, kStack};
    threads[i].context.uc_link = &current.scheduler;
    makecontext(&threads[i].context, run_thread, 0);
  }
  while (!std::all_of(threads.begin(), threads.end(), [](const Thread& t) { return t.done; })) {
    bool moved = false;
    for (Thread& t : threads) {
      if (t.done || !t.can_go()) continue;
      current.running = &t, moved = true;
      swapcontext(&current.scheduler, &t.context);
      require(current.fault.empty(), current.fault.c_str());
    }
    require(moved, "every thread is waiting");
  }
}

// Runs at most two clusters, so that each of them has several tiles.
template <class Op>
void launch(const Op& op) {
  const int count = op.shape.template blocks<Op>(2 * Op::kClusterSize) / Op::kClusterSize;
  for (int index = 0; index < count; ++index) {
    Cluster current{
        std::vector<Block>(Op::kClusterSize), {}, index, count, Op::kThreads, [&] { op(); }};
    run(current, Op::kSharedBytes);
  }
}

}  // namespace jax_ops::gemm::machine
