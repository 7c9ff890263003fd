// Reads the codes of trellis elements. jaxquant/formats/trellis.py describes them.
#pragma once

namespace jaxquant::JQ_ISA {

constexpr int64_t kRunChunks = kTrellisRun / kChunk;

// A chunk can be decoded only by the reader that `After` gives for it.
template <class Codes, int Bits>
class TrellisReader : public CodesDefaults {
 public:
  static constexpr int kChunkBytes = kChunk * Bits / 8;
  static constexpr int kLargest = 2 * kTrellisZero - 1;
  static constexpr float kFloatZero = kTrellisZero, kIntegerZero = kTrellisZero;
  static constexpr bool kHasBias = true, kNeedsChunkBefore = true;

  static constexpr int Position(int quad, int byte) { return 8 * byte + quad; }

  template <class Stride>
  static JQ_INLINE Ints LowestPlane(const uint8_t* chunk, Stride stride) {
    Ints words[4];
    LoadTransposed(chunk, stride, words);
    return words[0];
  }

  // `before` has the lowest plane of the chunk before each lane's, or zero where a run starts.
  JQ_INLINE Codes After(Ints before) const {
    Codes codes = static_cast<const Codes&>(*this);
    codes.recent_ = ShiftRight(before, 16);
    return codes;
  }

 protected:
  // The planes of 8 * level + dither.
  JQ_INLINE void Positions(const Ints (&levels)[Bits], Ints (&out)[kDitherBits + Bits]) const {
    Unroll<kDitherBits>([&](auto i) JQ_LAMBDA {
      const Ints m = SplatInt(kDitherMultipliers[i]);
      out[i] = Add(Mul(levels[0], m), HighProducts(recent_, m));
    });
    out[kDitherBits - 1] = Xor(out[kDitherBits - 1], SplatInt(-1));
    Unroll<Bits>([&](auto i) JQ_LAMBDA { out[kDitherBits + i] = levels[i]; });
  }

  // Writes some of the call's table as bytes. kChunk divides the count.
  static void ReadBytes(const float* table, int count, int zero, uint8_t* out) {
    for (int first = 0; first < count; first += kChunk) {
      Ints values[kChunkVectors];
      Unroll<kChunkVectors>([&](auto i) JQ_LAMBDA {
        values[i] = Add(RoundToInts(Load(table + first + i * kLanes)), SplatInt(zero));
      });
      const Ints bytes = NarrowToBytes(values);
      std::memcpy(out + first, &bytes, kChunk);
    }
  }

 private:
  Ints recent_ = {};
};

// Adds a coarse and a fine value, each from a table of 16.
template <int Bits>
class TrellisCodes : public TrellisReader<TrellisCodes<Bits>, Bits> {
 public:
  explicit TrellisCodes(const Weights& w) {
    uint8_t tables[32];
    this->ReadBytes(w.table, 32, 0, tables);
    for (int i = 0; i < 16; ++i) tables[i] += kTrellisZero;
    coarse_ = RepeatBlock(tables), fine_ = RepeatBlock(tables + 16);
  }

  template <class Stride, class F>
  JQ_INLINE void ForEachQuad(const uint8_t* chunk, Stride stride, F&& use) const {
    Ints planes[Bits];
    LoadPlanes(chunk, stride, planes);
    Indices indices = IndicesOf(planes);
    ToNibbles(indices.coarse), ToNibbles(indices.fine);
    Unroll<8>([&](auto i) JQ_LAMBDA {
      constexpr int kWord = decltype(i)::value / 2, kShift = decltype(i)::value % 2 * 4;
      const auto nibbles = [&](Ints word)
                               JQ_LAMBDA { return And(ShiftRight(word, kShift), SplatByte(15)); };
      const Ints levels = LookUp(nibbles(indices.coarse[kWord]), nibbles(indices.fine[kWord]));
      use(kWord + kShift, FlipSevenBits<kWord + kShift>(levels, planes[Bits - 1]));
    });
  }

  template <class Stride, class F>
  JQ_INLINE void ForEachFloat(const uint8_t* chunk, Stride stride, F&& use) const {
    ForEachLevelAsFloat(*this, chunk, stride, use);
  }

