#pragma once

#include "device/prelude.cuh"

/// Writes what `read` gives: `count` elements, kWidth a thread.
template <class C>
struct Elementwise : Bounds<C::kThreads> {
  static DEV void run(const C& p) {
    p.begin();
    const u32 i = thread_index() * C::kWidth;
    if (i >= p.count()) return;
    typename C::Computed x[C::kWidth];
    p.read(i, x);
    p.write(i, {}, x);
  }
};
