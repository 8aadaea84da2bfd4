#include "backends/operand.hpp"

#include "support/format.hpp"

namespace kiln {
namespace {

/// Strides must be the same for every shape, so a size that is only sometimes 1 cannot be expanded in place.
std::optional<Operand> expanded_operand(const Operand& source, const Shape& shape) {
  Operand result{source.buffer, source.offset, shape, Shape(shape.size())};
  for (std::size_t i = 1; i <= source.shape.size(); ++i) {
    const Dim& size = source.shape.end()[-i];
    if (size == 1) continue;
    if (size != shape.end()[-i]) return std::nullopt;
    result.strides.end()[-i] = source.strides.end()[-i];
  }
  return result;
}

bool is_view(Value value) {
  return value.as<op::Reshape>() || value.as<op::Transpose>() || value.as<op::Slice>() || value.as<op::Expand>();
}

}  // namespace

bool Operand::is_dense() const {
  Dim expected = 1;
  for (std::size_t i = shape.size(); i-- > 0;) {
    if (shape[i] != 1 && strides[i] != expected) return false;
    expected = expected * shape[i];
  }
  return true;
}

bool Operand::has_dense_rows() const { return shape.empty() || shape.back() == 1 || strides.back() == 1; }

std::optional<Operand> Operand::reshaped(const Shape& to) const {
  Operand result{buffer, offset, to, dense_strides(to)};
  if (is_dense()) return result;
  // From the innermost axis out, each run of axes that is evenly spaced in memory must become whole new axes.
  std::size_t next = to.size();
  for (std::size_t axis = shape.size(); axis > 0;) {
    if (shape[--axis] == 1) continue;
    const Dim step = strides[axis];
    Dim run = shape[axis];
    while (axis > 0 && (shape[axis - 1] == 1 || strides[axis - 1] == step * run)) run = run * shape[--axis];
    for (Dim covered = 1; covered != run; covered = covered * to[next]) {
      if (next == 0) return std::nullopt;
      result.strides[--next] = step * covered;
    }
  }
  if (product(std::span(to).first(next)) != 1) return std::nullopt;
  return result;
}

Operand Operand::transposed(const Ints& perm) const {
  Operand result = *this;
  for (std::size_t i = 0; i < perm.size(); ++i) result.shape[i] = shape[perm[i]], result.strides[i] = strides[perm[i]];
  return result;
}

Operand Operand::sliced(const op::Slice& slice) const {
  Operand result{buffer, offset, slice.sizes, strides};
  for (std::size_t i = 0; i < shape.size(); ++i) {
    result.offset = result.offset + slice.starts[i] * strides[i];
    result.strides[i] = strides[i] * slice.steps[i];
  }
  return result;
}

Operand Operand::narrowed(int axis, const Dim& start, const Dim& size) const {
  Operand result = *this;
  result.offset = offset + start * strides[axis];
  result.shape[axis] = size;
  return result;
}

std::string to_string(const Operand& operand) {
  if (operand.is_whole()) return format("%{}", operand.buffer.id());
  return format("%{} + {} {} by {}", operand.buffer.id(), to_string(operand.offset), to_string(operand.shape),
                to_string(operand.strides));
}

std::optional<Operand> as_matrix(const Operand& operand) {
  if (!operand.has_dense_rows()) return std::nullopt;
  return operand.reshaped({product(std::span(operand.shape).first(operand.shape.size() - 1)), operand.shape.back()});
}

Operand whole(Value value) { return {value, 0, value.shape(), dense_strides(value.shape())}; }

Operand dense(Value value) {
  Operand result = whole(value);
  while (result.buffer.as<op::Reshape>()) result.buffer = result.buffer.input(0);
  return result;
}

Operand strided(Value value) {
  std::vector<Value> views;
  // A longer chain costs one copy, which keeps planning linear in the graph's size.
  constexpr std::size_t kMostViews = 16;
  for (; is_view(value) && views.size() < kMostViews; value = value.input(0)) views.push_back(value);
  Operand result = whole(value);
  for (auto view = views.rbegin(); view != views.rend(); ++view) {
    if (const auto* transpose = view->as<op::Transpose>()) {
      result = result.transposed(transpose->perm);
    } else if (const auto* slice = view->as<op::Slice>()) {
      result = result.sliced(*slice);
    } else {
      const auto next =
          view->as<op::Expand>() ? expanded_operand(result, view->shape()) : result.reshaped(view->shape());
      result = next ? *next : dense(*view);
    }
  }
  return result;
}

Ints broadcast_strides(const TensorView& view, const Ints& shape) {
  const Ints own = view.strides.empty() ? dense_strides(view.shape) : view.strides;
  Ints strides(shape.size());
  for (std::size_t i = 1; i <= own.size(); ++i) strides.end()[-i] = view.shape.end()[-i] == 1 ? 0 : own.end()[-i];
  return strides;
}

}  // namespace kiln
