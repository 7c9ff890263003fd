// Vectors of eight 32-bit lanes, as pairs of NEON registers. avx2.h explains the names.
#pragma once

namespace jaxquant::JQ_ISA {

constexpr int kLanes = 8;

struct Floats {
  float32x4_t low, high;
};

struct Ints {
  int32x4_t low, high;
};

JQ_INLINE Floats Splat(float value) { return {vdupq_n_f32(value), vdupq_n_f32(value)}; }
JQ_INLINE Floats Load(const float* p) { return {vld1q_f32(p), vld1q_f32(p + 4)}; }
JQ_INLINE void Store(float* p, Floats v) { vst1q_f32(p, v.low), vst1q_f32(p + 4, v.high); }
JQ_INLINE Floats Add(Floats a, Floats b) { return {a.low + b.low, a.high + b.high}; }
JQ_INLINE Floats Sub(Floats a, Floats b) { return {a.low - b.low, a.high - b.high}; }
JQ_INLINE Floats Mul(Floats a, Floats b) { return {a.low * b.low, a.high * b.high}; }
JQ_INLINE Floats MulAdd(Floats a, Floats b, Floats c) {
  return {vfmaq_f32(c.low, a.low, b.low), vfmaq_f32(c.high, a.high, b.high)};
}
JQ_INLINE Floats Div(Floats a, Floats b) { return {a.low / b.low, a.high / b.high}; }
JQ_INLINE Floats Max(Floats a, Floats b) {
  return {vmaxq_f32(a.low, b.low), vmaxq_f32(a.high, b.high)};
}

JQ_INLINE Floats IfGreater(Ints a, Ints b, Floats then, Floats otherwise) {
  return {vbslq_f32(vcgtq_s32(a.low, b.low), then.low, otherwise.low),
          vbslq_f32(vcgtq_s32(a.high, b.high), then.high, otherwise.high)};
}

JQ_INLINE uint8x16_t AsBytes(int32x4_t v) { return vreinterpretq_u8_s32(v); }

template <class Register>
JQ_INLINE Ints Pair(Register low, Register high) {
  return {int32x4_t(low), int32x4_t(high)};
}

JQ_INLINE Ints LoadBlocks(const uint8_t* p, int64_t stride) {
  return Pair(vld1q_u8(p), vld1q_u8(p + stride));
}
JQ_INLINE Ints RepeatBlock(const void* p) { return LoadBlocks(static_cast<const uint8_t*>(p), 0); }
JQ_INLINE Ints LoadHalf(const void* p) { return RepeatBlock(p); }

JQ_INLINE Ints SplatInt(int32_t value) { return {vdupq_n_s32(value), vdupq_n_s32(value)}; }
JQ_INLINE Ints LoadInts(const void* p) { return LoadBlocks(static_cast<const uint8_t*>(p), 16); }
JQ_INLINE int32_t FirstLane(Ints v) { return vgetq_lane_s32(v.low, 0); }
JQ_INLINE Ints Add(Ints a, Ints b) {
  return Pair(uint32x4_t(a.low) + uint32x4_t(b.low), uint32x4_t(a.high) + uint32x4_t(b.high));
}
JQ_INLINE Ints Mul(Ints a, Ints b) {
  return Pair(uint32x4_t(a.low) * uint32x4_t(b.low), uint32x4_t(a.high) * uint32x4_t(b.high));
}
JQ_INLINE Ints Max(Ints a, Ints b) { return {vmaxq_s32(a.low, b.low), vmaxq_s32(a.high, b.high)}; }
JQ_INLINE Ints And(Ints a, Ints b) { return {a.low & b.low, a.high & b.high}; }
JQ_INLINE Ints Or(Ints a, Ints b) { return {a.low | b.low, a.high | b.high}; }
JQ_INLINE Ints Xor(Ints a, Ints b) { return {a.low ^ b.low, a.high ^ b.high}; }
JQ_INLINE Ints ShiftLeft(Ints v, int bits) {
  return Pair(uint32x4_t(v.low) << bits, uint32x4_t(v.high) << bits);
}
JQ_INLINE Ints ShiftRight(Ints v, int bits) {
  return Pair(uint32x4_t(v.low) >> bits, uint32x4_t(v.high) >> bits);
}
JQ_INLINE Ints ShiftRight(Ints v, Ints bits) {
  return Pair(vshlq_u32(uint32x4_t(v.low), -bits.low), vshlq_u32(uint32x4_t(v.high), -bits.high));
}

JQ_INLINE Ints HighProducts(Ints a, Ints b) { return ShiftRight(Mul(a, b), 16); }

template <int Bit>
JQ_INLINE Ints FlipSevenBits(Ints v, Ints keep) {
  const auto flips = [](int32x4_t half) JQ_LAMBDA {
    return vbicq_u8(vdupq_n_u8(127), vtstq_u8(AsBytes(half), vdupq_n_u8(1 << Bit)));
  };
  return Xor(v, Pair(flips(keep.low), flips(keep.high)));
}

JQ_INLINE Floats AsFloats(Ints bits) { return {float32x4_t(bits.low), float32x4_t(bits.high)}; }
JQ_INLINE Ints AsInts(Floats v) { return Pair(v.low, v.high); }
JQ_INLINE Floats ToFloats(Ints v) { return {vcvtq_f32_s32(v.low), vcvtq_f32_s32(v.high)}; }
JQ_INLINE Ints RoundToInts(Floats v) { return {vcvtnq_s32_f32(v.low), vcvtnq_s32_f32(v.high)}; }

JQ_INLINE Ints WidenUint16(uint16x8_t v) {
  return Pair(vmovl_u16(vget_low_u16(v)), vmovl_high_u16(v));
}

JQ_INLINE Ints LoadUint8(const void* p) {
  return WidenUint16(vmovl_u8(vld1_u8(static_cast<const uint8_t*>(p))));
}
JQ_INLINE Ints LoadInt8(const void* p) {
  const int16x8_t words = vmovl_s8(vld1_s8(static_cast<const int8_t*>(p)));
  return {vmovl_s16(vget_low_s16(words)), vmovl_high_s16(words)};
}
JQ_INLINE Ints LoadUint16(const void* p) { return WidenUint16(uint16x8_t(LoadHalf(p).low)); }

template <int Half>
JQ_INLINE Floats WidenFloat16(Ints v) {
  const float16x8_t values = vreinterpretq_f16_s32(Half ? v.high : v.low);
  return {vcvt_f32_f16(vget_low_f16(values)), vcvt_high_f32_f16(values)};
}

template <int Half>
JQ_INLINE Ints WidenInt8(Ints v) {
  const int8x16_t bytes = int8x16_t(Half ? v.high : v.low);
  return Pair(vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes));
}

