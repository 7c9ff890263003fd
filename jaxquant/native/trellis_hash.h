// The constants of a trellis's dither. jaxquant/formats/trellis.py describes it.
#pragma once

#include <cstdint>

namespace jaxquant {

constexpr int64_t kTrellisRun = 256;
constexpr int kTrellisZero = 64;  // It makes the values unsigned, in seven bits.
constexpr int kDitherBits = 3;
constexpr uint32_t kDitherMultipliers[kDitherBits] = {0xC274, 0x6F24, 0xA252};

}  // namespace jaxquant
