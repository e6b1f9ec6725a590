// RowSchedule is for kernels in which each thread group handles several whole rows.
#pragma once

#include "loop/thread_group.h"

namespace jax_ops {

// The rows form batches, and the rows of a batch share their parameters. The attribute "group_rank"
// counts the leading dimensions that index the batches. A batch's rows are assigned round-robin to
// its first `active_tasks` tasks.
struct RowSchedule {
  int64_t batches, rows_per_batch, active_tasks;
  Divisor tasks_per_batch;
  int width;
  bool prefetches = true;

  RowSchedule(const Call& call, const Buffer& x) : width(int(x.dim_from_end(1))) {
    const int batch_rank = call.leading_rank("group_rank", x);
    x.require(batch_rank < x.rank && x.size() > 0, "has no rows");
    batches = x.size(0, batch_rank);
    rows_per_batch = x.size(batch_rank, x.rank - 1);
    // Where there are plenty of rows, two per task amortize the cost of starting it.
    set_tasks_per_batch(ceil_div(rows_per_batch, std::clamp<int64_t>(x.size() >> 24, 1, 2)));
  }
  void set_tasks_per_batch(int64_t count) { tasks_per_batch = Divisor(active_tasks = count); }
  int64_t rows() const { return batches * rows_per_batch; }
  int64_t tasks() const { return batches * tasks_per_batch.value; }

  INLINE int64_t batch_begin(int64_t task) const {
    return tasks_per_batch.divide(task) * rows_per_batch * width;
  }
  template <class V, int PrefetchDepth>
  INLINE Range<V, PrefetchDepth> range(const ThreadGroup& threads, int64_t row,
                                       bool fast_path) const {
    // The CPU's packs start where the row does, so a row only has to hold whole Philox counters, of
    // four elements each.
    return {threads, row * width, width, fast_path && width % (kOnGpu ? V::kSize : 4) == 0};
  }
  // Prefetches the task's first row into L2, so that its load overlaps with the task's setup.
  template <class V, class... Arrays>
  INLINE void prefetch_first_row(const ThreadGroup& threads, int64_t task,
                                 const Arrays&... arrays) const {
    if (const auto [first, end] = rows_of(task); first < end)
      Range<V>(threads, first * width, width).prefetch(arrays...);
  }
  // Calls f(row) for each of the task's rows, while the next row of `arrays` is prefetched into L2.
  template <class V, class F, class... Arrays>
  INLINE void for_each_row(const ThreadGroup& threads, int64_t task, F f,
                           const Arrays&... arrays) const {
    const auto [first, end] = rows_of(task);
    NO_UNROLL for (int64_t row = first; row < end; row += active_tasks) {
      if (sizeof...(arrays) > 0 && prefetches && row + active_tasks < end) {
        Range<V>(threads, (row + active_tasks) * width, width).prefetch(arrays...);
      }
      f(row);
    }
  }

 private:
  // A task has every active_tasks-th row from `first` on, and none from `end` on.
  struct TaskRows {
    int64_t first, end;
  };
  INLINE TaskRows rows_of(int64_t task) const {
    const int64_t batch = tasks_per_batch.divide(task),
                  task_in_batch = task - batch * tasks_per_batch.value;
    return {batch * rows_per_batch + task_in_batch,
            task_in_batch < active_tasks ? (batch + 1) * rows_per_batch : 0};
  }
};

}  // namespace jax_ops
