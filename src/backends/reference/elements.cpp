#include "backends/reference/elements.hpp"

#include <algorithm>
#include <cstring>

#include "backends/operand.hpp"

namespace kiln::reference {
namespace {

template <std::size_t kWidth>
void copy_spaced(const std::byte* from, std::int64_t byte_stride, std::byte* to, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) std::memcpy(to + i * kWidth, from + i * byte_stride, kWidth);
}

}  // namespace

void convert_view(const TensorView& from, const TensorView& to) {
  if (to.size() == 0) return;
  if (from.dtype == to.dtype) {
    copy_elements(from, to);
  } else if (!from.is_dense()) {
    convert_view(Tensor::copy_of(from).view(), to);
  } else if (!to.is_dense()) {
    const Tensor converted(to.dtype, to.shape);
    convert_view(from, converted.view());
    copy_elements(converted.view(), to);
  } else {
    convert_elements(from.data, from.dtype, to.data, to.dtype, to.size());
  }
}

Ints strides_of(const TensorView& view) { return view.strides.empty() ? dense_strides(view.shape) : view.strides; }

std::int64_t count_between(const Ints& shape, int first, int last) {
  return element_count(std::span(shape).subspan(first, last - first));
}

std::byte* address_of(const TensorView& view, std::int64_t offset) {
  return view.as<std::byte>() + offset * static_cast<std::int64_t>(size_of(view.dtype));
}

TensorView permuted(const TensorView& view, const Ints& perm) {
  const Ints strides = strides_of(view);
  TensorView result{view.data, view.dtype};
  for (const std::int64_t axis : perm) {
    result.shape.push_back(view.shape[axis]);
    result.strides.push_back(strides[axis]);
  }
  return result;
}

TensorView with_axes_last(const TensorView& view, const Ints& axes) {
  Ints perm;
  for (int axis = 0; axis < rank_of(view); ++axis) {
    if (std::find(axes.begin(), axes.end(), axis) == axes.end()) perm.push_back(axis);
  }
  perm.insert(perm.end(), axes.begin(), axes.end());
  return permuted(view, perm);
}

TensorView broadcast_view(const TensorView& view, const Ints& shape) {
  return {view.data, view.dtype, shape,
          broadcast_strides({view.data, view.dtype, view.shape, strides_of(view)}, shape)};
}

ElementStream::ElementStream(const TensorView& view)
    : position_(view.as<std::byte>()), width_(static_cast<std::int64_t>(size_of(view.dtype))) {
  const Ints strides = strides_of(view);
  for (int axis = 0; axis < rank_of(view); ++axis) {
    const std::int64_t size = view.shape[axis], stride = strides[axis] * width_;
    if (size == 1) continue;
    if (!shape_.empty() && byte_strides_.back() == size * stride) {
      shape_.back() *= size;
      byte_strides_.back() = stride;
    } else {
      shape_.push_back(size);
      byte_strides_.push_back(stride);
    }
  }
  if (shape_.empty()) shape_ = {1}, byte_strides_ = {width_};
  index_.resize(shape_.size());
}

const void* ElementStream::next(std::int64_t count, void* buffer) {
  const std::int64_t stride = byte_strides_.back();
  if (stride == width_ && index_.back() + count <= shape_.back()) {
    const void* in_place = position_;
    skip(count);
    return in_place;
  }
  const auto copy = width_ == 1   ? copy_spaced<1>
                    : width_ == 2 ? copy_spaced<2>
                    : width_ == 4 ? copy_spaced<4>
                                  : copy_spaced<8>;
  for (std::int64_t done = 0; done < count;) {
    const std::int64_t run = std::min(count - done, shape_.back() - index_.back());
    copy(position_, stride, static_cast<std::byte*>(buffer) + done * width_, run);
    skip(run);
    done += run;
  }
  return buffer;
}

void ElementStream::skip(std::int64_t count) {
  std::size_t axis = shape_.size() - 1;
  index_[axis] += count;
  position_ += count * byte_strides_[axis];
  for (; axis > 0 && index_[axis] == shape_[axis]; --axis) {
    position_ += byte_strides_[axis - 1] - shape_[axis] * byte_strides_[axis];
    index_[axis] = 0;
    ++index_[axis - 1];
  }
}

}  // namespace kiln::reference
