#include "execute/feed.hpp"

#include <algorithm>

#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

constexpr std::string_view kBroadcastRemedy =
    ". Axes of one name are equal. For one to broadcast, name it otherwise in the model, or fix it at 1 in `inputs` "
    "and give the other a range";

/// The first axis of any input that has this symbol.
std::pair<std::size_t, std::size_t> first_use(std::span<const Port> inputs, const Dim& symbol) {
  for (std::size_t i = 0;; ++i) {
    const Shape& shape = inputs[i].value.shape();
    if (const auto found = std::ranges::find(shape, symbol); found != shape.end()) return {i, found - shape.begin()};
  }
}

std::string range_text(const Dim& symbol) {
  return symbol.max() == Dim::kUnbounded ? format("at least {}", symbol.min())
                                         : format("from {} to {}", symbol.min(), symbol.max());
}

/// Whether every element comes back from `to` as it was, sign included.
bool survives(const Tensor& from, const Tensor& to) {
  if (is_float(from.dtype())) return from.to_doubles() == to.to_doubles();
  return same_contents(to.cast(from.dtype()), from) && from.to_doubles() == to.to_doubles();
}

}  // namespace

void match_shapes(std::span<const Port> inputs, std::span<const Ints> shapes, Bindings& symbols) {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Shape& wanted = inputs[i].value.shape();
    const Ints& given = shapes[i];
    const auto reject = [&](const std::string& why) {
      refuse("the input '{}' has the shape {}, but the engine takes {}{}", printable(inputs[i].name), to_string(given),
             printable(to_string(wanted)), why);
    };
    if (given.size() != wanted.size()) reject("");
    for (std::size_t axis = 0; axis < wanted.size(); ++axis) {
      const Dim& dim = wanted[axis];
      if (dim.is_constant()) {
        if (dim.value() != given[axis]) reject("");
        continue;
      }
      if (given[axis] < dim.min() || given[axis] > dim.max()) {
        reject(format(", with {} {}", printable(to_string(dim)), range_text(dim)));
      }
      const auto [input, first_axis] = first_use(inputs, dim);
      if (shapes[input][first_axis] != given[axis]) {
        const bool would_broadcast = input != i && (given[axis] == 1 || shapes[input][first_axis] == 1);
        reject(format(", and {} is {} in '{}'{}", printable(to_string(dim)), shapes[input][first_axis],
                      printable(inputs[input].name), would_broadcast ? kBroadcastRemedy : ""));
      }
      symbols.set(dim.symbol_name(), given[axis]);
    }
  }
}

void check_view(const TensorView& view, const Port& port, Memory device_memory) {
  if (!view.strides.empty() && view.strides.size() != view.shape.size()) {
    refuse("'{}' has {} strides for {} dimensions", printable(port.name), view.strides.size(), view.shape.size());
  }
  if (view.size() > 0 && !view.data) refuse("'{}' has a null address", printable(port.name));
  if (view.memory.is_host() || view.memory == device_memory) return;
  refuse("'{}' is on cuda:{}, but the engine runs on {}", printable(port.name), view.memory.cuda_device,
         device_memory.is_host() ? "the CPU" : format("cuda:{}", device_memory.cuda_device));
}

Tensor host_copy(const TensorView& view, Queue& queue) {
  if (view.size() == 0) return {view.dtype, view.shape};
  if (view.memory.is_host()) return Tensor::copy_of(view);
  const Ints strides = view.strides.empty() ? dense_strides(view.shape) : view.strides;
  std::int64_t lowest = 0;
  std::int64_t highest = 0;
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    (strides[axis] < 0 ? lowest : highest) += strides[axis] * (view.shape[axis] - 1);
  }
  const auto element = static_cast<std::int64_t>(size_of(view.dtype));
  const Tensor extent(view.dtype, {highest - lowest + 1});
  queue.copy(extent.data(), Memory::host(), view.as<std::byte>() + lowest * element, view.memory, extent.bytes());
  if (view.is_dense()) return extent.reshaped(view.shape);
  return Tensor::copy_of({extent.as<std::byte>() - lowest * element, view.dtype, view.shape, strides});
}

Tensor converted(const Tensor& tensor, DType dtype, const std::string& name) {
  if (tensor.dtype() == dtype) return tensor;
  Tensor result = tensor.cast(dtype);
  const bool floats = is_float(tensor.dtype()) && is_float(dtype);
  if (floats && has_overflowed(tensor, result)) {
    refuse("'{}' holds a value that overflows as it is converted from {} to the model's {}", printable(name),
           to_string(tensor.dtype()), to_string(dtype));
  }
  if (floats || survives(tensor, result)) return result;
  refuse("'{}' is {}, but must be {}, and converting it would change its values", printable(name),
         to_string(tensor.dtype()), to_string(dtype));
}

}  // namespace kiln
