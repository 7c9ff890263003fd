// Asks which instructions the CPU has. Not every compiler's runtime can say.
#pragma once

// Older compilers come with assemblers that lack AMX and AVX-512's bfloat16 instructions.
#ifdef __clang__
#define JQ_ASSEMBLES_AMX (__clang_major__ >= 13)
#else
#define JQ_ASSEMBLES_AMX (__GNUC__ >= 11)
#endif

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#else
#include <sys/auxv.h>
#endif

namespace jaxquant {

// On x86, each has all of those before it.
enum Instructions { kTooOld, kAvx2, kAvx512, kAvx512Vnni, kNeon };

#if defined(__x86_64__)

inline Instructions BestInstructions() {
  constexpr unsigned kFeatures = bit_AVX | bit_FMA | bit_F16C | bit_OSXSAVE;
  constexpr unsigned kWideFeatures = bit_AVX512F | bit_AVX512VL | bit_AVX512BW | bit_AVX512DQ;
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xe6;
  unsigned a, b, c, d, saved;
  if (!__get_cpuid(1, &a, &b, &c, &d) || (c & kFeatures) != kFeatures) return kTooOld;
  asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));  // Which registers the system saves.
  if ((saved & kYmmState) != kYmmState) return kTooOld;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2)) return kTooOld;
  const bool has_avx512 = (saved & kZmmState) == kZmmState && (b & kWideFeatures) == kWideFeatures;
  if (!has_avx512) return kAvx2;
  return c & bit_AVX512VNNI ? kAvx512Vnni : kAvx512;
}

inline bool HasVbmi() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && c & bit_AVX512VBMI;
}

// Every CPU with AVX-512 VNNI does, except Cascade Lake and Cooper Lake.
inline const bool kPermutesBytes = HasVbmi();

inline bool IsMadeByAmd() {
  unsigned a, b, c, d;
  return __get_cpuid(0, &a, &b, &c, &d) && b == signature_AMD_ebx;
}

#elif defined(__APPLE__)

inline Instructions BestInstructions() {
  int has_dots = 0;
  size_t size = sizeof(has_dots);
  sysctlbyname("hw.optional.arm.FEAT_DotProd", &has_dots, &size, nullptr, 0);
  return has_dots ? kNeon : kTooOld;
}

#else

inline Instructions BestInstructions() {
  constexpr unsigned long kDotProduct = 1 << 20;  // HWCAP_ASIMDDP, which older headers lack.
  return getauxval(AT_HWCAP) & kDotProduct ? kNeon : kTooOld;
}

#endif

// A Xeon reads memory faster from several pages at once, and AMD's Zen from one.
#if defined(__x86_64__)
inline const bool kReadsOneStream = IsMadeByAmd();
#else
constexpr bool kReadsOneStream = false;
#endif

}  // namespace jaxquant
