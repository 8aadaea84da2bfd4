// The arithmetic that all forms of attention share.
#pragma once

#include "device/prelude.cuh"

DEV f32 finite_or_zero(f32 peak) { return peak == -infinity() ? 0 : peak; }

/// Whether the scale can join the exponent's. Beside a bias it cannot: float's lowest, a usual mask, would overflow.
template <class C>
constexpr bool kCanScaleLate = C::kSoftcap == 0 && C::kScale > 1e-9 && C::kScale < 1e9;

template <class C>
DEV f32 scaled_score(f32 product) {
  const f32 score = product * f32(C::kScale), cap = C::kSoftcap;
  return cap > 0 ? cap * tanhf(score * (1 / cap)) : score;
}

/// `kSelectedBias` is 0 unless the bias stands for a Where.
template <class C>
DEV f32 with_bias(f32 score, f32 bias) {
  return C::kSelectedBias < 0 && bias < f32(C::kSelectedBias) ? bias : score + bias;
}

/// What a query's values are multiplied by, when its weights add up to `sum`.
template <class C>
DEV f32 share_of_one(f32 sum, bool has_keys) {
  return sum == 0 && (C::kZeroHidden || !has_keys) ? 0 : quick_reciprocal(sum);
}

/// A tile of keys may hold several packed sequences, and a weight of zero does not keep the others' NaNs out.
template <class C>
DEV void note_result(const C& p, f32 result) {
  if constexpr (C::kPacked) p.faults.note(result != result, Fault::kSpreadNan);
}

/// Makes the results of one product the left operand of the next.
template <class T, int kBlocks>
DEV void round_weights(const f32 (&scores)[2 * kBlocks][4], u32 (&weights)[kBlocks][4]) {
  UNROLL
  for (int i = 0; i < kBlocks * 4; ++i) {
    weights[i / 4][i % 4] = pack_pair<T>(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
  }
}
