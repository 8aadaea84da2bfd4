// Packed weights times rows that are rounded to bytes. Each group's products are summed exactly, as integers.
#pragma once

#include "backends/cpu/simd/packed_blocks.hpp"

namespace kiln::cpu {
namespace {

/// Each result takes two registers: one for a group's integer sum, and one for the total.
constexpr int kRoundedRows = kRegisters == 32 ? 6 : 3;

/// A sum that starts from these bits is, as a float, this number plus the sum. That saves converting it.
constexpr std::int32_t kBiasBits = 0x4b400000;
constexpr float kBias = 0x1.8p23F;
constexpr std::int32_t kLowNibbles = 0x0f0f0f0f;

using Shorts = VectorOf<std::int16_t, 2 * kLanes>::Type;

inline void round_row(const RowRounding& rounding, const float* row, RoundedGroup* group, Index stride) {
  constexpr int kVectors = kRoundedGroup / kLanes;
  for (Index first = 0; first < rounding.depth; first += kRoundedGroup, group += stride) {
    const float* from = row + first;
    float padded[kRoundedGroup];
    if (first + kRoundedGroup > rounding.depth) {
      for (Index i = 0; i < kRoundedGroup; ++i) padded[i] = first + i < rounding.depth ? from[i] : 0;
      from = padded;
    }
    // As integers, magnitudes keep their order, and NaN is the largest.
    const auto larger = [](Floats a, Floats b) { return from_bits(bits(a) > bits(b) ? bits(a) : bits(b)); };
    Floats peaks = {};
    KILN_UNROLL for (int i = 0; i < kVectors; ++i) {
      peaks = larger(peaks, from_bits(load<Words>(from + i * kLanes) & INT32_MAX));
    }
    const float peak = across(peaks, larger);
    const bool is_usable = peak > 0x1p-100F && peak < kInfinity;
    Floats sums = {};
    std::byte codes[kRoundedGroup];
    KILN_UNROLL for (int i = 0; i < kVectors; ++i) {
      const Floats steps = is_usable ? load(from + i * kLanes) * (127 / peak) + kBias : splat(kBias);
      sums += steps - kBias;
      convert_vector<std::int32_t, std::int8_t>(codes + i * kLanes, reinterpret_cast<const std::byte*>(&steps));
    }
    KILN_UNROLL for (int at = 0; at < kRoundedGroup; at += 16) {
      const auto x = load<VectorOf<std::int8_t, 16>::Type>(codes + at);
      store(group->codes + at, rounding.for_nibbles
                                   ? __builtin_shufflevector(x, x, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15)
                                   : x);
    }
    group->scale = peak * (1.0F / 127);
    group->sum = static_cast<std::int32_t>(total(sums));
    group->start = kBiasBits - rounding.zero * group->sum;
  }
}

KILN_INLINE Words four_codes(const RoundedGroup& group, int word) {
  return Words{} + load<int>(group.codes + 4 * word);
}
KILN_INLINE Words low_nibbles(Words x) { return x & kLowNibbles; }
KILN_INLINE Words high_nibbles(Words x) { return x >> 4 & kLowNibbles; }

/// Adds the products of four weights with four signed bytes to each lane. Weights are unsigned, but on Arm signed.
KILN_INLINE Words add_quads(Words sums, [[maybe_unused]] Words weights, [[maybe_unused]] Words codes) {
#if defined(__AVX512F__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(codes));
#elif defined(__AVX2__)
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(codes));
#elif defined(__aarch64__)
  sums = add_signed_quads<0>(sums, weights, codes);
#endif
  return sums;
}

/// Adds the products of two nibbles with two signed bytes to each half of a lane. A group's eight such steps fit.
KILN_INLINE Words add_pairs(Words sums, Words nibbles, Words codes) {
#ifdef __AVX2__
  Words pairs;
  asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sums), "=&v"(pairs) : "v"(nibbles), "v"(codes));
  return sums;
#else
  const auto x = reinterpret_cast<Shorts>(nibbles), y = reinterpret_cast<Shorts>(codes);
  return reinterpret_cast<Words>(reinterpret_cast<Shorts>(sums) + (x & 15) * (y << 8 >> 8) + (x >> 8) * (y >> 8));
#endif
}

KILN_INLINE Words join_halves(Words x) {
#ifdef __AVX2__
  asm("vpmaddwd %1, %0, %0" : "+v"(x) : "v"(Words{} + 0x10001));
  return x;
#else
  return (x << 16 >> 16) + (x >> 16);
#endif
}

/// Adds the products of one group, whose weights are the nibbles that `weights(word, v)` gives.
template <int Rows, class Weights>
KILN_INLINE void add_by_pairs(Words (&sums)[Rows][2], const RoundedGroup* groups, int shift, const Weights& weights) {
  Words halves[Rows][2];
  KILN_EACH_ROW KILN_EACH_VECTOR halves[r][v] = Words{};
  KILN_UNROLL for (int word = 0; word < kRoundedGroup / 4; ++word) {
    const Words right[2] = {weights(word, 0), weights(word, 1)};
    KILN_EACH_ROW KILN_EACH_VECTOR halves[r][v] = add_pairs(halves[r][v], right[v], four_codes(groups[r], word));
  }
  KILN_EACH_ROW KILN_EACH_VECTOR sums[r][v] += join_halves(halves[r][v]) << shift;
}

