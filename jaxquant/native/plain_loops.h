// For training and rounding, whose loops are plain enough for the compiler to vectorize.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <new>
#include <utility>

#include "instructions.h"
#include "parallel.h"
#include "problem.h"
#include "xla/ffi/api/ffi.h"

#define JQ_ALWAYS_INLINE inline __attribute__((always_inline))

namespace jaxquant {

namespace ffi = xla::ffi;

JQ_ALWAYS_INLINE int32_t Bits(float value) {
  int32_t bits;
  std::memcpy(&bits, &value, sizeof(bits));
  return bits;
}

JQ_ALWAYS_INLINE float FromBits(int32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

// The bits of magnitudes are ordered as the magnitudes are, with NaN last.
JQ_ALWAYS_INLINE int32_t MagnitudeBits(float value) { return Bits(value) & 0x7fffffff; }

#ifdef __x86_64__

template <class Job>
__attribute__((target("avx2,fma"))) void RunNarrow(const Job& job, int64_t task) {
  job.Run(task);
}

template <class Job>
__attribute__((target("avx2,fma,avx512f,avx512vl,avx512bw,avx512dq"))) void RunWide(const Job& job,
                                                                                    int64_t task) {
  job.Run(task);
}

template <class Job>
void RunTask(const Job& job, int64_t task) {
  static const bool is_wide = BestInstructions() >= kAvx512;
  is_wide ? RunWide(job, task) : RunNarrow(job, task);
}

#else

template <class Job>
void RunTask(const Job& job, int64_t task) {
  job.Run(task);
}

#endif

inline ffi::Error OutOfMemory() {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jaxquant's native kernel: out of memory");
}

// Calls `job.Run(task)` for each task. It must be JQ_ALWAYS_INLINE, to be compiled for each CPU.
template <class Job>
ffi::Error RunTasks(ffi::ThreadPool& pool, int64_t tasks, const Job& job) try {
  const auto schedule = [&pool](std::function<void()> work) { pool.Schedule(std::move(work)); };
  ParallelFor({std::max<int64_t>(1, pool.num_threads()), schedule}, tasks, kLeave,
              [&](int64_t task) { RunTask(job, task); });
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return OutOfMemory();
}

inline ffi::Error UnsoundCall() {
  return ffi::Error::InvalidArgument("jaxquant's native kernel: the operands do not fit together");
}

}  // namespace jaxquant
