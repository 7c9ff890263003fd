// Reads the codes of integer elements. jaxquant/formats/packing.py describes the layouts.
#pragma once

namespace jaxquant::JQ_ISA {

// `ForEachFloat`, for codes whose quads hold their values.
template <class Codes, class Stride, class F>
JQ_INLINE void ForEachLevelAsFloat(const Codes& codes, const uint8_t* chunk, Stride stride,
                                   F&& use) {
  codes.ForEachQuad(chunk, stride, [&](auto quad, Ints levels) JQ_LAMBDA {
    Unroll<4>([&](auto byte) JQ_LAMBDA {
      use(Codes::Position(quad, byte),
          ToFloats(ShuffleLaneBytes<decltype(byte)::value, -1, -1, -1>(levels)));
    });
  });
}

// Lane i of planes[b] is word b of the chunk that belongs to that lane.
template <int Bits, class Stride>
JQ_INLINE void LoadPlanes(const uint8_t* chunk, Stride stride, Ints (&planes)[Bits]) {
  Ints words[4];
  LoadTransposed(chunk, stride, words);
  Unroll<std::min(4, Bits)>([&](auto i) JQ_LAMBDA { planes[i] = words[i]; });
  if constexpr (Bits > 4) {  // These are the chunk's last four words.
    LoadTransposed(chunk + 4 * (Bits - 4), stride, words);
    Unroll<Bits - 4>([&](auto i) JQ_LAMBDA { planes[4 + i] = words[8 - Bits + i]; });
  }
}

// The same for one chunk, in every lane.
template <int Bits>
JQ_INLINE void SplatPlanes(const uint8_t* chunk, Ints (&planes)[Bits]) {
  Unroll<Bits>([&](auto i) JQ_LAMBDA { planes[i] = SplatInt(Unaligned<int32_t>(chunk + 4 * i)); });
}

// Byte i of the planes is a matrix of 8 x 8 bits, whose transpose holds eight numbers. Byte b of
// quad q is then that of weight 8 * b + q.
template <int Bits, class F>
JQ_INLINE void ForEachQuadOfPlanes(const Ints (&planes)[Bits], F&& use) {
  Ints rows[8] = {};
  Unroll<Bits>([&](auto i) JQ_LAMBDA { rows[i] = planes[i]; });
  Unroll<3>([&](auto stage) JQ_LAMBDA {
    constexpr int kApart = 1 << decltype(stage)::value;
    constexpr int kFilled = CeilDiv(Bits, kApart) * kApart;  // The later rows are still zero.
    Unroll<kFilled>([&](auto i) JQ_LAMBDA {
      constexpr int kRow = decltype(i)::value;
      if constexpr (kRow & kApart) {
        TradeFields<kApart>(rows[kRow - kApart], rows[kRow]);
      } else if constexpr (kRow + kApart >= kFilled) {
        rows[kRow + kApart] = And(ShiftRight(rows[kRow], kApart), LowFields<kApart>());
        rows[kRow] = And(rows[kRow], LowFields<kApart>());
      }
    });
  });
  Unroll<8>([&](auto quad) JQ_LAMBDA { use(quad, rows[quad]); });
}

// In each lane, the number whose bits are at that lane's place in the planes.
template <int Bits>
JQ_INLINE Ints BitsAt(const Ints (&planes)[Bits], Ints places) {
  Ints number = {};
  Unroll<Bits>([&](auto i) JQ_LAMBDA {
    number = Or(Add(number, number), And(ShiftRight(planes[Bits - 1 - i], places), SplatInt(1)));
  });
  return number;
}

template <class Codes, int Bits>
struct IntegerCodes : CodesDefaults {
  static constexpr int kChunkBytes = kChunk * Bits / 8;
  static constexpr int kLargest = (1 << Bits) - 1;
  static constexpr float kFloatZero = 1 << (Bits - 1);
  static constexpr float kIntegerZero = kFloatZero;
  static constexpr bool kHasBias = true;

