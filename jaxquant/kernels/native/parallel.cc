#include "parallel.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

namespace jaxquant {
namespace {

struct Job {
  Job(int64_t count, const std::function<void(int64_t)>& task, Patience wait)
      : tasks(count), run(task), patience(wait) {}

  // A helper may come after the job is over. It then claims nothing, and never touches `run`.
  void Work() {
    for (int64_t i; (i = claimed++) < tasks; ++finished) {
      try {
        run(i);
      } catch (const std::bad_alloc&) {
        out_of_memory = true;
      }
    }
  }

  const int64_t tasks;
  const std::function<void(int64_t)>& run;
  const Patience patience;
  std::atomic<int64_t> claimed{0}, finished{0};
  std::atomic<bool> out_of_memory{false};
};

// A mutex would put a thread to sleep, which is what the board is there to avoid.
class SpinLock {
 public:
  void lock() {
    while (is_held_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() { is_held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> is_held_{false};
};

// The jobs of every calling thread, for any helper to take.
class Board {
 public:
  void Post(const std::shared_ptr<Job>& job, const Workers& workers) {
    {
      const std::lock_guard lock(lock_);
      jobs_.push_back(job);
    }
    ++posted_;
    for (int64_t n = helpers_; n < std::min(workers.count, job->tasks) - 1; ++n) {
      ++helpers_;
      try {
        workers.schedule([this] { Help(); });
      } catch (const std::bad_alloc&) {
        --helpers_;  // The caller does its share.
      }
    }
  }

  void Withdraw(const std::shared_ptr<Job>& job) {
    const std::lock_guard lock(lock_);
    jobs_.erase(std::find(jobs_.begin(), jobs_.end(), job));
  }

 private:
  using Clock = std::chrono::steady_clock;

  std::shared_ptr<Job> OpenJob() {
    const std::lock_guard lock(lock_);
    for (const auto& job : jobs_) {
      if (job->claimed < job->tasks) return job;
    }
    return nullptr;
  }

  void Help() {
    // One that comes too late for its job is the one that most needs to stay for the next.
    Patience patience = kBetweenSmallProducts;
    for (uint64_t seen = 0; seen != posted_;) {
      seen = posted_;
      while (const auto job = OpenJob()) {
        job->Work();
        patience = job->patience;
      }
      const auto deadline = Clock::now() + patience;
      while (seen == posted_ && Clock::now() < deadline) std::this_thread::yield();
    }
    --helpers_;
  }

  SpinLock lock_;
  std::vector<std::shared_ptr<Job>> jobs_;
  std::atomic<uint64_t> posted_{0};
  std::atomic<int64_t> helpers_{0};  // Scheduled, working or waiting.
};

}  // namespace

void ParallelFor(const Workers& workers, int64_t tasks, Patience patience,
                 const std::function<void(int64_t)>& task) {
  if (workers.count <= 1 || tasks <= 1) {
    for (int64_t i = 0; i < tasks; ++i) task(i);
    return;
  }
  static Board& board = *new Board;  // Never destroyed, since a helper may outlast `main`.
  const auto job = std::make_shared<Job>(tasks, task, patience);
  board.Post(job, workers);
  // The caller works too and waits only for tasks that are running, so a busy pool cannot block it.
  job->Work();
  board.Withdraw(job);
  while (job->finished < tasks) std::this_thread::yield();
  if (job->out_of_memory) throw std::bad_alloc();
}

}  // namespace jaxquant
