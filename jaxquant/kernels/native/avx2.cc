// Chooses a kernel for a problem. Only the code between the pragmas uses AVX2; the standard
// library is included before them, so that no shared inline function comes to need it.
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <type_traits>
#include <vector>

#include "problem.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#endif

// Each builds on those before it.
#include "simd.h"
#include "scales.h"
#include "codes.h"
#include "arithmetic.h"
#include "activations.h"
#include "gemv.h"
#include "strips.h"
#include "gemm.h"

namespace jaxquant {
namespace {

template <class Arithmetic, class Codes>
void ContractDepth(const Problem& p, const Workers& workers) {
  if (p.rows <= kGemvRows) return Gemv<Arithmetic, Codes>(p, workers);
  Gemm<Arithmetic, ChannelStrips<Arithmetic, Codes>>(p, workers);
}

template <class Codes, class Int8Arithmetic>
void Run(const Problem& p, const Workers& workers) {
  if (p.transposed) return Gemm<FloatArithmetic, DepthStrips<Codes>>(p, workers);
  if (p.int8) return ContractDepth<Int8Arithmetic, Codes>(p, workers);
  ContractDepth<FloatArithmetic, Codes>(p, workers);
}

}  // namespace
}  // namespace jaxquant

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

void jaxquant::MatmulAvx2(const Problem& p, const Workers& workers) {
  if (p.w.table) return Run<TableCodes, WideArithmetic>(p, workers);
  if (p.w.bits == 8) return Run<Int8Codes, WideArithmetic>(p, workers);
  Run<Int4Codes, NibbleArithmetic>(p, workers);
}
