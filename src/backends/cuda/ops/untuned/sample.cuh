// Picks a token from each row of logits, as reference/sample.hpp describes. One cluster of blocks takes a row.
#pragma once

#include "device/team.cuh"

template <class C>
struct Sample : Bounds<C::kThreads> {
  using Row = Team<C::kThreads, 1, C::kCluster>;
  static constexpr int kWidth = C::kWidth;

  /// Calls `visit(first)` for each vector of tokens that is the thread's own. It reads back only weights that it wrote.
  template <class Visit>
  static DEV void each_vector(const C& p, Visit visit) {
#pragma unroll 4
    for (int first = Row::lane() * kWidth; first < p.vocabulary(); first += Row::kLanes * kWidth) visit(first);
  }

  template <class Visit>
  static DEV void each_logit(const C& p, Visit visit) {
    each_vector(p, [&](int first) INLINED {
      Wide<typename C::T> logits[kWidth];
      p.read(Row::index() * p.vocabulary() + first, logits);
      UNROLL
      for (int j = 0; j < kWidth; ++j) visit(first + j, f32(logits[j]));
    });
  }

  /// The number of the weights from `threshold` up, or their sum, among the tokens before `end`.
  template <bool kCounts>
  static DEV u64 measure(const C& p, const u32* weights, int end, u32 threshold) {
    u64 total[1] = {};
    each_vector(p, [&](int first) INLINED {
      constexpr int kLoaded = smaller(kWidth, 4);
      u32 own[kWidth];
      UNROLL
      for (int j = 0; j < kWidth; j += kLoaded) load<kLoaded>(weights + first + j, own + j);
      UNROLL
      for (int j = 0; j < kWidth; ++j) total[0] += first + j >= end || own[j] < threshold ? 0 : kCounts ? 1 : own[j];
    });
    Row::merge_all(total, 0ull, [](u64 a, u64 b) { return a + b; });
    return total[0];
  }

  template <bool kCounts>
  static DEV u32 highest_threshold(const C& p, const u32* weights, f64 needed) {
    u32 threshold = 0;
    NO_UNROLL
    for (u32 bit = 1u << 31; bit != 0; bit /= 2) {
      if (f64(measure<kCounts>(p, weights, p.vocabulary(), threshold | bit)) >= needed) threshold |= bit;
    }
    return threshold;
  }

  struct Best {
    f32 logit;
    int token;
  };

  static DEV void run(const C& p) {
    p.begin();
    f32 draw[4];
    UNROLL
    for (int j = 0; j < 4; ++j) draw[j] = p.draws()[Row::index() * 4 + j];
    const f32 temperature = draw[0], top_k = draw[1], top_p = draw[2], uniform = draw[3];

    // A NaN counts as infinite, which allows no token either.
    const auto better = [](Best a, Best b) {
      return a.logit > b.logit || (a.logit == b.logit && a.token < b.token) ? a : b;
    };
    const Best none = {-infinity(), 0};
    Best best[1] = {none};
    each_logit(p, [&](int token, f32 logit)
                      INLINED { best[0] = better(best[0], {logit == logit ? logit : infinity(), token}); });
    Row::merge_all(best, none, better);
    int token = fabsf(best[0].logit) == infinity() ? -1 : best[0].token;

    if (token >= 0 && temperature > 0) {
      u32* weights = static_cast<u32*>(p.workspace) + Row::index() * p.vocabulary();
      each_logit(p, [&](int at, f32 logit)
                        INLINED { weights[at] = u32(expf((logit - best[0].logit) / temperature) * 0x1p31f); });
      u32 threshold = top_k >= 1 ? highest_threshold<true>(p, weights, top_k) : 0;
      if (top_p < 1) {
        const f64 needed = fmax(top_p * f64(measure<false>(p, weights, p.vocabulary(), threshold)), 1.0);
        threshold = highest_threshold<false>(p, weights, needed);
      }
      // The drawn token is the last one before which the weights sum to no more than `left`.
      const u64 left = u64(uniform * f64(measure<false>(p, weights, p.vocabulary(), threshold)));
      token = 0;
      NO_UNROLL
      for (int span = p.vocabulary(); span > 1;) {
        const int half = span / 2;
        const bool is_later = measure<false>(p, weights, token + half, threshold) <= left;
        if (is_later) token += half;
        span = is_later ? span - half : half;
      }
    }
    if (Row::lane() == 0) p.tokens()[Row::index()] = token;
  }
};
