// The calls from XLA, as they come. native.py and attention.py in jaxquant/kernels make them.
#pragma once

#include <stdexcept>
#include <vector>

#include "parallel.h"
#include "problem.h"
#include "xla/ffi/api/ffi.h"

namespace jaxquant {

namespace ffi = xla::ffi;

using Integers = ffi::BufferR1<ffi::S32>;

// They come as one array, since XLA spends time on each attribute. `Settings` in library.py
// has them in the same order.
struct Settings {
  int64_t given;  // Has a bit for each optional operand.
  int64_t bits, exponent_bits, trellis, group, block, scale_bits, run_length, interleaved;
  int64_t instructions;  // The best that may be used.
  int64_t unit;          // A `Bfloat16Unit`.
  int64_t transposed, int8, most_swamped;
};

// An empty buffer stands for one that the weight does not have.
struct PackedBuffers {
  ffi::AnyBuffer codes, scales, offsets, block_scales, centre;
  ffi::Span<const float> table, tree;
  float unit;
};

struct Call {
  ffi::AnyBuffer x;
  PackedBuffers w;
  ffi::AnyBuffer input_scales;
  Integers index, bounds, positions, runs;
  ffi::BufferR3<ffi::F32> y;
  Settings settings;
};

// The numbers and the buffers come in the order in which attention_call.cc reads them.
struct AttentionCall {
  ffi::Span<const int64_t> numbers;
  std::vector<ffi::AnyBuffer> buffers;
  ffi::AnyBuffer y;
};

const XLA_FFI_Buffer* EmptyBuffer();

inline void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline Workers WorkersOf(ffi::ThreadPool& pool) {
  const auto schedule = [&pool](std::function<void()> work) { pool.Schedule(std::move(work)); };
  return {std::max<int64_t>(1, pool.num_threads()), schedule};
}

Weights ReadWeights(const PackedBuffers& buffers, const Settings& settings, int64_t channels,
                    int64_t depth);

// Each throws std::invalid_argument if the call is not valid, and std::bad_alloc.
void Run(const Call& call, const Workers& workers);
void Run(const AttentionCall& call, const Workers& workers);

}  // namespace jaxquant
