// One call from XLA, as it comes. jaxquant/kernels/native/__init__.py makes it.
#pragma once

#include "parallel.h"
#include "xla/ffi/api/ffi.h"

namespace jaxquant {

namespace ffi = xla::ffi;

using Integers = ffi::BufferR1<ffi::S32>;

// An empty buffer stands for one that the product does not have.
struct Call {
  ffi::BufferR3<ffi::F32> x;
  ffi::AnyBuffer codes, scales, offsets, block_scales, centre, input_scales;
  Integers index, bounds, positions, runs;
  ffi::BufferR3<ffi::F32> y;
  ffi::Span<const float> table, tree;
  float unit;
  int64_t bits, exponent_bits, group, block, run_length;
  bool transposed, int8, allow_vnni;
};

// Throws std::invalid_argument if the call is not sound, and std::bad_alloc.
void Run(const Call& call, const Workers& workers);

}  // namespace jaxquant
