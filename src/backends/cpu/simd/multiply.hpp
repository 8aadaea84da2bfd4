// The register tile of every matrix product and dense convolution.
#pragma once

#include "backends/cpu/simd/balance.hpp"
#include "backends/cpu/simd/finish.hpp"

namespace kiln::cpu {
namespace {

/// With two vectors a row, enough sums to keep two multiply-add units busy while fitting the registers.
constexpr int kStripRows = kLanes == 16 ? 8 : kLanes == 8 ? 6 : 4;
constexpr int kPairedRows = kLanes == 16 ? 8 : 4;
constexpr int kPanelCols = 2 * kLanes;
constexpr int kPanelRowBytes = 2 * kVectorBytes;

/// Integer sums are held as the bits of Floats. Assembly pins each sum to its register, and keeps VNNI out of the
/// unit's other code.
template <Word Kind>
KILN_INLINE void accumulate(Floats& sum, Floats a, Floats b) {
#ifdef __AVX2__
  if constexpr (Kind == Word::kFloat) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else if constexpr (Kind == Word::kShorts) {
    Floats pairs;
    asm("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(a), "v"(b));
  } else if constexpr (kLanes == 16) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  }
#else
  const Words x = bits(a), y = bits(b);
  sum = Kind == Word::kFloat ? mul_add(a, b, sum)
                             : from_bits(bits(sum) + (x << 16 >> 16) * (y << 16 >> 16) + (x >> 16) * (y >> 16));
#endif
}

#define KILN_EACH_SUM KILN_UNROLL for (int r = 0; r < Rows; ++r) KILN_UNROLL for (int v = 0; v < Vectors; ++v)

template <Word Kind, int Rows, int Vectors>
KILN_INLINE void multiply_word(Floats (&sums)[Rows][Vectors], const std::byte* const (&a)[Rows], Index at,
                               const std::byte* b) {
  Floats right[Vectors];
  KILN_UNROLL for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kVectorBytes);
  KILN_UNROLL for (int r = 0; r < Rows; ++r) {
    const Floats left =
        Kind == Word::kFloat ? splat(load<float>(a[r] + at)) : from_bits(Words{} + load<int>(a[r] + at));
    KILN_UNROLL for (int v = 0; v < Vectors; ++v) accumulate<Kind>(sums[r][v], left, right[v]);
  }
}

template <Word Kind, int Rows, int Vectors>
KILN_INLINE void finish_tile(const Strip& strip, Floats (&sums)[Rows][Vectors], Index col) {
  const Head& head = strip.head;
  if (Kind != Word::kFloat || col + Vectors * kLanes > strip.cols || head.residual.data != nullptr ||
      head.result.data != nullptr) {
    Floats spilled[Rows][2];
    KILN_EACH_SUM spilled[r][v] = sums[r][v];
    return finish_sums(head, {Sums::kAsTheyAre, reinterpret_cast<float*>(spilled) - col, kPanelCols, Rows, col,
                              smaller(strip.cols, col + kPanelCols), strip.out, strip.out_stride});
  }
  for (int i = 0; i < 2 && head.addends[i] != nullptr; ++i) {
    KILN_EACH_SUM sums[r][v] += load(head.addends[i] + r * head.strides[i] + col + v * kLanes);
  }
  if (head.low != -kInfinity) KILN_EACH_SUM sums[r][v] = at_least(sums[r][v], splat(head.low));
  if (head.high != kInfinity) KILN_EACH_SUM sums[r][v] = at_most(sums[r][v], splat(head.high));
  float* const out = strip.out + col;
  const Index stride = strip.out_stride;
  KILN_EACH_SUM store(out + r * stride + v * kLanes, sums[r][v]);
}

/// The panels from `col` up to `end`, each `Vectors` wide.
template <Word Kind, int Rows, int Vectors>
__attribute__((noinline)) void multiply_panels(const Strip& strip, Index col, Index end) {
  const std::byte* a[Rows];
  KILN_UNROLL for (int r = 0; r < Rows; ++r) a[r] = strip.a[r];
  const std::byte* b = strip.b + col * 4 * strip.run_count * strip.run_words;
  const std::byte* ahead = strip.ahead;
  for (; col < end; col += kPanelCols) {
    Floats sums[Rows][Vectors];
    KILN_EACH_SUM sums[r][v] = Floats{};
    if (Kind == Word::kBytes && strip.initial != nullptr) {
      KILN_EACH_SUM sums[r][v] = load(strip.initial + col + v * kLanes);
    }
    for (Index run = 0; run < strip.run_count; ++run) {
      Index at = strip.runs[run];
      for (const Index stop = at + 4 * (strip.run_words & ~Index{3}); at != stop; at += 16, b += 4 * kPanelRowBytes) {
        // Hiding the index keeps the compiler from stepping a pointer for each row.
        asm("" : "+r"(at));
        __builtin_prefetch(ahead, 0, 2);
        ahead += strip.ahead_step;
        KILN_UNROLL for (int k = 0; k < 4; ++k) multiply_word<Kind>(sums, a, at + 4 * k, b + k * kPanelRowBytes);
      }
      for (Index left = strip.run_words & 3; left > 0; --left, at += 4, b += kPanelRowBytes) {
        asm("" : "+r"(at));
        multiply_word<Kind>(sums, a, at, b);
      }
    }
    finish_tile<Kind>(strip, sums, col);
  }
}

#ifdef __AVX2__
/// On Zen 4, the float form of a 512-bit broadcast takes an adder's turn, and the integer form does not.
KILN_INLINE Floats broadcast(const std::byte* from) {
  Floats x;
  if constexpr (kLanes == 16) {
    asm volatile("vpbroadcastd %1, %0" : "=v"(x) : "m"(*reinterpret_cast<const float*>(from)));
  } else {
    asm volatile("vbroadcastss %1, %0" : "=v"(x) : "m"(*reinterpret_cast<const float*>(from)));
  }
  return x;
}

/// One lane of a group. With registers enough, pairs and plain words alternate, which keeps all the units busy.
template <int Rows, int Vectors>
KILN_INLINE void multiply_group(Floats (&sums)[Rows][Vectors], const std::byte* const (&a)[Rows], Index at,
                                const std::byte* b) {
  constexpr int kHeld = kLanes == 16 ? 3 : 2;
  Floats right[kHeld][Vectors];
  KILN_UNROLL for (int g = 0; g < kHeld; ++g) {
    KILN_UNROLL for (int v = 0; v < Vectors; ++v) right[g][v] = load(b + g * kPanelRowBytes + v * kVectorBytes);
  }
  KILN_UNROLL for (int r = 0; r < Rows; ++r) {
    const Floats first = broadcast(a[r] + at), second = broadcast(a[r] + at + kVectorBytes);
    KILN_UNROLL for (int v = 0; v < Vectors; ++v) {
      accumulate<Word::kFloat>(sums[r][v], first + right[1][v], second + right[0][v]);
    }
    if constexpr (kHeld == 3) {
      const int other = (r + Rows / 2) % Rows;
      const Floats third = broadcast(a[other] + at + 2 * kVectorBytes);
      KILN_UNROLL for (int v = 0; v < Vectors; ++v) accumulate<Word::kFloat>(sums[other][v], third, right[2][v]);
    }
  }
  KILN_UNROLL for (int g = kHeld; g < kGroupVectors; ++g) {
    multiply_word<Word::kFloat>(sums, a, at + g * kVectorBytes, b + g * kPanelRowBytes);
  }
}

template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_paired_panels(const Strip& strip, Index col, Index end) {
  const std::byte* a[Rows];
  KILN_UNROLL for (int r = 0; r < Rows; ++r) a[r] = strip.a[r];
  const Index words = strip.run_count * strip.run_words;
  const std::byte* b = strip.b + col * 4 * (kPairedHeaderRows + words);
  const std::byte* ahead = strip.ahead;
  for (; col < end; col += kPanelCols) {
    Floats sums[Rows][Vectors];
    KILN_EACH_SUM sums[r][v] = load(b + v * kVectorBytes) + load<float>(a[r] - 8);
    const std::byte* scales = b + kPanelRowBytes;
    b += kPairedHeaderRows * kPanelRowBytes;
    Index at = 0;
    for (; at + 4 * kGroupWords <= 4 * words; at += (kGroupVectors - 1) * kVectorBytes) {
      do {
        asm("" : "+r"(at));
        __builtin_prefetch(ahead, 0, 2);
        ahead += strip.ahead_step;
        multiply_group(sums, a, at, b);
        b += kGroupVectors * kPanelRowBytes;
      } while ((at += 4) % kVectorBytes != 0);
    }
    for (; at < 4 * words; at += 4, b += kPanelRowBytes) {
      asm("" : "+r"(at));
      multiply_word<Word::kFloat>(sums, a, at, b);
    }
    KILN_EACH_SUM sums[r][v] = sums[r][v] * load(scales + v * kVectorBytes) * load<float>(a[r] - 4);
    finish_tile<Word::kFloat>(strip, sums, col);
  }
}
#else
template <int Rows, int Vectors>
void multiply_paired_panels(const Strip& strip, Index col, Index end);
#endif

#undef KILN_EACH_SUM

template <Word Kind, int Rows>
void multiply_strip(const Strip& strip) {
  const Index wide = (strip.cols + kLanes - 1) / kPanelCols * kPanelCols;
  if constexpr (Kind == Word::kPaired) {
    if (wide > 0) multiply_paired_panels<Rows, 2>(strip, 0, wide);
    if (wide < strip.cols) multiply_paired_panels<Rows, 1>(strip, wide, strip.cols);
  } else {
    if (wide > 0) multiply_panels<Kind, Rows, 2>(strip, 0, wide);
    if (wide < strip.cols) multiply_panels<Kind, Rows, 1>(strip, wide, strip.cols);
  }
}

template <Word Kind, int Rows = kStripRows>
Multiply multiply_for(int rows) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply_for<Kind, Rows - 1>(rows);
  }
  return multiply_strip<Kind, Rows>;
}

inline Multiply find_multiply(Word word, int rows) {
  if (word == Word::kFloat) return multiply_for<Word::kFloat>(rows);
  if (word == Word::kShorts) return multiply_for<Word::kShorts>(rows);
#ifdef __AVX2__
  if (word == Word::kPaired) return multiply_for<Word::kPaired, kPairedRows>(rows);
  return multiply_for<Word::kBytes>(rows);
#else
  return nullptr;
#endif
}

}  // namespace
}  // namespace kiln::cpu
