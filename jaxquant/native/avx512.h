// Vectors of sixteen 32-bit lanes, in AVX-512. avx2.h explains the names.
#pragma once

namespace jaxquant::JQ_ISA {

constexpr int kLanes = 16;

using Floats = __m512;
using Ints = __m512i;

JQ_INLINE Floats Splat(float value) { return _mm512_set1_ps(value); }
JQ_INLINE Floats Load(const float* p) { return _mm512_loadu_ps(p); }
JQ_INLINE void Store(float* p, Floats v) { _mm512_storeu_ps(p, v); }
JQ_INLINE Floats Add(Floats a, Floats b) { return _mm512_add_ps(a, b); }
JQ_INLINE Floats Sub(Floats a, Floats b) { return _mm512_sub_ps(a, b); }
JQ_INLINE Floats Mul(Floats a, Floats b) { return _mm512_mul_ps(a, b); }
JQ_INLINE Floats MulAdd(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
JQ_INLINE Floats Div(Floats a, Floats b) { return _mm512_div_ps(a, b); }
JQ_INLINE Floats Max(Floats a, Floats b) { return _mm512_max_ps(a, b); }

JQ_INLINE Floats IfGreater(Ints a, Ints b, Floats then, Floats otherwise) {
  return _mm512_mask_blend_ps(_mm512_cmpgt_epi32_mask(a, b), otherwise, then);
}

JQ_INLINE Ints SplatInt(int32_t value) { return _mm512_set1_epi32(value); }
JQ_INLINE Ints LoadInts(const void* p) { return _mm512_loadu_si512(p); }
JQ_INLINE int32_t FirstLane(Ints v) { return _mm_cvtsi128_si32(_mm512_castsi512_si128(v)); }
JQ_INLINE Ints Add(Ints a, Ints b) { return _mm512_add_epi32(a, b); }
JQ_INLINE Ints Mul(Ints a, Ints b) { return _mm512_mullo_epi32(a, b); }
JQ_INLINE Ints Max(Ints a, Ints b) { return _mm512_max_epi32(a, b); }
JQ_INLINE Ints And(Ints a, Ints b) { return _mm512_and_si512(a, b); }
JQ_INLINE Ints Or(Ints a, Ints b) { return _mm512_or_si512(a, b); }
JQ_INLINE Ints Xor(Ints a, Ints b) { return _mm512_xor_si512(a, b); }
JQ_INLINE Ints ShiftLeft(Ints v, int bits) { return _mm512_slli_epi32(v, bits); }
JQ_INLINE Ints ShiftRight(Ints v, int bits) { return _mm512_srli_epi32(v, bits); }
JQ_INLINE Ints ShiftRight(Ints v, Ints bits) { return _mm512_srlv_epi32(v, bits); }

// The bits of `a` where the mask has ones, and those of `b` elsewhere. AVX2 has no such
// instruction.
#define JQ_MERGES_BITS 1
JQ_INLINE Ints MergeBits(Ints mask, Ints a, Ints b) {
  return _mm512_ternarylogic_epi32(a, mask, b, 0xe2);
}

JQ_INLINE Ints HighProducts(Ints a, Ints b) { return _mm512_mulhi_epu16(a, b); }

template <int Bit>
JQ_INLINE Ints FlipSevenBits(Ints v, Ints keep) {
  const __mmask64 flips = _mm512_testn_epi8_mask(keep, _mm512_set1_epi8(char(1 << Bit)));
  return _mm512_mask_sub_epi8(v, flips, _mm512_set1_epi8(127), v);
}

JQ_INLINE Floats AsFloats(Ints bits) { return _mm512_castsi512_ps(bits); }
JQ_INLINE Ints AsInts(Floats v) { return _mm512_castps_si512(v); }
JQ_INLINE Floats ToFloats(Ints v) { return _mm512_cvtepi32_ps(v); }
JQ_INLINE Ints RoundToInts(Floats v) { return _mm512_cvtps_epi32(v); }

JQ_INLINE __m128i Load128(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
JQ_INLINE __m256i Load256(const void* p) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(p));
}

JQ_INLINE Ints RepeatBlock(const void* p) { return _mm512_broadcast_i32x4(Load128(p)); }

JQ_INLINE Ints LoadBlocks(const uint8_t* p, int64_t stride) {
  const __m256i low = _mm256_set_m128i(Load128(p + stride), Load128(p));
  const __m256i high = _mm256_set_m128i(Load128(p + 3 * stride), Load128(p + 2 * stride));
  return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

JQ_INLINE Ints LoadHalf(const void* p) { return _mm512_castsi256_si512(Load256(p)); }

JQ_INLINE Ints LoadUint8(const void* p) { return _mm512_cvtepu8_epi32(Load128(p)); }
JQ_INLINE Ints LoadInt8(const void* p) { return _mm512_cvtepi8_epi32(Load128(p)); }
JQ_INLINE Ints LoadUint16(const void* p) { return _mm512_cvtepu16_epi32(Load256(p)); }

JQ_INLINE Floats LoadFirst(const float* p, int count) {
  return _mm512_maskz_loadu_ps((1u << count) - 1, p);
}

template <int Half>
JQ_INLINE __m256i HalfOf(Ints v) {
  return Half ? _mm512_extracti64x4_epi64(v, 1) : _mm512_castsi512_si256(v);
}

template <int Half>
JQ_INLINE Floats WidenFloat16(Ints v) {
  return _mm512_cvtph_ps(HalfOf<Half>(v));
}

template <int Half>
JQ_INLINE Ints WidenInt8(Ints v) {
  return _mm512_cvtepi8_epi16(HalfOf<Half>(v));
}

JQ_INLINE Ints NarrowToBytes(const Ints (&v)[2]) {
  return _mm512_zextsi256_si512(
      _mm256_set_m128i(_mm512_cvtepi32_epi8(v[1]), _mm512_cvtepi32_epi8(v[0])));
}

JQ_INLINE Ints LookUpBytes(Ints table, Ints index) { return _mm512_shuffle_epi8(table, index); }

JQ_INLINE Floats LookUpFloats(const Floats (&table)[1], Ints index) {
  return _mm512_permutexvar_ps(index, table[0]);
}

JQ_INLINE Floats LookUpFloats(const Floats (&table)[2], Ints index) {
  return _mm512_permutex2var_ps(table[0], index, table[1]);
}

template <int ItemBytes>
JQ_INLINE Ints ZipLow(Ints a, Ints b) {
  if constexpr (ItemBytes == 1) return _mm512_unpacklo_epi8(a, b);
  if constexpr (ItemBytes == 2) return _mm512_unpacklo_epi16(a, b);
  return ItemBytes == 4 ? _mm512_unpacklo_epi32(a, b) : _mm512_unpacklo_epi64(a, b);
}

template <int ItemBytes>
JQ_INLINE Ints ZipHigh(Ints a, Ints b) {
  if constexpr (ItemBytes == 1) return _mm512_unpackhi_epi8(a, b);
  if constexpr (ItemBytes == 2) return _mm512_unpackhi_epi16(a, b);
  return ItemBytes == 4 ? _mm512_unpackhi_epi32(a, b) : _mm512_unpackhi_epi64(a, b);
}

JQ_INLINE Ints ZipBlocks(Ints v) {
  return _mm512_permutexvar_epi32(
      _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), v);
}

template <int Apart>
JQ_INLINE Ints SwapLanes(Ints v) {
  if constexpr (Apart >= 4) return _mm512_shuffle_i32x4(v, v, Apart == 4 ? 0xb1 : 0x4e);
  return _mm512_shuffle_epi32(v, Apart == 1 ? _MM_PERM_CDAB : _MM_PERM_BADC);
}

constexpr bool kDotsAreSigned = false;

#if JQ_HAS_DOTS

JQ_INLINE Ints AddDots(Ints sum, Ints w, Ints x) {
  // Given the intrinsic, GCC copies each sum to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
  return sum;
}

// Each byte of `index` takes one of 64, 128 or 256. Only a CPU with `kPermutesBytes` may call it.
template <int Vectors>
JQ_INLINE Ints LookUpAnyBytes(const Ints (&table)[Vectors], Ints index) {
  if constexpr (Vectors == 4) {
    return _mm512_mask_blend_epi8(_mm512_movepi8_mask(index),
                                  LookUpAnyBytes({table[0], table[1]}, index),
                                  LookUpAnyBytes({table[2], table[3]}, index));
  } else if constexpr (Vectors == 2) {
    asm("vpermi2b %2, %1, %0" : "+v"(index) : "v"(table[0]), "v"(table[1]));
    return index;
  } else {
    asm("vpermb %1, %0, %0" : "+v"(index) : "v"(table[0]));
    return index;
  }
}

#else

JQ_INLINE Ints KeptInRegister(Ints v) {
  asm("" : "+v"(v));
  return v;
}

JQ_INLINE Ints BytePairs(Ints w, Ints x) { return _mm512_maddubs_epi16(w, x); }

JQ_INLINE Ints AddBytePairs(Ints sums, Ints w, Ints x) {
  return KeptInRegister(_mm512_add_epi16(sums, BytePairs(w, x)));
}

JQ_INLINE Ints AddWordPairs(Ints sum, Ints w, Ints x) {
  return KeptInRegister(Add(sum, _mm512_madd_epi16(w, x)));
}

#endif

}  // namespace jaxquant::JQ_ISA
