// Multiplies blocks that are in the cache: floats, or bfloat16 values on a `Bfloat16Unit`.
#pragma once

namespace jaxquant::JQ_ISA {

// Rounds to bfloat16. Each lane gets that of `low` in its low half, and that of `high` above.
JQ_INLINE Floats RoundToPairs(Floats low, Floats high) {
#if JQ_KNOWS_BFLOAT16
  Ints halves;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(low), "v"(high));
  const Ints order = ByLane([](int lane) { return lane | (kLanes + lane) << 16; });
  return AsFloats(_mm512_permutexvar_epi16(order, halves));
#else
  const auto rounded = [&](Floats v) JQ_LAMBDA {
    const Ints bits = AsInts(v), tie = And(ShiftRight(bits, 16), SplatInt(1));
    const Floats nearest = AsFloats(Add(Add(bits, tie), SplatInt(0x7fff)));
    return AsInts(IfGreater(MagnitudeBits(v), AsInts(Splat(INFINITY)), Splat(NAN), nearest));
  };
  return AsFloats(Or(ShiftRight(rounded(low), 16), And(rounded(high), SplatInt(0xffff0000))));
#endif
}

// Within each two vectors of a line, value i is paired with value kLanes + i. The other operand
// must pair its steps likewise. `out` may be `line`.
JQ_INLINE void RoundLine(const float* line, int64_t count, float* out) {
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    Store(out + i / 2, RoundToPairs(Load(line + i), Load(line + i + kLanes)));
  }
}

struct FloatSteps {
  static JQ_INLINE Floats Add(Floats sum, Floats a, Floats b) { return MulAdd(a, b, sum); }
};

#if JQ_KNOWS_BFLOAT16
struct PairSteps {
  static JQ_INLINE Floats Add(Floats sum, Floats a, Floats b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};
#endif

template <class Steps, int Rows, int Vectors>
JQ_INLINE void MultiplyInRegisters(const BlockProduct& p, int64_t row, int64_t column) {
  const float *a = p.a + row * p.a_stride, *b = p.b + column;
  float* c = p.c + row * p.c_stride + column;
  Floats sums[Rows * Vectors];
  const auto place = [&](int i)
                         JQ_LAMBDA { return c + i / Vectors * p.c_stride + i % Vectors * kLanes; };
  Unroll<Rows * Vectors>([&](auto i) JQ_LAMBDA { sums[i] = p.adds ? Load(place(i)) : Floats{}; });
  int64_t step = 0;
  do {
    Floats right[Vectors];
    Unroll<Vectors>([&](auto v) JQ_LAMBDA { right[v] = Load(b + v * kLanes); });
    Unroll<Rows>([&](auto r) JQ_LAMBDA {
      const Floats left = Splat(a[r * p.a_stride + step]);
      Unroll<Vectors>([&](auto v) JQ_LAMBDA {
        sums[r * Vectors + v] = Steps::Add(sums[r * Vectors + v], left, right[v]);
      });
    });
    b += p.b_stride;
  } while (++step < p.steps);
  Unroll<Rows * Vectors>([&](auto i) JQ_LAMBDA { Store(place(i), sums[i]); });
}

template <class Steps>
void MultiplyInVectors(const BlockProduct& given) {
  const BlockProduct p = given;  // A copy, which the stores cannot change.
  int64_t column = 0;
  for (; kLanes == 16 && column + 4 * kLanes <= p.n; column += 4 * kLanes) {
    for (int64_t row = 0; row < p.m; row += 4) MultiplyInRegisters<Steps, 4, 4>(p, row, column);
  }
  for (; column < p.n; column += 2 * kLanes) {
    int64_t row = 0;
    if constexpr (kLanes == 16) {
      for (; row < p.m; row += 8) MultiplyInRegisters<Steps, 8, 2>(p, row, column);
    } else {
      for (; row + 12 <= p.m; row += 12) {
        for (int half : {0, 6}) MultiplyInRegisters<Steps, 6, 2>(p, row + half, column);
      }
      for (; row < p.m; row += 4) MultiplyInRegisters<Steps, 4, 2>(p, row, column);
    }
  }
}

// Make one in each task.
class BlockMultiplier {
 public:
  explicit BlockMultiplier(Bfloat16Unit unit) : unit_(unit) {
#if JQ_KNOWS_BFLOAT16
    if (unit_ == Bfloat16Unit::kTiles) Tiles::Start();
#endif
  }

  ~BlockMultiplier() {
#if JQ_KNOWS_BFLOAT16
    if (unit_ == Bfloat16Unit::kTiles) Tiles::Finish();
#endif
  }

  BlockMultiplier(BlockMultiplier&&) = delete;

  bool takes_pairs() const { return unit_ != Bfloat16Unit::kNone; }

  void operator()(const BlockProduct& p) const {
#if JQ_KNOWS_BFLOAT16
    if (unit_ == Bfloat16Unit::kTiles) return MultiplyInTiles<Tiles>(p);
    if (unit_ == Bfloat16Unit::kDots) return MultiplyInVectors<PairSteps>(p);
#endif
    takes_pairs() ? MultiplyInTiles<StandInTiles>(p) : MultiplyInVectors<FloatSteps>(p);
  }

 private:
  const Bfloat16Unit unit_;
};

// Its sizes reach every shape of tile, and its sums are exact in float32.
inline bool MultipliesExactly(Bfloat16Unit unit) {
  constexpr int kRows = 48, kColumns = 96, kSteps = 32;
  const auto value = [](int i, int half) { return (i * (7 + 6 * half) + i / 17) % 31 - 15; };
  const auto pairs = [&](int count) {
    std::vector<float> words(count);
    for (int i = 0; i < count; ++i) {
      const float halves[] = {float(value(i, 0)), float(value(i, 1))};
      words[i] = FloatOfBits(Unaligned<uint32_t>(halves) >> 16 | Unaligned<uint32_t>(halves + 1));
    }
    return words;
  };
  const std::vector<float> a = pairs(kRows * kSteps), b = pairs(kSteps * kColumns);
  std::vector<float> c(kRows * kColumns, NAN);
  const BlockMultiplier multiply(unit);
  for (bool adds : {false, true}) {
    multiply(
        {a.data(), b.data(), c.data(), kSteps, kColumns, kColumns, kRows, kColumns, kSteps, adds});
  }
  for (int at = 0; at < kRows * kColumns; ++at) {
    int sum = 0;
    for (int k = 0; k < 2 * kSteps; ++k) {
      sum += value(at / kColumns * kSteps + k / 2, k % 2) *
             value(k / 2 * kColumns + at % kColumns, k % 2);
    }
    if (c[at] != 2 * sum) return false;
  }
  return true;
}

}  // namespace jaxquant::JQ_ISA
