// Sharing tasks between the calling thread and XLA's thread pool.
#pragma once

#include <cstdint>
#include <functional>

namespace jaxquant {

struct Workers {
  int64_t count;  // The caller included.
  std::function<void(std::function<void()>)> schedule;
};

// Runs task(0) to task(tasks - 1) and waits for them. Throws std::bad_alloc if a task did.
void ParallelFor(const Workers& workers, int64_t tasks, const std::function<void(int64_t)>& task);

}  // namespace jaxquant
