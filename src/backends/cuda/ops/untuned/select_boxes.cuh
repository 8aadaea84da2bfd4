// Non-maximum suppression with kCount results an image. Phase 0 clears the counters, and phase 1 lists the scores above
// the threshold. Phase 2 gives each image a block, which takes that list from its best score down in batches, a
// candidate to a thread, until it has kept enough.
#pragma once

#include "device/prelude.cuh"

template <class C>
struct SelectBoxes : Bounds<C::kThreads> {
  static constexpr int kThreads = C::kThreads;

  struct Box {
    f32 low[2], high[2], area;
    int label;

    DEV bool is_hidden_by(const Box& other) const {
      if (!C::kAcrossClasses && label != other.label) return false;
      const auto common = [&](int axis) INLINED {
        return fmaxf(fminf(high[axis], other.high[axis]) - fmaxf(low[axis], other.low[axis]), 0);
      };
      // Without fused multiply-adds, so that an overlap at the threshold falls as it does on the host.
      const f32 shared = __fmul_rn(common(0), common(1));
      return (shared > 0 ? __fdiv_rn(shared, area + other.area - shared) : 0) > C::most_overlap();
    }
  };

  /// The parts of the workspace, each of which has an entry for every image.
  struct Lists {
    u64* keys;  // A candidate's position below its score, coded so that the best has the least key.
    Box* kept;
    u32 *lengths, *visits;

    DEV Lists(const C& p)
        : keys(static_cast<u64*>(p.workspace)),
          kept(reinterpret_cast<Box*>(keys + p.images() * p.anchors() * p.classes())),
          lengths(reinterpret_cast<u32*>(kept + p.images() * C::kCount)),
          visits(lengths + p.images()) {}
  };

  static DEV void clear_counters(const C& p) {
    p.begin();
    if (thread_index() < p.images() * (1 + p.classes())) Lists(p).lengths[thread_index()] = 0;
  }

  static DEV void list_scores(const C& p) {
    p.begin();
    const u32 i = thread_index(), each = p.anchors() * p.classes();
    if (i >= p.images() * each) return;
    f32 score;
    p.read_score(i, &score);
    if (!(score > C::least_score())) return;
    const u32 image = i / each, bits = score == 0 ? 0 : __float_as_uint(score);
    const u32 descending = score < 0 ? bits : 0x7fffffff - bits;
    // One atomic for all the threads of a warp that list a score of this image.
    const u32 peers = __match_any_sync(__activemask(), image), lane = threadIdx.x % 32, leader = __ffs(peers) - 1;
    const Lists lists(p);
    const u32 first = __shfl_sync(peers, lane == leader ? atomicAdd(lists.lengths + image, __popc(peers)) : 0, leader);
    lists.keys[image * each + first + __popc(peers & ((1u << lane) - 1))] = u64(descending) << 32 | i % each;
  }

  static constexpr u64 kNoKey = ~0ull;

  /// A key such that from kThreads / 4 to kThreads of `keys` lie from `start` up to it. More than kThreads lie beyond
  /// `start`. It is found a byte at a time.
  static DEV u64 find_batch_end(const u64* keys, u32 length, u64 start) {
    __shared__ u32 counts[256], chosen, taken;
    if (threadIdx.x == 0) taken = 0;
    u64 end = 0;
    for (int shift = 56;; shift -= 8) {
      if (threadIdx.x < 256) counts[threadIdx.x] = 0;
      __syncthreads();
      for (u32 i = threadIdx.x; i < length; i += kThreads) {
        const u64 key = keys[i];
        if (key >= start && (key ^ end) >> shift < 256) atomicAdd(&counts[key >> shift & 255], 1);
      }
      __syncthreads();
      if (threadIdx.x == 0) {
        u32 bin = 0, total = taken;
        for (; total + counts[bin] <= kThreads; ++bin) total += counts[bin];
        chosen = bin;
        taken = total;
      }
      __syncthreads();
      end |= u64(chosen) << shift;
      if (taken >= kThreads / 4) return end;
    }
  }

