// Helpers for vectors and memory, the same for every instruction set.
#pragma once

namespace jaxquant::JQ_ISA {

constexpr int kLanes = 8;
constexpr int kCacheLine = 64;

// Calls f(0) to f(N - 1), each index a compile-time constant.
template <int N, int I = 0, class F>
JQ_INLINE void Unroll(F&& f) {
  if constexpr (I < N) {
    f(std::integral_constant<int, I>());
    Unroll<N, I + 1>(f);
  }
}

// Calls f(n) with n as a compile-time constant, for n from 1 to Most.
template <int Most, class F>
JQ_INLINE void WithConstant(int64_t n, F&& f) {
  if constexpr (Most > 1) {
    if (n < Most) return WithConstant<Most - 1>(n, f);
  }
  f(std::integral_constant<int, Most>());
}

// Takes an offset, since the address may lie past the buffer, where a pointer may not point.
// A locality of 3 fetches into L1, and 2 into L2.
template <int Locality = 3>
JQ_INLINE void Prefetch(const void* base, int64_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, Locality);
}

template <class T>
JQ_INLINE T Unaligned(const void* p) {
  T value;
  std::memcpy(&value, p, sizeof(value));
  return value;
}

JQ_INLINE Ints SplatByte(uint8_t byte) { return SplatInt(byte * 0x01010101u); }
JQ_INLINE Floats LoadBFloat16(const void* p) { return AsFloats(ShiftLeft(LoadUint16(p), 16)); }

JQ_INLINE float FloatOfBits(uint32_t bits) { return Unaligned<float>(&bits); }

// Reads four 32-bit words from each of eight rows. Lane r of words[j] is word j of row r.
JQ_INLINE void LoadTransposed(const void* first, int64_t stride, Ints (&words)[4]) {
  const auto* p = static_cast<const uint8_t*>(first);
  Ints rows[4];
  Unroll<4>([&](auto r) JQ_LAMBDA { rows[r] = LoadHalves(p + r * stride, p + (r + 4) * stride); });
  const Ints a = ZipLow<4>(rows[0], rows[1]), b = ZipLow<4>(rows[2], rows[3]);
  const Ints c = ZipHigh<4>(rows[0], rows[1]), d = ZipHigh<4>(rows[2], rows[3]);
  words[0] = ZipLow<8>(a, b);
  words[1] = ZipHigh<8>(a, b);
  words[2] = ZipLow<8>(c, d);
  words[3] = ZipHigh<8>(c, d);
}

// Rearranges the bytes within each 32-bit lane. An index of -1 gives a zero byte.
template <int B0, int B1, int B2, int B3>
JQ_INLINE Ints ShuffleLaneBytes(Ints v) {
  constexpr auto byte = [](int index) { return index < 0 ? 0x80u : unsigned(index); };
  constexpr unsigned a = byte(B0) | byte(B1) << 8 | byte(B2) << 16 | byte(B3) << 24;
  constexpr unsigned b = a + 0x04040404, c = a + 0x08080808, d = a + 0x0c0c0c0c;
  static constexpr uint32_t kIndex[] = {a, b, c, d, a, b, c, d};
  return LookUpBytes(v, LoadInts(kIndex));
}

// Sees a lane as fields of `Bits` bits. This is the mask of every other field, from the lowest.
template <int Bits>
JQ_INLINE Ints LowFields() {
  return SplatInt(0xffffffffu / ((1u << Bits) + 1));
}

// Trades the high fields of `a` for the low fields of `b`.
template <int Bits>
JQ_INLINE void TradeFields(Ints& a, Ints& b) {
  const Ints difference = And(Xor(ShiftRight(a, Bits), b), LowFields<Bits>());
  a = Xor(a, ShiftLeft(difference, Bits));
  b = Xor(b, difference);
}

// Writes the first `count` lanes, or all eight if there is room for more.
JQ_INLINE void StoreUpTo(float* out, Floats v, int64_t count) {
  if (count >= kLanes) return Store(out, v);
  float lanes[kLanes];
  Store(lanes, v);
  for (int64_t i = 0; i < count; ++i) out[i] = lanes[i];
}

// Uninitialised scratch memory, aligned to a cache line.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count)
      : block_(count ? new char[count * sizeof(T) + kCacheLine - 1] : nullptr),
        data_(reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(block_.get()) + kCacheLine - 1) /
                                   kCacheLine * kCacheLine)) {}
  T* data() const { return data_; }

 private:
  std::unique_ptr<char[]> block_;
  T* data_;
};

}  // namespace jaxquant::JQ_ISA
