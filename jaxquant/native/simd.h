// Helpers for vectors and memory, the same for every instruction set.
#pragma once

namespace jaxquant::JQ_ISA {

constexpr int kBlocks = kLanes / 4;
constexpr int kChunkVectors = kChunk / kLanes;
constexpr int kCacheLine = 64;

template <class F, int... I>
JQ_INLINE void UnrollOver(F& f, std::integer_sequence<int, I...>) {
  (f(std::integral_constant<int, I>()), ...);
}

// Calls f(0) to f(N - 1), each index a compile-time constant. Recursion would take the compiler
// time in proportion to the square of N.
template <int N, class F>
JQ_INLINE void Unroll(F&& f) {
  UnrollOver(f, std::make_integer_sequence<int, N>());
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

// L2 has more requests in flight than L1, so this is the faster way to stream from memory.
template <int Bytes>
JQ_INLINE void PrefetchToL2(const void* base, int64_t offset) {
  Unroll<CeilDiv(Bytes, kCacheLine)>(
      [&](auto line) JQ_LAMBDA { Prefetch<2>(base, offset + line * kCacheLine); });
}

template <class T>
JQ_INLINE T Unaligned(const void* p) {
  T value;
  std::memcpy(&value, p, sizeof(value));
  return value;
}

JQ_INLINE Ints SplatByte(uint8_t byte) { return SplatInt(byte * 0x01010101u); }
JQ_INLINE Floats LoadFloat16(const void* p) { return WidenFloat16<0>(LoadHalf(p)); }
JQ_INLINE Floats LoadBFloat16(const void* p) { return AsFloats(ShiftLeft(LoadUint16(p), 16)); }

JQ_INLINE float FloatOfBits(uint32_t bits) { return Unaligned<float>(&bits); }

// A constant whose lane i is f(i).
template <class F>
JQ_INLINE Ints ByLane(F f) {
  int32_t lanes[kLanes];
  Unroll<kLanes>([&](auto i) JQ_LAMBDA { lanes[i] = f(i); });
  return LoadInts(lanes);
}

// Combines all the lanes, and gives the result in each.
template <int Apart = kLanes / 2, class F>
JQ_INLINE Ints Reduce(Ints v, F combine) {
  v = combine(v, SwapLanes<Apart>(v));
  if constexpr (Apart > 1) return Reduce<Apart / 2>(v, combine);
  return v;
}

JQ_INLINE float FirstLane(Floats v) { return FloatOfBits(FirstLane(AsInts(v))); }

JQ_INLINE float MaxOfLanes(Floats v) {
  const auto larger = [&](Ints a, Ints b)
                          JQ_LAMBDA { return AsInts(Max(AsFloats(a), AsFloats(b))); };
  return FirstLane(AsFloats(Reduce(AsInts(v), larger)));
}

JQ_INLINE float SumOfLanes(Floats v) {
  const auto sum = [&](Ints a, Ints b) JQ_LAMBDA { return AsInts(Add(AsFloats(a), AsFloats(b))); };
  return FirstLane(AsFloats(Reduce(AsInts(v), sum)));
}

// Magnitudes are ordered as these integers are, with NaN last.
JQ_INLINE Ints MagnitudeBits(Floats v) { return And(AsInts(v), SplatInt(INT32_MAX)); }

// The largest of some `MagnitudeBits`.
JQ_INLINE float LargestMagnitude(Ints bits) {
  return FloatOfBits(FirstLane(Reduce(bits, [&](Ints a, Ints b) JQ_LAMBDA { return Max(a, b); })));
}

// In place of a stride, for chunks of `Bytes` bytes that follow each other. They are dealt to the
// lanes in the order that takes the fewest loads.
template <int Bytes>
struct ConsecutiveChunks {
  static constexpr int ChunkOfLane(int lane) { return lane % 4 * kBlocks + lane / 4; }
  static constexpr int LaneOfChunk(int chunk) { return chunk % kBlocks * 4 + chunk / kBlocks; }
};

// Block b holds 16 bytes of the row that belongs to lane 4 * b + r.
JQ_INLINE Ints LoadRows(const uint8_t* first, int64_t stride, int r) {
  return LoadBlocks(first + r * stride, 4 * stride);
}

template <int Bytes>
JQ_INLINE Ints LoadRows(const uint8_t* first, ConsecutiveChunks<Bytes>, int r) {
  first += r * kBlocks * Bytes;
  if constexpr (Bytes == 16) return LoadInts(first);
  // A permutation is faster than four loads, but it reaches only two vectors.
  if constexpr (kBlocks == 2 || Bytes > 32) return LoadBlocks(first, Bytes);
  // Chunks under 16 bytes are read past their end.
  constexpr int kWords = Bytes / 4, kSecond = std::max(0, (kBlocks - 1) * kWords + 4 - kLanes);
  const Ints places = ByLane([](int lane) {
    const int word = lane / 4 * kWords + lane % 4;
    return word < kLanes ? word : word - kSecond + kLanes;
  });
  const Floats both[] = {AsFloats(LoadInts(first)), AsFloats(LoadInts(first + 4 * kSecond))};
  return AsInts(kSecond ? LookUpFloats(both, places) : LookUpFloats({both[0]}, places));
}

// Reads four 32-bit words from each of kLanes rows. Lane r of words[j] is word j of row r.
template <class Stride>
JQ_INLINE void LoadTransposed(const void* first, Stride stride, Ints (&words)[4]) {
  const auto* p = static_cast<const uint8_t*>(first);
  Ints rows[4];
  Unroll<4>([&](auto r) JQ_LAMBDA { rows[r] = LoadRows(p, stride, r); });
  const Ints a = ZipLow<4>(rows[0], rows[1]), b = ZipLow<4>(rows[2], rows[3]);
  const Ints c = ZipHigh<4>(rows[0], rows[1]), d = ZipHigh<4>(rows[2], rows[3]);
  words[0] = ZipLow<8>(a, b);
  words[1] = ZipHigh<8>(a, b);
  words[2] = ZipLow<8>(c, d);
  words[3] = ZipHigh<8>(c, d);
}

// From in[rows][columns] to out[columns][rows]. kLanes divides the rows, and 4 the columns.
inline void Transpose(const float* in, int64_t in_stride, int64_t rows, int64_t columns, float* out,
                      int64_t out_stride) {
  for (int64_t r = 0; r < rows; r += kLanes) {
    for (int64_t c = 0; c < columns; c += 4) {
      Ints words[4];
      LoadTransposed(in + r * in_stride + c, in_stride * int64_t{sizeof(float)}, words);
      Unroll<4>([&](auto j)
                    JQ_LAMBDA { Store(out + (c + j) * out_stride + r, AsFloats(words[j])); });
    }
  }
}

// Lane i is the sum of all the lanes of v[i].
JQ_INLINE Floats SumEach(const Floats (&v)[kLanes]) {
  const auto merge = [&](auto bytes, Floats a, Floats b) JQ_LAMBDA {
    constexpr int kBytes = decltype(bytes)::value;
    return Add(AsFloats(ZipLow<kBytes>(AsInts(a), AsInts(b))),
               AsFloats(ZipHigh<kBytes>(AsInts(a), AsInts(b))));
  };
  constexpr std::integral_constant<int, 4> kOne;
  constexpr std::integral_constant<int, 8> kTwo;
  Floats fours[kBlocks], total = {};  // Each block has a part of the sums of four vectors.
  Unroll<kBlocks>([&](auto i) JQ_LAMBDA {
    const Floats* own = v + 4 * i;
    fours[i] = merge(kTwo, merge(kOne, own[0], own[1]), merge(kOne, own[2], own[3]));
  });
  Unroll<kBlocks>([&](auto b) JQ_LAMBDA {
    const auto* block = reinterpret_cast<const uint8_t*>(fours) + 16 * b;
    total = Add(total, AsFloats(LoadBlocks(block, sizeof(Floats))));
  });
  return total;
}

// Rearranges the bytes within each 32-bit lane. An index of -1 gives a zero byte.
template <int B0, int B1, int B2, int B3>
JQ_INLINE Ints ShuffleLaneBytes(Ints v) {
  constexpr auto byte = [](int index) { return index < 0 ? 0x80u : unsigned(index); };
  constexpr unsigned a = byte(B0) | byte(B1) << 8 | byte(B2) << 16 | byte(B3) << 24;
  constexpr unsigned b = a + 0x04040404, c = a + 0x08080808, d = a + 0x0c0c0c0c;
  static constexpr uint32_t kIndex[] = {a, b, c, d};
  return LookUpBytes(v, RepeatBlock(kIndex));
}

// Sees a lane as fields of `Bits` bits. This is the mask of every other field, from the lowest.
template <int Bits>
JQ_INLINE Ints LowFields() {
  return SplatInt(0xffffffffu / ((1u << Bits) + 1));
}

// Trades the high fields of `a` for the low fields of `b`.
template <int Bits>
JQ_INLINE void TradeFields(Ints& a, Ints& b) {
#ifdef JQ_MERGES_BITS
  const Ints lows = MergeBits(LowFields<Bits>(), a, ShiftLeft(b, Bits));
  b = MergeBits(LowFields<Bits>(), ShiftRight(a, Bits), b);
  a = lows;
#else
  const Ints difference = And(Xor(ShiftRight(a, Bits), b), LowFields<Bits>());
  a = Xor(a, ShiftLeft(difference, Bits));
  b = Xor(b, difference);
#endif
}

// Writes the first `count` lanes, or all of them if there is room for more.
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
  explicit Scratch(int64_t count) {
    const size_t bytes = count * sizeof(T);
    if (bytes > sizeof(small_)) large_.reset(new char[bytes + kCacheLine - 1]);
    const auto start = reinterpret_cast<uintptr_t>(large_ ? large_.get() : small_);
    data_ = reinterpret_cast<T*>((start + kCacheLine - 1) / kCacheLine * kCacheLine);
  }
  Scratch(Scratch&&) = delete;

  T* data() const { return data_; }

 private:
  std::unique_ptr<char[]> large_;
  T* data_;
  // For a small product, `new` is a large cost. But only its memory shows an overrun.
#ifdef __SANITIZE_ADDRESS__
  alignas(kCacheLine) char small_[1];
#else
  alignas(kCacheLine) char small_[10 << 10];
#endif
};

}  // namespace jaxquant::JQ_ISA
