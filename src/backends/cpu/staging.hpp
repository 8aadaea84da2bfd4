#pragma once

#include "backends/cpu/product.hpp"

namespace kiln::cpu {

/// Copies a product's left operand once, with its padding and in the elements that the register tile reads. Unlike
/// im2col it repeats nothing: each tap then reads the copy at an offset of its own.
class Staging {
 public:
  /// `strides` are the source's, in bytes: one for each slide, and the last for the channels.
  Staging(const Product& product, const PanelLayout& layout, std::vector<Slide> slides, Ints strides);

  Index bytes() const { return bytes_; }
  /// Of the copy, one for each slide.
  const Ints& strides() const { return staged_strides_; }
  void run(Device& device, const std::byte* source, std::byte* staged) const;

 private:
  void stage_pixels(const std::byte* source, std::byte* staged, Index line, Index first, Index end) const;
  void fill(std::byte* to, Index pixels) const;

  std::vector<Slide> slides_;
  Ints strides_, staged_strides_;
  Operation convert_;
  Index groups_, depth_, element_bytes_, group_bytes_, pad_value_, bytes_;
};

/// What turns the left operand's elements into those of `layout`'s words.
Operation left_conversion(const Product& product, const PanelLayout& layout);

}  // namespace kiln::cpu
