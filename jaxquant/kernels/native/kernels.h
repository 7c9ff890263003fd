// Chooses a kernel for a problem. avx2.cc and vnni.cc each compile this for their instructions,
// into the namespace JQ_ISA. Only the code between the pragmas uses those; the standard library is
// included before them, so that no shared inline function comes to need them.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <type_traits>
#include <vector>

#include "problem.h"

#define JQ_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define JQ_BEGIN(features) \
  JQ_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define JQ_END JQ_PRAGMA(clang attribute pop)
#else
#define JQ_BEGIN(features) JQ_PRAGMA(GCC push_options) JQ_PRAGMA(GCC target(features))
#define JQ_END JQ_PRAGMA(GCC pop_options)
#endif

JQ_BEGIN(JQ_FEATURES)

// Each builds on those before it.
#include "simd.h"
#include "scales.h"
#include "codes.h"
#include "arithmetic.h"
#include "rotation.h"
#include "activations.h"
#include "gemv.h"
#include "strips.h"
#include "gemm.h"

namespace jaxquant::JQ_ISA {

template <class Arithmetic, class Codes, class Strips>
void Multiply(const Problem& p, const Workers& workers) {
  std::vector<Segment> thin, blocks;
  for (const Segment& segment : p.segments) {
    if (segment.rows <= kGemvRows && !p.transposed) {
      thin.push_back(segment);
    } else {
      AddBlocks<Arithmetic>(segment, blocks);
    }
  }
  if (thin.empty() && p.rows >= kMostRows * kTasksPerWorker * workers.count * 2) {
    return GemmByBlock<Arithmetic, Strips>(p, blocks, workers);
  }
  const Activations<Arithmetic> x(p, 0, p.rows, workers);
  if (!thin.empty()) Gemv<Arithmetic, Codes>(p, thin, x, workers);
  if (!blocks.empty()) Gemm<Arithmetic, Strips>(p, blocks, x, workers);
}

template <class Codes>
void Run(const Problem& p, const Workers& workers) {
  using Float = FloatArithmetic;
  using Int8 = Int8Arithmetic<Codes>;
  if (p.transposed) return Multiply<Float, Codes, DepthStrips<Codes>>(p, workers);
  if (p.int8) return Multiply<Int8, Codes, ChannelStrips<Int8, Codes>>(p, workers);
  Multiply<Float, Codes, ChannelStrips<Float, Codes>>(p, workers);
}

}  // namespace jaxquant::JQ_ISA

JQ_END

void jaxquant::JQ_ISA::Matmul(const Problem& p, const Workers& workers) {
#if !JQ_HAS_VNNI
  if (p.w.table && p.int8 && !p.transposed && NarrowTableCodes::Fits(p.w.table)) {
    using Strips = ChannelStrips<NarrowTableArithmetic, NarrowTableCodes>;
    return Multiply<NarrowTableArithmetic, NarrowTableCodes, Strips>(p, workers);
  }
#endif
  if (p.w.table) return Run<TableCodes>(p, workers);
  if (p.w.bits == 8) return Run<Int8Codes>(p, workers);
  Run<Int4Codes>(p, workers);
}
