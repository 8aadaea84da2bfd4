// A graph's inputs and outputs, by name.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "ir/graph.hpp"

namespace kiln {

/// The index of a port, whose ":0" may be left out.
std::optional<std::size_t> find_port(std::span<const Port> ports, std::string_view name);
/// Refuses a name that none of `ports` has; `kind` is "input" or the like.
[[noreturn]] void refuse_port(std::span<const Port> ports, std::string_view name, std::string_view kind,
                              std::string_view owner = "the engine");
/// The port that a setting names.
std::size_t required_port(std::span<const Port> ports, std::string_view name, std::string_view kind,
                          std::string_view setting);

}  // namespace kiln
