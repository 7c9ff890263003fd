// The ways to multiply. Each takes one "step" at a time: a vector of weights for eight
// channels, times four bytes of activations broadcast to every lane.
#pragma once

namespace jaxquant::JQ_ISA {

JQ_INLINE __m256i Broadcast(const int32_t* step) { return _mm256_set1_epi32(*step); }

// Float compute: a step is one weight, already scaled.
struct FloatArithmetic {
  using Sum = __m256;
  static constexpr bool kInteger = false;
  static constexpr bool kNarrowSums = false;
  static constexpr int kChunkSteps = 32;
  static constexpr int kUnrolledSteps = 1;
  static constexpr int kTileRows = 6;
  static constexpr int kLatency = 4;  // Cycles before a sum can take its next step.

  template <class Codes>
  static Scales ScalesFor(const Weights& w, int64_t matrix) {
    return Scales(w, matrix, Codes::kFloatZero);
  }

  template <class Codes, class F>
  static JQ_INLINE void ForEachStep(const Codes& codes, const uint8_t* chunk, int64_t stride,
                                    const float* group, F&& use) {
    const __m256 scale = _mm256_load_ps(group), bias = _mm256_load_ps(group + kLanes);
    codes.ForEachFloat(chunk, stride, [&](int k, __m256 levels) JQ_LAMBDA {
      use(k, _mm256_castps_si256(_mm256_fmadd_ps(levels, scale, bias)));
    });
  }

  static JQ_INLINE __m256 Accumulate(__m256 sum, __m256i w, __m256i x) {
    return _mm256_fmadd_ps(_mm256_castsi256_ps(w), _mm256_castsi256_ps(x), sum);
  }
};

struct IntegerArithmetic {
  using Sum = __m256i;
  static constexpr bool kInteger = true;
  static constexpr bool kNarrowSums = false;

  template <class Codes>
  static Scales ScalesFor(const Weights& w, int64_t matrix) {
    return Scales(w, matrix, Codes::kIntegerZero);
  }
};

// A step is a quad of unsigned weights.
template <class Codes>
struct QuadArithmetic : IntegerArithmetic {
  static constexpr int kChunkSteps = 8;
  static constexpr int kUnrolledSteps = 1;

  template <class F>
  static JQ_INLINE void ForEachStep(const Codes& codes, const uint8_t* chunk, int64_t stride,
                                    const float*, F&& use) {
    codes.ForEachQuad(chunk, stride, use);
  }

  // Stores a chunk of quantized activations in the order of the codes' Position.
  static JQ_INLINE void StoreChunk(const __m256i (&x)[4], int32_t* out) {
    __m256i bytes;
    if constexpr (Codes::kChunkBytes == kChunk) {
      bytes = _mm256_packs_epi16(_mm256_packs_epi32(x[0], x[1]), _mm256_packs_epi32(x[2], x[3]));
      bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    } else {
      bytes = _mm256_packs_epi16(_mm256_packs_epi32(x[0], x[2]), _mm256_packs_epi32(x[1], x[3]));
      const __m128i order = _mm_setr_epi8(0, 4, 1, 5, 8, 12, 9, 13, 2, 6, 3, 7, 10, 14, 11, 15);
      bytes = _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(order));
    }
    _mm256_store_si256(reinterpret_cast<__m256i*>(out), bytes);
  }
};

#if JQ_HAS_VNNI

// One instruction multiplies and sums a quad in 32 bits, whatever the codes.
template <class Codes>
struct Int8Arithmetic : QuadArithmetic<Codes> {
  static constexpr int kTileRows = 6;
  static constexpr int kLatency = 4;

  static JQ_INLINE __m256i Accumulate(__m256i sum, __m256i w, __m256i x) {
    // Given the intrinsic, GCC copies each sum to another register and back.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
  }
};

#else

// int8 compute on 4-bit integers. Sums stay in 16 bits for one chunk, which is at most
// 16 * 15 * 127 a lane.
struct NibbleArithmetic : QuadArithmetic<Int4Codes> {
  static constexpr bool kNarrowSums = true;
  static constexpr int kTileRows = 4;
  static constexpr int kLatency = 1;

  static JQ_INLINE __m256i Accumulate(__m256i sum, __m256i w, __m256i x) {
    sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(w, x));
    KeepInRegister(sum);
    return sum;
  }

  static JQ_INLINE __m256i Widen(__m256i sum) {
    return _mm256_madd_epi16(sum, _mm256_set1_epi16(1));
  }
};

// int8 compute on 7-bit values, the widest for which the byte multiply cannot saturate.
struct NarrowTableArithmetic : QuadArithmetic<NarrowTableCodes> {
  static constexpr int kTileRows = 4;
  static constexpr int kLatency = 1;

  static JQ_INLINE __m256i Accumulate(__m256i sum, __m256i w, __m256i x) {
    sum = _mm256_add_epi32(sum, NibbleArithmetic::Widen(_mm256_maddubs_epi16(w, x)));
    KeepInRegister(sum);
    return sum;
  }
};

// int8 compute on 8-bit values: a step is two weights, widened to 16 bits because the byte
// multiply would saturate.
struct WideArithmetic : IntegerArithmetic {
  static constexpr int kChunkSteps = 16;
  static constexpr int kUnrolledSteps = 8;  // GCC ignores the pragma for this tile.
  static constexpr int kTileRows = 5;
  static constexpr int kLatency = 1;

  template <class Codes, class F>
  static JQ_INLINE void ForEachStep(const Codes& codes, const uint8_t* chunk, int64_t stride,
                                    const float*, F&& use) {
    codes.ForEachPair(chunk, stride, use);
  }

  static JQ_INLINE __m256i Accumulate(__m256i sum, __m256i w, __m256i x) {
    sum = _mm256_add_epi32(sum, _mm256_madd_epi16(w, x));
    KeepInRegister(sum);
    return sum;
  }

  static JQ_INLINE void StoreChunk(const __m256i (&x)[4], int32_t* out) {
    Unroll<2>([&](auto half) JQ_LAMBDA {
      const __m256i words = _mm256_packs_epi32(x[2 * half], x[2 * half + 1]);
      _mm256_store_si256(reinterpret_cast<__m256i*>(out) + half,
                         _mm256_permute4x64_epi64(words, 0xd8));
    });
  }
};

template <class Codes>
using Int8Arithmetic =
    std::conditional_t<std::is_same_v<Codes, Int4Codes>, NibbleArithmetic, WideArithmetic>;

#endif

}  // namespace jaxquant::JQ_ISA
