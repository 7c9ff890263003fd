// What every reader of packed codes has in common.
//
// Most kernels keep one channel in each lane, so that a group's scale is one vector
// and nothing is summed across lanes. For a chunk of such a "panel", a reader has:
//
//   ForEachFloat  calls use(k, values) for each position k.
//   ForEachQuad   calls use(quad, levels) for eight "quads": vectors whose every lane holds the
//                 unsigned levels of four weights, a byte each. Only int8 compute needs it.
//   Position      says which weight a byte of a quad is. It is in the second half of the chunk if
//                 the byte's number has the bit kSecondHalfByte, or with none, if quad > 3.
//   AlongDepth    gives two vectors of one channel's values, from position `first` of a chunk on.
//                 They are less kFloatZero, so that no bias passes the range of a finite weight.
#pragma once

namespace jaxquant::JQ_ISA {

constexpr int kMostGemvRows = 3;

struct CodesDefaults {
  static constexpr int kParts = 1;  // The groups in a chunk.
  // With more rows it pays to decode only once. Each count also takes time to compile.
  static constexpr int kGemvRows = 1;
  static constexpr bool kHasBias = false;
  static constexpr bool kIsFasterAlongDepth = false;
  static constexpr bool kNeedsChunkBefore = false;  // See trellis_codes.h.
  static constexpr float kFloatZero = 0;
  static constexpr float kUnit = 1;
};

// For 8-bit codes: calls use(j, word) with bytes 4 * j to 4 * j + 3 of each channel.
template <class Stride, class F>
JQ_INLINE void ForEachWord(const uint8_t* chunk, Stride stride, F&& use) {
  Unroll<2>([&](auto half) JQ_LAMBDA {
    Ints words[4];
    LoadTransposed(chunk + 16 * half, stride, words);
    Unroll<4>([&](auto j) JQ_LAMBDA { use(4 * half + j, words[j]); });
  });
}

// For groups of 16. The first four quads hold the first half of the chunk.
template <class Codes>
struct HalfChunkGroups : Codes {
  static constexpr int kParts = 2;
  static constexpr int kGemvRows = 1;

  explicit HalfChunkGroups(const Weights& w) : Codes(w) {}

  static constexpr int Position(int quad, int byte) {
    constexpr int kBit = Codes::kSecondHalfByte;
    if (!kBit) return Codes::Position(quad, byte);
    return Codes::Position(quad % 4 * 2 + (byte & kBit ? 1 : 0), (byte & ~kBit) | quad / 4 * kBit);
  }

  template <class Stride, class F>
  JQ_INLINE void ForEachQuad(const uint8_t* chunk, Stride stride, F&& use) const {
    if constexpr (Codes::kSecondHalfByte) {
      Ints held = {};
      Codes::ForEachQuad(chunk, stride, [&](int quad, Ints levels) JQ_LAMBDA {
        if (quad % 2 == 0) return void(held = levels);
        TradeFields<8 * Codes::kSecondHalfByte>(held, levels);
        use(quad / 2, held);
        use(4 + quad / 2, levels);
      });
    } else {
      Codes::ForEachQuad(chunk, stride, use);
    }
  }
};

// Reading along the depth is the same for any groups, so its loops need be compiled only once.
template <class Codes>
JQ_INLINE const Codes& WithAnyGroups(const Codes& codes) {
  return codes;
}

template <class Codes>
JQ_INLINE const Codes& WithAnyGroups(const HalfChunkGroups<Codes>& codes) {
  return codes;
}

// The rows of codes of one matrix, a panel at a time.
class Panels {
 public:
  Panels(const Weights& w, int64_t matrix)
      : w_(w), codes_(w.rows(matrix)), in_place_((w.channels - (w.bits < 4)) / kLanes * kLanes) {}

  // A panel that passes the last channel is served from a padded copy. So is the last panel of
  // chunks that are shorter than the 16 bytes that are read at once.
  const uint8_t* At(int64_t channel) {
    const int64_t bytes = w_.stride();
    if (channel < in_place_) return codes_ + channel * bytes;
    if (padded_.empty() && in_place_ < w_.channels) {
      padded_.assign(codes_ + in_place_ * bytes,
                     codes_ + (w_.channels - 1) * bytes + w_.row_bytes());
    }
    padded_.resize((kLanes + 1) * bytes);
    return padded_.data();
  }

 private:
  const Weights& w_;
  const uint8_t* codes_;
  const int64_t in_place_;  // Channels.
  std::vector<uint8_t> padded_;
};

}  // namespace jaxquant::JQ_ISA
