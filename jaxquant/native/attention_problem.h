// One validated attention, as the FFI handler hands it to the kernels.
//
// The scores have some leading axes, and then one for the keys. The first leading axes count the
// "heads", each of which has keys and values of its own. The rest count the rows of one head.
#pragma once

#include <optional>
#include <vector>

#include "problem.h"

namespace jaxquant {

constexpr int64_t kMostAxes = 8, kMostHeadSize = 512;  // As in kernels/attention.py.

// An array that is read where it lies. It repeats along an axis whose stride is zero.
struct Strided {
  Values values;
  int64_t strides[kMostAxes], key_stride, depth_stride;

  bool is_scalar() const {
    return !key_stride && std::all_of(strides, strides + kMostAxes, [](int64_t n) { return !n; });
  }
};

// The keys or the values.
struct Cache {
  Strided floats;  // If it is packed, only the strides of this count, and they are in matrices.
  std::optional<Weights> packed;  // Each channel is a key.
  int64_t first_matrix, depth;
};

// One of the things that the function does to the scores before their softmax.
struct ScoreStep {
  enum Kind { kMultiply, kAdd, kTanh, kMask, kCompare } kind;
  Strided operand;  // Under kCompare, an int32 for each row.
  // kCompare keeps a score if its row's integer stands in one of `relations` to its key's.
  enum Relation { kLess = 1, kEqual = 2, kGreater = 4 };
  Strided of_keys;
  int64_t relations;
  // A score that a mask or a comparison does not keep becomes `fill`, or has it added.
  float fill;
  bool adds;
};

struct Attention {
  std::vector<int64_t> sizes;  // Of the leading axes.
  int64_t heads, rows, key_count;
  Strided queries;
  Cache keys, values;
  float scale;  // It comes before the steps.
  std::vector<ScoreStep> steps;
  Bfloat16Unit unit;
  float* y;
  Strided y_layout;

  // Where a row starts in an array. Rows are counted through all the heads.
  int64_t Place(const Strided& array, int64_t row) const {
    int64_t place = 0;
    for (size_t axis = sizes.size(); axis-- > 0; row /= sizes[axis]) {
      place += row % sizes[axis] * array.strides[axis];
    }
    return place;
  }
};

// Each needs the instructions that its .cc file names, and throws std::bad_alloc.
namespace avx2 {
void Attend(const Attention& attention, const Workers& workers);
}
namespace avx512 {
void Attend(const Attention& attention, const Workers& workers);
}
namespace neon {
void Attend(const Attention& attention, const Workers& workers);
}

}  // namespace jaxquant
