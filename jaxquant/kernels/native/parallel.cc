#include "parallel.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <thread>

namespace jaxquant {

void ParallelFor(const Workers& workers, int64_t tasks, const std::function<void(int64_t)>& task) {
  if (workers.count <= 1 || tasks <= 1) {
    for (int64_t i = 0; i < tasks; ++i) task(i);
    return;
  }

  // A helper may start after this call has returned. It then finds nothing to claim, and touches
  // only this shared state.
  struct Progress {
    std::atomic<int64_t> claimed{0}, finished{0};
    std::atomic<bool> out_of_memory{false};
  };
  const auto progress = std::make_shared<Progress>();
  const auto work = [progress, tasks, run = &task] {
    for (int64_t i; (i = progress->claimed++) < tasks; ++progress->finished) {
      try {
        (*run)(i);
      } catch (const std::bad_alloc&) {
        progress->out_of_memory = true;
      }
    }
  };
  try {
    for (int64_t i = 1; i < std::min(workers.count, tasks); ++i) workers.schedule(work);
  } catch (const std::bad_alloc&) {
    // The caller does the share of any helper that could not be scheduled.
  }

  // The caller works too and waits only for tasks that are running, so a busy pool cannot block it.
  work();
  while (progress->finished < tasks) std::this_thread::yield();
  if (progress->out_of_memory) throw std::bad_alloc();
}

}  // namespace jaxquant
