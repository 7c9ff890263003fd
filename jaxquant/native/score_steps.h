// Applies the `ScoreStep`s to a block of scores, and works out beforehand which blocks they hide.
#pragma once

namespace jaxquant::JQ_ISA {

constexpr int64_t kMostTileRows = 64, kMostBlockScores = 64 * 64;

// A block whose scores are all below this is skipped. If the row's other scores then turn out to be
// as low, as when a mask hides the whole row, it is done again with no skipping.
constexpr float kHidden = -1000;

// Whether scores up to `skipped` have no weight beside the `largest` of their row.
inline bool IsNegligible(float skipped, float largest) {
  return skipped == -INFINITY || skipped - largest < kUnderflow;
}

// Some keys of one head, and what is known of their scores before those are computed.
struct KeyBlock {
  int64_t first, count;
  float bound;      // No score is larger. It is infinite or NaN if one may be NaN.
  uint32_t needed;  // A bit for each step that changes a score.

  bool is_hidden() const { return bound < kHidden; }
};

// For some consecutive rows of one head.
class ScoreSteps {
 public:
  // Scores are [row][key] if `keys_in_lanes`, and else [key][row]. Lines lie `stride` apart.
  ScoreSteps(const Attention& a, int64_t first_row, int64_t rows, bool keys_in_lanes,
             int64_t stride)
      : a_(a),
        rows_(rows),
        stride_(stride),
        keys_in_lanes_(keys_in_lanes),
        of_rows_(a.steps.size()) {
    for (size_t i = 0; i < a.steps.size(); ++i) {
      const ScoreStep& step = a.steps[i];
      OfRows& own = of_rows_[i];
      for (int64_t r = 0; r < rows; ++r) own.places[r] = a.Place(step.operand, first_row + r);
      if (step.kind != ScoreStep::kCompare) continue;
      const auto* integers = static_cast<const int32_t*>(step.operand.values.data);
      for (int64_t r = 0; r < rows; ++r) own.integers[r] = integers[own.places[r]];
      own.range = RangeOf(own.integers, rows);
      own.of_keys = static_cast<const int32_t*>(step.of_keys.values.data);
      own.of_keys += a.Place(step.of_keys, first_row);
    }
  }

  // Whether only a bound on the products can show that a block is hidden.
  static bool AddToScores(const Attention& a) {
    return std::any_of(a.steps.begin(), a.steps.end(),
                       [](const ScoreStep& step) { return step.kind == step.kAdd || step.adds; });
  }

  // `bound` is that of the products.
  KeyBlock Plan(int64_t first, int64_t count, float bound) const {
    KeyBlock block{first, count, bound, 0};
    for (size_t i = 0; i < a_.steps.size(); ++i) {
      const ScoreStep& step = a_.steps[i];
      if (step.kind == ScoreStep::kMultiply) {
        const float factor = step.operand.is_scalar() ? LoadOne(step.operand.values, 0) : 0;
        block.bound = factor > 0 && factor < INFINITY ? block.bound * factor : INFINITY;
      } else if (step.kind == ScoreStep::kTanh) {
        if (block.bound < INFINITY) block.bound = 1;
      } else if (step.kind == ScoreStep::kAdd) {
        if (block.bound < INFINITY) block.bound += OperandRange(i, block).second;
      } else {
        const auto [keeps_some, hides_some] = Visibility(i, block);
        if (!hides_some) continue;
        const float hidden = step.adds ? block.bound + step.fill : step.fill;
        if (!keeps_some || !(hidden <= block.bound)) {
          block.bound = keeps_some && std::isnan(block.bound) ? NAN : hidden;
        }
      }
      block.needed |= 1u << i;
    }
    return block;
  }

  // It also hides the scores of the padding, up to a multiple of kChunk keys.
  void Apply(const KeyBlock& block, float* scores) const {
    for (size_t i = 0; i < a_.steps.size(); ++i) {
      if (block.needed >> i & 1) ApplyStep(i, block, scores);
    }
    const int64_t padding = RoundUp(block.count, kChunk) - block.count;
    if (!keys_in_lanes_) {
      std::fill_n(scores + block.count * stride_, padding * stride_, -INFINITY);
    } else if (padding) {
      for (int64_t r = 0; r < rows_; ++r) {
        std::fill_n(scores + r * stride_ + block.count, padding, -INFINITY);
      }
    }
  }

