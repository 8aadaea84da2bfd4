// Prepares both operands of a paired product. pairing.hpp explains the method.
#pragma once

#include "backends/cpu/simd/math.hpp"

namespace kiln::cpu {
namespace {

/// A row is taken in groups of vectors, whose first two pair up lane by lane. Plain words must be mixed in to keep all
/// the units busy. With 32 registers they are a third vector of words; with 16, a panel's second vector of columns.
constexpr int kGroupVectors = kLanes == 16 ? 3 : 2, kPairedColumnVectors = kLanes == 16 ? 2 : 1;
constexpr int kGroupWords = kGroupVectors * kLanes;
constexpr Pairing kPairing =
    kLanes == 16 ? Pairing{kGroupWords, 8, 3, 27, true} : Pairing{kGroupWords, 5, 4, 11, false};

/// Against the root mean square of their column or row: weights up to the first are tiny, and words above the second
/// are sizeable.
constexpr float kTinyWeight = 0x1p-9F, kSizeableWord = 0x1p-5F;

KILN_INLINE Words exponents(Floats x) { return bits(x) >> 23 & 0xff; }
KILN_INLINE Floats power_of_two(Words biased) { return from_bits(biased << 23); }
KILN_INLINE Words clamped_exponents(Words biased) { return biased < 1 ? 1 : biased > 253 ? 253 : biased; }
/// Of the power of two that is nearest to the square root of `x`.
KILN_INLINE Words root_exponents(Floats x) { return (exponents(x) + 128) >> 1; }

/// Each factor is the geometric mean of one word over all columns, which no column's own scale can sway. Scattered
/// signs keep the sum of a row's pairs small where all its elements are positive.
inline void word_factors(const WeightPanels& weights, Index first, Index end, float* factors) {
  constexpr Index kBatch = 32;
  for (; first < end; first += kBatch) {
    const Index count = smaller(kBatch, end - first);
    Words sums[kBatch] = {}, zeros[kBatch] = {};
    for (Index panel = 0; panel < weights.count; ++panel) {
      const float* from = weights.data + panel * weights.stride + (kPairedHeaderRows + first) * 2 * kLanes;
      for (Index k = 0; k < count; ++k, from += 2 * kLanes) {
        const Words left = exponents(load(from)), right = exponents(load(from + kLanes));
        sums[k] += left + right;
        zeros[k] -= (left == 0) + (right == 0);
      }
    }
    for (Index k = 0; k < count; ++k) {
      const float live = static_cast<float>(weights.count * 2 * kLanes) - total(to_floats(zeros[k]));
      const int mean = live == 0 ? 0 : static_cast<int>(total(to_floats(sums[k])) / live);
      const float size = live == 0 ? 0 : power_of_two(clamped_exponents(Words{} + mean))[0];
      const std::uint32_t mixed = static_cast<std::uint32_t>(first + k) * 0x9e3779b1U;
      factors[first + k] = ((mixed ^ mixed >> 15) * 0x85ebca6bU) >> 31 != 0 ? -size : size;
    }
  }
}

/// One vector of a panel's columns.
inline Index balance_columns(float* panel, Index words, const float* factors, bool is_paired) {
  constexpr Index kRow = 2 * kLanes;
  float* const body = panel + kPairedHeaderRows * kRow;
  Floats peak = {}, squares = {}, pairs = {};
  Index live_words = 0;
  for (Index k = 0; k < words; ++k) {
    const Floats x = load(body + k * kRow) * (factors[k] != 0 ? 1 / factors[k] : 0);
    live_words += factors[k] != 0 ? 1 : 0;
    peak = from_bits(bits(peak) > bits(magnitude(x)) ? bits(peak) : bits(magnitude(x)));
    store(body + k * kRow, x);
  }
  const Words rough = clamped_exponents(exponents(peak)), live = peak != 0;
  for (Index k = 0; k < words; ++k) {
    const Floats x = load(body + k * kRow) * power_of_two(254 - rough);
    squares = mul_add(x, x, squares);
  }
  const Words size = clamped_exponents(rough + root_exponents(squares / static_cast<float>(words)) - 127);

  Words sizeable = {};
  for (Index first = 0; first < words; first += kGroupWords) {
    Floats group[kGroupWords];
    const Index count = smaller(kGroupWords, words - first);
    for (Index k = 0; k < count; ++k) {
      group[k] = load(body + (first + k) * kRow) * power_of_two(254 - size);
      sizeable -= magnitude(group[k]) > kTinyWeight;
    }
    float* to = body + first * kRow;
    for (Index k = 0; k < count && count < kGroupWords; ++k) store(to + k * kRow, group[k]);
    for (int i = 0; i < kLanes && count == kGroupWords; ++i) {
      pairs = mul_add(group[i], group[kLanes + i], pairs);
      KILN_UNROLL for (int g = 0; g < kGroupVectors; ++g, to += kRow) store(to, group[g * kLanes + i]);
    }
  }
  store(panel, is_paired ? -pairs : Floats{});
  store(panel + kRow, from_bits(bits(power_of_two(size)) & live));
  Index most_tiny = 0;
  for (int i = 0; i < kLanes; ++i) {
    const Index tiny = !(peak[i] < kInfinity) ? words : live[i] != 0 ? live_words - sizeable[i] : 0;
    most_tiny = tiny > most_tiny ? tiny : most_tiny;
  }
  return most_tiny;
}

inline Index balance_panel(float* panel, Index words, const float* factors) {
  const Index left = balance_columns(panel, words, factors, true);
  const Index right = balance_columns(panel + kLanes, words, factors, kPairedColumnVectors == 2);
  return left > right ? left : right;
}

/// The sum of the squares of `row * factors * scale`.
KILN_INLINE float sum_of_squares(const float* row, const float* factors, Index words, float scale) {
  Floats sums[2] = {};
  Index k = 0;
  for (; k + 2 * kLanes <= words; k += 2 * kLanes) {
    KILN_UNROLL for (int v = 0; v < 2; ++v) {
      const Floats x = load(row + k + v * kLanes) * load(factors + k + v * kLanes) * scale;
      sums[v] = mul_add(x, x, sums[v]);
    }
  }
  for (; k < words; k += kLanes) {
    const Floats x = load_first(row + k, smaller(kLanes, words - k)) * load(factors + k) * scale;
    sums[0] = mul_add(x, x, sums[0]);
  }
  return total(sums[0] + sums[1]);
}

/// The biased exponent of the root mean square of a row whose squares leave the range of floats; 0 for all zeros.
__attribute__((noinline)) inline int extreme_row_size(const float* row, const float* factors, Index words, bool large) {
  const int shift = large ? 80 : -80;
  const float squares = sum_of_squares(row, factors, words, power_of_two(Words{} + 127 - shift)[0]);
  return squares == 0 ? 0 : clamped_exponents(root_exponents(splat(squares / static_cast<float>(words))) + shift)[0];
}

KILN_INLINE Words is_sizeable(Floats x) { return magnitude(x) > kSizeableWord; }

inline float count_sizeable(const float* row, Index words) {
  Words count = {};
  for (Index k = 0; k < words; k += kLanes) count -= is_sizeable(load(row + k));
  return total(to_floats(count));
}

inline void balance_rows(const Strip& strip, Index rows, const float* factors, float fewest, float* out, Index stride) {
  const Index run_words = strip.run_words, words = strip.run_count * run_words;
  const float share = 1 / static_cast<float>(words);
  const float* sources[kMaxStripRows];
  float squares[kMaxStripRows];
  for (Index r = 0; r < rows; ++r) {
    float* own = out + r * stride;
    sources[r] = strip.run_count > 1 ? own : reinterpret_cast<const float*>(strip.a[r] + strip.runs[0]);
    for (Index run = 0; run < strip.run_count && strip.run_count > 1; ++run, own += run_words) {
      const auto* from = reinterpret_cast<const float*>(strip.a[r] + strip.runs[run]);
      Index k = 0;
      for (; k + kLanes <= run_words; k += kLanes) store(own + k, load(from + k));
      if (k < run_words) store(own + k, load_first(from + k, run_words - k));
    }
  }
  for (Index r = 0; r < rows; ++r) squares[r] = sum_of_squares(sources[r], factors, words, 1) * share;
  for (Index r = 0; r < rows; ++r) {
    const float* from = sources[r];
    float* to = out + r * stride;
    const int size = squares[r] > 0x1p-100F && squares[r] < kInfinity
                         ? root_exponents(splat(squares[r]))[0]
                         : extreme_row_size(from, factors, words, !(squares[r] < 1));
    const Floats scale = power_of_two(Words{} + (size != 0 ? 254 - size : 0));
    Floats pairs = {};
    Words sizeable = {};
    Index k = 0;
    for (; k + kGroupWords <= words; k += kGroupWords) {
      Floats x[kGroupVectors];
      KILN_UNROLL for (int g = 0; g < kGroupVectors; ++g) {
        x[g] = load(from + k + g * kLanes) * load(factors + k + g * kLanes) * scale;
        store(to + k + g * kLanes, x[g]);
      }
      sizeable -= is_sizeable(x[0]);
      pairs = mul_add(x[0], x[1], pairs);
    }
    for (; k < words; k += kLanes) {
      store(to + k, load_first(from + k, smaller(kLanes, words - k)) * load(factors + k) * scale);
    }
    // Part of a row is usually enough to tell.
    const bool suits = size == 0 || total(to_floats(sizeable)) > fewest || count_sizeable(to, words) > fewest;
    reinterpret_cast<RowHeader*>(to)[-1] = {suits, -total(pairs), power_of_two(Words{} + size)[0]};
  }
}

}  // namespace
}  // namespace kiln::cpu
