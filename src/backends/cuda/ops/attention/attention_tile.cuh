// How attention.cuh divides its work, and how rows of queries, keys and values get into shared memory.
#pragma once

#include "device/mma.cuh"
#include "ops/attention/attention_score.cuh"

template <class C>
struct AttentionTile {
  static constexpr int kThreads = C::kQueryWarps * C::kKeyWarps * 32;
  static constexpr int kQueries = C::kQueryWarps * 16, kKeys = C::kKeyWarps * C::kWarpKeys;
  static constexpr int kPaddedDepth = divide_up(C::kDepth, 16) * 16, kPaddedValues = divide_up(C::kValues, 16) * 16;
  static constexpr int kChunk = 16 / sizeof(typename C::T), kPanel = 8 * kChunk;
  static constexpr int kKeyBytes = divide_up(C::kDepth, kPanel) * kPitch;
  static constexpr int kStageBytes = kKeys * (kKeyBytes + divide_up(C::kValues, kPanel) * kPitch);
  static constexpr bool kWarpgroups = C::kForm == 1;
  /// So many queries go through the same instructions.
  static constexpr int kTogether = kWarpgroups ? 64 : 16;
  /// A row of results is followed by its maximum and its sum.
  static constexpr int kResultPitch = kPaddedValues + 8;
  static constexpr bool kLateScale = !C::kHasBias && kCanScaleLate<C>;
  static constexpr f32 kExponent = kLateScale ? f32(C::kScale) * kLog2E : kLog2E;

  /// Copies kRows rows from `first` on, with zeros beyond `count` rows and beyond kLength elements. Keys and values are
  /// reordered so that, of every 16, a lane's scores are those of 4 neighbours, whose bias it loads at once.
  template <int kRows, int kLength, bool kReordered, class Offset>
  static DEV void copy_rows(char* to, const typename C::T* from, Offset offset_of, int first, int count) {
    constexpr int kStep = kThreads / 8;
    UNROLL
    for (int start = 0; start < kRows; start += kStep) {
      const u32 row = start + threadIdx.x / 8;
      const u32 place = kReordered ? (row & ~14) | (row & 2) << 2 | (row & 12) >> 1 : row;
      if (start + kStep > kRows && row >= kRows) break;
      UNROLL
      for (int panel = 0; panel < divide_up(kLength, kPanel); ++panel) {
        const u32 chunk = panel * 8 + threadIdx.x % 8;
        const bool present = first + int(row) < count && chunk * kChunk < kLength;
        if (chunk >= divide_up(kLength, 16) * 16 / kChunk) break;
        copy_async<16>(to + tile_offset<kRows>(place, chunk), from + int(offset_of(first + row) + chunk * kChunk),
                       present);
      }
    }
  }

  /// Starts a tile on its way into L2, which needs no wait for the kernel that may still be adding rows to it.
  template <int kLength>
  static DEV void prefetch_rows(const typename C::T* from, int stride, int first, int count) {
    for (int row = first + threadIdx.x; row < min(first + kKeys, count); row += kThreads) {
      UNROLL
      for (int at = 0; at < kLength; at += 4 * kChunk) prefetch_line(from + (row * stride + at));
    }
  }
};
