// Transcendental functions on vectors, good to about 1e-6. All of them pass NaN on.
#pragma once

#include "backends/cpu/simd/vector.hpp"

namespace kiln::cpu {
namespace {

constexpr float kLog2E = 1.44269504F;

/// The highest power comes first.
template <class... Rest>
KILN_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  Floats sum = splat(first);
  ((sum = mul_add(sum, x, splat(rest))), ...);
  return sum;
}

KILN_INLINE Floats magnitude(Floats x) { return from_bits(bits(x) & 0x7fffffff); }
KILN_INLINE Floats with_sign_of(Floats positive, Floats x) { return from_bits(bits(positive) | (bits(x) & INT32_MIN)); }

/// 2^x for |x| <= 1/2: a minimax fit.
KILN_INLINE Floats exp2_near_zero(Floats x) {
  return polynomial(x, 0.00132647707F, 0.00967151655F, 0.0555073368F, 0.24022242F, 0.693146978F, 1.0F);
}

/// 2^x for -127 <= x <= 128, which give exactly 0 and infinity.
KILN_INLINE Floats exp2_in_range(Floats x) {
  // Adding this leaves the biased exponent, rounded, in the low bits.
  const Floats shifter = splat(12582912.0F + 127);
  const Floats shifted = x + shifter;
  return exp2_near_zero(x - (shifted - shifter)) * from_bits(bits(shifted) << 23);
}
#ifdef __AVX512F__
KILN_INLINE Floats exp2_of(Floats x) {
  return _mm512_maskz_scalef_ps(kAllLanes, exp2_near_zero(_mm512_maskz_reduce_ps(kAllLanes, x, 8)), nearest(x));
}
#else
KILN_INLINE Floats exp2_of(Floats x) { return exp2_in_range(at_most(at_least(x, splat(-127)), splat(128))); }
#endif
KILN_INLINE Floats exp_of_negative(Floats x) { return exp2_in_range(at_least(x * kLog2E, splat(-127))); }

/// Keeps its accuracy over the whole range, by taking ln 2 in two parts and the power of two in two halves.
KILN_INLINE Floats exponential(Floats x) {
  x = at_most(at_least(x, splat(-104)), splat(89));
  const Floats n = nearest(x * kLog2E);
  const Floats rest = mul_add(n, splat(2.12194440e-4F), mul_add(n, splat(-0.693359375F), x));
  const Words power = __builtin_convertvector(n, Words), half = power >> 1;
  return exp2_near_zero(rest * kLog2E) * from_bits((half + 127) << 23) * from_bits((power - half + 127) << 23);
}

/// a * sigmoid(x)
KILN_INLINE Floats times_sigmoid(Floats a, Floats x) { return a / (1.0F + exp2_of(x * -kLog2E)); }

KILN_INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats t = magnitude(x);
  const Floats series = t * polynomial(t * t, 62.0F / 2835, -17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F);
  return with_sign_of(t < 0.3F ? series : 1.0F - 2.0F / (1.0F + exp2_of(t * (2 * kLog2E))), x);
}

/// The normal distribution's upper tail for t >= 0, from a minimax fit of its logarithm. Past 6 it is taken as 0.
KILN_INLINE Floats normal_tail(Floats t) {
  const Floats tail = exp2_in_range(polynomial(t, 3.28748989e-05F, -0.000760214779F, 0.00802442585F, -0.0532797333F,
                                               -0.458904062F, -1.15114863F, -0.999999015F));
  return from_bits(bits(tail) & (t < 6.0F));
}

KILN_INLINE Floats error_function(Floats x) {
  const Floats t = magnitude(x);
  const Floats series =
      t * 1.12837917F * polynomial(t * t, 1.0F / 9360, -1.0F / 1320, 1.0F / 216, -1.0F / 42, 0.1F, -1.0F / 3, 1.0F);
  return with_sign_of(t >= 0.65F ? 1.0F - 2.0F * normal_tail(t * 1.41421356F) : series, x);
}

KILN_INLINE Floats gelu(Floats x) {
  const Floats t = at_most(magnitude(x), splat(6));
  return mul_add(-t, normal_tail(t), at_least(x, Floats{}));
}

KILN_INLINE Floats gelu_tanh(Floats x) { return times_sigmoid(x, x * polynomial(x * x, 0.0713548163F, 1.59576912F)); }

/// Takes log(1 + e) as 2 atanh(e / (2 + e)).
KILN_INLINE Floats softplus(Floats x) {
  const Floats e = exp_of_negative(-magnitude(x)), z = e / (2.0F + e);
  const Floats series = polynomial(z * z, 2.0F / 13, 2.0F / 11, 2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3, 2.0F);
  return mul_add(z, series, at_least(x, Floats{}));
}

}  // namespace
}  // namespace kiln::cpu
