// The running softmax of attention_pipeline.cuh. A lane holds two queries, 8 apart, and of every 8 keys two neighbours.
#pragma once

#include "ops/attention/attention_score.cuh"
#include "ops/attention/pipeline_memory.cuh"

template <class C>
struct PipelineSoftmax {
  using Tile = QueryTile<C>;
  static constexpr int kKeys = Tile::kKeys, kPaddedValues = divide_up(C::kValues, 16) * 16;
  using Scores = f32[kKeys / 8][4];
  using Values = f32[kPaddedValues / 8][4];

  const C& p;
  const Tile& tile;
  const int query;
  const bool adds_bias;
  KeySpan spans[2];
  f32 peak[2] = {-infinity(), -infinity()}, sum[2] = {}, offset[2] = {}, decay[2] = {};
  bool has_risen = false, has_large_peak = false;  // In any query of the warp.

  DEV PipelineSoftmax(const C& params, const Tile& tile, int warp, bool is_plain)
      : p(params),
        tile(tile),
        query(tile.first + warp * 16 + threadIdx.x / 4 % 8),
        adds_bias(C::kReadsBias && !is_plain) {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      spans[r] = {0, p.capacity()};
      if constexpr (C::kHasSpans) {
        if (is_plain) spans[r] = *p.span(tile.batch, row(r));
      }
      spans[r] = Tile::visible(p, spans[r], row(r));
    }
  }

  DEV int row(int r) const { return min(query + 8 * r, p.queries() - 1); }
  DEV bool scales_late() const { return kCanScaleLate<C> && !adds_bias; }
  DEV f32 exponent() const { return scales_late() ? f32(C::kScale) * kLog2E : kLog2E; }

  DEV void add_bias(Scores& scores, int first_key) const {
    constexpr int kWidth = smaller(C::kBiasWidth, 2);
    UNROLL
    for (int e = 0; e < kKeys / 4; e += kWidth) {
      int key = first_key + e / 2 * 8 + threadIdx.x % 4 * 2 + e % 2;
      if (p.capacity() % kKeys != 0) key = min(key, p.capacity() - kWidth);
      UNROLL
      for (int r = 0; r < 2; ++r) {
        const auto bias = p.bias(tile.batch, tile.head, row(r), key, Width<kWidth>());
        UNROLL
        for (int j = 0; j < kWidth; ++j) {
          f32& score = scores[e / 2][2 * r + e % 2 + j];
          score = with_bias<C>(score, widen(bias.at[j]));
        }
      }
    }
  }

  DEV void hide(Scores& scores, int first_key) const {
    const auto is_cut = [&](KeySpan span) {
      return (C::kHasSpans && first_key < span.first) || first_key + kKeys > span.end;
    };
    if (!C::kHasSpans && !C::kCausal && p.capacity() % kKeys == 0) return;
    if (!__any_sync(~0u, is_cut(spans[0]) || is_cut(spans[1]))) return;
    const int own = first_key + threadIdx.x % 4 * 2;
    UNROLL
    for (int i = 0; i < kKeys / 2; ++i) {
      const KeySpan span = spans[i / 2 % 2];
      const int key = i / 4 * 8 + i % 2;
      if ((C::kHasSpans && key < span.first - own) || key >= span.end - own) scores[i / 4][i % 4] = -infinity();
    }
  }

  /// Turns products into weights.
  DEV void weigh(Scores& scores, int first_key) {
    if (!scales_late()) {
      UNROLL
      for (int i = 0; i < kKeys / 2; ++i) scores[i / 4][i % 4] = scaled_score<C>(scores[i / 4][i % 4]);
      if constexpr (C::kReadsBias) {
        if (adds_bias) add_bias(scores, first_key);
      }
    }
    hide(scores, first_key);
    f32 top[2];
    UNROLL
    for (int r = 0; r < 2; ++r) {
      f32 highest[2] = {scores[0][2 * r], scores[0][2 * r + 1]};
      UNROLL
      for (int e = 2; e < kKeys / 4; ++e) highest[e % 2] = fmaxf(highest[e % 2], scores[e / 2][2 * r + e % 2]);
      top[r] = fmaxf(highest[0], highest[1]);
    }
    // Weights of up to 2^8 fit in any type, so the peak may lag that far, and most tiles leave it alone.
    has_risen = __any_sync(~0u, fmaxf(top[0] - peak[0], top[1] - peak[1]) * exponent() > 8);
    if (has_risen) raise_peaks(top);
    if (has_large_peak) {
      UNROLL
      for (int i = 0; i < kKeys / 2; ++i) scores[i / 4][i % 4] -= finite_or_zero(peak[i / 2 % 2]);
      hold(scores);
    }
    UNROLL
    for (int i = 0; i < kKeys / 2; ++i) {
      f32& score = scores[i / 4][i % 4];
      sum[i / 2 % 2] += score = quick_exp2(score * exponent() - offset[i / 2 % 2]);
    }
  }

  DEV void raise_peaks(f32 (&top)[2]) {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      top[r] = fmaxf(top[r], __shfl_xor_sync(~0u, top[r], 1));
      top[r] = fmaxf(fmaxf(top[r], __shfl_xor_sync(~0u, top[r], 2)), peak[r]);
      decay[r] = quick_exp2((peak[r] - finite_or_zero(top[r])) * exponent());
      sum[r] *= decay[r];
      peak[r] = top[r], offset[r] = finite_or_zero(top[r]) * exponent();
    }
    // One multiply-add scales and shifts a score, unless the rounding of a large shift would show.
    has_large_peak = __any_sync(~0u, fmaxf(fabsf(offset[0]), fabsf(offset[1])) > 256);
    if (has_large_peak) offset[0] = offset[1] = 0;
  }

  /// Scales what came before the last tile to its peaks.
  DEV void fade(Values& values) const {
    if (!has_risen) return;
    UNROLL
    for (int i = 0; i < kPaddedValues / 2; ++i) values[i / 4][i % 4] *= decay[i / 2 % 2];
    hold(values);
  }

  /// Neighbouring lanes trade values, so that each writes four and a row's lanes whole sectors.
  DEV void finish(const Values& values) {
    const bool is_odd = threadIdx.x % 2;
    UNROLL
    for (int r = 0; r < 2; ++r) {
      sum[r] += __shfl_xor_sync(~0u, sum[r], 1);
      sum[r] += __shfl_xor_sync(~0u, sum[r], 2);
      const f32 factor = share_of_one<C>(sum[r], p.capacity() > 0);
      const int start = ((tile.batch * p.queries() + row(r)) * p.heads() + tile.head) * C::kValues;
      UNROLL
      for (int j = 0; j < kPaddedValues / 8; j += 2) {
        f32 results[4];
        UNROLL
        for (int e = 0; e < 2; ++e) {
          const f32 low = values[j][2 * r + e] * factor, high = values[j + 1][2 * r + e] * factor;
          const f32 received = __shfl_xor_sync(~0u, is_odd ? low : high, 1);
          results[e] = is_odd ? received : low, results[2 + e] = is_odd ? high : received;
        }
        const int column = (j + is_odd) * 8 + (threadIdx.x & 2) * 2;
        if (query + 8 * r >= p.queries() || (j * 8 + 16 > C::kValues && is_odd)) continue;
        UNROLL
        for (const f32 result : results) note_result(p, result);
        Extras<C, 4> extras;
        p.fetch(start + column, extras);
        p.write(start + column, extras, results);
      }
    }
  }
};