JQ_INLINE Floats LoadFirst(const float* p, int count) {
  float lanes[8] = {};
  for (int i = 0; i < count; ++i) lanes[i] = p[i];
  return Load(lanes);
}

JQ_INLINE Ints NarrowToBytes(const Ints (&v)[4]) {
  uint8x16_t words[4];
  for (int i = 0; i < 4; ++i) words[i] = vuzp1q_u8(AsBytes(v[i].low), AsBytes(v[i].high));
  return Pair(vuzp1q_u8(words[0], words[1]), vuzp1q_u8(words[2], words[3]));
}

JQ_INLINE Ints LookUpBytes(Ints table, Ints index) {
  return Pair(vqtbl1q_u8(AsBytes(table.low), AsBytes(index.low)),
              vqtbl1q_u8(AsBytes(table.high), AsBytes(index.high)));
}

// The numbers of the bytes of the floats that `index` takes from a table of `count`.
JQ_INLINE uint8x16_t BytesOfFloats(int32x4_t index, int count) {
  return AsBytes((index & (count - 1)) * 0x04040404 + 0x03020100);
}

JQ_INLINE Floats LookUpFloats(const Floats (&table)[1], Ints index) {
  const uint8x16x2_t bytes{{uint8x16_t(table[0].low), uint8x16_t(table[0].high)}};
  return AsFloats(Pair(vqtbl2q_u8(bytes, BytesOfFloats(index.low, 8)),
                       vqtbl2q_u8(bytes, BytesOfFloats(index.high, 8))));
}

JQ_INLINE Floats LookUpFloats(const Floats (&table)[2], Ints index) {
  const uint8x16x4_t bytes{{uint8x16_t(table[0].low), uint8x16_t(table[0].high),
                            uint8x16_t(table[1].low), uint8x16_t(table[1].high)}};
  return AsFloats(Pair(vqtbl4q_u8(bytes, BytesOfFloats(index.low, 16)),
                       vqtbl4q_u8(bytes, BytesOfFloats(index.high, 16))));
}

template <int ItemBytes, bool IsHigh>
JQ_INLINE int32x4_t Zip(int32x4_t a, int32x4_t b) {
  if constexpr (ItemBytes == 1) {
    const int8x16_t x = int8x16_t(a), y = int8x16_t(b);
    return int32x4_t(IsHigh ? vzip2q_s8(x, y) : vzip1q_s8(x, y));
  } else if constexpr (ItemBytes == 2) {
    const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
    return int32x4_t(IsHigh ? vzip2q_s16(x, y) : vzip1q_s16(x, y));
  } else if constexpr (ItemBytes == 4) {
    return IsHigh ? vzip2q_s32(a, b) : vzip1q_s32(a, b);
  } else {
    const int64x2_t x = int64x2_t(a), y = int64x2_t(b);
    return int32x4_t(IsHigh ? vzip2q_s64(x, y) : vzip1q_s64(x, y));
  }
}

template <int ItemBytes>
JQ_INLINE Ints ZipLow(Ints a, Ints b) {
  return {Zip<ItemBytes, false>(a.low, b.low), Zip<ItemBytes, false>(a.high, b.high)};
}

template <int ItemBytes>
JQ_INLINE Ints ZipHigh(Ints a, Ints b) {
  return {Zip<ItemBytes, true>(a.low, b.low), Zip<ItemBytes, true>(a.high, b.high)};
}

JQ_INLINE Ints ZipBlocks(Ints v) { return {vzip1q_s32(v.low, v.high), vzip2q_s32(v.low, v.high)}; }

template <int Apart>
JQ_INLINE Ints SwapLanes(Ints v) {
  if constexpr (Apart == 1) return {vrev64q_s32(v.low), vrev64q_s32(v.high)};
  if constexpr (Apart == 2) return {vextq_s32(v.low, v.low, 2), vextq_s32(v.high, v.high, 2)};
  return {v.high, v.low};
}

constexpr bool kDotsAreSigned = true;

JQ_INLINE Ints AddDots(Ints sum, Ints w, Ints x) {
  return {vdotq_s32(sum.low, int8x16_t(w.low), int8x16_t(x.low)),
          vdotq_s32(sum.high, int8x16_t(w.high), int8x16_t(x.high))};
}

}  // namespace jaxquant::JQ_ISA
