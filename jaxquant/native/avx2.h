// Vectors of eight 32-bit lanes, in AVX2. avx512.h and neon.h have the same names, which are
// explained here. A "block" is 128 bits of a vector.
#pragma once

namespace jaxquant::JQ_ISA {

constexpr int kLanes = 8;

using Floats = __m256;
using Ints = __m256i;

JQ_INLINE Floats Splat(float value) { return _mm256_set1_ps(value); }
JQ_INLINE Floats Load(const float* p) { return _mm256_loadu_ps(p); }
JQ_INLINE void Store(float* p, Floats v) { _mm256_storeu_ps(p, v); }
JQ_INLINE Floats Add(Floats a, Floats b) { return _mm256_add_ps(a, b); }
JQ_INLINE Floats Sub(Floats a, Floats b) { return _mm256_sub_ps(a, b); }
JQ_INLINE Floats Mul(Floats a, Floats b) { return _mm256_mul_ps(a, b); }
JQ_INLINE Floats MulAdd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
JQ_INLINE Floats Div(Floats a, Floats b) { return _mm256_div_ps(a, b); }

// It is NaN if `b` is. If only `a` is, it may be either.
JQ_INLINE Floats Max(Floats a, Floats b) { return _mm256_max_ps(a, b); }

JQ_INLINE Floats IfGreater(Ints a, Ints b, Floats then, Floats otherwise) {
  return _mm256_blendv_ps(otherwise, then, _mm256_castsi256_ps(_mm256_cmpgt_epi32(a, b)));
}

JQ_INLINE Ints SplatInt(int32_t value) { return _mm256_set1_epi32(value); }
JQ_INLINE Ints LoadInts(const void* p) { return _mm256_loadu_si256(static_cast<const Ints*>(p)); }
JQ_INLINE int32_t FirstLane(Ints v) { return _mm_cvtsi128_si32(_mm256_castsi256_si128(v)); }
JQ_INLINE Ints Add(Ints a, Ints b) { return _mm256_add_epi32(a, b); }
JQ_INLINE Ints Mul(Ints a, Ints b) { return _mm256_mullo_epi32(a, b); }
JQ_INLINE Ints Max(Ints a, Ints b) { return _mm256_max_epi32(a, b); }
JQ_INLINE Ints And(Ints a, Ints b) { return _mm256_and_si256(a, b); }
JQ_INLINE Ints Or(Ints a, Ints b) { return _mm256_or_si256(a, b); }
JQ_INLINE Ints Xor(Ints a, Ints b) { return _mm256_xor_si256(a, b); }
JQ_INLINE Ints ShiftLeft(Ints v, int bits) { return _mm256_slli_epi32(v, bits); }
JQ_INLINE Ints ShiftRight(Ints v, int bits) { return _mm256_srli_epi32(v, bits); }
JQ_INLINE Ints ShiftRight(Ints v, Ints bits) { return _mm256_srlv_epi32(v, bits); }

// (a * b) >> 16, for lanes that hold 16 bits.
JQ_INLINE Ints HighProducts(Ints a, Ints b) { return _mm256_mulhi_epu16(a, b); }

// Makes a byte of seven bits 127 less itself, unless that byte of `keep` has the bit `Bit`.
template <int Bit>
JQ_INLINE Ints FlipSevenBits(Ints v, Ints keep) {
  return Xor(v, _mm256_shuffle_epi8(_mm256_set1_epi8(127), ShiftLeft(keep, 7 - Bit)));
}

JQ_INLINE Floats AsFloats(Ints bits) { return _mm256_castsi256_ps(bits); }
JQ_INLINE Ints AsInts(Floats v) { return _mm256_castps_si256(v); }
JQ_INLINE Floats ToFloats(Ints v) { return _mm256_cvtepi32_ps(v); }
JQ_INLINE Ints RoundToInts(Floats v) { return _mm256_cvtps_epi32(v); }

JQ_INLINE __m128i Load128(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }

// The same 16 bytes in every block.
JQ_INLINE Ints RepeatBlock(const void* p) { return _mm256_broadcastsi128_si256(Load128(p)); }

// Block b is read from p + b * stride.
JQ_INLINE Ints LoadBlocks(const uint8_t* p, int64_t stride) {
  return _mm256_set_m128i(Load128(p + stride), Load128(p));
}

// Reads only the first half of a vector. The second may hold anything.
JQ_INLINE Ints LoadHalf(const void* p) { return _mm256_castsi128_si256(Load128(p)); }

// These read one value for each lane.
JQ_INLINE Ints LoadUint8(const void* p) {
  return _mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(p)));
}
JQ_INLINE Ints LoadInt8(const void* p) {
  return _mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(p)));
}
JQ_INLINE Ints LoadUint16(const void* p) { return _mm256_cvtepu16_epi32(Load128(p)); }

