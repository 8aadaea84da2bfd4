#include "backends/cpu/grid.hpp"

#include <algorithm>
#include <cstdlib>

#include "backends/operand.hpp"

namespace kiln::cpu {
namespace {

struct GridAxis {
  Index size;
  Ints strides;  ///< One for each tensor.
};

/// The first `rank` axes, without those of size 1.
std::vector<GridAxis> axes_of(const Ints& shape, const std::vector<Ints>& strides, std::size_t rank) {
  std::vector<GridAxis> axes;
  for (std::size_t axis = 0; axis < rank; ++axis) {
    if (shape[axis] == 1) continue;
    axes.push_back({shape[axis], {}});
    for (const Ints& tensor : strides) axes.back().strides.push_back(tensor[axis]);
  }
  return axes;
}

/// Joins neighbours that are one axis in every tensor, and leaves at least one.
std::vector<GridAxis> merged(const std::vector<GridAxis>& axes, std::size_t tensors) {
  std::vector<GridAxis> result;
  for (const GridAxis& axis : axes) {
    bool joins = !result.empty();
    for (std::size_t t = 0; joins && t < tensors; ++t) joins = result.back().strides[t] == axis.size * axis.strides[t];
    if (joins) {
      result.back() = {result.back().size * axis.size, axis.strides};
    } else {
      result.push_back(axis);
    }
  }
  if (result.empty()) result.push_back({1, Ints(tensors, 0)});
  return result;
}

}  // namespace

Grid::Grid(const Ints& shape, const std::vector<Ints>& strides)
    : tensors_(strides.size()), rows_(1), cols_(shape.back()) {
  for (const GridAxis& axis : merged(axes_of(shape, strides, shape.size() - 1), strides.size())) {
    sizes_.push_back(axis.size);
    rows_ *= axis.size;
    for (std::size_t t = 0; t < strides.size(); ++t) {
      Layout& layout = tensors_[t];
      layout.even = layout.even && (layout.strides.empty() || layout.strides.back() == axis.size * axis.strides[t]);
      layout.strides.push_back(axis.strides[t]);
      layout.step = strides[t].back();
    }
  }
}

Grid Grid::reordered(const Ints& shape, const std::vector<Ints>& strides) {
  std::vector<GridAxis> axes = axes_of(shape, strides, shape.size());
  std::sort(axes.begin(), axes.end(), [](const GridAxis& a, const GridAxis& b) { return a.strides[0] > b.strides[0]; });
  axes = merged(axes, strides.size());
  const std::size_t last = axes.size() - 1;
  // An input that is being transposed is read in blocks, whose rows run along its own innermost axis.
  for (std::size_t t = 1; t < strides.size() && last > 1; ++t) {
    std::size_t inner = last;
    for (std::size_t axis = 0; axis < last; ++axis) {
      const Index stride = std::abs(axes[axis].strides[t]);
      if (stride != 0 && stride < std::abs(axes[inner].strides[t])) inner = axis;
    }
    if (inner == last) continue;
    std::swap(axes[inner], axes[last - 1]);
    break;
  }
  // Rows of a few elements would leave most lanes idle.
  if (last > 0 && axes[last].size < 8 && axes[last - 1].size > axes[last].size) std::swap(axes[last], axes[last - 1]);

  Ints sizes;
  std::vector<Ints> steps(strides.size());
  for (const GridAxis& axis : axes) {
    sizes.push_back(axis.size);
    for (std::size_t t = 0; t < strides.size(); ++t) steps[t].push_back(axis.strides[t]);
  }
  return {sizes, steps};
}

Ints byte_strides(const TensorView& view, const Ints& shape) {
  Ints strides = broadcast_strides(view, shape);
  for (Index& stride : strides) stride *= static_cast<Index>(size_of(view.dtype));
  return strides;
}

}  // namespace kiln::cpu
