// Most masks let a query see one run of keys, unchanged, and hide the rest: causal ones, windows, padding, packed
// documents. Attention then needs only the ends of that run, and skips the keys outside it.
#pragma once

#include "device/prelude.cuh"

/// As in constant_masks.cpp. `first` is negative for a row that is no such mask, and else beyond `end` if it sees no
/// key.
struct alignas(8) KeySpan {
  int first, end;

  DEV bool is_plain() const { return first >= 0; }
};

constexpr int kBeyondAllKeys = 0x7fffffff;

/// The least span around those of a whole warp.
DEV KeySpan span_around(KeySpan span) {
  UNROLL
  for (int mask = 1; mask < 32; mask *= 2) {
    const KeySpan other = shuffle_xor(span, mask);
    span = {min(span.first, other.first), max(span.end, other.end)};
  }
  return span;
}

/// The least span around those of kCount queries. A whole warp calls it.
template <int kCount, class C>
DEV KeySpan span_of_queries(const C& p, int batch, int first) {
  KeySpan all = {kBeyondAllKeys, 0};
  UNROLL
  for (int i = 0; i < kCount; i += 32) {
    const KeySpan span = *p.span(batch, min(first + min(i + int(threadIdx.x % 32), kCount - 1), p.queries() - 1));
    all = {min(all.first, span.first), max(all.end, span.end)};
  }
  if constexpr (C::kPacked) {
    // The tuner runs layers out of order, so the spans may be anything. True ones lie within these bounds.
    const int lowest = max(first - p.longest_span(), 0), highest = min(first + kCount + p.longest_span(), p.capacity());
    all = {min(max(all.first, lowest), highest), min(all.end, highest)};
  }
  return span_around(all);
}

/// Of packed sequences: the span, with the bits of `first` inverted if any of its keys has a bias. A whole warp calls
/// it.
template <class C>
DEV KeySpan marked_if_biased(const C& p, KeySpan span) {
  bool is_biased = false;
#pragma unroll 8
  for (int key = span.first + threadIdx.x % 32; key < span.end; key += 32) is_biased |= p.key_bias(key) != 0;
  return {__any_sync(~0u, is_biased) ? ~span.first : span.first, span.end};
}

/// Finds the span of each row of a mask, with a warp for each.
template <class C>
struct KeySpans : Bounds<128> {
  static constexpr int kWidth = C::kBiasWidth, kTogether = 8;

  static DEV void run(const C& p) {
    p.begin();
    const int row = thread_index() / 32, batch = row / p.mask_queries(), query = row % p.mask_queries();
    if (row >= p.mask_rows()) return;
    KeySpan zeros = {kBeyondAllKeys, 0};
    int count = 0;
    bool has_other = false, has_finite = false;
    NO_UNROLL
    for (int start = threadIdx.x % 32 * kWidth; start < p.capacity(); start += 32 * kWidth * kTogether) {
      Vec<typename C::Bias, kWidth> parts[kTogether];
      UNROLL
      for (int i = 0; i < kTogether; ++i) {
        parts[i] = p.bias(batch, 0, query, min(start + i * 32 * kWidth, p.capacity() - kWidth), Width<kWidth>());
      }
      UNROLL
      for (int i = 0; i < kTogether * kWidth; ++i) {
        const int key = start + i / kWidth * 32 * kWidth + i % kWidth;
        const f32 bias = widen(parts[i / kWidth].at[i % kWidth]);
        const bool is_zero = bias == 0 && key < p.capacity();
        zeros = {is_zero ? min(zeros.first, key) : zeros.first, is_zero ? key + 1 : zeros.end};
        count += is_zero;
        has_other |= bias != 0 && !(bias <= p.hiding_bias());
        has_finite |= bias != -infinity();
      }
    }
    zeros = span_around(zeros);
    UNROLL
    for (int mask = 1; mask < 32; mask *= 2) count += shuffle_xor(count, mask);
    // Finite numbers hide a key only beside one that is seen.
    const bool fails = count == 0 ? has_finite : has_other || count != zeros.end - zeros.first;
    if (__any_sync(~0u, fails)) zeros = {-1, p.capacity()};
    if (threadIdx.x % 32 == 0) static_cast<KeySpan*>(p.workspace)[row] = zeros;
  }
};
