// Products on AMX's eight tile registers, each of which holds 16 x 16 words.
#pragma once

namespace jaxquant::JQ_ISA {

constexpr int kTileSide = 16;

// c[m][n] = a[m][steps] @ b[steps][n], in which a step is a float, or a pair of bfloat16 values in
// the place of one. 16 divides m, and two vectors divide n. For tiles, 16 divides the steps.
struct BlockProduct {
  const float *a, *b;
  float* c;
  int64_t a_stride, b_stride, c_stride;
  int64_t m, n, steps;
  bool adds;  // To what c holds.
};

#if JQ_KNOWS_BFLOAT16

// GCC 12's intrinsics do not declare the memory that they read, so these are assembly.
struct Tiles {
  // Other code may change the configuration between calls, so each task sets it.
  static void Start() {
    struct alignas(kCacheLine) {
      uint8_t palette = 1, start_row = 0, reserved[14] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } configuration;
    static_assert(sizeof(configuration) == 64);
    std::fill_n(configuration.row_bytes, 8, 4 * kTileSide);
    std::fill_n(configuration.rows, 8, kTileSide);
    asm volatile("ldtilecfg %0" ::"m"(configuration) : "memory");
  }

  // Tiles that are left in use would be saved at every switch of threads.
  static void Finish() { asm volatile("tilerelease" ::: "memory"); }

  template <int T>
  JQ_INLINE void Zero() {
    asm volatile("tilezero %%tmm%c0" ::"i"(T));
  }

  template <int T>
  JQ_INLINE void Load(const float* p, int64_t stride) {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(p), "r"(stride), "i"(T) : "memory");
  }

  template <int T>
  JQ_INLINE void Store(float* p, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(p), "r"(stride), "i"(T) : "memory");
  }

  template <int C, int A, int B>
  JQ_INLINE void AddProduct() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
  }
};

#endif

// The same instructions as loops, so that any CPU can test the code around them.
class StandInTiles {
 public:
  template <int T>
  void Zero() {
    std::memset(tiles_[T], 0, sizeof(tiles_[T]));
  }

  template <int T>
  void Load(const float* p, int64_t stride) {
    Copy(p, stride, tiles_[T], kTileSide);
  }

  template <int T>
  void Store(float* p, int64_t stride) {
    Copy(tiles_[T], kTileSide, p, stride);
  }

  template <int C, int A, int B>
  void AddProduct() {
    AddPairs(tiles_[A], tiles_[B], tiles_[C]);
  }

 private:
  __attribute__((noinline)) static void Copy(const float* in, int64_t in_stride, float* out,
                                             int64_t out_stride) {
    for (int i = 0; i < kTileSide; ++i) {
      std::memcpy(out + i * out_stride, in + i * in_stride, kTileSide * sizeof(float));
    }
  }

  __attribute__((noinline)) static void AddPairs(const float* a, const float* b, float* c) {
    const Ints high = SplatInt(0xffff0000);
    for (int at = 0; at < kTileSide * kTileSide; at += kLanes) {
      Floats sum = JQ_ISA::Load(c + at);
      for (int k = 0; k < kTileSide; ++k) {
        const Ints left = SplatInt(Unaligned<int32_t>(a + at / kTileSide * kTileSide + k));
        const Ints right = LoadInts(b + k * kTileSide + at % kTileSide);
        sum = MulAdd(AsFloats(ShiftLeft(left, 16)), AsFloats(ShiftLeft(right, 16)), sum);
        sum = MulAdd(AsFloats(And(left, high)), AsFloats(And(right, high)), sum);
      }
      JQ_ISA::Store(c + at, sum);
    }
  }

  float tiles_[8][kTileSide * kTileSide];
};

// Tiles 0 to 3 hold sums, 4 and 5 a part of `a`, and 6 and 7 a part of `b`.
template <int Down, int Across, class Unit>
JQ_INLINE void MultiplyTiles(Unit& unit, const BlockProduct& p, int64_t row, int64_t column) {
  const auto for_each_sum = [&](auto use) JQ_LAMBDA {
    Unroll<Down * Across>([&](auto t) JQ_LAMBDA {
      const int64_t down = row + t / Across * kTileSide, across = column + t % Across * kTileSide;
      use(t, p.c + down * p.c_stride + across);
    });
  };
  for_each_sum([&](auto t, const float* sums) JQ_LAMBDA {
    constexpr int kSums = decltype(t)::value;
    p.adds ? unit.template Load<kSums>(sums, p.c_stride) : unit.template Zero<kSums>();
  });
  for (int64_t step = 0; step < p.steps; step += kTileSide) {
    Unroll<Down * Across>([&](auto t) JQ_LAMBDA {
      constexpr int kSums = decltype(t)::value, kDown = kSums / Across, kAcross = kSums % Across;
      const float* a = p.a + (row + kDown * kTileSide) * p.a_stride + step;
      const float* b = p.b + step * p.b_stride + column + kAcross * kTileSide;
      if constexpr (kAcross == 0) unit.template Load<4 + kDown>(a, p.a_stride);
      if constexpr (kDown == 0) unit.template Load<6 + kAcross>(b, p.b_stride);
      unit.template AddProduct<kSums, 4 + kDown, 6 + kAcross>();
    });
  }
  for_each_sum([&](auto t, float* sums)
                   JQ_LAMBDA { unit.template Store<decltype(t)::value>(sums, p.c_stride); });
}

template <class Unit>
void MultiplyInTiles(const BlockProduct& given) {
  constexpr int kAcross = 2 * kLanes / kTileSide;
  const BlockProduct p = given;  // A copy, which the stores cannot change.
  Unit unit;
  for (int64_t column = 0; column < p.n; column += kAcross * kTileSide) {
    int64_t row = 0;
    for (; row + 2 * kTileSide <= p.m; row += 2 * kTileSide) {
      MultiplyTiles<2, kAcross>(unit, p, row, column);
    }
    if (row < p.m) MultiplyTiles<1, kAcross>(unit, p, row, column);
  }
}

}  // namespace jaxquant::JQ_ISA