template <Codes Kind, bool Dots, int Rows>
KILN_INLINE void add_group(Words (&sums)[Rows][2], const RoundedGroup* groups, const std::byte* codes) {
  const auto weights = [codes](int word, int v) __attribute__((always_inline)) {
    if (Kind == Codes::kBytes) return load<Words>(codes + word * kWordRowBytes + v * kVectorBytes);
    const Words both = load<Words>(codes + word / 2 * kWordRowBytes + v * kVectorBytes);
    return word % 2 == 0 ? low_nibbles(both) : high_nibbles(both);
  };
  if constexpr (Dots) {
    // Whole bytes become signed by giving up 128 each.
    constexpr bool kFlips = kSignedDots && Kind == Codes::kBytes;
    constexpr std::int32_t kSigns = kFlips ? ~0x7f7f7f7f : 0;
    if (kFlips) KILN_EACH_ROW KILN_EACH_VECTOR sums[r][v] += 128 * groups[r].sum;
    KILN_UNROLL for (int word = 0; word < kRoundedGroup / 4; ++word) {
      const Words right[2] = {weights(word, 0) ^ kSigns, weights(word, 1) ^ kSigns};
      KILN_EACH_ROW KILN_EACH_VECTOR sums[r][v] = add_quads(sums[r][v], right[v], four_codes(groups[r], word));
    }
  } else if constexpr (Kind == Codes::kNibbles) {
    add_by_pairs(sums, groups, 0, weights);
  } else {
    add_by_pairs(sums, groups, 0, [&](int word, int v) { return low_nibbles(weights(word, v)); });
    add_by_pairs(sums, groups, 4, [&](int word, int v) { return high_nibbles(weights(word, v)); });
  }
}

/// Without their last two bits, so that their product with `kBias` is exact.
KILN_INLINE Floats short_scales(Stored stored, const std::byte* block, int v) {
  return from_bits(bits(load_stored(stored, block, v)) & ~3);
}

template <Codes Kind, bool Dots, int Rows>
void multiply_rounded(const PackedStrip& strip) {
  constexpr int kGroupBytes = (Kind == Codes::kNibbles ? 4 : 8) * kWordRowBytes;
  const PackedLayout layout = *strip.layout;
  const std::byte* ahead = strip.ahead;
  for (Index panel = 0; panel < strip.panel_count; ++panel) {
    Floats totals[Rows][2];
    KILN_EACH_ROW KILN_EACH_VECTOR totals[r][v] = Floats{};
    const std::byte* block = strip.panels + panel * layout.panel_bytes;
    const RoundedGroup* groups = strip.groups;
    for (Index k = 0; k < layout.depth; block += layout.block_bytes) {
      fetch_ahead(ahead, strip.ahead_step);
      const std::byte* codes = block + layout.codes_offset;
      for (const Index end = smaller(k + layout.block, layout.depth); k < end; k += kRoundedGroup) {
        Words sums[Rows][2];
        if (layout.zeros == Stored::kNot) {
          KILN_EACH_ROW KILN_EACH_VECTOR sums[r][v] = Words{} + groups[r].start;
        } else {
          KILN_EACH_VECTOR {
            const Words zeros = load_bytes(block + layout.zeros_offset + v * kLanes);
            KILN_EACH_ROW sums[r][v] = kBiasBits - zeros * groups[r].sum;
          }
        }
        add_group<Kind, Dots>(sums, groups, codes);
        KILN_EACH_VECTOR {
          const Floats scales = short_scales(layout.scales, block, v);
          KILN_EACH_ROW {
#if defined(__AVX2__) || defined(__aarch64__)
            const Floats scaled = mul_add(from_bits(sums[r][v]), scales, scales * -kBias);
#else
            const Floats scaled = (from_bits(sums[r][v]) - kBias) * scales;
#endif
            totals[r][v] = mul_add(scaled, splat(groups[r].scale), totals[r][v]);
          }
        }
        codes += kGroupBytes;
        groups += Rows;
      }
    }
    KILN_EACH_ROW KILN_EACH_VECTOR store(strip.out + r * strip.out_stride + (2 * panel + v) * kLanes, totals[r][v]);
  }
}

template <int Rows = kRoundedRows>
PackedMultiply find_rounded_multiply(Codes codes, int rows, bool dots) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return find_rounded_multiply<Rows - 1>(codes, rows, dots);
  }
  const bool bytes = codes == Codes::kBytes;
  if constexpr (!kIsPortable) {
    if (dots)
      return bytes ? multiply_rounded<Codes::kBytes, true, Rows> : multiply_rounded<Codes::kNibbles, true, Rows>;
  }
  return bytes ? multiply_rounded<Codes::kBytes, false, Rows> : multiply_rounded<Codes::kNibbles, false, Rows>;
}

inline void widen_to_bytes(const PackedLayout& layout, const std::byte* block, std::byte* out) {
  for (Index k = 0; k < layout.depth; k += layout.block, block += layout.block_bytes) {
    Words offsets[2];
    KILN_EACH_VECTOR {
      store(out + v * kVectorBytes, load_stored(layout.scales, block, v));
      const Words zeros =
          layout.zeros == Stored::kNot ? Words{} + layout.zero : load_bytes(block + layout.zeros_offset + v * kLanes);
      offsets[v] = (kWidenedZero - zeros) * 0x01010101;
    }
    out += kWordRowBytes;
    const std::byte* const end = block + layout.block_bytes;
    for (const std::byte* codes = block + layout.codes_offset; codes < end; codes += kWordRowBytes) {
      KILN_EACH_VECTOR {
        const Words both = load<Words>(codes + v * kVectorBytes);
        store(out + v * kVectorBytes, low_nibbles(both) + offsets[v]);
        store(out + kWordRowBytes + v * kVectorBytes, high_nibbles(both) + offsets[v]);
      }
      out += 2 * kWordRowBytes;
    }
  }
}

}  // namespace
}  // namespace kiln::cpu
