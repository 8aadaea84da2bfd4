// The register tile of every matrix product and dense convolution.
#pragma once

#include "backends/cpu/simd/vector.hpp"

namespace kiln::cpu {
namespace {

/// With two vectors a row, enough sums to keep two multiply-add units busy while fitting the registers.
constexpr int kStripRows = kLanes == 16 ? 8 : kLanes == 8 ? 6 : 4;
constexpr int kPanelCols = 2 * kLanes;
constexpr int kPanelRowBytes = 2 * kVectorBytes;

/// Integer sums are held as the bits of Floats. Assembly pins each sum to its register, and keeps VNNI out of the
/// unit's other code.
template <Word Kind>
KILN_INLINE void accumulate(Floats& sum, Floats a, Floats b) {
#ifdef __AVX2__
  if constexpr (Kind == Word::kFloat) {
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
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

/// Finishes a tile that ends inside a vector.
__attribute__((noinline)) inline void finish_ragged(const Strip& strip, bool integers, const Floats (*sums)[2],
                                                    int rows, Index first) {
  const Head& head = strip.head;
  for (Index col = first; col < strip.cols; col += kLanes) {
    const Index count = smaller(kLanes, strip.cols - col);
    for (int r = 0; r < rows; ++r) {
      Floats x = sums[r][col != first ? 1 : 0];
      if (head.offsets != nullptr) {
        x = from_bits(bits(x) + bits(load_first(reinterpret_cast<const float*>(head.offsets + col), count)));
      }
      if (head.scales != nullptr) x = to_floats(bits(x)) * load_first(head.scales + col, count);
      if (!integers || head.scales != nullptr) {
        for (int i = 0; i < 2; ++i) {
          if (head.addends[i] != nullptr) x += load_first(head.addends[i] + r * head.strides[i] + col, count);
        }
        x = at_most(at_least(x, splat(head.low)), splat(head.high));
      }
      store_first(strip.out + r * strip.out_stride + col, x, count);
    }
  }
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
  if constexpr (Kind != Word::kFloat) {
    if (head.offsets != nullptr) {
      KILN_EACH_SUM sums[r][v] = from_bits(bits(sums[r][v]) + load<Words>(head.offsets + col + v * kLanes));
    }
    if (head.scales != nullptr) {
      KILN_EACH_SUM sums[r][v] = to_floats(bits(sums[r][v])) * load(head.scales + col + v * kLanes);
    }
  }
  if (Kind == Word::kFloat || head.scales != nullptr) {
    for (int i = 0; i < 2 && head.addends[i] != nullptr; ++i) {
      KILN_EACH_SUM sums[r][v] += load(head.addends[i] + r * head.strides[i] + col + v * kLanes);
    }
    if (head.low != -kInfinity) KILN_EACH_SUM sums[r][v] = at_least(sums[r][v], splat(head.low));
    if (head.high != kInfinity) KILN_EACH_SUM sums[r][v] = at_most(sums[r][v], splat(head.high));
  }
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
    if (col + Vectors * kLanes <= strip.cols) {
      finish_tile<Kind>(strip, sums, col);
    } else {
      Floats spilled[Rows][2];
      KILN_EACH_SUM spilled[r][v] = sums[r][v];
      finish_ragged(strip, Kind != Word::kFloat, spilled, Rows, col);
    }
  }
}

#undef KILN_EACH_SUM

template <Word Kind, int Rows>
void multiply_strip(const Strip& strip) {
  const Index wide = (strip.cols + kLanes - 1) / kPanelCols * kPanelCols;
  if (wide > 0) multiply_panels<Kind, Rows, 2>(strip, 0, wide);
  if (wide < strip.cols) multiply_panels<Kind, Rows, 1>(strip, wide, strip.cols);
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
  return multiply_for<Word::kBytes>(rows);
#else
  return nullptr;
#endif
}

}  // namespace
}  // namespace kiln::cpu