  template <class Stride, class F>
  JQ_INLINE void ForEachFloat(const uint8_t* chunk, Stride stride, F&& use) const {
    ForEachLevelAsFloat(static_cast<const Codes&>(*this), chunk, stride, use);
  }
};

struct Int4Codes : IntegerCodes<Int4Codes, 4> {
  static constexpr int kGemvRows = kMostGemvRows;
  static constexpr int kSecondHalfByte = 1;

  explicit Int4Codes(const Weights&) {}

  static constexpr int Position(int quad, int byte) {
    return quad / 2 * 2 + quad % 2 * 8 + byte % 2 * 16 + byte / 2;
  }

  template <class F>
  static JQ_INLINE void SplitNibbles(const Ints (&words)[4], F&& use) {
    Unroll<8>([&](auto quad) JQ_LAMBDA {
      const Ints word = words[quad / 2];
      use(quad, And(quad % 2 ? ShiftRight(word, 4) : word, SplatByte(15)));
    });
  }

  template <class Stride, class F>
  static JQ_INLINE void ForEachQuad(const uint8_t* chunk, Stride stride, F&& use) {
    Ints words[4];
    LoadTransposed(chunk, stride, words);
    SplitNibbles(words, use);
  }

  // The levels from position `first` on, each in the low four bits of its lane.
  static JQ_INLINE Ints Nibbles(const uint8_t* chunk, int first) {
    const Ints index = ByLane([](int i) { return 0x80800100 + i % 8 * 0x0202; });
    const Ints shifts = Add(ByLane([](int i) { return i / 8 * 4; }), SplatInt(first / 2));
    return ShiftRight(LookUpBytes(RepeatBlock(chunk), index), shifts);
  }

  JQ_INLINE void AlongDepth(const uint8_t* chunk, int first, Floats (&values)[2]) const {
    Unroll<2>([&](auto i) JQ_LAMBDA {
      const Ints levels = And(Nibbles(chunk, first + i * kLanes), SplatInt(15));
      values[i] = Sub(ToFloats(levels), Splat(kFloatZero));
    });
  }
};

struct Int8Codes : IntegerCodes<Int8Codes, 8> {
  static constexpr int kGemvRows = kMostGemvRows;
  static constexpr int kSecondHalfByte = 0;

  explicit Int8Codes(const Weights&) {}

  static constexpr int Position(int quad, int byte) { return 4 * quad + byte; }

  template <class Stride, class F>
  static JQ_INLINE void ForEachQuad(const uint8_t* chunk, Stride stride, F&& use) {
    ForEachWord(chunk, stride,
                [&](auto quad, Ints word) JQ_LAMBDA { use(quad, Xor(word, SplatByte(128))); });
  }

  JQ_INLINE void AlongDepth(const uint8_t* chunk, int first, Floats (&values)[2]) const {
    Unroll<2>([&](auto i)
                  JQ_LAMBDA { values[i] = ToFloats(LoadInt8(chunk + first + i * kLanes)); });
  }
};

// The other widths, which have one word for each bit of the levels.
template <int Bits>
struct PlaneCodes : IntegerCodes<PlaneCodes<Bits>, Bits> {
  static constexpr int kSecondHalfByte = 2;

  explicit PlaneCodes(const Weights&) {}

  static constexpr int Position(int quad, int byte) { return 8 * byte + quad; }

  template <class Stride, class F>
  static JQ_INLINE void ForEachQuad(const uint8_t* chunk, Stride stride, F&& use) {
    Ints planes[Bits];
    LoadPlanes(chunk, stride, planes);
    ForEachQuadOfPlanes(planes, use);
  }

  JQ_INLINE void AlongDepth(const uint8_t* chunk, int first, Floats (&values)[2]) const {
    Ints planes[Bits];
    SplatPlanes(chunk, planes);
    Unroll<2>([&](auto half) JQ_LAMBDA {
      const Ints places = Add(ByLane([](int i) { return i; }), SplatInt(first + half * kLanes));
      values[half] = Sub(ToFloats(BitsAt(planes, places)), Splat(PlaneCodes::kFloatZero));
    });
  }
};

}  // namespace jaxquant::JQ_ISA
