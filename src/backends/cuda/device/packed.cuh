// Decodes the weights of an Unpack.
#pragma once

#include "device/scalar.cuh"

/// Code `index` of a word, plus `kCodeBias`: converting an integer would take several times as long.
constexpr f32 kCodeBias = 8388608;
template <int kBits>
DEV f32 biased_code(u32 word, int index) {
  return __uint_as_float(word >> index * kBits & (1 << kBits) - 1 | 0x4b000000);
}

/// Elements `k` to `k + kCount` of a row, all in one block. `k` is a multiple of `kCount`.
template <int kBits, int kCount, class Real>
DEV void unpack(const u8* row, u32 k, Real scale, Real zero, Real* y) {
  constexpr int kBytes = (kCount * kBits + 7) / 8, kInWord = 32 / kBits;
  const u8* from = row + k * u64(kBits) / 8;
  u32 words[(kBytes + 3) / 4];
  if constexpr (kBytes >= 4) {
    load<kBytes / 4>(reinterpret_cast<const u32*>(from), words);
  } else {
    words[0] = kBytes == 2 ? *reinterpret_cast<const u16*>(from) : *from >> k * kBits % 8;
  }
  UNROLL
  for (int j = 0; j < kCount; ++j)
    y[j] = (Real(biased_code<kBits>(words[j / kInWord], j % kInWord) - kCodeBias) - zero) * scale;
}
