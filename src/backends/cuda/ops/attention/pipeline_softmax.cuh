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
  f32 peak[2] = {-infinity(), -infinity()}, sum[2] = {}, decay[2];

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
        for (int j = 0; j < kWidth; ++j) scores[e / 2][2 * r + e % 2 + j] += f32(widen(bias.at[j]));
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

  /// Turns products into weights, and sets the `decay` of what came before them.
  DEV void weigh(Scores& scores, int first_key) {
    if (!scales_late()) {
      UNROLL
      for (int i = 0; i < kKeys / 2; ++i) scores[i / 4][i % 4] = scaled_score<C>(scores[i / 4][i % 4]);
      if constexpr (C::kReadsBias) {
        if (adds_bias) add_bias(scores, first_key);
      }
    }
    hide(scores, first_key);
    const f32 exponent = scales_late() ? f32(C::kScale) * kLog2E : kLog2E;
    f32 base[2], offset[2];
    UNROLL
    for (int r = 0; r < 2; ++r) {
      f32 highest[2] = {peak[r], scores[0][2 * r + 1]};
      UNROLL
      for (int e = 0; e < kKeys / 4; ++e) {
        if (e != 1) highest[e % 2] = fmaxf(highest[e % 2], scores[e / 2][2 * r + e % 2]);
      }
      f32 top = fmaxf(highest[0], highest[1]);
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
      base[r] = finite_or_zero(top), offset[r] = base[r] * exponent;
      decay[r] = quick_exp2((peak[r] - base[r]) * exponent);
      peak[r] = top;
    }
    // One multiply-add scales and shifts a score, unless the rounding of a large shift would show.
    constexpr f32 kLargestOffset = 256;
    if (__any_sync(~0u, fmaxf(fabsf(offset[0]), fabsf(offset[1])) > kLargestOffset)) {
      UNROLL
      for (int i = 0; i < kKeys / 2; ++i) scores[i / 4][i % 4] -= base[i / 2 % 2];
      hold(scores);
      offset[0] = offset[1] = 0;
    }
    UNROLL
    for (int r = 0; r < 2; ++r) sum[r] *= decay[r];
    UNROLL
    for (int i = 0; i < kKeys / 2; ++i) {
      f32& score = scores[i / 4][i % 4];
      sum[i / 2 % 2] += score = quick_exp2(score * exponent - offset[i / 2 % 2]);
    }
  }

  DEV void fade(Values& values) const {
    UNROLL
    for (int i = 0; i < kPaddedValues / 2; ++i) values[i / 4][i % 4] *= decay[i / 2 % 2];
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
        Extras<C, 4> extras;
        p.fetch(start + column, extras);
        p.write(start + column, extras, results);
      }
    }
  }
};