// Reads only the first `count` floats. The other lanes are zero.
JQ_INLINE Floats LoadFirst(const float* p, int count) {
  const Ints lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  return _mm256_maskload_ps(p, _mm256_cmpgt_epi32(SplatInt(count), lanes));
}

template <int Half>
JQ_INLINE __m128i HalfOf(Ints v) {
  return Half ? _mm256_extracti128_si256(v, 1) : _mm256_castsi256_si128(v);
}

// The float16 values in one half of a vector.
template <int Half>
JQ_INLINE Floats WidenFloat16(Ints v) {
  return _mm256_cvtph_ps(HalfOf<Half>(v));
}

// The signed bytes in one half, as 16-bit integers.
template <int Half>
JQ_INLINE Ints WidenInt8(Ints v) {
  return _mm256_cvtepi8_epi16(HalfOf<Half>(v));
}

// The 32 lanes in order, as the first 32 bytes. Each must fit in one.
JQ_INLINE Ints NarrowToBytes(const Ints (&v)[4]) {
  const Ints mixed =
      _mm256_packs_epi16(_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3]));
  return _mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

// Each byte of `index` takes one of the 16 in its block of `table`. From 128 on it gives zero.
JQ_INLINE Ints LookUpBytes(Ints table, Ints index) { return _mm256_shuffle_epi8(table, index); }

// Each lane of `index` takes one of the table's floats. Its higher bits are ignored.
JQ_INLINE Floats LookUpFloats(const Floats (&table)[1], Ints index) {
  return _mm256_permutevar8x32_ps(table[0], index);
}

JQ_INLINE Floats LookUpFloats(const Floats (&table)[2], Ints index) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(table[0], index),
                          _mm256_permutevar8x32_ps(table[1], index),
                          AsFloats(ShiftLeft(index, 28)));
}

// Within each block, alternates the items of `a` and `b`: the earlier ones, or the later.
template <int ItemBytes>
JQ_INLINE Ints ZipLow(Ints a, Ints b) {
  if constexpr (ItemBytes == 1) return _mm256_unpacklo_epi8(a, b);
  if constexpr (ItemBytes == 2) return _mm256_unpacklo_epi16(a, b);
  return ItemBytes == 4 ? _mm256_unpacklo_epi32(a, b) : _mm256_unpacklo_epi64(a, b);
}

template <int ItemBytes>
JQ_INLINE Ints ZipHigh(Ints a, Ints b) {
  if constexpr (ItemBytes == 1) return _mm256_unpackhi_epi8(a, b);
  if constexpr (ItemBytes == 2) return _mm256_unpackhi_epi16(a, b);
  return ItemBytes == 4 ? _mm256_unpackhi_epi32(a, b) : _mm256_unpackhi_epi64(a, b);
}

// The first lane of every block, then the second of every block, and so on.
JQ_INLINE Ints ZipBlocks(Ints v) {
  return _mm256_permutevar8x32_epi32(v, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

// Lane i takes lane i ^ Apart, which is a power of two.
template <int Apart>
JQ_INLINE Ints SwapLanes(Ints v) {
  if constexpr (Apart == 4) return _mm256_permute2x128_si256(v, v, 1);
  return _mm256_shuffle_epi32(v, Apart == 1 ? 0xb1 : 0x4e);
}

// Whether AddDots, which adds to each lane the four products of the bytes of `w` and the signed
// bytes of `x`, reads `w` as signed. AVX2 has no such instruction, and uses the functions below.
constexpr bool kDotsAreSigned = false;

// Stops the compiler from reordering a chain of sums, which would spill the accumulators.
JQ_INLINE Ints KeptInRegister(Ints v) {
  asm("" : "+x"(v));
  return v;
}

// Adds to each 16-bit sum the two products of unsigned bytes of `w` and signed bytes of `x`.
JQ_INLINE Ints AddBytePairs(Ints sums, Ints w, Ints x) {
  return KeptInRegister(_mm256_add_epi16(sums, _mm256_maddubs_epi16(w, x)));
}

// Adds to each lane the two products of 16-bit integers.
JQ_INLINE Ints AddWordPairs(Ints sum, Ints w, Ints x) {
  return KeptInRegister(Add(sum, _mm256_madd_epi16(w, x)));
}

JQ_INLINE Ints BytePairs(Ints w, Ints x) { return _mm256_maddubs_epi16(w, x); }

}  // namespace jaxquant::JQ_ISA
