#include "bfloat16_unit.h"

#include <stdexcept>

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace jaxquant {
namespace {

#if defined(__x86_64__) && JQ_ASSEMBLES_AMX

bool HasDots() {
  constexpr unsigned kBfloat16 = 1 << 5;
  unsigned a, b, c, d;
  return BestInstructions() >= kAvx512 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & kBfloat16;
}

bool MayUseTiles() {
#ifdef __linux__
  constexpr unsigned kTilesOfBfloat16 = 1 << 22 | 1 << 24, kTileState = 3 << 17;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // For arch_prctl.
  unsigned a, b, c, d, saved;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return false;
  if ((d & kTilesOfBfloat16) != kTilesOfBfloat16) return false;
  asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  return (saved & kTileState) == kTileState &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

Bfloat16Unit FindUnit() {
  if (!HasDots() || !avx512::PassesTrial(Bfloat16Unit::kDots)) return Bfloat16Unit::kNone;
  const bool has_tiles = MayUseTiles() && avx512::PassesTrial(Bfloat16Unit::kTiles);
  return has_tiles ? Bfloat16Unit::kTiles : Bfloat16Unit::kDots;
}

#else

Bfloat16Unit FindUnit() { return Bfloat16Unit::kNone; }

#endif

// So any x86 CPU tests the trial too.
void TryStandIn() {
#ifdef __x86_64__
  static const bool passes = avx2::PassesTrial(Bfloat16Unit::kStandIn);
  if (!passes) throw std::invalid_argument("the stand-in for AMX failed its trial");
#endif
}

}  // namespace

Bfloat16Unit BestUnit() {
  static const Bfloat16Unit best = FindUnit();
  return best;
}

Machine MachineFor(int64_t instructions, int64_t unit) {
  static const Instructions best = BestInstructions();  // CPUID is slow in a virtual machine.
  if (best == kTooOld) throw std::invalid_argument("this CPU lacks the instructions that it needs");
  if (best == kNeon) return {kNeon, Bfloat16Unit::kNone};
  const auto allowed = Instructions(std::clamp<int64_t>(instructions, kAvx2, best));
  if (unit == int64_t(Bfloat16Unit::kStandIn)) {
    TryStandIn();
    // The kernels for AVX-512 round with an instruction that comes with a real unit.
    return {BestUnit() == Bfloat16Unit::kNone ? kAvx2 : allowed, Bfloat16Unit::kStandIn};
  }
  const bool is_there = unit > 0 && allowed >= kAvx512 && unit <= int64_t(BestUnit());
  return {allowed, is_there ? Bfloat16Unit(unit) : Bfloat16Unit::kNone};
}

}  // namespace jaxquant
