// The numbers of reference/random.cpp. Phase 0 draws a pair in each thread. Phase 1 counts the draw in the state, on
// the device, so that every launch of a CUDA graph draws afresh.
#pragma once

#include "device/prelude.cuh"

/// Philox4x32-10, on a counter of two words.
DEV void philox(u64 key, u64 (&words)[2]) {
  uint4 x = {u32(words[0]), u32(words[0] >> 32), u32(words[1]), u32(words[1] >> 32)};
  UNROLL
  for (u32 round = 0; round < 10; ++round) {
    x = {__umulhi(0xCD9E8D57u, x.z) ^ x.y ^ (u32(key) + round * 0x9E3779B9u), 0xCD9E8D57u * x.z,
         __umulhi(0xD2511F53u, x.x) ^ x.w ^ (u32(key >> 32) + round * 0xBB67AE85u), 0xD2511F53u * x.x};
  }
  words[0] = u64(x.y) << 32 | x.x;
  words[1] = u64(x.w) << 32 | x.z;
}

template <class C>
struct Random : Bounds<C::kThreads> {
  using T = typename C::T;

  static DEV void draw(const C& p) {
    const u32 i = 2 * thread_index();
    if (i >= p.count()) return;
    u64 bits[2] = {thread_index(), u64(p.state()[1])};
    philox(p.state()[0], bits);
    constexpr int kDigits = C::kNormal || sizeof(T) == 8 ? 53 : 24;
    f64 first = f64(bits[0] >> (64 - kDigits)) / (1ull << kDigits);
    f64 second = f64(bits[1] >> (64 - kDigits)) / (1ull << kDigits);
    if (C::kNormal) {
      const f64 radius = sqrt(-2 * log(1 - first));
      sincospi(2 * second, &second, &first);
      first *= radius;
      second *= radius;
    }
    p.result()[i] = T(first);
    if (i + 1 < p.count()) p.result()[i + 1] = T(second);
  }

  static DEV void count_draw(const C& p) { ++const_cast<i64*>(p.state())[1]; }

  static DEV void run(const C& p) {
    p.begin();
    if constexpr (C::kPhase == 0) {
      draw(p);
    } else {
      count_draw(p);
    }
  }
};
