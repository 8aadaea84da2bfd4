// The register tile of every matrix product and dense convolution.
#pragma once

#include "backends/cpu/simd/balance.hpp"
#include "backends/cpu/simd/finish.hpp"

namespace kiln::cpu {
namespace {

/// With two vectors a row, enough sums to keep two multiply-add units busy while fitting the registers.
constexpr int kStripRows = kRegisters == 32 ? 8 : kLanes == 8 ? 6 : 4;
constexpr int kPanelCols = 2 * kLanes;
constexpr int kPanelRowBytes = 2 * kVectorBytes;
/// Enough for two strips to fetch the next block of weights between them.
constexpr int kMaxAheadLines = kLanes / 4;

constexpr bool is_bytes(Word word) { return word == Word::kBytes || word == Word::kSmallBytes; }

[[maybe_unused]] constexpr Words kShortOnes = Words{} + 0x10001;

/// Integer sums are held as the bits of Floats. Assembly pins each sum to its register, and keeps VNNI out of the
/// unit's other code. Sums pass by value: where assembly names an element of an array, GCC may keep the whole array in
/// memory, which costs a quarter of the speed.
template <Word Kind>
KILN_INLINE Floats accumulated(Floats sum, Floats a, Floats b) {
#ifdef __AVX2__
  if constexpr (Kind == Word::kFloat) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else if constexpr (Kind == Word::kShorts) {
    Floats pairs;
    asm("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(a), "v"(b));
  } else if constexpr (Kind == Word::kSmallBytes) {
    Floats pairs;
    asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sum), "=&v"(pairs)
        : "v"(a), "v"(b), "m"(kShortOnes));
  } else if constexpr (Kind == Word::kVnniShorts && kLanes == 16) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else if constexpr (Kind == Word::kVnniShorts) {
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  } else if constexpr (kLanes == 16) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  }
  return sum;
#elif defined(__aarch64__)
  if constexpr (Kind == Word::kFloat) return mul_add(a, b, sum);
  if constexpr (Kind == Word::kBytes) return from_bits(add_signed_quads<0>(bits(sum), bits(b), bits(a)));
  const int16x8_t x = vreinterpretq_s16_f32(a), y = vreinterpretq_s16_f32(b);
  return from_bits(vaddq_s32(bits(sum), vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y))));
#else
  const Words x = bits(a), y = bits(b);
  return Kind == Word::kFloat ? mul_add(a, b, sum)
                              : from_bits(bits(sum) + (x << 16 >> 16) * (y << 16 >> 16) + (x >> 16) * (y >> 16));
#endif
}

template <Word Kind>
KILN_INLINE void accumulate(Floats& sum, Floats a, Floats b) {
  sum = accumulated<Kind>(sum, a, b);
}

/// On Zen 4, these forms leave the most turns to the arithmetic units, whatever the word holds.
KILN_INLINE Floats broadcast(const std::byte* from) {
  Floats x;
#if defined(__AVX512F__)
  asm volatile("vpbroadcastd %1, %0" : "=v"(x) : "m"(*reinterpret_cast<const float*>(from)));
#elif defined(__AVX2__)
  asm volatile("vbroadcastss %1, %0" : "=v"(x) : "m"(*reinterpret_cast<const float*>(from)));
#else
  x = from_bits(Words{} + load<int>(from));
#endif
  return x;
}

#define KILN_EACH_SUM KILN_UNROLL for (int r = 0; r < Rows; ++r) KILN_UNROLL for (int v = 0; v < Vectors; ++v)

template <Word Kind, int Rows, int Vectors>
KILN_INLINE void multiply_word(Floats (&sums)[Rows][Vectors], const std::byte* const (&a)[Rows], Index at,
                               const std::byte* b) {
  Floats right[Vectors];
  KILN_UNROLL for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kVectorBytes);
  KILN_UNROLL for (int r = 0; r < Rows; ++r) {
    const Floats left = broadcast(a[r] + at);
    KILN_UNROLL for (int v = 0; v < Vectors; ++v) accumulate<Kind>(sums[r][v], left, right[v]);
  }
}

