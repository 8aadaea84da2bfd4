// A Norm of few, long rows, as [images, pixels, kGroups, kGroupChannels] with statistics over the pixels and the last
// axis. Each block takes a slab of an image's pixels with all their channels, so that it reads whole lines of memory.
// A thread keeps to kSlabWidth neighbouring channels.
#pragma once

#include "device/prelude.cuh"

/// Of some elements: their mean, and the sum of their squared distances from it.
struct alignas(8) Moments {
  f32 mean, squares;
};

template <class C>
struct Slab {
  static constexpr int kThreads = C::kTeam, kWidth = C::kSlabWidth, kChannels = C::kGroups * C::kGroupChannels;
  static constexpr int kColumns = kChannels / kWidth, kRows = kThreads / kColumns;
  /// So many of a thread's channels are always in one group.
  static constexpr int kRun = smaller(kWidth, C::kGroupChannels & -C::kGroupChannels), kRuns = kWidth / kRun;
  static constexpr int kTogether = C::kKeep;
  using Batch = f32[kTogether][kWidth];

  const C& p;
  const int row, column, pixels, start;

  DEV explicit Slab(const C& params)
      : p(params),
        row(threadIdx.x / kColumns),
        column(threadIdx.x % kColumns),
        pixels(pixels_of(blockIdx.y)),
        start((blockIdx.x * p.pixels() + blockIdx.y * depth()) * kChannels + column * kWidth) {}

  DEV int depth() const { return divide_up(p.pixels(), gridDim.y); }
  DEV int pixels_of(int slab) const { return max(min(depth(), p.pixels() - slab * depth()), 0); }
  /// How many of the slab's pixels a row of threads takes.
  DEV int turns_of(int any_row) const { return any_row < kRows ? divide_up(max(pixels - any_row, 0), kRows) : 0; }
  DEV int at(int turn) const { return start + (row + turn * kRows) * kChannels; }
  /// Those of every slab, for one group of the image.
  DEV Moments* parts(int group) const {
    return static_cast<Moments*>(p.workspace) + (blockIdx.x * C::kGroups + group) * gridDim.y;
  }

  /// Calls `take(group, moments, elements)` in one thread for each group. Its `count` parts are `part(group, i)`, each
  /// of `size(i)` elements. Sums are taken around the first part's mean, which keeps them small.
  template <class Part, class Size, class Take>
  static DEV void merge_groups(int count, Part part, Size size, Take take) {
    constexpr int kLanes = C::kGroups * 32 <= kThreads   ? 32
                           : C::kGroups * 16 <= kThreads ? 16
                           : C::kGroups * 8 <= kThreads  ? 8
                                                         : 4;
    for (int first = 0; first < C::kGroups; first += kThreads / kLanes) {
      const int own = first + threadIdx.x / kLanes, group = min(own, C::kGroups - 1);
      const f32 centre = part(group, 0).mean;
      f32 total = 0, sum = 0, squares = 0;
      _Pragma("unroll 8") for (int i = threadIdx.x % kLanes; i < count; i += kLanes) {
        const Moments each = part(group, i);
        const f32 elements = size(i), distance = elements > 0 ? each.mean - centre : 0;
        total += elements, sum += elements * distance, squares += each.squares + elements * distance * distance;
      }
      UNROLL
      for (int mask = 1; mask < kLanes; mask *= 2) {
        total += shuffle_xor(total, mask), sum += shuffle_xor(sum, mask), squares += shuffle_xor(squares, mask);
      }
      if (threadIdx.x % kLanes == 0 && own < C::kGroups) take(group, around(centre, sum, squares, total), total);
    }
  }

  /// From the sums of `count` distances from `centre`, and of their squares.
  static DEV Moments around(f32 centre, f32 sum, f32 squares, f32 count) {
    const f32 shift = sum / fmaxf(count, 1);
    return {centre + shift, fn_max(squares - sum * shift, 0.0f)};
  }
};
