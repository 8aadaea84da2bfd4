// Checks and converts what a caller passes as inputs.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "execute/executor.hpp"
#include "ir/ports.hpp"

namespace kiln {

/// Binds the symbols of the inputs, which must fit their ranges and each other. Allocates nothing after the first time.
void match_shapes(std::span<const Port> inputs, std::span<const Ints> shapes, Bindings& symbols);

/// Refuses a view that is malformed, or on a device that the engine is not on.
void check_view(const TensorView& view, const Port& port, Memory device_memory);
/// A row-major copy on the host.
Tensor host_copy(const TensorView& view, Queue& queue);
/// Refuses a conversion that would change an integer's value, or give an integer input a fraction.
Tensor converted(const Tensor& tensor, DType dtype, const std::string& name);

}  // namespace kiln
