#include "backends/cpu/staging.hpp"

#include <cstring>

#include "backends/cpu/scalar_operations.hpp"

namespace kiln::cpu {

Operation left_conversion(const Product& product, const PanelLayout& layout) {
  if (layout.shifted) return layout.routines->operation(Micro::kFlipSign8);
  const DType from = product.left_type();
  if (layout.word == Word::kTileBFloats && !layout.float_rows)
    return conversion(*layout.routines, from, DType::kBFloat16);
  return conversion(*layout.routines, from, layout.word == Word::kShorts ? DType::kInt16 : from);
}

Staging::Staging(const Product& product, const PanelLayout& layout, std::vector<Slide> slides, Ints strides)
    : slides_(std::move(slides)),
      strides_(std::move(strides)),
      staged_strides_(slides_.size()),
      convert_(left_conversion(product, layout)),
      groups_(product.groups),
      depth_(layout.depth),
      element_bytes_(layout.element_bytes()),
      group_bytes_(4 * layout.tap_words()),
      pad_value_(product.conv && is_8bit(product.left_type())
                     ? product.conv->pad_value + (layout.shifted ? kSignShift : 0)
                     : 0),
      bytes_(groups_ * group_bytes_) {
  for (std::size_t axis = slides_.size(); axis-- > 0;) {
    staged_strides_[axis] = bytes_;
    bytes_ *= slides_[axis].extent();
  }
  if (group_bytes_ == depth_ * element_bytes_) {
    depth_ *= groups_;
    groups_ = 1;
  }
}

void Staging::fill(std::byte* to, Index pixels) const {
  const Index bytes = pixels * staged_strides_.back();
  if (pad_value_ == 0 || element_bytes_ == 1) {
    std::memset(to, static_cast<int>(pad_value_), static_cast<std::size_t>(bytes));
  } else {
    std::fill_n(reinterpret_cast<std::int16_t*>(to), bytes / 2, static_cast<std::int16_t>(pad_value_));
  }
}

void Staging::stage_pixels(const std::byte* source, std::byte* staged, Index line, Index first, Index end) const {
  const std::size_t last = slides_.size() - 1;
  const Slide& along = slides_[last];
  const Index pixel = staged_strides_[last], channel = strides_.back();
  staged += line * along.extent() * pixel;
  for (std::size_t axis = last; axis-- > 0; line /= slides_[axis].extent()) {
    const Index position = line % slides_[axis].extent() - slides_[axis].pad;
    if (position < 0 || position >= slides_[axis].in) return fill(staged + first * pixel, end - first);
    source += position * strides_[axis];
  }
  const Index inside = std::clamp(along.pad, first, end), outside = std::clamp(along.pad + along.in, inside, end);
  fill(staged + first * pixel, inside - first);
  for (Index group = 0; group < groups_; ++group) {
    const Slot from = {
        const_cast<std::byte*>(source) + (inside - along.pad) * strides_[last] + group * depth_ * channel,
        strides_[last], channel};
    convert_({staged + inside * pixel + group * group_bytes_, pixel, element_bytes_}, from, from, from,
             outside - inside, depth_);
  }
  fill(staged + outside * pixel, end - outside);
}

void Staging::run(Device& device, const std::byte* source, std::byte* staged) const {
  if (bytes_ == 0) return;
  const Index width = slides_.back().extent(), pixel = staged_strides_.back();
  // Much of it comes from other cores' caches.
  device.for_ranges(bytes_ / pixel, pixel / 2 + 1, [&](Index first, Index end, int /*thread*/) {
    for (Index line = first / width; line * width < end; ++line) {
      stage_pixels(source, staged, line, std::max<Index>(first - line * width, 0), std::min(end - line * width, width));
    }
  });
}

}  // namespace kiln::cpu
