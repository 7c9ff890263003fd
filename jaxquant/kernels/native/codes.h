// Reads packed codes. The layout is described in jaxquant/formats/packing.py.
//
// The kernels keep one channel in each of the eight lanes, so that a group's scale is one vector
// and nothing is summed across lanes. A chunk of eight channels is read as eight "quads": vectors
// whose every lane holds the levels of four weights, a byte each.
#pragma once

namespace jaxquant::JQ_ISA {

// What the two kinds of integer code share.
template <class Codes, int Bits>
struct IntegerCodes {
  static constexpr int kChunkBytes = kChunk * Bits / 8;
  static constexpr float kFloatZero = 1 << (Bits - 1);
  static constexpr float kIntegerZero = kFloatZero;

  // Calls use(k, levels) for each position k of the chunk.
  template <class F>
  JQ_INLINE void ForEachFloat(const uint8_t* chunk, int64_t stride, F&& use) const {
    Codes::ForEachQuad(chunk, stride, [&](auto quad, __m256i levels) JQ_LAMBDA {
      Unroll<4>([&](auto byte) JQ_LAMBDA {
        use(Codes::Position(quad, byte),
            _mm256_cvtepi32_ps(ShuffleLaneBytes<decltype(byte)::value, -1, -1, -1>(levels)));
      });
    });
  }
};

struct Int4Codes : IntegerCodes<Int4Codes, 4> {
  explicit Int4Codes(const Weights&) {}

  static constexpr int Position(int quad, int byte) {
    return quad / 2 * 2 + quad % 2 * 8 + byte % 2 * 16 + byte / 2;
  }

  template <class F>
  static JQ_INLINE void SplitNibbles(const __m256i (&words)[4], F&& use) {
    const __m256i mask = _mm256_set1_epi8(15);
    Unroll<8>([&](auto quad) JQ_LAMBDA {
      const __m256i word = words[quad / 2];
      use(quad, _mm256_and_si256(quad % 2 ? _mm256_srli_epi16(word, 4) : word, mask));
    });
  }

  template <class F>
  static JQ_INLINE void ForEachQuad(const uint8_t* chunk, int64_t stride, F&& use) {
    __m256i words[4];
    LoadTransposed(chunk, stride, words);
    SplitNibbles(words, use);
  }

  // Positions 8 * part to 8 * part + 7 of one channel's chunk.
  static JQ_INLINE __m256i Levels(const uint8_t* chunk, int part) {
    const __m256i words = _mm256_cvtepu16_epi32(Load128(chunk));
    return _mm256_and_si256(_mm256_srlv_epi32(words, _mm256_set1_epi32(4 * part)),
                            _mm256_set1_epi32(15));
  }

  JQ_INLINE __m256 AlongDepth(const uint8_t* chunk, int part) const {
    return _mm256_cvtepi32_ps(Levels(chunk, part));
  }
};

struct Int8Codes : IntegerCodes<Int8Codes, 8> {
  explicit Int8Codes(const Weights&) {}

  static constexpr int Position(int quad, int byte) { return 4 * quad + byte; }

  template <class F>
  static JQ_INLINE void ForEachQuad(const uint8_t* chunk, int64_t stride, F&& use) {
    Unroll<2>([&](auto half) JQ_LAMBDA {
      __m256i words[4];
      LoadTransposed(chunk + 16 * half, stride, words);
      Unroll<4>([&](auto j) JQ_LAMBDA {
        use(4 * half + j, _mm256_xor_si256(words[j], _mm256_set1_epi8(-128)));
      });
    });
  }

  // Calls use(k / 2, levels) for each even k, with positions k and k + 1 as 16-bit integers.
  template <class F>
  JQ_INLINE void ForEachPair(const uint8_t* chunk, int64_t stride, F&& use) const {
    ForEachQuad(chunk, stride, [&](auto quad, __m256i levels) JQ_LAMBDA {
      use(2 * quad, ShuffleLaneBytes<0, -1, 1, -1>(levels));
      use(2 * quad + 1, ShuffleLaneBytes<2, -1, 3, -1>(levels));
    });
  }

  JQ_INLINE __m256 AlongDepth(const uint8_t* chunk, int part) const {
    return _mm256_cvtepi32_ps(
        _mm256_xor_si256(LoadBytesAsInts(chunk + kLanes * part), _mm256_set1_epi32(128)));
  }
};

// 4-bit codes that index a table of floats.
class TableCodes {
 public:
  static constexpr int kChunkBytes = 16;
  static constexpr float kFloatZero = 0;
  // For int8 compute the table holds integers, which are raised by 128 to be unsigned.
  static constexpr float kIntegerZero = 128;