#ifdef __aarch64__
/// NEON multiplies by any lane of a register, so one load serves a row's four words.
template <Word Kind, int Lane, int Rows, int Vectors>
KILN_INLINE void multiply_lanes(Floats (&sums)[Rows][Vectors], const Floats (&left)[Rows], const std::byte* b) {
  KILN_UNROLL for (int v = 0; v < Vectors; ++v) {
    const Floats right = load(b + v * kVectorBytes);
    KILN_UNROLL for (int r = 0; r < Rows; ++r) {
      if constexpr (Kind == Word::kBytes) {
        sums[r][v] = from_bits(add_signed_quads<Lane>(bits(sums[r][v]), bits(right), bits(left[r])));
      } else {
        accumulate<Kind>(sums[r][v], vdupq_laneq_f32(left[r], Lane), right);
      }
    }
  }
  if constexpr (Lane < 3) multiply_lanes<Kind, Lane + 1>(sums, left, b + kPanelRowBytes);
}
#endif

template <Word Kind, int Rows, int Vectors>
KILN_INLINE void multiply_four_words(Floats (&sums)[Rows][Vectors], const std::byte* const (&a)[Rows], Index at,
                                     const std::byte* b) {
#ifdef __aarch64__
  Floats left[Rows];
  KILN_UNROLL for (int r = 0; r < Rows; ++r) left[r] = load(a[r] + at);
  multiply_lanes<Kind, 0>(sums, left, b);
#else
  KILN_UNROLL for (int k = 0; k < 4; ++k) multiply_word<Kind>(sums, a, at + 4 * k, b + k * kPanelRowBytes);
#endif
}

template <int Rows, int Vectors>
KILN_INLINE void multiply_excess(Floats (&sums)[Rows][Vectors], const std::byte* const (&a)[Rows], const Excess& excess,
                                 Index col) {
  constexpr Word kKind = Word::kSmallBytes;
  KILN_UNROLL for (int v = 0; v < Vectors; ++v) {
    const std::int32_t* range = excess.starts + col / kLanes + v;
    for (Index i = range[0]; i < range[1]; ++i) {
      const Index at = excess.word_offsets[excess.words[i]];
      const Words entry = load<Words>(excess.vectors + i * kVectorBytes);
      if (kLanes == kMaxLanes && excess.lanes_pick_words) {
        const Floats right = from_bits(entry & ~0xFF);
        KILN_UNROLL for (int r = 0; r < Rows; ++r)
            accumulate<kKind>(sums[r][v], permuted(load(a[r] + at), entry), right);
      } else {
        KILN_UNROLL for (int r = 0; r < Rows; ++r)
            accumulate<kKind>(sums[r][v], broadcast(a[r] + at), from_bits(entry));
      }
    }
  }
}

/// Returns false for a head that takes more than the usual steps.
template <int Rows, int Vectors, bool Ragged>
KILN_INLINE bool finish_floats(const Strip& strip, Floats (&sums)[Rows][Vectors], Columns<Vectors, Ragged> at) {
  const Head& head = strip.head;
  if (head.residual.data == nullptr && head.result.data == nullptr && head.to_bytes.scales.values == nullptr &&
      head.late_bias == nullptr) {
    add_addends(sums, head, 0, at);
    clamp_rows(sums, head);
    store_rows(sums, strip.out, strip.out_stride, at);
    return true;
  }
  if (Rows < kStripRows || !head.is_plain) return false;
  finish_plainly(sums, head, 0, at);
  return true;
}

/// The usual tiles are finished in their registers. To keep the code small, the rest go through memory.
template <Word Kind, int Rows, int Vectors>
KILN_INLINE void finish_tile(const Strip& strip, Floats (&sums)[Rows][Vectors], Index col) {
  const Head& head = strip.head;
  const Columns<Vectors, false> at = {col};
  if (col + Vectors * kLanes <= strip.cols) {
    if constexpr (Kind == Word::kFloat) {
      if (finish_floats(strip, sums, at)) return;
    } else if (!is_bytes(Kind) && head.offsets == nullptr && head.scales.values == nullptr) {
      return store_rows(sums, strip.out, strip.out_stride, at);
    } else if constexpr (!kIsPortable && Vectors == 2 && Rows + 1 >= kStripRows) {
      return finish_rows(sums, head, 0, at, strip.out, strip.out_stride);
    }
  } else if constexpr (Kind == Word::kFloat && Vectors == 1 && Rows == kStripRows) {
    if (finish_floats(strip, sums, Columns<1, true>{col, strip.cols - col})) return;
  }
  Floats spilled[Rows][2];
  KILN_EACH_SUM spilled[r][v] = sums[r][v];
  finish_sums(head, {Sums::kAsTheyAre, reinterpret_cast<float*>(spilled), kPanelCols, Rows, col,
                     smaller(strip.cols, col + kPanelCols), strip.out, strip.out_stride});
}

