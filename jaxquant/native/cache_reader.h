// Reads the keys or the values of one head, in floats or packed, a block of keys at a time.
#pragma once

namespace jaxquant::JQ_ISA {

// Writes `count` floats, and then zeros up to `padded`.
inline void ReadFloats(Values v, int64_t first, int64_t stride, int64_t count, int64_t padded,
                       float* out) {
  if (stride == 1) {
    LoadRange(v, first, count, out);
  } else if (stride == 0) {
    std::fill_n(out, count, LoadOne(v, first));
  } else {
    for (int64_t i = 0; i < count; ++i) out[i] = LoadOne(v, first + i * stride);
  }
  std::fill(out + count, out + padded, 0.0f);
}

// A block is a matrix of "lines", which run along the depth or along the keys as they do in memory.
// Each kind of them has `Load`, which gives two vectors of a line.
struct FloatLines {
  const float* data;
  int64_t stride;
  int64_t ahead;  // In bytes, from a value to the one that is worth fetching when it is read.

  JQ_INLINE void Load(int64_t line, int64_t column, Floats (&v)[2]) const {
    const float* p = data + line * stride + column;
    PrefetchToL2<2 * sizeof(Floats)>(p, ahead);
    Unroll<2>([&](auto half) JQ_LAMBDA { v[half] = JQ_ISA::Load(p + half * kLanes); });
  }
};

// Packed lines, without their scales.
template <class Codes>
struct CodeLines {
  Codes codes;
  const uint8_t* rows;
  int64_t stride;

  JQ_INLINE void Load(int64_t line, int64_t column, Floats (&v)[2]) const {
    constexpr int64_t kLinesAhead = 128;
    const uint64_t at = column;  // It divides faster.
    const uint8_t* chunk = rows + line * stride + at / kChunk * Codes::kChunkBytes;
    Prefetch</*Locality=*/2>(chunk, kLinesAhead * stride);
    codes.AlongDepth(chunk, at % kChunk, v);
  }
};

// Some of a block's depth, in which each line is to be multiplied by its gain, if there are any.
struct Columns {
  int64_t first, count;
  const float* gains;
};

template <class F>
JQ_INLINE void WithCodes(const Weights& w, F use) {
  if (w.table) return use(TableCodes<128>(w));
  if (w.exponent_bits == 4) return use(Float8Codes<4>(w));
  if (w.exponent_bits == 5) return use(Float8Codes<5>(w));
  if (w.bits == 8) return use(Int8Codes(w));
  if (w.bits == 4) return use(Int4Codes(w));
  WithConstant<7>(w.bits, [&](auto bits) JQ_LAMBDA {
    constexpr int kBits = decltype(bits)::value;
    if constexpr (kBits != 1 && kBits != 4) use(PlaneCodes<kBits>(w));
  });
}

class CacheReader {
 public:
  // A block has at most `most_keys`, which kChunk divides.
  CacheReader(const Attention& a, const Cache& cache, int64_t head, int64_t most_keys)
      : depth(RoundUp(cache.depth, kChunk)),
        runs_along_keys(!cache.packed && cache.floats.key_stride == 1 &&
                        cache.floats.depth_stride != 1),
        cache_(cache),
        place_(cache.first_matrix + a.Place(cache.floats, head * a.rows)),
        group_count_(cache.packed ? most_keys * cache.packed->groups : 0),
        scales_(2 * group_count_),
        floats_(most_keys * depth),
        biases_(scales_.data() + group_count_) {
    if (!cache.packed) return;
    const Weights& w = *cache.packed;
    for (int64_t v = 0; v < depth / kLanes; ++v) {
      group_of_[v] = std::min(v * kLanes / w.group, w.groups - 1);
    }
    WithCodes(w, [&](auto codes) JQ_LAMBDA { levels_ = {codes.kFloatZero, 0, codes.kUnit}; });
  }

  // The keys from `first` on. They and the depth are padded with zeros to multiples of kChunk.
  FloatLines InFloats(int64_t first, int64_t count) {
    if (cache_.packed) return Decoded(first, count);
    const Strided& s = cache_.floats;
    const int64_t start = place_ + first * s.key_stride, padded = RoundUp(count, kChunk);
    const int64_t stride = runs_along_keys ? s.depth_stride : s.key_stride;
    const int64_t step = runs_along_keys ? s.key_stride : s.depth_stride;
    if (s.values.type == Type::kFloat32 && step == 1 && count == padded && depth == cache_.depth) {
      const int64_t ahead = runs_along_keys ? count : 32 * stride;
      return {static_cast<const float*>(s.values.data) + start, stride, 4 * ahead};
    }
    const int64_t lines = runs_along_keys ? cache_.depth : count;
    const int64_t length = runs_along_keys ? count : cache_.depth, width = RoundUp(length, kChunk);
    const int64_t size = SizeOf(s.values.type);
    for (int64_t i = 0; i < lines; ++i) {
      const int64_t line = start + i * stride, later = (line + count * s.key_stride) * size;
      for (int64_t at = 0; at < length * size; at += kCacheLine) {
        Prefetch</*Locality=*/2>(s.values.data, later + at);
      }
      ReadFloats(s.values, line, step, length, width, floats_.data() + i * width);
    }
    std::fill(floats_.data() + lines * width, floats_.data() + padded * depth, 0.0f);
    return {floats_.data(), width, 0};
  }

