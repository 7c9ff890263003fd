// One call from XLA, as it comes. jaxquant/kernels/native.py makes it.
#pragma once

#include "parallel.h"
#include "xla/ffi/api/ffi.h"

namespace jaxquant {

namespace ffi = xla::ffi;

using Integers = ffi::BufferR1<ffi::S32>;

// They come as one array, since XLA spends time on each attribute. `Settings` in library.py
// has them in the same order.
struct Settings {
  int64_t given;  // Has a bit for each optional operand.
  int64_t bits, exponent_bits, group, block, scale_bits, run_length, interleaved;
  int64_t instructions;  // The best that may be used.
  int64_t transposed, int8, most_swamped;
};

// An empty buffer stands for one that the product does not have.
struct Call {
  ffi::BufferR3<ffi::F32> x;
  ffi::AnyBuffer codes, scales, offsets, block_scales, centre, input_scales;
  Integers index, bounds, positions, runs;
  ffi::BufferR3<ffi::F32> y;
  ffi::Span<const float> table, tree;
  float unit;
  Settings settings;
};

// Throws std::invalid_argument if the call is not valid, and std::bad_alloc.
void Run(const Call& call, const Workers& workers);

}  // namespace jaxquant
