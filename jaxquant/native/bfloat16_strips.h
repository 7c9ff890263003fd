// The strips of strips.h for a matrix that is not quantized, but holds bfloat16 values.
#pragma once

namespace jaxquant::JQ_ISA {

class Bfloat16Strips {
 public:
  Bfloat16Strips(const Weights& w, bool is_transposed, int64_t matrix, int64_t first, int64_t)
      : values_(reinterpret_cast<const uint16_t*>(w.codes) + matrix * w.channels * w.depth),
        depth_(w.depth),
        inner_(is_transposed ? w.channels : w.depth),
        outer_(is_transposed ? w.depth : w.channels),
        first_(first),
        is_transposed_(is_transposed) {}

  Lookahead After(int64_t strip, int64_t first_chunk, int64_t end_chunk) const {
    const int64_t steps = (end_chunk - first_chunk) * kChunk;
    const int64_t offset = Index(end_chunk * kChunk, first_ + strip * kStripColumns);
    return {reinterpret_cast<const uint8_t*>(values_), 2 * offset, 2 * depth_,
            is_transposed_ ? steps : kStripColumns, 2 * (is_transposed_ ? kStripColumns : steps)};
  }

  void Decode(int64_t strip, int64_t first_chunk, int64_t end_chunk, Ints* out) const {
    for (int64_t at = first_chunk * kChunk; at < end_chunk * kChunk; at += kSteps) {
      for (int half = 0; half < 2; ++half) {
        Widen(at, first_ + strip * kStripColumns + half * kLanes, out + half);
      }
      out += 2 * kSteps;
    }
  }

 private:
  static constexpr int kSteps = 8;  // As many as `LoadTransposed` reads from a channel.

  int64_t Index(int64_t step, int64_t column) const {
    return is_transposed_ ? step * depth_ + column : column * depth_ + step;
  }

  // Writes every other vector of `out`, with zeros for what lies outside the matrix.
  JQ_INLINE void Widen(int64_t at, int64_t column, Ints* out) const {
    if (at + kSteps > inner_ || column + kLanes > outer_) return WidenAtEdge(at, column, out);
    const uint16_t* first = values_ + Index(at, column);
    if (is_transposed_) {
      for (int i = 0; i < kSteps; ++i) out[2 * i] = AsInts(LoadBFloat16(first + i * depth_));
      return;
    }
    Ints pairs[4];
    LoadTransposed(first, 2 * depth_, pairs);
    for (int i = 0; i < 4; ++i) {
      out[4 * i] = ShiftLeft(pairs[i], 16);
      out[4 * i + 2] = And(pairs[i], SplatInt(0xffff0000));
    }
  }

  void WidenAtEdge(int64_t at, int64_t column, Ints* out) const {
    for (int i = 0; i < kSteps; ++i) {
      uint16_t lanes[kLanes] = {};
      const int64_t count = at + i < inner_ ? std::min<int64_t>(kLanes, outer_ - column) : 0;
      for (int lane = 0; lane < count; ++lane) lanes[lane] = values_[Index(at + i, column + lane)];
      out[2 * i] = AsInts(LoadBFloat16(lanes));
    }
  }

  const uint16_t* values_;
  const int64_t depth_, inner_, outer_, first_;
  const bool is_transposed_;
};

}  // namespace jaxquant::JQ_ISA
