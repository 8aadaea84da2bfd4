// Copies between strided views.
#include <algorithm>
#include <cstring>
#include <vector>

#include "support/numeric.hpp"

namespace kiln {
namespace {

/// One loop of a copy; steps are in bytes.
struct CopyAxis {
  std::int64_t size, from, to;
};

/// Without the axes of size 1, and with neighbours merged where both views allow it.
std::vector<CopyAxis> copy_axes(const TensorView& from, const TensorView& to) {
  const auto element = static_cast<std::int64_t>(size_of(from.dtype));
  const Ints from_strides = from.strides.empty() ? dense_strides(from.shape) : from.strides;
  const Ints to_strides = to.strides.empty() ? dense_strides(to.shape) : to.strides;
  std::vector<CopyAxis> axes;
  for (std::size_t i = 0; i < to.shape.size(); ++i) {
    const CopyAxis axis{to.shape[i], from_strides[i] * element, to_strides[i] * element};
    if (axis.size == 1) continue;
    if (!axes.empty() && axes.back().from == axis.from * axis.size && axes.back().to == axis.to * axis.size) {
      axes.back() = {axes.back().size * axis.size, axis.from, axis.to};
    } else {
      axes.push_back(axis);
    }
  }
  while (axes.size() < 2) axes.insert(axes.begin(), {1, 0, 0});
  return axes;
}

template <std::int64_t kElement>
void copy_plane(const char* from, char* to, CopyAxis rows, CopyAxis columns) {
  if (columns.from == kElement && columns.to == kElement) {
    for (std::int64_t r = 0; r < rows.size; ++r) {
      std::memcpy(to + r * rows.to, from + r * rows.from, static_cast<std::size_t>(columns.size * kElement));
    }
    return;
  }
  constexpr std::int64_t kStrip = 32;  // Few enough cache lines for a transpose to use each of them whole.
  for (std::int64_t first = 0; first < columns.size; first += kStrip) {
    const std::int64_t last = std::min(first + kStrip, columns.size);
    for (std::int64_t r = 0; r < rows.size; ++r) {
      for (std::int64_t c = first; c < last; ++c) {
        std::memcpy(to + r * rows.to + c * columns.to, from + r * rows.from + c * columns.from, kElement);
      }
    }
  }
}

void copy_along(const char* from, char* to, std::span<const CopyAxis> axes, std::size_t element) {
  if (axes.size() == 2) {
    const auto copy = element == 1   ? copy_plane<1>
                      : element == 2 ? copy_plane<2>
                      : element == 4 ? copy_plane<4>
                                     : copy_plane<8>;
    return copy(from, to, axes[0], axes[1]);
  }
  for (std::int64_t i = 0; i < axes[0].size; ++i) {
    copy_along(from + i * axes[0].from, to + i * axes[0].to, axes.subspan(1), element);
  }
}

}  // namespace

void copy_elements(const TensorView& from, const TensorView& to) {
  if (to.size() > 0) copy_along(from.as<const char>(), to.as<char>(), copy_axes(from, to), size_of(from.dtype));
}

}  // namespace kiln