  // Calls use(lines, columns) until it has covered the depth. The commonest codes are decoded in
  // registers as `use` loads them, a group at a time.
  template <class F>
  JQ_INLINE void WithLines(int64_t first, int64_t count, F use) {
    const Weights* w = cache_.packed ? &*cache_.packed : nullptr;
    const bool is_plain = w && !w->table && !w->exponent_bits && !w->has_offsets() &&
                          (w->bits == 8 || w->bits == 4) && w->parts() == 1;
    if (!is_plain || count % kChunk) return use(InFloats(first, count), Columns{0, depth, nullptr});
    DecodeScales(first, count);
    const int64_t group = w->group_chunks() * kChunk;
    for (int64_t g = 0; g < w->groups; ++g) {
      Columns columns{g * group, std::min(group, depth - g * group), scales_.data()};
      if (w->groups > 1) {
        for (int64_t i = 0; i < count; ++i) floats_.data()[i] = scales_.data()[i * w->groups + g];
        columns.gains = floats_.data();
      }
      const uint8_t* rows = Codes(first) + g * w->group_chunks() * w->chunk_bytes();
      w->bits == 8 ? use(CodeLines<Int8Codes>{Int8Codes(*w), rows, w->stride()}, columns)
                   : use(CodeLines<Int4Codes>{Int4Codes(*w), rows, w->stride()}, columns);
    }
  }

  // The largest magnitude in a block. It is NaN if any value is.
  float Largest(const FloatLines& block, int64_t count) const {
    const int64_t lines = runs_along_keys ? depth : count;
    const int64_t length = runs_along_keys ? RoundUp(count, kChunk) : depth;
    Ints largest = {};
    for (int64_t i = 0; i < lines; ++i) {
      for (int64_t j = 0; j < length; j += 2 * kLanes) {
        Floats v[2];
        block.Load(i, j, v);
        largest = Max(largest, Max(MagnitudeBits(v[0]), MagnitudeBits(v[1])));
      }
    }
    return LargestMagnitude(largest);
  }

  bool IsFinite(int64_t first, int64_t count) {
    if (!cache_.packed || cache_.packed->exponent_bits) {
      return std::isfinite(Largest(InFloats(first, count), count));
    }
    // The codes are all finite, and none is larger than 256.
    DecodeScales(first, count);
    bool is_finite = true;
    for (int64_t i = 0; i < count * cache_.packed->groups; ++i) {
      is_finite &= 256 * std::abs(scales_.data()[i]) + std::abs(biases_[i]) <= FLT_MAX;
    }
    return is_finite;
  }

  const int64_t depth;  // With its padding.
  const bool runs_along_keys;

 private:
  const uint8_t* Codes(int64_t key) const {
    return cache_.packed->rows(place_) + key * cache_.packed->stride();
  }

  // Writes the scales and the biases as [keys][groups].
  void DecodeScales(int64_t first, int64_t count) {
    const Weights& w = *cache_.packed;
    const int64_t key_bytes = w.interleaved * w.groups * SizeOf(w.scales.type);
    const int64_t next =
        w.first_row(place_) * key_bytes / w.interleaved + (first + count) * key_bytes;
    for (int64_t at = 0; at < count * key_bytes; at += kCacheLine) {
      Prefetch</*Locality=*/2>(w.scales.data, next + at);
    }
    const Scales stored(w, place_, levels_);
    stored.Decode(first * w.groups, count * w.groups, levels_.zero, scales_.data(), biases_);
  }

  FloatLines Decoded(int64_t first, int64_t count) {
    DecodeScales(first, count);
    float* const out = floats_.data();
    const float *const scales = scales_.data(), *const biases = biases_;
    const int64_t width = depth, groups = cache_.packed->groups;
    WithCodes(*cache_.packed, [&](auto codes) JQ_LAMBDA {
      const CodeLines<decltype(codes)> lines{codes, Codes(first), cache_.packed->stride()};
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t j = 0; j < width; j += 2 * kLanes) {
          Floats v[2];
          lines.Load(i, j, v);
          Unroll<2>([&](auto half) JQ_LAMBDA {
            const int64_t group = i * groups + group_of_[j / kLanes + half];
            Store(out + i * width + j + half * kLanes,
                  MulAdd(v[half], Splat(scales[group]), Splat(biases[group])));
          });
        }
      }
    });
    std::fill(out + count * width, out + RoundUp(count, kChunk) * width, 0.0f);
    return {out, width, 0};
  }

  const Cache& cache_;
  const int64_t place_, group_count_;
  Levels levels_{};
  uint8_t group_of_[kMostHeadSize / kLanes] = {};  // For each vector of a line.
  Scratch<float> scales_, floats_;
  float* const biases_;
};

}  // namespace jaxquant::JQ_ISA
