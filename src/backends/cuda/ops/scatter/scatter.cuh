// Applies `count` updates, which lie as [..., length, inner], to the result. Only those along `length` can meet in one
// element, and each method gives the same bits whatever order its threads run in.
#pragma once

#include "device/prelude.cuh"

/// As in scatter.cpp.
enum ScatterMethod { kInOrder, kLastStays, kFixedPointSum, kAnyOrder };

template <class C>
struct Scatter : Bounds<C::kThreads> {
  using T = typename C::T;
  static constexpr int kWidth = C::kWidth, kPhase = C::kPhase;

  template <class Real>
  static DEV Real checked(const C& p, Real result) {
    if constexpr (C::kReportsOverflow) p.faults.template note_rounding<T>(f32(result));
    return result;
  }

  /// One thread goes along `length`.
  static DEV void in_order(const C& p) {
    p.begin();
    const u32 column = thread_index() * kWidth;
    if (column >= p.columns()) return;
    for (int step = 0; step < p.length(); ++step) {
      const u32 i = (column / p.inner() * p.length() + step) * p.inner() + column % p.inner();
      const int at = p.locate(i);
      if (at < 0) continue;
      Wide<T> update[kWidth], value[kWidth];
      p.read(i, update);
      load<kWidth>(p.result() + at, value);
      UNROLL
      for (int j = 0; j < kWidth; ++j) value[j] = checked(p, C::combine(value[j], update[j]));
      store<kWidth>(p.result() + at, value);
    }
  }

  /// The workspace comes to name, for each slice of the result that is aimed at, the last slice of updates that does
  /// so.
  static DEV void last_stays(const C& p) {
    p.begin();
    const u32 item = thread_index();
    if (item >= p.count() / (kPhase < 2 ? p.slice() : kWidth)) return;
    const u32 i = item * (kPhase < 2 ? p.slice() : kWidth);
    const int at = p.locate(i);
    if (at < 0) return;
    u32& last = static_cast<u32*>(p.workspace)[at / p.slice()];
    if (kPhase == 0) last = 0;
    if (kPhase == 1) atomicMax(&last, item);
    if (kPhase == 2 && last == i / p.slice()) {
      Wide<T> update[kWidth];
      p.read(i, update);
      store<kWidth>(p.result() + at, update);
    }
  }

  /// Integers add up alike in any order. So an element's updates are summed as 64-bit multiples of a power of two,
  /// which the largest of them decides: it keeps at least 31 bits. Beside an infinity, the sum only notes their signs.
  static DEV void fixed_point_sum(const C& p) {
    constexpr u32 kInfinity = 0x7f800000;
    p.begin();
    const u32 i = thread_index();
    u64* sums = static_cast<u64*>(p.workspace);
    u32* peaks = reinterpret_cast<u32*>(sums + p.result_count());
    const auto shift_for = [&](u32 peak) { return 30 + __clz(p.length()) + 126 - int(peak >> 23); };
    if (i >= (kPhase == 0 || kPhase == 3 ? p.result_count() : p.count())) return;
    if (kPhase == 0) {
      sums[i] = peaks[i] = 0;
    } else if (kPhase == 3) {
      const u32 peak = peaks[i];
      if (peak == 0) return;
      f64 sum = ldexp(f64(i64(sums[i])), -shift_for(peak));
      if (peak >= kInfinity) {
        sum = __uint_as_float(peak > kInfinity || sums[i] == 3 ? kInfinity + 1 : kInfinity | u32(sums[i] == 2) << 31);
      }
      p.result()[i] = convert<T>(checked(p, widen(p.result()[i]) + sum));
    } else if (const int at = p.locate(i); at >= 0) {
      f32 update;
      p.read(i, &update);
      if (kPhase == 1) {
        atomicMax(peaks + at, __float_as_uint(update) & ~(1u << 31));
      } else if (peaks[at] < kInfinity) {
        atomicAdd(sums + at, u64(__float2ll_rn(ldexpf(update, shift_for(peaks[at])))));
      } else if (isinf(update)) {
        atomicOr(sums + at, update > 0 ? 1ull : 2ull);
      }
    }
  }

  /// Elements narrower than a word are swapped with the word that holds them.
  static DEV void any_order(const C& p) {
    using Word = Either<sizeof(T) == 8, u64, u32>;
    p.begin();
    const u32 i = thread_index();
    const int at = i < p.count() ? p.locate(i) : -1;
    if (at < 0) return;
    Wide<T> update;
    p.read(i, &update);
    Word* word = reinterpret_cast<Word*>(u64(p.result() + at) / sizeof(Word) * sizeof(Word));
    union {
      Word bits;
      T at[sizeof(Word) / sizeof(T)];
    } next;
    if (C::kAdds && sizeof(T) == sizeof(Word)) {
      next.at[0] = convert<T>(update);
      atomicAdd(word, next.bits);
      return;
    }
    const int place = p.result() + at - reinterpret_cast<T*>(word);
    for (Word seen = *word, expected = ~seen; seen != expected;) {
      next.bits = expected = seen;
      next.at[place] = convert<T>(C::combine(widen(next.at[place]), update));
      seen = atomicCAS(word, expected, next.bits);
    }
  }

  static DEV void run(const C& p) {
    if constexpr (C::kMethod == kInOrder) in_order(p);
    if constexpr (C::kMethod == kLastStays) last_stays(p);
    if constexpr (C::kMethod == kFixedPointSum) fixed_point_sum(p);
    if constexpr (C::kMethod == kAnyOrder) any_order(p);
  }
};
