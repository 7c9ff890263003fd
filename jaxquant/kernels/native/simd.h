// Small AVX2 and memory helpers. This header and those after it in kernels.h are parts of that
// file.
#pragma once

#define JQ_INLINE inline __attribute__((always_inline))
#define JQ_LAMBDA __attribute__((always_inline))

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

// Stops the compiler from reordering a chain of sums, which would spill the accumulators.
JQ_INLINE void KeepInRegister(__m256i& v) { asm("" : "+v"(v)); }

// Takes an offset, since the address may lie past the buffer, where a pointer may not point.
// A locality of 3 fetches into L1, and 2 into L2.
template <int Locality = 3>
JQ_INLINE void Prefetch(const void* base, int64_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, Locality);
}

JQ_INLINE __m128i Load128(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }

JQ_INLINE __m256i LoadBytesAsInts(const void* p) {
  return _mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(p)));
}

// Reads four 32-bit words from each of eight rows. Lane r of words[j] is word j of row r.
JQ_INLINE void LoadTransposed(const void* first, int64_t stride, __m256i (&words)[4]) {
  const auto* p = static_cast<const uint8_t*>(first);
  __m256i rows[4];
  Unroll<4>([&](auto r) JQ_LAMBDA {
    rows[r] = _mm256_set_m128i(Load128(p + (r + 4) * stride), Load128(p + r * stride));
  });
  const __m256i a = _mm256_unpacklo_epi32(rows[0], rows[1]);
  const __m256i b = _mm256_unpacklo_epi32(rows[2], rows[3]);
  const __m256i c = _mm256_unpackhi_epi32(rows[0], rows[1]);
  const __m256i d = _mm256_unpackhi_epi32(rows[2], rows[3]);
  words[0] = _mm256_unpacklo_epi64(a, b);
  words[1] = _mm256_unpackhi_epi64(a, b);
  words[2] = _mm256_unpacklo_epi64(c, d);
  words[3] = _mm256_unpackhi_epi64(c, d);
}

// Rearranges the bytes within each 32-bit lane. An index of -1 gives a zero byte.
template <int B0, int B1, int B2, int B3>
JQ_INLINE __m256i ShuffleLaneBytes(__m256i v) {
  constexpr auto byte = [](int index) { return index < 0 ? 0x80u : unsigned(index); };
  constexpr unsigned lane = byte(B0) | byte(B1) << 8 | byte(B2) << 16 | byte(B3) << 24;
  constexpr int a = lane, b = lane + 0x04040404, c = lane + 0x08080808, d = lane + 0x0c0c0c0c;
  return _mm256_shuffle_epi8(v, _mm256_setr_epi32(a, b, c, d, a, b, c, d));
}

// Writes the first `count` lanes, or all eight if there is room for more.
JQ_INLINE void StoreUpTo(float* out, __m256 v, int64_t count) {
  if (count >= kLanes) return _mm256_storeu_ps(out, v);
  float lanes[kLanes];
  _mm256_storeu_ps(lanes, v);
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
