// Widens 8-bit floats through float16. Its subnormal values survive where XLA has those of
// float32 flushed to zero.
#pragma once

namespace jaxquant::JQ_ISA {

// What the results must be multiplied by, since the exponents have different biases.
template <int ExponentBits>
constexpr float kFloat8Unit = ExponentBits == 4 ? 256 : 1;

// The two bytes of each code's float16.
template <int ExponentBits>
JQ_INLINE void AsFloat16(Ints codes, Ints& low, Ints& high) {
  low = Ints{}, high = codes;
  if constexpr (ExponentBits == 4) {
    const Ints top = SplatByte(128), magnitude = And(codes, SplatByte(127));
    const Ints is_nan = And(Add(magnitude, SplatByte(1)), top);  // It fills the exponent.
    const Ints shifted = ShiftRight(Or(And(codes, SplatByte(126)), is_nan), 1);
    low = And(ShiftLeft(codes, 7), top);
    high = Or(And(codes, top), shifted);
  }
}

// The earlier or the later eight of 16 codes.
template <int ExponentBits>
JQ_INLINE Floats LoadFloat8(const uint8_t* codes, bool is_later) {
  Ints low, high;
  AsFloat16<ExponentBits>(LoadHalves(codes, codes), low, high);
  return WidenFloat16<0>(is_later ? ZipHigh<1>(low, high) : ZipLow<1>(low, high));
}

}  // namespace jaxquant::JQ_ISA