  /// Gives the threads the keys from `start` up to `end` in ascending order, and kNoKey after them.
  static DEV u64 sorted_key(const u64* keys, u32 length, u64 start, u64 end, u32& size) {
    __shared__ u64 batch[kThreads];
    __shared__ u32 listed;
    if (threadIdx.x == 0) listed = 0;
    batch[threadIdx.x] = kNoKey;
    __syncthreads();
    for (u32 i = threadIdx.x; i < length; i += kThreads) {
      if (keys[i] >= start && keys[i] < end) batch[atomicAdd(&listed, 1)] = keys[i];
    }
    __syncthreads();
    size = listed;
    // A bitonic sort.
    u64 key = batch[threadIdx.x];
    for (u32 run = 2; run < 2 * size; run *= 2) {
      for (u32 gap = run / 2; gap > 0; gap /= 2) {
        u64 other;
        if (gap < 32) {
          other = __shfl_xor_sync(~0u, key, gap);
        } else {
          __syncthreads();
          batch[threadIdx.x] = key;
          __syncthreads();
          other = batch[threadIdx.x ^ gap];
        }
        const bool takes_less = ((threadIdx.x & gap) == 0) == ((threadIdx.x & run) == 0);
        if (takes_less == other < key) key = other;
      }
    }
    return key;
  }

  static DEV Box box_at(const C& p, u32 image, u32 at) {
    f32 corners[4];
    p.read_corners(((image * p.anchors() + at / p.classes()) * p.shapes() + at % p.shapes()) * 4, corners);
    Box box = {{fminf(corners[0], corners[2]), fminf(corners[1], corners[3])},
               {fmaxf(corners[0], corners[2]), fmaxf(corners[1], corners[3])}};
    box.area = __fmul_rn(box.high[0] - box.low[0] + C::side_padding(), box.high[1] - box.low[1] + C::side_padding());
    box.label = at % p.classes();
    return box;
  }

  /// The lowest thread that is `alive`, or -1. `turn` must alternate.
  static DEV int first_alive(bool alive, int turn) {
    static_assert(kThreads == 32 * 32, "each lane looks at one warp");
    __shared__ u32 masks[2][32];
    const u32 own = __ballot_sync(~0u, alive);
    if (threadIdx.x % 32 == 0) masks[turn][threadIdx.x / 32] = own;
    __syncthreads();
    const int warp = __ffs(__ballot_sync(~0u, masks[turn][threadIdx.x % 32] != 0)) - 1;
    return warp < 0 ? -1 : 32 * warp + __ffs(masks[turn][warp]) - 1;
  }

  static DEV void select(const C& p) {
    __shared__ Box boxes[kThreads];
    p.begin();
    const Lists lists(p);
    const u32 image = blockIdx.x, length = lists.lengths[image];
    const u64* keys = lists.keys + image * p.anchors() * p.classes();
    Box* kept = lists.kept + image * C::kCount;
    u32* visits = lists.visits + image * p.classes();
    i64* selected = p.result() + image * C::kCount;
    int count = 0;
    u64 start = 0;
    for (u32 done = 0, size = 0; done < length && count < C::kCount; done += size) {
      const u64 end = length - done > kThreads ? find_batch_end(keys, length, start) : kNoKey;
      const u32 at = u32(sorted_key(keys, length, start, end, size));
      start = end;
      bool alive = threadIdx.x < size;
      Box box = {};
      if (alive) boxes[threadIdx.x] = box = box_at(p, image, at);
      __syncthreads();
      if (C::kVisitsPerClass > 0 && length > C::kVisitsPerClass) {
        u32 before = alive ? atomicAdd(visits + box.label, 0) : 0;
        if (alive && before + size > C::kVisitsPerClass) {
          for (u32 other = 0; other < threadIdx.x; ++other) before += boxes[other].label == box.label;
        }
        __syncthreads();
        if (alive) atomicAdd(visits + box.label, 1);
        alive = alive && before < C::kVisitsPerClass;
      }
      for (int i = 0; alive && i < count; ++i) alive = !box.is_hidden_by(kept[i]);
      for (; count < C::kCount; ++count) {
        const int best = first_alive(alive, count % 2);
        if (best < 0) break;
        if (threadIdx.x == best) kept[count] = box, selected[count] = at;
        alive = alive && threadIdx.x != best && !box.is_hidden_by(boxes[best]);
      }
      __syncthreads();
    }
    for (int i = count + threadIdx.x; i < C::kCount; i += kThreads) selected[i] = -1;
  }

  static DEV void run(const C& p) {
    if constexpr (C::kPhase == 0) clear_counters(p);
    if constexpr (C::kPhase == 1) list_scores(p);
    if constexpr (C::kPhase == 2) select(p);
  }
};
