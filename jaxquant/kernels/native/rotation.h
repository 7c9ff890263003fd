// Brings a row of activations to a rotated weight's coordinates. See jaxquant/formats/rotation.py.
#pragma once

namespace jaxquant::JQ_ISA {

JQ_INLINE __m256 LoadBFloat16(const uint16_t* p) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(Load128(p)), 16));
}

// The three steps of a Hadamard transform that stay within one vector.
JQ_INLINE __m256 MixLanes(__m256 v) {
  v = _mm256_fmadd_ps(v, _mm256_setr_ps(1, -1, 1, -1, 1, -1, 1, -1), _mm256_permute_ps(v, 0xb1));
  v = _mm256_fmadd_ps(v, _mm256_setr_ps(1, 1, -1, -1, 1, 1, -1, -1), _mm256_permute_ps(v, 0x4e));
  return _mm256_fmadd_ps(v, _mm256_setr_ps(1, 1, 1, 1, -1, -1, -1, -1),
                         _mm256_permute2f128_ps(v, v, 1));
}

JQ_INLINE void RotateBlock(const float* x, const uint16_t* scales, float* out) {
  constexpr int kVectors = kRotationBlock / kLanes;
  __m256 v[kVectors];
  Unroll<kVectors>([&](auto i) JQ_LAMBDA {
    const __m256 scale = _mm256_mul_ps(LoadBFloat16(scales + i * kLanes), _mm256_set1_ps(0.125f));
    v[i] = MixLanes(_mm256_mul_ps(_mm256_loadu_ps(x + i * kLanes), scale));
  });
  Unroll<3>([&](auto step) JQ_LAMBDA {
    Unroll<kVectors>([&](auto i) JQ_LAMBDA {
      constexpr int kApart = 1 << decltype(step)::value;
      if constexpr (!(decltype(i)::value & kApart)) {
        const __m256 a = v[i], b = v[i + kApart];
        v[i] = _mm256_add_ps(a, b);
        v[i + kApart] = _mm256_sub_ps(a, b);
      }
    });
  });
  Unroll<kVectors>([&](auto i) JQ_LAMBDA { _mm256_storeu_ps(out + i * kLanes, v[i]); });
}

// For the end of a row. `size` is a power of two.
inline void RotateShortBlock(const float* x, const uint16_t* scales, int64_t size, float* out) {
  const float unit = 1 / std::sqrt(static_cast<float>(size));
  for (int64_t i = 0; i < size; ++i) {
    const uint32_t bits = uint32_t{scales[i]} << 16;
    float scale;
    std::memcpy(&scale, &bits, sizeof(scale));
    out[i] = x[i] * scale * unit;
  }
  for (int64_t apart = 1; apart < size; apart *= 2) {
    for (int64_t i = 0; i < size; ++i) {
      if (i & apart) continue;
      const float a = out[i], b = out[i + apart];
      out[i] = a + b;
      out[i + apart] = a - b;
    }
  }
}

// `out` may be `x`.
inline void Rotate(const float* x, const Weights& w, int64_t matrix, float* out) {
  const uint16_t* scales = w.input_scales + matrix * w.rotated_depth();
  int64_t i = 0;
  for (; i + kRotationBlock <= w.depth; i += kRotationBlock)
    RotateBlock(x + i, scales + i, out + i);
  for (int64_t size = kRotationBlock / 2; i < w.depth; size /= 2) {
    if (i + size > w.depth) continue;
    RotateShortBlock(x + i, scales + i, size, out + i);
    i += size;
  }
}

}  // namespace jaxquant::JQ_ISA
