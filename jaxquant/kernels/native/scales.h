// Decodes the scales of every format into one form: weight = level * scale + bias.
#pragma once

namespace jaxquant::JQ_ISA {

// The eight values from `index` on, as floats.
JQ_INLINE __m256 LoadEight(Values v, int64_t index) {
  const auto* halves = static_cast<const uint16_t*>(v.data);
  switch (v.type) {
    case Type::kByte:
      return _mm256_cvtepi32_ps(LoadBytesAsInts(static_cast<const uint8_t*>(v.data) + index));
    case Type::kBFloat16:
      return _mm256_castsi256_ps(
          _mm256_slli_epi32(_mm256_cvtepu16_epi32(Load128(halves + index)), 16));
    case Type::kFloat16:
      return _mm256_cvtph_ps(Load128(halves + index));
    default:
      return _mm256_loadu_ps(static_cast<const float*>(v.data) + index);
  }
}

JQ_INLINE float LoadOne(Values v, int64_t index) {
  const auto* halves = static_cast<const uint16_t*>(v.data);
  switch (v.type) {
    case Type::kByte:
      return static_cast<const uint8_t*>(v.data)[index];
    case Type::kBFloat16:
      return _mm_cvtss_f32(_mm_castsi128_ps(_mm_cvtsi32_si128(uint32_t{halves[index]} << 16)));
    case Type::kFloat16:
      return _cvtsh_ss(halves[index]);
    default:
      return static_cast<const float*>(v.data)[index];
  }
}

JQ_INLINE void LoadRange(Values v, int64_t first, int64_t count, float* out) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) _mm256_storeu_ps(out + i, LoadEight(v, first + i));
  for (; i < count; ++i) out[i] = LoadOne(v, first + i);
}

// The scales of one matrix of the stack, addressed by channel * groups + group.
class Scales {
 public:
  // A code stands for (level - zero) * w.unit times its scale, unless the format has offsets.
  Scales(const Weights& w, int64_t matrix, float zero)
      : w_(w),
        matrix_(matrix),
        count_(w.per_tensor ? 1 : w.channels * w.groups),
        zero_(zero),
        unit_(w.unit) {}

  void Decode(int64_t first, int64_t count, float* __restrict scale, float* __restrict bias) const {
    Read(w_.scales, first, count, scale);
    if (has_offsets()) Read(w_.offsets, first, count, bias);
    for (int64_t i = 0; i < count; ++i) {
      scale[i] *= unit_;
      bias[i] = w_.offsets.type == Type::kByte ? -bias[i] * scale[i]
                : has_offsets()                ? bias[i]
                                               : -zero_ * scale[i];
    }
  }

  // Writes [groups][scale or bias][kLanes] for the eight channels from `channel` on, with zeros
  // for those past the last. `staging` holds StagingSize() floats.
  void DecodePanel(int64_t channel, float* staging, float* out) const {
    const int64_t groups = w_.groups, stride = groups * sizeof(float);
    const float* scales = Stage(w_.scales, channel, staging);
    const float* offsets =
        has_offsets() ? Stage(w_.offsets, channel, staging + StagingSize() / 2) : nullptr;
    const bool zero_points = w_.offsets.type == Type::kByte;
    const __m256 unit = _mm256_set1_ps(unit_), zero = _mm256_set1_ps(zero_);
    for (int64_t g = 0; g < groups; g += 4, out += 8 * kLanes) {
      __m256i scale_words[4], offset_words[4] = {};
      LoadTransposed(scales + g, stride, scale_words);
      if (offsets) LoadTransposed(offsets + g, stride, offset_words);
      Unroll<4>([&](auto i) JQ_LAMBDA {
        const __m256 scale = _mm256_mul_ps(_mm256_castsi256_ps(scale_words[i]), unit);
        __m256 bias = offsets ? _mm256_castsi256_ps(offset_words[i]) : zero;
        if (zero_points || !offsets) bias = _mm256_fnmadd_ps(bias, scale, _mm256_setzero_ps());
        _mm256_store_ps(out + 2 * i * kLanes, scale);
        _mm256_store_ps(out + (2 * i + 1) * kLanes, bias);
      });
    }
  }

  // The transposition works on four groups at a time, so both buffers have some spare.
  int64_t StagingSize() const { return 2 * (kLanes * w_.groups + 4); }
  int64_t PanelSize() const { return CeilDiv(w_.groups, 4) * 4 * 2 * kLanes; }

 private:
  bool has_offsets() const { return w_.offsets.type != Type::kAbsent; }

  // `values` is the scales or the offsets.
  void Read(const Values& values, int64_t first, int64_t count, float* out) const {
    const int64_t stored = w_.per_tensor ? 1 : count;
    if (w_.per_tensor) first = 0;
    if (&values == &w_.scales && values.type == Type::kByte) {
      DecodeBytes(first, stored, out);
    } else {
      LoadRange(values, matrix_ * count_ + first, stored, out);
    }
    std::fill(out + stored, out + count, out[0]);
  }

  // One panel's values as floats, with at least four more after them. Most need no copy.
  JQ_INLINE const float* Stage(const Values& values, int64_t channel, float* staging) const {
    const int64_t first = channel * w_.groups, whole = kLanes * w_.groups;
    const int64_t size = values.type == Type::kFloat32 ? 4 : values.type == Type::kByte ? 1 : 2;
    for (int64_t ahead = 0; ahead < whole * size; ahead += kCacheLine) {
      Prefetch(values.data, (matrix_ * count_ + first + 2 * whole) * size + ahead);
    }
    if (values.type == Type::kFloat32 && first + whole + 4 <= count_) {
      return static_cast<const float*>(values.data) + matrix_ * count_ + first;
    }
    const int64_t count = std::clamp<int64_t>(w_.channels - channel, 0, kLanes) * w_.groups;
    if (count) Read(values, first, count, staging);
    std::fill(staging + count, staging + whole + 4, 0.0f);
    return staging;
  }

  void DecodeBytes(int64_t first, int64_t count, float* __restrict out) const {
    const uint8_t* codes = static_cast<const uint8_t*>(w_.scales.data) + matrix_ * count_ + first;
    const int64_t first_block = matrix_ * CeilDiv(count_, w_.block);
    const float centre = w_.centre ? w_.centre[matrix_] : 0;
    for (int64_t i = 0, block = first / w_.block; i < count; ++block) {
      const float unit = w_.block_scales.data ? LoadOne(w_.block_scales, first_block + block) : 1;
      const int64_t end = std::min(count, (block + 1) * w_.block - first);
      for (; i < end; ++i) out[i] = __builtin_fmaf(w_.tree[codes[i]], unit, centre);
    }
  }

  const Weights& w_;
  const int64_t matrix_, count_;
  const float zero_, unit_;
};

}  // namespace jaxquant::JQ_ISA
