// Checks and converts what a caller passes as inputs.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "execute/executor.hpp"
#include "ir/graph.hpp"

namespace kiln {

/// The index of a port, whose ":0" may be left out.
std::optional<std::size_t> find_port(std::span<const Port> ports, std::string_view name);
/// Refuses a name that none of `ports` has; `kind` is "input" or the like.
[[noreturn]] void refuse_port(std::span<const Port> ports, std::string_view name, std::string_view kind);

/// Binds the symbols of the inputs, which must fit their ranges and each other. Allocates nothing after the first time.
void match_shapes(std::span<const Port> inputs, std::span<const Ints> shapes, Bindings& symbols);

/// Refuses a view that is malformed, or on a device that the engine is not on.
void check_view(const TensorView& view, const Port& port, Memory device_memory);
/// A row-major copy on the host.
Tensor host_copy(const TensorView& view, Queue& queue);
/// Refuses a conversion that would change an integer's value, or give an integer input a fraction.
Tensor converted(const Tensor& tensor, DType dtype, const std::string& name);

}  // namespace kiln