 private:
  struct OfRows {
    int64_t places[kMostTileRows];
    int32_t integers[kMostTileRows];  // These and the rest are for kCompare.
    std::pair<int32_t, int32_t> range;
    const int32_t* of_keys;
  };

  static std::pair<int32_t, int32_t> RangeOf(const int32_t* integers, int64_t count) {
    int32_t least = INT32_MAX, most = INT32_MIN;
    for (int64_t i = 0; i < count; ++i) {
      least = integers[i] < least ? integers[i] : least;
      most = integers[i] > most ? integers[i] : most;
    }
    return {least, most};
  }

  void ReadOperand(size_t i, int64_t row, const KeyBlock& block, float* out) const {
    const Strided& operand = a_.steps[i].operand;
    ReadFloats(operand.values, of_rows_[i].places[row] + block.first * operand.key_stride,
               operand.key_stride, block.count, RoundUp(block.count, kChunk), out);
  }

  // The least and the most. Both are NaN if any value is.
  std::pair<float, float> OperandRange(size_t i, const KeyBlock& block) const {
    alignas(kCacheLine) float line[kMostBlockScores];
    Floats most = Splat(-INFINITY), negated_least = most;
    Ints magnitudes = {};
    for (int64_t r = 0; r < rows_; ++r) {
      if (r && of_rows_[i].places[r] == of_rows_[i].places[r - 1]) continue;
      ReadOperand(i, r, block, line);
      std::fill(line + block.count, line + RoundUp(block.count, kLanes), line[0]);
      for (int64_t k = 0; k < block.count; k += kLanes) {
        const Floats v = Load(line + k);
        most = Max(most, v), negated_least = Max(negated_least, Sub(Floats{}, v));
        magnitudes = Max(magnitudes, MagnitudeBits(v));
      }
    }
    if (std::isnan(LargestMagnitude(magnitudes))) return {NAN, NAN};
    return {-MaxOfLanes(negated_least), MaxOfLanes(most)};
  }

  // Whether the step may keep some scores of the block, and whether it may hide some.
  std::pair<bool, bool> Visibility(size_t i, const KeyBlock& block) const {
    const ScoreStep& step = a_.steps[i];
    if (step.kind == ScoreStep::kMask) {
      const auto [least, most] = OperandRange(i, block);
      return {most > 0, least == 0};
    }
    const auto rows = of_rows_[i].range;
    const auto keys = RangeOf(of_rows_[i].of_keys + block.first, block.count);
    const bool overlap = rows.first <= keys.second && keys.first <= rows.second;
    const int64_t possible = (rows.first < keys.second) * step.kLess + overlap * step.kEqual +
                             (rows.second > keys.first) * step.kGreater;
    return {possible & step.relations, possible & ~step.relations};
  }

  // Replaces each vector of scores by change(scores, line, column).
  template <class F>
  JQ_INLINE void Update(const KeyBlock& block, float* scores, F change) const {
    const int64_t lines = keys_in_lanes_ ? rows_ : block.count, stride = stride_;
    const int64_t length = keys_in_lanes_ ? block.count : rows_;
    for (int64_t line = 0; line < lines; ++line, scores += stride) {
      for (int64_t at = 0; at < length; at += kLanes) {
        Store(scores + at, change(Load(scores + at), line, at));
      }
    }
  }

