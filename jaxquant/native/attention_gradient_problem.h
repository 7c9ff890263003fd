// The gradient of causal attention, as jaxquant/kernels/attention_gradient.py describes it.
#pragma once

#include "problem.h"

namespace jaxquant {

struct AttentionGradient {
  int64_t heads, length, group, depth;  // A head has `group` rows of queries for each token.
  int64_t window;
  float scale;
  Bfloat16Unit unit;
  const float *queries, *keys, *values, *of_results, *expected;
  const int32_t* texts;
  float *of_queries, *of_keys, *of_values;

  int64_t rows() const { return length * group; }
};

namespace avx2 {
void Differentiate(const AttentionGradient& problem, const Workers& workers);
}
namespace avx512 {
void Differentiate(const AttentionGradient& problem, const Workers& workers);
}
namespace neon {
void Differentiate(const AttentionGradient& problem, const Workers& workers);
}

}  // namespace jaxquant