/// Fetches what `finish_tile` will touch, while the sums are being made.
template <int Rows, int Vectors>
KILN_INLINE void fetch_for_tile(const Strip& strip, Index col) {
  if (!strip.is_large) return;
  const auto fetch = [&](const float* first, Index stride) {
    KILN_UNROLL for (int r = 0; r < Rows; ++r) {
      KILN_UNROLL for (int i = 0; i < Vectors * kLanes; i += 16) __builtin_prefetch(first + r * stride + col + i);
    }
  };
  fetch(strip.out, strip.out_stride);
  if (strip.head.addends[1] != nullptr) fetch(strip.head.addends[1], strip.head.strides[1]);
}

/// The panels from `col` up to `end`, each `Vectors` wide.
template <Word Kind, int Rows, int Vectors>
__attribute__((noinline)) void multiply_panels(const Strip& strip, Index col, Index end) {
  const std::byte* a[Rows];
  KILN_UNROLL for (int r = 0; r < Rows; ++r) a[r] = strip.a[r];
  const std::byte* b = strip.b + col * 4 * strip.run_count * strip.run_words;
  const std::byte* ahead = strip.ahead;
  const Index step = strip.ahead_step;
  for (; col < end; col += kPanelCols) {
    if (Kind == Word::kFloat) fetch_for_tile<Rows, Vectors>(strip, col);
    Floats sums[Rows][Vectors];
    KILN_EACH_SUM sums[r][v] = Floats{};
    if (Kind != Word::kFloat && strip.initial != nullptr) {
      KILN_EACH_SUM sums[r][v] = load(strip.initial + col + v * kLanes);
    }
    for (Index run = 0; run < strip.run_count; ++run) {
      Index at = strip.runs[run];
      if (Kind == Word::kFloat && at == kSkippedRun) {
        b += strip.run_words * kPanelRowBytes;
        continue;
      }
      for (const Index stop = at + 4 * (strip.run_words & ~Index{3}); at != stop; at += 16, b += 4 * kPanelRowBytes) {
        // Hiding the index keeps the compiler from stepping a pointer for each row.
        asm("" : "+r"(at));
        __builtin_prefetch(ahead, 0, 2);
        if (!is_bytes(Kind) && step > 64) {
          KILN_UNROLL for (int line = 1; line < kMaxAheadLines; ++line) __builtin_prefetch(ahead + 64 * line, 0, 2);
        }
        ahead += step;
        multiply_four_words<Kind>(sums, a, at, b);
      }
      for (Index left = strip.run_words & 3; left > 0; --left, at += 4, b += kPanelRowBytes) {
        asm("" : "+r"(at));
        multiply_word<Kind>(sums, a, at, b);
      }
    }
    if constexpr (Kind == Word::kSmallBytes) multiply_excess(sums, a, strip.excess, col);
    finish_tile<Kind>(strip, sums, col);
  }
}

/// One row has too few sums in a panel to hide the latency of the arithmetic or of memory, so it takes several panels
/// side by side. Returns how many columns that covered.
inline Index multiply_vector(const Strip& strip) {
  const Index panel_bytes = strip.run_words * kPanelRowBytes;
  const std::byte* a = strip.a[0] + strip.runs[0];
  Index col = 0;
  for (; col + kVectorPanels * kPanelCols <= strip.cols; col += kVectorPanels * kPanelCols) {
    Floats sums[kVectorPanels][1][2] = {};
    const std::byte* b = strip.b + col * 4 * strip.run_words;
    for (Index at = 0; at < 4 * strip.run_words; at += 4, b += kPanelRowBytes) {
      KILN_UNROLL for (int p = 0; p < kVectorPanels; ++p) {
        multiply_word<Word::kFloat>(sums[p], {a}, at, b + p * panel_bytes);
      }
    }
    KILN_UNROLL for (int p = 0; p < kVectorPanels; ++p) finish_tile<Word::kFloat>(strip, sums[p], col + p * kPanelCols);
  }
  return col;
}

