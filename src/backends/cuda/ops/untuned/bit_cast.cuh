#pragma once

#include "device/prelude.cuh"

/// Copies `count` elements bit for bit.
template <class C>
struct BitCast : Bounds<C::kThreads> {
  static DEV void run(const C& p) {
    p.begin();
    if (thread_index() < p.count())
      p.result()[thread_index()] = reinterpret_cast<const typename C::T*>(p.source())[thread_index()];
  }
};
