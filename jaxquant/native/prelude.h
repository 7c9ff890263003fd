// What every kernel builds on. A .cc file for each instruction set defines the JQ_ macros, and
// compiles its kernels into the namespace JQ_ISA. Only the code between JQ_BEGIN and JQ_END uses
// those instructions. The standard library is included before, so that no shared inline function
// comes to need them.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#if defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__clang__)
#include <immintrin.h>
#else
// GCC 12 warns about the undefined vectors in its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "attention_problem.h"
#include "bfloat16_unit.h"
#include "instructions.h"
#include "problem.h"
#include "read_ahead.h"
#include "trellis_hash.h"

#define JQ_INLINE inline __attribute__((always_inline))
#define JQ_LAMBDA __attribute__((always_inline))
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
#include JQ_VECTORS
#include "simd.h"
#include "float8.h"
#include "dynamic_tree.h"
#include "scales.h"
#include "codes.h"
#include "integer_codes.h"
#include "float_codes.h"
#include "trellis_codes.h"
#include "amx.h"
#include "block_product.h"

JQ_END