#if defined(__AVX2__) && !defined(__AVX512F__)
/// One lane of a group. The additions overwrite the words once the plain column has used them, so that ten sums, four
/// weights and two words just fit the registers. The last six are named, or GCC would spill sums.
template <int Rows, int Vectors>
KILN_INLINE void multiply_group(Floats (&sums)[Rows][Vectors], const std::byte* const (&a)[Rows], Index at,
                                const std::byte* b) {
  register Floats paired0 asm("ymm10") = load(b);
  register Floats paired1 asm("ymm11") = load(b + kPanelRowBytes);
  register Floats plain0 asm("ymm12") = load(b + kVectorBytes);
  register Floats plain1 asm("ymm13") = load(b + kPanelRowBytes + kVectorBytes);
  KILN_UNROLL for (int r = 0; r < Rows; ++r) {
    Floats paired = sums[r][0], plain = sums[r][Vectors - 1];
    asm volatile(
        "vbroadcastss (%[a], %[at]), %%ymm14\n\t"
        "vbroadcastss 32(%[a], %[at]), %%ymm15\n\t"
        ".if %c[vectors] == 2\n\t"
        "vfmadd231ps %[plain0], %%ymm14, %[plain]\n\t"
        "vfmadd231ps %[plain1], %%ymm15, %[plain]\n\t"
        ".endif\n\t"
        "vaddps %[paired1], %%ymm14, %%ymm14\n\t"
        "vaddps %[paired0], %%ymm15, %%ymm15\n\t"
        "vfmadd231ps %%ymm14, %%ymm15, %[paired]"
        : [paired] "+x"(paired), [plain] "+x"(plain)
        : [a] "r"(a[r]), [at] "r"(at), [vectors] "n"(Vectors), [paired0] "x"(paired0), [paired1] "x"(paired1),
          [plain0] "x"(plain0), [plain1] "x"(plain1)
        : "xmm14", "xmm15");
    sums[r][Vectors - 1] = plain;
    sums[r][0] = paired;
  }
}
#else
/// One lane of a group. Pairs and plain words alternate, which keeps all the units busy. Every row takes them in the
/// same order, so that its place in a strip does not change its bits.
template <int Rows, int Vectors>
KILN_INLINE void multiply_group(Floats (&sums)[Rows][Vectors], const std::byte* const (&a)[Rows], Index at,
                                const std::byte* b) {
  Floats right[kGroupVectors][Vectors];
  KILN_UNROLL for (int g = 0; g < kGroupVectors; ++g) {
    KILN_UNROLL for (int v = 0; v < Vectors; ++v) right[g][v] = load(b + g * kPanelRowBytes + v * kVectorBytes);
  }
  constexpr int kLag = 1;
  KILN_UNROLL for (int r = 0; r < Rows + kLag; ++r) {
    if (r < Rows) {
      const Floats third = broadcast(a[r] + at + 2 * kVectorBytes);
      KILN_UNROLL for (int v = 0; v < Vectors; ++v) accumulate<Word::kFloat>(sums[r][v], third, right[2][v]);
    }
    if (const int behind = r - kLag; behind >= 0) {
      const Floats first = broadcast(a[behind] + at), second = broadcast(a[behind] + at + kVectorBytes);
      KILN_UNROLL for (int v = 0; v < Vectors; ++v) {
        accumulate<Word::kFloat>(sums[behind][v], first + right[1][v], second + right[0][v]);
      }
    }
  }
}
#endif

KILN_INLINE const RowHeader& header_of(const std::byte* row) { return reinterpret_cast<const RowHeader*>(row)[-1]; }

/// Each row's own contents decide whether it is paired, so that its neighbours do not change its bits.
template <int Rows, int Vectors>
KILN_INLINE void multiply_mixed_group(Floats (&sums)[Rows][Vectors], const std::byte* const (&a)[Rows], Index at,
                                      const std::byte* b, unsigned paired_rows) {
  KILN_UNROLL for (int r = 0; r < Rows; ++r) {
    Floats own[1][Vectors];
    KILN_UNROLL for (int v = 0; v < Vectors; ++v) own[0][v] = sums[r][v];
    asm("" : "+r"(paired_rows));
    if ((paired_rows >> r & 1) != 0) {
      multiply_group(own, {a[r]}, at, b);
    } else {
      KILN_UNROLL for (int g = 0; g < kGroupVectors; ++g) {
        multiply_word<Word::kFloat>(own, {a[r]}, at + g * kVectorBytes, b + g * kPanelRowBytes);
      }
    }
    KILN_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = own[0][v];
  }
}

