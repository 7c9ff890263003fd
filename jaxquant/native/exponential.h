// The exponential and the hyperbolic tangent, to about the precision of float32. Both keep NaN.
#pragma once

namespace jaxquant::JQ_ISA {

// The exponential of anything below this is zero in float32.
constexpr float kUnderflow = -104;

// For x below 88.
JQ_INLINE Floats Exp(Floats x) {
  // Adding this rounds to an integer, and leaves its biased exponent in the lowest bits.
  const Floats magic = Splat(0x1.8p23f + 127);
  const Floats power = Max(Splat(-127), Mul(x, Splat(1.44269504f)));
  const Floats shifted = Add(power, magic), fraction = Sub(power, Sub(shifted, magic));
  // 2 ** fraction, fitted between -1/2 and 1/2.
  Floats sum = MulAdd(fraction, Splat(0.00132647352f), Splat(0.00967151753f));
  sum = MulAdd(fraction, sum, Splat(0.0555073377f));
  sum = MulAdd(fraction, sum, Splat(0.24022242f));
  sum = MulAdd(fraction, sum, Splat(0.693146978f));
  return Mul(MulAdd(fraction, sum, Splat(1)), AsFloats(ShiftLeft(AsInts(shifted), 23)));
}

JQ_INLINE Floats Tanh(Floats x) {
  const Floats size = AsFloats(MagnitudeBits(x)), e = Exp(Mul(size, Splat(-2)));
  const Floats large = Div(Sub(Splat(1), e), Add(Splat(1), e));
  // Near zero that difference loses digits, which a wide cap would magnify. Taylor's series does
  // not.
  const Floats square = Mul(x, x);
  Floats series = MulAdd(square, Splat(62.0f / 2835), Splat(-17.0f / 315));
  series = MulAdd(square, MulAdd(square, series, Splat(2.0f / 15)), Splat(-1.0f / 3));
  const Floats small = MulAdd(Mul(square, series), size, size);
  const Floats result = IfGreater(AsInts(size), AsInts(Splat(0.3f)), large, small);
  return AsFloats(Or(AsInts(result), And(AsInts(x), SplatInt(INT32_MIN))));
}

}  // namespace jaxquant::JQ_ISA
