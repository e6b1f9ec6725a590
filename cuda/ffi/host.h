// This file has what the CPU handlers need from the operating system: huge pages and a parallel
// loop.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>

#include "ffi/call.h"

namespace jax_ops {

// XLA's large CPU buffers are fresh mappings, and faulting them in page by page takes longer than
// most handlers' computation. NumPy gives the kernel the same advice for its arrays.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 4 * kHugePage) return;
  const uintptr_t begin = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (begin + kHugePage - 1) & -kHugePage, last = (begin + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

// A parallel loop whose threads claim items from a shared counter. The calling thread works too,
// and waits only for items that a running thread has claimed. So it cannot deadlock when it is
// itself a pool thread and the other workers never start.
struct SharedLoop {
  int64_t count;
  LoopBody body;
  std::atomic<int64_t> next{0}, finished{0};
  std::mutex mutex;
  std::condition_variable all_finished;

  SharedLoop(int64_t count, LoopBody body) : count(count), body(body) {}

  void work() {
    for (int64_t item; (item = next.fetch_add(1)) < count;) {
      body.run(body.context, item);
      if (finished.fetch_add(1) + 1 == count) {
        std::lock_guard lock(mutex);
        all_finished.notify_all();
      }
    }
  }
  void wait() {
    std::unique_lock lock(mutex);
    all_finished.wait(lock, [&] { return finished == count; });
  }
};

}  // namespace jax_ops