template <bool AllPaired, int Rows, int Vectors>
__attribute__((noinline)) void multiply_paired_panels(const Strip& strip, Index col, Index end, unsigned paired_rows) {
  const std::byte* a[Rows];
  KILN_UNROLL for (int r = 0; r < Rows; ++r) a[r] = strip.a[r];
  constexpr int kTurnLanes = kPairing.turn_words / kGroupVectors;
  const Index words = strip.run_count * strip.run_words;
  const std::byte* b = strip.b + col * 4 * (kPairedHeaderRows + words);
  const std::byte* ahead = strip.ahead;
  for (; col < end; col += kPanelCols) {
    fetch_for_tile<Rows, Vectors>(strip, col);
    Floats sums[Rows][Vectors];
    KILN_EACH_SUM {
      const bool is_paired = v < kPairedColumnVectors && (AllPaired || (paired_rows >> r & 1) != 0);
      sums[r][v] = is_paired ? load(b + v * kVectorBytes) + header_of(a[r]).minus_pairs : Floats{};
    }
    const std::byte* scales = b + kPanelRowBytes;
    b += kPairedHeaderRows * kPanelRowBytes;
    Index at = 0;
    for (; at + 4 * kGroupWords <= 4 * words; at += (kGroupVectors - 1) * kVectorBytes) {
      do {
        asm("" : "+r"(at));
        __builtin_prefetch(ahead, 0, 2);
        ahead += strip.ahead_step;
        KILN_UNROLL for (int lane = 0; lane < kTurnLanes; ++lane, b += kGroupVectors * kPanelRowBytes) {
          if constexpr (AllPaired) {
            multiply_group(sums, a, at + 4 * lane, b);
          } else {
            multiply_mixed_group(sums, a, at + 4 * lane, b, paired_rows);
          }
        }
      } while ((at += 4 * kTurnLanes) % kVectorBytes != 0);
    }
    for (; at < 4 * words; at += 4, b += kPanelRowBytes) {
      asm("" : "+r"(at));
      multiply_word<Word::kFloat>(sums, a, at, b);
    }
    KILN_EACH_SUM sums[r][v] = sums[r][v] * load(scales + v * kVectorBytes) * header_of(a[r]).scale;
    finish_tile<Word::kFloat>(strip, sums, col);
  }
}

#undef KILN_EACH_SUM

template <Word Kind, int Rows>
void multiply_strip(const Strip& strip) {
  const Index wide = (strip.cols + kLanes - 1) / kPanelCols * kPanelCols;
  if constexpr (Kind == Word::kPaired) {
    unsigned paired_rows = 0;
    KILN_UNROLL for (int r = 0; r < Rows; ++r) paired_rows |= unsigned{header_of(strip.a[r]).suits_pairing} << r;
    const bool all = paired_rows + 1 == 1U << Rows;
    const auto two_vectors = all ? multiply_paired_panels<true, Rows, 2> : multiply_paired_panels<false, Rows, 2>;
    if (wide > 0) two_vectors(strip, 0, wide, paired_rows);
    if (wide < strip.cols) multiply_paired_panels<false, Rows, 1>(strip, wide, strip.cols, paired_rows);
  } else {
    const bool is_vector = Kind == Word::kFloat && Rows == 1 && strip.run_count == 1 && strip.runs[0] != kSkippedRun;
    const Index done = is_vector ? multiply_vector(strip) : 0;
    if (done < wide) multiply_panels<Kind, Rows, 2>(strip, done, wide);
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
#if defined(__AVX2__) || defined(__aarch64__)
  if (word == Word::kBytes) return multiply_for<Word::kBytes>(rows);
#endif
#ifdef __AVX2__
  if (word == Word::kPaired) return multiply_for<Word::kPaired, kPairing.strip_rows>(rows);
  if (word == Word::kSmallBytes) return multiply_for<Word::kSmallBytes>(rows);
  if (word == Word::kVnniShorts) return multiply_for<Word::kVnniShorts>(rows);
#endif
  return nullptr;
}

inline Index find_large_pairs(const std::int8_t* panel, Index words, std::int32_t* found) {
  Index count = 0;
  for (std::int32_t word = 0; word < words; ++word, panel += kPanelRowBytes) {
    const Words x = load<Words>(panel);
    const Words low = (x << 24 >> 24) + (x << 16 >> 24), high = (x << 8 >> 24) + (x >> 24);
    const Words large = (low > 128) | (low < -128) | (high > 128) | (high < -128);
    found[count] = word;
    count += total(to_floats(large)) != 0 ? 1 : 0;
  }
  return count;
}

}  // namespace
}  // namespace kiln::cpu