  void ApplyStep(size_t i, const KeyBlock& block, float* scores) const {
    const ScoreStep& step = a_.steps[i];
    if (step.kind == ScoreStep::kTanh) {
      return Update(block, scores, [&](Floats s, auto, auto) JQ_LAMBDA { return Tanh(s); });
    }
    if (step.kind == ScoreStep::kCompare) return Compare(i, block, scores);
    if (step.kind == ScoreStep::kMultiply && step.operand.is_scalar()) {
      const Floats factor = Splat(LoadOne(step.operand.values, 0));
      return Update(block, scores, [&](Floats s, auto, auto) JQ_LAMBDA { return Mul(s, factor); });
    }
    alignas(kCacheLine) float by_row[kMostBlockScores], by_key[kMostBlockScores];
    const int64_t width = keys_in_lanes_ ? stride_ : RoundUp(block.count, kChunk);
    for (int64_t r = 0; r < rows_; ++r) ReadOperand(i, r, block, by_row + r * width);
    if (!keys_in_lanes_) {
      std::fill(by_row + rows_ * width, by_row + RoundUp(rows_, kLanes) * width, 0.0f);
      Transpose(by_row, width, RoundUp(rows_, kLanes), width, by_key, stride_);
    }
    const float* operand = keys_in_lanes_ ? by_row : by_key;
    const Floats fill = Splat(step.fill);
    const auto kind = step.kind;
    const bool adds = step.adds;
    Update(block, scores, [&, stride = stride_](Floats s, int64_t line, int64_t at) JQ_LAMBDA {
      const Floats v = Load(operand + line * stride + at);
      if (kind == ScoreStep::kMask)
        return IfGreater(AsInts(v), Ints{}, s, adds ? Add(s, fill) : fill);
      return kind == ScoreStep::kAdd ? Add(s, v) : Mul(s, v);
    });
  }

  void Compare(size_t i, const KeyBlock& block, float* scores) const {
    const ScoreStep& step = a_.steps[i];
    int32_t of_keys[kMostBlockScores];
    std::copy_n(of_rows_[i].of_keys + block.first, block.count, of_keys);
    std::fill(of_keys + block.count, of_keys + RoundUp(block.count, kLanes), 0);
    const int32_t* along = keys_in_lanes_ ? of_keys : of_rows_[i].integers;
    const int32_t* across = keys_in_lanes_ ? of_rows_[i].integers : of_keys;
    // Each is 1 where a score is kept.
    const auto keeps = [&](int relation)
                           JQ_LAMBDA { return Splat((step.relations & relation) != 0); };
    const Floats if_greater = keeps(keys_in_lanes_ ? step.kLess : step.kGreater);
    const Floats if_less = keeps(keys_in_lanes_ ? step.kGreater : step.kLess);
    const Floats if_equal = keeps(step.kEqual), fill = Splat(step.fill);
    const bool adds = step.adds;
    Update(block, scores, [&](Floats s, int64_t line, int64_t at) JQ_LAMBDA {
      const Ints own = LoadInts(along + at), other = SplatInt(across[line]);
      const Floats kept =
          IfGreater(own, other, if_greater, IfGreater(other, own, if_less, if_equal));
      return IfGreater(AsInts(kept), Ints{}, s, adds ? Add(s, fill) : fill);
    });
  }

  const Attention& a_;
  const int64_t rows_, stride_;
  const bool keys_in_lanes_;
  std::vector<OfRows> of_rows_;
};

// Writes a row's query times the scale, padded with zeros to `depth`.
inline void ReadQuery(const Attention& a, int64_t row, int64_t depth, float* out) {
  const Strided& q = a.queries;
  ReadFloats(q.values, a.Place(q, row), q.depth_stride, a.keys.depth, depth, out);
  const Floats scale = Splat(a.scale);
  for (int64_t i = 0; i < a.keys.depth; i += kLanes) {
    StoreUpTo(out + i, Mul(Load(out + i), scale), a.keys.depth - i);
  }
}

// From the weighted sum of a row's values, and the `total` of its weights.
inline void WriteResult(const Attention& a, int64_t row, const float* sums, float total) {
  float* y = a.y + a.Place(a.y_layout, row);
  for (int64_t i = 0; i < a.values.depth; i += kLanes) {
    StoreUpTo(y + i, Mul(Load(sums + i), Splat(1 / total)), a.values.depth - i);
  }
}

}  // namespace jaxquant::JQ_ISA
