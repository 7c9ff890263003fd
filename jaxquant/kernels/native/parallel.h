// Sharing tasks between the calling thread and XLA's thread pool.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>

namespace jaxquant {

struct Workers {
  int64_t count;  // The caller included.
  std::function<void(std::function<void()>)> schedule;
};

// How long a helper waits for another job before it gives its thread back to XLA. Waking a thread
// can take 40 us, which is longer than a whole product of a small model.
using Patience = std::chrono::microseconds;
constexpr Patience kBetweenSmallProducts{150}, kNoWait{0};

// Runs task(0) to task(tasks - 1) and waits for them. Throws std::bad_alloc if a task did.
void ParallelFor(const Workers& workers, int64_t tasks, Patience patience,
                 const std::function<void(int64_t)>& task);

}  // namespace jaxquant
