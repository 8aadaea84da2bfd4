// The right operand of a product, in the order in which the register tile reads it.
#pragma once

#include "backends/cpu/kernel.hpp"
#include "backends/cpu/simd/tile_routines.hpp"

namespace kiln::cpu {

constexpr Index kSignShift = kSignedDots ? -128 : 128;

/// A matrix of `cols` columns and `taps * depth` elements in each.
struct MatrixSource {
  const std::byte* data;
  DType dtype;
  Index col_stride, depth_stride;  ///< In bytes.
};

/// Panels of two vectors of columns, each [word, column]. Each tap of integers is padded to whole words.
struct PanelLayout {
  const Routines* routines = nullptr;
  Word word = Word::kFloat;
  Index cols = 0, taps = 1, depth = 0;
  /// Activations of the signedness that the instruction does not take are multiplied with `kSignShift` added. Sums
  /// start from what cancels that, kept after the panels.
  bool shifted = false;
  /// Floats for a paired product: each panel has a header. After the panels come `padded_words` factors, and the number
  /// of sizeable words that a row must exceed.
  bool paired = false;
  /// For BF16 panels: the left operand holds floats until it is gathered.
  bool float_rows = false;

  /// Of the left operand, as is `tap_words`.
  Index element_bytes() const {
    return word == Word::kFloat || float_rows ? 4 : word == Word::kShorts || word == Word::kTileBFloats ? 2 : 1;
  }
  Index tap_words() const { return ceil_div(depth * element_bytes(), 4); }
  Index words() const { return word == Word::kTileBFloats ? ceil_div(taps * depth, 2) : taps * tap_words(); }
  bool is_tiled() const { return word == Word::kTileBytes || word == Word::kTileBFloats; }
  Index panel_words() const { return is_tiled() ? round_up(words(), kStepWords) : words(); }
  Index panel_cols() const { return 2 * routines->lanes; }
  Index panels() const { return ceil_div(cols, panel_cols()); }
  Index header_bytes() const { return paired ? 4 * kPairedHeaderRows * panel_cols() : 0; }
  Index panel_bytes() const { return header_bytes() + 4 * panel_words() * panel_cols(); }
  Index matrix_bytes() const {
    return panels() * (panel_bytes() + (shifted ? 4 * panel_cols() : 0)) +
           (paired ? 4 * (padded_words() + kMaxLanes) : 0);
  }
  Index padded_words() const { return round_up(words(), kMaxLanes); }
  /// What one turn of the register tile's inner loop takes.
  Index turn_words() const { return paired ? routines->pairing.turn_words : 4; }
  Index strip_rows() const { return paired ? routines->pairing.strip_rows : routines->strip_rows; }

  /// Fills one panel of `matrix`.
  void pack(const MatrixSource& source, Index panel, std::byte* matrix) const;
};

/// Packs every matrix of a view shaped [..., cols, taps * depth], on all threads.
class PanelPacker {
 public:
  PanelPacker(const PanelLayout& layout, const TensorView& view);

  Index bytes() const { return matrices_ * layout_.matrix_bytes(); }
  void run(Device& device, const std::byte* data, std::byte* packed) const;

 private:
  PanelLayout layout_;
  MatrixSource source_;
  Index matrices_;
  Ints offsets_;
};

}  // namespace kiln::cpu
