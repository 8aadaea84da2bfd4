// Writes several parts, each by threads of its own: new rows of caches, or the queries that will attend to them.
#pragma once

#include "device/prelude.cuh"

/// How far before its last possible place an Append starts. It is read from the device, so one graph serves every step.
DEV int spare_elements(const i64* spare, int stride, int most) {
  return int(min(max(*spare, 0ll) * stride, i64(most)));  // The bounds matter only for the tuner's made-up data.
}

/// Leaves `thread` counting from the first thread of the next part.
template <class T, int kWidth, class Read, class Address>
DEV void write_part(int& thread, int threads, Read read, Address address_of) {
  if (thread >= 0 && thread < threads) {
    T* to = address_of(thread * kWidth);
    Wide<T> x[kWidth];
    read(thread * kWidth, x);
    store<kWidth>(to, x);
  }
  thread -= threads;
}

template <class C>
struct Append : Bounds<C::kThreads> {
  static DEV void run(const C& p) {
    p.begin();
    p.write_parts(thread_index());
  }
};
