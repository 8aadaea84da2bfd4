// Packed weights, decoded to floats.
#pragma once

#include "backends/cpu/simd/packed_blocks.hpp"

namespace kiln::cpu {
namespace {

constexpr int kFloatRows = kRegisters == 32 ? 8 : 4;

/// Calls `use(k, weights)` for the elements of the block that starts at `k`, with two vectors of columns each.
template <Codes Kind, class Use>
KILN_INLINE void decode_block(const PackedLayout& layout, const std::byte* block, Index k, const Use& use) {
  const Index end = smaller(k + layout.block, layout.depth);
  const std::byte* codes = block + layout.codes_offset;
  Floats weights[2];
  if constexpr (Kind == Codes::kHalves || Kind == Codes::kBFloats) {
    for (; k < end; ++k, codes += kVectorBytes) {
      KILN_EACH_VECTOR weights[v] = load_halves < Kind == Codes::kBFloats > (codes + 2 * kLanes * v);
      use(k, weights);
    }
  } else {
    constexpr int kBits = Kind == Codes::kNibbles ? 4 : 8, kInWord = 32 / kBits;
    Floats scales[2], zeros[2];
    KILN_EACH_VECTOR {
      scales[v] = load_stored(layout.scales, block, v);
      zeros[v] = layout.zeros == Stored::kNot ? splat(static_cast<float>(layout.zero))
                                              : load_stored(layout.zeros, block + layout.zeros_offset, v);
    }
    const auto decode = [&](int field) __attribute__((always_inline)) {
      KILN_EACH_VECTOR {
        const UnsignedWords code = load<UnsignedWords>(codes + v * kVectorBytes) >> field * kBits & ((1 << kBits) - 1);
        weights[v] = (to_floats(reinterpret_cast<Words>(code)) - zeros[v]) * scales[v];
      }
      use(k + field, weights);
    };
    for (; k + kInWord <= end; k += kInWord, codes += kWordRowBytes) {
      KILN_UNROLL for (int field = 0; field < kInWord; ++field) decode(field);
    }
    for (int field = 0; k + field < end; ++field) decode(field);
  }
}

template <Codes Kind, int Rows>
void multiply_floats(const PackedStrip& strip) {
  const PackedLayout layout = *strip.layout;
  const std::byte* ahead = strip.ahead;
  for (Index panel = 0; panel < strip.panel_count; ++panel) {
    Floats sums[Rows][2];
    KILN_EACH_ROW KILN_EACH_VECTOR sums[r][v] = Floats{};
    const std::byte* block = strip.panels + panel * layout.panel_bytes;
    for (Index first = 0; first < layout.depth; first += layout.block, block += layout.block_bytes) {
      fetch_ahead(ahead, strip.ahead_step);
      decode_block<Kind>(layout, block, first, [&](Index k, const Floats(&weights)[2]) __attribute__((always_inline)) {
        KILN_EACH_ROW KILN_EACH_VECTOR sums[r][v] = mul_add(splat(strip.rows[r][k]), weights[v], sums[r][v]);
      });
    }
    KILN_EACH_ROW KILN_EACH_VECTOR store(strip.out + r * strip.out_stride + (2 * panel + v) * kLanes, sums[r][v]);
  }
}

template <int Rows = kFloatRows>
PackedMultiply find_float_multiply(Codes codes, int rows) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return find_float_multiply<Rows - 1>(codes, rows);
  }
  if (codes == Codes::kNibbles) return multiply_floats<Codes::kNibbles, Rows>;
  if (codes == Codes::kBytes) return multiply_floats<Codes::kBytes, Rows>;
  return codes == Codes::kHalves ? multiply_floats<Codes::kHalves, Rows> : multiply_floats<Codes::kBFloats, Rows>;
}

template <Codes Kind>
void widen_panel(const PackedLayout layout, const std::byte* block, std::byte* out) {
  for (Index first = 0; first < layout.depth; first += layout.block, block += layout.block_bytes) {
    decode_block<Kind>(layout, block, first, [&](Index k, const Floats(&weights)[2]) __attribute__((always_inline)) {
      KILN_EACH_VECTOR store(out + (2 * k + v) * kVectorBytes, weights[v]);
    });
  }
}

inline void widen_to_floats(const PackedLayout& layout, const std::byte* panel, std::byte* out) {
  if (layout.codes == Codes::kNibbles) return widen_panel<Codes::kNibbles>(layout, panel, out);
  if (layout.codes == Codes::kBytes) return widen_panel<Codes::kBytes>(layout, panel, out);
  if (layout.codes == Codes::kHalves) return widen_panel<Codes::kHalves>(layout, panel, out);
  widen_panel<Codes::kBFloats>(layout, panel, out);
}

}  // namespace
}  // namespace kiln::cpu
