// The first k of the middle axis of [..., length, inner], in order. Phase 0 gives each row a block, which finds the
// k-th entry by its bytes and lists all up to it in the workspace; phase 1 puts each of those in its place.
#pragma once

#include "device/prelude.cuh"

/// Entries sort by ascending key and then index, so no two are equal.
struct Entry {
  u64 key;
  u32 index;

  DEV bool operator<=(const Entry& other) const {
    return key < other.key || (key == other.key && index <= other.index);
  }
};

template <class C>
struct TopK : Bounds<C::kThreads> {
  using T = typename C::T;
  using Bits = Either<sizeof(T) == 8, u64, u32>;
  static constexpr int kKeyBytes = sizeof(Bits);

  /// NaN is above every number, and the two zeros are equal.
  static DEV Bits sort_key(Wide<T> x) {
    constexpr Bits kTop = Bits(1) << (8 * kKeyBytes - 1);
    Bits key = 0;
    if constexpr (kIsFloat<T>) {
      memcpy(&key, &x, sizeof x);
      key = x != x ? ~Bits(0) : x == 0 ? kTop : key & kTop ? ~key : key | kTop;
    } else {
      key = Bits(x) ^ (kIsSigned<T> ? kTop : 0);
    }
    return C::kLargest ? ~key : key;
  }

  static DEV Wide<T> element(const C& p, u32 row, u32 index) {
    Wide<T> x;
    p.read((row / p.inner() * p.length() + index) * p.inner() + row % p.inner(), &x);
    return x;
  }

  static DEV void list_entries(const C& p) {
    __shared__ u32 counts[256], chosen, wanted, listed;
    const u32 row = blockIdx.x;
    p.begin();
    if (threadIdx.x == 0) wanted = p.k(), listed = 0;
    // The bytes found so far of the last entry that is wanted, and which those are.
    Entry last = {0, 0}, known = {0, 0};
    for (int byte = kKeyBytes + 3; byte >= 0; --byte) {
      const int shift = 8 * (byte < 4 ? byte : byte - 4);
      for (int bin = threadIdx.x; bin < 256; bin += C::kThreads) counts[bin] = 0;
      __syncthreads();
      for (u32 index = threadIdx.x; index < p.length(); index += C::kThreads) {
        const u64 key = sort_key(element(p, row, index));
        if ((key & known.key) != last.key || (index & known.index) != last.index) continue;
        atomicAdd(&counts[(byte < 4 ? index : key) >> shift & 255], 1);
      }
      __syncthreads();
      if (threadIdx.x == 0) {
        u32 bin = 0, left = wanted;
        for (; counts[bin] < left; ++bin) left -= counts[bin];
        chosen = bin;
        wanted = left == counts[bin] ? 0 : left;
      }
      __syncthreads();
      if (byte < 4)
        last.index |= chosen << shift, known.index |= 255u << shift;
      else
        last.key |= u64(chosen) << shift, known.key |= 255ull << shift;
      if (wanted == 0) break;  // Everything in this bin is wanted.
    }
    last = {last.key | Bits(~known.key), last.index | ~known.index};
    for (u32 index = threadIdx.x; index < p.length(); index += C::kThreads) {
      const Entry entry = {sort_key(element(p, row, index)), index};
      if (entry <= last) static_cast<Entry*>(p.workspace)[row * p.k() + atomicAdd(&listed, 1)] = entry;
    }
  }

  static DEV void place_entries(const C& p) {
    p.begin();
    if (thread_index() >= p.rows() * p.k()) return;
    const u32 row = thread_index() / p.k();
    const Entry* entries = static_cast<const Entry*>(p.workspace) + row * p.k();
    const Entry mine = entries[thread_index() % p.k()];
    int place = -1;
    for (int other = 0; other < p.k(); ++other) place += entries[other] <= mine;
    const int i = (row / p.inner() * p.k() + place) * p.inner() + row % p.inner();
    p.values()[i] = convert<T>(element(p, row, mine.index));
    p.indices()[i] = mine.index;
  }

  static DEV void run(const C& p) {
    if constexpr (C::kPhase == 0) {
      list_entries(p);
    } else {
      place_entries(p);
    }
  }
};
