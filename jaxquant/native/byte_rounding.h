// Rounds a span of activations to bytes, as kernels/activations.py does.
#pragma once

namespace jaxquant::JQ_ISA {

constexpr int64_t kMostSpanChunks = 4;  // LONGEST_SPAN in activations.py

JQ_INLINE uint32_t SumOfLanes(Ints v) {
  return FirstLane(Reduce(v, [&](Ints a, Ints b) JQ_LAMBDA { return Add(a, b); }));
}

// Takes some whole chunks with one scale, or with Parts = 2, one chunk with a scale for each half.
template <int Parts>
class ByteRounding {
 public:
  JQ_INLINE ByteRounding(const float* x, int64_t chunks) : x_(x), chunks_(Parts == 1 ? chunks : 1) {
    Unroll<Parts>([&](auto part) JQ_LAMBDA {
      Ints largest = {};
      ForEachVector(part, [&](int64_t at) JQ_LAMBDA { largest = Max(largest, Sizes(at)); });
      largest_[part] = Reduce(largest, [&](Ints a, Ints b) JQ_LAMBDA { return Max(a, b); });
      const float size = FloatOfBits(FirstLane(largest_[part]));
      scales[part] = std::isfinite(size) ? size * (1.0f / 127) : NAN;
      inverses_[part] = Splat(std::isnormal(scales[part]) ? kTieBreak / scales[part] : 0);
    });
  }

  // Calls store(chunk, codes) for each chunk, and sets `sums`.
  template <class F>
  JQ_INLINE void Round(F store) {
    Ints totals[Parts] = {};
    for (int64_t c = 0; c < chunks_; ++c) {
      Ints codes[kChunkVectors];
      Unroll<kChunkVectors>([&](auto i) JQ_LAMBDA {
        codes[i] = Codes(i / kPartVectors, c * kChunk + i * kLanes);
        totals[i / kPartVectors] = Add(totals[i / kPartVectors], codes[i]);
      });
      store(c, codes);
    }
    Unroll<Parts>([&](auto part) JQ_LAMBDA { sums[part] = SumOfLanes(totals[part]); });
  }

  // Whether the part needs a second byte, by the rule of `SecondByte` in kernels/interface.py.
  JQ_INLINE bool NeedsSecondByte(int part, int64_t most_swamped) const {
    // The sign of a difference is a comparison. Zeros are below the limit too.
    const Ints minus_limit = Add(Xor(largest_[part], SplatInt(-1)), SplatInt(1 + kSwampedBits));
    Ints below = {}, zeros = {};
    ForEachVector(part, [&](int64_t at) JQ_LAMBDA {
      below = Add(below, ShiftRight(Add(Sizes(at), minus_limit), 31));
      zeros = Add(zeros, ShiftRight(Add(Sizes(at), SplatInt(-1)), 31));
    });
    const int64_t counts = SumOfLanes(Add(below, ShiftLeft(zeros, 16)));
    const int64_t zero_count = counts >> 16, swamped = (counts & 0xffff) - zero_count;
    const int64_t non_zero = chunks_ * kChunk / Parts - zero_count;
    return 16 * swamped > most_swamped * non_zero && std::isnormal(scales[part]);
  }

  // Writes the rounding errors of the part's values, at the places that they have in x.
  JQ_INLINE void WriteRemainders(int part, float* out) const {
    ForEachVector(part, [&](int64_t at) JQ_LAMBDA {
      Store(out + at, MulAdd(ToFloats(Codes(part, at)), Splat(-scales[part]), Load(x_ + at)));
    });
  }

  float scales[Parts];
  uint32_t sums[Parts];  // Of the codes. One may wrap if its scale is NaN.

 private:
  static constexpr int kPartVectors = kChunkVectors / Parts;
  static constexpr float kTieBreak = 1 + 0x1p-18f;  // _TIE_BREAK in activations.py
  static constexpr int32_t kSwampedBits = 6 << 23;  // Divides a float by _SWAMPING_RATIO.

  template <class F>
  JQ_INLINE void ForEachVector(int part, F use) const {
    for (int64_t c = 0; c < chunks_; ++c) {
      Unroll<kPartVectors>([&](auto i)
                               JQ_LAMBDA { use(c * kChunk + (part * kPartVectors + i) * kLanes); });
    }
  }

  JQ_INLINE Ints Sizes(int64_t at) const { return MagnitudeBits(Load(x_ + at)); }

  JQ_INLINE Ints Codes(int part, int64_t at) const {
    return RoundToInts(Mul(Load(x_ + at), inverses_[part]));
  }

  const float* const x_;
  const int64_t chunks_;
  Ints largest_[Parts];
  Floats inverses_[Parts];
};

}  // namespace jaxquant::JQ_ISA
