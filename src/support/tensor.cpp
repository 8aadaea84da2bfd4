#include "kiln/tensor.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "support/format.hpp"
#include "support/memory.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

Tensor converted_tensor(DType dtype, Ints shape, const void* values, DType value_type, std::size_t count) {
  Tensor tensor(dtype, std::move(shape));
  if (static_cast<std::int64_t>(count) == tensor.size()) {
    convert_elements(values, value_type, tensor.data(), dtype, tensor.size());
  } else if (count == 1) {
    std::int64_t element = 0;
    convert_elements(values, value_type, &element, dtype, 1);
    copy_elements({&element, dtype, {tensor.size()}, {0}}, {tensor.data(), dtype, {tensor.size()}});
  } else {
    refuse("{} values do not fill the shape {}", count, to_string(tensor.shape()));
  }
  return tensor;
}

void require_host(Memory memory) {
  if (!memory.is_host()) refuse("the tensor is on the GPU; copy it with Engine::to_host first");
}

}  // namespace

std::int64_t element_count(std::span<const std::int64_t> shape) {
  constexpr std::int64_t kMost = std::int64_t{1} << 59;  // So that bytes and strides never overflow either.
  std::int64_t count = 1;
  bool empty = false;
  for (const std::int64_t size : shape) {
    if (size < 0) refuse("the shape {} has a negative size", to_string(shape));
    empty |= size == 0;
    if (__builtin_mul_overflow(count, std::max<std::int64_t>(size, 1), &count) || count > kMost) {
      refuse("the shape {} has too many elements", to_string(shape));
    }
  }
  return empty ? 0 : count;
}

Ints dense_strides(std::span<const std::int64_t> shape) {
  Ints strides(shape.size(), 1);
  for (std::size_t i = shape.size(); i > 1; --i) strides[i - 2] = strides[i - 1] * shape[i - 1];
  return strides;
}

bool TensorView::is_dense() const {
  if (strides.empty() || size() == 0) return true;
  std::int64_t expected = 1;
  for (std::size_t i = shape.size(); i-- > 0;) {
    if (shape[i] != 1 && strides[i] != expected) return false;
    expected *= shape[i];
  }
  return true;
}

Tensor::Tensor() = default;
Tensor::Tensor(const Tensor& other) = default;
Tensor::Tensor(Tensor&& other) noexcept = default;
Tensor& Tensor::operator=(const Tensor& other) = default;
Tensor& Tensor::operator=(Tensor&& other) noexcept = default;
Tensor::~Tensor() = default;

Tensor::Tensor(DType dtype, Ints shape) : dtype_(dtype), shape_(std::move(shape)), data_(allocate_host(bytes())) {}

Tensor::Tensor(DType dtype, Ints shape, std::shared_ptr<void> data, Memory memory)
    : dtype_(dtype), shape_(std::move(shape)), data_(std::move(data)), memory_(memory) {}

Tensor Tensor::zeros(DType dtype, Ints shape) {
  Tensor tensor(dtype, std::move(shape));
  std::memset(tensor.data(), 0, tensor.bytes());
  return tensor;
}

Tensor Tensor::copy_of(const TensorView& view) {
  require_host(view.memory);
  Tensor tensor(view.dtype, view.shape);
  copy_elements(view, tensor.view());
  return tensor;
}

Tensor Tensor::from_doubles(DType dtype, Ints shape, const std::vector<double>& values) {
  return converted_tensor(dtype, std::move(shape), values.data(), DType::kFloat64, values.size());
}

Tensor Tensor::from_ints(DType dtype, Ints shape, const Ints& values) {
  return converted_tensor(dtype, std::move(shape), values.data(), DType::kInt64, values.size());
}

TensorView Tensor::view() const { return {data(), dtype_, shape_, {}, memory_}; }

Tensor Tensor::reshaped(Ints shape) const {
  if (element_count(shape) != size()) refuse("cannot reshape {} to {}", to_string(shape_), to_string(shape));
  return {dtype_, std::move(shape), data_, memory_};
}

Tensor Tensor::cast(DType dtype) const {
  if (dtype == dtype_) return *this;
  require_host(memory_);
  return converted_tensor(dtype, shape_, data(), dtype_, static_cast<std::size_t>(size()));
}

std::vector<double> Tensor::to_doubles() const {
  require_host(memory_);
  std::vector<double> values(static_cast<std::size_t>(size()));
  convert_elements(data(), dtype_, values.data(), DType::kFloat64, size());
  return values;
}

Ints Tensor::to_ints() const {
  require_host(memory_);
  Ints values(static_cast<std::size_t>(size()));
  convert_elements(data(), dtype_, values.data(), DType::kInt64, size());
  return values;
}

bool same_contents(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() &&
         (a.data() == b.data() || a.size() == 0 || std::memcmp(a.data(), b.data(), a.bytes()) == 0);
}

}  // namespace kiln