  explicit TableCodes(const Weights& w, int zero = kIntegerZero)
      : low_(_mm256_loadu_ps(w.table)), high_(_mm256_loadu_ps(w.table + kLanes)) {
    uint8_t planes[4][16], rounded[16];
    for (int i = 0; i < 16; ++i) {
      for (int b = 0; b < 4; ++b) planes[b][i] = reinterpret_cast<const uint8_t*>(w.table + i)[b];
      rounded[i] = static_cast<uint8_t>(_mm_cvtss_si32(_mm_set_ss(w.table[i])) + zero);
    }
    for (int b = 0; b < 4; ++b) planes_[b] = _mm256_broadcastsi128_si256(Load128(planes[b]));
    rounded_ = _mm256_broadcastsi128_si256(Load128(rounded));
  }

  // Looks up each byte of the floats apart and interleaves them, which is exact, and faster than
  // two cross-lane permutes and a blend.
  template <class F>
  JQ_INLINE void ForEachFloat(const uint8_t* chunk, int64_t stride, F&& use) const {
    __m256i words[4];
    LoadTransposed(chunk, stride, words);
    // Interleaving turns four adjacent bytes into four lanes, so make the channels adjacent.
    const __m256i by_channel = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    Unroll<4>([&](auto j) JQ_LAMBDA { words[j] = _mm256_shuffle_epi8(words[j], by_channel); });
    Int4Codes::SplitNibbles(words, [&](auto quad, __m256i levels) JQ_LAMBDA {
      __m256i b[4];
      Unroll<4>([&](auto i) JQ_LAMBDA { b[i] = _mm256_shuffle_epi8(planes_[i], levels); });
      const auto emit = [&](int byte, __m256i low, __m256i high) JQ_LAMBDA {
        use(Int4Codes::Position(quad, byte), _mm256_castsi256_ps(_mm256_unpacklo_epi16(low, high)));
        use(Int4Codes::Position(quad, byte + 1),
            _mm256_castsi256_ps(_mm256_unpackhi_epi16(low, high)));
      };
      emit(0, _mm256_unpacklo_epi8(b[0], b[1]), _mm256_unpacklo_epi8(b[2], b[3]));
      emit(2, _mm256_unpackhi_epi8(b[0], b[1]), _mm256_unpackhi_epi8(b[2], b[3]));
    });
  }

  // Quads of the rounded table's values.
  template <class F>
  JQ_INLINE void ForEachQuad(const uint8_t* chunk, int64_t stride, F&& use) const {
    Int4Codes::ForEachQuad(chunk, stride, [&](auto quad, __m256i levels) JQ_LAMBDA {
      use(quad, _mm256_shuffle_epi8(rounded_, levels));
    });
  }

  template <class F>
  JQ_INLINE void ForEachPair(const uint8_t* chunk, int64_t stride, F&& use) const {
    ForEachQuad(chunk, stride, [&](auto quad, __m256i values) JQ_LAMBDA {
      use(Int4Codes::Position(quad, 0) / 2, _mm256_and_si256(values, _mm256_set1_epi16(255)));
      use(Int4Codes::Position(quad, 1) / 2, _mm256_srli_epi16(values, 8));
    });
  }

  JQ_INLINE __m256 AlongDepth(const uint8_t* chunk, int part) const {
    const __m256i levels = Int4Codes::Levels(chunk, part);
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(low_, levels),
                            _mm256_permutevar8x32_ps(high_, levels),
                            _mm256_castsi256_ps(_mm256_slli_epi32(levels, 28)));
  }

 private:
  __m256 low_, high_;
  __m256i planes_[4], rounded_;
};

// A table whose integers fit in seven bits, for int8 compute.
struct NarrowTableCodes : TableCodes {
  static constexpr float kIntegerZero = 64;

  explicit NarrowTableCodes(const Weights& w) : TableCodes(w, kIntegerZero) {}

  static bool Fits(const float* table) {
    return std::all_of(table, table + 16, [](float value) { return std::abs(value) < 64; });
  }
};

// The rows of codes of one matrix, eight channels at a time.
class Panels {
 public:
  Panels(const Weights& w, int64_t matrix) : w_(w), codes_(w.rows(matrix)) {}

  // A panel that passes the last channel is served from a padded copy.
  const uint8_t* At(int64_t channel) {
    const int64_t bytes = w_.row_bytes();
    if (channel + kLanes <= w_.channels) return codes_ + channel * bytes;
    if (padded_.empty()) {
      const int64_t whole = w_.channels / kLanes * kLanes;
      padded_.assign(codes_ + whole * bytes, codes_ + w_.channels * bytes);
      padded_.resize(kLanes * bytes);
    }
    return padded_.data();
  }

 private:
  const Weights& w_;
  const uint8_t* codes_;
  std::vector<uint8_t> padded_;
};

}  // namespace jaxquant::JQ_ISA
