// The running softmax of attention.cuh, and the merging of its parts.
#pragma once

#include "ops/attention/attention_tile.cuh"

template <class C>
DEV int key_count(const C& p) {
  if constexpr (C::kCached) {
    // The bounds matter only for the tuner's made-up data.
    return p.capacity() - int(min(max(*p.spare(), 0ll), i64(p.capacity())));
  } else {
    return p.capacity();
  }
}

/// A lane holds two queries, 8 apart, and for each a quarter of the scores and of the values.
template <class C, class Multiplier>
struct RunningSoftmax {
  using Tile = AttentionTile<C>;

  Multiplier multiplier;
  f32 peak[2] = {-infinity(), -infinity()}, sum[2] = {}, values[Tile::kPaddedValues / 8][4] = {};
  Vec<typename C::Bias, C::kBiasWidth> bias[2][C::kWarpKeys / 4 / C::kBiasWidth];

  DEV f32 bias_of(int r, int e) const {
    return C::kHasBias ? f32(widen(bias[r][e / C::kBiasWidth].at[e % C::kBiasWidth])) : 0;
  }

  /// Which key a lane's score `e` is for, counted from its first.
  static DEV constexpr int key_of(int e) { return e / 4 * 16 + e % 4; }

  /// Turns the scores of query `r` into weights, and scales what came before them to their maximum.
  template <int kCount, bool kWhole>
  DEV void weigh(f32 (&scores)[kCount / 8][4], int r, int visible) {
    f32 highest = peak[r];
    UNROLL
    for (int e = 0; e < kCount / 4; ++e) {
      f32& score = scores[e / 2][2 * r + e % 2];
      if (!Tile::kLateScale) score = with_bias<C>(scaled_score<C>(score), bias_of(r, e));
      if (!kWhole && key_of(e) >= visible) score = -infinity();
      highest = fmaxf(highest, score);
    }
    highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 1));
    highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 2));
    const f32 base = finite_or_zero(highest), decay = quick_exp2((peak[r] - base) * Tile::kExponent);
    peak[r] = highest;
    sum[r] *= decay;
    UNROLL
    for (int e = 0; e < kCount / 4; ++e) {
      f32& score = scores[e / 2][2 * r + e % 2];
      sum[r] += score =
          quick_exp2(Tile::kLateScale && kSame<typename C::T, f16> ? score * Tile::kExponent - base * Tile::kExponent
                                                                   : (score - base) * Tile::kExponent);
    }
    UNROLL
    for (int e = 0; e < Tile::kPaddedValues / 4; ++e) values[e / 2][2 * r + e % 2] *= decay;
  }

  /// Takes in kCount keys. Of a lane's own only those before `visible` count, unless kWhole. A warp without
  /// queries only keeps its group company.
  template <int kCount, bool kWhole>
  DEV void add(const char* keys, bool has_queries, const int (&visible)[2]) {
    f32 scores[kCount / 8][4] = {};
    multiplier.template multiply_keys<kCount>(scores, keys);
    if (!Tile::kWarpgroups || has_queries) {
      weigh<kCount, kWhole>(scores, 0, visible[0]);
      weigh<kCount, kWhole>(scores, 1, visible[1]);
    }
    multiplier.template multiply_values<kCount>(values, scores, keys + Tile::kKeys * Tile::kKeyBytes);
  }

  DEV void save(f32* results) {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      f32* row = results + (threadIdx.x / 4 % 8 + 8 * r) * Tile::kResultPitch;
      sum[r] += __shfl_xor_sync(~0u, sum[r], 1);
      sum[r] += __shfl_xor_sync(~0u, sum[r], 2);
      if (threadIdx.x % 4 == 0) row[Tile::kPaddedValues] = peak[r], row[Tile::kPaddedValues + 1] = sum[r];
      UNROLL
      for (int d = 0; d < Tile::kPaddedValues / 8; ++d) store<2>(row + d * 8 + threadIdx.x % 4 * 2, values[d] + 2 * r);
    }
  }
};

/// 8 values of one query, weighted by some of its keys.
template <class C>
struct Partial {
  using Tile = AttentionTile<C>;

  f32 peak = -infinity(), sum = 0, values[8] = {};

  Partial() = default;

  /// Merges `count` rows of results that lie `pitch` apart.
  DEV Partial(const f32* row, int pitch, int count, int column) {
    UNROLL
    for (int w = 0; w < count; ++w) peak = fmaxf(peak, row[w * pitch + Tile::kPaddedValues]);
    UNROLL
    for (int w = 0; w < count; ++w) {
      const f32 share =
          count == 1 ? 1 : quick_exp2((row[w * pitch + Tile::kPaddedValues] - finite_or_zero(peak)) * Tile::kExponent);
      f32 part[8];
      load<8>(row + w * pitch + column, part);
      sum += share * row[w * pitch + Tile::kPaddedValues + 1];
      UNROLL
      for (int j = 0; j < 8; ++j) values[j] += share * part[j];
    }
  }

  DEV void absorb(const Partial& other) {
    const f32 highest = fmaxf(peak, other.peak), base = finite_or_zero(highest);
    const f32 own = quick_exp2((peak - base) * Tile::kExponent),
              others = quick_exp2((other.peak - base) * Tile::kExponent);
    peak = highest;
    sum = sum * own + other.sum * others;
    UNROLL
    for (int j = 0; j < 8; ++j) values[j] = values[j] * own + other.values[j] * others;
  }

  DEV void save(f32* row, int column) const {
    store<8>(row + column, values);
    if (column == 0) row[Tile::kPaddedValues] = peak, row[Tile::kPaddedValues + 1] = sum;
  }

  DEV void finish(const C& p, int i, const Extras<C, 8>& extras, bool has_keys) {
    const f32 factor = share_of_one<C>(sum, has_keys);
    UNROLL
    for (f32& value : values) note_result(p, value *= factor);
    p.write(i, extras, values);
  }
};