  JQ_INLINE void AlongDepth(const uint8_t* chunk, int first, Floats (&values)[2]) const {
    Ints planes[Bits];
    SplatPlanes(chunk, planes);
    const Indices indices = IndicesOf(planes);
    Unroll<2>([&](auto half) JQ_LAMBDA {
      const Ints places = Add(ByLane([](int i) { return i; }), SplatInt(first + half * kLanes));
      const Ints levels = LookUp(BitsAt(indices.coarse, places), BitsAt(indices.fine, places));
      const Ints flipped = FlipSevenBits<0>(levels, ShiftRight(planes[Bits - 1], places));
      values[half] = Sub(ToFloats(And(flipped, SplatInt(127))), Splat(kTrellisZero));
    });
  }

 private:
  struct Indices {
    Ints coarse[4], fine[4];
  };

  JQ_INLINE Indices IndicesOf(const Ints (&planes)[Bits]) const {
    constexpr int kLast = Bits - 2;  // The bits of a magnitude that only the fine table takes.
    Ints position[kDitherBits + Bits];
    this->Positions(planes, position);
    const Ints is_negative = Xor(planes[Bits - 1], SplatInt(-1));
    Indices indices = {};
    Unroll<4>([&](auto i) JQ_LAMBDA { indices.coarse[i] = Xor(position[kLast + i], is_negative); });
    if constexpr (kLast > 0) {
      Unroll<kLast>([&](auto i) JQ_LAMBDA { indices.fine[i] = Xor(position[i], is_negative); });
      const Ints* i = indices.coarse;
      const Ints is_outer = And(And(i[3], i[2]), i[1]);
      indices.fine[kLast] = And(is_outer, i[0]);
      if constexpr (kLast < 3) {
        indices.fine[kLast] = Or(indices.fine[kLast], Xor(is_outer, i[3]));
        indices.fine[kLast + 1] = is_outer;
      }
    }
    return indices;
  }

  // Nibble n of word w then belongs to weight 4 * n + w.
  static JQ_INLINE void ToNibbles(Ints (&planes)[4]) {
    TradeFields<1>(planes[0], planes[1]), TradeFields<1>(planes[2], planes[3]);
    TradeFields<2>(planes[0], planes[2]), TradeFields<2>(planes[1], planes[3]);
  }

  JQ_INLINE Ints LookUp(Ints coarse, Ints fine) const {
    const Ints levels = LookUpBytes(coarse_, coarse);
    return Bits == 2 ? levels : Add(levels, LookUpBytes(fine_, fine));
  }

  Ints coarse_, fine_;
};

#if defined(__x86_64__) && JQ_HAS_DOTS

// For int8 compute on a CPU with `kPermutesBytes`, which can look a position up as it is.
template <int Bits>
class WholeTableTrellisCodes : public TrellisReader<WholeTableTrellisCodes<Bits>, Bits> {
 public:
  explicit WholeTableTrellisCodes(const Weights& w) {
    this->ReadBytes(w.table + 32, kPositions, kTrellisZero, reinterpret_cast<uint8_t*>(table_));
  }

  template <class Stride, class F>
  JQ_INLINE void ForEachQuad(const uint8_t* chunk, Stride stride, F&& use) const {
    Ints planes[Bits], position[kDitherBits + Bits];
    LoadPlanes(chunk, stride, planes);
    this->Positions(planes, position);
    ForEachQuadOfPlanes(position, [&](int quad, Ints index)
                                      JQ_LAMBDA { use(quad, LookUpAnyBytes(table_, index)); });
  }

 private:
  static constexpr int kPositions = 1 << (kDitherBits + Bits);

  Ints table_[CeilDiv(kPositions, sizeof(Ints))] = {};
};

#endif

// The reader for the chunks of a panel that are number `index` in their rows.
template <class Codes>
JQ_INLINE decltype(auto) InPanel(const Codes& codes, const uint8_t* chunk, int64_t stride,
                                 int64_t index) {
  if constexpr (Codes::kNeedsChunkBefore) {
    if (index % kRunChunks == 0) return codes.After(Ints{});
    return codes.After(Codes::LowestPlane(chunk - Codes::kChunkBytes, stride));
  } else {
    return codes;
  }
}

// The same for `AlongDepth` in one channel.
template <class Codes>
JQ_INLINE decltype(auto) InChannel(const Codes& codes, const uint8_t* chunk, int64_t index) {
  if constexpr (Codes::kNeedsChunkBefore) {
    if (index % kRunChunks == 0) return codes.After(Ints{});
    return codes.After(SplatInt(Unaligned<int32_t>(chunk - Codes::kChunkBytes)));
  } else {
    return codes;
  }
}

}  // namespace jaxquant::JQ_ISA
